"""Fits the constants to measured runs: robust least squares in log space, pulled towards the priors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hf_autosettings._calibration.scores import contenders, timed
from hf_autosettings._calibration.table import Batch, Table
from hf_autosettings._cost.memory import memory_of
from hf_autosettings._cost.step_time import step_time_of
from hf_autosettings._cost.workload import Workload
from hf_autosettings._spec.columns import Array
from hf_autosettings._spec.constants import ABOUT, HARDWARE, Constants
from hf_autosettings._spec.profile import Profile

_MEMORY_CONSTANTS = ("activation_scale", "communicator_gib", "allocator_headroom", "stream_headroom")
# Once a benchmark has fixed the links, these alone can explain slow traffic, so their priors must give way.
_TRAFFIC_COSTS = ("layer_collective_cost", "gradient_sync_cost", "weight_gather_cost", "pipeline_send_cost")
_LOOSE_SPREAD = 1.5
_TIME_NOISE, _MEMORY_NOISE = 0.05, 0.02
# Runs of one table share its quirks, so n of them count as this many times the square root of n.
_TABLE_WEIGHT = 3.0
_ITERATIONS = 30
_SLOPES_HOLD = 0.25  # Up to this change in a constant, the slopes are good enough to find the way.
_NEAR = 0.05  # While no constant changes by more than this share, the residuals are as good as linear.
_FEW_RUNS = 8  # Fewer than this many move only the factors below.
# How one cluster and its software differ from the next: the spread of each factor, and the power of it
# that scales each constant.
_FACTORS = (
    (
        0.1,
        {"matmul_efficiency": -1, "attention_efficiency": -1, "elementwise_traffic": 1, "stack_traffic": 1},
    ),
    (0.25, {"attention_cost": 1, "stack_attention_cost": 1, "score_traffic": 1}),
    (0.25, {"elementwise_traffic": 1, "stack_traffic": 1, "accumulation_traffic": 1}),
    (0.3, {"launch_s": 1, "routing_stall_s": 1}),
    (0.12, {"link_efficiency": -1}),  # A node is built much like any other.
    (0.5, {"network_efficiency": -1}),
)
# Runs that miss by more than usual show an unusual cluster, and widen those spreads.
_USUAL_MISS, _MOST_WIDENING = 0.12, 10.0
_FAULT_SPREAD = 5.0
_SHARED = ""  # The owner of a value that holds for every device or framework.


class Evidence:
    """The measured rows of one batch."""

    def __init__(self, table: Table, batch: Batch) -> None:
        self.table, self.batch = table, batch
        self.load = Workload(batch.model, batch.device, batch.framework, batch.layouts)
        self.status = table.status[batch.rows]
        self.measured = {name: column[batch.rows] for name, column in table.measured.items()}
        close = contenders(table)
        weight = min(1.0, _TABLE_WEIGHT / np.sqrt(max(close.sum(), 1))) * _trust(table, batch)
        # Slow layouts count for less: nobody runs them, and their times are the least repeatable.
        self.time_weight = weight * np.where(close, 1, 0.25 * timed(table))[batch.rows]
        self.memory_weight = np.tile(weight, 3) * np.concatenate(
            [
                (self.status == "ok") & ~np.isnan(self.measured["peak_allocated_gib"]),
                0.1 * ((self.status == "ok") & ~np.isnan(self.measured["reported_memory_gb"])),
                np.isin(self.status, ("ok", "oom"))
                + 0.3 * (self.status == "failed"),  # Often, it was memory.
            ]
        )

    def owner(self, name: str) -> str:
        return self.batch.device.family if ABOUT[name]["scope"] == HARDWARE else self.batch.framework.name

    def owners(self, name: str, with_parent: bool) -> tuple[str, ...]:
        """A framework that behaves like another starts from that one's values, unless its file states its own."""
        framework = self.batch.framework
        inherits = with_parent and ABOUT[name]["scope"] != HARDWARE and name not in framework.constants
        return (self.owner(name), framework.behaves_like) if inherits else (self.owner(name),)

    def time_residuals(self, constants: Constants) -> Array:
        ratio = step_time_of(self.load, constants).total_s / self.measured["step_time_s"]
        return np.asarray(np.nan_to_num(np.log(ratio)))

    def memory_residuals(self, constants: Constants) -> Array:
        """Against allocated memory, against reserved memory, and for being on the wrong side of the limit."""
        memory, device = memory_of(self.load, constants), self.batch.device
        over = np.log(memory.needed_gib / device.memory_gib)
        residuals = [
            np.log(memory.allocated_gib / self.measured["peak_allocated_gib"]),
            np.log((memory.needed_gib - memory.runtime_gib) / self.measured["reported_memory_gb"]),
            np.where(
                self.status == "ok", np.maximum(over + _MEMORY_NOISE, 0), np.minimum(over - _MEMORY_NOISE, 0)
            ),
        ]
        return np.asarray(np.nan_to_num(np.concatenate(residuals)))


def _trust(table: Table, batch: Batch) -> Array:
    """A row that leaves dimensions open teaches nothing, and one with options that are not modelled, little."""
    is_open, is_noted = (np.isin(batch.rows, list(rows)) for rows in (table.left_open, table.notes))
    return np.asarray(~is_open * np.where(is_noted, 0.25, 1.0))


@dataclass(frozen=True)
class _Unknown:
    powers: Mapping[str, float]  # By constant.
    owners: Mapping[str, str]  # Likewise.
    spread: float


def fit(
    evidence: Sequence[Evidence], base: Profile, from_scratch: bool, frozen: Sequence[str] = ()
) -> Profile:
    """From scratch, shared values are fitted too. Otherwise only the tables' own devices and frameworks move."""
    is_few = not from_scratch and sum(int((each.time_weight > 0).sum()) for each in evidence) < _FEW_RUNS
    for problem in _problems(evidence, base, from_scratch, frozen, is_few=is_few):
        base = problem.profile(problem.solve(problem.weight), base)
    return base


def fit_only(evidence: Sequence[Evidence], base: Profile, names: Sequence[str], shared: bool) -> Profile:
    """Moves only these constants: their shared values, which `base` must lack, or else their owners' own."""
    for problem in _problems(evidence, base, shared, (), names):
        base = problem.profile(problem.solve(problem.weight), base)
    return base


def fits_without(evidence: Sequence[Evidence], folds: Sequence[Sequence[bool]]) -> list[Profile]:
    """For each fold, a fit from scratch that gives no weight to the batches that the fold marks.

    Each starts from the fit to all, which saves hours. What only the marked batches pin down goes back to its prior.
    """
    profiles = [Profile()] * len(folds)
    for problem in _problems(evidence, Profile(), True, ()):
        whole = problem.solve(problem.weight)
        jacobian = problem.jacobian(whole)
        for at, fold in enumerate(folds):
            marked = {id(each) for each, out in zip(evidence, fold, strict=True) if out}
            weight = np.concatenate(
                [
                    part * (id(each) not in marked)
                    for each, part in zip(problem.evidence, problem.weights, strict=True)
                ]
            )
            profiles[at] = problem.profile(problem.refine(weight, whole, jacobian), profiles[at])
    return profiles


def _problems(
    evidence: Sequence[Evidence],
    base: Profile,
    from_scratch: bool,
    frozen: Sequence[str],
    names: Sequence[str] = tuple(ABOUT),
    is_few: bool = False,
) -> Iterator["_LeastSquares"]:
    """Time and memory share no constant."""
    time_constants = [name for name in names if name not in (*_MEMORY_CONSTANTS, *frozen)]
    if timings := [each for each in evidence if each.time_weight.any()]:
        measure = _Measure(Evidence.time_residuals, [each.time_weight for each in timings], _TIME_NOISE, True)
        loose = _TRAFFIC_COSTS if frozen else ()
        unknowns = (
            [*_factors(timings, base, frozen), *_singly(timings, loose, from_scratch, loose)]
            if is_few
            else _singly(timings, time_constants, from_scratch, loose)
        )
        yield _LeastSquares(timings, measure, unknowns, base, from_scratch)
    memory_constants = [name for name in _MEMORY_CONSTANTS if name in names]
    if footprints := [each for each in evidence if memory_constants and each.memory_weight.any()]:
        measure = _Measure(
            Evidence.memory_residuals, [each.memory_weight for each in footprints], _MEMORY_NOISE, False
        )
        unknowns = _singly(footprints, memory_constants, from_scratch)
        yield _LeastSquares(footprints, measure, unknowns, base, from_scratch)


def _singly(
    evidence: Sequence[Evidence], names: Sequence[str], from_scratch: bool, loose: Sequence[str] = ()
) -> list[_Unknown]:
    """One for each constant and owner."""
    unknowns = []
    for name in names:
        spread, owners = ABOUT[name]["spread"], sorted({each.owner(name) for each in evidence})
        if from_scratch:
            owners = [_SHARED, *(owners if ABOUT[name]["own"] else ())]
        elif ABOUT[name]["scope"] == HARDWARE:
            spread = max(spread, 0.4)  # A user's hardware may be far from its data file.
        spread = _LOOSE_SPREAD if name in loose else spread
        unknowns += [_Unknown({name: 1}, {name: owner}, spread) for owner in owners]
    return unknowns


def _factors(evidence: Sequence[Evidence], base: Profile, frozen: Sequence[str]) -> Iterator[_Unknown]:
    misses = [
        each.time_residuals(base.constants(each.batch.device, each.batch.framework))[each.time_weight > 0]
        for each in evidence
    ]
    widening = float(np.clip(np.median(np.abs(np.concatenate(misses))) / _USUAL_MISS, 1, _MOST_WIDENING))
    # Where a log names the slow link, that is what is unusual, and it may be slow by any factor.
    is_slow = np.median(np.concatenate(misses)) < -_USUAL_MISS
    faulty = {name for each in evidence for name in each.table.faulty if is_slow} - set(frozen)
    for usual, powers in _FACTORS:
        spread = _FAULT_SPREAD if powers.keys() & faulty else usual if faulty else usual * widening
        if not powers.keys() & set(frozen):
            for owners in sorted({tuple(map(each.owner, powers)) for each in evidence}):
                yield _Unknown(powers, dict(zip(powers, owners, strict=True)), spread)


class _Measure(NamedTuple):
    residuals_of: Callable[[Evidence, Constants], Array]
    weights: list[Array]
    noise: float
    is_smooth: bool  # Else a slope may be 0 here and not nearby.


class _LeastSquares:
    """The unknowns are logarithms of factors on the base profile's values."""

    def __init__(
        self,
        evidence: Sequence[Evidence],
        measure: _Measure,
        unknowns: Sequence[_Unknown],
        base: Profile,
        from_scratch: bool,
    ) -> None:
        self.evidence, self.unknowns, self.capped = evidence, unknowns, from_scratch
        self.names = list(dict.fromkeys(name for unknown in unknowns for name in unknown.powers))
        self.residuals_of, self.weights, self.noise, self.is_smooth = measure
        self.weight = np.concatenate(self.weights)
        self.priors = [base.constants(each.batch.device, each.batch.framework) for each in evidence]
        self.precision = np.array([unknown.spread**-2 for unknown in self.unknowns])
        self._matters = np.ones((len(evidence), len(self.names)), dtype=bool)
        # For each batch, which unknowns scale which of its constants.
        self.maps = [
            np.array(
                [
                    [
                        u.powers[name]
                        if u.owners.get(name) in (_SHARED, *each.owners(name, from_scratch))
                        else 0
                        for u in self.unknowns
                    ]
                    for name in self.names
                ],
                float,
            )
            for each in evidence
        ]

    def _constants(self, at: int, logs: Array) -> Constants:
        prior = self.priors[at]
        values = {
            name: getattr(prior, name) * float(np.exp(log))
            for name, log in zip(self.names, logs, strict=True)
        }
        if self.capped:
            values = {name: min(value, ABOUT[name]["most"]) for name, value in values.items()}
        return replace(prior, **values)

    def _residuals(self, at: int, logs: Array) -> Array:
        return self.residuals_of(self.evidence[at], self._constants(at, logs))

    def _all_residuals(self, x: Array) -> Array:
        return np.concatenate([self._residuals(at, scales @ x) for at, scales in enumerate(self.maps)])

    def jacobian(self, x: Array) -> Array:
        parts = []
        for at, scales in enumerate(self.maps):
            logs, nudges = scales @ x, -1e-4 * np.eye(len(self.names))  # Downwards, which no cap stops.
            logs = np.minimum(logs, self._caps(at))
            here = self._residuals(at, logs)
            slopes = np.zeros((len(here), len(self.names)))
            for name in np.flatnonzero(self._matters[at]):
                slopes[:, name] = (here - self._residuals(at, logs + nudges[name])) / 1e-4
            if self.is_smooth:  # Most constants belong to options that a batch lacks.
                self._matters[at] = slopes.any(axis=0)
            parts.append(slopes @ scales)
        return np.concatenate(parts)

    def _caps(self, at: int) -> Array:
        if not self.capped:
            return np.array(np.inf)
        return np.log([ABOUT[name]["most"] / getattr(self.priors[at], name) for name in self.names])

    def _step(self, weight: Array, x: Array, misses: Array, jacobian: Array, width: float) -> Array:
        weighted = jacobian.T * (weight / (width**2 + misses**2))
        step = -np.linalg.solve(
            weighted @ jacobian + np.diag(self.precision), weighted @ misses + self.precision * x
        )
        return np.asarray(step / max(1.0, np.abs(step).max()))

    def _width(self, weight: Array, misses: Array) -> float:
        return max(self.noise, float(np.median(np.abs(misses[weight > 0]))) if weight.any() else 0)

    def solve(self, weight: Array, near: tuple[Array, Array] | None = None) -> Array:
        """Gauss-Newton on a Cauchy loss, whose width shrinks to the noise as the fit closes in.

        `near` is a solution to start from, and its slopes.
        """
        x, jacobian = near or (np.zeros(len(self.unknowns)), np.zeros(0))
        sloped_at = x

        def loss(x: Array, misses: Array, width: float) -> float:
            return float(weight @ np.log1p((misses / width) ** 2) + self.precision @ x**2)

        misses = self._all_residuals(x)
        for iteration in range(_ITERATIONS):
            starting_width = 6 * self.noise * 0.7**iteration * (near is None)
            width = max(starting_width, self._width(weight, misses))
            if not (near and self.is_smooth) or np.abs(x - sloped_at).max() > _SLOPES_HOLD:
                sloped_at, jacobian = x, self.jacobian(x)
            step, before = self._step(weight, x, misses, jacobian, width), loss(x, misses, width)
            for share in (1.0, 0.5, 0.25, 0.1):
                tried = self._all_residuals(x + share * step)
                if (after := loss(x + share * step, tried, width)) < before:
                    x, misses = x + share * step, tried
                    break
            if starting_width < self.noise and after > before * (1 - 3e-4):
                break
        return x

    def refine(self, weight: Array, x: Array, jacobian: Array) -> Array:
        """Solves for other weights, from a solution with these slopes. A short way needs no new residuals."""
        start, misses = x, self._all_residuals(x)
        for _ in range(_ITERATIONS):
            step = self._step(weight, x, misses, jacobian, self._width(weight, misses))
            x, misses = x + step, misses + jacobian @ step
            if np.abs(step).max() < 1e-3:
                break
        return x if np.abs(x - start).max() < _NEAR else self.solve(weight, (start, jacobian))

    def profile(self, x: Array, profile: Profile) -> Profile:
        shared = dict(profile.shared)
        for unknown, log in zip(self.unknowns, x, strict=True):
            for name in (name for name, owner in unknown.owners.items() if owner == _SHARED):
                shared[name] = min(getattr(Constants, name) * float(np.exp(log)), ABOUT[name]["most"])
        owned = {pair for unknown in self.unknowns for pair in unknown.owners.items()}
        for at, each in enumerate(self.evidence):
            constants = self._constants(at, self.maps[at] @ x)
            for name in self.names:
                if (name, each.owner(name)) in owned:
                    profile = profile.with_values(
                        ABOUT[name]["scope"], each.owner(name), {name: getattr(constants, name)}
                    )
        return replace(profile, shared=shared)
