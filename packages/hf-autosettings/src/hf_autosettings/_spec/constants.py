"""The cost model's fitted constants. The values here are textbook priors; a profile holds fitted ones."""

from dataclasses import dataclass, field, fields
from typing import Any

from hf_autosettings._input.fields import Fields

HARDWARE, SOFTWARE = "devices", "frameworks"


def _constant(
    prior: float,
    scope: str,
    spread: float,
    own: bool = False,
    most: float = 1e3,
    before: float | None = None,
    since: int = 2,
) -> Any:
    """`spread` is the prior's width in log space; `own` lets the shipped fit vary it by device or framework.

    `before` is the value that profiles older than version `since`, which lack the constant, were fitted under.
    """
    about = {"scope": scope, "spread": spread, "own": own, "most": most, "before": before, "since": since}
    return field(default=prior, metadata=about)


@dataclass(frozen=True)
class Constants:
    # Share of the data sheet's FLOP/s that a very large matmul, or flash attention, reaches.
    matmul_efficiency: float = _constant(0.85, HARDWARE, 0.1, own=True, most=1.0)
    attention_efficiency: float = _constant(0.55, HARDWARE, 0.25, own=True, most=1.0)
    # How fast a chip's clock falls under load, as its FLOP/s per watt outgrow an A100's (an exponent).
    # The prior is the cube law: power grows with the clock times the square of the voltage.
    power_throttling: float = _constant(0.33, HARDWARE, 0.5)
    # An fp8 matmul's efficiency against its own peak, relative to bf16. Above 1 where power is the limit.
    fp8_efficiency: float = _constant(0.9, HARDWARE, 0.2, own=True, most=1.3)
    fp4_efficiency: float = _constant(0.7, HARDWARE, 0.25, own=True, most=1.3)
    # Time of an fp8 matmul with a scale for each row or block, over one with a scale for each tensor.
    block_scaling_cost: float = _constant(1.1, HARDWARE, 0.1, before=1.0)
    # Tokens that each expert computes in vain, to fill its last tiles and waves.
    expert_padding: float = _constant(128, HARDWARE, 0.7, own=True, most=1e4, before=0.0)
    # Extra time of experts' matmuls, as a share, where a width is not in the whole tiles that tuned kernels need.
    ragged_expert_cost: float = _constant(0.15, HARDWARE, 0.8, before=0.0, since=3)
    # Share of the peak that the recurrences of Mamba and linear attention reach.
    scan_efficiency: float = _constant(0.15, HARDWARE, 0.5, most=1.0)
    # Share of a matmul's operand traffic that its arithmetic does not hide: what makes thin shapes slow.
    matmul_traffic_share: float = _constant(0.4, HARDWARE, 0.5, most=1.0)
    # Ramp-up and last partial wave of one kernel.
    kernel_tail_s: float = _constant(5e-6, HARDWARE, 0.7)
    # Collectives: share of the line rate, and time per ring step, inside a node and between nodes.
    link_efficiency: float = _constant(0.7, HARDWARE, 0.2)
    link_latency_s: float = _constant(3e-6, HARDWARE, 0.7)
    network_efficiency: float = _constant(0.7, HARDWARE, 0.3)
    network_latency_s: float = _constant(1e-5, HARDWARE, 0.7)
    # A ring's bandwidth out of a node grows with the adapters that it uses, by this exponent.
    adapter_scaling: float = _constant(0.85, HARDWARE, 0.25, most=1.0)
    # Devices with less of the network than this each are taken to share adapters of this speed.
    adapter_gbps: float = _constant(200, HARDWARE, 0.1, before=0.0, since=3)
    # Bandwidth lost, and waiting for the slowest device, for each doubling of the nodes involved.
    congestion: float = _constant(0.1, HARDWARE, 0.7)
    straggling: float = _constant(0.005, HARDWARE, 0.7)
    # The share of that loss which experts' tokens suffer. Unlike a ring, they do not all wait for one slow link.
    dispatch_congestion: float = _constant(0.3, HARDWARE, 0.8, most=1.0, before=1.0)

    # Host time to issue one kernel.
    launch_s: float = _constant(1.5e-5, SOFTWARE, 0.7, own=True)
    # What the device idles for each time a router's token counts go to the host.
    routing_stall_s: float = _constant(3e-4, SOFTWARE, 0.8, own=True, before=0.0)
    # Time of its matmuls over the usual. Libraries choose their kernels, and workspaces, differently.
    matmul_cost: float = _constant(1.0, SOFTWARE, 0.08, own=True, before=1.0)
    # Time of its flash attention kernel over FlashAttention 2's.
    attention_cost: float = _constant(1.0, SOFTWARE, 0.25, own=True)
    # Real memory traffic over the least possible: of elementwise work, and of unfused attention scores.
    elementwise_traffic: float = _constant(1.5, SOFTWARE, 0.4, own=True)
    score_traffic: float = _constant(1.0, SOFTWARE, 0.4, own=True)
    # What torch.compile leaves of the elementwise traffic, and what Megatron's legacy layers make of it.
    compiled_traffic: float = _constant(0.7, SOFTWARE, 0.3, most=1.0, before=1.0)
    legacy_traffic: float = _constant(1.2, SOFTWARE, 0.2, before=1.0)
    # Real traffic over the least possible for adding up weight gradients; below 1 where a matmul hides it.
    accumulation_traffic: float = _constant(0.6, SOFTWARE, 0.7, own=True)
    # Time of a layer's collectives, gradient sums, weight gathers and pipeline sends over the bare transfer's.
    layer_collective_cost: float = _constant(1.0, SOFTWARE, 0.3, own=True)
    gradient_sync_cost: float = _constant(1.0, SOFTWARE, 0.5, own=True)
    weight_gather_cost: float = _constant(1.0, SOFTWARE, 0.5, own=True)
    pipeline_send_cost: float = _constant(1.0, SOFTWARE, 0.8, own=True)
    # The same for sending tokens to experts: by the collective library, and by DeepEP's own kernels.
    dispatch_cost: float = _constant(1.0, SOFTWARE, 0.4, own=True, before=1.0)
    fused_dispatch_cost: float = _constant(1.2, SOFTWARE, 0.4)
    # Stall at each hand-over between stages. Where that blocks on the host, it counts once for each pipeline.
    handover_s: float = _constant(1e-4, SOFTWARE, 1.0, own=True)
    # What each further chunk of a stage costs for each micro-batch: its calls to send and receive, and their waits.
    chunk_s: float = _constant(5e-4, SOFTWARE, 0.8, own=True, before=0.0)
    # Share of overlapped traffic that still delays compute, which it competes with.
    overlap_loss: float = _constant(0.2, SOFTWARE, 0.5, most=1.0)
    # The same where a matmul is split to overlap its tensor-parallel collective, which slows both.
    tp_overlap_loss: float = _constant(0.45, SOFTWARE, 0.4, own=True, most=1.0, before=0.45)
    # Saved activations over those that the blocks list.
    activation_scale: float = _constant(1.0, SOFTWARE, 0.1, own=True)
    # Buffers that the collective library holds, outside the allocator, for each process group.
    communicator_gib: float = _constant(0.5, SOFTWARE, 0.8, own=True)
    # Memory lost to fragmentation, as a share of that which comes and goes during a step.
    allocator_headroom: float = _constant(0.12, SOFTWARE, 0.5, own=True)
    # Under a fine-tuning stack, in place of `attention_cost` and `elementwise_traffic`.
    stack_attention_cost: float = _constant(1.0, SOFTWARE, 0.25)
    stack_traffic: float = _constant(1.5, SOFTWARE, 0.4)
    # What is lost on top of `allocator_headroom` where a stack's FSDP allocates on several streams.
    stream_headroom: float = _constant(0.12, SOFTWARE, 0.5)


ABOUT = {constant.name: constant.metadata for constant in fields(Constants)}


def read_constants(section: Fields) -> dict[str, float]:
    return {
        name: section.number(name, zero_ok=ABOUT[name]["before"] == 0)
        for name in section.only(ABOUT, "constant").values
    }
