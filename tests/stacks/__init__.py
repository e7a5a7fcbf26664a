"""Training scripts on real stacks, which know nothing of our packages, and a way to run them through faults."""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SPAWN = [sys.executable, "-m", "hf_spawn"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
AUTO = ["-m", "hf_runtime.auto"]
EVERY_STEP = [*AUTO, "--snapshot-every", 1]
HANG_S = 20


def seeded_faults(seed, kinds, ranks):
    """For 12 steps. No fault follows a suspend before the next attempt has a snapshot, and has had a step to time."""
    draw, others = random.Random(seed), [each for each in kinds if each != "suspend"]
    draw.shuffle(others)
    order = draw.choice([["suspend", *others], [*others, "suspend"]])
    return [(step, kind, draw.randrange(ranks)) for step, kind in zip((3, 7, 10), order, strict=False)]


class Job:
    """One job, in a folder of its own, over any number of starts."""

    def __init__(self, folder, variables=os.environ):
        folder.mkdir(parents=True)
        self.folder, self.output = folder, ""
        path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(HERE)]))
        self.variables = {
            **variables,
            "PYTHONPATH": path,
            "RECORDS": str(folder),
            "HF_RUNTIME_BACKEND": "signals",
        }
        self.variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        self.variables |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

    def start(self, command, faults=(), **options):
        variables = self.variables | {"FAULTS": json.dumps(faults)}
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=variables,
            text=True,
            stderr=subprocess.STDOUT,
            **options,
        )

    def run(self, *program, ranks=1, faults=(), restarts=0, status=0, launcher=SPAWN):
        """A job that suspends is started again, as a cluster would, unless that is the `status`."""
        flags = ["--standalone", "--nproc-per-node", ranks, "--max-restarts", restarts]
        if launcher is SPAWN:
            flags += ["--log-dir", "logs"]
            flags += ["--step-timeout", HANG_S] * any(kind == "hang" for _, kind, _ in faults)
        self.output = ""
        for _ in range(len(faults) + 1):
            with self.start([*launcher, *flags, *program], faults, stdout=subprocess.PIPE) as process:
                try:
                    self.output += process.communicate(timeout=900)[0]
                finally:
                    process.terminate()
            if process.returncode != 75 or status == 75:
                break
        (self.folder / "output").write_text(self.output)
        assert process.returncode == status, self.output[-6000:]
        return self

    def _events(self, file):
        return list(map(json.loads, file.read_text().splitlines()))

    @property
    def weights(self):
        """A digest of each rank's."""
        return [self._events(file)[-1]["weights"] for file in sorted(self.folder.glob("rank-*.jsonl"))]

    @property
    def attempts(self):
        """The steps that the first rank began in each."""
        steps = (each for each in self._events(self.folder / "rank-0.jsonl") if "step" in each)
        return [
            [each["step"] for each in own] for _, own in itertools.groupby(steps, lambda each: each["pid"])
        ]

    def check_against(self, uninterrupted, faults):
        assert all((self.folder / f"{kind}-at-{at}").exists() for at, kind, _ in faults)
        attempts = self.attempts
        assert len(attempts) > len(faults), attempts
        assert all(0 <= old[-1] + 1 - new[0] <= 2 for old, new in itertools.pairwise(attempts)), attempts
        assert self.weights == uninterrupted.weights
