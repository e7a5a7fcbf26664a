"""Moves one checkpoint between memory and a folder. Every function here is called by all ranks."""

import logging
import os
import pickle
import warnings
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .._errors import CheckpointError
from . import randomness, store, tensors, tree
from .ranks import Ranks

_log = logging.getLogger("hf_runtime")
# torch warns of this at every save, though one process is an ordinary way to train.
warnings.filterwarnings("ignore", message=r"torch\.distributed is .*single process")


@dataclass
class Snapshot:
    outline: bytes = b""
    by_key: dict[str, torch.Tensor] = field(default_factory=dict)


def snapshot(ranks: Ranks, step: int, state: Mapping[str, Any], *, copy: bool) -> Snapshot:
    """With `copy`, training may go on while the snapshot is written."""
    taken = Snapshot()
    captured: Any = None
    found: dict[tree.Path, torch.Tensor] = {}

    def look() -> tuple[int, dict[tree.Path, bytes]]:
        nonlocal captured, found
        captured = tree.capture(state)
        found = tensors.find(captured)
        return step, tensors.fingerprints(state, found) if ranks.size > 1 else {}

    def compare(by_rank: list[tuple[int, dict[tree.Path, bytes]]]) -> list[Any]:
        if len(steps := {step for step, _ in by_rank}) > 1:
            raise CheckpointError(f"the ranks are saving different steps: {sorted(steps)}")
        numbered = tensors.number_variants([prints for _, prints in by_rank])
        example = next((tree.dotted(path) for variants in numbered for path in variants), None)
        return [(variants, example) for variants in numbered]

    variants, example = ranks.exchange(look, compare)

    def take() -> None:
        outline, taken.by_key = tensors.split(captured, found, variants, copy=copy)
        own = {"outline": outline, "random": randomness.capture(), "differs_by_rank": example}
        taken.outline = pickle.dumps(own, protocol=4)

    ranks.each(take)
    return taken


def write(ranks: Ranks, scratch: Path, taken: Snapshot) -> store.Checksums:
    """Returns the checksums on rank 0."""
    own_file = store.rank_file(ranks.rank)
    sealed: store.Checksums = {}

    def write_outline() -> None:
        if not scratch.is_dir():
            raise CheckpointError(f"{scratch.parent} is not shared by all nodes. Choose a shared file system")
        (scratch / own_file).write_bytes(taken.outline)

    def write_tensors() -> store.Checksums:
        writer = dcp.FileSystemWriter(scratch, sync_files=False)  # sealing syncs them
        dcp.save(taken.by_key, storage_writer=writer, process_group=ranks.group)
        mine = [name for name in os.listdir(scratch) if name.startswith(f"__{ranks.rank}_")]
        return store.seal(scratch, [own_file, *mine])

    def collect(by_rank: list[store.Checksums]) -> None:
        for checksums in by_rank:
            sealed.update(checksums)

    ranks.each(write_outline)
    ranks.each(write_tensors, collect)
    return sealed


def inspect(ranks: Ranks, entry: store.Entry) -> store.Manifest | str:
    """A whole checkpoint's manifest, or what is wrong with a damaged one. The ranks share the reading."""

    def check_share() -> store.Manifest | str:
        try:
            manifest = store.read_manifest(entry)
            names = sorted(manifest.files)[ranks.rank :: ranks.size]
            store.verify(entry.path, {name: manifest.files[name] for name in names})
        except PermissionError:
            raise  # not damage: falling back would throw good steps away
        except (OSError, ValueError) as error:
            return str(error)
        return manifest if ranks.rank == 0 else ""

    def first_problem(found: list[store.Manifest | str]) -> store.Manifest | str:
        return next((each for each in found if each and isinstance(each, str)), found[0])

    verdict: store.Manifest | str = ranks.each(check_share, first_problem)
    return verdict


def read(ranks: Ranks, entry: store.Entry, saved_ranks: int, state: MutableMapping[str, Any]) -> None:
    own: dict[str, Any] = {}
    by_key: dict[str, torch.Tensor] = {}

    def prepare() -> None:
        own.update(pickle.loads((entry.path / store.rank_file(ranks.rank % saved_ranks)).read_bytes()))
        live = tree.capture(state)
        tree.check_fit(state, live, own["outline"])
        by_key.update(tensors.targets(state, live, own["outline"]))

    def load() -> None:
        with torch.no_grad():
            dcp.load(by_key, storage_reader=dcp.FileSystemReader(entry.path), process_group=ranks.group)
        for key, saved in tensors.join(own["outline"], by_key).items():
            state[key] = tree.apply(state.get(key), saved)
        if ranks.rank < saved_ranks:  # a new rank keeps its own stream, rather than repeat another's
            randomness.restore(own["random"])

    ranks.each(prepare)
    ranks.each(load)
    if ranks.rank == 0 and ranks.size != saved_ranks and own["differs_by_rank"]:
        _log.warning(
            "%s differed between the %d ranks that saved it and is no DTensor, so it cannot be split anew. "
            "Rank r now has the value of rank r %% %d.",
            own["differs_by_rank"],
            saved_ranks,
            saved_ranks,
        )
