"""Finds the training command of a launch script, and reads its words as Megatron's arguments."""

import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from hf_autosettings._frameworks.launch import as_value, launcher_of, training_command
from hf_autosettings._frameworks.megatron.known_flags import key_of, known_flags
from hf_autosettings._input.files import PathLike
from hf_autosettings._shell.unknowns import unknowns_in, without_marks

PROGRAM = "program name"  # A key that no flag can have.
_TELLING = re.compile(
    r"--(num.layers|hidden.size|micro.batch.size|tensor.model.parallel.size|seq.length)(?==|$)"
)
_FLAG = re.compile(r"--[A-Za-z][\w-]*(?==|$)")
_HOLDS_FLAGS = re.compile(r"\$\w*(ARG|OPT|FLAG|EXTRA)", re.I)
_LAUNCHERS_OWN = ("nproc_per_node", "nnodes", "master_addr", "master_port", "node_rank")


def from_script(
    text: str, given: Mapping[str, str], path: PathLike
) -> tuple[dict[str, Any], list[str], dict[str, list[str]]]:
    """The arguments, what is in doubt about them, and the words in which each was typed."""
    command = training_command(text, given, path, _TELLING, "Megatron's flags, and no argument dump")
    words = command.words
    first = next(at for at, word in enumerate(words) if _TELLING.match(word))
    start = max((at for at in range(first) if words[at].endswith(".py")), default=None)
    launcher, stray = launcher_of(command, words[: first if start is None else start])
    if start is None:  # A module or a program, whose flags start after the last word that is no flag's value.
        start = max(at for at in range(first + 1) if not at or not _is_flag_or_value(words, at))
    arguments: dict[str, Any] = {PROGRAM: PurePosixPath(words[start]).name}
    program = PurePosixPath(words[start]).name if unknowns_in(words[start]) else words[start]
    typed = {PROGRAM: ["-m", program] if words[start - 1] == "-m" else [program]}
    rest = words[start + 1 :]
    while rest:
        word, *rest = rest
        if not (flag := _FLAG.match(word)):
            stray += [] if "/" in without_marks(word) else unknowns_in(word)
            continue
        key, inline = key_of(flag[0]), word[flag.end() + 1 :]
        values = [inline] if "=" in word else _values(key, rest)
        more = takewhile(lambda each: not _FLAG.match(each), rest if "=" in word else rest[len(values) :])
        # What is unknown after a flag's value has been taken for more flags.
        typed[key] = [word, *([] if "=" in word else values), *(each for each in more if without_marks(each))]
        rest = rest if "=" in word else rest[len(values) :]
        arguments[key] = as_value(" ".join(values)) if values else True
    if launcher:
        arguments = {key: value for key, value in arguments.items() if key not in _LAUNCHERS_OWN} | launcher
    return arguments, command.doubts_with(stray), typed


def _is_flag_or_value(words: list[str], at: int) -> bool:
    before = words[at - 1]
    takes_it = key_of(before) not in known_flags().switches or _is_truth(words[at])
    return bool(_FLAG.match(words[at]) or (_FLAG.fullmatch(before) and takes_it))


def _is_truth(word: str) -> bool:
    """Programs that wrap Megatron give a switch a value."""
    return isinstance(as_value(word), bool)


def _values(key: str, following: list[str]) -> list[str]:
    """An unknown word after a switch, or after a flag's value, may be more flags."""
    known = known_flags()
    words = list(takewhile(lambda word: not _FLAG.match(word), following))
    if not words or (key in known.switches and not _is_truth(words[0])):
        return []
    is_unknown = not without_marks(words[0]) and _HOLDS_FLAGS.search(" ".join(unknowns_in(words[0])))
    if is_unknown and key not in known:
        return []
    if key in known.lists or words[0].lstrip("'\"")[:1] in ("(", "["):
        return [words[0], *takewhile(lambda word: not unknowns_in(word), words[1:])]
    return words[:1]
