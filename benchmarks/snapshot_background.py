"""What a snapshot at every step costs on the test device, blocking and in the background.

A step is one kernel of a second and an optimiser's step. The device is slowed so that a copy of the state
takes half of that. The time is that of the whole run, until the last snapshot is whole.
The first two snapshots are timed apart, with memory that takes 0.4 of a step to pin for each copy.
They also start the keeper.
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
    size_bytes, runtime = 2 * TENSORS * model[0].nbytes, torch.npu.npurt()
    torch.ops.simdev.set_copy_speed(size_bytes / (STEP_S / 2))
    pin = runtime.npuHostRegister

    def pin_slowly(address: int, size: int, flags: int) -> int:
        time.sleep(0.4 * STEP_S * size / size_bytes)
        return int(pin(address, size, flags))

    runtime.npuHostRegister, torch.npu.npurt = pin_slowly, lambda: runtime

    def step_s(checkpointer: hf_runtime.Checkpointer, steps: range, background: bool | None) -> float:
        began = time.perf_counter()
        for step in steps:
            if background is not None:
                checkpointer.snapshot(step, state, background=background)
            torch.ops.simdev.sleep(STEP_S)
            optimizer.step()
        checkpointer.wait()
        torch.accelerator.synchronize()
        return (time.perf_counter() - began) / len(steps)

    with tempfile.TemporaryDirectory() as folder:
        (plain := hf_runtime.Checkpointer(folder)).snapshot(0, {})  # which imports what it needs
        plain_s = step_s(plain, range(STEPS), None)
        print(f"{'none':12}{plain_s:7.3f} s a step")
        for name, background in {"blocking": False, "background": True}.items():
            checkpointer = hf_runtime.Checkpointer(Path(folder, name))
            first, later = (
                step_s(checkpointer, each, background) / plain_s - 1
                for each in (range(2), range(2, 2 + STEPS))
            )
            print(f"{name:12}{later:+7.1%}, and {first:+.1%} in the first two")


if __name__ == "__main__":
    main()
