"""The search that a page came from, as words for a shell."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from hf_autosettings._input.errors import InputError
from hf_autosettings._model.load import built_in_configs, load_model
from hf_autosettings._search.job import Job
from hf_autosettings._spec.device import Default, load_device
from hf_autosettings._spec.layout import DIMENSIONS
from hf_autosettings._spec.profile import load_profile

Inputs = Mapping[str, Sequence[str]]  # The values of the flags that name a job's files.
_OF_THE_CLUSTER = ("devices_per_node", "node_network_gbps", "nvlink_domain")


def job_flags(job: Job, inputs: Inputs | None) -> list[str]:
    """With the count in place of any limit, so that a layout that misses the limit is found too."""
    stated = [name for name in _OF_THE_CLUSTER if not isinstance(getattr(job, name), Default)]
    values = {
        name: getattr(job, name) for name in ("devices", "global_batch", "seq_len", "framework", *stated)
    }
    if job.model.vision:
        values["images_per_sequence"] = job.model.vision.images
    pairs = [(name, value) for name, given in (inputs or _guessed(job)).items() for value in given]
    return [
        f"{flag_of(name)}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"
        for name, value in (*pairs, *values.items())
    ]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def text_of(value: object) -> str:
    return "none" if value is None else ("off", "on")[value] if isinstance(value, bool) else str(value)


def word_of(name: str, value: object) -> str:
    """A dimension's value as its pin takes it."""
    unset = "0" if DIMENSIONS[name].values.cell_type is int else ""
    return shlex.quote(unset if value is None else text_of(value))


def _guessed(job: Job) -> Inputs:
    """For a job from Python. What is not built in gets a name for the reader to replace."""

    def is_built_in(load: Callable[[str], object], name: str, ours: object) -> bool:
        with suppress(InputError):
            return load(name) == ours
        return False

    model, device = job.model, job.device
    has_model = model.name in built_in_configs() and is_built_in(load_model, model.name, model)
    return {
        "model": [model.name if has_model else "YOUR_CONFIG.json"],
        "device": [device.name if is_built_in(load_device, device.name, device) else "YOUR_DEVICE.json"],
        "profile": [] if job.profile == load_profile(None) else ["YOUR_PROFILE.json"],
    }
