"""Megatron's quirks. What its optimisers leave out of their state dicts is found by `coverage`."""

from functools import cached_property
from typing import Any

from hf_runtime._checkpoint.state import tree
from hf_runtime._checkpoint.state.parts.base import Stateful, is_a
from hf_runtime._checkpoint.state.source import HELD, Source


class MegatronOptimizer(Stateful):
    load_order = 0.5  # it resets the optimisers inside it, which `state` may list too

    @staticmethod
    def handles(value: Any) -> bool:
        return is_a(value, "megatron.", "MegatronOptimizer")

    @cached_property
    def _distributed(self) -> list[Any]:
        chained = getattr(self.live, "chained_optimizers", [self.live])
        return [
            each for each in chained if is_a(each, "megatron.", "DistributedOptimizer") and each.optimizer
        ]

    @cached_property
    def current(self) -> Any:
        try:
            return self.live.state_dict()
        except AssertionError:  # with torch's Adam, it wants a count of steps from before the first
            if all(each.optimizer.state for each in self._distributed):
                raise
            return {}

    def choose(self, source: Source) -> Any:
        name = tree.dotted(self.path)
        listed = {id(part.live) for path, part in self.state.parts.items() if path[0] != HELD}
        self._lost = [each for each in self._distributed if id(each.optimizer) not in listed]
        saved = source.value(self.path, holds_weights=True)
        if source.own((HELD, name)) is not tree.ABSENT or "state" in saved:
            self._lost = []
        if self._lost:
            source.warnings.append(
                f"An earlier release saved {name} without its moments and fp32 weights. "
                "The moments begin anew, and the fp32 weights are taken from the model."
            )
        return saved

    def load(self, saved: Any) -> None:
        if saved:
            self.live.load_state_dict(saved)
        for each in self._lost:
            each.optimizer.state.clear()  # it has filled them with torch.empty
            each.reload_model_params()


class MegatronScheduler(Stateful):
    @staticmethod
    def handles(value: Any) -> bool:
        return is_a(value, "megatron.", "OptimizerParamScheduler")

    def choose(self, source: Source) -> Any:
        return source.value(self.path, holds_weights=False)  # it counts the samples of all ranks

    def load(self, saved: Any) -> None:
        self.live.num_steps = 0  # it adds the saved count to this
        self.live.load_state_dict(saved)
