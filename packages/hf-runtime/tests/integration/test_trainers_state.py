"""Which checkpoint a job resumes from, what comes back from it, and which jobs are refused."""

import re
import shutil
import signal

import pytest

from runtime_trainer_harness import slow

TRANSFORMERS, LIGHTNING, ACCELERATE = ALL = ("on_transformers", "on_lightning", "on_accelerate")
NAMES = {TRANSFORMERS: "checkpoint-{}", LIGHTNING: "checkpoints/step={}.ckpt", ACCELERATE: "step-{}"}
KILLED = -signal.SIGKILL
BEST = {"metric_for_best_model": "step", "greater_is_better": False, "load_best_model_at_end": True}


def restored(done):
    return re.findall(r"Restored (.*?step [0-9]+ from (?:disk|a snapshot in memory))", done.output)


@pytest.mark.parametrize(
    "options",
    [
        {"beside": True},
        {"compiled": True},
        {"compiled": "layer", "beside": True, "second_adapter": True},
        {"adapter": "built in", "beside": True},
        {"adapter": None, "ignored": True},
        {"adapter": None, "compiled": True, "family": "mixtral"},
        slow({"adapter": None, "compiled": True}),
        slow({"adapter": None, "compiled": "layer"}),
        slow({"compiled": True, "beside": True}),
    ],
    ids=str,
)
def test_every_trained_weight_survives_a_suspend(attempt, tmp_path, options):
    whole = attempt(0, "adapted", tmp_path / "whole", **options)
    attempt(75, "adapted", tmp_path / "cut", notice_at=2, **options)
    assert attempt(0, "adapted", tmp_path / "cut", **options).results == whole.results


def test_every_trained_weight_survives_in_a_snapshot(attempt, tmp_path, keeping):
    options = {"compiled": True, "beside": True, "snapshot_every": 1, "env": keeping}
    whole = attempt(0, "adapted", tmp_path / "whole", **options)
    attempt(KILLED, "adapted", tmp_path / "cut", crash_at=3, **options)
    assert attempt(0, "adapted", tmp_path / "cut", **options).results == whole.results


@pytest.mark.parametrize(("ranks", "options"), [(2, {"main_saves": True}), (1, {"attached": False})], ids=str)
def test_accelerate_resumes_what_one_rank_saved_or_a_run_without_attach(attempt, tmp_path, ranks, options):
    attempt(KILLED, "with_accelerate", tmp_path, ranks, crash_at=6, save_every=2, **options)
    resumed = attempt(KILLED, "with_accelerate", tmp_path, ranks, crash_at=6)
    assert "periodic/4" in resumed.output
    steps = re.findall(r"train (\d+) (.*)", (tmp_path / f"journal-{ranks - 1}").read_text())
    assert [int(step) for step, _ in steps] == [1, 2, 3, 4, 5, 5]
    assert steps[-1] == steps[-2] or "no record of the data position" in resumed.output


def test_a_backbone_that_a_callback_has_unfrozen_goes_on_training(attempt, tmp_path):
    whole = attempt(0, "lightning_finetuning", tmp_path / "whole")
    for step in (4, 7):
        attempt(75, "lightning_finetuning", tmp_path / "cut", notice_at=step)
    assert attempt(0, "lightning_finetuning", tmp_path / "cut").results == whole.results


@pytest.mark.parametrize(("then", "now"), [(True, None), (None, True)])
def test_a_model_may_be_compiled_in_one_attempt_only(attempt, tmp_path, then, now):
    whole = attempt(0, "adapted", tmp_path / "whole", adapter=None)
    attempt(75, "adapted", tmp_path / "cut", notice_at=2, adapter=None, compiled=then)
    assert attempt(0, "adapted", tmp_path / "cut", adapter=None, compiled=now).results == whole.results


def test_a_compiled_models_adapter_is_saved_and_one_that_was_lost_is_not_resumed(attempt, tmp_path):
    from safetensors.torch import load_file, save_file

    options = {"compiled": True, "save_strategy": "steps", "save_steps": 2}
    (whole,) = attempt(0, "adapted", tmp_path / "whole", **options).results
    assert len(load_file(tmp_path / "whole/final/adapter_model.safetensors")) == 4
    attempt(KILLED, "adapted", tmp_path / "cut", crash_at=3, attached=False, **options)
    name = "checkpoint-2/adapter_model.safetensors"
    save_file({}, tmp_path / "cut" / name)  # as newer releases of PEFT leave it; older ones add a prefix
    assert "its adapter is empty" in attempt(1, "adapted", tmp_path / "cut", **options).output
    prefixed = {f"_orig_mod.{key}": each for key, each in load_file(tmp_path / "whole" / name).items()}
    save_file(prefixed, tmp_path / "cut" / name)
    assert attempt(0, "adapted", tmp_path / "cut", **options).results[0]["state"] == whole["state"]


def test_the_best_model_has_the_weights_beside_its_adapter(attempt, tmp_path):
    every = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    (result,) = attempt(0, "adapted", tmp_path, beside=True, compiled=True, **every, **BEST).results
    assert result["state"] == result["second step"]


@pytest.mark.parametrize("job", ["trainer_hooks", "lightning_hooks"])
def test_hooks_see_the_same_from_a_snapshot_as_from_a_file(attempt, tmp_path, keeping, job):
    attempt(75, job, tmp_path / "file", notice_at=3)
    from_file = attempt(0, job, tmp_path / "file")
    options = {"snapshot_every": 1, "env": keeping}
    attempt(KILLED, job, tmp_path / "snapshot", crash_at=4, **options)
    from_snapshot = attempt(0, job, tmp_path / "snapshot", **options)
    assert from_snapshot.results == from_file.results
    assert restored(from_file) == ["step 3 from disk"]
    assert restored(from_snapshot) == ["step 3 from a snapshot in memory"]


@pytest.mark.parametrize("zero", [False, slow(True)])
def test_lightning_resumes_the_snapshot_of_two_ranks_with_batch_norm(attempt, tmp_path, keeping, zero):
    options = {"snapshot_every": 2, "env": keeping, "zero": zero, "grows": False}
    attempt(KILLED, "lightning_hooks", tmp_path, 2, crash_at=4, **options)
    seen, _ = attempt(0, "lightning_hooks", tmp_path, 2 if zero else 1, **options).results[0]
    assert seen["weights"]["layers.3.num_batches_tracked"] == 2
    assert seen["optimizer"][0] == seen["weights"]["layers.0.weight"]


@pytest.mark.parametrize(
    ("job", "options"),
    [
        *((job, {}) for job in ALL),
        (TRANSFORMERS, {"keep": 1}),
        (LIGHTNING, {"keep": 1}),
        (LIGHTNING, {"saver": {"every_n_train_steps": 5, "save_top_k": 0, "save_last": True}}),
        (ACCELERATE, {"keep": 2}),
    ],
    ids=str,
)
def test_checkpoints_that_are_not_finite_are_passed_over_and_displace_no_good_one(
    attempt, tmp_path, job, options
):
    options = options | {"save_every": 5}
    whole = attempt(0, job, tmp_path / "whole", **options)
    assert (
        "not finite" in attempt(KILLED, job, tmp_path / "cut", diverges_at=8, crash_at=22, **options).output
    )
    resumed = attempt(0, job, tmp_path / "cut", **options)
    assert "(step 20): its parameter" in resumed.output
    assert "Restored step 5 from disk" in resumed.output
    assert resumed.results == whole.results


@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING])
def test_snapshots_that_are_not_finite_lead_to_no_such_checkpoint(attempt, tmp_path, keeping, job):
    options = {"save_every": 5, "attaching": {"snapshot_every": 1}, "env": keeping}
    whole = attempt(0, job, tmp_path / "whole", save_every=5)
    attempt(KILLED, job, tmp_path / "cut", diverges_at=8, crash_at=12, **options)
    resumed = attempt(0, job, tmp_path / "cut", **options)
    assert restored(resumed) == ["step 5 from disk"]
    assert resumed.results == whole.results


@pytest.mark.parametrize("job", ALL)
def test_a_checkpoint_with_no_record_of_that_is_read(attempt, tmp_path, job):
    import torch

    attempt(KILLED, job, tmp_path, save_every=5, diverges_at=8, crash_at=12)
    for path in tmp_path.rglob("*.not-finite"):
        path.unlink()
    for path in (*tmp_path.rglob("hf_runtime_*.pt"), *tmp_path.rglob("*.ckpt")):
        stored = torch.load(path)
        for key in ("saved_at", "not_finite"):
            stored.get("hf_runtime", stored).pop(key, None)
        torch.save(stored, path)
    assert "Restored step 5 from disk" in attempt(75, job, tmp_path, save_every=5, notice_at=6).output


@pytest.mark.parametrize("job", ALL)
def test_a_job_with_no_finite_checkpoint_is_stopped(attempt, tmp_path, job):
    attempt(75, job, tmp_path, diverges_at=1, notice_at=2)
    assert "is whole and finite" in attempt(1, job, tmp_path).output.splitlines()[-1]


@pytest.mark.parametrize("job", ALL)
def test_a_rollback_holds_across_restarts_until_it_is_undone(attempt, tmp_path, job):
    def restart(**options):
        return attempt(KILLED, job, tmp_path / "run", save_every=5, **options).output

    restart(crash_at=17)
    assert "counts as rolled back" in restart(given=str(tmp_path / "run" / NAMES[job].format(5)), crash_at=9)
    (tmp_path / "run").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "run")
    output = restart(crash_at=12)
    assert "(step 15): it was rolled back" in output
    assert "Restored step 5 from disk" in output
    assert "Restored step 10 from disk" in restart(crash_at=12)
    restart(given=str(tmp_path / "run" / NAMES[job].format(15)), crash_at=17)
    assert "Restored step 15 from disk" in restart(crash_at=17)


def test_a_rollback_to_a_copy_in_another_folder_holds(attempt, tmp_path):
    options = {"save_every": 5, "keep": 1}
    attempt(KILLED, TRANSFORMERS, tmp_path / "other", crash_at=7, **options)
    attempt(KILLED, TRANSFORMERS, tmp_path / "run", crash_at=17, **options)
    attempt(
        KILLED,
        TRANSFORMERS,
        tmp_path / "run",
        given=str(tmp_path / "other/checkpoint-5"),
        crash_at=7,
        **options,
    )
    assert "Restored step 5" in attempt(KILLED, TRANSFORMERS, tmp_path / "run", crash_at=12, **options).output
    assert "Restored step 10" in attempt(0, TRANSFORMERS, tmp_path / "run", **options).output


@pytest.mark.parametrize("job", [TRANSFORMERS, LIGHTNING])
def test_after_a_rollback_its_snapshots_beat_the_checkpoints_that_it_left(attempt, tmp_path, keeping, job):
    options = {"save_every": 5, "attaching": {"snapshot_every": 1}, "env": keeping}
    attempt(KILLED, job, tmp_path, crash_at=17, **options)
    back = attempt(KILLED, job, tmp_path, given=str(tmp_path / NAMES[job].format(5)), crash_at=9, **options)
    assert "Passing over the snapshot of step 16" in back.output
    attempt(KILLED, job, tmp_path, crash_at=11, **options)
    lines = (tmp_path / "batches-0").read_text().splitlines()
    assert [int(line.split()[1][:-1]) for line in lines] == [*range(1, 17), *range(6, 11)]


@pytest.mark.parametrize("job", ALL)
def test_a_start_from_nothing_is_the_run_to_continue_once_it_has_saved(attempt, tmp_path, job):
    attempt(75, job, tmp_path, notice_at=9)
    assert "(step 9): training starts from" in attempt(KILLED, job, tmp_path, given=None, crash_at=2).output
    assert restored(attempt(KILLED, job, tmp_path, crash_at=11)) == ["step 9 from disk"]
    attempt(KILLED, job, tmp_path, given=None, save_every=2, crash_at=4)
    resumed = attempt(KILLED, job, tmp_path, save_every=2, crash_at=4)
    assert restored(resumed) == ["step 2 from disk"]
    assert "(step 9)" in resumed.output


UNORDERED = {"loading": {"num_workers": 2, "in_order": False}}


@pytest.mark.parametrize(
    ("job", "options", "words"),
    [
        (TRANSFORMERS, {"settings": {"save_only_model": True}, "save_every": 5}, "save_only_model"),
        (TRANSFORMERS, {"settings": {"ignore_data_skip": True}}, "ignore_data_skip"),
        *((job, UNORDERED, "in_order") for job in ALL),
    ],
)
def test_only_a_new_job_is_refused_and_it_may_accept_the_loss(attempt, tmp_path, job, options, words):
    refusal = attempt(1, job, tmp_path, **options).output.splitlines()[-1]
    if refusal.endswith("unexpected keyword argument 'dataloader_in_order'"):
        pytest.skip("this release of transformers has no such setting")
    assert refusal.startswith("ValueError")
    assert words in refusal
    assert "exact=False" in refusal
    assert not list(tmp_path.glob("batches-*"))
    assert words in attempt(75, job, tmp_path, notice_at=2, attaching={"exact": False}, **options).output
    assert words in attempt(75, job, tmp_path, notice_at=3, **options).output


@pytest.mark.parametrize("job", ALL)
def test_a_url_that_a_stack_has_taken_for_a_path_is_refused_at_the_start(attempt, tmp_path, job):
    (folder := tmp_path / "s3:/bucket/run").mkdir(parents=True)
    assert "a file system that all nodes share" in attempt(1, job, folder).output.splitlines()[-1]
    assert not list(folder.glob("batches-*"))


@pytest.mark.parametrize(
    ("job", "options", "words"),
    [
        ("adapted", {"beside": True, "sharded": True}, "modules_to_save"),
        ("trainer_hooks", {"reads_files": True, "snapshot_every": 1}, "Leave `snapshot_every` out"),
        ("with_accelerate", {"prepares_loader": False, "registers": False}, "register_for_checkpointing"),
        ("on_lightning", {"root": "memory://runs"}, "a file system that all nodes share"),
    ],
)
def test_state_that_no_resume_could_find_is_refused_with_the_fix(attempt, tmp_path, job, options, words):
    assert words in attempt(1, job, tmp_path, **options).output.splitlines()[-1]
