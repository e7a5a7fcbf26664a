"""The shipped profile on the runs that it was fitted to. docs/reference/cost-model.md has the figures for unseen models."""

import numpy as np
import pytest

from hf_autosettings import validate
from hf_autosettings._calibration.predictions import estimate_table
from hf_autosettings._calibration.table import read_table
from hf_autosettings._spec.profile import load_profile
from plan_kit import SHARED, needs_shared

pytestmark = needs_shared
TIME_ERRORS = {
    "aleph-alpha": 0.05,
    "simumax": 0.05,
    "korthikanti": 0.05,
    "llm-foundry": 0.06,
    "nanotron": 0.08,
    "nvidia/megatron-bridge": 0.10,
    "nvidia/dgxc": 0.06,
    "nvidia/torchtitan": 0.08,
    "nvidia/zero-bubble": 0.04,
    "ascend/modellink": 0.07,
}


@pytest.mark.parametrize("name", TIME_ERRORS)
def test_the_shipped_profile_predicts_the_published_runs(name):
    (scores,) = validate(SHARED / "runs" / f"{name}.csv")
    assert scores.time_error <= TIME_ERRORS[name] and not scores.refused
    assert name != "simumax" or scores.memory_error <= 0.02
    assert name not in ("aleph-alpha", "nanotron") or scores.fit >= 0.95
    assert name != "nvidia/zero-bubble" or scores.regret_at_1 <= 0.02


def test_nearly_all_fully_stated_runs_that_ran_are_said_to_fit():
    fits = []
    for path in (SHARED / "runs").glob("*/*.csv"):
        if not path.name.startswith("partial"):
            table = read_table(path)
            fits += np.delete(
                estimate_table(table, lambda _: load_profile(None)).fits, list(table.left_open)
            ).tolist()
    assert len(fits) > 350 and np.mean(fits) >= 0.97
