"""Whose work a checkpoint continues, so that two jobs in one folder are never taken for one.

A job keeps its name through restarts that find its keepers. A later run gets a new one, and records how far
each earlier job had come when it took over: a vector clock, in steps.
"""

import datetime
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hf_runtime import _environment


class History(NamedTuple):
    job: str
    """Empty in a checkpoint from before histories were recorded."""
    continues: Mapping[str, int]

    @classmethod
    def new(cls) -> "History":
        now = datetime.datetime.now().astimezone().isoformat(" ", "milliseconds")
        slurm = f", Slurm job {number}" if (number := _environment.text("SLURM_JOB_ID")) else ""
        return cls(f"process {os.getpid()} on {socket.gethostname()}{slurm}, from {now}", {})

    def includes(self, point: "Point") -> bool:
        return point.history.job == self.job or point.step <= self.continues.get(point.history.job, -1)

    def after(self, points: Iterable["Point"]) -> "History":
        continues = dict(self.continues)
        for history, step in points:
            for job, reached in (*history.continues.items(), (history.job, step)):
                continues[job] = max(reached, continues.get(job, -1))
        continues.pop(self.job, None)
        return History(self.job, continues)


class Point(NamedTuple):
    history: History
    step: int

    def __str__(self) -> str:
        return f"step {self.step} ({self.history.job or 'saved by hf-runtime 0.2 or earlier'})"


def heads(usable: Iterable[Point], everything: Sequence[Point]) -> list[Point]:
    """The last point of each job that no other job continues. More than one means that histories have parted."""
    last = {point.history.job: point for point in sorted(usable, key=lambda point: point.step)}
    return [
        point
        for job, point in last.items()
        if not any(other.history.job != job and other.history.includes(point) for other in everything)
    ]


def parting(points: Sequence[Point]) -> str:
    return f"it holds the work of different jobs, of which none continues another: {' and '.join(map(str, points))}"
