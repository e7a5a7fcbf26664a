"""What optimisers train, for the parts of it that a trainer's checkpoint leaves out or does not check."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hf_runtime._checkpoint import tensors


def parameters(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def trained(models: Iterable[Any], optimizers: Iterable[Any]) -> dict[str, torch.Tensor]:
    """By name. An optimiser still holds a parameter that was frozen on the way."""
    held = {
        id(each): (f"{index} of the optimiser", each) for index, each in enumerate(parameters(optimizers))
    }
    found = {}
    for index, model in enumerate(models):
        for name, each in model.named_parameters():
            if held.pop(id(each), None) or each.requires_grad:
                found[f"{name} of model {index}" if index else name] = each
    return found | dict(held.values())


def not_finite(models: Iterable[Any], optimizers: Iterable[Any]) -> str | None:
    """Looks only at this rank's part of each parameter."""
    for name, each in trained(models, optimizers).items():
        local = getattr(each, "ds_tensor", each)  # where ZeRO-3 keeps it
        local = local.to_local() if isinstance(local, DTensor) else local
        if not local.is_meta and not tensors.is_finite(local.detach()):
            return name
    return None


def holds_nan(state: Mapping[str, Any]) -> str | None:
    """For a file with no record of that. Only a name tells a parameter from a buffer, which may hold anything."""
    for name, value in state.items():
        is_parameter = str(name).endswith(("weight", "bias")) and type(value) is torch.Tensor
        if is_parameter and not tensors.is_finite(value, may_be_infinite=True):
            return name
    return None


def nan_in_folder(folder: Path) -> str | None:
    from safetensors.torch import load_file  # both trainers that write folders require it

    return next(
        filter(None, (holds_nan(load_file(path)) for path in sorted(folder.glob("*.safetensors")))), None
    )


def outside_models(models: Iterable[Any], optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    """Such as a loss's own temperature, by its place among the optimisers' parameters."""
    inside = {id(each) for model in models for each in model.parameters()}
    listed = enumerate(parameters(optimizers))
    return {index: each.detach().to("cpu", copy=True) for index, each in listed if id(each) not in inside}


def load_outside_models(optimizers: Iterable[Any], stored: Mapping[int, torch.Tensor]) -> None:
    listed = parameters(optimizers)
    for index, value in stored.items():
        listed[index].detach().copy_(value)


def gradients(optimizers: Sequence[Any], pending: Iterable[Any]) -> dict[int, torch.Tensor]:
    """Those that the `pending` optimisers have yet to apply. They are the live tensors."""
    wanted = set(map(id, parameters(pending)))
    listed = enumerate(parameters(optimizers))
    return {index: each.grad for index, each in listed if id(each) in wanted and each.grad is not None}


def load_gradients(
    optimizers: Iterable[Any], stored: Iterable[Mapping[int, torch.Tensor]], scale: float
) -> None:
    """Their sum, where this rank takes over from several."""
    listed, sums = parameters(optimizers), dict[int, torch.Tensor]()
    for own in stored:
        for index, value in own.items():
            sums[index] = sums[index] + value if index in sums else value
    for index, value in sums.items():
        listed[index].grad = value.to(listed[index].device) * scale


class Switches:
    """What a callback turns on the way, as to unfreeze a layer. Those that only the script has set stay its own."""

    def __init__(self, model: Any) -> None:
        holders = (
            (model.named_parameters(), "requires_grad"),
            (model.named_modules(), "track_running_stats"),
        )
        self._as_built = {
            f"{name.replace('_orig_mod.', '')}.{switch}": (each, switch, getattr(each, switch))
            for named, switch in holders
            for name, each in named
            if hasattr(each, switch)
        }

    def turned(self) -> dict[str, bool]:
        return {
            key: not was for key, (each, name, was) in self._as_built.items() if getattr(each, name) != was
        }

    def load(self, turned: Mapping[str, bool]) -> None:
        for key in turned.keys() & self._as_built.keys():
            setattr(*self._as_built[key][:2], turned[key])
