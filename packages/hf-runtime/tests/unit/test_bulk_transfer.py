"""Large data on a link, in many buffers."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_runtime._peers.links import PeerGoneError, SocketLink


@pytest.fixture
def links():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    return [SocketLink(rank, b"key", end, has_dialled=not rank) for rank, end in enumerate(ends)]


def test_more_buffers_than_one_call_takes_arrive_in_order_between_messages(links):
    (sender, receiver), draws = links, random.Random(0)
    sent = [draws.randbytes(draws.randrange(8000)) for _ in range(3000)]
    received = [bytearray(len(each)) for each in sent]

    def send():
        sender.send(b"before")
        sender.send_from(list(map(memoryview, sent)))
        sender.send(b"after")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        assert receiver.receive() == b"before"
        receiver.receive_into(list(map(memoryview, received)))
        assert receiver.receive() == b"after"
    assert received == sent


@pytest.mark.parametrize("side", [0, 1])
def test_hanging_up_on_either_side_ends_a_transfer(links, side):
    links[0].send_from([memoryview(b"half")])
    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(links[1].receive_into, [memoryview(bytearray(8))])
        links[side].hang_up()
        assert isinstance(receiving.exception(), PeerGoneError)
