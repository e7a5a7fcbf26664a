"""What a rank can say of itself when asked: its collectives, whom it waits for, and any error in flight."""

import sys
import traceback
from types import FrameType

from hf_spawn._diagnosis import flight_recorder
from hf_spawn._diagnosis.peer_errors import complaint, first_error, is_fatal, summary, traceback_text
from hf_spawn._protocol.results import Activity
from hf_spawn._rank.torch_hooks import transfers


def main_thread_activity(thread_id: int) -> Activity:
    """Called from another thread."""
    error = sys._current_exceptions().get(thread_id)
    in_flight = error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12
    return activity(sys._current_frames().get(thread_id), in_flight)


def activity(frame: FrameType | None, error: BaseException | None) -> Activity:
    """`error` is the exception that the thread is handling."""
    message, text, victim = "", "", None
    if error is not None:
        first, is_own = first_error(error)
        if not is_own:
            victim = complaint(summary(first))
            frame = [frame, *(each for each, _ in traceback.walk_tb(first.__traceback__))][-1]
        elif first is not error or (isinstance(error, Exception) and is_fatal(error)):
            message, text = summary(first), traceback_text(first)
    collectives, unfinished, device = flight_recorder.read()
    awaited = [transfers.describe(*call) for call in unfinished]
    if not awaited and frame and (transfer := transfers.awaited(frame)):
        awaited = [transfer]
    left = flight_recorder.has_left()
    return Activity(collectives, tuple(awaited), transfers.posted(), victim, message, text, left, device)
