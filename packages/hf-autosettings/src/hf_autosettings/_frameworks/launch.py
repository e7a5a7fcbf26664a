"""Picks the training command out of a script, and counts the ranks that its launcher starts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike, read_text
from hf_autosettings._input.notes import Caution
from hf_autosettings._shell.interpreter import Script
from hf_autosettings._shell.unknowns import unknowns_in, without_marks

_WORDS = {"true": True, "false": False, "none": None}
# The values that slow a job down.
_COSTLY_VARIABLES = {
    **dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "ASCEND_LAUNCH_BLOCKING", "TORCHDYNAMO_DISABLE"), "1"),
    **dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"), "1"),
    **dict.fromkeys(("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_ALLOW_NONDETERMINISTIC_ALGO"), "0"),
    "NCCL_NET": "socket",
    "HCCL_DETERMINISTIC": "true",
}


@dataclass(frozen=True)
class Command:
    words: list[str]
    script: Script
    hangs_on: list[str]  # What decides between it and another command.
    doubts: list[str]

    def doubts_with(self, stray: list[str]) -> list[str]:
        """`stray` is what is unknown, and stands where flags may."""
        named = [each for each in dict.fromkeys(self.hangs_on + stray) if each not in ("$@", "$*")]
        hidden = f"Any flags in {' and '.join(named)} are unknown: use --set NAME=VALUE."
        return [Caution(hidden)] * bool(named) + self.doubts


def as_value(text: str) -> Any:
    text = text.strip("'\"")
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def beside(script: object, name: str) -> Path | None:
    """A path of a script's. The folder that it is started from is not known: its own, or the present one."""
    try:
        places = {
            (folder / Path(name).expanduser()).resolve() for folder in (Path(str(script)).parent, Path())
        }
        found = [place for place in places if place.exists()]
    except (OSError, ValueError, RuntimeError):
        return None
    return found[0] if name and len(found) == 1 else None


def _sourced(script: PathLike, name: str) -> str | None:
    path = beside(script, name)
    return read_text(path, "sourced file", MIB) if path and path.is_file() else None


def training_command(
    text: str,
    given: Mapping[str, str],
    path: PathLike,
    telling: re.Pattern[str] | Callable[[list[str]], set[str]],
    wanted: str,
) -> Command:
    """The last of the commands with the most `telling` flags, or the most of what that finds in their words."""

    def flags_in(words: list[str]) -> set[str]:
        if callable(telling):
            return telling(words)
        return {found[1] for word in words if (found := telling.match(word))}

    try:
        script = Script(text, given, partial(_sourced, path), lambda words: bool(flags_in(words)))
        if not any(flags_in(words) for words, _ in script.commands):
            script.call_every_function()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be read.") from None
    lines = [line for line in script.commands if flags_in(line[0])]
    if not lines:
        last = " ".join(word for words, _ in script.commands[-1:] for word in words)
        hidden = ", ".join(dict.fromkeys(unknowns_in(last)))
        fix = f"Its last command depends on {hidden}: use --set NAME=VALUE." if hidden else ""
        fix = " ".join([fix or "Give the script that holds them, or a log.", *script.doubts])
        raise InputError(f"{path} has no command with {wanted}. {fix}")
    words, reached = max(reversed(lines), key=lambda line: len(flags_in(line[0])))
    rivals = {tuple(other) for other, _ in lines if 2 * len(flags_in(other)) > len(flags_in(words))}
    which = "last one" if words == lines[-1][0] else "one with the most sizes"
    several = [f"The script has {len(rivals)} training commands, and the {which} is read."] * (
        len(rivals) > 1
    )
    hangs_on = unknowns_in(reached) if isinstance(reached, str) and len(lines) > 1 else []
    return Command(words, script, hangs_on, several + script.doubts + _costly_variables(script, text))


def _setting(script: Script, name: str) -> str:
    return " ".join(script.variables.get(name) or ()) if name in script.variables.values else ""


def _costly_variables(script: Script, text: str) -> list[str]:
    """One that is set for a single command is gone by the end, so the text is searched too."""
    found = [
        f"{name}={value}"
        for name, value in _COSTLY_VARIABLES.items()
        if _setting(script, name).lower() == value
        or re.search(rf"(?m)^[^#\n]{{0,500}}\b{name}={value} +\S", text)
    ]
    return [Caution(f"The figures leave out the effect of {', '.join(found)}.")] * bool(found)


def launcher_of(command: Command, words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The ranks that these words start, in torchrun's terms, and the unknown words that may be more options."""
    options, stray = {}, []
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            options[name.replace("-", "_")] = as_value(value if equals else after)
        elif before and (not before.startswith("-") or "=" in before) and not without_marks(word):
            stray += unknowns_in(word)
    return _ranks(options, words, command.script), stray


def _ranks(options: dict[str, Any], words: list[str], script: Script) -> dict[str, Any]:
    own: dict[str, Any] = {name: options[name] for name in ("nproc_per_node", "nnodes") if name in options}
    if isinstance(own.get("nproc_per_node"), int) or unknowns_in(str(own.get("nproc_per_node"))):
        return own
    programs = {word.rpartition("/")[2] for word in words}
    if "msrun" in programs or "worker_num" in options:  # MindSpore's launcher, whose defaults are 8 and 8.
        per_node = options.get("local_worker_num", 8)
        return {"world_size": options.get("worker_num", 8), "nproc_per_node": per_node}
    if "num_gpus" in options:
        return {"nnodes": options.get("num_nodes", 1), "nproc_per_node": options["num_gpus"]}
    if not own and programs & {"mpirun", "mpiexec"} and (count := options.get("np", options.get("n"))):
        return {"world_size": count}

    def slurm(variable: str, *names: str) -> Any:
        stated = [options[name] for name in names if name in options and "srun" in programs]
        return [*stated, *map(as_value, script.variables.get(f"SLURM_{variable}") or []), None][0]

    nodes, per_node = own.get("nnodes") or slurm("NNODES", "nodes", "N"), slurm("GPUS_ON_NODE")
    if "nproc_per_node" not in own:
        per_node = slurm("NTASKS_PER_NODE", "ntasks_per_node") or per_node  # Each task is a rank.
    elif visible := _setting(script, "CUDA_VISIBLE_DEVICES") or _setting(script, "ASCEND_RT_VISIBLE_DEVICES"):
        per_node = visible.count(",") + 1 if re.fullmatch(r"\d+(,\d+)*", visible) else None
    return {"nnodes": nodes, "nproc_per_node": per_node} if nodes and per_node else own
