"""Runs under hf-spawn: trains each layout for two steps beside one plain process, and measures its memory."""

import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from hf_autosettings import Layout, load_model
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._trainer import train
from hf_autosettings._trainer.data_parallel import local
from hf_autosettings._trainer.network import Decoder
from hf_autosettings._trainer.weights import materialise

BATCH, SEQ_LEN = 8, 32


@functools.cache
def reference(model, ep, imbalance, steps):
    embedding = model.needs(Embedding)
    with torch.device("meta"):
        decoder = Decoder(model, range(model.layers), embedding.vocab, SEQ_LEN, fused_norm=False)
    materialise(decoder, torch.device("cpu"))
    for mixture in decoder.mixtures():
        mixture.unbalance(ep, imbalance)
    adam = torch.optim.AdamW(decoder.parameters(), lr=1e-3)
    for number in range(steps):
        tokens = torch.randint(
            embedding.vocab, (BATCH, SEQ_LEN + 1), generator=torch.Generator().manual_seed(number)
        )
        adam.zero_grad()
        loss = F.cross_entropy(decoder(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        adam.step()
    return loss.item(), {name: weight.grad for name, weight in decoder.named_parameters()}


def size_of(tensors):
    return sum(local(tensor).nbytes for tensor in tensors)


class SavedTensors:
    """The peak bytes that autograd holds for the backward pass, weights apart."""

    def __init__(self, decoder):
        self.decoder, self.live, self.peak = decoder, {}, 0

    def pack(self, tensor):
        storage = local(tensor).untyped_storage()
        weights = {  # FSDP swaps them as it goes. `to_local` would take most of the test's time.
            getattr(each, "_local_tensor", each).untyped_storage().data_ptr()
            for each in (*self.decoder.parameters(), *self.decoder.buffers())
        }
        if storage.data_ptr() in weights:
            return [tensor]
        return Held(self, tensor, storage)


class Held(list):
    def __init__(self, saved, tensor, storage):
        super().__init__([tensor.detach()])
        self.live, self.key = saved.live, storage.data_ptr()
        self.live.setdefault(self.key, []).append(storage.nbytes())
        saved.peak = max(saved.peak, sum(sizes[0] for sizes in self.live.values() if sizes))

    def __del__(self):
        self.live[self.key].pop()


def check(config, layout):
    model = load_model(config)
    trainer = train.Trainer(model, Layout(**layout), BATCH, SEQ_LEN, torch.device("cpu"))
    trainer.step(0)
    saved = SavedTensors(trainer.decoder)
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda held: held[0]):
        loss = torch.tensor(float(sum(trainer.step(1))))
    dist.all_reduce(loss)
    imbalance = layout["routing_imbalance"]
    wanted_loss, wanted = reference(model, layout["ep"] if imbalance > 1 else 1, imbalance, steps=2)
    errors = []
    for name, weight in trainer.decoder.named_parameters():
        got = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
        errors.append((got - wanted[name.replace("._checkpoint_wrapped_module", "")]).abs().max().item())
    weights = list(trainer.decoder.parameters())
    return {
        "stage": trainer.mesh.get_local_rank("pp"),
        "is_busiest": imbalance == 1 or trainer.expert_mesh.get_local_rank() == 0,
        "loss": loss.item() / (trainer.layout.dp * trainer.layout.tp),
        "wanted_loss": wanted_loss,
        "gradient_error": max(errors) / max(each.abs().max().item() for each in wanted.values()),
        "weights": size_of(weights),
        "gradients": size_of(weight.grad for weight in weights),
        "optimizer": size_of(
            tensor
            for each in trainer.optimizers
            for state in each.adam.state.values()
            for tensor in state.values()
        ),
        "activations": saved.peak,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.set_num_threads(1)  # On a busy machine, threads spin for each other.
    # Each gloo group keeps a thread that polls, so the cases share their meshes.
    train.init_device_mesh = functools.cache(train.init_device_mesh)
    dist.init_process_group("gloo")
    results = {name: check(*case) for name, case in json.loads((folder / "cases.json").read_text()).items()}
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
