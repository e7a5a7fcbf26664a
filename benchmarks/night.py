"""A seeded night on three nodes and two spares, on loopback, beside the same job without faults.

A second night has a bug in the script, and must leave no node taken for bad.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import hf_spawn

JOB = Path(__file__).parent / "jobs" / "overnight.py"
STEPS = 160
# Each launcher, and all that it starts, takes itself for another host.
OWN_HOST = "import os, socket\nsocket.gethostname = lambda: os.environ['NIGHT_HOST']\n"


def run(folder: Path, faults: dict, launchers: int = 5, restarts: int = 20) -> tuple[list[int], dict]:
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps({"steps": STEPS, **faults}))
    (folder / "sitecustomize.py").write_text(OWN_HOST)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"--nnodes 3 --rdzv-backend c10d --rdzv-endpoint {endpoint} --local-addr 127.0.0.1 --log-dir logs"
    flags += f" --max-restarts {restarts} --on-divergence restart"
    nodes = []
    try:
        for number in range(launchers):
            conf = f"is_host={int(not number)},keep_alive_max_attempt=20,read_timeout=300"
            variables = {"NIGHT_HOST": f"node{number}", "PYTHONPATH": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
            with (folder / f"node{number}.log").open("w") as log:
                command = [sys.executable, "-m", "hf_spawn", *flags.split(), "--rdzv-conf", conf, JOB]
                nodes.append(
                    subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
                )
        return [node.wait(1800) for node in nodes], hf_spawn.read_report(folder / "logs")
    finally:
        for node in nodes:
            node.kill()


def nights(root: Path, seed: int) -> dict[str, bool]:
    seeded = random.Random(seed)
    names = ["bad node", "outage", "flipped bit"]
    seeded.shuffle(names)
    faults = {
        n: {"step": 15 * i + seeded.randint(5, 14), "rank": seeded.randrange(3)} for i, n in enumerate(names)
    }
    faults["outage"]["seconds"] = 15
    faults["straggler"] = {"step": seeded.randint(55, 65), "steps": 50, "rank": seeded.randrange(3)}
    run(root / "calm", {}, launchers=3)
    statuses, report = run(root / "night", faults)
    bad, states = (root / "night/bad").read_text(), {each["host"]: each["state"] for each in report["hosts"]}
    _, buggy = run(root / "bug", {"bug": {"step": 10, "rank": seeded.randrange(3)}}, restarts=5)
    watch = [
        Path(sys.executable).with_name("hf-watch"),
        "report",
        root / "night/logs",
        "--html",
        root / "night.html",
    ]
    subprocess.run(watch, check=True)
    diverged = [(each["rank"]) for each in report["incidents"] if each["kind"] == "divergence"]
    return {
        "every launcher exits 0": statuses == [0] * 5,
        "the last loss is the uninterrupted one": len(
            {(root / each / "loss").read_text() for each in ("calm", "night")}
        )
        == 1,
        f"the bad node, {bad}, is replaced": states.get(bad) == "replaced",
        "the flipped bit is blamed on its rank": diverged == [faults["flipped bit"]["rank"]],
        "the straggler is named": faults["straggler"]["rank"]
        in [each["rank"] for each in report["stragglers"]],
        "a bug evicts no node for good": [each["state"] for each in buggy["hosts"]] == ["cleared"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the logs and the page")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (root := (options.keep or Path(folder)).absolute()).mkdir(parents=True, exist_ok=True)
        checks = nights(root, options.seed)
    print("", *(f"{'yes' if holds else 'NO '} {claim}" for claim, holds in checks.items()), sep="\n")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
