"""An emitted command, as a shell runs it, trains under hf-spawn and Megatron-LM's own loop."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hf_autosettings import Job, emit, search
from megatron_bed import BED, FOR_A_CPU, OF_THE_USER, WITHOUT_KERNELS, environment, needs_megatron

pytestmark = needs_megatron

DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "vocab_size": 127,
}
EXPERTS = {**DENSE, "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "norm_topk_prob": True}
STEPS = 12


def train(config, devices, **pins):
    """The first pick, and Megatron's log of it."""
    job = Job(config, device="a100", devices=devices, global_batch=8, seq_len=16)
    layout = (
        search(job, cp=1, cuda_graphs="none", ep_overlap=False, **WITHOUT_KERNELS, **pins).layouts[0].layout
    )
    command = f"{emit(job, layout).command} {shlex.join([*FOR_A_CPU, *OF_THE_USER])} --train-iters {STEPS}"
    variables = environment()
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    done = subprocess.run(["bash", "-c", command], cwd=BED, env=variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return layout, done.stdout


def series(name, log):
    return [float(value) for value in re.findall(rf"\| {name}: +(\S+) \|", log)]


def test_a_dense_model_learns_as_fast_under_tensor_and_pipeline_parallelism_as_on_one_device():
    layout, log = train(DENSE, 4, tp=2, pp=2, sequence_parallel=True)
    split, alone = series("lm loss", log), series("lm loss", train(DENSE, 1)[1])
    assert (layout.tp, layout.pp, len(split)) == (2, 2, STEPS)
    assert split[-1] < 0.8 * split[0]
    assert split[-1] == pytest.approx(alone[-1], rel=0.15)  # Each stage draws its own first weights.


def test_experts_learn_and_are_balanced_under_tensor_pipeline_and_expert_parallelism():
    layout, log = train(EXPERTS, 4, tp=2, pp=2, ep=2)
    losses = series("lm loss", log)
    assert (layout.ep, layout.sequence_parallel, len(losses)) == (2, True, STEPS)
    assert losses[-1] < 0.8 * losses[0]
    assert len(series("load_balancing_loss", log)) == STEPS
