import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from hf_runtime import Checkpointer, CheckpointError
from runtime_checkpoint_kit import cut_short, flip_a_bit
from runtime_harness import environment, join_world, on_ranks, python, run, torch_context, unshare
from runtime_s3 import InBucket

torch = pytest.importorskip("torch")
np = pytest.importorskip("numpy")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


class Position:
    def __init__(self):
        self.seen = torch.zeros(0)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def job(seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    model = wrap(nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 6)))
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "data": {
            "position": Position(),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
        },
        "losses": [],
    }


def train(state, steps):
    data = state["data"]
    for _ in range(steps):
        noise = random.random() + np.random.rand() + data["numpy"].random() + data["position"].seen.sum()
        loss = state["model"](torch.randn(4, 6, generator=data["torch"]) + noise).square().mean()
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["scheduler"].step()
        data["position"].seen = torch.cat([data["position"].seen, torch.rand(1)])
        state["losses"].append(loss.item())
    return state["losses"]


def steps_in(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in folder.iterdir())


def saved(folder, *steps, **options):
    checkpointer = Checkpointer(folder, **options)
    for step in steps:
        checkpointer.save(step, {"weight": torch.full((100,), step)})
    return checkpointer


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("step", [0, 3])
def test_a_resumed_run_is_the_uninterrupted_one_bit_for_bit(tmp_path, step, background):
    expected = train(job(1), 7)
    state, checkpointer = job(1), Checkpointer(tmp_path / "new")
    assert checkpointer.restore(state) is None
    train(state, step)
    checkpointer.save(step, state, background=background)
    assert train(state, 7 - step) == expected, "saving disturbed the run"
    checkpointer.wait()
    other = job(2)
    losses = other["losses"]
    assert Checkpointer(tmp_path / "new").restore(other) == step
    train(other, 7 - step)
    assert losses == expected


def test_plain_values_come_back_whatever_their_shape_was(place):
    state = {
        "a.b": torch.ones(2),
        "a": {"b": torch.zeros(3), 4: None},
        "empty": {},
        "t": (1, [torch.ones(0)]),
    }
    Checkpointer(place).save(np.int64(1), {**state, "array": np.arange(3), "text": "é"})
    tensor, array = torch.zeros(2), np.zeros(3, dtype=int)
    restored = {"a.b": tensor, "a": {"stale": 1}, "array": array}
    assert Checkpointer(place).restore(restored) == 1
    assert (tensor.tolist(), array.tolist(), restored.pop("text")) == ([1, 1], [0, 1, 2], "é")
    assert repr([restored[key] for key in state]) == repr(list(state.values()))


def test_a_state_without_tensors_is_a_checkpoint(place):
    Checkpointer(place).save(5, {"epoch": 2})
    state = {"epoch": 0}
    assert (Checkpointer(place).restore(state), state) == (5, {"epoch": 2})


def test_only_the_last_few_steps_and_the_users_own_files_are_kept(place):
    (place / "notes").touch()
    saved(place, 8, 9, 10, 10, 11, keep=2)
    assert steps_in(place) == ["10.1", "11", "notes"]


def test_a_run_that_forgot_to_restore_deletes_no_later_step(place, caplog):
    saved(place, 100, 1, 2, keep=1)
    assert steps_in(place) == ["100", "2"]
    assert "will prefer the later" in caplog.text


def remove(path):
    path.unlink()


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "rank-0.pickle", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, remove, cut_short])
def test_a_damaged_checkpoint_is_skipped_with_a_warning(place, caplog, name, damage):
    saved(place, 1, 2)
    damage(place / "step-00000002" / name)
    state = {"weight": torch.zeros(100)}
    assert (Checkpointer(place).restore(state), set(state["weight"].tolist())) == (1, {1})
    is_uncommitted = (name, damage, isinstance(place, InBucket)) == ("manifest.json", remove, True)
    assert ("Skipping the damaged checkpoint" in caplog.text) != is_uncommitted


def test_a_damaged_checkpoint_does_not_count_as_one_kept(place):
    checkpointer = saved(place, 1, 2, keep=2)
    flip_a_bit(place / "step-00000002/.metadata")
    checkpointer.restore({})
    checkpointer.save(3, {})
    assert "1" in steps_in(place)


def test_when_no_checkpoint_opens_that_is_an_error(tmp_path):
    saved(tmp_path, 1)
    shutil.rmtree(tmp_path / "step-00000001")
    (tmp_path / "step-00000001").mkdir()
    with pytest.raises(CheckpointError, match=r"no checkpoint opens.*move them away"):
        Checkpointer(tmp_path).restore({})


def test_a_newer_format_is_refused_and_not_skipped(place):
    saved(place, 1, 2)
    manifest = place / "step-00000002/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(CheckpointError, match=r"version 99.*Upgrade"):
        Checkpointer(place).restore({})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: {"model": nn.Linear(2, 4)}, r"model.weight has shape \(3, 2\) there and \(4, 2\) here"),
        (lambda: {"model": nn.Linear(2, 3, bias=False)}, "only one of the two has model.bias"),
        (lambda: {"model": nn.Linear(2, 3), "ema": nn.Linear(2, 3)}, r"but not \['ema'\]"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_before_anything_changes(place, other, message):
    Checkpointer(place).save(1, {"model": nn.Linear(2, 3)})
    state = other()
    before = state["model"].weight.clone()
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(place).restore(state)
    assert torch.equal(state["model"].weight, before)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda folder: Checkpointer(folder, keep=0), ValueError),
        (lambda folder: Checkpointer("s3://key:secret@bucket"), ValueError),
        (lambda folder: Checkpointer(folder).save(-1, {}), ValueError),
        (lambda folder: Checkpointer(folder).save({}, 1), TypeError),
        (lambda folder: Checkpointer(folder).save(1, nn.Linear(1, 1)), TypeError),
        (lambda folder: Checkpointer(folder).save(1, {"lock": threading.Lock()}), CheckpointError),
        (lambda folder: Checkpointer(__file__).save(1, {}), CheckpointError),
        (lambda folder: Checkpointer(__file__).restore({}), CheckpointError),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(tmp_path, call, error):
    with pytest.raises(error):
        call(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_leaves_the_last_good_one_whole_and_stops_go_suspend(tmp_path):
    code = f"""
        import torch
        checkpointer = Checkpointer({str(tmp_path)!r}, keep=1)
        state = {{"weight": torch.ones(600_000)}}
        checkpointer.save(1, state)
        for finish in (lambda: checkpointer.save(2, state), go_suspend):
            try:
                if finish is go_suspend:
                    checkpointer.save(2, state, background=True)
                finish()
            except CheckpointError as error:
                print("No space left" in str(error), sorted(os.listdir(checkpointer.directory)))
        print(checkpointer.restore(state))
    """
    mount = f'mount -t tmpfs -o size=4m none {tmp_path}; exec "$@"'
    done = run([*unshare("--mount"), "sh", "-ec", mount, "sh", *python(code)], HF_RUNTIME_BACKEND="signals")
    assert done.stdout == "True ['.lock', 'step-00000001']\n" * 2 + "1\n"


def test_a_normal_exit_finishes_a_background_save(place):
    code = f"import torch; Checkpointer('{place}').save(1, {{'w': torch.ones(9)}}, background=True)"
    run(python(code))
    assert Checkpointer(place).restore({}) == 1


def shard(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model) if torch.distributed.is_initialized() else model


def whole_tensors(state):
    moments = [each["exp_avg"] for each in state["optimizer"].state.values()]
    tensors = [*state["model"].parameters(), *moments]
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in tensors]


def train_and_save(rank, folder, wrap):
    state = job(0, wrap)
    torch.manual_seed(rank)
    train(state, 2)
    checkpointer = Checkpointer(folder)
    checkpointer.save(2, state, background=True)
    tensors, losses = whole_tensors(state), train(state, 2)
    checkpointer.wait()
    return tensors, losses


def restore_and_train(rank, folder, wrap, steps):
    state = job(9, wrap)
    assert Checkpointer(folder).restore(state) == 2
    return whole_tensors(state), train(state, steps)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, shard], ids=["ddp", "fsdp2"])
def test_a_job_resumes_exactly_on_as_many_ranks_and_with_the_same_weights_on_others(place, wrap):
    if wrap is shard and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot train with FSDP2 on a CPU")
    first = on_ranks(2, train_and_save, place, wrap)
    assert first[0][1] != first[1][1], "the ranks should see different data"
    assert on_ranks(2, restore_and_train, place, wrap, 2) == first
    for size in (1, 3):
        assert [tensors for tensors, _ in on_ranks(size, restore_and_train, place, shard, 0)] == [
            first[0][0]
        ] * size


def one_rank_goes_wrong(rank, folder):
    errors = []
    for step, state in [(rank, {}), (1, {"x": threading.Lock() if rank else 0})]:
        try:
            Checkpointer(folder).save(step, state)
        except CheckpointError as error:
            errors.append(str(error))
    state = {"model": nn.Linear(300, 300)}
    torch.nn.init.constant_(state["model"].weight, rank)  # as under hand-made tensor parallelism
    Checkpointer(folder).save(1, state)
    Checkpointer(folder).save(2, state)
    if rank == 0:
        flip_a_bit(folder / "step-00000002/__1_0.distcp")
    state = {"model": nn.Linear(300, 300)}
    return errors, Checkpointer(folder).restore(state), state["model"].weight.mean().item()


def test_one_ranks_trouble_is_every_ranks_and_one_ranks_values_stay_its_own(place):
    for rank, ((steps, unpicklable), step, weight) in enumerate(on_ranks(2, one_rank_goes_wrong, place)):
        assert "different steps: [0, 1]" in steps
        assert "on rank 1" in unpicklable
        assert (step, weight) == (1, rank)


def resume_and_save_for_ever(folder, pipe, background, *world):
    join_world(*world)
    state = {"shared": torch.zeros(500_000), "own": torch.zeros(100_000), "plain": 0}
    checkpointer = Checkpointer(folder, keep=1)
    step = checkpointer.restore(state) or 0
    whole = (
        state["plain"] == step and state["shared"].eq(step).all() and state["own"].eq(step * world[0]).all()
    )
    pipe.send((step, bool(whole)))
    while True:
        step += 1
        state["shared"].fill_(step), state["own"].fill_(step * world[0]), state.update(plain=step)
        began = time.monotonic()
        checkpointer.save(step, state, background=background)
        checkpointer.wait()
        pipe.send((step, time.monotonic() - began))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.stress)])
def test_after_a_sigkill_in_a_save_the_resume_is_whole_and_no_older_than_reported(tmp_path, kills):
    context, generator = torch_context(), random.Random(kills)
    folder = tmp_path / "checkpoints"
    reported = torn = 0
    for trial in range(kills + 1):
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        world = (2, tmp_path / f"store{trial}", environment())
        ranks = [
            context.Process(
                target=resume_and_save_for_ever, args=(folder, pipe, trial % 2 == 1, rank, *world)
            )
            for rank, (_, pipe) in enumerate(pipes)
        ]
        for rank, (_, write_end) in zip(ranks, pipes, strict=True):
            rank.start()
            write_end.close()
        try:
            (step, whole), other = (read_end.recv() for read_end, _ in pipes)
            assert (whole, other, step >= reported) == (True, (step, True), True), f"trial {trial}"
            reported, save_s = pipes[0][0].recv()
            time.sleep(generator.uniform(0, 1.5 * save_s))
        finally:
            for rank in generator.sample(ranks, 2):
                if rank.is_alive():
                    os.kill(rank.pid, signal.SIGKILL)
            for rank in ranks:
                rank.join()
        for read_end, _ in pipes:
            with contextlib.suppress(EOFError):
                while True:
                    reported = max(reported, read_end.recv()[0])
        torn += any(folder.glob(".incomplete-*"))
    print(f"{torn} of {kills + 1} kills left a half-written or half-removed checkpoint")
    assert torn > 0, "no kill landed inside a save"
    assert Checkpointer(folder).restore({"plain": 0}, partial=True) >= reported
    Checkpointer(folder, keep=1).save(reported + 9, {})
    assert len(steps_in(folder)) == 1


def test_waiting_for_nothing_needs_no_torch(tmp_path):
    code = "import sys, hf_runtime; hf_runtime.Checkpointer('steps').wait(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"
