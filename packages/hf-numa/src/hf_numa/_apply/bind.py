"""Applies a decision to this process, and reads it back."""

from collections.abc import Iterable

from hf_numa import _core
from hf_numa._affinity import move_threads, pass_on_allowed_cpus
from hf_numa._apply.policy import Policy, explaining_refusal, mode_of
from hf_numa._errors import ArgumentError, MemoryPolicyError, as_integer
from hf_numa._idlist import format_list
from hf_numa._place import Placement
from hf_numa._read.discover import read_host
from hf_numa._read.sysfs import Root
from hf_numa._topology import Topology, cpu_nodes, host_memory_nodes, usable_cpus


def bind(placement: Placement, *, policy: Policy = "preferred") -> None:
    """Moves every thread to the placement's CPUs, and sets the memory policy that new threads inherit.

    If the kernel refuses the policy, the CPUs stay bound and `MemoryPolicyError` is raised.
    A program that this process execs or starts can be placed again, among all the CPUs that this one could use.
    """
    _apply(read_host(Root()), placement.node, placement.cpus, policy, provisional=True)


def bind_numa(node: int, *, policy: Policy = "preferred") -> None:
    """Like `bind`, for all the allowed CPUs of one node."""
    host = read_host(Root())
    cpus = usable_cpus(host, node)
    if not cpus:
        raise ArgumentError(
            f"Node {node} has no CPU that this process may use. Valid nodes: {format_list(cpu_nodes(host))}."
        )
    _apply(host, node, cpus, policy)


def set_cpu_affinity(cpus: Iterable[int]) -> None:
    """Moves every thread of this process to `cpus`."""
    if isinstance(cpus, str | bytes) or not isinstance(cpus, Iterable):
        raise ArgumentError(f"`cpus` must be a collection of integers such as [0, 1], not {cpus!r}.")
    chosen = frozenset(as_integer(cpu, "A CPU") for cpu in cpus)
    if not chosen:
        raise ArgumentError(
            f"Name at least one CPU. Valid CPUs: {format_list(read_host(Root()).allowed_cpus)}."
        )
    move_threads(chosen)


def get_current_numa() -> int:
    """The node that this thread is running on."""
    return _core.current_node()


def _apply(host: Topology, node: int, cpus: Iterable[int], policy: Policy, provisional: bool = False) -> None:
    mode = mode_of(policy)
    node = host.node(node).id
    targets = host_memory_nodes(host)
    if policy != "interleaved":  # a node can have CPUs but no memory that we may use
        targets = sorted(targets, key=lambda other: (other != node, host.distance(node, other)))[:1]
    set_cpu_affinity(cpus)
    if provisional:
        pass_on_allowed_cpus()
    outcome = f"The CPUs are bound to node {node}, but the {policy} memory policy is not set"
    with explaining_refusal(outcome):
        _core.set_policy(mode, targets)
        if _core.get_policy() != (mode, targets):
            raise MemoryPolicyError(f"{outcome}: the kernel accepted it, then reported another.")
