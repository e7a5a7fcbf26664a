"""The `hf-autosettings` command."""

import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from hf_autosettings._cli.options import build_parser
from hf_autosettings._cli.output import Output, check_output_file
from hf_autosettings._cli.text import fitted, printable
from hf_autosettings._input.errors import InputError, PlanningError

_MODULES = {"search": "planning", "explain": "planning", "profile": "planning", "diagnose": "logs"}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words and words[0] in ("search", "profile") else len(words)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_autosettings").setLevel(logging.INFO)
    args = build_parser().parse_args(words[:cut])
    args.command = words[cut + 1 :]

    commands = import_module(f"hf_autosettings._cli.{_MODULES.get(args.action, 'tables')}")
    try:
        check_output_file(args)
        output = getattr(commands, args.action)(args)
        if output.aside:
            print(
                fitted(printable(output.aside)), end="\n\n" if output.status == 0 else "\n", file=sys.stderr
            )
        _show(output, args.json)
    except PlanningError as error:
        print(f"hf-autosettings: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("hf-autosettings: interrupted. Finished trials are kept.", file=sys.stderr)
        return 128 + signal.SIGINT
    return int(output.status)


def _show(output: Output, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Data is UTF-8 in any locale; text shows what it can.
        sys.stdout.reconfigure(encoding="utf-8" if output.verbatim else None, errors="backslashreplace")
    shown = output.text if output.verbatim else printable(output.text)
    try:
        sys.stdout.writelines(
            output.stream or [json.dumps(output.document, indent=2) if as_json else shown, "\n"]
        )
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        if not isinstance(error, BrokenPipeError):  # There the reader, such as head, has seen enough.
            raise PlanningError(f"cannot write the output: {error.strerror}. Send it elsewhere.") from None
