"""Nothing is lost: retention, divergence, rollbacks, a second job, and disks that fail."""

import builtins
import errno
import gc
import io
import json
import math
import multiprocessing
import os
import pathlib
import re
import signal
import threading
import types
import weakref

import pytest

from hf_runtime import Checkpointer
from hf_runtime._checkpoint.storage import retry
from runtime_checkpoint_kit import cut_short, nn, refusal, torch
from runtime_harness import is_alive, on_ranks, python, run, started, unshare


def model_of(value):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, 0)
    model.weight.data[1, 0] = value
    return {"model": model}


def save(checkpointer, steps, value=None):
    for step in steps:
        checkpointer.save(step, model_of(step if value is None else value))


def restored(folder, **options):
    state = model_of(-1)
    return Checkpointer(folder).restore(state, **options), state["model"].weight[1, 0].item()


def steps_in(folder):
    return sorted(float(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_multiples_of_keep_every_are_never_pruned(place):
    save(Checkpointer(place, keep=2, keep_every=4), [*range(1, 11), 8])
    assert steps_in(place) == [4, 8.1, 9, 10]
    assert restored(place, step=4) == (4, 4)
    assert "no step 5; it has [4, 8, 9, 10]" in refusal(restored, place, step=5)
    with pytest.raises(ValueError, match="keep_every"):
        Checkpointer(place, keep_every=0)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_diverged_steps_displace_no_good_one_and_are_passed_over(place, caplog, value):
    save(Checkpointer(place, keep=1), [1])
    for step in (1, 2, 3):
        save(Checkpointer(place, keep=1), [step], value)
    assert steps_in(place) == [1, 3]
    caplog.clear()
    assert restored(place) == (1, 1)
    assert "model.weight is not finite" in caplog.text
    assert repr(restored(place, step=3)) == repr((3, value))
    save(Checkpointer(place, keep=1), [2, 4])
    assert (steps_in(place), "will prefer" in caplog.text) == ([4], False)


def test_only_diverged_steps_are_an_error_that_says_how_to_load_one(place):
    save(Checkpointer(place), [1], math.nan)
    assert "only restore(step=1) loads it" in refusal(restored, place)


def test_infinite_masks_and_scores_and_an_overflowing_sum_are_no_divergence(place):
    model = nn.Linear(300, 300).half()
    nn.init.constant_(model.weight, 60_000)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.frozen = nn.Parameter(torch.full((2,), -math.inf), requires_grad=False)
    state = {"model": model, "best": torch.tensor(math.inf), "history": torch.full((3,), math.nan)}
    Checkpointer(place).save(1, state)
    assert Checkpointer(place).restore(state) == 1


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "float8_e5m2", "complex32"])
def test_weights_of_a_type_without_arithmetic_come_back(place, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    saved, live = (torch.arange(8, dtype=torch.uint8) * factor for factor in (1, 0))
    states = [{"w": nn.Parameter(each.view(getattr(torch, name)), False)} for each in (saved, live)]
    Checkpointer(place).save(1, states[0])
    assert (Checkpointer(place).restore(states[1]), live.tolist()) == (1, list(range(8)))


@pytest.mark.parametrize("hold", [nn.Module.state_dict, lambda model: model.weight.detach().requires_grad_()])
def test_weights_outside_a_module_can_diverge_too_but_their_buffers_cannot(place, hold):
    for step, value in enumerate([1, math.inf]):
        model = model_of(value)["model"]
        model.register_buffer("history", torch.full((2,), math.nan))
        Checkpointer(place, keep=1).save(step, {"x": hold(model)})
    assert Checkpointer(place).restore({}) == 0


def one_shard_diverges(rank, folder):
    from torch.distributed.fsdp import fully_shard

    state, checkpointer = {"model": fully_shard(nn.Linear(2, 2))}, Checkpointer(folder, keep=1)
    checkpointer.save(1, state)
    state["model"].weight.data.to_local().fill_(math.nan if rank else 0)
    checkpointer.save(2, state, background=True)
    return checkpointer.restore(state)


def test_one_ranks_shard_is_enough_to_pass_over_a_step(place):
    assert on_ranks(2, one_shard_diverges, place) == [1, 1]


def test_after_a_rollback_and_a_save_the_abandoned_steps_are_passed_over_but_kept(place):
    checkpointer = Checkpointer(place)
    save(checkpointer, [10, 20, 30])
    checkpointer.restore(model_of(0), step=10)
    assert restored(place) == (30, 30), "looking at a step changes nothing"
    save(checkpointer, [15])
    assert (restored(place), restored(place, step=30)) == ((15, 15), (30, 30))


def test_pruning_leaves_the_steps_of_other_programs_alone(place):
    others = ["step-5/manifest.json", "step-00000006/manifest.json", "step-00000006/weights.bin"]
    others += ["step-00000007/.metadata", "step-00000007/__0_0.distcp"]
    for name in others:
        if isinstance(place, pathlib.Path):
            (place / name).parent.mkdir(exist_ok=True)
        (place / name).write_text("{}")
    save(Checkpointer(place, keep=1), [10, 11])
    assert ([name for name in others if not (place / name).exists()], steps_in(place)) == ([], [5, 6, 7, 11])


def test_a_damaged_step_that_is_asked_for_is_not_replaced_by_another(place):
    save(Checkpointer(place), [1, 2])
    cut_short(place / "step-00000002/__0_0.distcp")
    assert "Choose another step" in refusal(restored, place, step=2)


def test_partial_loads_only_the_keys_asked_for_and_needs_no_other_class(place):
    code = f"""
        import torch
        class Config: pass
        state = {{"a": {{"x": 1, "y": 2}}, "b": {{"z": 3}}, "config": Config()}}
        Checkpointer({str(place)!r}).save(1, state)
    """
    run(python(code))
    state, random_state = {"a": {"x": 0}, "b": {}}, torch.get_rng_state()
    assert Checkpointer(place).restore(state, partial=True) == 1
    assert state == {"a": {"x": 1}, "b": {"z": 3}}
    assert torch.equal(random_state, torch.get_rng_state())
    assert "__main__.Config whose class" in refusal(Checkpointer(place).restore, {})
    assert "but not ['w']" in refusal(Checkpointer(place).restore, {"a": {"w": 0}}, partial=True)


def test_keys_of_a_manifest_that_are_not_known_are_ignored(place):
    save(Checkpointer(place), [1])
    path = place / "step-00000001/manifest.json"
    manifest = json.loads(path.read_text())
    for each in (manifest, *manifest["files"].values()):
        each["note"] = "x"
    path.write_text(json.dumps(manifest))
    assert restored(place) == (1, 1)


def test_a_second_job_may_read_but_not_write_until_the_first_is_dead(tmp_path, caplog):
    code = f"""
        checkpointer = Checkpointer({str(tmp_path)!r})
        checkpointer.save(1, {{"who": "first"}})
        worker = os.fork()  # as a data loader's, it outlives its rank
        if worker:
            print(worker)
        time.sleep(200)
    """
    with started(python(code)) as job:
        worker = int(job.stdout.readline())
        try:
            second, state = Checkpointer(tmp_path), {}
            assert (second.restore(state), state) == (1, {"who": "first"})
            assert "cannot save there" in caplog.text
            assert f"another job (process {job.pid} on" in refusal(second.save, 2, {}, background=True)
            assert steps_in(tmp_path) == [1]
            job.kill()
            second.save(2, {})
            assert is_alive(worker)
        finally:
            os.kill(worker, signal.SIGKILL)


def test_two_checkpointers_of_one_process_share_a_folder(tmp_path):
    first, second = Checkpointer(tmp_path), Checkpointer(tmp_path)
    first.save(1, {"x": torch.rand(3_000_000)}, background=True)
    second.save(2, {})
    del first, second
    assert sorted(os.listdir(tmp_path)) == ["step-00000001", "step-00000002"]


def fork_over_garbage(rank, folder):
    gc.disable()
    cycle = [Checkpointer(folder)]
    cycle[0].save(1, {})
    cycle.append(cycle)
    del cycle
    worker = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    worker.start()
    worker.join(30)
    worker.kill()
    return worker.exitcode


def test_a_forked_worker_survives_collecting_a_dropped_checkpointer(place):
    assert on_ranks(2, fork_over_garbage, place) == [0, 0]


def test_a_save_and_a_restore_leave_no_tensor_for_the_garbage_collector(place):
    state, checkpointer = model_of(1), Checkpointer(place)
    weight = weakref.ref(state["model"].weight)
    checkpointer.save(0, model_of(0))  # imports make garbage of their own
    gc.disable()
    try:
        checkpointer.save(1, state, background=True)
        checkpointer.restore(state)
        del state
        assert weight() is None
    finally:
        gc.enable()


def test_a_failed_background_save_fails_the_process_unless_its_error_was_taken(tmp_path):
    code = f"""
        import multiprocessing, torch
        def job(waits):
            checkpointer = Checkpointer({str(tmp_path)!r})
            checkpointer.save(1, {{"weight": torch.rand(500_000)}}, background=True)
            try:
                waits and checkpointer.wait()
            except CheckpointError:
                pass
        for waits in (True, False):
            child = multiprocessing.get_context("fork").Process(target=job, args=(waits,))
            child.start(), child.join()
            print(child.exitcode)
        job(False)
    """
    mount = f'mount -t tmpfs -o size=1m none {tmp_path}; exec "$@"'
    done = run([*unshare("--mount"), "sh", "-ec", mount, "sh", *python(code)], status=1)
    assert done.stdout == "0\n1\n"
    sizes = re.search(r"No space left.*needs about ([\d,]+) bytes.* has ([\d,]+) bytes free", done.stderr)
    needed, free = (int(each.replace(",", "")) for each in sizes.groups())
    assert (needed, free) == (pytest.approx(2_000_000, rel=0.02), pytest.approx(2**20, rel=0.02))


def fail_reads(monkeypatch, name, number, fails):
    """Reads of the newest step's file `name` fail whenever `fails(how often it was opened)`."""
    real, opened = io.open, []

    class Failing(io.FileIO):
        def read(self, *arguments):
            raise OSError(number, os.strerror(number))

        readinto = readall = read

    def flaky(path, *arguments, **options):
        if str(path).endswith(f"step-00000002/{name}"):
            opened.append(path)
            if fails(len(opened)):
                return Failing(path)
        return real(path, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "open", flaky)
    monkeypatch.setattr(builtins, "open", flaky)
    monkeypatch.setattr(retry, "time", types.SimpleNamespace(sleep=lambda _: None))
    return opened


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("name", ["manifest.json", ".metadata", "rank-0.pickle", "__0_0.distcp"])
def test_a_read_error_is_retried_and_then_raised_but_never_taken_for_damage(
    tmp_path, monkeypatch, name, number
):
    save(Checkpointer(tmp_path), [1, 2])
    with monkeypatch.context() as patch:
        opened = fail_reads(patch, name, number, lambda count: count % 3)
        assert restored(tmp_path) == (2, 2)
        assert len(opened) == 6  # to check or choose it, and to load it
    fail_reads(monkeypatch, name, number, bool)
    assert f"failed 5 times with [Errno {number}]" in refusal(restored, tmp_path)


def test_a_background_save_touches_no_device(place, monkeypatch):
    """A new thread's device is 0, and torch's writer would synchronise it."""
    from torch.distributed.checkpoint import filesystem

    touched = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        filesystem, "_get_device_module", lambda _: touched.append(threading.current_thread())
    )
    checkpointer = Checkpointer(place)
    checkpointer.save(1, {"x": torch.ones(8)}, background=True)
    checkpointer.wait()
    assert (touched, steps_in(place)) == ([], [1])
