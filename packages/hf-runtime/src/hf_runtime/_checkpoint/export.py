"""`hf-runtime export`: one model's whole weights as a safetensors file, without a process group."""

import logging
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from hf_runtime._checkpoint import listing, tensors
from hf_runtime._checkpoint.collective import version_1
from hf_runtime._checkpoint.state import outlines, tree
from hf_runtime._checkpoint.state.outlines import RankFile
from hf_runtime._checkpoint.state.parts.model import Weights, is_statistic
from hf_runtime._checkpoint.state.source import HELD
from hf_runtime._checkpoint.state.tree import dotted
from hf_runtime._checkpoint.storage import manifest as manifests
from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.tensor_files import Reader
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError, missing_step
from hf_runtime._files import sync

_log = logging.getLogger("hf_runtime")


def export(directory: str, step: int | None, model: str | None, output: Path) -> str:
    """Returns a line that says what was written."""
    if output.is_dir() or not output.parent.is_dir():
        raise CheckpointError(f"--output must name a local file in a folder that exists, not {output}")
    problems = []
    listing.refuse_parted(entries := listing.found_in(directory), step)
    if step is not None and step not in (steps := [entry.step for entry in entries]):
        raise missing_step(step, steps)
    for entry in (each for each in entries if step in (None, each.step)):
        try:
            manifest = manifests.read_manifest(entry)
            problem = manifest.objection
            if step is not None or not problem:
                manifests.verify_files(source := manifests.for_reading(entry, manifest), manifest)
                weights, not_finite = _read(source, manifest, model)
                problem = problem or manifests.why_not_finite(not_finite)
        except DamagedError as error:
            problem = str(error)
        else:
            if step is not None or not problem:
                if problem:
                    _log.warning("Exporting %s as asked, although %s.", entry, problem)
                _write(weights, entry.step, output)
                return f"Wrote {len(weights)} tensors of step {entry.step} to {output}."
        _log.warning("Skipping the checkpoint %s: %s", entry, problem)
        problems.append(f"{entry.name}: {problem}")
    reason = f"holds no sound checkpoint ({'; '.join(problems)})" if problems else listing.EMPTY
    raise CheckpointError(f"{directory} {reason}")


def _read(
    entry: Entry, manifest: manifests.Manifest, model: str | None
) -> tuple[dict[str, torch.Tensor], str | None]:
    """The weights by name, and in version 1, whose manifest does not say, a parameter with a NaN."""
    files = [outlines.read(entry, rank) for rank in range(manifest.ranks)]
    merged = outlines.merge(file.outline for file in files)
    reader, is_version_1 = Reader(entry), files[0].facts is None
    paths = _choose(merged, model)
    buffers = _buffers(files, paths)
    weights, not_finite = {}, None
    for name, value in outlines.merge(_entries(tree.at(merged, path)) for path in paths).items():
        is_buffer = name in buffers or is_statistic(name)
        if outlines.differs(value) and not is_buffer:
            raise CheckpointError(
                f"{name} has different values on different ranks or chunks, so they make no single model. Stages "
                "and experts need names that are unique in the whole model, and split tensors must be DTensors"
            )
        if outlines.differs(value):
            _log.warning("The buffer %s differs between ranks. The first rank's is exported.", name)
        if (tensor := _whole(name, outlines.first(value), reader)) is not None:
            weights[name] = tensor
            if is_version_1 and not is_buffer and not tensors.is_finite(tensor, may_be_infinite=True):
                not_finite = name
    if is_version_1:
        stored = [outlines.stored_in([tree.at(file.outline, path) for path in paths]) for file in files]
        collided = version_1.with_too_few_shards(reader, stored)
        for warning in version_1.warnings(collided, version_1.only_sampled(merged, reader)):
            _log.warning("%s: %s", entry, warning)
    return weights, not_finite


def _choose(merged: dict[str, Any], wanted: str | None) -> list[tree.Path]:
    """The model's path, or those of its pipeline chunks."""
    models: dict[str, list[tree.Path]] = {}
    for path, value in tree.leaves(merged, stop=Weights.handles):
        if Weights.handles(value):
            models.setdefault(dotted(path[:-1] if type(path[-1]) is int else path), []).append(path)
    choices = {dotted(path): [path] for paths in models.values() for path in paths} | models
    choices = {
        str(key): [(key,)]
        for key, value in merged.items()
        if key != HELD and outlines.stored_in(outlines.first(value))
    } | choices
    if wanted is None and len(models) == 1 and "model" not in choices:
        return next(iter(models.values()))
    if wanted is None and "model" not in choices:
        raise CheckpointError(
            f"name the model with --model: it holds tensors under {sorted(models or choices)}"
        )
    if wanted is None and models.keys() - {"model"}:
        _log.warning("Exporting model, and not %s. --model chooses.", sorted(models.keys() - {"model"}))
    if (wanted or "model") not in choices:
        raise CheckpointError(f"it has no {wanted}. Pass --model one of {sorted(choices)}")
    return choices[wanted or "model"]


def _entries(model: Any) -> dict[str, Any]:
    """By name. An object that is no module may have nested its tensors."""
    if Weights.handles(model):
        return dict(model)
    return {dotted(path) or "tensor": leaf for path, leaf in tree.leaves(model)}


def _buffers(files: list[RankFile], paths: list[tree.Path]) -> set[str]:
    facts = [(file.facts or {}).get(path, {}) for file in files for path in paths]
    if any(each.get("flat") for each in facts):
        raise CheckpointError(
            "DeepSpeed's ZeRO-3 has split its weights into flat partitions. "
            "Restore the engine, and call its save_16bit_model"
        )
    return {name for each in facts for name in each.get("buffers", ())}


def _whole(name: str, value: Any, reader: Reader) -> torch.Tensor | None:
    if isinstance(value, Stored):
        if value.sharding and not value.sharding.splits_anew:
            raise CheckpointError(
                f"{name} has the placements {value.sharding.placements}, which make no whole"
            )
        return reader.whole(value)
    if type(value) is torch.Tensor and not value.numel():
        return value.clone()
    _log.warning("%s is left out, since safetensors holds only dense tensors.", name)
    return None


def _write(weights: dict[str, torch.Tensor], step: int, output: Path) -> None:
    scratch = output.with_name(f".{output.name}.{os.urandom(4).hex()}")
    try:
        safetensors.torch.save_file(weights, scratch, metadata={"format": "pt", "step": str(step)})
        sync(scratch)
        scratch.replace(output)
    except (safetensors.SafetensorError, KeyError, OSError) as error:
        raise CheckpointError(f"safetensors could not write {output}: {error}") from error
    finally:
        scratch.unlink(missing_ok=True)
