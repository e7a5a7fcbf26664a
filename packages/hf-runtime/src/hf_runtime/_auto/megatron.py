"""In place of Megatron's `setup_model_and_optimizer`."""

import functools
from typing import Any

from megatron.training import get_args

from hf_runtime._auto.session import Session
from hf_runtime._trainers import releases
from hf_runtime._trainers.base import StepBoundary
from hf_runtime._trainers.megatron import private


def enter(session: Session, original: Any, *args: Any, **kwargs: Any) -> Any:
    given = get_args()
    if given.skip_train or getattr(given, "ckpt_convert_format", None):
        return original(*args, **kwargs)
    with session.refusing():
        releases.check(private, "megatron")
        from hf_runtime._trainers.megatron.adapter import MegatronAdapter

        session.claim((adapter := MegatronAdapter(given)).root)
        StepBoundary(adapter, session.snapshot_every, exact=True, is_auto=True)
    return adapter.set_up(functools.partial(original, *args, **kwargs))
