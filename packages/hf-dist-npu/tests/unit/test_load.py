"""doctor's load, on a device with a given clock. Its three peers keep a steady speed."""

from types import SimpleNamespace

import pytest
import torch

from hf_dist_npu._checks import load
from hf_dist_npu._checks.links import Expected, Judge, Member

SIDE, PRODUCT_S, SYNCHRONIZE_S = 8, 0.001, 0.001
JUDGE = Judge(2.5, Expected(), by_noise=True)


class Device:
    """It is rank 0's world too. `slowdown` is a function of the time."""

    rank, device = 0, torch.device("meta")

    def __init__(self, slowdown):
        self.slowdown, self.now_s, self.busy_s, self.queued = slowdown, 0.0, 0.0, 0
        self.accelerator = self

    def mm(self, a, b):
        self.queued += 1

    def synchronize(self):
        work_s, self.queued = self.queued * PRODUCT_S * self.slowdown(self.now_s), 0
        self.busy_s += work_s
        self.now_s += work_s + SYNCHRONIZE_S

    def table(self, row):
        return [row, *[[2 * SIDE**3 / PRODUCT_S / 1e9] * len(row)] * 3]


@pytest.fixture
def named(monkeypatch):
    def run(device, load_s):
        monkeypatch.setattr(load, "shape", lambda world: (SIDE, torch.float32))
        monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: device.now_s))
        monkeypatch.setattr(torch, "mm", device.mm)
        members = [Member(rank, 0, "host", f"cuda:{rank}") for rank in range(4)]
        return list(JUDGE.slow_ranks(*load.run(device, members, JUDGE, load_s)))

    return run


def test_a_sound_device_is_kept_busy_for_the_whole_load_and_no_longer(named):
    device = Device(lambda now_s: 1)
    assert named(device, 30) == []
    assert 30 <= device.now_s < 36
    assert device.busy_s > 0.98 * device.now_s


@pytest.mark.parametrize(("load_s", "ranks"), [(30, [0]), (3, [])])
def test_a_device_that_throttles_once_it_is_hot_is_named_only_by_a_long_load(named, load_s, ranks):
    assert named(Device(lambda now_s: 1.2 if now_s > 15 else 1), load_s) == ranks


def test_a_device_that_is_slow_for_a_while_is_not_named(named):
    assert named(Device(lambda now_s: 2 if 15 < now_s < 45 else 1), 30) == []
