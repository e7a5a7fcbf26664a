"""Sends one rank's snapshot to a rank on another node. Chunks that are there already do not travel."""

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator

import xxhash

from hf_runtime._checkpoint.memory.arena import Arena, NoRoomError
from hf_runtime._checkpoint.memory.protocol import Action, Record, Sharing
from hf_runtime._checkpoint.memory.rank.client import Client
from hf_runtime._checkpoint.memory.server.pool import FOLDER
from hf_runtime._peers.links import Link


def send(link: Link, arena: Arena, record: Record) -> None:
    link.send(pickle.dumps(record))
    for number in pickle.loads(link.receive()):
        link.send_from(arena.view(*record.extents[number]))


def receive(link: Link, client: Client, *, is_replica: bool) -> str | None:
    """Returns why it was not kept, if so."""
    record: Record = pickle.loads(link.receive())
    arena, digests = client.arena, record.digests
    name, sizes = (record.rank, record.snapshot_id), [size for _, size in record.extents]
    if is_replica:
        arena.forget(client.call("begin", *name, set(sizes))[1])
    else:
        client.call("begin_fetch", *name)
    try:
        wanted = list(zip(range(len(sizes)), digests[:-1], sizes, strict=True))
        answers = enumerate(client.call("claim", *name, [], wanted, Sharing.PROVEN))
        missing = {number: (at, sizes[number]) for number, (action, at) in answers if action is Action.WRITE}
        try:
            for extent in missing.values():
                arena.reserve(*extent)
        except NoRoomError:
            link.send(pickle.dumps([]))
            return (
                f"{FOLDER} has no room for it. Each rank's snapshots need up to {2 * sum(sizes):,} bytes more"
            )
        link.send(pickle.dumps(list(missing)))
        is_intact = xxhash.xxh3_128_digest(record.layout) == digests[-1]
        for number, extent in missing.items():
            link.receive_into(arena.view(*extent))
            is_intact &= arena.digest(*extent) == digests[number]
        if not is_intact:
            return f"it changed in the memory of rank {link.rank}, or on its way. Check that node and the network"
        client.call("commit", *name, list(missing), record.ranks, record.layout, digests)
    finally:
        client.call("abandon", *name)
    return None


@contextlib.contextmanager
def meanwhile(work: Callable[[], None], links: Iterable[Link]) -> Iterator[None]:
    """Ranks that send to each other in a ring must receive at the same time. A failure closes `links`."""
    errors: list[BaseException] = []

    def fail(error: BaseException) -> None:
        errors.append(error)
        for link in links:
            link.hang_up()

    def attempt() -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - raised below
            fail(error)

    thread = threading.Thread(target=attempt, name="hf-runtime-transfer", daemon=True)
    thread.start()
    try:
        yield
    except BaseException as error:  # noqa: BLE001 - raised below
        fail(error)
    thread.join()
    if errors:
        raise errors[0]
