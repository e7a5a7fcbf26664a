"""DistributedConfig: devices, a port and groups for a multi-process test on one machine."""

import contextlib
import functools
import ipaddress
import multiprocessing
import operator
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from hf_dist_npu._backend import leases
from hf_dist_npu._backend.accelerator import ACCELERATORS, detect
from hf_dist_npu._backend.devices import LIST_VARIABLE, listed_devices, require_present
from hf_dist_npu._backend.world import freeing_groups
from hf_dist_npu._pypto.groups import checked, let_host_leave_last, require_agreement

_BASE_PORT = 5000
_FALLBACK_PORT = 50001
_MOST_RANKS = 4096
_TELL_OTHERS_S = 2.0


class CustomProcessGroup:
    """A torch process group, the world by default, with HCCL's way to ask for its name on any backend."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def get_hccl_comm_name(self, rank: int) -> str:
        """`rank` is this process's global rank. On NCCL and gloo the result is torch's group name."""
        import torch.distributed as dist

        backend = str(dist.get_backend(self._group))
        accelerator = ACCELERATORS["hccl" if "hccl" in backend else "gloo"]
        return accelerator.communicator_name(self._group or dist.group.WORLD, rank)


class DistributedConfig:
    """Make one in the parent and pass it to every rank.

    A list in TILE_FWK_DEVICE_ID_LIST, such as 4,5, wins over `world_size`. `backend` forces hccl, nccl or
    gloo. `timeout_s` is how long a rank waits for the others to join.
    """

    def __init__(
        self,
        world_size: int = 0,
        master_ip: str = "127.0.0.1",
        *,
        backend: str | None = None,
        timeout_s: float = 300.0,
    ) -> None:
        if not 0 <= operator.index(world_size) <= _MOST_RANKS:
            raise ValueError(f"world_size must be from 0 to {_MOST_RANKS}, not {world_size}.")
        if not timeout_s > 0:
            raise ValueError(f"timeout_s must be positive, not {timeout_s}.")
        accelerator = detect(backend)
        devices = listed_devices(accelerator)
        if devices is None:
            require_present(accelerator, world_size - 1, f"world_size={world_size}")
            devices = list(range(world_size))
        self.backend = accelerator.backend
        self.physical_device_ids = devices
        self.world_size = len(devices)
        self.logical_ranks = list(range(self.world_size))
        self.master_ip = master_ip
        self._timeout_s = timeout_s
        self._lease: leases.Lease | None = None
        self._store: Any = None
        self._joins = 0
        self._groups: dict[str, Any] = {}

        port = _BASE_PORT + devices[0] if devices and _BASE_PORT + devices[0] <= 65535 else _FALLBACK_PORT
        if multiprocessing.current_process().name == "MainProcess":
            self.master_port, self._lease = leases.lease_port(port)
        else:  # probably a rank that imports its parent's script again: the lease there is its own job's
            self.master_port = leases.free_port(port) or leases.lease_port(0)[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lease": None, "_store": None, "_groups": {}}

    def get_physical_device_id(self, logical_rank_id: int) -> int:
        if not 0 <= operator.index(logical_rank_id) < self.world_size:
            hint = "" if self.world_size else f" Pass world_size, or set {LIST_VARIABLE}."
            raise ValueError(
                f"Logical rank {logical_rank_id} is out of range for {self.world_size} ranks.{hint}"
            )
        return self.physical_device_ids[logical_rank_id]

    def init_hccl_comm(
        self, logical_rank_id: int, group_info: Mapping[str, Iterable[int]] | None = None
    ) -> list[str]:
        """Select and bind to this rank's device, join the world, and create every group of `{name: ranks}`.

        Returns the communicator names of the groups that this rank is in, in the order of `group_info`.
        """
        import torch.distributed as dist

        rank, size = logical_rank_id, self.world_size
        device = self.get_physical_device_id(rank)
        try:
            groups = checked({"global": range(size)} if group_info is None else group_info, size)
        except ValueError as fault:
            # The others may have sound groups, and would wait for us. Tell those that are here.
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                require_agreement(self._meet(rank, _TELL_OTHERS_S), rank, size, fault)
            raise
        store = self._meet(rank, self._timeout_s)
        require_agreement(store, rank, size, groups)
        ACCELERATORS[self.backend].select(device)
        if not dist.is_initialized():
            dist.init_process_group(self.backend, store=store, rank=rank, world_size=size)
        names = {}
        for name in sorted(groups, key=str):  # one order on all ranks, whatever that of their dicts
            group = dist.new_group(groups[name])
            if rank in groups[name]:
                self._groups[name] = group
                names[name] = CustomProcessGroup(group).get_hccl_comm_name(rank)
        let_host_leave_last(store, rank, size, f"hf-dist-npu/created/{self._joins}")
        return [names[name] for name in groups if name in names]

    @contextlib.contextmanager
    def communicators(
        self, logical_rank_id: int, group_info: Mapping[str, Iterable[int]] | None = None
    ) -> Iterator[list[str]]:
        """`init_hccl_comm` for a `with` block, at whose end all that it created is destroyed."""
        import torch.distributed as dist

        had_world = dist.is_initialized()
        try:
            yield self.init_hccl_comm(logical_rank_id, group_info)
        finally:
            with freeing_groups():
                if dist.is_initialized():
                    if had_world:
                        for name in self._groups:  # a variable holding a group would outlive this block
                            dist.destroy_process_group(self._groups[name])
                    else:
                        dist.destroy_process_group()
                self._groups.clear()

    def get_group(self, name: str = "global") -> Any:
        """The torch process group that `init_hccl_comm` made for a name, to pass to collectives."""
        if name not in self._groups:
            raise ValueError(f"This rank is in no group named {name!r}. Its groups: {list(self._groups)}.")
        return self._groups[name]

    @staticmethod
    def new_group_and_get_name(logical_rank_id: int, group_ranks: Iterable[int]) -> str | None:
        """Every rank must call this with the same `group_ranks`. Returns None for one that is not in them."""
        import torch.distributed as dist

        if not dist.is_initialized():
            raise RuntimeError("There is no world to make a group in. Call init_hccl_comm first.")
        size = dist.get_world_size()
        store = _world_store(logical_rank_id, size)
        try:
            groups = checked({"group_ranks": group_ranks}, size)
        except ValueError as fault:
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                require_agreement(store, logical_rank_id, size, fault)
            raise
        require_agreement(store, logical_rank_id, size, groups)
        group = dist.new_group(groups["group_ranks"])
        is_member = logical_rank_id in groups["group_ranks"]
        return CustomProcessGroup(group).get_hccl_comm_name(logical_rank_id) if is_member else None

    def _meet(self, rank: int, timeout_s: float) -> Any:
        """A store that all ranks share, with no keys of an earlier world in it."""
        import torch.distributed as dist

        self._joins += 1
        if dist.is_initialized():
            return _world_store(rank, self.world_size)
        timeout = timedelta(seconds=timeout_s)
        place = (os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
        launched = "TORCHELASTIC_RUN_ID" in os.environ and place == (str(rank), str(self.world_size))
        if self._store is None and launched:  # each rank has made its own config, with a port of its own
            self._store = next(dist.rendezvous("env://", timeout=timeout))[0]
        elif self._store is None:
            if rank:
                self._wait_for_rank_0(timeout_s)
            self._store = _open_store(self.master_ip, self.master_port, rank == 0, timeout)
        self._store.set_timeout(timeout)
        return dist.PrefixStore(f"hf-dist-npu/{self._joins}", self._store)

    def _wait_for_rank_0(self, timeout_s: float) -> None:
        """torch would wait too, but sleeps a second or more between tries."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError, TimeoutError):
                return socket.create_connection((self.master_ip, self.master_port), timeout_s).close()
            time.sleep(0.02)
        raise TimeoutError(
            f"Rank 0 did not open {self.master_ip}:{self.master_port} in {timeout_s:g} s. See that it is "
            "running, and that one DistributedConfig was made once and passed to all ranks."
        )


def _open_store(host: str, port: int, is_host: bool, timeout: timedelta) -> Any:
    """On loopback alone if `host` is there, and the backends too. torch would listen on every address."""
    import torch
    import torch.distributed as dist

    make = functools.partial(
        dist.TCPStore, host, port, is_master=is_host, timeout=timeout, wait_for_workers=False
    )
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    if not ipaddress.ip_address(address[0]).is_loopback:
        return make()
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    if not is_host:
        return make()
    fd = socket.create_server(address, family=family, backlog=socket.SOMAXCONN).detach()
    # An older libuv server cannot take over a socket, and logs an error if it is asked to.
    return make(master_listen_fd=fd, use_libuv=torch.__version__ >= "2.8")


def _world_store(rank: int, world_size: int) -> Any:
    import torch.distributed as dist

    if (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError(
            f"This process is rank {dist.get_rank()} of {dist.get_world_size()}, not {rank} of {world_size}."
        )
    return dist.distributed_c10d._get_default_store()
