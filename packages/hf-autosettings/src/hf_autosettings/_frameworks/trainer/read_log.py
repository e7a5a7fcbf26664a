"""What ran, from the lines that transformers and its Trainer print as they start."""

import ast
import json
import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

from hf_autosettings._cost.trained import adapters_of
from hf_autosettings._frameworks.setup import Given, Setup, noting_unused
from hf_autosettings._frameworks.trainer.deepspeed_log import logged_config
from hf_autosettings._frameworks.trainer.keys import Keys
from hf_autosettings._frameworks.trainer.read import setup_of
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.words import names
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB, PathLike
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.eager_family import eager_family
from hf_autosettings._model.hf_config import model_from_config
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import encode

START, LOSS_LINE = "***** Running training *****", "{'loss': "
_MICRO, _STEPS = "per_device_train_batch_size", "gradient_accumulation_steps"
_COUNTS = {
    _MICRO: "Instantaneous batch size per device",
    _STEPS: "Gradient Accumulation steps",
    "total": "distributed & accumulation)",
    "trainable": "Number of trainable parameters",
}
_CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
_FSDP = ("reshard_after_forward", "sharding_strategy", "activation_checkpointing", "cpu_offload")
# The dumped arguments that bear on a step's cost. A dump holds every default too, so the rest are passed over.
_DUMPED = names(f"""
    {_MICRO} {_STEPS} {" ".join(_CHECKPOINTING)} bf16 fp16 optim torch_compile use_liger_kernel liger_kernel_config
    fsdp fsdp_config deepspeed max_length max_seq_length packing activation_offloading beta num_generations
    full_determinism torch_empty_cache_steps optim_target_modules parallelism_config logging_steps
""")
_DUMP = re.compile(r"\b(\w{1,80}(?:Arguments|Config))\( *\n(?=.{0,200}(?:_n_gpu|accelerator_config)=)")
_DUMP_LINE = re.compile(rf"(?m)(?<![\w-])({'|'.join(sorted(_DUMPED))})=(.*), *$")
# What is JSON of a line, after any prefix that a launcher gave it.
_JSON_LINE = re.compile(r'(?m)".*|(?:[-\w.+]{1,40}|[{}\[\]]),? *$')
_ENUM = re.compile(r"<[\w.]+: ('\w+')>")
_CONFIG = re.compile(r"Model config \w+ (?=\{)")
# Lines that state a key. All but the first two are LLaMA-Factory's, which dumps no arguments.
_STATED: dict[str, dict[str, Any]] = {
    r"(?:default dtype |Will use dtype=)torch\.float32": {"dtype": "float32"},
    r"(?:default dtype |Will use dtype=)torch\.b?float16": {"dtype": "bfloat16"},
    r"compute dtype: torch\.bfloat16": {"bf16": True},
    r"compute dtype: torch\.float16": {"fp16": True},
    r"Gradient checkpointing enabled": {"gradient_checkpointing": True},
    r"Quantizing model to 4 bit with bitsandbytes": {"load_in_4bit": True},
    r"Quantizing model to 8 bit with bitsandbytes": {"load_in_8bit": True},
}
_USUAL_TARGETS = {None: "all-linear", "q v": "q_proj,v_proj"}


def is_trainers(text: str) -> bool:
    """Another trainer may print a dict with the loss too."""
    is_others = any(mark in text for mark in ("- arguments -", "elapsed time per iteration", " tps: "))
    return (f"{_COUNTS[_MICRO]} =" in text or LOSS_LINE in text) and not is_others


def read_setup(text: str, path: PathLike, given: Given) -> Setup:
    # A restarted job appends to its log, so the last start begins after the loss that precedes it.
    text = text[max(text.rfind(LOSS_LINE, 0, max(text.rfind(START), 0)), 0) :]
    stated = {
        key: value for line, keys in _STATED.items() if re.search(line, text) for key, value in keys.items()
    }
    stack, dump = _dump(text)
    counts = _counts(text.rpartition(START)[2][:10_000])
    stated |= dump | {key: counts[key] for key in (_MICRO, _STEPS) if key in counts}
    if config := logged_config(text):
        stated["deepspeed"] = config
    tokens = _tokens_per_step(text.rpartition(START)[2], stated.pop("logging_steps", None))
    given = given._replace(model=given.model or _model(text, path))
    return noting_unused(partial(_setup, stack, stated, counts, tokens, path), given)


def _setup(
    stack: str,
    stated: dict[str, Any],
    counts: dict[str, int],
    tokens: float | None,
    path: PathLike,
    given: Given,
) -> Setup:
    values: dict[str, Any] = stated | {name.replace("-", "_"): value for name, value in given.values.items()}
    total, trainable = counts.get("total"), counts.get("trainable")
    keys = Keys(values, path)
    _check_complete(keys, bool(total or given.devices))
    per_device = keys.integer(_MICRO) * keys.integer(_STEPS)
    devices, notes = max(total // per_device, 1) if total else given.devices or 1, list[str]()
    if given.seq_len or tokens:
        keys.accept("max_length", "max_seq_length")
        keys.values["max_length"] = given.seq_len or max(round((tokens or 0) / (per_device * devices)), 1)
    assert given.model
    if trainable:
        notes += _add_what_is_trained(keys, given.model, trainable, devices)
    elif not keys.has("lora_r", "lora_rank"):
        notes.append(Caution("Every weight is taken to be trained. For LoRA, use --set lora_r=RANK."))
    keys.values.setdefault("use_peft", keys.has("lora_r", "lora_rank"))
    setup = setup_of(Source(stack, keys, is_script=True), given._replace(devices=devices))
    if tokens and not given.seq_len:
        setup = replace(setup, layout=replace(setup.layout, lengths="fixed"))
        notes.append(f"By its count of tokens, a sequence has {setup.seq_len:,} on average.")
    if devices > 1 and not setup.layout.zero and not keys.under("deepspeed"):
        notes.append(
            Caution(
                "The log shows no sharding, so the figures are for DDP. If Accelerate's config shards the model, "
                "use --set fsdp=full_shard or --set deepspeed=PATH."
            )
        )
    return replace(setup, notes=(*setup.notes, *notes))


def _check_complete(keys: Keys, knows_devices: bool) -> None:
    """The Trainer's defaults say nothing of what a script chose."""
    needed = {
        f"--set {_MICRO}=N": keys.has(_MICRO),
        f"--set {_STEPS}=N": keys.has(_STEPS),
        "--devices N": knows_devices,
        "--set bf16=true|false": keys.has("bf16", "fp16"),
        "--set gradient_checkpointing=true|false": keys.has(*_CHECKPOINTING),
    }
    if missing := [fix for fix, is_known in needed.items() if not is_known]:
        raise keys.error(
            f"it lacks some of the Trainer's arguments. Give {' '.join(missing)}, "
            "or print them in your script and run it with --log_level info."
        )


def _add_what_is_trained(keys: Keys, model: Model, trainable: int, devices: int) -> list[str]:
    """The log has only the count of trained parameters. Under FSDP1, that is one shard's."""
    share = trainable / model.parameters
    if keys.has("lora_r", "lora_rank") or 0.5 < share < 1.1:
        return []
    if devices > 1 and abs(share * devices - 1) < 1e-3:
        keys.values["fsdp"] = keys.values.get("fsdp") or "full_shard"
        return []
    for targets, modules in _USUAL_TARGETS.items():
        each = int(adapters_of(model, eager_family(model), encode("lora_targets", targets)))
        if share < 1 and each and trainable % each == 0:
            keys.values |= {"lora_r": trainable // each, "lora_target_modules": modules}
            return [
                f"Its {trainable:,} trained parameters are taken for LoRA of rank {trainable // each} on {modules}. "
                "If the frozen weights are quantised and the figures lack that, use --set load_in_4bit=true."
            ]
    raise keys.error(
        f"it trains {trainable:,} parameters, and the model has {model.parameters:,}. Check --model, or for LoRA "
        "use --set lora_r=RANK --set lora_target_modules=NAMES."
    )


def _counts(text: str) -> dict[str, int]:
    found = {
        key: re.search(rf"{re.escape(words)} = (\d[\d,]{{0,20}})", text) for key, words in _COUNTS.items()
    }
    return {key: int(each[1].replace(",", "")) for key, each in found.items() if each}


def _dump(text: str) -> tuple[str, dict[str, Any]]:
    """The stack, and the arguments if the script printed them."""
    if not (found := [*_DUMP.finditer(text)]):
        return "hf-trainer", {}
    body = re.split(r"(?m)\) *$", text[found[-1].end() :][:MIB], maxsplit=1)[0]
    dump = {key: _literal(value) for key, value in _DUMP_LINE.findall(body)}
    if isinstance(config := dump.pop("fsdp_config", None), dict) and dump.get("fsdp"):
        dump["fsdp_config"] = {key: config[key] for key in _FSDP if key in config}
    dump["optim"] = str(dump.get("optim", "")).rpartition(".")[2].lower().replace("_bnb", "_8bit") or None
    if dump["optim"] == "paged_adamw":  # The dump has the enum's names, which differ from the flag's values.
        dump["optim"] = "paged_adamw_32bit"
    if any(dump.get(key) for key in _CHECKPOINTING):
        dump |= dict.fromkeys(_CHECKPOINTING, True)
    return "trl" if found[-1][1] == "SFTConfig" else "hf-trainer", dump


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(_ENUM.sub(r"\1", text[:10_000]))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _tokens_per_step(text: str, interval: Any) -> float | None:
    """With `include_num_input_tokens_seen`, each line with a loss has the count so far."""
    seen = [
        int(count) for count in re.findall(r"\{'loss': .{0,500}?'num_input_tokens_seen': (\d{1,18})", text)
    ]
    gaps = [later - earlier for earlier, later in pairwise(seen) if later > earlier]
    is_count = isinstance(interval, int | float) and interval >= 1  # Below 1, it is a share of the run.
    return median(gaps) / interval if gaps and is_count else None


def _model(text: str, path: PathLike) -> Model:
    if not (found := _CONFIG.search(text)):
        raise InputError(f"{path} does not show the model's config. Give --model.")
    body = "".join(_JSON_LINE.findall(text[found.end() :][: MIB // 4]))
    try:
        config, _ = json.JSONDecoder().raw_decode(body)
    except (ValueError, RecursionError):
        raise InputError(f"{path}: other lines run through the model's config. Give --model.") from None
    return model_from_config(config, "your model", f"the model of {path}")
