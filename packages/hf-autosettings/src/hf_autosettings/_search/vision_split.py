"""A vision encoder and a language model on separate devices, each with its own layout."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._model.blocks.vision import Vision
from hf_autosettings._model.model import encoder_alone
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.evaluate import could_take, evaluate_best, evaluate_space
from hf_autosettings._search.job import Job
from hf_autosettings._search.notes import notes_of
from hf_autosettings._search.pins import Pins, read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate
from hf_autosettings._search.search import search
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.network import network_of


@dataclass(frozen=True)
class Split:
    vision_devices: int
    language_devices: int
    vision: Candidate
    language: Candidate
    transfer_s: float  # Image tokens one way and their gradients back, for a whole step.
    step_time_s: float


@dataclass(frozen=True)
class SplitPlan:
    job: Job
    splits: tuple[Split, ...]  # Fastest first.
    together: Candidate | None  # The best layout with the encoder on the first pipeline stage.
    notes: tuple[str, ...]

    @property
    def split_is_faster(self) -> bool:
        return bool(self.splits) and (
            not self.together or self.splits[0].step_time_s < self.together.step_time_s
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "model": {"name": self.job.model.name, "parameters": self.job.model.parameters},
            "devices": self.job.devices,
            "splits": [
                {**vars(split), "vision": split.vision.to_json(), "language": split.language.to_json()}
                for split in self.splits
            ],
            "together": self.together.to_json() if self.together else None,
            "split_is_faster": self.split_is_faster,
            "notes": list(self.notes),
        }


def search_dist_train(job: Job, *, top: int = 3, **pins: Any) -> SplitPlan:
    """Searches the split of devices and both layouts. Pins hold for the language model."""
    top = Fields({"top": top}, "the search").integer("top")
    if not job.model.vision:
        raise InputError(
            f"{job.model.name} has no vision_config. Use a vision-language model, or a plain search."
        )
    pinned = read_pins(pins)
    splits: list[Split] = []
    for devices in vision_pool_sizes(job):
        to_beat_s = splits[top - 1].step_time_s if len(splits) >= top else np.inf
        if split := _best_split(job, job.model.vision, devices, pinned, to_beat_s):
            splits = sorted([*splits, split], key=lambda each: each.step_time_s)
    try:
        plain = search(job, top=1, **pins)
        together, obstacle = next(iter(plain.layouts), None), str(plain.shortfall or "")
    except NoLegalLayout as error:
        together, obstacle = None, str(error)
    why = (f"With both together: {obstacle}",) if obstacle and not splits else ()
    return SplitPlan(job, tuple(splits[:top]), together, (*why, *notes_of(Problem.of(job))))


def vision_pool_sizes(job: Job) -> list[int]:
    """Any count up to two nodes, then whole nodes, in at most 64 steps."""
    node = job.devices_per_node
    step = node * -(-job.devices // (64 * node))
    return sorted({*range(1, min(2 * node, job.devices)), *range(step, job.devices, step)})


def pools(job: Job, vision: Vision, vision_devices: int) -> tuple[Job, Job]:
    encoder = replace(
        job,
        model=encoder_alone(vision),
        devices=vision_devices,
        global_batch=job.global_batch * vision.images,
        seq_len=vision.patches,
    )
    return encoder, replace(job, model=job.model.with_vision(None), devices=job.devices - vision_devices)


def transfer_s(job: Job, vision: Vision, vision_devices: int) -> float:
    """Through the adapters of the smaller pool, or the links where both pools share one node."""
    size = 2 * 2 * job.global_batch * vision.tokens * job.model.hidden
    network = network_of(
        job.device,
        job.devices_per_node,
        job.node_network_gbps,
        Problem.of(job).cost.constants,
        job.nvlink_domain,
    )
    speed = float(network.transfer_speed(job.devices, peers=job.device.devices_per_node))
    return size / (speed * min(vision_devices, job.devices - vision_devices))


def pipelined_s(vision: Layouts, vision_s: Array, language_s: float, transfer: float) -> Array:
    """The pools work side by side, but the language model idles for the encoder's first forward pass and its
    last backward pass. The transfer is not overlapped."""
    rounds = vision.global_batch / (vision.dp * vision.micro_batch)
    lead_s = vision_s * vision.pp / (rounds + vision.pp - 1)
    return np.asarray(np.maximum(vision_s, language_s + lead_s) + transfer)


def _best_split(job: Job, vision: Vision, vision_devices: int, pins: Pins, to_beat_s: float) -> Split | None:
    encoder, language = pools(job, vision, vision_devices)
    try:
        if to_beat_s < np.inf and not could_take(language, pins, to_beat_s):
            return None
        best = evaluate_best(Problem.of(language), pins, top=1)
        images = evaluate_space(
            Problem.of(encoder).plain(), {name: pins[name] for name in ("dtype",) if name in pins}
        )
    except NoLegalLayout:
        return None
    if best is None or not (image_costs := images.estimates).safe.any():
        return None
    texts = best.picks
    transfer = transfer_s(job, vision, vision_devices)
    step_s = pipelined_s(images.layouts, image_costs.step_time_s, texts.estimates.step_time_s[0], transfer)
    image = int(np.where(image_costs.safe, step_s, np.inf).argmin())
    return Split(
        vision_devices,
        language.devices,
        images.candidate(image),
        texts.candidate(0),
        transfer,
        float(step_s[image]),
    )
