import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import hf_runtime
from hf_runtime._notice.agreement import Agreement
from hf_runtime._peers import joining, links
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import Tree, children_of
from runtime_harness import needs_root, on_ranks, run, unshare, until

torch = pytest.importorskip("torch")
dist = torch.distributed
SECRETS = Secrets(Path("/proc/no-folder"))


@pytest.fixture(params=["tcp", "store", "mixed"])
def store(request, monkeypatch):
    dial = joining._Guest._by_tcp

    def some_are_refused(guest, *arguments):
        if request.param == "store" or (request.param == "mixed" and guest._rank % 3 == 0):
            raise ConnectionRefusedError
        return dial(guest, *arguments)

    monkeypatch.setattr(joining._Guest, "_by_tcp", some_are_refused)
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
        tree = Tree.join(store, SECRETS, rank, 7)
        gathered = tree.gather(bytes([rank]) * (9 << 20 if rank == 3 else rank))
        answer = tree.scatter([each + b"!" for each in gathered])
        return set(answer), len(answer)

    expected = [({rank, 33} if rank else {33}, 1 + (9 << 20 if rank == 3 else rank)) for rank in range(7)]
    assert together(7, rank_main) == expected


def test_votes_agree_and_leave_no_keys_behind(store):
    def rank_main(rank):
        agreement = Agreement(Tree.join(store, Secrets(None), rank, 7))
        return [agreement.vote(rank == 5 and call == 20) for call in range(23)], agreement.meet(60)

    assert together(7, rank_main) == [([False] * 21 + [True] * 2, True)] * 7
    assert store.num_keys() < 40


def test_a_late_rank_is_named(store, monkeypatch):
    agreements = together(4, lambda rank: Agreement(Tree.join(store, Secrets(None), rank, 4)))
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
        store.set("offer/0", f'{{"host": "127.0.0.1", "port": {port}, "name": "00"}}')
        child = pool.submit(Tree.join, store, SECRETS, 1, 2)
        until(lambda: store.check(["00/1/asks"]))
        assert isinstance(Tree.join(store, SECRETS, 0, 2).children[0], links.SocketLink)
        child.result()


def offered(store):
    until(lambda: store.check(["offer/0"]))
    return "127.0.0.1", json.loads(store.get("offer/0"))["port"]


class Guessed(Secrets):
    """Knows all that the store holds, but cannot leave a file of ours."""

    @contextlib.contextmanager
    def left_in(self, place, name):
        yield b""


@pytest.fixture
def one_try(monkeypatch):
    monkeypatch.setattr(joining, "_TRIES", 1)


def test_a_rank_without_the_secret_is_turned_away_and_the_port_closes(store, one_try, tmp_path, monkeypatch):
    monkeypatch.setattr(SECRETS, "_places", [tmp_path])  # other jobs leave theirs in /dev/shm
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(Tree.join, store, SECRETS, 0, 2)
        address = offered(store)
        with pytest.raises(hf_runtime.ClusterError, match=r"cannot prove to rank 0.*set HF_RUNTIME_SECRET"):
            Tree.join(store, Guessed(Path("/proc/no-folder")), 1, 2)
        Tree.join(store, SECRETS, 1, 2).gather(b"real")
        assert parent.result().gather(b"") == [b"", b"real"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    assert not list(tmp_path.iterdir())


@needs_root
def test_a_secret_that_another_user_left_proves_nothing(tmp_path):
    with SECRETS.left_in(0, name := os.urandom(16)) as secret:
        assert SECRETS.found_in(0, name) == secret
        (path,) = Path("/dev/shm").glob(f".*{name.hex()}")
        assert oct(path.stat().st_mode) == "0o100600"
        os.chown(path, 65534, 65534)
        assert SECRETS.found_in(0, name) is None


def test_nodes_that_share_only_the_checkpoint_folder_or_a_given_secret_can_link(
    tmp_path, monkeypatch, one_try
):
    def link(*secrets):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        return together(2, lambda rank: Tree.join(store, secrets[rank], rank, 2).gather(b"x"))[0]

    nodes = [Secrets(tmp_path / "saved") for _ in range(2)]
    for node, secrets in enumerate(nodes):
        (own := tmp_path / str(node)).mkdir()
        secrets._places = [own, own, tmp_path / "saved", own]
    assert link(*nodes) == [b"x", b"x"]
    assert not list(tmp_path.glob("*/.*"))
    monkeypatch.setenv("HF_RUNTIME_SECRET", "as long as it has to be")
    assert link(Secrets(tmp_path / "a"), Secrets(tmp_path / "b")) == [b"x", b"x"]
    monkeypatch.setenv("HF_RUNTIME_SECRET", "short")
    with pytest.raises(hf_runtime.ClusterError, match="at least 16 characters"):
        Secrets(tmp_path)


def test_a_greeting_for_a_swapped_address_cannot_be_passed_on(one_try):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ThreadPoolExecutor(2) as pool, socket.create_server(("127.0.0.1", 0)) as relay:
        parent = pool.submit(Tree.join, store, SECRETS, 0, 2)
        address, real = offered(store), store.get("offer/0")
        store.set("offer/0", json.dumps(json.loads(real) | {"port": relay.getsockname()[1]}))
        child = pool.submit(Tree.join, store, SECRETS, 1, 2)
        with relay.accept()[0] as victim, socket.create_connection(address) as onward:
            onward.sendall(victim.recv(1000))
            assert onward.recv(1000) == bytes(32)
            store.set("offer/0", real)
            relay.close()
        assert isinstance(parent.result().children[0], links.SocketLink)
        child.result()


def test_the_store_neither_shows_nor_changes_a_message_that_goes_through_it():
    store, key = dist.HashStore(), os.urandom(32)
    sender, receiver = (links.StoreLink(7, key, store, "c", has_dialled=each) for each in (True, False))
    sender.send(b"the weights")
    first = store.get("c/1/0")
    assert b"weights" not in first
    assert receiver.receive() == b"the weights"
    sender.send(b"the moments")
    genuine = store.get("c/1/1")
    for forged in (first, *(genuine[:at] + bytes([genuine[at] ^ 1]) + genuine[at + 1 :] for at in (5, 30))):
        again = links.StoreLink(7, key, store, "c", has_dialled=False)
        store.set("c/1/0", first), store.set("c/1/1", forged)
        again.receive()
        with pytest.raises(links.PeerError, match="from rank 7 was changed on its way"):
            again.receive()


def test_idle_and_stray_connections_are_not_waited_for(monkeypatch):
    monkeypatch.setattr(links, "TIMEOUT_S", 60)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        parent = pool.submit(Tree.join, store, SECRETS, 0, 2)
        address = offered(store)
        for number in range(300):
            stray = stack.enter_context(socket.create_connection(address))
            stray.sendall([b"", b"G", b"GET / HTTP/1.1\r\n" * 9][number % 3])
        Tree.join(store, SECRETS, 1, 2)
        assert isinstance(parent.result().children[0], links.SocketLink)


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
            agreement = Agreement(Tree.join(store, Secrets(None), rank, 4))
            agreement.vote(False)
            if os.fork() == 0:  # a data-loader worker that outlives it
                until(lambda: store.add("told", 0) == 3)
                os._exit(0)
            signal.raise_signal(signal.SIGKILL)
        return os.waitpid(pid, 0)[1]
    agreement = Agreement(Tree.join(store, Secrets(None), rank, 4))
    with pytest.raises(RuntimeError) as caught:
        for _ in range(3):
            agreement.vote(False)
    store.add("told", 1)
    return str(caught.value)


def test_every_rank_hears_which_one_was_killed(tmp_path):
    told = "Rank 3 has gone."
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
