"""One rank's place in its training data under Lightning.

Lightning gives every rank the first one's loader state, loads it before it has told the sampler the epoch,
and saves it one batch ahead where a loader has no length. A loader without a state it starts again.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from hf_runtime._checkpoint.state.parts import loader_counts
from hf_runtime._trainers import order, rng, streams
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.position import Position
from hf_runtime._trainers.resume import Resume


class Loaders:
    def __init__(self, trainer: Any, resume: Callable[[], Resume]) -> None:
        self._trainer, self._fit, self._resume = trainer, trainer.fit_loop, resume
        self._shuffles: dict[int, Any] = {}
        self._is_returning = False
        self._followed: list[_Followed] = []
        around(self._fit, "_load_combined_loader_states", self._follow)

    @property
    def training(self) -> list[Any]:
        return [] if self._fit._combined_loader is None else list(self._fit._combined_loader.flattened)

    @property
    def every(self) -> list[Any]:
        validation = self._fit.epoch_loop.val_loop._combined_loader
        return self.training + ([] if validation is None else list(validation.flattened))

    @property
    def read_ahead(self) -> bool:
        return bool(getattr(self._fit._data_fetcher, "batches", None))

    def capture(self) -> dict[str, Any]:
        return {
            "states": copy.deepcopy([each.state_dict() for each in self.training if streams.has_state(each)]),
            "passes": [vars(each.position) | {"count": each.passes} for each in self._followed],
            "shuffles": rng.storable(self._shuffles),
            "draws": rng.storable(rng.capture(self.training)),
        }

    def _states(self, saved: dict[str, Any]) -> list[Any]:
        """For each loader, its own state if that can be relied on."""
        stateful = [each for each in self.training if streams.has_state(each)]
        pairs = zip(stateful, saved["states"], strict=True) if len(stateful) == len(saved["states"]) else ()
        states = {id(each): own for each, own in pairs if _knows_its_place(each, own, self._resume())}
        return [states.get(id(each)) for each in self.training]

    def restore_between_epochs(self, saved: dict[str, Any]) -> None:
        rng.warn_of_workers(self.training, mid_epoch=False)
        for followed, state in zip(self._followed, self._states(saved), strict=True):
            loader = followed.loader
            if state is not None:
                loader.load_state_dict(state)
                if getattr(loader, "next_iter_state", None) is not None:
                    batches = iter(loader)  # or torchdata would spend the next pass on the old one's rest
                    if not order.is_stream(loader):
                        next(batches, None)
                streams.forget_place(loader)

    def fit(self, saved: dict[str, Any], ranks: int, done: int) -> dict[str, Any]:
        """`saved` for this run's ranks and batches, with the number of batches that are then `done`."""
        world, warn = self._trainer.world_size, self._resume().warn
        passes = saved.get("passes", [])
        if len(passes) != len(self._followed):  # version 1, which knew only of loaders with a state
            cuts = [order.cut_of(loader, world) for loader in self.training]
            passes = [
                {"taken": done, "cut": cut | {"ranks": ranks} if ranks != world else cut} for cut in cuts
            ]
        then = [Position.from_stored(each) for each in passes]
        now = [each.fitted(loader, world, warn) for each, loader in zip(then, self.training, strict=True)]
        if all(old is new for old, new in zip(then, now, strict=True)):
            return saved | {"positions": now, "done": done}
        # The loader that ends the epoch counts its batches.
        lengths = [
            len(each) if hasattr(each, "__len__") and not order.is_stream(each) else None
            for each in self.training
        ]
        index = lengths.index(length) if (length := self._fit._data_fetcher.length) in lengths else 0
        rest = now[index].rest(self.training[index])
        done = max(len(self.training[index]) - len(rest), 0) if rest is not None else now[index].taken
        return saved | {"positions": now, "done": done, "is_recut": True}

    def restore_within_epoch(self, saved: dict[str, Any]) -> dict[str, Any]:
        """`saved` is from `fit`. Returns what `capture` gives before the next batch is read."""
        fetcher, was_ahead = self._fit._data_fetcher, self.read_ahead
        progress = self._fit.epoch_loop.batch_progress
        rng.warn_of_workers(self.training, mid_epoch=True)
        for followed, position, state in zip(
            self._followed, saved["positions"], self._states(saved), strict=True
        ):
            # torchdata's state is that of one rank under one cut. Other libraries' may be cut anew.
            if hasattr(followed.loader, "next_iter_state") and (saved.get("is_recut") or position.skipped):
                state = None
            if state is None and position.draws_at_start is None and not _is_fixed(followed.loader):
                self._resume().warn(
                    "The checkpoint has no record of this epoch's order. If that is random, the samples of up to "
                    "%d batches repeat, and as many others are skipped in this epoch.",
                    position.taken,
                )
            followed.expect(position, state)
        self._shuffles, self._is_returning = dict(saved["shuffles"]), True
        try:
            fetcher.iterator = iter(fetcher.combined_loader)
        finally:
            self._is_returning = False
        for followed, each in zip(self._followed, saved.get("passes", ()), strict=False):
            followed.passes = each["count"]
        iterator = fetcher.combined_loader._iterator
        iterator._idx = progress.current.ready
        if hasattr(iterator, "_consumed"):  # a short loader starts again until the longest has ended
            iterator._consumed = [each.passes > 1 for each in self._followed]
        fetcher.reset()
        captured = self.capture() | {"draws": saved["draws"]}
        if was_ahead:
            (rng.restore_loaders if saved.get("is_recut") else rng.restore)(saved["draws"], self.training)
            try:
                fetcher.batches = [next(fetcher.iterator)]
            except StopIteration:  # Lightning would take it for the end of training
                self._resume().warn(
                    "The training data ends before the checkpoint's place, so the next epoch begins."
                )
                progress.is_last_batch = True
        fetcher.fetched = progress.current.ready + was_ahead
        return captured

    def _follow(self, original: Any) -> None:
        """Lightning has made its loaders, and is about to start a pass."""
        combined = self._fit._combined_loader
        order.check(self.training, self._resume().refuse)
        self._followed = [_Followed(loader, self._trainer.world_size) for loader in self.training]
        if "_followed" not in vars(combined):
            kind = type(combined)

            def begin(own: Any) -> Any:
                real, own._flattened = own._flattened, own._followed
                for each in own._followed:
                    each.passes = 0
                try:
                    return kind.__iter__(own)
                finally:
                    own._flattened = real

            combined.__class__ = type(kind.__name__, (kind,), {"__iter__": begin})
        combined._followed = self._followed
        # To split a sampler among ranks, Lightning lists it anew whenever a pass starts, a resumed one too.
        for index, loader in enumerate(self.training):
            listed = getattr(_sampler_of(loader), "dataset", None)
            if type(listed).__name__ == "_DatasetSamplerWrapper" and "reset" not in vars(listed):
                around(listed, "reset", functools.partial(self._shuffle, index, loader))
        original()

    def _shuffle(self, index: int, loader: Any, original: Any) -> None:
        if self._is_returning and index in self._shuffles:
            rng.restore(self._shuffles[index], [loader])
        else:
            self._shuffles[index] = rng.capture([loader]) | {"running": []}
        if inner := order.wrapped_by_lightning(sampler := _sampler_of(loader)):
            sampler.dataset.listed_from = inner.generator.get_state()
        original()


class _Followed:
    """Stands for one training loader in Lightning's iterator, and counts its batches."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self.loader, self._ranks = loader, ranks
        self.position, self.passes = Position(), 0
        self._expected: tuple[Any] | None = None
        self._has_loaded = False

    def __len__(self) -> int:
        return len(self.loader)

    def expect(self, position: Position, state: Any) -> None:
        """The next pass goes on from there: by the loader's own `state`, or else by starting as it did then."""
        self.position, self._expected = position, (state,)

    def __iter__(self) -> Iterator[Any]:
        expected, self._expected = self._expected, None
        self.passes += 1
        if expected is None:
            if self._has_loaded:
                streams.forget_place(self.loader)
            self.position = Position(draws_at_start=self._draws(), cut=order.cut_of(self.loader, self._ranks))
            return self._counted(iter(self.loader), self.position)
        now = rng.capture()
        batches = self._replay() if expected[0] is None else self._load(expected[0])
        rng.restore(now)
        return self._counted(batches, self.position)

    def _draws(self) -> Any:
        return rng.storable(rng.capture([self.loader]))

    def _counted(self, batches: Iterator[Any], position: Position) -> Iterator[Any]:
        if not position.has_begun:
            position.draws_at_first = self._draws()
        for batch in batches:
            if not position.has_begun:
                # Workers are given their indices as the pass starts.
                is_early = bool(getattr(self.loader, "num_workers", 0))
                before = position.draws_at_start if is_early else position.draws_at_first
                position.shuffle = order.describe(self.loader, before, starts_pass=is_early)
            position.taken += 1
            yield batch

    def _load(self, state: Any) -> Iterator[Any]:
        loader, self._has_loaded = self.loader, True
        if self.position.draws_at_first:
            rng.restore_loaders(self.position.draws_at_first, [loader])  # the epoch that a hook had set
        loader.load_state_dict(state)
        batches: Iterator[Any] = iter(loader)
        if "_num_yielded" in state and hasattr(loader, "next_iter_state"):
            # torchdata counts the batches that it reads to catch up a second time, so the next resume would skip.
            loader._iterator._num_yielded = state["_num_yielded"]
        return batches

    def _replay(self) -> Iterator[Any]:
        """Samples that have an index are not loaded again, but for one batch, which makes the sampler shuffle."""
        loader, position = self.loader, self.position
        if position.draws_at_start:
            if rng.workers_run(loader) and not position.draws_at_start["running"]:
                loader._iterator = None  # they are to draw their seed again
            rng.restore(position.draws_at_start, [loader])
        is_indexed = isinstance(loader, DataLoader) and not order.is_stream(loader)
        unread = max(position.taken - 1, 0) if is_indexed and not streams.has_state(loader.dataset) else 0
        batches = _with_indices(loader, position.rest(loader), unread) if is_indexed else iter(loader)
        if position.draws_at_first:
            rng.restore(position.draws_at_first, [loader])
        for _ in itertools.islice(batches, position.taken - unread):
            pass
        return batches


class _Once:
    """A loader's indices, but in one pass `others` if there are any, and without the first `count`."""

    def __init__(self, usual: Any, others: Any, count: int) -> None:
        self._usual, self._others, self._count = usual, others, count
        self._is_used = False

    def __iter__(self) -> Iterator[Any]:
        usual: Iterator[Any] = iter(self._usual)
        return usual if self._is_used else self._rest(usual)  # torch drops its first iterator unread

    def _rest(self, usual: Iterator[Any]) -> Iterator[Any]:
        self._is_used = True
        yield from itertools.islice(usual if self._others is None else self._others, self._count, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def __len__(self) -> int:
        return len(self._usual)


def _with_indices(loader: Any, others: Any, count: int) -> Iterator[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    usual = getattr(loader, name)
    vars(loader)[name] = once = _Once(usual, others, count)
    if rng.workers_run(loader):
        loader._iterator._index_sampler = once
    try:
        return iter(loader)  # type: ignore[no-any-return]
    finally:
        vars(loader)[name] = usual


def _knows_its_place(loader: Any, state: Any, resume: Resume) -> bool:
    if not hasattr(loader, "next_iter_state"):  # not torchdata's
        return True
    if order.is_stream(loader):
        has_state = streams.has_state(loader.dataset) or loader_counts.has(state, "dataset_iter_state")
        return has_state and streams.state_suffices(loader, resume)
    sampler = _sampler_of(loader)
    return (
        _is_fixed(loader) or streams.has_state(sampler) or type(sampler).__module__.startswith("torchdata.")
    )


def _is_fixed(loader: Any) -> bool:
    """Whether the order is the same without a record of the random state."""
    return isinstance(_sampler_of(loader), SequentialSampler | DistributedSampler)


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return getattr(loader, "sampler", None)
    is_plain = isinstance(batches, BatchSampler) and not streams.has_state(batches)
    return getattr(batches, "sampler", batches) if is_plain else batches
