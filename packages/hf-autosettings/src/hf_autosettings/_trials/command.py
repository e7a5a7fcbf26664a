"""What a trial runs: hf-spawn's arguments and the environment. No shell is involved."""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from hf_autosettings._frameworks.emit import layout_arguments
from hf_autosettings._frameworks.registry import find_adapter
from hf_autosettings._input.errors import InputError, unknown_name
from hf_autosettings._input.files import MIB
from hf_autosettings._search.job import Job
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import DIMENSIONS, Layout
from hf_autosettings._spec.values import Count
from hf_autosettings._trials.settings import Trials

log = logging.getLogger("hf_autosettings")

ENVIRONMENT_PREFIX = "HF_AUTOSETTINGS_"
_TRAINER = "hf_autosettings._trainer"
# These start the ranks themselves, so they run once on each node.
_LAUNCHERS = {"torchrun", "hf-spawn", "deepspeed", "accelerate", "srun", "mpirun", "bash", "sh"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "hf_spawn"}
_LEADS_UP = re.compile(r"-.*|\w+=.*|(.*/)?(env|nice|nohup|time|timeout|python[\d.]*)|\d+[smh]?", re.DOTALL)
_TAKES_A_LAYOUT = re.compile(rb"\$\{?[@*1-9]|getopts|" + ENVIRONMENT_PREFIX.encode())
_CODE_AND_SETTINGS = (".py", ".sh", ".toml", ".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # For hf-spawn, after its node flags.
    environment: dict[str, str]
    starts_its_own_ranks: bool = False


def check_command(job: Job, trials: Trials) -> None:
    if not trials.command:
        if not load_framework(job.framework).is_built_in:
            raise InputError(
                f"{job.framework} layouts can only be measured with your own training command. "
                "Give it after `--`, or use the built-in trainer with --framework torch."
            )
    elif trials.command[0] != "-m" and not (
        shutil.which(trials.command[0]) or os.path.isfile(trials.command[0])
    ):
        raise InputError(
            f"the trial command {trials.command[0]!r} is neither a file nor on the PATH. Check it."
        )
    known = ("flags", *_values(job, Layout(), trials))
    for name in re.findall(r"(?<!\$)\{([a-z][a-z0-9_-]*)\}", " ".join(trials.command)):
        if name not in known:
            log.warning("{%s} is passed on as it is: %s", name, unknown_name("placeholder", name, known))
    for word in trials.command[:2]:
        if (
            word.endswith(".sh")
            and os.path.isfile(word)
            and not _TAKES_A_LAYOUT.search(Path(word).read_bytes())
        ):
            log.warning(
                "%s uses neither its arguments nor %s variables, so every trial may run the same layout. "
                'Add "$@" to its training command.',
                word,
                ENVIRONMENT_PREFIX,
            )


def launch_of(job: Job, layout: Layout, trials: Trials) -> Launch:
    if not trials.command:
        spec = {
            "model": job.model.config,
            "layout": asdict(layout),
            "device_kind": job.device.kind,
            "global_batch": job.global_batch,
            "seq_len": job.seq_len,
            "steps": trials.warmup_steps + trials.steps,
        }
        # hf-spawn decides for itself whether forking is safe on an NPU.
        preload = [] if job.device.kind == "npu" else ["--preload", f"torch,torch._dynamo,{_TRAINER}.train"]
        return Launch([*preload, "-m", _TRAINER, json.dumps(spec)], {})

    values = _values(job, layout, trials)
    words = _fill(job, layout, trials.command, values)
    environment = {ENVIRONMENT_PREFIX + name.upper(): value for name, value in values.items()}
    environment[ENVIRONMENT_PREFIX + "TRIAL"] = "1"
    if adapter := find_adapter(job.framework):  # The user's own values stand.
        environment |= {
            name: os.environ.get(name, value)
            for name, value in adapter.trial_environment(job, layout).items()
        }

    program = _program_of(words)
    if Path(program).name in _LAUNCHERS or program in _LAUNCHER_MODULES or program.endswith(".sh"):
        interpreter = ["bash"] if words[0].endswith(".sh") else [sys.executable] if words[0] == "-m" else []
        return Launch(
            ["--no-bind", "--no-python", *interpreter, *words], environment, starts_its_own_ranks=True
        )
    if (
        shutil.which(words[0]) == sys.executable
        and words[1:]
        and (words[1] == "-m" or words[1].endswith(".py"))
    ):
        words = words[1:]  # The same interpreter, so hf-spawn can fork the ranks.
    is_python = words[0] == "-m" or words[0].endswith(".py")
    return Launch(words if is_python else ["--no-python", *words], environment)


def _plain(name: str, value: object) -> object:
    """A switch is 0 or 1. A count that is left open is 0, and a text that is left open is empty."""
    if value is None:
        return 0 if isinstance(DIMENSIONS[name].values, Count) else ""
    return int(value) if isinstance(value, bool) else value


def _values(job: Job, layout: Layout, trials: Trials) -> dict[str, str]:
    values = {name: _plain(name, value) for name, value in asdict(layout).items()}
    values |= {name: getattr(job, name) for name in ("devices", "global_batch", "seq_len")}
    values |= {"layers": job.model.layers, "steps": trials.warmup_steps + trials.steps}
    return {name: str(value) for name, value in values.items()}


def _program_of(words: Sequence[str]) -> str:
    """The script, module or program that a command comes down to, past wrappers and Python's own options."""
    if Path(words[0]).name == "hf-runtime" and "--" in words[:-1]:
        return _program_of(words[words.index("--") + 1 :])
    return next((word for word in words if not _LEADS_UP.fullmatch(word)), words[0])


def _fill(job: Job, layout: Layout, command: Sequence[str], values: dict[str, str]) -> list[str]:
    """Replaces {tp} and the like. A command without placeholders is left to its framework's adapter."""
    placeholder = re.compile(r"(?<!\$)\{(" + "|".join(values) + r")\}")
    words = list(command)
    has_placeholders = "{flags}" in words or any(placeholder.search(word) for word in words)
    if not has_placeholders and (adapter := find_adapter(job.framework)):
        return adapter.trial_command(words, job, layout)
    filled: list[str] = []
    for word in words:
        filled += (
            layout_arguments(job, layout)
            if word == "{flags}"
            else [placeholder.sub(lambda m: values[m[1]], word)]
        )
    return filled


def _module_files(name: str) -> list[Path]:
    """Where `-m name` may be, found without importing the user's package."""
    stem = name.replace(".", "/")
    return [Path(folder, stem + end) for folder in ("", *sys.path) for end in (".py", "/__main__.py")]


def fingerprint(job: Job, trials: Trials) -> str:
    """Changes with the model, the cluster, the command and the scripts and settings files that it names."""
    facts: list[object] = [
        job.model.config,
        job.model.vision and job.model.vision.images,
        job.device.name,
        job.framework,
    ]
    facts += [job.devices, job.global_batch, job.seq_len, trials.nnodes, list(trials.command)]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    named = [Path(word.rpartition("=")[2]) for word in trials.command]
    named += [file for flag, name in pairwise(trials.command) if flag == "-m" for file in _module_files(name)]
    files = named or sorted((Path(__file__).parent.parent / "_trainer").glob("*.py"))
    for path in dict.fromkeys(map(Path.absolute, files)):
        if path.suffix in _CODE_AND_SETTINGS and os.path.isfile(path) and path.stat().st_size <= MIB:
            digest.update(path.read_bytes())
    return "h" + digest.hexdigest()[:16]  # The letter keeps a spreadsheet from reading it as a number.
