"""What Slurm, Kubernetes or the HAI platform says about a job's nodes."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from hf_spawn._errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for the batch script and the shell of salloc


@dataclass(frozen=True)
class Scheduled:
    """What a scheduler says, still as text."""

    nodes: str | None = None
    node_rank: str | None = None
    host: str | None = None
    port: str | None = None
    run_id: str | None = None
    index_of_pod: str | None = None  # in an indexed Job


def ask_scheduler(environ: Mapping[str, str], nodes_given: bool) -> Scheduled:
    if "TORCHELASTIC_RUN_ID" in environ:  # we run inside a rank, whose variables describe its own job
        return Scheduled()
    host, port = environ.get("MASTER_ADDR"), environ.get("MASTER_PORT")
    if "MARSV2_NB_NAME" in environ:  # WORLD_SIZE and RANK count nodes there
        node_rank = environ.get("RANK") or environ.get("MARSV2_RANK")
        host = host or environ.get("MASTER_IP")
        return Scheduled(environ.get("WORLD_SIZE"), node_rank, host, port, environ.get("MARSV2_TASK_ID"))
    if "SLURM_NODEID" not in environ:
        return _ask_kubernetes(environ, host, port) if "KUBERNETES_SERVICE_HOST" in environ else Scheduled()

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


def _ask_kubernetes(environ: Mapping[str, str], host: str | None, port: str | None) -> Scheduled:
    """An indexed Job, or the pods of Volcano's pytorch plug-in or of Kubeflow, where WORLD_SIZE counts pods.

    Later releases of Kubeflow count ranks there, but they also set PET_NNODES, which comes first.
    """
    if "LOCAL_RANK" in environ:  # some other launcher's rank
        return Scheduled()
    index = environ.get("JOB_COMPLETION_INDEX")
    nodes, node_rank = environ.get("WORLD_SIZE"), environ.get("RANK") or index
    if not node_rank:
        return Scheduled(host=host, port=port)
    return Scheduled(nodes, node_rank, host, port, index_of_pod=index)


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
