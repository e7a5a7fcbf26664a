"""Dicts with attributes, objects with tensors and models inside, and placeholders that share memory."""

import collections
import dataclasses
import gc
import random
import sys
import types
import weakref

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import Sums, Tracker, by_name, nn, refusal, torch
from runtime_snapshot_jobs import processes_of

numpy = pytest.importorskip("numpy")


@pytest.fixture(params=["save", "snapshot"])
def round_trip(request, place, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    checkpointer = Checkpointer(place)

    def run(saved, live, **options):
        getattr(checkpointer, request.param)(1, saved)
        assert checkpointer.restore(live, **options) == 1
        return live

    yield run
    for keeper in processes_of(tmp_path):  # each would stay for as long as pytest does, and then save
        keeper.kill()


class Slotted(dict):
    __slots__ = ("count",)
    __init__ = Sums.__init__


class Ordered(collections.OrderedDict):
    __init__ = Sums.__init__


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("kind", [Sums, Slotted, Ordered, Tracker])
def test_a_dict_keeps_its_attributes(round_trip, kind, partial):
    saved, live = kind(7), kind()
    saved["loss"], live["loss"] = torch.tensor(14.0), None
    round_trip({"x": [saved]}, {"x": [live]}, partial=partial)
    assert (dict(live), live.count) == ({"loss": 14.0}, 7)


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_dicts_around_a_model_keep_their_attributes(round_trip):
    saved, live = (
        {"sums": Sums(count), "mirror": Mirror(step=count, model=nn.Linear(2, 2))} for count in (7, 0)
    )
    saved["sums"]["model"], live["sums"]["model"] = nn.Linear(2, 2), nn.Linear(2, 2)
    sums, mirror = live.values()
    round_trip(saved, live)
    assert (sums.count, mirror.step) == (7, 7)
    assert torch.equal(sums["model"].weight, saved["sums"]["model"].weight)
    assert torch.equal(mirror.model.weight, saved["mirror"].model.weight)


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    data: torch.Tensor


Pair = collections.namedtuple("Pair", "data")


def in_attribute(view):
    holder = Sums()
    holder.data = view
    return holder


@pytest.mark.parametrize(
    "hold", [Shard, Pair, in_attribute, lambda view: types.SimpleNamespace(data=view, empty=view[:0])]
)
def test_views_in_objects_take_only_their_own_bytes(place, hold):
    flat, state = torch.randn(2**16), {}
    Checkpointer(place).save(1, {"shards": [hold(view) for view in flat.chunk(16)]})
    assert sum(path.stat().st_size for path in place.rglob("*")) < 1.5 * flat.nbytes
    Checkpointer(place).restore(state)
    assert torch.equal(torch.cat([each.data for each in state["shards"]]), flat)


def test_views_in_objects_fill_the_buffer_that_they_are_of(round_trip):
    first, second = torch.randn(64), torch.zeros(64)
    round_trip(
        *({"x": types.SimpleNamespace(shards=[*map(Shard, each.chunk(64))])} for each in (first, second))
    )
    assert torch.equal(second, first)


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scale: nn.Parameter
    generator: torch.Generator
    step: int


def training(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    own = (nn.Parameter(torch.randn(1)), torch.Generator().manual_seed(seed), seed)
    built = Training(model, torch.optim.Adam(model.parameters()), *own)
    for _ in range(seed):
        model(torch.randn(4, 3)).square().sum().backward()
        built.optimizer.step()
    return built


def look(each):
    rest = (each.model[1].running_mean, each.scale, each.generator.get_state().tolist(), each.step)
    return by_name(each.model, each.optimizer), repr(rest)


def test_an_object_around_a_model_is_restored_in_place_or_made_anew(round_trip, caplog):
    saved, live = training(2), training(0)
    held = dataclasses.replace(live, step=2)  # the program's own references
    state = round_trip({"x": saved, "best": saved}, {"x": live, "best": None})
    assert [look(each) for each in (live, held, state["best"])] == [look(saved)] * 3
    assert (state["x"] is live, caplog.text) == (True, "")


def test_an_object_that_began_with_the_live_model_gets_its_own(round_trip):
    model, best, live = (nn.Linear(2, 2) for _ in range(3))
    holder = types.SimpleNamespace(model=live)
    round_trip({"best": types.SimpleNamespace(model=best), "model": model}, {"best": holder, "model": live})
    assert (live.weight.tolist(), holder.model.weight.tolist()) == (
        model.weight.tolist(),
        best.weight.tolist(),
    )


def test_a_class_that_is_gone_is_refused_before_anything_changes(place, monkeypatch):
    Checkpointer(place).save(1, {"x": Shard(torch.ones(2)), "y": torch.ones(2)})
    monkeypatch.delattr(sys.modules[__name__], "Shard")
    state = {"y": torch.zeros(2)}
    assert "Shard whose class" in refusal(Checkpointer(place).restore, state)
    assert state["y"].tolist() == [0, 0]
    assert Checkpointer(place).restore(state, partial=True) == 1


def random_views(plan, buffer):
    views = {}
    for name in "abcd":
        start, size, step = plan.randrange(12), plan.randint(1, 6), plan.choice([1, 1, 2])
        view = buffer[start : start + size * step : step]
        views[name] = plan.choice(
            [view, view, view.numpy(), view.view(torch.int32), view.unfold(0, min(2, size), 1)]
        )
    return views


@pytest.mark.parametrize("seed", range(40))
def test_placeholders_that_overlap_get_their_own_values_and_views_stay_views(round_trip, seed):
    def build(buffer):
        model = nn.Linear(2, 2, bias=False)
        model.weight.data = buffer[4:8].view(2, 2)
        return {**random_views(random.Random(seed), buffer), "model": model}

    def values(state):
        return [each.tolist() for each in (*(state[name] for name in "abcd"), state["model"].weight)]

    saved, live = build(torch.rand(24)), build(torch.zeros(24))
    placeholders = dict(live)
    for name in "abcd"[: seed % 4]:  # these have gone their own ways
        saved[name] = saved[name] + 1
    assert values(round_trip(saved, live)) == values(saved)
    if seed % 4 == 0:
        assert all(live[name] is each for name, each in placeholders.items() if getattr(each, "ndim", 1) == 1)


class Average:
    def __init__(self, model, tell=lambda shadow: shadow):
        self.shadow, self.tell = model.weight.detach().flatten(), tell

    def state_dict(self):
        return {"shadow": self.tell(self.shadow)}

    def load_state_dict(self, saved):
        self.shadow.copy_(saved["shadow"])


def test_a_buffer_or_an_average_that_began_as_a_view_of_a_weight_leaves_it_alone(round_trip, place):
    def build(*tell):
        model = nn.Linear(2, 2)
        model.register_buffer("first_row", model.weight.detach()[0])
        return {"average": Average(model, *tell), "model": model}

    saved = build()
    saved["average"].shadow, saved["model"].first_row = torch.ones(4), torch.zeros(2)
    live = round_trip(saved, build())
    assert repr(live["model"].state_dict()) == repr(saved["model"].state_dict())
    assert live["average"].shadow.tolist() == [1] * 4
    assert "has overwritten that one" in refusal(Checkpointer(place).restore, build(torch.Tensor.detach))


def test_nothing_of_ours_keeps_the_state_alive(round_trip):
    gc.disable()
    try:
        state = {**vars(training(1)), "loader": torch.utils.data.DataLoader([1])}
        references = [weakref.ref(state[key]) for key in ("model", "loader")]
        round_trip(state, state)
        del state
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def calls_in(work):
    """Python's and C's, which unlike a time do not depend on the machine's load."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_the_work_of_a_round_trip_grows_in_step_with_the_tensors(round_trip):
    def calls(layers):
        def build():
            model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
            optimizer = torch.optim.Adam(model.parameters())
            for each in model.parameters():
                each.grad = torch.randn(2)
            optimizer.step()
            flat = torch.randn(2 * layers)
            return {
                "model": model,
                "optimizer": optimizer,
                "flat": flat,
                "views": dict(enumerate(flat.split(2))),
            }

        saved, live = build(), build()
        return calls_in(lambda: round_trip(saved, live))

    calls(1)
    small, medium, large = calls(10), calls(40), calls(130)
    assert (large - medium) / 90 < 1.03 * (medium - small) / 30
