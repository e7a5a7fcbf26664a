"""One order, such as a test, on all ranks: what they say, and when to stop waiting for them."""

import contextlib
import itertools
import select
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

import pytest

from hf_dist_npu._pytest import calls, debugger
from hf_dist_npu._pytest.protocol import RankWarning, Report, Task, Unwind, is_subtest, outcome_of

_TICK_S = 0.25
# Once one rank has left a test early, the others may be waiting for it in a collective.
_GRACE_S = {"failed": 2.0, "xfailed": 2.0, "skipped": 10.0}
_STEPPED_INTO_A_COLLECTIVE_S = 1.0
_questions = itertools.count()


@dataclass(eq=False)
class Rank:
    number: int
    pid: int
    connection: Connection
    watcher: Connection
    captures: dict[str, BinaryIO]


def ask_watchers(ranks: Sequence[Rank], question: str, timeout_s: float = _TICK_S) -> dict[Rank, float]:
    """The answers that come in time."""
    number, answers = next(_questions), {}
    for rank in ranks:
        with contextlib.suppress(OSError):
            rank.watcher.send((number, question))
    deadline = time.monotonic() + timeout_s
    for rank in ranks:
        with contextlib.suppress(EOFError, OSError):
            while rank not in answers and rank.watcher.poll(max(deadline - time.monotonic(), 0)):
                answered, answer = rank.watcher.recv()
                if answered == number:
                    answers[rank] = answer
    return answers


class Run:
    def __init__(self, config: pytest.Config, ranks: list[Rank]) -> None:
        self.reports: dict[int, list[Report]] = {rank.number: [] for rank in ranks}
        self.left_early: list[int] = []  # the first to go wrong first
        self.warnings: dict[int, Counter[RankWarning]] = {}
        self.junit: list[tuple[str, str, str]] = []
        self.errors: list[str] = []  # from outside any test
        self.exit_request: tuple[str, int | None] | None = None
        self.disaster = ""  # a crash or a hang, explained
        self.left_unfinished = ""  # calls without a partner, where nothing else went wrong
        self.lost_output: list[tuple[str, str]] = []  # what the unfinished had printed
        self._config = config
        self._ranks = ranks
        self._busy = list(ranks)
        self._calls: dict[int, calls.Calls] = {}
        self._unmatched: list[str] = []
        self._states: set[int | None] = set()
        self._elapsed_s = 0.0  # without the time in a debugger
        self._grace_s: float | None = None
        self._subtest_grace_s: float | None = None
        self._failed_at_s: float | None = None
        self._prompts: dict[Rank, str | None] = {}  # of ranks in the debugger; None while a command runs

    @property
    def unfinished(self) -> list[int]:
        return [rank.number for rank in self._busy]

    @property
    def left_ranks_in_step(self) -> bool:
        histories = {tuple(map(outcome_of, each)) for each in self.reports.values()}
        agree = len(histories) == len(self._states) == 1 and None not in self._states and not self._unmatched
        return agree and not (self._busy or self.disaster or self.errors or "failed" in histories.pop())

    def problems(self) -> list[str]:
        """For an order that was no test."""
        problems = list(self.errors)
        if self.disaster:
            problems.append(f"Between tests, or in the teardown of a wider fixture: {self.disaster}")
        if self.left_unfinished:
            problems.append(f"In the teardown of a wider fixture: {self.left_unfinished}")
        if self.exit_request:
            problems.append(f"The teardown of a wider fixture ended a rank: {self.exit_request[0]}")
        return problems

    def absorb(self, other: "Run | None") -> None:
        if other:
            self.errors += other.problems()
            self.junit += other.junit
            for number, warnings in other.warnings.items():
                self.warnings.setdefault(number, Counter()).update(warnings)

    def follow(self, order: Task | Unwind, timeout_s: float) -> bool:
        """False if time ran out. Raises EOFError or OSError if a rank is gone."""
        watch = select.poll()
        by_fd = {rank.connection.fileno(): rank for rank in self._ranks}
        for fd, rank in by_fd.items():
            watch.register(fd, select.POLLIN)
            rank.connection.send(order)
        while self._busy and not self.left_unfinished:
            start, paused = time.monotonic(), bool(self._prompts)
            ready = watch.poll(1000 * max(min(timeout_s - self._elapsed_s, _TICK_S), 0.01))
            for fd, _ in ready:
                for kind, value in by_fd[fd].connection.recv():
                    self._take(by_fd[fd], kind, value)
            if self._prompts:
                if self.exit_request:
                    break
                self._serve_prompt()
            elif not paused:
                if not ready and self._should_stop():
                    break
                self._elapsed_s += time.monotonic() - start
                if self._busy and self._elapsed_s > timeout_s:
                    return False
        return True

    def read_lost_output(self) -> None:
        for rank in self._busy:
            for name, file in rank.captures.items():
                if text := file.read().decode(errors="replace"):
                    self.lost_output.append((f"Captured {name} call [rank {rank.number}]", text))

    def is_past_call(self, number: int) -> bool:
        phases = [report for report in self.reports[number] if not is_subtest(report)]
        return any(report["when"] == "call" or report["outcome"] != "passed" for report in phases)

    def _take(self, rank: Rank, kind: str, value: Any) -> None:
        if kind == "report":
            self.reports[rank.number].append(value)
            outcome = outcome_of(value)
            if outcome in _GRACE_S and is_subtest(value):
                self._subtest_grace_s = min(_GRACE_S[outcome], self._subtest_grace_s or _GRACE_S[outcome])
            elif outcome in _GRACE_S:
                self._leave_early(rank, outcome)
        elif kind == "done":
            self._states.add(value)
            self._busy.remove(rank)
        elif kind == "calls":
            self._calls[rank.number] = value
            if len(self._calls) == len(self._ranks):
                self._match_calls()
        elif kind == "warning":
            self.warnings.setdefault(rank.number, Counter())[value] += 1
        elif kind == "junit":
            self.junit.append(value)
        elif kind == "error":
            self.errors.append(f"On rank {rank.number}, outside a test:\n{value}")
            self._grace_s = _GRACE_S["failed"]
        elif kind == "exit":
            self.exit_request = self.exit_request or value
            self._leave_early(rank, "failed")
        elif kind == "prompt":
            self._prompts[rank] = value
        elif kind == "debugging":
            self._prompts[rank] = None
        elif kind == "resumed":
            self._prompts.pop(rank, None)
            debugger.show(self._config, value)

    def _match_calls(self) -> None:
        self._unmatched = calls.unmatched(self._calls)
        outcomes = {report["outcome"] for reports in self.reports.values() for report in reports}
        has_failed = self.errors or any(each.has_failed for each in self._calls.values())
        if self._unmatched and outcomes <= {"passed"} and not has_failed:
            self.left_unfinished = f"Unfinished: {'; '.join(self._unmatched)}."

    def _leave_early(self, rank: Rank, outcome: str) -> None:
        self.left_early.append(rank.number)
        self._grace_s = min(_GRACE_S[outcome], self._grace_s or _GRACE_S[outcome])
        if outcome == "failed" and self._failed_at_s is None:
            self._failed_at_s = self._elapsed_s

    def _should_stop(self) -> bool:
        """A rank that still works may yet fail, so it is stopped only if the test has failed already."""
        # After a subtest that went wrong a rank carries on, so nobody waits in vain until it is done.
        grace_s = self._grace_s or (self._subtest_grace_s if self._states else None)
        if grace_s is None:
            return False
        failed = self._failed_at_s is not None and self._elapsed_s - self._failed_at_s >= _GRACE_S["failed"]
        waited_s = ask_watchers(self._busy, "waited")
        return all(
            waited_s.get(rank, 0) >= grace_s or (failed and not self.is_past_call(rank.number))
            for rank in self._busy
        )

    def _serve_prompt(self) -> None:
        """One rank has the terminal until it continues, or steps into a collective that needs the next."""
        for rank, text in self._prompts.items():
            if text is not None:
                self._prompts = {rank: None} | self._prompts | {rank: None}
                rank.connection.send(debugger.ask(self._config, rank.number, text))
                return
            if ask_watchers([rank], "waited").get(rank, 0) < _STEPPED_INTO_A_COLLECTIVE_S:
                return
