"""Finding the checkpoint that Lightning should resume from, among ours and `ModelCheckpoint`'s."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._trainers import files, resume, resume_state
from hf_runtime._trainers.lightning.outline import nan_in, outline

SUSPENDED = r"suspended-([0-9]+)\.ckpt"
KEY = "hf_runtime"
_LAST_FINITE = "last-finite.ckpt"


@dataclass
class _Found:
    path: Path
    step: int
    note: dict[str, Any]
    is_suspend: bool
    is_guess: bool

    @property
    def order(self) -> tuple[Any, ...]:
        """A resume inherits the time at which its run began, so the latest one marks the current run.

        Of two with the same step, the one saved later has less work left to do.
        """
        batches, is_exact = self.note.get("batches", 0), self.note.get("point") is not None
        run = self.note.get("began_at", 0)
        return run, self.step, batches, is_exact, self.is_suspend, self.path.stat().st_mtime_ns

    @property
    def saved(self) -> resume.Saved:
        def flaw() -> str | None:
            return why_not_finite(self.note["not_finite"] if "not_finite" in self.note else nan_in(self.path))

        return resume.Saved(
            self.path, self.step, flaw, self.note.get("saved_at"), self.note.get("began_at", 0)
        )

    def has_root(self, root: Path) -> bool:
        is_inside = self.path.resolve().is_relative_to(root)  # the folder may have been moved
        return bool(self.note) and (self.note["root"] == str(root) or is_inside)


def root_of(trainer: Any) -> str:
    return str(Path(trainer.default_root_dir).resolve())


def _folders(trainer: Any, warn: Callable[..., None]) -> dict[Path, bool]:
    """Where this job's `ModelCheckpoint`s may have written, and whether other runs write to such folders too."""
    found = {}
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None) is not None:
            found[Path(callback.dirpath)] = False
        elif not trainer.loggers:
            found[Path(trainer.default_root_dir, "checkpoints")] = False
        else:
            found |= _folders_of_logger(trainer, warn)
    return found


def _versions(trainer: Any) -> Path:
    return Path(trainer.loggers[0].save_dir or trainer.default_root_dir, str(trainer.loggers[0].name))


def is_in_a_version(folder: Any, trainer: Any) -> bool:
    if not (folder and trainer.loggers and Path(folder).match("version_*/checkpoints")):
        return False
    return Path(folder).resolve().parent.parent == _versions(trainer).resolve()


def _folders_of_logger(trainer: Any, warn: Callable[..., None]) -> dict[Path, bool]:
    logger, runs = trainer.loggers[0], _versions(trainer)
    # Asking for `version` would choose the next free one.
    version = getattr(logger, "_version", getattr(logger, "_id", None))
    if version is None or (isinstance(version, int) and hasattr(trainer, "_hf_runtime_is_late")):
        return dict.fromkeys(sorted(runs.glob("*/checkpoints")), True)
    own = runs / (version if isinstance(version, str) else f"version_{version}") / "checkpoints"
    if isinstance(version, int) and not own.exists() and any(runs.glob("*/checkpoints/*")):
        warn(
            "The logger is already set to version %d, so the checkpoints of other versions in %s are passed "
            "over. If it chose that number itself, call `attach` before anything reads `log_dir` or `version`.",
            version,
            runs,
        )
    return {own: False}


def search(trainer: Any, warn: Callable[..., None] = lambda *_: None) -> resume.Search:
    suspends = files.numbered(Path(trainer.default_root_dir), SUSPENDED)
    paths = dict.fromkeys((*suspends, *Path(trainer.default_root_dir).glob(_LAST_FINITE)), False)
    suffixes = {getattr(callback, "FILE_EXTENSION", ".ckpt") for callback in trainer.checkpoint_callbacks}
    for folder, is_guess in _folders(trainer, warn).items():
        # A file name may hold a slash, as the names of metrics often do. Other folders may be other runs'.
        nested = any("/" in (getattr(each, "filename", None) or "") for each in trainer.checkpoint_callbacks)
        for path in sorted(folder.rglob("*") if nested else folder.glob("*")):
            if path.suffix in suffixes and not path.name.startswith("."):
                paths.setdefault(path, is_guess)
    whole, torn = [], []
    for path, is_guess in paths.items():
        contents = outline(path)
        if contents is None:
            torn.append(resume.Saved(path, None, lambda: resume.TORN))
        elif path in suspends or "lr_schedulers" in contents:
            step = contents["global_step"] if "global_step" in contents else suspends[path]
            whole.append(_Found(path, step, contents.get(KEY, {}), path in suspends, is_guess))
            if whole[-1].note:
                resume_state.check_version(whole[-1].note, path)
        else:
            warn("Passing over %s: it holds only weights, or is not Lightning's.", path)
    root = Path(root_of(trainer))
    own = [found for found in whole if found.has_root(root) or not found.is_guess]
    own.sort(key=lambda found: found.order, reverse=True)
    _name_others(whole, own, root, warn)
    steps = {
        match[1] for each in torn if (match := re.search(r"(?:step=|suspended-)([0-9]+)", each.path.name))
    }
    return resume.Search(
        Path(trainer.default_root_dir),
        trainer.is_global_zero,
        torn + [found.saved for found in own],
        had_whole=len(steps) > 1,
    )


def keep_last_finite(trainer: Any, run: float) -> None:
    """`ModelCheckpoint` deletes or overwrites its last file when it saves, whatever the new one holds."""
    root = Path(trainer.default_root_dir)
    found = resume.Resume(search(trainer)._replace(is_first_rank=False), exact=True)
    good, kept = found.offered and Path(found.offered), root / _LAST_FINITE
    is_own = good and (outline(good) or {}).get(KEY, {}).get("began_at", run) == run
    if good and is_own and good != kept and not re.fullmatch(SUSPENDED, good.name):
        scratch = root / f".{_LAST_FINITE}"
        files.remove(scratch)
        (shutil.copytree if good.is_dir() else shutil.copy)(good, scratch)
        files.remove(kept)
        scratch.rename(kept)


def _name_others(whole: list[_Found], own: list[_Found], root: Path, warn: Callable[..., None]) -> None:
    others = (found for found in whole if found not in own or found.order[0] != own[0].order[0])
    further = max(others, key=lambda found: found.step, default=None)
    if further is not None and (not own or further.step > own[0].step):
        warn(
            "Passing over %s (step %d), which seems to be another run's. To use it, give it as `ckpt_path`.",
            further.path,
            further.step,
        )
    if own and not own[0].is_suspend:
        warn(
            "Continuing the run that saved %s%s. If that is another experiment, give each a `default_root_dir` "
            "and a `dirpath` of its own.",
            own[0].path,
            "" if own[0].has_root(root) else ", without `attach` or under another root",
        )
