"""Carries a learning-rate schedule over to a job that counts its steps otherwise, as on other ranks."""

import contextlib
import copy
import json
import math
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import xxhash
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

_RATES = ("base_lrs", "_last_lr")  # a checkpoint's rates stay in force, as an optimiser's do
_PROBES = sorted({round(2 ** (power / 4)) for power in range(100)})


class Schedule:
    """Make it before a checkpoint is loaded, while the scheduler is as the script built it."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._built = copy.deepcopy(scheduler.state_dict())
        self._shares = [_share(group) for group in scheduler.optimizer.param_groups]

    @classmethod
    def of(cls, scheduler: Any) -> "Schedule | None":
        """None for one that does not go by a count."""
        counts = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
        return cls(scheduler) if counts and hasattr(scheduler, "last_epoch") else None

    @cached_property
    def fingerprint(self) -> str:
        """Differs where the script has built another schedule."""
        described = [_without_rates(self._built), _probe(self.scheduler)]
        text = json.dumps(described, skipkeys=True, default=lambda value: type(value).__name__)
        return xxhash.xxh3_64_hexdigest(text.encode())

    def carry_over(self, counts: Iterable[float], warn: Callable[..., None]) -> None:
        """Puts the schedule that was built now at the first of `counts` that gives the saved rate, or the closest."""
        saved, count = self._rate, self.scheduler.last_epoch
        loaded = copy.deepcopy(self.scheduler.state_dict())
        gaps = {}
        for each in dict.fromkeys(map(round, counts)):
            with contextlib.suppress(ValueError):  # beyond its end
                self._run_to(each, loaded)
                gaps[each] = 0 if math.isclose(self._rate, saved, rel_tol=1e-6) else abs(self._rate - saved)
        best = min(gaps, key=gaps.__getitem__, default=0)
        self._run_to(best, loaded)
        warn(
            "The learning-rate schedule is counted otherwise than when it was saved. It stood at %d with a rate of "
            "%.6g, and goes on from %d with %.6g.",
            *(count, saved, best, self._rate),
        )

    @property
    def _rate(self) -> float:
        return max(float(group["lr"]) for group in self.scheduler.optimizer.param_groups)

    def _run_to(self, count: int, loaded: dict[str, Any]) -> None:
        scheduler = self.scheduler
        scheduler.load_state_dict(
            copy.deepcopy(self._built) | {key: loaded[key] for key in _RATES if key in loaded}
        )
        for group, share in zip(scheduler.optimizer.param_groups, self._shares, strict=False):
            group["lr"] *= 0  # it may be a tensor
            group["lr"] += share * float(group.get("initial_lr", 0))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the optimiser has not stepped
            for _ in range(count - scheduler.last_epoch):
                scheduler.step()


def _share(group: dict[str, Any]) -> float:
    return float(group["lr"]) / (float(group.get("initial_lr", 0)) or 1)


def _without_rates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_rates(item) for key, item in value.items() if key not in _RATES}
    return list(map(_without_rates, value)) if isinstance(value, list) else value


def _probe(scheduler: Any) -> list[Any]:
    """A state leaves out the functions of `LambdaLR`."""
    values = [_probe(each) for each in getattr(scheduler, "_schedulers", ())]
    for function in getattr(scheduler, "lr_lambdas", ()):
        with contextlib.suppress(Exception):  # the user's function may end where the schedule does
            for count in _PROBES:
                values.append([float(function(count))])
    return values
