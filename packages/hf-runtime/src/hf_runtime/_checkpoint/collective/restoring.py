"""One restore. Every rank takes each step, and nothing changes until all have agreed that it fits."""

from collections import Counter
from collections.abc import Iterable, MutableMapping
from dataclasses import replace
from typing import Any

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.collective import version_1
from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.state import objects, outlines, randomness, tree
from hf_runtime._checkpoint.state.in_place import write_arrays
from hf_runtime._checkpoint.state.live import State
from hf_runtime._checkpoint.state.parts.optimizer import by_label, is_saved_optimizer
from hf_runtime._checkpoint.state.source import NeedsAllRanksError, Source, unclaimed
from hf_runtime._checkpoint.state.targets import Targets
from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.manifest import Manifest, verify_files
from hf_runtime._checkpoint.storage.tensor_files import Reader
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError


def damage(ranks: Ranks, entry: Entry, manifest: Manifest) -> str | None:
    """What is wrong with the files, if anything. The ranks share the reading."""

    def check_share() -> str | None:
        try:
            verify_files(entry, manifest, slice(ranks.rank, None, ranks.size))
        except DamagedError as error:
            return str(error)
        return None

    found: str | None = ranks.gather_apply(check_share, first)
    return found


def mergeable(outline: Any) -> Any:
    """With each optimiser as tables by parameter."""
    if is_saved_optimizer(outline):
        return by_label(outline)
    items = tree.branches(outline)
    if items is None or hasattr(outline, "_metadata"):
        return outline
    changed = {key: mergeable(value) for key, value in items.items()}
    return changed if isinstance(outline, dict) else type(outline)(changed.values())


class Restore:
    """What a restore from memory and one from a store have in common. Call `plan`, and then `load`."""

    _state: State
    _source: Source
    _reader: Any
    _chosen: dict[str, Any]

    def __init__(self, ranks: Ranks, state: MutableMapping[str, Any], *, partial: bool) -> None:
        self._ranks, self._live, self._partial = ranks, state, partial
        self._reads: list[Any] = []
        self._first_reads: list[Any] = []
        self._made: dict[tree.Path, Any] = {}
        self._targets: list[tuple[Stored, Any]] = []

    def _prepare(self) -> None:
        outlines.dumps(self._chosen, outlines.refuse_unknown)
        for _, leaf in tree.leaves(self._chosen, stop=objects.is_packed):
            if objects.is_packed(leaf):
                objects.preview(leaf)
        self._places = Targets(self._state, self._source)
        for path, stored, target in self._places.make(self._chosen):
            reads = self._first_reads if path in self._places.shared else self._reads
            reads += self._reader.plan(stored, tensors.pieces_of(tree.dotted(path), target))
            self._targets.append((stored, target))
            self._made[path] = target

    def load(self) -> list[str]:
        """Changes the state. Returns every rank's warnings."""
        source = self._source

        def read() -> None:
            write_arrays(self._state.plain_values(), self._chosen)
            self._reader.read(self._first_reads)
            self._places.write_shared()
            self._reader.read(self._reads)
            self._made.update(self._places.settle())

        def apply() -> list[str]:
            loaded = tree.map_leaves(self._chosen, self._made.get)
            self._state.load(self._live, tree.map_leaves(loaded, _unpacked, stop=objects.is_packed))
            self._places.check_loaded()
            # A new rank keeps its own stream, rather than repeat another's.
            if self._ranks.rank < source.saved_ranks and not source.partial:
                randomness.restore(source.file.random)
            return source.warnings

        self._ranks.gather_apply(read)
        warnings: list[str] = self._ranks.gather_apply(
            apply, lambda by_rank: list(dict.fromkeys(each for own in by_rank for each in own))
        )
        return warnings


class FromMemory(Restore):
    def plan(self, snapshot: Any) -> None:
        """Raises unless each rank finds all that it needs, split as it needs it, in its own snapshot."""
        ranks = self._ranks

        def begin() -> None:
            self._state, self._reader = State(self._live).read(), snapshot
            self._source = Source(snapshot.rank_file(), ranks.size, ranks.size, self._partial)
            self._chosen = self._state.choose(self._source)

        def prepare() -> None:
            self._prepare()
            if any(tensors.sharding(target) != stored.sharding for stored, target in self._targets):
                raise NeedsAllRanksError

        ranks.gather_apply(begin)
        ranks.gather_apply(prepare)


class FromStorage(Restore):
    def plan(self, entry: Entry, saved_ranks: int) -> str | None:
        """For version 1, whose manifest does not say, it returns a parameter that is not finite."""
        ranks, self._entry = self._ranks, entry

        def begin() -> bool:
            self._state, file = State(self._live).read(), outlines.read(entry, ranks.rank % saved_ranks)
            self._source, self._reader = Source(file, saved_ranks, ranks.size, self._partial), Reader(entry)
            try:
                self._chosen = self._state.choose(self._source)
            except NeedsAllRanksError:
                return True
            return self._source.resized or (self._source.is_version_1 and saved_ranks > 1)

        if ranks.gather_apply(begin, any):
            self._source.all_ranks = ranks.gather_apply(self._merge_share, self._merge)
            ranks.gather_apply(self._choose_again, self._check_claims)
        ranks.gather_apply(self._prepare)
        if not self._source.is_version_1:
            return None
        ranks.gather_apply(self._meshes, self._warn_of_losses)
        return first([ranks.gather_apply(self._not_finite, first)])

    def _merge_share(self) -> tuple[bytes, list[list[Stored]]]:
        numbers = range(self._ranks.rank, self._source.saved_ranks, self._ranks.size)
        share = [outlines.read(self._entry, number).outline for number in numbers]
        stored = list(map(outlines.stored_in, share)) if self._source.is_version_1 else []
        return outlines.dumps(outlines.merge(map(mergeable, share)) if share else {}), stored

    def _merge(self, by_rank: list[tuple[bytes, list[list[Stored]]]]) -> Any:
        self._stored_by_rank = [stored for _, share in by_rank for stored in share]
        return outlines.merge(outlines.loads(merged) for merged, _ in by_rank)

    def _choose_again(self) -> tuple[Any, list[str]]:
        self._source = replace(self._source, warnings=[], claims=Counter())
        self._chosen = self._state.choose(self._source)
        return self._source.claims, list(self._chosen)

    def _check_claims(self, by_rank: list[tuple[Any, list[str]]]) -> None:
        source = self._source
        left = unclaimed(source.all_ranks, set().union(*(claims for claims, _ in by_rank)))
        if left and not source.partial:
            raise CheckpointError(
                f"it is of another model: only one of the two has {left[0]}. "
                "To load part of a model, pass partial=True"
            )
        if left:
            source.warnings.append(f"{len(left)} entries, such as {left[0]}, are not in `state` on any rank.")
        restored = {key for _, keys in by_rank for key in keys}
        dropped = [key for key in source.all_ranks if key not in restored and not str(key).startswith(".")]
        if dropped and not source.partial:
            raise CheckpointError(
                f"no rank takes {dropped}, which only ranks from {source.ranks} up saved. "
                "Resume on as many ranks, or leave that behind with partial=True"
            )

    def _not_finite(self) -> str | None:
        for stored, tensor in self._targets:
            if self._state.is_parameter(tensor) and not version_1.is_finite(
                self._reader,
                stored,
                tensors.pieces(tensor),
                may_be_infinite=not self._state.is_trained(tensor),
            ):
                return stored.key
        return None

    def _meshes(self) -> dict[str, frozenset[int]]:
        shardings = ((stored.key, tensors.sharding(tensor)) for stored, tensor in self._targets)
        return {key: frozenset(sharding.ranks) for key, sharding in shardings if sharding}

    def _warn_of_losses(self, meshes_by_rank: list[dict[str, frozenset[int]]]) -> None:
        source = self._source
        if source.saved_ranks > 1:
            if source.resized or not any(meshes_by_rank):
                collided = version_1.with_too_few_shards(self._reader, self._stored_by_rank)
            else:
                collided = version_1.on_several_meshes(meshes_by_rank)
            sampled = version_1.only_sampled(source.all_ranks, self._reader)
            source.warnings[:0] = version_1.warnings(collided, sampled)


def first(found: Iterable[str | None]) -> str | None:
    return next(filter(None, found), None)


def _unpacked(_: tree.Path, leaf: Any) -> Any:
    return objects.unpack(leaf) if objects.is_packed(leaf) else leaf
