"""A place in one pass over a loader, and the way back to it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from hf_runtime._trainers import order, rng


@dataclasses.dataclass
class Position:
    taken: int = 0
    """Batches, after those `skipped` samples."""
    draws_at_start: Any = None
    draws_at_first: Any = None
    draws_at_latest: Any = None
    cut: dict[str, Any] | None = None
    shuffle: dict[str, Any] | None = None
    """The order of the samples, where it is known."""
    skipped: int = 0
    """The samples of all ranks that were trained on under another cut."""

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Position":
        known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        if cut := known.get("cut"):
            known["cut"] = {key: cut[key] for key in ("ranks", "batch", "samples")}
        return cls(**known)

    @property
    def has_begun(self) -> bool:
        return bool(self.taken or self.skipped)

    def fitted(self, loader: Any, ranks: int, warn: Callable[..., None]) -> "Position":
        """The same place for this loader, which may be cut otherwise than the one that was saved."""
        then, now = self.cut, order.cut_of(loader, ranks)
        if not self.has_begun or then in (None, now):
            return self
        assert then is not None
        done = self.skipped + self.taken * then["ranks"] * then["batch"]
        moved = dataclasses.replace(self, taken=0, skipped=done, cut=now, draws_at_latest=self.draws_at_first)
        if self.shuffle and order.is_known(loader):
            if then["samples"] != now["samples"]:
                warn(
                    "The data set had %d samples, and now has %d. This epoch leaves out the %d indices that it has "
                    "trained on, which is right if the samples have kept their indices.",
                    *(then["samples"], now["samples"], done),
                )
            return moved
        if order.is_stream(loader) and order.is_dispatched(loader):
            repeated = done % now["batch"]
            if then["batch"] != now["batch"] and loader.num_workers > 1:
                warn(
                    "The workers take turns by batches, whose size has changed. Up to %d samples around number %d "
                    "of this epoch are repeated or skipped.",
                    *(max(then["batch"], now["batch"]) * loader.num_workers, done),
                )
            elif repeated:
                warn(
                    "The stream goes on at a whole batch, so the %d sample(s) before number %d repeat.",
                    repeated,
                    done,
                )
            return dataclasses.replace(moved, skipped=done - repeated)
        taken = done // (now["ranks"] * now["batch"])
        warn(
            "This epoch had trained on %d samples, in %d rank(s) with batches of %d, and goes on after the first %d, in "
            "%d with batches of %d. Its order is not one that `attach` can cut anew. If that has changed, up to %d "
            "samples repeat, and as many others are skipped in this epoch.",
            *(done, then["ranks"], then["batch"], taken * now["ranks"] * now["batch"]),
            *(now["ranks"], now["batch"], done),
        )
        return dataclasses.replace(moved, taken=taken, skipped=0, shuffle=None)

    def rest(self, loader: Any) -> order.Rest | None:
        """The batches of indices that take the sampler's place in this pass."""
        return order.Rest(loader, self.shuffle, self.skipped) if self.skipped and self.shuffle else None

    # The rest is for Accelerate's loaders, which start a pass in the first fetch, and read one batch ahead.

    def take(self, loader: Any, batches: Iterator[Any], ranks: int) -> Any:
        before = rng.capture([loader])
        batch = next(batches)
        if not self.has_begun:
            self.cut, self.shuffle = (
                order.cut_of(loader, ranks),
                order.describe(loader, before, starts_pass=True),
            )
        if not self.taken and not (self.skipped and order.is_stream(loader)):
            self.draws_at_first = before
        self.draws_at_latest = before
        self.taken += 1
        return batch

    def batches_left(self, loader: Any) -> int:
        """For a loader that has a length."""
        if (rest := self.rest(loader)) is not None:
            return max(-(-len(rest) // _read_at_once(loader)) - self.taken, 0)
        cut = self.cut or {"ranks": 1, "batch": 1}
        return max(len(loader) - self.taken - int(self.skipped // (cut["ranks"] * cut["batch"])), 0)

    def return_to(self, loader: Any, skip: Callable[[Any, int], Any]) -> tuple[Any, Iterator[Any]]:
        """A loader for the rest of the pass, and its batches. `skip` is like `skip_first_batches`.

        The first fetch shuffles, and the latest had already made the batch that comes next. So two fetches
        are made again, each with the random state of its time, and their batches are dropped.
        """
        now = rng.capture([loader])
        replayed = [self.draws_at_first, self.draws_at_latest][: self.taken]
        count = self.taken - len(replayed)
        # Of a sampler's batches, Accelerate skips `count` even where one rank reads for all.
        source = skip(loader, count if order.is_stream(loader) else count * _read_at_once(loader))
        if "iteration" in vars(loader):  # older releases of Accelerate give the copy epoch 0
            source.iteration = vars(loader)["iteration"]
        if (rest := self.rest(loader)) is not None:
            source.batch_sampler.batch_sampler = rest
        elif self.skipped and self.cut:
            source.base_dataloader = _Later(source.base_dataloader, self, loader)
        if replayed and replayed[0] and replayed[0]["running"] and not order.is_stream(loader):
            iter(rng.inner(source))  # persistent workers had drawn their seed before that pass shuffled
        batches = iter(source)
        for state in replayed:
            rng.restore(state or now, [loader])
            next(batches, None)
        rng.restore(now, [loader])
        return source, batches


def _read_at_once(loader: Any) -> int:
    return loader.state.num_processes if order.is_dispatched(loader) and not loader.split_batches else 1


class _Later:
    """Stands for the loader from which Accelerate dispatches a stream, and leaves out the skipped samples."""

    def __init__(self, base: Any, position: Position, loader: Any) -> None:
        self._base, self._position, self._loader = base, position, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __iter__(self) -> Iterator[Any]:
        position, now = self._position, rng.capture([self._loader])
        assert position.cut is not None
        rng.restore(position.draws_at_first or now, [self._loader])
        batches = iter(self._base)
        for _ in range(position.skipped // position.cut["batch"]):
            next(batches, None)
        rng.restore(now, [self._loader])
        yield from batches
