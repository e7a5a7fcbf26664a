"""Finding the checkpoints of an `Accelerator`."""

import functools
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._trainers import files, resume, resume_state

SUSPENDED = r"suspended-([0-9]+)"
AUTOMATIC = r"checkpoint_([0-9]+)"
_DEPTHS = ("", "*/", "*/*/")


def is_searched(root: Path, folder: Path) -> bool:
    root, folder = root.resolve(), folder.resolve()
    return folder.is_relative_to(root) and len(folder.relative_to(root).parts) < len(_DEPTHS)


def search(accelerator: Any) -> resume.Search:
    root = Path(accelerator.project_dir)
    signs = ("hf_runtime_*_of_*.pt", "random_states_*.pkl", "optimizer.bin")
    folders = {path.parent for depth in _DEPTHS for sign in signs for path in root.glob(depth + sign)}
    folders |= {*files.numbered(root, SUSPENDED), *files.numbered(root / "checkpoints", AUTOMATIC)}
    unfinished, finished = [], {}
    for folder in sorted(folders):
        ranks = resume_state.ranks_of(folder)
        if ranks is None or not resume_state.are_complete(folder, ranks):
            why = f"{resume.TORN}, or was saved without `attach`, or not every rank called `save_state`"
            unfinished.append(resume.Saved(folder, None, functools.partial(str, why)))
        else:
            note = resume_state.first(folder)
            saved = resume.Saved(
                folder, note.get("step"), functools.partial(_flaw, folder), note.get("saved_at")
            )
            finished[saved] = (
                note.get("step", float("inf")),
                resume_state.path_of(folder, 0, ranks).stat().st_mtime_ns,
            )
    found = unfinished + sorted(finished, key=finished.__getitem__, reverse=True)
    return resume.Search(root, accelerator.is_main_process, found, had_whole=len(finished) > 1)


def _flaw(folder: Path) -> str | None:
    return why_not_finite(resume_state.not_finite(folder)) if files.has_whole_files(folder) else resume.TORN
