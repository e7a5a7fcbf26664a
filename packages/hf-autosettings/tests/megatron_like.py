"""A training script with Megatron's flags and log lines. It really trains, with the package's own trainer."""

import argparse
import json
import resource
import sys
import time

import torch
import torch.distributed as dist

from hf_autosettings import AutoSettings, Layout, add_arguments, load_model
from hf_autosettings._trainer.train import Trainer

parser = add_arguments(argparse.ArgumentParser(allow_abbrev=False))
for name in (
    "num-layers",
    "hidden-size",
    "num-attention-heads",
    "vocab-size",
    "seq-length",
    "global-batch-size",
):
    parser.add_argument(f"--{name}", type=int, required=True)
for name in ("micro-batch", "tensor-model-parallel", "pipeline-model-parallel", "context-parallel"):
    parser.add_argument(f"--{name}-size", type=int, default=1)
for name in ("use-distributed-optimizer", "untie-embeddings-and-output-weights"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--recompute-granularity", default="none")
args, _ = parser.parse_known_args()

if args.auto_settings:
    print(json.dumps([each.to_json() for each in AutoSettings().auto_setting_fun(args)]))
    sys.exit()

dist.init_process_group("gloo")
tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
layout = Layout(
    tp=tp,
    pp=pp,
    dp=dist.get_world_size() // (tp * pp),
    zero=int(args.use_distributed_optimizer),
    micro_batch=args.micro_batch_size,
    recompute=args.recompute_granularity,
    dtype="fp32",
)
sizes = {"n_layer": args.num_layers, "n_embd": args.hidden_size, "n_head": args.num_attention_heads}
model = load_model(
    {"model_type": "gpt2", **sizes, "vocab_size": args.vocab_size, "tie_word_embeddings": False}
)
trainer = Trainer(model, layout, args.global_batch_size, args.seq_length, torch.device("cpu"))
for iteration in range(1, 1001):
    start = time.perf_counter()
    loss = float(sum(trainer.step(iteration)))
    if dist.get_rank() == dist.get_world_size() - 1:
        elapsed = f"elapsed time per iteration (ms): {(time.perf_counter() - start) * 1e3:.1f}"
        print(f" iteration {iteration:8d}/    1000 | {elapsed} | lm loss: {loss:.6E} |", flush=True)
    if iteration == 1 and dist.get_rank() == 0:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.0 | max allocated: {peak} | reserved: 1.0",
            flush=True,
        )
