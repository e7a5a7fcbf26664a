"""Writes a model as Megatron-LM's flags."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from hf_autosettings._frameworks.megatron import hybrid
from hf_autosettings._frameworks.megatron.setting_flags import mlp_of
from hf_autosettings._frameworks.megatron.vocabulary import usual_padding
from hf_autosettings._frameworks.words import Flags
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding, Head
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.linear_attention import GatedDeltaNet, full_attention_period
from hf_autosettings._model.blocks.mamba import Mamba
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._model.blocks.vision import Vision
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job

_KNOWN_BLOCKS = (Embedding, Residuals, Attention, LatentAttention, Mlp, Experts, Head, Vision)
_NEWER_BLOCKS = (GatedDeltaNet, SparseAttention)


def model_flags(job: Job, tp: int) -> Flags:
    model = job.model
    experts = expert_flags(model, layer_patterns(model, ()), "moe-shared-expert-gate")
    return dense_flags(job, tp, _windows(model)) | experts | _newer_parts(model) | batch_flags(job)


def dense_flags(job: Job, tp: int, windows: Flags, takes_biases: bool = True) -> Flags:
    model = job.model
    attention, mlp, embedding = model.stack.find(Attention), mlp_of(model), model.needs(Embedding)
    # One flag gives biases to attention and to the MLP. Experts that lack them must not get them, or lose tp.
    all_biased = bool(mlp and mlp.bias) or bool(attention and attention.out_bias and not model.experts)
    all_biased &= takes_biases
    unlearned = "rope" if attention and attention.rotary else "none"
    return {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": mlp.ffn if mlp else None,
        **(_attention(model, attention) if attention else _without_attention(model)),
        **windows,
        "vocab-size": embedding.vocab,
        "padded-vocab-size": usual_padding(embedding.vocab, tp),  # Else the tokenizer decides.
        "max-position-embeddings": max(embedding.positions, job.seq_len),
        "position-embedding-type": "learned_absolute" if embedding.positions else unlearned,
        "normalization": "LayerNorm" if model.needs(Residuals).norm.layer_norm else "RMSNorm",
        "untie-embeddings-and-output-weights": not embedding.tied,
        "disable-bias-linear": not all_biased,
        "add-qkv-bias": bool(attention and attention.qkv_bias and not all_biased),
    }


def expert_flags(model: Model, places: Flags, gate: str) -> Flags:
    if not (experts := model.experts):
        return {}
    return {
        "num-experts": experts.count,
        "moe-router-topk": experts.active,
        "moe-ffn-hidden-size": experts.ffn,
        **places,
        "moe-shared-expert-intermediate-size": experts.shared_ffn or None,
        gate: experts.shared_gate,
    }


def batch_flags(job: Job) -> Flags:
    return {"seq-length": job.seq_len, "global-batch-size": job.global_batch}


def layer_patterns(model: Model, empty_slots: Sequence[int]) -> Flags:
    """The flags that count the layers that do nothing too."""
    return {"moe-layer-freq": _pattern(model.stack.in_layers(Experts), empty_slots)}


def dense_first(model: Model, empty_slots: Sequence[int]) -> Flags:
    """MindSpeed-LLM takes a list in --moe-layer-freq, and then gives every layer experts."""
    slots = [slot for slot in range(model.layers + len(empty_slots)) if slot not in empty_slots]
    dense = model.stack.in_layers(Experts).count(None)
    return {"first-k-dense-replace": slots[dense - 1] + 1, "moe-layer-freq": 1} if dense else {}


def _without_attention(model: Model) -> Flags:
    """Megatron asks for heads all the same, and that tp divides them. It always divides the width."""
    return {"num-attention-heads": model.hidden}


def _attention(model: Model, attention: Attention) -> Flags:
    latent, grouped = model.stack.find(LatentAttention), attention.kv_heads < attention.heads
    flags: Flags = {
        "num-attention-heads": attention.heads,
        "group-query-attention": grouped,
        "num-query-groups": attention.kv_heads if grouped else None,
        "kv-channels": None if latent else attention.head_dim,
        "qk-layernorm": attention.qk_norm != "none" or latent is not None,
    }
    if latent:
        flags |= {
            "multi-latent-attention": True,
            "q-lora-rank": latent.query_rank or None,
            "kv-lora-rank": latent.kv_rank,
            "qk-head-dim": attention.head_dim - latent.rope_dim,
            "qk-pos-emb-head-dim": latent.rope_dim,
            "v-head-dim": latent.value_dim,
        }
    return flags


def _windows(model: Model) -> Flags:
    windows = [each.window if each else 0 for each in model.stack.in_layers(Attention)]
    if not any(windows):
        return {}
    return {"window-size": f"{max(windows) - 1},0", "window-attn-skip-freq": _pattern(windows, ())}


def _newer_parts(model: Model) -> Flags:
    attention = model.stack.find(Attention)
    flags: Flags = {
        "softmax-type": "learnable" if attention and attention.sinks else None,
        "attention-output-gate": _gates_each_channel(model),
        "moe-latent-size": (model.experts and model.experts.latent) or None,
    }
    if linear := model.stack.find(GatedDeltaNet):
        flags |= {
            "experimental-attention-variant": "gated_delta_net",
            # With a list and MTP, Megatron's count of FLOPs fails after the first step.
            "linear-attention-freq": full_attention_period(model.stack)
            or _pattern(model.stack.in_layers(GatedDeltaNet), ()),
            "linear-num-key-heads": linear.key_heads,
            "linear-num-value-heads": linear.value_heads,
            "linear-key-head-dim": linear.key_dim,
            "linear-value-head-dim": linear.value_dim,
            "linear-conv-kernel-dim": linear.taps,
        }
    elif sparse := model.stack.find(SparseAttention):
        flags |= {
            "experimental-attention-variant": "dsa",
            "dsa-indexer-n-heads": sparse.index_heads,
            "dsa-indexer-head-dim": sparse.index_dim,
            "dsa-indexer-topk": sparse.picked,
            "no-rope-fusion": True,  # Megatron refuses it with the indexer.
        }
    if hybrid.is_hybrid(model):
        mamba = model.needs(Mamba)
        flags |= {
            "spec": hybrid.SPEC,
            "mamba-num-heads": mamba.heads,
            "mamba-head-dim": mamba.head_dim,
            "mamba-state-dim": mamba.state,
            "mamba-num-groups": mamba.groups,
        }
    return flags


def _gates_each_channel(model: Model) -> bool:
    attention = model.stack.find(Attention)
    return attention is not None and type(attention) is Attention and attention.gate == attention.value_dim


def _pattern(layers: Sequence[object], empty_slots: Sequence[int]) -> str | None:
    """Megatron's list expression, such as ([0]*3+[1]*58), or None if it holds for every layer."""
    slots = list(layers)
    for slot in empty_slots:
        slots.insert(slot, None)
    runs = "+".join(f"[{int(value)}]*{len(list(run))}" for value, run in groupby(slots, bool))
    return None if all(layers) else f"({runs})"


def inexpressible(model: Model, older: bool = False) -> list[str]:
    """The parts of a model that no flag states exactly. `older` is for the releases that others patch."""
    residuals, embedding, head = model.needs(Residuals), model.needs(Embedding), model.needs(Head)
    blocks, mlp, experts = list(model.stack.blocks()), mlp_of(model), model.experts
    sparse = list(map(bool, model.stack.in_layers(Experts)))
    attentions = [block for block in blocks if isinstance(block, Attention)]
    is_hybrid, mamba = hybrid.is_hybrid(model) and not older, model.stack.find(Mamba)
    known = (*_KNOWN_BLOCKS, *(() if older else _NEWER_BLOCKS), *[Mamba] * is_hybrid)
    shapes = {replace(each, window=0) if isinstance(each, Attention) else each for each in blocks}
    kinds = [type(each) for each in shapes if not isinstance(each, Residuals)]

    def some(has: Callable[[Attention], object]) -> bool:
        return any(map(has, attentions))

    parts = {
        "norms after each block": residuals.sandwich,
        "one norm for attention and the MLP": residuals.shared_norm,
        "layers of a single block": len(residuals.around) == 1 and not is_hybrid,
        "query and key norms across all heads": some(lambda each: each.qk_norm == "all"),
        "query and key norms without weights": some(
            lambda each: each.qk_norm != "none" and not each.qk_norm_weight
        ),
        "LayerNorm without a bias": residuals.norm.layer_norm and not residuals.norm.bias,
        "norms without weights": not residuals.norm.weight,
        "biases on only some matmuls": (mlp and some(lambda each: each.out_bias != mlp.bias))
        or (experts and experts.dense.bias and experts.unbiased),
        "biases beside experts, other than on queries, keys and values": older
        and experts
        and (experts.dense.bias or some(lambda each: each.out_bias)),
        "a bias on only one of the router and the experts": experts
        and experts.router_bias != (experts.dense.bias and not older)
        and model.flags is None,
        "dense layers after the first with experts": older and sparse != sorted(sparse),
        "experts in a latent space": older and experts and experts.latent,
        "attention sinks": older and some(lambda each: each.sinks),
        "gates on attention": some(lambda each: each.gate) and (older or not _gates_each_channel(model)),
        "latent attention whose queries have no rank, and so no norm": not older
        and model.flags is None
        and some(lambda each: isinstance(each, LatentAttention) and not each.query_rank),
        "attention in both directions": some(lambda each: not each.causal),
        "values that are the keys": some(lambda each: each.values_are_keys),
        "values of another width than the keys": some(
            lambda each: each.value_dim != each.head_dim and not isinstance(each, LatentAttention)
        ),
        "windows of several sizes": len({each.window for each in attentions} - {0}) > 1,
        "windows on only some layers": older
        and some(lambda each: each.window)
        and not all(each and each.window for each in model.stack.in_layers(Attention)),
        "positions that are neither learned nor rotary": not (embedding.positions or is_hybrid)
        and model.flags is None
        and some(lambda each: not each.rotary),
        "a norm or token types in the embedding": embedding.norm or embedding.token_types,
        "an output layer with a bias, a transform or its own vocabulary": head.bias
        or head.transform
        or head.vocab != embedding.vocab,
        "Mamba's convolution or biases": is_hybrid
        and mamba
        and (mamba.taps, mamba.conv_bias, mamba.bias) != (4, True, False),
        "blocks that differ from layer to layer": len(kinds) > len(set(kinds)),
        "a vision encoder": model.vision,
        **{f"{type(each).__name__} layers": type(each) not in known for each in blocks},
    }
    return [part for part, present in parts.items() if present]
