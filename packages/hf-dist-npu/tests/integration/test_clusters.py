"""`bench` and `doctor` on nodes that are network namespaces, with cables of a set rate. They need root."""

import itertools
import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.stress, pytest.mark.timeout(1800)]


class Cluster:
    def __init__(self):
        self._holders = []

    def add_namespace(self):
        hold = ["unshare", "--net", "sh", "-c", "echo; exec sleep 1800"]
        self._holders.append(subprocess.Popen(hold, stdout=subprocess.PIPE))
        assert self._holders[-1].stdout.readline(), "this test needs root, unshare and iproute2"
        self.shell(len(self._holders) - 1, "ip link set lo up")

    def close(self):
        for holder in self._holders:
            holder.kill()
            holder.communicate()

    def inside(self, node, *command):
        return ["nsenter", "--net", "--target", str(self._holders[node].pid), *map(str, command)]

    def shell(self, node, line):
        subprocess.run(self.inside(node, "sh", "-ec", line), check=True)

    def cable(self, a, b, rate):
        self.shell(a, f"ip link add name to{b} type veth peer name to{a} netns {self._holders[b].pid}")
        self.shell(a, f"ip link set to{b} up")
        self.shell(b, f"ip link set to{a} up")
        self.shape(a, b, rate)

    def shape(self, a, b, rate):
        for node, other in ((a, b), (b, a)):
            self.shell(node, f"tc qdisc replace dev to{other} root tbf rate {rate} burst 256k latency 2s")

    def report(self, nodes, *args):
        launcher = [sys.executable, "-m", "hf_spawn", f"--nnodes={nodes}", "--master-addr=10.8.0.1"]
        commands = [
            self.inside(n, *launcher, f"--node-rank={n}", "-m", "hf_dist_npu", *args, "--json")
            for n in range(nodes)
        ]
        launchers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        try:
            report = json.loads(b"".join(each.communicate(timeout=800)[0] for each in launchers))
        finally:
            for each in launchers:
                each.kill()
        assert launchers[0].returncode == (0 if report.get("healthy", True) else 1)
        return report


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


def named(report):
    return [(found["kind"], found["ranks"], found["node"]) for found in report["findings"]]


def on_a_switch(cluster, monkeypatch, rates):
    switch = len(rates)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", f"to{switch}")
    for _ in range(switch + 1):
        cluster.add_namespace()
    cluster.shell(switch, "ip link add name switch type bridge; ip link set switch up")
    for node, rate in enumerate(rates):
        cluster.cable(node, switch, rate)
        cluster.shell(node, f"ip addr add 10.8.0.{node + 1}/24 dev to{switch}")
        cluster.shell(switch, f"ip link set to{node} master switch")


def test_on_three_nodes_bench_runs_and_doctor_names_only_a_slowed_link(cluster, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "home")
    for node in range(3):
        cluster.add_namespace()
        cluster.shell(node, f"ip link add name home type veth; ip addr add 10.8.0.{node + 1} dev home")
        cluster.shell(node, "ip link set home up; ip link set veth0 up")
    for a, b in itertools.combinations(range(3), 2):
        cluster.cable(a, b, "200mbit")
        for node, other in ((a, b), (b, a)):
            cluster.shell(node, f"ip route add 10.8.0.{other + 1} dev to{other}")
    assert cluster.report(3, "bench", "--max-bytes", "1K")["nodes"] == 3
    assert named(cluster.report(3, "doctor", "--network-gbps", 0.2)) == []
    cluster.shape(0, 2, "40mbit")
    assert named(cluster.report(3, "doctor")) == [("link", [0, 2], None)]


def test_by_default_doctor_names_a_node_whose_link_has_half_the_speed(cluster, monkeypatch):
    nodes = switch = 4
    on_a_switch(cluster, monkeypatch, ["22400kbit" if node == 2 else "40mbit" for node in range(nodes)])
    assert named(cluster.report(nodes, "doctor")) == [("device", [2], 2)]
    cluster.shape(2, switch, "40mbit")
    assert named(cluster.report(nodes, "doctor")) == []


def test_of_16_nodes_doctor_names_a_throttled_one_and_sees_when_all_are_slow(cluster, monkeypatch, tmp_path):
    nodes = switch = 16
    on_a_switch(cluster, monkeypatch, ["20mbit" if node == 11 else "100mbit" for node in range(nodes)])

    report = cluster.report(nodes, "doctor", "--output", tmp_path / "before.json")
    assert named(report) == [("device", [11], 11)]
    assert report["rounds"] <= 3
    assert len(report["links"]) <= 3 * nodes / 2

    for node in range(nodes):
        cluster.shape(node, switch, "20mbit")
    flags = ["--baseline", tmp_path / "before.json", "--output", tmp_path / "after.json"]
    assert named(cluster.report(nodes, "doctor", *flags)) == [("cluster", list(range(nodes)), None)]
