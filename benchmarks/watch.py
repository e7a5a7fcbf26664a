"""What watching a job costs, and how well it names stragglers, leaves healthy jobs alone and accounts for time.

Every trial is one attempt of real gloo ranks, whose compute is a sleep. A restart begins the next trial.
With --device, that sleep and the collectives are on tests/simdev, and the last rank alone logs the loss in each step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hf_spawn

JOB = """\
import os, random, sys, time
import torch, torch.distributed as dist, hf_spawn
dist.init_process_group("gloo")
rank, size, attempt = dist.get_rank(), dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
seed = int(sys.argv[1]) + attempt
shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
plain = torch.nn.Linear(8, 1)
model = torch.nn.parallel.DistributedDataParallel(plain) if seed % 2 else plain
optimizer = torch.optim.AdamW(model.parameters())

def step(seconds):
    time.sleep(seconds)
    model(torch.ones(8)).sum().backward()
    if model is plain:
        dist.all_reduce(plain.weight.grad)
    optimizer.step()

def wait_for_device(): pass

if os.environ["ON_DEVICE"]:
    import simdev, simdev.collectives
    loss, steps, wait_for_device = torch.ones(()).to(simdev.load()), 0, torch.accelerator.synchronize
    simdev.collectives.install()
    plain(torch.ones(8)).sum().backward()

    def step(seconds):
        global steps
        steps += 1
        torch.ops.simdev.sleep(seconds)
        dist.all_reduce(loss)
        optimizer.step()
        if rank == size - 1 or steps % 3 == 0:  # a real device's queue has an end too
            loss.item()

def next_trial():
    wait_for_device()
    time.sleep(0.3)  # the launcher looks five times a second
    dist.barrier()
    os._exit(3)
"""
STRAGGLER = """
onset = 0 if seed % 4 < 2 else 25
for number in range(onset + 30):
    is_slow = rank == seed % size and number >= onset
    step(0.08 * shared.uniform(0.8, 1.2) * own.uniform(0.95, 1.05) * (1.3 if is_slow else 1))
next_trial()
"""
HEALTHY = """
class SlowToPickle:
    def __init__(self, seconds): self.seconds = seconds
    def __reduce__(self): time.sleep(self.seconds); return int, ()

def evaluate(seconds):
    for _ in range(int(seconds / 0.05)):
        time.sleep(0.05); dist.all_reduce(plain(torch.ones(8)).detach())

def announced(seconds):
    with hf_spawn.phase("evaluation"):
        time.sleep(seconds * (rank == 0))

def save(seconds):
    if rank == 0:
        torch.save(SlowToPickle(seconds), f"{seed}.pt")

for number in range(1, 61):
    step(0.06 * shared.uniform(0.5, 2) * own.uniform(0.75, 1.25))
    if number % 15 == 0:  # in one run of five, the first of these outlasts the limit that `auto` has learnt
        shared.choice([evaluate, announced, save])(35 if number == 15 and seed % 5 == 0 else shared.uniform(0.3, 2))
next_trial()
"""
# Rank 0 times what it does by itself, and writes that to a file.
ACCOUNTING = """
import json
truth = dict.fromkeys(["training", "saving", "restoring", "stalled", "redone"], 0.0)
def timed(cause, work):
    global began
    work()
    truth[cause] += time.time() - began; began = time.time()
def catch_up():
    timed("redone" if number <= reached else "training", wait_for_device)
def in_phase(name, seconds, number):
    with hf_spawn.phase(name):
        if name == "saving": catch_up()
        time.sleep(seconds); hf_spawn.progress(number)

time.sleep(2)
first, last, reached = [(0, 27, 0), (20, 46, 27), (40, 80, 46)][attempt]
began = time.time()
timed("restoring", lambda: in_phase("restoring", 1, first))
for number in range(first + 1, last + 1):
    if number == 60:
        catch_up()
        timed("stalled", lambda: time.sleep(2.5))
    timed("redone" if number <= reached else "training", lambda: (step(0.2 * shared.uniform(0.9, 1.1)), hf_spawn.progress(number)))
    if number in (reached, last):
        catch_up()
    if number % 10 == 0:
        timed("saving", lambda: in_phase("saving", 0.6, number))
if rank == 0:
    json.dump(truth, open(f"truth-{attempt}.json", "w"))
dist.barrier()
if attempt == 0 and rank == 1: os.kill(os.getpid(), 9)
if attempt < 2: time.sleep(999)
"""
OVERHEAD = """\
import os, statistics, time
import torch, torch.distributed as dist, hf_spawn
if os.environ["ON_DEVICE"]:
    import simdev; simdev.load()
from torch.optim.optimizer import _global_optimizer_post_hooks as after, _global_optimizer_pre_hooks as before
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.Linear(8, 1)
optimizer, stateless = (torch.optim.SGD(model.parameters(), 1e-9, momentum) for momentum in (0.9, 0.0))
x, work = torch.ones(8), dist.all_reduce(torch.ones(1), async_op=True)
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, bias=False))
gradient_hooks = ddp.module.weight._post_accumulate_grad_hooks
model(x).sum().backward(); optimizer.step()
ours, wait = [(hooks, dict(hooks)) for hooks in (before, after, gradient_hooks)], type(work).wait

def added_us(watched, unwatched, enter=lambda is_watched: None):
    def once(function):
        enter(function is watched)
        began = time.perf_counter()
        for _ in range(10): function()
        return (time.perf_counter() - began) / 10 * 1e6
    return statistics.median(once(watched) - once(unwatched) for _ in range(1500))

def switch(is_watched):
    for place, found in ours:
        place.clear(); place.update(found if is_watched else {})

print(f"optimizer.step()     {added_us(lambda: optimizer.step(), lambda: optimizer.step(), switch):5.1f} us")
print(f"one with no state    {added_us(lambda: stateless.step(), lambda: stateless.step(), switch):5.1f} us")
print(f"DDP's backward pass  {added_us(lambda: ddp(x).sum().backward(), lambda: ddp(x).sum().backward(), switch):5.1f} us")
print(f"each collective      {added_us(lambda: wait(work), lambda: wait.__wrapped__(work)):5.1f} us")
print(f"progress()           {added_us(lambda: hf_spawn.progress(), lambda: None):5.1f} us")
"""
LAUNCHERS_AT_ONCE = 4


def launch(folder: Path, source: str, ranks: int, *flags: object, seed: int = 0) -> str:
    folder.mkdir()
    (folder / "job.py").write_text(source)
    words = ["--standalone", "--nproc-per-node", ranks, "--log-dir", ".", *flags, "job.py", seed]
    command = [sys.executable, "-m", "hf_spawn", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def trials(scratch: Path, source: str, count: int) -> list[tuple[int, int, list[dict]]]:
    """Each trial's seed, ranks and events."""
    each = -(-count // LAUNCHERS_AT_ONCE)

    def run(index: int) -> list[tuple[int, int, list[dict]]]:
        folder, ranks = scratch / str(index), 2 + index % 3
        launch(
            folder,
            JOB + source,
            ranks,
            "--max-restarts",
            each - 1,
            "--step-timeout",
            "auto",
            seed=index * each,
        )
        attempts: dict[str, list[dict]] = {}
        for event in map(json.loads, (folder / "events.jsonl").read_text().splitlines()):
            attempts.setdefault(event["attempt"], []).append(event)
        assert len(attempts) == each, f"only {len(attempts)} of {each} trials ran"
        return [(index * each + number, ranks, events) for number, events in enumerate(attempts.values())]

    with ThreadPoolExecutor(LAUNCHERS_AT_ONCE) as pool:
        return [trial for found in pool.map(run, range(LAUNCHERS_AT_ONCE)) for trial in found]


def stragglers(scratch: Path, count: int) -> None:
    delays, wrong, found = [], 0, trials(scratch, STRAGGLER, count)
    for seed, ranks, events in found:
        named = [event["straggler"] for event in events if event["kind"] == "straggled"]
        delays += [
            each["step"] - (0 if seed % 4 < 2 else 25) for each in named if each["rank"] == seed % ranks
        ][:1]
        wrong += any(each["rank"] != seed % ranks for each in named)
    print(
        f"a rank 1.3 times slower: named within 30 steps in {len(delays)} of {len(found)} trials, after "
        f"{statistics.median(delays):g} steps in the median; another rank in {wrong}"
    )


def healthy(scratch: Path, count: int) -> None:
    found = [events for _, _, events in trials(scratch, HEALTHY, count)]
    alarms = sum(any(event["kind"] in ("straggled", "stalled") for event in events) for events in found)
    cut_short = sum(
        events[-1]["account"]["step"] != 60 or events[-1]["incident"]["kind"] == "hang" for events in found
    )
    print(f"{len(found)} healthy runs under --step-timeout auto: {alarms} false alarms, {cut_short} killed")


def accounting(scratch: Path, count: int) -> None:
    began_at = time.time()
    launch(scratch / "job", JOB + ACCOUNTING, 2, "--max-restarts", 2, "--step-timeout", 5)
    wall_s = time.time() - began_at
    report = hf_spawn.read_report(scratch / "job")
    parts = [json.loads((scratch / f"job/truth-{attempt}.json").read_text()) for attempt in range(3)]
    truth = {cause: sum(part[cause] for part in parts) for cause in parts[0]}
    truth["stalled"] += 5  # the hang
    truth["waiting"] = began_at + wall_s - (scratch / "job/truth-2.json").stat().st_mtime  # the job's exit
    truth["starting"] = wall_s - sum(truth.values())
    for cause, reported_s in report["time_s"].items():
        off = (reported_s - truth[cause]) / wall_s
        print(
            f"{cause:10} injected {truth[cause]:5.1f} s, reported {reported_s:5.1f} s: {off:+.1%} of {wall_s:.0f} s"
        )


def overhead(scratch: Path, count: int) -> None:
    print(
        f"added to a step, beside the same call with our hook taken off:\n{launch(scratch / 'job', OVERHEAD, 1)}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, accounting, stragglers, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--device", action="store_true", help="use the test device")
    arguments = parser.parse_args()
    os.environ["ON_DEVICE"] = "1" * arguments.device
    if arguments.device:
        tests = Path(__file__).resolve().parents[1] / "tests"
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
        subprocess.run([sys.executable, "-c", "import simdev; simdev.build()"], check=True)
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments.trials)
