"""`python -m hf_runtime.auto` as a command. The whole stacks are in the repository's `tests/test_auto_*.py`."""

import json
import subprocess
import sys
import textwrap

import pytest

from runtime_harness import PATIENCE_S, environment, unshare

TRAINER = """
import os, signal, sys, time, torch, transformers
from transformers.trainer_utils import get_last_checkpoint

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.steps = torch.nn.Linear(2, 1), []
        self.register_buffer("ballast", torch.rand(int(os.environ.get("BALLAST", 1))))

    def forward(self, x):
        self.steps.append(trainer.state.global_step + 1)
        if self.steps[-1] == int(os.environ.get("STOP", 0)):
            signal.raise_signal(signal.SIGUSR2)
        return {"loss": self.line(x).square().mean()}

def train(folder, checkpoint=None, rate=0.1):
    global trainer
    torch.manual_seed(0)
    args = transformers.TrainingArguments(folder, max_steps=8, save_steps=2, learning_rate=rate, use_cpu=True, disable_tqdm=True)
    trainer = transformers.Trainer(Model(), args, train_dataset=[{"x": torch.full([2], float(n))} for n in range(99)])
    trainer.train(checkpoint)
    print("steps", trainer.model.steps)
"""


@pytest.fixture
def auto(tmp_path):
    def run(code, *words, program=("script.py",), status=0, prefix=(), **variables):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        command = [*prefix, sys.executable, "-m", "hf_runtime.auto", *program, *words]
        env = environment(HF_RUNTIME_BACKEND="signals", **variables)
        done = subprocess.run(
            command, cwd=tmp_path, env=env, text=True, capture_output=True, timeout=PATIENCE_S
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def first_step(done):
    return json.loads(done.stdout.rpartition("steps")[2])[0]


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_the_program_sees_what_python_would_show_it(auto, tmp_path, program):
    code = """
        import os, sys, __main__
        print(__name__, __main__.__file__, sys.argv[1:], os.path.abspath(sys.path[0]))
        sys.exit(7)
    """
    words = ["--snapshot-every", "x", "-m", "--help", "--", "a b"]
    ours = auto(code, *words, program=["--snapshot-every", "0", *program], status=7)
    plain = subprocess.run([sys.executable, *program, *words], cwd=tmp_path, text=True, capture_output=True)
    assert ours.stdout == plain.stdout


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ([], "name the script"),
        (["gone.py"], "there is no file gone.py"),
        (["-m", "gone.too"], "there is no module gone.too"),
        (["--snapshot-every", "-1", "script.py"], "give a number of steps"),
        (["script.py"], "did not train with Megatron-LM"),
    ],
)
def test_bad_input_is_one_message(auto, program, said):
    error = auto("", program=program, status=2).stderr
    assert said in error
    assert "Traceback" not in error


def test_a_command_that_only_starts_the_trainer_is_refused_before_it_does(auto):
    code = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "print('a helper')"])
        subprocess.run([sys.executable, "sft.py", *sys.argv[2:]])
    """
    done = auto(code, "sft", "--model", "m", status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("a helper\n", 1)
    assert "Give hf_runtime.auto sft.py instead" in done.stderr


def test_a_loop_without_a_trainer_is_refused_at_its_first_step(auto):
    pytest.importorskip("torch")
    code = """
        import torch
        try:
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        except Exception:
            pass
        print("trained on")
    """
    done = auto(code, status=2)
    assert (done.stdout, "use hf_runtime.Checkpointer" in done.stderr) == ("", True)


class TestUnderTheTrainer:
    @pytest.fixture(autouse=True)
    def needs_transformers(self):
        pytest.importorskip("transformers")

    def test_a_job_whose_folder_has_the_time_in_its_name_goes_on_in_the_first(self, auto, tmp_path):
        code = f"{TRAINER}\ntrain('out/' + os.environ['NAME'], rate=float(os.environ.get('RATE', 0.1)))"
        auto(code, NAME="v0-20270101-120000", STOP=3, status=75)
        assert first_step(auto(code, NAME="v1-20270101-120100", RATE=0.2)) == 1  # another experiment
        assert first_step(auto(code, NAME="v2-20270101-120200")) == 4
        assert (tmp_path / "out/v0-20270101-120000/checkpoint-8").exists()
        assert not list(tmp_path.glob("out/*/_unfinished*"))  # so the next start is a new job

    def test_a_named_checkpoint_wins_once_and_a_looked_up_one_means_the_newest(self, auto):
        code = f"{TRAINER}\ntrain('out', sys.argv[1] if sys.argv[1:] else get_last_checkpoint('out') if os.path.isdir('out') else None)"
        auto(code, STOP=7, status=75)
        auto(code, "out/checkpoint-2", STOP=3, status=75)
        auto(code, "out/checkpoint-2", STOP=5, status=75)
        assert first_step(auto(code)) == 6  # and not from checkpoint-7, which was rolled back

    def test_two_trainings_in_one_folder_are_refused(self, auto):
        assert "for a second time" in auto(f"{TRAINER}\ntrain('out'); train('out')", status=2).stderr

    def test_a_job_without_room_for_snapshots_says_so_once_and_gets_the_memory_back(self, auto):
        small = [
            *unshare("--mount"),
            "sh",
            "-c",
            'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
            "sh",
        ]
        code = f"{TRAINER}\ntrain('out'); import shutil; print(shutil.disk_usage('/dev/shm').used >> 20)"
        done = auto(code, program=["--snapshot-every", "1", "script.py"], prefix=small, BALLAST=10 * 2**20)
        assert done.stderr.count("goes on without snapshots") == 1
        assert "--shm-size" in done.stderr
        assert done.stdout.endswith("steps [1, 2, 3, 4, 5, 6, 7, 8]\n0\n")


LIGHTNING = """
import os, signal, lightning, torch

class Model(lightning.LightningModule):
    steps = []

    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)

    def validation_step(self, batch):
        return self.line(batch).square().mean()

    def training_step(self, batch):
        self.steps.append(self.global_step + 1)
        if self.steps[-1] == int(os.environ.get("STOP", 0)):
            os._exit(9)
        return self.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

model, loader = Model(), torch.utils.data.DataLoader(torch.ones(4, 2))
trainer = lightning.Trainer(max_epochs=3, default_root_dir=os.environ["ROOT"], enable_progress_bar=False)
weights = {"state_dict": model.state_dict(), "pytorch-lightning_version": "2.5.0", "global_step": 99}
torch.save(weights, "baseline.ckpt")
trainer.validate(model, loader, ckpt_path="baseline.ckpt")
trainer.fit(model, loader)
print("steps", model.steps)
"""


def test_lightning_finds_its_checkpoints_after_a_validation_and_in_a_folder_named_as_hydra_does(auto):
    pytest.importorskip("lightning")
    program = ["--snapshot-every", "0", "script.py"]
    auto(LIGHTNING, program=program, ROOT="outputs/2027-01-01/23-59-58/run", STOP=10, status=9)
    assert first_step(auto(LIGHTNING, program=program, ROOT="outputs/2027-01-02/00-00-09/run")) == 9
