"""Sends one rank's snapshot to a rank on another node. Chunks that are there already do not travel."""

import contextlib
import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from hf_runtime._checkpoint.memory.arena import Arena, NoRoomError
from hf_runtime._checkpoint.memory.protocol import FOLDER, Action, Record, Sharing, Wanted
from hf_runtime._checkpoint.memory.rank.client import Client
from hf_runtime._peers.joining import join
from hf_runtime._peers.links import Link
from hf_runtime._peers.secrets import Secrets

_BATCH_BYTES = 128 << 20


def send(link: Link, arena: Arena, record: Record) -> None:
    link.send(pickle.dumps(record))
    link.send_from([arena.view(*record.extents[number]) for number in pickle.loads(link.receive())])


def receive(link: Link, client: Client, *, is_replica: bool) -> str | None:
    """Returns why it was not kept, if so."""
    record: Record = pickle.loads(link.receive())
    arena, digests = client.arena, record.digests
    key, sizes = record.key, [size for _, size in record.extents]
    arena.forget(client.calls.begin(key, set(sizes) if is_replica else None)[1])
    try:
        wanted: Wanted = list(zip(range(len(sizes)), digests[:-1], sizes, strict=True))
        answers = enumerate(client.calls.claim(key, [], wanted, Sharing.PROVEN))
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
        # The keeper takes one batch's digests while the next arrives, and needs no GIL of ours for that.
        ends = dict(zip(missing, itertools.accumulate(sizes[number] for number in missing), strict=True))
        for _, group in itertools.groupby(missing, lambda number: (ends[number] - 1) // _BATCH_BYTES):
            batch = list(group)
            link.receive_into([arena.view(*missing[number]) for number in batch])
            client.calls.seal(key, batch)
        found = client.digests(key, missing)
        is_intact = all(found[number] == digests[number] for number in missing)
        if not is_intact or xxhash.xxh3_128_digest(record.layout) != digests[-1]:
            return f"it changed in the memory of rank {link.rank}, or on its way. Check that node and the network"
        client.calls.commit(key, list(missing), record.ranks, record.layout, digests)
    finally:
        client.calls.abandon(key)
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


def join_both_ways(
    store: Any, secrets: Secrets, rank: int, dials: int | None, expects: list[int]
) -> tuple[list[Link], list[Link]]:
    """The link that this rank dials, if any, and those that it admits. Two ranks may dial each other."""
    dialled: dict[int, Link] = {}
    linked = functools.partial(join, store, secrets, rank, is_patient=True)
    with meanwhile(lambda: dialled.update(linked(dials, ())), ()):
        admitted = linked(None, expects)
    return list(dialled.values()), [admitted[peer] for peer in expects]
