"""The example manifests, under a real API server and Job controller."""

import contextlib
import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from runtime_harness import run
from runtime_kubernetes import PATH, Cluster, Kubelet

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]
EXAMPLES = Path(__file__).resolve().parents[4] / "examples"
MANIFESTS = {"train-job.yaml": 1, "train-nodes.yaml": 2}
STEPS = ["--steps", "200"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("kubernetes"), stack)


@pytest.fixture(scope="module")
def last_line(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    command = [
        "hf-spawn",
        "--standalone",
        "--nproc-per-node",
        2,
        EXAMPLES / "train.py",
        "--checkpoints",
        folder,
    ]
    return re.findall(r"step \d+ loss .*", run([*command, *STEPS], PATH=PATH, OMP_NUM_THREADS=1).stdout)[-1]


@pytest.mark.parametrize("manifest", MANIFESTS)
@pytest.mark.parametrize("release", [f"1.{minor}" for minor in range(31, 38)])
def test_the_manifests_pass_the_schemas(manifest, release):
    command = ["kubernetes-validate", "--strict", "--kubernetes-version", release, EXAMPLES / manifest]
    assert "passed" in run(command, PATH=PATH).stdout


@pytest.mark.parametrize(
    ("manifest", "evicted"), [("train-job.yaml", 0), ("train-nodes.yaml", 0), ("train-nodes.yaml", 1)]
)
def test_an_eviction_saves_is_no_failure_and_the_next_pods_resume(
    cluster, last_line, tmp_path, manifest, evicted
):
    nodes = MANIFESTS[manifest]

    def for_two_cpus(command):
        return [
            "env",
            "OMP_NUM_THREADS=1",
            *(str(2 // nodes) if word == "8" else word for word in command),
            *STEPS,
            *(["--checkpoints", f"s3://checkpoints/evicted-{evicted}"] * (nodes > 1)),
        ]

    def wait(done):
        deadline = time.monotonic() + 400
        while not done(pods := kubelet.sync()):
            assert time.monotonic() < deadline and set(kubelet.statuses.values()) <= {0, 75}, kubelet.log()
            time.sleep(0.3)
        return sorted(pod["metadata"]["name"] for pod in pods)

    with contextlib.closing(
        Kubelet(cluster, f"test-{nodes}-{evicted}", tmp_path, EXAMPLES, for_two_cpus)
    ) as kubelet:
        kubelet.kubectl("apply", "--validate=strict", "-f", EXAMPLES / manifest)
        first_pods = wait(lambda _: "step 20 " in kubelet.log())
        kubelet.evict(first_pods[evicted])
        wait(lambda _: kubelet.get("jobs")[0]["status"].get("completionTime"))
        (job,) = kubelet.get("jobs")
    assert list(kubelet.statuses.values()) == [75] * nodes + [0] * nodes, kubelet.log()
    assert (job["status"].get("failed", 0), job["status"]["succeeded"]) == (0, nodes)
    assert int(re.findall(r"resumed after step (\d+)", kubelet.log())[0]) >= 20
    assert last_line in kubelet.log()
    if nodes > 1:
        assert "from the checkpoint s3://checkpoints/" in kubelet.log()
        return  # its history has gone with the pod
    watch = subprocess.run(
        ["hf-watch", "report", tmp_path / "logs", "--json"], env={"PATH": PATH}, capture_output=True
    )
    assert [json.loads(watch.stdout)[key] for key in ("steps", "suspends", "restarts")] == [200, 1, 0]
