"""Whether step times are steady, spiky or drifting."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hf_autosettings._spec.columns import Array

LEAST_STEPS = 8
_SPIKE = 1.3  # Times the steps around it.
_SLOW = 1.15
_LEAST_LOSS = 0.03  # Of the whole time.
_LEAST_DRIFT = 0.08


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


def irregularities(steps: Array, times_s: Array, paused: Collection[int] = ()) -> Iterator[Finding]:
    """`paused` has the steps that follow an evaluation or a save."""
    if len(times_s) >= LEAST_STEPS:
        yield from _spikes(steps, times_s, paused)
        yield from list(_drift(steps, times_s)) or _stretch(steps, times_s)


def _local_median(times_s: Array) -> Array:
    reach = min(len(times_s) // 4, 10)
    return np.asarray(
        np.median(sliding_window_view(np.pad(times_s, reach, mode="reflect"), 2 * reach + 1), axis=1)
    )


def _spikes(steps: Array, times_s: Array, paused: Collection[int]) -> Iterator[Finding]:
    usual_s = _local_median(times_s)
    # A line that averages several steps shows a spike less.
    least = _SPIKE if np.median(np.diff(steps)) == 1 else _SLOW
    is_spike = times_s > least * usual_s
    lost = (times_s - usual_s)[is_spike].sum() / times_s.sum()
    if lost < _LEAST_LOSS:
        return
    starts = steps[is_spike & ~np.concatenate([[False], is_spike[:-1]])]
    gaps = np.diff(starts)
    if np.isin(starts, list(paused)).mean() >= 0.75 and len(paused) < len(steps) / 2:
        advice = "They follow the log's evaluations or saves: run those less often."
    elif len(starts) <= 2:
        advice = (
            f"They begin at step {' and '.join(map(str, starts))}: look at what happened on the cluster then."
        )
    elif np.mean(gaps == np.median(gaps)) >= 0.75:
        advice = (
            f"They come every {np.median(gaps):.0f} steps, so look for what runs at that interval: a save, an "
            "evaluation, garbage collection or a new data shard."
        )
    else:
        advice = "They have no fixed interval, which points at the data loader, the file system or a shared network."
    yield Finding(
        "spiky",
        f"{is_spike.sum()} of {len(times_s)} logged steps are spikes of up to {times_s[is_spike].max():.3g} s, "
        f"and cost {lost:.0%} of the time. {advice}",
    )


def _stretch(steps: Array, times_s: Array) -> Iterator[Finding]:
    """A slow period that is too long for a spike, and that passed."""
    level_s = _local_median(times_s)
    usual_s = float(np.quantile(level_s, 0.1))
    is_slow = level_s > _SLOW * usual_s
    lost = (level_s - usual_s)[is_slow].sum() / times_s.sum()
    if lost >= _LEAST_LOSS:
        yield Finding(
            "spiky",
            f"Between steps {steps[is_slow][0]} and {steps[is_slow][-1]}, a step took about {np.median(level_s[is_slow]):.3g} s "
            f"in place of {usual_s:.3g} s, which cost {lost:.0%} of the time. Look at what else used the cluster then.",
        )


def _drift(steps: Array, times_s: Array) -> Iterator[Finding]:
    part = max(len(times_s) // 5, 3)
    early, late = times_s[:part], times_s[-part:]
    early_s, late_s = float(np.median(early)), float(np.median(late))
    noise_s = float(np.median(np.abs(np.diff(times_s))))
    if abs(late_s - early_s) < max(_LEAST_DRIFT * early_s, 6 * noise_s / np.sqrt(part)):
        return
    jumps = np.abs(np.diff(_local_median(times_s)))
    if jumps.max() > 0.6 * abs(late_s - early_s):
        how = f"at once, near step {steps[jumps.argmax() + 1]}: look at what changed on the cluster then"
    elif late_s > early_s:
        how = "gradually: look at the devices' clocks and temperatures, at memory fragmentation, and at the routing"
    else:
        how = "gradually, as when routing evens out or a cache fills"
    yield Finding("drifting", f"Steps went from {early_s:.3g} s to {late_s:.3g} s, {how}.")
