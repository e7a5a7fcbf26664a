"""How long a rank waits for the others in each step. A straggler is the rank that waits least."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from hf_spawn._protocol.progress_page import Page
from hf_spawn._rank import recording
from hf_spawn._rank.timers import device
from hf_spawn._rank.torch_hooks.transfers import record_transfers

_COLLECTIVES = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier|end_coalescing)"
)


def time_calls(owner: object, name: str, keeps_name: bool = False) -> None:
    """Count the time in this method as waiting, in the main thread and in a device's backward pass."""
    if (wait := getattr(owner, name, None)) is None:
        return
    main_thread = threading.main_thread().ident

    def timed_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or (threading.get_ident() != main_thread and _backward_pass() < 0):
            return wait(work, *args, **kwargs)
        began = _begin()
        result = wait(work, *args, **kwargs)
        _end(began)
        return result

    if keeps_name:  # by which pybind11 tells a subclass's call of its base from one that it must hand back
        timed_wait.__code__ = timed_wait.__code__.replace(co_name=name)
    setattr(owner, name, functools.wraps(wait)(timed_wait))


def _begin() -> Any:
    recorder = recording.recorder
    return recorder.timer.begin_wait() if recorder and not recorder.phases else None


def _end(began: Any) -> None:
    if recorder := recording.recorder:
        recorder.page.waits += 1
        if began is not None:
            recorder.timer.end_wait(began)


is_traced: Callable[[], bool] = bool
_backward_pass: Callable[[], int] = int  # its number, or -1 in a thread that is in none


def find_device_timer(torch: Any, page: Page) -> device.DeviceTimer | None:
    """Once the script uses a device, the calls in which only a device waits are timed too."""
    if is_traced() or not (module := device.initialised_module(torch)):
        return None
    try:
        if (index := device.used_device(module)) is None:
            return None
    except RuntimeError:  # an allocator that keeps no statistics
        index = None
    # Unless it is asynchronous, NCCL puts a collective on the current stream, and nothing calls `wait`.
    group = getattr(torch.distributed, "ProcessGroup", None)
    for name in filter(_COLLECTIVES.match, dir(group)):
        time_calls(group, name, keeps_name=True)
    with contextlib.suppress(TypeError):  # a class that is written in C++
        time_calls(getattr(module, "Stream", None), "wait_event")  # as FSDP waits for its other streams
    return device.DeviceTimer(page, torch, module, index)


def watch_collectives(torch: Any) -> None:
    """The frame of `timed_wait` also shows a rank that waits, and for which transfer."""
    global is_traced, _backward_pass
    is_traced, _backward_pass = torch.compiler.is_dynamo_compiling, torch._C._current_graph_task_id
    if recorder := recording.recorder:
        recorder.find_device_timer = functools.partial(find_device_timer, torch)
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
        began = _begin()
        queue_callback(lambda: _end(began))

    def on_gradient(parameter: object) -> None:
        nonlocal last_pass
        if not is_traced() and (this_pass := _backward_pass()) != last_pass:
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
            if type(each) is torch.nn.Parameter:
                each.register_post_accumulate_grad_hook(on_gradient)

    ddp.__init__ = init_and_watch


def watch_functional_collectives(module: Any) -> None:
    """DTensor's redistributions."""
    for name in ("trigger_wait", "wait"):
        time_calls(getattr(module, "AsyncCollectiveTensor", None), name)
