"""From flags, and else from the scheduler, to a checked `RendezvousConfig`."""

import argparse
import uuid
from collections.abc import Mapping
from functools import partial
from importlib.metadata import entry_points

from hf_spawn._cli import values
from hf_spawn._errors import UsageError, warn
from hf_spawn._rendezvous.base import RendezvousConfig
from hf_spawn._rendezvous.schedulers import Scheduled, ask_scheduler, first_pod

_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
_DEFAULT_PORT = 29500
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")  # torch's words
_TIME_SETTINGS = ("keep_alive_interval", "keep_alive_max_attempt", "timeout")


def rendezvous_config(flags: argparse.Namespace, environ: Mapping[str, str], ranks: int) -> RendezvousConfig:
    settings = _settings(flags.rdzv_conf)
    least, most = _node_range(flags.nnodes or "1")
    if flags.standalone and least > 1:
        raise UsageError(f"--standalone is for one node, but --nnodes is {flags.nnodes}. Drop one of them.")
    if flags.health_check is not None and not flags.health_check.strip():
        raise UsageError("--health-check is empty. Give it a shell command, or drop the flag.")
    config = partial(
        RendezvousConfig, settings=settings, local_addr=flags.local_addr, health_check=flags.health_check
    )
    if flags.standalone:
        return config(1, 1, "c10d", None, None, str(uuid.uuid4()), 0, loopback_only=True)

    scheduled = Scheduled() if flags.nnodes and most == 1 else ask_scheduler(environ, bool(flags.nnodes))
    if scheduled.doubt and not _fits_one_pod(environ, ranks):
        # Each pod would train alone, in the same folders.
        raise UsageError(
            f"{scheduled.doubt} "
            "Give --nnodes and --node-rank to join the others, or --standalone if one node is meant."
        )
    least, most = _node_range(flags.nnodes or scheduled.nodes or "1", _name("--nnodes", flags.nnodes))
    if most == 1:
        scheduled = Scheduled()
    backend = flags.rdzv_backend or "static"
    plugins = () if backend in _BACKENDS else entry_points(group="torchrun.handlers").names
    if backend not in (*_BACKENDS, *plugins):
        raise UsageError(
            f"--rdzv-backend must be one of {', '.join((*_BACKENDS, *plugins))}, not {backend!r}."
        )
    run_id = flags.rdzv_id or scheduled.run_id or "none"
    host, port = flags.master_addr or scheduled.host, None
    if port_text := flags.master_port or scheduled.port:
        port = values.integer(_name("--master-port", flags.master_port), port_text, most=values.MOST_PORT)
    if flags.rdzv_endpoint and settings.get("store_type", "").lower() == "file":
        host, port = flags.rdzv_endpoint, None
    elif flags.rdzv_endpoint:
        host, port = values.endpoint("--rdzv-endpoint", flags.rdzv_endpoint)
    if not host and scheduled.index_of_pod:
        host = first_pod(scheduled.index_of_pod)
    host = host and host.strip("[]")

    node_rank = 0
    if backend == "static":
        if least != most:
            raise UsageError(
                f"--nnodes {least}:{most} needs --rdzv-backend c10d and --rdzv-endpoint HOST:PORT."
            )
        node_rank = values.integer(
            _name("--node-rank", flags.node_rank), flags.node_rank or scheduled.node_rank or "0", 0, most - 1
        )
        if scheduled.in_pod:
            _check_pod(flags, scheduled, host, node_rank, most)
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
    return config(least, most, backend, host, port, run_id, node_rank, is_host=_is_host(settings))


def _fits_one_pod(environ: Mapping[str, str], ranks: int) -> bool:
    has_all_ranks = environ.get("WORLD_SIZE") == str(ranks) and environ.get("NNODES", "1") == "1"
    return has_all_ranks or environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1")


def _name(flag: str, given: str | None) -> str:
    return flag if given else f"{flag}, which the scheduler's variables set,"


def _check_pod(
    flags: argparse.Namespace, scheduled: Scheduled, host: str | None, node_rank: int, nodes: int
) -> None:
    if not flags.node_rank and not scheduled.node_rank:
        warn(
            f"Nothing says which of the {nodes} nodes this pod is, so it is node 0. "
            "Give each pod its own --node-rank or NODE_RANK, or use --rdzv-backend c10d."
        )
    if not host:
        problem = f"This pod is node {node_rank} of {nodes}, but nothing names node 0's host"
        fix = "Set MASTER_ADDR, or give --master-addr."
        if node_rank and not flags.node_rank:  # with the flag, several launchers may share one pod
            raise UsageError(f"{problem}. {fix}")
        warn(f"{problem}, so it uses 127.0.0.1, which no other pod can reach. {fix}")


def _is_host(settings: Mapping[str, str]) -> bool | None:
    if (text := settings.get("is_host")) is None:
        return None
    if text.lower() not in _YES + _NO:
        raise UsageError(f"is_host in --rdzv-conf must be 1 or 0, not {text!r}.")
    return text.lower() in _YES


def _node_range(text: str, name: str = "--nnodes") -> tuple[int, int]:
    least_text, colon, most_text = text.partition(":")
    least = values.integer(name, least_text, 1)
    return least, values.integer("MAX in --nnodes MIN:MAX", most_text, least) if colon else least


def _settings(text: str | None) -> dict[str, str]:
    settings = {}
    for item in values.items(text):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf must look like KEY=VALUE,KEY=VALUE, but has {item!r}.")
        if key.endswith(_TIME_SETTINGS):
            values.integer(f"{key} in --rdzv-conf", value, 1)
        if key == "store_type" and value.lower() not in ("tcp", "file"):
            raise UsageError(f"store_type in --rdzv-conf must be tcp or file, not {value!r}.")
        settings[key] = value
    return settings
