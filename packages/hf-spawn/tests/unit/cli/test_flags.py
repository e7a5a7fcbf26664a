import os
import signal

import pytest

import hf_numa
from hf_spawn._cli.flags import parse
from hf_spawn._cli.main import main
from hf_spawn._cli.to_config import launch_config
from hf_spawn._cli.to_rendezvous import rendezvous_config
from hf_spawn._errors import UsageError
from hf_spawn._rendezvous.schedulers import first_host


def job_from(*argv, **environ):
    return launch_config(parse(argv, environ), environ)


def rendezvous_from(*argv, **environ):
    flags = parse([*argv, "x"], environ)
    return rendezvous_config(flags, environ, int(flags.nproc_per_node or 1))


@pytest.mark.parametrize(
    "flags",
    [["--nproc-per-node", "3"], ["--nproc_per_node=3"], ["--nproc", "3"], ["--nproc_per_node", "3", "--"]],
)
def test_flags_take_torchruns_spellings(flags):
    assert job_from(*flags, __file__).ranks == 3


@pytest.mark.parametrize("flag", ["--max-restarts", "--max_restart", "--max-r"])
def test_a_longer_flag_of_ours_leaves_torchruns_abbreviations_alone(flag):
    assert job_from(flag, "3", __file__).restarts.most == 3


def test_an_abbreviation_of_two_flags_is_refused():
    with pytest.raises(UsageError, match="ambiguous option: --start "):
        job_from("--start", "spawn", __file__)


def test_everything_after_the_script_belongs_to_it():
    args = ("--n", "--nproc_per_node=9", "-m", "--", "--help", "$HOME; x")
    job = job_from("-t3", __file__, *args)
    assert (job.ranks, job.command.args, job.logs.tee) == (1, args, (3,))


def test_pet_variables_are_defaults_that_flags_override():
    environ = {"PET_NPROC_PER_NODE": "5", "PET_MAX_RESTARTS": "2", "PET_MODULE": "1"}
    job = job_from("--max-restarts", "7", "pkg.main", **environ)
    assert (job.ranks, job.restarts.most, job.command.is_module) == (5, 7, True)


def test_device_words_count_devices(monkeypatch):
    monkeypatch.setattr("hf_numa.num_gpus", lambda: 0)
    monkeypatch.setattr("hf_numa.num_npus", lambda: 0)
    for word in ("cpu", "auto"):
        assert job_from("--nproc-per-node", word, __file__).ranks == len(os.sched_getaffinity(0))
    with pytest.raises(UsageError, match="no GPU is visible"):
        job_from("--nproc-per-node", "gpu", __file__)
    monkeypatch.setattr("hf_numa.num_npus", lambda: 6)
    assert [job_from("--nproc-per-node", word, __file__).ranks for word in ("npu", "auto")] == [6, 6]


def test_more_signals_can_be_passed_on():
    assert {signal.SIGUSR1, signal.SIGUSR2} < job_from("--signals-to-handle", "usr1", __file__).signals


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--nproc-per-node xpu", "xpu"),
        ("--nproc-per-node 100000", "1024"),
        ("--nnodes 3:2", "--nnodes"),
        ("--nnodes 1:2", "--rdzv-backend c10d"),
        ("--nnodes 2 --node-rank 2", "--node-rank"),
        ("--nnodes 2 --standalone", "--standalone"),
        ("--nnodes 2 --rdzv-backend c10d", "--rdzv-endpoint"),
        ("--nnodes 2 --master-port 0", "port 0"),
        ("--rdzv-backend zookeeper --rdzv-endpoint localhost:1", "--rdzv-backend"),
        ("--rdzv-endpoint tcp://a:1", "--rdzv-endpoint"),
        ("--rdzv-conf join_timeout=soon", "join_timeout"),
        ("--rdzv-conf nonsense", "KEY=VALUE"),
        ("--master-port 70000", "--master-port"),
        ("--max-restarts -1", "--max-restarts"),
        ("--hang-timeout nan", "--hang-timeout"),
        ("--hang-timeout 10m", "seconds"),
        ("--tee 4", "--tee"),
        ("--redirects 0:x", "--redirects"),
        ("--local-ranks-filter a", "--local-ranks-filter"),
        ("--signals-to-handle SIGKILL", "SIGKILL"),
        ("--logs-specs mine", "--logs-specs"),
        ("--event-log-handler console", "--event-log-handler"),
        ("--numa-binding core-complex", "--numa-binding"),
        ("-m --no-python", "--no-python"),
        ("--preload a/b", "--preload"),
        ("--preload a --no-preload", "--no-preload"),
        ("--print-completion bash", "--print-completion"),
        ("--no-such-flag", "--no-such-flag"),
    ],
)
def test_bad_input_exits_2_and_names_the_flag(flags, named, capsys):
    assert main([*flags.split(), __file__]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "said"), [([], "no script"), (["nope.py"], "nope.py"), (["sh"], "--no-python")]
)
def test_a_missing_script_is_explained(argv, said, capsys):
    assert main(argv) == 2
    assert said in capsys.readouterr().err


SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_NNODES": "4",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "gpu[007-008,012]",
    "ENVIRONMENT": "BATCH",
}
HAI = {"MARSV2_NB_NAME": "x", "WORLD_SIZE": "4", "RANK": "3", "MASTER_IP": "first", "MASTER_PORT": "2222"}


def test_srun_gives_the_node_flags():
    rendezvous = rendezvous_from(**SRUN)
    assert (rendezvous.max_nodes, rendezvous.node_rank, rendezvous.host, rendezvous.run_id) == (
        3,
        2,
        "gpu007",
        "41",
    )
    assert rendezvous.port != rendezvous_from(**{**SRUN, "SLURM_JOB_ID": "42"}).port
    assert rendezvous_from("--master-addr", "mine", "--master-port", "7", **SRUN).endpoint == "mine:7"


def test_a_batch_script_without_srun_is_one_node():
    batch = {name: value for name, value in SRUN.items() if "STEP" not in name}
    assert rendezvous_from(**batch).max_nodes == 1


def test_one_launcher_for_each_task_is_refused():
    with pytest.raises(UsageError, match="--ntasks-per-node 1"):
        rendezvous_from(**{**SRUN, "SLURM_STEP_NUM_TASKS": "24"})


def test_on_hai_world_size_and_rank_count_nodes():
    rendezvous = rendezvous_from(**HAI)
    assert (rendezvous.max_nodes, rendezvous.node_rank, rendezvous.endpoint) == (4, 3, "first:2222")


@pytest.mark.parametrize("cluster", [SRUN, HAI])
def test_a_job_can_stay_on_one_node_of_a_cluster(cluster):
    assert rendezvous_from("--standalone", **cluster).max_nodes == 1
    assert rendezvous_from("--nnodes", "1", **cluster).node_rank == 0
    assert rendezvous_from(**cluster, TORCHELASTIC_RUN_ID="outer").max_nodes == 1


@pytest.mark.parametrize(
    ("names", "first"),
    [("a,b", "a"), ("r[2-3]-n[01,05],x", "r2-n01"), ("n[9].site", "n9.site"), ("n1", "n1")],
)
def test_the_first_host_of_a_slurm_list(names, first):
    assert first_host(names) == first


def test_ipv6_endpoints_keep_their_brackets():
    assert rendezvous_from("--nnodes", "2", "--master-addr", "[::1]").endpoint == "[::1]:29500"


POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}
OPERATOR = {**POD, "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456", "RANK": "2"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({**OPERATOR, "WORLD_SIZE": "4"}, (4, 2, "job-master-0:23456")),
        (
            {**OPERATOR, "WORLD_SIZE": "32", "PET_NNODES": "4", "PET_NODE_RANK": "2"},
            (4, 2, "job-master-0:23456"),
        ),
        (
            {**POD, "JOB_COMPLETION_INDEX": "12", "PET_NNODES": "16"},
            (16, 12, "run-12-0.ranks.team.svc:29500"),
        ),
        ({**POD, "JOB_COMPLETION_INDEX": "12"}, (1, 0, "")),
        ({**OPERATOR, "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, (1, 0, "")),
    ],
    ids=["Volcano", "Kubeflow", "an indexed Job", "a sweep of separate pods", "inside a rank"],
)
def test_a_pods_environment_gives_the_node_flags(monkeypatch, environ, expected):
    monkeypatch.setattr("socket.getfqdn", lambda: "run-12-12.ranks.team.svc")
    rendezvous = rendezvous_from(**environ)
    assert (rendezvous.max_nodes, rendezvous.node_rank, rendezvous.endpoint) == expected


def test_an_indexed_job_without_a_service_is_refused(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda: "run-1")
    with pytest.raises(UsageError, match="headless Service"):
        rendezvous_from(**POD, JOB_COMPLETION_INDEX="1", PET_NNODES="2")


def test_auto_warns_where_gpus_may_have_gone_uncounted(monkeypatch, capsys):
    monkeypatch.setattr("hf_numa.num_gpus", lambda: 0)
    machine = hf_numa.Topology((), (), frozenset(), frozenset(), maybe_uncounted=("No driver.",))
    monkeypatch.setattr("hf_numa.read_topology", lambda: machine)
    assert job_from("--nproc-per-node", "auto", __file__).ranks == len(os.sched_getaffinity(0))
    assert "CPUs. No driver." in capsys.readouterr().err


MASTER = {"MASTER_ADDR": "first"}


@pytest.mark.parametrize(
    ("flags", "environ", "expected", "warning"),
    [
        ("--nproc-per-node 4", {**MASTER, "WORLD_SIZE": "4"}, (1, 0), ""),
        ("", {"MASTER_ADDR": "localhost", "JOB_COMPLETION_INDEX": "3"}, (1, 0), ""),
        ("", {**MASTER, "WORLD_SIZE": "32", "NNODES": "4", "NODE_RANK": "2", "RANK": "16"}, (4, 2), ""),
        ("", {**MASTER, "WORLD_SIZE": "1", "RANK": "0"}, (1, 0), ""),
        ("", {"JOB_COMPLETION_INDEX": "3"}, (1, 0), ""),
        ("", {}, (1, 0), ""),
        ("--standalone", {**MASTER, "WORLD_SIZE": "4"}, (1, 0), ""),
        ("--nnodes 4", {**MASTER, "VC_TASK_INDEX": "2"}, (4, 2), ""),
        ("--nnodes 4", {**MASTER, "NODE_RANK": "2", "VC_TASK_INDEX": "1"}, (4, 2), ""),
        ("--nnodes 4", MASTER, (4, 0), "which of the 4 nodes"),
        ("--nnodes 4 --rdzv-backend c10d", MASTER, (4, 0), ""),
        ("--nnodes 4 --node-rank 2", {}, (4, 2), "127.0.0.1"),
    ],
)
def test_a_pod_with_part_of_the_variables_uses_them_or_warns(capsys, flags, environ, expected, warning):
    rendezvous = rendezvous_from(*flags.split(), **POD, **environ)
    assert (rendezvous.max_nodes, rendezvous.node_rank) == expected
    said = capsys.readouterr().err
    assert warning in said if warning else not said


@pytest.mark.parametrize(
    ("environ", "missing"),
    [
        ({"JOB_COMPLETION_INDEX": "3"}, "how many nodes"),
        ({"WORLD_SIZE": "4"}, "which node"),
        ({"WORLD_SIZE": "32", "NODE_RANK": "2"}, "how many nodes"),
    ],
)
def test_a_pod_that_seems_one_of_several_does_not_train_alone(environ, missing):
    with pytest.raises(UsageError, match=f"does not say {missing}.*--standalone"):
        rendezvous_from(**POD, **MASTER, **environ)


def test_a_later_pod_without_a_master_is_refused():
    with pytest.raises(UsageError, match=r"node 2 of 4.*MASTER_ADDR"):
        rendezvous_from(**POD, WORLD_SIZE="4", RANK="2")


@pytest.mark.parametrize("flags", ["--standalone", "--nnodes 1", "--nnodes 1:1"])
@pytest.mark.parametrize(
    "variables",
    [
        {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "first"},
        {"PET_NNODES": "2:4", "PET_RDZV_BACKEND": "etcd", "PET_RDZV_ENDPOINT": "first:2379"},
    ],
)
def test_a_typed_single_node_overrides_an_operators_variables(flags, variables):
    rendezvous = rendezvous_from(*flags.split(), **OPERATOR, **variables)
    assert (rendezvous.max_nodes, rendezvous.node_rank, rendezvous.host) == (1, 0, None)


def test_an_error_names_the_variable_behind_a_flag_that_was_not_typed():
    with pytest.raises(UsageError, match=r"them\. --standalone comes from PET_STANDALONE=1\.$"):
        job_from("--nnodes", "2", __file__, PET_STANDALONE="1", PET_NNODES="3", PET_ROLE="x")
