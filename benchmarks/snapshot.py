"""A snapshot of 512 MiB, beside a plain copy of that state and `torch.distributed.checkpoint.async_save`.

The state is a model with AdamW's moments, in 384 tensors. A plain copy is `copy_` of each into memory that has
been written before. Each rank has one thread, and all ranks do the same thing at the same time. Two
launchers on loopback stand for two nodes, whose memory includes each other's replicas.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20
LAYERS, WIDTH = 64, 836
ROUNDS = 15
CASES = {  # nodes, ranks on each, and whether the state is sharded
    "one rank": (1, 1, False),
    "two ranks, sharded": (1, 2, True),
    "two ranks, replicas": (1, 2, False),
    "two nodes, sharded": (2, 1, True),
}
# Between snapshots, by the number of nodes. The keeper takes its digests then, and the replicas travel.
STEP_S = {1: 0.4, 2: 1.5}
COLUMNS = ("copy, ms", "snapshot", "background", "async_save", "of which", "restore", "first one", "memory")
TARGETS = ("", "<= 1.5", "", "", "< 0.5", "<= 3", "", "<= 2")


def shared_bytes() -> int:
    """The pages behind the keeper's file, which has no name."""
    files = [path for path in Path("/proc/self/fd").iterdir() if os.path.realpath(path)[:10] == "/dev/shm/#"]
    return sum(path.stat().st_blocks * 512 for path in files)


def measure(case: str, folder: Path) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    import hf_runtime

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    nodes, _, is_sharded = CASES[case]
    if is_sharded:
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        weight.grad = weight.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    whole = [each.detach() for weight, own in optimizer.state.items() for each in (weight, *own.values())]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in whole]
    copies = [each.clone() for each in local]
    checkpointer = hf_runtime.Checkpointer(folder / "ours", keep=1)

    def timed(work: Callable, *arguments: object, **options: object) -> float:
        dist.barrier()
        began = time.perf_counter()
        work(*arguments, **options)
        slowest = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    def copy() -> None:
        for target, source in zip(copies, local, strict=True):
            target.copy_(source)

    def in_copies(work: Callable, *arguments: object, **options: object) -> float:
        """Each measurement has its own yardstick, so that drift affects both alike."""
        time.sleep(STEP_S[nodes])
        copies_s.append(timed(copy))
        return timed(work, *arguments, **options) / copies_s[-1]

    def async_save() -> None:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        pending.append(dcp.async_save(saved, checkpoint_id=folder / "torch", process_group=apart))

    copies_s, pending, apart = [], [], dist.new_group()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        checkpointer.snapshot(0, state)
        dist.barrier()
        os._exit(1)
    first_restore = in_copies(checkpointer.restore, state)  # in a new process, which must map the memory
    restores = [in_copies(checkpointer.restore, state) for _ in range(ROUNDS)]
    snapshots = [in_copies(checkpointer.snapshot, step, state) for step in range(1, ROUNDS + 3)][2:]
    dist.all_reduce(held := torch.tensor(shared_bytes() * (os.environ["LOCAL_RANK"] == "0")))
    memory = held.item() / sum(each.nbytes for each in whole)
    backgrounds, theirs = [], []
    for step in range(100, 104):  # the first warms up
        backgrounds.append(in_copies(checkpointer.save, step, state, background=True))
        checkpointer.wait()
        theirs.append(in_copies(async_save))
        pending.pop().result()
        if dist.get_rank() == 0:
            shutil.rmtree(folder / "torch")
    ours, peer = statistics.median(snapshots), statistics.median(theirs[1:])
    row = [statistics.median(copies_s) * 1000, ours, statistics.median(backgrounds[1:]), peer, ours / peer]
    row += [statistics.median(restores), first_restore, memory]
    if dist.get_rank() == 0:
        print(f"{case:20}" + "".join(f"{value:12.2f}" for value in row), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    if rank_of := parser.parse_args().rank_of:
        measure(rank_of[0], Path(rank_of[1]))
        return
    print("Times are in plain copies, and shared memory in states. `of which` is snapshot over async_save.")
    for name, cells in (("", COLUMNS), ("target", TARGETS)):
        print(f"{name:20}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
    for case, (nodes, ranks, _) in CASES.items():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meet = [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        flags = [*(meet if nodes > 1 else ["--standalone"]), f"--nproc-per-node={ranks}", "--max-restarts=1"]
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
            launcher, script = (
                [sys.executable, "-m", "hf_spawn", *flags],
                [__file__, "--rank-of", case, folder],
            )
            jobs = [
                subprocess.Popen([*launcher, f"--node-rank={n}", *script], stderr=log) for n in range(nodes)
            ]
            if {job.wait() for job in jobs} != {0}:
                sys.exit(Path(log.name).read_text())
    print(f"Load over the last minute: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
