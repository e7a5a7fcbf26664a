"""Suspending and resuming a loop that the user wrote around an `Accelerator`."""

import functools
import logging
import time
from pathlib import Path
from typing import Any

import torch

from hf_runtime._api.suspend import go_suspend, should_suspend
from hf_runtime._checkpoint import progress
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import start
from hf_runtime._trainers import draws, notes, resume
from hf_runtime._trainers.accelerate_checkpoints import AUTOMATIC, SUSPENDED, is_searched, newest_whole
from hf_runtime._trainers.accelerate_loaders import FollowedLoader
from hf_runtime._trainers.hooks import around

_log = logging.getLogger("hf_runtime")
_LONGEST_ROUND = 8  # steps, after which an optimiser that has taken none is no longer waited for


def attach(accelerator: Any) -> str | None:
    _check_settings(accelerator)
    root, project = Path(accelerator.project_dir), accelerator.project_configuration
    if not hasattr(accelerator, "_hf_runtime_loop"):
        accelerator._hf_runtime_loop = _Loop(accelerator)
    if project.automatic_checkpoint_naming:
        # Accelerate counts from 0 in each attempt, and refuses a name that exists.
        used = resume.numbered(root / "checkpoints", AUTOMATIC).values()
        project.iteration = max([project.iteration, *(number + 1 for number in used)])
    checkpoint = accelerator._hf_runtime_loop.unloaded = newest_whole(root)
    start()
    if checkpoint is None:
        progress.restored(None, first_rank=accelerator.is_main_process)
    return checkpoint


def _check_settings(accelerator: Any) -> None:
    project = accelerator.project_configuration
    if accelerator.project_dir is None:
        raise ValueError("Checkpoints need a folder: pass `project_dir` to the Accelerator.")
    if not accelerator._optimizers:
        raise ValueError("Call `attach` after `accelerator.prepare` has had the model and the optimiser.")
    if project.save_on_each_node:
        raise ValueError(
            "With `save_on_each_node`, nodes could resume from different steps. Turn it off, and put "
            "`project_dir` on a file system that all nodes share."
        )
    if project.automatic_checkpoint_naming and project.total_limit is not None and project.total_limit < 2:
        raise ValueError(
            "Accelerate deletes old checkpoints before it saves, so a kill could leave none. "
            "Set `total_limit` to 2 or more."
        )
    if not accelerator._dataloaders:
        _log.warning(
            "No data loader was prepared, so the loop must keep its own place in the data. Prepare the "
            "loader before `attach`, or give a step counter to `accelerator.register_for_checkpointing`."
        )


class _Loop:
    """Suspends when the loop turns to its next batch after a whole optimiser step."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._loaders = [
            FollowedLoader(loader, self._poll, self._rest_ended) for loader in accelerator._dataloaders
        ]
        self._step = 0
        self._is_accumulating = False
        self._round: list[int] = []  # the optimisers' steps since the last poll
        self._first_round: list[int] = []
        self._has_warned_of_rounds = False
        self._awaited = {id(optimizer) for optimizer in accelerator._optimizers}
        self._asking: int | None = None  # the loader whose batch the loop had asked for when it suspended
        self._draws_after_step: Any = None  # set only while no followed loader feeds the steps
        self._loading = Path()
        self.unloaded: str | None = None
        around(accelerator, "backward", self._backward)
        around(accelerator, "accumulate", self._accumulate)
        around(accelerator, "save_state", self._save)
        around(accelerator, "load_state", self._load)
        around(accelerator, "save_state", functools.partial(watchers.during, "saving"))
        around(accelerator, "load_state", functools.partial(watchers.during, "restoring"))
        accelerator.register_load_state_pre_hook(lambda _, folder: setattr(self, "_loading", Path(folder)))
        for optimizer in accelerator._optimizers:
            around(optimizer, "step", functools.partial(self._optimizer_step, id(optimizer)))
        for model in accelerator._models:
            model.register_forward_pre_hook(_Unsaved(self._before_forward), prepend=True)
            model.register_forward_hook(_Unsaved(self._after_forward))

    @property
    def _plain_loaders(self) -> list[Any]:
        return [followed.loader for followed in self._loaders]

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_accumulating = True
        return original(*args, **kwargs)

    def _optimizer_step(self, optimizer: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._is_accumulating = not self._accelerator.sync_gradients
        if self._is_accumulating:
            return result
        if self.unloaded:
            _log.warning("Training began without `accelerator.load_state(%r)`.", self.unloaded)
            self.unloaded = None
        self._step += 1
        watchers.reached(self._step)
        self._round.append(optimizer)
        for followed in self._loaders:
            followed.trains = followed.position.taken > 0 and not followed.is_returning
        feeding = [followed for followed in self._loaders if followed.trains]
        self._check_resumed_loop(feeding)
        for followed in self._loaders:
            if followed.is_returning and not feeding:
                followed.abandon_position()  # the loop skips batches itself
        self._draws_after_step = None if feeding else draws.capture()
        return result

    def _check_resumed_loop(self, feeding: list[FollowedLoader]) -> None:
        asking, self._asking = self._asking, None
        first = min(feeding, key=lambda followed: followed.began_at, default=None)
        if asking is not None and first is not None and self._loaders.index(first) != asking:
            _log.warning(
                "The job suspended at one data loader and has resumed at another, so steps are repeated. "
                "Keep the loop's place in an object given to `accelerator.register_for_checkpointing`."
            )

    def _check_round(self, steps: list[int]) -> None:
        """Only where the optimisers step once each, in one order, does a round end with the loop's body."""
        self._first_round = self._first_round or steps
        optimizers = len(self._accelerator._optimizers)
        is_even = steps == self._first_round and len(steps) == len(set(steps)) == optimizers
        if optimizers > 1 and not is_even and not self._has_warned_of_rounds:
            self._has_warned_of_rounds = True
            _log.warning(
                "The optimisers do not step equally often, so the job may suspend within the loop's body. "
                "Decide whose turn it is by an object given to `accelerator.register_for_checkpointing`."
            )

    def _rest_ended(self) -> None:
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
            self._draws_after_step = draws.capture()  # an evaluation belongs to the step before it

    def _poll_without_loader(self) -> None:
        if self._draws_after_step is not None:
            self._poll()

    def _poll(self, asking: FollowedLoader | None = None) -> None:
        if self._is_accumulating or not self._round:
            return
        if not self._awaited <= set(self._round) and len(self._round) < _LONGEST_ROUND:
            return  # the loop's body has yet to reach another optimiser
        earlier, self._draws_after_step = self._draws_after_step, None
        steps, self._round, self._awaited = self._round, [], set(self._round)
        self._check_round(steps)
        if not should_suspend():
            return
        self._asking = None if asking is None else self._loaders.index(asking)
        if earlier is not None and self._accelerator._dataloaders:
            _log.warning(
                "These steps' batches did not come from a loader that was prepared before `attach`, so the "
                "loop must keep its own place in the data."
            )
        if earlier is not None and not draws.are_same(earlier, draws.capture()):
            _log.warning(
                "Random numbers were drawn since the last step. They are taken to be for the next batch, and "
                "will be drawn again after the resume. With a prepared data loader, this needs no guess."
            )
            draws.restore(earlier)
        accelerator = self._accelerator
        with watchers.phase("saving"):
            folder = Path(
                accelerator.save_state(str(Path(accelerator.project_dir, f"suspended-{self._step}")))
            )
            accelerator.wait_for_everyone()
            if (
                accelerator.is_main_process
                and not accelerator.project_configuration.automatic_checkpoint_naming
            ):
                resume.prune(folder, SUSPENDED)
        go_suspend()

    def _save(self, original: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        began_at, accelerator = time.time(), self._accelerator
        rank, ranks = accelerator.process_index, accelerator.num_processes
        if output_dir is not None:
            notes.path_of(Path(output_dir), rank, ranks).unlink(missing_ok=True)  # a rewrite may be torn
        folder = original(output_dir, *args, **kwargs)
        note = {
            "step": self._step,
            "asking": self._asking,
            "accumulating": self._is_accumulating,
            "loaders": [followed.state() for followed in self._loaders],
            "draws": draws.capture(self._plain_loaders),
        }
        notes.write(Path(folder), rank, ranks, draws.storable(note))
        if is_searched(Path(accelerator.project_dir), Path(folder)):
            progress.saved(self._step, folder, began_at, first_rank=accelerator.is_main_process)
        else:
            _log.warning("`attach` will not find %s. Save at most two levels below `project_dir`.", folder)
        return folder

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.unloaded, accelerator, folder = None, self._accelerator, self._loading
        ranks = notes.ranks_of(folder)
        if ranks is None or not notes.are_complete(folder, ranks):
            _log.warning("%s has no record of the data position, so the loop must find it itself.", folder)
            return result
        note = notes.read(folder, accelerator.process_index % ranks, ranks)
        self._step, self._round, self._asking = note["step"], [], note.get("asking")
        if note["accumulating"]:
            _log.warning("%s was saved during gradient accumulation, and lacks those gradients.", folder)
        same_ranks = ranks == accelerator.num_processes
        if not same_ranks:
            _log.warning(
                "%s was saved by %d rank(s), and this run has %d. Random draws will differ.",
                folder,
                ranks,
                accelerator.num_processes,
            )
        if len(note["loaders"]) != len(self._loaders):
            _log.warning("%s was saved with other data loaders, so their positions are not restored.", folder)
        else:
            for followed, state in zip(self._loaders, note["loaders"], strict=True):
                fits = same_ranks and state["length"] == followed.length
                followed.load(state, keep_position=fits)
                if state["position"]["taken"] and not fits:
                    _log.warning(
                        "The batches are not cut as before. The epoch starts again, and samples repeat."
                    )
                draws.warn_of_workers([followed.loader], mid_epoch=followed.is_returning)
        if same_ranks:
            draws.restore(note["draws"], self._plain_loaders)
        progress.restored(self._step, first_rank=accelerator.is_main_process)
        return result


class _Unsaved:
    """A model's hook that does nothing in a copy or a pickle of that model."""

    def __init__(self, hook: Any = None) -> None:
        self._hook = hook

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> None:
        if self._hook is not None:
            self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsaved, ()
