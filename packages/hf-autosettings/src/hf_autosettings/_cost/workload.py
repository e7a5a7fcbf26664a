"""All that the cost of some layouts depends on, short of the fitted constants."""

import copy
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from hf_autosettings._cost.meshes import Meshes
from hf_autosettings._cost.parameter_state import ParameterState, eager_state, frozen_bytes, parameter_state
from hf_autosettings._cost.pipelines import Pipelines
from hf_autosettings._cost.stages import Stages, stages_of
from hf_autosettings._cost.trained import adapters_of, shares_of
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.eager_family import EagerFamily, eager_family
from hf_autosettings._model.model import Model
from hf_autosettings._model.stack import Block, Blocks, module_work
from hf_autosettings._model.tuning_work import tuning_work
from hf_autosettings._model.work import Shard, Work
from hf_autosettings._spec.columns import CLUSTER_COLUMNS, Amount, Array, Layouts, distinct
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.dimension import Scope
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import (
    ALL_TO_ALL,
    FLASH,
    FP4,
    FP8,
    FP32,
    FULL,
    GRAPHED,
    OFFLOADED,
    RECOMPUTED,
    SELECTIVE,
    UNFUSED,
    columns_in,
    encode,
    is_any,
)
from hf_autosettings._spec.network import Network, network_of
from hf_autosettings._spec.stacks import has_option, is_eager

# What a layer costs depends on these columns alone, so it is worked out once for each combination: a case.
_INNER_MESH = [
    *CLUSTER_COLUMNS,
    *(name for name in columns_in(Scope.LAYER) if name in columns_in(Scope.MESH)),
]
_LAYER_COLUMNS = ["seq_len", *(name for name in columns_in(Scope.LAYER) if name not in _INNER_MESH)]


class Workload:
    """`front`, `kinds`, `back` and `shard` have one value for each row of `cases`; the rest, for each layout."""

    def __init__(
        self, model: Model, device: Device, framework: Framework, layouts: Layouts, every_stage: bool = False
    ) -> None:
        self.model, self.device, self.framework, self.layouts = model, device, framework, layouts
        self.meshes = meshes = Meshes(layouts)
        self.micro_batches = np.ceil(layouts.global_batch / (layouts.dp * layouts.micro_batch))
        self.pipelines = Pipelines(framework, layouts)
        self._every_stage = every_stage

        # A layer sees only part of its mesh, so that meshes which differ in pp and dp share their cases.
        spans = [
            meshes.rows.devices > tier.devices for tier in self.network(meshes.rows, Constants()).tiers[:-1]
        ]
        inner_mesh = distinct(
            [*(getattr(meshes.rows, name) for name in _INNER_MESH), meshes.expert_tp, *spans]
        )[1]
        rows, self._case = distinct(
            [meshes.spread(inner_mesh), *(getattr(layouts, name) for name in _LAYER_COLUMNS)]
        )
        self.cases = cases = layouts.only(*_INNER_MESH, *_LAYER_COLUMNS).take(rows)
        self.case_devices = meshes.spread(meshes.rows.devices)[
            rows
        ]  # Good only for telling which tiers it spans.
        element = np.where(cases.dtype == FP32, 4.0, 2.0)
        self.eager, self.family = is_eager(framework, cases), eager_family(model)
        self.shard = Shard(
            framework,
            sequences=cases.micro_batch.astype(float),
            seq_len=cases.seq_len.astype(float),
            tp=cases.tp.astype(float),
            cp=cases.cp.astype(float),
            ep=cases.ep.astype(float),
            expert_tp=meshes.spread(meshes.expert_tp)[rows],
            sequence_parallel=cases.sequence_parallel == 1,
            all_to_all=cases.cp_mode == ALL_TO_ALL,
            flash=cases.attention == FLASH,
            fused_norm=cases.fused_norm == 1,
            element=element,
            operand=np.where(cases.dtype == FP8, 1.0, np.where(cases.dtype == FP4, 0.5, element)),
            # All but delayed scaling and MXFP8 read the tensor once more, to find its largest value.
            cast_bytes=np.where(is_any("fp8_recipe", cases.fp8_recipe, None, "delayed", "mxfp8"), 4.0, 6.0),
            frozen=cases.lora_rank > 0,
            compiled=cases.compile == 1,
            document_len=cases.mean_document_len.astype(float),
            expert_load=_expert_load(cases),
            dispatcher=cases.moe_dispatcher,
            loss=cases.fused_loss,
            recomputed=cases.recompute_modules,
            offloaded=OFFLOADED.split(cases.offload_layers)[1],
            graphed=cases.cuda_graphs,
            unfused=cases.kernels_off | self.eager * _eager_kernels_off(cases),
        )
        stack = model.stack
        self._work_of_block: dict[int, Work] = {}
        self.front = sum((module_work(block, self.shard) for block in stack.front), Work())
        self.back = self._layer(stack.back)
        self.kinds = [self._layer(blocks) for blocks in stack.kinds]
        self.kind_totals: list[Amount] = [stack.kind_of_layer.count(kind) for kind in range(len(self.kinds))]
        self.has_mtp = bool(cases.mtp_layers.any())
        if self.has_mtp:  # One more kind, and for each such layer one more pass through the shared head.
            self.kinds.append(self._layer(model.mtp))
            self.kind_totals.append(cases.mtp_layers)
            self.back = replace(self.back.times(1 + cases.mtp_layers), parameters=self.back.parameters)
        self.has_experts = any(np.any(kind.expert_parameters) or np.any(kind.ep_bytes) for kind in self.kinds)

    def _layer(self, blocks: Blocks) -> Work:
        """Kinds of layer have most of their blocks in common."""
        for block in blocks:
            if id(block) not in self._work_of_block:
                self._work_of_block[id(block)] = self._work(block)
        return sum((self._work_of_block[id(block)] for block in blocks), Work())

    def _work(self, block: Block) -> Work:
        work = module_work(block, self.shard)
        if self.eager.any() or self.cases.quantization.any():
            work += tuning_work(block, self.family, self.shard, self.cases, self.eager)
        return work

    def network(self, rows: Layouts, constants: Constants) -> Network:
        return network_of(
            self.device, rows.devices_per_node, rows.node_network_gbps, constants, rows.nvlink_domain
        )

    @cached_property
    def state(self) -> ParameterState:
        own = self._own_state()
        if not self.eager.any():
            return own
        eager = eager_state(self.framework, self.layouts, shares_of(self.model, self.family, self.layouts))
        return ParameterState(
            *(
                np.where(self.spread(self.eager), getattr(eager, each.name), getattr(own, each.name))
                for each in fields(ParameterState)
            )
        )

    def _own_state(self) -> ParameterState:
        """Under the framework's own layers, which join the matmuls that share an input."""
        trained: Amount = 1.0
        layouts, joined = self.layouts, EagerFamily(joins_qkv=True, joins_gate_up=True)
        if (rank := self.cases.lora_rank).any():
            adapters = rank * self.in_all_layers([kind.adapter_parameters for kind in self.kinds])
            if (targets := self.cases.lora_targets).any():
                adapters = (
                    adapters * adapters_of(self.model, joined, targets) / adapters_of(self.model, joined, 0)
                )
            held = self.in_all_layers([kind.parameters + kind.expert_parameters for kind in self.kinds])
            trained = self.spread(np.where(rank > 0, adapters / held, 1.0))
        state = parameter_state(self.framework, layouts, trained)
        if not layouts.quantization.any():
            return state
        shares = shares_of(self.model, joined, layouts)
        packed = frozen_bytes(layouts, shares, state.weight)
        return replace(state, weight=np.where(shares.quantised > 0, packed, state.weight))

    @cached_property
    def stages(self) -> Stages:
        return stages_of(
            self.model, self.framework.split_by_cost, self.layouts, self.pipelines, self._every_stage
        )

    def recomputing(self, layers: Array) -> "Workload":
        """With this many layers of each chunk recomputed, which may be none. Good only for the memory."""
        other = copy.copy(self)
        other.stages = self.stages
        vars(other)["recomputed"] = np.minimum(
            layers * self.layouts.vpp / np.maximum(self.stages.layers, 1), 1
        )
        return other

    def routed_unevenly(self, imbalance: float) -> "Workload | None":
        """With this imbalance wherever dropless experts have no stated one. None if that is nowhere."""
        cases, unstated = self.cases, self.cases.routing_imbalance == 1000
        load = _expert_load(
            cases.with_columns(
                routing_imbalance=np.where(unstated, imbalance * 1000, cases.routing_imbalance)
            )
        )
        if not np.any(load > self.shard.expert_load):
            return None
        other = copy.copy(self)
        other.shard = replace(self.shard, expert_load=load)
        layers = [*self.model.stack.kinds, *[self.model.mtp] * self.has_mtp]
        routed = {id(block) for blocks in layers for block in blocks if isinstance(block, Experts)}
        other._work_of_block = {key: work for key, work in self._work_of_block.items() if key not in routed}
        other.kinds = list(map(other._layer, layers))
        return other

    def in_all_layers(self, amounts: Sequence[Amount]) -> Amount:
        """The sum over the whole model for each case, given the amount for each kind."""
        return sum(count * amount for count, amount in zip(self.kind_totals, amounts, strict=True))

    def spread(self, amount: Amount) -> Amount:
        """From one value for each case to one for each layout."""
        return amount.take(self._case) if np.ndim(amount) else amount

    def over_layers(self, amounts: Sequence[Amount]) -> Array:
        """The sum over each stage's layers, given the amount for each kind."""
        parts = [
            count * self.spread(amount)
            for count, amount in zip(self.stages.kind_counts, amounts, strict=True)
        ]
        return np.asarray(sum(parts[1:], parts[0]))

    def at_ends(self, front: Amount, back: Amount) -> Array:
        return np.asarray(self.stages.is_first * self.spread(front) + self.stages.is_last * self.spread(back))

    @cached_property
    def tied_parameters(self) -> Amount:
        return self.spread(self.model.tied_parameters(self.shard))

    @cached_property
    def end_parameters(self) -> Array:
        ends = self.at_ends(self.front.parameters, self.back.parameters)
        if self.has_mtp:  # They embed tokens too, so the last stage needs the table.
            copies = self.stages.is_last & ~self.stages.is_first & (self.layouts.mtp_layers > 0)
            ends = ends + copies * (self.spread(self.front.parameters) - self.tied_parameters)
        if not np.ndim(self.tied_parameters):
            return ends
        return np.asarray(ends - (self.stages.is_first & self.stages.is_last) * self.tied_parameters)

    @cached_property
    def parameters(self) -> Array:
        return np.asarray(self.over_layers([kind.parameters for kind in self.kinds]) + self.end_parameters)

    @cached_property
    def expert_parameters(self) -> Amount:
        return self.over_layers([kind.expert_parameters for kind in self.kinds]) if self.has_experts else 0.0

    @cached_property
    def held_parameters(self) -> Array:
        """Dense and expert ones together."""
        return np.asarray(self.parameters + self.expert_parameters) if self.has_experts else self.parameters

    @cached_property
    def recomputed(self) -> Array:
        """The share of each stage's layers that run their forward pass twice."""
        layouts = self.layouts
        if not layouts.recompute_layers.any():
            return np.atleast_2d(layouts.recompute == FULL).astype(float)
        wanted = np.where(
            layouts.recompute_layers > 0, layouts.recompute_layers * layouts.vpp, self.model.layers
        )
        return np.asarray(
            np.minimum((layouts.recompute == FULL) * wanted / np.maximum(self.stages.layers, 1), 1)
        )

    @cached_property
    def has_fixed_shapes(self) -> Array:
        """For each case: whether the host need not learn how many tokens each expert got."""
        return np.asarray(
            (self.cases.token_drop == 1) | GRAPHED.among(self.cases.cuda_graphs, "full_iteration")
        )

    @cached_property
    def selective(self) -> Array:
        """Whether each case has the framework's usual selective recompute. Other modules are the blocks' affair."""
        modules = self.cases.recompute_modules
        usual = (modules == 0) | RECOMPUTED.among(modules, "core_attn", "per-op")
        return np.asarray((self.cases.recompute == SELECTIVE) & usual)

    @cached_property
    def boundary_bytes(self) -> Amount:
        """What passes from one layer to the next, for each case."""
        return self.shard.element * self.shard.resident_tokens * self.model.hidden

    @cached_property
    def offloaded(self) -> Amount:
        """The share of each stage's layers whose activations wait on the host."""
        layers = self.spread(OFFLOADED.split(self.cases.offload_layers)[0])
        return np.minimum(layers / np.maximum(self.stages.layers, 1), 1) if np.any(layers) else 0.0


def _eager_kernels_off(cases: Layouts) -> Amount:
    is_rope_fused = has_option(cases, "fused-rope") | (cases.compile == 1)
    return encode("kernels_off", "grad_accumulation moe_permute") | UNFUSED.bits["rope"] * ~is_rope_fused


def _expert_load(cases: Layouts) -> Amount:
    """With a fixed capacity, every expert is padded or cut to it."""
    imbalance = np.where(cases.balanced_routing, 1.0, cases.routing_imbalance / 1000)
    return np.where(cases.token_drop, cases.capacity_factor / 1000, np.minimum(imbalance, cases.ep))
