"""What `attach` asks of Lightning."""

import logging
import time
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint import reporting
from hf_runtime._files import sync
from hf_runtime._trainers import files
from hf_runtime._trainers.base import Adapter, StepBoundary
from hf_runtime._trainers.lightning.callback import SuspendHooks, new_callback
from hf_runtime._trainers.lightning.checkpoints import SUSPENDED, is_in_a_version, search
from hf_runtime._trainers.resume import Resume, Search

_log = logging.getLogger("hf_runtime")


class TrainerAdapter(Adapter):
    def checkpoints(self) -> Search:
        return search(self.trainer, _log.warning) if self.trainer.is_global_zero else search(self.trainer)

    def come_late(self, ckpt_path: Any) -> None:
        """For `hf_runtime.auto`, which meets the Trainer only at `fit`, perhaps after a validation or a tuner."""
        trainer = self.trainer
        if trainer._checkpoint_connector._user_managed:  # else that is only what it loaded last
            ckpt_path, trainer.ckpt_path = ckpt_path or trainer.ckpt_path, None
        self.asked_for = None if ckpt_path in ("last", "hpc") else ckpt_path
        trainer._hf_runtime_is_late = True
        for saver in trainer.checkpoint_callbacks:
            if is_in_a_version(getattr(saver, "dirpath", None), trainer):
                saver.dirpath = None  # Lightning chose it, and will again

    def why_no_snapshots(self) -> str | None:
        if any(cls.__name__ == "DeepSpeedStrategy" for cls in type(self.trainer.strategy).__mro__):
            return "it does not work with DeepSpeed under Lightning"
        is_url = files.is_url(self.trainer.default_root_dir)
        return "it needs a `default_root_dir` on a file system that all nodes share" if is_url else None

    def install(self, boundary: StepBoundary) -> None:
        _check_settings(trainer := self.trainer, boundary.resume)
        if not any(isinstance(callback, SuspendHooks) for callback in trainer.callbacks):
            trainer.callbacks.append(new := new_callback(self.package))
            new.known = {
                each.state_key: getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks
            }
        self._ours = ours = next(each for each in trainer.callbacks if isinstance(each, SuspendHooks))
        ours.boundary, ours.resume, ours.is_first_fit = boundary, boundary.resume, True

    def live_state(self) -> tuple[dict[str, Any], bytes]:
        assert self._ours.snapshots is not None
        return self._ours.snapshots.live_state()

    def save(self) -> None:
        began_at, trainer = time.time(), self.trainer
        folder = Path(trainer.default_root_dir)
        scratch, path = folder / ".suspending.ckpt", folder / f"suspended-{trainer.global_step}.ckpt"
        if trainer.is_global_zero:
            files.remove(scratch)
        trainer.strategy.barrier()
        trainer.save_checkpoint(scratch)  # a file, or a folder under a sharded strategy
        trainer.strategy.checkpoint_io.teardown()  # waits for a writer that works in the background
        if trainer.is_global_zero:
            for written in (scratch, *scratch.glob("**/*")):
                sync(written)
            if path.is_dir() or scratch.is_dir():
                files.remove(path)
            scratch.replace(path)
            sync(folder)
            if not self._ours.not_finite:
                files.prune(path, SUSPENDED)
        trainer.strategy.barrier()
        if not self._ours.not_finite:
            reporting.saved(trainer.global_step, path, began_at, first_rank=trainer.is_global_zero)


def _check_settings(trainer: Any, resume: Resume) -> None:
    if files.is_url(trainer.default_root_dir):
        resume.refuse(
            f"`attach` can neither suspend into {trainer.default_root_dir} nor resume from there",
            "Make `default_root_dir` a folder on a file system that all nodes share",
        )
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "save_weights_only", False):
            resume.warn(
                "A `ModelCheckpoint` has `save_weights_only`, so no run can resume from its files. To survive a "
                "crash, turn that off or add a second `ModelCheckpoint`."
            )
        if files.is_url(getattr(saver, "dirpath", None)):
            resume.warn(
                "`attach` cannot resume from %s. Use a folder on a file system that all nodes share.",
                saver.dirpath,
            )
