"""Data loaders and samplers. Their position counts one rank's samples, so it depends on the ranks.

No save or restore is refused over a position. Where it cannot be carried over, a warning says what is read again.
"""

import logging
import re
from functools import cached_property
from typing import Any

import torch
from torch.utils import data

from hf_runtime._checkpoint.state import outlines, tree
from hf_runtime._checkpoint.state.parts import epochs, streams
from hf_runtime._checkpoint.state.parts.base import Stateful, holdings
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import dotted

_log = logging.getLogger("hf_runtime")
_NOT_DATA = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)  # in iterable containers
NO_POSITION = "was saved without a position"
TO_ACCEPT = "To accept that, put what its state_dict() returns in `state`, and load that yourself"


class Loader(Stateful):
    """One with a state dict that we cannot read."""

    replays = False
    """Whether it can go through an epoch again, up to where it was."""

    @staticmethod
    def handles(value: Any) -> bool:
        if not Stateful.handles(value):
            return False
        is_iterable = not isinstance(value, dict) and (
            hasattr(value, "__iter__") or hasattr(value, "__next__")
        )
        is_named_so = re.search("(?i)loader|sampler|dataset|iterator", type(value).__name__) is not None
        return is_named_so or (is_iterable and next(holdings(value, *_NOT_DATA), None) is None)

    @cached_property
    def sampler(self) -> Any:
        return epochs.sampler_of(self.live)

    @cached_property
    def streams(self) -> list[Any]:
        return streams.inside(self.live)

    @cached_property
    def shuffles(self) -> list[Any]:
        return streams.shuffles(self.streams)

    def loss(self) -> str | None:
        followed = (part for part in self.state.parts.values() if isinstance(part, Loader) and part.replays)
        if {*map(id, self.shuffles)} <= {id(each) for part in followed for each in part.shuffles}:
            return None
        return (
            "reads a shuffled stream, and a resume would skip the samples in its buffer. Put the DataLoader or "
            f"StatefulDataLoader that reads it in `state`. {TO_ACCEPT}"
        )

    def facts(self) -> dict[str, Any]:
        if isinstance(self.sampler, data.DistributedSampler):
            return {"share": (self.sampler.rank, self.sampler.num_replicas), "epoch": self.sampler.epoch}
        share = next(filter(None, map(streams.share, self.streams)), None)
        return {"share": share} if share else {}

    def is_moved(self, source: Source) -> bool:
        """Whether the data may be divided differently now."""
        then, now = source.facts(self.path).get("share"), Loader.facts(self).get("share")
        return bool(then != now) if then and now else source.resized

    def choose(self, source: Source) -> Any:
        self.saved_facts, self._is_moved = source.facts(self.path), self.is_moved(source)
        self._is_lost = self.own(source) is tree.ABSENT
        if self._is_lost:
            self.warn_of_new_start(source, NO_POSITION)
            return None
        if not self._is_moved:
            return self.own(source)
        saved = source.merged(self.path)
        if outlines.differs(saved) or self.streams or isinstance(self.sampler, data.DistributedSampler):
            self._is_lost = True
            self.warn_of_new_start(source, self.moved(source))
            return None
        source.warnings.append(
            f"{dotted(self.path)} is given the position that each of {source.saved_ranks} ranks had. If that counts "
            f"one rank's samples, some of this epoch's are skipped or read again on {source.ranks}."
        )
        return self.own(source)

    def own(self, source: Source) -> Any:
        """`ABSENT` if this rank saved none, and the others do not agree on one."""
        saved = source.own(self.path)
        if saved is tree.ABSENT and source.resized and not outlines.differs(source.merged(self.path)):
            return source.merged(self.path)
        return saved

    def moved(self, source: Source) -> str:
        return (
            f"holds one rank's position among {source.saved_ranks}, and the data is divided differently now"
        )

    def warn_of_new_start(self, source: Source, reason: str, batches: int | None = None) -> None:
        read = "that it had read" if batches is None else f"of its first {batches} batches"
        source.warnings.append(
            f"{dotted(self.path)} {reason}. It begins its epoch again, so the samples {read} are read a second time."
        )

    def load(self, saved: Any) -> None:
        if "epoch" in self.saved_facts and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.saved_facts["epoch"])  # it decides the order, but is in no state dict
        if self._is_lost:
            return
        try:
            super().load(saved)
        except Exception as error:
            if not self._is_moved:
                raise
            _log.warning(
                "%s does not take its position on other ranks (%s), so it begins again, and all that it had read "
                "is read a second time.",
                dotted(self.path),
                error,
            )
