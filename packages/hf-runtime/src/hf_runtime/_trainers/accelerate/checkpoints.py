"""Finding the checkpoints of an `Accelerator`."""

import functools
import math
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._trainers import files, resume, resume_state

SUSPENDED = r"suspended-([0-9]+)"
AUTOMATIC = r"checkpoint_([0-9]+)"
_LAST = "random_states_0.pkl"  # of the files that Accelerate's first rank writes
_DEPTHS = ("", "*/", "*/*/")


def is_searched(root: Path, folder: Path) -> bool:
    root, folder = root.resolve(), folder.resolve()
    return folder.is_relative_to(root) and len(folder.relative_to(root).parts) < len(_DEPTHS)


def search(accelerator: Any) -> resume.Search:
    root = Path(accelerator.project_dir)
    signs = ("hf_runtime_*_of_*.pt", "random_states_*.pkl", "optimizer.bin")
    folders = {path.parent for depth in _DEPTHS for sign in signs for path in root.glob(depth + sign)}
    folders |= {*files.numbered(root, SUSPENDED), *files.numbered(root / "checkpoints", AUTOMATIC)}
    # Others cannot be told from torn ones. Without any of ours, it is a run that has only now taken up `attach`.
    usable = [each for each in folders if _is_finished(each)] or [
        each for each in folders if (each / _LAST).exists()
    ]
    why = functools.partial(str, f"{resume.TORN}, or was saved without `attach`, or by too few ranks")
    finished = {}
    for folder in usable:
        note = resume_state.first(folder)
        saved = resume.Saved(folder, note.get("step"), functools.partial(_flaw, folder), note.get("saved_at"))
        finished[saved] = (
            note.get("step", math.inf),
            max(each.stat().st_mtime_ns for each in folder.iterdir()),
        )
    found = [resume.Saved(folder, None, why) for folder in sorted(folders.difference(usable))]
    found += sorted(finished, key=finished.__getitem__, reverse=True)
    return resume.Search(root, accelerator.is_main_process, found, had_whole=len(finished) > 1)


def _is_finished(folder: Path) -> bool:
    """Many scripts save only on the first rank. That has all that matters, unless ranks hold shards or gradients."""
    note, ranks = resume_state.first(folder), resume_state.ranks_of(folder)
    return bool(ranks and resume_state.are_complete(folder, ranks)) or note.get("gradients") == {}


def _flaw(folder: Path) -> str | None:
    return why_not_finite(resume_state.not_finite(folder)) if files.has_whole_files(folder) else resume.TORN
