"""Marks the point in Lightning's loops at which a checkpoint is made, and carries on from exactly there.

Left to itself, Lightning infers the point from its counters, and drops or repeats the work that was due.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from hf_runtime._peers.tree import distributed
from hf_runtime._trainers import rng, weights
from hf_runtime._trainers.lightning import metrics
from hf_runtime._trainers.lightning.loaders import Loaders
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import Resume
from hf_runtime._trainers.schedules import Schedule

# Each point is named for what has just been done.
_TRAINED, _VALIDATED, _BATCH, _EPOCH_HOOKS, _EPOCH = "trained", "validated", "batch", "epoch hooks", "epoch"
_WITHIN_EPOCH = (_TRAINED, _VALIDATED, _BATCH)


class Loops:
    def __init__(self, trainer: Any, at_rest: Callable[[], None], resume: Callable[[], Resume]) -> None:
        """`at_rest` is called after an optimiser step, once nothing is due on it and more is to come."""
        self._trainer, self._at_rest, self._resume = trainer, at_rest, resume
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._loaders = Loaders(trainer, resume)
        self._has_stepped = self._is_resting = self.has_validated = False
        self._before_read_ahead: dict[str, Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._point: str | None = None
        self._is_exact = True
        self._ranks: list[dict[str, Any]] = []  # what each rank saved
        self._shared: dict[str, Any] = {}
        self._schedules: list[Schedule | None] = []
        self._switches: weights.Switches | None = None
        self._has_moved: dict[int, bool] = {}  # whether each manual optimiser has stepped in this batch
        self._step_before, self._first_accumulation = 0, trainer.accumulate_grad_batches
        self._made: dict[str, Any] = dict.fromkeys(("reload", "validation_reload"))  # when, and how
        around(self._fit, "setup_data", functools.partial(self._make_loaders, "reload", self._fit))
        validation = self._epoch.val_loop
        around(
            validation, "setup_data", functools.partial(self._make_loaders, "validation_reload", validation)
        )
        around(self._fit, "reset", self._begin_fit)
        around(self._fit, "on_advance_start", self._begin_epoch)
        around(self._epoch, "reset", self._reset_counters)
        around(self._epoch, "on_run_start", self._begin_batches)
        around(self._epoch, "advance", self._train_batch)

    def point(self) -> str | None:
        """None where a checkpoint cannot be carried on from exactly."""
        epochs, batches = self._fit.epoch_progress.total, self._epoch.batch_progress.total
        if self._trainer.interrupted:
            return None  # a save after an exception
        if epochs.ready == epochs.processed:
            if (
                self._trainer.global_step == self._trainer.max_steps
                and not self._epoch._num_ready_batches_reached()
            ):
                return None  # Lightning has closed an epoch that a longer run would continue
            return _EPOCH if epochs.completed == epochs.processed else _EPOCH_HOOKS
        if self._is_resting:
            return _BATCH
        if batches.ready != batches.processed or (self._is_sharded and not self._has_stepped_in_batch()):
            return None
        if batches.completed < batches.processed:
            return _TRAINED
        return _VALIDATED if self.has_validated else None

    def capture(self) -> dict[str, Any]:
        trainer, accumulation = self._trainer, self._trainer.accumulate_grad_batches
        is_ahead = self.point() in _WITHIN_EPOCH and self._loaders.read_ahead
        return {
            "loaders": self._before_read_ahead if is_ahead else self._loaders.capture(),
            "draws": rng.storable(rng.capture(self._loaders.every)),
            **self._made,
            "holds_gradients": self._is_sharded and bool(self.gradients()),
            "schedules": [each and each.fingerprint for each in self._schedules],
            "steps_per_epoch": self._steps_per_epoch,
            "length": trainer.num_training_batches,
            # A callback may set it when an epoch starts.
            "accumulation": None if accumulation == self._first_accumulation else accumulation,
            "switches": self._switches and self._switches.turned(),
            "metrics": metrics.capture(trainer),
            "should_stop": trainer.should_stop and self._is_resting,  # `min_epochs` is holding it back
        }

    def capture_shared(self, *, averages: bool) -> dict[str, Any]:
        """What need not be saved for each rank. Gradients are added up over the ranks at the step in any case."""
        if self._is_sharded:
            return {}
        trainer, gradients = self._trainer, self.gradients()
        if averages and trainer.world_size > 1 and (self._is_accumulating or self._has_moved):
            # A rank may have none for a parameter that its batches did not use.
            listed = weights.parameters(trainer.optimizers)
            for index in sorted({index for own in from_all_ranks(list(gradients)) for index in own}):
                own = gradients[index].clone() if index in gradients else torch.zeros_like(listed[index])
                gradients[index] = trainer.strategy.reduce(own, reduce_op="mean")
        return {
            "gradients": {index: each.to("cpu", copy=True) for index, each in gradients.items()},
            "outside_module": weights.outside_models([trainer.lightning_module], trainer.optimizers),
        }

    def expect(self, note: dict[str, Any]) -> None:
        self._point, self._ranks, self._shared = note["point"], note["ranks"], note.get("shared", {})
        self._is_exact = len(self._ranks) == self._trainer.world_size
        self._saved = dict(self._ranks[self._trainer.global_rank if self._is_exact else 0])

    def follow_schedules(self) -> None:
        """Call once the schedulers are made, and before their state is loaded."""
        configs = self._trainer.lr_scheduler_configs
        self._schedules = [
            Schedule.of(each.scheduler) if each.interval == "step" else None for each in configs
        ]

    @property
    def _is_sharded(self) -> bool:
        return bool(self._trainer.strategy.restore_checkpoint_after_setup)

    @property
    def _steps_per_epoch(self) -> int | None:
        batches = self._trainer.num_training_batches
        return None if batches == math.inf else math.ceil(batches / self._trainer.accumulate_grad_batches)

    @property
    def _is_accumulating(self) -> bool:
        return self.point() in _WITHIN_EPOCH and bool(self._epoch._should_accumulate())

    def _has_stepped_in_batch(self) -> bool:
        return bool(self._trainer.global_step != self._step_before and not self._epoch._should_accumulate())

    def gradients(self) -> dict[int, Any]:
        """Those that no step has applied. Under manual optimisation, one optimiser may step and another not."""
        optimizers = self._trainer.optimizers
        pending = [
            each for each in optimizers if self._has_moved.get(id(each), not self._is_accumulating) is False
        ]
        return weights.gradients(optimizers, pending)

    def _follow_optimizers(self) -> None:
        for optimizer in (
            () if self._trainer.lightning_module.automatic_optimization else self._trainer.optimizers
        ):
            if id(optimizer) not in self._has_moved and hasattr(optimizer, "_optimizer_step_post_hooks"):
                optimizer.register_step_post_hook(lambda each, *_: self._has_moved.update({id(each): True}))
                self._has_moved[id(optimizer)] = True

    def _rest(self) -> None:
        if self._has_stepped:
            self._has_stepped, self._is_resting = False, True
            self._at_rest()
            self._is_resting = False

    def _train_batch(self, original: Any, *args: Any) -> None:
        self._rest()
        self._step_before, self.has_validated = self._trainer.global_step, False
        self._has_moved = dict.fromkeys(self._has_moved, False)
        if self._loaders.read_ahead:
            self._before_read_ahead = self._loaders.capture()
        original(*args)
        self._has_stepped = self._has_stepped_in_batch()

    def _make_loaders(self, key: str, loop: Any, original: Any) -> None:
        """On a resume, loaders are made as they were when the script last made them."""
        trainer, epochs, before = self._trainer, self._fit.epoch_progress.current, loop._combined_loader
        if before is None and self._saved is not None and self._saved.get(key):
            self._made[key], now = self._saved[key], (epochs.processed, epochs.completed, rng.capture())
            rng.restore(self._saved[key]["draws"])
            epochs.processed = epochs.completed = self._saved[key]["epoch"]
            try:
                original()
            finally:
                epochs.processed, epochs.completed = now[:2]
                rng.restore(now[2])
        else:
            if before is None or (
                loop._should_reload_train_dl if loop is self._fit else loop._should_reload_val_dl
            ):
                self._made[key] = {"epoch": trainer.current_epoch, "draws": rng.storable(rng.capture())}
            original()

    def _begin_fit(self, original: Any) -> None:
        self._step_before, self._has_stepped = self._trainer.global_step, False
        self._has_moved, self._switches = {}, weights.Switches(self._trainer.lightning_module)
        self._follow_optimizers()
        if self._saved is None:
            original()
            return
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()  # it now takes itself for a loop that was never stopped
        original()
        trainer, saved = self._trainer, self._saved
        if saved.get("validation_reload"):
            trainer.validating = True
            self._epoch.val_loop.setup_data()
            trainer.training = True
        if saved.get("holds_gradients"):
            self._resume().warn(
                "An optimiser held gradients when this checkpoint was saved, and had not stepped in that batch. "
                "If it was accumulating them, they are lost."
            )
        weights.load_gradients(trainer.optimizers, [self._shared.get("gradients", {})], 1)
        weights.load_outside_models(trainer.optimizers, self._shared.get("outside_module", {}))
        self._switches.load(saved.get("switches") or {})
        trainer.should_stop |= saved["should_stop"]
        ranks = [each["metrics"] for each in self._ranks]
        metrics.restore(trainer, saved["metrics"], ranks, within_epoch=self._point in _WITHIN_EPOCH)
        if self._point in _WITHIN_EPOCH:
            self._count_anew(saved)
            self._fit._restart_stage = "restarted_mid_epoch"  # so that the epoch does not start twice
            if self._point == _TRAINED:
                self._epoch.batch_progress.increment_completed()
        elif self._point == _EPOCH_HOOKS:
            if self._epoch._num_ready_batches_reached():
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._fit.epoch_progress.increment_completed()
        self._continue_schedules(saved)

    def _count_anew(self, saved: dict[str, Any]) -> None:
        """On other ranks or batches, the samples that are done make another number of batches."""
        progress, length = self._epoch.batch_progress, self._trainer.num_training_batches
        if progress.is_last_batch:
            done = progress.current.ready if saved["length"] == length or length == math.inf else length
        else:
            saved["loaders"] = self._loaders.fit(saved["loaders"], len(self._ranks), progress.current.ready)
            done = min(saved["loaders"]["done"], length)
        change = done - progress.current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress.current, name, getattr(progress.current, name) + change)

    def _continue_schedules(self, saved: dict[str, Any]) -> None:
        """For those that the module builds from `estimated_stepping_batches`."""
        trainer, per_epoch = self._trainer, self._steps_per_epoch
        if per_epoch is None or saved.get("steps_per_epoch") in (None, per_epoch) or not trainer.global_step:
            return
        steps = self._fit.epoch_progress.current.processed * per_epoch
        if self._point in _WITHIN_EPOCH:
            is_over = self._epoch._num_ready_batches_reached()
            steps += (
                per_epoch
                if is_over
                else self._epoch.batch_progress.current.ready // trainer.accumulate_grad_batches
            )
        configs = trainer.lr_scheduler_configs
        for schedule, then, config in zip(self._schedules, saved["schedules"], configs, strict=False):
            if schedule and schedule.fingerprint != then:
                schedule.carry_over(
                    [steps // config.frequency, schedule.scheduler.last_epoch], self._resume().warn
                )

    def _begin_epoch(self, original: Any) -> None:
        self._rest()
        if self._saved is not None and self._saved["accumulation"]:
            # No sooner, since `GradientAccumulationScheduler` refuses to start with any but 1.
            self._trainer.accumulate_grad_batches = self._saved["accumulation"]
        if self._saved is not None:
            self._continue_averaging()
        if self._saved is not None and self._point not in _WITHIN_EPOCH:
            if self._is_exact and not self._fit._should_reload_train_dl:
                self._loaders.restore_between_epochs(self._saved["loaders"])
            self._restore_draws()
        original()

    def _continue_averaging(self) -> None:
        """`StochasticWeightAveraging` installs its scheduler when an epoch starts, which a resumed one does not."""
        for callback in self._trainer.callbacks:
            if self._point in _WITHIN_EPOCH and hasattr(callback, "swa_end"):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _reset_counters(self, original: Any) -> None:
        if self._saved is None:
            original()

    def _begin_batches(self, original: Any, fetcher: Any) -> None:
        original(fetcher)
        if self._saved is None:
            return
        if not self._epoch._num_ready_batches_reached():
            self._before_read_ahead = self._loaders.restore_within_epoch(self._saved["loaders"])
        elif self._is_exact:
            self._loaders.restore_between_epochs(self._saved["loaders"])
        self._restore_draws()
        if self._point != _BATCH:
            self._step_before = -1
            self._epoch._skip_next_val = self._point == _VALIDATED
            self._epoch.on_advance_end(fetcher)

    def _restore_draws(self) -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            (rng.restore if self._is_exact else rng.restore_loaders)(saved["draws"], self._loaders.every)


def from_all_ranks(value: Any) -> list[Any]:
    dist = distributed()
    values = [value] * (dist.get_world_size() if dist else 1)
    if dist:
        dist.all_gather_object(values, value)
    return values
