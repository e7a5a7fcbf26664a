"""What `--emit megatron` prints, as a shell runs it and as Megatron-LM's own parser takes it."""

import copy
import json
import math
import os
import random
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from hf_autosettings import InputError, Job, Layout, Trials, emit, load_model, read_script, search
from hf_autosettings._frameworks.advice import limits_of
from hf_autosettings._frameworks.megatron.script_edits import script_changes
from hf_autosettings._frameworks.megatron.setting_flags import mlp_of
from hf_autosettings._frameworks.registry import adapter_named
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.linear_attention import GatedDeltaNet
from hf_autosettings._model.blocks.mamba import Mamba
from hf_autosettings._model.load import built_in_configs
from hf_autosettings._search.results import throughput
from hf_autosettings._spec.layout import LAYOUT_COLUMNS, kept_choices
from hf_autosettings._spec.pipeline_layout import read_chunks, write_chunks
from hf_autosettings._trials.command import launch_of
from megatron_plans import applied, as_flags_state_it, blocks_of, flags_in, random_plan
from plan_kit import EXPRESSIBLE, H100, as_a_script_states_it, cli, layout_command, llama_job, stage_layers

WHEEL = os.environ.get("HF_TEST_MEGATRON")
needs_parser = pytest.mark.skipif(
    not WHEEL, reason="HF_TEST_MEGATRON names no unpacked megatron-core wheel: run `nox -s tests`"
)
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
VARIABLES = (QUEUES, "NCCL_GRAPH_REGISTER", "NVTE_CPU_OFFLOAD_V1", "PYTORCH_CUDA_ALLOC_CONF")
README_JOB = ["--device", H100, "--devices", 64, "--global-batch", 512, "--seq-len", 8192]
CONFIGS = built_in_configs()
BIASED_EXPERTS = {**CONFIGS["mixtral-8x7b"], "attention_bias": True, "mlp_bias": True, "router_bias": True}
MODELS = [
    *EXPRESSIBLE,
    BIASED_EXPERTS,
    {**CONFIGS["mixtral-8x7b"], "num_experts_per_tok": 1, "norm_topk_prob": False, "qkv_bias": True},
    {**CONFIGS["deepseek-v2"], "topk_method": "greedy"},
    {**CONFIGS["qwen3-30b-a3b"], "model_type": "qwen2_moe", "shared_expert_intermediate_size": 4096},
]


def launched(command, queues=""):
    """What a rank would start with, from a shell in which the queues were set to `queues`."""
    printed = " ".join(f'"${name}"' for name in VARIABLES)
    script = f'function hf-spawn {{ printf "%s\\n" {printed} "$@"; }}\n{command}'
    shell = {**os.environ, QUEUES: queues, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    lines = subprocess.check_output(["bash", "-c", script], env=shell, text=True).splitlines()
    environment, words = dict(zip(VARIABLES, lines, strict=False)), lines[len(VARIABLES) :]
    at = next(at for at, word in enumerate(words) if word.endswith(".py"))
    launcher = dict(zip(words[:at:2], words[1:at:2], strict=True))
    ranks = int(launcher.get("--nnodes", 1)) * int(launcher["--nproc-per-node"])
    return {"words": words[at:], "environment": {**environment, "WORLD_SIZE": str(ranks), "RANK": "0"}}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """One process judges for all tests, since importing Megatron is slow."""
    command = [sys.executable, Path(__file__).parents[1] / "megatron_judge.py", WHEEL]
    errors = tmp_path_factory.mktemp("judge") / "stderr"
    manual = (Path(__file__).parents[4] / "docs/reference/flags.md").read_text()

    def judged(launches):
        print(json.dumps(launches), file=judge.stdin, flush=True)
        line = judge.stdout.readline()
        assert line, errors.read_text()
        answer = json.loads(line)
        assert f"`megatron-core` {answer['version'].partition('+')[0]}" in manual
        return answer["verdicts"]

    with (
        errors.open("w") as stderr,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as judge,
    ):
        yield judged


def understood_options(job, verdict):
    args, sharding = verdict["args"], verdict["data_parallel"]
    copies, dispatcher = sharding["num_distributed_optimizer_instances"], args["moe_token_dispatcher_type"]
    graphs = {"transformer_engine": " ".join(args["cuda_graph_modules"]) or "on"}
    attention, mlp = job.model.stack.find(Attention), mlp_of(job.model)
    unfused = {
        "grad_accumulation": not args["gradient_accumulation_fusion"],
        "softmax": not args["masked_softmax_fusion"],
        "glu": not args["bias_swiglu_fusion"]
        if args["swiglu"]
        else mlp.bias and not args["bias_gelu_fusion"],
        "rope": attention.rotary
        and not args["apply_rope_fusion"]
        and args["experimental_attention_variant"] != "dsa",
        "moe_permute": args["num_experts"] and not args["moe_permute_fusion"],
        "grouped_gemm": args["num_experts"] and not args["moe_grouped_gemm"],
        "param_gather_overlap": sharding["overlap_grad_reduce"]
        and is_sharded(verdict)
        and not sharding["overlap_param_gather"],
    }
    small_moments = args["exp_avg_dtype"] == args["exp_avg_sq_dtype"] == "torch.bfloat16"
    options = {
        "pipeline_layout": write_chunks(verdict["chunks"], args["mtp_num_layers"] or 0)
        if verdict["chunks"][1:]
        else None,
        "recompute_modules": " ".join(args["recompute_modules"] or ()),
        "offload_layers": f"modules: {' '.join(args['offload_modules'])}"
        if args["fine_grained_activation_offloading"]
        else args["cpu_offloading_num_layers"],
        "offload_optimizer": args["optimizer_cpu_offload"],
        "zero_group": args["data_parallel_size"] * args["context_parallel_size"] // copies
        if copies > 1
        else None,
        "cuda_graphs": graphs.get(args["cuda_graph_impl"], args["cuda_graph_impl"]),
        "kernels_off": " ".join(word for word, is_off in unfused.items() if is_off),
        "fp8_recipe": args["fp4_recipe"] if args["fp4"] else args["fp8"] and args["fp8_recipe"],
        "fp8_weights": sharding["fp8_param_gather"],
        "optimizer": "adam-bf16-moments" if small_moments else args["optimizer"],
        "mtp_layers": args["mtp_num_layers"] or 0,
        "fused_loss": "ce" if args["cross_entropy_loss_fusion"] else "none",
    }
    if args["num_experts"]:
        options |= {
            "etp": args["expert_tensor_parallel_size"],
            "moe_dispatcher": args["moe_flex_dispatcher_backend"] if dispatcher == "flex" else dispatcher,
            "ep_overlap": args["overlap_moe_expert_parallel_comm"],
            "balanced_routing": args["moe_router_force_load_balancing"],
            "token_drop": args["moe_pad_expert_input_to_capacity"],
            "capacity_factor": args["moe_expert_capacity_factor"] or 1,
        }
    return options


def is_sharded(verdict):
    return (
        verdict["data_parallel"]["use_distributed_optimizer"]
        or verdict["args"]["use_layer_wise_distributed_optimizer"]
    )


def understood_layout(job, verdict):
    """The layout that Megatron would run."""
    args, sharding = verdict["args"], verdict["data_parallel"]
    zero, wide = int(is_sharded(verdict)), sharding["grad_reduce_in_fp32"]
    if sharding["use_megatron_fsdp"]:
        zero = {"optim_grads": 2, "optim_grads_params": 3}[sharding["data_parallel_sharding_strategy"]]
        wide = sharding["megatron_fsdp_main_grads_dtype"] == "torch.float32"
    weights = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}[args["params_dtype"]]
    assert sharding["overlap_param_gather"] <= (sharding["overlap_grad_reduce"] and zero > 0)
    return Layout(
        tp=args["tensor_model_parallel_size"],
        pp=args["pipeline_model_parallel_size"],
        dp=args["data_parallel_size"],
        cp=args["context_parallel_size"],
        ep=args["expert_model_parallel_size"],
        vpp=args["virtual_pipeline_model_parallel_size"] or 1,
        zero=zero,
        micro_batch=args["micro_batch_size"],
        sequence_parallel=args["sequence_parallel"],
        recompute=args["recompute_granularity"] or "none",
        recompute_layers=args["recompute_num_layers"] if args["recompute_method"] == "block" else None,
        attention={"auto": "flash", "unfused": "unfused"}[args["attention_backend"]],
        dtype="fp4" if args["fp4"] else "fp8" if args["fp8"] else weights,
        grad_dtype="fp32" if wide else weights,
        tp_overlap=args["tp_comm_overlap"],
        dp_overlap=sharding["overlap_grad_reduce"],
        cp_mode={"p2p": "ring", "a2a": "all_to_all"}[args["cp_comm_type"][0]],
        **understood_options(job, verdict),
    )


def decoder_layers(job, layout):
    """On each stage, by the cost model."""
    stated = layout.pipeline_layout and write_chunks(read_chunks(layout.pipeline_layout).layers)
    return stage_layers(job, replace(layout, mtp_layers=0, pipeline_layout=stated))


def check(job, layout, verdict):
    assert "refusal" not in verdict, f"{job.model.name}, {layout!r}: {verdict['refusal']}"
    usual_recipe = {"fp8": "delayed", "fp4": "nvfp4"}.get(layout.dtype)
    planned = as_flags_state_it(job, replace(layout, fp8_recipe=layout.fp8_recipe or usual_recipe))
    understood = understood_layout(job, verdict)
    # Only the spelling is evened out. Nothing that Megatron understood may be dropped with it.
    assert (
        replace(
            understood,
            etp=None if understood.etp == layout.tp else understood.etp,
            recompute_modules=None
            if understood.recompute_modules == "core_attn"
            else understood.recompute_modules,
        )
        == planned
    )
    assert [sum(verdict["chunks"][at :: layout.pp]) for at in range(layout.pp)] == decoder_layers(job, layout)
    args, model = verdict["args"], job.model
    window = max(each.window for each in model.stack.in_layers(Attention) if each)
    sparse = list(map(bool, model.stack.in_layers(Experts)))
    expected = {
        "global_batch_size": job.global_batch,
        "seq_length": job.seq_len,
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.mlp.ffn,
        "num_attention_heads": model.attention.heads,
        "vocab_size": model.needs(Embedding).vocab,
        "untie_embeddings_and_output_weights": not model.needs(Embedding).tied,
        "window_size": [window - 1, 0] if window else None,
        "multi_latent_attention": model.stack.find(LatentAttention) is not None,
        "expert_tensor_parallel_size": layout.etp or layout.tp,
        "attention_output_gate": model.attention.gate > 1,
        "softmax_type": "learnable" if model.attention.sinks else "vanilla",
    }
    if experts := model.experts:
        expected |= {
            "num_experts": experts.count,
            "moe_latent_size": experts.latent or None,
            "moe_router_topk": experts.active,
            "moe_ffn_hidden_size": experts.ffn,
            "moe_layer_freq": 1 if all(sparse) else sparse,
            "add_bias_linear": model.mlp.bias,
            "bias_dropout_fusion": not model.mlp.bias,
        }
    if mamba := model.stack.find(Mamba):
        expected |= {"mamba_num_heads": mamba.heads, "mamba_num_groups": mamba.groups}
        symbols = args["hybrid_layer_pattern"].partition("/")[0].replace("|", "")
        assert [symbol == "M" for symbol in symbols] == list(map(bool, model.stack.in_layers(Mamba)))
    if model.stack.find(GatedDeltaNet):
        period = args["linear_attention_freq"]
        linear = [(at + 1) % period != 0 for at in range(model.layers)]
        assert linear == list(map(bool, model.stack.in_layers(GatedDeltaNet)))
    assert {name: args[name] for name in expected} == expected
    assert (
        args["num_query_groups"] if args["group_query_attention"] else model.attention.heads
    ) == model.attention.kv_heads


@pytest.fixture(scope="module")
def plans():
    """Without the zero-bubble schedules, which are a fork's, and the loss that this release refuses."""
    rng = random.Random(int(os.environ.get("HF_TEST_SEED", 0)))
    return [
        random_plan(
            source,
            rng,
            never=lambda layout: "zb" in str(layout.schedule) or layout.fused_loss == "ce-in-place",
        )
        for source in MODELS
        for _ in range(9 if load_model(source).experts else 3)
    ]


@pytest.fixture(scope="module")
def commands(plans):
    return [emit(*plan) for plan in plans]


def test_the_sweep_varies_every_dimension(plans, commands):
    layouts = [asdict(layout) for _, layout in plans]
    fixed = [name for name in LAYOUT_COLUMNS if len({each[name] for each in layouts}) == 1]
    assert fixed == [
        "fused_norm",
        "reuse_fp32_param",
        "compile",
        "layers_impl",
        "lora_rank",
        *("stack", "lora_targets", "quantization", "options", "sync_each_batch"),
    ]  # Megatron has none of these.
    words = {word for emitted in commands for word in emitted.arguments}
    assert words >= {
        "optim_grads",
        "optim_grads_params",
        "--account-for-embedding-in-pipeline-split",
        "--account-for-loss-in-pipeline-split",
        "--num-virtual-stages-per-pipeline-rank",
        "--num-layers-per-virtual-pipeline-stage",
    }


@needs_parser
def test_megatron_takes_every_layout_as_it_was_planned(judged, plans, commands):
    # A value left over in the shell must not matter.
    launches = [launched(each.command, ["", "1", "32"][at % 3]) for at, each in enumerate(commands)]
    for (job, layout), verdict in zip(plans, judged(launches), strict=True):
        check(job, layout, verdict)


def test_every_command_reads_back_as_its_plan(plans, commands, tmp_path):
    for (job, layout), emitted in zip(plans, commands, strict=True):
        (tmp_path / "launch.sh").write_text(emitted.command)
        setup = read_script(tmp_path / "launch.sh")
        assert as_flags_state_it(job, setup.layout) == as_flags_state_it(job, layout)
        assert (setup.devices, setup.notes) == (job.devices, ())
        if not (
            job.model.experts and job.model.experts.router_bias
        ):  # The reader leaves its few weights out.
            assert blocks_of(setup.model) == blocks_of(as_a_script_states_it(job))
        # A command for the script's model computes what the script does.
        again = emit(replace(job, model=setup.model), layout)
        assert flags_in(again.arguments) == flags_in(emitted.arguments)


@needs_parser
def test_megatron_takes_the_top_picks_for_every_built_in_model(judged):
    picks = []
    for name in EXPRESSIBLE:
        devices = max(8, 2 ** math.ceil(math.log2(load_model(name).parameters / 1e9)))
        job = Job(name, device=H100, devices=devices, global_batch=2 * devices, seq_len=4096)
        for dtype in ("bf16", "fp8"):
            picks += [(job, each.layout) for each in search(job, top=1, dtype=dtype).layouts]
    assert len(picks) == 2 * len(EXPRESSIBLE)
    for pick, verdict in zip(picks, judged([launched(emit(*pick).command) for pick in picks]), strict=True):
        check(*pick, verdict)


@needs_parser
def test_tflops_are_what_megatron_would_log(judged, plans, commands):
    verdicts, wrong = judged([launched(each.command) for each in commands]), {}
    for (job, layout), verdict in zip(plans, verdicts, strict=True):
        assert "refusal" not in verdict, (job.model.name, layout)
        logged = verdict["flops"] / (2.0 * job.devices * 1e12)
        if abs((ratio := throughput(job, layout, 2.0)["tflops_per_device"] / logged) - 1) > 1e-3:
            wrong[job.model.name, layout.mtp_layers] = ratio
    assert wrong == {}


@needs_parser
def test_megatron_takes_what_the_command_line_prints(judged):
    searches = [
        ["llama-3.1-70b"],
        ["llama-3.1-70b", "--zero", 3],
        ["mixtral-8x7b"],
        ["qwen3-30b-a3b", "--zero", 2],
        ["gpt-oss-20b", "--tp", 2],  # Its experts have biases, so they need etp 1.
    ]
    words = [["search", *README_JOB, "--emit", "megatron", "--model", *each] for each in searches]
    verdicts = judged([launched(cli(*each).out) for each in words])
    for (model, *_), each, verdict in zip(searches, words, verdicts, strict=True):
        best = cli(*each, "--json").json["layouts"][0]
        check(llama_job(model), Layout(**{name: best[name] for name in LAYOUT_COLUMNS}), verdict)


@needs_parser
def test_the_judge_refuses_what_megatron_refuses(judged):
    split = emit(llama_job(), Layout(tp=8, dp=8, zero=1)).command
    sharded = emit(llama_job(), Layout(dp=64, zero=3)).command
    biased = emit(llama_job(BIASED_EXPERTS), Layout(dp=64)).command
    spoilt = {
        "cross entropy loss fusion is disabled": split.replace("native", "te"),
        f"{QUEUES} to 1": split.replace("export", "#"),
        "unrecognized arguments: --swish": f"{split} --swish",
        "requires the `fsdp_dtensor`": sharded.replace("fsdp_dtensor", "torch_dist"),
        f"FSDP requires {QUEUES}": sharded.replace(f"{QUEUES}=8", f"{QUEUES}=1"),
        "Bias in Moe": f"export {QUEUES}=1\n{biased} --tensor-model-parallel-size 2 --sequence-parallel",
    }
    for reason, verdict in zip(spoilt, judged([launched(each) for each in spoilt.values()]), strict=True):
        assert reason in verdict.get("refusal", "")


@needs_parser
def test_a_trial_moves_a_command_into_and_out_of_fsdp(judged, monkeypatch):
    monkeypatch.delenv(QUEUES, raising=False)
    job, layouts = llama_job(), [Layout(tp=8, dp=8, zero=1), Layout(dp=64, zero=3)]
    launches = []
    for old, new in zip(reversed(layouts), layouts, strict=True):
        launch = launch_of(job, new, Trials(["pretrain_gpt.py", *emit(job, old).arguments]))
        launches.append(
            {"words": launch.arguments, "environment": {**launch.environment, "WORLD_SIZE": "64"}}
        )
    for layout, verdict in zip(layouts, judged(launches), strict=True):
        check(job, layout, verdict)


@needs_parser
def test_megatron_takes_a_script_after_the_advice_on_it(judged, plans, commands):
    advised, launches = [], []
    for (job, layout), emitted in list(zip(plans, commands, strict=True))[::6]:
        flags = flags_in(emitted.arguments)
        setup = Setup(job.model, job.global_batch, job.seq_len, job.devices, None, job.framework, layout)
        pins = kept_choices(layout) | limits_of(setup, job, flags)[0]
        for best in search(job, top=1, **pins).layouts:
            words, exports = applied(
                flags, script_changes(adapter_named(job.framework), flags, job, layout, best.layout)
            )
            launch = launched(emitted.command)
            advised.append((job, best.layout))
            launches.append({"words": ["train.py", *words], "environment": launch["environment"] | exports})
    assert len(advised) >= 20
    for plan, verdict in zip(advised, judged(launches), strict=True):
        check(*plan, verdict)


@pytest.mark.parametrize(
    ("model", "layout", "reason"),
    [
        ("llama-3.1-8b", Layout(dp=64, grad_dtype="fp16"), "gradients in fp32 or"),
        ("llama-3.1-8b", Layout(dp=64, dtype="fp16", grad_dtype="bf16"), "gradients in fp32 or"),
        (BIASED_EXPERTS, Layout(tp=2, dp=32, sequence_parallel=True, etp=2), "biases only with etp 1"),
        ({**BIASED_EXPERTS, "n_shared_experts": 1}, Layout(dp=64), "no shared expert with biases"),
    ],
)
def test_what_megatron_cannot_run_is_neither_offered_nor_emitted(model, layout, reason):
    with pytest.raises(InputError, match=reason):
        emit(llama_job(model), layout)
    with pytest.raises(InputError, match=reason):
        search(llama_job(model), **asdict(layout))


def test_mindspeed_gets_none_of_current_megatrons_flags():
    job = llama_job(BIASED_EXPERTS, framework="mindspeed", device="ascend-910b3")
    command = layout_command(job, Layout(dp=64, zero=1)).command
    assert not [word for word in ("fsdp", "cross-entropy", "no-bias-dropout") if word in command]


def names(text):
    """From each key of a config to Megatron's name for it, which follows a colon where it is another."""
    return {word.partition(":")[0]: word.rpartition(":")[2] for word in text.split()}


KEYS = names("""
    num_hidden_layers:num_layers hidden_size vocab_size num_attention_heads num_key_value_heads:num_query_groups
    rms_norm_eps:layernorm_epsilon layer_norm_epsilon:layernorm_epsilon initializer_range:init_method_std
    attention_dropout rope_theta:rotary_base partial_rotary_factor:rotary_percent factor:rotary_scaling_factor
    mscale mscale_all_dim beta_fast beta_slow q_lora_rank kv_lora_rank v_head_dim qk_nope_head_dim:qk_head_dim
    qk_rope_head_dim:qk_pos_emb_head_dim index_n_heads:dsa_indexer_n_heads index_head_dim:dsa_indexer_head_dim
    index_topk:dsa_indexer_topk linear_num_key_heads linear_num_value_heads linear_conv_kernel_dim
    linear_key_head_dim linear_value_head_dim mamba_num_heads mamba_head_dim n_groups:mamba_num_groups
    ssm_state_size:mamba_state_dim state_size:mamba_state_dim
""")
ROUTER_KEYS = names("""
    num_experts:num_moe_experts n_routed_experts:num_moe_experts num_experts_per_tok:moe_router_topk
    moe_intermediate_size:moe_ffn_hidden_size n_group:moe_router_num_groups topk_group:moe_router_group_topk
    routed_scaling_factor:moe_router_topk_scaling_factor router_aux_loss_coef:moe_aux_loss_coeff
""")
# These need Transformer Engine or Mamba's kernels to be built, so their logits cannot be compared on a CPU.
OTHER_FAMILIES = [
    *(CONFIGS[name] for name in ("deepseek-v3.2", "qwen3-next-80b-a3b", "qwen3.5-9b", "qwen3.5-35b-a3b")),
    *(CONFIGS[name] for name in ("nemotron-h-8b", "nemotron-3-super-120b-a12b")),
    {**CONFIGS["kimi-k2"], "rope_scaling": CONFIGS["deepseek-v3"]["rope_scaling"]},
    {"model_type": "mamba2", "num_hidden_layers": 4, "hidden_size": 512, "num_heads": 16, "vocab_size": 1024}
    | {"head_dim": 64, "state_size": 64, "n_groups": 4},
]


@needs_parser
@pytest.mark.parametrize("source", OTHER_FAMILIES, ids=lambda source: source["model_type"])
def test_megatrons_parsed_config_is_the_source_config_key_by_key(judged, source):
    family = source["model_type"].replace("kimi_k2", "deepseek_v3")  # It brings DeepSeek's code.
    values = copy.deepcopy({**source, "model_type": family})
    whole = pytest.importorskip("transformers").AutoConfig.for_model(**values).to_dict()
    whole |= whole.get("rope_parameters") or {}
    job = llama_job(source)
    (verdict,) = judged([launched(emit(job, Layout(dp=64)).command)])
    parsed = verdict["args"] | verdict["config"]
    keys = {
        key: name for key, name in (KEYS | (ROUTER_KEYS if job.model.experts else {})).items() if key in whole
    }
    assert len(keys) >= 7
    # Megatron leaves groups and factors of 1 unset.
    assert {key: 1 if parsed[name] is None else parsed[name] for key, name in keys.items()} == {
        key: whole[key] for key in keys
    }
    assert parsed["untie_embeddings_and_output_weights"] != whole["tie_word_embeddings"]
    assert parsed["layernorm_zero_centered_gamma"] == family.startswith("qwen3")
    assert parsed["normalization"] == "RMSNorm"
    if family != "mamba2":
        is_squared = whole.get("mlp_hidden_act") == "relu2"
        assert (parsed["activation_func"], parsed["gated_linear_unit"]) == (
            ("squared_relu", False) if is_squared else (whole["hidden_act"], True)
        )
    if job.model.experts:
        is_biased = not family.startswith("qwen3")
        router = [
            parsed[f"moe_router_{name}"] for name in ("score_function", "enable_expert_bias", "pre_softmax")
        ]
        assert router == ["sigmoid" if is_biased else "softmax", is_biased, False]
