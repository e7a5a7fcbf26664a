"""From the reports of every rank to those of one test."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from hf_dist_npu._backend.peer_errors import blames_a_peer
from hf_dist_npu._pytest.protocol import RankWarning, Report, is_subtest, outcome_of, summary_of
from hf_dist_npu._pytest.run import Run

# The rank with the weightiest report speaks for all. A strict xfail is met if any rank fails as expected.
_WEIGHTS = ["passed", "xpassed", "xpassed strictly", "echo", "skipped", "xfailed", "failed"]
_ByRank = dict[int, Report]


def _kind(report: Report) -> str:
    outcome = outcome_of(report)
    return "echo" if outcome == "failed" and blames_a_peer(summary_of(report)) else outcome


def _speaker(reports: _ByRank) -> int:
    def weight(rank: int) -> tuple[int, bool]:
        report = reports[rank]  # of those that passed, one that finished the call beats one stopped in it
        return _WEIGHTS.index(_kind(report)), report["when"] == "call" and report["outcome"] == "passed"

    return max(reports, key=weight)


def reports_of(item: pytest.Item, run: Run) -> list[pytest.TestReport]:
    """In pytest's order: the setup, each subtest, the call and the teardown."""
    phases: dict[str, _ByRank] = {"setup": {}, "call": {}, "teardown": {}}
    subtests: dict[tuple[str, int], _ByRank] = {}
    for rank in dict.fromkeys([*run.left_early, *run.reports]):
        seen: Counter[str] = Counter()
        for data in run.reports[rank]:
            if is_subtest(data):
                name = repr(data["_subtest.context"])
                seen[name] += 1
                subtests.setdefault((name, seen[name]), {})[rank] = data
            else:
                phases[data["when"]][rank] = data

    # Ranks that got as far as the call are weighed against those that did not.
    bodies = phases["setup"] | phases["call"]
    speaker = _speaker(bodies) if bodies else 0
    inner = [_merged(item, run, each) for each in subtests.values()]
    setup = _merged(item, run, bodies if speaker not in phases["call"] else phases["setup"], speaker)
    call = _merged(item, run, bodies, speaker) if speaker in phases["call"] else None
    teardowns = phases["teardown"]
    if bodies and _kind(bodies[speaker]) in ("skipped", "xfailed", "failed"):
        teardowns = {rank: data for rank, data in teardowns.items() if _kind(data) != "echo"}
    teardown = _merged(item, run, teardowns)

    accounted_for = (
        run.exit_request
        or any(not report.passed for report in (setup, call) if report)
        or any(report.failed for report in (*inner, teardown) if report)
    )
    disaster = run.disaster
    if run.unfinished and not (disaster or accounted_for or run.left_unfinished):
        disaster = f"Hung: ranks {run.unfinished} waited for a rank that had left a subtest or a fixture."
    if run.left_unfinished:
        call = _made(item, "call", run.left_unfinished)
    elif disaster and all(map(run.is_past_call, run.reports)):
        teardown = _made(item, "teardown", _with_earlier(disaster, teardowns))
    elif disaster:
        setup, call = _made(item, "setup"), _made(item, "call", _with_earlier(disaster, bodies))

    last = [reports[-1] for reports in run.reports.values() if reports]
    properties = _union([tuple(each) for each in data["user_properties"]] for data in last)
    sections = [
        (f"{title} [rank {rank}]", text)
        for rank in run.reports
        for title, text in (teardowns.get(rank) or bodies.get(rank) or {"sections": []})["sections"]
    ]
    for report in filter(None, (setup, call, teardown)):
        report.sections, report.user_properties = sections + run.lost_output, properties
    return [report for report in (setup, *inner, call, teardown) if report]


def _merged(item: pytest.Item, run: Run, reports: _ByRank, speaker: int | None = None) -> Any:
    if not reports:
        return None
    speaker = _speaker(reports) if speaker is None else speaker
    data = reports[speaker]
    context = data.get("_subtest.context")
    others = {rank: summary_of(each) for rank, each in reports.items() if _kind(each) == "failed"}
    report = item.config.hook.pytest_report_from_serializable(config=item.config, data=dict(data))
    report.nodeid = item.nodeid
    if context:
        object.__setattr__(report.context, "kwargs", context["kwargs"])  # or they are quoted twice
        report.sections = [
            (f"{title} [rank {rank}]", text)
            for rank in sorted(reports)
            for title, text in reports[rank]["sections"]
        ]
    stopped = [rank for rank in run.unfinished if rank != speaker]
    note = f"Ranks {stopped} had not finished, and were stopped." if stopped and not run.disaster else ""
    if report.failed:
        notes = [f"Rank {rank} failed too: {why}" for rank, why in others.items() if rank != speaker]
        heading = "\n".join([f"Failed on rank {speaker} of {len(run.reports)}.", *notes, note]).rstrip()
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("ranks", heading)
            if crash := report.longrepr.reprcrash:
                crash.message = f"[rank {speaker}] {crash.message}"
        else:
            report.longrepr = f"{report.longrepr}\n{heading}"
    elif note and report.skipped and hasattr(report, "wasxfail"):
        report.wasxfail = f"{report.wasxfail} ({note})"
    elif note and report.skipped:
        report.longrepr = (*report.longrepr[:2], f"{report.longrepr[2]} ({note})")
    return report


def _made(item: pytest.Item, when: Any, failure: str | None = None) -> pytest.TestReport:
    keywords = dict.fromkeys(item.keywords, 1)
    outcome: Any = "failed" if failure else "passed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when)  # type: ignore[arg-type]


def _with_earlier(disaster: str, reports: _ByRank) -> str:
    earlier = [
        f"Rank {rank} had {_kind(data)}: {summary_of(data)}"
        for rank, data in reports.items()
        if _kind(data) in ("skipped", "xfailed", "failed")
    ]
    return "\n".join([disaster, *earlier])


def _union(by_rank: Iterable[list[Any]]) -> list[Any]:
    """What several ranks say alike counts once, and what one rank repeats is repeated."""
    union: list[Any] = []
    for entries in by_rank:
        unmatched = Counter(map(repr, union))
        for entry in entries:
            unmatched[repr(entry)] -= 1
            if unmatched[repr(entry)] < 0:
                union.append(entry)
    return union


def record_warnings(config: pytest.Config, run: Run, nodeid: str) -> None:
    for each in _union(list(counts.elements()) for _, counts in sorted(run.warnings.items())):
        message = warnings.WarningMessage(each.text, _category(each), each.filename, each.lineno)
        details = {"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
        config.hook.pytest_warning_recorded.call_historic(kwargs=details)


def _category(warning: RankWarning) -> Any:
    """The class itself if this process has it. Importing its module could start a device."""
    known = getattr(sys.modules.get(warning.module), warning.category, None)
    return known or type(warning.category, (Warning,), {"__module__": warning.module})
