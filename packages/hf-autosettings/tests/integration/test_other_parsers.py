"""What `--emit torchtitan` and `--emit deepspeed` print, as those frameworks' own parsers take it."""

import ast
import json
import os
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from hf_autosettings import emit
from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.torchtitan.flavors import FLAVORS, flavor_model
from hf_autosettings._frameworks.torchtitan.write import FLAGS_RELEASE, RECIPE_RELEASE
from hf_autosettings._model.arithmetic import arithmetic_of
from hf_autosettings._model.blocks.embedding import Embedding
from megatron_plans import random_plan
from plan_kit import has_command, is_stated, layout_command

WHEELS = os.environ.get("HF_TEST_TORCHTITAN")
needs_torchtitan = pytest.mark.skipif(
    not WHEELS, reason="HF_TEST_TORCHTITAN names no unpacked torchtitan wheels: run `nox -s tests`"
)
needs_deepspeed = pytest.mark.skipif(
    not (find_spec("deepspeed") and find_spec("transformers")), reason="needs deepspeed and transformers"
)
MODELS = ("llama-3.1-8b", "llama-3.1-70b", "qwen2.5-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3")


def plans(framework):
    rng = random.Random(int(os.environ.get("HF_TEST_SEED", 0)))
    return [random_plan(model, rng, framework) for model in MODELS for _ in range(34)]


def launch_of(job, layout):
    emitted = emit(job, layout) if is_stated(job.model, job.framework) else layout_command(job, layout)
    return {
        "words": emitted.arguments,
        "config": emitted.config,
        "devices": job.devices,
        "layers": job.model.layers,
    }


def judged(name, launches, folder, release=""):
    judge, wheel = Path(__file__).parents[1] / "other_judges.py", release and Path(WHEELS, release).resolve()
    done = subprocess.run(
        [sys.executable, judge, name, wheel],
        input=json.dumps(launches),
        cwd=folder,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "verdicts.json").read_text())


@pytest.fixture(scope="module")
def titan():
    return [(job, layout, launch_of(job, layout)) for job, layout in plans("torchtitan")]


@needs_torchtitan
def test_torchtitan_takes_every_layouts_flags_as_planned(titan, tmp_path):
    launches = [launch for _, _, launch in titan]
    spoilt = [{**launches[0], "words": ["--training.swish"]}, {**launches[0], "devices": 1009}]
    *verdicts, unknown, misfit = judged("torchtitan_flags", launches + spoilt, tmp_path, FLAGS_RELEASE)
    assert "swish" in unknown["refusal"]
    assert "Invalid parallel dims" in misfit["refusal"]
    for (job, layout, _), verdict in zip(titan, verdicts, strict=True):
        assert "refusal" not in verdict, f"{job.model.name}, {layout}: {verdict['refusal']}"
        config = verdict["config"]
        sizes, training = config["parallelism"], config["training"]
        understood = {
            "tp": sizes["tensor_parallel_degree"],
            "pp": sizes["pipeline_parallel_degree"],
            "dp": sizes["data_parallel_replicate_degree"] * sizes["data_parallel_shard_degree"],
            "cp": sizes["context_parallel_degree"],
            "ep": sizes["expert_parallel_degree"],
            "micro_batch": sizes["pipeline_parallel_microbatch_size"]
            if layout.pp > 1
            else training["local_batch_size"],
            "recompute": config["activation_checkpoint"]["mode"],
            "tp_overlap": sizes["enable_async_tensor_parallel"],
            "compile": config["compile"]["enable"],
            "dtype": "fp8" if config["model"]["converters"] else "bf16",
        }
        assert understood == {name: getattr(layout, name) for name in understood}
        assert verdict["chunks"] == planned_chunks(job.model, layout), layout
        assert (training["global_batch_size"], training["seq_len"]) == (job.global_batch, job.seq_len)
        assert job.global_batch % (training["local_batch_size"] * layout.dp) == 0


@needs_torchtitan
@pytest.mark.skipif(sys.version_info < (3, 11), reason="that torchtitan needs Python 3.11")
def test_torchtitan_takes_every_layouts_recipe(titan, tmp_path):
    launches = [*(launch for _, _, launch in titan), {"config": {"training": {"seq_len": 1}}}]
    *verdicts, outdated = judged("torchtitan_recipe", launches, tmp_path, RECIPE_RELEASE)
    assert "seq_len" in outdated["refusal"]
    assert [verdict["refusal"] for verdict in verdicts if "refusal" in verdict] == []


@needs_deepspeed
def test_the_trainer_and_deepspeed_take_every_layout_as_planned(tmp_path):
    drawn = [plan for plan in plans("deepspeed") if has_command(*plan)]
    assert len(drawn) > 150
    launches = [launch_of(*plan) for plan in drawn]
    spoilt = [{**launches[0], "words": launches[0]["words"][:2]}, {**launches[0], "devices": 1009}]
    *verdicts, bare, misfit = judged("deepspeed", launches + spoilt, tmp_path)
    assert "mismatch" in bare["refusal"]
    assert "train_batch_size" in misfit["refusal"]
    for (job, layout), verdict in zip(drawn, verdicts, strict=True):
        assert "refusal" not in verdict, f"{job.model.name}, {layout}: {verdict['refusal']}"
        assert verdict.pop("global_batch") == job.global_batch
        assert verdict.pop("grad_dtype") == ("fp32" if layout.grad_dtype == "fp32" else layout.dtype)
        assert verdict == {name: getattr(layout, name) for name in verdict}


def flavor_arguments(family, flavor):
    """Read from the source, since importing a model needs its kernels."""
    folder = Path(WHEELS, FLAGS_RELEASE, "torchtitan/models", family)
    found = {}
    for node in ast.walk(ast.parse((folder / "model/args.py").read_text())):
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Constant):
            found[node.target.id] = node.value.value
    for node in ast.walk(ast.parse((folder / "__init__.py").read_text())):
        for key, call in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            keywords = [
                each for each in ast.walk(call) if isinstance(each, ast.keyword) and key.value == flavor
            ]
            found |= {each.arg: each.value.value for each in keywords if isinstance(each.value, ast.Constant)}
    return found


@needs_torchtitan
@pytest.mark.parametrize("flavor", FLAVORS)
def test_each_flavor_is_the_model_in_torchtitans_code(flavor):
    theirs, model = flavor_arguments(*flavor.split()), flavor_model(flavor, 8192)
    found, embedding, experts = arithmetic_of(model), model.needs(Embedding), model.experts
    ours = {
        "dim": model.hidden,
        "n_layers": model.layers,
        "hidden_dim": model.mlp.ffn,
        "inter_dim": model.mlp.ffn,
    }
    ours |= {"n_heads": model.attention.heads, "n_kv_heads": model.attention.kv_heads}
    ours |= {
        "vocab_size": embedding.vocab,
        "enable_weight_tying": embedding.tied,
        "norm_eps": found.norm_epsilon,
    }
    ours |= {"rope_theta": found.rotary.base} | dict.fromkeys(
        ("rope_factor", "scaling_factor"), found.rotary.factor
    )
    if experts:
        ours |= {"num_experts": experts.count, "top_k": experts.active, "moe_inter_dim": experts.ffn}
        ours |= {"score_func": found.router.scores, "route_norm": found.router.renormalizes}
        ours |= {"route_scale": found.router.scale, "num_limited_groups": found.router.chosen_groups}
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 8
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
