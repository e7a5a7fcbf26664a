"""What code can change in a process for a later import to see."""

import logging
import operator
import os
import random
import signal
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from hf_spawn._protocol import contract

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_ABSENT = object()


@dataclass(frozen=True)
class Change:
    name: str
    is_patch: bool  # of code. Any library may meet that, while a value matters to those that know of it
    old: object = _ABSENT


def is_installed(module: object) -> bool:
    file = str(_names(module).get("__file__") or "") if isinstance(module, ModuleType) else ""
    return not file or file.startswith(_STANDARD) or "/site-packages/" in file or "/dist-packages/" in file


class State:
    def __init__(self) -> None:
        self._settings = _settings()
        self._finders = list(sys.meta_path)
        self._modules = {name: each for name, each in sys.modules.copy().items() if name not in _SCRIPT}
        self._tables: list[tuple[str, Mapping[Any, object], dict[Any, object]]] = []
        self._sizes: list[tuple[str, Any, int]] = []
        for name, module in self._modules.items():
            if issubclass(type(module), ModuleType) and not name.startswith("hf_spawn"):
                self._add(name, module)

    def _add(self, name: str, module: ModuleType) -> None:
        table = _names(module)
        if getattr(table.get("__spec__"), "_initializing", False):  # another thread is importing it
            return
        self._tables.append((name, table, copy := table.copy()))
        is_own = not is_installed(module)
        if name.partition(".")[0] in sys.stdlib_module_names:
            return
        for key, value in copy.items():
            kind = type(value)  # isinstance would ask the value, and wake a lazy one
            if issubclass(kind, type):
                if (members := vars(value)).get("__module__") == name:
                    self._tables.append((f"{name}.{key}", members, members.copy()))
            elif is_own and not key.startswith("__"):  # settings and registries of the user's own
                if kind in (list, set):
                    self._sizes.append((f"{name}.{key}", value, len(value)))
                elif kind is dict or kind.__module__ in (name, "types", "argparse"):
                    inner = value if kind is dict else getattr(value, "__dict__", {})
                    self._tables.append((f"{name}.{key}", inner, dict(inner)))

    def changes(self) -> Iterator[Change]:
        for name, value in _settings().items():
            if self._settings.get(name, value) != value:
                yield Change(name, is_patch=name == "the working folder")
        for finder in sys.meta_path:
            if finder not in self._finders and not getattr(finder, contract.PATCHES_LOADED, False):
                yield Change("sys.meta_path", is_patch=True)
        for name, module in sys.modules.copy().items():
            # One without a spec was put there by hand, as a mock is.
            is_new = name not in self._modules
            is_made = is_new and not (type(module) is ModuleType and module.__spec__)
            if name not in _SCRIPT and (is_made or self._modules.get(name, module) is not module):
                yield Change(f"sys.modules[{name!r}]", is_patch=True)
        yield from (Change(name, False) for name, value, size in self._sizes if len(value) != size)
        for owner, now, before in self._tables:
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                yield from _differences(owner, dict(now), before)


_SCRIPT = ("__main__", "__mp_main__")
_REPEATED = ("sys.argv", "sys.orig_argv", "sys.path")  # the record has these


def _differences(owner: str, now: dict[Any, object], before: dict[Any, object]) -> Iterator[Change]:
    for key in now.keys() | before.keys():
        old, new, name = before.get(key, _ABSENT), now.get(key, _ABSENT), f"{owner}.{key}"
        if old is new or name in _REPEATED or key in ("__warningregistry__", "__slotnames__"):
            continue
        is_module = issubclass(type(new), ModuleType)
        if old is _ABSENT and (is_module or callable(new)):
            home = _names(new).get("__name__") if is_module else getattr(new, "__module__", None)
            if (
                str(home).partition(".")[0] == owner.partition(".")[0]
            ):  # a package has loaded a part of itself
                continue
        is_code = callable(old) or (old is _ABSENT and callable(new)) or issubclass(type(old), ModuleType)
        yield Change(name, is_code and owner != "sys", old)


def _names(module: object) -> dict[str, Any]:
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def _settings() -> dict[str, object]:
    found: dict[str, object] = {"the working folder": os.getcwd(), "Python's random state": random.getstate()}
    found["a signal's handler"] = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
    found["the root logger"] = (logging.root.level, list(logging.root.handlers))
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *position = numpy_random.get_state()
        found["NumPy's random state"] = (key.tobytes(), position)
    if hasattr(torch := sys.modules.get("torch"), "default_generator"):
        assert torch
        found["torch's random state"] = torch.default_generator.get_state().tolist()
        found["torch's defaults"] = (torch.get_default_dtype(), torch.is_grad_enabled())
        cudnn = torch.backends.cudnn
        found["torch's choice of kernels"] = (
            cudnn.benchmark,
            cudnn.deterministic,
            torch.get_deterministic_debug_mode(),
        )
        found["torch's precision"] = [_precision(each) for each in (torch.backends.cuda.matmul, cudnn)]
    return found


def _precision(backend: Any) -> object:
    """Newer releases raise for the older name once the newer one has been set."""
    if hasattr(getattr(backend, "conv", backend), "fp32_precision"):
        return getattr(backend, "conv", backend).fp32_precision, backend.fp32_precision
    return backend.allow_tf32
