"""Reads the modules that get LoRA's adapters as `lora_targets`."""

import re

# The modules of transformers' families, and of Megatron, by the matmuls that they hold.
_MODULES = {
    **{f"{part}_proj": part for part in ("q", "k", "v", "o", "gate", "up", "down")},
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "w_pack", "linear_qkv"), "q k v"),
    **dict.fromkeys(("dense", "out_proj", "linear_proj"), "o"),
    **dict.fromkeys(("gate_up_proj", "linear_fc1"), "gate up"),
    **dict.fromkeys(("fc1", "dense_h_to_4h", "c_fc"), "up"),
    **dict.fromkeys(("fc2", "dense_4h_to_h", "linear_fc2"), "down"),
    **dict.fromkeys(("all", "all-linear"), "q k v o gate up down"),
    "lm_head": "head",
}


def targets_of(modules: list[str], left_out: list[str]) -> str | None:
    """None for all matmuls of the layers. They also stand in for a name that is not known, as the most it can be."""
    if re.search(r"[|*\\]", " ".join(modules)):
        left_out.append("the pattern that picks LoRA's targets")
        return None
    modules = [name.rpartition(".")[2] for name in modules]  # PEFT matches the end of a module's path.
    strange = [name for name in modules if name not in _MODULES]
    left_out += [f"the target {name}" for name in strange]
    parts = {part for name in modules + ["all"] * bool(strange) for part in _MODULES.get(name, "").split()}
    return " ".join(parts) if parts and parts != set(_MODULES["all"].split()) else None
