"""Splits a log at its restarts, and collects what each attempt reports."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._logs.readings import Readings
from hf_autosettings._logs.shape import Finding

_START = re.compile(r"- arguments -|local batch size ")
_STEP = re.compile(r"iteration\s+(\d{1,12})\s*/.*elapsed time|(?<!validate )step:\s*(\d{1,12})\s.*tps:")
_BATCH = re.compile(r"elapsed time per iteration.*global batch size:\s*(\d{1,12})")
_NO_LOSS = re.compile(r"loss:\s*(nan|inf)", re.I)
_SAVE = re.compile(r"save-checkpoint \.+: \([\d.]+, (\d+(?:\.\d+)?)\)")
_ERROR = re.compile(r"Watchdog caught.*|\b\w+(Error|Exception): .*|CANCELLED AT.*")
_LEAST_SAVING = 0.05


@dataclass(eq=False)
class Attempt:
    readings: Readings = field(default_factory=Readings)
    other_batches: int = 0
    is_memory_steady: bool = False
    without_loss: int = 0
    saving_s: float = 0.0
    last_error: str = ""  # That no step follows.

    def troubles(self, step_s: float) -> Iterator[Finding]:
        if self.without_loss:
            yield Finding("failure", f"The loss is not a number in {self.without_loss} of its step lines.")
        if self.last_error and not self.readings.out_of_memory:
            yield Finding("failure", f"The log ends in an error: {self.last_error:.200}")
        if steps := self.readings.steps:
            share = self.saving_s / (self.saving_s + step_s * (steps[-1][0] - steps[0][0] + 1))
            if share >= _LEAST_SAVING:
                yield Finding(
                    "saving",
                    f"Saves take {share:.0%} of the time, on top of the steps. Save less often, or in the background.",
                )


def attempts_in(text: str, setup: Setup) -> list[Attempt]:
    attempts = [Attempt()]
    for whole in text.split("\n"):
        line, now = whole[:10_000], attempts[-1]
        steps, found = now.readings.steps, _STEP.search(line)
        # Ranks may print a line or two late. A longer way back is a restart, whose arguments are in another node's part.
        goes_back = found and len(steps) > 2 and int(found[1] or found[2]) < steps[-3][0]
        if goes_back or (_START.search(line) and (steps or now.other_batches or now.readings.out_of_memory)):
            attempts.append(now := Attempt())
        if (batch := _BATCH.search(line)) and int(batch[1]) != setup.global_batch:
            now.other_batches += 1
            continue
        now.readings.read(line, setup.global_batch * setup.seq_len / setup.devices)
        now.is_memory_steady |= (
            "memory (MB)" in line and "(after 1 iterations)" not in line
        ) or " tps: " in line
        if found:
            now.without_loss, now.last_error = now.without_loss + bool(_NO_LOSS.search(line)), ""
        elif saved := _SAVE.search(line):
            now.saving_s += float(saved[1]) / 1e3
        elif not now.last_error and (error := _ERROR.search(line)):
            now.last_error = error[0]
    return attempts
