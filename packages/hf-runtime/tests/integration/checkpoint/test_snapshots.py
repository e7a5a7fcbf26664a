"""Snapshots in real jobs: ranks, launchers and nodes are killed, and the state must come back bit for bit."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import by_name, needs_fsdp_on_cpu, refusal, torch, warnings_logged
from runtime_harness import PATIENCE_S, on_ranks, python, run, started, tell, unshare, until
from runtime_snapshot_jobs import SPAWN, on_disk, processes_of, resumes


def shared_file():
    (path,) = (p for p in Path("/proc/self/fd").iterdir() if os.path.realpath(p).startswith("/dev/shm/#"))
    return path.stat()


def test_kills_a_rollback_and_a_last_failure(job, tmp_path, hf_spawn):
    script = job("""
        if attempt == 0:
            resume(); train(1, 2); checkpointer.save(2, at(2)); train(3, 4)
            if rank == 1:  # dies with a part of step 5 written, which rank 0 has whole
                from hf_runtime._checkpoint.memory.rank import staging
                write = staging._Source.write
                staging._Source.write = lambda *all: (write(*all), time.sleep(0.5), signal.raise_signal(signal.SIGKILL))
            train(5)
        elif attempt == 1:
            resume(); die()
        elif attempt == 2:
            resume(); train(5, 6); resume(step=2); die()
        else:
            resume(); train(3); die()
    """)
    flags = ["--standalone", "--nproc-per-node", 2, "--log-dir", tmp_path / "logs"]
    done = run([*SPAWN, *flags, "--max-restarts", 3, *script], status=1, TMPDIR=tmp_path)
    assert resumes(done.stdout) == [0, 4, 4, 2, 2]
    assert "the snapshot of step 3 is saved" in done.stderr
    assert on_disk(tmp_path) == ["step-00000002", "step-00000003"]
    assert not processes_of(tmp_path)
    spent = hf_spawn.read_report(tmp_path / "logs")["time_s"]
    assert min(spent["saving"], spent["restoring"]) > 0
    assert '"snapshotting"' in (tmp_path / "logs/events.jsonl").read_text()

    done = run(
        [*SPAWN, *flags, *job("resume(); train(4); hf_runtime.go_suspend()")],
        75,
        HF_RUNTIME_BACKEND="signals",
    )
    assert resumes(done.stdout) == [3]
    assert on_disk(tmp_path)[-1] == "step-00000004"


def test_a_partial_restore_keeps_its_snapshot_until_the_next_is_whole(job, hf_spawn):
    script = job("""
        step = resume(partial=True)
        if attempt == 1:
            from hf_runtime._checkpoint.memory.rank import staging
            staging._Source.write = lambda *all: die()
        if attempt < 2:
            train(step + 1); die()
    """)
    assert resumes(run([*SPAWN, "--standalone", "--max-restarts", 2, *script]).stdout) == [0, 1, 1]


def test_another_job_sees_no_snapshot_and_a_killed_launcher_leaves_none(job, tmp_path, hf_spawn):
    script = job("""
        resume()
        if len(sys.argv) > 2:
            train(1); say("waiting"); time.sleep(600)
        train(2)
    """)
    with started([*SPAWN, "--standalone", *script, "wait"], TMPDIR=tmp_path) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["resumed 0\n", "waiting\n"]
        assert resumes(run([*SPAWN, "--standalone", *script]).stdout) == [0]
        assert any("memory.server.main" in " ".join(each.cmdline()) for each in processes_of(tmp_path))
        first.kill()
        until(lambda: not processes_of(tmp_path))
    assert not list(tmp_path.glob("saved/step-*"))


def test_a_job_that_ends_well_leaves_no_word_of_lost_snapshots(job, bucket, proxy, hf_spawn):
    script, _ = job("resume(); train(1); say('trained'); input()")
    with started([*SPAWN, "--standalone", script, bucket]) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["resumed 0\n", "trained\n"]
        until((note := bucket / ".snapshot-step").exists)
        proxy.fault = lambda method, path: time.sleep(0.3)  # a store far away
        tell(launcher)
        assert launcher.wait(PATIENCE_S) == 0
    assert not note.exists()


def test_torchrun_restarts_from_memory_and_its_last_failure_is_saved(job, tmp_path):
    script = job("step = resume(); assert not has_steps(); train(step + 3); die()")
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "--max-restarts", 1]
    done = run([sys.executable, "-m", "torch.distributed.run", *flags, *script], status=1, TMPDIR=tmp_path)
    assert resumes(done.stdout) == [0, 3]
    until(lambda: not processes_of(tmp_path))
    assert on_disk(tmp_path) == ["step-00000006"]


def test_too_little_shared_memory_is_one_message_with_the_size(tmp_path):
    code = f"""
        import torch
        checkpointer = Checkpointer({str(tmp_path)!r})
        open("/dev/shm/other", "wb").write(bytes(5 * 2**20))
        try:
            for step in (1, 2):
                checkpointer.snapshot(step, {{"x": torch.full((10 * 2**20,), float(step))}})
        except CheckpointError as error:
            print(error)
        print(checkpointer.restore(state := {{}}), state["x"].unique().tolist())
    """
    small = [*unshare("--mount"), "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    message, restored = run([*small, *python(code)]).stdout.splitlines()
    assert re.match(
        r"Step 2 has no snapshot: .* need 82 MiB .* has 64 MiB .* others use 5 MiB.*--shm-size", message
    )
    assert restored == "1 [1.0]"


def test_a_process_outside_the_group_neither_voids_nor_replaces_the_snapshots(job, tmp_path, hf_spawn):
    (tmp_path / "evaluate.py").write_text(
        "import sys, hf_runtime\n"
        "checkpointer = hf_runtime.Checkpointer(sys.argv[1])\n"
        "print('evaluated', checkpointer.restore({}))\n"
        "checkpointer.snapshot(9, {})"
    )
    script = job("""
        import subprocess
        if not resume():
            checkpointer.save(1, at(1)); train(2)
            subprocess.run([sys.executable, os.path.dirname(folder) + "/evaluate.py", folder])
            train(3); die()
    """)
    done = run([*SPAWN, "--standalone", "--max-restarts", 1, *script])
    assert resumes(done.stdout) == [0, 3]
    assert "evaluated 1" in done.stdout
    assert "reads only the disk" in done.stderr
    assert re.search("Step 9 has no snapshot: .* Call init_process_group first", done.stderr)


def lopsided_job(rank, folder):
    checkpointer = Checkpointer(folder)
    if rank == 0:
        checkpointer.snapshot(4, {"x": 1})
    with warnings_logged() as warnings:
        return checkpointer.restore({}), warnings


def test_snapshots_of_only_some_ranks_are_not_passed_over_in_silence(place):
    (step, (warning,)), other = on_ranks(2, lopsided_job, place)
    assert (step, other) == (None, (None, []))
    assert "step 4 is passed over: rank 1 had not finished" in warning


def looking_back_job(rank, folder):
    def after(name, restores, take, step):
        """What a restart resumes from, and how many checkpoints were given up."""
        checkpointer = Checkpointer(folder / name)
        for saved in (10, 20):
            checkpointer.save(saved, {"x": saved})
        checkpointer.snapshot(25, {"x": 25})
        for options in restores:
            checkpointer.restore({"x": 0}, **options)
        getattr(checkpointer, take)(step, {"x": step})
        return checkpointer.restore({}), len(list(folder.glob(f"{name}/*/rolled-back")))

    old_weights = {"step": 10, "partial": True}
    for take in ("snapshot", "save"):
        assert after(f"{take}-a", [old_weights], take, 11) == (11, 1)
        assert after(f"{take}-b", [{"step": 20, "partial": True}], take, 21) == (21, 0)
        assert after(f"{take}-c", [old_weights], take, 26) == (26, 0)
        assert after(f"{take}-d", [{"step": 10}, {"partial": True}, old_weights], take, 11) == (11, 1)
    with warnings_logged() as warnings:
        assert after("afresh", [], "snapshot", 1) == (20, 0)
    assert re.match("A restore will prefer the later .*step-00000020 to this run's steps", warnings[0])
    (checkpointer := Checkpointer(folder / "new")).snapshot(7, {})
    assert "no step 6; it has [7]" in refusal(checkpointer.restore, {}, step=6)


def test_a_partial_restore_is_a_rollback_just_if_the_job_goes_on_from_there(place):
    on_ranks(1, looking_back_job, place)


def warning_job(rank, folder):
    state = {"loader": torch.utils.data.DataLoader([1])}
    if rank == 1:
        state["boxed"] = types.SimpleNamespace(loader=torch.utils.data.DataLoader([1]))
    checkpointer = Checkpointer(folder)
    with warnings_logged() as warnings:
        for step in (1, 2):
            checkpointer.snapshot(step, state)
    torch.distributed.barrier()
    return [" ".join(each.split()[:4]) for each in warnings]


def test_each_warning_of_any_rank_is_given_once(place):
    first, second = on_ranks(2, warning_job, place)
    assert sorted(first + second) == ["`state` holds a DataLoader", "loader has begun no"]


def views(seed):
    base = torch.randn(6, 6, generator=torch.Generator().manual_seed(seed))
    waves = torch.complex(base, base + 1)
    return {
        "at one address": [base, base.t(), base[:4], base[0, 0], base.view(torch.int32), base[:], base.t()],
        "overlapping": [base[2:], base[::2, 1::3], base.diagonal(), base.unfold(0, 3, 1)],
        "lazy": [waves, waves.conj(), waves.conj().imag, base[:, :1].expand(6, 9)],
        "resized": [torch.full((seed, 3), 0.5), torch.full((2 - seed,), 0.5, dtype=torch.bfloat16)],
    }


def viewing_job(rank, folder):
    checkpointer = Checkpointer(folder)
    for step in (1, 2):
        checkpointer.snapshot(step, views(step))
    for state in (views(0), {}):
        assert checkpointer.restore(state) == 2
        torch.testing.assert_close(state, views(2), rtol=0, atol=0)
    return list(folder.glob("step-*"))


def test_views_of_one_tensor_and_changed_shapes_come_back_from_memory(place):
    assert on_ranks(1, viewing_job, place) == [[]]


def sharded_job(rank, folder):
    from torch.distributed.fsdp import fully_shard

    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(
            torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.Linear(7, 1))
        )
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(3, 5) + rank).sum().backward()
        state["optimizer"].step()
        return by_name(*state.values())

    checkpointer, state = Checkpointer(folder), build(0)
    step(state)
    checkpointer.snapshot(1, state)
    expected = step(state)
    with torch.no_grad():
        next(state["model"].parameters()).to_local()[0] = torch.nan if rank else 0
    checkpointer.snapshot(2, state)
    with warnings_logged() as warnings:
        restored = checkpointer.restore(state := build(1))
    return restored, step(state) == expected, list(folder.glob("step-*")), [each[:8] for each in warnings]


@needs_fsdp_on_cpu
def test_shards_and_draws_come_back_exactly_and_a_diverged_snapshot_is_passed_over(tmp_path):
    assert on_ranks(2, sharded_job, tmp_path) == [(1, True, [], ["Skipping"]), (1, True, [], [])]
    until(lambda: os.listdir(tmp_path) == ["step-00000001"])  # the ranks were killed, so it is written


def replicated_job(rank, folder):
    checkpointer, state = Checkpointer(folder), {"x": torch.zeros(2**22)}
    checkpointer.restore(state)
    for step in range(1, 7):
        state["x"].fill_(step)
        for turn in range(2):  # in turn, which would never end if a snapshot waited for the other rank
            if turn == rank:
                checkpointer.snapshot(step, state)
            torch.distributed.barrier()
    held = shared_file().st_blocks * 512 / state["x"].nbytes
    checkpointer.save(6, state, background=True)
    state["x"].fill_(7)
    state["x"][-1] = 7 + rank  # so the ranks' last chunks differ only where no sample looks
    checkpointer.snapshot(7, state)
    checkpointer.wait()
    newest, saved = {}, {}
    assert (checkpointer.restore(newest), checkpointer.restore(saved, step=6)) == (7, 6)
    values = newest["x"][-1].item(), saved["x"].unique().tolist()
    return held, oct(shared_file().st_mode), checkpointer._store._buffers, values


def test_replicas_are_held_once_and_a_background_save_reads_the_same_memory(place):
    assert on_ranks(2, replicated_job, place) == [(2, "0o100600", [], (7 + rank, [6])) for rank in range(2)]


def deleting_job(rank, folder):
    checkpointer = Checkpointer(folder)
    checkpointer.snapshot(1, {"x": 1})
    problem = refusal(checkpointer.snapshot, 2, {"x": lambda: 0})
    first = checkpointer.restore({})
    shutil.rmtree(folder)
    return problem, first, checkpointer.restore({})


def test_a_refused_snapshot_keeps_the_last_and_deleting_the_folder_voids_it(tmp_path):
    ((problem, *steps),) = on_ranks(1, deleting_job, tmp_path / "saved")
    assert "x does not survive pickling" in problem
    assert steps == [1, None]


@pytest.mark.stress
@pytest.mark.parametrize(("restarts", "loses_node"), [(1, True), (0, True), (0, False)])
def test_two_nodes_write_their_last_snapshot_to_shrink_or_to_end(
    job, tmp_path, hf_spawn, restarts, loses_node
):
    script = job("""
        whole, at = at, lambda step: whole(step) | {"own": torch.zeros(1)}
        if not resume():
            for step in range(1, 5):
                train(step); time.sleep(1)
            say("waiting")
            time.sleep(600) if sys.argv[2] == "True" else die()
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{probe.getsockname()[1]}"]
    flags += ["--nnodes", "1:2", "--max-restarts", restarts, "--local-addr", "127.0.0.1", "--rdzv-conf"]
    commands = ([*SPAWN, *flags, f"is_host={n},keep_alive_interval=2", *script, loses_node] for n in (1, 0))
    with started(next(commands)) as host, started(next(commands)) as other:
        assert "waiting\n" in other.stdout
        if loses_node:
            other.kill()
        else:
            assert other.wait(PATIENCE_S) == 1
        assert host.wait(PATIENCE_S) == 1 - restarts
        assert [step for step in resumes(host.stdout.read()) if step] == [4] * restarts
    assert on_disk(tmp_path) == ["step-00000004"]
    Checkpointer(tmp_path / "saved").restore(state := {})
    assert torch.equal(state["shared"], torch.rand(2**21, generator=torch.Generator().manual_seed(4)))


# The store's machine, with a bridge to three nodes. All of it ends with the shell.
NETWORK = """
ip link set lo up; ip link add switch type bridge; ip addr add 10.9.0.9/24 dev switch; ip link set switch up
mount -t tmpfs none /run
for i in 1 2 3; do
    ip netns add n$i; ip link add port$i type veth peer name wire netns n$i; ip link set port$i master switch up
    ip -n n$i addr add 10.9.0.$i/24 dev wire; ip -n n$i link set wire up; ip -n n$i link set lo up
done
exec "$@"
"""
STORE = (
    "import torch.distributed as d; s = d.TCPStore('10.9.0.9', 29400, is_master=True); print('up'); input()"
)


@pytest.mark.parametrize("lost_rank", [0, pytest.param(2, marks=pytest.mark.stress)])
def test_a_spare_takes_over_a_killed_node_without_the_disk(job, tmp_path, hf_spawn, lost_rank):
    if os.geteuid() or subprocess.run("unshare --net ip link add type bridge", shell=True).returncode:
        pytest.skip("needs root, unshare and iproute2")
    script = job("""
        step = resume()
        assert not has_steps()
        if attempt:
            train(step + 1); sys.exit()
        for step in range(1, 6):
            train(step)
            time.sleep(0.5)
        train(6)
        if rank == int(sys.argv[2]):
            open(f"{folder}.new", "w").write(os.environ["NODE"]); os.rename(f"{folder}.new", f"{folder}.victim")
        time.sleep(600)
    """)
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", "10.9.0.9:29400", "--rdzv-conf", "is_host=0,keep_alive_interval=2"]
    with contextlib.ExitStack() as stack:
        network = ["unshare", "--net", "--mount", "sh", "-ec", NETWORK, "sh", sys.executable, "-uc", STORE]
        store, nodes = stack.enter_context(started(network)), {}
        assert store.stdout.readline() == "up\n"
        for node in "123":
            enter = ["nsenter", f"--net=/proc/{store.pid}/root/run/netns/n{node}"]
            apart = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
            memory = ["sh", "-c", 'mount -t tmpfs none /dev/shm && "$@"; exit', "sh"]
            launcher = [*SPAWN, *flags, "--local-addr", f"10.9.0.{node}", *script, lost_rank]
            command = [*enter, *apart, *memory, *launcher]
            nodes[node] = stack.enter_context(
                started(command, NODE=node, GLOO_SOCKET_IFNAME="wire", TMPDIR=tmp_path)
            )
        until((victim := tmp_path / "saved.victim").exists)
        (lost := nodes.pop(victim.read_text())).kill()
        assert [each.wait(PATIENCE_S) for each in nodes.values()] == [0, 0]
        first, second = sorted(resumes("".join(each.stdout.read() for each in (lost, *nodes.values()))))
    print(f"The node was killed after step 6, and the job went on after step {second}.")
    assert first == 0
    assert 4 <= second <= 6
    assert on_disk(tmp_path) == []
    assert not processes_of(tmp_path)
