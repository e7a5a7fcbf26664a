"""Costs a job's layouts: all of them, or only those that could be among the best few."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._search.builder import Builder, NoLegalLayout
from hf_autosettings._search.kernels import best_case
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Space
from hf_autosettings._search.rules import largest_chunk
from hf_autosettings._search.space import outlines, recompute_kinds, with_pipelines, with_recompute
from hf_autosettings._search.splits import deepest
from hf_autosettings._spec.columns import Amount, Array, Layouts, distinct
from hf_autosettings._spec.layout import DIMENSIONS, FULL, NONE, SELECTIVE, encode

# Layouts that agree on these are variants of one another, and only the best of them is proposed.
IDENTITY = [name for name, about in DIMENSIONS.items() if about.identifies]
_USUAL_VARIANTS = 500
_FIRST_OUTLINES, _GROWTH, _MOST_OUTLINES = 48, 4, 768  # At once.


def evaluate_space(problem: Problem, pins: Pins) -> Space:
    return joined(list(_variants(with_pipelines(outlines(problem, pins)), None)))


def evaluate_best(problem: Problem, pins: Pins, top: int, to_beat_s: float = np.inf) -> Space | None:
    """Branch and bound: its `top` fastest that fit are those of the whole space. None if none fits.

    Of layouts that are slower than `to_beat_s`, any may be missed.
    """
    build = outlines(problem, pins)
    bounds = best_case(build)
    least_s = bounds.step_time_s(_least_bubble(build))
    queue = np.flatnonzero(bounds.needed_gib() <= problem.job.device.memory_gib)
    queue = queue[np.argsort(least_s[queue], kind="stable")]
    found: list[Space] = []
    leaders: list[Space] = []
    size = _FIRST_OUTLINES
    while len(queue := queue[least_s[queue] <= to_beat_s]):
        batch, queue, size = np.sort(queue[:size]), queue[size:], min(size * _GROWTH, _MOST_OUTLINES)
        with suppress(NoLegalLayout):
            for part in _variants(with_pipelines(build.branch(batch)), to_beat_s):
                found.append(part)
                leaders.append(rows_of(part, ranking(part, part.estimates.fits, top)))
        if leaders:
            so_far = joined(leaders)
            leaders = [rows_of(so_far, ranking(so_far, so_far.estimates.fits, top))]
            if len(times_s := leaders[0].estimates.step_time_s) == top:
                to_beat_s = min(to_beat_s, times_s[-1])
    if not (leaders and len(leaders[0].layouts)):
        return None
    return leaders[0]._replace(evaluated=sum(len(part.layouts) for part in found))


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
        # Recompute only ever adds time, so it is of use only to a layout that does not fit without.
        yield (space := costed(build.filled()))
        wanted = ~space.estimates.fits & (space.estimates.step_time_s <= (to_beat_s or np.inf))
        too_big = np.flatnonzero(wanted)
        if to_beat_s and not len(too_big):
            return
        with suppress(NoLegalLayout):
            rest = build.branch(too_big if to_beat_s else slice(None))
            yield (space := costed(with_recompute(rest, [kind for kind in kinds if kind != NONE])))
    if "recompute_layers" not in pins and len(kinds) > 1 and problem.framework.recompute_layers:
        yield costed(_least_recompute(space, is_needed=bool(to_beat_s) and "recompute" not in pins))
    if (
        build.searches("recompute_modules")
        and len(too_big)
        and list(pins.get("recompute", [SELECTIVE])) == [SELECTIVE]
    ):
        with suppress(NoLegalLayout):
            yield costed(with_recompute(build.branch(too_big), [SELECTIVE], _module_sets(problem)))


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


def _least_recompute(space: Space, is_needed: bool) -> Layouts:
    """For layouts that fit only with recompute, the fewest layers that do it. More would only be slower.

    `is_needed` says that all of them are known not to fit without.
    """
    problem = space.problem
    full = space.layouts.take(np.flatnonzero(space.estimates.fits & (space.layouts.recompute == FULL)))
    if not is_needed:
        full = full.take(np.flatnonzero(~problem.cost.fits(full.with_columns(recompute=NONE))))
    chunk = np.broadcast_to(largest_chunk(problem.job.model.layers, full), len(full))
    fewest = problem.cost.fewest_recomputed(full, chunk)
    return full.with_columns(recompute_layers=fewest).take(np.flatnonzero(fewest < chunk))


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


def ranking(space: Space, eligible: Array, most: int | None = None) -> Array:
    """The eligible rows, fastest first, with one variant of each layout. Ties go to the leaner."""
    rows, estimates = np.flatnonzero(eligible), space.estimates
    if not len(rows):
        return rows
    if most and len(rows) > most * _USUAL_VARIANTS:  # Sorting only the fastest is mostly enough.
        slowest_s = np.partition(estimates.step_time_s[rows], most * _USUAL_VARIANTS)[most * _USUAL_VARIANTS]
        fastest = ranking(space, eligible & (estimates.step_time_s <= slowest_s))
        if len(fastest) >= most:
            return fastest[:most]
    rows = rows[np.lexsort((estimates.needed_gib[rows], estimates.step_time_s[rows]))]
    ordered = space.layouts.only(*IDENTITY).take(rows)
    return np.asarray(rows[np.sort(distinct(list(vars(ordered).values()))[0])][:most])
