"""Lists the legal layouts in three steps, so that a search can drop hopeless ones between them.

An outline fixes the mesh, the micro-batch and the state. `with_pipelines` then adds the kernels and the pipeline's
split and schedule, and `with_recompute` the rest.
"""

import math
from collections.abc import Sequence

import numpy as np

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._search.builder import Builder, legal_rows
from hf_autosettings._search.job import Job
from hf_autosettings._search.kernels import KERNEL_COLUMNS, choose_kernels
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.splits import SPLIT_COLUMNS, splits
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.layout import DIMENSIONS, FP32, GRAD_FP32, OPTIONS, SELECTIVE, encode, is_any

# Bounds beyond which no layout is competitive. A pin overrides them.
_LEAST_CP_TOKENS = 128
_MOST_MICRO_BATCH_TOKENS = 2**20
_RECOMPUTE_COLUMNS = ("recompute", "recompute_layers", "recompute_modules")
_AFTER_THE_OUTLINE = (*KERNEL_COLUMNS, *SPLIT_COLUMNS, "schedule", *_RECOMPUTE_COLUMNS)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def default_dtype(problem: Problem) -> str:
    return "fp32" if problem.job.device.kind == "cpu" and problem.framework.is_built_in else "bf16"


def legal_layouts(problem: Problem, pins: Pins, device_counts: range | None = None) -> Layouts:
    """All but the variants that recompute only some layers or modules, which depend on what fits."""
    build = with_pipelines(outlines(problem, pins, device_counts))
    return with_recompute(build, recompute_kinds(build))


def outlines(problem: Problem, pins: Pins, device_counts: range | None = None) -> Builder:
    job, model, framework = problem.job, problem.job.model, problem.framework
    build = Builder(problem, pins)
    attention = model.stack.find(Attention)
    width = attention.heads if attention else model.hidden
    build.cross("tp", (tp for tp in divisors(width) if tp <= max(16, 2 * job.devices_per_node)))
    build.cross("dtype", [encode("dtype", default_dtype(problem))])
    build.usual("attention")
    build.usual("compile")
    build.cross("stack", [encode("stack", framework.usual_stack)])
    # A stack's layers have no fused norm unless the user brings one.
    is_eager = bool(framework.usual_stack and build.rows.stack.any())
    build.cross("fused_norm", [job.device.kind != "cpu" and not is_eager])
    giving_way = {
        overlap
        for overlap, rivals in framework.gives_way.items()
        if any(encode(name, value) in pins.get(name, ()) for name, value in rivals.items())
    }
    build.cross("dp_overlap", [1, 0] if "dp_overlap" in giving_way else framework.dp_overlap[:1])
    _meshes(build, job, device_counts or range(job.devices, job.devices + 1))
    build.cross("sequence_parallel", [1, 0])
    (build.cross if "tp_overlap" in giving_way else build.prefer)("tp_overlap", [1, 0])
    build.cross("cp_mode", (encode("cp_mode", mode) for mode in dict.fromkeys(("ring", *framework.cp_modes))))
    if "grad_dtype" in pins:
        build.cross("grad_dtype", ())
    else:
        usual = encode("grad_dtype", framework.grad_dtype)
        build.rows = build.rows.with_columns(grad_dtype=np.where(build.rows.dtype == FP32, GRAD_FP32, usual))
    sizes = divisors(job.global_batch)
    build.cross(
        "micro_batch", (size for size in sizes if size == 1 or size * job.seq_len <= _MOST_MICRO_BATCH_TOKENS)
    )
    if not (problem.is_exhaustive or pins.keys() & {"cp", "dp", "micro_batch", "cp_mode"}):
        # Dividing both by a common factor, and raising dp, gives each device the same tokens with less traffic.
        build.keep(np.gcd(build.rows.cp, build.rows.micro_batch) == 1, "cp and micro_batch share a factor")
    build.cross("ep", divisors(model.experts.count) if model.experts else [1])
    build.cross("etp", [0, 1] if model.experts and build.searches("etp") else [0])
    if build.searches("etp"):
        build.keep((build.rows.etp == 0) | (build.rows.tp > 1), "etp 1 is the same as tp 1")
    build.cross("zero", framework.zero)
    if not (problem.is_exhaustive or "zero" in pins):
        # With one replica every stage is the same, but for what it offloads.
        rows = build.rows
        usual_zero = np.where(rows.pp > 1, framework.pipeline_zero[0], framework.zero[0])
        offloads = any(pins.get("offload_optimizer", ())) and framework.offloads_gradients
        offloads |= any(OPTIONS.among(code, "offload-params") for code in pins.get("options", ()))
        build.keep(offloads | (rows.dp * rows.cp > 1) | (rows.zero == usual_zero), "zero needs replicas")
    if build.searches("zero_group"):
        _zero_groups(build)
    if build.searches("fused_loss"):  # The fused one rounds its gradient to bf16, which spoils fp16.
        losses = [encode("fused_loss", word) for word in ("none", framework.usual_loss)]
        is_fp16 = is_any("dtype", build.rows.dtype, "fp16")
        build.rows = build.rows.with_columns(fused_loss=np.where(is_fp16, *losses))
    if build.searches("sync_each_batch"):  # Its traffic is costed either way, and it saves memory.
        rows = build.rows
        accumulates = rows.dp * rows.micro_batch < job.global_batch
        build.rows = rows.with_columns(sync_each_batch=1 * (accumulates & (rows.zero > 1) & (rows.stack > 0)))
    if build.searches("kernels_off") and model.is_clamped:  # Its command must do without these.
        build.cross("kernels_off", [encode("kernels_off", "glu rope")])
    for name in DIMENSIONS:
        if name not in vars(build.rows) and name not in _AFTER_THE_OUTLINE:
            build.usual(name)
    return build


def with_pipelines(build: Builder) -> Builder:
    choose_kernels(build)
    _stage_splits(build)
    others = build.problem.framework.other_schedules if build.searches("schedule") else ()
    build.cross("schedule", (encode("schedule", name) for name in (None, *others)))
    if others:
        build.keep((build.rows.schedule == 0) | (build.rows.pp > 1), "a schedule needs a pipeline")
    return build


def recompute_kinds(build: Builder) -> list[int]:
    framework = build.problem.framework
    # Flash attention saves no scores, so there is nothing for Megatron's selective recompute to drop.
    selective_helps = framework.selective_redoes or any(build.pins.get("attention", ()))
    kinds = [encode("recompute", kind) for kind in framework.recompute]
    return [kind for kind in kinds if kind != SELECTIVE or selective_helps or build.problem.is_exhaustive]


def with_recompute(build: Builder, kinds: Sequence[int], modules: Sequence[int] = (0,)) -> Layouts:
    """Pins override both."""
    build.cross("recompute", kinds)
    build.cross("recompute_modules", modules)
    build.usual("recompute_layers")
    return build.rows


def _zero_groups(build: Builder) -> None:
    """HSDP: sharding over all replicas, or only over as many as one fast fabric holds."""
    rows = build.rows
    inside = np.broadcast_to(rows.nvlink_domain // rows.tp, len(rows))
    helps = (inside > 1) & (inside < rows.dp * rows.cp) & (rows.zero > 1)
    repeats = 1 + np.broadcast_to(helps, len(rows))
    groups = np.zeros(repeats.sum(), dtype=np.int64)
    groups[repeats.cumsum() - 1] = inside * helps
    build.extend(repeats, {"zero_group": groups})


def _meshes(build: Builder, job: Job, counts: range) -> None:
    sizes: Sequence[int] = divisors(counts[0]) if len(counts) == 1 else range(1, counts[-1] + 1)
    most_cp = max(job.seq_len // _LEAST_CP_TOKENS, 1)
    fixed = build.problem.framework.dimensions_on_request
    most_cp, most_pp = 1 if "cp" in fixed else most_cp, 1 if "pp" in fixed else job.model.layers
    build.cross("cp", (cp for cp in divisors(job.seq_len) if cp <= most_cp and cp in sizes))
    build.cross("pp", sizes[:most_pp])
    build.cross("dp", (dp for dp in divisors(job.global_batch) if dp in sizes))
    rows = build.rows
    devices = rows.tp.astype(float) * rows.pp * rows.cp * rows.dp  # Wild pins would overflow an integer.
    attention = job.model.stack.find(Attention)
    heads = f"tp divides the {attention.kv_heads} key-value heads, " if attention else ""
    build.keep(
        (devices >= counts[0]) & (devices <= counts[-1]),
        f"tp * pp * cp * dp must equal the device count, where {heads}"
        f"pp is at most the {job.model.layers} layers and dp divides the global batch of {job.global_batch}",
    )


def _stage_splits(build: Builder) -> None:
    rules = [rule for rule in build.waiting if rule.needs <= {"pp", *SPLIT_COLUMNS}]
    depths = np.broadcast_to(build.rows.pp, len(build.rows)).tolist()
    for pp in set(depths) - build.splits.keys():
        table = np.array(splits(build.problem, pp, build.pins))
        legal = legal_rows(
            Layouts({"tp": table[:, 0], "pp": pp, **dict(zip(SPLIT_COLUMNS, table.T, strict=True))}), rules
        )
        build.splits[pp] = (
            table[legal] if legal.any() else table[:1]
        )  # An illegal one makes its rule speak up.
    tables: list[Array] = [build.splits[pp] for pp in depths]
    columns = dict(zip(SPLIT_COLUMNS, np.concatenate(tables).T, strict=True))
    build.extend(np.array([len(table) for table in tables]), columns)
