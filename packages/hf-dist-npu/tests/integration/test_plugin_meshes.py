"""Tests whose libraries cache process groups pass in any order, on one lasting pool."""

import importlib.util
import random

import pytest

from dist_support import recorded

pytest_plugins = ["pytester"]

KINDS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
pytestmark = pytest.mark.distributed(4)

def grid(): return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

@pytest.fixture(scope="module")
def lasting(): return grid()

def double(mesh):
    whole = torch.arange(16.0).reshape(4, 4)
    split = distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).requires_grad_()
    doubled = (split + split).full_tensor()
    doubled.sum().backward()
    assert torch.equal(doubled, whole * 2) and split.grad.full_tensor().eq(2).all()

def dtensor(request): double(grid())
def fixture(request): double(request.getfixturevalue("lasting"))

def fsdp2(request):
    from torch.distributed.fsdp import fully_shard
    layer = fully_shard(torch.nn.Linear(4, 4), mesh=grid())
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer(torch.full((1, 4), float(dist.get_rank()))).sum().backward()
    optimizer.step()
    assert layer.weight.grad.full_tensor().eq(1.5).all()

def pipeline(request):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    group = grid()["dp"].get_group()
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.ones_(layer.weight)
    stage = PipelineStage(layer, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, target: output.sum())
    if group.rank() == 0:
        schedule.step(torch.ones(2, 2))
    else:
        assert schedule.step(target=torch.ones(2, 2)).eq(4).all()

def megatron(request):
    from megatron.core import parallel_state
    size = random.Random(request.node.name).choice([2, 4])
    parallel_state.initialize_model_parallel(size, 4 // size)  # and leaves it so
    one = torch.ones(1)
    dist.all_reduce(one, group=parallel_state.get_tensor_model_parallel_group())
    assert one == size

@pytest.mark.parametrize("kind", ORDER)
def test_it(kind, request):
    globals()[kind](request)
    record(f"pid-{os.getpid()}", "")
"""


def passes_in_order(suite, pytester, order):
    suite(f"ORDER = {order}\n{KINDS}", passed=len(order))
    assert len(recorded(pytester, "pid-*")) == 4


def test_a_group_can_be_freed_while_its_thread_still_holds_a_tensor(suite):
    source = """
def test_it():
    group = dist.new_group()
    dist.barrier()
    time.sleep(dist.get_rank())
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
"""
    suite(source, "--timeout=60", passed=1)


def test_the_same_mesh_can_be_made_again_beside_one_that_lasts(suite, pytester):
    passes_in_order(suite, pytester, ["dtensor", "dtensor", "fixture", "dtensor", "fixture"])


@pytest.mark.stress
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("seed", range(3))
def test_meshes_fsdp2_pipelines_and_megatron_pass_in_a_random_order(suite, pytester, seed):
    import torch

    kinds = ["dtensor", "fixture", "pipeline"]
    if hasattr(torch.cpu.Stream, "record_event"):  # older FSDP2 cannot run on a CPU
        kinds.append("fsdp2")
    if importlib.util.find_spec("megatron"):
        kinds.append("megatron")
    passes_in_order(suite, pytester, random.Random(seed).sample(kinds * 4, 4 * len(kinds)))
