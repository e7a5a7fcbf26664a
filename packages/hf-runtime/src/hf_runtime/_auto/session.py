"""Waits for the program's trainer, and refuses a program that has none."""

import contextlib
import functools
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from hf_runtime._auto.imports import when_imported
from hf_runtime._errors import CheckpointError
from hf_runtime._trainers.patch import around_all

# Where each trainer begins: its module, the class if any, the function, and ours that runs in its place.
_ENTRIES = [
    ("megatron.training.training", None, "setup_model_and_optimizer", "megatron"),
    ("torchtitan.components.checkpoint", "CheckpointManager", "load", "torchtitan"),
    ("torchtitan.training_engine", "TrainingEngine", "__init__", "torchtitan"),  # only to refuse that release
    ("transformers.trainer", "Trainer", "train", "transformers"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "fit", "lightning"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "fit", "lightning"),
]
_KNOWN = "Megatron-LM, MindSpeed, torchtitan, the transformers Trainer or Lightning"
_LAUNCHER = re.compile(r"python[0-9.]*|torchrun|accelerate|deepspeed")


class Session:
    def __init__(self, snapshot_every: int | str) -> None:
        self.snapshot_every = snapshot_every
        self._has_trainer, self._guards = False, contextlib.ExitStack()
        self._folders: set[Path] = set()

    def __enter__(self) -> None:
        actions = {
            module: functools.partial(self._watch, cls, function, ours)
            for module, cls, function, ours in _ENTRIES
        }
        when_imported({"torch.optim.optimizer": self._guard_steps, **actions})
        self._guards.callback(setattr, subprocess.Popen, "__init__", subprocess.Popen.__init__)
        around_all(subprocess.Popen, "__init__", self._guard_relaunch)

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if kind is None and not self._has_trainer:
            refuse(
                f"{sys.argv[0]} has ended, and did not train with {_KNOWN}. Run it without hf_runtime.auto."
            )

    def _watch(self, cls: str | None, function: str, trainer: str, module: Any) -> None:
        def entered(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._has_trainer = True
            self._guards.close()
            ours = importlib.import_module(f"hf_runtime._auto.{trainer}")
            return ours.enter(self, original, *args, **kwargs)

        owner = getattr(module, cls, None) if cls else module
        if hasattr(owner, function):
            around_all(owner, function, entered)

    def _guard_steps(self, module: Any) -> None:
        def stepped(*_: Any) -> None:
            refuse(
                f"{sys.argv[0]} takes an optimiser step outside {_KNOWN}, in a release that we know. In a loop of "
                "your own, use hf_runtime.Checkpointer, or hf_runtime.attach under Accelerate."
            )

        if not self._has_trainer:
            # A handle would raise a counter of torch's, and hf-spawn then imports nothing ahead of a restart.
            module._global_optimizer_pre_hooks[self] = stepped
            self._guards.callback(module._global_optimizer_pre_hooks.pop, self)

    def _guard_relaunch(self, original: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        """A command such as `swift sft` hands its arguments to another process, in which we would not be."""
        words, own = (
            list(map(str, args)) if isinstance(args, list | tuple) else [""],
            sys.argv[2:] or sys.argv[1:],
        )
        if own and words[-len(own) :] == own and _LAUNCHER.fullmatch(os.path.basename(words[0])):
            process._child_created = False  # which its finaliser reads
            script = next((each for each in words if each.endswith(".py")), "the script that it starts")
            refuse(
                f"{sys.argv[0]} only starts another process to train. Give hf_runtime.auto {script} instead."
            )
        original(process, args, *rest, **options)

    def claim(self, folder: Path) -> None:
        if folder.resolve() in self._folders:
            refuse(
                f"The program trains into {folder} for a second time, and a restart could not tell the two apart. "
                "Give each training a folder of its own."
            )
        self._folders.add(folder.resolve())

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Around our own part of the start."""
        try:
            yield
        except (ValueError, CheckpointError) as error:
            refuse(str(error))


def refuse(reason: str) -> NoReturn:
    """No `except Exception` of the program's can swallow this."""
    sys.stderr.write(f"hf-runtime: {reason}\n")
    raise SystemExit(2)
