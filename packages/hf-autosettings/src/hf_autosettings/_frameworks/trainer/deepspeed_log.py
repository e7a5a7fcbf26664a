"""What DeepSpeed prints of its config as it starts, whichever trainer runs it."""

import re
from typing import Any

STAGE = "zero_optimization.stage"
_STAGE = re.compile(
    r"zero_optimization_stage \.+ ([0-3])|ZeRO stage ([0-3]) optimizer|Detected DeepSpeed ZeRO-(3)"
)
_OFFLOAD = re.compile(r"(offload_(?:param|optimizer))=\w+\(device=[^,]{0,30}?'(\w+)'")
_OVERLAP = re.compile(r"zero_config \.+ .{0,1000}?overlap_comm=(True|False)")


def logged_config(text: str) -> dict[str, Any]:
    """By the keys of its JSON. Empty if its log level hides that."""
    if not (stage := _STAGE.search(text)):
        return {}
    config: dict[str, Any] = {STAGE: int(stage[stage.lastindex or 0])}
    config |= {f"zero_optimization.{part}.device": device for part, device in _OFFLOAD.findall(text)}
    if overlap := _OVERLAP.search(text):
        config["zero_optimization.overlap_comm"] = overlap[1] == "True"
    return config
