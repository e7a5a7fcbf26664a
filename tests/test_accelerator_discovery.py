"""What hf-numa finds on a machine reaches the launcher, the health check and a rank that binds itself again."""

import os
import subprocess
import sys

import pytest

import numa_roots as roots

ASCEND_950 = "".join(
    f"| {n} | Ascend950PR | OK | 200.0  50  0 / 0 |\r\n|  |  | 0000:{n}1:00.0 | 0  0 / 0  5200 / 131072 |\r\n"
    for n in range(6)
)


def with_npu_smi(folder, listing, status=0):
    roots.write(folder / "bin/npu-smi", f"#!/bin/sh\ncat <<'END'\n{listing}\nEND\nexit {status}")
    (folder / "bin/npu-smi").chmod(0o755)
    return roots.clean_environment(PATH=f"{folder}/bin:{os.environ['PATH']}")


def spawn(environment, *arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "hf_spawn", "--standalone", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_auto_starts_a_rank_for_each_npu(tmp_path):
    done = spawn(
        with_npu_smi(tmp_path, ASCEND_950), "--nproc-per-node=auto", "--no-python", "printenv", "WORLD_SIZE"
    )
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["6"] * 6


@pytest.mark.parametrize("status", [0, 1])
def test_auto_is_an_error_where_npus_cannot_be_counted(tmp_path, status):
    environment = with_npu_smi(tmp_path, "dcmi module initialize failed. ret is -8020", status)
    done = spawn(environment, "--nproc-per-node=auto", "--no-python", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot be counted" in done.stderr
    assert "ret is -8020" in done.stderr


@pytest.mark.parametrize("start", [["--no-preload"], ["--no-python", sys.executable]])
def test_a_rank_that_was_execd_moves_to_its_real_devices_node(tmp_path, start):
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("needs CPUs 0 and 1")
    root = roots.host(tmp_path, nodes=2, cores_per_node=1)
    for device in range(6):
        roots.pci(root, f"0000:{device}1:00.0", device // 4)
    script = """
import os, hf_numa
before = os.sched_getaffinity(0)
hf_numa.bind(hf_numa.place(1, devices=[4])[0])
print(before, os.sched_getaffinity(0))
"""
    roots.write(root / "rank.py", script)
    prefix = roots.as_this_machine(root, gpus_granted=[])
    done = spawn(
        with_npu_smi(root, ASCEND_950), "--numa-binding=node", *start, root / "rank.py", prefix=prefix
    )
    assert done.stdout.strip().endswith("{0} {1}"), done.stderr
