import os

from hf_spawn._protocol.channel import Channel, write_event
from hf_spawn._protocol.events import Answered, Exiting, Raised, Warned


def test_events_arrive_typed_in_order_and_once_amid_a_stack_dump():
    sent = [
        Warned("é"),
        Raised("Oops", 'line\n\x1e{"kind": "x"}\n', False),
        Answered({"n": [1]}, "AAAA"),
        Exiting(3, "", True),
    ]
    channel = Channel()
    try:
        for event in sent:
            write_event(channel.file_fd, channel.rank_bell.fileno(), event)
            os.write(channel.file_fd, b'  File "train.py", line 3 in')
        assert channel.new_events() == sent
        assert channel.new_events() == []
    finally:
        channel.close()
