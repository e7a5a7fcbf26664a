"""Follows whichever loop calls Megatron's `setup_model_and_optimizer` and then its `train_step`.

The step boundary is the entry of `train_step`. All that was due on the last step is done by then, in Megatron's
own loop and in MindSpeed-LLM's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.training import async_utils, training

from hf_runtime import _progress as progress
from hf_runtime._api.suspend import finished
from hf_runtime._checkpoint import devices
from hf_runtime._checkpoint.state import randomness
from hf_runtime._notice.listener import listener
from hf_runtime._trainers import files, weights
from hf_runtime._trainers.framework import FrameworkAdapter
from hf_runtime._trainers.loss import StepLoss
from hf_runtime._trainers.megatron import checkpoints, options
from hf_runtime._trainers.patch import around_all, callers
from hf_runtime._trainers.resume import Named, Resume, Search, is_same
from hf_runtime._trainers.snapshots import FOLDER, SnapshotStore

_FLOPS = "num_floating_point_operations_so_far"


class MegatronAdapter(FrameworkAdapter):
    def __init__(self, args: Any) -> None:
        super().__init__(args, "megatron")
        options.check(args)
        self.args, self.root, self.layout = args, Path(args.save).absolute(), options.layout(args)
        self._is_fine_tuning = bool(args.finetune)
        self._asked_for = None
        if args.load and not args.finetune:
            step = getattr(args, "ckpt_step", None)
            last = None if is_same(args.load, self.root) else checkpoints.tracked(Path(args.load))
            self._asked_step: int = step or last or 0
            if self._asked_step:
                self._asked_for = checkpoints.folder_of(Path(args.load).absolute(), self._asked_step)
        self._owed_draws: dict[str, Any] | None = None
        self._has_stepped = False
        self._model: Any = None
        self._loss = StepLoss(is_scaled=args.fp16)

    def checkpoints(self) -> Search:
        return checkpoints.search(self.root, is_fine_tuning=self._is_fine_tuning)

    def named(self, resume: Resume) -> Named | None:
        if (named := checkpoints.named_in_tracker(resume)) or not self._asked_for:
            return named
        path, words = str(self._asked_for), f"--load {self.args.load}"
        if getattr(self.args, "ckpt_step", None):
            return Named(path, f"{words} --ckpt-step {self._asked_step}")
        # Another job's folder counts where it is ahead, and only once, since that job may still be running.
        return Named(path, words, means_newest=self._asked_step <= resume.offered_step)

    def is_own(self, note: dict[str, Any]) -> bool:
        return note["is_fine_tuning"] or not self._is_fine_tuning

    def why_no_snapshots(self) -> str | None:
        return options.why_no_snapshots(self.args)

    def set_up(self, build: Callable[[], Any]) -> Any:
        """Has Megatron build the job and load what it is to go on from."""
        args, start = self.args, None if self.snapshot else self.resume.start
        if start and is_same(Path(start).parent, self.root):
            self.on_first_rank(functools.partial(checkpoints.track, self.root, int(start.rpartition("_")[2])))
        changes: dict[str, Any] = {}
        if self.snapshot:
            changes = options.FOR_THE_FIRST_LOAD
        elif start and not is_same(start, self._asked_for):
            changes = options.FOR_THE_FIRST_LOAD | {"load": str(self.root), "no_load_rng": args.no_save_rng}
        # Only now, since MindSpeed replaces these as it is imported.
        around_all(training, "load_checkpoint", functools.partial(progress.during, "restoring"))
        around_all(training, "save_checkpoint", self._save)
        around_all(training, "evaluate_and_print_results", progress.evaluating)
        around_all(training, "train_step", self._step)
        with _changed(args, changes):
            self._model, self._optimizer, self._scheduler = built = build()
        if self.boundary.snapshots and (reason := options.why_unknown(self._optimizer)) and not self.snapshot:
            self.boundary.go_without_snapshots(reason)
        if not start and not self.snapshot and args.iteration:
            start = str(checkpoints.folder_of(Path(args.load or self.root).absolute(), args.iteration))
        note = self.begin(args.iteration, start)
        if self.snapshot:
            self._count_from(self.snapshot)
        elif not changes:
            note = self._take_over_snapshot() or note
        is_wanted = changes or not (args.no_load_rng or args.finetune)
        self._owed_draws = note["draws"] if note and is_wanted else None
        if listener().backend.takes_signals:
            args.exit_signal_handler = False  # it would save, and exit with 0 as if it had finished
        return built

    def _take_over_snapshot(self) -> dict[str, Any] | None:
        """Another job's folder means its newest state too."""
        args = self.args
        if not args.load or is_same(args.load, self.root) or getattr(args, "ckpt_step", None):
            return None
        folder = Path(args.load).absolute()
        if max(files.numbered(folder / FOLDER, r"step-([0-9]+).*").values(), default=0) <= (
            last := checkpoints.tracked(folder) or 0
        ):
            return None
        note = self.newest_of(store := SnapshotStore(folder, None), has_checkpoint=True)
        if not note or note["step"] <= last or not self.fits(note):
            return None
        if args.finetune or args.no_load_optim:
            store.load_part({"model": self._model})
            self._optimizer.reload_model_params()
            self.resume.loaded(f"the weights in {store.directory}", note["step"])
        else:
            store.load(note["step"], self.live())
        if not args.finetune:
            self._count_from(note)
        return note

    def _count_from(self, note: dict[str, Any]) -> None:
        vars(self.args).update(note["counters"], iteration=note["step"])
        training.update_num_microbatches(self.args.consumed_train_samples)

    def _step(self, original: Any, forward: Any, data: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if model is not self._model:
            return original(forward, data, model, *args, **kwargs)
        step = self.args.curr_iteration
        if self._owed_draws:  # only now, since a loader draws a seed as it starts
            _restore_draws(self._owed_draws)
            self._owed_draws = None
        self.tell_of_save()
        if self._has_stepped:
            self.reached(step)
        result, self._has_stepped = original(forward, data, model, *args, **kwargs), True
        self._loss.add(result[0].get("lm loss"))  # only the last stage has one
        self._loss.reached(step + 1)
        if step + 1 >= self.args.train_iters:
            finished()
        return result

    def _gather_weights(self) -> None:
        """With overlapped gathering, a rank has only its own share of the last update until the next pass."""
        if training.should_disable_forward_pre_hook(self.args):
            if hasattr(self._optimizer, "prepare_model_params_for_param_sync"):
                self._optimizer.prepare_model_params_for_param_sync()
            for chunk in self._model:
                chunk.start_param_sync(force_sync=True)

    def prepare_snapshot(self) -> bool:
        self._gather_weights()
        if is_replayed := getattr(self.args, "optimizer_cuda_graph", False):  # so no hook can hold it back
            devices.catch_up()
        return not is_replayed

    def live(self) -> dict[str, Any]:
        return {"model": self._model, "optimizer": self._optimizer, "scheduler": self._scheduler}

    def note(self, step: int) -> dict[str, Any]:
        counters = {name: getattr(self.args, name) for name in options.COUNTERS} | {_FLOPS: self._flops()}
        return {"counters": counters, "draws": _draws(), "is_fine_tuning": self._is_fine_tuning}

    def _flops(self) -> float:
        loops = (each for each in callers() if _FLOPS in each.f_code.co_varnames + each.f_code.co_cellvars)
        return float(next((each.f_locals.get(_FLOPS, 0) for each in loops), getattr(self.args, _FLOPS)))

    def not_finite(self) -> str | None:
        return weights.not_finite(self._model, [])

    def save(self) -> None:
        if not self.has_saved:
            self._gather_weights()
            state = self.step, self._model, self._optimizer, self._scheduler, self._flops()
            training.save_checkpoint(
                *state, preprocess_common_state_dict_fn=training.preprocess_common_state_dict
            )
        training.maybe_finalize_async_save(blocking=True, terminate=True)
        self.tell_of_save()
        torch.distributed.barrier()

    def _save(self, original: Any, iteration: int, model: Any, *args: Any, **kwargs: Any) -> Any:
        if model is not self._model:
            return original(iteration, model, *args, **kwargs)
        with self.saving(iteration, checkpoints.folder_of(self.root, iteration)):
            return original(iteration, model, *args, **kwargs)

    def is_save_whole(self) -> bool:
        return bool(async_utils.is_empty_async_queue())


@contextlib.contextmanager
def _changed(args: Any, changes: dict[str, Any]) -> Iterator[None]:
    """For a while only: a script may go on to load a reference model with the options as they were given."""
    given = {name: getattr(args, name) for name in changes if hasattr(args, name)}
    vars(args).update({name: changes[name] for name in given})
    try:
        yield
    finally:
        vars(args).update(given)


def _draws() -> dict[str, Any]:
    """Megatron's checkpoint has these for only one of the data-parallel ranks, though experts have their own."""
    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "global": randomness.capture(),
        "device": torch.cuda.get_rng_state(),  # under MindSpeed, that of the NPU
        "tracked": {
            name: each if torch.is_tensor(each) else each.get_state() for name, each in tracked.items()
        },
    }


def _restore_draws(draws: dict[str, Any]) -> None:
    randomness.restore(draws["global"])
    torch.cuda.set_rng_state(draws["device"])
    states = (tracker := tensor_parallel.get_cuda_rng_tracker()).get_states()
    for name, state in draws["tracked"].items():
        if isinstance(states.get(name), torch.Generator):  # which a CUDA graph may hold
            states[name].set_state(state)
        else:
            states[name] = state
    tracker.set_states(states)
