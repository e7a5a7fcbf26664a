"""The files of the fine-tuning stacks: what is read from them, the edits that are advised, and what is emitted."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_autosettings import InputError, Job, emit, read_script, search
from plan_kit import H100, cli, seeded

yaml = pytest.importorskip("yaml")

LLAMA_FACTORY = "model_name_or_path: a/b\nstage: sft\ndo_train: true\nbf16: true\n"
SWIFT = "NPROC_PER_NODE=4 \\\nswift sft --model a/b --max_length 4096"
MEGATRON = "NPROC_PER_NODE=8 megatron sft --model a/b --max_length 4096"
AXOLOTL = "base_model: a/b\nsequence_len: 1024\n"
OWN = "tune.py --per_device_train_batch_size 2 --max_length 512 --bf16"


@pytest.fixture
def read(tmp_path):
    def read(text, name=None, **beside):
        path = tmp_path / (name or ("job.yaml" if re.match(r"\w+:", text) else "job.sh"))
        path.write_text(text)
        return read_script(path, **{"model": "qwen3-8b", "devices": 2, **beside})

    return read


def facts(setup):
    job = {name: getattr(setup, name) for name in ("framework", "devices", "global_batch", "seq_len")}
    return vars(setup.layout) | job


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            LLAMA_FACTORY,
            {"lora_rank": 8, "micro_batch": 8, "global_batch": 16, "seq_len": 2048, "recompute": "full"},
        ),
        (
            LLAMA_FACTORY + "quantization_bit: 4\nlora_target: q_proj,v_proj\noptim: paged_adamw_8bit",
            {"quantization": "nf4-dq", "lora_targets": "q v", "optimizer": "adamw-8bit-paged"},
        ),
        (
            LLAMA_FACTORY
            + "finetuning_type: full\nenable_liger_kernel: true\ndisable_gradient_checkpointing: true",
            {"lora_rank": None, "fused_loss": "linear-ce", "fused_norm": True, "recompute": "none"},
        ),
        (
            "model: a/b\ntrain_dataset: sft.yaml\ndist_config:\n  name: fsdp2\ncp_size: 2",
            {"zero": 3, "cp": 2, "dp": 1, "global_batch": 1, "lora_rank": None},
        ),
        (SWIFT, {"devices": 4, "lora_rank": 8, "global_batch": 16, "zero": 0, "recompute": "full"}),
        (
            SWIFT + " --tuner_type full --deepspeed zero3_offload --gradient_checkpointing false",
            {"framework": "deepspeed", "zero": 3, "offload_optimizer": True, "recompute": "none"},
        ),
        (
            "n=4\nNPROC_PER_NODE=$n swift sft --max_length 8 --gradient_accumulation_steps $(expr 32 / $n)",
            {"global_batch": 32},
        ),
        ("CUDA_VISIBLE_DEVICES=0,1,2 swift sft --max_length 8", {"devices": 3, "pp": 3, "dp": 1}),
        (SWIFT + " --sequence_parallel_size 2 --gradient_accumulation_steps 3", {"cp": 2, "global_batch": 6}),
        (MEGATRON, {"zero": 1, "recompute": "selective", "global_batch": 16, "lora_rank": None}),
        (
            MEGATRON + " --pipeline_model_parallel_size 2 --moe_grouped_gemm true --micro_batch_size 2",
            {"pp": 2, "micro_batch": 2},
        ),
        (
            MEGATRON + " --tensor_model_parallel_size 2 --sequence_parallel false",
            {"sequence_parallel": False},
        ),
        (
            MEGATRON + " --tuner_type lora --target_modules linear_qkv --recompute_granularity none",
            {"lora_rank": 8, "lora_targets": "q k v", "recompute": "none"},
        ),
        (
            "train --tensor-model-parallel-size 2 --sequence-parallel false --micro-batch-size 1 --seq-length 8",
            {"tp": 2, "sequence_parallel": False},
        ),
        (
            AXOLOTL + "adapter: lora\nlora_r: 8\nlora_target_modules: [self_attn.q_proj]",
            {"lora_targets": "q"},
        ),
        (AXOLOTL, {"micro_batch": 1, "recompute": "none", "lora_rank": None, "dtype": "bf16"}),
        (
            AXOLOTL + "adapter: qlora\nload_in_4bit: true\nlora_r: 32\nfsdp_config:\n  offload_params: true",
            {"quantization": "nf4-dq", "lora_rank": 32, "zero": 3, "options": "autocast offload-params"},
        ),
        (
            "trl sft --model_name_or_path a/b --use_peft",
            {"seq_len": 1024, "lora_rank": 16, "lora_targets": "q v", "recompute": "full", "dtype": "bf16"},
        ),
        (
            "torchrun --nproc_per_node 8 tune.py --per_device_train_batch_size 2 --model_max_length 512 "
            "--bf16 True --fsdp 'shard_grad_op auto_wrap' --gradient_checkpointing no",
            {"devices": 8, "global_batch": 16, "seq_len": 512, "zero": 2, "recompute": "none"},
        ),
    ],
)
def test_each_stack_is_read_with_its_own_defaults(read, text, expected):
    found = facts(read(text))
    assert {name: found[name] for name in expected} == expected


def test_configs_are_found_from_the_folder_that_a_repository_is_run_in(read, tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/ds.json").write_text(
        '{"train_batch_size": "auto", "zero_optimization": {"stage": 2}}'
    )
    (tmp_path / "examples/launch.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 4")
    assert read(LLAMA_FACTORY + "deepspeed: examples/ds.json", "examples/job.yaml").layout.zero == 2
    setup = read("accelerate launch --config_file examples/launch.yaml src/train.py examples/job.yaml")
    assert (setup.devices, setup.framework, setup.layout.stack) == (4, "deepspeed", "llama-factory")


@pytest.mark.parametrize(
    "text",
    [
        "python examples/run_dpo.py --per_device_train_batch_size 2 --max_length 512",
        "model_name_or_path: a/b\nmax_length: 512\nuse_peft: true\nbeta: 0.01",
        f"python {OWN} --num_generations 8",
    ],
)
def test_preferences_and_rewards_are_not_costed_as_supervised(read, text):
    with pytest.raises(InputError, match="only supervised"):
        read(text)


def test_a_supervised_job_that_looks_like_another_can_be_read(read):
    assert read(f"python dpo/support_{OWN} --beta 0.9", values={"beta": "none"}).seq_len == 512


@pytest.mark.parametrize("text", ["use_peft: true\nmax_length: null", "trl sft --max_length None"])
def test_trl_without_truncation_needs_a_length(read, text):
    with pytest.raises(InputError, match="Give --seq-len"):
        read(text)
    assert read(text, seq_len=9000).seq_len == 9000


@pytest.mark.parametrize(
    ("flags", "rank", "quantization"),
    [
        ("--use_peft_lora False", None, "none"),
        ("--full_finetune", None, "none"),
        ("--use_peft_lora True --use_4bit_quantization True --use_nested_quant True", 8, "nf4-dq"),
    ],
)
def test_the_switches_of_pefts_and_qloras_examples_are_read(read, flags, rank, quantization):
    layout = read(f"python {OWN} --lora_r 8 {flags}").layout
    assert (layout.lora_rank, layout.quantization) == (rank, quantization)


def test_checkpointing_only_some_layers_is_named(read):
    flag = SWIFT + " --gradient_checkpointing_kwargs "
    assert "every_n_layers" in " ".join(read(flag + """'{"every_n_layers": 4}'""").notes)
    assert not read(flag + """'{"use_reentrant": false, "every_n_layers": 1}'""").notes


def test_a_switch_is_turned_off_by_its_no_form(read):
    setup = read("trl sft --no_gradient_checkpointing")
    assert (setup.layout.recompute, setup.notes) == ("none", ())
    assert read(SWIFT + " --no-gradient-checkpointing").layout.recompute == "none"


def test_sharding_within_groups_is_read(read):
    setup = read(AXOLOTL + "fsdp: [full_shard]\ndp_shard_size: 2\ndp_replicate_size: 4", devices=8)
    assert (setup.layout.zero_group, setup.notes) == (2, ())
    job = Job("qwen3-8b", device=H100, devices=16, global_batch=128, seq_len=4096, framework="fsdp")
    best = search(job, zero=3, zero_group=8).layouts[0]
    setup = read(emit(job, best).command, seq_len=4096)
    assert (setup.layout, setup.notes) == (best.layout, ())


def test_the_visible_devices_are_those_of_each_node(read, tmp_path):
    (tmp_path / "sft.yaml").write_text(LLAMA_FACTORY)
    setup = read("CUDA_VISIBLE_DEVICES=0,1,2,3 NNODES=2 llamafactory-cli train sft.yaml", devices=None)
    assert (setup.devices, setup.global_batch) == (8, 64)


def test_swifts_older_names_for_full_training_are_read(read):
    assert read(SWIFT + " --sft_type full").layout.lora_rank is None


def test_a_quantisation_that_the_models_config_lacks_is_named(read):
    assert "gptq" in " ".join(read(SWIFT + " --quant_method gptq --quant_bits 4").notes)


@pytest.mark.parametrize("flag", ["--config ", "--config="])
def test_a_programs_config_may_follow_a_flag(read, tmp_path, flag):
    (tmp_path / "recipe.yaml").write_text("model_name_or_path: a/b\nmax_length: 700")
    setup = read(f"accelerate launch --num_processes 4 src/sft.py {flag}recipe.yaml")
    assert (setup.devices, setup.seq_len) == (4, 700)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trl sft --accelerate_config zero3 --num_processes 4", ("deepspeed", 3, 4)),
        ("model_name_or_path: a/b\naccelerate_config: fsdp2", ("fsdp", 3, 8)),
        ("trl sft --accelerate_config launch.yaml", ("fsdp", 3, 6)),
        ("trl sft --nproc_per_node 3", ("fsdp", 0, 3)),
    ],
)
def test_what_trl_hands_to_its_launcher_is_read(read, tmp_path, text, expected):
    (tmp_path / "launch.yaml").write_text("distributed_type: FSDP\nnum_processes: 6")
    setup = read(text, devices=None)
    assert (setup.framework, setup.layout.zero, setup.devices, setup.notes) == (*expected, ())


@pytest.mark.parametrize("line", ["gradient_checkpointing: unsloth", "activation_offloading: legacy"])
def test_axolotls_other_words_for_offloading_are_read(read, line):
    layout = read(AXOLOTL + line).layout
    assert layout.recompute == "full" and "offload-activations" in layout.options


def test_axolotl_is_not_advised_to_offload_without_checkpointing(read):
    assert read(AXOLOTL + "gradient_checkpointing: offload").editing.limits["recompute"] == ["full"]


def test_recompute_is_tried_where_it_saves_offloading():
    job = Job("qwen3-8b", device=H100, devices=2, global_batch=16, seq_len=4096, framework="fsdp")
    pins = {"lora_rank": 8, "options": "offload-activations"}
    assert (
        search(job, **pins).layouts[0].step_time_s
        == search(job, recompute="full", **pins).layouts[0].step_time_s
    )


@pytest.mark.parametrize("framework", ["fsdp", "deepspeed"])
def test_emitted_adapters_read_back(read, framework):
    job = Job("qwen3-8b", device=H100, devices=8, global_batch=16, seq_len=2048, framework=framework)
    best = search(job, zero=3, lora_rank=16, lora_targets="q v", options="lora-dropout").layouts[0]
    setup = read(emit(job, best).command, seq_len=2048)
    assert setup.layout == best.layout and "--quantization" in " ".join(setup.notes)


def test_the_stage_is_edited_where_accelerate_holds_it(read):
    setup = read(f"accelerate launch --use_deepspeed --zero_stage 3 {OWN}")
    edits = setup.editing.edits(setup.layout, replace(setup.layout, zero=2), setup.global_batch)
    assert "in Accelerate's config, set zero_stage to 2" in edits


def test_a_frozen_vision_encoder_is_not_said_to_be_trained(tmp_path):
    (tmp_path / "job.yaml").write_text(LLAMA_FACTORY)
    job = f"--model qwen2.5-vl-7b --device {H100} --devices 1"
    told = cli("search", "--from-script", tmp_path / "job.yaml", *job.split())
    assert "frozen-vision" in told.prose and "not frozen" not in told.prose


def test_a_checkpoint_that_is_already_quantised_is_costed_so(read):
    config = {**read(SWIFT).model.config, "quantization_config": {"quant_method": "gptq", "bits": 8}}
    assert read(SWIFT, model=config).layout.quantization == "gptq8"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (LLAMA_FACTORY + "use_galore: true", "use_galore"),
        (SWIFT + " --use_dora true", "use_dora"),
        (SWIFT + " --optim adafactor", "adafactor"),
        (SWIFT + " --target_modules my_proj", "my_proj"),
        (SWIFT + " $EXTRA", "EXTRA"),
        (MEGATRON + " --freeze_parameters_ratio 0.5", "freeze_parameters_ratio"),
    ],
)
def test_what_is_not_modelled_is_named(read, text, name):
    assert name in " ".join(read(text).notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LLAMA_FACTORY + "stage: dpo", "stage dpo cannot be costed"),
        (LLAMA_FACTORY + "finetuning_type: freeze", "--set finetuning_type=lora"),
        (LLAMA_FACTORY + "deepspeed: gone.json", "--set deepspeed=PATH"),
        (LLAMA_FACTORY + "lora_rank: many", "whole number"),
        (LLAMA_FACTORY + "lora_rank: [", "not valid YAML"),
        ("a: &a [1]\nb: [" + "*a, " * 30 + "]", "20 aliases"),
        ("distributed_type:\nnum_processes: 2", "is empty"),
        ("name: a workflow", "no training config"),
        ("swift rlhf --rlhf_type dpo --model a/b", "only supervised"),
        (SWIFT + " --lora_rank $RANK", r"depends on \$RANK"),
        ("python tune.py --per_device_train_batch_size 1", "Give --seq-len"),
    ],
)
def test_what_cannot_be_costed_is_refused_with_its_fix(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("text", "name"), [(LLAMA_FACTORY, "JOB.YML"), (SWIFT, "job.sh")])
def test_a_file_from_windows_reads_like_a_clean_one(read, tmp_path, text, name, encoding):
    (tmp_path / name).write_text("\n" + text.replace("true", "True"), encoding=encoding, newline="\r\n")
    assert read_script(tmp_path / name, model="qwen3-8b", devices=2) == read(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.sh", "python train.py --tensor-model-parallel-size 2 --bf16"),
        (
            "ds.json",
            '{"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}',
        ),
        ("launch.yaml", "distributed_type: FSDP\nmixed_precision: bf16\nnum_processes: 8"),
    ],
)
def test_our_flags_fill_what_a_file_leaves_open(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    job = "--model llama-3.1-8b --devices 8 --seq-len 4096 --global-batch 64 --micro-batch 2 --json"
    told = cli("explain", "--from-script", tmp_path / name, "--device", H100, *job.split())
    assert told.json["legal"] and told.json["layout"]["micro_batch"] == 2


def after(edits, keys):
    keys = dict(keys)
    for edit in edits:
        verb, key, rest = re.fullmatch(r"(add|change|remove) (\w+): (.*)", edit).groups()
        assert (key in keys) == (verb != "add")
        keys[key] = None if verb == "remove" else yaml.safe_load(rest.rpartition(" to ")[2])
    return {key: value for key, value in keys.items() if value is not None}


@seeded(15)
@given(
    st.sampled_from(
        [
            yaml.safe_load(LLAMA_FACTORY),
            yaml.safe_load(LLAMA_FACTORY)
            | {"finetuning_type": "full", "fsdp": "full_shard", "cutoff_len": 8192},
            {"model": "a/b", "dataset": "c", "max_length": 4096, "deepspeed": "zero3", "tuner_type": "full"},
            {"base_model": "a/b", "adapter": "lora", "lora_r": 8, "sequence_len": 8192},
            {"model": "a/b", "max_length": 8192, "global_batch_size": 64, "tensor_model_parallel_size": 8},
        ]
    ),
    st.sampled_from([1, 4]),
    st.sampled_from([H100, "a100-sxm-40gb"]),
)
def test_a_file_with_the_advised_edits_has_the_best_layout(tmp_path_factory, keys, micro_batch, device):
    path = tmp_path_factory.mktemp("edits") / "job.yaml"
    is_own = "base_model" in keys or "global_batch_size" in keys
    keys = keys | {"micro_batch_size" if is_own else "per_device_train_batch_size": micro_batch}
    keys |= {} if "global_batch_size" in keys else {"gradient_accumulation_steps": 4}

    def plan_of(keys):
        path.write_text(yaml.safe_dump(keys))
        job = f"--model qwen3-8b --devices 8 --device {device} --min-free-gib 0 --json"
        return cli("search", "--from-script", path, *job.split()).json

    plan = plan_of(keys)
    if plan["layouts"] and not any("--emit" in edit for edit in plan["changes"]):
        edited = plan_of(after(plan["changes"], keys))
        assert edited["global_batch"] == plan["global_batch"] and not edited["changes"]
        for figure in ("step_time_s", "peak_allocated_gib"):
            assert edited["yours"]["layout"][figure] == pytest.approx(plan["layouts"][0][figure], rel=1e-3)


def test_a_fine_tuning_script_is_not_emitted_as_pre_training(tmp_path):
    (tmp_path / "job.sh").write_text(MEGATRON)
    told = cli(
        "search",
        "--from-script",
        tmp_path / "job.sh",
        "--device",
        H100,
        "--model",
        "qwen3-8b",
        "--emit",
        "megatron",
    )
    assert told.status == 2 and "fine-tunes" in told.prose


@pytest.mark.parametrize("framework", ["fsdp", "deepspeed"])
@pytest.mark.parametrize("devices", [8, 16])
@pytest.mark.parametrize(
    "pins",
    [
        {},
        {
            "fused_loss": "linear-ce",
            "fused_norm": 1,
            "options": "fused-rope fused-glu",
            "optimizer": "adamw-8bit",
        },
    ],
)
def test_an_emitted_command_reads_back_with_its_layout(read, framework, devices, pins):
    job = Job("qwen3-8b", device=H100, devices=devices, global_batch=128, seq_len=4096, framework=framework)
    best = search(job, zero=3, zero_group=[None], **pins).layouts[0]
    setup = read(emit(job, best).command, seq_len=4096)
    assert (setup.layout, setup.global_batch, setup.notes) == (best.layout, 128, ())


def test_the_emitted_adapters_are_those_that_were_costed():
    job = "--model qwen3-8b --device rtx-4090 --devices 1 --global-batch 8 --seq-len 2048 --emit fsdp --json"
    told = cli(
        "search", *job.split(), "--lora-rank", 8, "--lora-targets", "q,v", "--quantization", "nf4"
    ).json
    assert told["emit"]["peft"]["target_modules"] == ["q_proj", "v_proj"]
    assert "load_in_4bit=True" in json.dumps(told["emit"]["warnings"])
