"""Suspending and resuming the `transformers` Trainer, which writes its own checkpoints."""

import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._notice.listener import start
from hf_runtime._trainers import files, resume_state, rng, weights
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.loss import StepLoss
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import Resume
from hf_runtime._trainers.schedules import Schedule
from hf_runtime._trainers.transformers import callback_state, trained_weights
from hf_runtime._trainers.transformers.checkpoints import (
    STATE_FILE,
    has_optimizer,
    keeping_the_last_good,
    search,
)
from hf_runtime._trainers.transformers.place import Place
from hf_runtime._trainers.transformers.snapshots import TrainerSnapshots

_PHASES = {
    "_save_checkpoint": "saving",
    "save_model": "saving",
    "_load_from_checkpoint": "restoring",
    "_load_optimizer_and_scheduler": "restoring",
}


class SuspendCallback(TrainerCallback):
    """Suspends just before the next step or epoch begins, when nothing is due on the last one any more."""

    boundary: StepBoundary
    resume: Resume
    snapshots: TrainerSnapshots | None

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._weights = trained_weights.Weights(trainer)
        self._schedule: Schedule | None = None
        self._forget(None)
        self._loss = StepLoss(is_scaled=trainer.args.fp16)
        around(trainer, "training_step", self._train)
        around(trainer, "_inner_training_loop", self._choose_source)
        around(trainer, "set_initial_training_values", self._plan)
        around(trainer, "create_scheduler", self._follow_schedule)
        around(trainer, "get_batch_samples", self._fetch)
        around(trainer, "_maybe_log_save_evaluate", self._log)
        around(trainer, "_save_checkpoint", self._save)
        around(trainer, "_load_from_checkpoint", self._load_weights)
        around(trainer, "_init_training_state", self._find_place)
        around(trainer, "_prepare_for_training", self._prepare)
        around(trainer, "_load_rng_state", self._load_draws)
        around(trainer, "evaluate", progress.evaluating)
        for name, phase in _PHASES.items():
            around(trainer, name, functools.partial(progress.during, phase))

    def _forget(self, checkpoint: str | None) -> None:
        self._checkpoint = checkpoint
        self._notes: list[dict[str, Any]] = []  # those whose sums this rank takes over
        self._note: dict[str, Any] | None = None
        self._saved_at = (0, 0, 0)
        self._diverged: Path | None = None
        self._logged: dict[str, Any] = {}
        self._owes_draws = checkpoint is not None
        self._owes_eval_on_start = False

    @property
    def _chosen_snapshot(self) -> dict[str, Any] | None:
        return self.snapshots.chosen if self.snapshots else None

    @property
    def _moment(self) -> tuple[int, int, int]:
        return self._trainer.state.global_step, self._place.epoch, len(self._trainer.state.log_history)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        start()
        trainer, note = self._trainer, self._note
        self._polled_step, self._switches = state.global_step, weights.Switches(trainer.model)
        reporting.restored(state.global_step or None, first_rank=state.is_world_process_zero)
        if not self._chosen_snapshot:
            self._announce()
        if state.global_step and args.eval_on_start:
            args.eval_on_start, self._owes_eval_on_start = False, True  # the first attempt did it
        self._given = callback_state.arguments(trainer)
        if self._checkpoint and not args.restore_callback_states_from_checkpoint:
            callback_state.restore(trainer, note and note.get("callbacks"), self.resume.warn)
        if note is not None:
            self._place.continue_schedule(self._schedule)
            weights.load_outside_models([trainer.optimizer], note.get("outside_model", {}))
            weights.load_gradients([trainer.optimizer], [note.get("gradients", {})], 1)
            # The Trainer logs the mean over the ranks.
            for each in self._notes:
                trainer._tr_loss += each["loss_since_log"].to(args.device) * (
                    args.world_size / note["layout"][0]
                )
            trainer._total_loss_scalar = note["loss_logged"]
            trainer._globalstep_last_logged = note["step_logged"]
            self._logged = note.get("logged", {})
            self._switches.load(note.get("switches", {}))

    def _announce(self) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._checkpoint:
            self.resume.loaded(self._checkpoint, step)
            if not has_optimizer(Path(self._checkpoint)):
                self.resume.warn(
                    "%s holds only weights, as `save_only_model` writes. The optimiser and the learning-rate "
                    "schedule start again, so this run will differ from an uninterrupted one.",
                    self._checkpoint,
                )
        if step < trainer.state.max_steps:
            self.resume.trains_on(self._checkpoint, step, functools.partial(search, trainer.args))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.eval_on_start |= self._owes_eval_on_start
        self._poll()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._poll()  # for a subclass whose loop fetches batches in its own way

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss.reached(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._note is not None:
            self._trainer._load_rng_state(self._checkpoint)  # the resumed epoch may have had no step left
        self._place.end_epoch()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._note is not None and "train_loss" in logs:
            # The Trainer has divided the whole run's loss by this attempt's steps.
            mean = self._trainer._total_loss_scalar / state.global_step
            logs["train_loss"] = state.log_history[-1]["train_loss"] = mean

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.eval_on_start |= self._owes_eval_on_start

    def _fetch(self, original: Any, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._poll()
        batches = self._place.batches(batches)
        if self._note is not None:
            self._trainer._load_rng_state(self._checkpoint)  # the Trainer would only after this fetch
        return original(batches, *args, **kwargs)

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss.add(loss := original(*args, **kwargs))  # before the Trainer's filter hides a NaN
        return loss

    def _log(self, original: Any, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        """An epoch's entry tells of its last step, which an earlier attempt may have taken."""
        if kwargs.get("learning_rate") is not None:
            self._logged = {"grad_norm": grad_norm, "learning_rate": kwargs["learning_rate"]}
        elif "learning_rate" in kwargs and self._logged:
            grad_norm, kwargs["learning_rate"] = self._logged["grad_norm"], self._logged["learning_rate"]
        return original(loss, grad_norm, *args, **kwargs)

    def _poll(self) -> None:
        step, self._polled_step = self._polled_step, self._trainer.state.global_step
        if step != self._polled_step:
            self.boundary.reached(self._polled_step)

    def save_to_suspend(self) -> None:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        is_periodic = self._saved_at[0] == state.global_step
        # A model that transformers sharded as it loaded has no way to save its optimiser.
        weights_only = args.save_only_model and getattr(
            trainer, "is_distributed_loading_by_transformers", False
        )
        if self._saved_at == self._moment and not args.save_only_model:
            self._write_note()
            return
        if not is_periodic and getattr(state, "best_global_step", None) == state.global_step:
            state.best_global_step = None  # an uninterrupted run has no checkpoint to choose at this step
        setting, args.save_only_model = args.save_only_model, weights_only
        try:
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        finally:
            args.save_only_model = setting
        if not is_periodic:
            trainer.control = trainer.callback_handler.on_save(args, state, trainer.control)

    def _folder(self) -> Path:
        trainer = self._trainer
        root = trainer._get_output_dir(getattr(trainer, "_trial", None))
        return Path(root, f"checkpoint-{trainer.state.global_step}")

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        began_at, trainer, folder = time.time(), self._trainer, self._folder()
        state = trainer.state
        self.resume.keeps_a_step()
        if trainer.args.should_save:
            (folder / STATE_FILE).unlink(missing_ok=True)  # or a torn rewrite would look whole
        not_finite = self._write_note()
        self._weights.saves_into = folder
        try:
            with keeping_the_last_good(trainer.args, folder, state.global_step, is_finite=not not_finite):
                result = original(*args, **kwargs)
        finally:
            self._weights.saves_into = None
        self._saved_at = self._moment
        if not not_finite:
            reporting.saved(state.global_step, folder, began_at, first_rank=state.is_world_process_zero)
            return result
        self.resume.diverged(folder, not_finite)
        earlier, self._diverged = self._diverged, folder
        is_spare = earlier and earlier != folder and str(earlier) != state.best_model_checkpoint
        if earlier and is_spare and trainer.args.save_total_limit and trainer.args.should_save:
            files.remove(earlier)
        return result

    def _write_note(self) -> str | None:
        """Returns the name of a parameter that is not finite."""
        trainer, args = self._trainer, self._trainer.args
        not_finite = weights.not_finite([trainer.model], filter(None, [trainer.optimizer]))
        if hasattr(trainer, "_tr_loss"):
            resume_state.write(
                self._folder(), args.process_index, args.world_size, self.make_note(), not_finite
            )
        return not_finite

    def make_note(self) -> Any:
        trainer = self._trainer
        optimizers = [] if trained_weights.is_sharded(trainer) else [trainer.optimizer]
        outside = weights.outside_models([trainer.model], optimizers)
        gradients = weights.gradients(optimizers, optimizers) if outside else {}
        note = {
            **self._place.note(self._schedule),
            "loss_since_log": trainer._tr_loss,
            "loss_logged": trainer._total_loss_scalar,
            "step_logged": trainer._globalstep_last_logged,
            "logged": self._logged,
            "callbacks": self._given,
            "switches": self._switches.turned(),
            "outside_model": outside,
            # The Trainer clears only the model's.
            "gradients": {index: gradients[index].cpu() for index in outside.keys() & gradients.keys()},
        }
        return rng.storable(note)

    def _choose_source(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.snapshots:
            kwargs["resume_from_checkpoint"] = self.snapshots.choose(kwargs.get("resume_from_checkpoint"))
            if self.snapshots.chosen and self._trainer.args.auto_find_batch_size:
                args = (min(args[0], self.snapshots.chosen["note"]["layout"][1]), *args[1:])
        self._forget(kwargs.get("resume_from_checkpoint"))
        output = original(*args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"]) if self._note else output

    def _plan(self, original: Any, args: Any, loader: Any, *rest: Any, **kwargs: Any) -> Any:
        epochs, *others = original(args, loader, *rest, **kwargs)
        self._place = Place(self._trainer, loader, self.resume)
        if self._checkpoint is None:
            return epochs, *others
        if snapshot := self._chosen_snapshot:
            self._note, state = snapshot["note"], snapshot["state"]
            # This rank has only one rank's note, which stands for all.
            self._notes = [snapshot["note"]] * len(
                range(args.process_index, snapshot["note"]["layout"][0], args.world_size)
            )
        else:
            folder = Path(self._checkpoint)
            state = (folder / STATE_FILE).read_text(encoding="utf-8")
            if ranks := resume_state.ranks_of(folder):
                self._notes = resume_state.share(folder, ranks, args.process_index, args.world_size)
                is_own = self._notes and self._place.fits(self._notes[0])
                self._note = self._notes[0] if is_own else resume_state.read(folder, 0, ranks)
        step = json.loads(state)["global_step"]
        self._place.load(self._note, step)
        return self._place.epochs_needed(step, epochs), *others

    def _find_place(
        self, original: Any, max_steps: int, per_epoch: int, epochs: int, checkpoint: Any, *rest: Any
    ) -> tuple[int, int]:
        if self.snapshots and self.snapshots.chosen:
            with self.snapshots.state_folder() as folder:
                inferred = original(max_steps, per_epoch, epochs, folder, *rest)
        else:
            inferred = original(max_steps, per_epoch, epochs, checkpoint, *rest)
        place, state = self._place.begin(inferred), self._trainer.state
        if checkpoint is not None and state.global_step >= state.max_steps:
            return epochs, 0  # the Trainer would take one step too many
        return place

    def _follow_schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result, scheduler = original(*args, **kwargs), self._trainer.lr_scheduler
        if self._schedule is None or self._schedule.scheduler is not scheduler:
            self._schedule = Schedule.of(scheduler)
        return result

    def _prepare(self, original: Any, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        if not (self.snapshots and self.snapshots.chosen):
            return original(max_steps, loader, checkpoint)
        prepared = original(max_steps, loader, None)
        self.snapshots.load()
        return prepared

    def _load_weights(self, original: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not (self.snapshots and self.snapshots.replaces(resume_from_checkpoint)):
            original(resume_from_checkpoint, *args, **kwargs)

    def _load_draws(self, original: Any, checkpoint: Any) -> None:
        if not self._owes_draws:
            return
        self._owes_draws, loaders = False, [self._trainer.callback_handler.train_dataloader]
        original(checkpoint)
        rng.warn_of_workers(loaders, mid_epoch=self._place.position.has_begun)
        if self._note is not None and self._place.is_exact:
            rng.restore(self._note["draws"], loaders)
