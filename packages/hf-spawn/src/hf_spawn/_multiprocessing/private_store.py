"""Keeps a world of one call's own processes on loopback, where the program has named a loopback address."""

import functools
import os
from typing import Any

from hf_spawn._os.loopback import LOOPBACK_VARIABLES, listen, loopback_address, store_on


def install(processes: int, rendezvous: Any) -> None:
    """`rendezvous` is torch's module that makes the store for `env://` and `tcp://`."""
    store_class = rendezvous.TCPStore

    def open_store(
        host_name: str, port: int, world_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        make = functools.partial(store_class, host_name, port, world_size, *args, **kwargs)
        address = loopback_address(host_name)
        if not address or not 0 < (world_size or 0) <= processes:  # it may have ranks on other nodes
            return make()
        os.environ.update({**LOOPBACK_VARIABLES, **os.environ})
        if not (args[0] if args else kwargs.get("is_master")):
            return make()
        try:
            listener = listen(address, port)
        except OSError:  # torch shares this process's earlier store, or says that the port is taken
            return make()
        with listener:
            return store_on(listener, make)

    rendezvous.TCPStore = open_store
