"""Random legal layouts in which every dimension varies, and what is left of one after a trip through flags."""

import shlex
from dataclasses import replace

from hf_autosettings import Job, Layout
from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.megatron import setting_flags as megatron
from hf_autosettings._frameworks.mindspeed import setting_flags as mindspeed
from hf_autosettings._frameworks.words import words_in
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.pins import read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.rules import rules_of
from hf_autosettings._search.space import legal_layouts
from hf_autosettings._spec.layout import DIMENSIONS, GRAPHED, LAYOUT_COLUMNS, OFFLOADED, RECOMPUTED, UNFUSED
from hf_autosettings._spec.pipeline_layout import write_chunks
from plan_kit import H100, TEXT_MODELS, is_stated

B200 = "b200-sxm-180gb"


def _sets(vocabulary, rng):
    return [*vocabulary.words, *(" ".join(rng.sample(vocabulary.words, size)) for size in (2, 2, 2, 3, 3))]


def _stated(job, layout, rng):
    chunks = [0] * (layout.pp * layout.vpp)
    for _ in range(job.model.layers):
        chunks[rng.randrange(len(chunks))] += 1
    return write_chunks(chunks, layout.mtp_layers) if layout.pp > 1 else None


def other_values(job, layout, rng):
    """For each dimension that can change by itself, values to try. Many are illegal."""
    values = {
        "recompute_layers": [None, 1, 2, 5],
        "schedule": ["1f1b", "interleaved-1f1b", "zb-1p", "zb-2p", "zb-v", "dualpipev"],
        "pipeline_layout": [_stated(job, layout, rng)],
        "etp": [None, 1, 2, 4],
        "routing_imbalance": [1.5],
        "capacity_factor": [1.0, 1.25],
        "recompute_modules": _sets(RECOMPUTED, rng),
        "offload_layers": [
            0,
            1,
            3,
            job.model.layers,
            *(f"modules: {each}" for each in _sets(OFFLOADED.modules, rng)),
        ],
        "zero_group": [None, 2, 4, 8],
        "cuda_graphs": ["none", "attn moe_router moe_preprocess", *_sets(GRAPHED, rng)],
        "kernels_off": _sets(UNFUSED, rng),
        "mtp_layers": [0, 1, 2],
        "lora_rank": [None, 8, 16],
        "mean_document_len": [512],
    }
    for name, about in DIMENSIONS.items():
        if isinstance(about.default, bool):
            values[name] = [False, True]
        elif name not in values and hasattr(about.values, "words"):
            values[name] = list(about.values.words)
    return values


def legal_among(problem, rules, layouts):
    rows, legal = problem.rows(*layouts), True
    for rule in rules:
        legal = legal & rule.holds(rows)
    return [layout for layout, holds in zip(layouts, legal & (rows.tp > 0), strict=True) if holds]


def _mesh(source, rng, framework):
    while True:
        job = Job(
            source,
            device=rng.choice([H100, B200]),
            devices=rng.choice([1, 4, 8, 12, 24, 64, 96, 256]),
            global_batch=rng.choice([64, 96, 768]),
            seq_len=rng.choice([1500, 4096, 8192]),
            framework=framework,
        )
        pins = {
            "zero": rng.choice([0, 0, 1, 1, 1, 2, 3]),
            "dtype": rng.choice(["bf16", "fp16", "fp8", "fp8", "fp4"]),
            "grad_dtype": rng.choice(["bf16", "fp16", "fp32"]),
            "recompute": rng.choice(["none", "selective", "selective", "full"]),
            "attention": rng.choice(["flash", "flash", "unfused"]),
            "dp_overlap": rng.choice([0, 1]),
            "tp_overlap": [0, 1],
            "micro_batch": rng.choice([1, 1, 2, 4]),
        }
        if framework == "fsdp" and pins["dtype"] == "fp8":  # The Trainer has no flag for it.
            continue
        try:
            rows = legal_layouts(Problem.of(job).plain(), read_pins(pins))
        except NoLegalLayout:
            continue
        for name in rng.sample(LAYOUT_COLUMNS, len(LAYOUT_COLUMNS)):
            if (column := getattr(rows, name)).ndim:
                rows = rows.take((column == rng.choice(sorted(set(column.tolist())))).nonzero()[0])
        return job, rows.row(0)


def random_plan(source, rng, framework="megatron", never=lambda layout: False):
    """A legal layout, drawn so that rare values of a dimension are as likely as common ones."""
    job, layout = _mesh(source, rng, framework)
    problem = Problem.of(job)
    rules = rules_of(problem)
    names = [name for name in other_values(job, layout, rng) if name in _OPTIONS and rng.random() < 0.45]
    rng.shuffle(names)
    for name in sorted(
        names, key=lambda name: name in ("capacity_factor", "pipeline_layout")
    ):  # They follow others.
        values = other_values(job, layout, rng)[name]
        tried = [replace(layout, **{name: value}) for value in rng.sample(values, min(len(values), 5))]
        if name == "pipeline_layout" and layout.pp > 1:
            tried = [replace(each, first_stage_layers=None, last_stage_layers=None) for each in tried]
        if name == "lora_rank" and framework in ("megatron", "torchtitan"):  # They have no command for it.
            continue
        if name == "options" and framework == "deepspeed":  # Nor has DeepSpeed without its fp32 copy.
            tried = [each for each in tried if each.options != "pure-bf16"]
        if name == "mtp_layers" and job.model.is_clamped:  # Nor has Megatron for MTP with gpt-oss's YaRN.
            continue
        if legal := [
            each for each in legal_among(problem, rules, tried) if each != layout and not never(each)
        ]:
            layout = legal[0]
    return job, layout


_OPTIONS = {*LAYOUT_COLUMNS[LAYOUT_COLUMNS.index("schedule") :], "recompute_layers"}


def as_flags_state_it(job, layout: Layout):
    """The layout in one spelling, without the values for which Megatron and MindSpeed have no flag."""
    ascend, model = job.framework == "mindspeed", job.model
    precise = layout.optimizer == "adam-bf16-moments" and not ascend
    zero = layout.zero or int(layout.offload_optimizer or layout.fp8_weights or precise)
    switched = {
        *(mindspeed if ascend else megatron).kernel_switches(model),
        *["param_gather_overlap"] * (layout.dp_overlap and zero > 0),
    }
    if ascend and layout.cp > 1 and layout.cp_mode == "ring":
        switched |= {"ring_update", "ring_overlap"}
    off = switched.intersection(words_in(layout.kernels_off))
    off |= {"glu", "rope"} if model.is_clamped else set()
    if layout.layers_impl == "legacy":  # They refuse its flag, as a note says.
        off |= switched & {"param_gather_overlap"}
    joined = megatron.LORA_TARGETS.values()
    chunks = planned_chunks(model, layout)
    return replace(
        layout,
        zero=zero,
        grad_dtype="fp32" if layout.grad_dtype == "fp32" else "fp16" if layout.dtype == "fp16" else "bf16",
        first_stage_layers=None,
        last_stage_layers=None,
        pipeline_layout=write_chunks(chunks, layout.mtp_layers) if layout.pp > 1 else None,
        schedule=None
        if layout.schedule in ("1f1b", "interleaved-1f1b") or layout.pp == 1
        else layout.schedule,
        etp=None if layout.etp == layout.tp else layout.etp,
        balanced_routing=layout.balanced_routing and bool(model.experts) and not ascend,
        routing_imbalance=1,
        recompute_modules=None if layout.recompute_modules == "core_attn" else layout.recompute_modules,
        zero_group=None if layout.zero_group == layout.dp * layout.cp else layout.zero_group,
        kernels_off=" ".join(off),
        fp8_recipe="tensorwise" if layout.fp8_recipe == "current" else layout.fp8_recipe,
        optimizer="adam" if layout.optimizer == "adamw" else layout.optimizer,
        fused_loss=layout.fused_loss or ("none" if ascend or layout.dtype == "fp16" else "ce"),
        mean_document_len=None,
        lengths="fixed",
        lora_targets=" ".join(
            each for each in joined if set(each.split()) & set(words_in(layout.lora_targets))
        ),
    )


# The models that have only older blocks, which every release states and the reader reads.
PLAIN_MODELS = [name for name in TEXT_MODELS if is_stated(name, "mindspeed") and is_stated(name)]


def blocks_of(model):
    """Each layer's blocks, and those around them. `unbiased` means nothing where no matmul has a bias."""

    def plain(block):
        return (
            replace(block, unbiased=block.unbiased and block.dense.bias)
            if isinstance(block, Experts)
            else block
        )

    stack = model.stack
    layers = [stack.front, *(stack.kinds[kind] for kind in stack.kind_of_layer), model.mtp, stack.back]
    return [list(map(plain, blocks)) for blocks in layers]


def flags_in(words):
    """By name, as a reader finds them."""
    flags = {}
    for text in f" {' '.join(words)}".split(" --")[1:]:
        name, _, value = text.partition(" ")
        flags[name] = int(value) if value.isdecimal() else value or True
    return flags


def applied(flags, changes):
    """A script's words and exports, once its user has followed the advice to the letter."""
    texts = {
        name: [f"--{name}", *([] if value is True else str(value).split())] for name, value in flags.items()
    }
    exports = {}
    for verb, flag, *rest in map(shlex.split, changes):
        if verb == "export":
            exports.update([flag.split("=")])
        elif verb == "add":
            assert flag[2:] not in texts
            texts[flag[2:]] = [flag, *rest]
        elif verb == "remove":
            assert texts.pop(flag[2:]) == [flag, *rest]
        else:
            at = rest.index("to")
            assert texts[flag[2:]] == [flag, *rest[:at]]
            texts[flag[2:]] = [flag, *rest[at + 1 :]]
    return [word for words in texts.values() for word in words], exports
