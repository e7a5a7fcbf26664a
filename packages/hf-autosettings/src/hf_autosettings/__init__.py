"""Finds the fastest parallel layout that fits."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AutoSettings",
    "Budget",
    "Candidate",
    "Emitted",
    "Explanation",
    "InputError",
    "Job",
    "Layout",
    "Model",
    "Plan",
    "PlanningError",
    "Profile",
    "Scores",
    "Setup",
    "Shortfall",
    "Split",
    "SplitPlan",
    "Stage",
    "Trials",
    "add_arguments",
    "calibrate",
    "compare_sizes",
    "emit",
    "explain",
    "load_model",
    "measure_profile",
    "measured_search",
    "predict",
    "read_script",
    "search",
    "search_dist_train",
    "validate",
    "write_report",
]

if TYPE_CHECKING:
    from hf_autosettings._auto_settings import AutoSettings, add_arguments
    from hf_autosettings._dist_train import Split, SplitPlan, search_dist_train
    from hf_autosettings._errors import InputError, PlanningError
    from hf_autosettings._explain import Explanation, Stage, explain
    from hf_autosettings._flags.emit import Emitted, emit
    from hf_autosettings._flags.megatron_arguments import Setup
    from hf_autosettings._flags.script import read_script
    from hf_autosettings._job import Job
    from hf_autosettings._layout import Layout
    from hf_autosettings._model.load import load_model
    from hf_autosettings._model.sizes import Model
    from hf_autosettings._plan import Candidate, Plan, Shortfall
    from hf_autosettings._profile import Profile
    from hf_autosettings._report.page import write_report
    from hf_autosettings._runs.calibration import calibrate, predict, validate
    from hf_autosettings._runs.scores import Scores
    from hf_autosettings._search import search
    from hf_autosettings._sizing import Budget, compare_sizes
    from hf_autosettings._trials.measured_search import measured_search
    from hf_autosettings._trials.profiling import measure_profile
    from hf_autosettings._trials.settings import Trials
else:
    # Loaded on first use: a search starts sooner, and trials' Linux-only modules stay out of other systems.
    _MODULES = {
        "_auto_settings": "AutoSettings add_arguments",
        "_dist_train": "Split SplitPlan search_dist_train",
        "_errors": "InputError PlanningError",
        "_explain": "Explanation Stage explain",
        "_flags.emit": "Emitted emit",
        "_flags.megatron_arguments": "Setup",
        "_flags.script": "read_script",
        "_job": "Job",
        "_layout": "Layout",
        "_model.load": "load_model",
        "_model.sizes": "Model",
        "_plan": "Candidate Plan Shortfall",
        "_profile": "Profile",
        "_report.page": "write_report",
        "_runs.calibration": "calibrate predict validate",
        "_runs.scores": "Scores",
        "_search": "search",
        "_sizing": "Budget compare_sizes",
        "_trials.measured_search": "measured_search",
        "_trials.profiling": "measure_profile",
        "_trials.settings": "Trials",
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
