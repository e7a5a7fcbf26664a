import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import hf_runtime
from hf_runtime._notice.agreement import Agreement
from hf_runtime._peers import joining, links
from hf_runtime._peers.tree import Tree, children_of
from runtime_harness import on_ranks, run, unshare, until

torch = pytest.importorskip("torch")
dist = torch.distributed


@pytest.fixture(params=["tcp", "store", "mixed"])
def store(request, monkeypatch):
    dial = joining._dial

    def some_are_refused(address, secret, rank):
        if request.param == "store" or (request.param == "mixed" and rank % 3 == 0):
            raise ConnectionRefusedError
        return dial(address, secret, rank)

    monkeypatch.setattr(joining, "_dial", some_are_refused)
    monkeypatch.setattr("hf_runtime._peers.tree._LINGER_S", 0.01)
    return dist.TCPStore("127.0.0.1", 0, is_master=True)


def together(size, function):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, range(size)))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 100, 16384])
def test_every_rank_has_one_parent_and_few_links(size):
    children = [children_of(rank, size) for rank in range(size)]
    assert sorted(child for each in children for child in each) == list(range(1, size))
    assert all(child & (child - 1) == rank for rank, each in enumerate(children) for child in each)
    assert max(len(each) + (rank > 0) for rank, each in enumerate(children)) == (size - 1).bit_length()


def test_each_rank_gets_its_own_answer_however_large(store):
    def rank_main(rank):
        tree = Tree(store, rank, 7)
        gathered = tree.gather(bytes([rank]) * (9 << 20 if rank == 3 else rank))
        answer = tree.scatter([each + b"!" for each in gathered])
        return set(answer), len(answer)

    expected = [({rank, 33} if rank else {33}, 1 + (9 << 20 if rank == 3 else rank)) for rank in range(7)]
    assert together(7, rank_main) == expected


def test_votes_agree_and_leave_no_keys_behind(store):
    def rank_main(rank):
        agreement = Agreement(store, rank, 7)
        return [agreement.vote(rank == 5 and call == 20) for call in range(23)], agreement.meet(60)

    assert together(7, rank_main) == [([False] * 21 + [True] * 2, True)] * 7
    assert store.num_keys() < 40


def test_a_late_rank_is_named(store, monkeypatch):
    agreements = together(4, lambda rank: Agreement(store, rank, 4))
    monkeypatch.setattr(links, "TIMEOUT_S", 0.5)
    for rank in range(3):
        agreements[rank].vote(False)
    with pytest.raises(RuntimeError, match="timed out waiting for rank 3"):
        agreements[2].vote(False)


def test_an_offer_left_by_an_earlier_attempt_is_outlived():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with socket.socket() as closed, ThreadPoolExecutor(1) as pool:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        store.set("offer/0", f'{{"host": "127.0.0.1", "port": {port}, "secret": "00", "name": "old"}}')
        child = pool.submit(Tree, store, 1, 2)
        until(lambda: store.check(["old/1/asks"]))
        assert isinstance(Tree(store, 0, 2).children[0], links.SocketLink)
        child.result()


def test_a_client_without_the_secret_is_turned_away_and_the_port_closes():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(Tree, store, 0, 2)
        until(lambda: store.check(["offer/0"]))
        address = ("127.0.0.1", json.loads(store.get("offer/0"))["port"])
        with pytest.raises(ConnectionError):
            joining._dial(address, b"another job's secret", 1)
        Tree(store, 1, 2).gather(b"real")
        assert parent.result().gather(b"") == [b"", b"real"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def counts_sockets(rank, folder):
    dist.barrier()
    before = psutil.Process().num_fds()
    hf_runtime.should_suspend()
    checkpointer = hf_runtime.Checkpointer(folder)
    checkpointer.restore({})
    return psutil.Process().num_fds() - before


def test_a_rank_holds_a_descriptor_for_each_link_and_no_more(tmp_path):
    assert on_ranks(6, counts_sockets, tmp_path) == [6, 2, 4, 2, 4, 2]


def loses_a_rank(rank, folder):
    """The lost rank is a process of its own, so that the harness's survives to report."""
    store = dist.FileStore(f"{folder}/votes", -1)
    if rank == 3:
        if (pid := os.fork()) == 0:
            agreement = Agreement(store, rank, 4)
            agreement.vote(False)
            if os.fork() == 0:  # a data-loader worker that outlives it
                until(lambda: store.add("told", 0) == 3)
                os._exit(0)
            signal.raise_signal(signal.SIGKILL)
        return os.waitpid(pid, 0)[1]
    agreement = Agreement(store, rank, 4)
    with pytest.raises(RuntimeError) as caught:
        for _ in range(3):
            agreement.vote(False)
    store.add("told", 1)
    return str(caught.value)


def test_every_rank_hears_which_one_was_killed(tmp_path):
    told = "Connection closed by peer: rank 3 has gone."
    assert on_ranks(4, loses_a_rank, tmp_path) == [told] * 3 + [signal.SIGKILL]


JOB = """
import os, sys, torch, torch.distributed as dist, hf_runtime
from torch.testing._internal.distributed import fake_pg  # for NCCL, which finds its own way
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("fake", store=store, rank=rank, world_size=size)
del store
hf_runtime.start()
if rank == 3:
    os.kill(os.getpid(), 15)
assert [hf_runtime.should_suspend() for _ in range(2)] == [False, True]
hf_runtime.Checkpointer(sys.argv[1]).save(1, {"x": torch.ones(2)})
(agreement,) = hf_runtime._notice.agreement._agreements.values()
tree = getattr(agreement._ballot, "_tree", agreement._ballot)
os.write(1, f"{rank}:{type(tree._parent).__name__} ".encode())
dist.destroy_process_group()
"""
NODES = """
set -e; cd "$1"; ip link set lo up; ip addr add 10.9.0.1/32 dev lo
echo "127.0.1.1 master" > hosts0; echo "10.9.0.1 master" > hosts1; mount --bind hosts0 /etc/hosts
export MASTER_ADDR=master MASTER_PORT=29500 WORLD_SIZE=4 HF_RUNTIME_BACKEND=signals
for n in 1 2; do
  mkfifo ready$n wired$n
  unshare -nm sh -ec "echo > ready$n; read _ < wired$n; mount --bind hosts1 /etc/hosts; ip link set lo up
    ip addr add 10.9.$n.2/24 dev eth0; ip link set eth0 up; ip route add 10.9.0.1 via 10.9.$n.1
    RANK=$((n + 1)) exec $2 job.py saved" & nodes="$nodes $!"
  read _ < ready$n; ip link add v$n type veth peer name eth0 netns $!
  ip addr add 10.9.$n.1/24 dev v$n; ip link set v$n up; echo > wired$n
done
RANK=1 $2 job.py saved & nodes="$nodes $!"
RANK=0 $2 job.py saved
for each in $nodes; do wait $each; done
"""


def test_nodes_that_reach_only_a_master_whose_name_is_loopback_to_itself(tmp_path):
    prefix = unshare("--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    (tmp_path / "job.py").write_text(JOB)
    parents = run([*prefix, "sh", "-c", NODES, "sh", tmp_path, sys.executable]).stdout.split()
    assert sorted(parents) == ["0:NoneType", "1:SocketLink", "2:SocketLink", "3:StoreLink"]
