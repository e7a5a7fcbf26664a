"""Results as text for a terminal."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hf_autosettings._input.notes import Caution
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.comparison import days_text
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate, Plan
from hf_autosettings._spec.layout import DIMENSIONS, Layout, options_of

if TYPE_CHECKING:
    from hf_autosettings._search.explain import Explanation
    from hf_autosettings._search.vision_split import SplitPlan

WIDTH = 120
_FIRST_TO_GIVE_WAY = ("options", "TFLOP/s", "tokens/s", "peak GiB", "MFU")
_STAGES_IN_A_LINE = re.compile(
    r"(?<![^\s|])(?=\S{100})\S{1,99}\|"
)  # A long pipeline_layout breaks between stages.


def printable(text: object) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in str(text))


def wrapped(text: str, first: str = "", rest: str = "") -> str:
    """Flags and paths stay whole, so that they can be copied."""
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Columns that are blank in every row are left out. Those that do not fit go under their rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [str(row.get(name, "")) for row in rows] for name in names}
    widths = {name: max(map(len, [name, *cells])) + 2 for name, cells in columns.items() if any(cells)}
    below = []
    for name in (*_FIRST_TO_GIVE_WAY, *reversed(list(widths)[1:])):
        if sum(widths.values()) - 2 > WIDTH and widths.pop(name, 0):
            below.append(name)
    lines = ["".join(name.ljust(width) for name, width in widths.items())]
    for at in range(len(rows)):
        lines.append("".join(columns[name][at].ljust(width) for name, width in widths.items()))
        cells = {name: columns[name][at] for name in columns if name in below}
        rest = (cell if name == "options" else f"{name} {cell}" for name, cell in cells.items() if cell)
        lines.append(wrapped(_STAGES_IN_A_LINE.sub(r"\g<0> ", ", ".join(rest)), "   ", "   "))
    return "\n".join(line.rstrip() for line in lines if line)


def billions(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def headline(job: Job, on: str = "") -> str:
    return (
        f"{job.model.name} ({billions(job.model.parameters)} parameters) "
        f"on {on or f'{job.devices} x {job.device.name}'}, "
        f"{job.framework}, {job.global_batch} sequences of {job.seq_len} tokens"
    )


def _layout_cells(layout: Layout) -> dict[str, object]:
    values = [(about, getattr(layout, name)) for name, about in DIMENSIONS.items()]
    cells = {about.heading: value for about, value in values if about.heading}
    options = [about.tags[value] for about, value in values if value in about.tags]
    options += [
        f"{name} {value}" if value is not True else name
        for name, value in options_of(layout).items()
        if not DIMENSIONS[name].tags and (name, value) not in (("fused_loss", "ce"), ("fused_loss", "none"))
    ]
    if layout.recompute_layers:
        cells["recompute"] = f"{layout.recompute_layers}/chunk"
    if layout.first_stage_layers or layout.last_stage_layers:
        options.append(f"end stages {layout.first_stage_layers or '-'}/{layout.last_stage_layers or '-'}")
    return cells | {"options": ", ".join(options)}


def days_cells(figures: Mapping[str, Any]) -> dict[str, object]:
    days, low, high = map(days_text, (figures["days"], *figures["days_range"]))
    return {
        "days": f"{days} ({low}-{high})",
        "cost": "" if figures["cost"] is None else f"{figures['cost']:,.0f}",
    }


def candidate_cells(candidate: Candidate, budget: Budget | None = None) -> dict[str, object]:
    cells = _layout_cells(candidate.layout)
    options, (low, high) = cells.pop("options"), candidate.step_time_range_s
    cells |= {
        "step s": f"{candidate.step_time_s:.4g} ({low:.3g}-{high:.3g})",
        "tokens/s": f"{candidate.tokens_per_s:,.0f}",
        "TFLOP/s": f"{candidate.tflops_per_device:.0f}"
        if candidate.tflops_per_device >= 10
        else f"{candidate.tflops_per_device:.2g}",
        "MFU": f"{candidate.mfu:.0%}",
        "peak GiB": f"{candidate.peak_allocated_gib:.1f}",
        "free GiB": f"{candidate.headroom_gib:.1f}",
    }
    if budget:
        cells |= days_cells(budget.figures(candidate))
    measured = "time, memory" if candidate.memory_measured else "time" if candidate.measured else ""
    return cells | {"measured": measured, "options": options}


def with_notes(parts: Iterable[object], notes: Iterable[str]) -> str:
    """Warnings come last, where they are seen."""
    lines = [
        wrapped(note, "WARNING: " if isinstance(note, Caution) else "Note: ", "  ")
        for note in sorted(notes, key=lambda note: isinstance(note, Caution))
    ]
    return "\n\n".join(fitted(str(part)) for part in (*parts, "\n".join(lines)) if part)


def fitted(text: str) -> str:
    return "\n".join(line if len(line) <= WIDTH else wrapped(line, "", "  ") for line in text.split("\n"))


def plan_text(plan: Plan, budget: Budget | None) -> list[object]:
    rows = [{"#": place, **candidate_cells(each, budget)} for place, each in enumerate(plan.layouts, 1)]
    basis = (
        f"{plan.trials} trials; what is not marked as measured is predicted"
        if plan.trials
        else "all figures are predicted"
    )
    return [
        f"{headline(plan.job)}\n{plan.evaluated:,} layout{'s' * (plan.evaluated != 1)} evaluated; {basis}.",
        table(rows) if rows else "",
    ]


def comparison_text(yours: "Explanation", best: Candidate | None, changes: Sequence[str]) -> list[object]:
    rows = [
        {"": name, **candidate_cells(each)}
        for name, each in (("yours", yours.candidate), ("best", best))
        if each
    ]
    both = (
        "Yours against the best:\n" + table([{"layout": row.pop(""), **row} for row in rows]) if rows else ""
    )
    edits = "To get the best:\n" + "\n".join(f"  {change}" for change in changes) if changes else ""
    return [both, yours.verdict, edits]


def explanation_text(job: Job, explanation: "Explanation") -> list[object]:
    from hf_autosettings._search.explain import CAUSES

    if not (candidate := explanation.candidate):
        return [headline(job), explanation.layout, explanation.verdict]
    step_s = candidate.step_time_s
    times = [
        {
            "time goes to": CAUSES[name],
            "s": f"{seconds:.3g}",
            "share": f"{seconds / step_s:4.0%} " + "#" * round(40 * seconds / step_s),
        }
        for name, seconds in sorted(explanation.time_s.items(), key=lambda item: -item[1])
        if seconds > step_s / 2000
    ]
    stages = [
        {
            "stage": at,
            "layers": stage.layers,
            **{kind: f"{size:.1f}" for kind, size in stage.memory_gib.items()},
            f"GiB of {job.device.memory_gib:.1f}": f"{sum(stage.memory_gib.values()):.1f}",
        }
        for at, stage in enumerate(explanation.stages)
    ]
    return [
        headline(job),
        table([candidate_cells(candidate)]),
        explanation.verdict,
        table(times),
        table(stages),
    ]


def split_text(plan: "SplitPlan") -> list[object]:
    rows: list[dict[str, object]] = []
    for split in plan.splits:
        for pool, devices, each in (
            ("vision", split.vision_devices, split.vision),
            ("language", split.language_devices, split.language),
        ):
            step = f"{split.step_time_s:.4g}" if pool == "vision" else ""
            rows.append(
                {
                    "step s": step,
                    "pool": pool,
                    "devices": devices,
                    "busy s": f"{each.step_time_s:.4g}",
                    **_layout_cells(each.layout),
                }
            )
    if together := plan.together:
        rows.append(
            {
                "step s": f"{together.step_time_s:.4g}",
                "pool": "together",
                "devices": plan.job.devices,
                **_layout_cells(together.layout),
            }
        )
    verdict = "Separate pools are faster." if plan.split_is_faster else "Keeping both together is faster."
    return [
        f"{headline(plan.job)}\nAll figures are predicted.",
        *([table(rows), verdict] if rows else ["Nothing fits."]),
    ]
