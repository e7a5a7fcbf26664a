"""Whether a failed job is started again."""

from dataclasses import dataclass

from hf_spawn._history.events import AttemptTotals

_LONGEST_BACKOFF_S = 60.0


@dataclass(frozen=True)
class RestartLimits:
    most: int = 0
    most_without_progress: int | None = None
    fatal_statuses: frozenset[int] = frozenset()


def furthest(totals: AttemptTotals, earlier: int | None) -> int | None:
    """The highest step that the job has taken, where their numbers are known."""
    if not totals.steps:
        return earlier
    if totals.place is None:
        return None if totals.resumed_after is None else totals.step
    return max(totals.step or 0, earlier or 0)


def got_further(totals: AttemptTotals, earlier: int | None) -> bool:
    """Where steps have no known numbers, any step counts."""
    return bool(totals.steps) and (totals.place is None or furthest(totals, earlier) != earlier)


def backoff_s(idle_restarts: int | None, attempt_s: float) -> float:
    """Attempts that reach no new step begin at least 1, 2, 4 ... seconds apart, after a first restart at once."""
    if not idle_restarts:
        return 0.0
    return max(min(2.0 ** min(idle_restarts - 1, 16), _LONGEST_BACKOFF_S) - attempt_s, 0.0)


def objection(limits: RestartLimits, status: int | None, idle_restarts: int | None) -> str | None:
    """Why not to use a restart that is left."""
    code = 128 - status if status and status < 0 else status
    if code in limits.fatal_statuses:
        return f"exit status {code} is in --no-restart-exit-codes"
    most = limits.most_without_progress
    if most is not None and idle_restarts is not None and idle_restarts >= most:
        return f"the job made no progress in {idle_restarts + (not most)} attempts in a row (--max-restarts-without-progress)"
    return None
