"""What a further four-rank test costs under the pytest plugin and under torch's MultiProcessTestCase,
and whether the ranks grow over 1,000 tests."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = 1000
WARM_UP = 50
PEER_TESTS = 3

CLOCK = """\
import json, time
ends = []
def pytest_runtest_logfinish():
    ends.append(time.perf_counter())
def pytest_sessionfinish():
    if ends:
        with open("ends.json", "w") as file:
            json.dump(ends, file)
"""
OURS = f"""\
import json, psutil, pytest, torch, torch.distributed as dist

@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("number", range({TESTS}))
def test_sum(number, dist_device):
    x = torch.ones(1, device=dist_device)
    dist.all_reduce(x)
    assert x.item() == 4
    if number in ({WARM_UP}, {TESTS - 1}):
        with open(f"held-{{number}}-{{dist.get_rank()}}.json", "w") as file:
            json.dump([psutil.Process().memory_info().rss / 2**20, psutil.Process().num_fds()], file)
"""
PEER = """\
import torch, torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestSum(MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def check(self):
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 4), rank=self.rank, world_size=4)
        x = torch.ones(1)
        dist.all_reduce(x)
        assert x.item() == 4
        dist.destroy_process_group()
""" + "".join(f"\n    def test_{number}(self):\n        self.check()\n" for number in range(PEER_TESTS))


def seconds_for_each_further_test(folder: Path, name: str, source: str) -> float:
    (folder / name).write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--distributed-backend=gloo", name]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{name} failed (torch's harness needs the package expecttest):\n{run.stdout}{run.stderr}")
    ends = json.loads((folder / "ends.json").read_text())
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(CLOCK)
        ours_s = seconds_for_each_further_test(folder, "test_ours.py", OURS)
        peer_s = seconds_for_each_further_test(folder, "test_peer.py", PEER)
        print(f"hf-dist-npu           {ours_s * 1000:10.1f} ms a test")
        print(f"MultiProcessTestCase  {peer_s * 1000:10.1f} ms a test")
        print(f"ratio                 1/{peer_s / ours_s:.0f}")
        for rank in range(4):
            (early_mib, early_fds), (late_mib, late_fds) = (
                json.loads((folder / f"held-{n}-{rank}.json").read_text()) for n in (WARM_UP, TESTS - 1)
            )
            print(
                f"rank {rank}, test {WARM_UP} to {TESTS}: RSS {early_mib:.1f} to {late_mib:.1f} MiB, "
                f"descriptors {early_fds} to {late_fds}"
            )


if __name__ == "__main__":
    main()
