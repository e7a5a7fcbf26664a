"""Reads the plain values of a Lightning checkpoint, without its tensors and without running its code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from hf_runtime._trainers import files, weights


class _Anything:
    """Stands for every class and function that the pickle names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Anything":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, pid: Any) -> None:
        return None


def nan_in(path: Path) -> str | None:
    """The name of such a weight. None too where the file is sharded, or does not load without running code."""
    try:
        return weights.holds_nan(torch.load(path, "cpu", weights_only=True, mmap=True).get("state_dict", {}))
    except (pickle.UnpicklingError, IsADirectoryError, RuntimeError):
        return None


def outline(path: Path) -> dict[str, Any] | None:
    """None if the checkpoint is torn, and empty if it is whole but in a layout that we cannot read."""
    if path.is_dir():
        # A sharded strategy writes `meta.pt` last, and DeepSpeed `latest`.
        if (path / "meta.pt").exists():
            main = path / "meta.pt"
        elif (path / "latest").exists():
            main = min(path.glob("*/*model_states.pt"), default=path / "latest")
        else:
            return None
        return outline(main) if files.has_whole_files(path) else None
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(names[0]) as file:
                contents = _Reader(file).load()
    except (zipfile.BadZipFile, FileNotFoundError):
        return None
    except (pickle.UnpicklingError, IndexError, TypeError, AttributeError):
        return {}
    return contents if isinstance(contents, dict) else {}
