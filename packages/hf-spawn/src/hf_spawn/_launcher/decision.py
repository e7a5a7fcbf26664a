"""The end of an attempt, as one node decides it and sends it to all."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hf_spawn._diagnosis import failure_report
from hf_spawn._diagnosis.first_cause import Verdict
from hf_spawn._diagnosis.stacks import format_groups, name_all
from hf_spawn._history.events import AttemptTotals, Ended, Incident, event_to_json, from_json
from hf_spawn._launcher import device_health
from hf_spawn._launcher.blame import Ruling
from hf_spawn._protocol.results import DeviceHealth, RankExit

_MOST_LISTED = 256  # every node reads the decision, so it must not grow with the job
_LONGEST_TEXT = 64 << 10


@dataclass(frozen=True)
class Decision:
    ended: Ended
    text: str  # for the console
    status: int | None  # of the first cause; negative for a signal
    report: dict[str, Any] | None  # failure.json
    idle_restarts: int | None  # restarts in a row that reached no new step; None if this attempt did
    ruling: Ruling

    def to_json(self) -> dict[str, Any]:
        report = self.report and {key: _cut(value) for key, value in self.report.items()}
        if report and report != self.report:
            report["is_cut"] = True
        return {
            **vars(self),
            "ended": event_to_json(self.ended),
            "report": report,
            "ruling": asdict(self.ruling),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Decision":
        return cls(
            **{**data, "ended": from_json(Ended, data["ended"]), "ruling": from_json(Ruling, data["ruling"])}
        )


def _cut(value: object) -> object:
    return value[:_MOST_LISTED] if isinstance(value, list) else value


def decide(
    verdict: Verdict,
    attempt: str,
    restarts: int,
    totals: AttemptTotals,
    idle_restarts: int | None,
    devices: Sequence[DeviceHealth],
    ruling: Ruling,
) -> Decision:
    cause, report, text, incident = verdict.first_cause, None, "", None
    if cause:
        text = f"the job failed, {failure_report.to_text(verdict, cause)}"
        report = failure_report.to_json(verdict, cause, restarts)
        incident = _incident(verdict, cause)
        text = "\n".join([text, *device_health.to_lines(devices)])
        faulty = [each for each in devices if each.faults]
        beside_cause = [each for each in devices if each.host == incident.host and not each.faults]
        report["devices"] = list(map(asdict, faulty + beside_cause))
    elif verdict.state == "suspended":
        if unsaved := [each.who.rank for each in verdict.others if each.who]:
            text = f"{name_all(unsaved)} did not exit 75 as the job was suspended, and may not have saved"
        incident = Incident(time.time(), "suspend", text or "the job was suspended")
    elif verdict.state == "stopped":
        text = (
            f"the job was stopped by {verdict.stopped_by} and has not finished, although its ranks exited 0"
        )
        incident = Incident(time.time(), "stop", text)
    elif verdict.state == "regrouping":
        incident = Incident(time.time(), "regroup", "the job restarted to let another node in")
    ended = Ended(time.time(), attempt, verdict.state, totals, incident)
    return Decision(ended, text, cause.status if cause else None, report, idle_restarts, ruling)


def _incident(verdict: Verdict, cause: RankExit) -> Incident:
    stacks = format_groups({sample.who.rank: sample.stack for sample in verdict.samples})
    stack = stacks if cause.kind == "hang" else "\n".join(filter(None, [cause.traceback, stacks]))
    rank, host = (cause.who.rank, cause.who.host) if cause.who else (None, cause.host)
    return Incident(cause.time, cause.kind, cause.message[:_LONGEST_TEXT], rank, host, stack[:_LONGEST_TEXT])
