"""Megatron-LM's own model and training loop, from the unchanged wheel, on a CPU and gloo.

The layers are its `local` ones, not Transformer Engine's. They have no context parallelism.
"""

import os
from pathlib import Path

import pytest

BED, WHEEL = Path(__file__).parent, os.environ.get("HF_TEST_MEGATRON")
needs_megatron = pytest.mark.skipif(
    not WHEEL, reason="HF_TEST_MEGATRON names no unpacked megatron-core wheel: run `nox -s tests`"
)
FOR_A_CPU = [
    *("--distributed-backend", "gloo", "--transformer-impl", "local"),
    *("--use-cpu-initialization", "--no-persist-layer-norm"),
]
# What a user adds to any command: data, a tokenizer, a learning rate and logs.
OF_THE_USER = [
    *("--tokenizer-type", "NullTokenizer", "--num-workers", "0", "--lr", "1e-2", "--lr-decay-iters", "100"),
    *("--log-interval", "1", "--eval-iters", "0", "--eval-interval", "1000", "--no-one-logger"),
]
# Pins for a plan without the kernels that need a GPU.
WITHOUT_KERNELS = {
    "kernels_off": "grad_accumulation rope softmax moe_permute grouped_gemm",
    "tp_overlap": False,
}


def environment():
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(WHEEL).resolve()), str(BED)])}
