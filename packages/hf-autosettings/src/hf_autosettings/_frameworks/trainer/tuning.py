"""What every stack's reader fills in, and the keys that they all take from the Trainer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hf_autosettings._frameworks.launch import beside
from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.engines import (
    Engine,
    accelerate_engine,
    deepspeed_engine,
    fsdp_engine,
)
from hf_autosettings._frameworks.trainer.keys import Keys
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.targets import targets_of
from hf_autosettings._input.errors import InputError
from hf_autosettings._model.eager_family import eager_family
from hf_autosettings._model.load import load_model
from hf_autosettings._model.model import Model

# They change neither a step's time nor its memory, to speak of.
FREE = """
    *_dir *dataset* data_* dataloader_* *learning_rate lr *_lr lr_* warmup_* *_epochs max_steps *seed weight_decay adam_*
    max_grad_norm logging_* log_* save_* no_save_* *eval_* do_* report_to run_name project *wandb* swanlab* hub_* *_hub
    *_token resume_* overwrite_* ddp_timeout ddp_backend ddp_find_unused_parameters trust_remote_code *_revision tf32
    *template* system lora_alpha use_rslora *_best_model* greater_is_better label_names remove_unused_columns disable_tqdm
    neftune_* group_by_length streaming *_cache* *_workers local_rank early_stop*
"""
OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch_fused", "adamw_apex_fused", "adamw_torch_npu_fused"), "adam"),
    **dict.fromkeys(("adamw_torch", "adamw_hf"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw-8bit"),
    "paged_adamw_32bit": "adamw-paged",
    "paged_adamw_8bit": "adamw-8bit-paged",
    "sgd": "sgd",
    "muon": "muon",
}
_TABLES = ("embed_tokens", "lm_head", "word_embeddings", "output_layer", "all-embedding")
# Liger's kernels, by their names in its config, and whether each is on by default.
LIGER = {
    "rms_norm": True,
    "rope": True,
    "swiglu": True,
    "fused_linear_cross_entropy": True,
    "cross_entropy": False,
}


class Spelling(NamedTuple):
    """A stack's keys for what a search varies."""

    micro_batch: str = "per_device_train_batch_size"
    steps: str = "gradient_accumulation_steps"
    checkpointing: str = "gradient_checkpointing"  # One that starts with `disable` means the opposite.
    sync: str = "accelerator_config"


@dataclass
class Tuning:
    source: Source
    given: Given
    model: Model
    seq_len: int
    engine: Engine
    spelling: Spelling = field(default_factory=Spelling)
    usual_micro_batch: int | None = 8
    usual_batch: int | None = None  # What accumulation makes up, where it is not stated. Else there is none.
    global_batch: int | None = None  # Where the file states that in place of the accumulation.
    takes_every_device: bool = False  # It starts a process on each visible device by itself.
    free: str = ""
    layout: dict[str, Any] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def keys(self) -> Keys:
        return self.source.keys

    def add_lora(self, rank: int, modules: list[str], dropout: float, also_trained: list[str]) -> None:
        self.layout |= {"lora_rank": rank, "lora_targets": targets_of(modules, self.left_out)}
        self.options += ["lora-dropout"] * (dropout > 0)
        self.options += ["train-embeddings"] * any(name in _TABLES for name in also_trained)
        self.left_out += [f"training {name}" for name in also_trained if name not in _TABLES]

    def add_bitsandbytes(self, bits: int, is_nested: bool) -> None:
        if bits not in (4, 8):
            raise self.keys.error(f"weights of {bits} bits cannot be costed, only of 4 or 8.")
        self.layout["quantization"] = "int8" if bits == 8 else "nf4-dq" if is_nested else "nf4"
        # transformers 5 joins a layer's experts in one tensor, which bitsandbytes passes over.
        self.options += ["16-bit-experts"] * bool(self.model.experts)

    def add_liger(self, kernels: dict[str, bool]) -> None:
        self.layout["fused_norm"] = kernels["rms_norm"]
        self.options += ["fused-rope"] * kernels["rope"] + ["fused-glu"] * kernels["swiglu"]
        if kernels["fused_linear_cross_entropy"] or kernels["cross_entropy"]:
            self.layout["fused_loss"] = "linear-ce" if kernels["fused_linear_cross_entropy"] else "ce"

    def add_attention(self, name: str) -> None:
        is_flash = "flash" in name or name in ("fa2", "fa3")
        is_unfused = name in ("eager", "disabled") or (eager_family(self.model).lacks_sdpa and not is_flash)
        self.layout["attention"] = "unfused" if is_unfused else "flash"
        self.options += ["flash-attention-3"] * (is_flash and name.endswith("3"))

    def add_trainers_keys(self, checkpoints: bool, optimizer_key: str = "optim") -> None:
        keys = self.keys
        checkpoints = keys.on("activation_checkpointing", "gradient_checkpointing", default=checkpoints)
        for key in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
            usual = {"every_n_layers": 1, "offload": False}
            self.left_out += [
                f"{key}.{name}" for name, value in keys.under(key).items() if value != usual.get(name, value)
            ]
        optimizer = keys.word(optimizer_key, default="adamw_torch_fused")
        self.left_out += [f"{optimizer_key} {optimizer}"] * (optimizer not in OPTIMIZERS)
        self.layout |= {
            "recompute": "full" if checkpoints else "none",
            "optimizer": OPTIMIZERS.get(optimizer, "adamw"),
            "compile": keys.on("torch_compile"),
        }
        if keys.on("use_liger_kernel"):
            chosen = Keys(keys.under("liger_kernel_config"), keys.source)
            self.add_liger({name: chosen.on(name, default=usual) for name, usual in LIGER.items()})
        accumulation = Keys(keys.under("accelerator_config"), keys.source)
        self.layout["sync_each_batch"] = accumulation.on("gradient_accumulation_kwargs.sync_each_batch")

    def mixed_precision(self) -> str | None:
        bf16, fp16 = self.keys.on("bf16"), self.keys.on("fp16")
        return "bf16" if bf16 else "fp16" if fp16 else self.engine.dtype


def model_of(keys: Keys, given: Given, *names: str) -> Model:
    keys.accept(*names)
    if given.model:
        return given.model
    if not keys.has(*names):
        raise keys.error("it does not name its model. Give --model.")
    try:
        return load_model(beside(keys.source, keys.text(*names)) or keys.text(*names))
    except InputError as error:
        raise keys.error(f"{error} Give it as --model.") from None


def engine_of(source: Source) -> Engine:
    """The Trainer's own keys win over its launcher's."""
    keys, launched = source.keys, accelerate_engine(source.accelerate, source.keys.source)
    words = [word for word in keys.words("fsdp") if word != "false"]
    if config := keys.under("deepspeed"):
        engine = deepspeed_engine(config, keys.source)
    elif words or (source.stack == "axolotl" and any(key.startswith("fsdp_config.") for key in keys.values)):
        keys.accept("fsdp_transformer_layer_cls_to_wrap", "fsdp_version")
        engine = fsdp_engine(words, keys.under("fsdp_config"), keys.source)
    else:
        return launched
    engine.dtype = engine.dtype or launched.dtype
    return engine
