"""In place of `Trainer.train`."""

from pathlib import Path
from typing import Any

from hf_runtime._auto import renamed
from hf_runtime._auto.session import Session
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary


def enter(
    session: Session,
    original: Any,
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with session.refusing():
        if trial is not None:
            raise ValueError(
                "A search for hyperparameters cannot be resumed. Run it without hf_runtime.auto."
            )
        package = releases.find(trainer)[1]
        from hf_runtime._trainers.transformers.adapter import TrainerAdapter

        record = renamed.continue_in_earlier_folder(trainer)
        session.claim(Path(trainer.args.output_dir))
        adapter = TrainerAdapter(trainer, package)
        adapter.asked_for = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
        start = StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True).resume.start
    output = original(trainer, start, trial, *args, **kwargs)
    if record:
        record.unlink(missing_ok=True)
    return output
