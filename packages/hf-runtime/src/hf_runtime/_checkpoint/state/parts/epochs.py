"""Follows a DataLoader through its epoch, so that another process can go the same way to the same batch.

That is for what has no state to load: a plain DataLoader, a sampler that draws its order, a shuffle buffer.
"""

import contextlib
import functools
import gc
import itertools
import logging
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils import data

from hf_runtime._checkpoint.state import randomness
from hf_runtime._checkpoint.state.parts import script_loops, streams
from hf_runtime._checkpoint.state.parts.base import Generator, Stateful, is_a

_log = logging.getLogger("hf_runtime")
_watches: "weakref.WeakKeyDictionary[Any, Watch]" = weakref.WeakKeyDictionary()
Make = Callable[[], Any]
Order = dict[tuple[str, str], Any]


@dataclass
class Epoch:
    """Its fields are stored, as a dict."""

    draws: list[bytes] = field(default_factory=list)
    """The random state as the iterator was made, and as it was first asked. Empty if we came too late."""
    dataset: bytes | None = None
    """The state of a data set of the user's own: as the epoch began, if that is a stream."""
    reuses_workers: bool = False
    batches: int = 0
    last_indices: Any = None
    is_over: bool = False
    is_cycled: bool = False
    """Whether `itertools.cycle` reads it, and so goes round this epoch's batches for ever."""


def is_held_by_cycle(iterator: Any) -> bool:
    """It searches the whole heap."""
    return any(isinstance(each, itertools.cycle) for each in gc.get_referrers(iterator))


def sampler_of(loader: Any) -> Any:
    """The one that decides the order."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", loader)
    while isinstance(sampler, data.BatchSampler) and type(sampler).__module__.startswith(
        ("torch.", "torchdata.")
    ):
        sampler = sampler.sampler
    return sampler


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def has_own_state(dataset: Any) -> bool:
    return Stateful.handles(dataset) and not is_a(dataset, "datasets.", "IterableDataset")


def _sources(loader: Any) -> dict[str, Any]:
    sources = {"loader": loader, "sampler": sampler_of(loader), "dataset": loader.dataset}
    return sources | {f"stream {number}": each for number, each in enumerate(streams.inside(loader.dataset))}


def _generators(source: Any) -> dict[str, Any]:
    own = getattr(source, "__dict__", {})
    return {
        name: each
        for name, each in own.items()
        if Generator.handles(each) or is_a(each, "numpy.", "RandomState")
    }


def order_of(loader: Any) -> Order:
    """What decides its order and is in no state dict: its generators, and what `set_epoch` sets."""
    found: Order = {}
    for key, source in _sources(loader).items():
        found |= {(key, name): Generator.state_of(each) for name, each in _generators(source).items()}
        if type(epoch := getattr(source, "epoch", None)) is int:
            found[key, "epoch"] = epoch
    return found


def set_order(loader: Any, order: Order) -> None:
    sources = _sources(loader)
    for (key, name), saved in order.items():
        if (source := sources.get(key)) is None:
            continue
        if name in (generators := _generators(source)):
            Generator.put(generators[name], saved)
        elif name == "epoch" and getattr(source, name, saved) != saved:
            with contextlib.suppress(AttributeError):  # it works that out itself
                getattr(source, "set_epoch", functools.partial(setattr, source, name))(saved)


def has_moved_on(loader: Any, saved: Epoch, restored: Order) -> bool:
    """Whether the program has set another epoch since the restore."""
    orders = [restored, *(pickle.loads(each)[1] for each in saved.draws[:1])]
    numbers = ((key, number) for key, number in order_of(loader).items() if key[1] == "epoch")
    return any(all(each.get(key, number) != number for each in orders) for key, number in numbers)


def _draws(loader: Any) -> bytes:
    return pickle.dumps((randomness.capture(), order_of(loader)))


def _set_draws(loader: Any, draws: bytes) -> None:
    shared, order = pickle.loads(draws)
    randomness.restore(shared)
    set_order(loader, order)


@contextlib.contextmanager
def without_a_trace(loader: Any) -> Iterator[None]:
    """An iterator draws its seeds when it is made. The uninterrupted run drew these before the save."""
    before = _draws(loader)
    try:
        yield
    finally:
        _set_draws(loader, before)


class Watch:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.resume: Callable[[Any, Make], Any] | None = None
        """Makes the next iterator, after a restore."""
        self.must_rewind = False
        self.keeps_dataset = False
        """Whether an epoch may be gone through again, and so needs the data set's state from its start."""
        self.is_early = False
        """Whether the last look at it was a restore."""
        self.loaded: tuple[Any, Any] = None, {}
        """What a StatefulDataLoader keeps for its next iterator, and the state dict that a subclass made of that."""
        self._iterator: Callable[[], Any] = lambda: None
        self._may_be_cycled, self._script = True, script_loops.ScriptLoops()
        self.loops: list[Any] = []
        """The script's, as the latest epoch began."""

    @staticmethod
    def of(loader: Any) -> "Watch":
        if loader not in _watches:
            _watches[loader] = Watch()
            _patch(_maker(type(loader)))
        return _watches[loader]

    def position(self, loader: Any, *, may_be_left: bool) -> Epoch:
        """A program may leave a plain loader after its last batch, and never ask for one more."""
        assert self.epoch is not None
        if self.resume:
            return self.epoch
        epoch = replace(self.epoch)
        if may_be_left and self._iterator() is None and not is_stream(loader):
            with contextlib.suppress(TypeError):  # its sampler has no length
                epoch.is_over |= epoch.batches >= len(loader)
        if has_own_state(loader.dataset) and (epoch.is_over or not is_stream(loader)):
            epoch.dataset = pickle.dumps(loader.dataset.state_dict())
        return epoch

    def begin(self, loader: Any, make: Make) -> Any:
        resume, self.resume, then, self.loops = self.resume, None, self.loops, self._script.now()
        if resume and (script_loops.compare(self.loops, then) or 0) < 0:
            fix = "Keep its counter in `state`, and start it from there"
            _log.warning(
                "The script's loop (%s) begins again with epochs that are done. %s.", then[0][0], fix
            )
        if resume:
            return resume(loader, make)
        for stream in streams.inside(loader.dataset) if self.must_rewind else ():
            streams.rewind(stream)
        self.must_rewind = False
        epoch = self._new_epoch(loader)
        return self.follow(loader, make(), epoch)

    def begin_after(self, loader: Any, make: Make, saved: Epoch) -> Any:
        if saved.is_over and saved.dataset is not None:
            loader.dataset.load_state_dict(pickle.loads(saved.dataset))
        self.must_rewind = True
        if not loader.persistent_workers:
            return self.begin(loader, make)
        with without_a_trace(loader):  # the uninterrupted run has its workers already
            iterator = self.begin(loader, make)
        iterator._reset(loader)
        return iterator

    def _new_epoch(self, loader: Any) -> Epoch:
        dataset = pickle.dumps(loader.dataset.state_dict()) if self.keeps_dataset else None
        return Epoch([_draws(loader)], dataset)

    def follow(self, loader: Any, iterator: Any, epoch: Epoch) -> Any:
        """With no strong reference to it, so that its workers end when the program drops it."""
        self.epoch, self._iterator = epoch, weakref.ref(iterator)
        kind, me, its_loader = type(iterator), weakref.proxy(iterator), weakref.ref(loader)
        this, seen = self._iterator, list[Any]()
        is_repeating = False

        def next_data() -> Any:
            nonlocal is_repeating
            if self.resume and self._iterator is this:
                self._go_on_with(epoch)
            if len(epoch.draws) == 1 and not me._num_workers and (live := its_loader()) is not None:
                epoch.draws.append(_draws(live))  # a sampler draws only when it is first asked
            if self._may_be_cycled and not epoch.is_cycled:  # a look at one batch settles nothing
                self._may_be_cycled = not epoch.batches
                epoch.is_cycled = not epoch.batches and is_held_by_cycle(this())
            try:
                batch = None if is_repeating else kind._next_data(this())
            except StopIteration:
                if not (is_repeating := bool(seen) and is_held_by_cycle(this())):
                    epoch.is_over = True
                    raise
            if is_repeating:  # what the cycle would do from here, but counted
                epoch.batches %= len(seen)
                batch = seen[epoch.batches]
            elif epoch.is_cycled:
                seen.append(batch)
            epoch.batches += 1
            return batch

        def next_index() -> Any:
            epoch.last_indices = kind._next_index(this())
            return epoch.last_indices

        def reset(loader: Any, *arguments: Any, **options: Any) -> None:
            following = self._new_epoch(loader)
            following.reuses_workers = True
            kind._reset(self.follow(loader, this(), following), loader, *arguments, **options)

        vars(iterator).update(_next_data=next_data, _next_index=next_index, _reset=reset)
        return iterator

    def _go_on_with(self, epoch: Epoch) -> None:
        """The program has kept its iterator through a restore, as it may to get past bad batches."""
        _log.warning(
            "An iterator from before the restore goes on with its batch %d, so the samples since the restored step "
            "are not read again. To read them, make a new iterator.",
            epoch.batches,
        )
        if self.epoch is None:  # the loader itself keeps the restored position, for its next iterator
            self._iterator = lambda: None
        else:
            self.epoch, self.resume = epoch, None

    def replay(self, loader: Any, make: Make, saved: Epoch) -> Any:
        """An iterator whose next batch follows those that `saved` had. Call it without a trace."""
        if saved.dataset is not None:
            loader.dataset.load_state_dict(pickle.loads(saved.dataset))
        for stream in streams.inside(loader.dataset):
            streams.rewind(stream)
        iterator = make() if saved.reuses_workers and loader.persistent_workers else None
        for draws in saved.draws[:1]:
            _set_draws(loader, draws)
        epoch = Epoch(saved.draws[:1], saved.dataset, iterator is not None, is_cycled=saved.is_cycled)
        if iterator is None:
            iterator = self.follow(loader, make(), epoch)
        else:
            type(iterator)._reset(self.follow(loader, iterator, epoch), loader)
        for draws in saved.draws[1:]:
            _set_draws(loader, draws)
            epoch.draws.append(draws)
        if not (
            is_stream(loader) or saved.is_cycled
        ):  # no sample is read, but for those that workers have begun
            skipped = max(saved.batches - getattr(iterator, "_send_idx", 0), 0)
            for epoch.last_indices in itertools.islice(iterator._sampler_iter, skipped):
                epoch.batches += 1
        with contextlib.suppress(StopIteration):
            while epoch.batches < saved.batches:
                next(iterator)
        return iterator


def _maker(kind: type) -> Any:
    return next(each for each in kind.__mro__ if "_get_iterator" in vars(each))


@functools.cache
def _patch(maker: Any) -> None:
    """On the class, so that a loader can still be copied or pickled. Those that we do not watch pass through."""
    original = maker._get_iterator

    @functools.wraps(original)
    def get_iterator(loader: Any) -> Any:
        watch = _watches.get(loader) if _maker(type(loader)) is maker else None
        return watch.begin(loader, lambda: original(loader)) if watch else original(loader)

    maker._get_iterator = get_iterator
