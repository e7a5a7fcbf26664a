"""What ran, from the lines that torchtitan prints as it starts."""

import json
import re
from typing import Any

from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._model.load import load_model
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout

_BATCH = re.compile(
    r"local batch size (\d{1,9}), (?:global batch size (\d{1,9}), )?.*?sequence length (\d{1,9})"
)
_NAMED_MESH = re.compile(r"mesh with parallelism: (.*)")
_LISTED_MESH = re.compile(r"-D device mesh with \[(.*?)\], \[([\d, ]*)\]")
_MODEL = re.compile(r"Building (\w+) \S+? ?with (?=\{|\w+\()")
_SCHEDULE = re.compile(r"pipeline schedule (\w+) with (\d{1,9}) microbatches and (\d{1,9}) stages")
_SCHEDULES = {"1f1b": None, "interleaved1f1b": None, "zbvzerobubble": "zb-v", "dualpipev": "dualpipev"}


def is_torchtitans(text: str) -> bool:
    return _BATCH.search(text) is not None


def read_setup(text: str, source: object, model: Model | None) -> Setup:
    batch = _BATCH.search(text)
    if not batch:
        raise InputError(
            f"{source} lacks torchtitan's line with the batch size. Pass the log from its start."
        )
    mesh, notes = _mesh(text, source), []
    tp, pp, cp, shards, copies = (
        mesh.get(name, 1) for name in ("tp", "pp", "cp", "dp_shard", "dp_replicate")
    )
    dp, micro_batch, options = shards * copies * mesh.get("dp", 1), int(batch[1]), dict[str, Any]()
    if pp > 1:
        if not (found := _SCHEDULE.search(text)):
            raise InputError(
                f"{source} has a pipeline, but not the line that names its schedule. Pass the whole log."
            )
        micro_batch = max(micro_batch // max(int(found[2]), 1), 1)
        options = {"vpp": max(int(found[3]) // pp, 1), "schedule": _SCHEDULES.get(found[1].lower())}
        if found[1].lower() not in _SCHEDULES:
            notes.append(f"The schedule {found[1]} is not modelled, and is costed as 1F1B.")
    recompute = re.search(r"Applied (\w+) activation checkpointing", text)
    if recompute and recompute[1] not in ("full", "selective"):
        notes.append(
            f"Activation checkpointing by {recompute[1]} is not modelled, and is costed as selective."
        )
    recipe = re.search(
        r"(?:Float8|MX) training active with recipe (rowwise|mxfp8)|Float8 .*training active", text
    )
    is_sharded = dp * cp > copies
    compiled = "with torch.compile" in text
    if "Applied CPU Offloading" in text:
        notes.append("Its offloading to the CPU is not modelled.")
    layout = Layout(
        tp=tp,
        pp=pp,
        dp=dp,
        cp=cp,
        ep=mesh.get("ep", 1),
        etp=mesh.get("etp") if mesh.get("ep", 1) > 1 else None,
        zero=2 if pp > 1 else 3 * is_sharded,  # A pipeline keeps the gathered weights.
        zero_group=shards * cp if is_sharded and copies > 1 else None,
        micro_batch=micro_batch,
        sequence_parallel=tp > 1,
        tp_overlap=tp > 1 and "Async TP" in text,
        recompute="none" if not recompute else "full" if recompute[1] == "full" else "selective",
        dtype="fp8" if recipe else "bf16",
        fp8_recipe=recipe and (recipe[1] or "tensorwise"),
        compile=compiled,
        fused_norm=compiled,
        **options,
    )
    global_batch = int(batch[2] or int(batch[1]) * dp)
    model = model or _model(text, source)
    return Setup(
        model, global_batch, int(batch[3]), tp * pp * cp * dp, None, "torchtitan", layout, tuple(notes)
    )


def _mesh(text: str, source: object) -> dict[str, int]:
    if found := _NAMED_MESH.search(text):
        return {name: int(size) for name, size in re.findall(r"(\w+)=(\d{1,9})", found[1])}
    if found := _LISTED_MESH.search(text):
        mesh = dict(
            zip(re.findall(r"\w+", found[1]), map(int, re.findall(r"\d{1,9}", found[2])), strict=False)
        )
        if "dp_shard_in_ep" not in mesh:
            return mesh
    raise InputError(
        f"{source} has no device mesh that can be read. Pass the whole log of torchtitan 0.2 or later."
    )


def _model(text: str, source: object) -> Model:
    found = _MODEL.search(text)
    sizes = Fields(_arguments(text[found.end() : found.end() + 20_000]) if found else {}, source)
    if not found or found[1] != "llama3" or not sizes.has("dim"):
        raise InputError(f"{source}: only a Llama's sizes are read from torchtitan's log. Give --model.")
    hidden, heads, multiple = (sizes.integer(name) for name in ("dim", "n_heads", "multiple_of"))
    width = int(sizes.number("ffn_dim_multiplier", default=1) * (8 * hidden // 3))
    config = {
        "model_type": "llama",
        "num_hidden_layers": sizes.integer("n_layers"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": sizes.integer("n_kv_heads", default=heads),
        "intermediate_size": -(-width // multiple) * multiple,
        "vocab_size": sizes.integer("vocab_size"),
    }
    return load_model(config)


def _arguments(text: str) -> dict[str, Any]:
    """Newer releases print JSON, each line of which a launcher may have prefixed; older ones, a dataclass."""
    body = text.partition("\n")[0] if text[0] != "{" else re.split(r"(?m)^(?:\S+:)? ?\}", text)[0]
    pairs = re.findall(r'"?(\w+)"?(?:=|: )(\d+(?:\.\d+)?)\b', body)
    return {name: json.loads(value) for name, value in reversed(pairs)}
