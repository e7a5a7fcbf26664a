"""What a snapshot at every step costs on the test device, blocking and in the background.

A step is one kernel of a second and an optimiser's step. The device is slowed so that a copy of the state
takes half of that. The time is that of the whole run, until the last snapshot is whole.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

import hf_runtime

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simdev

STEP_S, STEPS, TENSORS, ELEMENTS = 1.0, 10, 16, 1 << 16


def main() -> None:
    device = simdev.load()
    model = torch.nn.ParameterList(torch.randn(ELEMENTS) for _ in range(TENSORS)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)
    for parameter in model:
        parameter.grad = torch.ones(ELEMENTS).to(device)
    optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    torch.ops.simdev.set_copy_speed(2 * TENSORS * model[0].nbytes / (STEP_S / 2))
    with tempfile.TemporaryDirectory() as folder:
        checkpointer, times_s = hf_runtime.Checkpointer(folder), {}
        for step in range(2):  # these allocate the memory
            checkpointer.snapshot(step, state)
        for name, background in {"none": None, "blocking": False, "background": True}.items():
            began = time.perf_counter()
            for _ in range(STEPS):
                if background is not None:
                    checkpointer.snapshot(step := step + 1, state, background=background)
                torch.ops.simdev.sleep(STEP_S)
                optimizer.step()
            checkpointer.wait()
            torch.accelerator.synchronize()
            times_s[name] = time.perf_counter() - began
            print(
                f"{name:12}{times_s[name] / STEPS:7.3f} s a step {times_s[name] / times_s['none'] - 1:+7.1%}"
            )


if __name__ == "__main__":
    main()
