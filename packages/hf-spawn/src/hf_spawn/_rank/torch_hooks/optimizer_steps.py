"""Which calls of a torch optimizer's `step` are training steps, and their numbers."""

import itertools
import sys
import traceback
from types import ModuleType
from typing import Any

from hf_spawn._protocol.progress_page import phase_index
from hf_spawn._rank import recording
from hf_spawn._rank.import_hook import when_imported

# These step an optimizer only so that it has a state to load into.
_MAKES_STATE = {
    "_init_optim_state",  # torch.distributed.checkpoint
    "init_optim_state",  # torchtitan
    "initialize_optimizer_states",  # DeepSpeed
    "dummy_step",  # Megatron's offloading optimizer
    "_init_optimizer_states_with_dummy_values",  # Megatron's distributed optimizer
}
_NEAREST_FRAMES = 12


# A call of ours would break a compiled graph, but torch replays a store to a global after each run of one.
# `watch` makes these two properties of the module, so that such a store becomes a call.
_graph_began: Any = None
_graph_stepped: Any = None


def watch(torch: Any) -> None:
    hooks, steps = sys.modules["torch.optim.optimizer"], _Steps()
    is_traced = torch.compiler.is_dynamo_compiling
    before, after = map(torch._disable_dynamo, (_Steps.before, _Steps.after))

    def before_step(optimizer: Any, args: object, kwargs: object) -> None:
        global _graph_began
        if is_traced():
            _graph_began = True
        else:
            before(steps, optimizer)

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        global _graph_stepped
        if is_traced():
            _graph_stepped = optimizer
        else:
            after(steps, optimizer)

    def trace_only_inline(eval_frame: Any) -> None:
        for hook in (before_step, after_step):
            eval_frame.skip_code(hook.__code__)

    class Module(ModuleType):
        _graph_began = property(bool, torch._disable_dynamo(lambda _, value: setattr(steps, "is_due", value)))
        _graph_stepped = property(bool, torch._disable_dynamo(lambda _, optimizer: steps.after(optimizer)))

    sys.modules[__name__].__class__ = Module
    when_imported({"torch._dynamo.eval_frame": trace_only_inline})
    hooks.register_optimizer_step_pre_hook(before_step)
    hooks.register_optimizer_step_post_hook(after_step)


class _Steps:
    def __init__(self) -> None:
        self.is_due = False  # of nested calls, as through `super().step()`, the innermost counts
        self._has_counted = False
        self._taken: int | None = None  # by the optimizer's state, before the first step
        self._has_seen_dummy = False

    def before(self, optimizer: Any) -> None:
        may_be_dummy = not (optimizer.state and self._has_counted)
        self.is_due = not (may_be_dummy and _only_makes_state(optimizer))
        if not self._has_counted:
            self._taken = _steps_taken(optimizer)
            self._has_seen_dummy |= not self.is_due

    def after(self, optimizer: Any) -> None:
        is_due, self.is_due = self.is_due, False
        if is_due and (recorder := recording.recorder):
            if not self._has_counted:
                self._has_counted = True
                self._number(recorder, optimizer)
            # ZeRO calls one optimizer several times in a step, each time with other parameters.
            first = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
            recorder.count(recording.OPTIMIZER, (id(optimizer), id(first)))

    def _number(self, recorder: recording.Recorder, optimizer: Any) -> None:
        page, taken, now = recorder.page, self._taken, _steps_taken(optimizer)
        if now:
            taken = max(taken or 0, now - 1)
        if taken is None or not optimizer.state or page.is_numbered:
            return
        has_loaded = bool(page.phases_done[phase_index("restoring")])
        if taken == 1 and self._has_seen_dummy and not has_loaded:
            page.dummy_steps = 1
        taken = max(taken - page.dummy_steps, 0)
        recorder.resume_after(taken)
        # A new optimizer may train weights that were loaded: the first ones, or those of an earlier attempt.
        page.may_have_resumed = not taken and (has_loaded or "safetensors" in sys.modules)


def _only_makes_state(optimizer: Any) -> bool:
    """A warm-up begins with a rate of 0 too, but has gradients."""
    groups = optimizer.param_groups
    if not optimizer.state and all(
        isinstance(lr := group.get("lr"), int | float) and not lr for group in groups
    ):
        gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
        # Reading a DTensor would be a collective.
        if gradients and not any(getattr(each, "_local_tensor", each).any() for each in gradients):
            return True
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), _NEAREST_FRAMES)
    return any(frame.f_code.co_name in _MAKES_STATE for frame, _ in callers)


def _steps_taken(optimizer: Any) -> int | None:
    """What the optimizer's own state says, as Adam's does: 0 if it has none, and None if it does not count."""
    state = next(iter(optimizer.state.values()), None)
    try:
        return int(state.get("step", optimizer.param_groups[0].get("step"))) if state else 0
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
