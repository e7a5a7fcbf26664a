"""What makes a layout legal. The search prunes with these rules, and `explain` quotes them."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from hf_autosettings._cost.pipelines import schedule_misfits, schedule_rules
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding, Head
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.config import MAX_LAYERS
from hf_autosettings._model.model import Model
from hf_autosettings._model.stack import Block
from hf_autosettings._search.job import Job
from hf_autosettings._search.option_rules import option_rules
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.tuning_rules import tuning_rules
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import ALL_TO_ALL, FLASH, FULL, GRAD_FP32, Layout, decode, encode
from hf_autosettings._spec.pipeline_layout import read_chunks
from hf_autosettings._spec.rule import Rule


def rules_of(problem: Problem) -> list[Rule]:
    job, framework = problem.job, problem.framework
    of_blocks = (rule for block in job.model.stack.blocks() for rule in block.rules(framework, job.seq_len))
    return [
        *_framework_rules(job, framework),
        *{rule.demand: rule for rule in of_blocks}.values(),  # Several kinds of layer may ask the same.
        *option_rules(job, framework),
        *tuning_rules(job.model, framework),
        *_split_rules(job),
        *_pipeline_rules(job.model, framework),
    ]


def broken_rules(problem: Problem, layout: Layout) -> list[str]:
    row = problem.rows(layout)
    broken = [rule.demand for rule in rules_of(problem) if not np.all(rule.holds(row))]
    if row.devices[0] != problem.job.devices:
        broken.insert(0, f"tp * pp * cp * dp must equal the {problem.job.devices} devices")
    return broken


def impossibilities(model: Model, x: Layouts) -> list[tuple[Array, str]]:
    """Rows that cannot even be costed. Far fewer than the illegal: frameworks run more than the search proposes."""
    first, last = x.first_stage_layers, x.last_stage_layers
    others, left = x.pp - (first > 0) - (last > 0), model.layers - first - last
    stated, (chunks, layers, mtp_layers, _) = x.pipeline_layout > 0, _stated(x)
    experts = model.experts.count if model.experts else 1
    attention = model.stack.find(Attention)
    heads = attention.heads if attention else np.inf
    return [
        (x.tp > heads, f"tp exceeds the model's {heads} attention heads"),
        (x.ep > experts, f"ep exceeds the model's number of experts ({experts})"),
        (
            x.ep * np.maximum(x.etp, 1) * x.pp > x.devices,
            "ep exceeds the devices of a pipeline stage, over etp",
        ),
        (~stated & (x.vpp > 1) & (x.pp * x.vpp > model.layers + 2), "pp * vpp exceeds the model's layers"),
        (
            stated & ((chunks != x.pp * x.vpp) | (layers != model.layers) | (mtp_layers != x.mtp_layers)),
            f"pipeline_layout does not have pp * vpp chunks, the model's {model.layers} layers and the mtp_layers",
        ),
        *schedule_misfits(x),
        (
            (x.quantization > 0) & (x.lora_rank == 0),
            "quantization is of frozen weights, so it needs a lora_rank",
        ),
        (x.pp > MAX_LAYERS, f"pp is over the limit of {MAX_LAYERS:,}"),
        (
            ~stated & (x.pp > 1) & ((left < 0) | ((others == 0) & (left > 0))),
            f"first_stage_layers and last_stage_layers do not add up with the model's {model.layers} layers",
        ),
    ]


def _among(name: str, allowed: Iterable[Any], who: str) -> Rule:
    values = list(allowed)
    codes = [encode(name, value) for value in values]
    return Rule(
        name,
        lambda x: np.isin(getattr(x, name), codes),
        f"{who} runs only {name} {' or '.join(map(str, values))}",
    )


def _framework_rules(job: Job, framework: Framework) -> Iterator[Rule]:
    who = framework.name
    for name in ("tp", "pp", "cp", "ep", "vpp"):
        if name not in framework.dimensions:
            yield _among(name, [1], who)
    yield _among("zero", [*framework.zero, *framework.zero_on_request], who)
    yield _among("recompute", framework.recompute, who)
    yield _among("dtype", framework.dtypes, who)
    yield Rule(
        "cp cp_mode",
        lambda x: (x.cp_mode != ALL_TO_ALL) | ((x.cp > 1) & ("all_to_all" in framework.cp_modes)),
        "all-to-all needs cp above 1, under megatron, mindspeed, deepspeed or fsdp",
    )
    yield Rule(
        "pp zero",
        lambda x: (x.pp == 1) | np.isin(x.zero, framework.pipeline_zero),
        f"{who} runs a pipeline only with zero {' or '.join(map(str, framework.pipeline_zero))}",
    )
    yield Rule(
        "tp sequence_parallel",
        lambda x: (x.tp == 1) | np.isin(x.sequence_parallel, framework.sequence_parallel),
        f"{who} runs tensor parallelism only with sequence_parallel {framework.sequence_parallel[0]}",
    )
    yield Rule(
        "sequence_parallel tp_overlap",
        lambda x: x.tp_overlap <= x.sequence_parallel * framework.tp_overlap,
        "tp_overlap needs sequence parallelism, under megatron, mindspeed or torchtitan",
    )
    yield Rule(
        "recompute recompute_layers",
        lambda x: (x.recompute_layers == 0) | ((x.recompute == FULL) & framework.recompute_layers),
        "recompute_layers needs full recompute, under megatron, mindspeed or torch",
    )
    if not framework.mixes_16_bit_dtypes:
        yield Rule(
            "dtype grad_dtype",
            lambda x: (
                (x.grad_dtype == GRAD_FP32)
                | ((x.dtype == encode("dtype", "fp16")) == (x.grad_dtype == encode("grad_dtype", "fp16")))
            ),
            f"{who} keeps gradients in fp32 or in the weights' own 16-bit dtype",
        )
    if framework.plain_only:
        plain = all(map(_is_plain, job.model.stack.blocks()))
        yield Rule(
            "tp",
            lambda x: plain,
            f"{who} builds only plain attention, MLPs and experts: no latent or gated attention, and no recurrent or vision layers",
        )
        yield _among("attention", ["flash"], who)
        yield _among("dp_overlap", framework.dp_overlap, who)
        yield Rule(
            "dtype grad_dtype",
            lambda x: (x.dtype == encode("dtype", "fp32")) == (x.grad_dtype == encode("grad_dtype", "fp32")),
            f"{who} keeps gradients in the job's dtype",
        )


def _is_plain(block: Block) -> bool:
    if type(block) is Attention:
        return not (block.gate or block.values_are_keys) and block.value_dim == block.head_dim
    if type(block) is Residuals:
        return len(block.around) == 2
    return type(block) in (Embedding, Mlp, Experts, Head)


def _split_rules(job: Job) -> Iterator[Rule]:
    yield Rule(
        "cp",
        lambda x: (x.cp == 1) | (job.seq_len % (2 * x.cp) == 0),
        f"2 * cp must divide the sequence length of {job.seq_len}",
    )
    yield Rule("cp attention", lambda x: (x.cp == 1) | (x.attention == FLASH), "cp needs flash attention")
    yield Rule(
        "tp cp sequence_parallel",
        lambda x: (x.sequence_parallel == 0) | ((x.tp > 1) & (job.seq_len % (x.tp * x.cp) == 0)),
        f"sequence parallelism needs tp above 1, and tp * cp to divide the sequence length of {job.seq_len}",
    )
    yield Rule(
        "dp micro_batch",
        lambda x: job.global_batch % (x.dp * x.micro_batch) == 0,
        f"dp * micro_batch must divide the global batch of {job.global_batch}",
    )
    if not job.model.experts:
        yield Rule("ep", lambda x: x.ep == 1, "ep needs experts")


def _pipeline_rules(model: Model, framework: Framework) -> Iterator[Rule]:
    stage_columns = "pp vpp first_stage_layers last_stage_layers pipeline_layout"
    yield Rule("pp", lambda x: x.pp <= model.layers, f"pp cannot exceed the {model.layers} layers")
    yield from schedule_rules(framework)
    yield Rule(
        stage_columns,
        lambda x: (x.first_stage_layers + x.last_stage_layers == 0) | ((x.pp > 1) & framework.uneven_stages),
        "uneven stages need pp above 1, under megatron, mindspeed or torch",
    )
    yield Rule(
        "pp vpp pipeline_layout",
        lambda x: (
            (x.pipeline_layout == 0) | ((_stated(x)[0] == x.pp * x.vpp) & (_stated(x)[1] == model.layers))
        ),
        f"pipeline_layout must have pp * vpp chunks, and the {model.layers} layers",
    )
    yield Rule(
        "pipeline_layout mtp_layers",
        lambda x: (x.pipeline_layout == 0) | (_stated(x)[2] == x.mtp_layers),
        "pipeline_layout must have an m for each of the mtp_layers",
    )
    if framework.uneven_stages:
        yield Rule(
            stage_columns,
            lambda x: (x.pipeline_layout > 0) | _stages_divide(model.layers, x),
            f"the {model.layers} layers, less those of an uneven first and last stage, must divide "
            "evenly over the other stages, and each stage's over its vpp chunks",
        )
        yield Rule(
            f"{stage_columns} recompute_layers",
            lambda x: x.recompute_layers <= largest_chunk(model.layers, x),
            "recompute_layers cannot exceed the layers of a chunk",
        )


def _stage_layers(layers: int, x: Layouts) -> tuple[Array, Array, Array, Array]:
    """Layers of the first, a middle and the last stage, and whether those account for all."""
    first, last = x.first_stage_layers, x.last_stage_layers
    others, left = x.pp - (first > 0) - (last > 0), layers - first - last
    each = left // np.maximum(others, 1)
    whole = (each * others == left) & ((others == 0) | (each > 0))
    first, last = np.where(first > 0, first, each), np.where(last > 0, last, each)
    return first, np.where(x.pp > 2, each, first), last, whole


def largest_chunk(layers: int, x: Layouts) -> Array:
    first, middle, last, _ = _stage_layers(layers, x)
    return np.where(
        x.pipeline_layout > 0, _stated(x)[3], -(-np.maximum(np.maximum(first, last), middle) // x.vpp)
    )


def _stated(x: Layouts) -> Array:
    """Of each row's `pipeline_layout`: its chunks, its layers, its MTP layers and its largest chunk."""
    table = np.zeros((4, int(x.pipeline_layout.max(initial=0)) + 1), dtype=np.int64)
    present = np.flatnonzero(np.bincount(np.ravel(x.pipeline_layout))[1:]) + 1
    if len(present):
        table[:, present] = np.transpose([_counts(code) for code in present.tolist()])
    return table.take(x.pipeline_layout, axis=1)


@cache
def _counts(code: int) -> tuple[int, ...]:
    layers, mtp_layers = read_chunks(decode("pipeline_layout", code))
    return len(layers), sum(layers), sum(mtp_layers), max(layers)


def _stages_divide(layers: int, x: Layouts) -> Array:
    """Megatron has two ways: name the end stages' sizes, or count the embedding and the loss as layers."""
    first, middle, last, whole = _stage_layers(layers, x)
    named = (first % x.vpp == 0) & (last % x.vpp == 0) & (middle % x.vpp == 0)
    full = largest_chunk(layers, x) * x.vpp
    counted = (first >= full - 1) & (last >= full - 1) & ((x.pp == 2) | (middle == full))
    stated = x.first_stage_layers + x.last_stage_layers > 0
    return np.asarray(whole & (named | (counted & stated)))
