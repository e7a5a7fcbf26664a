"""torch's optimisers whose state dict is not simply this rank's state."""

from functools import cached_property
from typing import Any

import torch

from hf_runtime._checkpoint.state.parts.base import is_a
from hf_runtime._checkpoint.state.parts.model import Model, is_fsdp_1
from hf_runtime._checkpoint.state.parts.optimizer import Optimizer, Slot, load_exactly


class ZeroRedundancy(Optimizer):
    """Each rank saves the state that it keeps, so nothing is consolidated."""

    @staticmethod
    def handles(value: Any) -> bool:
        return is_a(value, "torch.", "ZeroRedundancyOptimizer")

    def check(self) -> None:
        if self.live._overlap_with_ddp:
            raise self.refuse(
                "steps inside DDP's hooks, where its state is out of reach. Turn overlap_with_ddp off"
            )

    @cached_property
    def current(self) -> Any:
        self.check()
        packed = torch.optim.Optimizer.state_dict(self.live)  # the groups; its own state is empty
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        local = self.live.optim.state
        state = {key: local[each] for key, each in zip(keys, self.parameters(), strict=True) if each in local}
        return {**packed, "state": state}

    @cached_property
    def _held(self) -> set[int]:
        return {id(parameter) for group in self.live.optim.param_groups for parameter in group["params"]}

    def holds(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._held

    @property
    def local(self) -> Any:
        return self.live.optim

    def load_packed(self, saved: Any) -> None:
        keys = {id(slot.tensor): key for key, slot in self.slots.items()}
        local_groups = []
        for group, local, options in zip(
            self.live.param_groups, self.live.optim.param_groups, saved["param_groups"], strict=True
        ):
            group.update({name: value for name, value in options.items() if name != "params"})
            local_groups.append({**options, "params": [keys[id(each)] for each in local["params"]]})
        load_exactly(self.local, {"state": saved["state"], "param_groups": local_groups}, self.unconverted)


class Fsdp1Optimizer(Optimizer):
    """FSDP1 turns the state of its flat parameters into sharded tensors by name, and back."""

    @staticmethod
    def model_of(optimizer: Optimizer, models: list[Model]) -> Model | None:
        """None also where it has other parameters too, and is saved with its flat shards as they are."""
        sharded = (model for model in models if model.has_fsdp_1)
        return next(
            (
                model
                for model in sharded
                if set(map(id, optimizer.parameters())) <= set(map(id, model.live.parameters()))
            ),
            None,
        )

    def __init__(self, optimizer: Optimizer, model: Model) -> None:
        super().__init__(optimizer.live, optimizer.path, optimizer.state)
        self._model = model

    @cached_property
    def current(self) -> Any:
        from torch.distributed.fsdp import FullyShardedDataParallel

        with self._model.sharded_state_dicts():
            return FullyShardedDataParallel.optim_state_dict(self._model.live, self.live, group=self._group)

    @property
    def _group(self) -> Any:
        root = next(filter(is_fsdp_1, self._model.live.modules()))
        return (
            None if "HYBRID" in root.sharding_strategy.name else root.process_group
        )  # as torch's own helper

    @cached_property
    def groups(self) -> list[list[Slot]] | None:
        def slot(key: str) -> Slot:
            name = self._model.clean(key)
            return Slot(key, self.state.names_in(self._model, name), self._model.current[name])

        return [list(map(slot, group["params"])) for group in self.current["param_groups"]]

    def load(self, saved: Any) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        with self._model.sharded_state_dicts():
            flat = FullyShardedDataParallel.optim_state_dict_to_load(
                self._model.live, self.live, saved, group=self._group
            )
        self.live.load_state_dict(flat)
