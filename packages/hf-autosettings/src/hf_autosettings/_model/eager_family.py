"""How transformers builds a model's family, where that changes what is saved or where adapters go."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from hf_autosettings._input.files import DATA, read_object
from hf_autosettings._model.model import Model

_SPELT_OUT_ACTIVATIONS = ("gelu_new", "gelu_fast")  # Python formulas, each step of which saves a tensor.


@dataclass(frozen=True)
class EagerFamily:
    """The first seven are lists of `data/eager.json`."""

    checked: bool = False
    scales_in_fp32: bool = False  # A norm applies its weight before it rounds.
    joins_qkv: bool = False
    joins_gate_up: bool = False
    copies_output: bool = False  # Attention's output is transposed into a new tensor.
    routes_in_fp32: bool = False
    lacks_sdpa: bool = False  # Its attention is unfused unless the script asks for FlashAttention.
    activation_tensors: int = 1
    parallel_norms: bool = False  # Both of a layer's norms read one tensor.
    caps_scores: bool = False
    caps_logits: bool = False


@cache
def _lists() -> dict[str, Any]:
    lists = read_object(DATA / "eager.json", "list of families")
    return {name: types for name, types in lists.items() if name != "sources"}


def eager_family(model: Model) -> EagerFamily:
    keys = model.keys
    model_type = str(keys.get("model_type", "")).lower()
    activation = keys.get("hidden_act") or keys.get("activation_function")
    activation = activation or ("gelu_new" if model_type in ("gpt2", "phi") else "")
    return EagerFamily(
        **{name: model_type in types for name, types in _lists().items()},
        activation_tensors=4 if activation in _SPELT_OUT_ACTIVATIONS else 1,
        parallel_norms=bool(keys.get("use_parallel_residual", model_type == "gpt_neox")),
        caps_scores=bool(keys.get("attn_logit_softcapping", model_type == "gemma2")),
        caps_logits=bool(keys.get("final_logit_softcapping", model_type == "gemma2")),
    )
