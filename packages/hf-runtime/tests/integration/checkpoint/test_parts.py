"""Each kind of object resumes exactly, or is refused at the first save."""

import importlib.util
import os
import pickle
import sys
import types
from collections import UserDict, deque

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import by_name, mesh_of, needs_fsdp_on_cpu, nn, refusal, torch, warnings_logged
from runtime_harness import on_ranks

numpy = pytest.importorskip("numpy")


def two_layers(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "ab"})


def step(model, optimizer):
    (model["a"].weight.sum() + 100 * model["b"].weight.sum()).backward()
    optimizer.step()


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"inner": self.model.state_dict()}

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved["inner"], strict=False)


@pytest.mark.parametrize(
    "hold",
    [
        lambda model: model,
        Wrapper,
        nn.Module.state_dict,
        lambda model: list(model.parameters()),
        torch.compile,
    ],
    ids=["module", "wrapper", "state dict", "parameters", "compiled"],
)
def test_optimizer_state_follows_its_parameter_whatever_holds_the_model(tmp_path, hold, caplog):
    model, other = two_layers(), two_layers(1)
    optimizer = torch.optim.AdamW([model[name].weight for name in "ab"])
    reordered = torch.optim.AdamW([other[name].weight for name in "ba"])
    step(model, optimizer)
    Checkpointer(tmp_path).save(1, {"optimizer": optimizer, "model": hold(model)})
    Checkpointer(tmp_path).restore({"optimizer": reordered, "model": hold(other)})
    assert (by_name(other, reordered), caplog.text) == (by_name(model, optimizer), "")


def test_parameters_without_names_are_matched_by_position_with_a_warning(tmp_path, caplog):
    model = two_layers()
    optimizer, fresh = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    step(model, optimizer)
    Checkpointer(tmp_path).save(1, {"optimizer": optimizer})
    Checkpointer(tmp_path).restore({"optimizer": fresh})
    assert by_name(model, fresh) == by_name(model, optimizer)
    assert "matched by position" in caplog.text


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["b", "a"], "groups in another order"),
        (["ab"], "different options"),
        (["a"], "had 2 parameter groups"),
    ],
)
def test_an_optimizer_of_other_groups_is_refused(tmp_path, groups, message):
    def build(groups):
        model = two_layers()
        listed = [{"params": [model[name].weight for name in names], "lr": ord(names[0])} for names in groups]
        optimizer = torch.optim.SGD(listed)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        }

    Checkpointer(tmp_path).save(1, build(["a", "b"]))
    assert message in refusal(Checkpointer(tmp_path).restore, build(groups))


def test_fp32_moments_of_bf16_weights_are_not_rounded(tmp_path):
    def build():
        model = nn.Linear(3, 3, bias=False).bfloat16()
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    state, other, saved = (
        build(),
        build(),
        {"master": torch.randn(3, 3), "count": torch.tensor(70_001), "mode": "x"},
    )
    state["optimizer"].state[state["model"].weight] = saved
    Checkpointer(tmp_path).save(1, state)
    Checkpointer(tmp_path).restore(other)
    loaded = other["optimizer"].state[other["model"].weight]
    assert (loaded["master"].tolist(), loaded["count"].item(), loaded["mode"]) == (
        saved["master"].tolist(),
        70_001,
        "x",
    )


class Fp8Linear(nn.Linear):
    """Its extra state behaves as Transformer Engine's: empty at first, then bytes of any length."""

    history, empty = (), torch.empty(0, dtype=torch.uint8)

    def get_extra_state(self):
        data = bytearray(pickle.dumps(self.history))
        return torch.frombuffer(data, dtype=torch.uint8) if self.history else self.empty

    def set_extra_state(self, saved):
        self.history = pickle.loads(saved.numpy().tobytes()) if saved is not None and saved.numel() else ()


def extra_states(rank, folder):
    found = []
    for empty in (Fp8Linear.empty, None):
        Fp8Linear.empty = empty
        for saved, live in [((1.5,) * (rank + 1), ()), ((), (2.5,)), ((3.5,), (1.0, 2.0))]:
            first, second = (nn.parallel.DistributedDataParallel(Fp8Linear(2, 2)) for _ in range(2))
            first.module.history, second.module.history = saved, live
            Checkpointer(folder).save(1, {"model": first})
            Checkpointer(folder).restore({"model": second})
            found.append(second.module.history)
    return found


def test_extra_state_may_change_its_length(tmp_path):
    assert on_ranks(2, extra_states, tmp_path) == [[(1.5,), (), (3.5,)] * 2, [(1.5, 1.5), (), (3.5,)] * 2]


def test_lazy_modules_observers_and_modules_without_parameters_are_restored(tmp_path):
    def build():
        return {
            "lazy": nn.LazyLinear(2),
            "none": nn.ReLU(),
            "observer": torch.ao.quantization.PerChannelMinMaxObserver(),
        }

    state, other = build(), build()
    state["observer"](state["lazy"](torch.randn(3, 5)))
    Checkpointer(tmp_path).save(1, state)
    Checkpointer(tmp_path).restore(other)
    assert torch.equal(other["lazy"].weight, state["lazy"].weight)
    assert torch.equal(other["observer"].max_val, state["observer"].max_val)


def test_odd_tensors_come_back_as_they_were(tmp_path):
    base = torch.arange(12.0).reshape(3, 4)
    saved = {
        "transposed": base.T,
        "column": base[:, 1],
        "conjugate": torch.complex(base, base).conj(),
        "float8": base.to(torch.float8_e4m3fn),
        "bool": base > 4,
        "sparse": base.to_sparse(),
        "negative zero": -torch.zeros(3),
        "zero": torch.zeros(3),
        "score": torch.tensor(0.75),
    }
    Checkpointer(tmp_path).save(1, saved)
    shared = torch.ones(3)
    state = {
        "negative zero": shared,
        "zero": shared,
        "score": torch.tensor(0),
        "column": torch.ones(1).expand(3),
    }
    Checkpointer(tmp_path).restore(state)
    assert {key: repr(value) for key, value in state.items()} == {
        key: repr(value) for key, value in saved.items()
    }


def test_weights_that_were_untied_are_not_loaded_into_one_tensor(tmp_path):
    Checkpointer(tmp_path).save(1, {"model": two_layers()})
    tied = two_layers()
    tied["b"].weight = tied["a"].weight
    assert "are tied here, but differ there" in refusal(Checkpointer(tmp_path).restore, {"model": tied})


def test_a_model_on_the_meta_device_is_refused_and_another_dtype_is_named(tmp_path, caplog):
    Checkpointer(tmp_path).save(1, {"model": two_layers()})
    assert "meta device" in refusal(Checkpointer(tmp_path).restore, {"model": two_layers().to("meta")})
    Checkpointer(tmp_path).restore({"model": two_layers().bfloat16()})
    assert "saved as torch.float32 and is converted to torch.bfloat16" in caplog.text


def test_a_wrapper_around_other_layers_is_refused(tmp_path):
    Checkpointer(tmp_path).save(1, {"model": Wrapper(two_layers())})
    other = Wrapper(nn.ModuleDict({"c": nn.Linear(4, 4, bias=False)}))
    assert "saved without a inner.c.weight" in refusal(Checkpointer(tmp_path).restore, {"model": other})


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (lambda: [two_layers()], lambda: [two_layers(), two_layers()], "in more items of x here than there"),
        (lambda: nn.Parameter(torch.ones(2)), lambda: nn.Parameter(torch.ones(3)), "x has shape (2,) there"),
        (lambda: {"a": 1}, lambda: {"b": [nn.Parameter(torch.ones(3))]}, "but not [0]"),
    ],
)
def test_weights_that_the_checkpoint_lacks_are_refused(tmp_path, saved, live, message):
    Checkpointer(tmp_path).save(1, {"x": saved()})
    assert message in refusal(Checkpointer(tmp_path).restore, {"x": live()})


def test_placeholders_that_are_one_object_get_their_own_values(tmp_path):
    def build():
        model, zeros = two_layers(), torch.zeros(2)
        model.register_buffer("low", zeros)
        model.register_buffer("high", zeros)
        lists, arrays = dict.fromkeys("ab", []), [zeros.numpy().copy()] * 2  # noqa: RUF024
        return {"best": model.state_dict(), "model": model, "lists": lists, "arrays": arrays}

    state, other = build(), build()
    state["model"].low, state["model"].high = torch.ones(2), torch.full((2,), 2.0)
    state["best"]["a.weight"] = torch.eye(4)
    state |= {"lists": {"a": [1, 2], "b": [9]}, "arrays": [state["arrays"][0] + 1, state["arrays"][0] + 2]}
    Checkpointer(tmp_path).save(1, state)
    Checkpointer(tmp_path).restore(other)
    assert repr((other, other["model"].state_dict())) == repr((state, state["model"].state_dict()))


class Clearing:
    def __init__(self, value):
        self.total = torch.full((2,), value)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total.zero_().add_(saved["total"])


def test_objects_that_the_program_holds_are_filled(tmp_path):
    def build(number):
        legacy, array = numpy.random.RandomState(number), numpy.array(number)
        return [Clearing(number), legacy, array, deque([number]), {number}, UserDict(a=number)]

    Checkpointer(tmp_path).save(1, {"x": build(1)})
    clearing, legacy, *rest = held = build(2)
    Checkpointer(tmp_path).restore({"x": held})
    assert (clearing.total.tolist(), legacy.rand(), rest) == ([1, 1], build(1)[1].rand(), build(1)[2:])


class NeedsTwoArguments(Wrapper):
    def load_state_dict(self, saved, model):
        pass


class CannotBeUnpickled(Exception):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "x.weight is on the meta device"),
        (lambda: NeedsTwoArguments(two_layers()), "x could never be restored"),
        (lambda: CannotBeUnpickled(1, 2), "x does not survive pickling"),
        (lambda: iter(torch.utils.data.DataLoader([1])), "x does not survive pickling"),
    ],
)
def test_what_could_not_be_restored_is_refused_at_first_sight(tmp_path, build, message):
    assert message in refusal(Checkpointer(tmp_path).restore, {"x": build()})
    assert message in refusal(Checkpointer(tmp_path).save, 1, {"x": build()}, background=True)
    assert list(tmp_path.iterdir()) == []


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 7), nn.Linear(7, 6))


def zero_redundancy(seed):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(network(seed))
    return model, ZeroRedundancyOptimizer(list(model.parameters())[:: 1 if seed else -1], torch.optim.Adam)


def fsdp_1(seed, use_orig_params=True):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(
        network(seed), device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=use_orig_params
    )
    return model, torch.optim.Adam(model.parameters())


def hybrid_fsdp_1(seed):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    options = {
        "device_mesh": mesh_of(replicas=2, shards=2),
        "sharding_strategy": ShardingStrategy.HYBRID_SHARD,
    }
    model = FullyShardedDataParallel(network(seed), device_id=torch.device("cpu"), **options)
    return model, torch.optim.Adam(model.parameters())


def fsdp_1_and_another_parameter(seed):
    model = fsdp_1(seed)[0]
    return model, torch.optim.Adam([*model.parameters(), nn.Parameter(torch.ones(1))])


def flat_fsdp_1(seed):
    return fsdp_1(seed, use_orig_params=False)


class ByRows(torch.optim.SGD):
    """Like Adafactor, it keeps sharded state whose shape is not the parameter's."""

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.ndim == 2):
            state = self.state[parameter]
            state["rows"] = parameter.grad.square().sum(1, keepdim=True) + state.get("rows", 0.1)
            parameter -= 0.1 * parameter.grad / state["rows"].sqrt()


def fsdp_2_by_rows(seed):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(seed), mesh=mesh_of(dp=torch.distributed.get_world_size()))
    return model, ByRows(model.parameters())


def plain(seed):
    model = network(seed)
    return model, torch.optim.Adam(model.parameters())


def train(state, steps):
    """All ranks have the same data, so the losses do not depend on their number."""
    losses = []
    for _ in range(steps):
        torch.manual_seed(state["scheduler"].last_epoch)
        loss = state["model"](torch.randn(4, 6)).square().mean()
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def job(build, seed):
    model, optimizer = build(seed)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    }


def resume(rank, folder, build, step=3):
    state = job(build, 1)
    with warnings_logged() as warnings:
        Checkpointer(folder).restore(state, step=step)
    assert warnings == []
    return train(state, 7 - step)


def save_and_resume(rank, folder, build):
    expected, state, checkpointer = train(job(build, 0), 7), job(build, 0), Checkpointer(folder)
    checkpointer.save(0, state)
    train(state, 3)
    checkpointer.save(3, state, background=True)
    assert train(state, 4) == expected[3:], "saving disturbed the run"
    assert resume(rank, folder, build) == expected[3:]
    assert resume(rank, folder, build, 0) == expected
    return expected[3:]


@pytest.mark.parametrize(
    "build",
    [
        zero_redundancy,
        *(pytest.param(each, marks=needs_fsdp_on_cpu) for each in (fsdp_1, flat_fsdp_1, fsdp_2_by_rows)),
    ],
)
def test_sharded_optimizers_resume_exactly_and_on_other_ranks(tmp_path, build):
    expected = on_ranks(2, save_and_resume, tmp_path, build)[0]
    assert on_ranks(3, resume, tmp_path, build) == [pytest.approx(expected, rel=1e-5)] * 3
    if build is not fsdp_2_by_rows:
        assert resume(0, tmp_path, plain) == pytest.approx(expected, rel=1e-5)


@needs_fsdp_on_cpu
def test_fsdp_1_with_replicas_resumes_exactly(tmp_path):
    on_ranks(4, save_and_resume, tmp_path, hybrid_fsdp_1)


@needs_fsdp_on_cpu
def test_an_fsdp_1_optimizer_with_other_parameters_resumes_exactly(tmp_path):
    on_ranks(2, save_and_resume, tmp_path, fsdp_1_and_another_parameter)


def engine_of(seed, stage, bf16=False, accumulation=1, order=1):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a C++ build that gloo does not need
    model = network(seed)
    model[3].bias.requires_grad = False
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "bf16": {"enabled": bf16},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.05}},
    }
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad][::order])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_engine(engine, batches):
    losses = []
    for _ in range(batches):
        loss = engine(torch.randn(4, 6).to(next(engine.parameters()).dtype)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    from deepspeed.utils import safe_get_full_fp32_param as master_of

    masters = [master_of(each) for each in engine.parameters() if each.requires_grad]
    return losses, engine.global_steps, [each is None or each.tolist() for each in masters]


def engines(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2")
    for stage, bf16, lists_optimizer in [(0, 0, 0), (1, 0, 1), (2, 0, 1), (2, 1, 0), (3, 0, 0), (3, 1, 1)]:
        checkpointer = Checkpointer(folder / f"{stage}-{bf16}")
        first, second = (engine_of(seed, stage, bool(bf16), accumulation=2) for seed in (0, 1))
        states = [
            {"model": each} | ({"optimizer": each.optimizer} if lists_optimizer else {})
            for each in (first, second)
        ]
        torch.manual_seed(rank)
        train_engine(first, 4)
        checkpointer.save(2, states[0], background=True)
        expected = train_engine(first, 7)
        assert "middle of accumulating" in refusal(checkpointer.save, 3, states[0])
        with warnings_logged() as warnings:
            assert checkpointer.restore(states[1]) == 2
        assert (train_engine(second, 7), warnings, list(states[1])) == (expected, [], list(states[0])), stage
    restore = Checkpointer(folder / "2-1").restore
    assert "another order" in refusal(restore, {"model": engine_of(1, 2, True, order=-1)})
    assert "Put the engine in `state`" in refusal(checkpointer.save, 3, {"model": first.module})
    engine, model = engine_of(1, 2, True), network(2).bfloat16()
    for each in (engine.module, model):
        restore({"model": each}, partial=True)
    train_engine(engine, 1)  # would bring back stale master weights
    assert torch.allclose(engine.module[0].weight, model[0].weight, atol=0.1)


def engine_on_other_ranks(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="3")
    engine, model, restore = engine_of(1, 2), network(2), Checkpointer(folder / "2-0").restore
    assert "needs the 2 ranks that saved it" in refusal(
        restore, {"model": engine, "optimizer": engine.optimizer}
    )
    restore({"model": model}, partial=True)
    with warnings_logged() as warnings:
        restore({"model": engine}, partial=True)
    train_engine(engine, 1)  # would bring back stale master weights
    assert torch.allclose(engine.module[0].weight, model[0].weight, atol=0.1)
    return warnings


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_a_deepspeed_engine_resumes_exactly_in_each_zero_stage(tmp_path):
    on_ranks(2, engines, tmp_path, DS_ACCELERATOR="cpu")
    warnings = on_ranks(3, engine_on_other_ranks, tmp_path, DS_ACCELERATOR="cpu")[0]
    assert "optimizer of the DeepSpeed engine model could not be restored" in warnings[0]


def in_a_world_bound_to_an_npu(rank, folder):
    """The backend is registered as torch_npu does it, for NPU tensors only. gloo is underneath."""
    dist, npu = torch.distributed, types.ModuleType("npu")
    dist.barrier()  # the other rank may still be connecting
    dist.destroy_process_group()
    vars(npu).update(is_available=bool, is_initialized=bool, device_count=lambda: 8, current_device=int)
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    torch.accelerator.is_available = bool
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    world = {"rank": rank, "world_size": 2, "device_id": torch.device("npu", rank)}
    dist.init_process_group("hccl", f"file://{folder}/store", **world)
    state = {"x": torch.zeros(2)}
    Checkpointer(folder).save(1, {"x": torch.full((2,), float(rank))})
    return Checkpointer(folder).restore(state), state["x"].tolist()


def test_a_world_bound_to_an_npu_saves_and_restores(tmp_path):
    pytest.importorskip("torch", minversion="2.7")  # before that, device_id had to be a GPU
    assert on_ranks(2, in_a_world_bound_to_an_npu, tmp_path) == [(1, [0, 0]), (1, [1, 1])]
