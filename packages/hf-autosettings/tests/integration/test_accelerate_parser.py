"""What `--emit fsdp` prints, as Accelerate's launcher and the Trainer take it."""

import json

import pytest

from hf_autosettings import Job, emit, search
from plan_kit import H100

launch = pytest.importorskip("accelerate.commands.launch")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    "pins",
    [
        {"zero": 0, "lora_rank": 8, "quantization": "nf4", "optimizer": "adamw-8bit-paged"},
        {"zero": 2, "zero_group": [None], "micro_batch": 1, "fused_loss": "linear-ce"},
        {"zero": 3, "zero_group": 8, "recompute": "full"},
        {"zero": 3, "zero_group": [None], "options": "offload-params"},
    ],
)
def test_the_launcher_and_the_trainer_take_the_layout(tmp_path, monkeypatch, pins):
    job = Job("qwen3-8b", device=H100, devices=16, global_batch=128, seq_len=2048, framework="fsdp")
    layout = search(job, **pins).layouts[0].layout
    emitted, config = emit(job, layout), tmp_path / "accelerate.yaml"
    config.write_text(json.dumps(emitted.config))
    words = f"--config_file {config} --main_process_ip first-node --machine_rank 1 train.py"
    args = launch._validate_launch_command(launch.launch_command_parser().parse_args(words.split()))[0]
    environment = launch.prepare_multi_gpu_env(args)
    assert (args.nnodes, args.nproc_per_node) == ("2", "8")
    assert environment["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert ("ACCELERATE_USE_FSDP" in environment) == bool(layout.zero)
    if layout.zero:
        assert environment["FSDP_RESHARD_AFTER_FORWARD"].lower() == str(layout.zero == 3).lower()
        assert environment["FSDP_OFFLOAD_PARAMS"] == str(bool(layout.options)).lower()
    assert environment.get("PARALLELISM_CONFIG_DP_SHARD_SIZE") == (
        layout.zero_group and str(layout.zero_group)
    )

    # Checking the values needs a GPU, so only the parser and the optimiser's name are judged.
    parsed = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args(emitted.arguments)
    assert parsed.per_device_train_batch_size * parsed.gradient_accumulation_steps * 16 == 128
    assert bool(parsed.gradient_checkpointing) == (layout.recompute == "full")
    assert parsed.use_liger_kernel == (layout.fused_loss == "linear-ce")
    transformers.training_args.OptimizerNames(parsed.optim)
