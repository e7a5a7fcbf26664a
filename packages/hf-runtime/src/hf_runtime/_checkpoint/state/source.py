"""What a rank can restore from: the outline that one rank saved, or all of them merged."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from hf_runtime._checkpoint.state import outlines, tree
from hf_runtime._checkpoint.state.outlines import RankFile
from hf_runtime._checkpoint.state.tree import ABSENT, Path, dotted
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError

ANY_CHUNK = "*"
"""In place of the index, in a list of pipeline chunks or their optimisers."""
HELD = ".held"
"""The key for what state dicts left out, by owner and then by attribute. It never shows in `state`."""


class NeedsAllRanksError(Exception):
    """This rank's own outline is not enough. Merging reads every rank's file, so it is done on demand."""


@dataclass
class Source:
    file: RankFile
    """The one saved by this rank, or on more ranks by its number modulo the old count."""
    saved_ranks: int
    ranks: int
    partial: bool
    all_ranks: Any = None
    warnings: list[str] = field(default_factory=list)
    claims: Counter[tuple[Path, Path, str]] = field(default_factory=Counter)
    """The entries taken by name: the model's or optimiser's path, the table in it, and the name."""

    @property
    def resized(self) -> bool:
        return self.ranks != self.saved_ranks

    @property
    def is_version_1(self) -> bool:
        return self.file.facts is None

    def own(self, path: Path) -> Any:
        return tree.at(self.file.outline, path)

    def facts(self, path: Path) -> dict[str, Any]:
        return (self.file.facts or {}).get(path, {})

    def merged(self, path: Path) -> Any:
        if self.all_ranks is None:
            raise NeedsAllRanksError
        return tree.at(self.all_ranks, path)

    def by_name(self, path: Path, suffices: Callable[[Any], bool]) -> tuple[Path, Any]:
        """All ranks' entries at `path`. Layers can also have moved between the chunks in a list."""
        merged = self.merged(path)
        if type(path[-1]) is int and not (isinstance(merged, dict) and suffices(merged)):
            siblings = self.merged(path[:-1])
            if isinstance(siblings, list | tuple):
                path, merged = (*path[:-1], ANY_CHUNK), outlines.merge(siblings)
        if merged is ABSENT:
            raise self._missing(path)
        if not isinstance(merged, dict):
            raise CheckpointError(
                f"it holds no model or optimiser at {dotted(path)}. Leave that out of `state`"
            )
        return path, merged

    def claim(self, path: Path, table: Path, names: Iterable[str]) -> None:
        names = list(names)
        self.claims.update((path, table, name) for name in names)
        if self.all_ranks is None or not (type(path[-1]) is int or path[-1] == ANY_CHUNK):
            return
        # A layer may move to another chunk, but two chunks must not both take it.
        chunks = tree.branches(self.merged(path[:-1])) or {}
        for name in names:
            saved = sum(tree.at(chunk, (*table, name)) is not ABSENT for chunk in chunks.values())
            if saved < sum(self.claims[(*path[:-1], key), table, name] for key in (*chunks, ANY_CHUNK)):
                raise CheckpointError(
                    f"it is of another model: {name} is in more items of {dotted(path[:-1])} here than there"
                )

    def value(self, path: Path, *, holds_weights: bool) -> Any:
        """What was saved at `path`, for a value with no rule of its own."""
        own = self.own(path)
        if own is ABSENT:
            merged = self.merged(path) if self.resized else ABSENT
            if merged is ABSENT:
                raise self._missing(path)
            if outlines.differs(merged):
                raise self.ambiguous(path)
            return merged
        if self.resized:
            for inner, value in outlines.differences(own, self.merged(path), path):
                if isinstance(value, Stored) and (value.sharding or (holds_weights and _is_weight(value))):
                    raise self.ambiguous(inner)
                self.warn_of_difference(path)
        return own

    def _missing(self, path: Path) -> CheckpointError:
        held = [key for key in tree.branches(self.own(path[:-1])) or () if not str(key).startswith(".")]
        where = dotted(path[:-1]) or "it"
        return CheckpointError(f"{where} holds {held}, but not {[path[-1]]}. Leave that out of `state`")

    def warn_of_difference(self, path: Path) -> None:
        self.warnings.append(
            f"{dotted(path)} differed between the {self.saved_ranks} ranks that saved it, and cannot be split "
            f"anew. Rank r now has the value of rank r % {self.saved_ranks}, or of the first that had one."
        )

    def ambiguous(self, path: Path) -> CheckpointError:
        return CheckpointError(
            f"the {self.saved_ranks} ranks that saved it had different values for {dotted(path)}, and nothing "
            "tells which belongs here. Resume in the same layout, or leave it out with partial=True. "
            "To change the layout, stages and experts need names that are unique in the whole model, "
            "and split tensors must be DTensors"
        )


def _is_weight(stored: Stored) -> bool:
    return stored.dtype.is_floating_point and any(size > 1 for size in stored.shape)


def unclaimed(merged: Any, claims: Collection[tuple[Path, Path, str]]) -> list[str]:
    """The entries of the restored models and optimisers that no rank has taken."""
    left = []
    for path, table in {claim[:2] for claim in claims}:
        is_chunk = type(path[-1]) is int or path[-1] == ANY_CHUNK
        siblings = tree.branches(tree.at(merged, path[:-1])) or {}
        for key in siblings if is_chunk else path[-1:]:
            names = tree.at(siblings, (key, *table))
            takers = [(*path[:-1], each) for each in (key, ANY_CHUNK)]
            left += [
                dotted((*path[:-1], key, name))
                for name in (names if isinstance(names, dict) else ())
                if not any((taker, table, name) in claims for taker in takers)
            ]
    return sorted(set(left))
