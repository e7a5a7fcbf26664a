"""Judges the keys of a config that no block has read: harmless, worth a note, or a reason to refuse."""

import re
from collections.abc import Iterable

from hf_autosettings._input.fields import Fields
from hf_autosettings._model.families import UNCOSTED

# Each is a whole word, or a run of words, anywhere in a key.
_HARMLESS = """
token_id token_ids token_index token_idx tokenizer tokens_per_second bos eos pad unk sep
rope rotary mrope theta alibi yarn ntk logn max_position max_positions position_embeddings n_positions n_ctx
seq_len seq_length sequence_length max_length context_length
dtype bf16 fp16 fp32 fp8 float32 precision quantization quant compression_config bits
init initializer rescale std seed eps epsilon dropout pdrop layerdrop drop_path
use_cache kv_cache flash impl implementation backend kernels fused fusion checkpointing pretraining_tp ep_size tp_plan pp_plan
name version architectures model_type auto_map label2id id2label num_labels problem_type task summary classifier
license description comment note notes author url path unsloth torchscript
return output_attentions output_hidden_states output_scores output_past router_logits logits_to_keep
generation temperature top_p typical_p sample beams beam penalty min_length new_tokens early_stopping
no_repeat_ngram_size words_ids suppress_tokens invalid_values chunk_size_feed_forward use_bfloat16 is_decoder
loss aux jitter topk_group topk_method n_group norm_topk_prob scoring_func score_function renormalize
scale scaling scalar softcapping softcap clip clamp limit mup act activation time_step
"""
_HARMLESS_ALONE = {"top_k", "prefix", "pruned_heads", "max_window_layers", "sliding_window_pattern"}
# Vectors and orders of operations: they move no count by a hundredth.
_SLIGHT = "bias norm layernorm rmsnorm ln residual sink sinks softmax"
_SIZES = "size dim dims width rank layer layers head heads expert experts ffn mlp ratio expansion blocks"
_PARTS = f"{_SIZES} attn attention moe pattern embedding conv"


def mentions(key: str, words: str) -> bool:
    padded = f"_{re.sub(r'[^a-z0-9]', '_', key)}_"
    return any(f"_{word}_" in padded for word in words.split())


def _is_harmless(key: str, value: object) -> bool:
    if key.startswith("_") or key in _HARMLESS_ALONE:
        return True
    if isinstance(value, float) and not mentions(key, "ratio expansion ffn mlp intermediate") and value % 1:
        return True  # A fraction counts nothing, unless it is a share of a width.
    return mentions(key, _HARMLESS) or (isinstance(value, float) and not mentions(key, _SIZES))


def _may_shape(key: str, value: object) -> bool:
    if mentions(key, _SLIGHT) and not mentions(key, "rank size dim"):
        return False
    return mentions(key, _PARTS) or not isinstance(value, str)


def refuse_uncosted(keys: Fields, words: Iterable[str], costed: Iterable[str] = ()) -> None:
    for word in words:
        for layers, marks in UNCOSTED.items():
            if layers not in costed and any(mark in word for mark in marks):
                raise keys.error(
                    f"this model has {layers} layers ({word!r}) of a kind that cannot be costed. "
                    "docs/reference/models.md lists the kinds that can."
                )


def judge_unread(keys: Fields, known: bool, costed: Iterable[str] = (), fix: str = "") -> list[str]:
    """What to assume. A `known` family's code reads no other keys, unless the config brings its own code."""
    doubtful = {key: value for key, value in keys.unread().items() if value and not _is_harmless(key, value)}
    refuse_uncosted(keys, doubtful, costed)
    shaping = [key for key, value in doubtful.items() if _may_shape(key, value)]
    if known:
        shaping = [key for key in shaping if keys.has("auto_map") and mentions(key, _SIZES)]
    if shaping:
        raise keys.error(
            f"{_listed(shaping)} may shape the network, and cannot be costed. "
            + (fix or "Remove a key from a copy of the config if you know that it changes no size.")
        )
    named = [key for key, value in doubtful.items() if _may_shape(key, value) or mentions(key, _SLIGHT)]
    return [f"The config's {_listed(named)} is taken to change no size."] if named else []


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:12]) + (" and more" if names[12:] else "")
