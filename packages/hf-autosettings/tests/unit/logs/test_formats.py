"""What ran, from the logs of torchtitan 0.4, Megatron-DeepSpeed and the Trainer."""

import re

import numpy as np
import pytest

from hf_autosettings import InputError, diagnose, load_model, validate
from hf_autosettings._logs.log import read_log
from log_kit import bar_text, kinds, megatron_text, nccl_text, titan_04_text, titan_text, trainer_text
from plan_kit import H100

LLAMA = load_model("llama-3.1-8b")
FORK = {
    "deepspeed": True,
    "zero_stage": 1.0,
    "expert_interval": 2,
    "num_experts": [1],
    "use_distributed_optimizer": False,
    "use_flash_attn": True,
}
EXPERTS = {"num_experts": 8, "moe_ffn_hidden_size": 1024}
PIPELINE = "pp=4, dp_replicate=1, dp_shard=1, cp=1, tp=1, ep=1"


def fork_text(stage=None, **changes):
    printed = f"[INFO] [config.py:9:print]   zero_optimization_stage ...... {stage}\n" * (stage is not None)
    return megatron_text([7] * 9, **FORK | changes).replace(" [2026", f"{printed} [2026", 1)


def test_torchtitan_04_states_its_batch_in_tokens_and_its_model_by_size(write):
    log = read_log(write(titan_04_text(tps=512) + titan_04_text()))
    setup = log.setup
    assert (setup.layout.micro_batch, setup.global_batch, setup.seq_len, setup.devices) == (2, 32, 8192, 8)
    assert (setup.model.stack, log.step_time_s) == (LLAMA.stack, 2 * 16384 / 4096)
    short = read_log(write(titan_04_text(tokens=4096))).setup
    assert (short.layout.micro_batch, short.global_batch, short.seq_len) == (1, 16, 4096)
    with pytest.raises(InputError, match="Give --model"):
        read_log(write(titan_04_text().replace("8,030,", "7,030,")))


@pytest.mark.parametrize(
    ("line", "recompute"),
    [
        ("FullAC activation checkpointing to the model", "full"),
        ("SelectiveAC activation checkpointing to the model", "selective"),
        (
            "FullActivationRematConfig to 32 transformer blocks. Save patterns: none, recompute patterns:",
            "full",
        ),
        ("ActivationRematConfig to 32 transformer blocks. Save patterns: none, recompute patterns:", "full"),
        (
            "ActivationRematConfig to 8 transformer blocks. Save patterns: ['a.*'], recompute patterns:",
            "selective",
        ),
        (
            "DefaultActivationRematConfig to 8 transformer blocks. Save patterns: ['*'], recompute patterns:",
            "none",
        ),
    ],
)
def test_each_name_of_torchtitans_recompute(write, line, recompute):
    assert read_log(write(titan_04_text(f"Applied {line}"))).setup.layout.recompute == recompute


def test_torchtitan_without_mixed_precision_runs_in_its_weights_dtype(write):
    def diagnosed(gib):
        lines = ["Using pipeline schedule 1F1B with 4 microbatches and 4 stages."]
        lines += [
            "Model llama3 8B size: 8,030,261,248 total parameters",
            "Mixed precision training is disabled",
        ]
        return diagnose(
            write(titan_text([500] * 9, PIPELINE, [*lines, f"memory usage for model: {gib}GiB"])), device=H100
        )

    wide, narrow = diagnosed(8.46), diagnosed(4.23)
    assert (wide.layout.dtype, narrow.layout.dtype) == ("fp32", "bf16")
    assert any(each.kind == "kernel" and "dtype fp32" in each.message for each in wide.findings)


def test_a_pipeline_that_is_filled_several_times_a_step_has_as_many_bubbles(write):
    def log(micro_batches, name):
        text = titan_text(
            [500] * 9, PIPELINE, [f"pipeline schedule 1F1B with {micro_batches} microbatches and 4 stages"]
        )
        return write(text.replace("local batch size 4", f"local batch size {micro_batches}"), name)

    once, often = (diagnose(log(count, f"{count}.log"), device=H100) for count in (64, 4))
    # 1F1B takes m + pp - 1 slots for m micro-batches. The stages are not quite even.
    assert often.predicted_step_time_s / once.predicted_step_time_s == pytest.approx(16 * 7 / 67, rel=0.15)
    error = abs(often.predicted_step_time_s / often.measured_step_time_s - 1)
    assert validate(log(4, "4.log"), device=H100)[0].time_error == pytest.approx(error)


@pytest.mark.parametrize(
    ("text", "zero"),
    [
        (fork_text(zero_stage=1), 1),
        (fork_text(0), 0),
        (fork_text(2, zero_stage=1), 2),
        (fork_text(3), 3),
        (fork_text(deepspeed=False), 0),
    ],
    ids=["flag", "config", "both", "3", "off"],
)
def test_megatron_deepspeeds_dense_model_has_the_stage_that_deepspeed_ran(write, text, zero):
    found = diagnose(write(text), device=H100)
    setup = read_log(write(text)).setup
    assert (found.layout.zero, setup.model.parameters, setup.notes) == (zero, LLAMA.parameters, ())
    assert not any(re.search("vpp|pipeline_layout", each.message) for each in found.findings)


def test_the_default_of_the_stages_flag_is_not_taken_for_the_stage(write):
    with pytest.raises(InputError, match="--set zero-stage="):
        read_log(write(fork_text()))
    assert read_log(write(fork_text()), values={"zero-stage": "2"}).setup.layout.zero == 2


def test_megatron_deepspeeds_experts_are_in_every_second_layer(write):
    setup = read_log(write(fork_text(0, num_experts=[8], topk=1, moe_expert_parallel_size=4))).setup
    added = 16 * (7 * 3 * 4096 * 14336 + 8 * 4096)
    assert (setup.model.parameters, setup.layout.ep, setup.layout.etp) == (LLAMA.parameters + added, 4, 1)
    with pytest.raises(InputError, match="several counts"):
        read_log(write(fork_text(0, num_experts=[8, 16])))


@pytest.mark.parametrize(
    ("arguments", "is_noted"),
    [
        ({"moe_deepep_num_sms": 20}, False),
        ({"moe_deepep_num_sms": 24, "muon_num_ns_steps": 7}, False),
        ({"moe_deepep_num_sms": 20, "moe_hybridep_num_sms": 16, **EXPERTS}, False),
        ({"moe_deepep_num_sms": 24, **EXPERTS}, True),
    ],
)
def test_a_default_or_an_idle_flag_earns_no_note(write, arguments, is_noted):
    assert bool(read_log(write(megatron_text([7] * 9, **arguments))).setup.notes) == is_noted


def test_the_trainers_log_states_its_model_batch_and_sharding(write):
    log = read_log(write(trainer_text([50] * 4, bf16=False) + trainer_text([60] + [4.25] * 12)), seq_len=2048)
    setup, layout = log.setup, log.setup.layout
    assert (setup.model.stack, setup.devices, setup.global_batch, setup.framework) == (
        LLAMA.stack,
        8,
        64,
        "fsdp",
    )
    assert (layout.zero, layout.micro_batch, layout.recompute, layout.dtype) == (3, 2, "full", "bf16")
    assert log.step_time_s == pytest.approx(4.25, rel=0.01) and len(setup.notes) == 1


@pytest.mark.parametrize("usual_s", [0.3, 1.5, 20])
def test_the_bars_average_is_undone_and_other_bars_are_passed_over(write, usual_s):
    times_s = [usual_s * (9 if step % 10 == 1 else 1) for step in range(1, 41)]
    text = trainer_text(times_s).replace("\r 11%", bar_text([99] * 30, total=30) + "\r 11%")
    assert read_log(write(text), seq_len=2048).times_s == pytest.approx(np.array(times_s[1:]), rel=0.06)


def test_the_trainers_engine_and_adapters(write):
    def setup(values=None, **given):
        return read_log(
            write(trainer_text([4] * 9, **{"fsdp": []} | given)), seq_len=2048, values=values
        ).setup

    printed = setup(deepspeed="gone.json", more="[Rank 0] Creating torch.bfloat16 ZeRO stage 2 optimizer")
    assert (printed.framework, printed.layout.zero) == ("deepspeed", 2)
    assert setup(trainable=8_030_261_248 // 8).layout.zero == 3
    assert "figures are for DDP" in setup().notes[-1] and setup({"fsdp": "shard_grad_op"}).layout.zero == 2
    adapters = [setup(trainable=count).layout for count in (20_971_520, 3_407_872)]  # As PEFT counts them.
    assert [(each.lora_rank, each.lora_targets) for each in adapters] == [(8, None), (8, "q v")]
    assert setup({"lora_r": "4"}, trainable=1234, dump="SFTConfig").layout.lora_rank == 4
    with pytest.raises(InputError, match="--set lora_r="):
        setup(trainable=1234)


def test_a_run_that_could_not_have_fitted_as_it_is_read_is_said_to_differ(write):
    texts = (trainer_text([4] * 9, **given) for given in ({"fsdp": []}, {}))
    assert ["memory" in kinds(diagnose(write(text), device=H100, seq_len=2048)) for text in texts] == [
        True,
        False,
    ]


def test_the_trainers_count_of_tokens_gives_the_length(write):
    seen = "".join(f"{{'loss': 1.5, 'num_input_tokens_seen': {5 * 64 * 700 * at}}}\n" for at in (1, 2, 3))
    text = trainer_text([4] * 9, dump="SFTConfig", max_length=4096)
    assert [read_log(write(each)).setup.seq_len for each in (text, text + seen)] == [4096, 700]


def test_a_trainers_log_at_its_default_level_is_read_with_what_its_error_asks_for(write):
    log = write(
        "Loading shards:"
        + bar_text([99] * 4, 4).replace("\r", "\rShards: ")
        + bar_text([4] * 9)
        + "{'loss': 1}"
    )
    with pytest.raises(InputError) as raised:
        read_log(log, model=LLAMA, seq_len=2048)
    values = dict.fromkeys(re.findall(r"--set (\w+)=", str(raised.value)), "1")
    assert read_log(log, model=LLAMA, seq_len=2048, devices=8, values=values).step_time_s == pytest.approx(4)


@pytest.mark.parametrize(
    ("text", "seq_len", "message"),
    [
        (trainer_text([4] * 9), None, "Give --seq-len"),
        (trainer_text([]), 2048, "progress bar"),
        (trainer_text([4] * 9, dump=""), 2048, "--set bf16="),
        (trainer_text([4] * 9, dump="DPOConfig", beta=0.1), 2048, "only supervised"),
    ],
    ids=["length", "bar", "dump", "dpo"],
)
def test_a_trainers_log_that_lacks_a_part_says_which(write, text, seq_len, message):
    with pytest.raises(InputError, match=message):
        read_log(write(text), seq_len=seq_len)


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.split("\n")).encode()


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "colour": lambda text: text.replace("\n", "\x1b[0m\n\x1b[32m").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "from a browser": lambda text: text.replace(" ", "\xa0").encode(),
    "torchrun": prefixed("[default0]:"),
    "srun": prefixed(" 0: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "pdsh": prefixed("10.0.0.1: "),
    "kubectl": prefixed("2026-01-05T10:00:00.123456789Z "),
    "ray": prefixed("(RayTrainWorker pid=12, ip=10.0.0.1) "),
}
LOGS = {
    "megatron-deepspeed": fork_text(2),
    "torchtitan 0.2": titan_text([4000] * 9),
    "torchtitan 0.4": titan_04_text(),
    "trainer": trainer_text([4] * 9, dump="SFTConfig", max_length=512),
}


@pytest.mark.parametrize("kind", LOGS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, kind):
    def read(content):
        (tmp_path / "train.log").write_bytes(content)
        log = read_log(tmp_path / "train.log")
        return log.setup, log.times_s.tolist(), log.memory_gib, log.hardware

    text = nccl_text(2, 4) + LOGS[kind]
    clean = read(text.encode())
    assert [name for name, saved in SAVED.items() if read(saved(text)) != clean] == []
