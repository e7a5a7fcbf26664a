"""A small transformer that learns English from Python's own reference manual, byte by byte.

It is plain torch. The lines that make it survive crashes, hangs and preemption are marked `# hf`:

    hf-runtime run --suspend-after 10 -- hf-spawn --nproc-per-node 2 --max-restarts 3 examples/train.py
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hf_runtime  # hf


class Transformer(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        width, self.heads = config["n_embd"], config["n_head"]
        self.tokens = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Parameter(torch.zeros(config["n_positions"], width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, self.heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(config["n_layer"])
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config["vocab_size"], bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("--checkpoints", default="checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--global-batch", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--snapshot-every", type=int, default=1)
    args = parser.parse_args()
    config = json.loads(Path(__file__).with_name("config.json").read_text())

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Transformer(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, config["n_positions"] + 1, 1)

    state = {"model": model, "optimizer": optimizer}
    checkpointer = hf_runtime.Checkpointer(args.checkpoints)  # hf
    done = checkpointer.restore(state) or 0  # hf
    if done and rank == 0:
        print(f"resumed after step {done}", flush=True)

    for step in range(done + 1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.global_batch,))][rank::ranks]
        loss = torch.zeros(())
        optimizer.zero_grad()
        for part in batch.split(args.micro_batch):
            share = F.cross_entropy(model(part[:, :-1]).mT, part[:, 1:]) * len(part) / args.global_batch
            share.backward()
            loss += share.detach()
        # One sum in a fixed order. DDP regroups its buckets after a restart, which can change the last bit.
        total = torch.cat([loss[None], *(weight.grad.flatten() for weight in model.parameters())])
        dist.all_reduce(total)
        loss, *gradients = total.split([1, *(weight.numel() for weight in model.parameters())])
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient.view_as(weight)
        optimizer.step()
        if rank == 0 and (step % 20 == 0 or step == args.steps):
            print(f"step {step} loss {loss.item()!r}", flush=True)

        if step % args.snapshot_every == 0:
            checkpointer.snapshot(step, state)  # hf
        if hf_runtime.should_suspend() and step < args.steps:  # hf
            checkpointer.save(step, state)  # hf
            hf_runtime.go_suspend()  # hf
        if step % args.save_every == 0 and step < args.steps:
            checkpointer.save(step, state)  # hf
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
