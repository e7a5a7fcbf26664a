import itertools
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import assume, given

from hf_autosettings import InputError, Layout, explain, search, search_dist_train
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.problem import OF_THE_COMMAND, Problem
from hf_autosettings._search.rules import rules_of
from hf_autosettings._search.search import plain_search, whole_space
from hf_autosettings._search.space import divisors
from hf_autosettings._search.vision_split import pipelined_s, pools, transfer_s
from hf_autosettings._spec.columns import Layouts
from hf_autosettings._spec.framework import framework_names
from hf_autosettings._spec.layout import DIMENSIONS, LAYOUT_COLUMNS, encode, options_of
from plan_kit import H100, cli, jobs, llama_job, seeded

JOB = [
    "--model",
    "llama-3.1-70b",
    "--device",
    H100,
    "--devices",
    64,
    "--global-batch",
    512,
    "--seq-len",
    8192,
]
SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


def brute_force(job):
    """Every combination of every option, with none of the search's pruning. Returns those that fit."""
    problem = Problem.of(job)
    layers, counts = job.model.layers, divisors(job.devices)
    meshes = [mesh for mesh in itertools.product(counts, repeat=4) if np.prod(mesh) == job.devices]
    axes = {
        "mesh": range(len(meshes)),
        "ep": counts if job.model.experts else [1],
        "vpp": range(1, layers + 1),
        "zero": [0, 1],
        "micro_batch": divisors(job.global_batch),
        "sequence_parallel": [0, 1],
        "tp_overlap": [0, 1],
        "cp_mode": [0, 1],
        "policy": range(layers + 3),
        "first_stage_layers": range(layers),
        "last_stage_layers": range(layers),
    }
    rows = Layouts(
        {
            **{name: encode(name, getattr(Layout, name)) for name in LAYOUT_COLUMNS},
            **problem.columns,
            "tp": [1],
        }
    )
    known = set(vars(rows)) - {*axes, "tp", "pp", "cp", "dp", "recompute", "recompute_layers"}
    for name, options in axes.items():
        values = np.tile(options, len(rows))
        rows = rows.take(np.repeat(np.arange(len(rows)), len(options)))
        columns = {name: values}
        if name == "mesh":
            columns = dict(zip(("tp", "pp", "cp", "dp"), np.array(meshes)[values].T, strict=True))
        elif name == "policy":
            columns = {"recompute": np.minimum(values, 2), "recompute_layers": np.maximum(values - 2, 0)}
        rows, known = rows.with_columns(**columns), known | set(columns)
        for rule in rules_of(problem):
            if set(rule.columns.split()) <= known:
                rows = rows.take(np.flatnonzero(np.broadcast_to(rule.holds(rows), len(rows))))
    estimates = problem.cost.estimate(rows)
    return rows.take(np.flatnonzero(estimates.fits)), estimates.step_time_s[estimates.fits]


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (SMALL, {"devices": 8}),
        (SMALL, {"devices": 4, "seq_len": 32768}),
        (SMALL, {"devices": 6, "global_batch": 6, "device": "a100-sxm-40gb"}),
        (SMALL, {"devices": 8, "device": "ascend-910b4", "devices_per_node": 2}),
        (
            {**SMALL, "num_local_experts": 4, "num_experts_per_tok": 2},
            {"devices": 8, "device": "b200-sxm-180gb"},
        ),
    ],
)
def test_search_finds_what_brute_force_finds(model, changes):
    job = llama_job(model, **{"global_batch": 8, "min_free_gib": 0, **changes})
    fastest_s = brute_force(job)[1].min()  # It uses no optional dimension.
    assert plain_search(job, 3, {}).layouts[0].step_time_s == pytest.approx(fastest_s, rel=1e-9)
    assert search(job).layouts[0].step_time_s <= fastest_s * (1 + 1e-9)


def test_the_readme_search_gives_three_layouts_that_fit():
    result = cli("search", *JOB, "--json").json
    assert result["model"]["parameters"] == 70_553_706_496
    assert len(result["layouts"]) == 3
    by_speed = cli("search", *JOB, "--min-free-gib", 0, "--json").json  # Else ties go to the plainest.
    times = [layout["step_time_s"] for layout in by_speed["layouts"]]
    assert times == sorted(times) and len(times) == 3
    for layout in result["layouts"]:
        assert layout["tp"] * layout["pp"] * layout["cp"] * layout["dp"] == 64
        assert 18 * 70.55e9 / 64 / 2**30 < layout["peak_allocated_gib"] < 79
        assert 0.3 < layout["mfu"] < 0.6
        assert layout["measured"] is False


def test_the_published_405b_layout_is_in_the_space_and_fits():
    job = llama_job("llama-3.1-405b", devices=8192, global_batch=2048)
    _, layouts, estimates, _ = whole_space(search(job))
    published = (layouts.tp == 8) & (layouts.pp == 16) & (layouts.dp == 64)
    assert (published & estimates.fits).any()
    # Meta reports 430 TFLOP/s a GPU (arXiv:2407.21783, table 4).
    assert explain(job, tp=8, pp=16, dp=64).candidate.mfu == pytest.approx(0.43, rel=0.2)


@seeded(60)
@given(jobs(frameworks=framework_names()))
def test_every_proposed_layout_is_legal(job):
    try:
        plan = search(job, top=8)
    except NoLegalLayout:
        assume(False)
    model = job.model
    for candidate in plan.layouts:
        x = candidate.layout
        assert x.tp * x.pp * x.cp * x.dp == job.devices
        assert job.global_batch % (x.dp * x.micro_batch) == 0
        assert model.attention.kv_heads % x.tp == 0
        assert x.cp == 1 or job.seq_len % (2 * x.cp) == 0
        assert (model.experts.count if model.experts else 1) % x.ep == 0
        assert x.tp * x.dp * x.cp % (x.ep * (x.etp or x.tp)) == 0
        is_interleaved = x.vpp > 1 and not x.schedule
        assert not is_interleaved or (x.pp > 1 and job.global_batch // (x.dp * x.micro_batch) % x.pp == 0)
        assert not [name for name in options_of(x) if DIMENSIONS[name].kept and name not in OF_THE_COMMAND]
        assert candidate.headroom_gib >= 0
    for candidate in plan.layouts[:1]:
        told = explain(job, candidate.layout, against=candidate)
        assert told.candidate.step_time_s == pytest.approx(candidate.step_time_s)
        assert max(sum(stage.memory_gib.values()) for stage in told.stages) == pytest.approx(
            job.device.memory_gib - candidate.headroom_gib
        )


def test_any_dimension_can_be_pinned():
    pins = {"tp": 8, "pp": [2, 4], "micro_batch": 2, "recompute": "full", "dtype": "fp8", "tp_overlap": False}
    for candidate in search(llama_job(), top=10, **pins).layouts:
        x = candidate.layout
        assert (x.tp, x.micro_batch, x.recompute, x.dtype, x.tp_overlap) == (8, 2, "full", "fp8", False)
        assert x.pp in (2, 4)
    assert search(llama_job(), zero=3).layouts[0].layout.zero == 3


def test_when_nothing_fits_it_says_by_how_much_and_what_would():
    job = llama_job(devices=4, global_batch=64)
    shortfall = search(job).shortfall
    assert shortfall.excess_gib > 18 * 70.55e9 / 4 / 2**30 - 80
    assert search(replace(job, devices=shortfall.fewest_devices)).layouts
    for fewer in range(5, shortfall.fewest_devices):
        try:
            assert not search(replace(job, devices=fewer)).layouts
        except NoLegalLayout:
            continue
    result = cli("search", *JOB, "--devices", 4, "--global-batch", 64, "--json")
    assert (result.status, result.json["layouts"]) == (1, [])
    assert f"fewest devices that would fit are {shortfall.fewest_devices}" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "h100-smx-80gb"], "Did you mean 'h100-sxm-80gb'"),
        (["--device", "910b"], "could be any of ascend-910b1, ascend-910b2"),
        (["--min-free-gib", -1], "'min_free_gib' must be"),
        (["--min-free-gib", 80], "GiB in all"),
        (["--framework", "megatrom"], "Did you mean 'megatron'"),
        (["--devices", 2**20 + 1], "limit of 1,048,576"),
        (["--devices", 0], "'devices' is 0"),
        (["--devices", 997], "must equal the device count"),
        (["--global-batch", -1], "'global_batch' is -1"),
        (["--node-network-gbps", "nan"], "'node_network_gbps'"),
        (["--tp", 3], "tp must divide the 64 attention heads"),
        (["--tp", "x"], "tp must be a whole number"),
        (["--top", 0], "'top' is 0"),
        (["--ep", 2], "ep needs experts"),
        (["--device", "a100-sxm-80gb", "--dtype", "fp8"], "has no fp8"),
        (["--emit", "deepspeed", "--tp", 2], "deepspeed runs only tp 1"),
        (["--emit", "deepspeed", "--framework", "fsdp"], "Leave out one"),
        (["--price-per-device-hour", 2], "Add --tokens"),
        (["--type", "grey"], "invalid choice"),
        (["--max-trials", 2], "runs no trials"),
        (["--dist-train"], "no vision_config"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(flags, message):
    result = cli("search", *JOB, *flags)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_layout_that_barely_fits_is_pointed_out():
    job = llama_job()
    best = search(job, top=1).layouts[0]
    needed_gib = job.device.memory_gib - best.headroom_gib
    for spare_gib, pointed_out in ((1, True), (10, False)):
        smaller = llama_job(device=replace(job.device, memory_gib=needed_gib + spare_gib))
        plan = search(
            smaller,
            **{
                name: value or 0 if name.endswith("_layers") else value
                for name, value in asdict(best.layout).items()
            },
        )
        for notes in (plan.notes, explain(smaller, best.layout).notes):
            assert ("may run out of memory" in " ".join(notes)) == pointed_out


def test_hardware_without_measured_runs_says_so_and_has_a_wider_range():
    def width(plan):
        low, high = plan.layouts[0].step_time_range_s
        return high / low

    checked, unchecked = search(llama_job(device="b200-sxm-180gb")), search(llama_job(device="ascend-910b3"))
    assert "measured" not in " ".join(checked.notes)
    assert "not been checked against measured runs" in unchecked.notes[0]
    assert unchecked.job.framework == "mindspeed"
    assert width(unchecked) > width(checked) > 1


def test_sizes_are_compared_in_days_and_money():
    sizes = cli(
        "search", *JOB, "--devices", "64,128,997", "--tokens", "1T", "--price-per-device-hour", 2, "--json"
    ).json["sizes"]
    small, large = (size["layouts"][0] for size in sizes[:2])
    assert small["days"] == pytest.approx(1e12 / (512 * 8192) * small["step_time_s"] / 86400)
    assert small["cost"] == pytest.approx(small["days"] * 24 * 64 * 2)
    assert large["days"] < small["days"]
    assert sizes[2]["layouts"] == []


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--tp", 16], "illegal: tp must divide the 8 key-value heads"),
        (["--tp", 8, "--pp", 16], "illegal: tp * pp * cp * dp must equal the 64 devices"),
        (["--tp", 1, "--pp", 1], "does not fit: stage 0 needs"),
        (["--tp", 8, "--recompute", "full"], "more on recompute"),
        ([], "as fast as a search's first pick"),
    ],
)
def test_explain_gives_the_reason(flags, verdict):
    assert verdict in cli("explain", *JOB, *flags).prose
    assert verdict in cli("explain", *JOB, *flags, "--json").json["verdict"]


def test_the_lists_name_what_is_built_in():
    assert {"ascend-a3", "cpu", "h20-sxm-96gb"} <= {
        each["name"] for each in cli("devices", "--json").json["devices"]
    }
    assert "405.9B" in cli("models").out


def test_dist_train_agrees_with_brute_force():
    vision = {
        "num_hidden_layers": 4,
        "hidden_size": 4096,
        "num_attention_heads": 16,
        "patch_size": 14,
        "image_size": 448,
    }
    job = llama_job(
        {"text_config": SMALL, "vision_config": vision},
        devices=6,
        global_batch=4,
        images_per_sequence=4,
        min_free_gib=0,
    )
    steps = {}
    for devices in range(1, 6):
        encoder, language = pools(job, job.model.vision, devices)
        (images, image_s), (_, text_s) = brute_force(encoder), brute_force(language)
        transfer = transfer_s(job, job.model.vision, devices)
        pairs = [
            pipelined_s(images, image_s, each, transfer).min(initial=np.inf) for each in np.unique(text_s)
        ]
        steps[devices] = min(pairs, default=np.inf)
    plan = search_dist_train(job)
    assert plan.splits[0].vision_devices == min(steps, key=steps.get)
    assert plan.splits[0].step_time_s == pytest.approx(min(steps.values()))
    assert plan.together.step_time_s > search(replace(job, model=SMALL)).layouts[0].step_time_s


def test_a_search_never_imports_torch_or_a_sibling():
    code = (
        "import sys; from hf_autosettings import *; "
        f"search(Job('gpt2', device='{H100}', devices=8, global_batch=8, seq_len=128)); "
        "print(sorted({'torch', 'hf_spawn', 'hf_numa'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_layout_checks_its_own_values():
    with pytest.raises(InputError, match="Did you mean 'full'"):
        Layout(recompute="ful")


@pytest.mark.parametrize("pins", [{"schedule": "dualpipev", "pp": 2}, {"ep_overlap": True, "tp": 2}])
def test_a_pinned_mindspeed_option_turns_off_the_overlap_that_it_rules_out(pins):
    best = search(llama_job("qwen3-30b-a3b", device="ascend-910b2", devices=32, global_batch=64), **pins)
    assert pins.items() <= asdict(best.layouts[0].layout).items()


def test_mfu_counts_only_the_attention_inside_packed_documents():
    job = llama_job("llama-3.1-8b", global_batch=64, seq_len=262144)
    assert 0.2 < search(job, mean_document_len=1000).layouts[0].mfu < 0.7


def test_a_fact_about_the_data_takes_one_value():
    with pytest.raises(InputError, match="describes the data"):
        search(llama_job("qwen3-30b-a3b"), routing_imbalance=[1, 3])


@pytest.mark.parametrize(
    "pins",
    [
        {"recompute_modules": "moe"},
        {"offload_layers": "modules: expert_fc1"},
        {"routing_imbalance": 2},
        {"first_stage_layers": 10, "pipeline_layout": "Et*16|t*16L"},
    ],
)
def test_a_pin_without_effect_gets_a_note(pins):
    job = llama_job("llama-3.1-8b", devices=8, global_batch=8)
    assert any(
        note.startswith(next(iter(pins))) and "changes neither" in note for note in search(job, **pins).notes
    )
    assert not any("changes neither" in note for note in search(job, recompute_modules="mlp").notes)
