"""A status and a report, for a terminal."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hf_spawn._history.events import HostVerdict, Straggler
from hf_spawn._history.render import formatting
from hf_spawn._history.render.formatting import duration

_BAR_CELLS = 30
_OLD_S = 5.0
_SUMMARY_ROWS = 10


def status(document: dict[str, Any], most_rows: int | None = None) -> str:
    jobs = document.get("jobs") or [document]
    if "state" not in jobs[0]:
        return "No job is running."
    return "\n\n".join(_job(job, most_rows and max(most_rows // len(jobs) - 2, 3)) for job in jobs)


def _job(job: dict[str, Any], most_rows: int | None) -> str:
    facts = [job["state"], "no step yet" if job["step"] is None else f"step {job['step']:,}"]
    facts += [f"{duration(job['step_time_s'])} a step"] if job["step_time_s"] else []
    facts += [f"restart {job['restarts']}"] if job["restarts"] else []
    facts += [f"as of {duration(job['age_s'])} ago"] if job["age_s"] > _OLD_S else []
    lines = [f"{job['program']}: {', '.join(facts)}"]
    lines += [formatting.straggler(Straggler(**each)) for each in job["stragglers"] if job["running"]]
    # Where not all fit, show those that differ from the rest.
    slow = {each["rank"] for each in job["stragglers"]}
    sharers = Counter(rank["state"] for rank in job["ranks"])
    odd_first = sorted(job["ranks"], key=lambda rank: (rank["rank"] not in slow, sharers[rank["state"]]))
    shown = sorted(odd_first[:most_rows], key=lambda rank: rank["rank"])
    columns = ("rank", "host", "pid", "step", "state")
    lines += [
        "",
        *_table([columns, *(["-" if rank[key] is None else rank[key] for key in columns] for rank in shown)]),
    ]
    hidden = len(job["ranks"]) - len(shown)
    return "\n".join(lines + ([f"and {hidden:,} more ranks"] if hidden else []))


def report(document: dict[str, Any]) -> str:
    wall_s = document["wall_s"] or 1.0
    lines = [f"{document['program']} ({document['outcome']}): {summary(document)}", *alarms(document), ""]
    if document["hosts"]:
        lines += [*(formatting.verdict(HostVerdict(**each)) for each in document["hosts"]), ""]
    if rows := [
        [
            row["host"] or "-",
            "-" if row["rank"] is None else row["rank"],
            row["count"],
            duration(row["lost_s"]),
            f"{row['kind']}: {row['error']}",
        ]
        for row in document["summary"]
    ]:
        more = [f"and {len(rows) - _SUMMARY_ROWS} more"] * (len(rows) > _SUMMARY_ROWS)
        lines += [*_table([("host", "rank", "count", "lost", "error"), *rows[:_SUMMARY_ROWS]]), *more, ""]
    lines += _table(
        [
            (cause, duration(each_s), f"{each_s / wall_s:.1%}", "#" * round(_BAR_CELLS * each_s / wall_s))
            for cause, each_s in document["time_s"].items()
        ]
    )
    for title, key in (("Incidents", "incidents"), ("Stalls", "stalls")):
        if document[key]:
            table = _table(list(map(_incident, document[key])))
            if key == "incidents" and (number := costliest(document)):
                table[number - 1] += "  <- costliest"
            lines += ["", f"{title}:", *table]
    if document["stragglers"]:
        lines += ["", *(formatting.straggler(Straggler(**each)) for each in document["stragglers"])]
    return "\n".join([*lines, *(f"\nNote: {note}" for note in document["notes"])])


def summary(document: dict[str, Any]) -> str:
    counts = [
        f"{count:,} {name if count > 1 else name[:-1]}"
        for name in ("steps", "restarts", "suspends", "saves", "snapshots", "restores")
        if (count := document[name])
    ]
    counts += [f"loss {float(loss):.6g}"] if (loss := document["now"]["loss"]) else []
    return "; ".join(
        [f"{document['goodput']:.1%} of {duration(document['wall_s'])} was training", ", ".join(counts)]
    ).rstrip("; ")


def alarms(document: dict[str, Any]) -> list[str]:
    now = document["now"]
    since = f": no step for {duration(now['stalled_s'])}" if now["stalled_s"] else ""
    if now["state"] == "hanging":
        rank, host = now["stall"]["rank"], now["stall"]["host"]
        return [
            f"The job is hanging{'' if rank is None else ' at ' + formatting.culprit(rank, host)}{since}."
        ]
    return [f"The job has stalled, and may be hanging{since}."] if since else []


def costliest(document: dict[str, Any]) -> int | None:
    """The number of that incident, from 1."""
    costs = [each["lost_s"] for each in document["incidents"]]
    return costs.index(max(costs)) + 1 if any(costs) else None


def _incident(found: dict[str, Any]) -> list[str]:
    when = time.strftime("%b %d %H:%M:%S", time.localtime(found["time"]))
    cost = [f"lost {duration(found['lost_s'])}"] if "lost_s" in found else []
    who = formatting.culprit(found["rank"], found["host"])
    return [when, found["kind"], who, *cost, found["message"].partition("\n")[0][:300]]


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
