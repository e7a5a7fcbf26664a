"""Single causes, each of which would turn the predicted step time into the measured one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hf_autosettings._logs.evidence import MemoryEvidence
from hf_autosettings._logs.hardware import Hardware
from hf_autosettings._logs.log import Log
from hf_autosettings._logs.shape import Finding
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import UNFUSED, Layout

_WORST_FACTOR = 200.0
_SHOWN = math.inf  # The spread of a fault that the log itself shows.
_PCIE_GB_S = 64
_CLOSE = 0.08  # A cause that has no size of its own must come this near to the measured time.


class Cause(NamedTuple):
    surprise: float  # How unusual it is, in standard deviations. The spreads behind it are judgements.
    finding: Finding
    check: str
    is_shown: bool = False  # By the log itself.


class _Fault(NamedTuple):
    kind: str
    spread: float  # Of the logarithm of the factor, among real faults of this kind.
    apply: Callable[[float], tuple[Problem, Layout]]
    text: Callable[[float], str]
    check: str


def causes_of(run: Log, problem: Problem) -> list[Cause]:
    """Those that the log allows: first what it shows, and then the least surprising."""
    refills, memory = run.refill_factor(problem), MemoryEvidence(run, problem)
    measured_s = float(np.median(run.times_s)) / refills
    sized = (_sized(fault, measured_s, memory) for fault in _faults(problem, run.setup.layout, run.hardware))
    found = [*filter(None, sized), *_switches(run, problem, refills, memory)]
    return sorted(found, key=lambda cause: cause.surprise)


def shown_faults(hardware: Hardware, job: Job) -> frozenset[str]:
    """The constants of the links that the log itself shows to be slow."""
    shown = {
        "network_efficiency": hardware.is_on_sockets and job.devices > job.devices_per_host,
        "link_efficiency": _is_detour(hardware, job),
    }
    return frozenset(name for name, is_shown in shown.items() if is_shown)


def _is_detour(hardware: Hardware, job: Job) -> bool:
    return hardware.uses_host_memory and job.device.link_bandwidth_gb_s > _PCIE_GB_S


def step_time_s(problem: Problem, layout: Layout) -> float:
    return float(problem.cost.estimate(problem.rows(layout)).step_time_s[0])


def _sized(fault: _Fault, measured_s: float, memory: MemoryEvidence) -> Cause | None:
    low, high = 1.0, _WORST_FACTOR
    if step_time_s(*fault.apply(high)) < measured_s:
        return None
    while high / low > 1.01:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if step_time_s(*fault.apply(middle)) < measured_s else (low, middle)
    if not memory.allows(fault.apply(high)[1]):
        return None
    finding = Finding(fault.kind, fault.text(high))
    return Cause(math.log(high) / fault.spread, finding, fault.check, fault.spread == _SHOWN)


def _faults(problem: Problem, layout: Layout, hardware: Hardware) -> Iterator[_Fault]:
    job, constants = problem.job, problem.cost.constants

    def scaled(factor: float, *names: str) -> tuple[Problem, Layout]:
        values = {name: getattr(constants, name) * factor for name in names}
        return replace(problem, cost=replace(problem.cost, constants=replace(constants, **values))), layout

    def slowed(factor: float) -> tuple[Problem, Layout]:
        slower, _ = scaled(1 / factor, "matmul_efficiency", "attention_efficiency", "scan_efficiency")
        device = replace(job.device, memory_bandwidth_gb_s=job.device.memory_bandwidth_gb_s / factor)
        return replace(slower, cost=replace(slower.cost, device=device)), layout

    yield _network(problem, layout, hardware)
    is_detour = _is_detour(hardware, job)
    why = ". The log says that NCCL goes through the host's memory" if is_detour else ", as over PCIe"
    yield _Fault(
        "links",
        _SHOWN if is_detour else 1.3,
        lambda factor: scaled(1 / factor, "link_efficiency"),
        lambda factor: f"Links inside a node at {1 / factor:.1%} of their speed would explain it{why}.",
        "Run `hf-dist-npu bench` on one node, and `hf-dist-npu doctor` on all.",
    )
    yield _Fault(
        "device",
        0.3,
        slowed,
        lambda factor: (
            f"One device at {1 / factor:.0%} of its speed would explain it, since all wait for the slowest."
        ),
        "Run `hf-dist-npu doctor` on the job's nodes, and look at the devices' clocks and power limits.",
    )
    yield _Fault(
        "host",
        0.8,
        lambda factor: scaled(factor, "launch_s"),
        lambda factor: f"A host that takes {factor:.2g} times as long to issue kernels would explain it.",
        "Check that each rank has cores of its own (`hf-numa check`), and that launches are not made blocking.",
    )
    if layout.ep > 1 and not (layout.balanced_routing or layout.token_drop):
        yield _Fault(
            "routing",
            0.8,
            lambda factor: (problem, replace(layout, routing_imbalance=factor)),
            lambda factor: (
                f"Routing that gives one device {factor:.2g} times its share of tokens would explain it."
            ),
            "Log the tokens for each expert, or time a few steps with routing forced to be even.",
        )


def _network(problem: Problem, layout: Layout, hardware: Hardware) -> _Fault:
    gbps, hosts = problem.job.node_network_gbps, hardware.hosts
    check = f"Run `hf-dist-npu bench` on {' and '.join(hosts[:2]) if hosts[1:] else 'two of the nodes'}."
    if hardware.is_on_sockets:
        why = "The log says that NCCL uses sockets between the nodes, not RDMA."
        check = (
            "Get NCCL off sockets: check NCCL_NET and NCCL_IB_DISABLE, and that the job sees the adapters and "
            f"libibverbs or its fabric's plugin. {check}"
        )
    elif hardware.transport:
        why = f"NCCL uses {hardware.transport}, so look for traffic on one adapter, or a slow link."
    else:
        why = "That happens when traffic takes one adapter, or sockets."
        check += " With NCCL_DEBUG=INFO, a job prints which adapters it uses."
    return _Fault(
        "network",
        _SHOWN if hardware.is_on_sockets else 2.5,
        lambda factor: (replace(problem, job=replace(problem.job, node_network_gbps=gbps / factor)), layout),
        lambda factor: (
            f"A network at {1 / factor:.1%} of its speed would explain it: {gbps / factor:.3g} Gb/s "
            f"out of a node, not {gbps:g}. {why}"
        ),
        check,
    )


def _switches(run: Log, problem: Problem, refills: float, memory: MemoryEvidence) -> Iterator[Cause]:
    """Settings that may differ from what the log says, because a library fell back or a patch overrides them."""
    layout = run.setup.layout
    suspects: list[tuple[str, str, dict[str, Any]]] = [
        (
            "recompute",
            "Full recompute",
            {"recompute": "full", "recompute_layers": None, "recompute_modules": None},
        ),
        ("kernel", "Unfused attention in place of flash attention", {"attention": "unfused"}),
        (
            "kernel",
            "The lack of the usual fused kernels",
            {"fused_norm": False, "kernels_off": " ".join(UNFUSED.words)},
        ),
        (
            "overlap",
            "Traffic that is not overlapped",
            {"tp_overlap": False, "dp_overlap": False, "ep_overlap": False},
        ),
    ]
    if layout.dtype in ("fp8", "fp4"):
        suspects.append(
            ("kernel", f"Matmuls in bf16 in place of {layout.dtype}", {"dtype": "bf16", "fp8_recipe": None})
        )
    for kind, what, changes in suspects:
        other = replace(layout, **changes)
        estimates = problem.cost.estimate(problem.rows(other))
        time_s, size_gib = refills * float(estimates.step_time_s[0]), float(estimates.allocated_gib[0])
        # A setting slows every step, so the fast ones must be as slow as it would make them.
        miss, fast_miss = (abs(time_s / each - 1) for each in np.quantile(run.times_s, (0.5, 0.1)))
        if other != layout and miss < _CLOSE and fast_miss < 2 * _CLOSE and memory.allows(other):
            yield Cause(
                miss / _CLOSE + 0.5 * (not memory.is_exact),
                Finding(kind, f"{what} would explain it: that takes {time_s:.3g} s and {size_gib:.0f} GiB."),
                "Profile one step, and compare its kernels with what the arguments ask for.",
            )
