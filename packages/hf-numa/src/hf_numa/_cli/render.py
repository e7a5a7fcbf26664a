"""Results as text for people, and as JSON documents for programs."""

from collections.abc import Sequence
from typing import Any

from hf_numa._cli.bench import Bandwidth
from hf_numa._cli.check import Finding
from hf_numa._idlist import format_list
from hf_numa._place import Placement
from hf_numa._topology import Device, Node, Topology, usable_cpus


def topology_json(topology: Topology) -> dict[str, Any]:
    nodes = [
        {
            "id": node.id,
            "cpus": node.cpus,
            "cores": node.cores,
            "memory_bytes": node.memory_bytes,
            "distances": node.distances,
        }
        for node in topology.nodes
    ]
    return {"nodes": nodes, "devices": [_device_json(device) for device in topology.devices]}


def _device_json(device: Device) -> dict[str, Any]:
    return {key: getattr(device, key) for key in ("kind", "index", "name", "pci", "node")}


def topology_text(topology: Topology) -> str:
    branches = [(_node_label(topology, node), node.id) for node in topology.nodes]
    unplaced = [("node unknown", None)] if any(device.node is None for device in topology.devices) else []
    counts = {
        "node": len(topology.nodes),
        "CPU": sum(len(node.cpus) for node in topology.nodes),
        "GPU": len(topology.gpus),
        "NPU": len(topology.npus),
        "NIC": len(topology.nics),
    }
    lines = ["machine: " + ", ".join(_counted(count, noun) for noun, count in counts.items() if count)]
    for position, (label, node_id) in enumerate([*branches, *unplaced], 1):
        last = position == len(branches) + len(unplaced)
        lines.append(("└─ " if last else "├─ ") + label)
        devices = [device for device in topology.devices if device.node == node_id]
        for device in devices:
            lines.append(
                ("   " if last else "│  ") + ("└─ " if device is devices[-1] else "├─ ") + _label(device)
            )
    if len(topology.nodes) > 1:
        header = ["distance", *(node.id for node in topology.nodes)]
        lines += ["", _table([header, *([f"node {node.id}", *node.distances] for node in topology.nodes)])]
    lines += [f"perhaps not counted: {reason}" for reason in topology.maybe_uncounted]
    return "\n".join([*lines, *(f"not counted: {reason}" for reason in topology.uncounted)])


def _node_label(topology: Topology, node: Node) -> str:
    parts = [
        f"CPUs {format_list(node.cpus)} ({_counted(len(node.cores), 'core')})" if node.cpus else "no CPUs"
    ]
    if (usable := usable_cpus(topology, node.id)) != node.cpus:
        parts.append(f"allowed {format_list(usable)}")
    if node.memory_bytes is not None:
        parts.append(f"{node.memory_bytes / 2**30:.1f} GiB" if node.memory_bytes else "no memory")
    return f"node {node.id}: {', '.join(parts)}"


def _label(device: Device) -> str:
    parts = [f"{device.kind} {device.index}", device.name, device.pci, device.link_layer]
    parts += [f"{device.rate_gbps:g} Gb/s" if device.rate_gbps else None, None if device.active else "(down)"]
    return "  ".join(filter(None, parts))


def plan_text(placements: Sequence[Placement]) -> str:
    rows = ([each.rank, each.device, each.node, format_list(each.cpus), each.nic] for each in placements)
    return _table([["rank", "device", "node", "CPUs", "NIC"], *rows])


def findings_json(findings: Sequence[Finding]) -> dict[str, Any]:
    processes = [
        {
            "pid": finding.pid,
            "near": not finding.problems,
            "device": finding.device and _device_json(finding.device),
            "cpus": sorted(finding.cpus),
            "cpu_nodes": finding.cpu_nodes,
            "memory": [{"node": node, "bytes": size} for node, size in finding.bytes_by_node.items()],
            "problems": finding.problems,
        }
        for finding in findings
    ]
    return {"processes": processes}


def findings_text(findings: Sequence[Finding]) -> str:
    rows: list[list[object]] = [["pid", "device", "its node", "runs on", "MiB by node", "verdict"]]
    for finding in findings:
        device = finding.device
        memory = " ".join(f"{node}:{size / 2**20:.0f}" for node, size in finding.bytes_by_node.items())
        where = [
            device and f"{device.kind} {device.index}",
            device and device.node,
            format_list(finding.cpu_nodes),
        ]
        rows.append([finding.pid, *where, memory or None, "; ".join(finding.problems) or "near"])
    return _table(rows)


def bandwidth_text(results: Sequence[Bandwidth]) -> str:
    holders = sorted({result.memory_node for result in results})
    rows: list[list[object]] = [["read GB/s", *(f"memory {node}" for node in holders)]]
    for reader in sorted({result.cpu_node for result in results}):
        rows.append(
            [f"CPUs of node {reader}", *(f"{r.read_gb_s:.1f}" for r in results if r.cpu_node == reader)]
        )
    return _table(rows)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
