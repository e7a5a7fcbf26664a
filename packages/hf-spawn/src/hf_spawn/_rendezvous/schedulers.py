"""What Slurm, Kubernetes or the HAI platform says about a job's nodes."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from hf_spawn._errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for the batch script and the shell of salloc
# Volcano's index starts again in each task, so it comes last. Two nodes that claim one rank are refused.
_POD_RANKS = ("NODE_RANK", "RANK", "JOB_COMPLETION_INDEX", "VC_TASK_INDEX", "VK_TASK_INDEX")


@dataclass(frozen=True)
class Scheduled:
    """What a scheduler says, still as text."""

    nodes: str | None = None
    node_rank: str | None = None
    host: str | None = None
    port: str | None = None
    run_id: str | None = None
    index_of_pod: str | None = None  # in an indexed Job
    in_pod: bool = False
    doubt: str | None = None  # why a job that is left on one node may be meant for several


def ask_scheduler(environ: Mapping[str, str], nodes_given: bool) -> Scheduled:
    if "TORCHELASTIC_RUN_ID" in environ:  # we run inside a rank, whose variables describe its own job
        return Scheduled()
    host, port = environ.get("MASTER_ADDR"), environ.get("MASTER_PORT")
    if "MARSV2_NB_NAME" in environ:  # WORLD_SIZE and RANK count nodes there
        node_rank = environ.get("RANK") or environ.get("MARSV2_RANK")
        host = host or environ.get("MASTER_IP")
        return Scheduled(environ.get("WORLD_SIZE"), node_rank, host, port, environ.get("MARSV2_TASK_ID"))
    if "SLURM_NODEID" not in environ:
        in_pod = "KUBERNETES_SERVICE_HOST" in environ
        return _ask_kubernetes(environ, host, port, nodes_given) if in_pod else Scheduled()

    config = environ.get("SLURM_JOB_ID", "0")
    step = environ.get("SLURM_STEP_ID", "")
    in_step = int(step) < _FIRST_SPECIAL_STEP if step.isdigit() else environ.get("ENVIRONMENT") != "BATCH"
    if not in_step and not nodes_given:  # without srun, no launcher starts on the other nodes
        return Scheduled()
    nodes = _first_of(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    tasks = environ.get("SLURM_STEP_NUM_TASKS", nodes)
    if not nodes_given and nodes != "1" and tasks != nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {nodes} nodes, but hf-spawn starts a node's ranks itself. "
            "Give srun --ntasks-per-node 1."
        )
    names = _first_of(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    # Jobs and steps may share a node. The range lies below the ports that the kernel hands out.
    port = port or str(20_000 + (int(re.sub(r"\D", "", config) or 0) * 17 + int(step or 0)) % 10_000)
    return Scheduled(nodes, environ["SLURM_NODEID"], host or (names and first_host(names)), port, config)


def _ask_kubernetes(
    environ: Mapping[str, str], host: str | None, port: str | None, nodes_given: bool
) -> Scheduled:
    """An indexed Job, or the pods of Volcano's pytorch plug-in or of Kubeflow, where WORLD_SIZE counts pods.

    Later releases of Kubeflow count ranks there, but they also set PET_NNODES, which comes first.
    """
    if "LOCAL_RANK" in environ:  # some other launcher's rank
        return Scheduled()
    index = environ.get("JOB_COMPLETION_INDEX")
    nodes = _first_of(environ, "NNODES", "WORLD_SIZE")
    node_rank = _first_of(environ, *_POD_RANKS)
    # Beside NODE_RANK alone, WORLD_SIZE usually counts ranks. Volcano's index says nothing of its unit.
    counts_pods = environ.get("NNODES") or _first_of(environ, "RANK", "JOB_COMPLETION_INDEX")
    if nodes_given or (nodes and node_rank and counts_pods):
        return Scheduled(nodes, node_rank, host, port, index_of_pod=index, in_pod=True)
    # An index alone is a sweep of separate pods.
    if (nodes != "1" and nodes) or (not nodes and node_rank and host):
        names = ("NNODES", "WORLD_SIZE", *_POD_RANKS, "MASTER_ADDR")
        found = ", ".join(f"{name}={environ[name]}" for name in names if environ.get(name))
        missing = "how many nodes there are" if node_rank else "which node this is"
        return Scheduled(doubt=f"This pod has {found}, which does not say {missing}.")
    return Scheduled()


def first_pod(index: str) -> str:
    """Pod 0's name in the headless Service. Ours is JOB-INDEX.SERVICE.NAMESPACE.svc and so on."""
    own, _, domain = socket.getfqdn().partition(".")
    if not domain or not own.endswith(f"-{index}"):
        raise UsageError(
            "The pods of this Job cannot find each other. Set `subdomain` in the pod template to the name of "
            "a headless Service that selects them, or give --master-addr."
        )
    return f"{own.removesuffix(index)}0.{domain}"


def _first_of(environ: Mapping[str, str], *names: str) -> str | None:
    return next((environ[name] for name in names if environ.get(name)), None)


def first_host(node_list: str) -> str:
    """The first name of a Slurm host list such as rack[2-3]-gpu[007-010,012],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
