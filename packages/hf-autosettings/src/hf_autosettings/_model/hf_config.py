"""Maps a Hugging Face `config.json` to a `Model`. The blocks read their own keys."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._input.errors import suggestion
from hf_autosettings._input.fields import Fields
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.blocks.embedding import read_ends
from hf_autosettings._model.blocks.mlp import is_gated
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._model.config import Config
from hf_autosettings._model.families import NESTED_DEFAULTS, Family, family_of, known_types
from hf_autosettings._model.layers import block_kinds, prediction_layer, read_layers
from hf_autosettings._model.model import Model
from hf_autosettings._model.stack import Stack
from hf_autosettings._model.unread import judge_unread, refuse_uncosted
from hf_autosettings._model.vision_config import read_vision

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "mtp_num_layers")
_TEXT_ALONE = "To plan the language model alone, pass a config that holds only its keys."


def model_from_config(values: Mapping[str, Any], name: str, source: object) -> Model:
    given = Fields(values, source)
    family = _family(given)
    outer = (family or Family()).translate(given)
    section = next((key for key in _TEXT_SECTIONS if outer.has(key)), None)
    model = _nested_model(outer, section, name) if section else _language_model(outer, family, name)
    assumptions = [*model.assumptions, *([family.note] if family and family.note else [])]
    if outer.has("vision_config"):
        if _builds_text_alone(outer):
            assumptions.append(
                "The vision encoder is left out, as 'architectures' names no class that has it."
            )
        else:
            vision, assumed = read_vision(outer, model.hidden, family is not None, _TEXT_ALONE)
            model, assumptions = model.with_vision(vision), assumptions + assumed
    assumptions += judge_unread(outer, family is not None, _costed(), _TEXT_ALONE if section else "")
    return replace(model, assumptions=tuple(dict.fromkeys(assumptions)), config=given.values)


def _family(given: Fields) -> Family | None:
    model_type = given.text("model_type", default="").lower()
    family = family_of(model_type)
    if family is None:
        refuse_uncosted(given, [model_type], _costed())
    elif family.refused:
        raise given.error(f"model_type {model_type!r} has {family.refused}, which cannot be costed.")
    for key in ("is_encoder_decoder", "add_cross_attention"):
        if given.flag(key, default=False):
            raise given.error(
                f"{key!r} means cross-attention layers, which cannot be costed. Plan a decoder."
            )
    return family


def _costed() -> list[str]:
    return [kind.costs for kind in block_kinds()]


def _builds_text_alone(outer: Fields) -> bool:
    """Some multimodal configs also serve transformers' class for the language model alone."""
    classes = outer.items("architectures", str)
    return outer.flag("serves_text_alone", default=False) and all("CausalLM" in each for each in classes)


def _nested_model(outer: Fields, section: str, name: str) -> Model:
    text = outer.section(section)
    text = text.with_defaults({"model_type": outer.text("text_model_type", default="")})
    defaults: dict[str, Any] = dict(NESTED_DEFAULTS.get(text.text("model_type", default=""), {}))
    if outer.has("tie_word_embeddings"):
        tied = defaults["tie_word_embeddings"] = outer.flag("tie_word_embeddings", default=False)
        # The wrapper holds the output layer. Older ones also tie it where only the language model says so.
        if (tied or outer.flag("wrapper_ties", default=False)) and not _builds_text_alone(outer):
            text = text.with_values({"tie_word_embeddings": tied})
    family = _family(text)
    keys = (family or Family()).translate(text.with_defaults(defaults))
    model = _language_model(keys, family, name)
    outer.accept(*keys.values, *keys.asked)  # Older wrappers repeat the language model's keys.
    assumed = judge_unread(keys, family is not None, _costed())
    return replace(model, assumptions=(*model.assumptions, *assumed))


def _language_model(keys: Fields, family: Family | None, name: str) -> Model:
    if family:
        keys = keys.with_defaults({"gated_mlp": True})  # Its activation does not tell, as a stranger's does.
    config = Config.of(keys)
    layers = read_layers(config)
    embedding, head = read_ends(config)
    stack = Stack.of((embedding,), layers, (head,))
    predicting = keys.integer(*_MTP_LAYERS, default=0, least=0)
    assumptions = tuple(_assumptions(config, stack, family is not None, predicting))
    mtp = prediction_layer(config, layers[-1], predicting > 0)
    return Model(name, config.hidden, stack, assumptions, mtp=mtp, keys=keys.values)


def _assumptions(config: Config, stack: Stack, known: bool, predicting: int) -> Iterator[str]:
    keys = config.keys
    if not known:
        model_type = keys.text("model_type", default="").lower()
        hint = suggestion(model_type, known_types(), cutoff=0.9)
        yield Caution(
            f"model_type {model_type!r} is not known, so the model is built from its keys alone: with "
            f"{'a gated' if is_gated(keys) else 'a plain'} MLP, and Llama's choices where no key says "
            f"otherwise. Compare the parameter count with yours.{hint}"
        )
    if predicting:
        yield f"Multi-token prediction layers are left out. To train them, pass --mtp-layers {predicting}."
    if keys.flag("single_blocks", default=False) and len(keys.items("layer_types", str)) > config.layers:
        yield f"Only the pattern's first {config.layers} layers are planned, as 'num_hidden_layers' says."
    if stack.find(SparseAttention):
        yield (
            "Sparse attention is costed with fused kernels. Megatron's reference holds every score: "
            "for that, pass --attention unfused."
        )
