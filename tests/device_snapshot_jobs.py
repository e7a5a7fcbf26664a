"""Jobs on the test device, for test_device_snapshots.py. The first argument names one."""

import copy
import functools
import os
import random
import signal
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import hf_runtime
import runtime_fp8
import simdev

DEVICE = simdev.load()
CHECKPOINTER = hf_runtime.Checkpointer("checkpoints")


def build(size=1000):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.arange(float(size)).to(DEVICE))
    model.register_buffer("count", torch.zeros(3).to(DEVICE))
    model.weight.grad = torch.ones(size).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5, foreach=False)
    optimizer.step()
    return model, optimizer, {"model": model, "optimizer": optimizer}


def values(model, optimizer):
    found = (model.weight, model.count, optimizer.state[model.weight]["momentum_buffer"])
    return [each.detach().cpu().tolist() for each in found]


def restored(size=1000):
    torch.ops.simdev.set_copy_speed(0)
    model, optimizer, state = build(size)
    return CHECKPOINTER.restore(state), values(model, optimizer)


def as_at_the_call(pins="yes"):
    if pins == "no":
        torch.npu.npurt = lambda: types.SimpleNamespace(npuHostRegister=lambda *_: 107000)
    model, optimizer, state = build()
    expected = values(model, optimizer)
    CHECKPOINTER.snapshot(0, state)  # which starts the keeper
    torch.ops.simdev.set_copy_speed(40_000)
    torch.ops.simdev.sleep(2)
    reached = torch.accelerator.current_stream().record_event()
    CHECKPOINTER.snapshot(1, state, background=True)
    model.count.add_(torch.ones(()))
    optimizer.step()
    assert reached.query() == (pins == "no"), "the host waits only for memory that is not pinned"
    assert restored() == (1, expected)


def paced_by_the_slowest_device():
    """Only the second rank's copy is slow, and only its device can tell. The clock is given, 10 s a step."""
    from hf_runtime._trainers.cadence import Cadence
    from hf_runtime._trainers.snapshots import SnapshotStore

    dist.init_process_group("gloo")
    state, now, taken = build()[2], [0.0], []
    state["ballast"] = torch.zeros(1000, device=DEVICE)
    store = SnapshotStore(Path("out").absolute(), None, is_optional=True)
    store._cadence = Cadence(None, lambda: now[0])
    torch.ops.simdev.set_copy_speed(4000 * dist.get_rank())
    with mock.patch("hf_runtime._trainers.snapshots.time", monotonic=lambda: 0):
        for step in range(1, 10):
            now[0] += 10
            store.reached(step, lambda step=step: not taken.append(step), lambda: (state, b""))
            torch.accelerator.synchronize()
    assert taken == [1, 3, 5], taken
    dist.all_gather_object(by_rank := [None, None], taken)
    assert by_rank[0] == by_rank[1]


def early_write(kind):
    model, optimizer, state = build()
    first, one = values(model, optimizer), torch.ones(())
    blocker = torch.nn.Parameter(torch.zeros(1000, device=DEVICE))  # the weight is copied after this
    ahead = {"blocker": blocker, "ahead": torch.optim.SGD([blocker], lr=1)}

    def snapshot_and_write(step):
        before = values(model, optimizer)
        torch.ops.simdev.set_copy_speed(8_000)
        CHECKPOINTER.snapshot(step, ahead | state, background=True)
        model.weight.data.mul_(-one) if kind == "negated" else model.weight.data[7:8].add_(one)
        if kind == "undone":  # as when averaged weights are swapped in for an evaluation
            torch.ops.simdev.sleep(1.5)
            model.weight.data[7:8].sub_(one)
        torch.ops.simdev.set_copy_speed(0)
        model_again, optimizer_again, again = build()
        step = CHECKPOINTER.restore(again, partial=True)
        return before, (step, values(model_again, optimizer_again))

    CHECKPOINTER.snapshot(1, ahead | state)
    CHECKPOINTER._store.writer._spare.task.join()  # so that the call itself queues every copy
    assert snapshot_and_write(2)[1] == (1, first)
    before, found = snapshot_and_write(3)
    assert found == (3, before)


def watch_pins(on_pin):
    real = torch.npu.npurt()
    register = real.npuHostRegister
    real.npuHostRegister = lambda address, size, flags: (on_pin(size), register(address, size, flags))[1]
    torch.npu.npurt = lambda: real


def first_in_the_background():
    """The weights' memory is pinned only once the script has gone on, and their next step still waits."""
    model, optimizer, state = build(size := 3 << 20)
    expected, has_gone_on = values(model, optimizer), threading.Event()

    def on_pin(size_bytes):
        if size_bytes > 4096:  # the buffer is copied at the call
            assert threading.current_thread() is not threading.main_thread()
            has_gone_on.wait()

    watch_pins(on_pin)
    optimizer.register_step_pre_hook(lambda *_: has_gone_on.set())
    CHECKPOINTER.snapshot(1, state, background=True)
    optimizer.step()
    assert restored(size) == (1, expected)


def second_copy_ahead():
    model, optimizer, state = build(size := 3 << 20)
    pins = []
    watch_pins(lambda _: pins.append(threading.current_thread() is threading.main_thread()))
    CHECKPOINTER.snapshot(1, state)
    CHECKPOINTER._store.writer._spare.task.join()
    for step in (2, 3, 4):
        optimizer.step()
        CHECKPOINTER.snapshot(step, state)
    assert pins == [True] * 7 + [False] * 7  # three chunks each of weight and momentum, and the buffer
    assert restored(size) == (4, values(model, optimizer))


def room_goes_after_the_call():
    from hf_runtime._checkpoint.memory import arena, cgroup

    model, optimizer, state = build()
    cgroup.exceeded_limit = lambda *_: (
        None if threading.current_thread() is threading.main_thread() else 1 << 30
    )
    CHECKPOINTER.snapshot(1, state, background=True)
    optimizer.step()
    try:
        CHECKPOINTER.wait()
    except hf_runtime.CheckpointError as error:
        assert isinstance(error.__cause__, arena.NoRoomError)
        print(error)
    CHECKPOINTER.snapshot(2, state)
    assert restored() == (2, values(model, optimizer))


def private_format():
    """In such a format, a view is of other bytes, or is a copy."""
    private = set()

    class NoViews(TorchDispatchMode):
        def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
            is_view = operator.is_view and operator is not torch.ops.aten.detach.default
            assert not (is_view and args[0].data_ptr() in private), operator
            return operator(*args, **kwargs or {})

    sys.modules["torch_npu"] = types.SimpleNamespace(
        get_npu_format=lambda each: 29 if each.data_ptr() in private else 2
    )
    keeps = (
        CHECKPOINTER.snapshot,
        functools.partial(CHECKPOINTER.snapshot, background=True),
        CHECKPOINTER.save,
    )
    for step, keep in enumerate(keeps):
        (model, optimizer, state), (other, its_optimizer, fresh) = build(), build()
        for _ in range(step + 1):
            optimizer.step()
        private = {model.weight.data_ptr(), other.weight.data_ptr()}
        with NoViews():
            keep(step, state)
            assert CHECKPOINTER.restore(fresh) == step
        assert values(other, its_optimizer) == values(model, optimizer)


def fp8():
    """Its inner tensors are copied late, as other weights are, so an early write voids the snapshot."""

    def build(seed):
        codes, scale = torch.full((8, 8), seed, dtype=torch.uint8).to(DEVICE), torch.ones(1).to(DEVICE)
        model = torch.nn.ParameterList([torch.nn.Parameter(runtime_fp8.Cached(codes, scale))])
        return codes, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}

    (codes, state), (restored_codes, fresh), has_written = build(1), build(0), threading.Event()
    watch_pins(lambda _: threading.current_thread() is threading.main_thread() or has_written.wait())
    CHECKPOINTER.snapshot(1, state, background=True)
    codes.add_(torch.ones((), dtype=torch.uint8))
    torch.accelerator.synchronize()
    has_written.set()
    CHECKPOINTER.snapshot(2, state, background=True)
    assert CHECKPOINTER.restore(fresh) == 2 and restored_codes.cpu().unique().tolist() == [2]


def replicas():
    from hf_runtime._checkpoint.memory.protocol import Purpose

    dist.init_process_group("gloo")
    model, optimizer, state = build(size := 3 << 20)
    model.weight.data[-1:].add_(
        torch.tensor(float(dist.get_rank()))
    )  # only the last of its three chunks differs
    expected = values(model, optimizer)
    CHECKPOINTER.snapshot(1, state, background=True)
    CHECKPOINTER.wait()
    dist.barrier()
    calls = CHECKPOINTER._store.writer.find_keeper().calls
    ((snapshot_id, _),) = calls.hold_all(Purpose.SAVE).held.items()
    first, second = (set(calls.held(Purpose.SAVE, (rank, snapshot_id)).extents) for rank in range(2))
    assert len(first - second) == 1 and len(first) > 6
    calls.release(Purpose.SAVE)
    assert restored(size) == (1, expected)


def train(kills):
    """Logs a digest after each step and each resume. A seeded timer kills each of the first attempts."""
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    average, model = copy.deepcopy(model).to(DEVICE), model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    state = {"model": model, "average": average, "optimizer": optimizer}
    step = CHECKPOINTER.restore(state) or 0
    log = Path("steps").open("a", buffering=1)  # noqa: SIM115 - until the kill

    def tell(word):
        found = [*model.state_dict().values(), *average.state_dict().values()]
        found += [each for own in optimizer.state.values() for each in own.values()]
        print(word, step, hash(tuple(each.cpu().double().sum().item() for each in found)), file=log)

    tell("resumed")
    draws, first = random.Random(attempt), step
    while attempt < int(kills) or step < int(os.environ.get("UNTIL", first + 3)):
        optimizer.zero_grad()
        model(torch.randn(4, 8).to(DEVICE)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            for own, mean in zip(model.parameters(), average.parameters(), strict=True):
                own.data.clamp_(-0.3, 0.3)
                mean.lerp_(own, 0.1)
        step += 1
        tell("trained")
        if int(kills):
            torch.ops.simdev.set_copy_speed(200_000)
            torch.ops.simdev.sleep(0.005)
            CHECKPOINTER.snapshot(step, state, background=True)
        if step == first + 3 and attempt < int(kills):
            signal.setitimer(signal.ITIMER_REAL, draws.uniform(0.001, 0.15))  # whose signal kills


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
