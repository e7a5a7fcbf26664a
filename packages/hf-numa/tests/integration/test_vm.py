"""Boots a real kernel with four NUMA nodes in QEMU, and checks what `numa_guest.py` saw there."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import hf_numa

pytestmark = [pytest.mark.numa_vm, pytest.mark.timeout(900)]
INIT = """#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp
/bin/busybox mount -t proc none /proc
/bin/busybox mount -t sysfs none /sys
/bin/busybox mount -t devtmpfs none /dev
/bin/busybox mkdir /dev/shm
/bin/busybox mount -t tmpfs none /dev/shm
/bin/busybox mount -t tmpfs none /proc/driver
/bin/busybox mount -t cgroup2 none /sys/fs/cgroup
PYTHONHOME={home} PYTHONPATH=/guest LD_LIBRARY_PATH={libraries} {python} /guest/numa_guest.py
/bin/busybox poweroff -f
"""


def tool(name, package):
    return shutil.which(name) or pytest.fail(f"{name} is missing. Install the Debian package {package}.")


def kernel():
    found = os.environ.get("HF_NUMA_VM_KERNEL") or max(Path("/boot").glob("vmlinuz-*-amd64"), default=None)
    return found or pytest.fail(
        "No kernel. Install linux-image-cloud-amd64, or set HF_NUMA_VM_KERNEL to a vmlinuz."
    )


def build_initramfs(root):
    """The cloud kernel has no 9p, so Python and the package travel in the initramfs."""

    def copy(source, target=None):
        target = root / str(target or source).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unneeded = ("test", "tests", "*-packages", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc", "_tkinter*")
    ignore = shutil.ignore_patterns(*unneeded)
    shutil.copytree(stdlib, root / stdlib.relative_to("/"), ignore=ignore, ignore_dangling_symlinks=True)
    for package in (hf_numa, psutil):
        shutil.copytree(Path(package.__file__).parent, root / "guest" / package.__name__, ignore=ignore)
    copy(Path(__file__).parents[1] / "numa_guest.py", "guest/numa_guest.py")
    copy(python)
    copy(tool("busybox", "busybox-static"), "bin/busybox")
    needs = subprocess.run(
        ["ldd", python, root / "bin/busybox", *root.rglob("*.so")], capture_output=True, text=True
    )
    libraries = {os.path.normpath(path) for path in re.findall(r"(/\S+) \(0x", needs.stdout)}
    for library in libraries:
        copy(library)
    folders = ":".join({os.path.dirname(library) for library in libraries})
    (root / "init").write_text(INIT.format(home=sys.base_prefix, python=python, libraries=folders))
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    with (root.parent / "initramfs").open("wb") as archive:
        command = [tool("cpio", "cpio"), "--quiet", "-o", "-H", "newc"]
        subprocess.run(command, input=names.encode(), stdout=archive, cwd=root, check=True)
    return archive.name


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    command = [
        tool("qemu-system-x86_64", "qemu-system-x86"),
        "-machine",
        "q35",
        "-accel",
        "tcg",
        "-cpu",
        "max",
    ]
    command += ["-nic", "none", "-nographic", "-no-reboot", "-m", "1536", "-smp", "5,sockets=5"]
    for node, cpus in {0: ",cpus=0-1", 1: ",cpus=2-3", 2: ",cpus=4", 3: ""}.items():
        if node != 2:
            command += ["-object", f"memory-backend-ram,id=m{node},size=512M"]
        command += ["-numa", f"node,nodeid={node}{cpus}" + (f",memdev=m{node}" if node != 2 else "")]
    for (source, target), distance in {
        (0, 1): 20,
        (0, 2): 30,
        (0, 3): 40,
        (1, 2): 15,
        (1, 3): 40,
        (2, 3): 40,
    }.items():
        command += ["-numa", f"dist,src={source},dst={target},val={distance}"]
    command += ["-device", "pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0"]
    command += ["-device", "pcie-root-port,id=slot0,bus=far,chassis=1", "-device", "pci-testdev,bus=slot0"]
    command += ["-kernel", kernel(), "-append", "console=ttyS0 quiet panic=-1 numa_balancing=disable"]
    command += ["-initrd", build_initramfs(tmp_path_factory.mktemp("vm") / "root")]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=800
    )
    results = dict(re.findall(r"^RESULT (\w+) (.*)$", done.stdout, re.MULTILINE))
    return lambda name: json.loads(results.get(name) or pytest.fail(done.stdout[-6000:] + done.stderr))


def test_every_thread_and_new_page_lands_on_the_node_asked_for(guest):
    assert guest("threads_and_new_pages") == [
        [["2-3"] * 4, 1, {"policy": "prefer:1", "N1": 2048}],
        [["0-1"] * 4, 0, {"policy": "prefer:0", "N0": 2048}],
    ]


def test_strict_keeps_to_one_node_and_interleaved_spreads_evenly(guest):
    seen = guest("policies")
    assert seen["strict"] == {"policy": "bind:1", "N1": 2048}
    assert seen["interleaved"].pop("policy") == "interleave:0-1"  # node 3 has no CPU, like a GPU's memory
    assert seen["interleaved"] == {"N0": 1024, "N1": 1024}


def test_touched_pages_move_with_their_contents(guest):
    in_proc, queried, intact = guest("moved_pages")
    assert in_proc == [{"policy": f"prefer:{node}", f"N{node}": 2048} for node in (0, 1, 3)]
    assert (queried, intact) == ({"3": 2048}, True)


def test_shared_memory_moves_before_its_first_write_or_is_born_in_place(guest):
    assert guest("shared_memory") == [{"policy": "prefer:1", "N1": 2048}, {"policy": "prefer:3", "N3": 2048}]


def test_pages_that_stay_behind_are_an_error(guest):
    assert "2048 pages stay on node 0" in guest("pages_that_cannot_move")


def test_a_node_without_memory_borrows_the_nearest(guest):
    masks, pages, (no_cpus, no_memory) = guest("lopsided_nodes")
    assert (masks, pages) == (["4"], {"policy": "bind:1", "N1": 2048})
    assert no_cpus.endswith("Valid nodes: 0-2.")
    assert no_memory.endswith("Valid nodes: 0-1,3.")


def test_a_pci_device_is_found_on_the_node_that_the_firmware_gives(guest):
    assert guest("device") == [1, [2, 3]]


def test_a_cpuset_that_excludes_the_devices_node_is_honoured(guest):
    masks, pages, (wrong_node, wrong_cpu) = guest("cpuset")
    assert (masks, pages) == (["1"], {"policy": "prefer:0", "N0": 2048})
    assert wrong_node.endswith("Valid nodes: 0.")
    assert wrong_cpu.endswith("Valid CPUs: 1.")


def test_check_tells_a_near_rank_from_a_far_one_and_bench_covers_every_pair(guest):
    (near, far), pairs = guest("commands")
    assert near == [0, []]
    assert (far[0], len(far[1])) == (1, 2)
    assert pairs == [[cpus, memory] for cpus in (0, 1, 2) for memory in (0, 1, 3)]
