"""Splits a log at its restarts, and collects what each attempt reports."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._frameworks.torchtitan import read_log as titan
from hf_autosettings._frameworks.trainer import read_log as trainer
from hf_autosettings._logs.bar import Bar, total_steps
from hf_autosettings._logs.readings import Readings
from hf_autosettings._logs.shape import Finding

_START = re.compile("|".join(map(re.escape, ("- arguments -", *titan.STARTS, trainer.START))))
_STEP = re.compile(r"iteration\s+(\d{1,12})\s*/.*elapsed time|(?<!validate )step:\s*(\d{1,12})\s.*tps:")
_BATCH = re.compile(r"elapsed time per iteration.*global batch size:\s*(\d{1,12})")
_NO_LOSS = re.compile(r"loss'?:\s*'?(nan|inf)", re.I)
_SAVE = re.compile(r"save-checkpoint \.+: \([\d.]+, (\d+(?:\.\d+)?)\)")
_ERROR = re.compile(r"Watchdog caught.*|\b\w+(Error|Exception): .*|CANCELLED AT.*")
_PAUSE = re.compile(
    r"validation loss at|validate step:|Running Evaluation|'eval_loss'|[Ss]aving (the |model )?checkpoint"
)
_LEAST_SAVING = 0.05


@dataclass(eq=False)
class Attempt:
    readings: Readings = field(default_factory=Readings)
    other_batches: int = 0
    is_past_first_step: bool = False  # Of the logged memory.
    end: int = 0  # Of its last step's line, in the text.
    paused: set[int] = field(default_factory=set)  # The logged steps that follow an evaluation or a save.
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
    attempts, at, was_raised, is_paused = [Attempt()], 0, False, False
    bar = Bar(total_steps(text) if setup.layout.stack else 0)
    for whole in text.split("\n"):
        line, now, at = whole[:10_000], attempts[-1], at + len(whole) + 1
        steps, found = now.readings.steps, _STEP.search(line)
        # Ranks may print a line or two late. A longer way back is a restart, whose arguments are in another node's part.
        goes_back = found and len(steps) > 2 and int(found[1] or found[2]) < steps[-3][0]
        if goes_back or (_START.search(line) and (steps or now.other_batches or now.readings.out_of_memory)):
            attempts.append(now := Attempt())
            bar, was_raised = Bar(bar.total), False
        if (batch := _BATCH.search(line)) and int(batch[1]) != setup.global_batch:
            now.other_batches += 1
            continue
        known = len(now.readings.steps)
        now.readings.read(line, setup.global_batch * setup.seq_len / setup.devices)
        if reached := bar.read(line):
            now.readings.add_step(*reached)
        if is_paused and len(now.readings.steps) > known:
            now.paused.add(int(now.readings.steps[-1][0]))
            is_paused = False
        is_paused |= bool(_PAUSE.search(line))
        now.is_past_first_step |= (
            "memory (MB)" in line and "(after 1 iterations)" not in line
        ) or " tps: " in line
        was_raised |= "MemoryError" in line or ("RuntimeError" in line and "out of memory" in line)
        if found or trainer.LOSS_LINE in line:
            now.without_loss += bool(_NO_LOSS.search(line))
        if found or reached:
            now.last_error, now.end = "", at
            # A library may warn of memory and go on. A traceback may precede steps that were still buffered.
            now.readings.out_of_memory &= was_raised
        elif saved := _SAVE.search(line):
            now.saving_s += float(saved[1]) / 1e3
        elif not now.last_error and (error := _ERROR.search(line)):
            now.last_error = error[0]
    return attempts
