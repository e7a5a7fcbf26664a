"""Finding a job's folder again where each start makes a new one with the time in its name, as ms-swift does."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint import reporting

_TIME = re.compile(r"20[0-9]{2}\D?[01][0-9]\D?[0-3][0-9]\D?[0-2][0-9]\D?[0-5][0-9]")
_SETTINGS = ("learning_rate", "max_steps", "num_train_epochs", "seed")


def continue_in_earlier_folder(trainer: Any) -> Path | None:
    """Returns the empty file that marks the folder as this job's, to delete when the job has finished."""
    args, own = trainer.args, Path(trainer.args.output_dir).absolute()
    if not _TIME.search(own.name):
        return None
    # Other experiments have their folders in the same place.
    job = [[word.replace(own.name, "") for word in sys.argv], os.environ.get("SLURM_ARRAY_TASK_ID")]
    job += [getattr(trainer.model, "name_or_path", None), *(getattr(args, name) for name in _SETTINGS)]
    name = f"_unfinished-{hashlib.sha256(ascii(job).encode()).hexdigest()[:16]}"
    mark = min(own.parent.glob(f"*/{name}"), key=lambda each: each.stat().st_mtime_ns, default=own / name)
    trainer.accelerator.wait_for_everyone()
    args.output_dir = str(mark.parent)
    if args.process_index:
        return None
    if mark.parent != own:
        reporting.announce(
            f"Going on in {mark.parent}, where this job began. To start afresh, delete {mark}."
        )
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.touch()
    return mark
