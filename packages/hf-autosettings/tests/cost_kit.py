"""A toy cluster with round numbers, on which each term of the cost model can be worked out by hand.

The constants are neutral, so a test sets only those of the term that it checks.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from hf_autosettings import Layout
from hf_autosettings._cost.estimate import CostModel
from hf_autosettings._cost.memory import memory_of
from hf_autosettings._cost.step_time import step_time_of, times_by_cause
from hf_autosettings._model.model import Model
from hf_autosettings._model.stack import Block, Stack
from hf_autosettings._model.work import Work
from hf_autosettings._spec.columns import Layouts, columns_of
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import load_device
from hf_autosettings._spec.framework import Framework

PEAK, COPY, LINK, ADAPTER = 100e12, 850e9, 100e9, 10e9  # FLOP/s, and bytes a second. A node has four devices.
HIDDEN, SEQ_LEN = 1000, 512
DEVICE = replace(
    load_device("h100-sxm-80gb"),
    bf16_tflops=100,
    fp32_tflops=10,
    fp8_tflops=300,
    power_w=0,
    memory_bandwidth_gb_s=1000,
    link_bandwidth_gb_s=100,
    devices_per_node=4,
    runtime_gib=1.5,
    memory_gib=80,
)
FRAMEWORK = Framework("toy", sources=(), dimensions=(), zero=(), recompute=())
_ZEROS = "latency congestion straggling launch tail handover overlap_loss communicator headroom accumulation stall padding chunk"
NEUTRAL = Constants(
    **{f.name: float(not any(word in f.name for word in _ZEROS.split())) for f in fields(Constants)}
)


@dataclass(frozen=True)
class Fixed(Block):
    """Does the same work under any layout."""

    amounts: Work

    def work(self, shard):
        return self.amounts


def fixed(**amounts):
    return (
        Fixed(Work(**{name: each if name == "redone" else float(each) for name, each in amounts.items()})),
    )


def busy(seconds, **amounts):
    """A layer whose forward and backward passes take this long together."""
    return fixed(matmul_flops=seconds / 3 * PEAK, **amounts)


class Toy:
    def __init__(
        self, *layers, front=(), back=(), mtp=(), batches=1, device=(), framework=(), constants=(), **layout
    ):
        layout = Layout(**layout)
        self.cost = CostModel(
            Model("toy", HIDDEN, Stack.of(front, layers, back), mtp=mtp),
            replace(DEVICE, **dict(device)),
            replace(FRAMEWORK, **dict(framework)),
            replace(NEUTRAL, **dict(constants)),
        )
        job = {"seq_len": SEQ_LEN, "global_batch": batches * layout.dp * layout.micro_batch}
        self.rows = Layouts(
            {
                **job,
                "devices_per_node": 4,
                "node_network_gbps": 320.0,
                "nvlink_domain": 4,
                **columns_of([layout]),
            }
        )
        self.load = self.cost.workload(self.rows, every_stage=True)

    @property
    def step(self):
        with np.errstate(invalid="ignore"):  # Some toys do no work at all.
            return step_time_of(self.load, self.cost.constants)

    def seconds(self, cause):
        return times_by_cause(self.load, self.step)[cause].item()

    def bytes(self, kind):
        """For each stage."""
        return memory_of(self.load, self.cost.constants).by_kind[kind][:, 0].tolist()
