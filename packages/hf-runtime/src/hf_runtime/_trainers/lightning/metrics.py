"""The running values that schedulers, early stopping and `ModelCheckpoint` decide by. Lightning saves none."""

import functools
import logging
from typing import Any

import torch
from torchmetrics import Metric

from hf_runtime._checkpoint.state import tree
from hf_runtime._trainers.patch import around

_log = logging.getLogger("hf_runtime")
_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_OTHER_ARGUMENTS = ("metric_attribute", "reduce_fx", "sync_dist", "rank_zero_only")


def capture(trainer: Any) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results.values()
    return {
        # Not `trainer.callback_metrics`, which computes values and may talk to other ranks.
        "latest": _moved(dict(trainer._logger_connector._callback_metrics), "cpu"),
        "objects": {key: _state_of(metric) for key, metric in _metrics(trainer).items()},
        "logged": [_describe(result) for result in results if result.meta.on_epoch and not result.has_reset],
    }


def restore(trainer: Any, state: dict[str, Any], ranks: list[dict[str, Any]], *, within_epoch: bool) -> None:
    """This rank takes over the sums of its share of the saved `ranks`. On more ranks, that may be none."""
    share = ranks[trainer.global_rank :: trainer.world_size]
    device, metrics = trainer.strategy.root_device, _metrics(trainer)
    trainer._logger_connector._callback_metrics.update(_moved(state["latest"], device))
    if within_epoch:
        trainer._logger_connector._first_loop_iter = False  # or the next `self.log` clears the sums
    results, restored = trainer.fit_loop.epoch_loop._results, {}
    for logged in state["logged"] if within_epoch else ():
        call, sums = logged["call"], logged["sums"]
        value = sums["value"].to(device) if sums else metrics.get(call["metric_attribute"])
        if logged["has_own_group"] or value is None:
            _log.warning("This epoch's value of `%s` covers only the batches after the resume.", call["name"])
            continue
        known = {name: call[name] for name in (*_ARGUMENTS, *_OTHER_ARGUMENTS)}
        # In a single process, Lightning does not record whether the call asked for that.
        known["sync_dist"] = trainer._accelerator_connector.is_distributed and (
            call["sync_dist"] or len(ranks) < min(trainer.world_size, 2)
        )
        results.log(**known, value=value, sync_dist_fn=trainer.strategy.reduce, batch_size=1)
        result = restored[call["fx"], call["name"]] = results[f"{call['fx']}.{call['name']}"]
        if sums:
            parts = [each["sums"] for own in share for each in own["logged"] if each["call"] == call]
            extreme = {"max": torch.amax, "min": torch.amin}.get(call["reduce_fx"])
            # A rank without a share starts from nothing, and a maximum does not mind being counted twice.
            _take_over(result, parts or [sums] * bool(extreme), device, extreme)
    if restored and len(ranks) != trainer.world_size:
        around(results, "log", torch.compiler.disable(functools.partial(_sync_as_asked, restored)))
    for key, metric in metrics.items():
        if key in state["objects"]:
            _take_over(metric, [own["objects"][key] for own in share], metric.device)


def _sync_as_asked(
    restored: dict[Any, Any], original: Any, fx: str, name: str, *args: Any, **call: Any
) -> Any:
    if (result := restored.pop((fx, name), None)) is not None:
        result.meta.sync.should = call.get("sync_dist", False)
    return original(fx, name, *args, **call)


def _describe(result: Any) -> dict[str, Any]:
    """The `self.log` call that made `result`, and what it has added up."""
    meta = result.meta
    call = {name: getattr(meta, name) for name in (*_ARGUMENTS, "metric_attribute")}
    call |= {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }
    sums = _state_of(result) if result.is_tensor else {}
    return {"call": call, "sums": sums, "has_own_group": meta.sync.group is not None}


def _metrics(trainer: Any) -> dict[str, Any]:
    return {key: each for key, each in trainer.lightning_module.named_modules() if isinstance(each, Metric)}


def _state_of(metric: Any) -> Any:
    return _moved({name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}, "cpu")


def _take_over(metric: Any, states: list[dict[str, Any]], device: Any, extreme: Any = None) -> None:
    for name in (*metric._defaults, "_update_count"):
        values = [_moved(state[name], device) for state in states if name in state]
        reduce = metric._reductions.get(name)
        if not values:
            value = _moved(metric._defaults.get(name, 0), device)
        elif not values[1:] or name == "_update_count":
            value = values[0]
        elif isinstance(values[0], list):
            value = [item for own in values for item in own]
        elif extreme and name == "value":
            value = extreme(torch.stack(values), 0)
        else:
            value = reduce(torch.stack(values)) if reduce else values[0]
        setattr(metric, name, value)


def _moved(value: Any, device: Any) -> Any:
    return tree.map_leaves(
        value, lambda _, each: each.detach().to(device, copy=True) if torch.is_tensor(each) else each
    )
