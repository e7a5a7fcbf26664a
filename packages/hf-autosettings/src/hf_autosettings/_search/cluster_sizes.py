"""Cluster sizes side by side, in days and money."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from hf_autosettings._input.fields import Fields
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate, Plan
from hf_autosettings._search.search import search


@dataclass(frozen=True)
class Budget:
    """A whole training run. `Failures` adds the time of checkpoints and failures to it."""

    tokens: float
    price_per_device_hour: float | None = None

    def __post_init__(self) -> None:
        given = Fields(vars(self), "the budget")
        given.number("tokens")
        given.number("price_per_device_hour", default=0, zero_ok=True)

    def figures(self, candidate: Candidate, lost_share: float = 0.0) -> dict[str, Any]:
        """`days`, `days_range` and, with a price, `cost`, if that share of the wall time is lost."""
        layout, hours = candidate.layout, self.tokens / candidate.tokens_per_s / 3600 / (1 - lost_share)
        device_hours = hours * layout.tp * layout.pp * layout.cp * layout.dp
        return {
            "days": hours / 24,
            "days_range": [
                hours / 24 * bound / candidate.step_time_s for bound in candidate.step_time_range_s
            ],
            "cost": None if self.price_per_device_hour is None else device_hours * self.price_per_device_hour,
        }


def compare_sizes(job: Job, devices: Iterable[int], *, top: int = 3, **pins: Any) -> dict[int, Plan | str]:
    """A plan for each device count, or why that count has no legal layout."""
    plans: dict[int, Plan | str] = {}
    for sized in [replace(job, devices=count) for count in devices]:
        try:
            plans[sized.devices] = search(sized, top=top, **pins)
        except NoLegalLayout as error:
            plans[sized.devices] = str(error)
    return plans
