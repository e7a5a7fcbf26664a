"""In place of `Trainer.fit`."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from hf_runtime._auto.renamed import in_the_first_folder
from hf_runtime._auto.session import Session, refuse
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.patch import callers


def enter(session: Session, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if any(each.f_globals.get("__name__", "").endswith(".tuner.tuning") for each in callers()):
        return original(trainer, *args, **kwargs)
    strategy, call = trainer.strategy, inspect.signature(original).bind(trainer, *args, **kwargs)
    is_launcher = (
        type(strategy.launcher).__name__ == "_SubprocessScriptLauncher" and strategy.num_processes > 1
    )
    if is_launcher and not strategy.cluster_environment.creates_processes_externally:
        refuse("Lightning would start the other ranks without us. Start all with hf-spawn or torchrun.")
    holders = [trainer, *trainer.loggers, *trainer.checkpoint_callbacks]
    settings = [trainer.max_steps, trainer.max_epochs, type(call.arguments["model"]).__name__]
    with in_the_first_folder(trainer.default_root_dir, holders, settings, leads=trainer.is_global_zero):
        with session.refusing():
            ours, package = releases.find(trainer)
            session.claim(Path(trainer.default_root_dir))
            adapter = importlib.import_module(f"{ours}.adapter").TrainerAdapter(trainer, package)
            adapter.come_late(call.arguments.get("ckpt_path"))
            start = StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True).resume.start
        call.arguments["ckpt_path"] = start
        return original(*call.args, **call.kwargs)
