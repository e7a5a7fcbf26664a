import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import psutil
import pytest

import hf_numa
import hf_spawn
import spawn_targets as targets
from hf_spawn._os.process_tree import is_alive
from spawn_jobs import needs_torch, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
each_method = pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])


def all_dead(path):
    pids = [int(pid) for pid in path.read_text().split()]
    return not any(is_alive(process) for process in psutil.process_iter() if process.pid in pids)


@each_method
def test_each_process_gets_its_index_and_the_arguments(tmp_path, method):
    assert hf_spawn.start_processes(targets.record, (tmp_path, "hi"), 3, start_method=method) is None
    written = {(tmp_path / str(i)).read_text() for i in range(3)}
    assert len(written) == 3
    assert all(text.startswith("hi ") for text in written)


@each_method
def test_an_exception_is_raised_in_the_parent_whole(method):
    with pytest.raises(hf_spawn.ProcessRaisedException) as caught:
        hf_spawn.start_processes(targets.fail, ("raise",), 3, start_method=method)
    assert caught.value.error_index == 1
    assert "x" * 1_000_000 in str(caught.value)


@pytest.mark.parametrize(
    ("how", "code", "name"), [(3, 3, None), ("segfault", -11, "SIGSEGV"), ("kill", -9, "SIGKILL")]
)
def test_an_exit_carries_its_code_and_signal(how, code, name):
    with pytest.raises(hf_spawn.ProcessExitedException) as caught:
        hf_spawn.spawn(targets.fail, (how,), 2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.error_index, error.exit_code, error.signal_name) == (1, code, name)
    assert "out of memory" not in str(error)


def test_a_sigkill_while_the_oom_counter_rises_is_called_an_oom_kill(monkeypatch):
    monkeypatch.setattr("hf_spawn._os.cgroup.oom_kills", iter(range(9)).__next__)
    with pytest.raises(hf_spawn.ProcessExitedException, match="ran out of memory"):
        hf_spawn.spawn(targets.fail, ("kill",), 2)


@pytest.mark.parametrize("has_pidfd", [True, False])
def test_a_context_joins_with_a_timeout_and_outlives_the_thread_that_made_it(
    tmp_path, monkeypatch, has_pidfd
):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    made = []
    thread = threading.Thread(
        target=lambda: made.append(hf_spawn.spawn(targets.wait_for, (tmp_path / "go",), 2, join=False))
    )
    thread.start()
    thread.join()
    (context,) = made
    assert context.pids() == [process.pid for process in context.processes]
    assert (context.join(0), context.join(0.2), len(context.sentinels)) == (False, False, 2)
    (tmp_path / "go").touch()
    assert (context.join(), context.join(), context.sentinels) == (True, True, {})


def test_a_long_traceback_that_nobody_reads_does_not_block_the_exit():
    context = hf_spawn.spawn(targets.raise_at_length, join=False)
    context.processes[0].join(100)
    assert context.processes[0].exitcode == 1
    with pytest.raises(hf_spawn.ProcessRaisedException):
        context.join()


def test_status_75_lets_the_others_save_and_becomes_our_own(tmp_path):
    with pytest.raises(SystemExit, match="75"):
        hf_spawn.spawn(targets.suspend, (tmp_path,), 2)
    assert (tmp_path / "1").exists()


@each_method
def test_a_killed_process_takes_its_orphans_along_but_not_the_hosts_children(tmp_path, method):
    with subprocess.Popen(["sleep", "999"]) as own:
        with pytest.raises(hf_spawn.ProcessExitedException):
            hf_spawn.start_processes(targets.leave_orphans, (tmp_path, True), start_method=method)
        survived = own.poll() is None
        own.kill()
    assert survived
    assert all_dead(tmp_path / "pids")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_processes_end_with_the_host_program(jobs, number):
    code = (
        "import hf_spawn as h, pathlib, spawn_targets as t; h.spawn(t.leave_orphans, (pathlib.Path(), False))"
    )
    job = jobs.command(sys.executable, "-c", code, env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert wait_until((jobs.folder / "pids").exists)
    assert wait_until(lambda: any("orphan_killer" in " ".join(p.cmdline()) for p in job.alive()))
    job.process.send_signal(number)
    assert wait_until(lambda: all_dead(jobs.folder / "pids"), timeout_s=30)


@pytest.mark.parametrize(
    ("notice", "handler", "status", "ours"),
    [
        ("SIGTERM", "s.SIG_DFL", 75, 75),
        ("SIGUSR2", "s.SIG_DFL", 75, 75),
        ("SIGTERM", "s.SIG_DFL", 0, -signal.SIGTERM),
        ("SIGTERM", "lambda *_: print('heard')", 0, 0),
    ],
)
def test_a_notice_to_the_host_program_lets_its_processes_save(jobs, notice, handler, status, ours):
    code = f"""import hf_spawn as h, pathlib, signal as s, spawn_targets as t
s.signal(s.SIGTERM, handler := {handler})
h.spawn(t.await_notice, (pathlib.Path(), {status}), nprocs=2)
assert s.getsignal(s.SIGTERM) is handler"""
    job = jobs.command(sys.executable, "-c", code, env={"PYTHONPATH": str(Path(__file__).parents[1])})

    def joining():
        caught = Path(f"/proc/{job.process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        return int(caught, 16) >> (signal.SIGUSR2 - 1) & 1

    assert wait_until(lambda: joining() and len(list(jobs.folder.glob("ready-*"))) == 2)
    job.process.send_signal(signal.Signals[notice])
    assert ("heard" in job.wait(ours).output) == ("heard" in handler)
    assert [path.read_text() for path in jobs.folder.glob("saved-*")] == [notice] * 2


def test_calls_leave_no_descriptor_or_process_behind(tmp_path):
    def held():
        return psutil.Process().num_fds(), len(psutil.Process().children())

    gc.collect()
    before = held()
    for _ in range(5):
        hf_spawn.fork(targets.record, (tmp_path, ""), 2)
    gc.collect()
    assert held() == before


def test_process_i_is_bound_to_the_node_of_its_device(tmp_path, monkeypatch):
    def place(ranks, topology, devices, exclusive):
        return [hf_numa.Placement(i, devices[i] * 10, tuple(range(999))) for i in range(ranks)]

    bound = []
    monkeypatch.setattr(hf_numa, "place", place)
    monkeypatch.setattr(hf_numa, "bind", lambda placement: bound.append(placement.node))

    def report(i):
        (tmp_path / str(i)).write_text(str(bound))

    hf_spawn.fork(report, nprocs=2, devices=[4, 5])
    assert [(tmp_path / name).read_text() for name in "01"] == ["[40]", "[50]"]
    hf_spawn.fork(report, bind_numa=False)
    assert (tmp_path / "0").read_text() == "[]"


def test_devices_that_are_absent_give_one_warning_and_an_unbound_run(tmp_path, caplog):
    hf_spawn.fork(targets.record, (tmp_path, ""), 2, devices=[400, 500])
    assert caplog.text.count("unbound") == 1


def test_fork_after_a_device_was_initialised_says_what_to_do(monkeypatch):
    torch = types.ModuleType("torch")
    torch.npu = types.SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(RuntimeError, match=r"NPU is already initialised.*hf_spawn\.spawn"):
        hf_spawn.fork(print)


@pytest.mark.parametrize(
    "bad", [{"nprocs": 0}, {"start_method": "thread"}, {"devices": [0, 1]}, {"devices": [-1]}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        hf_spawn.start_processes(print, **bad)


def test_the_functions_work_without_torch(jobs):
    source = """
        import hf_spawn, pickle
        def fail(i):
            raise KeyError(i)
        if __name__ == "__main__":
            try:
                hf_spawn.spawn(fail)
            except hf_spawn.ProcessException as error:
                print("caught", type(error).__module__, pickle.loads(pickle.dumps(error)).error_index)
    """
    job = jobs.command(sys.executable, jobs.write(source, prelude=""), env=jobs.hide_torch()).wait()
    assert job.starting("caught") == ["caught hf_spawn._errors 0"]


@needs_torch
@pytest.mark.parametrize("start", [hf_spawn.spawn, hf_spawn.fork])
def test_tensors_are_shared_and_random_streams_are_not(start):
    import torch

    tensor = torch.zeros(2, dtype=torch.double)
    start(targets.fill, (tensor.share_memory_() if start is hf_spawn.fork else tensor,), 2)
    assert len({0.0, *tensor.tolist()}) == 3


@needs_torch
def test_torchs_exception_classes_catch_our_failures():
    import torch.multiprocessing as mp

    with pytest.raises(mp.ProcessRaisedException):
        hf_spawn.fork(targets.fail, ("raise",), 2)
    with pytest.raises(mp.ProcessExitedException):
        hf_spawn.fork(targets.fail, (2,), 2)
