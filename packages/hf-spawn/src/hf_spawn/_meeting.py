"""How the nodes of a job find each other: from the flags, or else from Slurm or the HAI platform."""

import argparse
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points

from hf_spawn import _values
from hf_spawn._exceptions import UsageError

_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
_DEFAULT_PORT = 29500
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for the batch script and the shell of salloc
_TIME_SETTINGS = ("keep_alive_interval", "keep_alive_max_attempt", "timeout")


@dataclass(frozen=True)
class Meeting:
    min_nodes: int
    max_nodes: int
    backend: str
    host: str | None  # None: this machine
    port: int | None  # None: a free one for a single node, else the backend's default
    run_id: str
    node_rank: int
    settings: Mapping[str, str]
    local_addr: str | None

    @property
    def endpoint(self) -> str:
        host = f"[{self.host}]" if ":" in (self.host or "") else self.host or ""
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def lost_after_s(self) -> int:
        """How long a node may miss its heartbeats, by the settings and defaults of torch's rendezvous."""
        interval_s = int(self.settings.get("keep_alive_interval", 5))
        return interval_s * int(self.settings.get("keep_alive_max_attempt", 3))


@dataclass(frozen=True)
class _Scheduled:
    """What a scheduler says, still as text."""

    nodes: str | None = None
    node_rank: str | None = None
    host: str | None = None
    port: str | None = None
    run_id: str | None = None


def from_flags(flags: argparse.Namespace, environ: Mapping[str, str]) -> Meeting:
    settings = _settings(flags.rdzv_conf)
    least, most = _node_range(flags.nnodes or "1")
    if flags.standalone and least > 1:
        raise UsageError(f"--standalone is for one node, but --nnodes is {flags.nnodes}. Drop one of them.")
    if flags.standalone:
        return Meeting(1, 1, "c10d", None, None, str(uuid.uuid4()), 0, settings, flags.local_addr)

    scheduled = _Scheduled() if flags.nnodes and most == 1 else _ask_scheduler(environ, bool(flags.nnodes))
    least, most = _node_range(flags.nnodes or scheduled.nodes or "1")
    if most == 1:
        scheduled = _Scheduled()
    backend = flags.rdzv_backend or "static"
    plugins = () if backend in _BACKENDS else entry_points(group="torchrun.handlers").names
    if backend not in (*_BACKENDS, *plugins):
        raise UsageError(
            f"--rdzv-backend must be one of {', '.join((*_BACKENDS, *plugins))}, not {backend!r}."
        )
    run_id = flags.rdzv_id or scheduled.run_id or "none"
    host, port = flags.master_addr or scheduled.host, None
    if port_text := flags.master_port or scheduled.port:
        port = _values.integer("--master-port", port_text, most=_values.MOST_PORT)
    if flags.rdzv_endpoint and settings.get("store_type") == "file":
        host, port = flags.rdzv_endpoint, None
    elif flags.rdzv_endpoint:
        host, port = _values.endpoint("--rdzv-endpoint", flags.rdzv_endpoint)
    host = host and host.strip("[]")

    node_rank = 0
    if backend == "static":
        if least != most:
            raise UsageError(
                f"--nnodes {least}:{most} needs --rdzv-backend c10d and --rdzv-endpoint HOST:PORT."
            )
        node_rank = _values.integer("--node-rank", flags.node_rank or scheduled.node_rank or "0", 0, most - 1)
        if most > 1 or port is not None or flags.rdzv_endpoint:
            host, port = host or "127.0.0.1", _DEFAULT_PORT if port is None else port
        elif not flags.rdzv_id:
            run_id = str(uuid.uuid4())
    elif most == 1 and backend == "c10d":
        host, port = None, None  # there is nobody to meet, and torchrun's ranks get a free port too
    elif not host:
        raise UsageError(f"--rdzv-backend {backend} needs --rdzv-endpoint HOST:PORT, the same on all nodes.")
    if least > 1 and port == 0:
        raise UsageError("Several nodes cannot meet on port 0. Give all of them the same fixed port.")
    return Meeting(least, most, backend, host, port, run_id, node_rank, settings, flags.local_addr)


def _node_range(text: str) -> tuple[int, int]:
    least_text, colon, most_text = text.partition(":")
    least = _values.integer("--nnodes", least_text, 1)
    return least, _values.integer("MAX in --nnodes MIN:MAX", most_text, least) if colon else least


def _settings(text: str | None) -> dict[str, str]:
    settings = {}
    for item in _values.items(text):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf must look like KEY=VALUE,KEY=VALUE, but has {item!r}.")
        if key.endswith(_TIME_SETTINGS):
            _values.integer(f"{key} in --rdzv-conf", value, 1)
        settings[key] = value
    return settings


def _ask_scheduler(environ: Mapping[str, str], nodes_given: bool) -> _Scheduled:
    if "TORCHELASTIC_RUN_ID" in environ:  # we run inside a rank, whose variables describe its own job
        return _Scheduled()
    host, port = environ.get("MASTER_ADDR"), environ.get("MASTER_PORT")
    if "MARSV2_NB_NAME" in environ:  # WORLD_SIZE and RANK count nodes there
        node_rank = environ.get("RANK") or environ.get("MARSV2_RANK")
        host = host or environ.get("MASTER_IP")
        return _Scheduled(environ.get("WORLD_SIZE"), node_rank, host, port, environ.get("MARSV2_TASK_ID"))
    if "SLURM_NODEID" not in environ:
        return _Scheduled()

    job = environ.get("SLURM_JOB_ID", "0")
    step = environ.get("SLURM_STEP_ID", "")
    in_step = int(step) < _FIRST_SPECIAL_STEP if step.isdigit() else environ.get("ENVIRONMENT") != "BATCH"
    if not in_step and not nodes_given:  # without srun, no launcher starts on the other nodes
        return _Scheduled()
    nodes = _first_of(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    tasks = environ.get("SLURM_STEP_NUM_TASKS", nodes)
    if not nodes_given and nodes != "1" and tasks != nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {nodes} nodes, but hf-spawn starts a node's ranks itself. "
            "Give srun --ntasks-per-node 1."
        )
    names = _first_of(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    # Jobs and steps may share a node. The range lies below the ports that the kernel hands out.
    port = port or str(20_000 + (int(re.sub(r"\D", "", job) or 0) * 17 + int(step or 0)) % 10_000)
    return _Scheduled(nodes, environ["SLURM_NODEID"], host or (names and first_host(names)), port, job)


def _first_of(environ: Mapping[str, str], *names: str) -> str | None:
    return next((environ[name] for name in names if environ.get(name)), None)


def first_host(node_list: str) -> str:
    """The first name of a Slurm host list such as rack[2-3]-gpu[007-010,012],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
