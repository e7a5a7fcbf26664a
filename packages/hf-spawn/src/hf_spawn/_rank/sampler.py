"""What a rank's main thread is doing, judged from its frames. The launcher asks only while a step is late."""

import re
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from hf_spawn._os.signals import start_deaf_thread
from hf_spawn._protocol.progress_page import Page

# Each is searched in "FILE:FUNCTION" of every frame. The first that matches wins.
_ACTIVITIES = {
    "debugging": re.compile(r"(db|debugger)\.py:interaction$|pydevd\.py:do_wait_suspend$|:wait_for_client$"),
    "compiling": re.compile(
        r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)|utils/cpp_extension)\.py:"
        r"|/triton/(compiler/|runtime/autotuner\.py:_bench$)|:autotune_to_one_config$"
    ),
    "saving": re.compile(r":_?save_(checkpoint|pretrained|state|model)$"),
    "restoring": re.compile(r":_?(load_(checkpoint|from_checkpoint|state|file)|from_pretrained)$"),
}
_WAITING = re.compile(
    r":(timed_wait|synchronize)$|/torch/(distributed/distributed_c10d|autograd/graph)\.py:|/hf_runtime/_peers/"
)
_MODULE_CALL = "/torch/nn/modules/module.py:_call_impl"


class Frame(NamedTuple):
    place: str
    position: tuple[int, int]  # tells one call, and one point in it, from another


def serve(page: Page) -> None:
    """From a thread that sleeps until the launcher asks."""
    start_deaf_thread(_answer, page, threading.get_ident())


def _answer(page: Page, main_thread: int) -> None:
    earlier: Sequence[Frame] = ()
    while True:
        page.await_question()
        frames = _frames(main_thread)
        page.activity = classify(frames, earlier, bool(page.calls)).encode()
        page.is_waiting = bool(frames and _WAITING.search(frames[-1].place))
        earlier = frames


def _frames(thread: int) -> list[Frame]:
    """Outermost first. No frame object is kept, since it would keep the step's tensors alive."""
    frames = []
    frame = sys._current_frames().get(thread)
    while frame:
        frames.append(Frame(f"{frame.f_code.co_filename}:{frame.f_code.co_name}", (id(frame), frame.f_lasti)))
        frame = frame.f_back
    return frames[::-1]


def classify(frames: Sequence[Frame], earlier: Sequence[Frame], has_stepped: bool) -> str:
    for name, pattern in _ACTIVITIES.items():
        if name == "restoring" and has_stepped:  # by now, a function of such a name reads data
            continue
        if any(pattern.search(frame.place) for frame in frames):
            return name
    return "evaluating" if _module_calls(frames) != _module_calls(earlier) else ""


def _module_calls(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The way to the innermost forward pass. It changes for as long as a model is being run."""
    depths = [depth for depth, frame in enumerate(frames) if frame.place.endswith(_MODULE_CALL)]
    return frames[: depths[-1]] if depths else ()
