"""A thread in each rank that answers the pool while the rank is busy, and ends the rank if the pool goes."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType

from hf_dist_npu._backend.world import World

_EXIT_WAIT_S = 5.0
_FORGET_S = 5.0
_WRAPPING_MODULES = ("hf_spawn.", "hf_dist_npu._pytest.calls")
_WAITING_MODULES = ("torch.distributed.", "torch.autograd.", "torch.nn.parallel.", "torch._ops")


class Watcher:
    def __init__(self, pool: Connection) -> None:
        self.world: World | None = None
        self.save_coverage: Callable[[], None] = lambda: None
        self._pool = pool
        self._main = threading.get_ident()
        self._place: tuple[FrameType, int] | None = None  # the frame itself, since an id is soon reused
        self._since = 0.0
        threading.Thread(target=self._serve, name="hf-dist-npu", daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._place and not self._pool.poll(_FORGET_S):
                    self._place = None  # it keeps the frame's tensors alive
                number, question = self._pool.recv()
                answer = 0.0
                if question == "save coverage":
                    self.save_coverage()
                else:
                    answer = self._waited_s()
                self._pool.send((number, answer))
        # A rank that hangs in a test would not notice. Status 0 keeps hf-spawn from restarting it.
        time.sleep(_EXIT_WAIT_S)
        os._exit(0)

    def _waited_s(self) -> float:
        """For how long the test has been seen in one and the same wait for other ranks."""
        frame = sys._current_frames()[self._main]
        while frame.f_back and _module(frame).startswith(_WRAPPING_MODULES):
            frame = frame.f_back
        place = (frame, frame.f_lasti) if self._is_waiting(frame) else None
        if place is None or place != self._place:
            self._place, self._since = place, time.monotonic()
        return time.monotonic() - self._since

    def _is_waiting(self, frame: FrameType) -> bool:
        # NCCL and HCCL make a rank wait wherever it next reads a result.
        if self.world and self.world.accelerator.is_busy(self.world.device):
            return True
        in_torch = _module(frame).startswith(_WAITING_MODULES)
        # Work.wait() has no frame of its own, but the caller holds the Work.
        return (in_torch or _holds_unfinished_work(frame)) and _is_asleep()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _holds_unfinished_work(frame: FrameType) -> bool:
    import torch.distributed as dist

    if "wait" not in frame.f_code.co_names:
        return False
    works = [each for each in gc.get_referents(*frame.f_locals.values()) if type(each) is dist.Work]
    works += [each for each in frame.f_locals.values() if type(each) is dist.Work]
    return any(not work.is_completed() for work in works)


def _is_asleep() -> bool:
    """Tells a backward pass that waits for its gradients from one that computes them."""
    with open(f"/proc/self/task/{os.getpid()}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "S"
