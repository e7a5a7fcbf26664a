"""hf-spawn's jobs on a machine whose NVML and /sys are stand-ins."""

import shutil
import signal
from pathlib import Path

import pytest

import numa_nvml
import numa_roots as roots
from spawn_jobs import free_port, jobs, wait_until  # noqa: F401

SOUND = {"used_mib": 700, "ecc": 0, "action": 0}
COUNTER = "machine/sys/class/infiniband/mlx5_0/ports/1/counters/link_downed"
FAILS_ONCE = """
from pynvml import set_gpus
print("attempt", attempt)
if rank == 0 and attempt == 0:
    wait_for("gpus.json.asked-0"), wait_for("gpus.json.asked-1")
    {also}
    set_gpus("gpus.json", {sound}, {sound} | {change})
    sys.exit(3)
if attempt == 0:
    signal.pause()
"""


@pytest.fixture
def machine(jobs):  # noqa: F811
    """Starts a job on two GPUs. The second has `change` when rank 0 fails."""
    root = roots.host(jobs.folder / "machine", 1, 1)
    for minor in range(2):
        roots.gpu(root, f"0000:0{minor + 1}:00.0", 0, minor)
    roots.nic(root, "mlx5_0", "0000:e0:00.0", 0, **{"counters/link_downed": 4})
    numa_nvml.set_gpus(jobs.folder / "gpus.json", SOUND, SOUND)
    site = Path(jobs.hide_torch()["PYTHONPATH"])
    shutil.copy(numa_nvml.__file__, site / "pynvml.py")
    prefix = roots.as_this_machine(root, gpus_granted=range(2))

    def run(change, *flags, also="pass", visible="0,1", source=FAILS_ONCE, torch=False):
        env = {"STAND_IN_GPUS": str(jobs.folder / "gpus.json"), "CUDA_VISIBLE_DEVICES": visible}
        env["PYTHONPATH"] = str(site)
        source = source.format(sound=SOUND, change=change, also=also)
        return jobs.run(source, "--no-bind", *flags, ranks=1, under=prefix, env=env, torch=torch)

    run.site = site
    return run


def health(job):
    return [line.partition("device health: ")[2] for line in job.lines if "device health: " in line]


def test_the_report_says_what_befell_the_devices(machine):
    job = machine({"xids": [48], "ecc": 2, "action": 1}, also=f"Path({COUNTER!r}).write_text('5')").wait(1)
    host = job.failure()["first_cause"]["host"]
    assert health(job) == [
        f"host {host}, GPU 1: Xid 48; 2 uncorrected ECC errors; needs a reset",
        f"host {host}, mlx5_0: port 1 went down 1 time(s)",
        "no fault on 1 GPU(s)",
    ]
    assert [
        (each["device"], len(each["faults"]), each["used_bytes"]) for each in job.failure()["devices"]
    ] == [
        ("GPU 1", 3, 700 << 20),
        ("mlx5_0", 1, None),
        ("GPU 0", 0, 700 << 20),
    ]
    assert wait_until(lambda: not job.alive())


def test_every_nodes_report_has_the_fault_of_a_node_whose_rank_was_only_stopped(machine):
    pytest.importorskip("torch")
    (machine.site / "sitecustomize.py").unlink()
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-preload"]
    nodes = [
        machine({"xids": [79], "lost": True}, *flags, f"--node-rank={n}", visible=str(n), torch=True)
        for n in range(2)
    ]
    for node in nodes:
        fault, rest = health(node.wait(1))
        assert fault.endswith("GPU 1: Xid 79; does not answer (GPU is lost)")
        assert rest == "no fault on 1 GPU(s) and 2 adapter(s)"


def test_a_restart_waits_until_the_memory_is_free(machine):
    job = machine({"used_mib": 40_700}, "--max-restarts=1")
    (line,) = job.expect("hf-spawn: waiting up to 30 s")
    assert line.endswith("free: GPU 1 holds 40000 MiB more than before the job")
    for _ in range(3):  # it goes on asking, and starts no rank
        (job.folder / "gpus.json.asked-1").unlink()
        assert wait_until((job.folder / "gpus.json.asked-1").exists)
    numa_nvml.set_gpus(job.folder / "gpus.json", SOUND, SOUND)
    assert job.wait().starting("attempt") == ["attempt 0", "attempt 1"]
    assert "not free" not in job.output


def test_the_wait_for_memory_has_a_limit(machine):
    with (machine.site / "sitecustomize.py").open("a") as file:
        file.write("\nfrom hf_spawn._launcher import device_health\ndevice_health._MEMORY_WAIT_S = 1")
    job = machine({"used_mib": 40_700}, "--max-restarts=1", torch=True).wait()  # which keeps that file
    assert "waiting up to 1 s" in job.output
    assert "restarting though the devices' memory is not free: GPU 1 holds 40000 MiB" in job.output
    assert job.starting("attempt") == ["attempt 0", "attempt 1"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR2, 75)])
def test_a_signal_ends_the_wait_for_memory(machine, number, status):
    job = machine({"used_mib": 40_700}, "--max-restarts=1")
    job.expect("hf-spawn: waiting up to")
    job.process.send_signal(number)
    assert job.wait(status).starting("attempt") == ["attempt 0"]
    assert "not free" not in job.output


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"hangs": True}, "GPUs: the driver does not answer"),
        ({"signal": int(signal.SIGSTOP)}, "devices: the process that asks them has not answered"),
        ({"signal": int(signal.SIGKILL)}, "devices: the process that asks them has died"),
    ],
)
def test_a_query_that_hangs_or_crashes_stops_neither_the_report_nor_the_restart(machine, change, said):
    job = machine(change, "--max-restarts=1").wait()
    assert health(job)[0].endswith(said)
    assert job.starting("attempt") == ["attempt 0", "attempt 1"]
    assert "waiting up to" not in job.output
    assert wait_until(lambda: not job.alive())


def test_without_nvml_the_gpus_are_not_vouched_for(machine):
    (machine.site / "pynvml.py").write_text("raise ImportError")
    job = machine({}, source="sys.exit(3)").wait(1)
    assert "Is nvidia-ml-py installed?" in job.output
    assert health(job) == ["no fault on 1 adapter(s)"]


def test_the_asking_process_ends_with_a_killed_launcher(machine):
    job = machine({}, source="wait_for('gpus.json.asked-1'); print('ready'); signal.pause()")
    job.expect("ready")
    job.process.kill()
    assert wait_until(lambda: not job.alive())
