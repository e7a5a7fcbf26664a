"""A report as one HTML file. It loads nothing, has a script only when it is served, and all text from the job is escaped."""

import base64
import hashlib
import html
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_spawn._history.events import CAUSES, HostVerdict, Straggler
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
_MARK_COLUMNS, _MARK_ROWS = 10, 3  # which fit a phone without covering each other
_SUMMARY_ROWS = 5
_SHOWN_CHARACTERS, _SHOWN_LINES = 300, 4


def page(document: dict[str, Any], is_live: bool = False) -> str:
    title = _escape(f"{document['program']}: where the time went")
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    policy, script = "default-src 'none'; style-src 'unsafe-inline'", ""
    if is_live:
        code = Path(__file__).with_name("live.js").read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; connect-src 'self'; script-src 'sha256-{digest}'"
        script = f"<script>{code}</script>"
    stragglers = [formatting.straggler(Straggler(**each)) for each in document["stragglers"]]
    sections = {
        "Summary": _summary(document),
        "Time by cause": _paragraphs(document["notes"], "note") + _causes(document),
        "Timeline": _timeline(document),
        "Step time": _step_times(document),
        "Loss": _losses(document),
        "Slow ranks": _paragraphs(stragglers) or "<p>None was found.</p>",
        "Incidents": "".join(_incidents(document, "incidents")) or "<p>Nothing ended an attempt early.</p>",
        "Stalls": "".join(_incidents(document, "stalls")),
    }
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{title}</title><style>{style}</style></head><body><main><div><h1>{title}</h1>"
        + '<p id="offline" class="alarm" hidden>hf-watch does not answer, so this page is out of date.</p>'
        * is_live
        + _paragraphs(text.alarms(document), "alarm")
        + f'<p class="lead">{_escape(text.summary(document))}. Last attempt: {_escape(document["outcome"])}.</p>'
        f'<p class="when" id="made">Made {_when(time.time())}. The job\'s last word was at {_when(document["now"]["time"])}.</p></div>'
        + "".join(
            f"<section>{body and f'<h2>{name}</h2>'}{body}</section>" for name, body in sections.items()
        )
        + f"</main>{script}</body></html>\n"
    )


def _paragraphs(lines: list[str], kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{_escape(line)}</p>' for line in lines)


def _summary(document: dict[str, Any]) -> str:
    rows = [
        f'<tr><td>{_escape(row["host"] or "-")}</td><td class="number">{"-" if row["rank"] is None else row["rank"]}</td>'
        f'<td class="error"><a href="#incidents-{row["first_incident"]}">{_escape(row["kind"])}</a>: {_escape(row["error"])}</td>'
        f'<td class="number">{row["count"]:,}</td><td class="number">{duration(row["lost_s"])}</td></tr>'
        for row in document["summary"]
    ]
    head = '<tr><th>Host</th><th class="number">Rank</th><th class="error">Error</th><th class="number">Count</th><th class="number">Lost</th></tr>'
    body = _paragraphs([formatting.verdict(HostVerdict(**each)) for each in document["hosts"]], "note")
    if rows:
        body += f'<table id="summary" class="summary">{head}{"".join(rows[:_SUMMARY_ROWS])}</table>'
    if rest := rows[_SUMMARY_ROWS:]:
        body += f'<details id="more"><summary>{len(rest)} more</summary><table class="summary">{head}{"".join(rest)}</table></details>'
    if number := text.costliest(document):
        lost = duration(document["incidents"][number - 1]["lost_s"])
        body += (
            f'<p>The costliest was <a href="#incidents-{number}">number {number}</a>, which lost {lost}.</p>'
        )
    return body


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
    shapes += [
        f'<path class="tick" d="M{x(each["time"]):.2f} 0v12"/>'
        for each in (*document["incidents"], *document["stalls"])
    ]
    return _marks(document, x) + _chart("timeline", "The share of each cause over time", shapes) + axis


def _marks(document: dict[str, Any], x: Callable[[float], float]) -> str:
    """A column for each stretch of the timeline. Where one is full, the costliest stay, and a last link counts the rest."""
    columns: list[list[tuple[float, str, str, str]]] = [[] for _ in range(_MARK_COLUMNS)]
    for key, name, prefix in (("incidents", "Incident", ""), ("stalls", "Stall", "S")):
        for number, each in enumerate(document[key], 1):
            column = columns[min(int(x(each["time"]) / _WIDTH * _MARK_COLUMNS), _MARK_COLUMNS - 1)]
            column.append(
                (each.get("lost_s", 0.0), f"{key}-{number}", f"{name} {number}", f"{prefix}{number}")
            )
    cells, costliest = [], f"incidents-{text.costliest(document)}"
    for column in columns:
        shown = column
        if len(column) > _MARK_ROWS:
            kept = sorted(column, key=lambda mark: -mark[0])[: _MARK_ROWS - 1]
            rest = [mark for mark in column if mark not in kept]
            more = (0.0, rest[0][1], f"{len(rest)} more from here on", f"+{len(rest)}")
            shown = [*(mark for mark in column if mark in kept), more]
        links = (
            f'<a href="#{target}" class="{"costliest" * (target == costliest)}" aria-label="{label}">{sign}</a>'
            for _, target, label, sign in shown
        )
        cells.append(f"<div>{''.join(links)}</div>")
    return f'<div class="marks">{"".join(cells)}</div>' if any(columns) else ""


def _losses(document: dict[str, Any]) -> str:
    x, axis = _scale(document)
    points = [(span["end"], span["loss"]) for span in document["timeline"] if span["loss"] is not None]
    latest = f"The latest loss is {float(loss):.6g}. " if (loss := document["now"]["loss"]) else ""
    if not points:
        return latest and f"<p>{latest}</p>"
    least, most = (pick(loss for _, loss in points) for pick in (min, max))
    line = "L".join(
        f"{x(at):.2f} {95 - 90 * (loss - least) / (most - least or 1.0):.2f}" for at, loss in points
    )
    label = f"The chart goes from {least:.4g} to {most:.4g}"
    chart = _chart("loss", label, [f'<path class="line" d="M{line}h0"/>'])
    return f"<p>{latest}{label}.</p>{chart}{axis}"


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
    costliest = text.costliest(document) if key == "incidents" else None
    for number, each in enumerate(document[key], 1):
        name, who, message = (
            f"{key}-{number}",
            formatting.culprit(each["rank"], each["host"]),
            each["message"],
        )
        cost = f" · lost {duration(each['lost_s'])}" if "lost_s" in each else ""
        badge = ' <b class="costliest">costliest</b>' * (number == costliest)
        brief = "\n".join(message[:_SHOWN_CHARACTERS].split("\n")[:_SHOWN_LINES])
        whole = _fold(f"{name}-message", "Whole message", message, "") if brief != message else ""
        is_open = " open" * (number == costliest)
        stack = (
            _fold(f"{name}-stack", "Stack", each["stack"], f' class="stack"{is_open}')
            if each["stack"]
            else ""
        )
        yield (
            f'<article id="{name}"><h3><a href="#{name}">{number}.</a> {_escape(each["kind"])}: {_escape(who)}{badge}</h3>'
            f'<p class="when">{_when(each["time"])}{cost}</p>'
            f'<p class="message">{_escape(brief)}{" …" * bool(whole)}</p>{whole}{stack}</article>'
        )


def _fold(name: str, title: str, body: str, attributes: str) -> str:
    return f'<details id="{name}"{attributes}><summary>{title}</summary><pre tabindex="0">{_escape(body)}</pre></details>'
