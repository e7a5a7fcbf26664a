"""The Trainer's place in its data and in its schedule, which it would only infer from the step."""

import math
from collections.abc import Iterator
from typing import Any

from accelerate import skip_first_batches
from transformers.trainer_utils import has_length

from hf_runtime import _progress as progress
from hf_runtime._trainers import order, rng
from hf_runtime._trainers.position import Position
from hf_runtime._trainers.resume import Resume
from hf_runtime._trainers.schedules import Schedule

_NEVER = object()


class Place:
    """Of one call of `train`."""

    def __init__(self, trainer: Any, loader: Any, resume: Resume) -> None:
        self._trainer, self._loader, self._resume = trainer, loader, resume
        self.epoch, self.position = 0, Position()
        self.is_exact = False
        """Whether the ranks and the batches are as they were saved."""
        self._is_returning = self._has_fetched = False
        self._rest: Iterator[Any] | None = None
        self._extra_steps = 0  # taken beyond those that the same samples would have taken in this layout
        self._saved_schedule: str | None = None
        self._is_relaid = False

    def note(self, schedule: Schedule | None) -> dict[str, Any]:
        return {
            "layout": self._layout,
            "samples": self._samples,
            "epoch": self.epoch,
            # A subclass may fetch its batches in a way of its own.
            "position": vars(self.position) if self._has_fetched else None,
            "draws": rng.capture([self._loader]),
            "extra_steps": self._extra_steps,
            "schedule": schedule and schedule.fingerprint,
        }

    @property
    def _layout(self) -> list[int]:
        args = self._trainer.args
        return [args.world_size, self._trainer._train_batch_size, args.gradient_accumulation_steps]

    @property
    def _samples(self) -> int | None:
        dataset = self._trainer.train_dataset
        return len(dataset) if has_length(dataset) else None

    def fits(self, note: dict[str, Any]) -> bool:
        return bool((note["layout"], note["samples"]) == (self._layout, self._samples))

    def load(self, note: dict[str, Any] | None, step: int) -> None:
        """`note` is this rank's if it fits, and otherwise the first rank's."""
        if note is None or note["position"] is None:
            self._resume.warn(
                "The checkpoint has no record of the data position. The Trainer infers it from the step, which is "
                "right if the ranks, the batch size and the data are as they were. If not, the samples of this "
                "epoch may be skipped or repeated."
            )
            return
        self.is_exact, self._is_relaid = self.fits(note), not self.fits(note)
        self._extra_steps, self._saved_schedule = note.get("extra_steps", 0), note.get("schedule")
        self.epoch, self._has_fetched = note["epoch"], True
        if not self._trainer.args.ignore_data_skip:
            self.position = Position.from_stored(note["position"])
        if self._is_relaid:
            self._relay(note, step)
        self._is_returning = self.position.has_begun

    def _relay(self, note: dict[str, Any], step: int) -> None:
        args, loader = self._trainer.args, self._loader
        self._resume.warn(
            "The checkpoint was saved with %d rank(s), a batch size of %d and %d accumulation step(s), and this "
            "run has %d, %d and %d. Random draws will differ.",
            *note["layout"],
            *self._layout,
        )
        rng.restore_loaders(note["draws"], [loader])
        if self.position.cut is None:  # version 1
            samples = None if order.is_stream(loader) else note["samples"]
            self.position.cut = {"ranks": note["layout"][0], "batch": note["layout"][1], "samples": samples}
        self.position = self.position.fitted(loader, args.world_size, self._resume.warn)
        if args.max_steps < 0:
            left = math.ceil(self.position.batches_left(loader) / args.gradient_accumulation_steps)
            self._extra_steps = step - ((self.epoch + 1) * self._steps_per_epoch - left)

    @property
    def _steps_per_epoch(self) -> int:
        return max(math.ceil(len(self._loader) / self._trainer.args.gradient_accumulation_steps), 1)

    def epochs_needed(self, step: int, planned: int) -> int:
        """The Trainer takes every earlier epoch to have had as many steps as one has now."""
        steps = self._trainer.args.max_steps
        if steps < 0 or not self._has_fetched or not has_length(self._loader):
            return planned
        left = math.ceil(
            self.position.batches_left(self._loader) / self._trainer.args.gradient_accumulation_steps
        )
        return max(planned, self.epoch + 1 + math.ceil((steps - step - left) / self._steps_per_epoch))

    def begin(self, inferred: tuple[int, int]) -> tuple[int, int]:
        """The epoch to begin with, and the number of its first batch."""
        state, accumulation = self._trainer.state, self._trainer.args.gradient_accumulation_steps
        if not self._has_fetched:
            self.epoch, self.position = inferred[0], Position(inferred[1])
            return inferred
        if self._trainer.args.max_steps < 0:
            state.max_steps += self._extra_steps
        if not self._is_returning:
            return self.epoch, 0
        if not has_length(self._loader):
            taken = self.position.taken
            is_usual = not self.position.skipped and taken % accumulation == 0
            return self.epoch, min(taken if is_usual else math.inf, state.global_step * accumulation)  # type: ignore[return-value]
        left = self.position.batches_left(self._loader)
        done = max(len(self._loader) - left, 0)
        return self.epoch, done - done % accumulation if left else done  # a step starts at a multiple

    def continue_schedule(self, schedule: Schedule | None) -> None:
        if self._is_relaid and schedule and schedule.fingerprint != self._saved_schedule:
            count, step = schedule.scheduler.last_epoch, self._trainer.state.global_step
            if self._saved_schedule or self._trainer.args.max_steps < 0:
                schedule.carry_over([step - self._extra_steps, count], self._resume.warn)

    def end_epoch(self) -> None:
        if (
            self._rest is not None
            and has_length(self._loader)
            and not self.position.batches_left(self._loader)
        ):
            self._trainer.state.epoch = self.epoch + 1.0  # `begin` has rounded the batches that were done
        self.epoch, self.position, self._rest, self._is_returning = self.epoch + 1, Position(), None, False

    def batches(self, usual: Iterator[Any]) -> Iterator[Any]:
        """Those that the Trainer is to fetch from. It has not begun to read `usual`."""
        loader, ranks = self._loader, self._trainer.args.world_size
        self._has_fetched = True
        if self._is_returning:
            for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
                if part is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self.epoch)
            with progress.phase("restoring"):
                skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
                self._rest = self.position.return_to(loader, skip)[1]
        self._is_returning = False
        source = self._rest or usual
        return iter(lambda: self.position.take(loader, source, ranks), _NEVER)
