"""The programs that fine-tune under FSDP or DeepSpeed. They run plain PyTorch layers, not a framework's own."""

from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.framework import Framework, framework_names, load_framework
from hf_autosettings._spec.layout import BITSANDBYTES_OPTIMIZERS, OPTIONS, is_any

# How some differ from the transformers Trainer with PEFT, and who does.
_HABITS = {
    # Without sharding, it starts no DeepSpeed engine and trains the weights as it loaded them.
    "trains_as_loaded": ("ms-swift",),
    # FSDP 1 keeps the gradient of each frozen layer's input until the backward pass ends.
    "holds_input_gradients": ("hf-trainer",),
    # Its FSDP never frees the frozen weights that it has gathered.
    "keeps_gathered": ("litgpt",),
    # One matmul for queries, keys and values, keys repeated for each head, and dropout before each adapter.
    "has_own_layers": ("litgpt",),
    # The others accumulate under `no_sync`, in whole gradients, unless `sync_each_batch` is set.
    "syncs_each_batch": ("hf-loop", "fsdp_qlora", "torchtune"),
    "fuses_adamw": ("torchtune",),
}


def stack_framework(is_fsdp: bool) -> str:
    """FSDP's, which also stands for DDP and for one device; or else DeepSpeed's."""
    frameworks = map(load_framework, framework_names())
    return next(each.name for each in frameworks if each.usual_stack and each.fully_sharded == is_fsdp)


def is_eager(framework: Framework, layouts: Layouts) -> Amount:
    """A setting that only these stacks have implies the usual one."""
    stated = layouts.stack + layouts.options + layouts.quantization + layouts.lora_targets
    has_any = (stated > 0) | is_any("optimizer", layouts.optimizer, *BITSANDBYTES_OPTIMIZERS)
    return has_any & (bool(framework.usual_stack) or framework.fully_sharded)


def has_habit(layouts: Layouts, habit: str) -> Amount:
    return is_any("stack", layouts.stack, *_HABITS[habit])


def has_option(layouts: Layouts, *words: str) -> Amount:
    return OPTIONS.among(layouts.options, *words)
