"""How long a rank waits for the others in each step. A straggler is the rank that waits least."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from hf_spawn._rank import recording
from hf_spawn._rank.torch_hooks.transfers import record_transfers


def time_calls(owner: object, name: str) -> None:
    """Count the main thread's time in this method as waiting."""
    if (wait := getattr(owner, name, None)) is None:
        return
    main_thread = threading.main_thread().ident

    @functools.wraps(wait)
    def timed_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return wait(work, *args, **kwargs)
        began_at = time.monotonic()
        result = wait(work, *args, **kwargs)
        if threading.get_ident() == main_thread:
            _add(time.monotonic() - began_at)
        return result

    setattr(owner, name, timed_wait)


def _add(waited_s: float) -> None:
    if recorder := recording.recorder:
        recorder.page.waits += 1
        if not recorder.phases:
            recorder.waited_s += waited_s


is_traced: Callable[[], bool] = bool


def watch_collectives(torch: Any) -> None:
    """The frame of `timed_wait` also shows a rank that waits, and for which transfer."""
    global is_traced
    is_traced = torch.compiler.is_dynamo_compiling
    if torch.distributed.is_available():
        time_calls(torch.distributed.Work, "wait")
        time_calls(torch._C.Future, "wait")
        time_calls(torch.distributed, "_broadcast_coalesced")  # DDP's buffers, before each forward pass
        record_transfers()


def watch_ddp(torch: Any) -> None:
    queue_callback = torch.autograd.Variable._execution_engine.queue_callback
    last_pass = -1

    # DDP waits in C++, in a callback at the end of the backward pass. Ours are queued before and after it.
    def before_reduction() -> None:
        began_at = time.monotonic()
        queue_callback(lambda: _add(time.monotonic() - began_at))

    def on_gradient(parameter: object) -> None:
        nonlocal last_pass
        if not is_traced() and (this_pass := torch._C._current_graph_task_id()) != last_pass:
            last_pass = this_pass
            queue_callback(before_reduction)

    # Not torch's hook for every new submodule, which a compiled function that builds a module would trace.
    ddp = torch.nn.parallel.DistributedDataParallel
    init = ddp.__init__

    @functools.wraps(init)
    def init_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        trained = [each for each in self.parameters() if each.requires_grad]
        for each in trained[:: len(trained) // 3 + 1]:  # several, since any one may be unused
            if type(each) is torch.nn.Parameter and each.device.type == "cpu":  # else the device waits
                each.register_post_accumulate_grad_hook(on_gradient)

    ddp.__init__ = init_and_watch


def watch_functional_collectives(module: Any) -> None:
    """DTensor's redistributions."""
    for name in ("trigger_wait", "wait"):
        time_calls(getattr(module, "AsyncCollectiveTensor", None), name)
