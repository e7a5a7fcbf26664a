"""Writes logs in the frameworks' formats."""

import json
from dataclasses import replace

import numpy as np

from hf_autosettings import Job, Layout, explain
from hf_autosettings._model.load import built_in_configs
from plan_kit import H100

ARGUMENTS = {
    "bf16": True,
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "group_query_attention": True,
    "num_query_groups": 8,
    "untie_embeddings_and_output_weights": True,
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "seq_length": 8192,
    "global_batch_size": 128,
    "micro_batch_size": 1,
    "world_size": 16,
    "tensor_model_parallel_size": 2,
    "sequence_parallel": True,
    "tp_comm_overlap": True,
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
}
JOB = Job("llama-3.1-8b", device=H100, devices=16, global_batch=128, seq_len=8192)
LAYOUT = Layout(tp=2, dp=8, zero=1, sequence_parallel=True, tp_overlap=True, fused_loss="none")


def predicted(job=JOB, **changes):
    return explain(job, replace(LAYOUT, **changes)).candidate


def megatron_text(times_s, gib=None, batches=(), **changes):
    lines = ["------------------------ arguments ------------------------"]
    lines += [f"  {name} {'.' * 20} {value}" for name, value in (ARGUMENTS | changes).items()]
    lines.append("-------------------- end of arguments ---------------------")
    for step, time_s in enumerate([60, *times_s], 1):
        batch = batches[step - 1] if step <= len(batches) else 128
        lines.append(
            f" [2026-01-05 10:00:01] iteration {step:8}/     100 | consumed samples: 128 | "
            f"elapsed time per iteration (ms): {time_s * 1e3:.1f} | global batch size: {batch:5} | lm loss: 9.1E+00 |"
        )
        if gib and step == 2:
            lines.append(
                f"[Rank 0] (after 2 iterations) memory (MB) | allocated: 1.0 | max allocated: {gib * 1024:.2f} |"
            )
    return "\n".join(lines) + "\n"


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings if finding.kind != "layout"]


def titan_text(tps, mesh="pp=1, dp_replicate=2, dp_shard=4, cp=1, tp=2, ep=1, etp=1", more=()):
    sizes = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
    sizes |= {"multiple_of": 1024, "ffn_dim_multiplier": 1.3, "rope_scaling_args": {"scaling_factor": 8.0}}
    lines = [
        f"Building device mesh with parallelism: {mesh}",
        f"Building llama3 8Bwith {json.dumps(sizes, indent=2)}",
        "Applied selective activation checkpointing to the model",
        *more,
        "Trainer is initialized with local batch size 4, global batch size 64, gradient accumulation steps 2, "
        "sequence length 8192, total steps 1000 (warmup 200)",
        *(
            f"\x1b[31mstep: {max(10 * at, 1):2}  \x1b[32mloss: 7.1  grad_norm: 1.2  memory: 52.10GiB(65.9%)  tps: {rate:,}  mfu: 40%"
            for at, rate in enumerate([900, *tps])
        ),
        "validate step: 90  loss: 7.0  memory: 9.00GiB(11%)  tps: 99,999",
    ]
    return "".join(f"[rank0]:{line}\n" for each in lines for line in f"[titan] - INFO - {each}".split("\n"))


def nccl_text(nodes=2, per_node=8, transport="Socket", communicator=True):
    lines = []
    for rank in range(nodes * per_node):
        node, local = divmod(rank, per_node)
        start = f"host-{node}:{100 + rank}:{200 + rank} [{local}] NCCL INFO"
        lines.append(f"{start} Using network {transport}")
        if communicator:
            whole = f"nRanks {nodes * per_node} nNodes {nodes} localRanks {per_node} localRank {local}"
            lines.append(f"{start} comm 0x1 rank {rank} {whole} MNNVL 0")
            lines.append(
                f"{start} comm 0x2 rank {rank % 2} nRanks 2 nNodes 1 localRanks 2 localRank 0 MNNVL 0"
            )
    return "\n".join(lines) + "\n"


def titan_04_text(*more, mesh="pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=1, ep=1", tokens=16384, tps=4096):
    lines = [
        f"Building device mesh with parallelism: {mesh}",
        "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.19GiB memory",
        *more,
        "Model Llama3Model.Config size: 8,030,261,248 total parameters",
        f"Trainer is initialized with {tokens} tokens per DP rank, {16 * tokens} tokens per train step, "
        "gradient accumulation steps 2, maximum context length 8192, total steps 20 (warmup 2)",
        *(
            f"step: {at:2}  loss:  7.00000  grad_norm:  1.0  memory: 50.00GiB(63%)  tps: {tps:,}"
            for at in range(1, 13)
        ),
    ]
    return "".join(
        f"[titan] 2026-09-01 10:00:00,000 - torchtitan.trainer - INFO - {line}\n" for line in lines
    )


def bar_text(times_s, total=100):
    """As tqdm draws it: whole seconds, and a rate that weighs each earlier step 0.7 times the next."""
    drawn = [f"  0%|    | 0/{total} [00:00<?, ?it/s]"]
    for step in range(1, len(times_s) + 1):
        mean_s = np.average(times_s[:step], weights=0.7 ** np.arange(step)[::-1])
        rate = f"{mean_s:5.2f}s/it" if mean_s > 1 else f"{1 / mean_s:5.2f}it/s"
        minutes, seconds = divmod(int(sum(times_s[:step])), 60)
        drawn.append(f"{step / total:4.0%}|█▎  | {step}/{total} [{minutes:02}:{seconds:02}<10:00, {rate}]")
    return "\r" + "\r".join(drawn) + "\n"


def trainer_text(times_s, trainable=8_030_261_248, more="", dump="TrainingArguments", **changes):
    arguments = {
        "accelerator_config": {"split_batches": False, "even_batches": True},
        "average_tokens_across_devices": True,
        "bf16": True,
        "deepspeed": None,
        "fp16": False,
        "fsdp": "[<FSDPOption.FULL_SHARD: 'full_shard'>, <FSDPOption.AUTO_WRAP: 'auto_wrap'>]",
        "fsdp_config": {"min_num_params": 0, "xla": False},
        "gradient_checkpointing": True,
        "length_column_name": "length",
        "logging_steps": 5.0,
        "optim": "OptimizerNames.ADAMW_TORCH_FUSED",
    } | changes
    counts = {
        "Instantaneous batch size per device": 2,
        "Total train batch size (w. parallel, distributed & accumulation)": 64,
        "Gradient Accumulation steps": 4,
        "Total optimization steps": 100,
        "Number of trainable parameters": trainable,
    }
    info = "[INFO|trainer.py:1] 2026-01-05 10:00:00,000 >>"
    lines = [f"{dump}(", *(f"{name}={value}," for name, value in arguments.items()), ")"] * bool(dump)
    lines += [
        f"{info} Model config LlamaConfig {json.dumps(built_in_configs()['llama-3.1-8b'], indent=2)}",
        more,
    ]
    lines += [
        f"{info} ***** Running training *****",
        *(f"{info}   {name} = {n:,}" for name, n in counts.items()),
    ]
    return (
        "\n".join(lines) + "\n" + bar_text(times_s) + "{'loss': '1.5', 'grad_norm': '2.4', 'epoch': '0.1'}\n"
    )
