"""Follows each recipe of docs/extending.md in a copy of the source, and uses what it adds."""

import base64
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECIPES = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/extending.md").read_text()))
STEP = re.compile(r"(?ms)(?:`(hf_[\w/.-]+)`:\n\n)?^```(\w+)\n(.*?)^```")
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 1000,
}


def side(diff, marks):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in marks)


@pytest.fixture
def follow(tmp_path):
    """Applies a recipe, and returns a function that runs Python on the result."""

    def apply(title):
        touched, path = set(), None  # A new folder counts as one.
        for name, language, text in STEP.findall(RECIPES[title]):
            path = tmp_path / name if name else path
            package = path.relative_to(tmp_path).parts[0]
            if not (tmp_path / package).exists():
                shutil.copytree(next(ROOT.glob(f"packages/*/src/{package}")), tmp_path / package)
            if language == "diff":
                assert side(text, " -") in path.read_text()
                text = path.read_text().replace(side(text, " -"), side(text, " +"), 1)
            if not path.parent.exists():
                path.parent.mkdir()
                touched.add(path.parent)
            path.write_text(text)
            touched.add(path.parent if path.parent in touched else path)
        assert 1 <= len(touched) <= 2

        def python(*arguments, status=0, **variables):
            environment = {**os.environ, "PYTHONPATH": str(tmp_path), **variables}
            done = subprocess.run(
                [sys.executable, *arguments], env=environment, capture_output=True, text=True
            )
            assert done.returncode == status, done.stdout + done.stderr
            return done.stdout

        return python

    return apply


def test_a_device(follow):
    job = "--model llama-3.1-8b --device example-96gb --devices 8 --global-batch 8 --seq-len 4096"
    plan = json.loads(follow("A device")("-m", "hf_autosettings", "search", *job.split(), "--json"))
    assert 0.2 < plan["layouts"][0]["mfu"] < 0.8


def test_a_kind_of_layer(follow, tmp_path):
    hybrid = {**MODEL, "convolution_taps": 3, "layer_types": ["short_convolution"] * 3 + ["full_attention"]}
    program = f"""
from hf_autosettings import *
job = Job({hybrid}, device="h100-sxm-80gb", devices=8, global_batch=8, seq_len=4096)
print(job.model.parameters - load_model({MODEL}).parameters)
best = search(job).layouts[0]
try:
    emit(job, best)
except InputError as refusal:
    print(refusal)
pure = Job({hybrid | {"layer_types": ["short_convolution"] * 4}}, device="h100-sxm-80gb", devices=8, global_batch=8, seq_len=4096)
write_report(search(pure), {str(tmp_path / "pure.html")!r})
"""
    added, refusal = follow("A kind of layer")("-c", program).splitlines()
    assert int(added) == 3 * 3 * 1024  # Its matmuls are as large as attention's, so only the taps differ.
    assert "no flag that we know states ShortConvolution layers" in refusal
    packed = re.search(r'<script id="data"[^>]*>([^<]*)', (tmp_path / "pure.html").read_text())[1]
    (size,) = json.loads(gzip.decompress(base64.b64decode(packed)))["sizes"]
    assert min(size["plan"]["rows"]["step_s"]) > 0


def test_a_pipeline_schedule(follow):
    python = follow("A pipeline schedule")
    played_out = ROOT / "packages/hf-autosettings/tests/unit/cost/test_schedules.py"
    assert "1 passed" in python("-m", "pytest", "-p", "no:cacheprovider", str(played_out), "-k", "gpipe")
    program = f"""
from hf_autosettings import *
for batch in (8, 16, 24):
    job = Job({MODEL}, device="h100-sxm-80gb", devices=2, global_batch=batch, seq_len=4096, framework="nanotron")
    print(search(job, pp=2, micro_batch=1, recompute="none").layouts[0].peak_allocated_gib)
"""
    small, medium, large = map(float, python("-c", program).split())
    assert large - medium == pytest.approx(medium - small, rel=0.1) and medium > small + 1


def test_a_store_for_checkpoints(follow, tmp_path):
    python, url = follow("A store for checkpoints"), f"sqlite://{tmp_path}/run.db"
    program = f"""
import sys, torch, hf_runtime
model, checkpointer = torch.nn.Linear(2, 1), hf_runtime.Checkpointer({url!r}, keep=2)
done = checkpointer.restore(state := {{"model": model}})
print(done, done and model.bias.item())
for step in range((done or 0) + 1, 5):
    model.bias.data.fill_(step)
    (checkpointer.save if step < 4 else checkpointer.snapshot)(step, state)
sys.exit(done is None)  # so that the keeper writes the snapshot
"""
    assert python("-c", program, status=1) == "None None\n"
    assert python("-c", program) == "4 4.0\n"
    listed = json.loads(python("-m", "hf_runtime", "checkpoints", url, "--verify", "--json"))["checkpoints"]
    assert [(each["step"], each["health"]) for each in listed] == [(3, "ok"), (4, "ok")]
    assert "2 tensors of step 4" in python(
        "-m", "hf_runtime", "export", url, "--output", tmp_path / "weights"
    )


def test_a_trainer(follow, tmp_path):
    (tmp_path / "tiny.py").write_text("""
import pathlib, signal
__version__ = "1.1"
class Trainer:
    folder, step = pathlib.Path(__file__).parent, 0
    def save(self, path):
        path.write_text(str(self.step))
    def fit(self, path):
        for self.step in range(int(open(path).read()) + 1 if path else 1, 5):
            print(self.step)
            self.step == 2 and signal.raise_signal(signal.SIGTERM)
            self._finish_step()
    def _finish_step(self):
        pass
""")
    python, program = (
        follow("A trainer"),
        "import tiny, hf_runtime; (t := tiny.Trainer()).fit(hf_runtime.attach(t))",
    )
    assert python("-c", program, status=75, HF_RUNTIME_BACKEND="signals").split() == ["1", "2"]
    assert python("-c", program, HF_RUNTIME_BACKEND="signals").split() == ["3", "4"]


def test_a_framework(follow, tmp_path):
    python = follow("A framework")

    def planner(words, **options):
        return python("-m", "hf_autosettings", *words.split(), "--device", "h100-sxm-80gb", **options)

    search = "search --model llama-3.1-8b --devices 8 --global-batch 16 --seq-len 4096"
    plan = json.loads(planner(f"{search} --framework toy --json"))
    best = plan["layouts"][0]
    assert (plan["framework"], best["pp"], best["cp"]) == ("toy", 1, 1)

    script = tmp_path / "train.sh"
    script.write_text(planner(f"{search} --emit toy"))
    assert script.read_text().startswith("hf-spawn --nproc-per-node 8 -m toy.train")
    read = json.loads(planner(f"explain --from-script {script} --json"))["layout"]
    assert read == {name: best[name] for name in read}

    sharded = json.loads(planner(f"search --from-script {script} --zero 3 --emit toy --json"))
    assert sharded["yours"]["layout"] == read
    assert "--toy.zero 3" in sharded["emit"]["command"]
    assert "a file for each rank" in sharded["emit"]["notes"][0]

    refused = json.loads(planner(f"explain --from-script {script} --tp 2 --zero 3 --json"))
    assert refused["problems"] == ["toy runs zero 3 only with tp 1"]


def test_a_cluster_backend(follow):
    program = """
import os, signal, hf_runtime
hf_runtime.start()
print(hf_runtime.nb_name(), hf_runtime.task_id(), hf_runtime.receive_suspend_command())
os.kill(os.getpid(), signal.SIGTERM)
while not hf_runtime.receive_suspend_command():
    pass
hf_runtime.go_suspend()
"""
    python = follow("A cluster backend")
    assert python("-c", program, status=75, PBS_JOBID="42[3].head", PBS_JOBNAME="run") == "run 42 False\n"
