"""Follows torchtitan's Trainer. The step boundary is its question whether to go on."""

import functools
from pathlib import Path
from typing import Any

import torch

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.state import randomness
from hf_runtime._trainers import files, resume_state, weights
from hf_runtime._trainers.files import is_url
from hf_runtime._trainers.framework import FrameworkAdapter, why_diverged
from hf_runtime._trainers.loss import StepLoss
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import TORN, Named, Resume, Saved, Search, is_same

_DEGREES = ("world_size", "dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "etp")


class TorchtitanAdapter(FrameworkAdapter):
    def __init__(self, trainer: Any, manager: Any, load_step: int) -> None:
        super().__init__(trainer, "torchtitan")
        if not manager.enable or manager.load_only or is_url(manager.folder):
            raise ValueError(
                "torchtitan must be able to save. Give `--checkpoint.enable`, without `--checkpoint.load_only`, "
                "and a folder on a file system that all nodes share."
            )
        if getattr(manager, "ft_manager", None):
            raise ValueError(
                "With `--fault_tolerance.enable`, torchft recovers the job. Leave one of the two out."
            )
        self._manager, self.root, self._load_step = manager, Path(manager.folder).absolute(), load_step
        self.layout = {name: getattr(trainer.parallel_dims, name, None) for name in _DEGREES}
        self._loss = StepLoss()

    def checkpoints(self) -> Search:
        """Step 0 holds only first weights, and so is no progress."""
        steps = {folder: step for folder, step in files.numbered(self.root, r"step-([0-9]+)").items() if step}
        found = [
            Saved(folder, step, functools.partial(_flaw, folder), resume_state.first(folder).get("saved_at"))
            for folder, step in steps.items()
        ]
        return Search(self.root, True, found, had_whole=any(map(_is_whole, steps)))

    def named(self, resume: Resume) -> Named | None:
        step = self._load_step
        return Named(str(self.root / f"step-{step}"), f"--checkpoint.load_step {step}") if step >= 0 else None

    def why_no_snapshots(self) -> str | None:
        return None

    def skips_finished_job(self) -> bool:
        """Its last step holds only weights, which torchtitan would fail to resume from."""
        last = self.root / f"step-{(steps := self.trainer.job_config.training.steps)}"
        if self._load_step >= 0 or not self.on_first_rank(lambda: resume_state.first(last).get("is_export")):
            return False
        self.trainer.step = steps
        if torch.distributed.get_rank() == 0:
            reporting.announce(
                f"This job has finished already, with {last}. To train again, use another folder."
            )
        return True

    def load(self, original: Any) -> bool:
        """In place of the manager's own."""
        trainer, manager, start = self.trainer, self._manager, None if self.snapshot else self.resume.start
        given = manager.folder, manager.exclude_from_loading
        if start and not is_same(start, self.root / f"step-{self._load_step}"):
            manager.exclude_from_loading = []  # that was for the job's first load
        step = int(Path(start).name.removeprefix("step-")) if start else 0
        if not start and not _is_whole(self.root / "step-0"):
            manager.folder, step = str(self.root / "none"), -1  # it takes any folder for progress, ours too
        try:
            has_loaded = bool(self.snapshot) or progress.during("restoring", original, step=step)
        finally:
            manager.folder, manager.exclude_from_loading = given
        if note := self.begin(trainer.step, start):
            randomness.restore(note["draws"])
        self.step = trainer.step
        around(manager, "save", self._save)
        around(trainer, "forward_backward_step", self._pass)
        around(trainer, "train_step", self._step)
        around(trainer, "should_continue_training", self._goes_on)
        if hasattr(trainer, "validator"):
            around(trainer.validator, "validate", progress.evaluating)
        return has_loaded

    def _pass(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loss, dims = original(*args, **kwargs), self.trainer.parallel_dims
        if getattr(self.trainer, "pp_has_last_stage", True):
            self._loss.add(
                loss, dims.dp_replicate * dims.dp_shard * dims.cp
            )  # it is a share of all ranks' tokens
        return loss

    def _step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._loss.reached(self.trainer.step)
        return result

    def _goes_on(self, original: Any) -> Any:
        self.tell_of_save()
        if (goes_on := original()) and self.trainer.step != self.step:
            self.reached(self.trainer.step)
        return goes_on

    def prepare_snapshot(self) -> bool:
        return True  # the host may stay ahead of the device

    def live(self) -> dict[str, Any]:
        """The containers' own state dicts take an optimiser step, and the inner optimisers can be held back."""
        trainer = self.trainer
        return {**self._manager.states, "model": trainer.model_parts, "optimizer": list(trainer.optimizers)}

    def note(self, step: int) -> dict[str, Any]:
        return {"draws": randomness.capture()}

    def not_finite(self) -> str | None:
        return weights.not_finite(self.trainer.model_parts, [])

    def save(self) -> None:
        manager, interval = self._manager, self._manager.interval
        if not self.has_saved:
            manager.interval = 1
            manager.save(self.step)
            manager.interval = interval
        manager._async_wait()
        self.tell_of_save()
        torch.distributed.barrier()

    def _save(self, original: Any, curr_step: int, last_step: bool = False) -> Any:
        if not self._manager._should_save(curr_step, last_step):
            return original(curr_step, last_step)
        is_export = last_step and self._manager.last_save_model_only
        with self.saving(curr_step, self.root / f"step-{curr_step}", is_export=is_export):
            return original(curr_step, last_step)

    def is_save_whole(self) -> bool:
        writing = self._manager.save_future
        return writing is None or (writing.done() and not writing.exception())


def _is_whole(folder: Path) -> bool:
    return (folder / ".metadata").exists()


def _flaw(folder: Path) -> str | None:
    if resume_state.first(folder).get("is_export"):
        return "it holds only the weights, as torchtitan writes its last step"
    return why_diverged(folder) if _is_whole(folder) else TORN
