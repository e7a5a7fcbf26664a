"""What counts as a step and a save in a script that never calls us, and that counting changes nothing."""

import importlib.util
import sys

import pytest

import hf_spawn
from spawn_jobs import needs_torch

pytestmark = needs_torch
COUNTED = """
def counted():
    recorder = getattr(sys.modules.get("hf_spawn._rank.recording"), "recorder", None)
    return recorder.page.steps if recorder else None
"""


def test_compiled_code_gives_the_same_graphs_as_in_plain_python_and_its_steps_count(jobs):
    source = """
import sys, torch

class Own(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad)

def backend(graph, inputs):
    print("graph", len(graph.graph.nodes))
    return graph.forward

model = torch.nn.Linear(4, 4)
torch.compile(lambda x: torch.nn.Sequential(model)(x), fullgraph=True, backend=backend)(torch.ones(4))
with torch._dynamo.config.patch(compiled_autograd=True):
    torch.compile(lambda x: model(x).sum().backward(), backend=backend)(torch.ones(4))
optimizer = Own(model.parameters(), {})
step = torch.compile(lambda: optimizer.step(), fullgraph=True, backend=backend)
for _ in range(7):
    step()
"""
    plain = jobs.command(sys.executable, jobs.write(source, prelude=""))
    ours = jobs.launch("--log-dir", "logs", "train.py", torch=True)
    assert ours.wait(0).starting("graph") == plain.wait(0).starting("graph")
    assert hf_spawn.read_report(jobs.folder / "logs")["steps"] == 7


def test_the_dummy_step_before_a_load_or_a_fresh_start_is_no_step(jobs):
    source = """
    import torch, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    state = get_optimizer_state_dict(model, optimizer)
    if attempt:
        dcp.load(state, checkpoint_id=f"step-{4 * attempt}")
        set_optimizer_state_dict(model, optimizer, state)
    for step in range(4 * attempt + 1, 4 * attempt + 7):
        model(torch.ones(4)).sum().backward(); optimizer.step(); optimizer.zero_grad()
        if step % 4 == 0:
            dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=f"step-{step}")
    sys.exit(attempt < 2)
    """
    jobs.run(source, "--max-restarts", 2, "--max-restarts-without-progress", 1, ranks=1, torch=True).wait(0)
    found = hf_spawn.read_report(jobs.folder / "logs")
    assert [(each["first_step"], each["last_step"]) for each in found["attempts"]] == [
        (1, 6),
        (5, 10),
        (9, 14),
    ]
    assert (found["steps"], found["saves"], found["restores"]) == (14, 3, 2)


def test_warm_ups_count_and_groups_subclasses_and_made_up_states_do_not(jobs):
    source = """
import torch
a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
a.grad, b.grad = torch.zeros(1), torch.zeros(1)
torch.optim.Adam([a], lr=0.0).step(); print("zero", counted())
a.grad, b.grad = torch.ones(1), torch.ones(1)
def dummy_step(): torch.optim.Adam([a]).step()
dummy_step(); print("dummy", counted())

class Mine(torch.optim.Adam):
    def step(self): super().step()
optimizer = Mine([{"params": [a]}, {"params": [b]}], lr=0.0)
groups = optimizer.param_groups
for _ in range(5):
    for group in groups:
        optimizer.param_groups = [group]; optimizer.step(); group["lr"] = 0.1
print("groups", counted())
"""
    assert jobs.run(COUNTED + source, ranks=1, torch=True).wait(0).lines == ["zero 0", "dummy 0", "groups 5"]


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")
@pytest.mark.parametrize(
    "stage", [2, pytest.param(1, marks=pytest.mark.stress), pytest.param(3, marks=pytest.mark.stress)]
)
def test_a_step_of_deepspeed_is_one_step(jobs, stage):
    source = f"""
    import torch, deepspeed, deepspeed.comm.torch
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW([{{"params": [model.weight]}}, {{"params": [model.bias], "weight_decay": 0}}])
    config = {{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {{"stage": {stage}}}}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(10):
        engine.backward(engine(torch.ones(1, 8)).sum()); engine.step()
    """
    env = {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": str(jobs.folder)}
    jobs.run(source, ranks=1, torch=True, env=env).wait(0)
    assert hf_spawn.read_report(jobs.folder / "logs")["steps"] == 10


def test_a_checkpoint_of_many_files_is_one_save_and_one_restore(jobs):
    source = """
    import hf_spawn, io, torch
    for _ in range(9):
        buffer = io.BytesIO(); torch.save(1, buffer); buffer.seek(0); torch.load(buffer)
    for step in range(1, 7):
        hf_spawn.progress(step)
        for shard in range(9 * (step % 3 == 0)):
            torch.save(torch.ones(4), f"shard-{shard}")
    """
    jobs.run(source, ranks=1, torch=True).wait(0)
    found = hf_spawn.read_report(jobs.folder / "logs")
    assert (found["saves"], found["restores"]) == (2, 1)
