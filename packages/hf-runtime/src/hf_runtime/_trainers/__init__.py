"""One line for users of the `transformers` Trainer, Lightning and Accelerate."""

import importlib
from typing import Any, Literal

from hf_runtime._errors import as_integer
from hf_runtime._trainers import releases


def attach(
    trainer: Any, *, snapshot_every: int | Literal["auto"] | None = None, exact: bool = True
) -> str | None:
    """Makes `trainer` save and suspend on a notice. Returns the checkpoint to resume from, if any.

    `trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))` for `transformers`, and
    `trainer.fit(model, ckpt_path=hf_runtime.attach(trainer))` for Lightning. For an `Accelerator`, call it
    after `prepare`, and pass a path that it returns to `load_state`.

    With `snapshot_every`, a Trainer also takes a snapshot in memory after that many steps, or with "auto" as often
    as costs at most 1% of the time. Given what this returns, it then resumes from its last snapshot, unless
    the checkpoint is newer.

    A new job whose resume would skip or repeat samples, or lose state, gets a `ValueError`. `exact=False`
    accepts that loss, with a warning. A release that `attach` cannot work with is always refused.
    """
    if snapshot_every not in (None, "auto") and (
        isinstance(snapshot_every, str) or as_integer(snapshot_every, "`snapshot_every`") < 1
    ):
        raise ValueError(
            f'`snapshot_every` must be a number of steps from 1 up, or "auto", not {snapshot_every!r}.'
        )
    ours, package = releases.find(trainer)
    from hf_runtime._trainers.base import StepBoundary

    adapter = importlib.import_module(f"{ours}.adapter").TrainerAdapter(trainer, package)
    return StepBoundary(adapter, snapshot_every, exact=exact, is_auto=False).resume.offered
