"""Each incident's `lost_s` against the script's own clock, over seeded runs of faults."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import hf_spawn

FAULTS = ("exception", "kill", "hang", "hang that a signal ends", "hang before the first step")
FAULTS_A_RUN = 5
SCRIPT = """\
import json, os, signal, sys, time
from pathlib import Path
import hf_spawn

attempt, plan = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), json.loads(sys.argv[1])
fault, after = plan[attempt] if attempt < len(plan) else (None, 130)
saved = Path("saved")
first = int(saved.read_text()) if saved.exists() else 0
with hf_spawn.phase("restoring"):
    time.sleep(0.3)
    hf_spawn.progress(first)
log = open("clock", "a", buffering=1)
print(attempt, -1, time.time(), file=log)
if fault == "hang before the first step":
    time.sleep(999)
for step in range(first + 1, first + after + 1):
    time.sleep(0.04)
    hf_spawn.progress(step)
    print(attempt, step, time.time(), file=log)
    if step % 100 == 0:
        saved.write_text(str(step))
if fault == "exception":
    raise ValueError("a bad batch")
if fault == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "hang that a signal ends":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(hf_spawn.progress(step + 1) or 1))
if fault:
    time.sleep(999)
"""


def by_own_clock(clock: str) -> list[float]:
    """From an attempt's last line to the next one's first, and each step's time when it is next taken."""
    lost_s, taken_by, last = [], {}, None
    for attempt, step, at in ((int(a), int(s), float(t)) for a, s, t in map(str.split, clock.splitlines())):
        if step < 0 and last:
            lost_s.append(at - last)
        elif step >= 0:
            if step in taken_by:
                lost_s[taken_by[step]] += at - last
            taken_by[step] = attempt
        last = at
    return lost_s


def run(seed: int) -> list[tuple[str, float, float]]:
    seeded = random.Random(seed)
    plan = [(fault, seeded.choice([5, 40, 94, 120])) for fault in seeded.sample(FAULTS, FAULTS_A_RUN)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(SCRIPT)
        flags = f"--log-dir logs --max-restarts {len(plan)} --step-timeout 4 --startup-timeout 8".split()
        command = [sys.executable, "-m", "hf_spawn", *flags, "job.py", json.dumps(plan)]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        reported = [each["lost_s"] for each in hf_spawn.read_report(Path(folder, "logs"))["incidents"]]
        own = by_own_clock(Path(folder, "clock").read_text())
    return list(zip((fault for fault, _ in plan), reported, own, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    options = parser.parse_args()
    found = [each for seed in range(options.runs) for each in run(seed)]
    misses = [each for each in found if abs(each[1] - each[2]) > max(0.5, 0.05 * each[2])]
    for fault, reported_s, own_s in misses:
        print(f"{fault}: {reported_s:.2f} s reported, {own_s:.2f} s by the script's clock")
    worst_s = max(abs(reported_s - own_s) for _, reported_s, own_s in found)
    print(
        f"{len(found) - len(misses)} of {len(found)} are within 5% or half a second; the worst is {worst_s:.2f} s off"
    )
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
