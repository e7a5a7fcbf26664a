"""Our patches of torch, which see the steps, waits, saves and restores of a script that never calls us."""

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hf_spawn._rank import recording
from hf_spawn._rank.import_hook import when_imported
from hf_spawn._rank.torch_hooks import optimizer_steps, waits

# Module -> the function that does the work, and its phase. Where there is an inner one, the public one stays as it is.
_CHECKPOINT_FUNCTIONS = {
    "torch.serialization": {"_save": "saving", "_load": "restoring"},
    "torch.distributed.checkpoint.state_dict_saver": {"_save_state_dict": "saving"},
    "torch.distributed.checkpoint.state_dict_loader": {"_load_state_dict": "restoring"},
    "safetensors.torch": {"serialize_file": "saving", "load_file": "restoring"},
}


def install() -> None:
    callbacks: dict[str, Callable[[Any], None]] = dict.fromkeys(_CHECKPOINT_FUNCTIONS, _watch_checkpoints)
    callbacks["torch"] = _watch_torch
    callbacks["torch.distributed._functional_collectives"] = waits.watch_functional_collectives
    callbacks["torch.utils.file_baton"] = _watch_build_locks
    when_imported(callbacks)


def _watch_torch(torch: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):  # some other package of that name
        optimizer_steps.watch(torch)
        waits.watch_collectives(torch)
        waits.watch_ddp(torch)


def _watch_build_locks(module: Any) -> None:
    """A rank that is killed in a build leaves torch's lock file, for which every later attempt would wait."""
    baton = module.FileBaton
    try_acquire, release = baton.try_acquire, baton.release

    def show(path: Any) -> None:
        if recorder := recording.recorder:
            with contextlib.suppress(OSError, ValueError):  # it is gone, or its path is too long
                recorder.page.build_lock_ns = os.stat(path).st_mtime_ns if path else 0
                recorder.page.build_lock = os.fsencode(path and os.path.abspath(path))

    @functools.wraps(try_acquire)
    def try_acquire_and_show(self: Any) -> Any:
        if is_ours := try_acquire(self):
            show(self.lock_file_path)
        return is_ours

    @functools.wraps(release)
    def release_and_show(self: Any) -> None:
        release(self)
        show("")

    baton.try_acquire, baton.release = try_acquire_and_show, release_and_show


def _watch_checkpoints(module: Any) -> None:
    for name, phase in _CHECKPOINT_FUNCTIONS[module.__name__].items():
        if function := getattr(module, name, None):
            setattr(module, name, _in_phase(function, phase))


def _in_phase(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def in_phase(*args: Any, **kwargs: Any) -> Any:
        recorder = None if waits.is_traced() else recording.recorder
        if (
            recorder is None
            or recorder.phases
            or threading.current_thread() is not threading.main_thread()
            or (name == "restoring" and recorder.page.steps)  # a dataset's files
            or (name == "saving" and not recorder.page.steps and _is_to_memory(sys._getframe(1)))
        ):
            return function(*args, **kwargs)
        with recorder.phase(name):
            return function(*args, **kwargs)

    return in_phase


def _is_to_memory(torch_save: FrameType) -> bool:
    """As when Megatron prepares a load."""
    return isinstance(torch_save.f_locals.get("f"), io.BytesIO)
