"""How many devices a run needs to end by a deadline, or can have within a cost."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hf_autosettings._input.errors import InputError, PlanningError
from hf_autosettings._input.fields import Fields
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.evaluate import could_take, evaluate_best, least_step_times
from hf_autosettings._search.failures import Failures
from hf_autosettings._search.job import Job
from hf_autosettings._search.pins import Pins, read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Plan
from hf_autosettings._search.search import search
from hf_autosettings._spec.layout import MAX_DEVICES

_DAY_S = 86_400
_WORTH_A_NOTE = 0.95  # Of the cost.
_PATIENCE = 4  # Times the last count that brought a gain. The scan ends there.


class OutOfReach(PlanningError):
    """No device count meets the limits."""


@dataclass(frozen=True)
class Limits:
    budget: Budget
    deadline_days: float | None = None
    max_cost: float | None = None
    failures: Failures | None = None

    def __post_init__(self) -> None:
        given = Fields(vars(self), "the limits")
        if not [given.number(name) for name in ("deadline_days", "max_cost") if given.has(name)]:
            raise InputError("choosing a size needs a deadline or a cost. Give one of them.")
        if self.max_cost and not self.budget.price_per_device_hour:
            raise InputError("a limit on the cost needs a price above zero. Add --price-per-device-hour.")

    def __str__(self) -> str:
        days = (
            [f"within {self.deadline_days:g} day{'s' * (self.deadline_days != 1)}"]
            if self.deadline_days
            else []
        )
        return " and ".join(days + ([f"within a cost of {self.max_cost:,.10g}"] if self.max_cost else []))

    def figures(self, plan: Plan) -> dict[str, Any]:
        """Of its best layout. Failures count as they would without snapshots."""
        if self.failures:
            return dict(self.failures.figures(plan.job, plan.layouts[0], self.budget)["disk"])
        return self.budget.figures(plan.layouts[0])

    def excess(self, plan: Plan) -> float:
        """Above 1 if it misses a limit."""
        figures = self.figures(plan)
        days, cost = figures["days"], figures["cost"] or 0
        return float(max(days / (self.deadline_days or math.inf), cost / (self.max_cost or math.inf)))

    def step_s(self, job: Job, devices: int) -> float:
        """The slowest step that could meet them."""
        run_s = (self.deadline_days or math.inf) * _DAY_S
        if self.max_cost and (price := self.budget.price_per_device_hour):
            run_s = min(run_s, self.max_cost / (price * devices) * 3600)
        return run_s * job.global_batch * job.seq_len / self.budget.tokens


@dataclass(frozen=True)
class Sizing:
    """How a plan came by its count."""

    limits: Limits
    notes: tuple[str, ...]
    cheaper: Plan | None = None  # The cheapest count within the limits, if that is another.


@dataclass(frozen=True)
class _SizedPlan(Plan):
    _sizing: Sizing = field(kw_only=True, repr=False, compare=False)


def _sized(plan: Plan, sizing: Sizing) -> Plan:
    return _SizedPlan(**vars(replace(plan, notes=(*sizing.notes, *plan.notes))), _sizing=sizing)


def sizing_of(plan: Plan) -> Sizing | None:
    return plan._sizing if isinstance(plan, _SizedPlan) else None


def choose_size(
    job: Job,
    budget: Budget,
    *,
    deadline_days: float | None = None,
    max_cost: float | None = None,
    failures: Failures | None = None,
    top: int = 3,
    **pins: Any,
) -> Plan:
    """A search on the fewest devices that meet the deadline, or without one, on those that end soonest.

    The job's own count is ignored. Raises `PlanningError` if no count will do.
    """
    limits = Limits(budget, deadline_days, max_cost, failures)
    return plan_within(limits, job, pins, lambda sized: search(sized, top=top, **pins))


def plan_within(limits: Limits, job: Job, given: Mapping[str, Any], plan_for: Callable[[Job], Plan]) -> Plan:
    pins, best, best_days = read_pins(given), None, math.inf
    steps = limits.budget.tokens / (job.global_batch * job.seq_len)
    hopeful = _hopeful(limits, job, pins)
    if not limits.deadline_days:
        hopeful = iter(sorted(hopeful, key=lambda pair: pair[1]))
    for devices, least_s in hopeful:
        allowed_s = min(limits.step_s(job, devices), best_days * _DAY_S / steps)
        plan = _plan_if_within(limits, replace(job, devices=devices), pins, plan_for, least_s, allowed_s)
        if plan and (days := limits.figures(plan)["days"]) < best_days:
            best, best_days = plan, days
            if limits.deadline_days:
                break
    if not best:
        raise OutOfReach(_nearest(limits, job, pins, plan_for))
    notes = [_why(limits, best, "are the fewest that end" if limits.deadline_days else "are the quickest")]
    cheaper = None
    if limits.budget.price_per_device_hour:
        cheapest = _cheapest(limits, job, pins, plan_for) or best
        ours, theirs = limits.figures(best), limits.figures(cheapest)
        cheaper = cheapest if theirs["cost"] < ours["cost"] else None
        if theirs["cost"] < _WORTH_A_NOTE * ours["cost"]:
            notes.append(
                f"{cheapest.job.devices} x {job.device.name} would cost less: {theirs['cost']:,.0f} against "
                f"{ours['cost']:,.0f}, in {theirs['days']:.3g} days against {ours['days']:.3g}."
            )
    return _sized(best, Sizing(limits, tuple(notes), cheaper))


def cheapest_within(
    limits: Limits, job: Job, given: Mapping[str, Any], plan_for: Callable[[Job], Plan]
) -> Plan:
    """The fewest devices are often not the cheapest, since they must recompute more."""
    pins = read_pins(given)
    if not (best := _cheapest(limits, job, pins, plan_for)):
        raise OutOfReach(_nearest(limits, job, pins, plan_for))
    return _sized(best, Sizing(limits, (_why(limits, best, "are the cheapest of their type that end"),)))


def _cheapest(limits: Limits, job: Job, pins: Pins, plan_for: Callable[[Job], Plan]) -> Plan | None:
    best, least = None, math.inf  # Device-days.
    steps = limits.budget.tokens / (job.global_batch * job.seq_len)
    for devices, least_s in _hopeful(limits, job, pins):
        if best and devices > _PATIENCE * max(best.job.devices, job.devices_per_host):
            break
        allowed_s = min(limits.step_s(job, devices), least / devices * _DAY_S / steps)
        plan = _plan_if_within(limits, replace(job, devices=devices), pins, plan_for, least_s, allowed_s)
        if plan and (used := limits.figures(plan)["days"] * devices) < least:
            best, least = plan, used
    return best


def _plan_if_within(
    limits: Limits, job: Job, pins: Pins, plan_for: Callable[[Job], Plan], least_s: float, allowed_s: float
) -> Plan | None:
    if least_s > allowed_s or not could_take(job, pins, allowed_s):
        return None
    plan = plan_for(job)
    return plan if plan.layouts and _is_within(limits, plan) else None


def _is_within(limits: Limits, plan: Plan) -> bool:
    with suppress(InputError):  # It fails too often to end.
        return limits.excess(plan) <= 1
    return False


def _hopeful(limits: Limits, job: Job, pins: Pins) -> Iterator[tuple[int, float]]:
    """Counts that the bounds do not rule out, in rising order, each with its least step time.

    Time is not monotonic in the count, since few counts factor well. So every one is looked at.
    """
    problem, node = Problem.of(job), job.devices_per_host
    start, gained_at, least_s = 1, math.inf, math.inf
    most = job.devices_per_node if job.device.kind == "cpu" else MAX_DEVICES
    while start <= min(most, _PATIENCE * gained_at):
        counts = range(start, min(max(start * 3 // 2, node), most) + 1)
        start = counts.stop
        for devices, seconds in _bounds(problem, pins, counts, node):
            is_allowed = seconds <= limits.step_s(job, devices)
            if seconds < least_s and (is_allowed or limits.deadline_days or gained_at == math.inf):
                gained_at, least_s = devices, seconds
            if is_allowed:
                yield devices, seconds


def _bounds(problem: Problem, pins: Pins, counts: range, node: int) -> list[tuple[int, float]]:
    def is_rentable(devices: Any) -> Any:
        return (devices % node == 0) | (node % devices == 0)

    if not np.any(is_rentable(np.arange(counts.start, counts.stop))):
        return []
    try:
        return least_step_times(problem, pins, counts, is_rentable)
    except NoLegalLayout:
        return []
    except InputError:  # Too many layouts at once.
        if len(counts) == 1:
            raise
        halves = counts[: len(counts) // 2], counts[len(counts) // 2 :]
        return [pair for half in halves for pair in _bounds(problem, pins, half, node)]


def _why(limits: Limits, plan: Plan, which: str) -> str:
    job, figures = plan.job, limits.figures(plan)
    counted = ", with failures and saves to disk" if limits.failures else ", without failures"
    text = f"{job.devices} x {job.device.name} {which} {limits}{counted}."
    slower = figures["days_range"][1] / figures["days"]
    if limits.excess(plan) * slower > 1:
        cost = f" and a cost of {slower * figures['cost']:,.0f}" if limits.max_cost else ""
        text += f" At the slow end of its range, {figures['days_range'][1]:.3g} days{cost}, the run would miss that."
    return text


def _nearest(limits: Limits, job: Job, pins: Pins, plan_for: Callable[[Job], Plan]) -> str:
    found: list[tuple[float, Plan]] = []
    reason, devices = "No layout fits.", job.devices_per_host
    while devices <= min(MAX_DEVICES, _PATIENCE * (found[0][1].job.devices if found else math.inf)):
        sized, devices = replace(job, devices=devices), 2 * devices
        try:
            if evaluate_best(Problem.of(sized), pins, 1) and (plan := plan_for(sized)).layouts:
                found = sorted([*found, (limits.excess(plan), plan)], key=lambda pair: pair[0])
        except InputError as error:
            if sized.devices == job.devices_per_host or not isinstance(error, NoLegalLayout):
                reason = f"On {sized.devices} devices: {error}"
    text = f"no number of {job.device.name} devices ends {limits}."
    if not found:
        return f"{text} {reason}"
    figures = limits.figures(nearest := found[0][1])
    cost = f" and cost {figures['cost']:,.0f}" if figures["cost"] else ""
    return (
        f"{text} Of 1, 2, 4 and so on nodes, {nearest.job.devices} devices come nearest: "
        f"they take {figures['days']:.3g} days{cost}. Raise the limit"
        + (", or the global batch so that more devices can share a step." if limits.deadline_days else ".")
    )
