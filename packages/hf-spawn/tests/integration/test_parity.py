"""The same scripts under torchrun and hf-spawn."""

import json
import os

import pytest

from spawn_jobs import HF_SPAWN, TORCHRUN, free_port, needs_torch

pytestmark = needs_torch
START = """\
import json, os, sys
import torch, torch.distributed as dist

def save(**results):
    with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as file:
        json.dump({"environment": dict(os.environ), "path": sys.path, "argv": sys.argv[0], **results}, file)
"""
TRAINING = """
    from torch.utils.data import DataLoader, Dataset, DistributedSampler

    class Squares(Dataset):
        def __len__(self): return 16
        def __getitem__(self, i): return torch.full((4,), i / 16), torch.rand(1) + (i / 16) ** 2

    def train(wrap, workers):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        data, losses = Squares(), []
        sampler = DistributedSampler(data)
        for x, y in DataLoader(data, 2, sampler=sampler, num_workers=1, multiprocessing_context=workers):
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            losses.append(loss.item())
        return losses

    if __name__ == "__main__":
        if os.environ["TORCHELASTIC_RESTART_COUNT"] < os.environ["TORCHELASTIC_MAX_RESTARTS"]:
            sys.exit(1)
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        ddp = torch.nn.parallel.DistributedDataParallel
        results = {f"ddp {workers}": train(ddp, workers) for workers in sys.argv[2:]}
        if torch.__version__ >= (2, 8):  # FSDP2 on the CPU
            results["fsdp2"] = train(lambda model: fully_shard(model, mesh=mesh), "fork")
        save(**results)
        dist.barrier()
        os._exit(0)  # gloo now and then aborts while the interpreter ends, under any launcher
"""
TRAINER = """
    import transformers as hf
    hf.set_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]
    args = hf.TrainingArguments(
        "out", max_steps=4, use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no"
    )
    loss = hf.Trainer(model, args, train_dataset=data).train().training_loss
    save(loss=loss, world=dist.get_world_size(), weights=sum(p.sum().item() for p in model.parameters()))
    dist.barrier()
    os._exit(0)
"""
# These differ between two runs of torchrun too.
OF_THE_RUN = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
ON_LOOPBACK = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
ONLY_OURS = ("HF_NUMA_BOUND", "HF_SPAWN_KEEPER_SOCKET", "TORCH_NCCL_ENABLE_TIMING")


def compare(jobs, flags, target, args=()):
    results = {}
    for name, launcher in (("theirs", TORCHRUN), ("ours", HF_SPAWN)):
        command = [*launcher, "--nproc-per-node", 2, *flags, *target, name, *args]
        output = jobs.command(*command, env={"OMP_NUM_THREADS": "1"}).wait().output
        assert "fresh interpreter" not in output
        results[name] = [json.loads((jobs.folder / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        for result in results[name]:
            # Older torch adds a temporary folder as it is imported.
            result["path"] = [path for path in result["path"] if not os.path.basename(path).startswith("tmp")]
            kept = {k: v for k, v in result["environment"].items() if not k.startswith("TEST_JOB_")}
            result["environment"] = {k: k in OF_THE_RUN or v for k, v in kept.items()}
    for ours, theirs in zip(results["ours"], results["theirs"], strict=True):
        if "TORCHELASTIC_SIGNALS_TO_HANDLE" not in theirs["environment"]:  # older torchruns lack it
            del ours["environment"]["TORCHELASTIC_SIGNALS_TO_HANDLE"]
        for name in ONLY_OURS:
            ours["environment"].pop(name, None)
        for name in set(ON_LOOPBACK) - set(theirs["environment"]):
            assert ours["environment"].pop(name) == "lo"
        assert ours["environment"] == theirs["environment"]
    assert results["ours"] == results["theirs"]
    return results["ours"][0]


def test_ddp_fsdp2_and_a_data_loader_give_the_same_environment_and_losses(jobs):
    jobs.write(TRAINING, prelude=START)
    assert (
        len(compare(jobs, ["--standalone", "--local-addr=127.0.0.1"], ["train.py"], ["fork"])["ddp fork"])
        == 4
    )


@pytest.mark.stress
def test_a_module_a_restart_and_workers_of_every_start_method_do_too(jobs):
    jobs.write(TRAINING, "app/train.py", prelude=START)
    flags = ["--master-port", free_port(), "--max-restarts", 1, "--role", "trainer"]
    result = compare(jobs, flags, ["-m", "app.train"], ["fork", "spawn", "forkserver"])
    assert result["ddp fork"] == result["ddp spawn"] == result["ddp forkserver"]
    assert result["environment"]["TORCHELASTIC_RESTART_COUNT"] == "1"


@pytest.mark.stress
def test_an_unchanged_transformers_trainer_does_too(jobs):
    jobs.write(TRAINER, prelude=START)
    assert compare(jobs, ["--standalone", "--local-addr=127.0.0.1"], ["train.py"])["world"] == 2


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_ranks_own_workers_find_its_main_module(jobs, method):
    source = f"""
        import multiprocessing
        def double(x): return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """
    assert jobs.run(source, ranks=1).wait().output == "[2, 4]"
