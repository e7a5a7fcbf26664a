"""Finds Megatron's arguments in a launch script, or in the dump at the top of a training log."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.launch import as_value
from hf_autosettings._frameworks.megatron.command_line import from_script as _from_script
from hf_autosettings._frameworks.megatron.known_flags import key_of, known_flags
from hf_autosettings._frameworks.megatron.read import setup_from
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike, read_text
from hf_autosettings._model.load import ModelSource, load_model
from hf_autosettings._model.model import Model
from hf_autosettings._shell.unknowns import shown

MAX_LOG_BYTES = 256 * MIB
_DUMP_LINE = re.compile(r"(?<!\S)(\w+) \.+ (.*?)\s*$")
_TOKENIZER_LINE = re.compile(r"padded vocab \(size: (\d{1,9})\)")


def read_script(
    path: PathLike,
    *,
    values: Mapping[str, str] | None = None,
    devices: int | None = None,
    model: ModelSource | None = None,
) -> Setup:
    """For a file that is known to be Megatron-LM's or MindSpeed's."""
    text = read_text(path, "launch script or log", MAX_LOG_BYTES)
    loaded = None if model is None else load_model(model)
    return noting_unused(lambda given: read_megatron(text, path, given, devices, loaded), values or {})


def noting_unused(read: Callable[[Mapping[str, str]], Setup], given: Mapping[str, str]) -> Setup:
    setup = read(given)

    def matters(name: str) -> bool:
        try:
            other = read({key: given[key] for key in given if key != name})
            return (other, other.words) != (setup, setup.words)
        except InputError:
            return True

    hint = "changes nothing. Name a variable as the script spells it, or a whole flag."
    unused = [f"Setting {name} {hint}" for name in given if not matters(name)]
    return replace(setup, notes=(*setup.notes, *unused))


def read_megatron(
    text: str, path: PathLike, given: Mapping[str, str], devices: int | None, model: Model | None
) -> Setup:
    dump = _from_log(text)
    if not dump and len(text) > MIB:
        raise InputError(f"{path} has no argument dump, and is over the limit of 1 MiB for a launch script.")
    arguments, doubts, typed = (dump, [], {}) if dump else _from_script(text, given, path)
    flags = {key_of(name): as_value(value) for name, value in given.items() if _is_flag(name, dump)}
    try:
        setup = setup_from(arguments | flags, path, devices, model)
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


def _from_log(text: str) -> dict[str, Any]:
    """The last dump, since a restarted job appends to its log."""
    start = max(text.rfind("- arguments -"), text.rfind(" Arguments -", 0, max(text.rfind("end of "), 0)), 0)
    lines = text[start : start + MIB].partition("end of ")[0].split("\n")
    dump = {found[1]: as_value(found[2]) for line in lines if (found := _DUMP_LINE.search(line[:500]))}
    if found := _TOKENIZER_LINE.search(text, start):  # The tokenizer is built after the dump.
        dump |= {"vocab_size": int(found[1]), "padded_vocab_size": None}
    return dump if "hidden_size" in dump else {}
