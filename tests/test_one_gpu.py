"""What one GPU can show: `pytest tests/test_one_gpu.py -m cuda`. Without `-m`, the same tests run on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hf_numa
import numa_nvml
import numa_roots as roots
from hf_autosettings import InputError, Job, Trials, measured_search, search
from hf_autosettings._mindspeed.local_device import detect_device

# For each job. A GPU has seven, so the suite ends within eleven minutes. CPUs may be shared with other tests.
LIMIT_S = {"cuda": 90, "cpu": 280}
WIDTH = {"cuda": 1024, "cpu": 32}  # The largest trial is predicted to take under 6 GiB.
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
HELPERS = Path(__file__).parents[1] / "packages/hf-runtime/tests"
HOLDS_MEMORY_AND_FAILS = """
import os, sys, time, torch
while sys.argv[1] == "cpu" and not os.path.exists("gpus.json.asked-0"):
    time.sleep(0.01)
held = torch.ones(2**30 if sys.argv[1] == "cuda" else 1, dtype=torch.uint8, device=sys.argv[1])
print("holds", held[-1].item())
sys.exit(3 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
"""
TRIALS = {"experts": (EXPERTS, "none"), "dense": ({}, "none"), "recomputed": ({}, "full")}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def kind(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        elif not torch.cuda.device_count():
            pytest.fail(f"torch {torch.__version__} sees no NVIDIA GPU. Leave out -m cuda.", pytrace=False)
        yield request.param


@pytest.fixture
def machine(kind, tmp_path, monkeypatch):
    """NVML, and what hf-numa finds. In place of a GPU, a snapshot with one and an NVML that agrees with it."""
    if kind == "cuda":
        import pynvml

        pynvml.nvmlInit()
        yield pynvml, hf_numa.read_topology()
        pynvml.nvmlShutdown()
        return
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    roots.gpu(roots.host(tmp_path, nodes=2, cores_per_node=1), "0000:4e:00.0", 1, 0, "NVIDIA H200")
    stand_in = SimpleNamespace(
        NVMLError=OSError,
        NVML_AFFINITY_SCOPE_NODE=0,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByPciBusId={"0000:4e:00.0": 0}.__getitem__,
        nvmlDeviceGetName=lambda handle: "NVIDIA H200",
        nvmlDeviceGetMemoryAffinity=lambda handle, words, scope: [0b10],
    )
    yield stand_in, hf_numa.read_topology(tmp_path)


def handle_of(nvml, gpu):
    return (
        nvml.nvmlDeviceGetHandleByPciBusId(gpu.pci) if gpu.pci else nvml.nvmlDeviceGetHandleByIndex(gpu.index)
    )


def test_the_gpus_are_those_that_nvml_lists(machine):
    nvml, topology = machine
    assert topology.gpus, topology.uncounted
    assert "CUDA_VISIBLE_DEVICES" in os.environ or len(topology.gpus) == nvml.nvmlDeviceGetCount()
    for gpu in topology.gpus:
        assert gpu.name in (nvml.nvmlDeviceGetName(handle_of(nvml, gpu)), "Unknown")  # Until its first use.


def test_a_rank_is_placed_on_the_node_that_nvml_names(machine):
    nvml, topology = machine
    gpu = topology.gpus[0]
    try:
        words = nvml.nvmlDeviceGetMemoryAffinity(handle_of(nvml, gpu), 16, nvml.NVML_AFFINITY_SCOPE_NODE)
    except nvml.NVMLError as error:
        pytest.skip(f"NVML does not tell this GPU's node: {error}")
    near = {64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1}
    if not any(node.id in near and topology.allowed_cpus.intersection(node.cpus) for node in topology.nodes):
        pytest.skip(f"This process has no CPU on the nodes that NVML names: {sorted(near)}")
    assert hf_numa.place(1, topology=topology)[0].node in near


def with_path(folder):
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    }


def test_a_failures_report_has_the_gpus_health_and_the_restart_finds_its_memory_free(kind, tmp_path):
    (tmp_path / "fails.py").write_text(HOLDS_MEMORY_AND_FAILS)
    prefix, env = [], with_path(tmp_path)
    if kind == "cpu":
        roots.gpu(root := roots.host(tmp_path / "machine", 1, 1), "0000:01:00.0", 0, 0)
        numa_nvml.set_gpus(tmp_path / "gpus.json", {"used_mib": 700, "ecc": 0, "action": 0})
        shutil.copy(numa_nvml.__file__, tmp_path / "pynvml.py")
        prefix = roots.as_this_machine(root, gpus_granted=[0])
        env |= {"STAND_IN_GPUS": str(tmp_path / "gpus.json"), "CUDA_VISIBLE_DEVICES": "0"}
    flags = ["--standalone", "--nproc-per-node=1", "--no-bind", "--max-restarts=1", "--log-dir=logs"]
    command = [*prefix, sys.executable, "-m", "hf_spawn", *flags, "fails.py", kind]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=LIMIT_S[kind]
    )
    assert done.returncode == 0 and "not free" not in done.stderr, done.stdout + done.stderr
    (report,) = tmp_path.glob("logs/*/attempt_0/failure.json")
    gpus = [each for each in json.loads(report.read_text())["devices"] if each["kind"] == "gpu"]
    assert gpus and all(not each["faults"] and each["used_bytes"] < each["total_bytes"] for each in gpus), (
        gpus
    )


def test_doctor_loads_the_device_and_finds_it_sound(kind):
    backend, load_s = ("nccl", 10) if kind == "cuda" else ("gloo", 0.3)
    flags = [f"--backend={backend}", f"--load-seconds={load_s}", "--json"]
    command = [
        sys.executable,
        "-m",
        "hf_spawn",
        "--standalone",
        "--nproc-per-node=1",
        "-m",
        "hf_dist_npu",
        "doctor",
        *flags,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S[kind])
    assert done.returncode == 0, done.stdout + done.stderr
    (device,) = (report := json.loads(done.stdout))["devices"]
    assert report["healthy"] and device["product_digest"] and device["gflops"] > 0


def launch(folder, kind, ranks, backend):
    script, device = Path(__file__).with_name("one_gpu_ranks.py"), {"cuda": "cuda:0", "cpu": "cpu"}[kind]
    command = [sys.executable, "-m", "hf_spawn", "--standalone", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [*command, script, folder, device, backend],
        env=with_path(HELPERS),
        capture_output=True,
        text=True,
        timeout=LIMIT_S[kind],
    )

    def seen(check):
        files = sorted(folder.glob(f"{check}-?.json"))
        assert len(files) == ranks, done.stdout + done.stderr
        results = [json.loads(file.read_text()) for file in files]
        for result in results:
            assert "error" not in result, result["error"]
        return results

    return SimpleNamespace(ranks=ranks, backend=backend, seen=seen, done=done)


@pytest.fixture(scope="module")
def alone(kind, tmp_path_factory):
    return launch(tmp_path_factory.mktemp("alone"), kind, 1, "nccl" if kind == "cuda" else "gloo")


@pytest.fixture(scope="module")
def sharing(kind, tmp_path_factory):
    return launch(tmp_path_factory.mktemp("sharing"), kind, 2, "gloo")


@pytest.fixture(params=["alone", "sharing"])
def job(request, kind):
    return request.getfixturevalue(request.param)


def test_forked_ranks_use_the_device_and_end_cleanly(job):
    for rank in job.seen("start"):
        assert (rank["was_forked"], rank["product"]) == (True, 64**3)
    assert job.done.returncode == 0, job.done.stderr


def test_hf_numa_numbers_the_gpus_as_torch_does(alone):
    (rank,) = alone.seen("start")
    assert len(rank["hf_numa"]) == len(rank["torch"])
    assert rank["hf_numa"] == rank["torch"] or not any(rank["hf_numa"])  # A sandbox may hide the addresses.


def test_collectives_take_device_tensors(job):
    total = job.ranks * (job.ranks + 1) / 2
    assert (
        job.seen("collectives")
        == [{"backend": job.backend, "total": [total] * 2, "first": [1, 1]}] * job.ranks
    )


def test_counting_steps_never_waits_for_the_device(alone):
    assert alone.seen("progress") == [{"counted": 3, "optimizer": False, "announced": False, "item": True}]


def test_steps_are_timed_on_a_gpu_and_a_graphs_capture_survives_that(alone, kind):
    is_gpu = kind == "cuda"
    assert alone.seen("timing") == [{"waits": is_gpu, "compute_in_saves": is_gpu, "sum": [1 + is_gpu] * 2}]


@pytest.mark.parametrize("check", ["checkpoint", "background_checkpoint", "snapshot", "background_snapshot"])
def test_training_resumes_bit_for_bit(job, check):
    ranks = job.seen(check)
    assert [(rank["step"], rank["got"]) for rank in ranks] == [(3, rank["wanted"]) for rank in ranks]
    assert {rank["on_disk"] for rank in ranks} == {"snapshot" not in check}
    assert len({rank["wanted"] for rank in ranks}) == job.ranks


def test_a_background_snapshot_is_pinned_and_neither_it_nor_the_next_step_waits_for_the_device(alone):
    assert alone.seen("beside_the_step") == [{"has_waited": False, "warnings": []}]


def test_an_early_write_is_never_restored_torn(alone):
    (rank,) = alone.seen("early_write")
    assert rank["values"] == [rank["step"]]


def test_an_fp8_weight_comes_back_exactly(alone):
    assert alone.seen("fp8") == [[False, True]]


@pytest.mark.parametrize("trial", TRIALS)
def test_the_trainers_time_and_memory_beside_the_prediction(kind, trial, tmp_path, capsys):
    if kind == "cpu" and trial != "experts":
        pytest.skip("One trial keeps this test alive on the CPU.")
    try:
        device, is_known = detect_device() if kind == "cuda" else "cpu", True
    except InputError:  # Allocated memory is the same on any GPU.
        device, is_known = "a100-sxm-80gb", False
    width, (changes, recompute) = WIDTH[kind], TRIALS[trial]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 16 * width}
    model = {"model_type": "llama", "num_hidden_layers": 6, "num_attention_heads": 8, **sizes, **changes}
    model["num_key_value_heads"] = 8
    job = Job(model, device=device, devices=1, global_batch=8, seq_len=2 * width, framework="torch")
    pins = {"micro_batch": 2, "recompute": recompute}
    trials = Trials(work_dir=tmp_path, max_trials=1, budget_s=LIMIT_S[kind])
    predicted, measured = search(job, **pins).layouts[0], measured_search(job, trials, **pins).layouts[0]
    assert measured.measured, f"See the logs in {tmp_path}."
    assert (measured.layout, measured.memory_measured) == (predicted.layout, kind == "cuda")
    report = (
        f"{trial}, predicted for {device}: a step takes {measured.step_time_s:.4f} s against {predicted.step_time_s:.4f}, "
        f"and {measured.peak_allocated_gib:.2f} GiB against {predicted.peak_allocated_gib:.2f}"
    )
    if kind == "cuda":
        with capsys.disabled():
            print(
                f"\n{report}",
                "" if is_known else "(this GPU is no built-in device, so the times will differ)",
            )
        assert measured.peak_allocated_gib == pytest.approx(predicted.peak_allocated_gib, rel=0.15), report
