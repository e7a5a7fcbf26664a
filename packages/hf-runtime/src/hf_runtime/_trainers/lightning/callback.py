"""The callback for Lightning, under either of its package names."""

import functools
import importlib
import signal
import time
from pathlib import Path
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._notice.listener import listener
from hf_runtime._trainers import resume_state, weights
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.lightning.checkpoints import KEY, keep_last_finite, root_of, search
from hf_runtime._trainers.lightning.loops import Loops, from_all_ranks
from hf_runtime._trainers.lightning.snapshots import LightningSnapshots
from hf_runtime._trainers.loss import StepLoss
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import Resume

_SAVER_STATE = ("_last_global_step_saved", "_defer_save_until_validation")


def new_callback(package: str) -> Any:
    # Lightning pickles callbacks for `ddp_spawn`, and a class made here has no name to import.
    kept = ("known", "boundary", "resume", "is_first_fit")
    members = {
        "__reduce__": lambda self: (new_callback, (package,), {name: getattr(self, name) for name in kept})
    }
    return type("SuspendCallback", (SuspendHooks, importlib.import_module(package).Callback), members)()


class SuspendHooks:
    known: dict[str, Any]  # each `ModelCheckpoint` that `attach` saw, and the folder that it was given
    boundary: StepBoundary
    resume: Resume
    is_first_fit: bool  # since `attach`
    snapshots: LightningSnapshots | None = None
    _loops: Loops | None = None
    _is_fitting = False
    _sanity_steps = 0
    _told_step = 0
    not_finite: str | None = None  # in the latest save

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if self._is_fitting:
            listener().start()
            self._handler = signal.getsignal(signal.SIGTERM)
            self._began_at = time.time()
            self.resume.is_first_rank = trainer.is_global_zero  # `ddp_spawn` copies the first rank's
            if self._loops is None:
                self._loops = Loops(trainer, lambda: self._poll(trainer), lambda: self.resume)
                self._show_phases(trainer)
            if self.boundary.snapshots:
                self.snapshots = self.snapshots or LightningSnapshots(trainer)
                self.snapshots.begin(self.boundary.snapshots, self.resume, self.is_first_fit)
            self._is_first_fit, self.is_first_fit = self.is_first_fit, False

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._loops is not None:
            self._loops.follow_schedules()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if listener().backend.takes_signals:
            # Lightning has added a handler since, which would end each rank at once and unsaved.
            signal.signal(signal.SIGTERM, self._handler)
        self._told_step, self._loss = (
            trainer.global_step,
            StepLoss(is_scaled=trainer.precision.startswith("16")),
        )
        reporting.restored(trainer.global_step or None, first_rank=trainer.is_global_zero)
        if not (self.snapshots and self.snapshots.has_resumed):
            if trainer.ckpt_path:
                self.resume.loaded(trainer.ckpt_path, trainer.global_step)
            if trainer.ckpt_path or self._is_first_fit:
                self.resume.trains_on(
                    trainer.ckpt_path, trainer.global_step, functools.partial(search, trainer)
                )
        if any(saver.state_key not in self.known for saver in trainer.checkpoint_callbacks):
            self.resume.warn(
                "A `ModelCheckpoint` was added after `attach`, which may not find its files after a crash. "
                "Give it to the Trainer instead."
            )

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._loss.add(outputs.get("loss") if isinstance(outputs, dict) else outputs)
        if trainer.global_step != self._told_step:  # it stands still while gradients accumulate
            self._told_step = trainer.global_step
            self._loss.reached(trainer.global_step)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._sanity_steps:
            trainer.num_sanity_val_steps, self._sanity_steps = self._sanity_steps, 0  # for a later `fit`

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._loops is not None:
            self._loops.has_validated = True

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loops is None or not self._is_fitting:
            return
        point = self._loops.point()
        checkpoint[KEY] = {
            "version": resume_state.VERSION,
            "root": root_of(trainer),
            "began_at": self._began_at,
            "saved_at": time.time(),
            "batches": trainer.fit_loop.epoch_loop.batch_progress.total.processed,
            "point": point,
            "ranks": [],
            "savers": {
                saver.state_key: {name: getattr(saver, name) for name in _SAVER_STATE if hasattr(saver, name)}
                for saver in trainer.checkpoint_callbacks
            },
        }
        if self.snapshots and self.snapshots.is_taking:  # each rank keeps its own, and waits for no other
            shared = self._loops.capture_shared(averages=False)
            checkpoint[KEY] |= {
                "ranks": [self._loops.capture()],
                "world_size": trainer.world_size,
                "shared": shared,
            }
            return
        checkpoint[KEY]["not_finite"] = self.not_finite
        if point:
            checkpoint[KEY]["ranks"] = from_all_ranks(self._loops.capture())
            checkpoint[KEY]["shared"] = self._loops.capture_shared(averages=True)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loops is None or not self._is_fitting:
            return
        note = checkpoint.get(KEY)
        if note is not None:
            resume_state.check_version(note, trainer.ckpt_path)
            self._began_at = note["began_at"]
            if not note["batches"]:
                return  # the tuner is going back to the start
        self._continue_savers(trainer, checkpoint)
        if note is None or note["point"] is None:
            self.resume.warn(
                "%s was saved without `attach`, or in an unfinished step or epoch. Lightning resumes in its own way: "
                "random draws will differ, and that epoch's samples and work that was due may be skipped or repeated.",
                trainer.ckpt_path,
            )
            return
        if len(note["ranks"]) != trainer.world_size:
            self.resume.on_other_ranks(trainer.ckpt_path, len(note["ranks"]), trainer.world_size)
        self._loops.expect(note)
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # we load each rank's own
        self._sanity_steps, trainer.num_sanity_val_steps = trainer.num_sanity_val_steps, 0  # done already

    def _poll(self, trainer: Any) -> None:
        # The tuner takes the callbacks away for its trial steps, whose weights it will discard.
        if self in trainer.callbacks:
            self.boundary.reached(trainer.global_step)

    def _continue_savers(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        for saver in trainer.checkpoint_callbacks:
            key = saver.state_key
            earlier = checkpoint.get("callbacks", {}).get(key, {})
            # A logger starts a new folder for each attempt, in which the best scores would be forgotten.
            folder = earlier.get("dirpath")
            if (
                folder
                and trainer.loggers
                and self.known.get(key, "") is None
                and _is_beside(Path(folder), Path(saver.dirpath))
            ):
                saver.dirpath = folder
            if KEY in checkpoint:
                vars(saver).update(checkpoint[KEY]["savers"].get(key, {}))
            made = filter(None, (earlier.get("best_model_path"), earlier.get("last_model_path")))
            if any(Path(path).resolve() == Path(trainer.ckpt_path).resolve() for path in made):
                saver._last_global_step_saved = checkpoint["global_step"]  # it notes this only after a save
                saver._defer_save_until_validation = False

    def _show_phases(self, trainer: Any) -> None:
        around(trainer, "save_checkpoint", functools.partial(self._save, trainer))
        around(trainer, "save_checkpoint", functools.partial(progress.during, "saving"))
        around(trainer.fit_loop.epoch_loop.val_loop, "run", progress.evaluating)
        for name in ("_restore_modules_and_callbacks", "restore_training_state"):
            around(trainer._checkpoint_connector, name, functools.partial(progress.during, "restoring"))

    def _save(self, trainer: Any, original: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("weights_only", any(args[:1])):
            original(filepath, *args, **kwargs)
            return
        self.resume.keeps_a_step()
        own = weights.not_finite([trainer.lightning_module], trainer.optimizers) if self._is_fitting else None
        before, self.not_finite = self.not_finite, next(filter(None, from_all_ranks(own)), None)
        if self.not_finite and not before:
            if trainer.is_global_zero:
                self.resume.diverged(f"Step {trainer.global_step}", self.not_finite)
                keep_last_finite(trainer, self._began_at)
            trainer.strategy.barrier()
        original(filepath, *args, **kwargs)
        if not self.not_finite:
            progress.saved(trainer.global_step)


def _is_beside(earlier: Path, now: Path) -> bool:
    """Whether both are `VERSION/checkpoints` of one logger."""
    return earlier.resolve().parent.parent == now.resolve().parent.parent and earlier.is_dir()
