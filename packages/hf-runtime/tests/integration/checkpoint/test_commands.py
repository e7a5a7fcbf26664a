"""`hf-runtime checkpoints` and `hf-runtime export`."""

import json
import math
import signal
import sys

import pytest

from hf_runtime import Checkpointer, _cli
from runtime_checkpoint_kit import cut_short, flip_a_bit, mesh_of, nn, torch
from runtime_harness import on_ranks, run


@pytest.fixture
def command(capsys, caplog):
    def call(*words, status=0):
        caplog.clear()
        assert _cli.main(list(map(str, words))) == status
        return "".join(capsys.readouterr()) + caplog.text

    handler = signal.getsignal(signal.SIGPIPE)
    yield call
    signal.signal(signal.SIGPIPE, handler)


@pytest.fixture
def load_file():
    return pytest.importorskip("safetensors.torch").load_file


def four_steps(folder):
    """Sound, with a flipped bit, cut short, and diverged."""
    checkpointer, model = Checkpointer(folder, keep=None), nn.Linear(50, 50)
    for step in (1, 2, 3, 4):
        nn.init.constant_(model.weight, math.nan if step == 4 else step)
        checkpointer.save(step, {"model": model})
    flip_a_bit(folder / "step-00000002/__0_0.distcp", 5000)
    cut_short(folder / "step-00000003/__0_0.distcp", 5000)


def test_checkpoints_lists_sizes_and_health_without_torch(place, command):
    four_steps(place)
    code = "import sys; sys.modules['torch'] = None; from hf_runtime._cli import main; sys.exit(main())"
    quick = json.loads(run([sys.executable, "-c", code, "checkpoints", place, "--json"], status=1).stdout)
    assert [each["health"] for each in quick["checkpoints"]] == ["ok", "ok", "damaged", "not-finite"]
    files = [path for path in (place / "step-00000001").iterdir() if path.name != "manifest.json"]
    assert quick["checkpoints"][0]["size_bytes"] == sum(path.stat().st_size for path in files)
    text = command("checkpoints", place, "--verify", status=1)
    assert (text.count("damaged: __0_0.distcp has changed"), "sound step is 1." in text) == (2, True)


def test_a_wrong_folder_is_named(tmp_path, command):
    assert "holds no checkpoint" in command("checkpoints", tmp_path)
    assert "is not a folder" in command("checkpoints", tmp_path / "typo", status=2)
    Checkpointer(tmp_path).save(1, {})
    assert "folder above it" in command("checkpoints", tmp_path / "step-00000001", status=2)


def test_export_takes_the_newest_sound_step_or_the_one_asked_for(place, tmp_path, command, load_file):
    four_steps(place)
    output = tmp_path / "model.safetensors"
    assert command("export", place, "--output", output).count("Skipping") == 3
    assert load_file(output)["weight"].unique().tolist() == [1]
    assert "has changed" in command("export", place, "--step", 2, "--output", output, status=2)
    assert "no step 7" in command("export", place, "--step", 7, "--output", output, status=2)
    assert "folder that exists" in command("export", place, "--output", tmp_path / "no/file", status=2)
    assert "is not finite" in command("export", place, "--step", 4, "--output", output)
    assert load_file(output)["weight"].isnan().all()


def whole_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 5)).bfloat16()
    model[3].weight = model[2].weight
    return model


class OnlyInTheJob:
    pass


def save_stages(rank, folder):
    from torch.distributed.fsdp import fully_shard

    mesh, layers = mesh_of(pp=2, dp=2), slice(rank // 2 * 2, rank // 2 * 2 + 2)
    model = fully_shard(whole_model()[layers], mesh=mesh["dp"])  # a slice keeps the layers' numbers
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "config": OnlyInTheJob()}
    Checkpointer(folder).save(1, state)
    Checkpointer(folder).save(2, {"model": nn.Sequential(*whole_model()[layers])})


def test_export_joins_stages_and_shards_and_refuses_stages_that_reuse_names(tmp_path, command, load_file):
    on_ranks(4, save_stages, tmp_path)
    output = tmp_path / "model.safetensors"
    run([sys.executable, "-m", "hf_runtime", "export", tmp_path, "--step", 1, "--output", output])
    torch.testing.assert_close(load_file(output), dict(whole_model().state_dict()), rtol=0, atol=0)
    assert "0.weight has different values" in command("export", tmp_path, "--output", output, status=2)


def test_export_asks_which_of_several_models(tmp_path, command, load_file):
    state, output = {"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)}, tmp_path / "model.safetensors"
    Checkpointer(tmp_path).save(1, state)
    assert "['student', 'teacher']" in command("export", tmp_path, "--output", output, status=2)
    command("export", tmp_path, "--model", "teacher", "--output", output)
    assert torch.equal(load_file(output)["weight"], state["teacher"].weight)


def test_export_prefers_the_key_model_to_a_module_under_another(tmp_path, command, load_file):
    Checkpointer(tmp_path).save(
        1, {"model": {"w": torch.ones(2)}, "loss": nn.CrossEntropyLoss(torch.ones(3))}
    )
    assert "and not ['loss']" in command("export", tmp_path, "--output", tmp_path / "model.safetensors")
    assert list(load_file(tmp_path / "model.safetensors")) == ["w"]
