"""Faults of the snapshots themselves. No resume is wrong, and none goes back without saying why."""

import contextlib
import re
import sys

import pytest

from runtime_harness import PATIENCE_S, python, run, started, until
from runtime_snapshot_jobs import SPAWN, on_disk, processes_of, resumes, two_nodes

pytest.importorskip("torch")


def test_changed_bytes_a_killed_keeper_and_stray_connections(job, tmp_path, hf_spawn):
    script = job("""
        step = resume()
        if attempt == 0:
            train(1); checkpointer.save(1, at(1)); train(2, 3)
            assert flip(3)
        elif attempt == 1:
            train(3, 4); kill_keeper(); train(5)
            import socket
            address = hf_runtime._checkpoint.memory.owners.find(None).address
            for number in range(200):
                (stray := socket.socket(socket.AF_UNIX)).connect(address)
                stray.send(b"hello?" * (number % 4))
                globals()[f"stray{number}"] = stray
            hf_runtime.Checkpointer(folder + "-other").snapshot(1, {})
            hf_runtime.Checkpointer(folder + "-other").save(1, {})
        elif attempt == 2:
            train(6, 7); time.sleep(0.5); kill_keeper()
        else:
            train(2, 3); assert flip(3)
        die()
    """)
    done = run([*SPAWN, "--standalone", "--max-restarts", 3, *script], status=1)
    assert resumes(done.stdout) == [0, 2, 5, 1]
    said = [
        "Skipping a copy of the snapshot of step 3: that of rank 0 has changed",
        "Restored step 2 from a snapshot in memory",
        "keeper of this node's snapshots was killed before step 5",
        "Restored step 5 from a snapshot in memory",
        r"had reached step 7 \(process .*\), but are lost",
        "Restored step 1 from the checkpoint .* on disk",
        "the snapshot of step 3 has changed",
        "the snapshot of step 2 is saved",
    ]
    assert re.search(".*".join(said), done.stderr, re.DOTALL), done.stderr
    assert on_disk(tmp_path) == ["step-00000001", "step-00000002"]


def test_the_manager_wakes_a_keeper_that_was_left_stopped(tmp_path):
    code = f"""
        import psutil, torch
        hf_runtime.Checkpointer("{tmp_path}/saved").snapshot(1, dict(weight=torch.ones(3)))
        for each in psutil.Process().parent().children():
            if each.pid != os.getpid() and "memory.server.main" in each.cmdline()[-4]:
                each.suspend()
                print("stopped")
        os._exit(1)
    """
    done = run([sys.executable, "-m", "hf_runtime", "run", "--", *python(code)], status=1)
    assert (done.stdout, on_disk(tmp_path)) == ("stopped\n", ["step-00000001"])


def test_a_background_save_refuses_a_snapshot_that_changed_under_it(tmp_path):
    code = f"""
        import torch
        from hf_runtime._checkpoint.memory.rank.client import Client
        def seal_and_flip(keeper, *which, sealed=Client.sealed):
            keeper.arena.view(*(record := sealed(keeper, *which)).extents[0])[0] ^= 1
            return record
        Client.sealed = seal_and_flip
        checkpointer = Checkpointer({str(tmp_path)!r})
        checkpointer.snapshot(1, state := {{"x": torch.ones(9)}})
        checkpointer.save(2, state, background=True)
    """
    assert "Step 2 is not saved" in run(python(code), status=1).stderr
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000001"]


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(1)", 1), ("raise SystemExit('no')", 1), ("sys.exit(0)", 0), ("pass", 0)]
)
def test_without_hf_spawn_the_exit_status_decides_whether_the_last_snapshot_is_written(
    tmp_path, ending, status
):
    run(python(f"import torch; Checkpointer('{tmp_path}').snapshot(9, {{}}); {ending}"), status)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000009"] * status


def test_a_later_run_is_told_what_a_killed_job_has_lost(job, tmp_path, hf_spawn):
    script = job(
        "resume(); len(sys.argv) > 2 and (train(4), time.sleep(0.5), say('waiting'), time.sleep(600))"
    )
    with started([*SPAWN, "--standalone", *script, "wait"], TMPDIR=tmp_path) as first:
        assert "waiting\n" in first.stdout
        first.kill()
        until(lambda: not processes_of(tmp_path))
    assert "had reached step 4" in run([*SPAWN, "--standalone", *script]).stderr


def test_a_job_that_exits_0_on_sigterm_gets_its_last_snapshot_on_disk(job, tmp_path, hf_spawn):
    script = job("""
        resume(); train(4)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        say("waiting"); time.sleep(600)
    """)
    with started([*SPAWN, "--standalone", *script]) as launcher:
        assert "waiting\n" in launcher.stdout
        launcher.terminate()
        assert launcher.wait(PATIENCE_S) == 75
    assert on_disk(tmp_path) == ["step-00000004"]


SKEWED = """
if resume():
    sys.exit()
def reach(step, of):
    store.wait([f"{of}/{step}"])
for step in range(1, 100):
    if rank == 1:
        reach(step + 3, of=0)
    elif step > 4:
        reach(step - 4, of=1)
    checkpointer.snapshot(step, at(step))
    if rank == 1 and step == 15:
        os._exit(3)
    store.set(f"{rank}/{step}", "1")
    time.sleep(0.1)
"""


def on_two_nodes(*arguments, status=0):
    """What both launchers print."""
    with contextlib.ExitStack() as stack:
        merged = ["sh", "-c", 'exec "$@" 2>&1', "sh"]
        nodes = [stack.enter_context(started([*merged, *each, *arguments])) for each in two_nodes()]
        said = "".join(each.communicate(timeout=PATIENCE_S)[0] for each in nodes)
        assert [each.returncode for each in nodes] == [status] * 2, said
    return said


@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_that_run_steps_apart_resume_from_the_last_step_that_all_took(job, hf_spawn, nodes):
    flags = ["--max-restarts", 1, *job(SKEWED)]
    if nodes == 1:
        said = run([*SPAWN, "--standalone", "--nproc-per-node", 2, *flags]).stdout
    else:
        said = on_two_nodes(*flags)
    assert resumes(said) == [0, 15]


REPLICATING = """
import socket
def replicated(step):
    train(step)
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        held = keeper().calls.hold_all("test").held
        keeper().calls.release("test")
        if found := any(mark.step == step and len(each) == 2 for mark, each in held.items()):
            break
        time.sleep(0.02)
    dist.all_reduce(everywhere := torch.tensor(int(found)), dist.ReduceOp.MIN)
    return bool(everywhere)

def until_replicated(step):
    while not replicated(step := step + 1):
        pass
    return step

def cut():
    for thread in checkpointer._store.writer._threads:
        for link in thread._links[:1]:
            link._socket.shutdown(socket.SHUT_RDWR)
"""


def test_replicas_outlast_a_cut_link_a_bad_network_and_a_keeper_and_stand_in_for_a_changed_copy(
    job, hf_spawn
):
    script = job(
        REPLICATING
        + """
step = resume()
if attempt:
    sys.exit()
step = until_replicated(step)
rank == 1 and cut()
step = until_replicated(step)
rank == 1 and kill_keeper()
step = until_replicated(step)
real = socket.socket.recvmsg_into
def flipping(connection, buffers, *flags):
    received = real(connection, buffers, *flags)
    buffers[0][0] ^= 1
    return received
socket.socket.recvmsg_into = flipping
assert not replicated(step + 1)
socket.socket.recvmsg_into = real
step = until_replicated(step + 1)
assert rank or flip(step)
rank or say("last", step)
die()
"""
    )
    said = on_two_nodes("--max-restarts", 1, *script)
    assert resumes(said) == [0, *map(int, re.findall(r"last (\d+)", said))], said
    assert "A replica of rank 1 is not kept" in said
    assert re.search(r"Replicas lag up to \d+ step", said)
    assert "that of rank 0 has changed in memory" in said


def test_where_nodes_cannot_reach_each_other_the_job_is_told_and_resumes_without_replicas(job, hf_spawn):
    script = job("""
        import socket
        def blocked(*_):
            raise TimeoutError("a firewall")
        socket.create_connection = blocked
        if not resume():
            train(1)
            checkpointer._store.writer._threads[0]._thread.join()
            train(2, 3); die()
    """)
    said = on_two_nodes("--max-restarts", 1, *script)
    assert resumes(said) == [0, 3]
    assert (
        "Snapshots are not replicated, so the loss of a node will lose them. Rank 0 cannot reach rank 1"
        in said
    )


CAMPAIGN = """
import random, subprocess
seed, rounds = map(int, sys.argv[2:])
dice, own = random.Random(f"{seed}/{attempt}"), random.Random(f"{seed}/{attempt}/{rank}")
step = resume()
if attempt == rounds:
    sys.exit()
ahead, lead = dice.randrange(ranks), dice.choice([0, 0, 1, 2, 4])
faults = [dice.choice(["cut", "flip", "flip a replica", "keeper", "second job", "save"]) for _ in range(3)]
end = step + dice.randrange(4, 12)
plan = {dice.randrange(step + 1, end + 1): (fault, dice.randrange(ranks)) for fault in faults}
victim, first = dice.randrange(ranks), step + 1
for step in range(first, end + 1 + lead * (rank == ahead)):
    fault, at_rank = plan.get(step, (None, None))
    behind = step - 1 - lead * (rank == ahead)
    store.wait([f"{attempt}/{each}/{behind}" for each in range(ranks) if behind >= first])
    checkpointer.snapshot(step, at(step))
    if fault == "save":
        checkpointer.save(step, at(step), background=dice.random() < 0.5)
    elif at_rank == rank:
        say("fault", fault, "at", step)
        if fault == "cut":
            with contextlib.suppress(OSError):
                cut()
        elif fault == "keeper":
            kill_keeper()
        elif fault == "second job":
            subprocess.run([sys.executable, "-c", SECOND_JOB, folder], env={"PATH": ""}, check=True)
        else:
            with contextlib.suppress(hf_runtime.CheckpointError):  # its keeper was killed
                flip(step) if fault == "flip" else flip(step - 1, (rank + ranks // 2) % ranks)
    store.set(f"{attempt}/{rank}/{step}", "1")
    time.sleep(own.uniform(0, 0.1))
dist.barrier()
rank or say("ended", end, "after", "/".join(fault for fault, _ in plan.values()))
dist.barrier()
signal.raise_signal(signal.SIGKILL) if rank == victim else time.sleep(600)
"""
SECOND_JOB = """
import contextlib, sys, hf_runtime
with contextlib.suppress(hf_runtime.CheckpointError):  # if the first job holds the folder
    hf_runtime.Checkpointer(sys.argv[1], keep=1).save(1000, {"shared": 0, "own": 0, "step": -1})
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 5), *(pytest.param(seed, 12, marks=pytest.mark.stress) for seed in range(1, 9))]
)
def test_through_seeded_faults_every_resume_is_exact_and_from_the_step_that_it_names(
    job, hf_spawn, seed, rounds
):
    script = job(f"import contextlib\nSECOND_JOB = {SECOND_JOB!r}\n{REPLICATING}{CAMPAIGN}")
    said = on_two_nodes("--nproc-per-node", 2, "--max-restarts", rounds, *script, seed, rounds)
    print(said, file=sys.stderr)
    assert "AssertionError" not in said, "`resume` compares every value"
    named = re.findall(r"(?m)^hf-runtime: (?:Restored step (\d+) from|There is no step)", said)
    assert [int(each or 0) for each in named] == resumes(said)
    attempts = re.findall(r"(?s)ended (\d+) after ([^\n]*)\n(.*?)resumed (\d+)", said)
    assert len(attempts) == rounds
    for end, faults, between, resumed in attempts:
        assert int(resumed) <= int(end)
        if not re.search("flip|keeper", faults):
            assert resumed == end
        if resumed != end:
            assert re.search("has changed in memory|is passed over|are lost", between)
