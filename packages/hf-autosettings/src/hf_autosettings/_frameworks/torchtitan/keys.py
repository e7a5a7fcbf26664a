"""Finds torchtitan's settings, in a TOML file or in a script that names one and overrides it."""

import re
from collections.abc import Mapping
from importlib import import_module
from itertools import pairwise
from typing import Any

from hf_autosettings._frameworks.launch import as_value, beside, launcher_of, training_command
from hf_autosettings._frameworks.settings import flattened
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike, read_text
from hf_autosettings._shell.unknowns import shown, unknowns_in

FLAG = re.compile(r"--((?:job|parallelism|training)\.[\w-]+)")


def is_toml(path: PathLike) -> bool:
    return str(path).lower().endswith(".toml")


def keys_in(
    text: str, path: PathLike, given: Mapping[str, str]
) -> tuple[dict[str, Any], int | None, list[str]]:
    """The settings by their dotted names, the ranks that a script starts, and what is in doubt."""
    changes = {_key(name): as_value(value) for name, value in given.items() if "." in name}
    if is_toml(path):
        return _toml(text, path) | changes, None, []
    command = training_command(text, given, path, FLAG, "torchtitan's flags")
    first = next(at for at, word in enumerate(command.words) if re.match(r"--\w+\.", word))
    launcher, stray = launcher_of(command, command.words[:first])
    flags: dict[str, Any] = {}
    for word, after in pairwise([*command.words[first:], "--"]):
        name, equals, value = word.partition("=")
        if not word.startswith("--"):
            stray += unknowns_in(word)
        elif equals or not after.startswith("--"):
            flags[_key(name)] = as_value(value if equals else after)
        else:
            flags[_key(name).replace(".no_", ".")] = ".no_" not in _key(name)
    flags |= changes
    sizes: list[Any] = [launcher.get("nproc_per_node"), launcher.get("nnodes", 1)]
    ranks = sizes[0] * sizes[1] if all(isinstance(size, int) for size in sizes) else None
    if "job.config_file" not in flags:
        unseen = "No --job.config_file is named, so what no flag sets is taken to be torchtitan's default."
        return flags, ranks, [*command.doubts_with(stray), unseen]
    if not (file := beside(path, name := str(flags["job.config_file"]))):
        raise InputError(f"{path}: its config {shown(name)} is not found. Use --set job.config_file=PATH.")
    return _toml(read_text(file, "torchtitan config", MIB), file) | flags, ranks, command.doubts_with(stray)


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _toml(text: str, path: PathLike) -> dict[str, Any]:
    for name in ("tomllib", "tomli"):
        try:
            return dict(flattened(import_module(name).loads(text)))
        except ImportError:
            continue
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. Fix that spot.") from None
    raise InputError(f"reading {path} needs Python 3.11, or `pip install tomli`.")
