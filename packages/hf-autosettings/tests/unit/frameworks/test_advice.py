"""Advice on a script's own flags, and the trip from a plan to its command and back."""

import random
from dataclasses import replace

import pytest

from hf_autosettings import Job, Layout, emit, explain, read_script
from hf_autosettings._frameworks.advice import limits_of
from hf_autosettings._frameworks.megatron.script_edits import script_changes
from hf_autosettings._frameworks.registry import adapter_named
from hf_autosettings._frameworks.setup import Setup
from megatron_plans import applied, as_flags_state_it, flags_in, random_plan
from plan_kit import cli, llama_job

ASCEND = {"framework": "mindspeed", "device": "ascend-910b3"}
OVERLAPPED = Layout(tp=2, dp=32, zero=1, sequence_parallel=True, tp_overlap=True)


def advised(job, old, new, without="", extra=""):
    """The flags of a script for `old` that has its own spelling, after the advice."""
    flags = flags_in(emit(job, old).arguments) | flags_in(extra.split())
    flags = {name: value for name, value in flags.items() if name not in without.split()}
    return flags_in(applied(flags, script_changes(adapter_named(job.framework), flags, job, old, new))[0])


def test_leaving_dualpipev_removes_what_belongs_to_it():
    job = llama_job("deepseek-v3", **ASCEND)
    old = Layout(pp=8, dp=8, ep=8, vpp=2, zero=1, dp_overlap=False, ep_overlap=True, schedule="dualpipev")
    old = replace(old, pipeline_layout="Et*3|(t*4|)*14t*2L")
    new = Layout(pp=8, dp=8, ep=8, zero=1, first_stage_layers=7, last_stage_layers=6)
    extra = "--dualpipev-dw-detach --mla-swap-core-attn-out --moe-unperm2-mem-optim-swap"
    assert advised(job, old, new, extra=extra) == flags_in(emit(job, new).arguments)


def test_coc_stays_or_goes_and_never_meets_mc2():
    job, coc = llama_job("llama-3.1-8b", **ASCEND), {"without": "use-ascend-mc2", "extra": "--use-ascend-coc"}
    wider = advised(job, OVERLAPPED, replace(OVERLAPPED, tp=4, dp=16), **coc)
    assert ("use-ascend-coc" in wider, "use-ascend-mc2" in wider) == (True, False)
    assert advised(job, OVERLAPPED, Layout(dp=64, zero=1), **coc) == flags_in(
        emit(job, Layout(dp=64, zero=1)).arguments
    )


def test_the_ends_no_longer_count_as_layers_once_the_stages_change():
    job = llama_job("llama-3.1-8b")
    old = Layout(pp=2, dp=32, first_stage_layers=16, last_stage_layers=16)
    flags = advised(
        job,
        old,
        Layout(pp=4, dp=16),
        without="decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers",
        extra="--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
    )
    assert flags == flags_in(emit(job, Layout(pp=4, dp=16)).arguments)


def test_a_layout_that_stays_needs_no_edit():
    flags = {"use-mc2": True, "recompute-activations": True}
    assert (
        script_changes(
            adapter_named("mindspeed"), flags, llama_job("llama-3.1-8b", **ASCEND), OVERLAPPED, OVERLAPPED
        )
        == []
    )


@pytest.mark.parametrize(
    ("target", "flags", "name", "values"),
    [
        (ASCEND, {"position_embedding_type": "alibi"}, "cp", [1]),
        (ASCEND, {"first_k_dense_replace": 7}, "pp", [1, 2, 3, 4]),
        (ASCEND, {"fix_router": True}, "ep", [2, 4, 8]),
        (ASCEND, {"moe_grouped_gemm": True}, "tp_overlap", [False]),
        ({}, {"transformer_impl": "local"}, "cuda_graphs", ["none"]),
        ({}, {"use_precision_aware_optimizer": True}, "zero", [1]),
        ({}, {"moe_token_dispatcher_type": "alltoall"}, "moe_dispatcher", ["alltoall"]),
    ],
)
def test_a_flag_that_stays_limits_the_search(target, flags, name, values):
    job, layout = llama_job("mixtral-8x7b", **target), Layout(dp=64, ep=8)
    setup = Setup(job.model, job.global_batch, job.seq_len, job.devices, None, job.framework, layout)
    pins, notes = limits_of(setup, job, flags)
    assert pins[name] == values
    assert any(name in note for note in notes)


@pytest.mark.parametrize("framework", ["megatron", "mindspeed"])
@pytest.mark.parametrize("model", ["llama-3.1-8b", "mixtral-8x7b", "deepseek-v3"])
def test_a_command_reads_back_with_the_figures_of_its_plan(tmp_path, framework, model):
    rng, compared = random.Random(2), 0
    for _ in range(3):
        job, layout = random_plan(model, rng, framework)
        # What no flag states is in a note, and the reader cannot know it.
        stated = as_flags_state_it(job, layout)
        kept = (
            "zero",
            "balanced_routing",
            "routing_imbalance",
            "kernels_off",
            "lora_rank",
            "mean_document_len",
            "lengths",
            "lora_targets",
            "zero_group",
        )
        layout = replace(layout, **{name: getattr(stated, name) for name in kept})
        command = emit(job, layout)
        if any(("covers" in note and "activation" in note) or "under zb-v" in note for note in command.notes):
            continue
        (tmp_path / "launch.sh").write_text(command.command)
        setup = read_script(tmp_path / "launch.sh")
        assert as_flags_state_it(job, setup.layout) == stated
        again = replace(job, model=setup.model, global_batch=setup.global_batch, seq_len=setup.seq_len)
        planned, read = explain(job, layout).candidate, explain(again, setup.layout).candidate
        assert (read.step_time_s, read.headroom_gib) == pytest.approx(
            (planned.step_time_s, planned.headroom_gib)
        )
        compared += 1
    assert compared


def test_the_command_line_removes_a_scripts_own_spelling_of_what_it_changes(tmp_path):
    job = Job("qwen3-30b-a3b", device="h100-sxm-80gb", devices=64, global_batch=256, seq_len=4096)
    command = emit(job, Layout(dp=64, ep=16, zero=1)).command
    (tmp_path / "train.sh").write_text(f"{command} --moe-layer-recompute\n")
    found = cli(
        "search",
        "--from-script",
        tmp_path / "train.sh",
        "--device",
        job.device.name,
        "--recompute",
        "none",
        "--json",
    )
    assert "remove --moe-layer-recompute" in found.json["changes"]
