"""Suspending and resuming a loop that the user wrote around an `Accelerator`."""

import copy
import functools
import time
from pathlib import Path
from typing import Any

import torch

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.state.parts.script_loops import ScriptLoops, compare
from hf_runtime._trainers import files, order, resume_state, rng, weights
from hf_runtime._trainers.accelerate.checkpoints import SUSPENDED, is_searched
from hf_runtime._trainers.accelerate.loaders import FollowedLoader
from hf_runtime._trainers.accelerate.phase import Event, Phase, next_state
from hf_runtime._trainers.accelerate.rounds import Rounds
from hf_runtime._trainers.accelerate.schedules import PacedScheduler
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.for_accelerate import _Unsaved
from hf_runtime._trainers.loss import StepLoss
from hf_runtime._trainers.patch import around


class Loop:
    """Suspends when the loop turns to its next batch after a whole optimiser step."""

    def __init__(self, accelerator: Any, boundary: StepBoundary) -> None:
        self._accelerator, self.script = accelerator, ScriptLoops()
        self.boundary, self.resume = boundary, boundary.resume
        self._loaders = [FollowedLoader(loader, self) for loader in accelerator._dataloaders]
        self._schedulers = [
            PacedScheduler(each, accelerator.num_processes) for each in accelerator._schedulers
        ]
        self._optimizers = list(accelerator._optimizers)
        self._rounds = Rounds(len(self._optimizers))
        self._step, self._phase = 0, Phase.AT_REST
        self._pending: set[int] = set()  # the optimisers that have not stepped since the last backward pass
        self._asking: int | None = None  # the loader whose batch the loop had asked for when it suspended
        self._draws_after_step: Any = None  # set only while no followed loader feeds the steps
        self._loaded: Path | None = None
        self._is_first_step = True
        self._diverged: Path | None = None
        self._before_done_passes: dict[str, Any] = {}
        self._done_loops: list[Any] = []
        self._saved_in: list[Any] | None = None  # the script's outermost loop, as it stood at the save
        self._loss = StepLoss(is_scaled=accelerator.mixed_precision == "fp16")
        around(accelerator, "backward", self._backward)
        around(accelerator, "accumulate", self._accumulate)
        around(accelerator, "save_state", self._save)
        around(accelerator, "load_state", self._load)
        around(accelerator, "save_state", functools.partial(progress.during, "saving"))
        around(accelerator, "load_state", functools.partial(progress.during, "restoring"))
        accelerator.register_load_state_pre_hook(lambda _, folder: setattr(self, "_loaded", Path(folder)))
        for index, optimizer in enumerate(self._optimizers):
            around(optimizer, "step", functools.partial(self._optimizer_step, index))
        for model in accelerator._models:
            model.register_forward_pre_hook(_Unsaved(self._before_forward), prepend=True)
            model.register_forward_hook(_Unsaved(self._after_forward))

    @property
    def _plain_loaders(self) -> list[Any]:
        return [followed.loader for followed in self._loaders]

    @property
    def _is_sharded(self) -> bool:
        return self._accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM")

    def _backward(self, original: Any, loss: Any, **kwargs: Any) -> Any:
        self._loss.add(loss, 1 / self._accelerator.gradient_accumulation_steps)
        self._phase, self._pending = (
            next_state(self._phase, Event.BACKWARD),
            set(range(len(self._optimizers))),
        )
        return original(loss, **kwargs)

    def _optimizer_step(self, optimizer: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._phase = next_state(
            self._phase, Event.STEP if self._accelerator.sync_gradients else Event.PART_OF_A_STEP
        )
        if Phase.ACCUMULATING in self._phase:
            return result
        self._pending.discard(optimizer)
        for followed in self._loaders:
            followed.stepped()
        feeding = [followed for followed in self._loaders if followed.trains]
        if self._is_first_step:
            self._is_first_step = False
            self._check_loop(feeding)
            self.resume.trains_on(self._loaded, self._step, self.boundary.adapter.checkpoints)
        self._step += 1
        self._loss.reached(self._step)
        was_irregular = self._rounds.is_irregular
        self._rounds.stepped(optimizer)
        if self._rounds.is_irregular and not was_irregular:
            self.resume.warn(
                "The optimisers do not step in a fixed order, so the job may suspend within the loop's body. "
                "Decide whose turn it is by an object given to `accelerator.register_for_checkpointing`."
            )
        for followed in self._loaders:
            if followed.is_returning and not feeding:
                followed.abandon_position()  # the loop skips batches itself
        self._draws_after_step = None if feeding else rng.capture()
        return result

    def _check_loop(self, feeding: list[FollowedLoader]) -> None:
        if not feeding and not self._accelerator._custom_objects:
            self.resume.refuse(
                "This step's batch came from no loader that was prepared before `attach`, and nothing is "
                "registered that could hold the loop's place, so a resume repeats samples",
                "Prepare the loader first, or give a step counter to `accelerator.register_for_checkpointing`",
            )
        if (compare(now := self.script.now()[:1], self._saved_in) or 0) < 0:
            self.resume.warn(
                "The script's loop (%s) has started again, so it takes more steps than it would have. Keep its "
                "counter in an object given to `accelerator.register_for_checkpointing`.",
                now[0][0],
            )
        asking, self._asking = self._asking, None
        first = min(feeding, key=lambda followed: followed.began_at, default=None)
        if asking is not None and first is not None and self._loaders.index(first) != asking:
            self.resume.warn(
                "The job suspended at one data loader and has resumed at another, whose pass it repeats. "
                "Keep the loop's place in an object given to `accelerator.register_for_checkpointing`."
            )

    def pass_begins(self, done_in: list[Any] | None) -> None:
        """`done_in` are the script's loops, if they ask for a pass that is done, which yields nothing.

        What the script then does at the epoch's end it has done before, so that is undone.
        """
        is_done, self._done_loops = done_in is not None, done_in or []
        was_skipping = Phase.SKIPPING in self._phase
        self._phase = next_state(self._phase, Event.DONE_PASS if is_done else Event.NEW_PASS)
        accelerator, before = self._accelerator, self._before_done_passes
        objects = [*accelerator._schedulers, *accelerator._custom_objects]
        scheduled = [getattr(getattr(each, "scheduler", each), "optimizer", None) for each in objects]
        groups = [group for each in scheduled for group in getattr(each, "param_groups", ())]
        if is_done and not was_skipping:
            self.resume.warn(
                "The script's loop asks for passes over the data that were trained on before the checkpoint. They "
                "yield no batches, and the rest of its body runs again for them. To avoid that, write it as "
                "`for epoch in range(loader.iteration, epochs)`."
            )
            self._before_done_passes = {
                "objects": copy.deepcopy([each.state_dict() for each in objects]),
                "groups": [
                    {key: copy.deepcopy(each[key]) for key in each if key != "params"} for each in groups
                ],
                "epochs": [vars(loader)["iteration"] for loader in self._plain_loaders],
                "draws": rng.capture(self._plain_loaders),
            }
        elif was_skipping and not is_done:
            for each, state in zip(objects, before["objects"], strict=False):
                each.load_state_dict(state)
            for group, values in zip(groups, before["groups"], strict=False):
                group.update(values)
            for loader, epoch in zip(self._plain_loaders, before["epochs"], strict=True):
                loader.set_epoch(epoch)
            rng.restore(before["draws"], self._plain_loaders)

    def rest_ended(self) -> None:
        for followed in self._loaders:
            followed.may_be_a_look = False  # `zip` drops the other passes when one ends

    def _accumulate(self, original: Any, *models: Any) -> Any:
        self._poll_without_loader()
        return original(*models)

    def _before_forward(self, model: Any, *_: Any) -> None:
        if model.training and torch.is_grad_enabled():
            self._poll_without_loader()

    def _after_forward(self, *_: Any) -> None:
        if self._draws_after_step is not None:
            self._draws_after_step = rng.capture()  # an evaluation belongs to the step before it

    def _poll_without_loader(self) -> None:
        if self._draws_after_step is not None:
            self.between_batches(None)

    def between_batches(self, asking: FollowedLoader | None) -> None:
        if Phase.ACCUMULATING not in self._phase and self._rounds.has_just_ended():
            self._polled, self._draws_after_step = (asking, self._draws_after_step), None
            self.boundary.reached(self._step)

    def save_to_suspend(self) -> None:
        (asking, earlier), accelerator = self._polled, self._accelerator
        self._asking = None if asking is None else self._loaders.index(asking)
        if earlier is not None and self._accelerator._dataloaders:
            self.resume.warn(
                "These steps' batches did not come from a loader that was prepared before `attach`, so the "
                "loop must keep its own place in the data."
            )
        if earlier is not None and not rng.are_same(earlier, rng.capture()):
            self.resume.warn(
                "Random numbers were drawn since the last step. They are taken to be for the next batch, and "
                "will be drawn again after the resume. With a prepared data loader, this needs no guess."
            )
            rng.restore(earlier)
        folder = Path(accelerator.save_state(str(Path(accelerator.project_dir, f"suspended-{self._step}"))))
        accelerator.wait_for_everyone()
        is_named_by_us = not accelerator.project_configuration.automatic_checkpoint_naming
        if accelerator.is_main_process and is_named_by_us and not resume_state.not_finite(folder):
            files.prune(folder, SUSPENDED)

    def _save(self, original: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        began_at, accelerator = time.time(), self._accelerator
        project = accelerator.project_configuration
        if Phase.SKIPPING in self._phase:
            if self.script.is_within(self._done_loops):
                return self._loaded  # or it would put today's weights in the place of that epoch's
            self.pass_begins(None)
        self.resume.keeps_a_step()
        rank, ranks = accelerator.process_index, accelerator.num_processes
        if output_dir is not None:
            resume_state.path_of(Path(output_dir), rank, ranks).unlink(
                missing_ok=True
            )  # a rewrite may be torn
        not_finite, limit = weights.not_finite(accelerator._models, self._optimizers), project.total_limit
        if not_finite:  # it takes the place of the last such save, and of no good one
            project.total_limit = None
            if (
                self._diverged
                and limit
                and project.automatic_checkpoint_naming
                and accelerator.is_main_process
            ):
                files.remove(self._diverged)
        try:
            folder = original(output_dir, *args, **kwargs)
        finally:
            project.total_limit = limit
        resume_state.write(Path(folder), rank, ranks, rng.storable(self._note()), not_finite)
        if not_finite:
            self._diverged = Path(folder)
            self.resume.diverged(folder, not_finite)
        elif is_searched(Path(accelerator.project_dir), Path(folder)):
            reporting.saved(self._step, folder, began_at, first_rank=accelerator.is_main_process)
        else:
            self.resume.warn(
                "`attach` will not find %s. Save at most two levels below `project_dir`.", folder
            )
        return folder

    @property
    def _samples_per_step(self) -> list[int]:
        """With each loader, and last with a batch size of 1."""
        ranks, accumulation = self._accelerator.num_processes, self._accelerator.gradient_accumulation_steps
        cuts = [order.cut_of(loader, ranks) for loader in self._plain_loaders]
        return [each * accumulation for each in (*(cut["ranks"] * cut["batch"] for cut in cuts), ranks)]

    def _note(self) -> dict[str, Any]:
        note: dict[str, Any] = {
            "step": self._step,
            "asking": self._asking,
            "loop": self.script.now()[:1],
            "accumulating": Phase.ACCUMULATING in self._phase,
            "rounds": self._rounds.state(),
            "loaders": [followed.state() for followed in self._loaders],
            "samples_per_step": self._samples_per_step,
            "schedulers": [each.state() for each in self._schedulers],
            "draws": rng.capture(self._plain_loaders),
        }
        if not self._is_sharded:
            pending = [self._optimizers[index] for index in self._pending]
            note["gradients"] = weights.gradients(self._optimizers, pending)
            note["outside_models"] = weights.outside_models(self._accelerator._models, self._optimizers)
        return note

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        accelerator, folder, warn = self._accelerator, self._loaded, self.resume.warn
        assert folder is not None
        self._is_first_step, self._phase, ranks = True, Phase.AT_REST, resume_state.ranks_of(folder)
        if ranks is None or not resume_state.first(folder):
            warn("%s has no record of the data position, so the loop must find it itself.", folder)
            return result
        now, is_complete = accelerator.num_processes, resume_state.are_complete(folder, ranks)
        share = resume_state.share(folder, ranks, accelerator.process_index, now) if is_complete else []
        is_exact = is_complete and ranks == now
        note = share[0] if is_exact else resume_state.read(folder, 0, ranks)
        self._step, self._asking = note["step"], note.get("asking")
        self._saved_in = note.get("loop")
        self._rounds.load(note.get("rounds"))
        self.resume.loaded(folder, self._step)
        if not is_exact:
            self.resume.on_other_ranks(folder, ranks if is_complete else 1, now)
        weights.load_outside_models(self._optimizers, note.get("outside_models", {}))
        self._load_gradients(note, share, now / ranks)
        self._load_schedulers(note, ranks)
        if len(note["loaders"]) != len(self._loaders):
            warn("%s was saved with other data loaders, so each starts again from its first sample.", folder)
        else:
            for followed, state in zip(self._loaders, note["loaders"], strict=True):
                followed.load(state, ranks)
                rng.warn_of_workers([followed.loader], mid_epoch=followed.is_returning)
        (rng.restore if is_exact else rng.restore_loaders)(note["draws"], self._plain_loaders)
        reporting.restored(self._step, first_rank=accelerator.is_main_process)
        return result

    def _load_gradients(self, note: dict[str, Any], share: list[dict[str, Any]], scale: float) -> None:
        self._phase = Phase.ACCUMULATING if note["accumulating"] else Phase.AT_REST
        self._pending = set(range(len(self._optimizers) if note.get("gradients") else 0))
        if note["accumulating"] and "gradients" not in note:
            self.resume.warn(
                "%s was saved during gradient accumulation, and lacks those gradients.", self._loaded
            )
        elif note["accumulating"] and self._accelerator.gradient_accumulation_steps > 1:
            self._accelerator.sync_gradients = False  # or an early `zero_grad` would drop them
        weights.load_gradients(self._optimizers, (each.get("gradients", {}) for each in share), scale)

    def _load_schedulers(self, note: dict[str, Any], ranks: int) -> None:
        now, growth = self._samples_per_step, self._accelerator.num_processes / ranks
        then = note.get("samples_per_step", [])
        if len(then) == len(now):
            trained = [index for index, each in enumerate(note["loaders"]) if each["trained"]]
            growth = now[min(trained, default=-1)] / then[min(trained, default=-1)]
        is_same = growth == 1 and ranks == self._accelerator.num_processes
        states = note.get("schedulers", [{}] * len(self._schedulers))
        for scheduler, state in zip(self._schedulers, states, strict=False):
            scheduler.load(state, ranks, None if is_same else growth, self.resume.warn)
