"""The time of one layer for one micro-batch, with its tensor, context and expert traffic."""

from dataclasses import dataclass, replace

import numpy as np

from hf_autosettings._cost.collectives import group_of
from hf_autosettings._cost.parallel import context, expert, tensor
from hf_autosettings._cost.parallel.base import LayerPass
from hf_autosettings._cost.parameter_state import gradient_bytes
from hf_autosettings._cost.workload import Workload
from hf_autosettings._model.work import Work
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.layout import FP4, FP8, FP32, is_any
from hf_autosettings._spec.stacks import has_option

_KERNELS_PER_COLLECTIVE = 5  # Issuing one costs the host about as much as this many kernels.
# Backward time over forward time. Flash attention redoes the scores, and elementwise gradients read more.
_BACKWARD = {"matmul": 2.0, "attention": 2.5, "memory_bound": 1.6}


@dataclass(frozen=True)
class LayerTime:
    parts: dict[str, Amount]  # Forward and backward, by cause.
    total_s: Amount
    redo_s: Amount  # What full recompute adds.
    weight_gradient_s: Amount  # The part of the backward pass that no other stage waits for.
    hidden_s: Amount  # Experts' traffic that is left out, because another micro-batch runs beside it.


class LayerTimer:
    def __init__(self, load: Workload, constants: Constants) -> None:
        self.load, self.constants = load, constants
        shard, cases, device = load.shard, load.cases, load.device
        network = load.network(cases, constants)
        self.tp = group_of(shard.tp, 1, load.case_devices, network)
        self.cp = group_of(shard.cp, shard.tp, load.case_devices, network)
        self.ep = self.etp = self.tp  # Unused without experts.
        if load.has_experts:
            relieved = replace(constants, congestion=constants.congestion * constants.dispatch_congestion)
            self.ep = group_of(shard.ep, shard.expert_tp, load.case_devices, load.network(cases, relieved))
            self.etp = group_of(shard.expert_tp, 1, load.case_devices, network)
        throttling = device.clock_share(constants.power_throttling)
        self.peak = np.where(cases.dtype == FP32, device.fp32_tflops, device.bf16_tflops) * 1e12 * throttling
        self.quantised_peak = self.peak * _quantised_gain(cases, device, constants)
        self.bandwidth = device.copy_speed
        self.elementwise_traffic = (
            np.where(load.eager, constants.stack_traffic, constants.elementwise_traffic)
            * np.where(shard.compiled, constants.compiled_traffic, 1)
            * np.where(is_any("layers_impl", cases.layers_impl, "legacy"), constants.legacy_traffic, 1)
        )

    def front(self) -> LayerTime:
        """A frozen vision encoder has no backward pass, which takes twice the forward pass, or once under LoRA."""
        whole = self.time(self.load.front, may_use_fp8=False)
        if not np.any(is_frozen := has_option(self.load.cases, "frozen-vision")):
            return whole
        share = np.where(is_frozen, np.where(self.load.shard.frozen, 1 / 2, 1 / 3), 1)
        parts = {name: seconds * share for name, seconds in whole.parts.items()}
        return replace(whole, parts=parts, total_s=whole.total_s * share)

    def time(self, work: Work, may_use_fp8: bool = True) -> LayerTime:
        load = self.load
        forward = self._compute(work, may_use_fp8)
        backward = {name: seconds * _BACKWARD[name] for name, seconds in forward.items()}
        trains, accumulation_s = ~load.shard.frozen, self._accumulation_s(work)
        weight_matmul_s = trains * forward["matmul"]
        backward["matmul"] = backward["matmul"] - forward["matmul"] + weight_matmul_s
        backward["memory_bound"] = backward["memory_bound"] + trains * accumulation_s
        forward |= self._traffic(work, forward, is_backward=False)
        backward |= self._traffic(work, backward, is_backward=True)
        forward_s = sum(forward.values())

        parts = {name: forward[name] + backward[name] for name in forward}
        hidden_s = expert.hidden_s(
            load, self.constants, parts["ep_traffic"], sum(parts[name] for name in _BACKWARD)
        )
        parts["ep_traffic"] = parts["ep_traffic"] - hidden_s
        redoes = load.framework.selective_redoes
        selective_s = redoes * forward_s if redoes else forward["attention"] + forward["cp_traffic"]
        parts["recompute"] = load.selective * selective_s
        forward_host_s = self._host_s(work)
        host_s = 3 * forward_host_s  # The backward pass issues twice as many.
        if isinstance(work.redone, Work):
            again = self._compute(work.redone, may_use_fp8)
            parts["recompute"] += sum((again | self._traffic(work.redone, again, is_backward=False)).values())
            host_s = host_s + self._host_s(work.redone)
        device_s = sum(parts.values())

        stall_s = self._stall_s(work)
        busy_s = _slower_of(device_s, host_s)
        parts["host"] = busy_s - device_s + stall_s
        redo_s = _slower_of(device_s + forward_s, host_s + forward_host_s) - busy_s + stall_s
        return LayerTime(parts, busy_s + stall_s, redo_s, weight_matmul_s + trains * accumulation_s, hidden_s)

    def _host_s(self, work: Work) -> Amount:
        calls = (self.tp.size > 1) * work.tp_calls * (1 + self.load.shard.sequence_parallel)
        issued = 1 - work.graphed_kernels / np.maximum(work.kernels, 1)
        return (work.kernels + _KERNELS_PER_COLLECTIVE * calls) * issued * self.constants.launch_s

    def _stall_s(self, work: Work) -> Amount:
        """The host waits for the router, and the device then for the host. Fixed shapes need neither."""
        if not np.any(work.routings):
            return 0.0
        return ~self.load.has_fixed_shapes * work.routings * self.constants.routing_stall_s

    def _compute(self, work: Work, may_use_fp8: bool) -> dict[str, Amount]:
        """A roofline in which the two limits add up in part, instead of hiding each other."""
        load, constants, device = self.load, self.constants, self.load.device
        peak = self.quantised_peak if may_use_fp8 else self.peak
        flash = constants.attention_efficiency / np.where(
            load.eager, constants.stack_attention_cost, constants.attention_cost
        )
        is_tuned = load.framework.tuned_attention | has_option(load.cases, "flash-attention-3")
        flash = flash * np.where(is_tuned, device.tuned_attention_gain, 1)
        attention_speed = self.peak * np.where(load.shard.flash, flash, constants.matmul_efficiency)
        flops = work.matmul_flops + work.padding_flops * constants.expert_padding
        flops = flops + work.ragged_flops * constants.ragged_expert_cost
        return {
            "matmul": flops * constants.matmul_cost / (peak * constants.matmul_efficiency)
            + work.matmul_bytes * constants.matmul_traffic_share / self.bandwidth,
            "attention": work.attention_flops / attention_speed
            + work.scan_flops / (self.peak * constants.scan_efficiency)
            + work.score_bytes * constants.score_traffic / self.bandwidth,
            "memory_bound": work.streamed_bytes * self.elementwise_traffic / self.bandwidth
            + work.kernels * constants.kernel_tail_s,
        }

    def _accumulation_s(self, work: Work) -> Amount:
        """Adding each micro-batch's weight gradients to the step's, which is what small micro-batches pay."""
        shard, both_ways = self.load.shard, 2 * gradient_bytes(self.load.cases)
        # Outside the matmul, nothing hides it, and the new gradient is first written and read.
        traffic = np.where(
            shard.lacks("grad_accumulation"),
            both_ways + 2 * shard.element,
            both_ways * self.constants.accumulation_traffic,
        )
        return (work.parameters + work.expert_parameters) * traffic / self.bandwidth

    def _traffic(self, work: Work, compute_s: dict[str, Amount], is_backward: bool) -> dict[str, Amount]:
        layer = LayerPass(self.load, self.constants, work, compute_s, is_backward)
        return {
            "tp_traffic": tensor.traffic_s(layer, self.tp),
            "cp_traffic": context.traffic_s(layer, self.cp),
            "ep_traffic": expert.traffic_s(layer, self.ep, self.etp),
        }


def _quantised_gain(cases: Layouts, device: Device, constants: Constants) -> Amount:
    """A matmul's speed over its speed in 16 bits."""
    fp8 = device.fp8_tflops / device.bf16_tflops * constants.fp8_efficiency or 1.0
    fp4 = device.fp4_tflops / device.bf16_tflops * constants.fp4_efficiency or 1.0
    in_blocks = is_any("fp8_recipe", cases.fp8_recipe, "rowwise", "blockwise", "mxfp8")
    scaling_cost = np.where(in_blocks, constants.block_scaling_cost, 1)
    return np.where(cases.dtype == FP8, fp8 / scaling_cost, np.where(cases.dtype == FP4, fp4, 1.0))


def _slower_of(device_s: Amount, host_s: Amount) -> Amount:
    """A rounded maximum: near the crossing, the host is ahead for some kernels and behind for others."""
    return (device_s**6 + host_s**6) ** (1 / 6)
