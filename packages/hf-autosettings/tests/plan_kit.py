"""What the planner's tests share."""

import contextlib
import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from hf_autosettings import Job
from hf_autosettings._cli.main import main
from hf_autosettings._model.load import built_in_configs

SHARED = Path(__file__).resolve().parents[4] / "shared"
needs_shared = pytest.mark.skipif(
    not (SHARED / "runs").is_dir(), reason="the published data in ../shared is absent"
)
H100 = "h100-sxm-80gb"
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 256,
}
TEXT_MODELS = [name for name, config in built_in_configs().items() if "vision_config" not in config]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def llama_job(model="llama-3.1-70b", **changes):
    return Job(model, **{"device": H100, "devices": 64, "global_batch": 512, "seq_len": 8192, **changes})


def jobs(models=TEXT_MODELS, frameworks=("megatron",)):
    return st.builds(
        Job,
        st.sampled_from(models),
        device=st.sampled_from([H100, "b200-sxm-180gb", "ascend-910b3"]),
        devices=st.sampled_from([4, 8, 12, 24, 64, 96, 280, 512]),
        global_batch=st.sampled_from([64, 96, 280, 1024]),
        seq_len=st.sampled_from([1024, 1500, 4096]),
        framework=st.sampled_from(frameworks),
    )


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path
