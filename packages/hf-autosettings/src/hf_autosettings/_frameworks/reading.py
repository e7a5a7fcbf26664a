"""Tells which framework a user's file is for, and reads it."""

import re
from collections.abc import Mapping

from hf_autosettings._frameworks.deepspeed.read import read_deepspeed
from hf_autosettings._frameworks.megatron.script import MAX_LOG_BYTES, noting_unused, read_megatron
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._frameworks.torchtitan.read import is_torchtitan, read_torchtitan
from hf_autosettings._input.files import PathLike, read_text
from hf_autosettings._model.load import ModelSource, load_model


def read_script(
    path: PathLike,
    *,
    values: Mapping[str, str] | None = None,
    devices: int | None = None,
    model: ModelSource | None = None,
    seq_len: int | None = None,
) -> Setup:
    """Reads a Megatron-LM or MindSpeed script or log, a torchtitan config or script, or a DeepSpeed JSON.

    Nothing is run. `values` sets shell variables, and flags or keys by their name. `devices` and `seq_len`
    count where the file does not say, and `model` replaces the one that it describes.
    """
    text, given = read_text(path, "launch script or log", MAX_LOG_BYTES), dict(values or {})
    loaded = None if model is None else load_model(model)

    def read(settings: Mapping[str, str]) -> Setup:
        if str(path).lower().endswith(".json") or (re.match(r'\s*\{\s*"', text) and "arguments" not in text):
            return read_deepspeed(path, settings, devices, loaded, seq_len)
        reader = read_torchtitan if is_torchtitan(text, path) else read_megatron
        return reader(text, path, settings, devices, loaded)

    return noting_unused(read, given)
