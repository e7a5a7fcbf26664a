"""Branch and bound against costing every layout."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hf_autosettings import Job, search
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.choice import picks, ranking
from hf_autosettings._search.evaluate import _least_bubble, evaluate_space
from hf_autosettings._search.kernels import best_case
from hf_autosettings._search.pins import read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.space import outlines, with_pipelines

MODELS = ["llama-3.1-8b", "qwen3-30b-a3b", "mixtral-8x7b", "olmoe-1b-7b", "gemma-2-9b"]
PINS = [
    {},
    {},
    {"fp8_recipe": "tensorwise"},
    {"mtp_layers": 1, "balanced_routing": True},
    {"recompute": ["full", "none"]},
    {"lora_rank": 16},
    {"moe_dispatcher": "alltoall", "cuda_graphs": ["none", "attn"]},
    {"vpp": [1, 2]},
]


def small_job(seed):
    draw = random.Random(seed)
    job = Job(
        draw.choice(MODELS),
        device=draw.choice(["h100-sxm-80gb", "gb200-nvl72-186gb", "a100-sxm-40gb", "ascend-910b3"]),
        devices=draw.choice([8, 12, 16]),
        global_batch=draw.choice([8, 12, 48]),
        seq_len=draw.choice([1024, 16384]),
        framework=draw.choice([None, None, "torchtitan"]),
    )
    return job, draw.choice(PINS)


def test_the_pruned_search_finds_the_fastest_and_the_picks_of_the_whole_space():
    compared = pruned = 0
    for seed in range(30):
        job, pins = small_job(seed)
        try:
            whole = evaluate_space(Problem.of(job), read_pins(pins))
        except NoLegalLayout:
            with pytest.raises(NoLegalLayout):
                search(job, **pins)
            continue
        plan, times_s = search(job, top=4, **pins), whole.estimates.step_time_s
        fastest_s = pytest.approx(times_s[ranking(whole, whole.estimates.fits, 4)].tolist(), rel=1e-9)
        at_any_price = search(replace(job, min_free_gib=0), top=4, **pins).layouts
        assert [each.step_time_s for each in at_any_price] == fastest_s, seed
        assert not at_any_price or plan.fastest.step_time_s == pytest.approx(at_any_price[0].step_time_s), (
            seed
        )
        if whole.estimates.safe.any():
            picked_s = pytest.approx(times_s[picks(whole, 4)].tolist(), rel=1e-9)
            assert [each.step_time_s for each in plan.layouts] == picked_s, seed
        compared, pruned = compared + bool(plan.layouts), pruned + (plan.evaluated < len(whole.layouts) / 2)
    assert compared >= 12 and pruned >= 8


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b"])
def test_no_layout_beats_the_bounds_of_its_outline(model):
    problem = Problem.of(Job(model, device="h100-sxm-80gb", devices=16, global_batch=256, seq_len=2048))
    build = outlines(problem, {})
    bounds = best_case(build)
    least_s, least_gib = bounds.step_time_s(_least_bubble(build)), bounds.needed_gib()
    build.rows = build.rows.with_columns(origin=np.arange(len(build.rows)))
    rows = with_pipelines(build).filled()
    estimates = problem.cost.estimate(rows)
    assert np.all(estimates.step_time_s >= least_s[rows.origin]) and np.all(
        estimates.needed_gib >= least_gib[rows.origin]
    )
    assert (estimates.step_time_s / least_s[rows.origin]).min() < 1.05  # A bound of 0 would prune nothing.


@pytest.mark.parametrize("model", ["llama-4-scout", "nemotron-3-nano-30b-a3b"])
def test_a_layout_costs_the_same_whichever_others_are_costed_with_it(model):
    problem = Problem.of(Job(model, device="gb300-nvl72-279gb", devices=24, global_batch=24, seq_len=16384))
    space = evaluate_space(problem, read_pins({"pp": 2, "vpp": [1, 2], "cp": 1, "micro_batch": [2, 4]}))
    rows = random.Random(0).sample(range(len(space.layouts)), 60)
    assert len({space.layouts.row(row).recompute_modules for row in rows}) > 2
    for row in rows:
        alone = problem.cost.estimate(problem.rows(space.layouts.row(row)))
        together = space.estimates.step_time_s[row], space.estimates.needed_gib[row]
        assert (*alone.step_time_s, *alone.needed_gib) == pytest.approx(together, rel=1e-9)
