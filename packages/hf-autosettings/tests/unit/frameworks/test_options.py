"""The optional dimensions, in each framework's command, in a trial's, and back from a script."""

import random
from dataclasses import replace

import pytest

from hf_autosettings import InputError, Job, Layout, Trials, emit, read_script
from hf_autosettings._frameworks.advice import pins_of
from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.megatron.edits import flag_changes
from hf_autosettings._frameworks.registry import adapter_named, adapter_names
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.rules import rules_of
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import DIMENSIONS
from hf_autosettings._trials.command import launch_of
from megatron_plans import as_flags_state_it, legal_among, other_values, random_plan
from plan_kit import H100, TINY, has_command, layout_command, llama_job

MODELS = ("llama-3.1-8b", "mixtral-8x7b", "deepseek-v3")
# Only these may go without a flag, and each then has a note.
ANYWHERE = {
    "schedule",
    "balanced_routing",
    "routing_imbalance",
    "mean_document_len",
    "lengths",
    "optimizer",
    "fused_norm",
}
WITHOUT_A_FLAG = {
    "megatron": {"zero_group", "kernels_off"},
    "mindspeed": {"lora_targets", "kernels_off", "recompute_modules"},
    "torchtitan": {
        "attention",
        "grad_dtype",
        "dp_overlap",
        "recompute_modules",
        "zero_group",
        "etp",
        "fp8_recipe",
    },
    **{
        name: {
            "attention",
            "stack",
            "options",
            "fused_loss",
            "zero_group",
            "grad_dtype",
            "offload_optimizer",
            "dp_overlap",
        }
        for name in ("deepspeed", "fsdp")
    },
}


def plans(framework, each):
    rng = random.Random(0)
    return [random_plan(model, rng, framework) for model in MODELS for _ in range(each)]


def is_another_name(name, *values):
    if name == "fused_loss":  # Where none is stated, the command has one of these.
        return None in values and "ce-in-place" not in values
    return name == "fp8_recipe" and set(values) == {"current", "tensorwise"}


@pytest.mark.parametrize("framework", adapter_names())
def test_changing_any_dimension_changes_the_command_or_a_note(framework):
    rng, varied, unflagged = random.Random(1), set(), set()
    drawn = plans(framework, 4)
    if framework == "mindspeed":  # Only without this kernel can its dispatcher change.
        drawn.append(
            (llama_job("mixtral-8x7b", framework=framework), Layout(dp=64, kernels_off="moe_permute"))
        )
    for job, layout in drawn:
        problem = Problem.of(job)
        before, rules = layout_command(job, layout), rules_of(problem)
        tried = [
            replace(layout, **{name: value})
            for name, values in other_values(job, layout, rng).items()
            for value in rng.sample(values, min(len(values), 3))
        ]
        for other in legal_among(problem, rules, [each for each in tried if each != layout]):
            (name,) = [name for name in DIMENSIONS if getattr(other, name) != getattr(layout, name)]
            if name == "lora_rank" and framework in ("megatron", "torchtitan"):
                with pytest.raises(InputError, match="LoRA"):
                    emit(job, other)
                varied.add(name)
            elif not has_command(job, other):
                varied.add(name)
            elif not is_another_name(name, getattr(layout, name), getattr(other, name)):
                after = layout_command(job, other)
                assert (after.command, after.notes) != (before.command, before.notes), (layout, name, other)
                varied.add(name)
                unflagged |= {note.split()[3] for note in after.notes if note.startswith("No flag states")}
    assert varied >= load_framework(framework).options.keys() - {
        "capacity_factor",
        "ep_overlap",
        "fp8_weights",
        *["lora_targets"] * (framework == "megatron"),  # It needs a rank, for which that has no command.
        *["fp8_recipe"] * (framework == "fsdp"),
    }
    assert unflagged - {"these", "uneven"} <= ANYWHERE | WITHOUT_A_FLAG[framework]


def read_back(tmp_path, job, words):
    (tmp_path / "launch.sh").write_text(words)
    return read_script(tmp_path / "launch.sh", devices=job.devices)


@pytest.mark.parametrize("framework", ["megatron", "mindspeed"])
def test_options_read_back_from_a_command_and_from_a_trial_of_it(tmp_path, framework):
    for job, layout in plans(framework, 12):
        emitted = emit(job, layout)
        if any(("covers" in note and "activation" in note) or "under zb-v" in note for note in emitted.notes):
            continue  # It says that it runs something else.
        setup = read_back(tmp_path, job, emitted.command)
        assert as_flags_state_it(job, setup.layout) == as_flags_state_it(job, layout)
        assert (setup.model.layers, setup.notes) == (job.model.layers, ())
        # A trial of the plainest layout with the same numerics leaves nothing of this one.
        plain = Layout(dp=job.devices, zero=1, **pins_of(setup, job))
        launch = launch_of(job, plain, Trials(["pretrain_gpt.py", *emitted.arguments]))
        text = " ".join(f"'{word}'" for word in launch.arguments)
        (tmp_path / "trial.sh").write_text(f"python {text}")
        tried = read_script(tmp_path / "trial.sh", devices=job.devices, model=job.model)
        assert as_flags_state_it(job, tried.layout) == as_flags_state_it(job, plain)


def test_a_trial_keeps_the_users_numerics():
    theirs = (
        "--fp8-format e4m3 --fp8-recipe blockwise --optimizer muon --moe-expert-capacity-factor 1.5 --lr 1"
    )
    stale = "--cuda-graph-impl local --recompute-modules mlp moe --delay-wgrad-compute"
    job, trials = llama_job("mixtral-8x7b"), Trials(["pretrain_gpt.py", *stale.split(), *theirs.split()])
    words = " ".join(launch_of(job, Layout(dp=64, dtype="fp8"), trials).arguments)
    assert words.startswith(f"pretrain_gpt.py {theirs} --tensor-model")
    assert "hybrid" not in words
    assert "fp8" not in " ".join(launch_of(job, Layout(dp=64), trials).arguments)


def test_a_trial_gets_ratios_texts_and_open_values():
    layout = Layout(dp=64, token_drop=True, capacity_factor=1.25, cuda_graphs="attn moe")
    trials = Trials(
        ["train.py", "{capacity_factor}", "{cuda_graphs}", "<{fp8_recipe}>", "{etp}", "{token_drop}"]
    )
    launch = launch_of(llama_job("mixtral-8x7b"), layout, trials)
    assert launch.arguments[1:] == ["1.25", "attn moe", "<>", "0", "1"]
    assert launch.environment["HF_AUTOSETTINGS_SCHEDULE"] == ""


def test_changes_are_quoted_and_name_the_environment():
    old = Layout(pp=2, dp=32, pipeline_layout="Et*17|t*15L")
    new = replace(old, pipeline_layout="Et*18|t*14L", cuda_graphs="attn mlp")
    assert flag_changes(adapter_named("megatron"), llama_job("llama-3.1-8b"), old, new) == [
        "change --pipeline-model-parallel-layout 'Et*17|t*15L' to 'Et*18|t*14L'",
        "add --cuda-graph-impl transformer_engine",
        "add --cuda-graph-modules attn mlp",
        "export NCCL_GRAPH_REGISTER=0",
    ]


@pytest.mark.parametrize(
    ("layout", "flags", "note"),
    [
        (Layout(dp=64, ep=8, moe_dispatcher="deepep"), "backend deepep", "--moe-dispatcher alltoall"),
        (Layout(dp=16, pp=4, schedule="zb-1p"), "pending-backward 4", "sail-sg's"),
        (Layout(dp=16, pp=4, schedule="zb-2p"), "backward 8 --enable-optimizer-post-validation", "sail-sg's"),
        (
            Layout(dp=16, pp=4, vpp=2, schedule="zb-v"),
            "size 4 --enable-zero-bubble --zero-bubble-v",
            "sail-sg's",
        ),
        (Layout(dp=64, fused_loss="ce-in-place"), "--cross-entropy-fusion-impl te", "0.19 refuses"),
        (Layout(dp=64, balanced_routing=True), "--moe-router-force-load-balancing", "for benchmarks"),
    ],
)
def test_what_an_option_needs_is_noted(layout, flags, note):
    emitted = emit(llama_job("mixtral-8x7b"), layout)
    assert flags in " ".join(emitted.arguments)
    assert note in " ".join(emitted.notes)


def test_torchtitan_deals_out_the_planned_chunks():
    for job, layout in plans("torchtitan", 12):
        if layout.pp > 1:
            stated = layout_command(job, layout).config["parallelism"]
            size = stated["pipeline_parallel_layers_per_stage"]
            first, last = (stated[f"pipeline_parallel_{end}_stage_less_layers"] for end in ("first", "last"))
            count, left = divmod(job.model.layers + first + last, size)
            assert (count, left) == (layout.pp * layout.vpp, 0)
            assert [size - first, *[size] * (count - 2), size - last] == planned_chunks(job.model, layout)


def test_mindspeed_fills_a_v_with_empty_layers():
    job = llama_job("deepseek-v3", framework="mindspeed", device="ascend-910b3")
    layout = Layout(pp=8, dp=8, ep=8, vpp=2, dp_overlap=False, ep_overlap=True)
    words = " ".join(
        emit(job, replace(layout, schedule="dualpipev", pipeline_layout="Et*3|(t*4|)*14t*2L")).arguments
    )
    for flags in (
        "--num-layers 64",
        "--noop-layers 3,62,63",
        "--first-k-dense-replace 3",
        "--moe-fb-overlap",
    ):
        assert flags in words
    assert "virtual" not in words


@pytest.mark.parametrize("framework", adapter_names())
@pytest.mark.parametrize("kinds", [["mamba"] * 4, ["mamba", "mlp"] * 2, ["attention"] * 4])
def test_a_model_without_attention_or_an_mlp_is_emitted_or_refused(framework, kinds):
    config = {
        **TINY,
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "mamba_num_heads": 8,
        "n_groups": 2,
        "ssm_state_size": 16,
    }
    job = Job(config, device=H100, devices=1, global_batch=1, seq_len=128, framework=framework)
    if framework in ("deepspeed", "fsdp") or (framework == "megatron" and "mamba" in kinds):
        assert ("accelerate" if framework == "fsdp" else "hf-spawn") in emit(job, Layout()).command
    else:
        with pytest.raises(InputError, match="its sizes" if framework == "torchtitan" else "single block"):
            emit(job, Layout())
