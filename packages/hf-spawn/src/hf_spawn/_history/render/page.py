"""A report as one HTML file. It has no script and loads nothing, and all text from the job is escaped."""

import html
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_spawn._history.events import CAUSES, Straggler
from hf_spawn._history.render import formatting, text
from hf_spawn._history.render.formatting import duration

_MEANINGS = {
    "training": "Steps that were kept, and evaluations",
    "starting": "Imports, set-up and compilation",
    "saving": "Saves and snapshots, while they block",
    "restoring": "Loading a checkpoint",
    "stalled": "Hangs, and from the last step to a failure's end",
    "redone": "Steps that a restart had to repeat",
    "waiting": "In the queue, paused, or ending",
}
_WIDTH = 1000  # of the charts' own coordinates; they stretch to the page


def page(document: dict[str, Any]) -> str:
    title = _escape(f"{document['program']}: where the time went")
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    stragglers = [formatting.straggler(Straggler(**each)) for each in document["stragglers"]]
    sections = {
        "Time by cause": _causes(document),
        "Timeline": _timeline(document),
        "Step time": _step_times(document),
        "Incidents": "".join(_incidents(document, "incidents")) or "<p>Nothing ended an attempt early.</p>",
        "Stalls": "".join(_incidents(document, "stalls")),
        "Stragglers": "".join(f"<p>{_escape(each)}</p>" for each in stragglers) or "<p>None was found.</p>",
    }
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{style}</style></head><body><main><h1>{title}</h1>"
        f'<p class="lead">{_escape(text.summary(document))}. Last attempt: {_escape(document["outcome"])}.</p>'
        + "".join(f'<p class="note">{_escape(note)}</p>' for note in document["notes"])
        + "".join(f"<section><h2>{name}</h2>{body}</section>" for name, body in sections.items() if body)
        + "</main></body></html>\n"
    )


def _escape(value: object) -> str:
    return html.escape(formatting.printable(str(value)))


def _when(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S %Z", time.localtime(at))


def _causes(document: dict[str, Any]) -> str:
    rows = []
    for cause, each_s in document["time_s"].items():
        share = each_s / (document["wall_s"] or 1.0)
        rows.append(
            f'<tr><th scope="row"><i class="key {cause}"></i>{cause}</th><td class="number">{duration(each_s)}</td>'
            f'<td class="number">{share:.1%}</td><td class="bar"><i class="{cause}" style="width:{share:.2%}"></i></td>'
            f'<td class="meaning">{_MEANINGS[cause]}</td></tr>'
        )
    return f'<table id="causes">{"".join(rows)}</table>'


def _scale(document: dict[str, Any]) -> tuple[Callable[[float], float], str]:
    """From a time to its place on the charts, and the axis under them."""
    start = min(attempt["start"] for attempt in document["attempts"])
    end = max(attempt["end"] for attempt in document["attempts"])
    axis = f'<div class="axis"><span>{_when(start)}</span><span>{_when(end)}</span></div>'
    return lambda at: min(max((at - start) / (end - start or 1.0), 0.0), 1.0) * _WIDTH, axis


def _chart(name: str, label: str, shapes: list[str]) -> str:
    return (
        f'<svg id="{name}" role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} 100" '
        f'preserveAspectRatio="none">{"".join(shapes)}</svg>'
    )


def _timeline(document: dict[str, Any]) -> str:
    x, axis = _scale(document)
    shapes = []
    for span in document["timeline"]:
        total_s, top = sum(span["time_s"].values()), 100.0
        left, width = x(span["start"]), x(span["end"]) - x(span["start"])
        for cause in (cause for cause in CAUSES if span["time_s"].get(cause)):
            height = 100 * span["time_s"][cause] / total_s
            top -= height
            shapes.append(
                f'<rect class="{cause}" x="{left:.2f}" y="{top:.2f}" width="{width:.2f}" height="{height:.2f}">'
                f"<title>{_when(span['start'])}: {duration(span['time_s'][cause])} {cause}</title></rect>"
            )
    marks = "".join(
        f'<a href="#incidents-{number}" style="left:{x(each["time"]) / _WIDTH:.2%}" '
        f'title="{_escape(each["kind"])}" aria-label="Incident {number}">{number}</a>'
        for number, each in enumerate(document["incidents"], 1)
    )
    chart = _chart("timeline", "The share of each cause over time", shapes)
    return f'<div class="marks">{marks}</div>{chart}{axis}' if marks else chart + axis


def _step_times(document: dict[str, Any]) -> str:
    spans = [span for span in document["timeline"] if span["step_time_s"]]
    if not spans:
        return "<p>No step was timed.</p>"
    x, axis = _scale(document)
    least_s, most_s = (pick(span["step_time_s"] for span in spans) for pick in (min, max))
    top_s = 1.15 * most_s
    shapes = [
        f'<rect class="step" x="{x(span["start"]):.2f}" width="{x(span["end"]) - x(span["start"]):.2f}" '
        f'y="{100 * (1 - span["step_time_s"] / top_s):.2f}" height="100">'
        f"<title>{_when(span['start'])}: {duration(span['step_time_s'])} a step</title></rect>"
        for span in spans
    ]
    label = f"From {duration(least_s)} to {duration(most_s)} a step, without saves, evaluations and stalls"
    return f'<p>{label}.</p><div class="axis">{duration(top_s)}</div>{_chart("steps", label, shapes)}{axis}'


def _incidents(document: dict[str, Any], key: str) -> Iterator[str]:
    for number, each in enumerate(document[key], 1):
        who = formatting.culprit(each["rank"], each["host"])
        cost = f" · lost {duration(each['lost_s'])}" if "lost_s" in each else ""
        stack = f"<details{' open' * (number == 1)}><summary>Stack</summary><pre>{_escape(each['stack'])}</pre></details>"
        yield (
            f'<article id="{key}-{number}"><h3>{number}. {_escape(each["kind"])}: {_escape(who)}</h3>'
            f'<p class="when">{_when(each["time"])}{cost}</p><p class="message">{_escape(each["message"])}</p>'
            f"{stack if each['stack'] else ''}</article>"
        )
