"""In place of `Trainer.fit`."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from hf_runtime._auto.session import Session
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.patch import callers


def enter(session: Session, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    is_trial = any(each.f_globals.get("__name__", "").endswith(".tuner.tuning") for each in callers())
    if is_trial or getattr(trainer, "_hf_runtime_has_fitted", False):  # whose counters go on
        return original(trainer, *args, **kwargs)
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    with session.refusing():
        ours, package = releases.find(trainer)
        strategy = trainer.strategy
        is_launcher = type(strategy.launcher).__name__ == "_SubprocessScriptLauncher"
        if (
            is_launcher
            and strategy.num_processes > 1
            and not strategy.cluster_environment.creates_processes_externally
        ):
            raise ValueError(
                "Lightning would start the other ranks without us. Start all with hf-spawn or torchrun."
            )
        session.claim(Path(trainer.default_root_dir))
        adapter = importlib.import_module(f"{ours}.adapter").TrainerAdapter(trainer, package)
        given = call.arguments.get("ckpt_path") or trainer.ckpt_path
        adapter.asked_for = None if given in ("last", "hpc") else given
        start = StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True).resume.start
    trainer._hf_runtime_has_fitted, trainer.ckpt_path, call.arguments["ckpt_path"] = True, None, start
    return original(*call.args, **call.kwargs)
