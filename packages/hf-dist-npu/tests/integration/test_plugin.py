"""The plugin through pytester, on real gloo ranks. One inner run serves many tests here."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from dist_support import HEAD, own_device_ids, python, recorded

pytest_plugins = ["pytester"]


def test_pytests_features_work_on_every_rank_of_one_lasting_pool(suite, pytester):
    pytester.makeconftest("import pytest\n@pytest.fixture\ndef two(): return 2")
    result = suite(
        """
@pytest.fixture(scope="module")
def once(dist_rank):
    with open(f"once.{dist_rank}", "a") as file:
        file.write("up ")
        yield
        file.write("down")

@pytest.mark.parametrize("n", [1, 2])
def test_sum(n, two, once, tmp_path, dist_tmp_path, dist_device, capsys):
    x = torch.tensor(n, device=dist_device)
    dist.all_reduce(x)
    assert x == n * two
    print("mine")
    assert capsys.readouterr().out == "mine\\n"
    record(f"pid{n}", os.getpid()); record("own", tmp_path); record("shared", dist_tmp_path)

@pytest.mark.distributed(3)
class TestThree:
    def test_size(self): assert dist.get_world_size() == 3

def test_skip(): pytest.skip("inside")
@pytest.mark.skipif(True, reason="marked")
def test_skipif(): 1 / 0
@pytest.mark.xfail(raises=KeyError)
def test_xfail(): {}[0]
@pytest.mark.xfail
def test_xpass(): pass
@pytest.mark.filterwarnings("error")
def test_raises(once):
    with pytest.raises(UserWarning):
        warnings.warn("x")
    print("hello from", dist.get_rank())
    record("last", os.getpid())
""",
        "-rP",
        passed=4,
        skipped=2,
        xfailed=1,
        xpassed=1,
    )
    assert recorded(pytester, "pid1") == recorded(pytester, "pid2") == recorded(pytester, "last")
    assert [len(set(recorded(pytester, name))) for name in ("pid1", "own", "shared")] == [2, 2, 1]
    assert recorded(pytester, "once") == ["up down"] * 2
    result.stdout.fnmatch_lines(["*Captured stdout call [[]rank 1]*", "hello from 1"])


def test_a_failure_crash_or_hang_fails_only_its_own_test(suite, pytester):
    result = suite(
        """
def test_before(): record("before", os.getpid())
def test_assert(dist_rank):
    assert [dist_rank, 5] == [0, 5]
    dist.barrier()
def test_segfault(dist_rank):
    print("last words")
    if dist_rank:
        import ctypes; ctypes.string_at(0)
    dist.barrier()
def test_exit(dist_rank):
    dist_rank or os._exit(0)
    time.sleep(999)
def test_all_exit(): os._exit(0)
def dawdle(): time.sleep(999)
@pytest.mark.distributed(timeout=2)
def test_hang(dist_rank): dawdle() if dist_rank else dist.barrier()
@pytest.mark.timeout(12)
def test_timeout_plugin(): dawdle()
@pytest.fixture
def broken(dist_rank): assert not dist_rank, "no data"
def test_fixture(broken): pass
@pytest.mark.xfail(strict=True)
def test_xfail_on_one(dist_rank): assert not dist_rank
def test_after():
    dist.barrier()
    record("after", os.getpid())
""",
        passed=2,
        failed=6,
        errors=1,
        xfailed=1,
    )
    said = result.said
    assert "[rank 1] assert [1, 5] == [0, 5]" in said["test_assert"]
    assert "At index 0 diff: 1 != 0" in said["test_assert"]
    assert "rank 1 was killed by SIGSEGV" in said["test_segfault"]
    assert "in test_segfault" in said["test_segfault"]
    assert "rank 0 exited" in said["test_exit"]
    assert all(part in said["test_hang"] for part in ("rank 1:", "in dawdle", "in barrier"))
    assert "Timeout" in said["test_timeout_plugin"]
    assert "no data" in said["test_fixture"]
    assert "last words" in result.outlines
    assert not set(recorded(pytester, "before")) & set(recorded(pytester, "after"))


def test_a_call_left_without_a_partner_fails_its_own_test_and_not_the_next(suite):
    result = suite(
        """
def two():
    dist.all_reduce(total := torch.tensor([1.0]))
    assert total == 2
def test_collective(dist_rank): dist_rank or dist.all_reduce(torch.tensor([100.0]), async_op=True)
def test_next(): two()
def test_send(dist_rank): dist_rank or dist.isend(torch.tensor([100.0]), 1)
def test_transfer(dist_rank):
    (dist.recv if dist_rank else dist.send)(x := torch.tensor([7.0 - dist_rank]), 1 - dist_rank)
    assert x == 7
def test_own_group(dist_rank):
    group = dist.new_group([0, 1])
    dist_rank and dist.all_reduce(torch.ones(1), group=group, async_op=True)
def test_started_by_all(): dist.all_reduce(torch.ones(1), async_op=True)
def test_last(): two()
""",
        passed=4,
        failed=3,
    )
    assert "ranks [0] started a collective in the group of ranks [0, 1]" in result.said["test_collective"]
    assert "a send to rank 1 has no receive" in result.said["test_send"]
    assert "ranks [1] started a collective" in result.said["test_own_group"]


def test_stray_connections_to_the_pool_do_not_keep_new_ranks_out(suite, pytester):
    pytester.makeconftest("""
import socket
from hf_dist_npu._pytest import pool
strays, await_ranks = [], pool.Pool._await_ranks
def after_strays(self):
    with pool.socket_address(self._folder) as address:
        for half_a_message in [b"", b"\\0"] * 20:
            strays.append(stray := socket.socket(socket.AF_UNIX))
            stray.connect(address); stray.send(half_a_message)
    await_ranks(self)
pool.Pool._await_ranks = after_strays
""")
    suite("def test_it(): dist.barrier()", passed=1)


def test_a_timeout_while_the_ranks_start_spares_the_next_test(suite):
    suite(
        """
@pytest.mark.timeout(0.5)
def test_impatient(): time.sleep(999)
def test_next(): dist.barrier()
""",
        passed=1,
        errors=1,
    )


def test_groups_environment_and_seeds_do_not_leak(suite, pytester):
    suite(
        """
import psutil
@pytest.fixture(scope="module")
def wide():
    os.environ["WIDE"] = "1"
    return dist.new_group([0, 1])

@pytest.mark.parametrize("n", range(4))
def test_leaky(n, wide):
    assert "LEAK" not in os.environ and "WIDE" in os.environ and "RANK" in os.environ
    assert len(dist.distributed_c10d._world.pg_map) == 2
    dist.barrier(wide)
    record(f"fds{n}", psutil.Process().num_fds())
    record(f"drew{n}", (random.random(), torch.rand(1).item()))
    dist.barrier(dist.new_group([0, 1]))
    os.environ["LEAK"] = "1"; del os.environ["RANK"]
    random.seed(0); torch.manual_seed(0)

def test_destroys_the_world(): dist.destroy_process_group()
def test_has_a_world(): dist.barrier()
""",
        passed=6,
    )
    assert recorded(pytester, "fds1") == recorded(pytester, "fds3")
    assert len({draw for n in range(4) for draw in recorded(pytester, f"drew{n}")}) == 8


def test_too_few_devices_skip_and_bad_markers_are_errors(suite, monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", "7")
    source = """
def test_two(): pass
@pytest.mark.distributed(world_size="4")
def test_size(): pass
@pytest.mark.distributed(ranks=4)
def test_word(): pass
"""
    said = suite(source, skipped=1, errors=2).said
    assert "needs 2 devices" in said["test_two"]
    assert "whole number" in said["test_size"]
    assert "'ranks'" in said["test_word"]


def test_a_missing_forced_backend_is_an_error_and_not_a_skip(suite):
    result = suite("def test_x(): pass", "--distributed-backend=hccl", errors=1)
    assert "torch_npu is not installed" in result.said["test_x"]


def test_ranks_that_cannot_start_say_why(suite, pytester):
    pytester.makeconftest("import os\nassert 'RANK' not in os.environ, 'not on a rank'")
    assert "not on a rank" in suite("def test_x(): pass\ndef test_y(): pass", errors=2).said["test_y"]


def test_loading_the_plugin_does_not_import_torch(pytester):
    pytester.makepyfile(
        "import sys\ndef test_it(): assert 'hf_dist_npu' in sys.modules and 'torch' not in sys.modules"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


# A folder for each device: making it fails if another run is on that device.
EXCLUSIVE = """
@pytest.mark.parametrize("n", range(4))
def test_alone(n):
    mark = Path("device-" + os.environ["TILE_FWK_DEVICE_ID"])
    mark.mkdir()
    time.sleep(0.2)
    dist.barrier()
    mark.rmdir()
    Path(f"used.{mark}").write_text(os.environ["MASTER_PORT"])
"""


def test_xdist_workers_lease_disjoint_devices_and_ports(suite, pytester, monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", ",".join(map(str, own_device_ids(4))))
    suite(EXCLUSIVE, "-n", "2", passed=4)
    ports = recorded(pytester, "used")
    assert (len(ports), len(set(ports))) == (4, 2)


PYPTO_STYLE = """
import multiprocessing, hf_dist_npu
@hf_dist_npu.distributed_error_handler
def rank_main(config, logical_rank_id, error_queue):
    with config.communicators(logical_rank_id):
        dist.barrier()

pytestmark = []
test_alone = pytest.mark.distributed(2)(test_alone)
def test_with_config():
    fork, config = multiprocessing.get_context("fork"), hf_dist_npu.DistributedConfig()
    errors = fork.Queue()
    ranks = [fork.Process(target=rank_main, args=(config, rank, errors)) for rank in config.logical_ranks]
    for rank in ranks:
        rank.start()
    hf_dist_npu.collect_process_errors(ranks, errors)
"""


@pytest.mark.parametrize(
    "rounds", [1, pytest.param(20, marks=[pytest.mark.stress, pytest.mark.timeout(1500)])]
)
def test_two_suites_at_once_with_one_device_list_both_pass(pytester, monkeypatch, rounds):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", ",".join(map(str, own_device_ids(2))))
    pytester.makepyfile(test_inner=HEAD + EXCLUSIVE + PYPTO_STYLE)
    command = [sys.executable, "-m", "pytest", "test_inner.py::test_with_config", "test_inner.py::test_alone"]
    for _ in range(rounds):
        runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        for output in [run.communicate(timeout=250)[0] for run in runs]:
            assert " 5 passed" in output, output


def test_hung_ranks_do_not_outlive_a_killed_pytest(pytester):
    pytester.makepyfile(test_inner=HEAD + "def test_x(): record('pid', os.getpid()); time.sleep(999)")
    environment = {**os.environ, "TMPDIR": str(pytester.path)}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest"], stdout=subprocess.DEVNULL, env=environment
    ) as run:
        while len(recorded(pytester, "pid")) < 2 and run.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    _, alive = psutil.wait_procs(family, timeout=60)
    assert [process for process in alive if process.status() != "zombie"] == []


def test_ranks_are_forks_of_a_fork_server_and_with_dash_s_print_straight_away(pytester):
    source = "def test_x(dist_rank): print('live', dist_rank, Path('/proc/self/cmdline').read_text())"
    pytester.makepyfile(test_inner=HEAD + source)
    output = python("-m", "pytest", "-s", "--strict-config", "-p", "no:cacheprovider").stdout
    assert "hf_spawn._forkserver.server" in output
    assert ("live 0" in output, "live 1" in output, output.count("test session starts")) == (True, True, 1)


def test_a_failure_is_not_lost_to_a_shared_id_a_flag_of_python_or_a_timeout_of_the_call(pytester):
    """Files outside the rootdir give their tests ids without a file name."""
    pytester.makefile(".ini", **{"config/pytest": "[pytest]"})
    pytester.makepyfile(
        test_one=HEAD + "def test_twin(): assert 1 == 2",
        test_two=HEAD
        + """
def test_twin(): pass
def test_warns(): warnings.warn("overflow", RuntimeWarning)
@pytest.mark.timeout(0.2, func_only=True)
def test_slow(): time.sleep(5)
""",
    )
    flags = ["-c", "config/pytest.ini", "test_one.py", "test_two.py"]
    result = pytester.run(sys.executable, "-Werror:overflow", "-m", "pytest", *flags, timeout=250)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["E*assert 1 == 2", "E*RuntimeWarning: overflow", "E*Timeout*"])
