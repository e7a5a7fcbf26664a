"""Watches a standby's imports: what they read, and what they must not do while the job runs."""

import contextlib
import functools
import importlib.util
import os
import shutil  # noqa: F401  # it asks on import what os.stat supports
import stat
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hf_spawn._protocol.contract import DIVERGED_STEP
from hf_spawn._rank.imports.record import stamp
from hf_spawn._rank.imports.state import is_installed

# The launcher has these only once an attempt begins.
ATTEMPT_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    DIVERGED_STEP,
)
_KERNEL_FILES = ("/dev/", "/proc/", "/sys/")
_REACH_OUT = {"socket.connect": "opens a connection", "builtins.input": "asks for input"}
# Libraries use these to look at the machine. In a user's module, they may as well change the job's files.
_UNSEEN = {
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork"), "starts a process"
    ),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf"), "locks a file"),
    **dict.fromkeys(("os.kill", "os.killpg"), "sends a signal"),
    "sqlite3.connect": "opens a database",
}
_QUESTIONS = {("git", "rev-parse"), ("git", "describe")}  # Megatron asks for its commit
_LOOKS = ("stat", "lstat", "readlink")  # these raise no audit event
_REMOVALS = ("os.remove", "os.rmdir", "os.truncate", "shutil.rmtree")


class Guard:
    """`hold(what)` returns once the attempt has begun."""

    def __init__(self, hold: Callable[[str], None]) -> None:
        self.stamps: dict[str, str] = {}
        self._existed: dict[str, bool] = {}
        self._made: set[str] = set()
        self._hold = hold
        self._looking: set[int] = set()  # the threads that are in a look of our own
        self._pid = os.getpid()
        self._environ, self._looks = type(os.environ), {name: getattr(os, name) for name in _LOOKS}
        self._handlers: dict[str, Callable[..., None]] = {
            "import": lambda module, file, *_: self._read(file),  # of an extension
            "open": self._open,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.mkdir": lambda path, *_: self._make(path),
            "os.rename": self._rename,
            "socket.bind": self._bind,
            **dict.fromkeys(_REMOVALS, self._remove),
            **{event: lambda *_, what=what: hold(what) for event, what in _REACH_OUT.items()},
            **{event: functools.partial(self._reach_unseen, what) for event, what in _UNSEEN.items()},
        }
        handlers = self._handlers

        def audit(event: str, args: tuple[Any, ...]) -> None:  # Python keeps it for good, so it must be quick
            if event in handlers and os.getpid() == self._pid:
                handlers[event](*args)

        def look_up(environ: Any, name: str) -> Any:
            if name in ATTEMPT_VARIABLES and handlers:
                hold(f"reads {name}")
            return self._environ.__getitem__(environ, name)

        def watched(look: Callable[..., Any]) -> Callable[..., Any]:
            def looking(path: Any, *args: Any, **kwargs: Any) -> Any:
                is_watched = handlers and threading.get_ident() not in self._looking
                if is_watched and (name := _file(path)) and not kwargs.get("dir_fd"):
                    self._look_at(name)
                return look(path, *args, **kwargs)

            return looking

        os.environ.__class__ = type(self._environ.__name__, (self._environ,), {"__getitem__": look_up})
        vars(os).update({name: watched(look) for name, look in self._looks.items()})
        sys.addaudithook(audit)

    def close(self) -> None:
        self._handlers.clear()
        os.environ.__class__ = self._environ
        vars(os).update(self._looks)

    def changed_file(self) -> str | None:
        """One that an import has read or looked for, and that is no longer as it was."""
        # Copies, since another thread may be in a handler even after `close`.
        changed = [path for path, was in self.stamps.copy().items() if stamp(path) != was]
        changed += [path for path, was in self._existed.copy().items() if bool(stamp(path)) != was]
        return next((path for path in changed if not self._is_ours(path)), None)

    def _is_ours(self, path: str) -> bool:
        return any(path == made or path.startswith(made + os.sep) for made in self._made.copy())

    def _stamp(self, name: str) -> str:
        """Our own look is none of the import's."""
        self._looking.add(thread := threading.get_ident())
        try:
            return stamp(name)
        finally:
            self._looking.discard(thread)

    def _look_at(self, name: str) -> None:
        """A folder's times change with any output in it, and a library only asks whether a file is there."""
        self._existed.setdefault(name, bool(self._stamp(name)))
        with contextlib.suppress(OSError, ValueError):
            if _is_the_users() and not stat.S_ISDIR(self._looks["lstat"](name).st_mode):
                self._read(name)

    def _read(self, path: Any) -> None:
        if (name := _file(path)) and name not in self.stamps:
            self.stamps[name] = self._stamp(name)

    def _make(self, path: Any) -> None:
        if (name := _file(path)) and not self._stamp(name):
            self._made.add(name)

    def _open(self, path: Any, mode: str | None, flags: int) -> None:
        if not (name := _file(path)):
            return
        if flags & os.O_ACCMODE == os.O_RDONLY:
            with contextlib.suppress(ValueError):  # another process may write the cache
                name = importlib.util.source_from_cache(name)
            self._read(name)
        elif not self._stamp(name):
            self._made.add(name)
        elif not flags & (os.O_APPEND | os.O_EXCL) and not self._is_ours(name) and not os.path.isdir(name):
            self._hold(f"writes {name}")

    def _list(self, path: Any) -> None:
        """Python searches the folders of `sys.path` and of packages, in which a job may also keep its output."""
        is_search = sys._getframe(2).f_globals.get("__name__", "").startswith(("importlib", "_frozen"))
        if not is_search and (path not in sys.path or _is_the_users()):
            self._read(path or ".")

    def _remove(self, path: Any, *rest: Any) -> None:
        is_relative = bool(rest) and isinstance(rest[-1], int) and rest[-1] > 0  # as inside of rmtree
        if not is_relative and (name := _file(path)) and self._stamp(name) and not self._is_ours(name):
            self._hold(f"removes {name}")

    def _rename(self, source: Any, target: Any, *folders: int) -> None:
        self._remove(source, *folders)
        if not str(target).endswith(".pyc"):
            self._open(target, None, os.O_WRONLY)

    def _reach_unseen(self, what: str, *args: Any) -> None:
        words = args[1] if args[1:] and isinstance(args[1], list | tuple) else ()
        if _is_the_users() and tuple(map(str, words[:2])) not in _QUESTIONS:
            self._hold(what)

    def _bind(self, _: object, address: Any) -> None:
        if not isinstance(address, tuple) or address[1]:
            self._hold("binds a socket")


def _is_the_users() -> bool:
    """Whether the innermost module that is being imported is no installed library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")):
        frame = frame.f_back
    return frame is not None and not is_installed(sys.modules.get(frame.f_globals["__name__"]))


def _file(path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    name = os.path.abspath(os.fsdecode(path))
    return None if name.startswith(_KERNEL_FILES) and not name.startswith("/dev/shm/") else name
