"""What a script with Megatron's flags allows a search, and how to edit it afterwards."""

from collections.abc import Mapping
from typing import Any

from hf_autosettings._frameworks.megatron.dialect import Dialect
from hf_autosettings._frameworks.megatron.edits import flag_changes
from hf_autosettings._frameworks.megatron.script_edits import as_script, script_changes
from hf_autosettings._search.explain import Explanation
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import DIMENSIONS, Layout

_ON_OFFER = (
    "schedule",
    "dp_overlap",
    "moe_dispatcher",
    "ep_overlap",
    "offload_optimizer",
    "reuse_fp32_param",
)


def limits(
    dialect: Dialect, job: Job, layout: Layout, flags: Mapping[str, Any]
) -> tuple[dict[str, list[Any]], list[str]]:
    pins: dict[str, list[Any]] = {}
    limited: dict[str, list[str]] = {}
    if not flags:
        if job.model.experts and layout.moe_dispatcher not in ("deepep", "hybridep"):  # They need DeepEP.
            pins["moe_dispatcher"] = sorted({"alltoall", layout.moe_dispatcher})
        return pins, ["Any changes are in the flags' usual spelling, which your script may not use."]
    for demands in dialect.demands:
        for name, values, flag in demands(as_script(flags), job, layout):
            pins[name] = [value for value in pins.get(name, values) if value in values] or values
            limited.setdefault(flag, []).append(name)
    # The script shows that its framework has these, so they stay on offer.
    for name in _ON_OFFER:
        value, default = getattr(layout, name), DIMENSIONS[name].default
        if value != default and name not in load_framework(job.framework).searched:
            pins.setdefault(name, [default, value])
    return pins, [
        f"The script's {flag} limits the search's {', '.join(each)}." for flag, each in limited.items()
    ]


def changes(
    dialect: Dialect, job: Job, yours: Explanation, best: Candidate, flags: Mapping[str, Any]
) -> list[str]:
    own = yours.candidate
    # A pick gives up some speed for safety, which a script that already runs has no need of.
    if own and not yours.problems and own.headroom_gib >= 0 and own.step_time_s < best.step_time_s:
        return []
    if not flags:
        return flag_changes(dialect, job, yours.layout, best.layout)
    return script_changes(dialect, as_script(flags), job, yours.layout, best.layout)
