"""Finding a job's folder again where each start makes a new one with the time in its path, as ms-swift and Hydra do."""

import contextlib
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint import reporting

_TIMED = re.compile(r"[^/]*20[0-9]{2}\D?[01][0-9]\D?[0-3][0-9]\D?[0-2][0-9]\D?[0-5][0-9][^/]*")


@contextlib.contextmanager
def in_the_first_folder(
    folder: Any, holders: Iterable[Any], settings: list[Any], *, leads: bool
) -> Iterator[None]:
    """Around the training. Paths in the attributes of `holders` follow. `settings` tell it from other experiments."""
    own = os.path.abspath(folder)
    if not (found := list(_TIMED.finditer(own))):
        yield
        return
    timed, before, after = found[-1][0], own[: found[-1].start()], own[found[-1].end() :]
    job = [[word.replace(timed, "") for word in sys.argv], os.environ.get("SLURM_ARRAY_TASK_ID"), settings]
    name = f"_unfinished-{hashlib.sha256(ascii(job).encode()).hexdigest()[:16]}"
    pattern = f"{glob.escape(before)}{re.sub('[^/]+', '*', timed)}{glob.escape(after)}/{name}"
    # The ranks' times may differ too. Each marks its own folder, and all take the one that was marked first.
    (mark := Path(own, name)).parent.mkdir(parents=True, exist_ok=True)
    mark.open("a").close()
    marks: list[tuple[int, str]] = []
    for each in glob.glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            marks.append((os.stat(each).st_mtime_ns, each))
    if (earliest := Path(min(marks, default=(0, mark))[1])) != mark:
        mark.unlink(missing_ok=True)
        mark = earliest
    if (first := str(mark.parent).removeprefix(before).removesuffix(after)) != timed:
        for holder in holders:
            for key, value in list(vars(holder).items()):
                if (
                    isinstance(value, str | Path)
                    and os.path.abspath(value).startswith(before + timed)
                    and (key.endswith(("dir", "dirpath")))
                ):
                    vars(holder)[key] = os.path.abspath(value).replace(before + timed, before + first, 1)
        if leads:
            reporting.announce(
                f"Going on in {mark.parent}, where this job began. To start afresh, delete {mark}."
            )
    yield
    if leads:
        mark.unlink(missing_ok=True)
