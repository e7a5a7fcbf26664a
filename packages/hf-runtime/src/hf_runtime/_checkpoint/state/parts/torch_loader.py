"""torchdata's StatefulDataLoader, by its state dict where that is enough, and the plain DataLoader."""

import functools
import logging
import pickle
from functools import cached_property
from typing import Any

import torch
from torch.utils import data

from hf_runtime import _progress as progress
from hf_runtime._checkpoint.state import outlines
from hf_runtime._checkpoint.state.parts import epochs, loader_counts, streams
from hf_runtime._checkpoint.state.parts.base import Stateful, is_a
from hf_runtime._checkpoint.state.parts.epochs import Epoch, Watch
from hf_runtime._checkpoint.state.parts.loader import NO_POSITION, TO_ACCEPT, Loader
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import dotted

_log = logging.getLogger("hf_runtime")
_KNOWN = ("torch.", "torchdata.", "builtins")
_DRAWING_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class TorchLoader(Loader):
    replays = True

    @staticmethod
    def handles(value: Any) -> bool:
        is_plain = isinstance(value, data.DataLoader) and not Stateful.handles(value)
        return is_plain or is_a(value, "torchdata.", "StatefulDataLoader")

    @cached_property
    def _is_plain(self) -> bool:
        return not Stateful.handles(self.live)

    @cached_property
    def _watch(self) -> Watch:
        watch = Watch.of(self.live)
        is_replayed = epochs.is_stream(self.live) and (self._is_plain or bool(self.shuffles))
        watch.keeps_dataset = is_replayed and epochs.has_own_state(self.live.dataset)
        return watch

    def check(self) -> None:
        _ = self._watch  # from now on

    def starts(self) -> None:
        self._watch.is_early = True

    def loss(self) -> str | None:
        loader = self.live
        if not all(map(streams.is_seeded, self.shuffles)):
            return (
                "shuffles a stream without a seed, so a resume would find another order, and skip or repeat samples. "
                "Pass shuffle(seed=...), or leave it out of `state` to begin its epoch again"
            )
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            return (
                "yields its batches as they come, so a resume would skip some samples and repeat others. "
                "Turn in_order on, or leave it out of `state` to begin its epoch again"
            )
        if self.shuffles and loader.persistent_workers and epochs.has_own_state(loader.dataset):
            return (
                "reads a shuffled stream through a data set whose state stays in persistent workers, so a resume "
                f"would skip or repeat samples. Turn persistent_workers off. {TO_ACCEPT}"
            )
        return None

    @cached_property
    def current(self) -> Any:
        return {}  # asking a loader for its state starts it, which draws from the random generator

    @cached_property
    def _saved(self) -> Any:
        if self._is_plain:
            return {}
        if self.live._iterator is not None:
            return self.live.state_dict()
        inner, whole = self._watch.loaded
        return whole if inner is self.live.next_iter_state else self.live.next_iter_state or {}

    def capture(self) -> Any:
        watch, name = self._watch, dotted(self.path)
        if watch.epoch is None and not watch.is_early and self._needs_replay(self._saved):
            if self._is_plain:
                self.state.warnings.append(
                    f"{name} has begun no epoch since we first saw it. If one is under way, a resume reads its "
                    "samples a second time. Call restore before you make its iterator."
                )
            elif (
                self._saved and not self._saved.get("_iterator_finished") and not epochs.is_stream(self.live)
            ):
                self.state.warnings.append(
                    self._has_another_order("may have") + " Call restore before it begins."
                )
        watch.is_early = False
        return self._saved

    def _has_another_order(self, verb: str) -> str:
        return (
            f"After a resume, the {type(self.sampler).__name__} of {dotted(self.path)} {verb} another order, so that "
            "the rest of that epoch skips some samples and repeats others."
        )

    def _needs_replay(self, saved: Any) -> bool:
        """Whether its state dict falls short of its position."""
        loader = self.live
        if self.shuffles or (self._watch.epoch and self._watch.epoch.is_cycled):
            return True
        if self._is_plain:  # unless the program resumes it through one of these
            listed = (part.live for part in self.state.parts.values() if type(part) is Loader)
            return not any(each is self.sampler or each is loader.dataset for each in listed)
        if not epochs.is_stream(loader):
            return not (
                self._has_fixed_order
                or loader_counts.has(saved, "_sampler_iter_state", "_index_sampler_state")
            )
        if epochs.has_own_state(loader.dataset) or loader_counts.has(saved, "dataset_iter_state"):
            return False
        return loader.persistent_workers or not Stateful.handles(
            loader.dataset
        )  # none can rewind a worker's stream

    @cached_property
    def _has_fixed_order(self) -> bool:
        """Whether the same settings give the same order."""
        sampler = self.sampler
        draws = isinstance(sampler, _DRAWING_SAMPLERS) or is_a(sampler, "torchdata.", "RandomSampler")
        return type(sampler).__module__.startswith(_KNOWN) and not draws

    @cached_property
    def _batch_size(self) -> int | None:
        """None where a batch sampler of the user's decides."""
        batches = self.live.batch_sampler
        return 1 if batches is None else None if batches is self.sampler else int(batches.batch_size)

    def _settings(self) -> dict[str, Any]:
        """What the saved position means depends on these."""
        loader, sampler = self.live, self.sampler
        is_sized = not epochs.is_stream(loader) and hasattr(loader.dataset, "__len__")
        order = (type(sampler).__name__, getattr(sampler, "seed", None), getattr(sampler, "shuffle", None))
        return {
            "num_workers": loader.num_workers,
            "batch size": self._batch_size,
            "number of samples": len(loader.dataset) if is_sized else None,
            "order": repr(order),
            "shuffle": repr([each.generator.bit_generator.state for each in self.shuffles]),
        }

    def facts(self) -> dict[str, Any]:
        facts = {
            **super().facts(),
            "order": pickle.dumps(epochs.order_of(self.live)),
            "settings": self._settings(),
            "loops": self._watch.loops,
        }
        if self._watch.epoch and self._needs_replay(self._saved):
            facts["replay"] = vars(self._watch.position(self.live, may_be_left=self._is_plain))
        return facts

    def choose(self, source: Source) -> Any:
        self.saved_facts, saved = source.facts(self.path), self.own(source)
        self._order = _order_in(self.saved_facts, saved)
        self._epoch = Epoch(**self.saved_facts["replay"]) if "replay" in self.saved_facts else None
        if not isinstance(saved, dict):
            self.warn_of_new_start(source, NO_POSITION)
            return {}
        if self._epoch is None and saved and (self.shuffles or self._is_plain):
            self._epoch = self._epoch_in(saved, source)
        saved = {} if self._epoch else saved
        batches = self._epoch.batches if self._epoch else loader_counts.batches_in(saved)
        is_over = self._epoch.is_over if self._epoch else not saved or saved.get("_iterator_finished")
        changes = self._changes()
        if changes and self._epoch:
            self._epoch.last_indices = None
        for name in () if is_over else changes.keys() - {"num_workers", "batch size"}:
            source.warnings.append(
                f"{dotted(self.path)} {changes[name]}, so this epoch may skip or repeat samples."
            )
        is_moved = self.is_moved(source)
        reason = self.moved(source) if is_moved else changes.get("num_workers") or changes.get("batch size")
        if reason is None:
            if not (self._epoch or is_over or epochs.is_stream(self.live)) and self._needs_replay(saved):
                source.warnings.append(self._has_another_order("may have"))
            return saved
        if is_over and not (saved and epochs.has_own_state(self.live.dataset)):
            return {}
        if batches is not None and self._has_same_place(saved, source, is_moved, changes):
            return (
                saved if saved and epochs.is_stream(self.live) else self._carry_over(saved, batches, source)
            )
        self._epoch = None
        self.warn_of_new_start(source, reason, batches)
        return {}

    def _changes(self) -> dict[str, str]:
        changes = {}
        for name, now in self._settings().items():
            if (then := self.saved_facts.get("settings", {}).get(name)) not in (None, now):
                is_seed = name == "shuffle"
                changes[name] = (
                    "shuffles by another seed now"
                    if is_seed
                    else f"had {then} as its {name}, and has {now} now"
                )
        return changes

    def is_moved(self, source: Source) -> bool:
        """Not where each rank reads all of the data, as the stages of a pipeline may."""
        if not super().is_moved(source):
            return False
        is_dealt = "share" in self.saved_facts or isinstance(self.sampler, data.DistributedSampler)
        is_whole = isinstance(self.sampler, data.SequentialSampler) and "settings" in self.saved_facts
        return is_dealt or not is_whole or "number of samples" in self._changes()

    def _epoch_in(self, saved: dict[str, Any], source: Source) -> Epoch | None:
        """For an epoch that nobody followed, from the loader's own count."""
        if (batches := loader_counts.batches_in(saved)) is None:
            source.warnings.append(f"{dotted(self.path)} skips the samples that were in its shuffle buffer.")
            return None
        if type(number := loader_counts.by_name(saved).get("epoch")) is int:
            self._order.setdefault(("stream 0", "epoch"), number)
        return Epoch(batches=batches, is_over=saved["_iterator_finished"])

    def _has_same_place(self, saved: Any, source: Source, is_moved: bool, changes: dict[str, str]) -> bool:
        """Whether the samples come in the same order on these ranks and workers, and in these batches."""
        loader = self.live
        if epochs.is_stream(loader):  # each rank and each worker has a part of its own
            counts_samples = bool(saved) and Stateful.handles(loader.dataset)
            return not (is_moved or "num_workers" in changes) and (
                counts_samples or not (saved or loader.num_workers)
            )
        if Stateful.handles(loader.dataset) or (
            self._batch_size is None and changes.keys() != {"num_workers"}
        ):
            return False
        if is_moved:
            # A DistributedSampler deals one order out in turn, so the ranks together have read a prefix of it.
            is_dealt = isinstance(self.sampler, data.DistributedSampler) and "share" in self.saved_facts
            is_in_step = not outlines.differs(loader_counts.counts(source.merged(self.path)))
            return is_dealt and is_in_step and self._has_fixed_order
        if self._epoch:  # with workers, torch draws the order at another moment
            return self._has_fixed_order or (len(self._epoch.draws) == 1) == bool(loader.num_workers)
        return self._has_fixed_order or is_a(self.sampler, "torchdata.", "RandomSampler")

    def _carry_over(self, saved: Any, batches: int, source: Source) -> Any:
        rank, ranks = Loader.facts(self).get("share", (0, 1))
        size = self._batch_size or 1
        saved_size = self.saved_facts.get("settings", {}).get("batch size") or size
        counted = loader_counts.samples_in(saved, saved_size)  # torch's own BatchSampler counts only batches
        read = (batches * saved_size if counted is None else counted) * self.saved_facts.get(
            "share", (0, ranks)
        )[1]
        unit = size if counted is None else 1
        samples = read // (ranks * unit) * unit
        if (
            self._batch_size
            and not epochs.is_stream(self.live)
            and hasattr(self.sampler, "__len__")
            and read >= min(len(self.live.dataset), len(self.sampler) * ranks)
        ):
            samples = len(self.sampler)
        elif samples * ranks < read:
            source.warnings.append(
                f"{dotted(self.path)} had read {read} samples of its epoch, which do not divide among the ranks and "
                f"batches of this job. The last {read - samples * ranks} of them are read a second time."
            )
        if self._epoch is None:
            return loader_counts.recounted(saved, samples, -(-samples // size), self.live.num_workers, rank)
        self._epoch.batches, self._epoch.last_indices = -(-samples // size), None
        return {}

    def load(self, saved: Any) -> None:
        loader, watch = self.live, self._watch
        epochs.set_order(loader, self._order)
        watch.loops = self.saved_facts.get("loops", [])
        if self._is_plain:
            loader._iterator = None
        else:
            loader.next_iter_state = None
            if is_a(self.sampler, "torchdata.", "StatefulDistributedSampler"):
                saved = loader_counts.without_stale_count(saved)
            loader.load_state_dict(saved)
            watch.loaded = loader.next_iter_state, saved if loader.next_iter_state else {}
        watch.epoch, watch.resume, watch.must_rewind, watch.is_early = self._epoch, None, bool(saved), True
        if self._epoch is not None:
            watch.resume = functools.partial(
                _replay, self._epoch, self._order, self._has_another_order("has")
            )
        elif saved:
            watch.resume = _go_on


def _go_on(loader: Any, make: epochs.Make) -> Any:
    saved = loader.next_iter_state
    with epochs.without_a_trace(loader):
        iterator = make()
    loader_counts.undo_double_count(iterator, saved)
    return iterator


def _replay(epoch: Epoch, order: epochs.Order, warning: str, loader: Any, make: epochs.Make) -> Any:
    watch = Watch.of(loader)
    if epoch.is_over or epochs.has_moved_on(loader, epoch, order):
        return watch.begin_after(loader, make, epoch)
    if epochs.is_stream(loader):
        _log.info("Reading the first %d batches of a stream again, to find its place.", epoch.batches)
    with progress.phase("restoring"), epochs.without_a_trace(loader):
        iterator = watch.replay(loader, make, epoch)
    assert watch.epoch is not None
    if epoch.last_indices is not None and repr(watch.epoch.last_indices) != repr(epoch.last_indices):
        _log.warning("%s Give it state_dict and load_state_dict.", warning)
    return iterator


def _order_in(facts: dict[str, Any], saved: Any) -> epochs.Order:
    if "order" in facts:
        order: epochs.Order = pickle.loads(facts["order"])
        return order
    if isinstance(saved, data.DataLoader):  # versions 1 and 2 pickled a plain one whole
        return epochs.order_of(saved)
    generators = facts.get("generators", {})
    order = {
        (key, "generator"): torch.tensor(list(each), dtype=torch.uint8) for key, each in generators.items()
    }
    return order | ({("sampler", "epoch"): facts["epoch"]} if "epoch" in facts else {})
