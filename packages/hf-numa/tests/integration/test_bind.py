"""Binding on the real kernel. `test_numa_vm.py` repeats it where there is a wrong node to land on."""

import sys

import pytest

import hf_numa
import numa_seccomp
from numa_kernel import HOME, needs_policies, needs_two_cpus
from numa_roots import cli, run_python


@needs_policies
@pytest.mark.parametrize(
    ("policy", "shown"), [("preferred", "prefer"), ("strict", "bind"), ("interleaved", "interleave")]
)
def test_the_kernel_reports_the_policy_asked_for(policy, shown):
    code = f"""
        import hf_numa
        hf_numa.bind_numa({HOME.node}, policy={policy!r})
        print(hf_numa.get_current_numa(), open("/proc/self/numa_maps").readline().split()[1])
    """
    assert run_python(code).stdout.startswith(f"{HOME.node} {shown}:")


@needs_two_cpus
@needs_policies
def test_threads_that_already_run_move_and_a_binding_can_be_redone():
    code = f"""
        import os, threading, hf_numa
        threads = [threading.Thread(target=threading.Event().wait, daemon=True) for _ in range(4)]
        for thread in threads:
            thread.start()
        for bind, where in [(hf_numa.set_cpu_affinity, [{HOME.cpus[1]}]), (hf_numa.bind_numa, {HOME.node})]:
            bind(where)
            print({{tuple(sorted(os.sched_getaffinity(each.native_id))) for each in threading.enumerate()}})
    """
    assert run_python(code).stdout.splitlines() == [str({HOME.cpus[1:2]}), str({HOME.cpus})]


@needs_two_cpus
@needs_policies
def test_a_mask_from_the_scheduler_is_never_widened():
    code = f"""
        import os, hf_numa
        os.sched_setaffinity(0, [{HOME.cpus[1]}])
        hf_numa.bind_numa({HOME.node})
        print(os.sched_getaffinity(0), hf_numa.place(2)[1].cpus)
    """
    assert run_python(code).stdout == f"{{{HOME.cpus[1]}}} ({HOME.cpus[1]},)\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hf_numa.bind_numa(999), "no NUMA node 999. Valid nodes: "),
        (lambda: hf_numa.bind_numa(-1), "Valid nodes: "),
        (lambda: hf_numa.bind_numa("0"), "must be an integer"),
        (lambda: hf_numa.bind_numa(HOME.node, policy="local"), "preferred, strict, interleaved"),
        (lambda: hf_numa.set_cpu_affinity([HOME.cpus[0], 5000]), "CPU 5000 is absent.*Valid CPUs: "),
        (lambda: hf_numa.set_cpu_affinity([-1]), "Valid CPUs: "),
        (lambda: hf_numa.set_cpu_affinity([]), "Valid CPUs: "),
        (lambda: hf_numa.set_cpu_affinity("0-3"), "collection of integers"),
    ],
)
def test_a_bad_request_lists_the_valid_ones_and_changes_nothing(call, message):
    before = hf_numa.read_topology()
    with pytest.raises(hf_numa.NumaError, match=message):
        call()
    assert hf_numa.read_topology() == before


def test_under_seccomp_the_cpus_are_bound_and_the_refusal_is_raised():
    code = f"""
        import os, hf_numa
        for call in (
            lambda: hf_numa.bind(hf_numa.Placement(0, {HOME.node}, {HOME.cpus[-1:]})),
            lambda: hf_numa.bind_to_numa(bytearray(8192), {HOME.node}),
            lambda: hf_numa.page_nodes(bytearray(8192)),
        ):
            try:
                call()
            except hf_numa.MemoryPolicyError as error:
                print(error)
        print(os.sched_getaffinity(0))
    """
    *errors, mask = run_python(code, numa_seccomp.PREFIX).stdout.splitlines()
    assert ["EPERM" in error and "SYS_NICE" in error for error in errors] == [True] * 3
    assert "CPUs are bound" in errors[0]
    assert mask == str({HOME.cpus[-1]})


def test_under_seccomp_the_launcher_warns_once_and_runs_the_command():
    done = cli("run", "--node", HOME.node, "--", sys.executable, "-c", "print(7)", prefix=numa_seccomp.PREFIX)
    assert (done.returncode, done.stdout, done.stderr.count("policy is not set")) == (0, "7\n", 1)


@needs_two_cpus
@needs_policies
@pytest.mark.parametrize(
    ("then", "may_move"), [("", True), ("hf_numa.set_cpu_affinity(own.cpus)", False), ("other()", False)]
)
def test_a_placement_can_be_redone_after_an_exec_but_chosen_cpus_are_a_limit(then, may_move):
    code = f"""
        import os, sys, hf_numa
        own, neighbour = (hf_numa.Placement(0, {HOME.node}, (cpu,)) for cpu in {HOME.cpus[:2]})
        other = lambda: os.sched_setaffinity(0, neighbour.cpus)  # as taskset does
        print(sorted(os.sched_getaffinity(0)), flush=True)
        hf_numa.bind(own)
        {then}
        print(sorted(os.sched_getaffinity(0)), flush=True)
        ask = "import hf_numa; print(sorted(hf_numa.read_topology().allowed_cpus))"
        os.execv(sys.executable, [sys.executable, "-c", ask])
    """
    given, bound, allowed = run_python(code).stdout.splitlines()
    assert given != bound
    assert allowed == (given if may_move else bound)
