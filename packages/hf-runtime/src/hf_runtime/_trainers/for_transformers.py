"""Suspending and resuming the `transformers` Trainer, which writes its own checkpoints."""

import functools
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from hf_runtime._api.suspend import go_suspend, should_suspend
from hf_runtime._checkpoint import progress
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import start
from hf_runtime._trainers import draws, notes
from hf_runtime._trainers.hooks import around
from hf_runtime._trainers.position import Position
from hf_runtime._trainers.transformers_checkpoints import STATE_FILE, newest_whole
from hf_runtime._trainers.transformers_snapshots import TrainerSnapshots
from hf_runtime._trainers.transformers_weights import load_renamed

_log = logging.getLogger("hf_runtime")
_PHASES = {
    "_save_checkpoint": "saving",
    "save_model": "saving",
    "_load_from_checkpoint": "restoring",
    "_load_optimizer_and_scheduler": "restoring",
}
_INEXACT_SETTINGS = {
    "save_only_model": "the Trainer's periodic checkpoints lack the optimiser and the schedule, and a resume "
    "from one of them starts both again",
    "ignore_data_skip": "a resume starts the epoch's data again",
    "dataloader_persistent_workers": "a resume starts the workers again, which shifts later random draws",
}


def attach(trainer: Any, snapshot_every: int | None) -> str | None:
    for name, effect in _INEXACT_SETTINGS.items():
        if getattr(trainer.args, name):
            _log.warning("With `%s`, %s. Turn it off to resume exactly.", name, effect)
    if not getattr(trainer.args, "dataloader_in_order", True):
        _log.warning("Without `dataloader_in_order`, a resume may skip or repeat samples. Turn it on.")
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, SuspendCallback) for callback in callbacks):
        # First, so that a job suspends before other callbacks begin an epoch.
        callbacks.insert(0, SuspendCallback(trainer))
    path = newest_whole(trainer.args)
    ours = next(callback for callback in callbacks if isinstance(callback, SuspendCallback))
    ours.snapshots = TrainerSnapshots(trainer, snapshot_every, path) if snapshot_every else None
    return path


class SuspendCallback(TrainerCallback):
    """Suspends just before the next step or epoch begins, when nothing is due on the last one any more."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.snapshots: TrainerSnapshots | None = None
        self._forget()
        if hasattr(trainer, "_prepare_for_training"):
            around(trainer, "_inner_training_loop", self._choose_source)
            around(trainer, "_prepare_for_training", self._prepare)
        around(trainer, "get_batch_samples", self._fetch)
        around(trainer, "_save_checkpoint", self._save)
        self._loading: str | None = None
        around(trainer, "_load_from_checkpoint", self._load_weights)
        around(trainer, "_issue_warnings_after_load", self._check_weights)
        for name, phase in _PHASES.items():
            if hasattr(trainer, name):
                around(trainer, name, functools.partial(watchers.during, phase))
        if hasattr(trainer, "_init_training_state"):
            around(trainer, "_init_training_state", self._find_place)
            around(trainer, "_load_rng_state", self._load_draws)
        else:
            _log.warning("This release of transformers cannot resume exactly. Upgrade it.")

    def _forget(self) -> None:
        self._epoch, self._position = 0, Position()
        self._note: dict[str, Any] | None = None
        self._resumed_from: str | None = None
        self._saved_at = (0, 0, 0)
        self._owes_eval_on_start = self._has_whole_loss = False

    @property
    def _loaders(self) -> list[Any]:
        return [self._trainer.callback_handler.train_dataloader]

    @property
    def _moment(self) -> tuple[int, int, int]:
        return self._trainer.state.global_step, self._epoch, len(self._trainer.state.log_history)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        start()
        self._polled_step = state.global_step
        progress.restored(state.global_step or None, first_rank=state.is_world_process_zero)
        if state.global_step and args.eval_on_start:
            args.eval_on_start, self._owes_eval_on_start = False, True  # the first attempt did it
        if self._resumed_from and not args.restore_callback_states_from_checkpoint:
            _restore_callbacks(self._trainer)
        if self._note is not None:
            self._has_whole_loss = True
            self._trainer._tr_loss += self._note["loss_since_log"].to(args.device)
            self._trainer._total_loss_scalar = self._note["loss_logged"]
            self._trainer._globalstep_last_logged = self._note["step_logged"]

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.eval_on_start |= self._owes_eval_on_start
        self._poll()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._poll()  # for a subclass whose loop fetches batches in its own way

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        watchers.reached(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch, self._position = self._epoch + 1, Position()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._has_whole_loss and "train_loss" in logs:
            # The Trainer has divided the whole run's loss by this attempt's steps.
            mean = self._trainer._total_loss_scalar / state.global_step
            logs["train_loss"] = state.log_history[-1]["train_loss"] = mean

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.eval_on_start |= self._owes_eval_on_start

    def _fetch(self, original: Any, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._poll()
        counted = iter(lambda: self._position.take(self._loaders[0], batches), _NEVER)
        return original(counted, *args, **kwargs)

    def _poll(self) -> None:
        step, self._polled_step = self._polled_step, self._trainer.state.global_step
        if step == self._polled_step:
            return
        if self.snapshots and self.snapshots.store.is_due(self._polled_step):
            with watchers.phase("snapshotting"):
                self.snapshots.take(self._make_note())
        if should_suspend():
            with watchers.phase("saving"):
                self._save_to_suspend()
                self._trainer.accelerator.wait_for_everyone()
            if self.snapshots:
                self.snapshots.store.trainer_saved(self._polled_step)
            go_suspend()

    def _save_to_suspend(self) -> None:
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
        began_at, state = time.time(), self._trainer.state
        if self._trainer.args.should_save:
            (self._folder() / STATE_FILE).unlink(missing_ok=True)  # or a torn rewrite would look whole
        self._write_note()
        result = original(*args, **kwargs)
        self._saved_at = self._moment
        progress.saved(state.global_step, self._folder(), began_at, first_rank=state.is_world_process_zero)
        return result

    def _write_note(self) -> None:
        trainer = self._trainer
        if hasattr(trainer, "_tr_loss"):
            notes.write(
                self._folder(), trainer.args.process_index, trainer.args.world_size, self._make_note()
            )

    def _make_note(self) -> Any:
        trainer = self._trainer
        note = {
            "layout": _layout(trainer),
            "samples": _samples(trainer),
            "epoch": self._epoch,
            "position": vars(self._position),
            "draws": draws.capture(self._loaders),
            "loss_since_log": trainer._tr_loss,
            "loss_logged": trainer._total_loss_scalar,
            "step_logged": trainer._globalstep_last_logged,
        }
        return draws.storable(note)

    def _choose_source(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.snapshots:
            kwargs["resume_from_checkpoint"] = self.snapshots.choose(kwargs.get("resume_from_checkpoint"))
        return original(*args, **kwargs)

    def _prepare(self, original: Any, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        if not (self.snapshots and self.snapshots.chosen):
            return original(max_steps, loader, checkpoint)
        prepared = original(max_steps, loader, None)
        self.snapshots.load()
        return prepared

    def _load_weights(self, original: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
        if self.snapshots and self.snapshots.replaces(resume_from_checkpoint):
            return None
        self._loading = resume_from_checkpoint
        try:
            return original(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._loading = None

    def _check_weights(self, original: Any, load_result: Any) -> None:
        folder = self._loading or self._trainer.state.best_model_checkpoint
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        if not (
            folder and load_result.unexpected_keys and load_renamed(model, folder, load_result.missing_keys)
        ):
            original(load_result)

    def _find_place(
        self, original: Any, max_steps: int, per_epoch: int, epochs: int, checkpoint: Any, *rest: Any
    ) -> tuple[int, int]:
        """The epoch to begin with, and the batches to skip. The Trainer only infers them from the step."""
        self._forget()
        self._resumed_from = checkpoint
        if self.snapshots and self.snapshots.chosen:
            with self.snapshots.state_folder() as folder:
                self._epoch, skipped = original(max_steps, per_epoch, epochs, folder, *rest)
            note = self.snapshots.chosen["note"]
        else:
            self._epoch, skipped = original(max_steps, per_epoch, epochs, checkpoint, *rest)
            if checkpoint is None:
                return self._epoch, skipped
            note = _read_note(self._trainer, Path(checkpoint))
        self._note = note and _if_it_fits(note, self._trainer, checkpoint)
        if self._trainer.state.global_step >= max_steps:
            return epochs, 0  # the Trainer would take one step too many
        if self._note is not None and not self._trainer.args.ignore_data_skip:
            self._epoch, skipped = self._note["epoch"], self._note["position"]["taken"]
            self._position = Position.from_stored(self._note["position"])
        else:
            self._position = Position(skipped)
        if skipped and self._position.draws_at_first is not None:
            around(self._trainer, "get_resumed_dataloader", self._resumed_loader)
        return self._epoch, skipped

    def _resumed_loader(self, original: Any, loader: Any, count: int) -> Any:
        del self._trainer.get_resumed_dataloader

        def rest() -> Iterator[Any]:
            for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
                if part is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self._epoch)
            with watchers.phase("restoring"):
                batches = self._position.return_to(loader, lambda skipped: iter(original(loader, skipped)))
            self._trainer._load_rng_state(self._resumed_from)
            return batches

        return _Pass(rest)

    def _load_draws(self, original: Any, checkpoint: Any) -> None:
        if self._resumed_from is None:
            return  # done already; the Trainer asks only after it has fetched a step's batches
        self._resumed_from = None
        original(checkpoint)
        draws.warn_of_workers(self._loaders, mid_epoch=self._position.taken > 0)
        if self._note is not None:
            draws.restore(self._note["draws"], self._loaders)


_NEVER = object()


class _Pass:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


def _layout(trainer: Any) -> list[int]:
    return [trainer.args.world_size, trainer._train_batch_size, trainer.args.gradient_accumulation_steps]


def _samples(trainer: Any) -> int | None:
    return len(trainer.train_dataset) if has_length(trainer.train_dataset) else None


def _read_note(trainer: Any, folder: Path) -> dict[str, Any] | None:
    rank, ranks = trainer.args.process_index, notes.ranks_of(folder)
    if ranks is None:
        _log.warning(
            "%s has no record of the data position or the number of ranks. The Trainer infers the position "
            "from the step, which is right if the ranks and the batch size are as they were.",
            folder,
        )
        return None
    return notes.read(folder, rank % ranks, ranks)


def _if_it_fits(note: dict[str, Any], trainer: Any, folder: str) -> dict[str, Any] | None:
    if note["samples"] != _samples(trainer):
        _log.warning(
            "%s was saved with a data set of another size. Samples may be skipped or repeated.", folder
        )
        return None
    if note["layout"] == _layout(trainer):
        return note
    then, now = (a * b * c for a, b, c in (note["layout"], _layout(trainer)))
    _log.warning(
        "%s was saved with %d rank(s), a batch size of %d and %d accumulation step(s), and this run has "
        "%d, %d and %d. %s",
        folder,
        *note["layout"],
        *_layout(trainer),
        "A step has as many samples as before, so the data position holds, but random draws will differ."
        if then == now
        else f"Samples will be skipped or repeated, unless a step has {then} samples again.",
    )
    return None


def _differs(stored: Any, value: Any) -> bool:
    return json.dumps(stored, sort_keys=True) != json.dumps(value, sort_keys=True, default=str)


def _restore_callbacks(trainer: Any) -> None:
    """Early stopping's count, for one. The Trainer saves such state, but by default does not read it."""
    stored = trainer.state.stateful_callbacks
    for name in stored:
        callbacks = [each for each in trainer.callback_handler.callbacks if type(each).__name__ == name]
        states = stored[name] if isinstance(stored[name], list) else [stored[name]]
        # Where a class has several callbacks, each save appends their states.
        for callback, state in zip(callbacks, states[-len(callbacks) :], strict=False):
            now = callback.state().get("args", {}) if hasattr(callback, "state") else {}
            changed = [key for key, value in state.get("args", {}).items() if _differs(value, now.get(key))]
            if changed:
                _log.warning(
                    "`%s` was saved with other values of %s, and keeps those that it was given now. To get the "
                    "saved ones, list them under `attributes`, or set `restore_callback_states_from_checkpoint`.",
                    name,
                    ", ".join(changed),
                )
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "from_state"):
            stored.setdefault(type(callback).__name__, callback.state())  # a save fails without the key
