"""What a search may change in a stack's file, and the edits that do it."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from hf_autosettings._frameworks.trainer.engines import MICRO, STEPS, TOTAL
from hf_autosettings._frameworks.trainer.flags import SYNC_EACH_BATCH
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.tuning import Tuning
from hf_autosettings._spec.layout import Layout, options_of

_OF_THE_FILE = ("pp", "cp", "cp_mode", "dp_overlap", "zero_group", "offload_optimizer")
_EDITED = ("dp", "zero", "micro_batch", "recompute", "sync_each_batch")


def limits(tuning: Tuning, layout: Layout) -> dict[str, list[Any]]:
    """A file keeps its engine, since another holds the weights in other dtypes."""
    pins = {name: [getattr(layout, name)] for name in _OF_THE_FILE}
    stages = {2, 3} if tuning.engine.is_fsdp else {1, 2} | ({3} if layout.quantization == "none" else set())
    is_fixed = not layout.zero or (tuning.engine.preset and not _has_siblings(tuning))
    pins["zero"] = [layout.zero] if is_fixed else sorted(stages | {layout.zero})
    # axolotl offloads only what its checkpointing saves.
    is_tied = tuning.source.stack == "axolotl" and "offload-activations" in tuning.options
    if "recompute" in tuning.engine.layout or is_tied:
        pins["recompute"] = [layout.recompute]
    if not tuning.spelling.sync:
        pins["sync_each_batch"] = [layout.sync_each_batch]
    return pins


def _has_siblings(tuning: Tuning) -> bool:
    """ms-swift has such a preset for each of DeepSpeed's stages."""
    return tuning.engine.preset[:-1] == "zero"


def edits(tuning: Tuning, old: Layout, new: Layout, global_batch: int) -> list[str]:
    spelling, stated = tuning.spelling, tuning.keys.values

    def keys_of(layout: Layout) -> dict[str, Any]:
        is_on = (layout.recompute == "full") != spelling.checkpointing.startswith("disable")
        # Where the file has the Trainer's newer name, that one counts.
        key = "activation_checkpointing" if "activation_checkpointing" in stated else spelling.checkpointing
        return {spelling.micro_batch: layout.micro_batch, key: is_on}

    before, after = keys_of(old), keys_of(new)
    steps = global_batch // (new.dp * new.micro_batch)
    key, value = (spelling.steps, steps) if spelling.steps else ("global_batch_size", global_batch)
    if key in stated or old.micro_batch != new.micro_batch:
        before[key], after[key] = stated.get(key), value
    if (
        new.recompute == "none"
        and spelling.checkpointing.startswith("disable")
        and stated.get("gradient_checkpointing")
    ):
        after["gradient_checkpointing"] = False
    if new.sync_each_batch and not old.sync_each_batch:
        after[spelling.sync] = SYNC_EACH_BATCH
    sizes = {TOTAL: global_batch, MICRO: new.micro_batch, STEPS: steps}
    in_config = {key: sizes[key] for key, size in tuning.engine.batch.items() if size != sizes[key]}
    changes = []
    if old.zero != new.zero:
        if _has_siblings(tuning):
            after["deepspeed"] = f"zero{new.zero}"
        elif not tuning.engine.is_fsdp:
            changes.append(f"{tuning.engine.stage_key} to {new.zero}")
        else:
            strategy = {0: "NO_SHARD", 2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}[new.zero]
            changes.append(f"shard with FSDP's {strategy}, as --emit fsdp shows")
    changes += [f"in DeepSpeed's config, set {key} to {value}" for key, value in in_config.items()]
    return [*key_edits(tuning.source, before, after), *changes, *pinned_edits(old, new, _EDITED)]


def key_edits(source: Source, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """A value of None removes its key."""

    def shown(value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value)
        return text if source.flags is None else shlex.quote(text) if "{" in text or "|" in text else text

    for key, value in after.items():
        name, was = f"{key}:" if source.flags is None else f"--{key}", source.keys.values.get(key)
        if value == before.get(key) or value == was:
            continue
        if was is None:
            yield f"add {name} {shown(value)}"
        else:
            yield (
                f"remove {name} {shown(was)}"
                if value is None
                else f"change {name} {shown(was)} to {shown(value)}"
            )


def pinned_edits(old: Layout, new: Layout, edited: tuple[str, ...]) -> Iterator[str]:
    """What the user pinned against the file, and no key is known for."""
    names = dict.fromkeys(
        [*_OF_THE_FILE[:2], "dtype", "attention", "fused_norm", *options_of(old), *options_of(new)]
    )
    for name in names:
        if name not in edited and getattr(old, name) != getattr(new, name):
            yield f"set what gives {name} {getattr(new, name)}, in place of {getattr(old, name)}"
