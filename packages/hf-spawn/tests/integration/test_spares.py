"""Who runs and who waits, with several launchers on loopback."""

import re
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from hf_spawn._rendezvous.backends.base import PROTOCOL
from spawn_jobs import free_port, needs_torch, wait_until

pytestmark = needs_torch
LOST_AFTER_S = 5
SCRIPT = """
    import socket
    socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
    print("node", os.environ["GROUP_RANK"], "of", os.environ["GROUP_WORLD_SIZE"], "attempt", attempt)
    while not Path("enough").exists():
        if Path(f"fail-{attempt}").exists():
            sys.exit(1)
        time.sleep(0.02)
"""
SPARE = "hf-spawn: waiting as a spare"


class Nodes:
    """The launcher called NAME is healthy until the file broken-NAME exists."""

    def __init__(self, jobs):
        self.jobs, self.port = jobs, free_port()
        jobs.write(SCRIPT)

    def start(self, name, *flags, conf="", endpoint=None):
        settings = f"keep_alive_interval=1,keep_alive_max_attempt={LOST_AFTER_S},last_call_timeout=1,{conf}"
        flags += ("--rdzv-conf", settings.strip(","), "--rdzv-endpoint", endpoint or f"127.0.0.1:{self.port}")
        flags += ("--health-check", f"echo >> checked-{name}; test ! -e broken-{name}", "--max-restarts", 2)
        return self.jobs.launch(
            *flags, "--no-python", sys.executable, "-u", "train.py", torch=True, env={"PYTHONPATH": "plugins"}
        )

    def static(self, node_rank, nodes):
        return self.start(node_rank, "--nnodes", nodes, "--node-rank", node_rank)

    def elastic(self, name, conf=None, nodes=2, **options):
        flags = ["--nnodes", nodes, "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1"]
        return self.start(name, *flags, conf=conf or f"is_host={int(name == 'host')}", **options)

    def touch(self, name):
        (self.jobs.folder / name).touch()

    def checks(self, name):
        return len((self.jobs.folder / f"checked-{name}").read_text())

    def wait_for_tickets(self, count):
        from torch.distributed import TCPStore

        store = TCPStore("127.0.0.1", self.port)
        assert wait_until(lambda: store.check([f"{PROTOCOL}/none/lobby/0/ticket/{count}"]))


@pytest.fixture
def nodes(jobs):
    return Nodes(jobs)


def test_a_static_job_survives_a_launcher_started_twice_and_one_restarted(nodes):
    nodes.touch("enough")
    zero, one = nodes.static(0, 3), nodes.static(1, 3)
    nodes.wait_for_tickets(2)
    assert "two launchers have --node-rank 1" in nodes.static(1, 3).wait(1).output
    one.process.kill()
    for node, job in enumerate([zero, nodes.static(1, 3), nodes.static(2, 3)]):
        assert job.wait(0).starting("node") == [f"node {node} of 3 attempt 0"]


@pytest.mark.stress
def test_a_static_job_survives_node_0_being_restarted_while_it_waits(nodes):
    nodes.touch("enough")
    zero, one = nodes.static(0, 3), nodes.static(1, 3)
    nodes.wait_for_tickets(2)
    zero.close()
    for node, job in enumerate([nodes.static(0, 3), one, nodes.static(2, 3)]):
        assert job.wait(0).starting("node") == [f"node {node} of 3 attempt 0"]


def store_of_the_manual(nodes):
    manual = (Path(__file__).parents[4] / "docs/reference/nodes.md").read_text()
    (code,) = re.findall(r'^python -c "(.*TCPStore.*)"$', manual, re.MULTILINE)
    nodes.jobs.command(sys.executable, "-c", code.replace("29400", str(nodes.port)))
    return {"conf": "is_host=0"}


def file_store(nodes):
    return {"conf": "store_type=file", "endpoint": str(nodes.jobs.folder / "store")}


@pytest.mark.parametrize("store", [store_of_the_manual, pytest.param(file_store, marks=pytest.mark.stress)])
def test_with_the_store_outside_a_spare_replaces_node_0_and_the_store_serves_the_next_run(nodes, store):
    where = store(nodes)
    pair = [nodes.elastic(name, **where) for name in "ab"]
    zero, one = sorted(pair, key=lambda job: job.expect("node"))
    spare = nodes.elastic("spare", **where)
    spare.expect(SPARE)
    zero.process.kill()
    spare.expect("node 0 of 2 attempt 1")
    one.expect("node 1 of 2 attempt 1")
    nodes.touch("enough")
    spare.wait(0)
    assert re.search(r"node 0 \(host .*\) was lost", one.wait(0).output)
    assert nodes.elastic("again", nodes="1:2", **where).wait(0).starting("node") == ["node 0 of 1 attempt 0"]


def test_a_sick_store_host_gives_its_place_to_the_spare_that_is_still_healthy(nodes):
    host, other = nodes.elastic("host"), nodes.elastic("other")
    other.expect("node 1 of 2 attempt 0")
    stale = nodes.elastic("stale")
    stale.expect(SPARE)
    for name in ("broken-host", "broken-stale", "fail-0"):
        nodes.touch(name)
    host.expect("This node runs no ranks")
    fresh = nodes.elastic("fresh")
    fresh.expect("node 0 of 2 attempt 1")
    assert "failed its health check" in stale.wait(1).output
    nodes.touch("enough")
    assert other.wait(0).starting("node") == ["node 1 of 2 attempt 0", "node 1 of 2 attempt 1"]
    fresh.wait(0)
    assert host.wait(1).starting("node") + stale.starting("node") == ["node 0 of 2 attempt 0"]
    assert [nodes.checks(name) for name in ("host", "other", "stale", "fresh")] == [2, 2, 2, 1]


def test_a_pause_of_the_whole_job_loses_no_node_and_a_restart_needs_no_spare(nodes):
    pair = [nodes.elastic("host"), nodes.elastic("other")]
    for job in pair:
        job.expect("node")
    spare = nodes.elastic("spare")
    spare.expect(SPARE)
    processes = [process for job in (*pair, spare) for process in job.alive()]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)  # the store stops first, so that calls to it are under way
    time.sleep(LOST_AFTER_S + 1)
    for process in reversed(processes):
        process.send_signal(signal.SIGCONT)
        time.sleep(0.05)
    nodes.touch("fail-0")
    for node, job in enumerate(pair):
        job.expect(f"node {node} of 2 attempt 1")
    nodes.touch("enough")
    assert not any("lost" in job.wait(0).output for job in pair)
    assert "finished without needing this node" in spare.wait(0).output
    assert not spare.starting("node")


@pytest.mark.parametrize("flags", [[], ["--local-addr", "0.0.0.0"]])
def test_standalone_listens_on_loopback_only(jobs, flags):
    source = "print('at', os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']); wait_for('go')"
    job = jobs.run(source, "--standalone", *flags, ranks=1, torch=True)
    _, address, port = job.expect("at ")[0].split()
    sockets = [each for process in job.alive() for each in process.net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [each.ip for each in listening if each.port == int(port)] == [socket.gethostbyname(address)]
    assert socket.gethostbyname(address).startswith("127.")


@pytest.mark.stress
def test_nodes_meet_through_a_rendezvous_plug_in(nodes):
    plugin = """
        from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous
        def create(parameters):
            backend, store = c10d_rendezvous_backend.create_backend(parameters)
            handler = dynamic_rendezvous.create_handler(store, backend, parameters)
            handler.get_backend = lambda: "mine"
            return handler
        def find():
            return create
    """
    nodes.jobs.write(plugin, "plugins/mine.py", prelude="")
    nodes.jobs.write("[torchrun.handlers]\nmine = mine:find", "plugins/mine-1.dist-info/entry_points.txt", "")
    nodes.jobs.write("Name: mine\nVersion: 1", "plugins/mine-1.dist-info/METADATA", "")
    flags = ["--nnodes", 2, "--rdzv-backend", "mine", "--local-addr", "127.0.0.1"]
    pair = [nodes.start(name, *flags) for name in "ab"]
    nodes.touch("fail-0")
    for job in pair:
        job.expect("node", 2)
    nodes.touch("enough")
    assert sorted(job.wait(0).starting("node")[1] for job in pair) == [
        f"node {n} of 2 attempt 1" for n in (0, 1)
    ]
