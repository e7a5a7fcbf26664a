"""What a user should know about a job, and about the layouts that are proposed for it."""

from collections.abc import Iterator, Sequence

from hf_autosettings._input.notes import Caution
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._search.job import Job
from hf_autosettings._search.option_notes import option_notes
from hf_autosettings._search.problem import SURVIVED_IMBALANCE, TIGHT_SHARE, Problem
from hf_autosettings._search.results import Candidate, time_error
from hf_autosettings._search.tuning_notes import tuning_notes

_MOST_USUAL_TOKENS = 2**30
_WORTH_A_NOTE = 0.001  # Of a step.


def notes_of(
    problem: Problem, proposed: Sequence[Candidate] = (), fastest: Candidate | None = None
) -> tuple[str, ...]:
    job, trains_mtp = problem.job, any(each.layout.mtp_layers for each in proposed)
    return (
        *(text for text in job.model.assumptions if not (trains_mtp and "--mtp-layers" in text)),
        *option_notes(problem, [each.layout for each in proposed]),
        *(tuning_notes(problem, proposed[0]) if proposed else ()),
        *filter(None, [time_error(job)[1]]),
        *(_tight_fits(problem, proposed) if proposed else ()),
        *(_price(problem, proposed[0], fastest) if fastest else ()),
        *map(Caution, _slips(job)),
    )


def _slips(job: Job) -> Iterator[str]:
    if (tokens := job.global_batch * job.seq_len) > _MOST_USUAL_TOKENS:
        yield f"A step has {tokens:,} tokens. The global batch counts sequences, not tokens."
    embedding = job.model.stack.find(Embedding)
    if embedding and 0 < embedding.positions < job.seq_len:
        yield f"{job.model.name} has {embedding.positions:,} learned positions, fewer than the sequence length."


def _survives(problem: Problem, candidates: Sequence[Candidate]) -> list[bool]:
    """Whether each still fits when the routing is uneven."""
    if not problem.job.model.experts:
        return [True] * len(candidates)
    cost = problem.leaving(0, SURVIVED_IMBALANCE).cost
    return list(map(bool, cost.is_safe(problem.rows(*(each.layout for each in candidates)))))


def _tight_fits(problem: Problem, proposed: Sequence[Candidate]) -> Iterator[str]:
    margin_gib = TIGHT_SHARE * problem.job.device.memory_gib
    tight = [0 <= each.headroom_gib < margin_gib for each in proposed]
    uneven = [
        each.headroom_gib >= margin_gib and not survives
        for each, survives in zip(proposed, _survives(problem, proposed), strict=True)
    ]

    def which(marks: list[bool]) -> str:
        places = (f"#{place}" for place, mark in enumerate(marks, 1) if mark)
        return "this layout" if len(proposed) == 1 else ", ".join(places)

    if any(tight):
        yield Caution(
            f"Under {margin_gib:.2g} GiB is free in {which(tight)}: it may run out of memory, so try it before a long run."
        )
    if any(uneven):
        yield Caution(
            f"Memory runs out in {which(uneven)} before the busiest device gets {SURVIVED_IMBALANCE} times its share "
            "of the tokens. Real routing is uneven, most of all early in a run."
        )


def _price(problem: Problem, pick: Candidate, fastest: Candidate) -> Iterator[str]:
    """What the margins and the plainness of the first pick cost."""
    if (loss := pick.step_time_s / fastest.step_time_s - 1) < _WORTH_A_NOTE:
        return
    if fastest.headroom_gib < problem.cost.free_gib:
        why = f"leaves only {fastest.headroom_gib:.1f} GiB free"
    elif not _survives(problem, [fastest])[0]:
        why = f"runs out of memory if the busiest device gets {SURVIVED_IMBALANCE} times its share of the tokens"
    else:
        why = "is more intricate, for a gain within the prediction's error"
    yield (
        f"The first pick takes {loss:.1%} longer than the fastest layout that fits at all, which {why}. "
        "--min-free-gib 0 shows that one."
    )
