"""Applies a layout to the decoder and trains it on random tokens."""

import json
import os
import time
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel

from hf_autosettings._cost.stages import stage_sizes
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.load import load_model
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout
from hf_autosettings._trainer.data_parallel import Optimizer, shard_weights
from hf_autosettings._trainer.network import Decoder
from hf_autosettings._trainer.pipeline_parallel import schedule_for
from hf_autosettings._trainer.tensor_parallel import split_cross_entropy, split_tensors
from hf_autosettings._trainer.weights import materialise

_BACKENDS = {"gpu": ("cuda", "nccl"), "npu": ("npu", "hccl"), "cpu": ("cpu", "gloo")}
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Trainer:
    def __init__(
        self, model: Model, layout: Layout, global_batch: int, seq_len: int, device: torch.device
    ) -> None:
        self.layout, self.device, self.vocab = layout, device, model.needs(Embedding).vocab
        self.batch_shape = (global_batch, seq_len + 1)
        self.micro_batches = global_batch // (layout.dp * layout.micro_batch)
        self.mesh = init_device_mesh(
            device.type, (layout.pp, layout.dp, layout.tp), mesh_dim_names=("pp", "dp", "tp")
        )
        self.expert_mesh: DeviceMesh | None = None
        self.expert_replicas: DeviceMesh | None = None
        if layout.ep > 1:  # Neighbouring replicas share out the experts. The rules leave them no tp.
            shape = (layout.pp, layout.dp // layout.ep, layout.ep)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "replicas", "ep"))
            self.expert_mesh, self.expert_replicas = mesh["ep"], mesh["replicas"]
        self.decoder = self._build(model, seq_len)
        materialise(self.decoder, device)
        self.schedule = schedule_for(self.decoder, self.mesh["pp"], device, self.micro_batches, self._loss)
        self.optimizers = self._optimizers()

    def _build(self, model: Model, seq_len: int) -> Decoder:
        layout, stage = self.layout, self.mesh.get_local_rank("pp")
        sizes = stage_sizes(
            model, False, layout.pp, layout.first_stage_layers or 0, layout.last_stage_layers or 0
        )
        layers = range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
        padded_vocab = -(-self.vocab // layout.tp) * layout.tp
        with torch.device("meta"):
            decoder = Decoder(model, layers, padded_vocab, seq_len, layout.fused_norm, self.expert_mesh)
        decoder.to(_DTYPES[layout.dtype])
        for mixture in decoder.mixtures():
            mixture.unbalance(layout.ep, 1.0 if layout.balanced_routing else layout.routing_imbalance)
        if layout.tp > 1:
            split_tensors(decoder, self.mesh["tp"])
        decoder.tie()
        if layout.recompute == "full":
            for name in list(decoder.layers)[: layout.recompute_layers]:
                decoder.layers[name] = checkpoint_wrapper(decoder.layers[name], preserve_rng_state=False)
        if layout.zero >= 2 and layout.dp > 1:
            shard_weights(decoder, self.mesh["dp"], self.expert_replicas, layout.zero)
        return decoder

    def _optimizers(self) -> list[Optimizer]:
        zero, weights = self.layout.zero, list(self.decoder.parameters())
        routed = [weight for mixture in self.decoder.mixtures() for weight in mixture.experts.parameters()]
        if not (routed and self.expert_replicas):
            return [Optimizer(weights, self.mesh["dp"], zero)]
        apart = set(map(id, routed))
        return [
            Optimizer([weight for weight in weights if id(weight) not in apart], self.mesh["dp"], zero),
            Optimizer(routed, self.expert_replicas, zero, sources=self.layout.ep),
        ]

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, targets = logits.flatten(0, 1).float(), targets.flatten()
        if self.layout.tp > 1:
            return split_cross_entropy(logits, targets, self.mesh["tp"]) / self.micro_batches
        return F.cross_entropy(logits, targets) / self.micro_batches

    def step(self, number: int) -> list[Tensor]:
        """Returns this rank's micro-batch losses, which add up to its replica's loss on the last stage."""
        tokens = torch.randint(self.vocab, self.batch_shape, generator=torch.Generator().manual_seed(number))
        tokens = tokens.chunk(self.layout.dp)[self.mesh.get_local_rank("dp")].to(self.device)
        self.decoder.zero_grad()
        with loss_parallel() if self.layout.tp > 1 else nullcontext():
            losses = self.schedule(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        for optimizer in self.optimizers:
            optimizer.step()
        return losses


def main(spec: dict[str, Any]) -> None:
    """Prints one JSON line a step, with the slowest rank's time and the fullest rank's memory."""
    device_type, backend = _BACKENDS[spec["device_kind"]]
    accelerator = None if device_type == "cpu" else torch.get_device_module(device_type)
    device = torch.device(device_type, int(os.environ["LOCAL_RANK"])) if accelerator else torch.device("cpu")
    if accelerator:
        accelerator.set_device(device)
    else:
        torch.set_num_threads(1)  # One `cpu` device is one core.
    dist.init_process_group(backend)
    trainer = Trainer(
        load_model(spec["model"]), Layout(**spec["layout"]), spec["global_batch"], spec["seq_len"], device
    )
    for number in range(spec["steps"]):
        start = time.perf_counter()
        trainer.step(number)
        if accelerator:
            accelerator.synchronize()
        peak_gib = accelerator.max_memory_allocated() / 2**30 if accelerator else 0.0
        worst = torch.tensor([time.perf_counter() - start, peak_gib], device=device)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        step_time_s, peak_gib = worst.tolist()
        if dist.get_rank() == 0:
            print(
                json.dumps({"step_time_s": step_time_s, "peak_allocated_gib": peak_gib or None}), flush=True
            )
    dist.destroy_process_group()
