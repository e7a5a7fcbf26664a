"""What a restore asks of a tier, and the restore itself: list the candidates, and load the first that is sound."""

import contextlib
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.storage.history import History
from hf_runtime._errors import CheckpointError, missing_step


class Candidate(NamedTuple):
    step: int
    precedence: int
    """Among those of one step, the highest is tried first."""
    tier: "Tier"
    source: Any


class UnsoundError(Exception):
    """The candidate is passed over, and the next overwrites any change. With a text, it is no fresh start if none is left."""


class OutdatedError(Exception):
    """The tier has other candidates now."""


class NothingSoundError(CheckpointError):
    pass


@dataclass
class Request:
    """One restore, on one rank."""

    ranks: Ranks
    state: MutableMapping[str, Any]
    step: int | None
    partial: bool
    warn: Callable[[list[str]], None]
    diverged_step: int | None = None
    """This step is to be taken again, so a state from then on is void even if it is finite."""
    history: History = field(default_factory=History.new)
    """The job's, as far as the tiers have told, and the last step that they know it to have `reached`."""
    reached: int | None = None
    listed: list[Candidate] = field(default_factory=list)
    passed_over: set[int] = field(default_factory=set)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Lets go of the listed candidates."""

    def is_beyond(self, step: int) -> bool:
        if self.step is not None:
            return step > self.step
        return self.diverged_step is not None and step >= self.diverged_step

    def check(self, name: str, objection: str | None, problem: str = "") -> None:
        """Only a step that was asked for is restored against an objection."""
        if objection:
            self.warn([f"{'Skipping' if self.step is None else 'Restoring, as asked,'} {name}: {objection}."])
            if self.step is None:
                raise UnsoundError(problem)


class Tier(Protocol):
    """All ranks make the same calls, and get the same answers."""

    def candidates(self, request: Request) -> list[Candidate]: ...

    def load(self, candidate: Candidate, request: Request) -> str:
        """Says from where."""

    def supersede(self, loaded: Candidate | None, request: Request) -> None:
        """The job goes on from `loaded`, unless it only took a part. What this tier has beyond that is void."""


def restore(tiers: Sequence[Tier], request: Request) -> tuple[int | None, str]:
    """The step, and where it came from. It deletes no checkpoint."""
    while True:
        with contextlib.suppress(OutdatedError), request.held:
            request.listed = [each for tier in tiers for each in tier.candidates(request)]
            loaded, source = _load_first_sound(request)
            for tier in tiers:
                tier.supersede(loaded, request)
            return loaded and loaded.step, source


def _load_first_sound(request: Request) -> tuple[Candidate | None, str]:
    wanted, problems = [each for each in request.listed if request.step in (None, each.step)], list[str]()
    if request.step is not None and not wanted:
        raise missing_step(request.step, (each.step for each in request.listed))
    for candidate in sorted(wanted, key=lambda each: (-each.step, -each.precedence)):
        request.passed_over.add(candidate.step)
        try:
            if request.is_beyond(candidate.step):
                why = f"the loss was not finite at step {request.diverged_step}"
                request.check(f"step {candidate.step}", why, why if request.diverged_step != 1 else "")
            return candidate, candidate.tier.load(candidate, request)
        except UnsoundError as error:
            problems += filter(None, [str(error)])
    if problems:
        advice = "To start afresh, move them away" if request.step is None else "Choose another step"
        raise NothingSoundError(f"no checkpoint opens ({'; '.join(problems)}). {advice}")
    return None, ""
