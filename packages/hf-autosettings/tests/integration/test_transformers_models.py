"""Parameter counts against every causal model that transformers builds: right, or refused."""

import copy
import json
import random
from functools import cache

import pytest

from hf_autosettings import InputError, load_model
from hf_autosettings._model.arithmetic import arithmetic_of, checked_families
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.config import LAYER_COUNT
from hf_autosettings._model.families import family_of
from hf_autosettings._model.unread import mentions

transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# What a class's defaults lack before it can be built or run.
COMPLETED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}, "d_model": 2048},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "gemma3": {"mm_tokens_per_image": 49},
}
# These have vectors that no block counts: extra norms, a router's offsets, an activation's weights.
NEARLY = dict.fromkeys(
    [
        "afmoe",
        "apertus",
        "apertus1p5_text",
        "axk1",
        "beam",
        "bitnet",
        "diffllama",
        "ernie4_5_moe",
        "git",
        "gpt_neox_japanese",
        "laguna",
        "openai-gpt",
        "roberta-prelayernorm",
    ],
    2e-4,
) | {
    "roformer": 1e-3,
    "fuyu": 2e-3,
    "gemma3": 3e-3,
}  # A table of sines, a projection, and a head that is not run.
# Where transformers overrides a key that the model's authors' code follows, or builds what cannot run.
NOT_VARIED = {"mpt": {"expansion_ratio"}, "helium": {"head_dim", "hidden_size", "num_attention_heads"}}


@pytest.fixture(autouse=True)
def without_initialising(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "initialize_weights", lambda model: None)


def built(model_type, values, loader=transformers.AutoModelForCausalLM):
    """The config as it is saved, and its model's parameters. None if transformers takes no such config."""
    try:
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
        saved = json.loads(config.to_json_string())
        with torch.device("meta"):
            return saved, sum(weight.numel() for weight in loader.from_config(config).parameters())
    except Exception:  # noqa: BLE001 (Each class fails in its own way.)
        return None


@cache
def default_config(model_type):
    try:
        return json.loads(
            transformers.AutoConfig.for_model(model_type, **COMPLETED.get(model_type, {})).to_json_string()
        )
    except Exception:  # noqa: BLE001
        return None


def accepted(config):
    try:
        return config and load_model(config)
    except InputError:
        return None


def test_at_least_120_types_are_planned_and_none_by_a_guess():
    models = {name: model for name in TYPES if (model := accepted(default_config(name)))}
    assert len(models) >= 120
    guesses = ("is not known", "taken to change no size")
    assert not {
        name: m.assumptions for name, m in models.items() if any(w in str(m.assumptions) for w in guesses)
    }


@pytest.mark.parametrize("model_type", TYPES)
def test_a_default_config_is_counted_rightly_or_refused(model_type):
    if accepted(default_config(model_type)) and (found := built(model_type, COMPLETED.get(model_type, {}))):
        assert load_model(found[0]).parameters == pytest.approx(found[1], rel=NEARLY.get(model_type, 0))


def varied(config, chance):
    """A few layers, with a third of the switches flipped, sizes doubled or halved, and some keys left out."""
    depth = next((key for key in LAYER_COUNT if key in config), None)
    values, layers = {}, chance.randint(5, 8)
    for key, value in config.items():
        if depth and isinstance(value, list) and len(value) == config[depth]:
            if chance.random() < 1 / 2:
                values[key] = value[:layers]
            continue
        if key in ("model_type", "per_layer_config", "time_step_limit", "add_cross_attention"):
            continue
        if key in NOT_VARIED.get(config["model_type"], ()) or "token_id" in key or chance.random() > 1 / 3:
            values[key] = value
        elif isinstance(value, bool):
            if chance.random() < 2 / 3:
                values[key] = not value
        elif isinstance(value, int):
            values[key] = value // 2 if value % 2 == 0 < value and chance.random() < 1 / 2 else 2 * value or 2
    if depth and "attention_types" not in config:
        values[depth] = layers
    return values | {"pad_token_id": 0}


@pytest.mark.parametrize("model_type", [name for name in TYPES if family_of(name)])
def test_a_family_stays_right_when_its_keys_vary(model_type):
    """The config is the one that we wrote, so keys that it leaves out must have transformers' defaults."""
    config, chance = default_config(model_type), random.Random(model_type)
    if not accepted(config) or {"text_config", "vision_config"} & config.keys():
        return
    compared = 0
    for _ in range(200):
        values = varied(config, chance)
        if (model := accepted({"model_type": model_type, **values})) and (found := built(model_type, values)):
            for count in (model.parameters, load_model(found[0]).parameters):
                assert count == pytest.approx(found[1], rel=3e-3 if model_type == "roformer" else 1e-3), (
                    values
                )
            if (compared := compared + 1) == 3:
                return
    assert not built(model_type, COMPLETED.get(model_type, {})), "no variation could be compared"


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "tie_word_embeddings": True}),
        ("deepseek_v3", {"q_lora_rank": None, "first_k_dense_replace": 1}),
        ("qwen2_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [1, 5]}),
        ("gpt2", {"n_inner": 1000}),
        (
            "falcon",
            {
                "new_decoder_architecture": True,
                "hidden_size": 4096,
                "num_attention_heads": 64,
                "num_kv_heads": 8,
            },
        ),
        ("nemotron_h", {"hybrid_override_pattern": "ME*-ME", "moe_latent_size": 512, "mlp_bias": True}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
        ("bamba", {"attn_layer_indices": [1, 4]}),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
        ),
        ("hunyuan_v1_moe", {"head_dim": 128, "num_experts": 8, "moe_topk": [2] * 32}),
        ("glm_moe_dsa", {"index_topk_freq": 4}),
        ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ],
)
def test_shapes_that_no_doubling_reaches(model_type, changes):
    saved, count = built(model_type, changes)
    assert load_model(saved).parameters == count


def test_gemma_4_runs_its_experts_beside_its_mlp():
    experts = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 512}
    saved, count = built("gemma4_text", COMPLETED["gemma4_text"] | experts)
    assert load_model(saved).parameters == pytest.approx(count, rel=2e-4)


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma3_text", "cohere2", "olmo3", "exaone4", "afmoe"])
def test_windows_fall_where_transformers_lists_them_when_a_config_does_not(model_type):
    config = default_config(model_type)
    layers = load_model({**config, "layer_types": None}).stack.in_layers(Attention)
    assert [bool(each.window) for each in layers] == [
        name != "full_attention" for name in config["layer_types"]
    ]


@pytest.mark.parametrize(
    "model_type",
    ["llava", "llava_onevision", "mistral3", "paligemma", "qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "llama4"],
)
def test_a_vision_encoder_is_counted_with_its_language_model(model_type):
    saved, count = built(model_type, {}, transformers.AutoModelForImageTextToText)
    model = load_model(saved | {"architectures": ["ForConditionalGeneration"]})
    assert model.vision and model.parameters == pytest.approx(count, rel=1e-3)


@pytest.mark.parametrize("model_type", sorted(set(checked_families()) - {"kimi_k2"}))
def test_what_a_config_leaves_out_is_computed_as_transformers_does(model_type):
    config = transformers.AutoConfig.for_model(model_type, **COMPLETED.get(model_type, {}))
    whole = json.loads(config.to_json_string())
    telling = "act activation eps epsilon rope theta rotary dropout pdrop initializer aux group topk scaling multiplier"
    sizes = {
        key: value for key, value in whole.items() if key == "qk_rope_head_dim" or not mentions(key, telling)
    }
    found = arithmetic_of(load_model(whole))
    assert arithmetic_of(load_model(sizes)) == found
    assert not found.unread or model_type in ("gemma2", "gpt_neox", "granite", "granitemoe")
