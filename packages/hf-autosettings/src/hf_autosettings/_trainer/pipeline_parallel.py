"""Runs a step's micro-batches, through torch's 1F1B schedule where there are several stages."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

LossOf = Callable[[Tensor, Tensor], Tensor]
Schedule = Callable[[Tensor, Tensor], list[Tensor]]  # From inputs and targets to this rank's losses.


def schedule_for(
    module: nn.Module, mesh: DeviceMesh, device: torch.device, count: int, loss_of: LossOf
) -> Schedule:
    def one_by_one(inputs: Tensor, targets: Tensor) -> list[Tensor]:
        losses = []
        for tokens, wanted in zip(inputs.chunk(count), targets.chunk(count), strict=True):
            loss = loss_of(module(tokens), wanted)
            loss.backward()
            losses.append(loss.detach())
        return losses

    if mesh.size() == 1:
        return one_by_one

    stage = PipelineStage(module, mesh.get_local_rank(), mesh.size(), device, group=mesh.get_group())
    # Newer releases scale the gradients, which the loss has done, and can drop the logits, which saves memory.
    schedule = Schedule1F1B(stage, count, loss_of, **_switched_off(Schedule1F1B, "scale_grads"))
    lean = _switched_off(schedule.step, "return_outputs")

    def pipelined(inputs: Tensor, targets: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        if stage.is_last:
            schedule.step(target=targets, losses=losses, **lean)
        else:
            schedule.step(*([inputs] if stage.is_first else []), **lean)
        return [loss.detach() for loss in losses]

    return pipelined


def _switched_off(function: Callable[..., object], option: str) -> dict[str, Any]:
    return {option: False} if option in inspect.signature(function).parameters else {}
