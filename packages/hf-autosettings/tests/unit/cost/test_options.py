"""What each optional dimension costs, worked out by hand on the toy cluster."""

from dataclasses import replace

import pytest
from pytest import approx

from cost_kit import ADAPTER, COPY, FRAMEWORK, HIDDEN, LINK, PEAK, Toy, busy, fixed
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.routing import routed_work, router_work
from hf_autosettings._model.work import Shard, Work
from hf_autosettings._spec.layout import encode

GB, HOST = 1e9, 20e9
STATE = ("weights", "gradients", "optimizer")


@pytest.mark.parametrize(
    ("options", "speed"),
    [
        ({"dtype": "fp4"}, 5 * 0.6),
        ({"dtype": "fp8", "fp8_recipe": "current"}, 3),
        ({"dtype": "fp8", "fp8_recipe": "mxfp8"}, 3 / 1.2),
        ({"dtype": "fp8", "device": {"fp8_tflops": 0}}, 1),
        ({"dtype": "fp4", "device": {"fp4_tflops": 0}}, 1),
        ({"lora_rank": 8}, 3 / 2),
    ],
)
def test_the_speed_of_matmuls(options, speed):
    constants = {"fp4_efficiency": 0.6, "block_scaling_cost": 1.2}
    toy = Toy(busy(1, parameters=1), constants=constants, **{"device": {"fp4_tflops": 500}, **options})
    assert toy.seconds("matmul") == approx(1 / speed)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"dtype": "fp4", "fp8_recipe": "nvfp4"}, (0.5, 6)),
        ({"dtype": "fp8"}, (1, 4)),
        ({"dtype": "fp8", "fp8_recipe": "current"}, (1, 6)),
    ],
)
def test_the_bytes_of_a_quantised_operand_and_of_its_cast(options, sizes):
    shard = Toy(fixed(), **options).load.shard
    assert (shard.operand, shard.cast_bytes) == sizes


def test_padded_experts_and_scans_run_at_their_own_speeds():
    toy = Toy(
        fixed(padding_flops=PEAK / 100, scan_flops=PEAK),
        constants={"expert_padding": 50, "scan_efficiency": 0.2},
    )
    assert (toy.seconds("matmul"), toy.seconds("attention")) == approx((3 * 0.5, 3.5 * 5))


@pytest.mark.parametrize(
    ("options", "factor"), [({}, 1), ({"compile": True}, 0.6), ({"layers_impl": "legacy"}, 1.3)]
)
def test_elementwise_traffic_follows_the_kernels(options, factor):
    toy = Toy(
        fixed(streamed_bytes=COPY), constants={"compiled_traffic": 0.6, "legacy_traffic": 1.3}, **options
    )
    assert toy.seconds("memory_bound") == approx(2.6 * factor)


def test_unfused_accumulation_also_writes_and_reads_the_new_gradient():
    layer = fixed(parameters=COPY, adapter_parameters=1)
    assert Toy(layer, kernels_off="grad_accumulation").seconds("memory_bound") == approx(2 * 4 + 2 * 2)
    assert Toy(layer, kernels_off="grad_accumulation", lora_rank=1).seconds("memory_bound") == 0


def test_graphed_kernels_cost_the_host_nothing():
    toy = Toy(fixed(kernels=40, graphed_kernels=30, tp_calls=2), tp=2, constants={"launch_s": 1e-3})
    assert toy.seconds("host") == approx(3 * (40 + 5 * 2) / 4 * 1e-3)
    assert Toy(fixed(kernels=1, graphed_kernels=1), constants={"launch_s": 1e-3}).seconds("host") == 0


@pytest.mark.parametrize(
    ("options", "stalls"),
    [({}, 1), ({"recompute": "full"}, 2), ({"token_drop": True}, 0), ({"cuda_graphs": "full_iteration"}, 0)],
)
def test_a_router_stalls_the_device_unless_shapes_are_fixed(options, stalls):
    toy = Toy(fixed(routings=3), constants={"routing_stall_s": 0.01}, **options)
    assert toy.seconds("host") + toy.seconds("recompute") == approx(0.03 * stalls)


def test_a_recomputed_module_runs_its_forward_pass_and_traffic_again():
    again = Work(matmul_flops=PEAK, tp_bytes=GB, kernels=7.0)
    toy = Toy(fixed(attention_flops=PEAK, redone=again), tp=2, recompute="selective", recompute_modules="mlp")
    assert toy.seconds("recompute") == approx(1 + GB / LINK)  # Attention is not among the modules.
    assert Toy(fixed(kernels=2, redone=Work(kernels=7.0)), constants={"launch_s": 1}).seconds(
        "host"
    ) == approx(3 * 2 + 7)


def test_the_devices_that_split_an_expert_are_neighbours():
    toy = Toy(fixed(ep_bytes=1, etp_bytes=GB), dp=8, etp=4)
    assert toy.seconds("ep_traffic") == approx(2 * 2 * 0.75 * GB / LINK)


def experts(active):
    """Costs nothing itself, but tells the cost model how many experts a token visits."""

    class Free(Experts):
        def work(self, shard):
            return Work()

    return (Free(Mlp(HIDDEN, 800), count=16, active=active, ffn=300),)


def dispatch_s(dispatcher, ep, **constants):
    """For one pass of 1 GB of tokens, each of which visits three experts."""
    layer = fixed(ep_bytes=3 * GB) + experts(3)
    return Toy(layer, dp=ep, ep=ep, moe_dispatcher=dispatcher, constants=constants).seconds("ep_traffic") / 2


def test_the_dispatchers():
    assert dispatch_s("alltoall", 4, dispatch_cost=1.5) == approx(1.5 * 3 * 0.75 * GB / LINK)
    assert dispatch_s("allgather", 4, dispatch_cost=1.5, link_latency_s=1e-3) == approx(
        1.5 * (3 * GB / LINK + 6e-3)
    )
    # A token misses a given device of four with a chance of (3/4)^3.
    assert dispatch_s("deepep", 4, fused_dispatch_cost=1.2) == approx(1.2 * 3 * (1 - 27 / 64) * GB / LINK)
    assert dispatch_s("hybridep", 8, network_efficiency=0.5) == approx((1 - 1 / 8) * GB / ADAPTER)
    congested = dispatch_s("alltoall", 16, congestion=0.5, dispatch_congestion=0.2)
    assert congested == approx(3 * 0.75 * GB / ADAPTER * (1 + 0.1 * 2))


def test_split_experts_gather_their_tokens_and_overlap_hides_that_too_for_all_micro_batches_but_one():
    def seconds(compute_s, **options):
        layer = busy(compute_s, ep_bytes=GB, etp_bytes=3 * GB)
        constants = {"overlap_loss": 0.2, "layer_collective_cost": 1.5}
        return Toy(layer, dp=4, ep=2, etp=2, batches=5, constants=constants, **options).seconds("ep_traffic")

    bare_s = 2 * 1.5 * (0.5 + 3) * GB / LINK
    assert [seconds(1), seconds(1, ep_overlap=True)] == approx([5 * bare_s, (1 + 4 * 0.2) * bare_s])
    assert seconds(0.03, ep_overlap=True) == approx(5 * bare_s - 4 * 0.8 * 0.03)


def test_each_further_chunk_costs_each_micro_batch_a_fixed_time():
    def seconds(chunk_s):
        return Toy(*[busy(1)] * 6, pp=2, vpp=3, batches=4, constants={"chunk_s": chunk_s}).seconds(
            "pp_traffic"
        )

    assert seconds(0.1) - seconds(0) == approx(4 * 2 * 0.1)


def test_overlapped_experts_hold_one_more_chunk():
    layers = [busy(1, saved_bytes=100)] * 4
    plain, overlapped = (
        Toy(*layers, pp=2, vpp=2, batches=8, ep_overlap=on).bytes("activations") for on in (0, 1)
    )
    assert overlapped == approx([size + 100 for size in plain])


@pytest.mark.parametrize(
    ("options", "load"),
    [
        ({"routing_imbalance": 1.5}, 1.5),
        ({"routing_imbalance": 9}, 4),
        ({"routing_imbalance": 1.5, "balanced_routing": True}, 1),
        ({"routing_imbalance": 1.5, "token_drop": True, "capacity_factor": 1.2}, 1.2),
    ],
)
def test_the_load_of_the_busiest_device(options, load):
    assert Toy(fixed(), dp=4, ep=4, **options).load.shard.expert_load == approx([load])


def routed(bias=False, **changes):
    """Twelve experts of width 80 on four devices. Each of 600 tokens of width 96 visits five."""
    words = {
        "dispatcher": "moe_dispatcher",
        "unfused": "kernels_off",
        "graphed": "cuda_graphs",
        "recomputed": "recompute_modules",
        "offloaded": "offload_layers",
    }
    changes = {
        name: encode(words[name], value) if name in words else value for name, value in changes.items()
    }
    changes["offloaded"] = changes.get("offloaded", 0) >> 24
    shard = Shard(replace(FRAMEWORK, fused_activation=True), seq_len=1200.0, tp=2.0, ep=4.0, **changes)
    return routed_work(shard, Mlp(96, 80, bias=bias), count=12, active=5)


SEEN = 2 * 3000 * 96  # The bytes of the tokens that a device's experts see.


@pytest.mark.parametrize(
    ("hidden", "ffn", "etp", "is_ragged"),
    [(128, 384, 1, False), (128, 384, 2, True), (192, 128, 1, True), (256, 256, 2, False)],
)
def test_experts_whose_widths_are_not_whole_tiles_are_slower(hidden, ffn, etp, is_ragged):
    work = routed_work(Shard(FRAMEWORK, expert_tp=etp), Mlp(hidden, ffn), count=4, active=2)
    assert work.ragged_flops == is_ragged * work.matmul_flops
    toy = Toy(fixed(matmul_flops=PEAK, ragged_flops=PEAK / 2), constants={"ragged_expert_cost": 0.4})
    assert toy.seconds("matmul") == approx(3 * 1.2)


def test_routed_experts():
    work = routed()
    assert (work.parameters, work.expert_parameters, work.padding_flops) == approx(
        (0, 3 * 3 * 96 * 80, 2 * 3 * 3 * 96 * 80)
    )
    assert (work.matmul_flops, work.kernels) == approx((2 * 3000 * 3 * 96 * 80, 12 + 2 * 3))
    assert (work.streamed_bytes, work.saved_bytes) == approx((8 * SEEN + 6 * 3000 * 80, SEEN + 6 * 3000 * 80))
    assert (work.ep_bytes, work.etp_bytes, work.scratch_bytes) == approx(
        (2 * SEEN, 0, 4 * 3000 * 80 + 2 * SEEN)
    )
    split, busiest = routed(expert_tp=2.0), routed(expert_load=1.5)
    assert (split.matmul_flops, split.ep_bytes, split.etp_bytes) == approx(
        (work.matmul_flops, 2 * SEEN, 2 * SEEN)
    )
    assert (busiest.matmul_flops, busiest.ep_bytes) == approx((1.5 * work.matmul_flops, 3 * SEEN))


@pytest.mark.parametrize(
    ("changes", "streamed", "kernels"),
    [
        ({"dispatcher": "deepep"}, -4 * SEEN, -6),
        ({"dispatcher": "hybridep"}, -6 * SEEN, -9),
        ({"dispatcher": "allgather"}, 4 * SEEN * 4 / 5, 0),
        ({"unfused": "moe_permute"}, 8 * SEEN, 0),
        ({"unfused": "grouped_gemm"}, 0, 6 * 3),
        ({"bias": True}, 8 * SEEN, 2 * 3),
        ({"operand": 1.0}, 4 * 3000 * (96 + 80), 12),
    ],
)
def test_what_routing_options_add(changes, streamed, kernels):
    plain, work = routed(), routed(**changes)
    assert (work.streamed_bytes - plain.streamed_bytes, work.kernels - plain.kernels) == approx(
        (streamed, kernels)
    )


def test_the_modules_of_routed_experts():
    plain, again = routed(), routed(recomputed="moe_act")
    assert (
        plain.saved_bytes - again.saved_bytes,
        again.redone.streamed_bytes,
        again.redone.kernels,
    ) == approx((2 * 3000 * 80, 6 * 3000 * 80, 1))
    assert routed(offloaded="modules: expert_fc1").offloaded_bytes == SEEN
    assert routed(graphed="moe_preprocess").graphed_kernels == 6 + 3
    assert routed(dispatcher="allgather").scratch_bytes - plain.scratch_bytes == approx(2 * SEEN * 4 / 5)
    router = router_work(
        Shard(FRAMEWORK, seq_len=10.0, operand=1.0, graphed=encode("cuda_graphs", "moe_router")), 96, 12
    )
    assert (
        router.parameters,
        router.kernels,
        router.graphed_kernels,
        router.routings,
        router.streamed_bytes,
    ) == (96 * 12, 19, 19, 1, 0)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"optimizer": "adamw"}, (2, 4, 12)),
        ({"optimizer": "adam-bf16-moments"}, (2, 4, 8)),
        ({"optimizer": "muon"}, (2, 4, 8)),
        ({"optimizer": "sgd", "reuse_fp32_param": True}, (2, 4, 6)),
        ({"offload_optimizer": True}, (2, 4, 0)),
        ({"lora_rank": 5, "framework": {"weight_bytes": 4}}, (2, 0.4, 1.2)),
        ({"dtype": "fp8", "fp8_weights": True}, (0, 4, 12)),
        ({"dp": 8, "zero": 3, "zero_group": 2}, (1, 2, 6)),
    ],
)
def test_the_state_of_a_parameter(options, sizes):
    toy = Toy(fixed(parameters=60, expert_parameters=40, adapter_parameters=2), **options)
    assert [toy.bytes(kind)[0] for kind in STATE] == approx([100 * size for size in sizes])


def test_a_table_may_mix_lora_with_full_training():
    lora, full = (
        Toy(busy(1, parameters=2**30, adapter_parameters=2**20), lora_rank=rank) for rank in (4, None)
    )
    assert lora.cost.estimate(lora.rows.followed_by(full.rows)).allocated_gib == approx([2 + 16 / 256, 18])


@pytest.mark.parametrize(
    ("options", "size"),
    [({"dtype": "fp4"}, 1), ({"dtype": "fp8"}, 1), ({"dtype": "fp8", "fp8_recipe": "mxfp8"}, 2)],
)
def test_blackwells_quantised_copies(options, size):
    assert Toy(fixed(parameters=100), device={"fp4_tflops": 500}, **options).bytes("buffers") == [100 * size]


def test_what_optimisers_add_to_adams_step():
    def seconds(*more, **options):
        toy = Toy(
            fixed(parameters=GB) + more,
            device={"host_link_gb_s": 20},
            constants={"matmul_efficiency": 0.5},
            **options,
        )
        return toy.seconds("optimizer")

    assert seconds(offload_optimizer=True) - seconds() == approx(24 * GB / HOST)
    assert seconds(optimizer="muon") - seconds(optimizer="sgd") == approx(25 * HIDDEN * GB / (PEAK / 2))
    assert seconds(*experts(1), optimizer="muon") - seconds(optimizer="sgd") == approx(
        25 * 300 * GB / (PEAK / 2)
    )


def test_replicas_exchange_only_what_is_trained_and_fp8_weights_as_they_are():
    def seconds(**options):
        layer = fixed(parameters=GB, adapter_parameters=GB / 100)
        return Toy(layer, dp=2, zero=1, dp_overlap=False, **options).seconds("dp_traffic") * 2 * LINK / GB

    assert seconds(dtype="fp8", framework={"gathers_fp8": True}) == approx(5)
    assert [seconds(), seconds(lora_rank=10), seconds(dtype="fp8", fp8_weights=True)] == approx([6, 0.6, 5])


def test_groups_of_shards_add_up_their_gradients_once_a_step():
    def seconds(compute_s, **options):
        constants = {"gradient_sync_cost": 1.5, "network_latency_s": 1e-3}
        toy = Toy(busy(compute_s, parameters=GB), dp=8, zero=1, zero_group=4, constants=constants, **options)
        return toy.seconds("dp_traffic")

    scatter_s, gather_s = 1.5 * 4 * 0.75 * GB / LINK, 2 * 0.75 * GB / LINK
    between_s = 2 * 1.5 * (4 * 0.5 * GB / 4 / ADAPTER + 2 * 1e-3)
    assert seconds(0.09, dp_overlap=False) == approx(scatter_s + gather_s + between_s)
    assert seconds(0.09) == approx(scatter_s + gather_s / 2 + between_s - 0.06)
    assert seconds(0.09, kernels_off="param_gather_overlap") - seconds(0.09) == approx(gather_s / 2)


def test_a_ring_that_is_not_overlapped_hides_nothing():
    layer = fixed(cp_bytes=GB, attention_flops=PEAK)
    for options in ({"kernels_off": "ring_overlap"}, {"framework": {"overlaps_ring": False}}):
        assert Toy(layer, cp=2, **options).seconds("cp_traffic") == approx(3 * GB / LINK)


def test_offloaded_activations_leave_the_device_and_must_cross_the_link_in_time():
    def toy(compute_s, layer=None, **options):
        return Toy(
            *[busy(compute_s / 4, **(layer or {"saved_bytes": HOST}))] * 4,
            device={"host_link_gb_s": 20},
            **options,
        )

    assert toy(9, offload_layers=3).bytes("activations") == approx([HOST])
    assert toy(9, offload_layers=9).bytes("activations") == [0]
    assert [toy(each, offload_layers=3).seconds("offload") for each in (9, 6, 3)] == approx([0, 1, 2 + 1])
    assert toy(3, offload_layers=3, recompute="full").seconds("offload") == 0
    by_module = toy(3, {"offloaded_bytes": HOST}, offload_layers="modules: attn")
    assert (by_module.seconds("offload"), by_module.bytes("buffers")[0]) == approx((3 + 2, 2 * HOST))
    assert by_module.step.total_s == approx([3 + 5])


def test_a_pipeline_layout_places_layers_and_mtp_beside_the_loss_with_a_table():
    layers = [busy(seconds, parameters=10) for seconds in (1, 2, 4, 8, 16)]
    ends = {"front": fixed(parameters=1000), "back": busy(100, parameters=300), "mtp": busy(50, parameters=7)}
    toy = Toy(*layers, **ends, pp=2, vpp=2, batches=2, pipeline_layout="Et|tt|tt|mmL", mtp_layers=2)
    assert toy.step.stage_s[:, 0] == approx([1 + 8 + 16, 2 + 4 + 2 * 50 + 3 * 100])
    assert toy.bytes("weights") == [2 * 1030, 2 * (20 + 14 + 300 + 1000)]
    assert Toy(*layers, **ends, mtp_layers=1).bytes("weights") == [2 * (1050 + 7 + 300)]


@pytest.mark.parametrize(("group", "shards"), [(None, 8), (4, 8), (2, 4), (1, 2)])
def test_experts_have_as_many_sharded_copies_as_the_other_weights(group, shards):
    toy = Toy(fixed(expert_parameters=80), tp=4, dp=4, ep=2, etp=1, zero=1, zero_group=group)
    assert toy.bytes("optimizer") == approx([12 * 80 / shards])
    assert Toy(fixed(expert_parameters=80), dp=4, ep=4, zero=1, zero_group=2).bytes("optimizer") == [12 * 80]


@pytest.mark.parametrize(
    ("name", "vpp", "hops", "window"),
    [("zb-1p", 1, 0.6, 0.5), ("zb-2p", 1, 0.2, 0.5), ("zb-v", 2, 0.9, 2), ("dualpipev", 2, 0.9, 2)],
)
def test_what_the_split_schedules_leave_open_and_hide_behind(name, vpp, hops, window):
    """Four stages, and a fifth of overlapped traffic still counts."""
    toy = Toy(*[busy(1)] * 8, pp=4, vpp=vpp, batches=8, schedule=name)
    assert toy.load.pipelines.ask(lambda each: each.exposed_hops(toy.rows, 0.2)) == approx([hops])
    assert toy.load.pipelines.ask(lambda each: each.overlap_window(toy.rows)) == approx([window])


def test_an_experts_replicas_are_ep_apart():
    toy = Toy(busy(1, expert_parameters=GB), dp=4, ep=2, dp_overlap=False)
    assert toy.seconds("dp_traffic") == approx(2 * 4 * 0.5 * GB / LINK)
    wide = Toy(busy(1, expert_parameters=GB), dp=8, ep=2, dp_overlap=False)  # Two of four on each node.
    assert wide.seconds("dp_traffic") == approx(2 * 4 * 0.75 * GB / (2 * ADAPTER))


def test_a_short_backward_pass_hides_two_thirds_of_a_micro_batch():
    hidden, bare = (
        Toy(busy(0.003, parameters=GB), dp=4, dp_overlap=on).seconds("dp_traffic") for on in (True, False)
    )
    assert bare - hidden == approx(0.002)


def test_a_table_may_mix_dispatchers_and_a_lone_layer_sends_each_token_once():
    plain, fused = (
        Toy(busy(1, ep_bytes=GB), dp=4, ep=4, moe_dispatcher=name) for name in ("alltoall", "deepep")
    )
    assert fused.seconds("ep_traffic") == approx(2 * 0.75 * GB / LINK)
    both = plain.cost.estimate(plain.rows.followed_by(fused.rows))
    assert both.step_time_s == approx([1 + 2 * 0.75 * GB / LINK] * 2)


def test_the_blocks_are_told_each_option():
    words = {"moe_dispatcher": "deepep", "recompute_modules": "mlp", "cuda_graphs": "attn"}
    shard = Toy(fixed(), mean_document_len=300, offload_layers="modules: attn", **words).load.shard
    assert [shard.dispatcher, shard.recomputed, shard.graphed] == [encode(*each) for each in words.items()]
    assert (shard.document_len, shard.offloaded) == (300, 1)


def test_mtp_needs_no_second_table_beside_a_tied_head():
    ends = {"front": (Embedding(HIDDEN, 7, tied=True),), "back": fixed(parameters=7 * HIDDEN)}
    assert Toy(fixed(), fixed(), **ends, pp=2, mtp_layers=1).bytes("weights") == [2 * 7 * HIDDEN] * 2


def test_attention_is_recomputed_if_it_is_among_the_modules():
    toy = Toy(fixed(attention_flops=PEAK), recompute="selective", recompute_modules="core_attn")
    assert toy.seconds("recompute") == approx(1)


def test_recomputed_layers_offload_nothing_and_the_others_all():
    options = {"recompute": "full", "recompute_layers": 1, "offload_layers": 2}
    toy = Toy(*[fixed(saved_bytes=HOST)] * 2, device={"host_link_gb_s": 20}, **options)
    assert toy.seconds("offload") == approx(2)
