import os
import random
import signal
import threading
import time

import pytest

import hf_runtime
from runtime_harness import on_ranks

torch = pytest.importorskip("torch")
dist = torch.distributed
RANKS = 4


def trials(rank, count):
    """Each trial is a new world's worth of state in the same processes, with a real SIGTERM."""
    results = []
    for seed in range(count):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        hf_runtime._notice.listener._listener = None
        hf_runtime.start()
        shared, own = random.Random(seed), random.Random(f"{seed}/{rank}")
        group = dist.new_group(backend="gloo")
        chosen, notice_step, delay_s = shared.randrange(RANKS), shared.randrange(5), shared.uniform(0, 0.01)
        begun, noticed_at = [0], []
        ours = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *frame: (ours(*frame), noticed_at.append(begun[0])))  # noqa: B023
        while True:
            if rank == chosen and begun[0] == notice_step:
                threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGTERM)).start()
            time.sleep(own.uniform(0, 0.002))
            if seed % 2:  # training's own collective, in which a rank that stopped late would hang
                dist.all_reduce(torch.ones(1), group=group)
            begun[0] += 1
            if hf_runtime.should_suspend(group):
                break
        results.append((begun[0], noticed_at, hf_runtime.should_suspend(group)))
        dist.barrier()
        dist.destroy_process_group(group)
    return results


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.stress)])
def test_all_ranks_stop_on_the_same_call_within_two_of_a_notice(count):
    by_rank = on_ranks(RANKS, trials, count, HF_RUNTIME_BACKEND="signals")
    for seed, trial in enumerate(zip(*by_rank, strict=True)):
        (stopped_at,) = {stop for stop, _, _ in trial}
        (noticed_at,) = (at for _, notices, _ in trial for at in notices)
        assert 1 <= stopped_at - noticed_at <= 2, f"seed {seed}"
        assert all(still for _, _, still in trial)


def in_pairs(rank):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    hf_runtime.start()
    if rank == 3:
        signal.raise_signal(signal.SIGUSR2)
    with torch.device("meta"):  # a tensor on the default device would have no value to read
        return [hf_runtime.should_suspend(pair) for _ in range(3)]


def test_a_group_agrees_among_itself_without_the_default_device():
    assert (
        on_ranks(4, in_pairs, HF_RUNTIME_BACKEND="signals") == [[False] * 3] * 2 + [[False, True, True]] * 2
    )


def without_cpu_collectives(rank, store):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers the backend

    dist.barrier()  # the other rank may still be connecting
    dist.destroy_process_group()
    dist.init_process_group("fake", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    hf_runtime.start()
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)
    return [hf_runtime.should_suspend() for _ in range(2)]


def test_votes_never_use_the_jobs_own_backend(tmp_path):
    """The `fake` backend moves no data, so it stands in for an NCCL or HCCL that must be left alone."""
    answers = on_ranks(2, without_cpu_collectives, str(tmp_path / "store"), HF_RUNTIME_BACKEND="signals")
    assert answers == [[False, True]] * 2
