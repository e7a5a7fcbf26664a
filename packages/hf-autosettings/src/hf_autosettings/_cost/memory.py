"""Memory at its peak, for each pipeline stage."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from hf_autosettings._cost.eager_memory import EagerMemory
from hf_autosettings._cost.meshes import Meshes
from hf_autosettings._cost.parameter_state import is_scaled_per_tensor
from hf_autosettings._cost.workload import Workload
from hf_autosettings._spec.columns import Amount, Array
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import GIB
from hf_autosettings._spec.layout import FP4, FP8, FULL
from hf_autosettings._spec.stacks import has_option


@dataclass(frozen=True)
class Memory:
    by_kind: dict[str, Array]  # Bytes, of shape (stages, layouts).
    allocated_gib: Array  # On the fullest stage.
    needed_gib: Array  # With the allocator's headroom and the runtime's share.
    runtime_gib: Array


def memory_of(load: Workload, constants: Constants) -> Memory:
    transient = {
        "activations": _activations(load) * constants.activation_scale,
        "logits": load.stages.is_last * load.spread(load.back.saved_logit_bytes),
    }
    transient["buffers"] = _scratch(load, transient["logits"]) + _weight_buffers(load)
    state, in_flux = _state(load), reduce(np.add, transient.values())
    if load.eager.any():
        kinds, flux = EagerMemory(load).by_kind(state)
        eager = load.spread(load.eager)
        transient = {name: np.where(eager, size, transient.get(name, 0.0)) for name, size in kinds.items()}
        in_flux = np.where(eager, flux, in_flux)
    allocated = reduce(np.add, [*state.values(), *transient.values()])
    has_streams = load.framework.fully_sharded and load.spread(load.eager) & (load.layouts.zero > 1)
    headroom = in_flux * (constants.allocator_headroom + has_streams * constants.stream_headroom)
    communicators_gib = (load.device.kind != "cpu") * constants.communicator_gib * _groups(load.meshes)
    runtime_gib = load.meshes.spread(load.device.runtime_gib + communicators_gib)
    return Memory(
        {**state, **transient, "headroom": headroom},
        allocated_gib=allocated.max(axis=0) / GIB,
        needed_gib=(allocated + headroom).max(axis=0) / GIB + runtime_gib,
        runtime_gib=runtime_gib,
    )


def host_gib(load: Workload) -> Array:
    """What the fullest stage's device keeps in its host's memory. Loading the model and the data comes on top."""
    state = load.state
    activations = load.over_layers([kind.offloaded_bytes for kind in load.kinds])
    activations = activations + load.offloaded * load.over_layers([kind.saved_bytes for kind in load.kinds])
    activations = activations * (1 - load.recomputed) * _in_flight(load)
    if np.any(leaves := has_option(load.layouts, "offload-activations")):
        activations = activations + leaves * EagerMemory(load).in_layers()
    each = state.on_host + state.gradient_on_host + state.weight_on_host
    return np.asarray((each * _held(load, sharded_from=1) + activations).max(axis=0) / GIB)


def _groups(meshes: Meshes) -> Array:
    """A pipeline stage has one to each neighbour."""
    rows = meshes.rows
    return np.asarray(
        2.0 * (rows.pp > 1) + (rows.tp > 1) + (meshes.replicas > 1) + (rows.cp > 1) + (rows.ep > 1)
    )


def _state(load: Workload) -> dict[str, Array]:
    """ZeRO (arXiv:1910.02054) shards the optimiser from stage 1, gradients from 2 and weights at 3."""
    return {
        "weights": load.state.weight * _held(load, sharded_from=2 if load.framework.fully_sharded else 3),
        "gradients": load.state.gradient * _held(load, sharded_from=2),
        "optimizer": load.state.optimizer * _held(load, sharded_from=1),
    }


def _held(load: Workload, sharded_from: int) -> Array:
    meshes, sharded = load.meshes, load.layouts.zero >= sharded_from
    if not sharded.any():
        return load.held_parameters
    total = load.parameters / np.where(sharded, meshes.spread(meshes.shards), 1)
    if load.has_experts:
        total += load.expert_parameters / np.where(sharded, meshes.spread(meshes.expert_shards), 1)
    return np.asarray(total)


def _activations(load: Workload) -> Array:
    selective = load.selective
    kept = load.over_layers(
        [
            np.where(
                selective,
                kind.saved_bytes * load.framework.selective_keeps,
                kind.saved_bytes + kind.saved_score_bytes,
            )
            for kind in load.kinds
        ]
    )
    kept = kept * (1 - load.offloaded)
    inputs_only = load.stages.layers * load.spread(load.boundary_bytes)
    front = load.stages.is_first * load.spread(load.front.saved_bytes + load.front.saved_score_bytes)
    each = kept + load.recomputed * (inputs_only - kept) + front
    return np.asarray(each * _in_flight(load) + load.stages.is_last * load.spread(load.back.saved_bytes))


def _in_flight(load: Workload) -> Amount:
    in_flight = load.pipelines.ask(
        lambda schedule: schedule.in_flight(load.layouts, load.stages.index, load.micro_batches)
    )
    if (
        load.cases.ep_overlap.any()
    ):  # A forward pass runs beside each backward pass, so one more chunk is held.
        in_flight = np.minimum(
            in_flight + load.layouts.ep_overlap * (load.layouts.pp > 1) / load.layouts.vpp, load.micro_batches
        )
    return in_flight


def _scratch(load: Workload, logits: Array) -> Array:
    """The larger of what the loss and what one layer need for a moment. The logits are gone by the latter."""
    recompute = load.cases.recompute
    redone_share = np.where(load.selective, 1 - load.framework.selective_keeps, recompute == FULL)
    layer = reduce(
        np.maximum,
        (
            kind.scratch_bytes
            + redone_share * kind.saved_bytes
            + (recompute > 0) * kind.saved_score_bytes
            + 2 * kind.offloaded_bytes  # This layer's, and the next one's on its way.
            for kind in load.kinds
        ),
    )
    return np.asarray(
        np.maximum(load.spread(layer) - logits, load.stages.is_last * load.spread(load.back.scratch_bytes))
    )


def _weight_buffers(load: Workload) -> Amount:
    """Weight-shaped memory beyond the state: gathered shards, fp8 copies and gradient placeholders."""
    layouts, framework = load.layouts, load.framework
    whole = load.held_parameters
    total: Amount = 0.0
    if framework.fused_accumulation:
        total = load.spread(reduce(np.maximum, (kind.placeholder_bytes for kind in load.kinds)))
    if np.any(quantised := np.where(layouts.dtype == FP4, 0.5, layouts.dtype == FP8)):
        # Each weight and its transpose, kept across micro-batches unless the weights are sharded.
        per_tensor = is_scaled_per_tensor(layouts)
        copies = 2 - per_tensor * (
            load.device.fp4_tflops > 0
        )  # Blackwell reads such a weight in either order.
        total = total + copies * quantised * (layouts.zero < 3) * (whole - load.end_parameters)
    if (layouts.zero < 2).all():
        return total
    # Experts that a device has to itself are neither gathered nor reduced.
    are_shared = load.meshes.spread(load.meshes.expert_shards > 1)
    whole = load.parameters + are_shared * load.expert_parameters
    layer = reduce(
        np.maximum,
        (
            load.spread(kind.parameters) + are_shared * load.spread(kind.expert_parameters)
            for kind in load.kinds
        ),
    )
    # The layer in use and the next, beside the embeddings. A pipeline keeps everything for the whole step.
    window = np.where(layouts.pp > 1, whole, np.minimum(2 * layer + load.end_parameters, whole))
    gathered = np.where(layouts.zero == 3, window, whole * framework.fully_sharded)
    sharded = (layouts.zero >= 2) & load.meshes.spread(load.meshes.shards > 1)
    return total + sharded * load.spread(load.shard.element) * (gathered + window)
