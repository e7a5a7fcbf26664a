import multiprocessing
import os
import pickle
import random
import socket
import time

import psutil
import pytest

from dist_support import python
from hf_dist_npu import (
    BackendError,
    CustomProcessGroup,
    DistributedConfig,
    collect_process_errors,
    distributed_error_handler,
)
from hf_dist_npu._backend import accelerator, leases
from hf_dist_npu._pypto.groups import checked

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def run_ranks(body, count, make_queue=FORK.Queue, **options):
    @distributed_error_handler
    def rank_main(logical_rank_id, error_queue):
        body(logical_rank_id)

    errors = make_queue()
    processes = [FORK.Process(target=rank_main, args=(rank, errors)) for rank in range(count)]
    for process in processes:
        process.start()
    collect_process_errors(processes, errors, **options)


@pytest.mark.parametrize(
    ("listed", "size", "devices", "port"),
    [
        (None, 2, [0, 1], 5000),
        (None, 0, [], 50001),
        ("  ", 1, [0], 5000),
        ("4,5", 8, [4, 5], 5004),
        (" 7 , 3,\r\n", 0, [7, 3], 5007),
        ("60536", 0, [60536], 50001),
    ],
)
def test_devices_and_port_follow_the_list(monkeypatch, listed, size, devices, port):
    monkeypatch.setattr(leases, "lease_port", lambda preferred: (preferred, None))
    if listed is not None:
        monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", listed)
    config = DistributedConfig(size)
    assert (config.physical_device_ids, config.master_port) == (devices, port)
    assert (config.world_size, config.logical_ranks) == (len(devices), list(range(len(devices))))
    assert [config.get_physical_device_id(rank) for rank in config.logical_ranks] == devices
    for rank in (-1, len(devices)):
        with pytest.raises(ValueError, match="out of range"):
            config.get_physical_device_id(rank)


@pytest.mark.parametrize(
    ("listed", "fault"),
    [
        ("a,b", "'a' is not"),
        ("1,,2", "'' is not"),
        ("1,01", "repeated"),
        ("0,-1", "negative"),
        ("0,4", "only 4"),
    ],
)
def test_a_bad_device_list_names_its_fault(monkeypatch, listed, fault):
    monkeypatch.setattr(accelerator.Accelerator, "device_count", lambda self: 4)
    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", listed)
    with pytest.raises(ValueError, match=f"TILE_FWK_DEVICE_ID_LIST.*{fault}"):
        DistributedConfig()


def test_a_port_that_is_taken_or_promised_gives_way(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", str(port - 5000))
        moved = DistributedConfig()
    assert pickle.loads(pickle.dumps(moved)).master_port == moved.master_port != port
    promised = DistributedConfig()
    other_run = python(
        "-c", f"from hf_dist_npu._backend.leases import lease_port; print(lease_port({port})[0])"
    )
    assert promised.master_port == port != int(other_run.stdout)


def test_a_forced_backend_that_is_missing_is_an_error(monkeypatch):
    monkeypatch.setattr(
        accelerator.Accelerator, "device_count", lambda self: None if self.backend == "gloo" else 0
    )
    for backend in ("hccl", "NCCL"):
        with pytest.raises(BackendError, match=backend.lower()):
            DistributedConfig(2, backend=backend)
    assert DistributedConfig(2, backend="auto").backend == "gloo"
    monkeypatch.setenv("HF_DIST_BACKEND", "mpi")
    with pytest.raises(ValueError, match="HF_DIST_BACKEND"):
        DistributedConfig(2)


def test_ranks_join_get_their_groups_and_tear_down_twice_over(monkeypatch):
    import torch
    import torch.distributed as dist

    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", "4,5,6")
    config = DistributedConfig()

    def body(rank):
        groups = [("low", [0, 1]), ("high", (2, 1))]
        with config.communicators(rank, dict(groups[:: -1 if rank == 2 else 1])) as names:
            own = [["low"], ["low", "high"], ["high"]][rank]
            assert names == [config.get_group(name).group_name for name in own]
            assert os.environ["TILE_FWK_DEVICE_ID"] == str(4 + rank)
            x = torch.tensor(rank)
            dist.all_reduce(x, group=config.get_group(own[0])) if rank < 2 else None
            assert x == [1, 1, 2][rank]
            assert (DistributedConfig.new_group_and_get_name(rank, [0, 2]) is None) == (rank == 1)
            assert CustomProcessGroup().get_hccl_comm_name(rank) == dist.group.WORLD.group_name
            dist.barrier()
        assert not dist.is_initialized()
        assert len(config.init_hccl_comm(rank)) == 1
        dist.barrier()

    run_ranks(body, 3, timeout_s=100)


def test_the_default_master_listens_on_loopback_only():
    config = DistributedConfig(2)

    def body(rank):
        with config.communicators(rank):
            own = psutil.Process().net_connections("tcp")
            listening = {each.laddr for each in own if each.status == "LISTEN"}
            assert {each.ip for each in listening} == {"127.0.0.1"}
            assert rank or config.master_port in {each.port for each in listening}

    run_ranks(body, 2, timeout_s=100)


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        ([], "empty"),
        ([0, 0], "repeated"),
        ([0, 2], "out of range"),
        ([-1], "out of range"),
        ("01", "numbers"),
    ],
)
def test_a_bad_group_fails_without_waiting_for_other_ranks(monkeypatch, ranks, fault):
    monkeypatch.setattr("hf_dist_npu._pypto.config._TELL_OTHERS_S", 0.05)
    with pytest.raises(ValueError, match=f"'tp'.*{fault}"):
        DistributedConfig(2).init_hccl_comm(1, {"tp": ranks})


def test_groups_are_accepted_exactly_when_they_are_sound():
    seeded = random.Random(0)
    for _ in range(500):
        ranks = [seeded.randrange(-1, 5) for _ in range(seeded.randrange(4))]
        if ranks and len(set(ranks)) == len(ranks) and set(ranks) <= set(range(4)):
            assert checked({"g": ranks}, 4) == {"g": sorted(ranks)}
        else:
            with pytest.raises(ValueError, match="'g'"):
                checked({"g": ranks}, 4)


@pytest.mark.parametrize(("odd", "fault"), [([1], "Groups differ between ranks"), ([9], "out of range")])
def test_groups_that_differ_between_ranks_fail_on_all_of_them(odd, fault):
    config = DistributedConfig(2)

    def body(rank):
        with pytest.raises(ValueError, match=fault):
            config.init_hccl_comm(rank, {"tp": odd if rank else [0, 1]})
        config.init_hccl_comm(rank)
        with pytest.raises(ValueError, match=fault):
            config.new_group_and_get_name(rank, odd if rank else [0, 1])

    run_ranks(body, 2, timeout_s=100)


def test_under_a_launcher_each_rank_may_make_its_own_config(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, hf_dist_npu\n"
        "with hf_dist_npu.DistributedConfig(2).communicators(int(os.environ['RANK'])) as names: print(names)"
    )
    assert python("-m", "hf_spawn", "--nproc-per-node=2", tmp_path / "job.py").stdout.count("['1']") == 2


def test_a_rank_that_waits_alone_says_for_what():
    with pytest.raises(TimeoutError, match="Rank 0 did not open"):
        DistributedConfig(2, timeout_s=0.1).init_hccl_comm(1)


def test_the_handler_reports_and_raises_again():
    @distributed_error_handler
    def fails(config, logical_rank_id, error_queue=None):
        pytest.fail("wrong sum")

    errors = FORK.SimpleQueue()
    with pytest.raises(pytest.fail.Exception):
        fails(None, 3, error_queue=errors)
    rank, message, text = errors.get()
    assert (rank, message, "in fails" in text) == (3, "wrong sum", True)
    with pytest.raises(TypeError, match="error_queue"):
        distributed_error_handler(lambda logical_rank_id: None)


@pytest.mark.parametrize("make_queue", [FORK.Queue, FORK.SimpleQueue])
def test_no_report_is_lost_however_long(make_queue):
    def body(rank):
        raise ValueError(str(rank) * 700_000)

    with pytest.raises(AssertionError) as caught:
        run_ranks(body, 4, make_queue)
    assert all(str(rank) * 700_000 in str(caught.value) for rank in range(4))


def test_the_first_cause_comes_before_echoes_and_stuck_ranks_are_ended():
    echoed = FORK.Event()

    def body(rank):
        if rank == 0:
            echoed.set()
            raise RuntimeError("Connection closed by peer")
        echoed.wait()
        os._exit(7) if rank == 1 else time.sleep(999)

    with pytest.raises(
        AssertionError, match=r"(?s)^Rank 1 ended with exit code 7.*Rank 0.*killed: ranks \[2\]"
    ):
        run_ranks(body, 3)
