"""Reads the settings of torchtitan 0.2 as a model, a batch and a layout."""

import re
from dataclasses import replace
from itertools import product
from typing import Any

from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.settings import Settings
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.torchtitan.flavors import FLAVORS, flavor_model
from hf_autosettings._frameworks.torchtitan.keys import keys_in
from hf_autosettings._input.files import PathLike
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout

# Each with its usual chunks for a stage.
_SCHEDULES = {
    "1F1B": (None, 1),
    "Interleaved1F1B": (None, 2),
    "ZBVZeroBubble": ("zb-v", 2),
    "DualPipeV": ("dualpipev", 2),
}
_FREE = """
    job.config_file job.dump_folder job.description job.print_* job.save_* profiling.* metrics.* lr_scheduler.*
    checkpoint.* validation.* comm.*timeout* comm.*trace* model.name model.flavor model.*_path model.print_*
    optimizer.lr optimizer.beta? optimizer.eps optimizer.weight_decay training.dataset* training.dataloader.*
    training.max_norm training.steps training.gc_* debug.seed quantize.*fqns *.precompute_float8_*
"""
_USUAL = {
    "optimizer.implementation": "fused",
    "training.dtype": "float32",
    "training.mixed_precision_param": "bfloat16",
    "training.mixed_precision_reduce": "float32",
    "parallelism.context_parallel_rotate_method": "allgather",
    "parallelism.context_parallel_load_balancer": "headtail",
    "compile.components": ["model", "loss"],
    "compile.backend": "inductor",
}
_PIPELINE = "parallelism.pipeline_parallel"


def read_torchtitan(text: str, path: PathLike, given: Given) -> Setup:
    values, ranks, notes = keys_in(text, path, given.values)
    keys = Settings(values, path)
    model = given.model or _model(keys)
    layout = _mesh(keys, ranks or given.devices)
    local = keys.integer("training.local_batch_size", default=8)
    layout = replace(
        layout,
        micro_batch=keys.integer(f"{_PIPELINE}_microbatch_size", default=1) if layout.pp > 1 else local,
        optimizer=keys.choice("optimizer.name", {"Adam": "adam", "AdamW": "adamw"}, "AdamW"),
        compile=keys.flag("compile.enable", default=False),
        balanced_routing=keys.flag("debug.moe_force_load_balance", default=False),
        **_recompute(keys, notes),
        **_precision(keys, notes),
    )
    if layout.pp > 1:
        layout = _pipeline(keys, model, layout, notes)
    else:
        keys.accept(*(key for key in keys.values if key.startswith(_PIPELINE)))
    batch = keys.integer("training.global_batch_size", default=-1, least=-1)
    if layout.pp > 1 and batch > local * layout.dp:
        notes.append(
            "The pipeline is costed as filled once a step, though torchtitan fills it for each local batch."
        )
    return Setup(
        model,
        global_batch=batch if batch > 0 else local * layout.dp,
        seq_len=keys.integer("training.seq_len", default=2048),
        devices=layout.tp * layout.pp * layout.cp * layout.dp,
        devices_per_node=None,
        framework="torchtitan",
        layout=layout,
        notes=(*notes, *keys.left_out(_FREE, _USUAL)),
    )


def _model(keys: Settings) -> Model:
    name = f"{keys.text('model.name', default='llama3')} {keys.text('model.flavor', default='debugmodel')}"
    if name not in FLAVORS:
        raise keys.error(
            f"the sizes of {name!r:.60} are in torchtitan's code. Give --model with its config.json."
        )
    return flavor_model(name, keys.integer("training.seq_len", default=2048))


def _mesh(keys: Settings, devices: int | None) -> Layout:
    tp, pp, cp, ep, etp, copies = (
        keys.integer(f"parallelism.{name}_degree", default=1)
        for name in (
            *("tensor_parallel", "pipeline_parallel", "context_parallel"),
            *("expert_parallel", "expert_tensor_parallel", "data_parallel_replicate"),
        )
    )
    shards = keys.integer("parallelism.data_parallel_shard_degree", default=-1, least=-1)
    if shards < 1:
        if not devices:
            raise keys.error("it does not say how many devices it runs on. Give --devices.")
        shards, left = divmod(devices, tp * pp * cp * copies)
        if left:
            raise keys.error(
                f"its degrees ({tp * pp * cp * copies}) do not divide {devices} devices. Check --devices."
            )
    policies = {"always": 3, "never": 2, "default": 2 if pp > 1 else 3}
    zero = keys.choice("parallelism.fsdp_reshard_after_forward", policies, "default")
    if shards * cp * pp == 1 and copies > 1:
        zero = 0
    backends = {"standard": "alltoall", "deepep": "deepep"}
    return Layout(
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        dp=shards * copies,
        zero=zero,
        zero_group=shards * cp if zero and copies > 1 else None,
        etp=etp if ep > 1 and etp != tp else None,
        sequence_parallel=tp > 1,
        tp_overlap=keys.flag("parallelism.enable_async_tensor_parallel", default=False) and tp > 1,
        moe_dispatcher=keys.choice("parallelism.expert_parallel_comm_backend", backends, "standard"),
    )


def _recompute(keys: Settings, notes: list[str]) -> dict[str, Any]:
    modes = {name: name for name in ("none", "selective", "full")}
    mode = keys.choice("activation_checkpoint.mode", modes, "selective")
    keys.accept(key := "activation_checkpoint.selective_ac_option")
    option = str(keys.values.get(key, 2))
    if mode == "selective" and option == "1":
        return {"recompute": "full"}
    if mode == "selective" and option != "op":
        notes.append(f"{key} {option:.20}, which recomputes one layer in so many, is costed as 'op'.")
    return {"recompute": mode}


def _precision(keys: Settings, notes: list[str]) -> dict[str, Any]:
    converters = str(keys.values.get("model.converters", ""))
    if "linear.mx" in converters:
        recipe = "mxfp8"
    elif re.search(r"(?<!mm\.)float8", converters):  # The bare word is an older name.
        recipes = {name: name for name in ("tensorwise", "rowwise")}
        recipe = keys.choice("quantize.linear.float8.recipe_name", recipes, "tensorwise")
        if recipe == "tensorwise" and not keys.flag(
            "quantize.linear.float8.enable_fsdp_float8_all_gather", default=False
        ):
            notes.append("Weights are costed as gathered in fp8, which needs enable_fsdp_float8_all_gather.")
    else:
        keys.accept(*(key for key in keys.values if key.startswith("quantize.")))
        return {}
    keys.accept("model.converters")
    return {"dtype": "fp8", "fp8_recipe": recipe}


def _pipeline(keys: Settings, model: Model, layout: Layout, notes: list[str]) -> Layout:
    """The embedding and the loss count as layers, and the first chunks take what is left over."""
    schedule, vpp = keys.choice(f"{_PIPELINE}_schedule", _SCHEDULES, "1F1B")
    first, last = (
        keys.integer(f"{_PIPELINE}_{end}_stage_less_layers", default=1, least=0) for end in ("first", "last")
    )
    slots = model.layers + first + last
    if keys.has(f"{_PIPELINE}_layers_per_stage"):
        vpp = -(-slots // (keys.integer(f"{_PIPELINE}_layers_per_stage") * layout.pp))
    if layout.pp * vpp > slots:
        raise keys.error(
            f"its {layout.pp * vpp} chunks exceed the model's {model.layers} layers. Check --model."
        )
    size, extra = divmod(slots, layout.pp * vpp)
    chunks = [size + (at < extra) for at in range(layout.pp * vpp)]
    chunks[0], chunks[-1] = chunks[0] - first, chunks[-1] - last
    overlaps = keys.flag(f"{_PIPELINE}_expert_parallel_overlap", default=True)
    layout = replace(
        layout, vpp=vpp, schedule=schedule, ep_overlap=overlaps and schedule == "dualpipev" and layout.ep > 1
    )
    ends = [max((vpp - 1) * max(chunks) + chunk, 1) for chunk in (chunks[0], chunks[-1])]
    for head, tail in product((None, ends[0]), (None, ends[1])):
        stated = replace(layout, first_stage_layers=head, last_stage_layers=tail)
        if planned_chunks(model, stated) == chunks:
            return stated
    notes.append(f"Its chunks of {', '.join(map(str, chunks))} layers are costed as an even split.")
    return layout
