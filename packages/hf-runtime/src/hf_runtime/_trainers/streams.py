"""What the state of a `datasets` stream gets wrong."""

from collections.abc import Iterator
from typing import Any

from hf_runtime._checkpoint.state.parts.base import Stateful
from hf_runtime._trainers import order
from hf_runtime._trainers.resume import Resume

has_state = Stateful.handles
_FEW = 10_000  # a longer list holds samples, not other streams


def state_suffices(loader: Any, resume: Resume) -> bool:
    """Whether a stream can go straight to its place. If not, it is read again from the start of the pass.

    A shuffled one does not save its buffer. Any starts each later pass where it was resumed, which cannot
    be undone in a persistent worker.
    """
    parts = list(_parts(loader))
    if parts and getattr(loader, "persistent_workers", False):
        return False
    buffered = sum(
        part.buffer_size for part in parts if type(part).__name__ == "BufferShuffledExamplesIterable"
    )
    if buffered and not resume.exact:
        resume.warn(
            "With `exact=False`, a resume within an epoch skips the samples in the stream's shuffle buffer: up "
            "to %d for each rank and worker. Others may repeat.",
            buffered,
        )
    return not (buffered and resume.exact)


def forget_place(loader: Any) -> None:
    """Call before the first pass after a resumed one."""
    for part in _parts(loader):
        if getattr(part, "_starting_state_dict", None):
            part._starting_state_dict = None


def _parts(loader: Any) -> Iterator[Any]:
    """The objects of `datasets` that the loader reads from, also through streams of the user's own."""
    parts, seen = [loader.dataset] if order.is_stream(loader) else [], set()
    while parts:
        part = parts.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(part).__mro__):
            yield part
        if isinstance(part, list | tuple | dict):
            if len(part) < _FEW:
                parts += part.values() if isinstance(part, dict) else part
        elif hasattr(type(part), "__iter__"):
            parts += getattr(part, "__dict__", {}).values()
