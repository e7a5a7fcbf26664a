"""Memory under a fine-tuning stack.

PyTorch makes gradients as it frees activations, and drops them after the step. So the peak is that of the fullest
of four moments: the loss, the first and the last layer of the backward pass, and the optimiser's step.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from hf_autosettings._cost.precision import Precision
from hf_autosettings._cost.workload import Workload
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Head
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.eager_layers import EagerLayers
from hf_autosettings._spec.columns import Amount, Array
from hf_autosettings._spec.layout import FLASH, FULL, LOSSES, is_any
from hf_autosettings._spec.stacks import has_habit, has_option

# The bytes for each logit that a loss saves, and that it needs beside those. An unfused one saves the fp32
# log-probabilities, while the 16-bit logits and two more fp32 tensors are alive.
_LOGIT_BYTES = {"none": (4, 10), "ce": (4, 4), "ce-in-place": (2, 0), "chunked": (4, 4), "linear-ce": (0, 0)}
_COMPILED_LOGIT_BYTES = (2, 2)  # The logits and their gradient.
_BUCKET, _SUB_GROUP = 5e8, 1e9  # DeepSpeed's defaults: the elements that it reduces, and updates, at once.


class EagerMemory:
    """Bytes, of shape (stages, layouts)."""

    def __init__(self, load: Workload) -> None:
        self.load, self.x = load, load.layouts
        self.precision = Precision(load.framework, self.x)
        self.tokens = self.x.micro_batch * self.x.seq_len / self.x.cp
        self.is_checkpointed = self.x.recompute == FULL
        self.layers = self._layers()
        self.kinds = [self.layers.layer(blocks) for blocks in load.model.stack.kinds]

    def _layers(self) -> EagerLayers:
        x, precision = self.x, self.precision
        own_layers, is_compiled = has_habit(x, "has_own_layers"), x.compile == 1
        drops_out = own_layers | has_option(x, "lora-dropout")
        is_copied = (precision.casts_for_adapters | drops_out) & ~has_option(x, "fused-lora")
        return EagerLayers(
            self.load.family,
            self.tokens,
            x.seq_len,
            precision.element,
            precision.stream,
            x.lora_rank,
            x.lora_targets,
            adapter_element=precision.adapter,
            adapter_copy=is_copied * (precision.adapter + drops_out),  # A mask has one byte.
            quantised=x.quantization > 0,
            flash=x.attention == FLASH,
            padded=is_any("lengths", x.lengths, "varied") & (x.micro_batch > 1),
            fused_norm=(x.fused_norm == 1) | is_compiled,
            fused_glu=has_option(x, "fused-glu") | is_compiled,
            own_layers=own_layers,
        )

    def by_kind(self, state: dict[str, Array]) -> tuple[dict[str, Array], Array]:
        """Each kind at its own largest, with `reused` taking off what is not alive at the peak; and the part
        of the peak that comes and goes."""
        load, x, gradients = self.load, self.x, state["gradients"]
        leaves = has_option(x, "offload-activations")
        one_layer = self.tokens * reduce(np.maximum, (kind.saved for kind in self.kinds))
        activations = self.in_layers() * ~leaves + self._at_ends()
        logits, loss_scratch = self._loss()
        scratch = self.tokens * reduce(np.maximum, (kind.scratch for kind in self.kinds))
        scratch = scratch + (self.is_checkpointed | leaves) * one_layer + self._weights_in_use()
        window, held = self._window() + self._unsynced(), self._held_gradients()
        # Accumulated gradients, and DeepSpeed's, are there from the start.
        early = gradients * ((load.micro_batches > 1) | self.precision.has_master)
        last_layer = scratch + ~(self.is_checkpointed | leaves) * one_layer
        moments = [
            (early + activations + logits, window + loss_scratch),
            (early + activations, window + scratch + held),
            (gradients, window + last_layer + held),
            (gradients, self._step_scratch()),
        ]
        listed, buffers = (np.array(np.broadcast_arrays(*part)) for part in zip(*moments, strict=True))
        fullest = (listed + buffers).argmax(axis=0)[None]
        alive, buffer = (np.take_along_axis(part, fullest, axis=0)[0] for part in (listed, buffers))
        kinds = {
            "activations": activations,
            "logits": logits,
            "buffers": buffer + self._buckets(),
            "reused": alive - gradients - activations - logits,
        }
        return kinds, alive + buffer - early - self._unsynced() * (fullest[0] < len(moments) - 1)

    def in_layers(self) -> Array:
        """What the layers save."""
        load, x, layers = self.load, self.x, self.layers
        counts = load.stages.kind_counts
        saved = sum(count * kind.saved for count, kind in zip(counts, self.kinds, strict=False))
        if first := load.model.stack.find(Residuals):  # Under LoRA, no gradient reaches the first norm.
            is_cut_off = (x.lora_rank > 0) & ~has_option(x, "train-embeddings") & load.stages.is_first
            saved = saved - is_cut_off * layers.norm(first.norm, first.hidden)
        if (attention := load.model.stack.find(Attention)) and attention.rotary:
            saved = saved + 2 * layers.stream * attention.head_dim / x.micro_batch
        casts = self._is_cast() * layers.element * (load.held_parameters - load.end_parameters)
        is_autocast = self.precision.casts_for_adapters & (self.precision.adapter == layers.element)
        casts = (
            casts
            + is_autocast * (x.lora_rank > 0) * layers.element * load.held_parameters * load.state.trained
        )
        inputs = load.stages.layers * layers.stream * load.model.hidden
        return np.asarray(np.where(self.is_checkpointed, self.tokens * inputs, self.tokens * saved + casts))

    def _is_cast(self) -> Amount:
        """Whether autocast makes 16-bit copies of the weights, which the matmuls save."""
        return (self.layers.stream > self.layers.element) & (self.x.quantization == 0)

    def _at_ends(self) -> Array:
        load, layers, head = self.load, self.layers, self.load.model.stack.find(Head)
        front = 8 * self.tokens + self._vision()
        back = self.tokens * (layers.layer(load.model.stack.back).saved + 8)
        if head:
            back = back + (layers.stream > layers.element) * layers.element * head.vocab * head.hidden
        return np.asarray(load.stages.is_first * front + load.stages.is_last * back)

    def _vision(self) -> Amount:
        if not (vision := self.load.model.vision):
            return 0.0
        stack, patches = vision.encoder, self.x.micro_batch * vision.images * vision.patches
        layers = replace(self.layers, tokens=patches, seq_len=np.array(vision.patches), padded=np.False_)
        saved = [layers.layer(blocks).saved for blocks in stack.kinds]
        inputs = len(stack.kind_of_layer) * layers.stream * vision.hidden
        each = np.where(self.is_checkpointed, inputs, sum(saved[kind] for kind in stack.kind_of_layer))
        return ~has_option(self.x, "frozen-vision") * patches * each

    def _loss(self) -> tuple[Array, Array]:
        load, x, element = self.load, self.x, self.layers.element
        head = load.model.needs(Head)
        table = np.array([_LOGIT_BYTES[name] for name in ("none", *LOSSES)]).T
        saved, scratch = (
            np.minimum(part[x.fused_loss], np.where(x.compile, compiled, np.inf))
            for part, compiled in zip(table, _COMPILED_LOGIT_BYTES, strict=True)
        )
        logits = self.tokens * head.vocab
        saved = saved + (saved > 0) * load.family.caps_logits * element
        # The hidden states and their gradient. Autocast's copies of trained weights last as long as its block.
        beside = 2 * element * self.tokens * head.hidden
        beside = beside + (x.lora_rank == 0) * element * np.where(
            self._is_cast() & self.is_checkpointed, load.held_parameters, head.vocab * head.hidden
        )
        return load.stages.is_last * logits * saved, load.stages.is_last * (logits * scratch + beside)

    def _largest_layer(self) -> Amount:
        load = self.load
        return load.spread(
            reduce(np.maximum, (kind.parameters + kind.expert_parameters for kind in load.kinds))
        )

    def _weights_in_use(self) -> Amount:
        """One matmul's weight is unpacked at a time. Gradients that are consumed at once live as briefly."""
        load, x = self.load, self.x
        matmul = load.model.hidden * (load.model.mlp.ffn if load.model.stack.find(Attention) else 0)
        is_consumed = has_option(x, "optimizer-in-backward") | (load.state.gradient == 0)
        largest = np.maximum(self._largest_layer(), load.spread(load.back.parameters))
        return self.layers.element * (
            (x.quantization > 0) * matmul + is_consumed * (x.lora_rank == 0) * largest
        )

    def _window(self) -> Amount:
        """Gathered weights: the layer in use and the next, beside the embeddings; and one layer's whole gradient."""
        load, x, element = self.load, self.x, self.layers.element
        layer, is_fsdp = self._largest_layer(), load.framework.fully_sharded
        is_apart = load.meshes.spread(load.meshes.shards > 1) | has_option(x, "offload-params")
        keeps_all = ((x.zero == 2) & is_fsdp) | (has_habit(x, "keeps_gathered") & (x.lora_rank > 0))
        in_layers = load.held_parameters - load.end_parameters
        weights = load.state.gathered * np.where(keeps_all, in_layers, np.minimum(2 * layer, in_layers))
        gradients = layer * np.minimum(load.state.trained, 1) * (element + self.precision.trained)
        is_gathered = is_apart & (x.zero >= (2 if is_fsdp else 3))
        return is_gathered * (weights + element * load.end_parameters + gradients)

    def _unsynced(self) -> Amount:
        """Gradients that FSDP accumulates without sharding them, beyond the device's own share."""
        load, x = self.load, self.x
        waits = (load.micro_batches > 1) & (x.sync_each_batch == 0) & ~has_habit(x, "syncs_each_batch")
        others = 1 - 1 / load.meshes.spread(load.meshes.shards)
        whole = load.held_parameters * load.state.trained * self.precision.trained
        return (waits & (x.zero > 1) & load.framework.fully_sharded) * others * whole

    def _held_gradients(self) -> Amount:
        load, x = self.load, self.x
        holds = has_habit(x, "holds_input_gradients") & (x.lora_rank > 0) & (x.zero > 1)
        each = self.tokens * self.layers.stream * load.model.hidden
        return (holds & load.framework.fully_sharded) * load.stages.layers * each

    def _buckets(self) -> Amount:
        """DDP copies every gradient into a bucket. DeepSpeed has one bucket, or two that take turns."""
        load, x, precision = self.load, self.x, self.precision
        trained = load.held_parameters * load.state.trained
        turns = (1 + x.dp_overlap) * ((x.zero == 1) | (x.zero == 2))
        is_ddp = (x.zero == 0) & (x.dp * x.cp > 1)
        return precision.trained * np.where(
            precision.has_master, turns * np.minimum(trained, _BUCKET), is_ddp * trained
        )

    def _step_scratch(self) -> Amount:
        """torch's unfused AdamW takes the root of every second moment at once. DeepSpeed upcasts its gradients."""
        load, x, precision = self.load, self.x, self.precision
        shards = np.where(x.zero > 0, load.meshes.spread(load.meshes.shards), 1)
        updated = load.held_parameters * load.state.trained / shards
        updated = np.where(precision.has_master & (x.zero == 3), np.minimum(updated, _SUB_GROUP), updated)
        is_unfused = is_any("optimizer", x.optimizer, "adamw") & ~has_habit(x, "fuses_adamw")
        is_unfused = is_unfused & ~has_option(x, "optimizer-in-backward")
        each = np.where(precision.has_master, 4 + 4 * is_unfused, is_unfused * precision.trained)
        return (load.state.optimizer > 0) * updated * each
