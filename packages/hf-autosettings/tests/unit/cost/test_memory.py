"""Each term of a stage's memory, worked out by hand on the toy cluster."""

import pytest
from pytest import approx

from cost_kit import HIDDEN, SEQ_LEN, Toy, busy, fixed
from hf_autosettings._cost.memory import memory_of
from hf_autosettings._model.blocks.embedding import Embedding

GIB = 2**30
BOUNDARY = 2 * SEQ_LEN * HIDDEN
STATE = ("weights", "gradients", "optimizer")


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (2, 4, 12)),
        ({"grad_dtype": "bf16"}, (2, 2, 12)),
        ({"dtype": "fp32", "grad_dtype": "bf16"}, (4, 4, 8)),
        ({"framework": {"weight_bytes": 4, "optimizer_bytes": 8}}, (4, 4, 8)),
    ],
)
def test_the_state_of_a_parameter(options, sizes):
    toy = Toy(fixed(parameters=100), **options)
    assert [toy.bytes(kind)[0] for kind in STATE] == [100 * size for size in sizes]


@pytest.mark.parametrize(
    ("zero", "fsdp", "sharded"),
    [(0, False, "000"), (1, False, "001"), (2, False, "011"), (2, True, "111"), (3, False, "111")],
)
def test_zero_shards_dense_and_expert_state_over_their_own_replicas(zero, fsdp, sharded):
    layer = fixed(parameters=800, expert_parameters=60)
    toy = Toy(layer, dp=4, cp=2, ep=4, zero=zero, framework={"fully_sharded": fsdp})
    counts = [800 / 8 + 60 / 2 if each == "1" else 860 for each in sharded]
    assert [toy.bytes(kind)[0] for kind in STATE] == approx([2 * counts[0], 4 * counts[1], 12 * counts[2]])


@pytest.mark.parametrize(
    ("tp", "dp", "ep", "expert_tp", "replicas"), [(4, 4, 2, 4, 2), (4, 2, 4, 2, 1), (4, 2, 8, 1, 1)]
)
def test_experts_are_split_less_where_ep_leaves_too_few_devices(tp, dp, ep, expert_tp, replicas):
    toy = Toy(fixed(expert_parameters=60), tp=tp, dp=dp, ep=ep, zero=1)
    assert (toy.load.shard.expert_tp, toy.bytes("optimizer")) == (expert_tp, [12 * 60 / replicas])


def test_the_ends_sit_on_the_end_stages_and_a_tied_table_counts_once_on_one_stage():
    ends = {"front": (Embedding(HIDDEN, 7, tied=True),), "back": fixed(parameters=7 * HIDDEN + 5)}
    layers = [fixed(parameters=100)] * 3
    assert Toy(*layers, **ends, pp=3).bytes("weights") == [2 * 7100, 200, 2 * 7105]
    assert Toy(*layers, **ends).bytes("weights") == [2 * 7305]


LAYER = fixed(saved_bytes=7e6, saved_score_bytes=2e6, scratch_bytes=1e6)


@pytest.mark.parametrize(
    ("options", "kept", "for_a_moment"),
    [
        ({}, 4 * 9e6, 1e6),
        ({"recompute": "selective"}, 4 * 7e6, 3e6),
        ({"recompute": "selective", "framework": {"selective_keeps": 0.3}}, 4 * 2.1e6, 3e6 + 4.9e6),
        ({"recompute": "full"}, 4 * BOUNDARY, 10e6),
        ({"recompute": "full", "recompute_layers": 3}, 3 * BOUNDARY + 9e6, 10e6),
    ],
)
def test_recompute_trades_what_all_layers_keep_for_what_one_needs_again(options, kept, for_a_moment):
    toy = Toy(*[LAYER] * 4, constants={"activation_scale": 1.1}, **options)
    assert toy.bytes("activations") + toy.bytes("buffers") == approx([1.1 * kept, for_a_moment])


def test_the_front_is_held_for_each_micro_batch_in_flight_and_the_loss_for_one():
    ends = {
        "front": fixed(saved_bytes=30, saved_score_bytes=20),
        "back": fixed(saved_bytes=7, saved_logit_bytes=900),
    }
    toy = Toy(*[fixed(saved_bytes=100)] * 3, **ends, pp=3, batches=8)
    assert toy.bytes("activations") == [3 * 150, 2 * 100, 107]
    assert toy.bytes("logits") == [0, 0, 900]


@pytest.mark.parametrize(("loss_scratch", "on_the_last"), [(50, 600), (700, 700)])
def test_a_layers_scratch_reuses_the_room_of_the_logits(loss_scratch, on_the_last):
    back = fixed(saved_logit_bytes=400, scratch_bytes=loss_scratch)
    toy = Toy(fixed(scratch_bytes=1000), fixed(scratch_bytes=10), back=back, pp=2)
    assert toy.bytes("buffers") == [1000, on_the_last]


def buffers(**options):
    layers = [fixed(parameters=70, expert_parameters=30, placeholder_bytes=9)] * 10
    return Toy(*layers, front=fixed(parameters=15), **options).bytes("buffers")[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dp": 2, "zero": 1}, 0),
        ({"framework": {"fused_accumulation": True}}, 9),
        (
            {"dtype": "fp8", "framework": {"fused_accumulation": True}},
            9 + 2 * 1000,
        ),  # Each weight, and its transpose.
        ({"dtype": "fp8", "zero": 2}, 2 * 1000),
        ({"dtype": "fp8", "zero": 3}, 0),
        ({"dp": 2, "zero": 2}, 2 * 215),  # Gradients of two layers and the embedding.
        ({"dp": 2, "zero": 3}, 2 * 2 * 215),  # And their weights.
        (
            {"dp": 2, "zero": 2, "framework": {"fully_sharded": True, "fused_accumulation": True}},
            9 + 2 * (1015 + 215),
        ),
        ({"dp": 2, "zero": 3, "pp": 2}, 2 * 2 * 515),  # A pipeline keeps the whole stage.
    ],
)
def test_weight_shaped_buffers(options, expected):
    assert buffers(**options) == expected


def test_no_more_is_gathered_than_the_model_has():
    assert Toy(fixed(parameters=70), dp=2, zero=3).bytes("buffers") == [2 * 2 * 70]


@pytest.mark.parametrize(
    ("layout", "groups"),
    [({}, 0), ({"tp": 2}, 1), ({"dp": 2}, 1), ({"pp": 2}, 2), ({"cp": 2}, 2), ({"dp": 2, "ep": 2}, 2)],
)
def test_a_layout_needs_its_peak_with_headroom_the_context_and_a_buffer_for_each_group(layout, groups):
    layers = [busy(1, parameters=GIB, saved_bytes=4 * GIB, scratch_bytes=GIB)] * layout.get("pp", 1)
    constants = {"allocator_headroom": 0.1, "communicator_gib": 0.3}
    needed_gib = 23 + 0.5 + 1.5 + 0.3 * groups
    for spare_gib in (0.01, -0.01):
        toy = Toy(*layers, constants=constants, device={"memory_gib": needed_gib + spare_gib}, **layout)
        estimates = toy.cost.estimate(toy.rows)
        assert [*estimates.allocated_gib, *estimates.needed_gib] == approx([23, needed_gib])
        assert estimates.fits == toy.cost.is_safe(toy.rows) == (spare_gib > 0)
    assert toy.bytes("headroom")[0] == approx(0.5 * GIB)
    assert memory_of(toy.load, toy.cost.constants).runtime_gib == approx([1.5 + 0.3 * groups])


def test_layouts_that_shard_differently_need_together_what_each_needs_alone():
    toys = [Toy(busy(1, parameters=GIB, expert_parameters=GIB), dp=4, zero=zero) for zero in (0, 1)]
    both = toys[0].cost.estimate(toys[0].rows.followed_by(toys[1].rows))
    assert both.allocated_gib == approx([2 * 18, 2 * (6 + 12 / 4)])
