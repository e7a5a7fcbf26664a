"""A job made ready for costing. The public functions take a `Job`, and pass this on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from hf_autosettings._cost.estimate import CostModel
from hf_autosettings._cost.memory import host_gib, memory_of
from hf_autosettings._search.job import Job
from hf_autosettings._spec.columns import JOB_COLUMNS, Layouts, columns_of
from hf_autosettings._spec.framework import Framework, load_framework
from hf_autosettings._spec.layout import Layout

# With less of a device's memory free, published runs were often out of memory, or several times slower.
TIGHT_SHARE = 0.04
SURVIVED_IMBALANCE = 1.3  # In all layers at once. It is a choice: no published run states its routing.
_TIE_SHARE = 0.03
OF_THE_COMMAND = (
    "fused_loss",
    "kernels_off",
    "stack",
)  # A search does not vary these. It states what will run.


@dataclass(frozen=True)
class Problem:
    job: Job
    cost: CostModel
    tie_share: float = 0.0  # Step times that are closer than this cannot be told apart.
    is_exhaustive: bool = (
        False  # It also lists the layouts that could win only under a pin or a wider margin.
    )

    @classmethod
    def of(cls, job: Job) -> "Problem":
        framework = load_framework(job.framework)
        cost = CostModel(job.model, job.device, framework, job.profile.constants(job.device, framework))
        if job.min_free_gib == 0:
            return cls(job, cost)
        free_gib = job.min_free_gib or TIGHT_SHARE * job.device.memory_gib
        return cls(job, replace(cost, free_gib=free_gib, imbalance=SURVIVED_IMBALANCE), _TIE_SHARE)

    @property
    def framework(self) -> Framework:
        return self.cost.framework

    @property
    def columns(self) -> dict[str, Any]:
        return {name: getattr(self.job, name) for name in JOB_COLUMNS}

    def rows(self, *layouts: Layout) -> Layouts:
        return Layouts({**self.columns, **columns_of(layouts)})

    def reserved_gib(self, layout: Layout) -> float:
        """What the allocator holds: the peak with its headroom."""
        memory = memory_of(self.cost.workload(self.rows(layout)), self.cost.constants)
        return float((memory.needed_gib - memory.runtime_gib)[0])

    def host_gib(self, layout: Layout) -> float:
        if not (
            layout.offload_optimizer or layout.offload_layers or layout.options or "paged" in layout.optimizer
        ):
            return 0.0
        each = float(host_gib(self.cost.workload(self.rows(layout)))[0])
        return each * min(self.job.devices_per_host, self.job.devices)

    def plain(self, keeping: Collection[str] = ()) -> "Problem":
        """A search of it sets no other optional dimension."""
        searched = [name for name in self.framework.searched if name in keeping]
        return replace(self, cost=replace(self.cost, framework=replace(self.framework, searched=searched)))

    def leaving(self, free_gib: float, imbalance: float = 1.0) -> "Problem":
        """With other margins."""
        return replace(self, cost=replace(self.cost, free_gib=free_gib, imbalance=imbalance))
