"""The dimensions that a user fixes for a search."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

from hf_autosettings._cost.pipelines import schedule_named
from hf_autosettings._input.errors import InputError
from hf_autosettings._spec.layout import FP4, FP8, FULL, SELECTIVE, decode, encode
from hf_autosettings._spec.pipeline_layout import read_chunks

log = logging.getLogger("hf_autosettings")

_FACTS = ("routing_imbalance", "mean_document_len", "lengths")
Pins = Mapping[str, Sequence[int]]


def read_pins(given: Mapping[str, object]) -> dict[str, list[int]]:
    """Each pin is one value or a list of them. None leaves the dimension free."""
    pins = {}
    for name, value in given.items():
        if value is not None:
            values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            pins[name] = list(dict.fromkeys(encode(name, each) for each in values))
            if not pins[name]:
                raise InputError(f"{name} is pinned to an empty list. Give at least one value.")
    for name in pins.keys() & {"lora_targets", "options"}:  # These are the user's, so a list is one set.
        pins[name] = [reduce(or_, pins[name])]
    for name in _FACTS:
        if len(pins.get(name, ())) > 1:
            raise InputError(f"{name} describes the data, so a search cannot choose it. Give one value.")
    if len(sets := pins.get("recompute_modules", ())) > 1 and all(code.bit_count() == 1 for code in sets):
        log.warning(
            "recompute_modules is pinned to alternatives. To recompute them together, separate them by spaces."
        )
    for code in filter(None, pins.get("schedule", ())):
        schedule_named(decode("schedule", code))
    return _implied(pins) | pins


def _implied(pins: Pins) -> dict[str, list[int]]:
    """What an option cannot do without."""
    implied = {}
    if any(pins.get("recompute_modules", ())):
        implied["recompute"] = [SELECTIVE]
    if any(pins.get("recompute_layers", ())):
        implied["recompute"] = [FULL]
    if recipes := [code for code in pins.get("fp8_recipe", ()) if code]:
        implied["dtype"] = list({FP4 if code == encode("fp8_recipe", "nvfp4") else FP8 for code in recipes})
    if stated := [code for code in pins.get("pipeline_layout", ()) if code]:
        implied["mtp_layers"] = list(
            {sum(read_chunks(decode("pipeline_layout", code)).mtp_layers) for code in stated}
        )
    if set(pins.get("capacity_factor", ())) - {encode("capacity_factor", 1)}:
        implied["token_drop"] = [1]
    return implied
