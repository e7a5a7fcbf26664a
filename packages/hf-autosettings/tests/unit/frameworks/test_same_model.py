"""A command trains the config's model, or there is none."""

import json
import shlex
import subprocess

import pytest

from hf_autosettings import InputError, Job, Layout, emit, explain, read_script
from hf_autosettings._model.load import built_in_configs
from megatron_plans import flags_in
from plan_kit import TINY, cli

GEMMA = {**TINY, "model_type": "gemma", "hidden_act": "gelu"}
EXPERTS = {**TINY, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
DEEPSEEK = {**built_in_configs()["deepseek-v3"], "num_hidden_layers": 4}
SCRIPT = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 64 --num-attention-heads 4 --bf16 "
    "--seq-length 128 --micro-batch-size 1 --vocab-size 256 --position-embedding-type rope"
)


def command(model, framework="megatron", **values):
    job = Job(model, device="h100", devices=8, global_batch=8, seq_len=4096, framework=framework)
    return emit(job, Layout(dp=8, **values))


@pytest.mark.parametrize(
    ("model", "framework", "flags"),
    [
        (
            DEEPSEEK,
            "megatron",
            "--moe-router-score-function sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-num-groups 8 "
            "--moe-router-group-topk 4 --moe-router-enable-expert-bias --rotary-scaling-factor 40.0",
        ),
        (
            {**DEEPSEEK, "aux_loss_alpha": 0.001},
            "mindspeed",
            "--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.001 --rope-scaling-type yarn "
            "--rope-scaling-mscale-all-dim 1.0 --first-k-dense-replace 3",
        ),
        (
            {**EXPERTS, "model_type": "qwen3_moe", "num_experts": 64, "norm_topk_prob": False},
            "megatron",
            "--moe-router-pre-softmax --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.001",
        ),
        (GEMMA, "mindspeed", "--gelu-tanh --add-rmsnorm-offset --embedding-multiplier-scale 8.0"),
        (
            "llama-3.2-1b",
            "mindspeed",
            "--rope-scaling-type llama3 --rope-scaling-factor 32.0 --rotary-base 500000",
        ),
        (
            "qwen3-8b",
            "mindspeed",
            "--qk-layernorm --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec",
        ),
        ("qwen3-8b", "megatron", "--padded-vocab-size 151936"),  # Its tokenizer has 151,669 tokens.
        (
            {**TINY, "model_type": "starcoder2", "rope_theta": 999999.4420358813},
            "megatron",
            "--rotary-base 999999",
        ),
        ("llama-3.1-8b", "torchtitan", "--model.name llama3 --model.flavor 8B"),
    ],
)
def test_a_command_states_what_the_config_does(model, framework, flags):
    stated = flags_in(command(model, framework).arguments)
    assert stated.items() >= flags_in(flags.split()).items()
    assert model is not GEMMA or not stated.keys() & {"swiglu", "use-fused-swiglu"}


@pytest.mark.parametrize(
    ("model", "framework", "missing"),
    [
        (GEMMA, "megatron", "gated MLP with the activation gelu_tanh; a multiplier of 8 on the embedding"),
        ("gemma-2-9b", "mindspeed", "attn_logit_softcapping 50"),
        ("mpt-7b", "megatron", "ALiBi"),
        ({**TINY, "position_embedding_type": "alibi"}, "megatron", "position_embedding_type alibi"),
        ({**TINY, "clip_qkv": 8.0}, "megatron", "clip_qkv 8.0"),
        (
            {**TINY, "model_type": "granite", "residual_multiplier": 0.22},
            "mindspeed",
            "residual_multiplier 0.22",
        ),
        ({**TINY, "model_type": "olmo2"}, "megatron", "the code of model_type 'olmo2'"),
        (
            {**TINY, "rope_scaling": {"type": "longrope", "long_factor": [1]}},
            "megatron",
            "rotary scaling longrope",
        ),
        (
            {**TINY, "rope_scaling": {"type": "linear", "factor": 2, "other": 1}},
            "megatron",
            "linear with other",
        ),
        ({**TINY, "rope_scaling": {"type": "linear", "factor": 2}}, "mindspeed", "scaling linear by 2"),
        ({**TINY, "model_type": "nemotron"}, "mindspeed", "adds 1 to its weights"),
        ({**TINY, "sliding_window": 64}, "megatron", "a sliding_window"),
        ({**TINY, "partial_rotary_factor": 0.5}, "megatron", "a partial_rotary_factor"),
        ({**TINY, "rope_theta": 1000.5}, "megatron", "no whole number"),
        ({**DEEPSEEK, "q_lora_rank": None}, "megatron", "queries have no rank"),
        ("llama-3.2-1b", "megatron", "scales by 8, whatever"),
        ("kimi-k2", "megatron", "ramped by 1 and 1"),
        ("deepseek-v2", "megatron", "ranked by their best one"),
        ("gpt-neox-20b", "megatron", "use_parallel_residual"),
        ("llava-1.5-7b", "megatron", "a vision encoder"),
        ("gpt-oss-20b", "mindspeed", "attention sinks"),
        ("mixtral-8x7b", "torchtitan", "none of its flavors"),
        ("qwen3-235b-a22b", "torchtitan", "rope_theta 1000000, not 5000000"),
    ],
)
def test_what_no_flag_states_is_refused_by_name(model, framework, missing):
    with pytest.raises(InputError, match=missing):
        command(model, framework)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_lora_gets_no_command_that_trains_every_weight(framework):
    job = [
        "--model",
        "llama-3.1-8b",
        "--device",
        "h100",
        "--devices",
        8,
        "--global-batch",
        8,
        "--seq-len",
        4096,
    ]
    result = cli("search", *job, "--lora-rank", 8, "--emit", framework)
    assert (result.status, result.out, "LoRA" in result.err) == (2, "", True)


def test_under_deepspeed_the_command_writes_pefts_settings(tmp_path):
    emitted = command("gemma-2-9b", "deepspeed", lora_rank=8, zero=2, grad_dtype="bf16")
    subprocess.run(["bash", "-c", f"function hf-spawn {{ :; }}\n{emitted.command}"], cwd=tmp_path, check=True)
    settings = json.loads((tmp_path / "lora_config.json").read_text())
    assert settings == emitted.peft
    config = pytest.importorskip("peft").LoraConfig(**settings)
    assert (config.r, config.target_modules) == (8, "all-linear")


def from_script(tmp_path, flags, framework):
    (tmp_path / "run.sh").write_text(f"{SCRIPT} {flags}")
    return flags_in(command(read_script(tmp_path / "run.sh").model, framework).arguments)


def test_a_scripts_model_keeps_the_scripts_own_arithmetic(tmp_path):
    flags = (
        "--squared-relu --norm-epsilon 1e-06 --rotary-base 500000 --hidden-dropout 0.05 --num-experts 4 "
        "--moe-router-load-balancing-type none --moe-router-score-function sigmoid --moe-aux-loss-coeff 0.01"
    )
    assert from_script(tmp_path, flags, "megatron").items() >= flags_in(flags.split()).items()


@pytest.mark.parametrize(
    ("flags", "framework", "missing"),
    [
        ("--gelu-tanh", "megatron", "--gelu-tanh"),
        ("--position-embedding-type alibi", "megatron", "alibi"),
        ("--quick-geglu", "mindspeed", "--quick-geglu"),
        ("--stage sft --is-instruction-dataset", "mindspeed", "--stage sft"),
        ("--rotary-base $BASE", "megatron", r"depends on \$BASE"),
    ],
)
def test_a_scripts_flag_that_cannot_be_kept_is_refused(tmp_path, flags, framework, missing):
    with pytest.raises(InputError, match=missing):
        from_script(tmp_path, flags, framework)


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("qwen3-8b", {"pp": 2}),
        ("gpt-oss-20b", {"pp": 2}),
        ("gpt-oss-20b", {"cp": 2, "cp_mode": "all_to_all"}),
        (DEEPSEEK, {"cp": 2}),
    ],
)
def test_torchtitan_gets_no_split_that_its_model_lacks(model, values):
    job = Job(model, device="h100", devices=8, global_batch=8, seq_len=4096, framework="torchtitan")
    problems = explain(job, Layout(dp=4, zero=3, **values)).problems
    assert any(f"needs {next(iter(values))} 1" in each for each in problems)


def emitted_for_script(tmp_path, flags, *options, program="pretrain_gpt.py"):
    (tmp_path / "run.sh").write_text(f"{SCRIPT.replace('pretrain_gpt.py', program)} {flags}")
    return cli("search", "--from-script", tmp_path / "run.sh", *options)


def words_run(command):
    shell = f"""function hf-spawn {{ printf '%s\\0' "$@"; }}\n{command}"""
    return subprocess.run(["bash", "-c", shell], capture_output=True, text=True, check=True).stdout.split(
        "\0"
    )


def test_a_scripts_command_keeps_every_flag_that_is_no_part_of_the_layout(tmp_path):
    own = [
        ["--stage", "sft"],
        ["--lora-alpha", "32"],
        ["--data-path", "0.5", "my data --a", "0.5", "b"],
        ["--enable-thinking", "false"],
        ["--moe-router-load-balancing-type", "none"],
        ["--my_own=1e-5"],
        ["--max-position-embeddings", "32768"],
    ]
    flags = f"--use-fused-rmsnorm {' '.join(map(shlex.join, own))} --save $OUT --tensor-model-parallel-size 4"
    options = ["--device", "910b3", "--emit", "mindspeed", "--tp", 2, "--seq-len", 256, "--global-batch", 16]
    result = emitted_for_script(tmp_path, flags, *options, program="tools/posttrain_gpt.py")
    words = words_run(result.out)
    changed = [["--tensor-model-parallel-size", "2"], ["--seq-length", "256"], ["--global-batch-size", "16"]]
    for run in (["8", "tools/posttrain_gpt.py"], *own, *changed):
        assert any(words[at : at + len(run)] == run for at in range(len(words))), run
    assert "--save" not in words
    assert "WARNING: Add --save" in result.err


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        ("--rotary-base $BASE", [], "depends on $BASE"),
        ("--stage sft", ["--model", "llama-3.1-8b"], "fine-tunes"),
    ],
)
def test_a_script_gets_no_command_for_another_job(tmp_path, flags, options, cause):
    result = emitted_for_script(tmp_path, flags, "--device", "h100", "--emit", "megatron", *options)
    assert (result.status, result.out, cause in result.err) == (2, "", True)
