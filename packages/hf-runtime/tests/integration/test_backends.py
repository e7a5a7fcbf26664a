"""No cluster, simulation and signals."""

import os
import signal

import pytest

import hf_runtime
from runtime_harness import python, run, started, tell

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "unused"}


def test_off_a_cluster_everything_answers_and_nothing_happens():
    code = """
        print(nb_name(), task_id(), rank(), node_name(), repr(user_name()), end=" ")
        print(get_whole_life_state(), time_left())
        print(set_whole_life_state(1), send_data({}), set_priority(10), disable_warn(1), set_watchdog_time(5))
        print(receive_suspend_command(), should_suspend(), go_suspend(), set_priority(10))
        print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, threading.active_count())
    """
    done = run(python(code))
    assert done.stdout.splitlines() == [
        "NO_CLUSTER -1 0 NAN_NODE '' None None",
        "False False False False False",
        "False False None False",
        "True 1",
    ]
    assert done.stderr.count("set_priority did nothing. Off a cluster") == 1


def test_import_has_no_side_effect(hai):
    hai.segment(hai.suspend_key, 1, b"1")
    code = """
        print("torch" in sys.modules, threading.active_count(), "SYSV" in open("/proc/self/maps").read())
        print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, len(os.listdir("/proc/self/fd")))
    """
    for env in (hai.env, KUBERNETES):
        assert run(python(code), **env).stdout == "False 1 False\nTrue 4\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda: hf_runtime.set_whole_life_state("3"),
        lambda: hf_runtime.set_whole_life_state(2**64),
        lambda: hf_runtime.set_priority(1.5),
        lambda: hf_runtime.disable_warn(16),
        lambda: hf_runtime.set_watchdog_time(0),
        lambda: hf_runtime.set_watchdog_time(float("nan")),
        lambda: hf_runtime.send_data([1]),
        lambda: hf_runtime.send_data({}, timeout="5"),
        lambda: hf_runtime.bind_hf_except_hook(print),
    ],
)
def test_a_bad_argument_fails_on_a_laptop_too(call):
    with pytest.raises((TypeError, ValueError), match=r"must|Pass"):
        call()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HF_RUNTIME_BACKEND": "pbs"}, "choose one of: simulation, embedded, hai, slurm, signals, none"),
        ({"HF_RUNTIME_BACKEND": "embedded"}, "hf-runtime run"),
        ({"SLURM_JOB_ID": "x"}, "SLURM_JOB_ID is 'x', but must be an integer"),
    ],
)
def test_a_malformed_environment_is_named(monkeypatch, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hf_runtime.ClusterError, match=message):
        hf_runtime.task_id()


def test_simulation_suspends_on_time_and_exits_0():
    code = """
        print(get_whole_life_state(), set_whole_life_state(3), set_whole_life_state(4), time_left() <= 0.2)
        until(receive_suspend_command)
        print(time_left())
        go_suspend()
        sys.exit(1)
    """
    done = run(python(code), HFAI_SIMULATE=1, SIMULATE_SUSPEND=0.2, MARSV2_WHOLE_LIFE_STATE=3)
    assert done.stdout == "3 False True True\n0.0\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_is_a_notice_and_earlier_handlers_still_run(number):
    code = f"""
        signal.signal({number}, lambda *_: print("earlier"))
        start(); start()
        print(receive_suspend_command())
        until(should_suspend)
        go_suspend()
    """
    with started(python(code), **KUBERNETES) as job:
        assert job.stdout.readline() == "False\n"
        job.send_signal(number)
        assert (job.wait(60), job.stdout.read()) == (75, "earlier\n")


def test_a_handler_that_is_installed_later_runs_and_does_not_hide_the_notice():
    code = """
        start()
        signal.signal(signal.SIGTERM, later := lambda *_: print("later"))
        until(lambda: receive_suspend_command() or signal.getsignal(signal.SIGTERM) is not later)
        signal.raise_signal(signal.SIGTERM)
        print(receive_suspend_command())
    """
    assert run(python(code), **KUBERNETES).stdout == "later\nTrue\n"


def test_handlers_wait_for_the_main_thread():
    code = """
        thread = threading.Thread(target=receive_suspend_command); thread.start(); thread.join()
        receive_suspend_command()
        signal.raise_signal(signal.SIGTERM)
        print(receive_suspend_command())
    """
    done = run(python(code), **KUBERNETES)
    assert done.stdout == "True\n"
    assert "from the main thread" in done.stderr


def test_a_forked_helper_survives_the_warning_and_still_obeys_terminate():
    code = """
        start()
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGUSR2)
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), receive_suspend_command())
    """
    assert run(python(code), **KUBERNETES).stdout == "-15 False\n"


def test_a_warning_while_the_interpreter_shuts_down_does_not_fail_a_finished_job():
    code = """
        class Late:
            def __del__(self, warn=signal.raise_signal, number=signal.SIGUSR2, write=os.write):
                warn(number)
                write(1, b"survived")
        start()
        sys.late = Late()
    """
    assert run(python(code), **KUBERNETES).stdout == "survived"


def test_loader_workers_survive_a_signal_to_every_process_and_hear_nothing():
    pytest.importorskip("torch")
    code = """
        import multiprocessing, torch
        class Data(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    yield receive_suspend_command()
        batches = iter(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork"))
        next(batches), next(batches), start(), print(), input()
        until(should_suspend)
        print(any(next(batches) for _ in range(50)))
        workers = multiprocessing.active_children()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in workers:
            worker.terminate()
            worker.join()
        print([worker.exitcode for worker in workers])
        go_suspend()
    """
    with started(python(code), **KUBERNETES) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGUSR2)
        os.killpg(job.pid, signal.SIGTERM)
        tell(job)
        assert (job.wait(100), job.stdout.read()) == (75, "False\n[0, 0]\n")


def test_spawned_loader_workers_survive_such_a_signal_too():
    pytest.importorskip("torch")
    code = """
        import multiprocessing, torch
        start()
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="spawn"))
        (worker,) = multiprocessing.active_children()
        for _ in range(2):  # while it starts, and while it works
            os.kill(worker.pid, signal.SIGUSR2); next(batches)
        os.system(f"kill -TERM {worker.pid}")
        print(len(list(batches)))
    """
    assert run(python(code), **KUBERNETES).stdout == "97\n"


@pytest.mark.parametrize(
    "code",
    [
        "threading.Thread(target=go_suspend).start(); time.sleep(600)",
        "hf_runtime._api.suspend._LINGER_S = 0.1\n"
        "threading.Thread(target=time.sleep, args=[600]).start(); go_suspend()",
    ],
)
def test_no_thread_keeps_a_suspended_process_alive(code):
    run(python(code), status=75, **KUBERNETES)


def test_the_life_state_needs_a_lasting_folder(tmp_path):
    code = "print(get_whole_life_state(), set_whole_life_state(7), get_whole_life_state())"
    done = run(python(code), HF_RUNTIME_BACKEND="signals")
    assert done.stdout == "0 False 0\n"
    assert "HF_RUNTIME_STATE_DIR" in done.stderr
    outputs = [
        run(python(code), HF_RUNTIME_STATE_DIR=tmp_path / "new", **KUBERNETES).stdout for _ in range(2)
    ]
    assert outputs == ["0 True 0\n", "7 False 7\n"]
    (tmp_path / "new/life-state.json").write_text('{"version": 2}')
    assert (
        "Upgrade" in run(python(code), status=1, HF_RUNTIME_STATE_DIR=tmp_path / "new", **KUBERNETES).stderr
    )
