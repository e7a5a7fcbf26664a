"""Whether torch, torch_npu, CANN and the driver agree. A broken torch_npu breaks `import torch`, so all
that loads them runs in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

import hf_numa
from hf_dist_npu._backend.accelerator import detect, forced_backend

_PROBE_TIMEOUT_S = 300
_SAME_EVERYWHERE = ("torch", "torch_npu", "CANN", "CUDA", "driver")


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def check(backend: str | None, *, quick: bool = False) -> list[Check]:
    forced = forced_backend(backend)
    torch_version, npu_version = _version("torch"), _version("torch_npu")
    checks = [Check("torch", bool(torch_version), torch_version or "not installed")]
    if npu_version:
        agree = _release(npu_version) == _release(torch_version or "")
        fix = "" if agree else f" does not match torch {torch_version}. Install the two at one version."
        checks.append(Check("torch_npu", agree, npu_version + fix))
        home = os.environ.get("ASCEND_HOME_PATH", "")
        missing = "ASCEND_HOME_PATH names no folder. Install CANN, and source its set_env.sh."
        checks.append(Check("CANN folder", os.path.isdir(home), home if os.path.isdir(home) else missing))
    checks += (quick and _backend_here(forced)) or _probe_apart(forced)
    present = {"NPU": hf_numa.num_npus(), "GPU": hf_numa.num_gpus()}
    if not forced and Check("backend", True, "gloo") in checks:
        for kind, name in (("NPU", "hccl"), ("GPU", "nccl")):
            if present[kind]:
                detail = f"{present[kind]} are present, but torch cannot use them. --backend {name} says why."
                checks.append(Check(f"{kind}s", False, detail))
    return checks


def merge(by_rank: list[list[Check]]) -> list[Check]:
    """The first node's checks, and a failure for each version that another node does not share."""
    first = {check.name: check.detail for check in by_rank[0]}
    return by_rank[0] + [
        Check(
            check.name,
            False,
            f"{check.detail} on the node of rank {rank}, but {first[check.name]} on the first",
        )
        for rank, checks in enumerate(by_rank)
        for check in checks
        if check.name in _SAME_EVERYWHERE and first.get(check.name, check.detail) != check.detail
    ]


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[str]:
    """2.6.0+cpu and 2.6.0.post3 are the same release."""
    return version.replace("rc", ".").partition("+")[0].split(".")[:3]


def _backend_here(backend: str | None) -> list[Check]:
    """Saves an import of torch; the ranks will run kernels. Empty if it takes the probe to say what is wrong."""
    try:
        return [Check("backend", True, detect(backend).backend)]
    except Exception:  # noqa: BLE001
        return []


def _probe_apart(backend: str | None) -> list[Check]:
    command = [sys.executable, "-m", __name__, backend or "auto"]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return [Check("runtime", False, f"no answer in {_PROBE_TIMEOUT_S} s. The driver may be stuck.")]
    checks = [Check(*json.loads(line)) for line in probe.stdout.splitlines() if line.startswith('["')]
    if probe.returncode:
        errors = [line for line in probe.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        checks.append(Check("runtime", False, "; ".join(errors) or f"exit status {probe.returncode}"))
    return checks


def _probe(backend: str) -> None:
    def say(name: str, detail: object, ok: bool = True) -> None:
        print(json.dumps([name, ok, str(detail)]), flush=True)

    import torch

    accelerator = detect(backend)
    say("backend", accelerator.backend)
    if accelerator.backend == "hccl":
        from torch_npu.npu import utils

        if hasattr(utils, "get_cann_version"):
            say("CANN", utils.get_cann_version("CANN") or "version unknown")
            say("driver", utils.get_cann_version("DRIVER") or "version unknown")
    elif accelerator.backend == "nccl":
        say("CUDA", torch.version.cuda)
    # No package holds a table of the versions that go together. A kernel that runs is the proof.
    ones = torch.ones(8, 8, device=accelerator.select(0))
    right = (ones @ ones).sum().item() == 512
    say("kernel", f"a matrix product on {ones.device} is {'right' if right else 'wrong'}", right)


if __name__ == "__main__":
    _probe(sys.argv[1])
