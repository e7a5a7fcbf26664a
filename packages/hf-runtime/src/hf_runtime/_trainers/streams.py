"""What the state of a `datasets` stream gets wrong."""

from typing import Any

from hf_runtime._checkpoint.state.parts import streams
from hf_runtime._checkpoint.state.parts.base import Stateful
from hf_runtime._trainers import order
from hf_runtime._trainers.resume import Resume

has_state = Stateful.handles


def state_suffices(loader: Any, resume: Resume) -> bool:
    """Whether a stream can go straight to its place. If not, it is read again from the start of the pass.

    A shuffled one does not save its buffer. Any starts each later pass where it was resumed, which cannot
    be undone in a persistent worker.
    """
    found = streams.inside(loader.dataset) if order.is_stream(loader) else []
    if found and getattr(loader, "persistent_workers", False):
        return False
    buffered = sum(each.buffer_size for each in streams.shuffles(found))
    if buffered and not resume.exact:
        resume.warn(
            "With `exact=False`, a resume within an epoch skips the samples in the stream's shuffle buffer: up "
            "to %d for each rank and worker. Others may repeat.",
            buffered,
        )
    return not (buffered and resume.exact)


def forget_place(loader: Any) -> None:
    """Call before the first pass after a resumed one."""
    for stream in streams.inside(loader.dataset) if order.is_stream(loader) else ():
        streams.rewind(stream)
