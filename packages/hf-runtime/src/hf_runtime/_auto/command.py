"""The command line, and running the program as Python would."""

import argparse
import importlib.util
import os
import runpy
import sys

from hf_runtime import __version__
from hf_runtime._auto.session import Session

_EXAMPLES = """examples:
  hf-spawn --nproc-per-node 8 --max-restarts 10 -m hf_runtime.auto pretrain_gpt.py --save out ...
  torchrun --nproc-per-node 8 -m hf_runtime.auto --snapshot-every 1 -m torchtitan.train ..."""


def _cadence(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a number of steps, auto, or 0 for no snapshots, not {text!r}")
    return text if text == "auto" else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m hf_runtime.auto",
        usage="%(prog)s [--snapshot-every N|auto] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a program that trains with Megatron-LM, MindSpeed, torchtitan, the transformers Trainer or "
        "Lightning. It then takes snapshots, saves and suspends on a notice, and resumes exactly.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hf-runtime {__version__}")
    parser.add_argument(
        "--snapshot-every",
        type=_cadence,
        default="auto",
        metavar="N|auto",
        help="steps between snapshots; 0 takes none (default: auto, as often as costs at most 1%% of the time)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a script")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    return parser


def main() -> None:
    options = (parser := _parser()).parse_args()
    if not options.program:
        parser.error("name the script to run, or -m and a module")
    sys.argv[:], name = options.program, options.program[0]
    if not (importlib.util.find_spec(name.partition(".")[0]) if options.is_module else os.path.exists(name)):
        parser.error(f"there is no {'module' if options.is_module else 'file'} {name}")
    if not options.is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(name))
    with Session(options.snapshot_every):
        if options.is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")
