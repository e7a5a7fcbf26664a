"""Builds the `/sys` and `/proc` of servers, and runs code in a fresh process."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

DEVICE_VARIABLES = ("CUDA_", "ASCEND_", "LOCAL_", "SLURM_")
EPYC_GPUS = {"07": 7, "0f": 7, "47": 5, "4e": 5, "87": 3, "90": 3, "b7": 1, "bd": 1}
A2_NODE_OF_BUS = {"C": 6, "8": 4, "4": 2, "0": 0}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def host(root, nodes, cores_per_node, threads=1):
    """Two sockets. Sibling threads are numbered as on x86: all first threads come first."""
    cores = nodes * cores_per_node
    write(root / "sys/devices/system/cpu/online", f"0-{cores * threads - 1}")
    for node in range(nodes):
        folder = root / f"sys/devices/system/node/node{node}"
        first = node * cores_per_node
        ranges = (f"{first + t * cores}-{first + t * cores + cores_per_node - 1}" for t in range(threads))
        write(folder / "cpulist", ",".join(ranges))
        write(folder / "meminfo", f"Node {node} MemTotal:       67108864 kB")
        same_socket = [2 * other // nodes == 2 * node // nodes for other in range(nodes)]
        row = [10 if other == node else 12 if same_socket[other] else 32 for other in range(nodes)]
        write(folder / "distance", " ".join(map(str, row)))
    for cpu in range(cores * threads if threads > 1 else 0):
        siblings = ",".join(str(cpu % cores + t * cores) for t in range(threads))
        write(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    return root


def pci(root, address, node, bridges=("pci0000:00",)):
    folder = root.joinpath("sys/devices", *bridges, address)
    write(folder / "numa_node", node)
    link(root / "sys/bus/pci/devices" / address, folder)
    return folder


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def uuid(minor):
    return f"GPU-{minor}a{minor}b1234-0000-0000-0000-000000000000"


def gpu(root, address, node, minor, model="NVIDIA A100-SXM4-80GB", bridges=("pci0000:00",), extra=""):
    text = f"Model: \t\t {model}\nGPU UUID: \t {uuid(minor)}\nDevice Minor: \t {minor}\n{extra}"
    write(root / f"proc/driver/nvidia/gpus/{address}/information", text)
    return pci(root, address, node, bridges)


def nic(root, name, address, node, bridges=("pci0000:00",), state="4: ACTIVE", **port):
    link(root / f"sys/class/infiniband/{name}/device", pci(root, address, node, bridges))
    for file, text in {"state": state, **port}.items():
        write(root / f"sys/class/infiniband/{name}/ports/1/{file}", text)


def eight_gpu_server(root):
    """GPU i shares a PCIe switch with mlx5_(7 - i), so neither name order nor node alone finds it."""
    host(root, nodes=8, cores_per_node=4, threads=2)
    for index, (bus, node) in enumerate(EPYC_GPUS.items()):
        bridges = (f"pci0000:{node}0", f"0000:{node}0:0{index}.1", f"0000:{node}{index}:1f.0")
        gpu(root, f"0000:{bus}:00.0", node, index, bridges=bridges)
        nic(root, f"mlx5_{7 - index}", f"0000:e{index}:00.0", node, bridges)
    return root


def npu_listing(rows, name="910B3"):
    """`rows` holds (card, what the chip column says, address)."""
    rule = "+===========================+===============+=======================+"
    lines = ["| NPU   Name                | Health        | Power(W)    Temp(C)   |"]
    lines += ["| Chip                      | Bus-Id        | AICore(%)             |", rule]
    for card, chip, address in rows:
        lines.append(f"| {card:<5} {name:<19} | OK            | 91.2        41        |")
        lines += [f"| {chip:<25} | {address:<13} | 0           0    / 0  |", rule]
    lines += ["| NPU     Chip              | Process id    | Process name          |", rule]
    return "\n".join([*lines, "| 5       0                 | 77            | python                |", rule])


def a2_server(root, order, ids=range(8)):
    host(root, nodes=8, cores_per_node=24)
    for bus in order.split():
        pci(root, f"0000:{bus.lower()}:00.0", A2_NODE_OF_BUS[bus[0]])
    rows = [(card, "0", f"0000:{bus}:00.0") for card, bus in zip(ids, order.split(), strict=True)]
    write(root / "npu-smi-info.txt", npu_listing(rows))
    return root


def clean_environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith(DEVICE_VARIABLES)} | extra


def cli(*arguments, prefix=(), **env):
    command = [*prefix, sys.executable, "-m", "hf_numa", *map(str, arguments)]
    return subprocess.run(command, env=clean_environment(**env), capture_output=True, text=True, timeout=120)


def run_python(code, prefix=(), **env):
    """Binding changes a process for good, so such tests get their own."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=clean_environment(**env), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def with_mounts(script):
    """A command prefix that runs `script` in a mount namespace of its own."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("user namespaces are not available")
    return [*unshare, "sh", "-ec", f'{script}; exec "$@"', "sh"]


def as_this_machine(root, gpus_granted=range(8)):
    """A command prefix under which the built root's GPUs, NICs and nodes are the real `/sys` and `/proc`."""
    dev = Path(tempfile.mkdtemp(dir=root))
    for name in ("null", "urandom", "nvidiactl", *(f"nvidia{minor}" for minor in gpus_granted)):
        (dev / name).touch()
    (root / "proc/driver").mkdir(parents=True, exist_ok=True)
    return with_mounts(
        f"mount --bind {root}/sys /sys; mount --bind {root}/proc/driver /proc/driver; "
        f"for name in null urandom; do mount --bind /dev/$name {dev}/$name; done; mount --rbind {dev} /dev"
    )
