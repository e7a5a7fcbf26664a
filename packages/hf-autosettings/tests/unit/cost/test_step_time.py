"""Each term of a step outside its layers, worked out by hand on the toy cluster."""

import pytest
from pytest import approx

from cost_kit import ADAPTER, COPY, HIDDEN, LINK, SEQ_LEN, Toy, busy, fixed
from hf_autosettings._cost.step_time import times_by_cause
from hf_autosettings._model.blocks.embedding import Embedding

BOUNDARY = 2 * SEQ_LEN * HIDDEN


def test_the_step_is_the_sum_of_its_causes():
    layer = busy(0.03, parameters=1e9, tp_bytes=1e9, kernels=500)
    constants = {"straggling": 0.1, "launch_s": 1e-4}
    toy = Toy(
        *[layer] * 4,
        front=busy(0.1),
        back=busy(0.2),
        tp=2,
        pp=2,
        dp=4,
        batches=5,
        recompute="full",
        constants=constants,
    )
    total_s = sum(times_by_cause(toy.load, toy.step).values()).item()
    assert toy.cost.estimate(toy.rows).step_time_s == approx([total_s])


def test_the_bubble_is_one_micro_batch_through_the_other_stages():
    toy = Toy(*[busy(3)] * 6, front=busy(1), back=busy(2), pp=3, batches=5, recompute="full")
    assert toy.seconds("matmul") == approx(5 * (6 + 2))
    assert toy.seconds("bubble") == approx((1 + 6 + 2) + (6 + 2))
    assert Toy(*[busy(3)] * 3, pp=2, batches=2).seconds("bubble") == approx(3)


@pytest.mark.parametrize(("dp", "doublings"), [(2, 0), (4, 0), (32, 3)])
def test_stragglers_cost_a_share_for_each_doubling_of_the_nodes(dp, doublings):
    toy = Toy(busy(2), dp=dp, batches=5, constants={"straggling": 0.01})
    assert toy.seconds("stragglers") == approx(10 * 0.01 * doublings)


HOPS = {"pipeline_send_cost": 1.5, "handover_s": 1e-5, "overlap_loss": 0.2}


@pytest.mark.parametrize(("dp", "speed"), [(1, LINK), (2, ADAPTER)])
def test_every_micro_batch_hops_on_and_back_and_so_does_the_ramp(dp, speed):
    toy = Toy(*[busy(1)] * 4, pp=4, dp=dp, batches=6, constants=HOPS)
    assert toy.seconds("pp_traffic") == approx(2 * (6 + 3) * (1.5 * BOUNDARY / speed + 1e-5))
    assert Toy(busy(1), dp=dp, constants=HOPS).seconds("pp_traffic") == 0


def test_a_hop_carries_one_devices_share_of_the_micro_batch():
    layout = {"micro_batch": 3, "tp": 2, "cp": 4, "sequence_parallel": True, "dtype": "fp32"}
    toy = Toy(*[busy(1)] * 2, pp=2, **layout)
    assert toy.seconds("pp_traffic") == approx(2 * 2 * (3 * 2 * BOUNDARY / 8) / ADAPTER)


def test_interleaving_overlaps_its_more_frequent_hops():
    toy = Toy(*[busy(1)] * 6, pp=2, vpp=3, batches=6, constants=HOPS)
    assert toy.seconds("pp_traffic") == approx(2 * (6 * (3 * 0.2 + 0.5) + 1) * (1.5 * BOUNDARY / LINK + 1e-5))


@pytest.mark.parametrize(("tp", "dp", "stalls", "speed"), [(1, 2, 1, LINK), (2, 2, 4, ADAPTER)])
def test_stages_that_agree_on_shapes_stall_once_for_each_pipeline(tp, dp, stalls, speed):
    toy = Toy(*[busy(1)] * 2, tp=tp, dp=dp, pp=2, constants=HOPS, framework={"negotiates_shapes": True})
    assert toy.seconds("pp_traffic") == approx(2 * 2 * (1.5 * BOUNDARY / speed + stalls * 1e-5))


def test_the_end_stages_add_up_a_tied_embeddings_gradient():
    toy = Toy(*[busy(1)] * 2, front=(Embedding(HIDDEN, 5000, tied=True),), pp=2)
    assert toy.seconds("pp_traffic") == approx((2 * 2 * BOUNDARY + 4 * 5000 * HIDDEN) / LINK)


# Three layers of a billion parameters on four replicas in one node: four buckets, with the embedding's.
SYNC = {"gradient_sync_cost": 1.2, "weight_gather_cost": 1.1, "link_latency_s": 1e-3, "overlap_loss": 0.2}
SCATTER_S, SCATTER_16_BIT_S = (1.2 * (0.75 * 3e9 * size / LINK + 4 * 3e-3) for size in (4, 2))
GATHER_S = 1.1 * (0.75 * 3e9 * 2 / LINK + 4 * 3e-3)


def dp_seconds(micro_batch_s=0, pp=1, vpp=1, **rest):
    layers = [busy(micro_batch_s / 3, parameters=1e9)] * 3 * pp
    return Toy(*layers, dp=4, pp=pp, vpp=vpp, batches=6, constants=SYNC, **rest).seconds("dp_traffic")


@pytest.mark.parametrize(
    ("zero", "fsdp", "expected_s"),
    [
        (0, False, 2 * SCATTER_S),  # An all-reduce.
        (1, False, SCATTER_S + GATHER_S),
        (2, False, 6 * SCATTER_S + GATHER_S),  # Gradients, for each micro-batch.
        (3, False, 6 * (SCATTER_S + 2 * GATHER_S)),  # And weights, for each pass.
        (2, True, 6 * (SCATTER_16_BIT_S + GATHER_S)),
    ],
)
def test_each_stage_of_zero_sends_what_its_paper_says(zero, fsdp, expected_s):
    assert dp_seconds(zero=zero, framework={"fully_sharded": fsdp}) == approx(expected_s)


def test_a_pipeline_exchanges_once_a_step_at_any_stage_of_zero():
    assert dp_seconds(zero=3, pp=2) == approx(SCATTER_S + GATHER_S)


def test_fp32_weights_are_gathered_whole():
    assert dp_seconds(zero=1, dtype="fp32") == approx(SCATTER_S * (1 + 1.1 / 1.2))


def test_gathering_tensor_by_tensor_pays_six_latencies_a_layer_and_hides_nothing():
    gather_s = GATHER_S + 1.1 * 5 * 4 * 3e-3
    seconds = dp_seconds(100, zero=1, framework={"gathers_each_tensor": True})
    assert seconds == approx((1 - 0.8 * 0.75) * SCATTER_S + gather_s)


def test_overlap_hides_all_but_the_last_bucket_or_as_much_as_one_micro_batch_covers():
    bare_s = SCATTER_S + GATHER_S
    assert dp_seconds(100, zero=1, dp_overlap=False) == approx(bare_s)
    assert dp_seconds(100, zero=1) == approx((1 - 0.8 * 0.75) * bare_s)
    assert dp_seconds(0.03, zero=1) == approx(bare_s - 0.8 * 0.03)
    assert dp_seconds(0.03, zero=0) == approx(2 * SCATTER_S - 0.8 * 0.02)  # Only the backward pass.
    assert dp_seconds(0.03, zero=1, pp=2, vpp=3) == approx(bare_s - 0.8 * 0.03 * 2 * (2 / 3))


@pytest.mark.parametrize(("kind", "left"), [("gpu", 1 - 0.8 * 0.75), ("cpu", 1)])
def test_sharded_gradients_always_overlap_on_an_accelerator(kind, left):
    seconds = dp_seconds(100, zero=2, dp_overlap=False, device={"kind": kind})
    assert seconds == approx(left * (6 * SCATTER_S + GATHER_S))


def test_experts_are_exchanged_among_their_own_fewer_replicas():
    toy = Toy(fixed(parameters=1e9, expert_parameters=5e9), tp=2, dp=2, cp=2, ep=2)
    dense_s = 0.75 * 4e9 / (2 * ADAPTER)  # Four replicas, two to a node.
    experts_s = 0.5 * 20e9 / ADAPTER  # Two, a node apart.
    assert toy.seconds("dp_traffic") == approx(2 * (dense_s + experts_s))


@pytest.mark.parametrize(("zero", "updated", "zeroed"), [(0, 12, 12), (1, 4, 12), (2, 4, 4)])
def test_the_optimiser_streams_its_share_of_the_state(zero, updated, zeroed):
    """Of 8 billion dense parameters a quarter is one replica's, and of 4 billion expert ones, half."""
    toy = Toy(
        fixed(parameters=8e9, expert_parameters=4e9),
        dp=4,
        ep=2,
        zero=zero,
        constants={"elementwise_traffic": 1.5},
    )
    each = 2 * 12 + 3 * 4 + 2  # Adam's state in and out, three passes over the gradient, and the weight.
    assert toy.seconds("optimizer") == approx(1.5 * 1e9 * (updated * each + zeroed * 4) / COPY)
