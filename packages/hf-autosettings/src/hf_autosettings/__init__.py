"""Finds the fastest parallel layout that fits."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "AutoSettings",
    "Budget",
    "Candidate",
    "Diagnosis",
    "Emitted",
    "Explanation",
    "Failures",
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
    "choose_size",
    "compare_sizes",
    "diagnose",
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
    from hf_autosettings._calibration.calibrate import calibrate, predict, validate
    from hf_autosettings._calibration.scores import Scores
    from hf_autosettings._frameworks.emit import Emitted, emit
    from hf_autosettings._frameworks.reading import read_script
    from hf_autosettings._frameworks.setup import Setup
    from hf_autosettings._input.errors import InputError, PlanningError
    from hf_autosettings._logs.diagnose import Diagnosis, diagnose
    from hf_autosettings._mindspeed.auto_settings import AutoSettings, add_arguments
    from hf_autosettings._model.load import load_model
    from hf_autosettings._model.model import Model
    from hf_autosettings._report.page import write_report
    from hf_autosettings._search.cluster_sizes import Budget, compare_sizes
    from hf_autosettings._search.explain import Explanation, Stage, explain
    from hf_autosettings._search.failures import Failures
    from hf_autosettings._search.job import Job
    from hf_autosettings._search.results import Candidate, Plan, Shortfall
    from hf_autosettings._search.search import search
    from hf_autosettings._search.size_choice import choose_size
    from hf_autosettings._search.vision_split import Split, SplitPlan, search_dist_train
    from hf_autosettings._spec.layout import Layout
    from hf_autosettings._spec.profile import Profile
    from hf_autosettings._trials.measured_search import measured_search
    from hf_autosettings._trials.profiling import measure_profile
    from hf_autosettings._trials.settings import Trials
else:
    # Loaded on first use: a search starts sooner, and trials' Linux-only modules stay out of other systems.
    _MODULES = {
        "_mindspeed.auto_settings": "AutoSettings add_arguments",
        "_search.vision_split": "Split SplitPlan search_dist_train",
        "_input.errors": "InputError PlanningError",
        "_search.explain": "Explanation Stage explain",
        "_frameworks.emit": "Emitted emit",
        "_frameworks.setup": "Setup",
        "_frameworks.reading": "read_script",
        "_logs.diagnose": "Diagnosis diagnose",
        "_search.job": "Job",
        "_spec.layout": "Layout",
        "_model.load": "load_model",
        "_model.model": "Model",
        "_search.results": "Candidate Plan Shortfall",
        "_spec.profile": "Profile",
        "_report.page": "write_report",
        "_calibration.calibrate": "calibrate predict validate",
        "_calibration.scores": "Scores",
        "_search.search": "search",
        "_search.cluster_sizes": "Budget compare_sizes",
        "_search.failures": "Failures",
        "_search.size_choice": "choose_size",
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
