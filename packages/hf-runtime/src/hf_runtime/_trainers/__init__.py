"""One line for users of the `transformers` Trainer, Lightning and Accelerate."""

import importlib
from typing import Any

from hf_runtime._errors import as_integer
from hf_runtime._trainers import releases


def attach(trainer: Any, *, snapshot_every: int | None = None, exact: bool = True) -> str | None:
    """Makes `trainer` save and suspend on a notice. Returns the checkpoint to resume from, if any.

    `trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))` for `transformers`, and
    `trainer.fit(model, ckpt_path=hf_runtime.attach(trainer))` for Lightning. For an `Accelerator`, call it
    after `prepare`, and pass a path that it returns to `load_state`.

    With `snapshot_every`, a Trainer also takes a snapshot in memory after that many steps. Given what this
    returns, it then resumes from its last snapshot, unless the checkpoint is newer.

    A new job whose resume would skip or repeat samples, or lose state, gets a `ValueError`. `exact=False`
    accepts that loss, with a warning. A release that `attach` cannot work with is always refused.
    """
    if snapshot_every is not None and as_integer(snapshot_every, "`snapshot_every`") < 1:
        raise ValueError(f"`snapshot_every` must be a number of steps from 1 up, not {snapshot_every}.")
    ours, package = releases.find(trainer)
    from hf_runtime._trainers.base import StepBoundary
    from hf_runtime._trainers.resume import Resume
    from hf_runtime._trainers.snapshots import SnapshotStore

    adapter = importlib.import_module(f"{ours}.adapter").TrainerAdapter(trainer, package)
    if snapshot_every and (reason := adapter.why_no_snapshots()):
        raise ValueError(f"`snapshot_every` {reason}.")
    resume = Resume(search := adapter.checkpoints(), exact=exact)
    snapshots = SnapshotStore(search.root.absolute(), snapshot_every) if snapshot_every else None
    if not snapshots:
        resume.without_snapshot(takes_snapshots=False)
    adapter.install(StepBoundary(adapter, resume, snapshots))
    return resume.offered
