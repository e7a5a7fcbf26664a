"""What the planner's tests share."""

import contextlib
import csv
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, settings
from hypothesis import strategies as st

from hf_autosettings import InputError, Job
from hf_autosettings._cli.main import main
from hf_autosettings._frameworks.emit import emit_legal, statement_of
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.load import built_in_configs
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.explain import breakdown
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.space import legal_layouts
from hf_autosettings._spec.network import network_of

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


def is_stated(source, framework="megatron"):
    try:
        statement_of(
            Job(source, device=H100, devices=8, global_batch=8, seq_len=4096, framework=framework), False
        )
    except InputError:
        return False
    return True


def layout_command(job, layout):
    """For tests of a layout's flags alone: `emit`, without the flags and refusals of what the model computes."""
    return emit_legal(Problem.of(job), layout, {})


def has_command(job, layout):
    """The Trainer's flags cannot state all that is costed, and then `emit` refuses."""
    try:
        layout_command(job, layout)
    except InputError:
        assert Problem.of(job).framework.usual_stack
        return False
    return True


EXPRESSIBLE = [name for name in TEXT_MODELS if is_stated(name)]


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


def network_of_job(job):
    return network_of(
        job.device,
        job.devices_per_node,
        job.node_network_gbps,
        Problem.of(job).cost.constants,
        job.nvlink_domain,
    )


def stage_layers(job, layout):
    return [stage.layers for stage in breakdown(Problem.of(job), layout)[1]]


def as_a_script_states_it(job):
    """The job's model, with as many learned positions as its sequences need."""
    stack, embedding = job.model.stack, job.model.needs(Embedding)
    embedding = replace(embedding, positions=embedding.positions and max(embedding.positions, job.seq_len))
    return replace(job.model, stack=replace(stack, front=(embedding,)))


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

    @property
    def prose(self):
        """All that was printed, on one line."""
        return " ".join((self.out + self.err).split())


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


def any_legal_layout(job, data):
    pins = {
        "recompute": [0, 1, 2],
        "dtype": [0, 1, 2],
        "tp_overlap": [0, 1],
        "dp_overlap": [0, 1],
        "fused_norm": [1],
    }
    try:
        layouts = legal_layouts(Problem.of(job), pins)
    except NoLegalLayout:
        assume(False)
    except InputError as error:  # These pins multiply the space, and the largest then cannot be listed.
        assume("Pin a dimension" not in str(error))
        raise
    layout = layouts.row(data.draw(st.integers(0, 10**9)) * 7919 % len(layouts))
    return (
        replace(layout, recompute_layers=1)
        if layout.recompute == "full" and data.draw(st.booleans())
        else layout
    )
