"""A real Slurm of five nodes, each a network namespace, running `examples/train.sbatch` with hf-spawn."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from runtime_harness import environment, run

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]
JOB = Path(__file__).parents[1] / "runtime_slurm_job.py"
SBATCH_FILE = Path(__file__).resolve().parents[4] / "examples/train.sbatch"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}
SlurmdSpoolDir={0}/%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PriorityType=priority/multifactor
MinJobAge=900
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[0-4] CPUs=16
PartitionName=all Nodes=n[0-1] Default=YES
PartitionName=requeueing Nodes=n2 GraceTime=150
PartitionName=cancelling Nodes=n[3-4] GraceTime=150 PreemptMode=CANCEL
PartitionName=urgent Nodes=n[2-4] PriorityTier=2 PreemptMode=OFF
"""
DAEMONS = """
hostname head
ip link set lo up
ip link add switch type bridge
ip addr add 10.9.0.1/24 dev switch
ip link set switch up
(echo 127.0.0.1 localhost; echo 10.9.0.1 head; for i in 0 1 2 3 4; do echo 10.9.0.1$i n$i; done) > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
head -c 128 /dev/urandom > munge.key
chmod 600 munge.key
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld
for i in 0 1 2 3 4; do
    mkdir n$i
    ip netns add n$i
    ip link add port$i type veth peer name eth0 netns n$i
    ip link set port$i master switch up
    ip -n n$i addr add 10.9.0.1$i/24 dev eth0
    ip -n n$i link set eth0 up
    ip -n n$i link set lo up
    nsenter --net=/run/netns/n$i unshare --uts sh -c "hostname n$i; slurmd"
done
echo ready
while sleep 600; do :; done
"""
# Bash runs this before the batch script. On a busy machine a second attempt would meet the short limit again.
ON_RESTART = "((${SLURM_RESTART_COUNT:-0} == 0)) || scontrol update JobId=$SLURM_JOB_ID TimeLimit=60"


class Cluster:
    def __init__(self, folder, pid):
        self.folder = folder
        self.enter = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount"]
        self.jobs = {}

    def call(self, *command, **env):
        return run([*self.enter, *command], PATH=PATH, SLURM_CONF=self.folder / "slurm.conf", **env).stdout

    def submit(self, name, *options, **env):
        folder = self.folder / name
        folder.mkdir()
        (folder / "on-restart").write_text(ON_RESTART)
        env["BASH_ENV"] = folder / "on-restart"
        arguments = ["--parsable", f"--chdir={folder}", "--output=log", *options, SBATCH_FILE, JOB, folder]
        job = self.call("sbatch", *arguments, **{"NPROC_PER_NODE": 2, "HF_RUNTIME_STATE_DIR": folder, **env})
        self.jobs[name] = job.strip()

    def preempt(self, name):
        self.started(name)
        node = self.show(name)["NodeList"]
        self.call(
            "sbatch",
            "--partition=urgent",
            "--exclusive",
            f"--nodelist={node}",
            "--output=/dev/null",
            "--wrap=true",
        )
        self.wait(name, (self.folder / name / "saving").exists)

    def show(self, name):
        words = self.call("scontrol", "show", "job", self.jobs[name]).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait(self, name, done):
        deadline = time.monotonic() + 400
        while not done():
            assert time.monotonic() < deadline, self.logs(name)
            time.sleep(0.5)

    def started(self, name):
        path = self.folder / name / "started"
        self.wait(name, lambda: (path.exists() and path.read_text()) or self.has_ended(name))
        assert path.exists(), self.logs(name)
        return json.loads(path.read_text())

    def has_ended(self, name):
        return self.show(name)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def ended(self, name):
        self.wait(name, lambda: self.has_ended(name))
        job = self.show(name)
        return job["JobState"], int(job["Restarts"])

    def logs(self, name):
        paths = [self.folder / "slurmctld.log", self.folder / name / "log"]
        return "\n".join(path.read_text()[-3000:] for path in paths if path.exists())


@pytest.fixture(scope="module")
def cluster():
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "hf-spawn")
    if missing := [tool for tool in tools if not shutil.which(tool, path=PATH)]:
        pytest.fail(
            f"{missing} missing. Install hf-spawn and Debian's slurmctld slurmd slurm-client munge iproute2."
        )
    if os.geteuid() != 0:
        pytest.fail("Slurm's daemons need root.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        (folder / "slurm.conf").write_text(CONFIG.format(folder))
        unshare = ["unshare", "--uts", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        env = environment(PATH=PATH, SLURM_CONF=folder / "slurm.conf")
        daemons = subprocess.Popen(
            [*unshare, "bash", "-ec", DAEMONS], cwd=folder, env=env, stdout=subprocess.PIPE
        )
        stack.enter_context(daemons)
        stack.callback(daemons.kill)
        assert daemons.stdout.readline() == b"ready\n"
        cluster = Cluster(folder, daemons.pid)
        # Slurm looks at time limits twice a minute, so the slow cases run side by side.
        cluster.submit("warned", "--time=10", "--signal=USR2@540")
        cluster.submit("near_the_limit", "--time=10", "--signal=USR2@1", HF_RUNTIME_MARGIN_S=550)
        cluster.submit("timed_out", "--time=1", "--signal=CONT@1", HF_RUNTIME_MARGIN_S=-1000)
        cluster.submit(
            "two_nodes_in_containers",
            "--nodes=2",
            "--time=10",
            "--signal=USR2@540",
            NPROC_PER_NODE=1,
            NO_SCONTROL=1,
        )
        cluster.submit(
            "timed_out_in_a_container",
            "--time=1",
            "--signal=CONT@1",
            HF_RUNTIME_MARGIN_S=-1000,
            NO_SCONTROL=1,
        )
        cluster.submit("preempted_with_a_long_save", "--partition=requeueing", SAVE_S=40)
        cluster.submit("preempted_in_a_container", "--partition=cancelling", "--nodelist=n3", NO_SCONTROL=1)
        for name in ("preempted_with_a_long_save", "preempted_in_a_container"):
            cluster.preempt(name)
        yield cluster


@pytest.fixture(scope="module")
def uninterrupted_loss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run(["hf-spawn", "--standalone", "--nproc-per-node", 2, JOB, folder], PATH=PATH)
    return json.loads((folder / "result").read_text())["loss"]


def test_a_cancelled_job_saves_and_stays_cancelled(cluster):
    cluster.submit("cancelled")
    facts = cluster.started("cancelled")
    assert 4 * 3600 - 400 < facts["left_s"] <= 4 * 3600
    assert (facts["lowered"], cluster.show("cancelled")["Nice"]) == (True, "1000")
    cluster.call("scancel", cluster.jobs["cancelled"])
    assert cluster.ended("cancelled") == ("CANCELLED", 0), cluster.logs("cancelled")
    assert list(cluster.folder.glob("cancelled/checkpoints/step-*/manifest.json")), cluster.logs("cancelled")


@pytest.mark.parametrize("where", [{}, {"NO_SCONTROL": 1}], ids=["on the host", "in a container"])
def test_scancel_during_the_grace_time_does_not_requeue(cluster, where):
    name = f"cancelled_in_grace_{len(where)}"
    cluster.submit(name, "--nodelist=n4", "--partition=cancelling", SAVE_S=10, **where)
    cluster.preempt(name)
    cluster.call("scancel", cluster.jobs[name])
    assert cluster.ended(name) == ("CANCELLED", 0), cluster.logs(name)
    assert list(cluster.folder.glob(f"{name}/checkpoints/step-*/manifest.json")), cluster.logs(name)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "preempted_with_a_long_save",
            "preempted_in_a_container",
            "requeued_by_hand",
            "warned",
            "near_the_limit",
        ),
        *("two_nodes_in_containers", "timed_out", "timed_out_in_a_container"),
    ],
)
def test_an_interrupted_job_saves_requeues_once_and_ends_with_the_same_loss(
    cluster, uninterrupted_loss, name
):
    if name == "requeued_by_hand":
        cluster.submit(name)
        cluster.started(name)
        cluster.call("scontrol", "requeue", cluster.jobs[name])
    assert cluster.ended(name) == ("COMPLETED", 1), cluster.logs(name)
    result = json.loads((cluster.folder / name / "result").read_text())
    assert (result["ranks"], result["loss"]) == (2, uninterrupted_loss)
    assert result["life_state"] == result["resumed_at"] > 0
