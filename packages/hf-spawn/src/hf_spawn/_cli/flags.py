"""The command line: torchrun's flags and their PET_* variables, and ours."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from hf_spawn import __version__
from hf_spawn._errors import UsageError

_EXAMPLES = """\
examples:
  hf-spawn --nproc-per-node 8 train.py --lr 3e-4
  hf-spawn --nproc-per-node gpu --step-timeout auto --max-restarts 3 --log-dir logs -m my.trainer
  hf-spawn --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint node0:29400 train.py
  srun --nodes 4 --ntasks-per-node 1 hf-spawn --nproc-per-node 8 train.py

Flags may be spelled with underscores, and --some-flag defaults to the variable PET_SOME_FLAG.
exit status: 0 done, 1 failed, 2 bad input, 75 suspended or stopped, 128+N ended by signal N"""

# Section -> (flag, the name of its value or None for a switch, help).
_FLAGS: dict[str, list[tuple[str, str | None, str]]] = {
    "ranks": [
        ("--nproc-per-node", "N", "ranks on this node: a number, auto, gpu, npu or cpu (default 1)"),
        ("--module", None, "SCRIPT is a module, as with python -m"),
        ("--no-python", None, "SCRIPT is a program to run directly"),
        ("--role", "NAME", "the ranks' ROLE_NAME"),
        ("--virtual-local-rank", None, "each rank sees only its own device, and LOCAL_RANK=0"),
        ("--numa-binding", "MODE", "node (default), or exclusive for cores of its own for each rank"),
        ("--no-bind", None, "do not bind ranks to NUMA nodes"),
        ("--preload", "MODULES", "comma-separated modules to import once, beside torch, before forking"),
        ("--no-preload", None, "start each rank in a fresh interpreter"),
        ("--no-standby", None, "do not keep the next attempt's ranks ready, with their imports made"),
    ],
    "nodes": [
        (
            "--nnodes",
            "N|MIN:MAX",
            "how many nodes (default 1, or what Slurm, the pod or the HAI platform says)",
        ),
        ("--node-rank", "I", "this node's number in a static rendezvous"),
        ("--master-addr", "HOST", "node 0 of a static rendezvous (default 127.0.0.1)"),
        ("--master-port", "PORT", "its port (default 29500; a free one for a single node)"),
        ("--rdzv-backend", "NAME", "static (default), c10d, or another that torch knows"),
        ("--rdzv-endpoint", "HOST:PORT", "where the nodes meet"),
        ("--rdzv-id", "ID", "the job's name there"),
        ("--rdzv-conf", "KEY=VALUE,...", "settings of torch's rendezvous"),
        (
            "--local-addr",
            "HOST",
            "this node's address for the others; a job on one node then leaves loopback",
        ),
        ("--standalone", None, "one node and a free port, whatever else is set"),
    ],
    "failures and signals": [
        ("--max-restarts", "N", "how often to start all ranks again after a failure (default 0)"),
        ("--max-restarts-without-progress", "N", "give up after N restarts in a row that reach no new step"),
        ("--no-restart-exit-codes", "A,B", "do not restart after a rank has failed with one of these"),
        ("--health-check", "COMMAND", "run on each node before each attempt; a node that fails it leaves"),
        ("--on-divergence", "report|restart", "what a loss that is not finite does (default report)"),
        (
            "--on-incident",
            "COMMAND",
            "run at each incident, stall, straggler and final failure, with JSON on stdin",
        ),
        ("--step-timeout", "SECONDS|auto", "this long without a step is a hang; auto learns it from the job"),
        ("--startup-timeout", "SECONDS", "the same until an attempt's first step"),
        (
            "--hang-timeout",
            "SECONDS",
            "the same for a job that neither steps nor prints",
        ),
        (
            "--shutdown-timeout",
            "SECONDS",
            "time before SIGKILL (default 30 after a signal, or the scheduler's own; 3 after a failure)",
        ),
        ("--signals-to-handle", "NAMES", "more signals to pass on, beside TERM, INT, HUP, QUIT and USR2"),
    ],
    "output": [
        ("--log-dir", "DIR", "folder for the ranks' logs, failure.json, and the history that hf-watch reads"),
        ("--redirects", "STREAMS", "to files only: 1 stdout, 2 stderr, 3 both, or by local rank as 0:1,1:3"),
        ("--tee", "STREAMS", "to files and the console, in the same form"),
        (
            "--log-line-prefix-template",
            "TEXT",
            "of tee'd lines, with ${role_name}, ${local_rank}, ${rank}, ${hostname}",
        ),
        ("--local-ranks-filter", "RANKS", "show only these local ranks on the console, as 0,1"),
        (
            "--duplicate-stdout-filters",
            "TEXTS",
            "copy tee'd lines holding any of these to filtered_stdout.log",
        ),
        ("--duplicate-stderr-filters", "TEXTS", "the same for filtered_stderr.log"),
    ],
    "accepted for torchrun's sake": [
        ("--run-path", None, "the same as running SCRIPT"),
        ("--monitor-interval", "SECONDS", "no effect: nothing is polled"),
        ("--start-method", "METHOD", "no effect on a script, as in torchrun"),
        ("--event-log-handler", "NAME", "only null"),
        ("--logs-specs", "NAME", "only default"),
        ("--print-completion", "SHELL", "refused"),
    ],
}
_SHORT = {"--module": "-m", "--redirects": "-r", "--tee": "-t"}
_SEVERAL_NODES = ("--nnodes", "--node-rank", "--master-addr", "--rdzv-backend", "--rdzv-endpoint")
_TAKES_VALUE = {flag: value is not None for section in _FLAGS.values() for flag, value, _ in section}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See hf-spawn --help.")


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """Values stay text, and are None where not given. `command` is the script with its arguments."""
    parser = _Parser(
        prog="hf-spawn",
        usage="hf-spawn [FLAGS] SCRIPT [ARGS ...]",
        description="Start a distributed PyTorch job as torchrun does, but faster, and say why it failed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hf-spawn {__version__}")
    for title, flags in _FLAGS.items():
        section = parser.add_argument_group(title)
        for flag, value, text in flags:
            options: dict[str, Any] = {"action": "store_true"} if value is None else {"metavar": value}
            section.add_argument(*filter(None, (_SHORT.get(flag), flag)), help=text, **options)
    ours, command = _split(argv)
    flags_given = parser.parse_args(ours)
    _fill_from_variables(flags_given, environ)
    if flags_given.print_completion:
        parser.error("--print-completion is not provided")
    if not command:
        parser.error("no script was given")
    flags_given.command = command
    return flags_given


def _fill_from_variables(flags: argparse.Namespace, environ: Mapping[str, str]) -> None:
    """`flags.variables` records, for each flag that was not typed, the assignment that set it."""
    ignored = _SEVERAL_NODES if _leaves_the_other_nodes(flags, environ) else ()
    flags.variables = {}
    for flag, takes_value in _TAKES_VALUE.items():
        name = flag[2:].replace("-", "_")
        variable = f"PET_{name.upper()}"
        value = environ.get(variable) if takes_value else _switch(variable, environ)
        if value and getattr(flags, name) in (None, False) and flag not in ignored:
            setattr(flags, name, value)
            flags.variables[flag] = f"{variable}={environ[variable]}"


def _leaves_the_other_nodes(flags: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """Whether the typed flags ask for one node where the variables describe a job of several."""
    one = ("1", "1:1")
    several = (environ.get("PET_NNODES") or "1") not in one or (environ.get("PET_NODE_RANK") or "0") != "0"
    return several and (flags.standalone or flags.nnodes in one)


def explain(error: UsageError, flags: argparse.Namespace) -> UsageError:
    """The error, with the variable behind each flag that it names and that the user never typed."""
    named = dict.fromkeys(re.findall(r"--[a-z-]+", str(error)))
    sources = [f"{flag} comes from {flags.variables[flag]}." for flag in named if flag in flags.variables]
    return UsageError(" ".join([str(error), *sources]))


def _switch(variable: str, environ: Mapping[str, str]) -> bool:
    value = environ.get(variable, "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise UsageError(f"{variable} must be 0 or 1, not {environ[variable]!r}.")
    return value in ("1", "true")


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the command. argparse must not see the script's own: it would take --n for ours."""
    ours: list[str] = []
    rest = list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")
        matches = sorted(flag for flag in _TAKES_VALUE if flag.startswith(name) or _SHORT.get(flag) == name)
        # Where one flag begins another, the shorter is meant: torchrun takes --max-restart for --max-restarts.
        if matches and matches[-1].startswith(matches[0]):
            name = matches[0]
            if rest and not equals and _TAKES_VALUE[name]:
                equals, value = "=", rest.pop(0)
        ours.append(name + equals + value)
    return ours, rest
