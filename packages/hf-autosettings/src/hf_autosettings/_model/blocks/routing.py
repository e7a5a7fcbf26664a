"""What it costs to send tokens to their experts, run those, and bring the results back."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.work import Shard, Work, graphable, linear, offloadable
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.layout import ALLGATHER, DEEPEP, HYBRIDEP
from hf_autosettings._spec.rule import Rule

_TILE = 128


def expert_tp(layouts: Layouts) -> Amount:
    return np.where(layouts.etp > 0, layouts.etp, layouts.tp)


def routing_rules(count: int, ffn: int) -> Iterator[Rule]:
    yield Rule("ep", lambda x: count % x.ep == 0, f"ep must divide the {count} experts")
    yield Rule(
        "tp dp cp ep etp",
        lambda x: x.tp * x.dp * x.cp % (x.ep * expert_tp(x)) == 0,
        "ep must divide dp * cp; or, with etp, ep * etp must divide tp * dp * cp",
    )
    yield Rule(
        "tp etp",
        lambda x: ffn % expert_tp(x) == 0,
        f"etp, or else tp, must divide an expert's width of {ffn}",
    )


def router_work(shard: Shard, hidden: int, outputs: int) -> Work:
    """Scores, top-k, the balancing loss and the routing map. The router stays in 16 bits."""
    scores = linear(replace(shard, operand=shard.element), shard.resident_tokens, hidden, outputs)
    work = replace(scores, adapter_parameters=0.0) + Work(kernels=18.0, routings=1.0)
    return work + Work(graphed_kernels=graphable(shard, work.kernels, "moe_router"))


def routed_work(shard: Shard, expert: Mlp, count: int, active: int) -> Work:
    local, quantised = count / shard.ep, shard.operand < shard.element
    sent = shard.tokens / shard.tp * active * shard.expert_load
    routed = sent * shard.expert_tp  # Devices that split an expert all see its tokens.
    one = expert.feed_forward(shard, routed / local, expert.ffn / shard.expert_tp, "moe_act")
    experts = one.times(local)
    routed_bytes, inputs = shard.element * routed * expert.hidden, shard.operand * routed * expert.hidden
    # Tokens are sorted by device and then by expert, and back. DeepEP does the first as it sends, HybridEP both.
    sorts = np.select([shard.dispatcher == HYBRIDEP, shard.dispatcher == DEEPEP], [0.5, 1], 2)
    gathered = (
        (shard.dispatcher == ALLGATHER) * shard.element * shard.tokens / shard.tp * shard.ep * expert.hidden
    )
    sorted_bytes = (4 * sorts * routed_bytes + 4 * gathered) * (1 + shard.lacks("moe_permute"))
    # A grouped matmul adds no bias, so each expert's is scaled and added to its own tokens, which are then joined.
    biased = 8 * expert.bias
    is_ragged = (expert.hidden % _TILE > 0) | (expert.ffn / shard.expert_tp % _TILE > 0)
    return offloadable(shard, "expert_fc1", inputs) + replace(
        experts,
        parameters=0.0,
        expert_parameters=experts.parameters,
        padding_flops=experts.matmul_flops * local / routed,
        ragged_flops=experts.matmul_flops * is_ragged,
        streamed_bytes=experts.streamed_bytes + sorted_bytes + biased * routed_bytes,
        # Each expert has its two matmuls. In fp8, the tokens are padded and cast before each, and unpadded after.
        kernels=6 * sorts + 12 * quantised + local * (2 + 6 * shard.lacks("grouped_gemm") + 2 * expert.bias),
        # A grouped matmul issues its kernels from C++, at about half the host's usual cost.
        graphed_kernels=graphable(shard, 3 * sorts, "moe_preprocess") + local * ~shard.lacks("grouped_gemm"),
        saved_bytes=experts.saved_bytes + inputs,
        scratch_bytes=local * one.scratch_bytes + 2 * gathered,
        etp_bytes=(shard.expert_tp > 1) * routed_bytes,
        ep_bytes=2 * shard.element * sent * expert.hidden,
        redone=replace(experts.redone, kernels=one.redone.kernels) if isinstance(one.redone, Work) else 0.0,
    )
