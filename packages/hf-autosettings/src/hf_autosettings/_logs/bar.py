"""Step times from the Trainer's progress bar, which is the only clock in its log."""

import re
from dataclasses import dataclass

_BAR = re.compile(
    r"([^|]{0,100}?) *\d+%\|[^|]*\| *(\d{1,12})/(\d{1,12}) \[(\d{1,6}(?::\d\d){1,2})<[^,]*, *(\d+\.\d+)(s/it|it/s)"
)
_TOTAL = re.compile(r"Total optimization steps = (\d[\d,]{0,15})")
_MEMORY = 0.7  # tqdm's rate is a moving average, in which the past has this weight.


@dataclass
class Bar:
    total: int  # Other bars, such as an evaluation's, count to other totals.
    step: int = 0
    elapsed_s: int = 0
    mean_steps: float = 0.0  # tqdm's two averages, whose ratio it shows.
    mean_s: float = 0.0

    def read(self, line: str) -> tuple[int, float] | None:
        """The step that the bar has newly reached, and the time of a step since it was last drawn."""
        if "%|" not in line or not (found := _BAR.search(line)) or int(found[3]) != self.total:
            return None
        step, elapsed_s, rate = int(found[2]), _seconds(found[4]), float(found[5])
        if step <= self.step or elapsed_s < self.elapsed_s or not rate:
            return None
        steps, clock_s = step - self.step, elapsed_s - self.elapsed_s
        mean_steps = _MEMORY * self.mean_steps + (1 - _MEMORY) * steps
        mean_s = mean_steps * (rate if found[6] == "s/it" else 1 / rate)
        # Undoing the average is finer than the clock's whole seconds, which bound it where lines are missing.
        taken_s = (mean_s - _MEMORY * self.mean_s) / (1 - _MEMORY)
        self.step, self.elapsed_s, self.mean_steps, self.mean_s = step, elapsed_s, mean_steps, mean_s
        return step, min(max(taken_s, clock_s - 1), clock_s + 1) / steps


def total_steps(text: str) -> int:
    """As the Trainer last stated it, or else the total of the bar without a title that ran longest."""
    if stated := _TOTAL.findall(text):
        return int(stated[-1].replace(",", ""))
    bars = (_BAR.match(line[:1000]) for line in text.split("\n") if "%|" in line)
    untitled = [
        (_seconds(bar[4]), int(bar[3])) for bar in bars if bar and not re.search(r"[a-z]: *$", bar[1])
    ]
    return max(untitled, default=(0, 0))[1]


def _seconds(clock: str) -> int:
    return sum(int(part) * 60**at for at, part in enumerate(reversed(clock.split(":"))))
