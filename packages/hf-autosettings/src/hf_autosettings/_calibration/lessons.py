"""What a fit learnt, as the change in each part of the measured steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hf_autosettings._calibration.fit import Evidence
from hf_autosettings._calibration.table import Table
from hf_autosettings._cost.step_time import step_time_of, times_by_cause
from hf_autosettings._spec.profile import Profile

_LEAST_SHARE = 0.03  # A smaller part of a step is lost in the noise.


@dataclass(frozen=True)
class Lesson:
    device: str
    framework: str
    cause: str
    share: float  # Of a measured step, on average.
    factor: float  # Its time now, over its time before the fit.


def lessons(tables: Sequence[Table], before: Profile, after: Profile) -> Iterator[Lesson]:
    """The largest parts first."""
    cases: dict[tuple[str, str], list[Evidence]] = {}
    for each in (Evidence(table, batch) for table in tables for batch in table.batches):
        if each.time_weight.any():
            cases.setdefault((each.batch.device.name, each.batch.framework.name), []).append(each)
    for case, evidence in cases.items():
        old, new = _parts(evidence, before), _parts(evidence, after)
        for cause in sorted(new, key=new.__getitem__, reverse=True):
            if (share := new[cause] / sum(new.values())) >= _LEAST_SHARE and old[cause]:
                yield Lesson(*case, cause, share, new[cause] / old[cause])


def _parts(evidence: Sequence[Evidence], profile: Profile) -> dict[str, float]:
    parts: dict[str, float] = {}
    for each in evidence:
        step = step_time_of(each.load, profile.constants(each.batch.device, each.batch.framework))
        for cause, seconds in times_by_cause(each.load, step).items():
            shares = (seconds / each.measured["step_time_s"])[each.time_weight > 0]
            parts[cause] = parts.get(cause, 0.0) + float(shares.sum())
    return parts
