"""The counts in the state dict of torchdata's StatefulDataLoader, over a data set with indices."""

from typing import Any

import torch

from hf_runtime._checkpoint.state import tree

_SAMPLES = ("samples_yielded", "yielded")
_BATCHES = ("_sampler_iter_yielded", "_num_yielded", "_snapshot_step")


def by_name(saved: Any) -> dict[Any, Any]:
    return {path[-1]: leaf for path, leaf in tree.leaves(saved) if path}


def counts(saved: Any) -> list[Any]:
    return [leaf for path, leaf in tree.leaves(saved) if path and path[-1] in _SAMPLES + _BATCHES]


def batches_in(saved: Any) -> int | None:
    """None if a subclass has hidden it."""
    if "_snapshot" in saved:
        return int(saved["_snapshot"]["_snapshot_step"] + saved["_steps_since_snapshot"])
    batches: int | None = saved.get("_num_yielded")
    return batches


def samples_in(saved: Any, batch_size: int) -> int | None:
    """None if it counts only batches."""
    samples = by_name(saved).get("samples_yielded")
    return None if samples is None else int(samples + saved.get("_steps_since_snapshot", 0) * batch_size)


def has(saved: Any, *keys: str) -> bool:
    """Whether a sampler or an iterator has put a state of its own under one of those."""
    return any(
        leaf is not None and path[-1] != "samples_yielded" and any(key in path for key in keys)
        for path, leaf in tree.leaves(saved)
    )


def recounted(saved: Any, samples: int, batches: int, workers: int, rank: int) -> Any:
    """For another position or other workers. The data set's own state is left out."""
    main = saved["_snapshot"]["_main_snapshot"] if "_snapshot" in saved else saved
    changed = dict.fromkeys(_SAMPLES, samples) | dict.fromkeys(_BATCHES, batches)
    main = tree.map_leaves(main, lambda path, leaf: changed.get(path[-1], leaf))
    rest = {"_iterator_finished": False}
    if not workers:
        return {**main, **rest, "_num_yielded": batches, "dataset_state": None, "fetcher_state": None}
    seed = main.get("_base_seed", torch.initial_seed() >> 2) + (rank << 16)  # no two ranks' workers share one
    snapshot = {
        "_snapshot_step": batches,
        "_last_yielded_worker_id": workers - 1,
        "_main_snapshot": {**main, "_num_workers": workers, "_base_seed": seed},
        "_worker_snapshots": {},
    }
    return {**rest, "_snapshot": snapshot, "_steps_since_snapshot": 0}


def without_stale_count(saved: Any) -> Any:
    """Between two epochs StatefulDistributedSampler still counts the last, and would skip all of the next."""
    if not (saved.get("_iterator_finished") or by_name(saved).get("samples_yielded") == 0):
        return saved
    return tree.map_leaves(saved, lambda path, leaf: 0 if path[-1] == "yielded" else leaf)


def undo_double_count(iterator: Any, saved: dict[str, Any] | None) -> None:
    """torchdata reads a stream without state up to its place, and counts those batches a second time."""
    if saved and "_snapshot" in saved:
        iterator._snapshot["_snapshot_step"] = saved["_snapshot"]["_snapshot_step"]
    if saved:
        iterator._num_yielded = batches_in(saved)
