import functools
import itertools

import pytest

pytest.importorskip("torch")
from hf_runtime._checkpoint.memory.rank import writer
from hf_runtime._checkpoint.tiers.rollback import Course, Restored, Rollback, next_state

LATER = frozenset({"step-8", "step-9"})


@pytest.mark.parametrize(
    ("events", "course", "abandoned"),
    [
        ([Restored(LATER, 9, partial=False), 5], Course.STEADY, LATER),
        ([Restored(LATER, 9, partial=True)], Course.IN_DOUBT, set()),
        ([Restored(LATER, 9, partial=True), 5], Course.WENT_BACK, LATER),
        ([Restored(LATER, 9, partial=True), 5, 6], Course.STEADY, LATER),
        ([Restored(LATER, 9, partial=True), 10, 5], Course.STEADY, set()),
        (
            [Restored(LATER, 9, partial=True), Restored(frozenset(), -1, partial=True), 5],
            Course.WENT_BACK,
            LATER,
        ),
        ([Restored(LATER, 9, partial=False), Restored(frozenset(), -1, partial=False)], Course.STEADY, set()),
    ],
)
def test_a_partial_restore_is_a_rollback_only_if_the_next_step_is_lower(events, course, abandoned):
    assert functools.reduce(next_state, events, Rollback())[:2] == (course, abandoned)


def test_a_rank_writes_only_to_a_keeper_that_it_has_joined_in_this_generation():
    for events in itertools.product(writer.Event, repeat=4):
        stage = functools.reduce(writer.next_state, events, writer.Stage.DETACHED)
        has_begun = writer.Event.BEGAN in events
        assert (stage is writer.Stage.DETACHED) == (not has_begun)
        assert (stage is writer.Stage.WRITING) == (has_begun and events[-1] is writer.Event.JOINED)
