"""How long snapshots in the background have held the script's stream up, which the host cannot see."""

import collections
import contextlib
from collections.abc import Iterator

import torch

_spans: collections.deque[tuple[torch.Event, torch.Event]] = collections.deque(maxlen=32)


@contextlib.contextmanager
def timed(stream: torch.Stream) -> Iterator[None]:
    began, ended = (torch.Event(stream.device, enable_timing=True) for _ in range(2))
    began.record(stream)
    yield
    ended.record(stream)
    _spans.append((began, ended))


def passed_s() -> float:
    """Those that the device has passed since the last call. It waits for none."""
    total_ms = 0.0
    while _spans and _spans[0][1].query():
        began, ended = _spans.popleft()
        total_ms += began.elapsed_time(ended)
    return total_ms / 1000
