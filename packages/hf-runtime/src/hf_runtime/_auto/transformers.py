"""In place of `Trainer.train`."""

from pathlib import Path
from typing import Any

from hf_runtime._auto.renamed import in_the_first_folder
from hf_runtime._auto.session import Session, refuse
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary


def enter(
    session: Session,
    original: Any,
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    if trial is not None:
        refuse("A search for hyperparameters cannot be resumed. Run it without hf_runtime.auto.")
    args, model = trainer.args, getattr(trainer.model, "name_or_path", None)
    settings = [model, args.learning_rate, args.max_steps, args.num_train_epochs, args.seed]
    with in_the_first_folder(args.output_dir, [args], settings, leads=args.process_index == 0):
        with session.refusing():
            package = releases.find(trainer)[1]
            from hf_runtime._trainers.transformers.adapter import TrainerAdapter

            session.claim(Path(args.output_dir))
            adapter = TrainerAdapter(trainer, package)
            adapter.asked_for = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            start = StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True).resume.start
        return original(trainer, start, trial, *rest, **kwargs)
