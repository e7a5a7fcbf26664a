"""Runs inside the virtual machine. Each scenario reports what the guest's own `/proc` says.

Node 0 has CPUs 0-1 and node 1 has CPUs 2-3. Node 2 has CPU 4 and no memory; node 3 has memory only.
"""

import ctypes
import json
import mmap
import os
import re
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import hf_numa

PAGES = 2048
SIZE = PAGES * mmap.PAGESIZE
COMMAND = [sys.executable, "-m", "hf_numa"]


def touched():
    """With a guard page, so that the kernel does not merge it with a neighbour in numa_maps."""
    buffer = mmap.mmap(-1, SIZE + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_NOHUGEPAGE, mmap.PAGESIZE, SIZE)
    view = memoryview(buffer)[mmap.PAGESIZE : -mmap.PAGESIZE]
    view[:: mmap.PAGESIZE] = b"x" * PAGES
    return view


def in_proc(buffer):
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    line = re.search(rf"^{address:x} .*", Path("/proc/self/numa_maps").read_text(), re.MULTILINE)[0]
    return {
        "policy": line.split()[1],
        **{node: int(count) for node, count in re.findall(r"(N\d+)=(\d+)", line)},
    }


def thread_masks():
    statuses = (path.read_text() for path in Path("/proc/self/task").glob("*/status"))
    return [re.search(r"Cpus_allowed_list:\s*(\S+)", status)[1] for status in statuses]


def error_of(call):
    try:
        call()
    except hf_numa.NumaError as error:
        return str(error)
    return None


def threads_and_new_pages():
    for _ in range(3):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    seen = []
    for node in (1, 0):
        hf_numa.bind_numa(node)
        seen.append([thread_masks(), hf_numa.get_current_numa(), in_proc(touched())])
    return seen


def policies():
    seen = {}
    for policy in ("strict", "interleaved"):
        hf_numa.bind_numa(1, policy=policy)
        seen[policy] = in_proc(touched())
    return seen


def moved_pages():
    hf_numa.bind_numa(0)
    buffer = touched()
    seen = [in_proc(buffer)]
    for node in (1, 3):
        hf_numa.bind_to_numa(buffer, node)
        seen.append(in_proc(buffer))
    return [seen, hf_numa.page_nodes(buffer), buffer[:: mmap.PAGESIZE] == b"x" * PAGES]


def shared_memory():
    hf_numa.bind_numa(0)
    seen = []
    with hf_numa.SharedMemory(SIZE, "moved") as moved, hf_numa.SharedMemory(SIZE, "born", node=3) as born:
        hf_numa.bind_to_numa(moved, 1)  # before any write
        for memory in (moved, born):
            memory[:] = b"x" * SIZE
            seen.append(in_proc(memory))
    return seen


def pages_that_cannot_move():
    hf_numa.bind_numa(0)
    buffer = touched()
    read_end, write_end = os.pipe()
    if os.fork() == 0:  # shares the pages until its parent ends
        os.close(write_end)
        os.read(read_end, 1)
        os._exit(0)
    return error_of(lambda: hf_numa.bind_to_numa(buffer, 1))


def lopsided_nodes():
    hf_numa.bind_numa(2, policy="strict")
    errors = [error_of(lambda: hf_numa.bind_numa(3)), error_of(lambda: hf_numa.bind_to_numa(touched(), 2))]
    return [thread_masks(), in_proc(touched()), errors]


def device():
    return [hf_numa.which_numa(0), hf_numa.place(1)[0].cpus]


def cpuset():
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+cpuset")
    group = Path("/sys/fs/cgroup/job")
    group.mkdir()
    for name, value in {"cpuset.cpus": "1", "cpuset.mems": "0", "cgroup.procs": "0"}.items():
        (group / name).write_text(value)
    hf_numa.bind(hf_numa.place(1)[0])
    errors = [error_of(lambda: hf_numa.bind_numa(1)), error_of(lambda: hf_numa.set_cpu_affinity([1, 2]))]
    return [thread_masks(), in_proc(touched()), errors]


def commands():
    verdicts = []
    holder = "data = b'x' * (32 << 20); print(flush=True); input()"
    for choice in (["--gpu", "0"], ["--node", "0"]):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            [*COMMAND, "run", *choice, "--", sys.executable, "-c", holder], **pipes
        ) as rank:
            rank.stdout.readline()
            done = subprocess.run([*COMMAND, "check", str(rank.pid), "--json"], stdout=subprocess.PIPE)
            verdicts.append([done.returncode, json.loads(done.stdout)["processes"][0]["problems"]])
            rank.communicate(b"\n")
    results = json.loads(subprocess.check_output([*COMMAND, "bench", "--size-mib", "4", "--json"]))["results"]
    return [verdicts, sorted([each["cpu_node"], each["memory_node"]] for each in results)]


def pose_as_gpu():
    """The kernel reads the test device's node from ACPI; only the NVIDIA driver's listing is made up."""
    devices = Path("/sys/bus/pci/devices").iterdir()
    address = next(path.name for path in devices if (path / "device").read_text() == "0x0005\n")
    Path("/proc/driver/nvidia/gpus", address).mkdir(parents=True)


if __name__ == "__main__":
    pose_as_gpu()
    for scenario in (
        *(threads_and_new_pages, policies, moved_pages, shared_memory, pages_that_cannot_move),
        *(lopsided_nodes, device, cpuset, commands),
    ):
        if (child := os.fork()) == 0:
            try:
                print("\nRESULT", scenario.__name__, json.dumps(scenario()), flush=True)
            except Exception:  # noqa: BLE001 - the host shows the console
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)
