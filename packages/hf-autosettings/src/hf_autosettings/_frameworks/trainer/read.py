"""Puts a stack's file together as a job and a layout."""

import re
from functools import partial
from typing import Any

from hf_autosettings._frameworks.setup import Editing, Given, Setup
from hf_autosettings._frameworks.trainer import axolotl, llama_factory, swift, trl
from hf_autosettings._frameworks.trainer.edits import edits, limits
from hf_autosettings._frameworks.trainer.engines import MICRO, STEPS, TOTAL
from hf_autosettings._frameworks.trainer.source import Source, read_source
from hf_autosettings._frameworks.trainer.tuning import FREE, Tuning
from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import PathLike
from hf_autosettings._input.notes import Caution
from hf_autosettings._spec.layout import Layout
from hf_autosettings._spec.stacks import stack_framework

_READERS = {"llama-factory": llama_factory.read, "ms-swift": swift.read, "axolotl": axolotl.read}
_QUANTISED_NAME = re.compile(r"awq|gptq|aqlm|bnb|[48]bit|int[48]", re.I)


def read_tuning(text: str, path: PathLike, given: Given) -> Setup:
    return setup_of(read_source(text, path, given), given)


def setup_of(source: Source, given: Given) -> Setup:
    tuning = _READERS.get(source.stack, trl.read)(source, given)
    keys, engine = source.keys, tuning.engine
    processes, per_node = source.processes(given, tuning.takes_every_device)
    processes = processes or given.devices
    if not processes:
        raise keys.error("it does not say how many devices it runs on. Give --devices.")
    pp, cp = tuning.layout.get("pp", 1), tuning.layout.get("cp", 1)
    if processes % cp:
        raise keys.error(
            f"it splits a sequence over {cp} devices, which does not divide {processes}. Check --devices."
        )
    micro_batch, global_batch = _batch(tuning, processes, processes // cp)
    _add_stored_quantization(tuning)
    dtype = tuning.layout["dtype"]
    options = [
        word for word in tuning.options + engine.options if word != "frozen-vision" or tuning.model.vision
    ]
    shards = engine.shards or (per_node if engine.is_hybrid else None)
    values: dict[str, Any] = {
        "stack": source.stack,
        "fused_norm": False,
        "grad_dtype": "fp32" if engine.is_fsdp else dtype,
        **tuning.layout,
        **engine.layout,
        "dp": processes // cp,
        "cp_mode": "all_to_all" if cp > 1 else "ring",
        "micro_batch": micro_batch,
        "options": " ".join(options),
        "zero_group": shards if shards and shards < processes else None,
    }
    values["sync_each_batch"] = values["sync_each_batch"] and engine.is_fsdp and values.get("zero", 0) > 1
    layout = Layout(**values)
    notes = [*source.notes, *engine.notes, *keys.left_out(f"{FREE} {tuning.free}", {})]
    notes += [Caution(f"The figures leave out the effect of {', '.join(tuning.left_out)}.")] * bool(
        tuning.left_out
    )
    return Setup(
        tuning.model,
        global_batch,
        tuning.seq_len,
        processes * pp,
        per_node * pp if per_node and per_node < processes else None,
        stack_framework(engine.is_fsdp),
        layout,
        tuple(notes),
        editing=Editing(limits(tuning, layout), partial(edits, tuning)),
    )


def _batch(tuning: Tuning, processes: int, replicas: int) -> tuple[int, int]:
    """The micro-batch and the global batch. DeepSpeed's config may state what the Trainer's keys leave open."""
    keys, given, spelling, stated = tuning.keys, tuning.given, tuning.spelling, tuning.engine.batch
    usual = stated.get(MICRO) or tuning.usual_micro_batch
    micro_batch = keys.size(
        spelling.micro_batch, given=given.micro_batch, default=usual, flag="--micro-batch"
    )
    total = given.global_batch or stated.get(TOTAL)
    if tuning.global_batch or (total and not isinstance(keys.values.get(spelling.steps), int)):
        keys.accept(spelling.steps)
        return micro_batch, tuning.global_batch or total or 0
    steps = stated.get(STEPS) or -(-(tuning.usual_batch or 1) // (micro_batch * processes))
    return micro_batch, micro_batch * replicas * keys.integer(spelling.steps, default=steps)


def _add_stored_quantization(tuning: Tuning) -> None:
    """A checkpoint that was quantised beforehand says so in its config."""
    if "quantization" in tuning.layout or not tuning.layout.get("lora_rank"):
        return
    keys, model = tuning.keys, tuning.model
    stored = Fields(model.config, f"the config of {model.name}").section("quantization_config")
    method = stored.text("quant_method", default="").lower()
    names = [str(keys.values.get(key, "")) for key in ("model", "model_name_or_path", "base_model")]
    if method in ("gptq", "awq") and stored.integer("bits", default=4) in (4, 8):
        tuning.layout["quantization"] = f"gptq{stored.integer('bits', default=4)}"
    elif method == "bitsandbytes":
        bits = 8 if stored.flag("load_in_8bit", default=False) else 4
        tuning.add_bitsandbytes(bits, stored.flag("bnb_4bit_use_double_quant", default=False))
    elif (stated := str(keys.values.get("quant_method")).lower()) in ("gptq", "awq"):
        tuning.left_out.append(f"quant_method {stated}, which the model's config does not show")
    elif named := next(filter(_QUANTISED_NAME.search, names), None):
        tuning.left_out.append(f"any quantisation of {named}")
