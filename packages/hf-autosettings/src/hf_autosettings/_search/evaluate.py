"""Costs a job's layouts: all of them, or only those that could be among the best few."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._search.builder import Builder, NoLegalLayout
from hf_autosettings._search.choice import picks, ranking
from hf_autosettings._search.job import Job
from hf_autosettings._search.kernels import best_case
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Space
from hf_autosettings._search.rules import largest_chunk
from hf_autosettings._search.space import outlines, recompute_kinds, with_pipelines, with_recompute
from hf_autosettings._search.splits import deepest
from hf_autosettings._spec.columns import Amount, Array, Layouts
from hf_autosettings._spec.layout import FULL, NONE, SELECTIVE, encode
from hf_autosettings._spec.stacks import has_option

_FIRST_OUTLINES, _GROWTH, _MOST_OUTLINES = 48, 8, 1536  # At once.
_SURVEYED_AT_ONCE, _MOST_SURVEYED = 96, 1_000_000  # Outlines, and layouts. Those take a second or two.
_OF_THE_MOST_FREE = 0.75  # The margin where none is safe. The last quarter is dearly bought.


def evaluate_space(problem: Problem, pins: Pins) -> Space:
    return joined(list(_variants(with_pipelines(outlines(problem, pins)), None)))


class Survey(NamedTuple):
    parts: list[Space]
    evaluated: int
    fitting: int
    complete_below_s: float  # Every layout with a shorter step was costed.


def survey(problem: Problem, pins: Pins, wanted: Callable[[Space], Array]) -> Survey:
    """The wanted rows of all that further pins or a wider margin could lead to, the most promising first."""
    build = outlines(replace(problem, is_exhaustive=True), pins)
    queue, least_s = _by_promise(build)
    parts, evaluated, fitting = [], 0, 0
    while len(queue) and evaluated < _MOST_SURVEYED:
        batch, queue = np.sort(queue[:_SURVEYED_AT_ONCE]), queue[_SURVEYED_AT_ONCE:]
        with suppress(NoLegalLayout):
            part = joined(list(_variants(with_pipelines(build.branch(batch)), np.inf)))
            evaluated, fitting = evaluated + len(part.layouts), fitting + int(part.estimates.fits.sum())
            parts.append(rows_of(part, wanted(part)))
    return Survey(parts, evaluated, fitting, float(least_s[queue].min(initial=np.inf)))


class Best(NamedTuple):
    picks: Space  # In the order in which they are proposed.
    fastest: Space  # One row: the fastest that fits at all.


def evaluate_best(problem: Problem, pins: Pins, top: int) -> Best | None:
    """Its `top` picks are those of the whole space. None if none fits.

    Where none is safe, the margin gives way as far as it must, but not below one that the user has set.
    """
    build = outlines(problem, pins)
    if (space := _contenders(build, top)) is None:
        return None
    fastest = rows_of(space, ranking(space, space.estimates.fits, 1))
    if not space.estimates.safe.any():
        most_gib = problem.job.device.memory_gib - float(space.estimates.needed_gib.min())
        if most_gib < (stated_gib := problem.job.min_free_gib or 0):
            return None
        build.problem = problem.leaving(
            stated_gib or min(_OF_THE_MOST_FREE * most_gib, problem.cost.free_gib)
        )
        if (space := _contenders(build, top)) is None:
            return None
    return Best(rows_of(space, picks(space, top))._replace(evaluated=space.evaluated), fastest)


def could_take(job: Job, pins: Pins, step_s: float) -> bool:
    """Whether any layout that fits is this fast. That is quicker to tell than which is best."""
    with suppress(NoLegalLayout):
        build = outlines(Problem.of(replace(job, min_free_gib=0)), pins)
        return _contenders(build, 1, step_s) is not None
    return False


def _contenders(build: Builder, top: int, to_beat_s: float = np.inf) -> Space | None:
    """Branch and bound: layouts that fit, with the fastest and all that could be picked among them."""
    problem, (queue, least_s) = build.problem, _by_promise(build)
    kept: list[Space] = []
    size, evaluated = _FIRST_OUTLINES, 0
    while len(queue := queue[least_s[queue] <= to_beat_s]):
        batch, queue, size = np.sort(queue[:size]), queue[size:], min(size * _GROWTH, _MOST_OUTLINES)
        with suppress(NoLegalLayout):
            for part in _variants(with_pipelines(build.branch(batch)), to_beat_s):
                evaluated += len(part.layouts)
                kept.append(rows_of(part, np.flatnonzero(part.estimates.fits)))
        if kept:
            so_far = joined(kept)
            times_s = so_far.estimates.step_time_s
            if len(leaders := ranking(so_far, so_far.estimates.safe, top)) == top:
                to_beat_s = min(
                    to_beat_s, max(times_s[leaders[-1]], times_s[leaders[0]] * (1 + problem.tie_share))
                )
            kept = [rows_of(so_far, np.flatnonzero(times_s <= to_beat_s))]
    return kept[0]._replace(evaluated=evaluated) if kept and len(kept[0].layouts) else None


def _by_promise(build: Builder) -> tuple[Array, Array]:
    """The outlines that could fit, in the order of their least step times, and those times for all."""
    bounds = best_case(build)
    least_s = bounds.step_time_s(_least_bubble(build))
    queue = np.flatnonzero(bounds.needed_gib() <= build.job.device.memory_gib)
    return queue[np.argsort(least_s[queue], kind="stable")], least_s


def least_step_times(
    problem: Problem, pins: Pins, counts: range, is_wanted: Callable[[Array], Array]
) -> list[tuple[int, float]]:
    """The device counts on which something could fit, each with a time that no layout on it beats."""
    build = outlines(problem, pins, counts)
    build.keep(np.broadcast_to(is_wanted(build.rows.devices), len(build.rows)), "the count is not wanted")
    bounds = best_case(build)
    could_fit = bounds.needed_gib() <= problem.job.device.memory_gib
    devices, which = np.unique(build.rows.devices[could_fit], return_inverse=True)
    least_s = np.full(len(devices), np.inf)
    np.minimum.at(least_s, which, bounds.step_time_s(_least_bubble(build))[could_fit])
    return list(zip(devices.tolist(), least_s.tolist(), strict=True))


def _least_bubble(build: Builder) -> Amount:
    problem, pp = build.problem, np.broadcast_to(build.rows.pp, len(build.rows))
    usual = set(problem.framework.schedules) <= {"1f1b", "interleaved-1f1b"}
    if not usual or any(build.pins.get("schedule", ())) or build.searches("schedule"):
        return 0.0
    depths, depth = np.unique(pp, return_inverse=True)
    most = [max(build.pins.get("vpp") or [deepest(problem, each)]) for each in depths.tolist()]
    return 1 / np.array(most)[depth]


def _variants(build: Builder, to_beat_s: float | None) -> Iterator[Space]:
    """The rows under each recompute. With a time to beat, only where recompute could lead to that."""
    problem, pins, kinds = build.problem, build.pins, recompute_kinds(build)

    def costed(layouts: Layouts) -> Space:
        return Space(problem, layouts, problem.cost.estimate(layouts), len(layouts))

    if "recompute" in pins:
        yield (space := costed(with_recompute(build.branch(), kinds)))
        kinds, too_big = list(pins["recompute"]), np.arange(len(build.rows))
    else:
        # Recompute adds time, so it is of use only to a layout that is not safe without. Where activations
        # are offloaded, it also saves their traffic.
        yield (space := costed(build.filled()))
        wanted = ~space.estimates.safe & (space.estimates.step_time_s <= (to_beat_s or np.inf))
        too_big = np.flatnonzero(
            wanted | problem.is_exhaustive | has_option(space.layouts, "offload-activations")
        )
        if to_beat_s and not len(too_big):
            return
        with suppress(NoLegalLayout):
            rest = build.branch(too_big if to_beat_s else slice(None))
            yield (space := costed(with_recompute(rest, [kind for kind in kinds if kind != NONE])))
    if "recompute_layers" not in pins and len(kinds) > 1 and problem.framework.recompute_layers:
        yield costed(_each_recompute(space) if problem.is_exhaustive else _least_recompute(space))
    if (
        build.searches("recompute_modules")
        and len(too_big)
        and list(pins.get("recompute", [SELECTIVE])) == [SELECTIVE]
    ):
        rest, sets = build.branch(too_big), _module_sets(problem)
        if to_beat_s:  # What does not fit with all these modules, legal or not, fits with no few of them.
            leanest = rest.filled(recompute=SELECTIVE, recompute_modules=reduce(or_, sets))
            rest = rest.branch(np.flatnonzero(problem.leaving(0).cost.is_safe(leanest)))
        if len(rest.rows):
            with suppress(NoLegalLayout):
                yield costed(with_recompute(rest, [SELECTIVE], sets))


def _module_sets(problem: Problem) -> list[int]:
    """The cheap modules in a few combinations, and then with the dearer ones."""
    model, offered = problem.job.model, problem.framework.options["recompute_modules"]
    present = {"layernorm", *["mla_up_proj"] * bool(model.stack.find(LatentAttention))}
    present |= {"moe_act", "moe"} if model.experts else set()
    present |= {"mlp_act", "mlp"} if model.stack.find(Mlp) else set()
    cheap = ["layernorm", "mlp_act", "moe_act"]
    sets = [
        cheap[1:],
        cheap,
        ["mla_up_proj"],
        *([*cheap, "mla_up_proj", *dear] for dear in ([], ["mlp"], ["mlp", "moe"])),
    ]
    words = (" ".join(word for word in each if word in present and word in offered) for each in sets)
    return list(dict.fromkeys(encode("recompute_modules", each) for each in words if each))


def _least_recompute(space: Space) -> Layouts:
    """The fewest recomputed layers with which a layout fits, and with which it is safe. More would only be slower."""
    problem, estimates, is_full = space.problem, space.estimates, space.layouts.recompute == FULL
    safe = np.flatnonzero(estimates.safe & is_full)
    tight = np.flatnonzero(estimates.fits & is_full & (problem.cost.free_gib > 0))
    full = space.layouts.take(np.concatenate([safe, tight]))
    chunk = np.broadcast_to(largest_chunk(problem.job.model.layers, full), len(full))
    fewest = problem.cost.fewest_recomputed(full, chunk, safely=np.arange(len(full)) < len(safe))
    return full.with_columns(recompute_layers=fewest).take(np.flatnonzero((fewest > 0) & (fewest < chunk)))


def _each_recompute(space: Space) -> Layouts:
    """Every number of recomputed layers short of all, since each is the fewest for some margin."""
    full = space.layouts.take(np.flatnonzero(space.estimates.fits & (space.layouts.recompute == FULL)))
    chunk = np.broadcast_to(largest_chunk(space.problem.job.model.layers, full), len(full))
    rows, below = np.nonzero(np.arange(1, chunk.max(initial=1)) < chunk[:, None])
    return full.take(rows).with_columns(recompute_layers=below + 1)


def rows_of(space: Space, rows: Array) -> Space:
    estimates = Estimates(**{name: column[rows] for name, column in vars(space.estimates).items()})
    return Space(space.problem, space.layouts.take(rows), estimates, len(rows))


def joined(parts: Sequence[Space]) -> Space:
    columns = {
        name: np.concatenate([getattr(part.estimates, name) for part in parts])
        for name in vars(parts[0].estimates)
    }
    layouts = reduce(Layouts.followed_by, (part.layouts for part in parts))
    return Space(parts[0].problem, layouts, Estimates(**columns), len(layouts))
