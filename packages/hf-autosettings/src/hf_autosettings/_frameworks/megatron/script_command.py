"""A script's own command with another layout. Every flag that states no part of the layout stays as it was typed."""

import shlex

from hf_autosettings._frameworks.base import Written
from hf_autosettings._frameworks.megatron.arguments import NAMESPACE, Arguments
from hf_autosettings._frameworks.megatron.command_line import PROGRAM
from hf_autosettings._frameworks.megatron.dialect import Dialect
from hf_autosettings._frameworks.megatron.known_flags import flag_of, key_of
from hf_autosettings._frameworks.megatron.read_model import unread_parts
from hf_autosettings._frameworks.megatron.script_arithmetic import FINE_TUNING, arithmetic_in
from hf_autosettings._frameworks.megatron.script_edits import as_script, edited
from hf_autosettings._frameworks.registry import adapter_named
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._frameworks.words import as_words
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.notes import Caution
from hf_autosettings._search.job import Job
from hf_autosettings._shell.unknowns import unknowns_in
from hf_autosettings._spec.layout import Layout

_OF_THE_LAUNCHER = (PROGRAM, "nproc_per_node", "nnodes", "world_size")


def keeps_command(dialect: Dialect, setup: Setup, job: Job) -> bool:
    """Else the command is written anew: for a log, for another framework, or for a model that replaces the script's."""
    values = setup.flags
    is_its_model = setup.model.flags is not None or bool(unread_parts(Arguments(values, NAMESPACE)))
    keeps = bool(values) and is_its_model and job.framework == dialect.name
    stated = arithmetic_in(values)
    if not keeps and adapter_named(job.framework).pretrains and (found := FINE_TUNING.keys() & stated):
        raise InputError(
            f"the script fine-tunes, by its {flag_of(min(found))}, and a command written anew would pre-train. "
            f"Use --emit {dialect.name} without --model, which keeps the script's own flags."
        )
    for key, value in stated.items():
        if keeps and (unknown := unknowns_in(str(value))):
            raise InputError(f"the script's {flag_of(key)} depends on {unknown[0]}. Give it with --set.")
    return keeps


def script_command(
    dialect: Dialect, setup: Setup, job: Job, old: Layout, new: Layout
) -> tuple[Written, list[str]]:
    values = {key: value for key, value in setup.flags.items() if key not in _OF_THE_LAUNCHER}
    script, typed = as_script(values), setup.words
    flags = edited(dialect, script, job, old, new) | {"global-batch-size": job.global_batch}
    if job.seq_len != setup.seq_len:
        lengths = ("seq-length", "encoder-seq-length")
        flags |= {name: job.seq_len for name in lengths if name in flags}
        if isinstance(most := flags.get("max-position-embeddings"), int):
            flags["max-position-embeddings"] = max(most, job.seq_len)
    arguments, unknown = [], []
    # The words `none` and `false` have been read as no value, so `script` lacks their flags.
    for name in dict.fromkeys([*(flag_of(key)[2:] for key in values), *flags]):
        value, key = flags.get(name), key_of(name)
        words = typed[key] if key in typed and value == script.get(name) else as_words({name: value})
        if unknowns_in(" ".join(words)):
            unknown.append(f"--{name}")
        else:
            arguments += words
    notes = ["The command has your script's flags, but not the variables that the script exports."]
    if unknown:
        notes.append(
            Caution(f"Add {', '.join(unknown)}, whose values are not known without running the script.")
        )
    return Written(shlex.join(typed[PROGRAM]), arguments, dialect.exports(new)), notes
