"""Tells which framework a user's file is for, and reads it."""

from collections.abc import Mapping
from functools import partial

from hf_autosettings._frameworks.base import Adapter
from hf_autosettings._frameworks.registry import adapter_named, adapters, find_adapter, usual_adapter
from hf_autosettings._frameworks.setup import Given, Setup, noting_unused
from hf_autosettings._input.files import MIB, PathLike, read_text
from hf_autosettings._model.load import ModelSource, load_model
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import default_framework

MAX_LOG_BYTES = 256 * MIB


def read_script(
    path: PathLike,
    *,
    values: Mapping[str, str] | None = None,
    devices: int | None = None,
    model: ModelSource | None = None,
    seq_len: int | None = None,
    micro_batch: int | None = None,
    global_batch: int | None = None,
) -> Setup:
    """Reads a Megatron-LM or MindSpeed script or log, a torchtitan config or script, or a fine-tuning stack's.

    Nothing is run. `values` sets shell variables, and flags or keys by their name. `devices`, `seq_len` and
    the batches count where the file does not say, and `model` replaces the one that it describes.
    """
    text = read_text(path, "launch script or log", MAX_LOG_BYTES)
    loaded = None if model is None else load_model(model)
    given = Given(dict(values or {}), devices, loaded, seq_len, micro_batch, global_batch)
    adapter = next(each for each in adapters() if each.recognises(text, path))
    return noting_unused(partial(adapter.read, text, path), given)


def reader_of(setup: Setup) -> Adapter:
    return adapter_named(setup.framework) if setup.framework else usual_adapter()


def framework_of(setup: Setup, device: Device) -> str:
    """Where the flags suit several, the device decides."""
    usual = find_adapter(default_framework(device.kind))
    return setup.framework or (usual if usual and usual.takes(setup) else usual_adapter()).name
