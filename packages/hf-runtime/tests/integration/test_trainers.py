"""A job that is suspended or killed, and then resumed, against the same job left alone."""

import itertools
import shutil
import signal
from pathlib import Path

import pytest

import hf_runtime

TRANSFORMERS, LIGHTNING, ACCELERATE = "with_transformers", "with_lightning", "with_accelerate"
BEST = {"metric_for_best_model": "score", "load_best_model_at_end": True}
EVERY_TWO = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
LAST = {"every_n_train_steps": 2, "save_last": True}
SAMPLES = Path(__file__).parents[4] / "tests/samples"  # each was saved after step 4
UNKNOWN = {"from_a_later_release": 1}

# An epoch has three steps.
SETUPS = {
    "transformers, best model": (TRANSFORMERS, BEST | EVERY_TWO | {"scores": {4: 1}, "eval_on_start": True}),
    "transformers, best is not saved": (
        TRANSFORMERS,
        BEST | EVERY_TWO | {"scores": {4: 1, 6: 2}, "save_steps": 4},
    ),
    "transformers, early stop": (TRANSFORMERS, BEST | EVERY_TWO | {"scores": {2: 1}, "patience": 2}),
    "transformers, by epoch": (
        TRANSFORMERS,
        PLATEAU
        | {
            "metric_for_best_model": "score",
            "eval_strategy": "epoch",
            "logging_strategy": "epoch",
            "save_steps": 3,
        },
    ),
    "transformers, saves only the best": (
        TRANSFORMERS,
        BEST | EVERY_TWO | {"scores": {4: 1}, "save_strategy": "best"},
    ),
    "transformers, accumulating": (TRANSFORMERS, {"gradient_accumulation_steps": 2, "save_strategy": "no"}),
    "transformers, stream": (TRANSFORMERS, {"stream": True}),
    "lightning, plateau by epoch": (
        LIGHTNING,
        {"scheduler": ("plateau", "epoch"), "saver": {"monitor": "distance"}, "logger": True},
    ),
    "lightning, plateau by step": (
        LIGHTNING,
        {"scheduler": ("plateau", "step"), "val_check_interval": 2, "max_steps": 8},
    ),
    "lightning, early stop": (LIGHTNING, {"scheduler": ("step", "epoch"), "patience": 2, "max_epochs": 9}),
    "lightning, accumulating": (LIGHTNING, {"accumulate_grad_batches": 2, "saver": LAST}),
    "lightning, stream": (LIGHTNING, {"stream": True}),
    "lightning, stream with state": (LIGHTNING, {"stream": "with state"}),
    "accelerate": (ACCELERATE, {}),
    "accelerate, accumulating": (ACCELERATE, {"accumulation": 2, "loading": {"use_seedable_sampler": True}}),
    "accelerate, stateful loader": (ACCELERATE, {"loading": {"use_stateful_dataloader": True}}),
    "accelerate, stream": (ACCELERATE, {"stream": True}),
    "accelerate, stateful stream": (
        ACCELERATE,
        {"stream": "with state", "loading": {"use_stateful_dataloader": True}},
    ),
    "accelerate, automatic names": (ACCELERATE, {"project": {"automatic_checkpoint_naming": True}}),
    "accelerate, no loader": (ACCELERATE, {"prepares_loader": False}),
}
ON_TWO_RANKS = ("transformers, best model", "lightning, plateau by epoch", "accelerate")


def journals(folder):
    return [path.read_text().splitlines() for path in sorted(folder.glob("journal-*"))]


def trained_steps(folder):
    return [int(line.split()[1]) for line in journals(folder)[0] if line.startswith("train")]


def tear(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def check_suspends(attempt, folder, job, options, ranks, notices):
    whole = attempt(0, job, folder / "whole", ranks, **options)
    # Ranks agree one step after the notice, and a job whose last step has come finishes instead.
    last = trained_steps(folder / "whole")[-1]
    for step in (step for step in notices if step + ranks - 1 < last):
        attempt(75, job, folder / "cut", ranks, notice_at=step, **options)
        assert trained_steps(folder / "cut")[-1] == step + ranks - 1
    resumed = attempt(0, job, folder / "cut", ranks, notice_at=last, **options)
    assert journals(folder / "cut") == journals(folder / "whole")
    assert resumed.results == whole.results


@pytest.mark.parametrize("name", SETUPS)
def test_a_job_suspended_again_and_again_does_the_same_work(attempt, tmp_path, name):
    notices = range(1, 9) if name in ON_TWO_RANKS else (2, 3, 4, 6)
    check_suspends(attempt, tmp_path, *SETUPS[name], 1, notices)


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks_resume_exactly_when_one_has_the_notice(attempt, tmp_path, name):
    check_suspends(attempt, tmp_path, *SETUPS[name], 2, (2, 4))


@pytest.mark.parametrize("trainer", [TRANSFORMERS, LIGHTNING, ACCELERATE])
def test_the_launcher_hears_of_steps_saves_and_restores(attempt, tmp_path, trainer):
    (first,) = attempt(0, "watched", tmp_path, trainer=trainer, notice_at=2).results
    assert first == [("restoring", 0), (None, 1), (None, 2), ("saving", 2)]
    (second,) = attempt(0, "watched", tmp_path, trainer=trainer).results
    assert second[:2] == [("restoring", 2), (None, 3)]


@pytest.mark.stress
@pytest.mark.parametrize(("name", "ranks"), list(itertools.product(SETUPS, (1, 2))))
def test_a_notice_may_fall_on_any_step(attempt, tmp_path, name, ranks):
    for first in range(1, 4):
        (tmp_path / str(first)).mkdir()
        check_suspends(attempt, tmp_path / str(first), *SETUPS[name], ranks, range(first, 9, 3))


@pytest.mark.parametrize(
    "sharding",
    [
        ("fsdp2", False),
        ("fsdp1", False),
        pytest.param(("fsdp2", True), marks=pytest.mark.stress),
    ],
    ids=str,
)
def test_lightning_resumes_a_sharded_model_exactly(attempt, tmp_path, sharding):
    check_suspends(attempt, tmp_path, LIGHTNING, {"sharding": sharding}, 2, (4,))


def test_lightning_resumes_a_loader_with_workers(attempt, tmp_path):
    check_suspends(attempt, tmp_path, LIGHTNING, {"workers": 1}, 1, (3, 5))


def test_lightning_resumes_a_plain_loader(attempt, tmp_path):
    check_suspends(attempt, tmp_path, LIGHTNING, {"stateful": False}, 1, (3, 4, 5))


def test_the_best_model_is_the_one_evaluated_on_the_suspending_step(attempt, tmp_path):
    job, options = SETUPS["transformers, best model"]
    attempt(75, job, tmp_path, notice_at=4, **options)
    assert attempt(0, job, tmp_path, **options).results[0]["best"] == "checkpoint-4"


@pytest.mark.parametrize(
    ("job", "options", "ranks", "crash_at", "saved"),
    [
        (TRANSFORMERS, SETUPS["transformers, by epoch"][1], 1, 8, 6),
        (LIGHTNING, {"saver": LAST}, 2, 6, 4),
        (LIGHTNING, {"saver": LAST, "scheduler": ("plateau", "epoch"), "logger": True}, 1, 8, 6),
        (*SETUPS["lightning, plateau by epoch"], 1, 8, 3),
        (LIGHTNING, {"saver": {}, "scheduler": ("plateau", "epoch")}, 1, 8, 6),
        (LIGHTNING, {"saver": {}, "scheduler": ("plateau", "step"), "val_check_interval": 2}, 1, 7, 5),
        (LIGHTNING, {"saver": LAST | {"filename": "by/{step}", "save_last": False}}, 1, 6, 4),
        (ACCELERATE, {"save_every": 2}, 1, 6, 4),
        (ACCELERATE, {"save_every": 2}, 1, 8, 6),
    ],
)
def test_a_crash_resumes_exactly_from_a_periodic_checkpoint(
    attempt, tmp_path, job, options, ranks, crash_at, saved
):
    whole, cut = attempt(0, job, tmp_path / "whole", ranks, **options), tmp_path / "cut"
    attempt(75, job, cut, ranks, notice_at=1, **options)
    attempt(-signal.SIGKILL, job, cut, ranks, crash_at=crash_at, **options)
    before = len(trained_steps(cut))
    assert attempt(0, job, cut, ranks, **options).results == whole.results
    assert trained_steps(cut)[before] == saved + 1


def check_crashes(attempt, folder, keeping, job, options, ranks, crashes):
    whole, cut = attempt(0, job, folder / "whole", ranks, **options), folder / "cut"
    options = options | {"snapshot_every": 1, "env": keeping}
    crashes = [step for step in crashes if step <= trained_steps(folder / "whole")[-1]]
    for step in crashes:
        attempt(-signal.SIGKILL, job, cut, ranks, crash_at=step, **options)
    assert attempt(0, job, cut, ranks, **options).results == whole.results
    assert not list(cut.glob("_snapshots/[!.]*"))
    if ranks == 1:  # an epoch starts again if its first step was cut short
        done, expected = (
            [a for a, _ in itertools.groupby(journals(each)[0])] for each in (cut, folder / "whole")
        )
        assert done == expected
    else:  # rank 0 may be stopped before its last snapshot
        assert len(trained_steps(cut)) <= len(trained_steps(folder / "whole")) + 2 * len(crashes)


@pytest.mark.parametrize(
    ("job", "options", "ranks"),
    [
        (*SETUPS["transformers, early stop"], 1),
        (*SETUPS["transformers, by epoch"], 2),
        (*SETUPS["lightning, plateau by epoch"], 1),
        (LIGHTNING, {}, 2),
        (LIGHTNING, {"sharding": ("fsdp2", False)}, 2),
        pytest.param(LIGHTNING, {"sharding": ("fsdp1", False)}, 2, marks=pytest.mark.stress),
        *(
            pytest.param(*setup, 1, marks=pytest.mark.stress, id=name)
            for name, setup in SETUPS.items()
            if setup[0] != ACCELERATE
        ),
    ],
)
def test_a_crash_resumes_exactly_from_a_snapshot(attempt, tmp_path, keeping, job, options, ranks):
    check_crashes(attempt, tmp_path, keeping, job, options, ranks, (4, 6))


@pytest.mark.parametrize(
    ("job", "options"),
    [(TRANSFORMERS, {"save_steps": 4}), (LIGHTNING, {"saver": {"every_n_train_steps": 4}})],
)
def test_a_newer_checkpoint_and_a_deliberate_start_both_beat_a_snapshot(
    attempt, tmp_path, keeping, job, options
):
    options = options | {"snapshot_every": 3, "env": keeping}
    for crash_at, resumes in ((5, True), (8, True), (2, False), (6, True)):
        attempt(-signal.SIGKILL, job, tmp_path, crash_at=crash_at, resumes=resumes, **options)
    assert trained_steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7, 1, 5]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING])
def test_the_stored_snapshot_of_a_failed_job_resumes(attempt, tmp_path, job, version):
    if not SAMPLES.exists():
        pytest.skip("needs the repository's samples")
    attempt(0, job, tmp_path / "whole")
    batches = [line for line in journals(tmp_path / "whole")[0] if line.startswith("train")]
    shutil.copytree(SAMPLES / f"checkpoint-trainer-snapshots-{version}" / job[5:], tmp_path / "cut")
    attempt(0, job, tmp_path / "cut", snapshot_every=1)
    assert [line for line in journals(tmp_path / "cut")[0] if line.startswith("train")] == batches[4:]


@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING])
def test_a_damaged_snapshot_on_disk_gives_way_to_the_trainers_checkpoint(attempt, tmp_path, job):
    if not SAMPLES.exists():
        pytest.skip("needs the repository's samples")
    attempt(75, job, tmp_path, notice_at=2)
    shutil.copytree(SAMPLES / "checkpoint-trainer-snapshots-1" / job[5:], tmp_path, dirs_exist_ok=True)
    tear(tmp_path / "_snapshots/step-00000004/__0_0.distcp")
    assert attempt(0, job, tmp_path, snapshot_every=1).output.count("Skipping the damaged") == 1
    assert trained_steps(tmp_path)[:4] == [1, 2, 3, 4]
    assert list(tmp_path.glob("_snapshots/passed-over-*/step-00000004"))


def test_a_finished_trainer_takes_no_further_step(attempt, tmp_path):
    for _ in range(2):
        attempt(0, TRANSFORMERS, tmp_path)
    assert trained_steps(tmp_path) == list(range(1, 9))


def test_a_kill_in_the_first_save_means_a_start_from_zero(attempt, tmp_path):
    attempt(-signal.SIGKILL, TRANSFORMERS, tmp_path, save_steps=4, dies_saving=True)
    assert "starts from step 0" in attempt(0, TRANSFORMERS, tmp_path, save_steps=4).output
    assert trained_steps(tmp_path) == [*range(1, 5), *range(1, 9)]


@pytest.mark.parametrize(
    ("job", "file"),
    [
        (TRANSFORMERS, "checkpoint-{}/model.safetensors"),
        (LIGHTNING, "suspended-{}.ckpt"),
        (ACCELERATE, "suspended-{}/optimizer.bin"),
    ],
)
def test_a_torn_checkpoint_is_skipped_and_losing_several_is_an_error(attempt, tmp_path, job, file):
    attempt(75, job, tmp_path, notice_at=1)
    tear(tmp_path / file.format(1))
    assert "starts from step 0" in attempt(75, job, tmp_path, notice_at=1).output
    attempt(75, job, tmp_path, notice_at=2)
    tear(tmp_path / file.format(2))
    assert "it is torn" in attempt(75, job, tmp_path, notice_at=2).output
    assert trained_steps(tmp_path) == [1, 1, 2, 2]
    for step in (1, 2):
        tear(tmp_path / file.format(step))
    assert "move them away" in attempt(1, job, tmp_path).output


def test_a_checkpoint_that_one_rank_never_finished_is_torn(attempt, tmp_path):
    attempt(75, TRANSFORMERS, tmp_path, 2, notice_at=2, save_steps=2)
    (tmp_path / "checkpoint-3" / "rng_state_1.pth").unlink()
    attempt(75, TRANSFORMERS, tmp_path, 2, notice_at=3, save_steps=2)
    assert trained_steps(tmp_path) == [1, 2, 3, 3, 4]


def test_save_only_model_is_named_and_a_suspend_saves_everything(attempt, tmp_path):
    options = {"exact": False, "save_only_model": True, "save_steps": 2, "warmup_steps": 4}
    check_suspends(attempt, tmp_path, TRANSFORMERS, options, 1, (4, 5))
    crashed = attempt(-signal.SIGKILL, TRANSFORMERS, tmp_path / "crash", crash_at=3, **options)
    assert "save_only_model" in crashed.output
    assert "holds only weights" in attempt(0, TRANSFORMERS, tmp_path / "crash", **options).output


def test_lightning_names_weights_only_checkpoints_and_passes_over_them(attempt, tmp_path):
    saver = LAST | {"save_weights_only": True}
    assert "save_weights_only" in attempt(75, LIGHTNING, tmp_path, notice_at=1, saver=saver).output
    attempt(-signal.SIGKILL, LIGHTNING, tmp_path, crash_at=4, saver=saver)
    assert "only weights" in attempt(75, LIGHTNING, tmp_path, notice_at=2, saver=saver).output
    assert trained_steps(tmp_path) == [1, 2, 3, 2]


def test_lightning_passes_over_another_run_of_the_same_logger(attempt, tmp_path):
    options = {"saver": LAST, "logger": True}
    attempt(0, LIGHTNING, tmp_path, attached=False, **options)
    assert "Passing over" in attempt(-signal.SIGKILL, LIGHTNING, tmp_path, crash_at=3, **options).output
    attempt(75, LIGHTNING, tmp_path, notice_at=3, **options)
    assert trained_steps(tmp_path)[9:] == [1, 2, 3]


def test_lightning_says_when_the_logger_has_moved_on_to_a_new_version(attempt, tmp_path):
    options = {"saver": LAST, "logger": True, "reads_log_dir": True}
    attempt(-signal.SIGKILL, LIGHTNING, tmp_path, crash_at=3, **options)
    assert "already set to version 1" in attempt(75, LIGHTNING, tmp_path, notice_at=1, **options).output


def test_a_look_at_one_batch_does_not_lose_the_place_of_a_prepared_loader(attempt, tmp_path):
    attempt(75, ACCELERATE, tmp_path, notice_at=2)
    assert attempt(0, ACCELERATE, tmp_path, peeks=True).results[0]["steps"] == 9


def test_lightning_chooses_by_the_step_inside_and_says_whose_file_it_took(attempt, tmp_path):
    saver = {"dirpath": str(tmp_path / "elsewhere"), "every_n_train_steps": 2, "save_top_k": -1}
    attempt(-signal.SIGKILL, LIGHTNING, tmp_path / "first", crash_at=6, saver=saver)
    shutil.copy(tmp_path / "elsewhere" / "epoch=0-step=2.ckpt", tmp_path / "elsewhere" / "step=99.ckpt")
    assert "under another root" in attempt(0, LIGHTNING, tmp_path / "second", saver=saver).output
    assert trained_steps(tmp_path / "second")[0] == 5


@pytest.mark.parametrize(
    ("job", "options", "written", "name"),
    [
        (TRANSFORMERS, {"save_steps": 4}, "checkpoint-4", "checkpoint-4"),
        (
            LIGHTNING,
            {"saver": {"every_n_train_steps": 4}},
            "checkpoints/epoch=1-step=4.ckpt",
            "suspended-4.ckpt",
        ),
    ],
)
def test_checkpoints_of_the_first_release_still_resume(attempt, tmp_path, job, options, written, name):
    # That release added nothing to the trainer's files, and saved where a periodic save does.
    attempt(-signal.SIGKILL, job, tmp_path, crash_at=5, attached=False, **options)
    (tmp_path / written).rename(tmp_path / name)
    attempt(0, job, tmp_path, **options)
    assert trained_steps(tmp_path)[:8] == list(range(1, 9))


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"project": {"project_dir": None}}, "pass `project_dir`"),
        ({"prepares_first": False}, "after `accelerator.prepare`"),
        ({"project": {"save_on_each_node": True}}, "Turn it off"),
        ({"project": {"automatic_checkpoint_naming": True, "total_limit": 1}}, "2 or more"),
    ],
)
def test_an_unusable_accelerator_is_refused_with_the_fix(attempt, tmp_path, options, fix):
    assert fix in attempt(1, ACCELERATE, tmp_path, **options).output.splitlines()[-1]


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_weights_that_transformers_saves_under_other_names_are_restored(attempt, tmp_path, family):
    check_suspends(attempt, tmp_path, "language_model", {"family": family}, 1, (2,))


def test_the_best_model_is_loaded_whole_though_saved_under_other_names(attempt, tmp_path):
    options = EVERY_TWO | BEST | {"metric_for_best_model": "step", "greater_is_better": False}
    (result,) = attempt(0, "language_model", tmp_path, family="mixtral", **options).results
    assert result["weights"] == result["best"]


def test_renamed_weights_that_leave_part_of_the_model_out_are_refused(attempt, tmp_path):
    attempt(75, "language_model", tmp_path, notice_at=1, family="mixtral")
    refused = attempt(1, "language_model", tmp_path, family="mixtral", grows=True)
    assert "Build the model as it was saved" in refused.output


@pytest.mark.parametrize(
    ("job", "options", "notices"),
    [
        ("data_module", {"reload_dataloaders_every_n_epochs": 1}, (2, 3, 5)),
        ("data_module", {"reload_dataloaders_every_n_epochs": 2}, (3, 4, 6, 8)),
        ("data_module", {"callback": ("GradientAccumulationScheduler", {1: 2})}, (3, 5, 6)),
        ("data_module", {"callback": ("StochasticWeightAveraging", 0.01, 1, 2)}, (2, 3, 4, 5)),
        ("data_module", {"callback": ("StochasticWeightAveraging", 0.01, 1), "norm": True}, (5, 9)),
        ("data_module", {"fits_again": True, "manual": (1, 1)}, (4,)),
        ("two_of_each", {"shape": "in turn"}, (1, 5, 8)),
        ("two_of_each", {"shape": "uneven"}, (1, 7)),
        ("two_of_each", {"shape": "cycle"}, (2, 5, 7)),
        ("two_of_each", {"shape": "breaks early"}, (2,)),
        ("two_of_each", {"shape": "one after the other"}, (2, 5, 8, 14)),
        ("language_model", {"family": "gpt_neox", "stateful_arguments": True}, (2, 4)),
        ("data_module", {"manual": (1, 3)}, (2, 4)),
        ("two_of_each", {"shape": "one idle"}, (1,)),
        ("two_of_each", {"shape": "zip"}, (1, 6, 8)),
        ("two_of_each", {"shape": "beside"}, (1, 5, 9)),
    ],
    ids=str,
)
def test_other_shapes_of_training_resume_exactly(attempt, tmp_path, job, options, notices):
    whole = attempt(0, job, tmp_path / "whole", **options)
    for step in notices:
        attempt(75, job, tmp_path / "cut", notice_at=step, **options)
    assert attempt(0, job, tmp_path / "cut", **options).results == whole.results
    assert journals(tmp_path / "cut") == journals(tmp_path / "whole")


def with_unknown_keys(value):
    """Mappings from a name to a metric, a generator or a callback's attribute have no unknown keys."""
    if isinstance(value, list):
        return list(map(with_unknown_keys, value))
    if not isinstance(value, dict):
        return value
    named = (
        "metrics",
        "generators",
        "savers",
        "states",
        "shuffles",
        "epochs",
        "seeds",
        "gradients",
        "callbacks",
    )
    named += ("outside_model", "outside_models", "outside_module")
    known = {key: item if key in named else with_unknown_keys(item) for key, item in value.items()}
    if "metrics" in known:
        metrics = known["metrics"]
        logged = [each | {"call": each["call"] | UNKNOWN} | UNKNOWN for each in metrics["logged"]]
        known["metrics"] = metrics | {"logged": logged} | UNKNOWN
    return known | UNKNOWN


def rewrite_additions(folder, change):
    import torch

    for path in folder.glob("*/hf_runtime_*.pt"):
        torch.save(change(torch.load(path)), path)
    for path in folder.glob("*.ckpt"):
        checkpoint = torch.load(path)
        torch.save(checkpoint | {"hf_runtime": change(checkpoint["hf_runtime"])}, path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING, ACCELERATE])
def test_a_stored_sample_resumes_also_with_unknown_keys_but_not_from_the_future(
    attempt, tmp_path, job, version
):
    if not SAMPLES.exists():
        pytest.skip("needs the repository's samples")
    attempt(0, job, tmp_path / "whole")
    batches = [line for line in journals(tmp_path / "whole")[0] if line.startswith("train")]
    plain, added, future = (
        shutil.copytree(SAMPLES / f"checkpoint-trainers-{version}" / job[5:], tmp_path / name)
        for name in "abc"
    )
    rewrite_additions(added, with_unknown_keys)
    rewrite_additions(future, lambda note: note | {"version": 99})
    resumed = attempt(0, job, plain)
    assert [line for line in journals(plain)[0] if line.startswith("train")] == batches[4:]
    assert attempt(0, job, added).results == resumed.results
    assert journals(added) == journals(plain)
    assert "Upgrade it" in attempt(1, job, future).output


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="transformers or Lightning"):
        hf_runtime.attach(object())
    with pytest.raises(ValueError, match="from 1 up"):
        hf_runtime.attach(object(), snapshot_every=0)
