"""Collectives that wait on the device, and leave NCCL's or HCCL's kind of records. They carry no data.

After `install()`, `dist.all_reduce` of a device tensor is queued on the current stream, in any gloo group, and
`batch()` stands for `batch_isend_irecv`. Ranks meet in files of the working folder.
"""

import ctypes
import json
import mmap
import os
import sys
import threading
import time
import types
from collections import Counter

import torch
import torch.distributed as dist

_TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"
_groups = {}
_records = []  # each entry, with its start and end events if it has any
_library = "nccl"


class _Group:
    def __init__(self, group):
        self.name, self.rank, self.size = group.group_name, group.rank(), group.size()
        self.collectives = self.batches = 0
        self.stream = torch.get_device_module().Stream()
        self._counts = Counter()
        job = "-".join(os.environ[name] for name in ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))
        with open(f"simdev-{job}-{self.name}", "a+b") as file:
            file.truncate(size := 4 * 3 * self.size**2)
            self._table = (ctypes.c_int32 * (size // 4)).from_buffer(mmap.mmap(file.fileno(), size))

    def _address(self, operation, owner, peer):
        place = (("all", "send", "recv").index(operation) * self.size + owner) * self.size + peer
        return ctypes.addressof(self._table) + 4 * place

    def meet(self, calls):
        """Queue the announcement of each (operation, peer), and then the wait for the other halves."""
        for call in calls:
            self._counts[call] += 1
            torch.ops.simdev.signal(self._address(call[0], self.rank, call[1]), self._counts[call])
        for operation, peer in calls:
            other = {"send": "recv", "recv": "send"}.get(operation, operation)
            torch.ops.simdev.wait_for(self._address(other, peer, self.rank), self._counts[operation, peer])

    def record(self, name, sizes, is_p2p=False, calls=None):
        events = None
        if calls is not None:
            events = torch.Event(), torch.Event()
            events[0].record()
            self.meet(calls)
            events[1].record()
        is_hccl = _library == "hccl"
        entry = {
            "process_group": ["group_name_" * is_hccl + self.name, ""],
            "profiling_name": "" if is_hccl and name != "coalesced" else f"{_library}:{name}",
            "collective_seq_id": self.collectives,
            "p2p_seq_id": self.batches,
            "is_p2p": is_p2p,
            "input_sizes": sizes,
            "input_dtypes": ["Float"] * len(sizes),
            "time_created_ns": time.time_ns(),
        }
        _records.append((entry, events))


def _of(group):
    if group not in _groups:
        _groups[group] = _Group(group)
    return _groups[group]


def batch(transfers, group=None):
    """Each is ("send" or "recv", the peer's rank in the group). They run on a stream of their own."""
    own, current = _of(group or dist.group.WORLD), torch.get_device_module().current_stream()
    own.batches += 1
    for operation, peer in transfers if _library == "nccl" else ():
        own.record(f"{operation} {own.rank}{'->' if operation == 'send' else '<-'}{peer}", [[8]], is_p2p=True)
    own.stream.wait_stream(current)
    with own.stream:
        own.record("coalesced", [], calls=transfers)
    current.wait_stream(own.stream)


def _dump(*options):
    variable = "TORCH_NCCL_ENABLE_TIMING" if _library == "nccl" else "TORCH_HCCL_DESYNC_DEBUG"
    entries = []
    for entry, events in _records[-2000:]:
        is_done = bool(events) and events[1].query()
        has_begun = events and os.environ.get(variable) == "1" and events[0].query()
        state = "completed" if is_done else "started" if has_begun else "scheduled"
        entries.append({**entry, "state": state, "retired": is_done})
    return json.dumps({"entries": entries})


def _watch(timeout_s, abort_after_s):
    """As NCCL's watchdog, this counts from when the host queued a call."""
    while not any(
        events and time.time_ns() - entry["time_created_ns"] > timeout_s * 1e9 and not events[1].query()
        for entry, events in list(_records)
    ):
        time.sleep(0.2)
    os.write(2, f"[E101 00:00:00.0 ProcessGroupNCCL.cpp:757] {_TIMEOUT}\n".encode())
    time.sleep(abort_after_s)
    os.write(2, f"  what():  Process group watchdog thread terminated with exception: {_TIMEOUT}\n".encode())
    os.abort()


def install(library="nccl", timeout_s=None, abort_after_s=60.0):
    global _library
    _library, on_host = library, dist.ProcessGroup.allreduce

    def allreduce(group, tensors, *options):
        if isinstance(tensors, torch.Tensor) or tensors[0].is_cpu:
            return on_host(group, tensors, *options)
        own = _of(group)
        own.collectives += 1
        own.record("all_reduce", [list(tensors[0].shape)], calls=[("all", peer) for peer in range(own.size)])
        return None  # as from NCCL, unless it is asynchronous

    dist.ProcessGroup.allreduce = allreduce
    module = f"{'torch' if library == 'nccl' else 'torch_npu'}._C._distributed_c10d"
    setattr(sys.modules.setdefault(module, types.ModuleType(module)), f"_dump_{library}_trace_json", _dump)
    if timeout_s:
        threading.Thread(target=_watch, args=(timeout_s, abort_after_s), daemon=True).start()
