"""Objects and loaders, as each version of the format has stored them."""

import itertools
import types
from pathlib import Path

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import Tracker, nn, torch

SAMPLES = Path(__file__).parents[5] / "tests/samples"
pytestmark = [
    pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the repository's samples"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
]


def restore_version_2(state):
    assert Checkpointer(SAMPLES / "checkpoint-2-objects").restore(state, partial=True) == 1


def shuffled(kind, seed):
    return kind(range(8), 2, shuffle=True, generator=torch.Generator().manual_seed(seed))


def listed(loader):
    return [batch.tolist() for batch in loader]


def test_what_version_2_pickled_whole_is_restored_in_place(caplog):
    model, tracker, Plain = nn.Linear(2, 1, bias=False), Tracker(), torch.utils.data.DataLoader
    holder, plain = types.SimpleNamespace(model=model, step=0), shuffled(Plain, 0)
    restore_version_2({"object": holder, "tracker": tracker, "plain": plain})
    assert (model.weight.tolist(), holder.step, tracker, tracker.count) == ([[1.5, -2]], 5, {"loss": 14}, 7)
    assert listed(plain) == listed(shuffled(Plain, 3))
    assert "plain was saved without a position" in caplog.text


def test_the_loaders_of_version_2_go_on_with_the_next_sample():
    datasets = pytest.importorskip("datasets")
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    rows = datasets.Dataset.from_dict({"i": list(range(60))}).to_iterable_dataset(num_shards=4)
    whole, stream = (kind(rows.shuffle(seed=1, buffer_size=16), 4) for _ in range(2))
    whole.dataset.set_epoch(2)
    restore_version_2({"stream": stream, "shuffled": (loader := shuffled(kind, 0))})
    assert listed(each["i"] for each in stream) == listed(
        each["i"] for each in itertools.islice(whole, 6, None)
    )
    assert listed(loader) == listed(shuffled(kind, 3))[1:]


def test_version_3_holds_what_state_dicts_leave_out_a_view_in_an_object_and_a_plain_loader():
    temperature, master = nn.Parameter(torch.tensor(0.0)), torch.zeros(2)
    loader, inner = torch.utils.data.DataLoader(range(8), 2, shuffle=True), torch.optim.SGD([master])
    wrapper = types.SimpleNamespace(inner=inner, state_dict=dict, load_state_dict=len)
    state = {"other": torch.optim.SGD([temperature]), "wrapper": wrapper, "best": None, "loader": loader}
    assert Checkpointer(SAMPLES / "checkpoint-3").restore(state, partial=True) == 3
    assert (temperature.item(), state["best"].scores.tolist()) == (0.5, [2, 3])
    assert (master.tolist(), inner.state[master]["momentum_buffer"].tolist()) == ([0.75, 1.5], [0.25, 0.5])
    rest = listed(loader)
    torch.manual_seed(11)  # as when its epoch began
    assert rest == listed(loader)[1:]
