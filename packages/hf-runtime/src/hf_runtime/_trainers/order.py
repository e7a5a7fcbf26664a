"""The order of an epoch's samples over all ranks, so that its rest can be cut anew for other ranks or batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from hf_runtime._trainers import rng

# Only these classes themselves are known to give each sample once, in one order for all ranks.
_SEQUENTIAL = "torch.SequentialSampler"
_DISTRIBUTED = ("torch.DistributedSampler", "torchdata.StatefulDistributedSampler")
_RANDOM, _SEEDABLE, _STATEFUL = (
    "torch.RandomSampler",
    "accelerate.SeedableRandomSampler",
    "torchdata.RandomSampler",
)
_BATCHING = ("torch.BatchSampler", "torchdata.BatchSampler")


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def is_dispatched(loader: Any) -> bool:
    """Accelerate's first rank then reads the batches of all."""
    return hasattr(loader, "_fetch_batches")


def check(loaders: Iterable[Any], refuse: Callable[[str, str], None]) -> None:
    if any(not getattr(each, "in_order", True) and each.num_workers > 1 for each in loaders):
        refuse("With a loader's `in_order=False`, a resume skips and repeats samples", "Leave that out")


def cut_of(loader: Any, ranks: int) -> dict[str, Any]:
    """How a pass is cut: each of `ranks` takes `batch` samples at a time. A size that nothing states counts as 1."""
    shard, batching = getattr(loader, "batch_sampler", None), _batching(loader)
    batch = getattr(batching, "batch_size", None) or getattr(loader, "batch_size", None) or 1
    if is_dispatched(loader):
        ranks = 1 if loader.split_batches else ranks
    elif is_known(loader):
        ranks = _share(loader)[1]
    else:
        ranks = getattr(shard, "num_processes", ranks)
    if getattr(shard, "split_batches", False):
        batch //= ranks
    dataset = getattr(loader, "dataset", loader)
    samples = len(dataset) if hasattr(dataset, "__len__") and not is_stream(loader) else None
    return {"ranks": ranks, "batch": batch, "samples": samples}


def is_known(loader: Any) -> bool:
    batching = _batching(loader)
    if is_stream(loader) or _kind(batching) not in _BATCHING:
        return False
    sampler = wrapped_by_lightning(batching.sampler) or batching.sampler
    if _kind(sampler) in (_RANDOM, _SEEDABLE, _STATEFUL):
        return not sampler.replacement and len(sampler) == len(loader.dataset)
    if _kind(sampler) in _DISTRIBUTED:  # under Accelerate it would be split twice
        return rng.inner(loader) is loader and len(sampler.dataset) == len(loader.dataset)
    return _kind(sampler) == _SEQUENTIAL and len(sampler) == len(loader.dataset)


def wrapped_by_lightning(sampler: Any) -> Any:
    """torchdata's random sampler, whose order Lightning lists, and then shuffles again to deal it out."""
    inner = sampler.dataset._sampler if type(sampler).__name__ == "DistributedSamplerWrapper" else None
    return inner if _kind(inner) == _STATEFUL else None


def describe(loader: Any, before: dict[str, Any], *, starts_pass: bool) -> dict[str, Any] | None:
    """A few values from which the order follows, for a pass that has just given its first batch.

    `before` is the random state before the sampler was asked, and `starts_pass` whether torch has drawn the
    workers' seed since then too.
    """
    if not is_known(loader):
        return None
    sampler, base = _batching(loader).sampler, rng.inner(loader)
    kind, generator = _kind(sampler), torch.Generator()
    if wrapped_by_lightning(sampler):
        generator.manual_seed(sampler.seed + sampler.epoch)
        return {
            "samples": len(loader.dataset),
            "shuffle": sampler.dataset.listed_from,
            "second_shuffle": generator.get_state() if sampler.shuffle else None,
        }
    if kind == _SEQUENTIAL or not getattr(sampler, "shuffle", True):
        return {"samples": len(loader.dataset), "shuffle": None}
    if kind in _DISTRIBUTED:
        generator.manual_seed(sampler.seed + sampler.epoch)
    elif kind == _SEEDABLE:
        generator.manual_seed(sampler.initial_seed + loader.iteration)
    elif kind == _STATEFUL:
        indices = getattr(base._iterator._sampler_iter, "sampler_iter", None)
        if not hasattr(indices, "generator_state"):
            return None
        generator.set_state(indices.generator_state)  # type: ignore[union-attr]
    else:
        generator.set_state(rng.state_of(sampler.generator, before, loader))
        if starts_pass and base.generator is sampler.generator and not before["running"]:
            _seed_from(generator)
        if sampler.generator is None:
            generator.manual_seed(_seed_from(generator))
    return {"samples": len(loader.dataset), "shuffle": generator.get_state()}


class Rest:
    """This rank's batches of indices, for an epoch whose first `done` samples were trained on under another cut."""

    def __init__(self, loader: Any, order: dict[str, Any], done: int) -> None:
        self._order, self._done, self._samples = order, done, len(loader.dataset)
        self._rank, self._ranks = _share(loader)
        shard, batching = loader.batch_sampler, _batching(loader)
        self.batch_size = batching.batch_size // (
            self._ranks if getattr(shard, "split_batches", False) else 1
        )
        self._drops_last = batching.drop_last

    def _own(self) -> torch.Tensor:
        count, state = self._order["samples"], self._order["shuffle"]
        whole = torch.arange(count) if state is None else torch.randperm(count, generator=_generator(state))
        if (second := self._order.get("second_shuffle")) is not None:
            whole = whole[torch.randperm(count, generator=_generator(second))]
        rest = torch.cat([whole[self._done :], torch.arange(count, max(count, self._samples))])
        rest = rest[rest < self._samples]
        if self._drops_last:
            rest = rest[: len(rest) - len(rest) % (self._ranks * self.batch_size)]
        elif len(rest):  # as in any epoch, a few samples are used twice so that all ranks have as many
            rest = torch.cat([rest, rest[torch.arange(-len(rest) % self._ranks) % len(rest)]])
        return rest[self._rank :: self._ranks]

    def __len__(self) -> int:
        return math.ceil(len(self._own()) / int(self.batch_size))

    def __iter__(self) -> Iterator[list[int]]:
        own = self._own()
        return (
            own[start : start + self.batch_size].tolist() for start in range(0, len(own), self.batch_size)
        )


def _kind(part: Any) -> str:
    return f"{type(part).__module__.partition('.')[0]}.{type(part).__name__}"


def _batching(loader: Any) -> Any:
    outer = getattr(loader, "batch_sampler", None)
    return outer.batch_sampler if _kind(outer) == "accelerate.BatchSamplerShard" else outer  # type: ignore[union-attr]


def _share(loader: Any) -> tuple[int, int]:
    """Which of how many parts of the order this loader reads."""
    shard, sampler = loader.batch_sampler, _batching(loader).sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.rank, sampler.num_replicas
    return getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1)


def _generator(state: torch.Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _seed_from(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
