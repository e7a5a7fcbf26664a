"""The built-in trainer on real gloo ranks: each dimension alone, and every pair."""

import itertools
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from hf_autosettings import InputError, Job, Layout, load_model, search
from hf_autosettings._search.explain import breakdown
from hf_autosettings._search.problem import Problem
from plan_kit import TINY

pytest.importorskip("torch", minversion="2.7")
pytest.importorskip("hf_spawn")

LLAMA = {**TINY, "hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
GPT = {"model_type": "gpt2", "n_layer": 3, "n_embd": 128, "n_head": 4, "n_positions": 32, "vocab_size": 256}
DIMENSIONS = {
    "dp": {"dp": 2},
    **{f"zero{stage}": {"dp": 2, "zero": stage} for stage in (1, 2, 3)},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "micro_batch": {"micro_batch": 2},
    "recompute": {"recompute": "full"},
}
OPTIONS = {name: (LLAMA, options) for name, options in DIMENSIONS.items()}
for (one, first), (other, second) in itertools.combinations(DIMENSIONS.items(), 2):
    if not first.keys() & second.keys():
        OPTIONS[f"{one}+{other}"] = (LLAMA, first | second)
OPTIONS["some layers recomputed"] = (LLAMA, {"recompute": "full", "recompute_layers": 1})
OPTIONS["uneven stages"] = (LLAMA, {"pp": 2, "first_stage_layers": 3, "last_stage_layers": 1})
OPTIONS["gpt2 tied, tp+zero3"] = (GPT, {"tp": 2, "dp": 2, "zero": 3})
OPTIONS["gemma3"] = ({**LLAMA, "model_type": "gemma3_text", "head_dim": 32}, {"dp": 2})
MIXTRAL = {
    **LLAMA,
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
QWEN = {
    **MIXTRAL,
    "model_type": "qwen2_moe",
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 192,
    "mlp_only_layers": [0],
}
LATENT = {**MIXTRAL, "moe_latent_size": 64, "mlp_bias": True}
OPTIONS["experts, zero3"] = (MIXTRAL, {"dp": 2, "zero": 3})
for name in ("dp", "zero1", "zero2", "zero3"):
    OPTIONS[f"ep+{name}"] = (MIXTRAL, DIMENSIONS[name] | {"dp": 4, "ep": 2})
OPTIONS["ep+recompute"] = (MIXTRAL, {"dp": 2, "ep": 2, "recompute": "full", "micro_batch": 2})
OPTIONS["ep+pp+zero3"] = (MIXTRAL, {"dp": 2, "ep": 2, "pp": 2, "zero": 3})
OPTIONS["ep, a shared expert and a dense stage"] = (QWEN, {"dp": 2, "ep": 2, "pp": 2})
OPTIONS["ep, latent experts with biases"] = (LATENT, {"dp": 2, "ep": 2})
OPTIONS["ep, uneven routing"] = (MIXTRAL, {"dp": 4, "ep": 4, "routing_imbalance": 1.75})
OPTIONS["ep, a rank without tokens"] = (MIXTRAL, {"dp": 2, "ep": 2, "routing_imbalance": 2.0})
CASES = {
    name: (config, Layout(**options, dtype="fp32", fused_norm=False, dp_overlap=False))
    for name, (config, options) in OPTIONS.items()
}


def devices(layout):
    return layout.tp * layout.pp * layout.dp


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    """One job runs all the cases with that many ranks."""
    ranks, folder, results = request.param, tmp_path_factory.mktemp("ranks"), {}
    cases = {
        name: (config, asdict(layout)) for name, (config, layout) in CASES.items() if devices(layout) == ranks
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    launch = ["--standalone", f"--nproc-per-node={ranks}", "--preload=torch,hf_autosettings._trainer.train"]
    script = Path(__file__).parents[1] / "trainer_ranks.py"
    subprocess.run([sys.executable, "-m", "hf_spawn", *launch, script, folder], check=True)
    for path in folder.glob("rank-*.json"):
        for name, result in json.loads(path.read_text()).items():
            results.setdefault(name, []).append(result)
    return results


BY_RANKS = sorted((devices(layout), name) for name, (_, layout) in CASES.items())
each_case = pytest.mark.parametrize(("measured", "name"), BY_RANKS, indirect=["measured"], scope="module")


@each_case
def test_loss_and_gradients_match_one_process(measured, name):
    assert len(measured[name]) == devices(CASES[name][1])
    for rank in measured[name]:
        assert rank["loss"] == pytest.approx(rank["wanted_loss"], rel=1e-5)
        assert rank["gradient_error"] < 1e-3


@each_case
def test_predicted_memory_is_within_three_percent_of_the_trainers(measured, name):
    config, layout = CASES[name]
    stages = breakdown(
        Problem.of(Job(config, device="cpu", devices=devices(layout), global_batch=8, seq_len=32)), layout
    )[1]
    for rank in measured[name]:
        predicted = {kind: size * 2**30 for kind, size in stages[rank["stage"]].memory_gib.items()}
        predicted["activations"] += predicted["logits"]
        kinds = ("weights", "gradients", "optimizer", *["activations"] * rank["is_busiest"])
        assert rank["is_busiest"] or rank["activations"] < predicted["activations"]
        assert {kind: predicted[kind] for kind in kinds} == pytest.approx(
            {kind: rank[kind] for kind in kinds}, rel=0.03
        )


ONE_RANK_OF_MANY = """
import json, resource, sys, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from hf_autosettings import Layout, load_model
from hf_autosettings._trainer.data_parallel import local
from hf_autosettings._trainer.train import Trainer

resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))  # A whole stage fails here, and spares the machine.
torch.set_num_threads(1)
dist.init_process_group("fake", rank=1000, world_size=1024, store=FakeStore())
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
trainer = Trainer(load_model("llama-3.1-70b"), Layout(tp=8, dp=128, zero=3), 1024, 8192, torch.device("cpu"))
print(json.dumps([sum(local(each).nbytes for each in trainer.decoder.parameters()), peak() - before]))
"""


def test_a_rank_of_llama_70b_never_holds_much_more_than_its_shard():
    built = subprocess.run([sys.executable, "-c", ONE_RANK_OF_MANY], check=True, stdout=subprocess.PIPE)
    shard, growth = json.loads(built.stdout)
    assert shard == pytest.approx(2 * load_model("llama-3.1-70b").parameters / 1024, rel=0.01)
    assert growth < 2 * shard


@pytest.mark.parametrize("config", [QWEN, LATENT], ids=["shared", "latent"])
def test_a_mixture_equals_a_sum_over_each_tokens_experts(config):
    import torch

    from hf_autosettings._trainer.feed_forward import Mixture

    torch.manual_seed(0)
    mixture = Mixture(load_model(config).experts, None).double()
    mixture.unbalance(2, 1.5)
    x = torch.randn(2, 5, 128, dtype=torch.float64, requires_grad=True)

    def plainly(token, chosen):
        scores, narrow = mixture.router(token).softmax(0), mixture.narrow(token)
        routed = mixture.widen(sum(scores[each] * mixture.experts[str(each)](narrow) for each in chosen))
        return routed + (
            mixture.shared_gate(token).sigmoid() * mixture.shared(token) if mixture.shared else 0
        )

    wanted = torch.stack(list(map(plainly, x.flatten(0, 1), mixture.choose(2, 5, x.device).tolist())))
    got, wanted = (
        [output, *torch.autograd.grad(output.square().sum(), [x, *mixture.parameters()])]
        for output in (mixture(x).flatten(0, 1), wanted)
    )
    torch.testing.assert_close(got, wanted)


def test_attention_that_the_trainer_would_build_smaller_is_refused():
    job = Job({**MIXTRAL, "attn_output_gate": True}, device="cpu", devices=1, global_batch=8, seq_len=32)
    with pytest.raises(InputError, match="gated attention"):
        search(job)
