"""What each training framework can run and how it holds memory, read from its `spec.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from hf_autosettings._input.errors import unknown_name
from hf_autosettings._input.files import DATA, read_object

FOLDERS = DATA.with_name("_frameworks")  # One for each framework.


@dataclass(frozen=True, eq=False)
class Framework:
    name: str
    sources: Sequence[str]

    # What it can run.
    dimensions: Sequence[str]  # Of tp, pp, cp, ep and vpp.
    zero: Sequence[int]
    recompute: Sequence[str]
    dimensions_on_request: Sequence[str] = ()  # Those of them that a search leaves at 1 unless pinned.
    pipeline_zero: Sequence[int] = (0, 1)
    zero_on_request: Sequence[int] = ()  # Runs, but through a mode that few use: searched only if pinned.
    schedules: Sequence[str] = ("1f1b", "interleaved-1f1b")  # A layout runs under the first that suits it.
    other_schedules: Sequence[str] = ()  # Run if a layout names them, which a search tries.
    schedules_on_request: Mapping[str, str] = field(
        default_factory=dict
    )  # Only if pinned; with what they need.
    # For each optional dimension that it has, the values or words that it takes. An empty list takes any.
    options: Mapping[str, Sequence[str]] = field(default_factory=dict)
    searched: Sequence[str] = ()  # The options, and `schedule`, that a search varies unasked.
    without_flags: Sequence[str] = ()  # The options that are costed, though no command can state them.
    # An overlap that is otherwise on, and the pins under which a search tries it off too.
    gives_way: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    recompute_layers: bool = False
    sequence_parallel: Sequence[int] = (0,)  # The choices under tensor parallelism.
    tp_overlap: bool = False
    dp_overlap: Sequence[int] = (1,)  # The first is the default.
    cp_modes: Sequence[str] = ("ring",)
    dtypes: Sequence[str] = ("bf16", "fp16")
    uneven_stages: bool = False
    split_by_cost: bool = False  # It places the layers itself, counting the output layer.
    ties_across_stages: bool = True
    negotiates_shapes: bool = False  # Stages block on the host to agree on each tensor before sending it.
    plain_only: bool = False  # It builds only plain attention, MLPs and experts.
    mixes_16_bit_dtypes: bool = True  # Gradients may be in bf16 beside fp16 weights, or the reverse.
    splits_biased_experts: bool = True  # Else experts with biases need tp 1, and none may be shared.

    # Bytes for each parameter in 16-bit training.
    weight_bytes: int = 2
    grad_dtype: str = "fp32"
    optimizer_bytes: int = 12
    fully_sharded: bool = False  # FSDP: from ZeRO-2, weights rest sharded and are gathered for use.
    fused_accumulation: bool = False  # Weight gradients are added in the matmul, beside a placeholder tensor.
    overlaps_input_gradient: bool = False  # Its tensor-parallel sum is sent without waiting for it.
    gathers_fp8: bool = False  # With one scale for each tensor, sharded weights are gathered in fp8.
    overlaps_ring: bool = True  # Context parallelism sends keys and values beside attention.
    gathers_each_tensor: bool = False  # ZeRO-1 gathers tensor by tensor, after the step.

    # Kernels.
    fused_norm: bool = True
    fused_activation: bool = False
    tuned_attention: bool = False
    keeps_gathered_input: bool = False  # Sequence parallelism saves a matmul's whole input.
    fused_softmax: bool = False  # Of unfused attention: scale, mask and softmax in one 16-bit kernel.
    gathers_logits: bool = False  # The loss sees the whole vocabulary on every tensor-parallel rank.
    applies_dropout: bool = True
    vocab_multiple: int = 1
    saved_logit_bytes: int = 4  # Of its unfused loss.
    scratch_logit_bytes: int = 8
    usual_loss: str | None = None  # The `fused_loss` that a search states.
    tabled_loss: str | None = None  # What a runs table means where it states none.
    usual_stack: str | None = None  # The `stack` that a search states.
    offloads_gradients: bool = False  # From ZeRO-2, they follow an offloaded optimiser to the host.
    # Selective recompute redoes attention, unless these say what share of the rest it redoes and keeps.
    selective_redoes: float = 0.0
    selective_keeps: float = 1.0

    default_for: Sequence[str] = ()  # Kinds of device.
    is_built_in: bool = False  # This package's trainer runs it, so trials need no command.
    behaves_like: str = ""  # Whose fitted constants it uses until it has its own.
    constants: Mapping[str, float] = field(default_factory=dict)


def framework_names() -> list[str]:
    return sorted(path.parent.name for path in FOLDERS.glob("*/spec.json"))


@cache
def load_framework(name: str) -> Framework:
    key = name.strip().lower()
    if key not in framework_names():
        raise unknown_name("framework", name, framework_names())
    return Framework(name=key, **read_object(FOLDERS / key / "spec.json", "framework file"))


@cache
def default_framework(kind: str) -> str:
    [name] = [name for name in framework_names() if kind in load_framework(name).default_for]
    return name
