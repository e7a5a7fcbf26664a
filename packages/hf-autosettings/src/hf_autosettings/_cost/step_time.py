"""A whole step: the pipeline's schedule, then the exchange of gradients and the optimiser."""

from dataclasses import dataclass

import numpy as np

from hf_autosettings._cost.eager_memory import EagerMemory
from hf_autosettings._cost.layer_time import LayerTime, LayerTimer
from hf_autosettings._cost.optimizer import optimizer_s
from hf_autosettings._cost.parallel import data, pipeline
from hf_autosettings._cost.workload import Workload
from hf_autosettings._spec.columns import Amount, Array
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.stacks import has_option


@dataclass(frozen=True)
class StepTime:
    total_s: Array
    stage_s: Array  # One micro-batch, forward and backward, of shape (stages, layouts).
    offload_s: Amount  # The part of that which waits for the link to the host.
    outside_layers: dict[str, Amount]
    front: LayerTime
    kinds: list[LayerTime]
    back: LayerTime


def step_time_of(load: Workload, constants: Constants) -> StepTime:
    layouts, timer = load.layouts, LayerTimer(load, constants)
    front, back = timer.front(), timer.time(load.back, may_use_fp8=False)
    kinds = [timer.time(kind) for kind in load.kinds]
    stage_s = (
        load.over_layers([kind.total_s for kind in kinds])
        + load.recomputed * load.over_layers([kind.redo_s for kind in kinds])
        + load.at_ends(front.total_s, back.total_s)
    )
    offload_s = _offload_s(load, stage_s) + _eager_offload_s(load, stage_s)
    stage_s = stage_s + offload_s
    slowest_s = stage_s.max(axis=0)

    all_layers = load.in_all_layers

    # The slowest stage works throughout. Its schedule says how long it also waits for the others.
    redo_s = load.recomputed.min(axis=0) * load.spread(all_layers([kind.redo_s for kind in kinds]))
    all_stages_s = (
        load.spread(all_layers([kind.total_s for kind in kinds]) + front.total_s + back.total_s) + redo_s
    )
    weight_share = load.spread(all_layers([kind.weight_gradient_s for kind in kinds])) / all_stages_s
    bubble = load.pipelines.ask(lambda schedule: schedule.bubble(layouts, weight_share))
    if np.any(takes_turns := has_option(layouts, "device-map")):  # One device works at a time.
        bubble = np.where(takes_turns, load.micro_batches, bubble)
    busy_s = load.micro_batches * slowest_s
    outside = {
        "bubble": (layouts.pp > 1) * np.maximum(all_stages_s - slowest_s, 0) * bubble,
        "ep_traffic": _unpaired_s(load, kinds),
        "pp_traffic": pipeline.traffic_s(load, constants),
        "dp_traffic": data.traffic_s(load, constants, slowest_s),
        "optimizer": optimizer_s(load, constants),
        "stragglers": busy_s * straggling(load, constants),
    }
    return StepTime(busy_s + sum(outside.values()), stage_s, offload_s, outside, front, kinds, back)


def straggling(load: Workload, constants: Constants) -> Amount:
    """The share of its working time that a device also waits for the slowest."""
    return load.meshes.spread(constants.straggling * np.log2(load.meshes.nodes))


def _unpaired_s(load: Workload, kinds: list[LayerTime]) -> Amount:
    """A step's first forward passes and its last backward passes have no partner to hide experts' traffic behind."""
    if not load.cases.ep_overlap.any():
        return 0.0
    alone = load.pipelines.ask(lambda schedule: schedule.in_flight(load.layouts, 0, load.micro_batches))
    return alone * load.spread(load.in_all_layers([kind.hidden_s for kind in kinds])) / load.layouts.pp


def _offload_s(load: Workload, stage_s: Array) -> Amount:
    if not load.cases.offload_layers.any():
        return 0.0
    size = load.over_layers([kind.offloaded_bytes for kind in load.kinds])
    size = size + load.offloaded * load.over_layers([kind.saved_bytes for kind in load.kinds])
    one_way_s = size * (1 - load.recomputed) / (load.device.host_link_gb_s * 1e9)
    return _unhidden_s(one_way_s, stage_s)


def _eager_offload_s(load: Workload, stage_s: Array) -> Amount:
    """Offloaded weights come in for each pass and their gradients leave, and the device waits for both."""
    if not np.any(load.eager & has_option(load.cases, "offload-params", "offload-activations")):
        return 0.0
    state, speed = load.state, load.device.host_link_gb_s * 1e9
    shard = load.held_parameters / load.meshes.spread(load.meshes.shards)
    weights_s = shard * (state.weight_on_host > 0) * (2 * state.gathered + state.reduced) / speed
    one_way_s = has_option(load.layouts, "offload-activations") * EagerMemory(load).in_layers() / speed
    return weights_s + _unhidden_s(one_way_s, stage_s)


def _unhidden_s(one_way_s: Amount, stage_s: Array) -> Amount:
    """Activations leave beside the forward pass, a third of the time, and return beside the backward pass."""
    return sum(np.maximum(one_way_s - stage_s * share, 0) for share in (1 / 3, 2 / 3))


def times_by_cause(load: Workload, step: StepTime) -> dict[str, Array]:
    """Where each layout's step goes, as its slowest stage sees it. The parts add up to the step."""
    slowest = step.stage_s.argmax(axis=0), np.arange(step.stage_s.shape[1])
    by_stage = {
        name: load.over_layers([kind.parts[name] for kind in step.kinds])
        + load.at_ends(step.front.parts[name], step.back.parts[name])
        for name in step.back.parts
    }
    by_stage["recompute"] += load.recomputed * load.over_layers([kind.redo_s for kind in step.kinds])
    by_stage["offload"] = step.offload_s + np.zeros_like(step.stage_s)
    inside = {name: (seconds * load.micro_batches)[slowest] for name, seconds in by_stage.items()}
    return inside | {
        name: inside.get(name, np.zeros(len(slowest[1]))) + seconds
        for name, seconds in step.outside_layers.items()
    }
