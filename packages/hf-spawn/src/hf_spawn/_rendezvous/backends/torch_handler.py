"""A rendezvous through one of torch's rendezvous handlers: etcd, or a plug-in."""

import os
import socket
import uuid
from dataclasses import replace
from datetime import timedelta
from itertools import accumulate
from typing import Any

from hf_spawn._rendezvous.backends.base import PROTOCOL, open_ranks_store
from hf_spawn._rendezvous.backends.wait_list import within
from hf_spawn._rendezvous.base import JobAlreadyOver, RendezvousConfig, RendezvousResult, Standing
from hf_spawn._rendezvous.round_store import RoundStore, pack, unpack


class TorchHandlerBackend:
    must_stay = False

    def __init__(self, config: RendezvousConfig, ranks: int) -> None:
        self._config = config
        self._ranks = ranks
        self._handler: Any = None
        self._ranks_store: Any = None

    def open(self) -> None:
        from torch.distributed.elastic.rendezvous import RendezvousParameters
        from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        config = self._config
        settings: dict[str, Any] = {"timeout": config.timeout_s, **config.settings, "rank": config.node_rank}
        where = (config.backend, config.endpoint, config.run_id)
        self._handler = get_rendezvous_handler(
            RendezvousParameters(*where, config.min_nodes, config.max_nodes, config.local_addr, **settings)
        )

    def join(self, standing: Standing) -> tuple[RendezvousResult, RoundStore]:
        from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

        try:
            found = self._handler.next_rendezvous()
        except RendezvousGracefulExitError:
            raise JobAlreadyOver from None
        node, nodes, address = found.rank, found.world_size, found.bootstrap_store_info.master_addr
        store, timeout = within(found.store, PROTOCOL), timedelta(seconds=self._config.timeout_s)
        member = {"host": socket.gethostname(), "ranks": self._ranks, "restarts": standing.restarts}
        store.set(f"member/{node}", pack(member))
        if node == 0:
            self._ranks_store = open_ranks_store()
            keys = [f"member/{each}" for each in range(nodes)]
            store.wait(keys, timeout)
            members = [unpack(data) for data in store.multi_get(keys)]
            *first_ranks, world_size = accumulate((each["ranks"] for each in members), initial=0)
            restarts = max(each["restarts"] for each in members)
            common = [world_size, restarts, address, self._ranks_store.port, uuid.uuid4().hex]
            for each, first_rank in enumerate(first_ranks):
                store.set(f"place/{each}", pack([each, nodes, first_rank, *common]))
        store.wait([f"place/{node}"], timeout)
        place = RendezvousResult(*unpack(store.get(f"place/{node}")))
        place = replace(place, kept=standing.shunned)  # torch's handler decides who runs
        return place, RoundStore(store, node, nodes, self._config.lost_after_s)

    def tick(self, round_store: RoundStore) -> None:
        may_grow = round_store.nodes < self._config.max_nodes
        if round_store.node == 0 and may_grow and self._handler.num_nodes_waiting():
            round_store.announce("regroup")

    def end_job(self, round_store: RoundStore) -> None:
        if round_store.node == 0:
            self._handler.shutdown()

    def serve_others(self) -> None:
        pass
