"""The callback for Lightning, under either of its package names."""

import importlib
import shutil
import signal
import time
from pathlib import Path
from typing import Any

from .._checkpoint import progress
from .._files import sync
from .._listener import listener
from .._suspend import go_suspend, should_suspend
from . import resume

_NAME = r"suspended-([0-9]+)\.ckpt"


class _SuspendHooks:
    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            listener().start()
            self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if listener().backend.takes_signals:
            # Lightning has added a handler since, which would end each rank at once and unsaved.
            signal.signal(signal.SIGTERM, self._handler)
        self._step = trainer.global_step
        progress.restored(trainer.global_step or None, first_rank=trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, module: Any, *batch: Any) -> None:
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        # Gradients that are still accumulating are not in a checkpoint.
        if stepped and should_suspend() and trainer.global_step != trainer.max_steps:
            _save(trainer)
            go_suspend()


def attach(trainer: Any, package: str) -> str | None:
    if not any(isinstance(callback, _SuspendHooks) for callback in trainer.callbacks):
        trainer.callbacks.append(_callback(package))
    candidates = resume.numbered(Path(trainer.default_root_dir), _NAME)
    return resume.newest_whole(candidates, lambda path: path.is_dir() or resume.is_whole_archive(path))


def _callback(package: str) -> Any:
    # Lightning pickles callbacks for `ddp_spawn`, and a class made here has no name to import.
    members = {"__reduce__": lambda self: (_callback, (package,))}
    return type("SuspendCallback", (_SuspendHooks, importlib.import_module(package).Callback), members)()


def _save(trainer: Any) -> None:
    began_at = time.time()
    folder = Path(trainer.default_root_dir)
    scratch, path = folder / ".suspending.ckpt", folder / f"suspended-{trainer.global_step}.ckpt"
    trainer.save_checkpoint(scratch)  # a file, or a folder under a sharded strategy
    if trainer.is_global_zero:
        for written in (scratch, *scratch.glob("**/*")):
            sync(written)
        scratch.replace(path)
        sync(folder)
        for old in resume.numbered(folder, _NAME)[2:]:
            if old != path:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
    trainer.strategy.barrier()
    progress.saved(trainer.global_step, path, began_at, first_rank=trainer.is_global_zero)
