"""What a state dict leaves out of training comes back too: moments, master weights and the loss scale."""

import copy
import importlib.util
import os
import sys
import types
import typing
from unittest import mock

import pytest

from hf_runtime import Checkpointer
from runtime_checkpoint_kit import by_name, local_bytes, nn, refusal, tensor_bytes, torch, warnings_logged
from runtime_harness import on_ranks


class Masters:
    """As Megatron's, it trains fp32 copies, and its state dict has neither those nor the moments."""

    def __init__(self, model):
        self.weights = list(model.parameters())
        self.inner = torch.optim.Adam([each.detach().float() for each in self.weights], lr=0.1)
        self.scaler, self.count = torch.amp.GradScaler("cpu"), 0

    def pairs(self):
        return zip(self.weights, self.inner.param_groups[0]["params"], strict=True)

    def step(self):
        self.count += 1
        self.scaler.set_growth_interval(self.scaler.get_growth_interval() + 1)
        for weight, master in self.pairs():
            master.grad, weight.grad = weight.grad.float() * self.scaler.get_growth_interval(), None
        self.inner.step()
        for weight, master in self.pairs():
            weight.data.copy_(master)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]


class Resetting(Masters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for weight, master in self.pairs():
            master.copy_(weight.detach())
            for moment in self.inner.state[master].values():
                moment.zero_()


class Rebuilding(Masters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner = torch.optim.Adam([each.detach().float() for each in self.weights], lr=9)


class Chain:
    def __init__(self, model):
        self.links = {layer: Masters(layer) for layer in model}

    def step(self):
        for link in self.links.values():
            link.step()

    state_dict, load_state_dict = staticmethod(dict), staticmethod(len)


class Sharing(torch.optim.Optimizer):
    """As SAM, an optimiser around another, with which it shares its groups."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.5
        self.base.step()
        self.zero_grad()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.base.param_groups = self.param_groups


def job(wrap, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
    return {"model": model, "optimizer": wrap(model)}


def train(state):
    for _ in range(3):
        state["model"](torch.randn(2, 4).bfloat16()).square().sum().backward()
        state["optimizer"].step()
    return list(map(local_bytes, state["model"].parameters()))


@pytest.mark.parametrize("keep", [Checkpointer.save, Checkpointer.snapshot])
@pytest.mark.parametrize("wrap", [Masters, Resetting, Rebuilding, Chain, Sharing])
def test_a_wrapper_resumes_and_rolls_back_bit_for_bit(tmp_path, caplog, wrap, keep):
    for steps in (0, 1):
        state, checkpointer = job(wrap, 0), Checkpointer(tmp_path / str(steps))
        if steps:
            train(state)
        keep(checkpointer, steps, state)
        expected = train(state)
        for other in (job(wrap, 1), state):
            checkpointer.restore(other)
            assert (train(other), list(other)) == (expected, ["model", "optimizer"])
    assert caplog.text == ""


def test_a_master_weight_that_is_not_finite_is_seen(tmp_path, caplog):
    state = job(Masters, 0)
    state["optimizer"].inner.param_groups[0]["params"][0].fill_(float("inf"))
    Checkpointer(tmp_path).save(1, state)
    assert "is not finite" in caplog.text


def test_what_was_held_is_never_dropped_in_silence(tmp_path, caplog):
    state, restore = job(Masters, 0), Checkpointer(tmp_path).restore
    train(state)
    Checkpointer(tmp_path).save(1, state)
    other = job(Masters, 1)
    other["optimizer"].renamed = vars(other["optimizer"]).pop("inner")
    assert "held an optimiser's state at inner" in refusal(restore, other)
    restore({"model": other["model"]}, partial=True)
    assert caplog.text == ""
    restore({"model": other["model"]})
    assert "What optimizer trains with is left behind" in caplog.text


class Honest:
    def __init__(self, model):
        self.inner = torch.optim.Adam(model.parameters())
        self.step, self.load_state_dict = self.inner.step, self.inner.load_state_dict

    def state_dict(self):
        return self.inner.state_dict()


class Copying(Honest):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


def test_what_a_wrapper_does_save_is_not_taken_twice(tmp_path):
    from torch.distributed.checkpoint import FileSystemReader

    state = job(Honest, 0)
    train(state)
    Checkpointer(tmp_path).save(1, state)
    keys = FileSystemReader(tmp_path / "step-00000001").read_metadata().state_dict_metadata
    assert len(keys) == 4 + 4 * 3  # each weight, with two moments and a count


class Adapter(nn.Linear):
    def state_dict(self, *arguments, **options):
        return {"bias": self.bias.detach()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved, strict=False)


def test_trained_weights_outside_every_state_dict_come_back(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model, temperature = Adapter(3, 3), nn.Parameter(torch.randn(()))
        return {"model": model, "optimizer": torch.optim.SGD([*model.parameters(), temperature])}

    state, other = build(0), build(1)
    Checkpointer(tmp_path).save(1, state)
    Checkpointer(tmp_path).restore(other)
    restored, saved = (each["optimizer"].param_groups[0]["params"] for each in (other, state))
    assert list(map(local_bytes, restored)) == list(map(local_bytes, saved))


def test_frozen_weights_and_a_model_that_is_kept_elsewhere_stay_out(tmp_path):
    model = Adapter(300, 300)
    Checkpointer(tmp_path / "frozen").save(1, {"model": model, "optimizer": torch.optim.SGD([model.bias])})
    Checkpointer(tmp_path / "elsewhere").save(1, {"optimizer": torch.optim.SGD(model.parameters())})
    assert max(tensor_bytes(tmp_path / name) for name in ("frozen", "elsewhere")) < model.weight.nbytes / 10


def test_an_optimizer_that_a_model_holds_comes_back(tmp_path):
    first, second = (job(lambda model: torch.optim.Adam(model.parameters()), seed) for seed in (0, 1))
    train(first)
    for state in (first, second):
        state["model"].optimizer = state["optimizer"]
    Checkpointer(tmp_path).save(1, {"model": first["model"]})
    Checkpointer(tmp_path).restore({"model": second["model"]})
    assert by_name(*second.values()) == by_name(*first.values())


class Narrow(torch.optim.SGD):
    """As Transformer Engine's FusedAdam, it keeps 16-bit moments, and has them as fp32 in its state dict."""

    def state_dict(self):
        saved = super().state_dict()
        return {**saved, "state": {key: {"m": each["m"].float()} for key, each in saved["state"].items()}}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for key, each in enumerate(self.param_groups[0]["params"]):
            self.state[each] = {"m": saved["state"][key]["m"].to(self.defaults["kept_as"])}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_that_an_optimizer_narrows_stay_narrow(tmp_path, dtype):
    state, other = (job(lambda model: Narrow(model.parameters()), seed) for seed in (0, 1))
    other["optimizer"].defaults["kept_as"] = dtype
    for each in state["model"].parameters():
        state["optimizer"].state[each] = {"m": torch.randn(each.shape).to(dtype)}
    Checkpointer(tmp_path).save(1, state)
    Checkpointer(tmp_path).restore(other)
    assert by_name(*other.values()) == by_name(*state.values())


def save_wrappers(rank, folder):
    for wrap in (Masters, Copying):
        state = job(wrap, 0)
        train(state)
        Checkpointer(folder / wrap.__name__).save(1, state)
    state = job(Masters, 0)
    state["optimizer"].inner.param_groups[0]["params"][0] += rank  # as shards differ
    Checkpointer(folder / "shards").save(1, state)


def test_on_other_ranks_replicas_are_restored_and_flat_shards_are_refused(tmp_path):
    on_ranks(2, save_wrappers, tmp_path)
    for wrap in (Masters, Copying):
        state, saved = job(wrap, 1), job(wrap, 0)
        train(saved)
        saved["model"].zero_grad()
        expected = train(saved)
        Checkpointer(tmp_path / wrap.__name__).restore(state)
        assert train(state) == expected
    assert "different values" in refusal(Checkpointer(tmp_path / "shards").restore, job(Masters, 1))


def save_prepared_scheduler(rank, folder):
    Checkpointer(folder).save(1, {"scheduler": prepared_scheduler()})


def prepared_scheduler():
    from accelerate.scheduler import AcceleratedScheduler

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    return AcceleratedScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 2), optimizer)


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")
def test_a_scheduler_that_steps_once_for_each_rank_is_refused_on_other_ranks(tmp_path):
    on_ranks(2, save_prepared_scheduler, tmp_path)
    scheduler, restore = prepared_scheduler(), Checkpointer(tmp_path).restore
    assert "once for each of 2 ranks" in refusal(restore, {"scheduler": scheduler})
    assert restore({"scheduler": scheduler.scheduler}) == 1


# Megatron's own classes


def import_megatron():
    """It names the GPU in a few places."""
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    if wheel := os.environ.get("HF_TEST_MEGATRON"):
        importlib.import_module("torch._dynamo")  # it would take the mocked triton for the real one
        import typing_extensions

        sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock(__version__="3.5.0")
        vars(typing).setdefault("override", typing_extensions.override)  # that wheel is for Python 3.12
        sys.path.insert(0, wheel)
    from megatron.core import parallel_state

    torch.cuda.current_device, torch.cuda.is_current_stream_capturing = lambda: "cpu", bool
    torch.cuda.current_stream = lambda *_: types.SimpleNamespace(synchronize=bool)
    for name in ("tensor", "zeros", "empty"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *a, make=make, device=None, **k: make(*a, **k))
    plain = torch.Tensor.type
    torch.Tensor.type = lambda t, *a: plain(t, *a) if a else plain(t).replace("torch.", "torch.cuda.")
    torch.Tensor.cuda = lambda tensor, *_: tensor
    parallel_state.initialize_model_parallel()


def megatron_job(seed, dtype, is_distributed, has_experts):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(seed)
    network = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).to(dtype)
    for each in (*network[1].parameters(), *network[3].parameters()):
        each.allreduce = not has_experts  # experts get an optimiser of their own in the chain
    network.config = config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1)
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=is_distributed)
    model = DistributedDataParallel(config, sharing, network)
    precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
    scale = {"initial_loss_scale": 4.0, "loss_scale_window": 2}
    options = OptimizerConfig(
        lr=0.05, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=is_distributed, **precision, **scale
    )
    optimizer = get_megatron_optimizer(options, [model])
    scheduler = OptimizerParamScheduler(optimizer, 0.0, 0.05, 0.0, 0, 20, "linear", 0.0, 0.0, 20, "constant")
    return {"scheduler": scheduler, "model": [model], "optimizer": optimizer}


def train_megatron(state):
    (model,), optimizer = state["model"], state["optimizer"]
    for _ in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(torch.randn(4, 16).to(next(model.parameters()).dtype)).float().square().mean()
        optimizer.scale_loss(loss).backward()
        model.finish_grad_sync()
        assert optimizer.step()[0]
        state["scheduler"].step(1)
    inner = [each.optimizer for each in optimizer.chained_optimizers]
    moments = [tensor for each in inner for own in each.state.values() for _, tensor in sorted(own.items())]
    masters = [each for group in optimizer.param_groups for each in group["params"]]
    return [
        local_bytes(each) for each in (*model.parameters(), *masters, *moments, optimizer.get_loss_scale())
    ]


def megatron_resumes(rank, folder):
    import_megatron()
    kinds = [
        (torch.bfloat16, True, True),
        (torch.float16, True, False),
        (torch.float32, True, False),
        (torch.float16, False, True),
        (torch.float32, False, False),
    ]
    wrong = []
    for number, kind in enumerate(kinds):
        for steps, keep in enumerate([Checkpointer.save, Checkpointer.snapshot, Checkpointer.save]):
            state, checkpointer = megatron_job(0, *kind), Checkpointer(folder / f"{number}-{steps}")
            assert len(state["optimizer"].chained_optimizers) == 1 + kind[2]
            torch.manual_seed(rank)
            with warnings_logged() as warnings:
                checkpointer.restore(state)
                for _ in range(steps):
                    train_megatron(state)
                keep(checkpointer, steps, state)
                expected = train_megatron(state)
                for other in (megatron_job(1, *kind), state):
                    checkpointer.restore(other)
                    if train_megatron(other) != expected or warnings:
                        wrong.append((kind, steps, other is state, warnings))
    return wrong, resumed_without_moments(folder / "earlier")


def resumed_without_moments(folder):
    """As from versions 1 and 2, which hold only the state dicts."""
    saved, state = (megatron_job(seed, torch.bfloat16, True, False) for seed in (0, 1))
    train_megatron(saved)
    with mock.patch("hf_runtime._checkpoint.state.coverage.Coverage.left_out", return_value=()):
        Checkpointer(folder).save(1, saved)
    with warnings_logged() as warnings:
        Checkpointer(folder).restore(state)
    for group in state["optimizer"].param_groups:
        group["lr"] = 0.0
    state["scheduler"].step = bool
    train_megatron(state)  # which copies the fp32 weights to the model
    restored, expected = (list(map(local_bytes, each["model"][0].parameters())) for each in (state, saved))
    return restored == expected, "The moments begin anew" in str(warnings)


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_megatrons_optimizers_resume_and_roll_back_bit_for_bit(tmp_path):
    first, second = on_ranks(2, megatron_resumes, tmp_path)
    assert first == ([], (True, True))
    assert (second[0], second[1][0]) == ([], True)


@pytest.mark.parametrize("way", ["save", "snapshot"])
def test_the_sums_of_metrics_come_back(tmp_path, way):
    metrics = pytest.importorskip("torchmetrics")

    def build():
        pair = {"precision": metrics.Precision("binary"), "recall": metrics.Recall("binary")}
        model = nn.ModuleDict({"layer": nn.Linear(2, 2), "all": metrics.CatMetric()})
        return {"mean": metrics.MeanMetric(), "model": model, "pair": metrics.MetricCollection(pair)}

    def update(state, value, guesses):
        state["mean"].update(value)
        state["model"]["all"].update(value)
        state["pair"].update(torch.tensor(guesses), torch.tensor([1, 1, 0]))

    update(state := build(), 1.0, [1, 0, 0])
    update(state, 2.0, [1, 0, 0])
    getattr(Checkpointer(tmp_path), way)(2, state)
    Checkpointer(tmp_path).restore(state := build())
    update(state, 6.0, [1, 0, 1])
    assert state["mean"].compute() == 3
    assert state["model"]["all"].compute().tolist() == [1, 2, 6]
    assert state["pair"].compute() == {"precision": 0.75, "recall": 0.5}


@pytest.mark.parametrize("way", ["save", "snapshot"])
def test_a_lazy_model_resumes_with_its_optimiser(tmp_path, way):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        state["model"](torch.arange(8.0).view(2, 4).sin()).pow(3).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return by_name(state["model"], state["optimizer"])

    state, other = build(), build()
    assert Checkpointer(tmp_path).restore(state) is None
    step(state)
    getattr(Checkpointer(tmp_path), way)(1, state)
    assert Checkpointer(tmp_path).restore(other) == 1
    assert step(other) == step(state)


def test_an_optimiser_that_gained_a_group_says_how_to_resume(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.Adam([model.weight])}
    state["optimizer"].add_param_group({"params": [model.bias]})
    Checkpointer(tmp_path).save(1, state)
    state["optimizer"] = torch.optim.Adam([model.weight])
    assert "had 2 parameter groups, and has 1 now" in refusal(Checkpointer(tmp_path).restore, state)
