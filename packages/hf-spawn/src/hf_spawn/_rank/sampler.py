"""What a rank's main thread is doing, judged from its frames. The launcher asks only while a step is late."""

import re
import sys
import threading
from collections.abc import Sequence

from hf_spawn._os.signals import start_deaf_thread
from hf_spawn._protocol import contract
from hf_spawn._protocol.progress_page import Page

# Each is searched in "FILE:FUNCTION" of every frame. The first that matches wins.
# Apart from a debugger, these only say what the rank is doing. Whether that advances is measured.
_ACTIVITIES = {
    "debugging": re.compile(
        r"(pdb\w*|/debugger)\.py:interaction$|pydevd\.py:do_wait_suspend$|/debugpy/.*:wait_for_client$"
    ),
    "compiling": re.compile(
        r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)|utils/cpp_extension)\.py:"
        r"|/triton/(compiler/|runtime/autotuner\.py:_bench$)|:autotune_to_one_config$"
    ),
    "saving": re.compile(r":_?save_(checkpoint|pretrained|state|model)$"),
    "restoring": re.compile(r":_?(load_(checkpoint|from_checkpoint|state|file)|from_pretrained)$"),
}
_WAITING = re.compile(
    r"/torch_hooks/waits\.py:|:synchronize$|/torch/(distributed/distributed_c10d|autograd/graph)\.py:"
)
_BUILD_LOCK = "/torch/utils/file_baton.py:wait"
_FUTURE = "/concurrent/futures/_base.py:result"
_MODULE_CALL = "/torch/nn/modules/module.py:_call_impl"


def serve(page: Page) -> None:
    """From a thread that sleeps until the launcher asks."""
    start_deaf_thread(_answer, page, threading.get_ident())


def _answer(page: Page, main_thread: int) -> None:
    places: list[str] = []
    while True:
        page.await_question()
        earlier, (places, is_new_pass) = places, _look(main_thread)
        page.moves += places != earlier
        page.passes += is_new_pass
        if any(place.endswith(_FUTURE) for place in places[:2]):  # a save in another thread may be what waits
            page.is_waiting = any(_is_in_collective(_look(each)[0]) for each in sys._current_frames())
        else:
            page.is_waiting = _is_waiting(places)
        activity = _classify(places, has_stepped=bool(page.calls))
        page.activity = (activity or ("evaluating" if is_new_pass else "")).encode()


def _is_in_collective(places: Sequence[str]) -> bool:
    return bool(places and places[0].endswith(":timed_wait"))


def _is_waiting(places: Sequence[str]) -> bool:
    return bool(places and (_WAITING.search(places[0]) or contract.is_declared_wait(places[0])))


def _look(thread: int) -> tuple[list[str], bool]:
    """Its frames, innermost first, and whether a forward pass has begun since the last look."""
    places, is_new_pass = [], False
    frame = sys._current_frames().get(thread)
    while frame:
        places.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")
        if places[-1].endswith(_MODULE_CALL):
            # A mark on the frame: keeping it would keep its tensors alive, and its id is soon reused.
            is_new_pass, frame.f_trace_lines = is_new_pass or frame.f_trace_lines, False
        frame = frame.f_back
    return places, is_new_pass


def _classify(places: Sequence[str], has_stepped: bool) -> str:
    if places and places[0].endswith(_BUILD_LOCK):  # whoever holds it may be long dead
        return ""
    for name, pattern in _ACTIVITIES.items():
        if name == "restoring" and has_stepped:  # by now, a function of such a name reads data
            continue
        if any(map(pattern.search, places)):
            return name
    return ""
