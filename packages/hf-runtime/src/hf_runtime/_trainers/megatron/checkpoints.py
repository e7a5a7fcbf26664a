"""Finding Megatron's checkpoints. Its tracker file names the last that is whole."""

import functools
import time
from pathlib import Path

from hf_runtime._trainers import files, resume_state
from hf_runtime._trainers.framework import why_diverged
from hf_runtime._trainers.resume import TORN, Named, Resume, Saved, Search

TRACKER = "latest_checkpointed_iteration.txt"


def folder_of(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def tracked(root: Path) -> int | None:
    """None also for a converted model, which it calls a release."""
    text = (root / TRACKER).read_text(encoding="utf-8-sig").strip() if (root / TRACKER).exists() else ""
    return int(text) if text.isdecimal() else None


def track(root: Path, step: int) -> None:
    """With `--ckpt-format torch`, Megatron takes the optimiser from the tracker's step, whatever `--ckpt-step` says."""
    if tracked(root) != step:
        (scratch := root / f".{TRACKER}").write_text(str(step), encoding="utf-8")
        scratch.replace(root / TRACKER)


def search(root: Path, *, is_fine_tuning: bool) -> Search:
    """A job that fine-tunes may have its first weights in the same folder, and those are not its progress."""
    last, found = tracked(root), []
    for folder, step in files.numbered(root, r"iter_([0-9]+)").items():
        note = resume_state.first(folder)
        if note.get("is_fine_tuning") or not is_fine_tuning:
            flaw = functools.partial(_flaw, folder, step, last, saved_at := note.get("saved_at"))
            found.append(Saved(folder, step, flaw, saved_at))
    return Search(root, True, found, had_whole=any(each.step == last for each in found))


def _flaw(folder: Path, step: int, last: int | None, saved_at: float | None) -> str | None:
    if last is None or (
        step > last and not (saved_at and saved_at < (folder.parent / TRACKER).stat().st_mtime)
    ):
        return f"{TORN}, or at least {TRACKER} does not count it"
    return why_diverged(folder) if step == last or files.has_whole_files(folder) else TORN


def named_in_tracker(resume: Resume) -> Named | None:
    """People roll back by writing an earlier step there."""
    if (last := tracked(resume.root)) is None or last >= resume.offered_step:
        return None
    when = time.strftime("%F %T", time.gmtime((resume.root / TRACKER).stat().st_mtime))
    return Named(str(folder_of(resume.root, last)), f"step {last}, written to {TRACKER} at {when} UTC,")
