"""1F1B (arXiv:2104.04473, section 2.2.1): after a warm-up, each forward pass is followed by a backward pass."""

from collections.abc import Iterator

import numpy as np

from hf_autosettings._cost.schedules.base import Direction, Pass, Schedule
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.rule import Rule


class OneFOneB(Schedule):
    name = "1f1b"

    def suits(self, layouts: Layouts) -> Amount:
        return layouts.vpp == 1

    def order(self, stage: int, pp: int, vpp: int, micro_batches: int) -> list[Pass]:
        forward = [Pass(Direction.FORWARD, stage, batch) for batch in range(micro_batches)]
        backward = [Pass(Direction.BACKWARD, stage, batch) for batch in range(micro_batches)]
        return alternate(forward, backward, warm_up=pp - 1 - stage)

    def bubble(self, layouts: Layouts, weight_share: Amount) -> Amount:
        return 1.0

    def in_flight(self, layouts: Layouts, stage: Amount, micro_batches: Amount) -> Amount:
        return np.minimum(layouts.pp - stage, micro_batches)

    def rules(self, framework: Framework) -> Iterator[Rule]:
        if (
            framework.fully_sharded and "pp" not in framework.dimensions_on_request
        ):  # torch.distributed.pipelining insists.
            yield Rule(
                "pp dp micro_batch",
                lambda x: x.global_batch // (x.dp * x.micro_batch) >= x.pp,
                f"{framework.name} needs at least as many micro-batches as stages",
            )


def alternate(forward: list[Pass], backward: list[Pass], warm_up: int) -> list[Pass]:
    passes = forward[:warm_up]
    for done, each in enumerate(backward):
        passes += [*forward[warm_up + done : warm_up + done + 1], each]
    return passes
