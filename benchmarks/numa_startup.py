"""Starting Python, importing hf_numa and finding a GPU's node, beside importing torch.numa.binding.

Without a GPU, both sides run in a mount namespace that holds the `/sys` and `/proc/driver` of an
eight-GPU server with 64 CPUs.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hf_numa

OURS = "import hf_numa; hf_numa.which_numa(0)"
PEER = "import torch.numa.binding"
ROUNDS = 9


def seconds(code: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - began


def compare() -> None:
    rounds = [(seconds(OURS), seconds(PEER), seconds("pass")) for _ in range(ROUNDS + 1)][1:]
    ours_s, peer_s, bare_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"hf_numa, to a GPU's node   {ours_s * 1e3:7.1f} ms (Python alone: {bare_s * 1e3:.1f} ms)")
    print(f"import torch.numa.binding  {peer_s * 1e3:7.1f} ms")
    print(f"ratio                      1/{peer_s / ours_s:.1f} (target: at most 1/20)")


if hf_numa.num_gpus():
    compare()
else:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "packages/hf-numa/tests"))
    import numa_roots

    with tempfile.TemporaryDirectory() as folder:
        server = numa_roots.eight_gpu_server(Path(folder))
        subprocess.run([*numa_roots.as_this_machine(server), sys.executable, __file__], check=True)
