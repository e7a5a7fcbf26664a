"""Saves that finish in a thread. Their errors reach the caller, or else the exit status."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable

from hf_runtime import _progress as progress

_log = logging.getLogger("hf_runtime")
_pending: list["_Save"] = []
_guarded_pid: int | None = None
os.register_at_fork(after_in_child=_pending.clear)


class _Save(threading.Thread):
    def __init__(self, location: str, write: Callable[[], None]) -> None:
        super().__init__(name="hf-runtime-save", daemon=False)
        self.location, self._write = location, write
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._write()
        except Exception as error:  # noqa: BLE001 - `wait_for_saves` raises it
            _log.error("A background save failed. %s", error)
            self.error = error
        finally:
            del self._write  # frees the copy of the state


def start_save(location: str, write: Callable[[], None]) -> None:
    global _guarded_pid
    if _guarded_pid != os.getpid():
        from multiprocessing.util import Finalize

        # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
        Finalize(None, _fail_if_unsaved, exitpriority=-100)
        _guarded_pid = os.getpid()
    save = _Save(location, write)
    save.start()
    _pending.append(save)


def wait_for_saves(location: str | None = None) -> None:
    """Waits for those to `location`, or for all, and raises the first error."""
    for save in [save for save in _pending if location in (None, save.location)]:
        with progress.phase("saving"):
            save.join()
            progress.tell_of_background_saves()
        _pending.remove(save)
        if save.error is not None:
            raise save.error


def _fail_if_unsaved() -> None:
    try:
        wait_for_saves()
    except Exception as error:  # noqa: BLE001 - an exit handler cannot raise
        _log.error("Exiting with status 1, because the last background save failed. %s", error)
        for save in _pending:
            save.join()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
