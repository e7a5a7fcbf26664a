"""A resumed loader goes on with the next sample, and leaves the random streams as they would have been."""

import itertools
import multiprocessing
import pickle
import random
import types

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import nn, refusal, torch
from runtime_harness import on_ranks

stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:.*multi-threaded")
Sampler, FORK = torch.utils.data.DistributedSampler, multiprocessing.get_context("fork")
SAMPLES = list(range(24))
WORKERS = {"num_workers": 2, "multiprocessing_context": FORK}
Plain, Stateful = torch.utils.data.DataLoader, stateful.StatefulDataLoader


class OwnOrder(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(24).tolist())


class Counting(torch.utils.data.Sampler):
    def __init__(self):
        self.epoch, self.generator = 0, random.Random()

    def __iter__(self):
        self.epoch += 1
        if self.epoch == 1:
            self.generator.seed(5)
        order = self.generator.sample(SAMPLES, 24)
        return iter(order[self.epoch :] + order[: self.epoch])


class DrawnStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.randperm(24).tolist()


def drawing():
    return torch.utils.data.RandomSampler(SAMPLES)


LOADERS = {
    "in order": lambda: Stateful(SAMPLES, 8),
    "shuffled": lambda: Stateful(SAMPLES, 8, shuffle=True),
    "own generator": lambda: Stateful(SAMPLES, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "distributed": lambda: Stateful(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0)),
    "stateful sampler": lambda: Stateful(
        SAMPLES, 8, sampler=stateful.sampler.StatefulDistributedSampler(SAMPLES, 1, 0)
    ),
    "workers": lambda: Stateful(SAMPLES, 8, shuffle=True, **WORKERS),
    "torch's shuffle": lambda: Stateful(SAMPLES, 8, sampler=drawing()),
    "torch's batches": lambda: Stateful(
        SAMPLES, batch_sampler=torch.utils.data.BatchSampler(drawing(), 8, False)
    ),
    "weighted": lambda: Stateful(SAMPLES, 8, sampler=torch.utils.data.WeightedRandomSampler([1] * 24, 24)),
    "own sampler": lambda: Stateful(SAMPLES, 8, sampler=OwnOrder()),
    "own epochs": lambda: Stateful(SAMPLES, 8, sampler=Counting()),
    "drawn stream": lambda: Stateful(DrawnStream(), 8),
    "plain": lambda: Plain(SAMPLES, 8, shuffle=True),
    "plain, own generator": lambda: Plain(
        SAMPLES, 8, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "plain, distributed": lambda: Plain(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0)),
    "plain, persistent": lambda: Plain(
        SAMPLES,
        8,
        shuffle=True,
        persistent_workers=True,
        prefetch_factor=1,
        num_workers=1,
        multiprocessing_context=FORK,
    ),
}


def run(folder, build, stop_at):
    """Three epochs. It can stop before the first, after any batch, and between two epochs."""
    torch.manual_seed(0)
    loader = build()
    state, checkpointer = {"loader": loader, "epoch": 0, "seen": []}, Checkpointer(folder)
    is_resumed = checkpointer.restore(state) is not None
    places = itertools.count()

    def stops():
        if not is_resumed and next(places) == stop_at:
            checkpointer.save(1, state)
            return True
        return False

    while state["epoch"] < 3 and not stops():
        if isinstance(loader.sampler, Sampler):
            loader.sampler.set_epoch(state["epoch"])
        elif hasattr(loader.dataset, "set_epoch") and loader.num_workers:  # the other streams go without
            loader.dataset.set_epoch(state["epoch"])
        for batch in loader:
            state["seen"].append(nn.functional.dropout(batch + 1.0).tolist() + batch.tolist())
            if stops():
                return None
        state["epoch"] += 1
    return state["seen"]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_with_dropout_is_the_uninterrupted_one(tmp_path, kind, caplog):
    expected = run(tmp_path / "whole", LOADERS[kind], None)
    for stop_at in (1, 4, 6) if LOADERS[kind]().num_workers else range(7):  # workers are slow to start
        run(tmp_path / str(stop_at), LOADERS[kind], stop_at)
        assert (tmp_path / str(stop_at)).exists()
        assert run(tmp_path / str(stop_at), LOADERS[kind], None) == expected, stop_at
    assert caplog.text == ""


@pytest.mark.parametrize("kind", ["plain", "shuffled", "workers", "drawn stream"])
def test_a_cycle_goes_round_the_whole_epoch_through_any_number_of_resumes(tmp_path, kind):
    torch.manual_seed(0)
    expected, seen = [each.tolist() for each in itertools.islice(itertools.cycle(LOADERS[kind]()), 17)], []
    for attempt, batches in enumerate([2, 0, 2, 2, 7, 4]):
        torch.manual_seed(attempt)
        state = {"loader": LOADERS[kind]()}
        Checkpointer(tmp_path).restore(state)
        cycle = itertools.cycle(state["loader"])
        seen += [next(cycle).tolist() for _ in range(batches)]
        Checkpointer(tmp_path).save(attempt, state)
    assert seen == expected
    Checkpointer(tmp_path).restore(state := {"loader": LOADERS[kind]()})
    assert [each.tolist() for each in state["loader"]] == expected[2:3]  # without a cycle, the epoch ends


@pytest.mark.parametrize("first", [0, 1])
def test_a_loop_that_begins_again_with_epochs_that_are_done_is_named(tmp_path, caplog, first):
    def train(first):
        Checkpointer(tmp_path).restore(state := {"loader": Plain(SAMPLES, 8)})
        for epoch in range(first, 2):
            for _ in state["loader"]:
                Checkpointer(tmp_path).save(epoch, state)

    train(0)
    train(first)
    assert ("(train: for epoch) begins again" in caplog.text) == (first == 0)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(SAMPLES[worker.id :: worker.num_workers] if worker else SAMPLES)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "multiprocessing_context": FORK}])
def test_a_stream_without_state_resumes_more_than_once(tmp_path, options):
    seen = []
    for attempt, batches in enumerate([3, 2, 0, 3, None]):
        state = {"loader": stateful.StatefulDataLoader(Stream(), 2, **options)}
        Checkpointer(tmp_path).restore(state)
        seen += [sample for batch in itertools.islice(state["loader"], batches) for sample in batch.tolist()]
        Checkpointer(tmp_path).save(attempt, state)
    assert sorted(seen) == SAMPLES


def read(rank, folder, ranks, batches):
    found = {}
    for kind, workers in [(Sampler, 0), (stateful.sampler.StatefulDistributedSampler, 0), (Sampler, 2)]:
        sampler = kind(range(96), ranks, rank % ranks)
        context = {"multiprocessing_context": FORK} if workers else {}
        loader = stateful.StatefulDataLoader(
            range(96), 12 // ranks, sampler=sampler, num_workers=workers, **context
        )
        name = f"{kind.__name__}-{workers}"
        checkpointer = Checkpointer(folder / name)
        if (done := checkpointer.restore({"loader": loader})) is None:
            sampler.set_epoch(5)
        found[name] = [each for batch in itertools.islice(loader, batches) for each in batch.tolist()]
        checkpointer.save((done or 0) + 1, {"loader": loader})
    return found


def test_on_other_ranks_every_sample_of_the_epoch_is_read_once(tmp_path):
    # The third attempt has as many ranks as the second, but pairs of them share their data.
    attempts = [(2, 2, 3), (4, 4, 1), (4, 2, 2), (3, 3, None)]
    found = [
        each
        for size, ranks, batches in attempts
        for each in on_ranks(size, read, tmp_path, ranks, batches)[:ranks]
    ]
    for name in found[0]:
        assert sorted(sample for each in found for sample in each[name]) == list(range(96)), name


class Batches:
    def __iter__(self):
        return iter(())

    def state_dict(self):
        return {"read": 3}

    def load_state_dict(self, saved):
        pass


class Cursor:
    state_dict, load_state_dict = Batches.state_dict, Batches.load_state_dict


def loaders(rank, ranks):
    by_hand = stateful.StatefulDataLoader(SAMPLES[rank::ranks], 2)
    dealt = stateful.StatefulDataLoader(SAMPLES, 2, sampler=Sampler(SAMPLES, ranks, rank))
    return {"own": Batches(), "by hand": by_hand, "dealt": dealt, "cursor": Cursor()}


def save_loaders(rank, folder):
    state = loaders(rank, 2)
    next(iter(state["by hand"])), next(iter(state["dealt"]))
    Checkpointer(folder).save(1, state)


def ids(batches, count=None):
    return [sample for batch in itertools.islice(batches, count) for sample in batch.tolist()]


def test_a_position_that_cannot_be_carried_over_says_which_samples_are_read_again(tmp_path, caplog):
    on_ranks(2, save_loaders, tmp_path)
    by_rank = [loaders(rank, 3) for rank in range(3)]
    for state in by_rank:
        assert Checkpointer(tmp_path).restore(state) == 1
    read_before = [each for rank in range(2) for each in ids(loaders(rank, 2)["dealt"], 1)]
    read_after = [each for state in by_rank for each in ids(state["dealt"])]
    assert sorted(read_before + read_after) == sorted([*SAMPLES, read_before[-1]])
    assert "dealt had read 4 samples of its epoch" in caplog.text
    assert "The last 1 of them are read a second time" in caplog.text
    assert ids(by_rank[0]["by hand"]) == SAMPLES[::3]
    assert "the samples of its first 1 batches are read a second time" in caplog.text
    assert "own is given the position that each of 2 ranks had" in caplog.text
    assert "cursor is restored as it was on 2 ranks" in caplog.text


def begun(folder, loader, batches):
    """A job that saves after some batches. Returns their samples."""
    checkpointer = Checkpointer(folder)
    checkpointer.restore({"loader": loader})
    read = ids(loader, batches)
    checkpointer.save(1, {"loader": loader})
    return read


def resumed(folder, loader):
    assert Checkpointer(folder).restore({"loader": loader}) == 1
    return loader


@pytest.mark.parametrize("kind", [Plain, Stateful])
@pytest.mark.parametrize(("before", "after"), [({}, WORKERS), (WORKERS, {}), ({}, {"batch_size": 3})])
def test_other_workers_or_batches_go_on_with_the_next_sample(tmp_path, caplog, kind, before, after):
    def build(options):
        return kind(SAMPLES, sampler=Sampler(SAMPLES, 1, 0), **{"batch_size": 2, **options})

    read = begun(tmp_path, build(before), 6)
    assert (read + ids(resumed(tmp_path, build(after))), caplog.text) == (ids(build({})), "")


def test_a_plain_loader_skips_to_its_place_without_reading_the_samples(tmp_path):
    class Noted(list):
        def __getitem__(self, index):
            reads.append(index)
            return index

    reads = []
    before = begun(tmp_path, Plain(Noted(SAMPLES), 2, shuffle=True), 9)
    after = ids(resumed(tmp_path, Plain(Noted(SAMPLES), 2, shuffle=True)))
    assert reads == before + after
    assert sorted(reads) == SAMPLES


def test_a_plain_loader_with_workers_resumes_more_than_once(tmp_path):
    seen = []
    for attempt, batches in enumerate([1, 6, 0, 2, None]):
        state = {"loader": Plain(SAMPLES, 2, shuffle=True, **WORKERS)}
        Checkpointer(tmp_path).restore(state)
        seen += ids(state["loader"], batches)
        Checkpointer(tmp_path).save(attempt, state)
    assert sorted(seen) == SAMPLES


def test_a_plain_loader_that_is_done_with_its_epoch_begins_the_next(tmp_path):
    begun(tmp_path / "left", Plain(SAMPLES, 8), 3)
    assert ids(resumed(tmp_path / "left", Plain(SAMPLES, 8))) == SAMPLES
    begun(tmp_path / "set", Plain(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0)), 2)
    loader = resumed(tmp_path / "set", Plain(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0)))
    loader.sampler.set_epoch(1)
    assert ids(loader) == list(loader.sampler)


class Forgetful(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(SAMPLES, 24))


def test_an_order_that_cannot_be_found_again_is_named_and_never_refused(tmp_path, caplog):
    begun(tmp_path / "own", Stateful(SAMPLES, 8, sampler=Forgetful()), 1)
    assert caplog.text == ""
    assert len(ids(resumed(tmp_path / "own", Stateful(SAMPLES, 8, sampler=Forgetful())))) == 16
    assert "the Forgetful of loader has another order" in caplog.text
    for loader, told in [
        (Stateful(SAMPLES, 8, sampler=drawing()), "may have another order"),
        (Plain(SAMPLES), "no epoch"),
    ]:
        next(iter(loader))
        Checkpointer(tmp_path / told).save(1, {"loader": loader})
        assert told in caplog.text
    begun(tmp_path / "seed", Stateful(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0)), 1)
    resumed(tmp_path / "seed", Stateful(SAMPLES, 8, sampler=Sampler(SAMPLES, 1, 0, seed=1)))
    assert "may skip or repeat samples" in caplog.text


def test_a_loader_that_the_checkpoint_lacks_begins_its_epoch_again(tmp_path, caplog):
    Checkpointer(tmp_path).save(1, {"step": 1})
    state = {"plain": Plain(SAMPLES, 8), "data": {"stateful": Stateful(SAMPLES, 8)}, "own": Batches()}
    assert Checkpointer(tmp_path).restore(state) == 1
    assert ids(state["plain"]) == ids(state["data"]["stateful"]) == SAMPLES
    assert caplog.text.count("was saved without a position. It begins its epoch again") == 3


class ByRank(Stateful):
    """As torchtitan's, it wraps its state, and passes over any other."""

    def state_dict(self):
        return {"rank 0": pickle.dumps(super().state_dict())}

    def load_state_dict(self, saved):
        if "rank 0" in saved:
            super().load_state_dict(pickle.loads(saved["rank 0"]))


def test_a_subclass_keeps_its_place_through_a_save_before_its_first_batch(tmp_path):
    read = begun(tmp_path, ByRank(SAMPLES, 8), 1)
    Checkpointer(tmp_path).save(2, {"loader": resumed(tmp_path, ByRank(SAMPLES, 8))})
    Checkpointer(tmp_path).restore({"loader": (loader := ByRank(SAMPLES, 8))})
    assert read + ids(loader) == SAMPLES


def test_an_iterator_that_outlives_a_rollback_is_named_and_followed(tmp_path, caplog):
    checkpointer, state = Checkpointer(tmp_path), {"loader": Plain(SAMPLES, 2)}
    checkpointer.restore(state)
    batches = iter(state["loader"])
    for step in (1, 2):
        ids(batches, 2)
        checkpointer.save(step, state)
        ids(batches, 1)
        checkpointer.restore(state)
    assert caplog.text.count("from before the restore goes on with its batch 3") == 1
    assert ids(state["loader"]) == SAMPLES[10:]


def test_batches_out_of_order_are_refused_only_at_a_fresh_start(tmp_path, caplog):
    pytest.importorskip("torch", minversion="2.6")
    state = {"loader": Plain(SAMPLES, in_order=False, **WORKERS)}
    assert "Turn in_order on" in refusal(Checkpointer(tmp_path).restore, state)
    Checkpointer(tmp_path).save(1, state)
    assert (Checkpointer(tmp_path).restore(state), "Turn in_order on" in caplog.text) == (1, True)


def test_a_loader_inside_a_pickled_object_is_refused_only_at_a_fresh_start(tmp_path, caplog):
    state = {"data": types.SimpleNamespace(loader=Plain(SAMPLES))}
    assert "Put the loader in a dict" in refusal(Checkpointer(tmp_path).restore, state)
    Checkpointer(tmp_path).save(1, state)
    assert (Checkpointer(tmp_path).restore(state), "loses its position" in caplog.text) == (1, True)


def test_a_watched_loader_can_be_pickled_and_its_workers_end_with_their_iterator(tmp_path):
    loader = Plain(SAMPLES, 8)
    Checkpointer(tmp_path).restore({"one": loader, "other": (other := Plain(SAMPLES, **WORKERS))})
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == SAMPLES
    iterator = iter(other)
    workers = iterator._workers
    next(iterator)
    del iterator
    assert not any(each.is_alive() for each in workers)


# Streams of `datasets`


def stream(shuffle=True, seed=1, maps=False):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"i": list(range(60))}).to_iterable_dataset(num_shards=4)
    if maps:  # which leaves Arrow's tables for Python's rows
        rows = rows.map(lambda row: row).filter(lambda row: row["i"] % 7)
    return rows.shuffle(seed=seed, buffer_size=16) if shuffle else rows


def collate(rows):
    return torch.tensor([row["i"] for row in rows])


class Packing(torch.utils.data.IterableDataset):
    """A data set of the user's around a stream, as torchtitan's."""

    def __init__(self):
        self.rows, self.epochs = stream(), 0

    def __iter__(self):
        self.rows.set_epoch(self.epochs)
        yield from self.rows
        self.epochs += 1

    def state_dict(self):
        return {"rows": self.rows.state_dict(), "epochs": self.epochs}

    def load_state_dict(self, saved):
        self.rows.load_state_dict(saved["rows"])
        self.epochs = saved["epochs"]


STREAMS = {
    "shuffled": lambda: Stateful(stream(), 20, collate_fn=collate),
    "rows": lambda: Stateful(stream(maps=True), 20, collate_fn=collate),
    "workers": lambda: Stateful(stream(), 15, collate_fn=collate, **WORKERS),
    "plain": lambda: Plain(stream(), 20, collate_fn=collate),
    "wrapped": lambda: Stateful(Packing(), 20, collate_fn=collate),
    "in order": lambda: Stateful(stream(shuffle=False), 20, collate_fn=collate),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_goes_on_with_the_samples_of_the_uninterrupted_run(tmp_path, kind, caplog):
    expected = run(tmp_path / "whole", STREAMS[kind], None)
    for stop_at in (1, 3, 4, 6):
        run(tmp_path / str(stop_at), STREAMS[kind], stop_at)
        assert run(tmp_path / str(stop_at), STREAMS[kind], None) == expected, stop_at
    assert [each.message for each in caplog.records if each.name == "hf_runtime"] == []


def test_a_shuffled_stream_that_is_first_seen_within_its_epoch_loses_no_sample(tmp_path):
    whole, first, second = (Stateful(stream(), 4, collate_fn=collate) for _ in range(3))
    for loader in (whole, first):
        loader.dataset.set_epoch(2)
    read = ids(first, 6)
    Checkpointer(tmp_path).save(1, {"loader": first})
    assert read + ids(resumed(tmp_path, second)) == ids(whole)


@pytest.mark.parametrize(
    ("build", "message"),
    [(lambda: Stateful(stream(seed=None)), "without a seed"), (stream, "samples in its buffer")],
)
def test_a_stream_that_could_not_resume_is_refused_only_at_a_fresh_start(tmp_path, caplog, build, message):
    assert message in refusal(Checkpointer(tmp_path).restore, {"data": build()})
    Checkpointer(tmp_path).save(1, {"data": build()})
    assert (Checkpointer(tmp_path).restore({"data": build()}), message in caplog.text) == (1, True)
