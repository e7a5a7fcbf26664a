"""What training holds and moves for each parameter, by optimiser and precision."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_autosettings._cost.precision import Precision
from hf_autosettings._cost.trained import Shares
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import FP8, FP32, GRAD_FP32, QUANTISED_BYTES, is_any
from hf_autosettings._spec.stacks import has_option

_8_BIT_MOMENTS = 2 * (1 + 4 / 256)  # With an fp32 scale for each block.


@dataclass(frozen=True)
class ParameterState:
    """Bytes for one of the model's parameters, before any sharding."""

    weight: Amount
    gradient: Amount
    optimizer: Amount
    on_host: Amount  # The optimiser's state, where it is offloaded.
    gathered: Amount  # Sent when sharded weights are put together.
    reduced: Amount  # Sent when replicas add up their gradients.
    trained: Amount  # Trained parameters for each of the model's: 1, or the adapters' share.
    weight_on_host: Amount = 0.0
    gradient_on_host: Amount = 0.0

    @cached_property
    def update_traffic(self) -> Amount:
        """The optimiser reads and writes its state, the gradient is clipped and read, and the weight is written."""
        return 2 * (self.optimizer + self.on_host) + 3 * self.gradient + self.weight * self.trained


def gradient_bytes(layouts: Layouts) -> Amount:
    return np.where((layouts.dtype == FP32) | (layouts.grad_dtype == GRAD_FP32), 4.0, 2.0)


def is_scaled_per_tensor(layouts: Layouts) -> Amount:
    recipes = (None, "delayed", "current", "tensorwise")
    return (layouts.dtype == FP8) & is_any("fp8_recipe", layouts.fp8_recipe, *recipes)


def parameter_state(framework: Framework, layouts: Layouts, trained: Amount = 1.0) -> ParameterState:
    fp32, gradient = layouts.dtype == FP32, gradient_bytes(layouts)
    element = np.where(fp32, 4.0, 2.0)
    optimizer = np.where(fp32, 8.0, framework.optimizer_bytes)  # Adam's. fp32 weights need no master copy.
    # One moment in place of two, or two of half the size.
    halved = is_any("optimizer", layouts.optimizer, "adam-bf16-moments", "muon", "sgd")
    optimizer = (optimizer - 4 * halved - 2 * layouts.reuse_fp32_param) * trained
    weight = np.where(fp32 | (layouts.lora_rank > 0), element, framework.weight_bytes)
    # The quantised copies, which are counted as buffers, are then the only weights.
    quantised = (layouts.dtype == FP8) & (layouts.fp8_weights == 1)
    leaves = _gradients_leave(framework, layouts, layouts.offload_optimizer == 1)
    return ParameterState(
        weight=np.where(quantised & (layouts.zero < 3), 0.0, weight),
        gradient=gradient * trained * ~leaves,
        gradient_on_host=4 * trained * leaves,
        optimizer=optimizer * (1 - layouts.offload_optimizer),
        on_host=optimizer * layouts.offload_optimizer,
        gathered=np.where(quantised | (framework.gathers_fp8 & is_scaled_per_tensor(layouts)), 1.0, element),
        reduced=(element if framework.fully_sharded else gradient) * trained,
        trained=trained,
    )


def frozen_bytes(layouts: Layouts, shares: Shares, element: Amount) -> Amount:
    packed = np.array(list(QUANTISED_BYTES.values()))[layouts.quantization]
    return shares.quantised * packed + (shares.frozen - shares.quantised) * element


def eager_state(framework: Framework, layouts: Layouts, shares: Shares) -> ParameterState:
    """torch's optimisers keep their moments in the weights' dtype, and bitsandbytes' in their own."""
    precision, trained = Precision(framework, layouts), shares.trained

    def uses(*names: str) -> Amount:
        return is_any("optimizer", layouts.optimizer, *names)

    moment = np.where(precision.has_master, 4.0, precision.trained)
    moments = np.select(
        np.broadcast_arrays(
            uses("adamw-8bit", "adamw-8bit-paged"),
            uses("adamw-paged"),
            uses("adam-bf16-moments"),
            uses("muon", "sgd"),
            moment,
        )[:-1],
        [_8_BIT_MOMENTS, 8.0, 4.0, moment],
        2 * moment,
    )
    optimizer = trained * (moments + 4 * precision.has_master * (precision.element < 4))
    weights_leave = has_option(layouts, "offload-params")
    is_offloaded = weights_leave | (layouts.offload_optimizer == 1)
    # Paged moments are outside torch's allocator, and the driver moves them out when memory is short.
    is_paged = uses("adamw-paged", "adamw-8bit-paged")
    on_host = np.where(is_offloaded, optimizer, is_paged * trained * moments)
    weight = frozen_bytes(layouts, shares, precision.frozen) + trained * precision.trained
    gradient = trained * np.where(precision.has_master, gradient_bytes(layouts), precision.trained)
    leaves = weights_leave | _gradients_leave(framework, layouts, is_offloaded)
    return ParameterState(
        weight=weight * ~weights_leave,
        gradient=gradient * ~leaves * ~has_option(layouts, "optimizer-in-backward"),
        optimizer=optimizer - on_host,
        on_host=on_host,
        gathered=frozen_bytes(layouts, shares, precision.element) + trained * precision.element,
        reduced=np.where(precision.is_wrapped & ~precision.has_master, trained * precision.element, gradient),
        trained=trained,
        weight_on_host=weight * weights_leave,
        gradient_on_host=leaves * np.where(precision.has_master, 4 * trained, gradient),
    )


def _gradients_leave(framework: Framework, layouts: Layouts, is_offloaded: Amount) -> Amount:
    return is_offloaded & (layouts.zero >= 2) & framework.offloads_gradients
