"""A runs table's `other_flags`: MindSpeed's options, as the dimensions that stand for them."""

import re
from collections.abc import Mapping
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._spec.pipeline_layout import write_chunks

_SWITCHES: dict[str, Mapping[str, Any]] = {
    "--swap-attention": {"offload_layers": "modules: attn"},
    "--swap-optimizer": {"offload_optimizer": 1},
    "--reuse-fp32-param": {"reuse_fp32_param": 1},
    "--o2-gradient": {"grad_dtype": "bf16"},
    "--o2-optimizer": {"optimizer": "adam-bf16-moments"},
    "--recompute-activation-function": {"recompute_modules": "mlp_act moe_act"},
    "--recompute-norm": {"recompute_modules": "layernorm"},
    "--use-ascend-mc2": {},  # Some releases ignore the flag, so only `tp_overlap` tells.
    "--use-ascend-coc": {"tp_overlap": 1},
    "--coc-fused-kernel": {"tp_overlap": 1},
    "--moe-alltoall-overlap-comm": {"ep_overlap": 1},
    "--moe-allgather-overlap-comm": {"ep_overlap": 1},
    "--moe-fb-overlap": {"ep_overlap": 1},
    "--moe-zero-memory=level0": {"recompute_modules": "moe_act"},
    "--moe-zero-memory=level1": {"recompute_modules": "moe"},
    "--moe-pad-expert-input-to-capacity": {"token_drop": 1},
    "--moe-token-dispatcher-type=alltoall_seq": {"moe_dispatcher": "alltoall"},
    "--schedules-method=dualpipev": {"schedule": "dualpipev", "vpp": 2},
    "--post-norm": {},  # The model's config has the norms.
    "no:--moe-grouped-gemm": {"kernels_off": "grouped_gemm"},
    "legacy-moe-layer": {"kernels_off": "grouped_gemm", "token_drop": 1},
}
_VALUES = {
    "--moe-token-dispatcher-type": "moe_dispatcher",
    "--moe-expert-capacity-factor": "capacity_factor",
    "--moe-train-capacity-factor": "capacity_factor",
    "--expert-tensor-parallel-size": "etp",
    "--lora-r": "lora_rank",
    "--mtp-num-layers": "mtp_layers",
    "--num-nextn-predict-layers": "mtp_layers",
}
SETS = ("recompute_modules", "kernels_off")  # Flags add to these, and replace the other dimensions.


def read_flags(text: str, layers: int, pp: int, vpp: int) -> tuple[dict[str, Any], list[str]]:
    """The dimensions that the flags set, and the flags that are not modelled."""
    values: dict[str, Any] = {}
    places, left = {}, []
    for flag in re.sub(r"(--[\w-]+) +(?!--|no:|legacy-moe|[A-Z_]{6})", r"\1=", text.strip()).split():
        name, _, value = flag.partition("=")
        if name in ("--num-layer-list", "--noop-layers"):
            places[name] = _numbers(flag, value)
        elif flag in _SWITCHES:
            for key, each in _SWITCHES[flag].items():
                values[key] = f"{values.get(key, '')} {each}" if key in SETS else each
        elif name in _VALUES:
            values[_VALUES[name]] = value
        else:
            left.append(flag)
    if "capacity_factor" in values:
        values["token_drop"] = 1
    chunks = places.get("--num-layer-list") or _without_empty_slots(
        places.get("--noop-layers", []), layers, pp * values.get("vpp", vpp)
    )
    if len(chunks) > 1:
        values["pipeline_layout"] = write_chunks(
            chunks, _numbers("--mtp-num-layers", values.get("mtp_layers", "0"))[0]
        )
    return values, left


def _numbers(flag: str, text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.isascii() and part.isdigit() and len(part) < 6 for part in parts):
        raise InputError(f"{flag} needs whole numbers, separated by commas.")
    return [int(part) for part in parts]


def _without_empty_slots(empty: list[int], layers: int, chunks: int) -> list[int]:
    """The slots, real and empty, are divided evenly."""
    size = (layers + len(empty)) // chunks
    if not (empty and size):
        return []
    return [size - sum(slot // size == chunk for slot in empty) for chunk in range(chunks)]
