"""The hf-watch command."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_spawn import __version__
from hf_spawn._cli import values
from hf_spawn._errors import UsageError
from hf_spawn._history import files
from hf_spawn._history.render import text
from hf_spawn._history.render.formatting import printable
from hf_spawn._history.render.page import page
from hf_spawn._history.report import read_report
from hf_spawn._history.running import stacks, status

_EXAMPLES = """\
examples:
  hf-watch status                       this user's jobs on this machine; live on a terminal
  hf-watch status logs --json           the job that has --log-dir logs, from any machine that sees the folder
  hf-watch stacks logs                  what every rank is doing now
  hf-watch report logs --html job.html  where the time went, across restarts and requeues
  hf-watch serve logs --port 9477       the same as a live page, and /metrics for Prometheus

exit status: 0 done, 1 no job is running (stacks), 2 bad input"""
_COMMANDS = {
    "status": "each rank's step and state",
    "stacks": "every thread of every rank and its data-loader workers, grouped",
    "report": "time by cause, incidents and stragglers",
    "serve": "the report as a live page, and /metrics for Prometheus",
}
_PORT = 9477
_REFRESH_S = 1.0


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(prog="hf-watch", description="Look at a job of hf-spawn.", **style)
    parser.add_argument("--version", action="version", version=f"hf-watch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, **style)
        command.add_argument(
            "log_dir",
            metavar="LOG_DIR",
            type=Path,
            nargs=None if name in ("report", "serve") else "?",
            help="its --log-dir",
        )
        if name == "serve":
            command.add_argument(
                "--port", metavar="N", default=str(_PORT), help=f"0 for a free one (default {_PORT})"
            )
            command.add_argument(
                "--host",
                metavar="H",
                default="127.0.0.1",
                help="the address to listen on (default 127.0.0.1)",
            )
            continue
        command.add_argument("--json", action="store_true", help="print one JSON document")
        if name == "report":
            command.add_argument(
                "--html", metavar="FILE", type=Path, help="also write a page that works offline"
            )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        folder = flags.log_dir and _history_folder(flags.log_dir)
        if flags.command == "status":
            _status(folder, flags.json)
        elif flags.command == "report":
            _report(folder, flags.json, flags.html)
        elif flags.command == "serve":
            _serve(folder, flags.host, values.integer("--port", flags.port, 0, 65535))
        elif document := stacks(folder):
            _show(document, flags.json, document["text"])
        else:
            print("hf-watch: no job is running" + (f" in {folder}" if folder else " here"), file=sys.stderr)
            return 1
    except KeyboardInterrupt:
        return 130
    except (UsageError, files.NewerFormat, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            print(f"hf-watch: {printable(str(error))}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python fails again as it flushes
        return 2
    return 0


def _history_folder(path: Path) -> Path:
    """People also name the log itself, or the run's folder inside the log folder."""
    is_inside = path.name == files.EVENTS_FILE or (path / "attempt_0").is_dir()
    folder = path.absolute().parent if is_inside else path
    if (folder / files.EVENTS_FILE).is_file():
        return folder
    raise UsageError(
        f"{path} has no {files.EVENTS_FILE}. Give the --log-dir of a job that hf-spawn has started."
    )


def _show(document: dict[str, Any], as_json: bool, for_people: str) -> None:
    print(json.dumps(document, indent=2) if as_json else printable(for_people), flush=True)


def _status(folder: Path | None, as_json: bool) -> None:
    document = status(folder)
    stopped_looks = 0
    # Between two attempts nothing runs for a moment.
    while sys.stdout.isatty() and not as_json and (document["running"] or 0 < stopped_looks < 4):
        columns, lines = os.get_terminal_size()
        table = printable(text.status(document, most_rows=max((lines or 24) - 8, 3)))
        rows = [row[: columns or None] for row in table.split("\n")]
        print("\x1b[H" + "".join(f"{row}\x1b[K\n" for row in rows) + "\x1b[J", end="", flush=True)
        time.sleep(_REFRESH_S)
        document = status(folder)
        stopped_looks = 0 if document["running"] else stopped_looks + 1
    _show(document, as_json, text.status(document))


def _read(folder: Path) -> dict[str, Any]:
    document = read_report(folder)
    if not document["attempts"]:
        raise UsageError(f"{folder / files.EVENTS_FILE} records no attempt: it is empty, or not hf-spawn's.")
    return document


def _serve(folder: Path, host: str, port: int) -> None:
    from hf_spawn._history.server import NO_METRICS, Server  # slow, and only this command needs it

    with Server(lambda: _read(folder), host, port) as server:
        print(f"hf-watch: serving {server.url}", flush=True)
        if "/metrics" not in server.routes:
            print(f"hf-watch: {NO_METRICS}", file=sys.stderr)
        server.serve_forever()


def _report(folder: Path, as_json: bool, html: Path | None) -> None:
    document = _read(folder)
    if html:
        html.write_text(page(document), encoding="utf-8")
    _show(document, as_json, text.report(document))
