"""Finding the checkpoints of a `transformers` Trainer, and keeping the one that a restart would need."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._trainers import files, resume, resume_state
from hf_runtime._trainers.transformers import trained_weights

STATE_FILE = "trainer_state.json"
_NAME = r"checkpoint-([0-9]+)"


def search(args: Any) -> resume.Search:
    steps = files.numbered(Path(args.output_dir), _NAME)
    found = [
        resume.Saved(
            folder, step, functools.partial(_flaw, folder, args), resume_state.first(folder).get("saved_at")
        )
        for folder, step in steps.items()
    ]
    finished = [step for folder, step in steps.items() if (folder / STATE_FILE).exists()]
    if len(finished) <= 2:  # of more, one at least is not the latest
        finished = [step for folder, step in steps.items() if _is_finished(folder, args)]
    first_periodic = args.save_steps if args.save_strategy == "steps" and args.save_steps >= 1 else None
    is_late = first_periodic is not None and any(step > first_periodic for step in finished)
    return resume.Search(
        Path(args.output_dir), args.process_index == 0, found, had_whole=len(finished) > 1 or is_late
    )


@contextlib.contextmanager
def keeping_the_last_good(args: Any, folder: Path, step: int, *, is_finite: bool) -> Iterator[None]:
    """Around a save. One that a restart passes over does not count towards `save_total_limit`."""
    limit = args.save_total_limit
    if limit and limit > 0:
        # The Trainer may take the highest numbers for the newest, though they were rolled back.
        later = sum(number > step for number in files.numbered(folder.parent, _NAME).values())
        args.save_total_limit = limit + later if is_finite else None
    try:
        yield
    finally:
        args.save_total_limit = limit


def has_optimizer(folder: Path) -> bool:
    return any(folder.glob("*optimizer*")) or any(folder.glob("global_step*"))  # the second is DeepSpeed's


def _flaw(folder: Path, args: Any) -> str | None:
    is_whole = _is_finished(folder, args) and files.has_whole_files(folder)
    if not is_whole or has_optimizer(folder) < _has_random_state(folder):
        return resume.TORN
    if trained_weights.lacks_its_adapter(folder):
        return "its adapter is empty, as the Trainer by itself saves that of a compiled model"
    return why_not_finite(resume_state.not_finite(folder))


def _is_finished(folder: Path, args: Any) -> bool:
    """The Trainer writes in place. Rank 0 ends with the state file, and the others with their random state."""
    if not files.is_whole_json(folder / STATE_FILE):
        return False
    ranks = resume_state.ranks_of(folder) or 1
    if ranks == 1 or args.save_on_each_node:
        return True
    random_states = ((folder / f"rng_state_{rank}.pth").exists() for rank in range(ranks))
    return resume_state.are_complete(folder, ranks) and (all(random_states) or not _has_random_state(folder))


def _has_random_state(folder: Path) -> bool:
    return any(folder.glob("rng_state*.pth"))
