"""Which settings of fine-tuning go together."""

from collections.abc import Iterator

from hf_autosettings._model.model import Model
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import ALL_TO_ALL, BITSANDBYTES_OPTIMIZERS, is_any
from hf_autosettings._spec.rule import Rule
from hf_autosettings._spec.stacks import has_option


def tuning_rules(model: Model, framework: Framework) -> Iterator[Rule]:
    yield Rule(
        "lora_rank lora_targets quantization",
        lambda x: (x.lora_rank > 0) | (x.lora_targets + x.quantization == 0),
        "lora_targets and quantization need a lora_rank",
    )
    if not framework.usual_stack:
        yield Rule(
            "optimizer",
            lambda x: ~is_any("optimizer", x.optimizer, *BITSANDBYTES_OPTIMIZERS),
            "the 8-bit and paged optimisers need fsdp or deepspeed",
        )
        return
    who, least_zero = framework.name, 2 if framework.fully_sharded else 3
    yield Rule(
        "pp zero options",
        lambda x: (x.pp == 1) | (has_option(x, "device-map") & (x.zero == 0)),
        f"{who} runs only pp 1, but for the option device-map with zero 0",
    )
    yield Rule(
        "cp cp_mode",
        lambda x: (x.cp == 1) | (x.cp_mode == ALL_TO_ALL),
        f"{who} splits a sequence only with cp_mode all_to_all (Ulysses)",
    )
    yield Rule(
        "options",
        lambda x: ~(has_option(x, "pure-bf16") & has_option(x, "autocast", "fp32-weights")),
        "pure-bf16 does not go with autocast or fp32-weights",
    )
    yield Rule(
        "zero options",
        lambda x: ~has_option(x, "offload-params") | (x.zero >= least_zero),
        f"offload-params needs zero {least_zero}" + " or 3" * (least_zero < 3),
    )
    yield Rule(
        "dp micro_batch options",
        lambda x: ~has_option(x, "optimizer-in-backward") | (x.dp * x.micro_batch == x.global_batch),
        "optimizer-in-backward cannot accumulate gradients, so dp * micro_batch must be the global batch",
    )
    if not model.vision:
        yield Rule(
            "options", lambda x: ~has_option(x, "frozen-vision"), "frozen-vision needs a vision encoder"
        )
