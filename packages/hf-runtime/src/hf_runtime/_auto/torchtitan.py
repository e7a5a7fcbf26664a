"""In place of the `load` of torchtitan's checkpoint manager, with which its Trainer begins."""

import functools
from typing import Any

from hf_runtime._auto.session import Session
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.torchtitan import private
from hf_runtime._trainers.torchtitan.adapter import TorchtitanAdapter


def enter(session: Session, original: Any, manager: Any, step: int = -1, **_: Any) -> bool:
    with session.refusing():
        releases.check(private, "torchtitan")
        if not hasattr(trainer := manager.states.get("train_state"), "should_continue_training"):
            raise ValueError(
                "This program uses torchtitan's checkpoints without its Trainer, whose loop we follow."
            )
        session.claim((adapter := TorchtitanAdapter(trainer, manager, step)).root)
        if adapter.skips_finished_job():
            return True
        StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True)
    return adapter.load(functools.partial(original, manager))
