"""Sees the steps, saves and restores of a script that never calls us."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from hf_spawn._protocol.progress_page import phase_index
from hf_spawn._rank import recording, waits
from hf_spawn._rank.import_hook import when_imported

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
    when_imported(callbacks)


def _watch_torch(torch: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):  # some other package of that name
        _watch_optimizers(torch, sys.modules["torch.optim.optimizer"])
        waits.watch_collectives(torch)
        waits.watch_ddp(torch)


def _watch_optimizers(torch: Any, hooks: Any) -> None:
    is_traced = torch.compiler.is_dynamo_compiling
    before_first: list[int | None] = []

    def before_step(optimizer: Any) -> None:
        if not before_first:
            before_first.append(_steps_taken(optimizer))

    def after_step(optimizer: Any) -> None:
        if recorder := recording.recorder:
            if before_first:
                first_step.remove()
                _number_from(recorder, before_first.pop(), optimizer)
            recorder.count(recording.OPTIMIZER, id(optimizer))

    def as_hook(function: Callable[[Any], None]) -> Callable[..., None]:
        # torch ends the graph around an optimizer's step in any case.
        untraced = torch._disable_dynamo(function)
        return lambda optimizer, args, kwargs: (untraced if is_traced() else function)(optimizer)

    first_step = hooks.register_optimizer_step_pre_hook(as_hook(before_step))
    hooks.register_optimizer_step_post_hook(as_hook(after_step))


def _steps_taken(optimizer: Any) -> int | None:
    """What the optimizer's own state says, as Adam's does: 0 if it has none, and None if it does not count."""
    state = next(iter(optimizer.state.values()), None)
    try:
        return int(state.get("step", optimizer.param_groups[0].get("step"))) if state else 0
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None


def _number_from(recorder: recording.Recorder, taken: int | None, optimizer: Any) -> None:
    if taken is not None and (taken or optimizer.state) and not recorder.page.is_numbered:
        recorder.resume_after(taken)
        # A new optimizer may train weights that were loaded: the first ones, or those of an earlier attempt.
        has_loaded = recorder.page.phases_done[phase_index("restoring")] or "safetensors" in sys.modules
        recorder.page.may_have_resumed = not taken and bool(has_loaded)


def _watch_checkpoints(module: Any) -> None:
    for name, phase in _CHECKPOINT_FUNCTIONS[module.__name__].items():
        if function := getattr(module, name, None):
            setattr(module, name, _in_phase(function, phase))


def _in_phase(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def in_phase(*args: Any, **kwargs: Any) -> Any:
        recorder = recording.recorder
        if (
            recorder is None
            or recorder.phases
            or threading.current_thread() is not threading.main_thread()
            or (name == "restoring" and recorder.page.steps)  # a dataset's files
        ):
            return function(*args, **kwargs)
        with recorder.phase(name):
            return function(*args, **kwargs)

    return in_phase
