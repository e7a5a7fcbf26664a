"""From flags and variables to a checked `LaunchConfig`."""

import argparse
import os
import re
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

import hf_numa
from hf_spawn._cli import values
from hf_spawn._cli.flags import explain
from hf_spawn._cli.to_rendezvous import rendezvous_config
from hf_spawn._errors import UsageError, warn
from hf_spawn._launcher.config import LaunchConfig, has_torch
from hf_spawn._launcher.policy import RestartLimits
from hf_spawn._launcher.signals import ENDING_SIGNALS
from hf_spawn._monitor.supervisor import Grace
from hf_spawn._monitor.watchdog import Limits
from hf_spawn._output.log_files import LogOptions
from hf_spawn._protocol import contract
from hf_spawn._protocol.script import Script

_MOST_RANKS = 1024
_HONOURED = {
    "event_log_handler": ("null",),
    "logs_specs": ("default",),
    "numa_binding": ("node", "exclusive"),
    "start_method": ("spawn", "fork", "forkserver"),
}


def launch_config(flags: argparse.Namespace, environ: Mapping[str, str]) -> LaunchConfig:
    try:
        return _launch_config(flags, environ)
    except UsageError as error:
        raise explain(error, flags) from None


def _launch_config(flags: argparse.Namespace, environ: Mapping[str, str]) -> LaunchConfig:
    _refuse_what_we_cannot_honour(flags)
    ranks = _count_ranks(flags.nproc_per_node or "1")
    rendezvous = rendezvous_config(flags, environ, ranks)
    if not has_torch() and (rendezvous.max_nodes > 1 or rendezvous.backend not in ("static", "c10d")):
        raise UsageError("Nodes meet through torch's rendezvous, and torch is not installed. Install it.")
    extra_signals = values.signals("--signals-to-handle", flags.signals_to_handle)
    return LaunchConfig(
        command=_command(flags, environ),
        ranks=ranks,
        rendezvous=rendezvous,
        logs=_log_options(flags, environ, ranks),
        role=flags.role or "default",
        restarts=_restart_limits(flags),
        restarts_at_divergence=_restarts_at_divergence(flags),
        on_incident=flags.on_incident,
        limits=_limits(flags),
        history_folder=Path(environ[contract.HISTORY_DIR]).absolute()
        if environ.get(contract.HISTORY_DIR)
        else None,
        grace=_grace(flags, environ),
        signals=ENDING_SIGNALS | {signal.SIGUSR2} | extra_signals,
        signals_flag=flags.signals_to_handle or "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        bind=not flags.no_bind,
        drives_own_device=bool(flags.numa_binding or flags.virtual_local_rank),
        exclusive_cores=flags.numa_binding == "exclusive",
        preload=None if flags.no_preload else _modules(flags.preload),
        standby=not flags.no_standby,
        own_devices=_own_devices(ranks, environ) if flags.virtual_local_rank else None,
    )


def _refuse_what_we_cannot_honour(flags: argparse.Namespace) -> None:
    for name, honoured in _HONOURED.items():
        if (value := getattr(flags, name)) not in (None, *honoured):
            flag = "--" + name.replace("_", "-")
            raise UsageError(
                f"{flag} {value} is not supported. Use {' or '.join(honoured)}, or drop the flag."
            )
    values.seconds("--monitor-interval", flags.monitor_interval or "0")
    for pair in (
        ("module", "no_python"),
        ("module", "run_path"),
        ("preload", "no_preload"),
        ("preload", "no_python"),
        ("numa_binding", "no_bind"),
    ):
        if all(getattr(flags, name) for name in pair):
            first, second = (name.replace("_", "-") for name in pair)
            raise UsageError(f"--{first} and --{second} contradict each other. Drop one of them.")


def _count_ranks(text: str) -> int:
    word = text.strip().lower()
    cpus = len(os.sched_getaffinity(0))
    if word == "cpu":
        return cpus
    if word == "auto":
        if count := hf_numa.num_npus() or hf_numa.num_gpus():
            return count
        topology = hf_numa.read_topology()
        if reasons := topology.uncounted:
            raise UsageError(
                f"--nproc-per-node auto: this machine's accelerators cannot be counted. {' '.join(reasons)} "
                "Fix that, or give a number, or cpu for a rank on each CPU."
            )
        if doubts := topology.maybe_uncounted:
            warn(
                f"--nproc-per-node auto found no usable GPU, and starts a rank on each of {cpus} CPUs. "
                f"{' '.join(doubts)} If CPUs are meant, give --nproc-per-node cpu."
            )
        return cpus
    if word in ("gpu", "npu"):
        if count := hf_numa.num_gpus() if word == "gpu" else hf_numa.num_npus():
            return count
        raise UsageError(
            f"--nproc-per-node {word}: no {word.upper()} is visible. See hf-numa show, or use auto."
        )
    return values.integer("--nproc-per-node, if not auto, gpu, npu or cpu,", text, 1, _MOST_RANKS)


def _command(flags: argparse.Namespace, environ: Mapping[str, str]) -> Script | tuple[str, ...]:
    target, *args = flags.command
    if flags.no_python and not flags.run_path:
        return _program("--no-python", target, *args)
    if flags.module and not re.fullmatch(r"[\w-]+(\.[\w-]+)*", target):
        raise UsageError(f"-m takes a module name such as my.trainer, not {target!r}.")
    if not flags.module and not os.access(target, os.R_OK):
        hint = (
            " For a program on PATH, add --no-python." if shutil.which(target) else " For a module, add -m."
        )
        raise UsageError(f"The script {target!r} does not exist or cannot be read.{hint}")
    script = Script(target, tuple(args), flags.module)
    if python := environ.get("PYTHON_EXEC"):
        return _program("PYTHON_EXEC", python, *script.python_args)
    return script


def _program(source: str, program: str, *args: str) -> tuple[str, ...]:
    if not shutil.which(program):
        raise UsageError(f"{source}: {program!r} is not an executable file or a program on PATH.")
    return program, *args


def _modules(text: str | None) -> tuple[str, ...]:
    modules = tuple(values.items(text))
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise UsageError(f"--preload takes module names such as transformers,datasets, not {module!r}.")
    return modules


def _restart_limits(flags: argparse.Namespace) -> RestartLimits:
    idle = flags.max_restarts_without_progress
    codes = values.items(flags.no_restart_exit_codes)
    return RestartLimits(
        values.integer("--max-restarts", flags.max_restarts or "0"),
        values.integer("--max-restarts-without-progress", idle) if idle else None,
        frozenset(values.integer("Each of --no-restart-exit-codes", code, 1, 255) for code in codes),
    )


def _restarts_at_divergence(flags: argparse.Namespace) -> bool:
    if flags.on_divergence not in (None, "report", "restart"):
        raise UsageError(f"--on-divergence must be report or restart, not {flags.on_divergence!r}.")
    if flags.on_divergence == "restart" and not _restart_limits(flags).most:
        raise UsageError("--on-divergence restart needs restarts to use. Add --max-restarts 3, or more.")
    return bool(flags.on_divergence == "restart")


def _limits(flags: argparse.Namespace) -> Limits:
    step = (flags.step_timeout or "0").strip().lower()
    return Limits(
        values.seconds("--hang-timeout", flags.hang_timeout or "0") or None,
        "auto" if step == "auto" else values.seconds("--step-timeout, if not auto,", step) or None,
        values.seconds("--startup-timeout", flags.startup_timeout or "0") or None,
    )


def _grace(flags: argparse.Namespace, environ: Mapping[str, str]) -> Grace:
    if text := flags.shutdown_timeout or environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        grace_s = values.seconds("--shutdown-timeout", text)
        return Grace(grace_s, grace_s, waits_for_saves=False)
    # In a pod, SIGTERM is the kubelet's only if we are the container's command, or its init's.
    leads_pod = "KUBERNETES_SERVICE_HOST" in environ and 1 in (os.getpid(), os.getppid())
    return Grace(is_scheduled=leads_pod or bool(environ.get("SLURM_JOB_ID")))


def _own_devices(ranks: int, environ: Mapping[str, str]) -> tuple[Mapping[str, str], ...]:
    variable = "ASCEND_RT_VISIBLE_DEVICES" if hf_numa.num_npus() else "CUDA_VISIBLE_DEVICES"
    devices = values.items(environ[variable]) if variable in environ else list(map(str, range(ranks)))
    if len(devices) < ranks:
        raise UsageError(f"--virtual-local-rank needs {ranks} devices, but {variable} lists {len(devices)}.")
    return tuple({variable: device, "LOCAL_RANK": "0"} for device in devices[:ranks])


def _log_options(flags: argparse.Namespace, environ: Mapping[str, str], ranks: int) -> LogOptions:
    shown = {values.integer("--local-ranks-filter", item) for item in values.items(flags.local_ranks_filter)}
    return LogOptions(
        folder=Path(flags.log_dir).absolute() if flags.log_dir else None,
        redirects=_streams("--redirects", flags.redirects, ranks),
        tee=_streams("--tee", flags.tee, ranks),
        shown_ranks=frozenset(shown or range(ranks)),
        prefix=flags.log_line_prefix_template
        or environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or "[${role_name}${local_rank}]:",
        filters={1: _texts(flags.duplicate_stdout_filters), 2: _texts(flags.duplicate_stderr_filters)},
    )


def _streams(flag: str, text: str | None, ranks: int) -> tuple[int, ...]:
    if ":" not in (text or ""):
        return (values.integer(flag, text or "0", most=3),) * ranks
    chosen = {}
    for item in values.items(text):
        rank, _, streams = item.partition(":")
        chosen[values.integer(f"A rank in {flag}", rank)] = values.integer(flag, streams, most=3)
    return tuple(chosen.get(rank, 0) for rank in range(ranks))


def _texts(text: str | None) -> tuple[bytes, ...]:
    """Comma-separated, where a doubled comma stands for a comma."""
    parts = (text or "").replace(",,", "\0").split(",")
    return tuple(os.fsencode(part.replace("\0", ",")) for part in parts if part)
