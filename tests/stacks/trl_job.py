"""The script that `trl sft` starts, with faults. Accelerate is told that the CPUs are devices that can shard."""

import runpy
import sys

import accelerate
import faults
import transformers.trainer


class Faults(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        faults.working_on(state.global_step + 1)

    on_pre_optimizer_step = on_substep_end

    def on_train_end(self, args, state, control, model, **_):
        faults.ends_with(model.parameters())


if "--deepspeed" in sys.argv:
    import deepspeed.comm.torch  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
if "--fsdp" in sys.argv:
    begin = accelerate.PartialState.__init__

    def begin_as_if_on_devices(self, *args, **kwargs):
        begin(self, True, **kwargs)
        if self.distributed_type == accelerate.DistributedType.MULTI_CPU:
            self.distributed_type = accelerate.DistributedType.MULTI_GPU

    accelerate.PartialState.__init__ = begin_as_if_on_devices
transformers.trainer.DEFAULT_CALLBACKS.append(Faults)
runpy.run_module("trl.scripts.sft", run_name="__main__", alter_sys=True)
