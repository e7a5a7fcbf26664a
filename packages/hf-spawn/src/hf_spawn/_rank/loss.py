"""Writes a rank's loss to its progress page. One on a device is read at a later step, once it has been computed."""

import atexit
import math
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from hf_spawn._protocol.progress_page import RING, Page


class _Unread(NamedTuple):
    call: int
    step: int
    value: Any
    copied: Any  # an event, unless the value is on the host


def checked(loss: Any) -> Any:
    """A float, or a tensor of one element."""
    if (torch := sys.modules.get("torch")) and isinstance(loss, torch.Tensor):
        loss = getattr(loss, "_local_tensor", loss).detach()  # reading a DTensor would be a collective
        if loss.numel() != 1:
            raise ValueError(
                f"loss must be one number, not a tensor of shape {tuple(loss.shape)}. Take its mean"
            )
        return loss
    if not hasattr(loss, "__float__"):
        raise TypeError(f"loss must be a number, a tensor or None, not {loss!r}")
    return float(loss)


class Losses:
    def __init__(self, page: Page) -> None:
        self._page, self._pid = page, os.getpid()
        self._unread: deque[_Unread] = deque()
        self._stream: Any = None
        atexit.register(self.read)

    def add(self, loss: Any) -> None:
        copied = None
        if not isinstance(loss, float) and (device := loss.device).type != "cpu":
            torch = sys.modules["torch"]
            loss, copied = loss.clone(), torch.Event(device)  # the script may reuse the tensor
            copied.record(torch.accelerator.current_stream(device))
        self._unread.append(_Unread(self._page.calls, self._page.step, loss, copied))
        self.read()

    def _fetch(self, value: Any) -> float:
        """On a stream of our own, since the script's has later work queued."""
        torch = sys.modules["torch"]
        self._stream = self._stream or torch.Stream(value.device)
        theirs = torch.accelerator.current_stream(value.device)
        torch.accelerator.set_stream(self._stream)
        try:
            return float(value)
        finally:
            torch.accelerator.set_stream(theirs)

    def read(self) -> None:
        page, unread = self._page, self._unread
        while unread and os.getpid() == self._pid and (unread[0].copied is None or unread[0].copied.query()):
            call, step, value, copied = unread.popleft()
            loss, was_finite = (
                float(value) if copied is None else self._fetch(value),
                math.isfinite(page.loss),
            )
            if page.calls - call < RING:
                page.ring[(call - 1) % RING].loss = loss
            if was_finite and not math.isfinite(loss):
                page.diverged_step = step
            page.loss, page.loss_step = loss, step
            while page.halts_at_divergence and not math.isfinite(loss):
                time.sleep(
                    1
                )  # the launcher ends the attempt, and no further snapshot may replace a sound one
