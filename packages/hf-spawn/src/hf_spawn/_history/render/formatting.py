"""Sentences and numbers that the console, `hf-watch` and its page share."""

import re

from hf_spawn._history.events import HostVerdict, Incident, Straggler

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A job's text with its escape codes spelt out, so that it cannot draw on the reader's terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.0005 else "0 s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def culprit(rank: int | None, host: str | None) -> str:
    if rank is None:
        return f"host {host}" if host else "no one rank"
    return f"rank {rank} (host {host})"


def stall(found: Incident) -> str:
    who = f" at {culprit(found.rank, found.host)}" if found.rank is not None else ""
    return f"the job has stalled{who}: {found.message}"


def straggler(found: Straggler) -> str:
    who, slower = culprit(found.rank, found.host), f"{found.slowdown:.2f} times slower than the others"
    line = f"{who} was {slower}"
    if found.is_current:
        line = f"{who} is a straggler: {slower}, which costs {found.lost_share:.0%} of each step"
    if found.first_step is None:
        return line
    return f"{line}; steps {found.first_step:,} to {found.last_step:,} lost {duration(found.lost_s)}"


def verdict(found: HostVerdict) -> str:
    return f"host {found.host} {found.message}"


def divergence(step: int, loss: float) -> str:
    return f"had a loss that is not finite ({loss}) at step {step}"
