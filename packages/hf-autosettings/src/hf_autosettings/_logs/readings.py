"""Reads step times, memory and the signs of running out of it from a job's output."""

import json
import re
from dataclasses import dataclass, field

from hf_autosettings._input.files import is_number

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?)"
_MEGATRON_STEP = re.compile(rf"iteration\s+(\d+)\s*/.*elapsed time per iteration \(ms\):\s*{_NUMBER}")
_MEGATRON_MEMORY = re.compile(rf"memory \(MB\).*max allocated:\s*{_NUMBER}")
_TITAN_STEP = re.compile(rf"(?<!validate )step:\s*(\d+)\s.*memory:\s*{_NUMBER}GiB.*?tps:\s*{_NUMBER}")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|\bMemoryError|can't allocate memory|bad_alloc", re.I
)


@dataclass
class Readings:
    """What one node's output has said so far. Plain lists and numbers, so that it travels as JSON."""

    steps: list[list[float]] = field(default_factory=list)  # The step's number, from 1, and its seconds.
    allocated_gib: float = 0.0
    reserved_gib: float = 0.0
    out_of_memory: bool = False

    def read(self, line: str, tokens_per_device: float) -> None:
        line = COLOUR.sub("", line[:10_000])
        if found := _MEGATRON_STEP.search(line):
            self.add_step(int(found[1]), _value(found[2]) / 1e3)
        elif found := _MEGATRON_MEMORY.search(line):
            self.allocated_gib = max(self.allocated_gib, _value(found[1]) / 1024)
        elif found := _TITAN_STEP.search(line):
            self.reserved_gib = max(self.reserved_gib, _value(found[2]))
            self.add_step(int(found[1]), _value(found[3]) and tokens_per_device / _value(found[3]))
        elif '"step_time_s"' in line:
            self._json(line)
        elif _OUT_OF_MEMORY.search(line):
            self.out_of_memory = True

    def add_step(self, number: int, seconds: float) -> None:
        if seconds > 0 and all(number != seen for seen, _ in self.steps[-100:]):  # Several ranks print it.
            self.steps.append([number, seconds])

    def _json(self, line: str) -> None:
        try:
            report, _ = json.JSONDecoder().raw_decode(line, line.index("{"))
        except (ValueError, RecursionError):
            return
        if is_number(report.get("step_time_s")):
            number = report["step"] if is_number(report.get("step")) else len(self.steps) + 1
            self.add_step(number, report["step_time_s"])
        if is_number(report.get("peak_allocated_gib")):
            self.allocated_gib = max(self.allocated_gib, report["peak_allocated_gib"])


def _value(text: str) -> float:
    return float(text.replace(",", ""))
