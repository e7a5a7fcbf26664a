"""Why no layout fits, and what would make one."""

from contextlib import suppress
from itertools import combinations
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.kernels import KERNEL_COLUMNS
from hf_autosettings._search.pins import Pins, read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Shortfall, Space
from hf_autosettings._search.space import legal_layouts
from hf_autosettings._spec.layout import FULL, MAX_DEVICES, decode, encode

# What a search leaves alone unless asked. The first group keeps the training result, and the second does not.
_SAVINGS: tuple[dict[str, Any], ...] = (
    {"offload_optimizer": 1, "zero": 3, "reuse_fp32_param": 1},
    {"grad_dtype": "bf16", "optimizer": "adam-bf16-moments", "lora_rank": 16},
)


def lean(pins: Pins) -> Pins:
    return {"micro_batch": [1], "recompute": [FULL], **{name: [0] for name in KERNEL_COLUMNS}, **pins}


def shortfall_of(space: Space, pins: Pins) -> Shortfall:
    job, needed_gib = space.problem.job, space.estimates.needed_gib
    problem, leanest = space.problem.leaving(free_gib := job.min_free_gib or 0), int(needed_gib.argmin())
    settings = _settings_that_fit(problem, pins, float(needed_gib[leanest]))
    return Shortfall(
        space.layouts.row(leanest),
        float(needed_gib[leanest]) + free_gib - job.device.memory_gib,
        *_fewest_devices(problem, pins),
        settings=settings,
        changes_training=any(
            _flag(name) in each for each in settings for name in (*_SAVINGS[1], "quantization")
        ),
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _fits(problem: Problem, pins: Pins) -> bool:
    with suppress(InputError):  # The framework lacks the setting.
        return bool(problem.cost.is_safe(legal_layouts(problem, {"vpp": [1], **lean(pins)})).any())
    return False


def _settings_that_fit(problem: Problem, pins: Pins, needed_gib: float) -> tuple[str, ...]:
    """Each alone is enough."""
    if needed_gib <= problem.job.device.memory_gib:
        return (f"--min-free-gib {(problem.job.device.memory_gib - needed_gib) * 10 // 1 / 10:g}",)
    found = [
        f"no pin on {_flag(name)}"
        for name in ("tp", "pp", "cp", "ep", "zero", "micro_batch", "recompute")
        if name in pins and _fits(problem, {other: pins[other] for other in pins if other != name})
    ]
    if problem.framework.usual_stack:
        return tuple(found) or _tuning_savings(problem, pins)
    taken = {*pins, *problem.framework.without_flags}
    keeping, changing = ([each for each in group.items() if each[0] not in taken] for group in _SAVINGS)
    for tries in (combinations(keeping, 1), combinations(keeping, 2), combinations(changing, 1)):
        found = found or [
            " ".join(f"{_flag(name)} {value}" for name, value in settings)
            for settings in tries
            if _fits(problem, {**pins, **read_pins(dict(settings))})
        ]
    return tuple(found)


def _tuning_savings(problem: Problem, pins: Pins) -> tuple[str, ...]:
    """The fewest settings that keep the result, and beside them the fewest that do not: a few cards often need those."""
    options = decode("options", pins.get("options", [0])[0]) or ""
    rank = pins.get("lora_rank", [0])[0]
    keeping: dict[str, Any] = {"fused_loss": "linear-ce", "offload_optimizer": 1}
    keeping["options"] = f"{options} offload-params".strip()
    changing = {"lora_rank": min(rank or 16, 16), "quantization": "nf4-dq", "optimizer": "adamw-8bit"}
    found: list[str] = []
    for group, beside in ((keeping, {}), (changing, {"fused_loss": "linear-ce"})):
        offers = [
            (name, value)
            for name, value in (group | beside).items()
            if [encode(name, value)] != pins.get(name)
        ]
        for count in range(1, len(offers) + 1):
            enough = [
                " ".join(f"{_flag(name)} {str(value).replace(' ', ',')}" for name, value in settings)
                for settings in combinations(offers, count)
                if group.keys() & dict(settings) and _fits(problem, {**pins, **read_pins(dict(settings))})
            ]
            if enough:
                found += enough
                break
    return tuple(found)


def _fewest_devices(problem: Problem, pins: Pins) -> tuple[int | None, int | None]:
    """Fit is not monotonic in the device count, since few counts factor well. So every count is tried."""
    fewest, start, per_node = None, 1, problem.job.devices_per_node
    while start <= MAX_DEVICES:
        counts = range(start, min(start * 5 // 4, MAX_DEVICES) + 1)
        start = counts.stop
        try:
            layouts = legal_layouts(problem, {"vpp": [1], **lean(pins)}, counts)
        except NoLegalLayout:
            continue
        except InputError:  # Too many layouts to try.
            break
        fitting = layouts.devices[problem.cost.is_safe(layouts)]
        if len(fitting):
            fewest = fewest or int(fitting.min())
            whole = fitting[(fitting % per_node == 0) | (fitting < per_node)]
            if len(whole):
                return fewest, int(whole.min())
    return fewest, None
