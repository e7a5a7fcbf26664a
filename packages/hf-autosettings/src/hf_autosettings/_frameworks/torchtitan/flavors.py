"""The models that torchtitan 0.2.2 builds. They are in its code, and no flag changes them."""

from collections.abc import Iterator
from typing import Any

from hf_autosettings._model.arithmetic import Arithmetic, arithmetic_of
from hf_autosettings._model.hf_config import model_from_config
from hf_autosettings._model.load import built_in_configs
from hf_autosettings._model.model import Model


def _qwen(layers: int, hidden: int, heads: int, ffn: int, tied: bool = True) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {**sizes, "intermediate_size": ffn, "tie_word_embeddings": tied}


_DEEPSEEK = {"rms_norm_eps": 1e-5}
_UNSCALED_LEN = 4096  # Its DeepSeek scales the rotary embeddings only for longer sequences.
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": _UNSCALED_LEN}
# Each as a built-in model, and how it differs from that.
FLAVORS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3 8B": ("llama-3.1-8b", {}),
    "llama3 70B": ("llama-3.1-70b", {}),
    "llama3 405B": ("llama-3.1-405b", {}),
    "qwen3 0.6B": ("qwen3-8b", _qwen(28, 1024, 16, 3072)),
    "qwen3 1.7B": ("qwen3-8b", _qwen(28, 2048, 16, 6144)),
    "qwen3 4B": ("qwen3-8b", _qwen(36, 2560, 32, 9728)),
    "qwen3 8B": ("qwen3-8b", {}),
    "qwen3 14B": ("qwen3-8b", _qwen(40, 5120, 40, 17408, tied=False)),
    "qwen3 32B": ("qwen3-32b", {}),
    "qwen3 30B-A3B": ("qwen3-30b-a3b", {}),
    "qwen3 235B-A22B": ("qwen3-235b-a22b", {"rope_theta": 5_000_000}),
    "deepseek_v3 671B": (
        "deepseek-v3",
        _DEEPSEEK | {"rope_scaling": _YARN | {"mscale": 1, "mscale_all_dim": 1}},
    ),
    "gpt_oss 20b": ("gpt-oss-20b", {}),
    "gpt_oss 120b": ("gpt-oss-120b", {}),
}


def flavor_model(flavor: str, seq_len: int) -> Model:
    name, changes = FLAVORS[flavor]
    config = built_in_configs()[name] | changes
    if flavor.startswith("deepseek") and seq_len <= _UNSCALED_LEN:
        config["rope_scaling"] = None
    label = flavor.replace(" ", "-").lower() if "hidden_size" in changes else name
    return model_from_config(config, label, flavor)


def flavor_of(model: Model, seq_len: int) -> tuple[str | None, list[str]]:
    """The flavor with the model's sizes, and what the model has that this lacks."""
    for flavor, (name, changes) in FLAVORS.items():
        if (built_in_configs()[name] | changes)["hidden_size"] != model.hidden:
            continue
        if (theirs := flavor_model(flavor, seq_len)).stack == model.stack:
            if model.flags is not None:
                return flavor, [
                    "what a Megatron script's flags say of it, for which --model must give the config"
                ]
            ours, its = (dict(_figures(arithmetic_of(each))) for each in (model, theirs))
            differing = [
                f"{name} {ours[name]}, not {its.get(name)}" for name in ours if ours[name] != its.get(name)
            ]
            fix = f"a change to its {flavor} ({'; '.join(differing)}), so give a config with that flavor's values"
            return flavor, [*arithmetic_of(model).unread, *[fix] * bool(differing)]
    return None, [f"its sizes, which are those of none of its flavors ({', '.join(FLAVORS)})"]


def _figures(found: Arithmetic) -> Iterator[tuple[str, object]]:
    """Without the initialisation and the load balancing, which torchtitan does in its own way."""
    rotary, router = found.rotary, found.router
    for name, value in (*vars(found).items(), *(vars(router).items() if router else ())):
        if name not in (
            "rotary",
            "router",
            "unread",
            "is_checked",
            "init_std",
            "aux_loss",
            "aux_loss_per_sequence",
        ):
            yield name, value
    if rotary:
        yield "rope_theta", f"{rotary.base:.0f}"
        yield "partial_rotary_factor", rotary.share
        yield "rope_scaling", rotary.scaling_text
