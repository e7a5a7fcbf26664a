"""`python -m torchtitan.train` on a CPU, with faults."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import faults
import torch
import torch._dynamo
import torch.distributed.checkpoint  # Both before the device is mocked.
from torch.distributed.fsdp import FSDPModule

for name in ("torch.utils.tensorboard", "torchtitan.models.moe.kernels"):
    sys.modules[name] = mock.MagicMock()
device = mock.MagicMock(
    get_device_name=lambda _: "cpu",
    current_device=lambda: 0,
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
)
with mock.patch.multiple(
    torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: device
):
    from torchtitan.components.checkpoint import CheckpointManager
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models import llama3  # noqa: E402

vars(llama3.llama3_args["debugmodel"]).update(dim=32, n_layers=2, n_heads=4, vocab_size=128, multiple_of=8)
distributed.set_pg_timeouts = lambda **_: None
divide, wait = (
    FSDPModule.set_gradient_divide_factor,
    CheckpointManager.maybe_wait_for_staging,
)
trainer = None


def divide_after_sums(self, factor):
    """gloo has no weighted sum."""
    divide(self, factor)
    self.set_force_sum_reduction_for_comms(True)


def before_the_update(self):
    global trainer
    trainer = self.states["train_state"]
    faults.working_on(trainer.step)
    wait(self)


FSDPModule.set_gradient_divide_factor, CheckpointManager.maybe_wait_for_staging = (
    divide_after_sums,
    before_the_update,
)
runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)
if trainer:
    faults.ends_with(each for part in trainer.model_parts for each in part.parameters())
