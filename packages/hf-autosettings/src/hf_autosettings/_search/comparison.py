"""The best layouts of several device counts or types, and which of them wins."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.failures import Failures, assumptions
from hf_autosettings._search.job import Job
from hf_autosettings._search.notes import notes_of
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate, Plan
from hf_autosettings._search.size_choice import Limits, OutOfReach, sizing_of
from hf_autosettings._search.whole_run import Run

_TITLES = {"cost": "cheapest", "days": "quickest"}


class Size(NamedTuple):
    job: Job
    budget: Budget | None
    document: dict[str, Any]
    best: Candidate | None
    why_none: str
    plan: Plan | None = None

    @property
    def name(self) -> str:
        """Without a count, if none meets the limits."""
        return f"{self.job.devices} x " * bool(self.document["devices"]) + self.job.device.name

    @property
    def limits(self) -> Limits | None:
        return sizing.limits if self.plan and (sizing := sizing_of(self.plan)) else None

    @property
    def figures(self) -> Mapping[str, Any]:
        """Days and cost, with failures if their rate is known."""
        entry = self.document["layouts"][0]
        return dict(entry | entry["failures"]["disk"] if "failures" in entry else entry)

    @property
    def outcome(self) -> str:
        """What whoever pays asks: the days and the cost, against their limits."""
        figures, limits = self.figures, self.limits
        if "days" not in figures:
            return f"{figures['step_time_s']:.4g} s a step"
        text = f"{days_text(figures['days'])} days"
        if limits and limits.deadline_days:
            text += f" against a deadline of {limits.deadline_days:g}"
        if figures["cost"] is not None:
            text += f", at a cost of {figures['cost']:,.0f}"
        if limits and limits.max_cost:
            text += f" against a limit of {limits.max_cost:,.10g}"
        return text


class Verdict(NamedTuple):
    """The best size against the best of another device type."""

    title: str
    winner: Size
    rival: Size
    saved: float  # A share of the rival's days or cost.
    is_clear: bool  # Their ranges do not overlap.

    def __str__(self) -> str:
        less = "less time" if self.title == _TITLES["days"] else "less"
        return f"{self.winner.name} is {self.title}: {self.saved:.0%} {less} than {self.rival.name}" + (
            "." if self.is_clear else ". Their ranges overlap, so measure both before you commit."
        )


def days_text(days: float) -> str:
    return f"{days:,.0f}" if days >= 100 else f"{days:.3g}"


def size_of(job: Job, run: Run, plan_for: Callable[[Job], Plan]) -> Size:
    try:
        plan = plan_for(job)
    except (NoLegalLayout, OutOfReach) as error:
        devices = None if isinstance(error, OutOfReach) else job.devices
        return Size(job, run.budget, no_answer(job, devices, error), None, str(error))
    return size_from(plan, run)


def size_from(plan: Plan, run: Run) -> Size:
    best = next(iter(plan.layouts), None)
    return Size(plan.job, run.budget, run.document_of(plan), best, str(plan.shortfall or ""), plan)


def no_answer(job: Job, devices: int | None, error: Exception) -> dict[str, Any]:
    return {"device": job.device.name, "devices": devices, "layouts": [], "notes": [str(error)]}


def _notes(plan: Plan) -> list[str]:
    """Those on its best layout, under its size's name. The plan's own number layouts that a list does not show."""
    problem, job = Problem.of(plan.job), plan.job
    usual, general = notes_of(problem, plan.layouts, plan.fastest), notes_of(problem)
    of_best = [note for note in notes_of(problem, plan.layouts[:1]) if note not in general]
    return [note for note in plan.notes if note not in usual] + [
        type(note)(f"{job.devices} x {job.device.name}: {note}") for note in of_best
    ]


def notes_on(jobs: Sequence[Job], sizes: Sequence[Size], failures: Failures | None) -> list[str]:
    """`jobs` has one for each device type."""
    notes = [note for job in jobs for note in notes_of(Problem.of(job))]
    notes += [note for size in sizes if size.plan for note in _notes(size.plan)]
    if failures:
        notes += assumptions(failures, max((size.job for size in sizes), key=lambda job: job.devices))
    return notes


def _ranked(sizes: Sequence[Size], by: str) -> list[Size]:
    known = (size for size in sizes if size.best and size.figures.get(by) is not None)
    return sorted(known, key=lambda size: size.figures[by])


def winners(sizes: Sequence[Size]) -> dict[str, Any]:
    return {
        title: {"device": size.job.device.name, "devices": size.job.devices}
        for by, title in _TITLES.items()
        for size in _ranked(sizes, by)[:1]
    }


def _measure(sizes: Sequence[Size]) -> str:
    """The figure that decides between them."""
    budgets = [size.budget for size in sizes if size.budget]
    # Under a limit on the cost alone, each type spends about all of it.
    spends_all = any(size.limits and not size.limits.deadline_days for size in sizes)
    if any(budget.price_per_device_hour for budget in budgets) and not spends_all:
        return "cost"
    return "days" if budgets else "step_time_s"


def answer_of(sizes: Sequence[Size]) -> tuple[str, Size] | None:
    """The size to take, and its title."""
    by = _measure(sizes)
    return next(((_TITLES.get(by, "quickest"), size) for size in _ranked(sizes, by)), None)


def verdict_of(sizes: Sequence[Size]) -> Verdict | None:
    if (by := _measure(sizes)) not in _TITLES:
        return None
    ranked = _ranked(sizes, by)
    if not (rival := next((each for each in ranked if each.job.device != ranked[0].job.device), None)):
        return None
    ours, theirs = ranked[0].figures, rival.figures
    at_worst = ours[by] * ours["days_range"][1] / ours["days"]
    is_clear = at_worst < theirs[by] * theirs["days_range"][0] / theirs["days"]
    return Verdict(_TITLES[by], ranked[0], rival, 1 - ours[by] / theirs[by] if theirs[by] else 0, is_clear)
