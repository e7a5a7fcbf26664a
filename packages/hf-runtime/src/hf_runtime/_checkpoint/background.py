"""Work that finishes in a thread. The errors of saves reach the caller, or else the exit status."""

import contextlib
import importlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable

from hf_runtime import _progress as progress

_log = logging.getLogger("hf_runtime")
_pending: list[tuple[str, "Task"]] = []
_guarded_pid: int | None = None
os.register_at_fork(after_in_child=_pending.clear)


class Task(threading.Thread):
    """Starts at once. Whoever joins it deals with its `error`."""

    def __init__(self, name: str, work: Callable[[], None], *, daemon: bool) -> None:
        super().__init__(name=f"hf-runtime-{name}", daemon=daemon)
        self._work = work
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:  # noqa: BLE001 - kept for the thread that joins
            traceback.clear_frames(error.__traceback__)
            self.error = error
        finally:
            del self._work  # which, like those frames, holds the state's tensors


def start_save(location: str, write: Callable[[], None]) -> None:
    global _guarded_pid
    if _guarded_pid != os.getpid():
        from multiprocessing.util import Finalize

        # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
        Finalize(None, _fail_if_unsaved, exitpriority=-100)
        before_pools_close(lambda: None)
        _guarded_pid = os.getpid()

    def write_or_tell() -> None:
        try:
            write()
        except Exception as error:
            _log.error("A background save failed. %s", error)
            raise

    _pending.append((location, Task("save", write_or_tell, daemon=False)))


def wait_for_saves(location: str | None = None) -> None:
    """Waits for those to `location`, or for all, and raises the first error."""
    for where, save in [each for each in _pending if location in (None, each[0])]:
        with progress.phase("saving"):
            save.join()
            progress.tell_of_background_saves()
        _pending.remove((where, save))
        if save.error is not None:
            raise save.error


def before_pools_close(action: Callable[[], object]) -> None:
    """At exit, once the saves are done, and while the pools of threads that a store's client needs still work."""
    importlib.import_module("concurrent.futures.thread")  # the last to register is the first to run
    threading._register_atexit(action)  # type: ignore[attr-defined]
    threading._register_atexit(_join_saves)  # type: ignore[attr-defined]


def _join_saves() -> None:
    for _, save in _pending:
        save.join()


def _fail_if_unsaved() -> None:
    try:
        wait_for_saves()
    except Exception as error:  # noqa: BLE001 - an exit handler cannot raise
        _log.error("Exiting with status 1, because the last background save failed. %s", error)
        _join_saves()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
