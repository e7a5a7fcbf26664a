"""What ran, from the lines that torchtitan prints as it starts."""

import json
import re
from typing import Any

from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._frameworks.torchtitan.flavors import FLAVORS, flavor_model
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import LARGEST_SIZE, Fields
from hf_autosettings._model.load import load_model
from hf_autosettings._model.model import Model
from hf_autosettings._spec.device import GIB
from hf_autosettings._spec.layout import Layout

_BATCH = re.compile(
    r"local batch size (\d{1,9}), (?:global batch size (\d{1,9}), )?.*?sequence length (\d{1,9})"
)
_TOKENS = re.compile(
    r"([1-9]\d{0,11}) tokens per DP rank, (\d{1,12}) tokens per train step, .*?context length ([1-9]\d{0,8})"
)
STARTS = ("local batch size ", " tokens per DP rank")
_SIZE = re.compile(r"Model ([\w. -]{1,80}?) ?size: (\d[\d,]{0,20}) total parameters")
_HELD = re.compile(r"memory usage for model: (\d+\.\d+)GiB")
_RECOMPUTE = re.compile(
    r"Applied (?:(\w+) activation checkpointing|(\w+) to \d+ transformer blocks\. Save patterns: (.*?), recompute)"
)
_FP8 = re.compile(
    r"(?:Float8|MX) training active with recipe (rowwise|mxfp8)|Float8 .*training active|layers to (MXFP8)Linear"
)
_NAMED_MESH = re.compile(r"mesh with parallelism: (.*)")
_LISTED_MESH = re.compile(r"-D device mesh with \[(.*?)\], \[([\d, ]*)\]")
_MODEL = re.compile(r"Building (\w+) \S+? ?with (?=\{|\w+\()")
_SCHEDULE = re.compile(r"pipeline schedule (\w+) with (\d{1,9}) microbatches and (\d{1,9}) stages")
_SCHEDULES = {"1f1b": None, "interleaved1f1b": None, "zbvzerobubble": "zb-v", "dualpipev": "dualpipev"}


def is_torchtitans(text: str) -> bool:
    return _BATCH.search(text) is not None or _TOKENS.search(text) is not None


def read_setup(text: str, source: object, model: Model | None) -> Setup:
    # Each rank prints the start, so the last one begins after the last step that precedes it.
    text = text[text.rfind(" tps: ", 0, max(map(text.rfind, STARTS))) + 1 :]
    mesh, notes = _mesh(text, source), list[str]()
    tp, pp, cp, shards, copies = (
        mesh.get(name, 1) for name in ("tp", "pp", "cp", "dp_shard", "dp_replicate")
    )
    dp, schedule, options = shards * copies * mesh.get("dp", 1), _SCHEDULE.search(text), dict[str, Any]()
    if pp > 1:
        if not schedule:
            raise InputError(
                f"{source} has a pipeline, but not the line that names its schedule. Pass the whole log."
            )
        options = {"vpp": max(int(schedule[3]) // pp, 1), "schedule": _SCHEDULES.get(schedule[1].lower())}
        if schedule[1].lower() not in _SCHEDULES:
            notes.append(f"The schedule {schedule[1]} is not modelled, and is costed as 1F1B.")
    at_once = max(int(schedule[2]), 1) if schedule and pp > 1 else 1
    local_batch, global_batch, seq_len = _batch(text, source, at_once, notes)
    global_batch = global_batch or local_batch * dp
    is_sharded, size = dp * cp > copies, _SIZE.search(text)
    compiled = "with torch.compile" in text
    if size and size[1].endswith(".Config") and not compiled:
        compiled = True
        notes.append(
            "torchtitan 0.4 compiles parts of each layer without logging it, so it is costed as compiled."
        )
    if "Applied CPU Offloading" in text:
        notes.append("Its offloading to the CPU is not modelled.")
    if adapters := re.search(r"LoRA training active with rank=(\d{1,6})", text):
        options["lora_rank"] = int(adapters[1])
    etp = mesh.get("etp", 1 if _TOKENS.search(text) else None)
    layout = Layout(
        tp=tp,
        pp=pp,
        dp=dp,
        cp=cp,
        ep=mesh.get("ep", 1),
        etp=etp if mesh.get("ep", 1) > 1 else None,
        zero=2 if pp > 1 else 3 * is_sharded,  # A pipeline keeps the gathered weights.
        zero_group=shards * cp if is_sharded and copies > 1 else None,
        micro_batch=max(local_batch // at_once, 1),
        sequence_parallel=tp > 1,
        tp_overlap=tp > 1 and "Async TP" in text,
        recompute=_recompute(text, notes),
        compile=compiled,
        fused_norm=compiled,
        **_precision(text, tp * pp, notes),
        **options,
    )
    return Setup(
        model or _model(text, source, seq_len),
        global_batch,
        seq_len,
        tp * pp * cp * dp,
        None,
        "torchtitan",
        layout,
        tuple(notes),
        pipeline_fills=max(global_batch // max(local_batch * dp, 1), 1) if pp > 1 else 1,
    )


def _batch(text: str, source: object, at_once: int, notes: list[str]) -> tuple[int, int, int]:
    """The local and the global batch in sequences, and their length. The global batch is 0 if it is not stated."""
    if found := _BATCH.search(text):
        return int(found[1]), int(found[2] or 0), int(found[3])
    if not (found := _TOKENS.search(text)):
        raise InputError(
            f"{source} lacks torchtitan's line with the batch size. Pass the log from its start."
        )
    local, total, context = map(int, found.groups())
    # A micro-batch is one run of tokens, which need not be a whole number of contexts.
    tokens = max(local // at_once, 1)
    seq_len = next(
        length for length in range(min(context, tokens, LARGEST_SIZE), 0, -1) if tokens % length == 0
    )
    if seq_len != context:
        notes.append(f"Its micro-batch of {tokens:,} tokens is costed as sequences of {seq_len:,}.")
    return local // seq_len, total // seq_len, seq_len


def _recompute(text: str, notes: list[str]) -> str:
    if not (found := _RECOMPUTE.search(text)):
        return "none"
    name, saved = found[1] or found[2], found[3]
    if name.lower().startswith("full") or saved == "none":
        return "full"
    if name.lower().startswith("selective"):
        return "selective"
    nearest = "none" if saved == "['*']" else "selective"  # That keeps every matmul's output.
    notes.append(f"Activation checkpointing by {name} is not modelled, and is costed as {nearest}.")
    return nearest


def _precision(text: str, split: int, notes: list[str]) -> dict[str, Any]:
    if recipe := _FP8.search(text):
        return {"dtype": "fp8", "fp8_recipe": (recipe[1] or recipe[2] or "tensorwise").lower()}
    if "NVFP4Linear" in text:
        return {"dtype": "fp4", "fp8_recipe": "nvfp4"}
    if "Mixed precision training is disabled" not in text:
        return {}
    # It then computes in the weights' own dtype, which only their size shows.
    size, held_gib = _SIZE.search(text), [float(each) for each in _HELD.findall(text)]
    if size and held_gib and max(held_gib) * GIB * split < 3 * int(size[2].replace(",", "")):
        notes.append("Its weights and its optimiser's state are in 16 bits, and are costed as in 32.")
        return {}
    return {"dtype": "fp32"}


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


def _model(text: str, source: object, seq_len: int) -> Model:
    found = _MODEL.search(text)
    sizes = Fields(_arguments(text[found.end() : found.end() + 20_000]) if found else {}, source)
    if not found or found[1] != "llama3" or not sizes.has("dim"):
        return _flavor(text, source, seq_len)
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


def _flavor(text: str, source: object, seq_len: int) -> Model:
    """Release 0.4 prints only the family and the count of parameters."""
    if size := _SIZE.search(text):
        name, count = re.sub(r"[\W_]", "", size[1].lower()), int(size[2].replace(",", ""))
        for flavor in (each for each in FLAVORS if name.startswith(each.split()[0].replace("_", ""))):
            if abs((model := flavor_model(flavor, seq_len)).parameters - count) < 1e-4 * count:
                return model
    raise InputError(f"{source} has neither a Llama's sizes nor the size of a known flavor. Give --model.")


def _arguments(text: str) -> dict[str, Any]:
    """Newer releases print JSON, each line of which a launcher may have prefixed; older ones, a dataclass."""
    body = text.partition("\n")[0] if text[0] != "{" else re.split(r"(?m)^(?:\S+:)? ?\}", text)[0]
    pairs = re.findall(r'"?(\w+)"?(?:=|: )(\d+(?:\.\d+)?)\b', body)
    return {name: json.loads(value) for name, value in reversed(pairs)}
