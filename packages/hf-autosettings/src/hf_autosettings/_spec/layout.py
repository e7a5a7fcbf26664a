"""A layout. Each field is the one declaration of a dimension: pins, flags, tables and the search follow from it."""

from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import or_
from typing import Any

from hf_autosettings._input.errors import unknown_name
from hf_autosettings._spec.dimension import Dimension, Scope, choice, dimension
from hf_autosettings._spec.pipeline_layout import tidy_chunks
from hf_autosettings._spec.values import Count, LayersOrModules, Ratio, Text, Words

MAX_DEVICES = 1_048_576

_inside_layers = partial(dimension, scopes=(Scope.MESH, Scope.LAYER), identifies=True)
_across_layers = partial(dimension, scopes=(Scope.MESH,), always_named=True)
_of_the_step = partial(dimension, scopes=(Scope.STEP,))
_option = partial(dimension, is_option=True)
_setting = partial(dimension, is_option=True, kept=True)  # It may change the training result.

# Megatron's names for the parts of a layer. `per-op` is torchtitan's policy, and `mlp_act` MindSpeed's option.
RECOMPUTED = Words(
    "core_attn", "mla_up_proj", "layernorm", "mlp_act", "mlp", "moe_act", "moe", "shared_experts", "per-op"
)
OFFLOADED = LayersOrModules(
    Words("attn", "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act")
)
GRAPHED = Words(
    *("attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess", "on", "full_iteration"),
    empty="none",
    aliases={"0": "none", "1": "on", "full": "on"},
)
UNFUSED = Words(
    *("grad_accumulation", "glu", "rope", "softmax", "moe_permute", "grouped_gemm"),
    *("ring_update", "ring_overlap", "param_gather_overlap"),
)
# The bytes for each logit that a loss saves, and that it needs for a moment. Unfused, the framework decides.
LOSSES = {"none": None, "ce": (4, 2), "ce-in-place": (2, 0), "chunked": (2, 2), "linear-ce": (0, 0)}
TARGETS = Words("q", "k", "v", "o", "gate", "up", "down", "head")
OPTIONS = Words(
    *("pure-bf16", "autocast", "kbit-prepare", "fp32-weights", "fp32-adapters", "16-bit-experts"),
    *("offload-params", "offload-activations", "optimizer-in-backward", "device-map"),
    *("train-embeddings", "frozen-vision", "lora-dropout"),
    *("fused-lora", "fused-rope", "fused-glu", "flash-attention-3"),
)
# Bytes for each weight, with the scales. NF4 has an fp32 scale for 64 weights, or an 8-bit one with an fp32 scale
# for 256 of those (arXiv:2305.14314). GPTQ usually has a 16-bit scale and a zero point for 128.
QUANTISED_BYTES = {
    "none": 0.0,
    "nf4": 0.5 + 4 / 64,
    "nf4-dq": 0.5 + (1 + 4 / 256) / 64,
    "gptq4": 0.5 + 2.5 / 128,
    "gptq8": 1 + 3 / 128,
    "int8": 1.0,
}
BITSANDBYTES_OPTIMIZERS = ("adamw-paged", "adamw-8bit", "adamw-8bit-paged")
TUNING = ("stack", "lora_targets", "quantization", "lengths", "options", "sync_each_batch")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a job is spread over its devices. `tp * pp * cp * dp` is their number."""

    tp: int = _inside_layers(
        1, always_named=True, heading="tp", help="devices that split each layer's tensors"
    )
    pp: int = _across_layers(1, identifies=True, heading="pp", help="pipeline stages")
    dp: int = _across_layers(1, heading="dp", help="data-parallel replicas")
    cp: int = _inside_layers(1, heading="cp", help="devices that split each sequence")
    ep: int = _inside_layers(1, heading="ep", help="devices that share out the experts")
    vpp: int = _of_the_step(1, heading="vpp", help="interleaved chunks of each stage")
    zero: int = _of_the_step(
        0,
        Count(0, 3),
        identifies=True,
        always_named=True,
        heading="zero",
        help="shard the optimiser (1), gradients too (2), weights too (3)",
    )
    micro_batch: int = dimension(
        1, identifies=True, always_named=True, heading="mb", help="sequences in one forward pass"
    )
    sequence_parallel: bool = dimension(
        False, tags={True: "SP"}, help="split the norms' activations under tp"
    )
    recompute: str = choice(
        "none",
        "none",
        "selective",
        "full",
        always_named=True,
        heading="recompute",
        help="activations that the backward pass computes again",
    )
    recompute_layers: int | None = _of_the_step(
        None, help="with full recompute: only this many of each chunk"
    )
    first_stage_layers: int | None = _of_the_step(
        None, help="layers on the first stage"
    )  # None leaves it to the framework.
    last_stage_layers: int | None = _of_the_step(None, help="layers on the last stage")
    attention: str = choice("flash", "flash", "unfused", kept=True, help="the attention kernel")
    fused_norm: bool = dimension(True, kept=True, help="one kernel for each norm")
    dtype: str = choice(
        *("bf16", "bf16", "fp16", "fp8", "fp32", "fp4"),
        identifies=True,
        kept=True,
        tags={word: word for word in ("fp4", "fp8", "fp16")},
        help="precision of the matmuls",
    )
    grad_dtype: str = choice(
        "fp32", "bf16", "fp16", "fp32", kept=True, help="precision in which gradients are summed"
    )
    tp_overlap: bool = dimension(False, tags={True: "TP overlap"}, help="hide tp's traffic behind matmuls")
    dp_overlap: bool = _of_the_step(True, help="hide the gradients' traffic behind the backward pass")
    cp_mode: str = choice(
        "ring",
        "ring",
        "all_to_all",
        tags={"all_to_all": "all-to-all"},
        help="how cp exchanges keys and values",
    )

    # The pipeline. From here on, they are OPTIONAL.
    schedule: str | None = _of_the_step(
        None,
        Text(lambda name: name.lower().replace("_", "-")),
        help="the pipeline's, such as 1f1b, zb-v or dualpipev",
    )
    pipeline_layout: str | None = _option(
        None, Text(tidy_chunks), scopes=(Scope.STEP,), help="each chunk's layers, in Megatron's notation"
    )

    # Experts.
    etp: int | None = _option(
        None, scopes=(Scope.MESH, Scope.LAYER), help="devices that split each expert (default: tp)"
    )
    moe_dispatcher: str = choice(
        "alltoall",
        "alltoall",
        "allgather",
        "deepep",
        "hybridep",
        is_option=True,
        help="how tokens reach their experts",
    )
    ep_overlap: bool = _option(
        False, tags={True: "EP overlap"}, help="hide the experts' traffic behind another micro-batch"
    )
    balanced_routing: bool = dimension(False, kept=True, help="force even routing, as benchmarks do")
    routing_imbalance: float = dimension(
        1.0, Ratio(1, 1024), kept=True, help="the busiest device's tokens over the mean"
    )
    token_drop: bool = _setting(False, help="cut and pad each expert to a capacity")
    capacity_factor: float = _setting(
        1.0, Ratio(0.01, 64), help="with token_drop: that capacity over an even share"
    )

    # Memory.
    recompute_modules: str | None = _option(None, RECOMPUTED, help="with selective recompute: which modules")
    offload_layers: int | str = _option(0, OFFLOADED, help="activations that wait on the host")
    offload_optimizer: bool = _option(
        False, scopes=(Scope.STEP,), help="keep the optimiser's state on the host"
    )
    reuse_fp32_param: bool = _option(
        False, scopes=(Scope.STEP,), help="hold each weight inside its fp32 copy"
    )
    zero_group: int | None = _option(None, scopes=(Scope.MESH,), help="replicas that share one sharded copy")

    # Kernels and numerics.
    cuda_graphs: str = _option("none", GRAPHED, help="modules that run as CUDA graphs, or on")
    compile: bool = _setting(False, help="use torch.compile")
    kernels_off: str | None = _setting(None, UNFUSED, help="fused kernels that the job does without")
    layers_impl: str = choice(
        "mcore", "mcore", "legacy", kept=True, is_option=True, help="MindSpeed's layer classes"
    )
    fp8_recipe: str | None = choice(
        *(None, "delayed", "current", "tensorwise", "rowwise", "blockwise", "mxfp8", "nvfp4"),
        kept=True,
        is_option=True,
        help="how fp8 or fp4 is scaled",
    )
    fp8_weights: bool = _setting(False, scopes=(Scope.STEP,), help="hold and gather the weights in fp8")
    fused_loss: str | None = choice(
        None, *LOSSES, kept=True, is_option=True, help="the cross-entropy kernel (Megatron's default: ce)"
    )

    # What is trained.
    optimizer: str = choice(
        *("adam", "adam", "adamw", "adam-bf16-moments", "muon", "sgd"),
        *BITSANDBYTES_OPTIMIZERS,
        kept=True,
        is_option=True,
        help="which decides the state for each weight",
    )
    mtp_layers: int = _setting(0, Count(0, 64), help="layers of multi-token prediction to train")
    lora_rank: int | None = _setting(None, help="train only adapters of this rank")
    mean_document_len: int | None = dimension(
        None, kept=True, help="of packed documents, at whose ends attention stops"
    )

    # Fine-tuning.
    stack: str | None = choice(
        *(None, "hf-trainer", "hf-loop", "trl", "llama-factory", "axolotl", "ms-swift", "xtuner"),
        *("fsdp_qlora", "litgpt", "torchtune", "megatron-swift", "mindspeed-llm"),
        kept=True,
        is_option=True,
        help="the program that trains (under fsdp and deepspeed, a search takes hf-trainer)",
    )
    lora_targets: str | None = _setting(
        None, TARGETS, help="the matmuls that get adapters (default: all of the layers')"
    )
    quantization: str = choice(
        "none", *QUANTISED_BYTES, kept=True, is_option=True, help="of the frozen weights"
    )
    lengths: str = choice(
        *("fixed", "fixed", "packed", "packed-documents", "varied"),
        kept=True,
        help="of the sequences; where they vary, seq_len is the longest",
    )
    options: str | None = _setting(None, OPTIONS, help="of a fine-tuning stack, such as autocast")
    sync_each_batch: bool = _option(
        False, scopes=(Scope.STEP,), help="under a stack's FSDP: shard each micro-batch's gradients at once"
    )

    def __post_init__(self) -> None:
        for name, about in DIMENSIONS.items():
            object.__setattr__(
                self, name, about.values.decode(about.values.encode(name, getattr(self, name)))
            )

    def __str__(self) -> str:
        """The counts and options that are not at their defaults, and the dimensions that are always named."""
        return " ".join(
            f"{name}={value!r}" if " " in str(value) else f"{name}={value}"
            for name, about in DIMENSIONS.items()
            for value in [getattr(self, name)]
            if about.always_named or ((type(value) is int or name in OPTIONAL) and value != about.default)
        )


DIMENSIONS: dict[str, Dimension] = {field.name: field.metadata["dimension"] for field in fields(Layout)}
LAYOUT_COLUMNS = tuple(DIMENSIONS)
OPTIONAL = LAYOUT_COLUMNS[LAYOUT_COLUMNS.index("schedule") :]


def columns_in(scope: Scope) -> list[str]:
    return [name for name, about in DIMENSIONS.items() if scope in about.scopes]


def encode(name: str, value: object) -> int:
    """A layout value, or its text, as the integer that its column holds."""
    if name not in DIMENSIONS:
        raise unknown_name("layout dimension", name, LAYOUT_COLUMNS)
    return DIMENSIONS[name].values.encode(name, value)


def decode(name: str, code: int) -> Any:
    return DIMENSIONS[name].values.decode(code)


def kept_choices(layout: Layout) -> dict[str, Any]:
    """Pins that hold a search to this layout's numerics and kernels."""
    return {name: getattr(layout, name) for name, about in DIMENSIONS.items() if about.kept}


NONE, SELECTIVE, FULL = (encode("recompute", word) for word in ("none", "selective", "full"))
FP4, FP8, FP32 = (encode("dtype", word) for word in ("fp4", "fp8", "fp32"))
FLASH = encode("attention", "flash")
GRAD_FP32 = encode("grad_dtype", "fp32")
ALL_TO_ALL = encode("cp_mode", "all_to_all")
ALLGATHER, DEEPEP, HYBRIDEP = (encode("moe_dispatcher", word) for word in ("allgather", "deepep", "hybridep"))


def is_any(name: str, column: Any, *values: object) -> Any:
    """Whether each row of a dimension's column holds one of these values."""
    return reduce(or_, (column == encode(name, value) for value in values))


def options_of(layout: Layout) -> dict[str, Any]:
    """The optional dimensions that are not at their defaults."""
    values = {name: getattr(layout, name) for name in OPTIONAL}
    return {name: value for name, value in values.items() if value != DIMENSIONS[name].default}
