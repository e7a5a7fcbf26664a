"""No resume skips or repeats a sample, whatever the loader, and on any number of ranks."""

import json
import math
import random
import shutil
import signal

import pytest

from runtime_trainer_harness import slow

TRANSFORMERS, LIGHTNING, ACCELERATE = ALL = ("on_transformers", "on_lightning", "on_accelerate")
WORKERS, STATEFUL = {"num_workers": 2}, {"stateful": True}
PERSISTENT = WORKERS | {"persistent_workers": True}


def batches(folder):
    return [
        json.loads(line)
        for path in sorted(folder.glob("batches-*"))
        for line in path.read_text().splitlines()
    ]


def samples(folder, epoch=None):
    return sorted(
        index for each in batches(folder) if epoch in (None, each["epoch"]) for index in each["ids"]
    )


def rates(folder):
    return list({each["step"]: each["lr"] for each in batches(folder)}.values())


def check_exact(attempt, folder, job, options, ranks=1, notices=(3, 8, 15)):
    whole = attempt(0, job, folder / "whole", ranks, **options)
    for step in notices:
        attempt(75, job, folder / "cut", ranks, notice_at=step, **options)
    resumed = attempt(0, job, folder / "cut", ranks, **options)
    assert batches(folder / "cut") == batches(folder / "whole")
    assert resumed.results == whole.results
    return resumed


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (TRANSFORMERS, {"kind": "shuffled stream", "steps": 30}),
        (TRANSFORMERS, {"kind": "own generator"}),
        (TRANSFORMERS, {"kind": "buffered", "steps": 30}),
        (LIGHTNING, {"kind": "buffered"}),
        (ACCELERATE, {"kind": "buffered"}),
        (TRANSFORMERS, {"outside": True}),
        slow(TRANSFORMERS, {"kind": "shuffled stream", "steps": 30, "loading": WORKERS}),
        slow(TRANSFORMERS, {"kind": "own epoch"}),
        (LIGHTNING, {"outside": True}),
        (LIGHTNING, {"second_loader": 10}),
        (LIGHTNING, {"loading": PERSISTENT}),
        (LIGHTNING, {"kind": "global generator", "loading": STATEFUL}),
        (LIGHTNING, {"kind": "own epoch"}),
        (LIGHTNING, {"kind": "shuffled stream", "loading": STATEFUL, "sets_epoch": True}),
        (LIGHTNING, {"kind": "wrapped shuffled stream", "loading": STATEFUL}),
        (LIGHTNING, {"kind": "stream", "loading": STATEFUL, "epochs": 3}),
        slow(LIGHTNING, {"loading": WORKERS | {"generator": True}}),
        slow(LIGHTNING, {"kind": "own generator"}),
        slow(LIGHTNING, {"kind": "global generator", "loading": STATEFUL | WORKERS}),
        slow(LIGHTNING, {"kind": "shuffled stream", "sets_epoch": True}),
        slow(LIGHTNING, {"kind": "shuffled stream", "loading": STATEFUL | WORKERS, "sets_epoch": True}),
        slow(LIGHTNING, {"kind": "stream", "loading": STATEFUL | WORKERS, "epochs": 3}),
        slow(LIGHTNING, {"kind": "stream", "loading": STATEFUL | PERSISTENT, "epochs": 3}),
        slow(LIGHTNING, {"settings": {"limit_train_batches": 9}}),
        (ACCELERATE, {"outside": True}),
        (ACCELERATE, {"kind": "shuffled stream", "loading": STATEFUL}),
        (ACCELERATE, {"kind": "wrapped shuffled stream", "loading": STATEFUL}),
        (ACCELERATE, {"kind": "stream", "loading": STATEFUL, "epochs": 3}),
        (ACCELERATE, {"kind": "own generator"}),
        slow(ACCELERATE, {"kind": "shuffled stream", "loading": WORKERS}),
        (ACCELERATE, {"loading": PERSISTENT}),
        slow(TRANSFORMERS, {"loading": PERSISTENT}),
    ],
    ids=str,
)
def test_any_loader_goes_on_with_its_next_batch(attempt, tmp_path, job, options):
    check_exact(attempt, tmp_path, job, options)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (TRANSFORMERS, {"kind": "shuffled stream", "steps": 14}),
        (LIGHTNING, {}),
        (ACCELERATE, {"settings": {"dispatch_batches": True}}),
        slow(LIGHTNING, {"kind": "global generator"}),
        slow(LIGHTNING, {"kind": "shuffled stream", "loading": STATEFUL}),
        slow(ACCELERATE, {"kind": "shuffled stream", "loading": STATEFUL}),
        slow(ACCELERATE, {"kind": "shuffled stream", "settings": {"dispatch_batches": False}}),
        slow(ACCELERATE, {"loop": "from zero"}),
    ],
    ids=str,
)
def test_so_does_each_of_two_ranks(attempt, tmp_path, job, options):
    check_exact(attempt, tmp_path, job, options, 2, (3, 8))


@pytest.mark.parametrize("job", [LIGHTNING, slow(ACCELERATE)])
def test_a_shuffle_buffer_is_given_up_only_when_asked_and_with_a_warning(attempt, tmp_path, job):
    options = {"kind": "shuffled stream", "loading": STATEFUL, "epochs": 1, "attaching": {"exact": False}}
    attempt(75, job, tmp_path, notice_at=3, **options)
    assert "shuffle buffer: up to 8" in attempt(0, job, tmp_path, **options).output
    assert 16 <= len(set(samples(tmp_path))) < 24


def test_a_script_that_sets_no_seed_keeps_its_order(attempt, tmp_path):
    options = {"loop": "unseeded", "settings": {"use_seedable_sampler": True}}
    attempt(75, ACCELERATE, tmp_path, notice_at=5, **options)
    attempt(0, ACCELERATE, tmp_path, **options)
    assert samples(tmp_path, 0) == samples(tmp_path, 1) == list(range(24))


def check_each_sample_once(attempt, folder, job, options, layouts, *, padding=0):
    """A layout is the ranks, the batch size, the accumulation, and the step that gets the notice."""
    for ranks, batch, accumulation, notice_at in layouts:
        layout = {"batch": batch, "accumulation": accumulation, "notice_at": notice_at}
        done = attempt(75 if notice_at else 0, job, folder, ranks, **options | layout)
    count = options.get("count", 24)
    assert {each["epoch"] for each in batches(folder)} == {0, 1}
    for epoch in (0, 1):
        assert set(samples(folder, epoch)) == set(range(count))
        assert len(samples(folder, epoch)) <= count + padding
    return done


THERE_AND_BACK = [(1, 2, 1, 2), (2, 2, 1, 3), (1, 3, 2, 5), (1, 3, 2, 8), (1, 2, 1, None)]


@pytest.mark.parametrize(
    ("job", "options"),
    [
        *((job, {}) for job in ALL),
        slow(TRANSFORMERS, {"loading": WORKERS}),
        slow(TRANSFORMERS, {"kind": "in order"}),
        slow(LIGHTNING, {"kind": "in order"}),
        (LIGHTNING, {"loading": STATEFUL}),
        slow(LIGHTNING, {"loading": STATEFUL | PERSISTENT}),
        slow(LIGHTNING, {"loading": PERSISTENT}),
        slow(LIGHTNING, {"loading": WORKERS | {"generator": True}}),
        slow(LIGHTNING, {"loading": {"generator": True}}),
        slow(ACCELERATE, {"loading": STATEFUL}),
        slow(ACCELERATE, {"loading": STATEFUL | WORKERS}),
        slow(ACCELERATE, {"loading": PERSISTENT}),
        slow(ACCELERATE, {"loading": {"generator": True}}),
        slow(ACCELERATE, {"settings": {"dispatch_batches": True}}),
        slow(ACCELERATE, {"settings": {"use_seedable_sampler": True}}),
    ],
    ids=str,
)
def test_other_ranks_and_batches_train_on_the_rest_of_the_epoch(attempt, tmp_path, job, options):
    check_each_sample_once(attempt, tmp_path, job, options, THERE_AND_BACK)


@pytest.mark.parametrize("job", ALL)
def test_another_accumulation_may_leave_a_short_last_step(attempt, tmp_path, job):
    check_each_sample_once(attempt, tmp_path, job, {}, [(1, 2, 1, 1), (1, 2, 2, None)])


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(12))
def test_any_change_of_layout_leaves_no_sample_out(attempt, tmp_path, seed):
    choose, step, layouts = random.Random(seed), 0, []
    for _ in range(3):
        ranks, notice_at = choose.randint(1, 3), step + choose.randint(1, 2)
        layouts.append((ranks, choose.randint(1, 3), choose.randint(1, 2), notice_at))
        step = notice_at + (ranks > 1)
    layouts.append((choose.randint(1, 3), choose.randint(1, 3), choose.randint(1, 2), None))
    # Accelerate fills the last batch of every rank.
    check_each_sample_once(
        attempt, tmp_path, ALL[seed % 3], {"count": choose.randint(85, 95)}, layouts, padding=8
    )


@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING])
def test_a_snapshot_is_cut_anew_too(attempt, tmp_path, keeping, job):
    options = {"attaching": {"snapshot_every": 1}, "env": keeping}
    attempt(-signal.SIGKILL, job, tmp_path, crash_at=4, **options)
    attempt(0, job, tmp_path, 2, **options)
    assert samples(tmp_path, 0) == list(range(24))


@pytest.mark.parametrize(("job", "options"), [(TRANSFORMERS, {"steps": 9}), slow(ACCELERATE, {"epochs": 1})])
def test_a_shuffled_stream_goes_on_after_a_lost_rank(attempt, tmp_path, job, options):
    options = options | {"kind": "shuffled stream"}
    attempt(75, job, tmp_path, 2, notice_at=2, **options)
    attempt(75, job, tmp_path, notice_at=6, **options)
    attempt(0, job, tmp_path, **options)
    assert samples(tmp_path) == list(range(24))


def test_an_order_that_cannot_be_cut_anew_names_the_samples_at_risk(attempt, tmp_path):
    attempt(75, ACCELERATE, tmp_path, notice_at=3, kind="own epoch")
    output = attempt(0, ACCELERATE, tmp_path, kind="own epoch", batch=4).output
    assert "trained on 6 samples" in output
    assert "goes on after the first 4" in output
    assert len(samples(tmp_path, 0)) == 26


def test_samples_that_were_added_join_the_epoch(attempt, tmp_path):
    attempt(75, TRANSFORMERS, tmp_path, notice_at=3, count=20)
    assert "had 20 samples, and now has 24" in attempt(0, TRANSFORMERS, tmp_path).output
    assert samples(tmp_path) == sorted(2 * list(range(24)))


@pytest.mark.parametrize(("job", "options"), [(TRANSFORMERS, {}), (LIGHTNING, {"schedule": "linear"})])
def test_a_schedule_over_epochs_goes_by_the_samples_that_are_done(attempt, tmp_path, job, options):
    attempt(75, job, tmp_path, 2, notice_at=3, **options)
    attempt(75, job, tmp_path, notice_at=12, **options)
    attempt(0, job, tmp_path, **options)
    assert rates(tmp_path) == pytest.approx(
        [0.05 * (1 - done / 48) for done in (0, 4, 8, 12, *range(16, 48, 2))]
    )


def test_one_cycle_reaches_its_end_and_the_epochs_sums_hold_every_rank(attempt, tmp_path):
    attempt(75, LIGHTNING, tmp_path, 2, notice_at=3, schedule="cycle")
    assert (
        f"sums 0 {sum(range(24))} {sum(range(24))}"
        in attempt(0, LIGHTNING, tmp_path, schedule="cycle").output
    )
    assert rates(tmp_path)[-1] == pytest.approx(0.05 / 25 / 1e4)


def test_more_ranks_count_no_sum_twice(attempt, tmp_path):
    attempt(75, LIGHTNING, tmp_path, notice_at=4)
    assert f"sums 0 {sum(range(24))} {sum(range(24))}" in attempt(0, LIGHTNING, tmp_path, 2).output


def test_a_trainer_reaches_its_max_steps_with_longer_epochs(attempt, tmp_path):
    attempt(75, TRANSFORMERS, tmp_path, notice_at=7, steps=12, batch=8)
    attempt(0, TRANSFORMERS, tmp_path, steps=12)
    assert rates(tmp_path) == pytest.approx([0.05 * (1 - step / 12) for step in range(12)])


@pytest.mark.parametrize(
    ("schedule", "accumulation", "expected"),
    [
        ("steps times ranks", 1, lambda step: 1 - step / 40),
        ("batches", 1, lambda step: 1 - (step + min(step, 4)) / 24),
        ("fixed", 2, lambda step: 0.9 ** (2 * step)),
        slow("cosine times ranks", 1, lambda step: (1 + math.cos(math.pi * step / 40)) / 2),
    ],
)
def test_accelerates_scheduler_keeps_its_course_on_fewer_ranks(
    attempt, tmp_path, schedule, accumulation, expected
):
    options = {"schedule": schedule}
    attempt(75, ACCELERATE, tmp_path, 2, notice_at=3, **options)
    attempt(75, ACCELERATE, tmp_path, notice_at=6, accumulation=accumulation, **options)
    attempt(0, ACCELERATE, tmp_path, accumulation=accumulation, **options)
    assert rates(tmp_path) == pytest.approx([0.05 * expected(step) for step in range(len(rates(tmp_path)))])


@pytest.mark.parametrize("loop", ["from zero", "skips", "what is left", "iteration"])
def test_no_loop_over_a_range_trains_an_epoch_twice(attempt, tmp_path, loop):
    options = {"loop": loop, "count": 8, "epochs": 4, "schedule": "by epoch"}
    resumed = check_exact(attempt, tmp_path, ACCELERATE, options, 1, (2, 4, 6, 13))
    assert ("yield no batches" in resumed.output) == (loop == "from zero")
    assert "has started again" not in resumed.output
    # A range that has shrunk may as well be one from 0, whose number of epochs was lowered.
    assert ("trains that many too much" in resumed.output) == (loop == "what is left")


def test_an_epoch_that_is_done_saves_nothing_again(attempt, tmp_path):
    options = {"loop": "from zero", "count": 8, "epochs": 3, "schedule": "by epoch", "save_at_batch": "last"}
    whole = attempt(0, ACCELERATE, tmp_path / "whole", **options)
    attempt(-signal.SIGKILL, ACCELERATE, tmp_path / "cut", crash_at=10, **options)
    assert attempt(0, ACCELERATE, tmp_path / "cut", **options).results == whole.results
    first, again = (tmp_path / name / "epoch-0/model.safetensors" for name in ("whole", "cut"))
    assert again.read_bytes() == first.read_bytes()
    shutil.rmtree(tmp_path / "cut/final")  # as after a crash between the last epoch and the last save
    attempt(0, ACCELERATE, tmp_path / "cut", **options)
    for name in ("model.safetensors", "scheduler.bin"):
        assert (tmp_path / "cut/final" / name).read_bytes() == (tmp_path / "whole/final" / name).read_bytes()


def test_a_loop_that_cannot_be_followed_is_told_of_the_finished_epochs(attempt, tmp_path):
    attempt(75, ACCELERATE, tmp_path, notice_at=14, loop="list")
    assert "has finished 1 epoch(s)" in attempt(0, ACCELERATE, tmp_path, loop="list").output


@pytest.mark.parametrize("notice_at", [3, 15])
def test_a_loop_over_steps_resumes_or_is_told_that_it_has_started_again(attempt, tmp_path, notice_at):
    resumed = check_exact(attempt, tmp_path, ACCELERATE, {"loop": "steps"}, 1, [notice_at])
    assert "script's loop" not in resumed.output
    attempt(75, ACCELERATE, tmp_path / "zero", notice_at=notice_at, loop="steps from zero")
    assert "has started again" in attempt(0, ACCELERATE, tmp_path / "zero", loop="steps from zero").output


@pytest.mark.parametrize("ranks", [1, slow(2)])
@pytest.mark.parametrize(
    ("job", "options"),
    [
        (ACCELERATE, {"save_at_batch": (0, 3)}),
        (LIGHTNING, {"saver": {"save_on_train_epoch_end": False}, "settings": {"val_check_interval": 4}}),
    ],
)
def test_a_save_during_accumulation_keeps_the_gradients(attempt, tmp_path, job, options, ranks):
    import torch

    options = options | {"accumulation": 3, "count": 24 * ranks}
    whole = attempt(0, job, tmp_path / "whole", ranks, **options)
    attempt(-signal.SIGKILL, job, tmp_path / "cut", ranks, crash_at=3, **options)
    resumed = attempt(0, job, tmp_path / "cut", ranks, **options)
    assert "Restored step 1 from disk" in resumed.output
    # Lightning's checkpoint has the ranks' mean, which is rounded sooner than it would have been.
    torch.testing.assert_close(
        *(each.results[0][0] for each in (resumed, whole)), rtol=0, atol=1e-5 * (ranks - 1)
    )
