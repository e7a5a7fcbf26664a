"""How fast a replica travels, beside a plain copy of the same bytes through a socket.

Two processes on loopback stand for two nodes. A busy one also runs Python in another thread, as a training
loop does. The plain copy is one call on each side, and checks nothing.
"""

import argparse
import contextlib
import multiprocessing
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator

import torch

import hf_runtime
from hf_runtime._checkpoint.memory.protocol import Purpose
from hf_runtime._checkpoint.memory.rank import transfer
from hf_runtime._peers.links import SocketLink

WARM_UP = 3  # these rounds allocate the memory


@contextlib.contextmanager
def training(is_busy: bool) -> Iterator[None]:
    def spin() -> None:
        while is_busy:
            pass

    (thread := threading.Thread(target=spin)).start()
    yield
    is_busy = False
    thread.join()


def node(connection: socket.socket, other: socket.socket, size_bytes: int, rounds: int, sends: bool) -> None:
    torch.set_num_threads(1)
    state = torch.randint(256, (size_bytes,), dtype=torch.uint8)
    plain, link = state.numpy().data, SocketLink(int(sends), b"key", connection, has_dialled=sends)
    with tempfile.TemporaryDirectory() as folder:
        (checkpointer := hf_runtime.Checkpointer(folder)).snapshot(0, {"state": state} if sends else {})
        keeper, first = checkpointer._store.writer.find_keeper(), checkpointer._store.writer.newest
        assert keeper and first and keeper.calls.hold(Purpose.REPLICA, 0, first)
        record = keeper.sealed(Purpose.REPLICA, (0, first))

        def copy() -> None:
            other.sendall(plain) if sends else other.recv_into(plain, 0, socket.MSG_WAITALL)

        def replicate() -> None:
            nonlocal record
            record = record._replace(rank=1, snapshot_id=first._replace(step=record.snapshot_id.step + 1))
            if sends:
                transfer.send(link, keeper.arena, record)
            elif problem := transfer.receive(link, keeper, is_replica=True):
                raise RuntimeError(problem)

        for is_busy in (False, True):
            times_s: list[float] = []
            for work in (copy, replicate) * (WARM_UP + rounds):
                link.receive() if sends else link.send(b"")
                began = time.perf_counter()
                with training(is_busy):
                    work()
                times_s.append(time.perf_counter() - began)
            plain_s, replica_s = (statistics.median(times_s[2 * WARM_UP + at :: 2]) for at in range(2))
            if not sends:
                speeds = f"{size_bytes / plain_s / 1e9:.2f} GB/s | {size_bytes / replica_s / 1e9:.2f} GB/s"
                print(
                    f"| {'Busy' if is_busy else 'Idle'} | {speeds} | {plain_s / replica_s:.2f} |", flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| Python | Plain copy | Replica | Ratio |\n|---|---|---|---|", flush=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(2)]
    nodes = [
        multiprocessing.Process(target=node, args=(*ends, options.mib << 20, options.rounds, not side))
        for side, ends in enumerate(zip(*pairs, strict=True))
    ]
    for each in nodes:
        each.start()
    for each in nodes:
        each.join()
    raise SystemExit(any(each.exitcode for each in nodes))


if __name__ == "__main__":
    main()
