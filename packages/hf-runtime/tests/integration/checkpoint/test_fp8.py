"""Weights that are tensor subclasses with several inner tensors."""

import pytest

from hf_runtime import Checkpointer, CheckpointError

torch = pytest.importorskip("torch")
fp8 = pytest.importorskip("runtime_fp8")
KINDS = pytest.mark.parametrize("kind", [fp8.Flattened, fp8.Cached])


def build(kind, seed, width=64):
    model, loose = fp8.linear(kind, seed, width), fp8.linear(kind, seed + 1).weight
    optimizer = torch.optim.SGD([*model.parameters(), loose], lr=0.1, momentum=0.9, foreach=False)
    return {"model": model, "loose": loose, "optimizer": optimizer}


def weights(state):
    return state["model"].weight, state["loose"]


def train(state):
    for parameter in state["optimizer"].param_groups[0]["params"]:
        parameter.grad = parameter * 0.5 + torch.randn(parameter.shape)
    state["optimizer"].step()
    return [each.plain().tolist() for each in weights(state)]


@KINDS
@pytest.mark.parametrize("keep", [Checkpointer.save, Checkpointer.snapshot])
def test_inner_tensors_are_restored_in_place_and_training_goes_on_exactly(tmp_path, monkeypatch, kind, keep):
    train(state := build(kind, 0))
    keep(Checkpointer(tmp_path), 1, state)
    expected, resumed, copies = train(state), build(kind, 5), []
    before = weights(resumed)
    assert [each.plain().tolist() for each in before] != expected  # which also fills the caches
    with monkeypatch.context() as patch:
        take = kind.take
        patch.setattr(kind, "take", lambda own, other: (copies.append((own, other)), take(own, other)))
        assert Checkpointer(tmp_path).restore(resumed) == 1
    assert [own.codes.data_ptr() == other.codes.data_ptr() for own, other in copies] == [True, True]
    assert list(map(id, weights(resumed))) == list(map(id, before))
    assert train(resumed) == expected


@KINDS
def test_the_ranks_file_does_not_grow_with_the_weight(tmp_path, kind):
    Checkpointer(tmp_path).save(1, {"model": fp8.linear(kind, 0, width=1024)})
    (pickled,) = tmp_path.glob("step-*/rank*")
    assert pickled.stat().st_size < 1024**2 / 20


def test_a_weight_that_was_pickled_whole_still_loads(tmp_path, monkeypatch):
    saved, model = fp8.linear(fp8.Cached, 0), fp8.linear(fp8.Cached, 1)
    with monkeypatch.context() as patch:
        patch.setattr("hf_runtime._checkpoint.state.objects.may_hold_tensors", lambda _: False)
        Checkpointer(tmp_path).save(1, {"model": saved})
    Checkpointer(tmp_path).restore({"model": model})
    assert torch.equal(model.weight.plain(), saved.weight.plain())


def test_another_shape_is_refused_before_anything_changes(tmp_path):
    Checkpointer(tmp_path).save(1, {"model": fp8.linear(fp8.Cached, 0)})
    model = fp8.linear(fp8.Cached, 1, width=32)
    with pytest.raises(CheckpointError, match=r"model.weight has shape \(64, 64\) there and \(32, 32\) here"):
        Checkpointer(tmp_path).restore({"model": model})
    assert torch.equal(model.weight.scale, fp8.linear(fp8.Cached, 1, width=32).weight.scale)


def test_a_trained_weight_that_would_be_left_out_is_refused(tmp_path):
    (state := build(fp8.Cached, 0))["model"].register_state_dict_post_hook(
        lambda _, entries, *__: entries.__delitem__("weight")
    )
    with pytest.raises(
        CheckpointError, match="model trains the quantised weight weight, which no state dict"
    ):
        Checkpointer(tmp_path).save(1, state)


def test_a_step_with_a_weight_that_is_not_finite_is_passed_over(tmp_path):
    state = {"model": fp8.linear(fp8.Flattened, 0)}
    Checkpointer(tmp_path).save(1, state)
    state["model"].weight.codes.view(torch.uint8)[0, 0] = 0x7F  # NaN
    Checkpointer(tmp_path).save(2, state)
    assert Checkpointer(tmp_path).restore(state) == 1
