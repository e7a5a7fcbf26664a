"""Finds Megatron's arguments in a launch script, or in the dump at the top of a training log."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.launch import as_value
from hf_autosettings._frameworks.megatron import deepspeed_fork
from hf_autosettings._frameworks.megatron.command_line import from_script
from hf_autosettings._frameworks.megatron.known_flags import key_of, known_flags
from hf_autosettings._frameworks.megatron.read import setup_from
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike
from hf_autosettings._shell.unknowns import shown

DUMP_MARKS = ("- arguments -", " Arguments -")
_DUMP_LINE = re.compile(r"(?<!\S)(\w+) \.+ (.*?)\s*$")
_TOKENIZER_LINE = re.compile(r"padded vocab \(size: (\d{1,9})\)")


def read_megatron(text: str, path: PathLike, given: Given) -> Setup:
    # The last dump, since a restarted job appends to its log.
    start = max(text.rfind("- arguments -"), text.rfind(" Arguments -", 0, max(text.rfind("end of "), 0)), 0)
    dump = _from_log(text, start)
    if not dump and len(text) > MIB:
        raise InputError(f"{path} has no argument dump, and is over the limit of 1 MiB for a launch script.")
    arguments, doubts, typed = (dump, [], {}) if dump else from_script(text, given.values, path)
    flags = {key_of(name): as_value(value) for name, value in given.values.items() if _is_flag(name, dump)}
    ours = {
        "seq_length": given.seq_len,
        "micro_batch_size": given.micro_batch,
        "global_batch_size": given.global_batch,
    }
    stated = {"seq_length": arguments.get("encoder_seq_length")} | arguments | flags
    flags |= {key: value for key, value in ours.items() if value and not isinstance(stated.get(key), int)}
    try:
        if deepspeed_fork.MARK in dump:
            setup = deepspeed_fork.fork_setup(dump | flags, text[start:], path, given)
        else:
            setup = setup_from(arguments | flags, path, given.devices, given.model)
    except InputError as error:
        raise InputError(" ".join([shown(str(error)), *doubts])) from None
    return replace(
        setup,
        notes=(*map(shown, setup.notes), *doubts),
        flags={} if dump else arguments | flags,
        words={key: words for key, words in typed.items() if key not in flags},
    )


def _is_flag(name: str, dump: Mapping[str, Any]) -> bool:
    """Shell variables are by custom in capitals, and WORLD_SIZE there often counts nodes."""
    return name == name.lower() and (bool(dump) or "-" in name or name in known_flags())


def _from_log(text: str, start: int) -> dict[str, Any]:
    lines = text[start : start + MIB].partition("end of ")[0].split("\n")
    dump = {found[1]: as_value(found[2]) for line in lines if (found := _DUMP_LINE.search(line[:500]))}
    if found := _TOKENIZER_LINE.search(text, start):  # The tokenizer is built after the dump.
        dump |= {"vocab_size": int(found[1]), "padded_vocab_size": None}
    return dump if "hidden_size" in dump else {}
