"""Who can reach a job's sockets, and that nobody can hold it up through them."""

import contextlib
import socket
import sys

import pytest

from spawn_jobs import free_port, needs_torch

LISTENERS = """
def show_listeners():
    import psutil, torch.distributed as dist
    dist.init_process_group("gloo"); dist.barrier()
    for process in psutil.Process().parent().children():
        for each in process.net_connections("tcp"):
            if each.status == "LISTEN":
                print("on", each.laddr.ip, flush=True)
    dist.barrier()
"""
# Where the host's name is a real address, on which gloo would listen.
OWN_NETWORK = (
    "ip link set lo up && ip address add 10.9.8.7/32 dev lo && echo 10.9.8.7 n1 > hosts && echo 127.0.0.1 localhost "
    '>> hosts && mount --bind hosts /etc/hosts && hostname n1 && exec "$@"'
)


@pytest.fixture
def own_network(jobs):
    under = ["unshare", "--map-root-user", "--net", "--mount", "--uts", "sh", "-c", OWN_NETWORK, "sh"]
    if jobs.command("env", *under, "true").process.wait():
        pytest.skip("needs namespaces, and iproute2")
    return under


@needs_torch
@pytest.mark.parametrize(
    ("flags", "is_private"),
    [([], True), (["--master-addr", "n1", "--master-port", 29500], True), (["--local-addr", "n1"], False)],
)
def test_a_job_on_one_node_listens_on_loopback_unless_it_offers_an_address(
    jobs, own_network, flags, is_private
):
    job = jobs.run(LISTENERS + "show_listeners()", *flags, torch=True, under=own_network).wait(0)
    assert (set(job.starting("on ")) == {"on 127.0.0.1"}) == is_private
    assert ("on 10.9.8.7" in job.lines) != is_private


@needs_torch
def test_a_world_of_the_python_functions_on_localhost_listens_only_there(jobs, own_network):
    source = f"""{LISTENERS}
import os, hf_spawn, torch
def work(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500", RANK=str(rank), WORLD_SIZE="2")
    show_listeners()
hf_spawn.fork(work, nprocs=2)
"""
    job = jobs.command(*own_network, sys.executable, jobs.write(source, prelude="")).wait(0)
    assert set(job.starting("on ")) == {"on 127.0.0.1"}


@needs_torch
def test_idle_connections_hold_up_neither_the_store_nor_a_keeper_nor_the_end(jobs):
    source = """
    import socket, torch.distributed as dist
    name = os.environ["HF_SPAWN_KEEPER_SOCKET"]
    print("name", name); wait_for("go")
    dist.init_process_group("gloo")
    if not os.fork():
        keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        keeper.connect("\\0" + name); Path("connected").touch()
        keeper.send(b"the keeper heard " + keeper.recv(9)); os._exit(0)
    wait_for("connected")
    """
    port, few_files = free_port(), ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh"]
    job = jobs.run(source, "--master-port", port, ranks=1, torch=True, under=few_files)
    name = job.expect("name")[0].split()[1]
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)).connect(f"\0{name}")
        stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET / HTTP/1.1\r\n\r\n")
        (jobs.folder / "go").touch()
        assert "the keeper heard 0" in job.wait(0).output
