"""Hangs of four ranks, with entries composed after ProcessGroupNCCL.cpp and ProcessGroupHCCL.cpp."""

import pytest

from hf_spawn._diagnosis import flight_recorder
from hf_spawn._diagnosis.hang import examine
from hf_spawn._protocol.results import Identity, Stack, StackSample
from hf_spawn._rank.activity import activity


class Rank:
    def __init__(self, rank, library):
        self.rank, self.library, self.entries = rank, library, []
        self.collectives = self.transfers = 0

    def add(self, name, state, size=None, is_p2p=False):
        is_hccl = self.library == "hccl"
        entry = {
            "process_group": ["group_name_0" if is_hccl else "0", "default_pg"],
            "profiling_name": "" if is_hccl and name != "coalesced" else f"{self.library}:{name}",
            "collective_seq_id": self.collectives,
            "p2p_seq_id": self.transfers,
            "input_sizes": [[size]] if size else [],
            "input_dtypes": ["Float"] if size else [],
            "time_created_ns": len(self.entries),
        }
        self.entries.append({**entry, "is_p2p": is_p2p, "state": state, "retired": state == "completed"})

    def all_reduce(self, state="completed", size=8):
        self.collectives += 1
        self.add("all_reduce", state, size)

    def transfer(self, operation, peer, state="completed", is_batched=True):
        if not 0 <= peer < 4:
            return
        self.transfers += 1
        name = f"{operation} {self.rank}{'->' if operation == 'send' else '<-'}{peer}"
        if not is_batched or self.library == "nccl":
            self.add(name, "scheduled" if is_batched else state, 8, is_p2p=True)
        if is_batched:
            self.add("coalesced", state)


@pytest.fixture
def look(monkeypatch):
    monkeypatch.setattr(flight_recorder, "group_members", lambda: {"0": [0, 1, 2, 3]})

    def look(library, program):
        samples = []
        for rank in (Rank(number, library) for number in range(4)):
            for _ in range(3):
                for operation, offset in (("recv", -1), ("send", 1), ("recv", 1), ("send", -1)):
                    rank.transfer(operation, rank.rank + offset)
                rank.all_reduce()
            program(rank)
            traces = [{"entries": rank.entries}]
            monkeypatch.setattr(flight_recorder, "_traces", lambda *options, traces=traces: traces)
            who = Identity(rank.rank, rank.rank, "host", "cuda", 100 + rank.rank)
            samples.append(StackSample(who, Stack(("train.py",)), activity(None, None)))
        finding = examine(samples)
        return finding.culprit and finding.culprit.who.rank

    return look


@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize("library", ["nccl", "hccl"])
def test_the_stage_that_has_its_input_and_sends_nothing_is_named(look, library, is_batched):
    def program(own):
        own.transfer("recv", own.rank - 1, "scheduled" if own.rank == 3 else "completed", is_batched)
        if own.rank < 2:
            own.transfer("send", own.rank + 1, "completed", is_batched)
            own.transfer("recv", own.rank + 1, "scheduled", is_batched)

    assert look(library, program) == 2


def test_a_batch_does_not_finish_the_single_transfer_before_it(look):
    def program(own):
        if own.rank != 2:
            own.transfer("recv", 2, "scheduled", is_batched=False)
        own.transfer("send", (own.rank + 1) % 4)

    assert look("nccl", program) == 2


def test_coalesced_collectives_have_the_state_of_the_entry_that_ends_them(look):
    def program(own):
        own.all_reduce("scheduled")
        own.add("all_reduce", "scheduled", 16)
        own.add("allreduce_coalesced", "completed")
        if own.rank != 2:
            own.all_reduce("scheduled")

    assert look("nccl", program) == 2


@pytest.mark.parametrize(("stuck", "named"), [({2}, 2), ({1, 2}, None), ({0, 1, 2, 3}, None)])
def test_only_one_device_that_has_not_begun_what_the_others_have_is_named(look, stuck, named):
    def program(own):
        own.all_reduce("scheduled" if own.rank in stuck else "started")
        own.all_reduce("scheduled")

    assert look("nccl", program) == named


def test_a_device_is_not_blamed_while_it_may_be_waiting_unrecorded_for_a_stuck_host(look):
    def program(own):
        if own.rank != 0:
            own.all_reduce("scheduled" if own.rank == 2 else "started")

    assert look("nccl", program) is None


def test_a_nameless_call_of_another_size_is_named(look):
    assert look("hccl", lambda own: own.all_reduce("scheduled", 4 if own.rank == 2 else 8)) == 2


def test_nameless_calls_whose_sizes_have_differed_before_prove_nothing(look):
    def program(own):
        for state in ("completed", "scheduled"):
            own.all_reduce(state, 4 if own.rank == 2 else 8)

    assert look("hccl", program) is None


def test_a_nameless_call_of_another_size_does_not_hide_an_absent_rank(look):
    def program(own):
        if own.rank != 1:
            own.all_reduce("scheduled", 4 if own.rank == 2 else 8)

    assert look("hccl", program) == 1
