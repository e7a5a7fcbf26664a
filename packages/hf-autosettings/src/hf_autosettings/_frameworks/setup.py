"""A job and its layout, as a user's file states them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hf_autosettings._input.errors import InputError
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout


class Given(NamedTuple):
    """What the user gives beside a file."""

    values: Mapping[str, str]  # Shell variables, and flags or keys by their name.
    devices: int | None = None  # It counts where the file does not say.
    model: Model | None = None  # It replaces the file's.
    seq_len: int | None = None  # These three also count where the file does not say.
    micro_batch: int | None = None
    global_batch: int | None = None


class Editing(NamedTuple):
    """For a file with keys of its own."""

    limits: dict[str, list[Any]]  # Pins that keep a search to what its keys can state.
    edits: Callable[[Layout, Layout, int], list[str]]  # From its layout to another, at a global batch.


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
    editing: Editing | None = field(default=None, compare=False, repr=False)
    # From a log: pins for what its program lacks, and how often a step fills and drains the pipeline.
    limits: Mapping[str, list[Any]] = field(default_factory=dict, compare=False, repr=False)
    pipeline_fills: int = field(default=1, repr=False)

    def layout_on(self, devices: int) -> Layout:
        """As the script would run on another number of devices."""
        layout = self.layout
        dp = max(devices // (layout.tp * layout.pp * layout.cp), 1)
        # A script states the number of groups, so their size follows the replicas.
        group = layout.zero_group and max(layout.zero_group * dp // layout.dp, 1)
        return replace(layout, dp=dp, zero_group=group)


def noting_unused(read: Callable[[Given], Setup], given: Given) -> Setup:
    setup, values = read(given), given.values

    def matters(name: str) -> bool:
        try:
            other = read(given._replace(values={key: values[key] for key in values if key != name}))
            return (other, other.words) != (setup, setup.words)
        except InputError:
            return True

    hint = "changes nothing. Name a variable as the script spells it, or a whole flag."
    unused = [f"Setting {name} {hint}" for name in values if not matters(name)]
    return replace(setup, notes=(*setup.notes, *unused))
