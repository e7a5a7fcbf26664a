"""Records a rank's imports, and judges whether each would do the same if it came before the script."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from hf_spawn._os.devices import initialised_device
from hf_spawn._protocol.progress_page import Page
from hf_spawn._rank.imports import record
from hf_spawn._rank.imports.hook import around_imports
from hf_spawn._rank.imports.record import Import
from hf_spawn._rank.imports.script_text import first_varying_line
from hf_spawn._rank.imports.state import State, is_installed

_STEPS = 2  # imports are recorded until the end of this step


class ImportRecorder:
    def __init__(self, fd: int, page: Page) -> None:
        self._fd, self._page = fd, page
        self._environment = dict(os.environ)
        self._variables: dict[str, str] = {}
        self._stamps: dict[str, str] = {}
        self._barrier = ""  # why no later import can be made ahead
        self._caution = ""  # the same, but a library may still load a library
        self._latest = self._stop_at = ""
        self._is_inside, self._calls = False, 0
        self._unhook = around_imports(self._around)
        self._state: State | None = State()

    @contextlib.contextmanager
    def _around(self, name: str, frame: FrameType) -> Iterator[None]:
        if self._is_inside:
            self._look_at_device(name)
            yield
            return
        self._is_inside = self._page.is_importing = True
        try:
            entry = self._guarded(self._begin, name, frame)
            yield
            if entry:
                self._guarded(self._end, entry, frame)
        finally:
            self._is_inside = self._page.is_importing = False

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:  # noqa: BLE001  # we look at others' objects, and must not fail the script
            self._bar(f"the imports could not be followed ({type(error).__name__}: {error})")
            return None

    def _bar(self, reason: str) -> None:
        self._barrier, self._state = self._barrier or reason, None

    def _look_at_device(self, name: str) -> None:
        if self._state and not self._stop_at:
            if initialised_device():
                self._stop_at = self._latest
            self._latest = name

    def _begin(self, name: str, frame: FrameType) -> Import | None:
        if self._page.calls >= _STEPS:
            self._unhook()
            self._state = None
            return None
        scripts = [each for each in _callers(frame) if each.f_globals.get("__name__") == "__main__"]
        for file in (each.f_code.co_filename for each in scripts):
            self._stamps.setdefault(file, record.stamp(file))
        if self._state and (runtime := initialised_device()):
            self._bar(f"{runtime} is initialised first")
        for change in self._state.changes() if self._state else ():
            if change.is_patch:
                self._bar(f"the script changes {change.name} first")
                break
            self._caution = self._caution or f"the script changes {change.name} first"
        self._follow_variables([each.f_code for each in scripts])
        for each in scripts if self._state else ():
            if (line := first_varying_line(each.f_code.co_filename)) and line <= each.f_lineno:
                self._bar(f"line {line} of the script changes its variables or arguments first")
        self._latest, self._stop_at, self._calls = name, "", self._page.calls
        return Import(
            name, list(map(str, sys.path)), list(sys.argv), dict(self._variables), dict(self._stamps)
        )

    def _follow_variables(self, scripts: Sequence[CodeType]) -> None:
        """A value that stands in the script will be the same next time. One that it computes may not."""
        for name in os.environ.keys() | self._environment.keys() if self._state else ():
            if (value := os.environ.get(name)) != self._environment.get(name):
                if value is not None and any(value in code.co_consts for code in scripts):
                    self._variables[name] = value
                else:
                    self._bar(f"the script changes {name} first")

    def _end(self, entry: Import, frame: FrameType) -> None:
        caller = next(each for each in _callers(frame) if not _is_importlib(each)).f_globals
        by_script = caller.get("__name__") == "__main__"
        is_library = not by_script and is_installed(sys.modules.get(entry.module))
        if self._page.calls > self._calls:
            self._bar(f"importing {entry.module} takes training steps")
        reason = self._barrier or ("" if is_library else self._caution)
        if not reason and by_script and self._state:
            held = {id(value) for value in caller.values() if callable(value)}
            if taken := next((each.name for each in self._state.changes() if id(each.old) in held), None):
                self._bar(reason := f"{entry.module} replaces {taken}, which the script has taken before")
        self._look_at_device("")
        if not reason and self._stop_at:
            self._bar(reason := f"importing {entry.module} initialises {initialised_device()}")
            entry = replace(entry, stop_at=self._stop_at)
        record.append(self._fd, replace(entry, left_out=reason))
        if not reason:  # else what it has changed counts as the script's doing
            self._state, self._environment = State(), dict(os.environ)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_importlib(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib") or frame.f_globals is vars(importlib)
