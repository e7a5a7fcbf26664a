"""Trains examples/train.py through seeded faults, beside a run that has none.

It takes a snapshot at every step. Three fifths of the faults hit jobs on one node, under the manager, and the rest
jobs on two nodes with a spare. Every loss that they print must be the other run's, bit for bit, and nothing may be
left behind.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from jobs.soaked import EXAMPLES, Job, OneNode, SoakError, TwoNodes, module, send

GLOBAL_BATCH = 4
DEVICES = 2
SAVE_EVERY = 3
FAULTS_PER_JOB = 50
PRINT_EVERY = 20  # as the example does


def plan() -> dict:
    config = EXAMPLES / "config.json"
    job = ["--model", config, "--device", "cpu", "--devices", DEVICES, "--global-batch", GLOBAL_BATCH]
    job += ["--seq-len", json.loads(config.read_text())["n_positions"]]
    plain = ["--tp", 1, "--pp", 1, "--cp", 1, "--zero", 0, "--recompute", "none"]
    found = subprocess.check_output(module("hf_autosettings", "search", *job, *plain, "--json"))
    return json.loads(found)["layouts"][0]


def suspend(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    job.commands[0].send_signal(signal.SIGUSR2)


def kill_rank(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    ranks[victim].kill()


def kill_keeper(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    """The job outlives that. So a rank follows, before or after the next keeper has a snapshot."""
    keepers = job.keepers()
    keepers[victim % len(keepers)].kill()
    time.sleep(luck)
    ranks[victim].kill()


def kill_launcher(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    next(parent for parent in ranks[victim].parents() if parent.ppid() == job.commands[0].pid).kill()


def kill_manager(job: OneNode, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    manager = job.commands.pop()
    manager.kill()
    manager.wait()
    job.start()


def lose_node(job: TwoNodes, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    job.replace_node_of(ranks[victim])


def hang(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    ranks[victim].suspend()


def kill_in_save(job: Job, ranks: list[psutil.Process], victim: int, luck: float) -> None:
    """Freezes the ranks first, to be sure that the save is still under way."""
    delay_s = luck * 0.03
    while True:
        job.wait_for("a save beginning", job.is_saving, 0.001)
        time.sleep(delay_s)
        send(ranks, signal.SIGSTOP)
        if caught := job.is_saving():
            ranks[victim].kill()
        send(ranks, signal.SIGCONT)
        if caught:
            return
        delay_s /= 4


# The first eight are one of each kind.
FAULTS = [
    *((OneNode, each) for each in (suspend, kill_rank, kill_launcher, kill_manager, hang, kill_in_save)),
    (TwoNodes, lose_node),
    (OneNode, kill_keeper),
    *((TwoNodes, each) for each in (kill_rank, hang, lose_node, kill_rank, kill_in_save, lose_node, hang)),
    *((OneNode, each) for each in (kill_rank, hang, kill_in_save, kill_rank, kill_rank)),
]


def inject(job: Job, faults: list[Callable], dice: random.Random) -> None:
    dice.shuffle(faults)
    ranks = job.wait_for_new_ranks([])
    job.wait_for_save()
    period_s = job.wait_for_save()
    for number, fault in enumerate(faults, 1):
        job.wait_for_save()  # which shows that the job is back
        time.sleep(dice.random() * min(period_s, 2))
        ranks = job.wait_for_new_ranks([])  # A busy machine can look like a hang, and cost a restart.
        began, last = time.monotonic(), job.last_save()
        if number == len(faults):
            job.end_after((int(last[5:13]) // PRINT_EVERY + 3) * PRINT_EVERY)
        fault(job, ranks, dice.randrange(job.size), dice.random())
        ranks = job.wait_for_new_ranks(ranks)
        what = f"{job.folder.name:12}{number:4} {fault.__name__:13}"
        print(f"{what} after {last}, training again in {time.monotonic() - began:.1f} s")


def train(job: OneNode | TwoNodes, faults: list[Callable], seed: str) -> set[tuple[int, str]]:
    began = time.monotonic()
    with contextlib.closing(job):
        try:
            job.start()
            if faults:
                inject(job, faults, random.Random(seed))
            losses = job.losses()
        except SoakError as error:
            raise SoakError(f"{error}. The log ends:\n{job.log.read_text()[-4000:]}") from None
        if left := job.leftovers():
            raise SoakError(f"left behind: {', '.join(left)}")
    name, (last, loss) = job.folder.name, max(losses, default=(0, ""))
    print(f"{name}: {len(faults)} faults, step {last} loss {loss}, in {time.monotonic() - began:.0f} s")
    if resumes := job.resumes():
        unsaved = sum(step % SAVE_EVERY > 0 for step in resumes)
        print(f"{name}: {unsaved} of {len(resumes)} resumes were from a step between two periodic saves")
    if last != job.steps:
        raise SoakError("the last loss is missing")
    return losses


def parts_of(count: int) -> list[tuple[type, list[Callable]]]:
    """The jobs that share the faults."""
    by_kind = {}
    for number in range(count):
        kind, fault = FAULTS[number % len(FAULTS)]
        by_kind.setdefault(kind, []).append(fault)
    starts = range(0, count, FAULTS_PER_JOB)
    parts = [(kind, faults[at : at + FAULTS_PER_JOB]) for at in starts for kind, faults in by_kind.items()]
    return [(kind, faults) for kind, faults in parts if faults]


def soak(folder: Path, count: int, seed: int, hang_timeout_s: float, at_once: int) -> None:
    layout, parts = plan(), parts_of(count)
    print(f"dp={layout['dp']} micro_batch={layout['micro_batch']}, seed {seed}")
    subprocess.run(module("hf_dist_npu", "doctor", "--backend", "gloo", "--ranks", layout["dp"]), check=True)
    script = [EXAMPLES / "train.py", "--global-batch", GLOBAL_BATCH, "--micro-batch", layout["micro_batch"]]
    expected: set[tuple[int, str]] = set()
    lock = threading.Lock()

    def straight(steps: int) -> set[tuple[int, str]]:
        """The losses of a run without faults, saves or snapshots, at least up to `steps`."""
        with lock:
            if max(expected, default=(0,))[0] < steps:
                never = ["--save-every", steps + 1, "--snapshot-every", steps + 1]
                job = OneNode(folder / f"straight-{steps}", layout["dp"], [*script, *never])
                job.end_after(steps)
                expected.update(train(job, [], ""))
            return set(expected)

    def run_part(number: int, kind: type, faults: list[Callable]) -> int | None:
        """How many losses it printed. None if it failed."""
        name = f"{kind.__name__}-{number}"
        words = ["--hang-timeout", hang_timeout_s, *script, "--save-every", SAVE_EVERY]
        try:
            losses = train(job := kind(folder / name, layout["dp"], words), faults, f"{seed}-{number}")
            # A line may be missing: what the job prints after its manager is killed has no reader.
            if different := losses - straight(job.steps):
                raise SoakError(f"these losses differ: {sorted(different)[:4]}")
        except SoakError as error:
            print(f"{name} failed: {error}")
            return None
        print(f"{name} passed")
        return len(losses)

    with ThreadPoolExecutor(at_once) as pool:
        runs = [pool.submit(run_part, number, *part) for number, part in enumerate(parts)]
    if None in (printed := [each.result() for each in runs]):
        sys.exit(f"The soak failed in {printed.count(None)} of {len(printed)} jobs.")
    print(f"All {sum(printed)} printed losses are the same, bit for bit, and nothing is left behind.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hang-timeout", type=float, default=6, metavar="SECONDS")
    parser.add_argument("--at-once", type=int, default=1, metavar="JOBS")
    args = parser.parse_args()
    if min(args.faults, args.at_once) < 1:
        parser.error("--faults and --at-once must be 1 or more")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="hf-soak-") as scratch:
        soak(Path(scratch), args.faults, args.seed, args.hang_timeout, args.at_once)


if __name__ == "__main__":
    main()
