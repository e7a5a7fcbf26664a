"""What `attach` asks of the `transformers` Trainer."""

from typing import Any

from transformers import Trainer

from hf_runtime._trainers.base import Adapter, StepBoundary
from hf_runtime._trainers.files import is_url
from hf_runtime._trainers.resume import Resume, Search
from hf_runtime._trainers.transformers import trained_weights
from hf_runtime._trainers.transformers.callback import SuspendCallback
from hf_runtime._trainers.transformers.checkpoints import search
from hf_runtime._trainers.transformers.snapshots import TrainerSnapshots

_READERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")


class TrainerAdapter(Adapter):
    def checkpoints(self) -> Search:
        return search(self.trainer.args)

    def why_no_snapshots(self) -> str | None:
        return None

    def install(self, boundary: StepBoundary) -> None:
        trainer, resume, snapshots = self.trainer, boundary.resume, None
        _check_settings(trainer, resume)
        for name in _READERS:
            if boundary.snapshots and _reads_more(trainer, name):
                problem = (
                    f"`{type(trainer).__name__}.{name}` reads a checkpoint's files, and a snapshot has none"
                )
                if resume.is_auto:
                    boundary.go_without_snapshots(problem)
                    resume.without_snapshot(takes_snapshots=False)
                else:
                    loss = "so a resume from one loses whatever that method adds"
                    resume.refuse(f"{problem}, {loss}", "Leave `snapshot_every` out")
        if store := boundary.snapshots:
            snapshots = TrainerSnapshots(
                trainer, store, resume, store.newest(has_checkpoint=bool(resume.offered))
            )
            if not snapshots.replaces(resume.offered):
                resume.without_snapshot(takes_snapshots=True)
        callbacks = trainer.callback_handler.callbacks
        if not any(isinstance(callback, SuspendCallback) for callback in callbacks):
            callbacks.insert(
                0, SuspendCallback(trainer)
            )  # so that a job suspends before others begin an epoch
        self._ours = ours = next(callback for callback in callbacks if isinstance(callback, SuspendCallback))
        ours.boundary, ours.resume, ours.snapshots = boundary, resume, snapshots

    def live_state(self) -> tuple[dict[str, Any], bytes]:
        assert self._ours.snapshots is not None
        return self._ours.snapshots.live_state(self._ours.make_note())

    def save(self) -> None:
        self._ours.save_to_suspend()
        self.trainer.accelerator.wait_for_everyone()


def _reads_more(trainer: Any, name: str) -> bool:
    """ms-swift's own methods only pass the call on, or leave it out for `resume_only_model`."""
    overriding = (cls for cls in type(trainer).__mro__ if name in vars(cls) and cls is not Trainer)
    return any((cls.__module__, cls.__name__) != ("swift.trainers.mixin", "SwiftMixin") for cls in overriding)


def _check_settings(trainer: Any, resume: Resume) -> None:
    args = trainer.args
    if is_url(args.output_dir):
        resume.refuse(
            f"The Trainer cannot save to a URL, and would take {args.output_dir} for a folder on each node",
            "Make `output_dir` a folder on a file system that all nodes share",
        )
    if args.save_only_model and args.save_strategy != "no":
        resume.refuse(
            "With `save_only_model`, periodic checkpoints lack the optimiser and the schedule, which start again "
            "after a crash",
            "Turn it off, and limit the disk's use with `save_total_limit`",
        )
    if getattr(args, "resume_only_model", False):
        resume.refuse(
            "With `resume_only_model`, a restart loses the optimiser", "Give those weights as the model"
        )
    if args.ignore_data_skip:
        resume.refuse("With `ignore_data_skip`, a resume repeats the samples of its epoch", "Turn it off")
    if not getattr(args, "dataloader_in_order", True) and args.dataloader_num_workers > 1:
        resume.refuse("Without `dataloader_in_order`, a resume skips and repeats samples", "Turn it on")
    trained_weights.check(trainer, resume)
