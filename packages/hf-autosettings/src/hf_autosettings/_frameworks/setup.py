"""A job and its layout, as a user's file states them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout


@dataclass(frozen=True)
class Setup:
    """What a launch script, a log or a namespace describes."""

    model: Model
    global_batch: int
    seq_len: int
    devices: int
    devices_per_node: int | None
    framework: str | None  # None where the flags suit several.
    layout: Layout
    notes: tuple[str, ...] = ()
    # Where an adapter edits a script: its own flags, and the words in which each was typed. A log has none.
    flags: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    words: Mapping[str, list[str]] = field(default_factory=dict, compare=False, repr=False)
