"""The `hf-runtime` command."""

import argparse
import io
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hf_runtime import __version__, _environment
from hf_runtime._backends.slurm import Slurm
from hf_runtime._checkpoint import listing
from hf_runtime._checkpoint.storage import open_storage
from hf_runtime._errors import CheckpointError, ClusterError
from hf_runtime._files import NewerFormatError
from hf_runtime._manager import lifecycle, status, supervisor

_USUAL_GRACE_S = 300
_EXAMPLES = {
    "run": [
        "hf-runtime run --state-dir run1 --max-restarts 3 -- hf-spawn --nproc-per-node 8 train.py",
        "hf-runtime run --suspend-after 60 -- python train.py",
    ],
    "status": ["hf-runtime status --state-dir run1"],
    "suspend": ["hf-runtime suspend --state-dir run1"],
    "checkpoints": ["hf-runtime checkpoints checkpoints --verify"],
    "export": [
        "hf-runtime export checkpoints --output model.safetensors",
        "hf-runtime export checkpoints --step 2000 --model ema --output ema.safetensors",
    ],
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="hf-runtime: %(message)s")
    logging.getLogger("hf_runtime").setLevel(logging.INFO)  # and not that of a store's library
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = int(arguments.action(arguments))
        sys.stdout.flush()
        return status
    except (ClusterError, CheckpointError) as error:
        print(f"hf-runtime: error: {error}", file=sys.stderr)
        return 2
    except OSError as error:  # Such as a full disk under stdout.
        print(f"hf-runtime: error: {error}", file=sys.stderr)
        with suppress(OSError):
            sys.stdout.close()  # What it could not write would fail again as Python exits.
        return 1


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise ClusterError("Name the command to run, as in `hf-runtime run -- python train.py`.")
    inherited_s = _environment.seconds("HF_WATCHDOG_TIME")
    if inherited_s is not None and inherited_s <= 0:
        raise ClusterError(f"HF_WATCHDOG_TIME is {inherited_s:g}, but must be above 0 seconds.")
    options = supervisor.Options(
        command=command,
        state_dir=_state_dir(arguments),
        suspend_after_s=arguments.suspend_after,
        life_state=arguments.life_state,
        watchdog_s=arguments.watchdog or inherited_s or 1800,
        max_restarts=arguments.max_restarts,
        policy=lifecycle.Policy(
            arguments.grace or _USUAL_GRACE_S,
            is_killed_by_scheduler=arguments.grace is None and _is_scheduled(),
            waits_for_saves=arguments.grace is None,
            is_under_slurm=Slurm.detected(),
        ),
    )
    return supervisor.run(options)


def _is_scheduled() -> bool:
    # In a pod, SIGTERM is the kubelet's only if we are the container's command, or its init's.
    leads_pod = "KUBERNETES_SERVICE_HOST" in os.environ and 1 in (os.getpid(), os.getppid())
    return leads_pod or bool(os.environ.get("SLURM_JOB_ID"))


def _status(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly under `| head`
    summary = status.summarize(_required_state_dir(arguments))
    print(json.dumps(summary) if arguments.json else status.render(summary))
    return 0


def _suspend(arguments: argparse.Namespace) -> int:
    status.request_suspend(_required_state_dir(arguments))
    print("Asked the job to save. It will then start again.")
    return 0


def _checkpoints(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        summary = listing.summarize(arguments.directory, verify=arguments.verify)
    except OSError as error:
        raise CheckpointError(f"Cannot read {arguments.directory}: {error.strerror}.") from None
    print(json.dumps(summary) if arguments.json else listing.render(summary))
    return int(any(row["health"] in ("damaged", "unreadable") for row in summary["checkpoints"]))


def _export(arguments: argparse.Namespace) -> int:
    try:
        from hf_runtime._checkpoint.export import export

        print(export(arguments.directory, arguments.step, arguments.model, arguments.output))
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"export needs {error.name}. Install hf-runtime with its torch extra."
        ) from None
    except (CheckpointError, NewerFormatError, OSError) as error:
        raise CheckpointError(
            f"Cannot export from {arguments.directory}: {error}".rstrip(".") + "."
        ) from None
    return 0


def _state_dir(arguments: argparse.Namespace) -> Path | None:
    folder = arguments.state_dir or _environment.text("HF_RUNTIME_STATE_DIR")
    return Path(folder).absolute() if folder else None


def _required_state_dir(arguments: argparse.Namespace) -> Path:
    if (folder := _state_dir(arguments)) is None:
        raise ClusterError("Name the job with the --state-dir that `hf-runtime run` was given.")
    return folder


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _location(text: str) -> str:
    try:
        open_storage(text)
    except ValueError as error:  # argparse would repeat the text, with any password in it
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _examples(lines: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  {line}" for line in lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-runtime",
        description="Run a job that suspends, resumes and restarts without losing steps.",
        epilog=_examples([lines[0] for lines in _EXAMPLES.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hf-runtime {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, action: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_examples(_EXAMPLES[name]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(action=action)
        if name in ("checkpoints", "export"):
            command.add_argument(
                "directory", type=_location, metavar="DIR", help="the folder or URL of a Checkpointer"
            )
        else:
            command.add_argument(
                "--state-dir",
                metavar="DIR",
                help="the job's history and life state (default: $HF_RUNTIME_STATE_DIR)",
            )
        return command

    option = add("run", _run, "run a command, and start it again after each suspend").add_argument
    option(
        "--suspend-after",
        type=_seconds,
        metavar="SECONDS",
        help="ask every attempt to suspend after this long",
    )
    option("--life-state", type=int, metavar="N", help="the first attempt's life state (default: 0)")
    option(
        "--watchdog",
        type=_seconds,
        metavar="SECONDS",
        help="fail after this long without output or a step (default: 1800)",
    )
    option("--max-restarts", type=_count, default=0, metavar="N", help="restarts after failures (default: 0)")
    option(
        "--grace",
        type=_seconds,
        metavar="SECONDS",
        help="time to end once told to (default: 300, or all that Slurm or Kubernetes gives)",
    )
    option("command", nargs=argparse.REMAINDER, metavar="-- CMD", help="the command and its arguments")

    show = add(
        "status", _status, "show each attempt, the last checkpoint and the share of time that was kept"
    )
    show.add_argument("--json", action="store_true", help="print one JSON document")
    add("suspend", _suspend, "ask a running job to save and start again")

    option = add(
        "checkpoints", _checkpoints, "list the saved steps, with their sizes and health"
    ).add_argument
    option("--verify", action="store_true", help="read every file and compare its checksum")
    option("--json", action="store_true", help="print one JSON document")

    option = add("export", _export, "write a model's whole weights to one safetensors file").add_argument
    option("--step", type=_count, metavar="N", help="the step (default: the newest sound one)")
    option("--model", metavar="KEY", help="its key in `state`, if there are several models")
    option("--output", type=Path, required=True, metavar="FILE", help="the .safetensors file to write")
    return parser
