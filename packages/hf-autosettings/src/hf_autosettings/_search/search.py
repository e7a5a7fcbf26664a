"""White search: the cost model over every legal layout that could win."""

from collections.abc import Mapping
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.evaluate import evaluate_best, evaluate_space, joined
from hf_autosettings._search.job import Job
from hf_autosettings._search.notes import notes_of
from hf_autosettings._search.pins import Pins, read_pins
from hf_autosettings._search.problem import OF_THE_COMMAND, Problem
from hf_autosettings._search.results import Plan, Space, pins_of, space_of
from hf_autosettings._search.shortfall import lean, shortfall_of


def search(job: Job, *, top: int = 3, **pins: Any) -> Plan:
    """The best layouts by the cost model: safe, plain, and as fast as it can tell. A keyword named after a
    `Layout` field pins it to one value or to a list."""
    return _solve(Problem.of(job), top, pins)


def plain_search(job: Job, top: int, pins: Mapping[str, Any]) -> Plan:
    """With no option that is not pinned, for a user's own command, which may not know of it."""
    return _solve(Problem.of(job).plain(), top, pins)


def _solve(problem: Problem, top: int, pins: Mapping[str, Any]) -> Plan:
    top, pinned = Fields({"top": top}, "the search").integer("top"), read_pins(pins)
    if (best := evaluate_best(problem, pinned, top)) is None:
        space = leanest(problem, pinned)
        shortfall = shortfall_of(space, pinned)
        return Plan(problem.job, (), space.evaluated, notes_of(problem), space, shortfall, _pins=pinned)
    space, fastest = best.picks, best.fastest.candidate(0)
    proposed = tuple(map(space.candidate, range(len(space.layouts))))
    notes = notes_of(problem, proposed, fastest)
    return Plan(problem.job, proposed, space.evaluated, notes, space, _pins=pinned, fastest=fastest)


def leanest(problem: Problem, pins: Pins) -> Space:
    """Where nothing fits, these show by how much."""
    try:
        return evaluate_space(problem, lean(pins))
    except NoLegalLayout:
        return evaluate_space(problem, pins)


def whole_space(plan: Plan) -> Space:
    """The plan's layouts, and every other that uses no unpinned option."""
    space = space_of(plan)
    if not space.problem.framework.searched:
        return evaluate_space(space.problem, pins_of(plan))
    try:
        return joined([space, evaluate_space(space.problem.plain(keeping=OF_THE_COMMAND), pins_of(plan))])
    except InputError:  # There are none, or too many.
        return space
