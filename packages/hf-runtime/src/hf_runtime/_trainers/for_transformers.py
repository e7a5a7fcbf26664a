"""The callback for the `transformers` Trainer, which writes its own checkpoints."""

import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .._checkpoint import progress
from .._listener import start
from .._suspend import go_suspend, should_suspend
from . import resume


class SuspendCallback(TrainerCallback):
    def __init__(self) -> None:
        self._suspending = False
        self._step_ended_at = time.time()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        start()
        progress.restored(state.global_step or None, first_rank=state.is_world_process_zero)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step_ended_at = time.time()
        if should_suspend() and state.global_step < state.max_steps:
            self._suspending = control.should_save = True
            control.should_evaluate = False  # there may be only seconds left

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        path = Path(args.output_dir, f"checkpoint-{state.global_step}")
        progress.saved(state.global_step, path, self._step_ended_at, first_rank=state.is_world_process_zero)
        if self._suspending:
            args.distributed_state.wait_for_everyone()
            go_suspend()


def attach(trainer: Any) -> str | None:
    if not any(isinstance(callback, SuspendCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(SuspendCallback())
    return resume.newest_whole(
        resume.numbered(Path(trainer.args.output_dir), r"checkpoint-([0-9]+)"), _is_whole
    )


def _is_whole(folder: Path) -> bool:
    """The Trainer writes in place, and its state file last."""
    archives = (*folder.glob("*.pt"), *folder.glob("*.pth"))
    return resume.is_whole_json(folder / "trainer_state.json") and all(map(resume.is_whole_archive, archives))
