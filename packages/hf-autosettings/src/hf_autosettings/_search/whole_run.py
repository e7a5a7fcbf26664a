"""A plan's figures for a whole run: its days, its cost and what failures take."""

from dataclasses import dataclass
from typing import Any

from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.failures import Failures
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate, Plan


@dataclass(frozen=True)
class Run:
    """What is known of the whole run."""

    budget: Budget | None = None
    failures: Failures | None = None

    def figures(self, job: Job, candidate: Candidate) -> dict[str, Any]:
        plain = self.budget.figures(candidate) if self.budget else {}
        return plain | (
            {"failures": self.failures.figures(job, candidate, self.budget)} if self.failures else {}
        )

    def document_of(self, plan: Plan) -> dict[str, Any]:
        document = plan.to_json()
        for entry, candidate in zip(document["layouts"], plan.layouts, strict=True):
            entry.update(self.figures(plan.job, candidate))
        return document
