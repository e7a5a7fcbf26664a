"""What no pipeline split, schedule or recompute can improve on. A search skips what these rule out."""

from dataclasses import dataclass

import numpy as np

from hf_autosettings._cost.layer_time import LayerTimer
from hf_autosettings._cost.step_time import straggling
from hf_autosettings._cost.workload import Workload
from hf_autosettings._spec.columns import Amount, Array
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import GIB


@dataclass(frozen=True)
class Bounds:
    load: Workload
    constants: Constants

    def model_s(self) -> Array:
        """One micro-batch through the whole model."""
        load, timer = self.load, LayerTimer(self.load, self.constants)
        ends_s = timer.front().total_s + timer.time(load.back, may_use_fp8=False).total_s
        seconds: Array = load.spread(
            load.in_all_layers([timer.time(kind).total_s for kind in load.kinds]) + ends_s
        )
        return seconds

    def step_time_s(self, least_bubble: Amount) -> Array:
        """With stages that are exactly equal, and no traffic outside them. `least_bubble` is 0, or 1 over the most chunks."""
        load, pp = self.load, self.load.layouts.pp
        stage_s = self.model_s() / pp
        busy_s = load.micro_batches * stage_s * (1 + straggling(load, self.constants))
        # More chunks shrink the bubble and cost time themselves. The sum is least where the two are equal.
        whole_bubble_s, chunks_s = (
            (pp - 1) * stage_s * (least_bubble > 0),
            load.micro_batches * self.constants.chunk_s,
        )
        vpp = np.clip(
            np.sqrt(whole_bubble_s / np.maximum(chunks_s, 1e-12)), 1, 1 / np.maximum(least_bubble, 1e-12)
        )
        seconds: Array = busy_s + whole_bubble_s / vpp + (vpp - 1) * chunks_s
        return seconds

    def needed_gib(self) -> Amount:
        """The layers' weights, gradients and optimiser state, shared out evenly."""
        load, meshes, state, zero = self.load, self.load.meshes, self.load.state, self.load.layouts.zero
        weights_from = 2 if load.framework.fully_sharded else 3
        sharded = (
            state.weight * (zero >= weights_from)
            + state.gradient * (zero >= 2)
            + state.optimizer * (zero >= 1)
        )
        whole = state.weight + state.gradient + state.optimizer - sharded
        size: Amount = sum(
            load.spread(load.in_all_layers(amounts)) * (whole + sharded / meshes.spread(shards))
            for amounts, shards in (
                ([kind.parameters for kind in load.kinds], meshes.shards),
                ([kind.expert_parameters for kind in load.kinds], meshes.expert_shards),
            )
        )
        return size / load.layouts.pp / GIB + load.device.runtime_gib
