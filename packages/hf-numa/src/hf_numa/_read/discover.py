"""Puts the readers together, and answers one-line questions without reading more than they need."""

import os
from collections.abc import Mapping
from dataclasses import replace

from hf_numa._affinity import allowed_cpus
from hf_numa._errors import ArgumentError
from hf_numa._idlist import parse_list
from hf_numa._read.ascend import read_npus, why_no_npu
from hf_numa._read.nodes import read_nodes
from hf_numa._read.nvidia import read_gpus, why_no_gpu
from hf_numa._read.rdma import pick_nic, read_nics
from hf_numa._read.sysfs import Root
from hf_numa._topology import Topology, pick_device


def read_topology(root: str | os.PathLike[str] | None = None) -> Topology:
    """Reads this machine, or the snapshot under `root`, where this process's own limits do not apply."""
    return read_machine(Root(None if root is None else os.path.abspath(root)), os.environ)


def read_machine(root: Root, environ: Mapping[str, str]) -> Topology:
    host = read_host(root)
    gpus, npus = read_gpus(root, host.nodes, environ), read_npus(root, host.nodes, environ)
    no_gpu, is_certain = (None, False) if gpus else why_no_gpu(root, environ)
    reasons = (no_gpu if is_certain else None, None if npus else why_no_npu(root, environ))
    doubts = (no_gpu,) if no_gpu and not is_certain else ()
    devices = gpus + npus + read_nics(root, host.nodes)
    return replace(host, devices=devices, uncounted=tuple(filter(None, reasons)), maybe_uncounted=doubts)


def read_host(root: Root) -> Topology:
    """The topology without its devices."""
    nodes = read_nodes(root)
    cpus = frozenset(cpu for node in nodes for cpu in node.cpus)
    memory = frozenset(node.id for node in nodes)
    if root.live:
        cpus &= allowed_cpus()
        memory = parse_list(root.fields("proc/self/status").get("Mems_allowed_list", "")) or memory
    return Topology(nodes, (), cpus, memory)


def which_numa(i_gpu: int | None = None, i_ib: int | str | None = None, *, i_npu: int | None = None) -> int:
    """The node of one device. One of unknown place gives -1, unless there is just one node.

    `i_gpu` and `i_npu` are torch's indices. `i_ib` is a name, or N of `mlx5_N`, or else the Nth RDMA device.
    """
    if sum(choice is not None for choice in (i_gpu, i_ib, i_npu)) != 1:
        raise ArgumentError("Name exactly one device: i_gpu, i_npu or i_ib.")
    root = Root()
    nodes = read_nodes(root)
    if i_gpu is not None:
        device = pick_device(read_gpus(root, nodes, os.environ), i_gpu, "GPU")
    elif i_npu is not None:
        device = pick_device(read_npus(root, nodes, os.environ), i_npu, "NPU")
    elif i_ib is not None:
        device = pick_nic(read_nics(root, nodes), i_ib)
    if device.node is not None:
        return device.node
    return nodes[0].id if len(nodes) == 1 else -1


def num_gpus() -> int:
    """Counts the visible GPUs without creating a device context, so `fork` stays safe."""
    return len(read_gpus(Root(), (), os.environ))


def num_npus() -> int:
    """Counts the visible NPUs without creating a device context, so `fork` stays safe."""
    return len(read_npus(Root(), (), os.environ))
