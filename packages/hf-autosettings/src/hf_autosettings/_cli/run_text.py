"""A whole run as text: sizes and device types side by side, and what failures cost."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_autosettings._cli.text import candidate_cells, days_cells, headline, table
from hf_autosettings._search.comparison import Size, answer_of, verdict_of

_WAYS = {"disk": "to disk", "snapshots": "snapshots"}


def _duration(seconds: float) -> str:
    unit, size = next(each for each in (("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * each[1])
    value = seconds / (size or 1)
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def failures_text(figures: Mapping[str, Any]) -> list[object]:
    rows = [
        {
            "saving": name,
            "a save takes": _duration(way["save_s"]),
            "save every": f"{way['interval_steps']:,} step{'s' * (way['interval_steps'] > 1)} "
            f"({_duration(way['interval_s'])})",
            "a recovery takes": _duration(way["recovery_s"]),
            "time lost": f"{way['lost_share']:.1%}",
            **(days_cells(way) if "days" in way else {}),
        }
        for key, name in _WAYS.items()
        for way in [figures[key]]
    ]
    title = (
        f"With failures, for #1: one every {_duration(figures['job_mtbf_hours'] * 3600)}. "
        f"A checkpoint has {figures['checkpoint_gb']:,.1f} GB, "
        f"of which a device holds up to {figures['snapshot_gb_per_device']:,.1f}."
    )
    return [f"{title}\n{table(rows)}"]


def answer_text(size: Size, lead: str = "") -> str:
    """The page's first line."""
    return f"{lead}{size.name}: {size.outcome}{', with failures' * ({'days', 'failures'} <= size.figures.keys())}."


def sizes_text(sizes: Sequence[Size]) -> list[object]:
    types = list(dict.fromkeys(size.job.device.name for size in sizes))
    rows, gaps = [], []
    for size in sizes:
        job = size.job
        if not size.best:
            name = size.name if types[1:] else f"{job.devices} devices"
            gaps.append(f"{name}: {size.why_none}")
            continue
        named = {"device": job.device.name, "framework": job.framework} if types[1:] else {}
        row = {**named, "devices": job.devices, **candidate_cells(size.best, size.budget)}
        options, failures = row.pop("options"), size.document["layouts"][0].get("failures")
        if failures:
            row |= {f"lost, {name}": f"{failures[key]['lost_share']:.1%}" for key, name in _WAYS.items()}
            row["save every"] = _duration(failures["disk"]["interval_s"])
            row |= days_cells(failures["disk"]) if size.budget else {}
        rows.append(row | {"options": options})
    job = sizes[0].job
    counts = ", ".join(str(size.job.devices) for size in sizes)
    title = headline(job, " or ".join(types) if types[1:] else f"{counts} x {types[0]}")
    if types[1:]:  # Each has its own.
        title = title.replace(f", {job.framework}, ", ", ")
    title += "\nThe best layout for each size; all figures are predicted."
    if any("lost, to disk" in row and "days" in row for row in rows):
        title += " Days and cost count failures, with saves to disk."
    answer, verdict = answer_of(sizes), verdict_of(sizes)
    ending = [answer and answer_text(answer[1], "" if verdict else f"The {answer[0]} is "), verdict]
    return [title, table(rows) if rows else "", "\n".join(gaps), "\n".join(map(str, filter(None, ending)))]
