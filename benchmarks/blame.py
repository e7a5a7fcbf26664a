"""Seeded incidents in real gloo jobs: how often does the report name the right rank or node, or a wrong one?

Each job meets one incident in each attempt, and is restarted for the next. The ranks run jobs/incidents.py.
Launchers on loopback stand for nodes, and a native thread that aborts as NCCL's does for its watchdog.
Incidents on a device use tests/simdev, whose collectives leave NCCL's or HCCL's kind of records.
"""

import argparse
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

STEPS = 20
LAYOUTS = [(1, 2), (1, 3), (1, 4), (1, 5), (1, 8), (2, 2), (2, 3), (3, 1)]  # nodes, and ranks on each
FAULTS = {
    "crash": ["exception", "segfault", "exit", "exception before a barrier in finally"],
    "kill": ["SIGKILL"],
    "hang in compute": ["sleep", "holding the GIL", "SIGSTOP", "in the backward pass"],
    "hang in a loader": ["worker", "main process"],
    "mismatched collective": ["barrier", "broadcast", "larger", "smaller"],
    "wrong peer": ["send", "recv"],
    "watchdog abort": ["timeout", "device fault"],
    "lost node": ["killed", "network error"],
    "stuck device": ["kernel"],
    "hang in a batched pipeline": ["sleep", "holding the GIL", "SIGSTOP"],
}
ON_DEVICE = {
    "stuck device": ["collectives", "batched pipeline"],
    "hang in a batched pipeline": ["batched pipeline"],
}
TESTS = Path(__file__).resolve().parents[1] / "tests"
WATCHDOG = """
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>
extern "C" void abort_later(int ms, const char* words) {
  std::thread([ms, text = std::string(words)] {
    std::this_thread::sleep_for(std::chrono::milliseconds(ms));
    throw std::runtime_error(text);
  }).detach();
}
"""

Incident = dict[str, Any]


def draw(seeded: random.Random, kind: str, layouts: list[tuple[int, int]]) -> Incident:
    # Of two ranks that disagree, nothing says which is right.
    least_ranks = 3 if kind in ("mismatched collective", "wrong peer") else 2
    least_nodes = 2 if kind == "lost node" else 1
    nodes, ranks = seeded.choice([(n, r) for n, r in layouts if n >= least_nodes and n * r >= least_ranks])
    how, world = seeded.choice(FAULTS[kind]), nodes * ranks
    workload = seeded.choice(ON_DEVICE.get(kind, ["ddp", "collectives", "pipeline", "async pipeline"]))
    rank = seeded.randrange(ranks if kind == "lost node" else 0, world)  # node 0 holds the store
    peer = None
    if kind == "wrong peer":
        workload = seeded.choice(["pipeline", "async pipeline"])
        rank = seeded.randrange(world - 1) + (how == "recv")
        right_peer = rank + 1 if how == "send" else rank - 1
        peer = seeded.choice([other for other in range(world) if other not in (rank, right_peer)])
    return {
        "kind": kind,
        "how": how,
        "layout": (nodes, ranks),
        "workload": workload,
        "rank": rank,
        "peer": peer,
        "step": seeded.randrange(STEPS),
        "gloo_times_out": kind != "watchdog abort" and seeded.random() < 0.5,  # else --hang-timeout does
        "library": seeded.choice(["nccl", "hccl"]) if kind in ON_DEVICE else None,
    }


def run_job(folder: Path, incidents: list[Incident], timeout_s: float) -> list[dict[str, Any]]:
    """Each incident's first cause, as node 0 reports it."""
    nodes, ranks = incidents[0]["layout"]
    folder.mkdir()
    (folder / "incidents.json").write_text(json.dumps(incidents))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def start(node: int) -> subprocess.Popen[bytes]:
        flags = f"--nnodes {nodes} --node-rank {node} --nproc-per-node {ranks} --log-dir logs{node}"
        flags += f" --master-addr 127.0.0.1 --master-port {port} --max-restarts {len(incidents) - 1}"
        flags += f" --hang-timeout {timeout_s * 1.5} --rdzv-conf keep_alive_interval={max(round(timeout_s / 2), 1)}"
        script = [str(Path(__file__).resolve().parent / "jobs/incidents.py"), str(timeout_s)]
        with open(folder / f"node{node}.log", "ab") as log:
            command = [sys.executable, "-m", "hf_spawn", *flags.split(), *script]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
            )
            launcher = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        (folder / f"node{node}.pid").write_text(str(launcher.pid))
        return launcher

    launchers = [start(node) for node in range(nodes)]
    try:
        replaced = 0
        while launchers[0].poll() is None:
            time.sleep(0.1)
            for node in range(1, nodes):
                reports = len(list(folder.glob("logs0/*/attempt_*/failure.json")))
                is_due = replaced < reports < len(incidents) and incidents[reports - 1]["how"] == "killed"
                if is_due and launchers[node].poll() is not None:
                    launchers[node], replaced = start(node), reports
    finally:
        for launcher in launchers:
            launcher.kill()
            launcher.wait()
    found = [list(folder.glob(f"logs0/*/attempt_{n}/failure.json")) for n in range(len(incidents))]
    if not any(found):
        raise RuntimeError(f"the job left no report:\n{(folder / 'node0.log').read_text()}")
    return [json.loads(paths[0].read_text())["first_cause"] if paths else {} for paths in found]


def score(incident: Incident, cause: dict[str, Any]) -> str:
    named = cause.get("rank")
    if incident["kind"] != "lost node":
        if named is None:
            return "wrong" if cause.get("kind") == "lost" else "nobody"
        return "right" if named == incident["rank"] else "wrong"
    ranks = incident["layout"][1]
    if named is not None:  # which counts only where the report blames its node
        node = named // ranks if "every rank of this node" in cause["message"] else -1
    elif match := re.search(r"\bnode (\d+)", cause.get("message", "")):
        node = int(match[1])
    else:
        return "nobody"
    return "right" if node == incident["rank"] // ranks else "wrong"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--jobs", type=int, default=8, help="how many run at once; most of the time they hang"
    )
    parser.add_argument("--timeout", type=float, default=6.0, help="of gloo and the watchdog, in seconds")
    parser.add_argument("--layout", action="append", help="NODESxRANKS; may be repeated")
    parser.add_argument("--kind", action="append", choices=list(FAULTS), help="may be repeated")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs")
    options = parser.parse_args()
    layouts = [(int(n), int(r)) for n, r in (text.split("x") for text in options.layout or ())] or LAYOUTS

    seeded = random.Random(options.seed)
    kinds = options.kind or list(FAULTS)
    incidents = [draw(seeded, kinds[n % len(kinds)], layouts) for n in range(options.incidents)]
    batches = []
    for layout in sorted(layouts, reverse=True):
        alike = [incident for incident in incidents if incident["layout"] == layout]
        batches += [alike[start : start + 20] for start in range(0, len(alike), 20)]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        root = options.keep or Path(temporary)
        root.mkdir(exist_ok=True)
        compiler = ["c++", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o", str(root / "watchdog.so")]
        subprocess.run(compiler, input=WATCHDOG.encode(), check=True)
        subprocess.run([sys.executable, "-c", "import simdev; simdev.build()"], cwd=TESTS, check=True)
        runs = [pool.submit(run_job, root / str(n), each, options.timeout) for n, each in enumerate(batches)]
        tally: Counter[tuple[str, str]] = Counter()
        for number, (batch, run) in enumerate(zip(batches, runs, strict=True)):
            for attempt, (incident, cause) in enumerate(zip(batch, run.result(), strict=True)):
                outcome = score(incident, cause)
                tally.update([(incident["kind"], outcome), ("all", outcome)])
                if outcome != "right":
                    report = f"rank {cause.get('rank')}: {cause.get('message')}"
                    print(f"{outcome}: job {number}, attempt {attempt}: {incident}\n  {report}", flush=True)
                    for path in root.glob(f"{number}/logs0/*/attempt_{attempt}/failure.json"):
                        print(f"  {json.loads(path.read_text())}", flush=True)

    print("| Incident | Right | Nobody named | Wrong |\n|---|---|---|---|")
    for kind in (*kinds, "all"):
        print(f"| {kind} | {tally[kind, 'right']} | {tally[kind, 'nobody']} | {tally[kind, 'wrong']} |")
    return int(tally["all", "wrong"] > 0 or tally["all", "right"] < 0.99 * options.incidents)


if __name__ == "__main__":
    sys.exit(main())
