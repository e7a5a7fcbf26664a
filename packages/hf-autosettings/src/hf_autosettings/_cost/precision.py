"""The dtypes in which a fine-tuning stack holds its tensors. They follow from who wraps the model."""

import numpy as np

from hf_autosettings._spec.columns import Layouts
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import FP32
from hf_autosettings._spec.stacks import has_habit, has_option


class Precision:
    """Bytes of an element, for each layout."""

    def __init__(self, framework: Framework, layouts: Layouts) -> None:
        is_pure, is_lora = has_option(layouts, "pure-bf16"), layouts.lora_rank > 0
        is_upcast = has_option(layouts, "kbit-prepare", "fp32-weights")
        as_loaded = (layouts.zero == 0) & has_habit(layouts, "trains_as_loaded")
        self.element = np.where(layouts.dtype == FP32, 4.0, 2.0)
        # DeepSpeed casts the whole model to 16 bits, and its optimiser keeps the fp32 copy.
        self.has_master = ~is_pure & ~as_loaded & (not framework.fully_sharded)
        # Accelerate upcasts what FSDP shards. Either way, the layers then see only 16-bit weights.
        self.is_wrapped = self.has_master | (layouts.zero > 1)
        stays_narrow = (as_loaded | has_option(layouts, "autocast")) & ~self.is_wrapped & ~is_upcast
        is_narrow = np.where(is_lora, is_pure & ~has_option(layouts, "fp32-adapters"), is_pure | stays_narrow)
        self.trained = np.where(is_narrow | self.has_master, self.element, 4.0)
        self.frozen = np.where(is_upcast & ~self.has_master, 4.0, self.element)
        self.stream = np.where(self.is_wrapped, self.element, np.where(is_lora, self.frozen, self.trained))
        # PEFT casts an adapter's input to the adapter's dtype, and autocast then casts it back.
        self.casts_for_adapters = ~self.is_wrapped & (self.trained > self.element)
        self.adapter = np.where(self.casts_for_adapters & is_pure, 4.0, self.element)
