"""Reads Megatron's arguments, by their names in its namespace, as a model, a batch and a layout."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hf_autosettings._errors import InputError
from hf_autosettings._fields import Fields
from hf_autosettings._flags.arithmetic import evaluate
from hf_autosettings._flags.megatron import SHARDING
from hf_autosettings._flags.shell_words import unknowns_in
from hf_autosettings._layout import Layout
from hf_autosettings._model.hf_config import model_from_config
from hf_autosettings._model.sizes import MAX_LAYERS, Model

_GPT2_VOCAB = 50257
_MINDSPEED_ONLY = (
    "use_ascend_mc2",
    "use_mc2",
    "use_fused_rmsnorm",
    "use_fused_swiglu",
    "context_parallel_algo",
)


@dataclass(frozen=True)
class Setup:
    """What a launch script, a log or a namespace describes."""

    model: Model
    global_batch: int
    seq_len: int
    devices: int
    devices_per_node: int | None
    framework: str | None  # mindspeed, where its flags show it.
    layout: Layout
    notes: tuple[str, ...] = ()


class Arguments(Fields):
    """Reading a value that the script leaves unresolved, or lacks, names the way to set it."""

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        flag = keys[0].replace("_", "-")
        if default is None and not self.has(*keys):
            raise self.error(f"it does not give --{flag}. Set it with --set {flag}=VALUE.")
        key, value = super()._find(keys, default)
        if isinstance(value, str) and (missing := unknowns_in(value)):
            variable = re.match(r"\$(\w+)", missing[0])
            raise self.error(
                f"--{flag} depends on {' and '.join(missing)}, which is not known without running the script. "
                f"Set it with --set {variable[1] if variable else flag}=VALUE."
            )
        return key, value

    def raw(self, key: str, default: object) -> Any:
        return self._find((key,), default)[1]


def setup_from(
    values: Mapping[str, Any], source: object, devices: int | None = None, model: Model | None = None
) -> Setup:
    args = Arguments(values, source)
    model = model or _model(args)
    per_node = args.integer("nproc_per_node") if isinstance(args.values.get("nproc_per_node"), int) else None
    world = args.values.get("world_size")
    if not isinstance(world, int) and not devices:
        if not args.has("nproc_per_node"):
            raise args.error("it does not say how many devices it runs on. Give --devices.")
        world = args.integer("nproc_per_node") * args.integer("nnodes", default=1)
    elif not isinstance(world, int):
        nodes = args.values.get("nnodes", 1)
        world = per_node * nodes if per_node and isinstance(nodes, int) else devices
    world = Fields({"world_size": world}, source).integer("world_size")
    layout = _layout(args, model, world)
    return Setup(
        model,
        global_batch=args.integer("global_batch_size", default=layout.dp * layout.micro_batch),
        seq_len=args.integer("seq_length", "encoder_seq_length"),
        devices=world,
        devices_per_node=per_node if per_node and world > per_node else None,
        framework="mindspeed" if any(args.values.get(name) for name in _MINDSPEED_ONLY) else None,
        layout=layout,
    )


def _model(args: Arguments) -> Model:
    layers = args.integer("num_layers", "encoder_num_layers", most=MAX_LAYERS)
    hidden, heads = args.integer("hidden_size"), args.integer("num_attention_heads")
    gated = args.flag("swiglu", default=False) or args.flag("geglu", default=False)
    biased = args.flag("add_bias_linear", default=not args.flag("disable_bias_linear", default=False))
    ffn = args.integer("ffn_hidden_size", default=max(hidden * 8 // 3 // 64 * 64, 1) if gated else 4 * hidden)
    learned = (
        args.text("position_embedding_type", default="learned_absolute") == "learned_absolute"
        and not args.flag("use_rotary_position_embeddings", default=False)
        and not args.flag("no_position_embedding", default=False)
    )
    grouped = args.flag("group_query_attention", default=False)
    gpt2_tokens = args.values.get("tokenizer_type") == "GPT2BPETokenizer" or args.has("merge_file")
    config: dict[str, Any] = {
        "model_type": "megatron",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": args.integer("num_query_groups", default=1) if grouped else heads,
        "head_dim": args.integer("kv_channels", default=max(hidden // heads, 1)),
        "vocab_size": args.integer(
            "vocab_size", "padded_vocab_size", default=_GPT2_VOCAB if gpt2_tokens else None
        ),
        "tie_word_embeddings": not args.flag("untie_embeddings_and_output_weights", default=False),
        "attention_bias": biased,
        "mlp_bias": biased,
        "qkv_bias": biased or args.flag("add_qkv_bias", default=False),
        "gated_mlp": gated,
        "layer_norm": args.text("normalization", default="LayerNorm").lower() == "layernorm",
        "n_positions": args.integer("max_position_embeddings", "seq_length") if learned else 0,
        "attention_dropout": args.number("attention_dropout", default=0.1, zero_ok=True),
    }
    if args.has("hybrid_override_pattern") and "M" in args.text("hybrid_override_pattern"):
        config["hybrid_override_pattern"] = True  # So that it is refused by name.
    if args.flag("multi_latent_attention", "multi_head_latent_attention", default=False):
        config |= {
            "q_lora_rank": args.integer("q_lora_rank", default=0, least=0),
            "kv_lora_rank": args.integer("kv_lora_rank", default=32),
            "qk_nope_head_dim": args.integer("qk_head_dim", "qk_nope_head_dim", default=128),
            "qk_rope_head_dim": args.integer("qk_pos_emb_head_dim", "qk_rope_head_dim", default=64, least=0),
            "v_head_dim": args.integer("v_head_dim", default=128),
        }
    else:
        config["qk_norm"] = args.flag("qk_layernorm", default=False)
    if window := re.search(r"\d+", str(args.raw("window_size", ""))):
        windowed = _per_layer(
            args, "window_attn_skip_freq", layers, lambda layer, period: (layer + 1) % period > 0
        )
        config["sliding_window"] = int(window[0]) + 1
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windowed]
    if count := args.integer("num_experts", default=0, least=0):
        sparse = _per_layer(args, "moe_layer_freq", layers, lambda layer, period: layer % period == 0)
        expert_ffn = args.integer("moe_ffn_hidden_size", "moe_intermediate_size", default=ffn)
        shared = expert_ffn * args.integer("n_shared_experts", default=0, least=0)
        config |= {
            "num_experts": count,
            "num_experts_per_tok": args.integer("moe_router_topk", default=2),
            "moe_intermediate_size": expert_ffn,
            "mlp_only_layers": [layer for layer in range(layers) if not sparse[layer]],
            "first_k_dense_replace": args.integer("first_k_dense_replace", default=0, least=0),
            "shared_expert_intermediate_size": args.integer(
                "moe_shared_expert_intermediate_size", default=shared, least=0
            ),
            "shared_expert_gate": args.flag("moe_shared_expert_gate", default=False),
        }
    return model_from_config(config, "your model", f"the model of {args.source}")


def _per_layer(args: Arguments, key: str, layers: int, by_period: Callable[[int, int], bool]) -> list[bool]:
    """From a period, or a list expression such as [0]*3+[1]*58. Absent means every layer."""
    if not args.has(key):
        return [True] * layers
    text = str(args.raw(key, None))
    try:
        value = evaluate(text, int)
    except ValueError:
        value = []
    if isinstance(value, int) and value > 0:
        return [by_period(layer, value) for layer in range(layers)]
    if not isinstance(value, list) or len(value) != layers:
        raise args.error(
            f"--{key.replace('_', '-')} must be a period, or list all {layers} layers, not {text!r:.60}."
        )
    return [bool(each) for each in value]


def _layout(args: Arguments, model: Model, devices: int) -> Layout:
    tp, pp, cp = (
        args.integer(f"{name}_size", default=1)
        for name in ("tensor_model_parallel", "pipeline_model_parallel", "context_parallel")
    )
    if devices % (tp * pp * cp):
        raise args.error(
            f"its tp * pp * cp ({tp * pp * cp}) does not divide {devices} devices. Check --devices."
        )
    selective = args.flag("recompute_activations", default=False)
    recompute = "selective" if selective else args.text("recompute_granularity", default="none")
    by_block = recompute == "full" and args.text("recompute_method", default="uniform") == "block"
    zero = int(args.flag("use_distributed_optimizer", default=False))
    if args.flag("use_megatron_fsdp", "use_custom_fsdp", default=False):
        strategy = args.text("data_parallel_sharding_strategy", default="")
        zero = next((stage for stage, name in SHARDING.items() if name == strategy), zero)
    fp16 = args.flag("fp16", default=False)
    wide = (
        args.flag("accumulate_allreduce_grads_in_fp32", default=False)
        if fp16
        else not args.flag("grad_reduce_in_bf16", default=False)
    )
    ascend = any(args.values.get(name) for name in _MINDSPEED_ONLY)
    own_kernels = ascend or args.text("transformer_impl", default="") == "local"
    unfused = "unfused" in str(args.raw("attention_backend", "")) or (
        own_kernels and not args.flag("use_flash_attn", default=False)
    )
    exchange = str(args.raw("cp_comm_type", "")) + args.text(
        "context_parallel_algo", default="ulysses" if ascend else ""
    )
    sequence_parallel = tp > 1 and args.flag("sequence_parallel", default=False)
    try:
        layout = Layout(
            tp=tp,
            pp=pp,
            cp=cp,
            dp=devices // (tp * pp * cp),
            ep=args.integer("expert_model_parallel_size", default=1),
            zero=3 if args.flag("use_torch_fsdp2", default=False) else zero,
            micro_batch=args.integer("micro_batch_size"),
            sequence_parallel=sequence_parallel,
            recompute=recompute,
            recompute_layers=args.integer("recompute_num_layers", default=1) if by_block else None,
            attention="unfused" if unfused else "flash",
            fused_norm=not ascend or model.layer_norm or args.flag("use_fused_rmsnorm", default=False),
            dtype="fp8" if args.has("fp8", "fp8_format") else "fp16" if fp16 else "bf16",
            grad_dtype="fp32" if wide else "fp16" if fp16 else "bf16",
            tp_overlap=sequence_parallel
            and any(
                args.flag(name, default=False) for name in ("tp_comm_overlap", "use_ascend_mc2", "use_mc2")
            ),
            dp_overlap=args.flag("overlap_grad_reduce", default=False),
            cp_mode="all_to_all" if cp > 1 and ("a2a" in exchange or "ulysses" in exchange) else "ring",
        )
    except InputError as error:
        raise error if str(args.source) in str(error) else args.error(str(error)) from None
    return _with_stages(args, layout, model.layers) if pp > 1 else layout


def _with_stages(args: Arguments, layout: Layout, layers: int) -> Layout:
    first, last = (
        args.integer(f"decoder_{end}_pipeline_num_layers", default=0, least=0) for end in ("first", "last")
    )
    if sizes := [int(size) for size in re.findall(r"\d{1,9}", str(args.raw("num_layer_list", "")))]:
        first, last = sizes[0], sizes[-1]
    embedding, loss = (
        args.flag(f"account_for_{end}_in_pipeline_split", default=False) for end in ("embedding", "loss")
    )
    stage = (layers + embedding + loss) // layout.pp
    if embedding or loss:
        first, last = stage - embedding, stage - loss
    vpp = args.integer(
        "virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank", default=1
    )
    if args.has("num_layers_per_virtual_pipeline_stage"):
        vpp = max(stage // args.integer("num_layers_per_virtual_pipeline_stage"), 1)
    if args.has("pipeline_model_parallel_layout"):
        raise args.error(
            "--pipeline-model-parallel-layout cannot be costed. State the first and last stages' layers instead."
        )
    return replace(layout, vpp=vpp, first_stage_layers=first, last_stage_layers=last)
