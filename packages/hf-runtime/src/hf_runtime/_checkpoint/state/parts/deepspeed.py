"""A DeepSpeed engine, with the optimiser, scheduler and counters that it owns."""

import inspect
from functools import cached_property
from typing import Any

import torch.distributed as dist

from hf_runtime._checkpoint.state.parts.base import Stateful, is_a
from hf_runtime._checkpoint.state.parts.model import Model
from hf_runtime._checkpoint.state.source import Source

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


class _Counters:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, int]:
        return {name: getattr(self._engine, name) for name in _COUNTERS}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        for name in _COUNTERS:
            setattr(self._engine, name, saved[name])
        # It was saved between two steps, and on other ranks a step may have more micro-batches.
        self._engine.micro_steps += -self._engine.micro_steps % self._engine.gradient_accumulation_steps()


class Engine(Model):
    _prefix = ""

    @staticmethod
    def handles(value: Any) -> bool:
        return is_a(value, "deepspeed.", "DeepSpeedEngine")

    def companions(self) -> dict[str, Any]:
        """What else a resumed engine needs."""
        owned = {"optimizer": self.live.optimizer, "scheduler": self.live.lr_scheduler}
        return {"counters": _Counters(self.live), **{k: v for k, v in owned.items() if Stateful.handles(v)}}

    def capture(self) -> Any:
        engine = self.live
        counts_its_steps = getattr(engine, "_is_gradient_accumulation_boundary", None) is None
        if counts_its_steps and engine.micro_steps % engine.gradient_accumulation_steps():
            raise self.refuse(
                "is in the middle of accumulating gradients, which a checkpoint does not hold. "
                "Save after a step for which is_gradient_accumulation_boundary() was true"
            )
        return super().capture()

    def saved_names(self, saved: Any, source: Source) -> Any:
        if not (source.is_version_1 and isinstance(saved, dict)):
            return saved
        self._prefix = "module." if all(name.startswith("module.") for name in saved) else ""
        return {name.removeprefix(self._prefix): value for name, value in saved.items()}

    def as_saved(self, name: str) -> str:
        return self._prefix + name

    def load(self, saved: Any) -> None:
        super().load(saved)
        optimizer = self.live.optimizer
        if hasattr(optimizer, "checkpoint_event_prologue"):  # drops ZeRO-3's gathered copies
            optimizer.checkpoint_event_prologue()
            optimizer.checkpoint_event_epilogue()
        has_own_masters = any(each is optimizer for each in self.state.restored)
        if hasattr(optimizer, "refresh_fp32_params") and not has_own_masters:
            optimizer.refresh_fp32_params()


class EngineOptimizer(Stateful):
    """It keeps flat partitions, which fit only the same ranks and the same order of parameters."""

    load_order = 1
    reads_in_place = True

    @staticmethod
    def handles(value: Any) -> bool:
        return is_a(value, "deepspeed.", "DeepSpeedOptimizer") and Stateful.handles(value)

    def check(self) -> None:
        if getattr(self.live, "swap_optimizer", False):
            raise self.refuse("keeps its state on NVMe, out of reach. Use the engine's own save_checkpoint")
        if getattr(self.live, "elastic_checkpoint", False):
            raise self.refuse("needs every rank's state to load its own. Turn elastic_checkpoint off")

    @cached_property
    def current(self) -> Any:
        self.check()
        return self.live.state_dict()

    @property
    def _is_partitioned(self) -> bool:
        return "state_dict_list" in inspect.signature(self.live.load_state_dict).parameters

    def facts(self) -> dict[str, Any]:
        groups: Any = next(
            filter(None, (getattr(self.live, f"{kind}_groups", None) for kind in ("bit16", "fp16", "bf16"))),
            [],
        )
        return {"order": [[self.state.names_of(each)[:1] for each in group] for group in groups]}

    def choose(self, source: Source) -> Any:
        if source.resized and self._is_partitioned:
            raise self.refuse(
                f"is partitioned by DeepSpeed, so it needs the {source.saved_ranks} ranks that saved it. "
                "To take only the weights, restore the engine alone with partial=True"
            )
        order = self.facts()["order"]
        if source.facts(self.path).get("order", order) != order:
            raise self.refuse(
                "has other parameters now, or lists them in another order. List them as they were"
            )
        return source.value(self.path, holds_weights=True)

    def load(self, saved: Any) -> None:
        if not self._is_partitioned:
            self.live.load_state_dict(saved)
            return
        partitions = [saved] * dist.get_world_size(self.live.dp_process_group)  # it reads only its own
        self.live.load_state_dict(partitions, load_optimizer_states=True, load_from_fp32_weights=True)
        if hasattr(self.live, "checkpoint_event_epilogue"):
            self.live.checkpoint_event_epilogue()
