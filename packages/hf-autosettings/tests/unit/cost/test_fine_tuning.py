"""What fine-tuning's settings do to memory and time. `test_saved_bytes.py` checks the layers against transformers."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hf_autosettings import InputError, Job, explain, predict, search, validate
from hf_autosettings._spec.layout import OPTIONS
from plan_kit import SHARED, cli, needs_shared, read_rows, seeded, write_rows

GIB = 2**30
LLAMA_2_7B, IN_ITS_MATMULS = 6_738_415_616, 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}


def job(model=CONFIG, **changes):
    usual = {"device": "a100", "devices": 1, "global_batch": 1, "seq_len": 2048, "framework": "fsdp"}
    return Job(model, **usual | changes)


def told(job, **pins):
    return explain(job, **{"micro_batch": 1, "recompute": "full", **pins})


def sizes(job, **pins):
    return {kind: gib * GIB for kind, gib in told(job, **pins).stages[0].memory_gib.items()}


@pytest.mark.parametrize(("name", "bits"), [("nf4", 4.5), ("nf4-dq", 4.127), ("gptq8", 8.1875), ("none", 16)])
def test_the_layers_are_quantised_and_the_tables_are_not(name, bits):
    adapters = 32 * 2 * 8 * (4096 + 4096)
    found = sizes(job(), lora_rank=8, lora_targets="q v", quantization=name)
    frozen = IN_ITS_MATMULS * bits / 8 + 2 * (LLAMA_2_7B - IN_ITS_MATMULS)
    assert found["weights"] == pytest.approx(frozen + 4 * adapters, rel=1e-3)
    assert (found["gradients"], found["optimizer"]) == pytest.approx((4 * adapters, 8 * adapters))


@pytest.mark.parametrize(
    ("pins", "on_device", "on_host"),
    [
        ({}, 16, 0),
        ({"options": "pure-bf16"}, 8, 0),
        ({"options": "pure-bf16 optimizer-in-backward"}, 6, 0),
        ({"options": "pure-bf16", "optimizer": "adamw-8bit"}, 6.03, 0),
        ({"options": "pure-bf16", "optimizer": "adamw-paged"}, 4, 8),
        ({"options": "offload-params", "zero": 3}, 0, 16),
    ],
)
def test_the_bytes_for_each_parameter(pins, on_device, on_host):
    found = sizes(job(), **pins)
    state = found["weights"] + found["gradients"] + found["optimizer"]
    assert state / LLAMA_2_7B == pytest.approx(on_device, abs=0.01)
    assert told(job(), **pins).candidate.host_gib * GIB / LLAMA_2_7B == pytest.approx(on_host)


def test_deepspeed_keeps_offloaded_gradients_on_the_host():
    model = {
        "model_type": "gpt2",
        "n_layer": 50,
        "n_embd": 4096,
        "n_head": 32,
        "n_positions": 1024,
        "vocab_size": 50257,
    }
    big = job(model, device="a100-40gb", global_batch=10, seq_len=1024, framework="deepspeed")
    found = told(big, micro_batch=10, zero=2, offload_optimizer=1, dtype="fp16")
    assert found.candidate.headroom_gib > 0 == found.stages[0].memory_gib["gradients"]
    assert found.candidate.host_gib * GIB == pytest.approx(16 * big.model.parameters)
    assert any("host's memory" in note for note in found.notes)


def test_fsdp_accumulates_whole_gradients_unless_it_syncs_each_batch():
    wide = job(devices=8, global_batch=64)
    waiting, syncing = (told(wide, zero=3, sync_each_batch=each).candidate for each in (0, 1))
    assert (waiting.peak_allocated_gib - syncing.peak_allocated_gib) * GIB == pytest.approx(
        4 * LLAMA_2_7B * 7 / 8
    )
    assert search(wide, zero=3, micro_batch=1).layouts[0].layout.sync_each_batch


def test_a_trainers_pick_has_room_for_what_transformers_saves():
    """A Qwen3 8B layer under LoRA saves two fp32 norms' inputs, the heads' too, and four tensors of the MLP's width."""
    each = 2 * 4 * 4096 + 4 * 5120 + 2 * (2 * 4096 + 2 * 4096 + 2 * 1024) + 4 * 2 * 12288
    qwen = job("qwen3-8b", devices=8, global_batch=64, seq_len=4096, framework="deepspeed")
    assert sizes(qwen, lora_rank=16, recompute="none")["activations"] == pytest.approx(
        36 * 4096 * each, rel=0.02
    )


def test_ulysses_divides_the_activations_and_is_never_proposed_unasked():
    long = job("llama-3.1-8b", devices=16, global_batch=16, seq_len=32768, framework="deepspeed")
    assert sizes(long, zero=3, cp=16)["activations"] == pytest.approx(sizes(long, zero=3)["activations"] / 16)
    assert not told(long, zero=3, cp=16).problems
    assert {each.layout.cp for each in search(long, fused_loss="linear-ce", top=9).layouts} == {1}


def test_devices_take_turns_under_a_device_map():
    alone, spread = job(global_batch=8), job(global_batch=8, devices=2)
    one = told(alone, lora_rank=8).candidate
    two = told(spread, lora_rank=8, pp=2, zero=0, options="device-map").candidate
    assert two.step_time_s == pytest.approx(one.step_time_s, rel=0.03)
    assert two.peak_allocated_gib < 0.6 * one.peak_allocated_gib


def test_when_nothing_fits_it_says_what_would_and_leaves_the_choice_to_the_user():
    words = "search --model qwen3-32b --device rtx-a6000 --devices 1 --global-batch 8 --seq-len 2048 --framework fsdp"
    plan = cli(*words.split(), "--lora-rank", 16, "--json").json
    assert not plan["layouts"] and "--quantization nf4-dq" in plan["shortfall"]["settings"]
    for setting in plan["shortfall"]["settings"]:
        assert cli(*words.split(), "--lora-rank", 16, *setting.split()).status == 0


def test_quantization_is_never_dropped_in_silence():
    with pytest.raises(InputError, match="megatron has no quantization"):
        search(job(framework="megatron"), lora_rank=8, quantization="nf4")
    with pytest.raises(InputError, match="need a lora_rank"):
        search(job(), quantization="nf4")


@pytest.mark.parametrize(
    ("framework", "name", "value"),
    [
        ("megatron", "options", "offload-params"),
        ("megatron", "optimizer", "adamw-8bit"),
        ("fsdp", "options", "galore"),
        ("fsdp", "quantization", "hqq"),
        ("fsdp", "stack", "unsloth"),
    ],
)
def test_a_tables_setting_that_is_not_modelled_is_named(tmp_path, framework, name, value):
    sizes = dict.fromkeys(("devices", "global_batch", "micro_batch", "tp", "pp", "dp"), 1)
    row = {
        "model": "qwen3-8b",
        "device": "a100",
        "seq_len": 512,
        "framework": framework,
        name: value,
        **sizes,
    }
    [predicted] = predict(write_rows(tmp_path / "runs.csv", [row]))
    assert f"{name} {value}" in predicted["predicted_note"]


@pytest.mark.parametrize("pins", ["--dtype fp8", "--cp 2", "--lora-rank 8 --quantization nf4"])
def test_a_layout_without_a_command_still_has_its_page(tmp_path, pins):
    words = "search --model mixtral-8x7b --device h100 --devices 32 --global-batch 32 --seq-len 512 --framework fsdp"
    assert cli(*words.split(), *pins.split(), "--report", tmp_path / "plan.html").status == 0
    assert cli(*words.split(), *pins.split(), "--emit", "fsdp").status == 2


@seeded(40)
@given(
    st.sampled_from(["qwen3-8b", "mixtral-8x7b", "deepseek-v3", "gpt2"]),
    st.sampled_from(["fsdp", "deepspeed"]),
    st.sampled_from([0, 2, 3]),
    st.sampled_from([None, 16]),
    st.sampled_from(["none", "full"]),
    st.sets(st.sampled_from(OPTIONS.words), max_size=3),
)
def test_the_kinds_add_up_and_a_table_gives_the_same_figures(
    tmp_path_factory, model, framework, zero, rank, recompute, options
):
    about = {"device": "a100", "devices": 4, "global_batch": 8, "seq_len": 512, "framework": framework}
    found = told(
        Job(model, **about), zero=zero, lora_rank=rank, recompute=recompute, options=" ".join(options)
    )
    assume(not found.problems)
    kinds, peak_gib = found.stages[0].memory_gib, found.candidate.peak_allocated_gib
    assert sum(kinds.values()) - kinds["headroom"] - kinds["runtime"] == pytest.approx(peak_gib)
    assert kinds["reused"] <= 1e-9 and min(size for kind, size in kinds.items() if kind != "reused") >= 0
    layout = {
        name: int(value) if isinstance(value, bool) else value for name, value in vars(found.layout).items()
    }
    # Beside a row without a stack, which is costed in another way.
    rows = [
        {"model": model, **about, **layout},
        {"model": model, **about, "micro_batch": 1, "tp": 1, "pp": 1, "dp": 4},
    ]
    folder = tmp_path_factory.mktemp("runs")
    first, second = predict(write_rows(folder / "both.csv", rows))
    assert first["predicted_peak_allocated_gib"] == pytest.approx(peak_gib, rel=1e-4)
    [alone] = predict(write_rows(folder / "alone.csv", rows[1:]))
    assert second["predicted_step_time_s"] == alone["predicted_step_time_s"]
    assert second["predicted_peak_allocated_gib"] == alone["predicted_peak_allocated_gib"]


@needs_shared
def test_the_shipped_profile_predicts_the_published_runs():
    fms, litgpt = validate(
        *(SHARED / "fine-tuning" / f"{name}.csv" for name in ("fms-acceleration", "litgpt"))
    )
    assert fms.memory_error <= 0.05 and fms.time_error <= 0.08 and litgpt.memory_error <= 0.1
    fits = {"ok": [], "oom": [], "failed": []}
    for path in (SHARED / "fine-tuning").glob("*.csv"):
        for row, predicted in zip(read_rows(path), predict(path), strict=True):
            fits[row["status"]].append(bool(predicted["predicted_fits"]))
    assert np.mean(fits["ok"]) >= 0.95 and np.mean(fits["oom"]) <= 0.1
