"""Whole models on real devices, against sums worked out by hand and published formulas."""

import json
from dataclasses import replace

import pytest

from hf_autosettings import InputError, Layout, Profile, explain
from hf_autosettings._cost.collectives import group_of
from hf_autosettings._search.explain import breakdown
from hf_autosettings._search.problem import Problem
from plan_kit import llama_job, network_of_job

GIB = 2**30
LLAMA_8B = 8_030_261_248


def memory(job, stage=0, **layout):
    stages = breakdown(Problem.of(replace(job, profile=Profile())), Layout(**layout))[1]
    return {kind: size * GIB for kind, size in stages[stage].memory_gib.items()}


def times(job, **layout):
    return breakdown(Problem.of(job), Layout(**layout))[0]


@pytest.mark.parametrize(
    ("zero", "shares"), [(0, (1, 1, 1)), (1, (1, 1, 64)), (2, (1, 64, 64)), (3, (64, 64, 64))]
)
def test_zero_shards_the_state_stage_by_stage(zero, shares):
    held = memory(llama_job("llama-3.1-8b"), dp=64, zero=zero)
    expected = [size * LLAMA_8B / share for size, share in zip((2, 4, 12), shares, strict=True)]
    assert [held["weights"], held["gradients"], held["optimizer"]] == pytest.approx(expected)


def test_a_middle_stage_holds_its_layers_split_by_tp_except_their_norms():
    matrices = 2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672
    assert memory(llama_job(), stage=1, tp=8, pp=4, dp=2)["weights"] == 2 * 20 * (matrices / 8 + 2 * 8192)


def test_experts_are_split_by_ep_and_their_state_by_the_remaining_replicas():
    experts, total = 32 * 8 * 3 * 4096 * 14336, 46_702_792_704
    held = memory(llama_job("mixtral-8x7b"), dp=64, ep=8, zero=1)
    assert held["weights"] == pytest.approx(2 * (total - experts + experts / 8))
    assert held["optimizer"] == pytest.approx(12 * total / 64)


# Korthikanti et al. (arXiv:2205.05198), table 2: bytes for each token, hidden unit and layer of GPT-3.
SCORES = 5 * 96 * 2048 / 12288


@pytest.mark.parametrize(
    ("options", "per_unit"),
    [
        ({}, 10 + (24 + SCORES) / 8),
        ({"sequence_parallel": True}, (34 + SCORES) / 8),
        ({"recompute": "selective"}, 10 + 24 / 8),
        ({"sequence_parallel": True, "recompute": "selective"}, 34 / 8),
        ({"recompute": "full"}, 2),
    ],
)
@pytest.mark.parametrize(("vpp", "interleaving"), [(1, 1), (3, 1 + 7 / 24)])
def test_first_stage_activations_match_the_published_formulas(options, per_unit, vpp, interleaving):
    job = llama_job("gpt3-175b", seq_len=2048, global_batch=64)
    held = memory(job, tp=8, pp=8, vpp=vpp, attention="unfused", **options)
    assert held["activations"] == pytest.approx(2048 * 12288 * 96 * per_unit * interleaving, rel=1e-3)


def test_each_later_stage_has_one_micro_batch_fewer_in_flight():
    held = [memory(llama_job(), stage, tp=8, pp=8)["activations"] for stage in range(7)]
    assert held == pytest.approx([held[0] / 8 * count for count in range(8, 1, -1)], rel=1e-4)


def test_logits_sit_on_the_last_stage_padded_and_split_by_tp():
    assert memory(llama_job(), 0, tp=8, pp=8)["logits"] == 0
    for loss, size in {None: 4, "none": 4, "ce": 4, "ce-in-place": 2, "chunked": 2, "linear-ce": 0}.items():
        assert memory(llama_job(), 7, tp=8, pp=8, fused_loss=loss)["logits"] == 8192 * (129_024 / 8) * size


def test_recomputing_some_layers_lies_between_none_and_all():
    none, half, full = (
        memory(llama_job(), tp=8, pp=8, **options)["activations"]
        for options in ({}, {"recompute": "full", "recompute_layers": 5}, {"recompute": "full"})
    )
    assert half == pytest.approx((none + full) / 2)


def test_the_causes_add_up_to_the_step():
    told = explain(llama_job("deepseek-v3", devices=2048, global_batch=4096), tp=2, cp=2, pp=16, ep=16)
    assert sum(told.time_s.values()) == pytest.approx(told.candidate.step_time_s)
    assert min(told.time_s[f"{name}_traffic"] for name in ("tp", "cp", "ep", "pp", "dp")) > 0
    assert sum(stage.layers for stage in told.stages) == 61


def test_a_group_slows_down_once_it_leaves_the_node():
    inside, across = (times(llama_job("gpt3-175b"), tp=tp, dp=64 // tp)["tp_traffic"] / tp for tp in (8, 16))
    assert across > 1.3 * inside


def test_a_full_mesh_gains_bandwidth_with_the_group_and_a_switch_does_not():
    def bus_gb_s(device, ranks):
        job = llama_job(device=device, devices=8)
        group = group_of(ranks, 1, 8, network_of_job(job))
        return (1 - 1 / ranks) * 100 / group.ring_s(100e9)

    assert [bus_gb_s("ascend-910b2", ranks) for ranks in (2, 4, 8)] == pytest.approx([19, 48, 130], rel=0.15)
    assert bus_gb_s("h100-sxm-80gb", 2) == pytest.approx(bus_gb_s("h100-sxm-80gb", 8), rel=0.01)


def test_overlap_fp8_and_windows_each_save_time():
    base = {"tp": 8, "dp": 8, "sequence_parallel": True}
    plain = times(llama_job(), **base)
    assert times(llama_job(), **base, tp_overlap=True)["tp_traffic"] < plain["tp_traffic"]
    assert times(llama_job(), **base, dp_overlap=False)["dp_traffic"] > plain["dp_traffic"]
    assert times(llama_job(), **base, dtype="fp8")["matmul"] < 0.75 * plain["matmul"]
    windowed, whole = (
        times(llama_job(name, seq_len=32768), **base)["attention"] for name in ("mistral-7b", "llama-3.1-8b")
    )
    assert windowed < 0.3 * whole


def test_a_users_device_file_is_planned_and_marked_as_not_validated(tmp_path, caplog):
    device = {"memory_gib": 96, "bf16_tflops": 500, "memory_bandwidth_gb_s": 3000, "link_bandwidth_gb_s": 200}
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(device))
    with pytest.raises(InputError, match="'node_network_gbps' is missing"):
        llama_job(device=path)
    path.write_text(json.dumps({**device, "node_network_gbps": 800, "fp8_tflop": 1}))
    assert llama_job(device=path).device.fp8_tflops == 0
    assert "'fp8_tflop'. Did you mean 'fp8_tflops'?" in caplog.text
    path.write_text(json.dumps({**device, "node_network_gbps": 800}))
    assert "mine is not validated" in explain(llama_job(device=path), tp=8).notes[0]
