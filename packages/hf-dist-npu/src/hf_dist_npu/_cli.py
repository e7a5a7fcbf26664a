"""The hf-dist-npu command. Outside a launcher, it starts itself again under hf-spawn."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_dist_npu import __version__
from hf_dist_npu._backend.accelerator import ACCELERATORS, BackendError, detect
from hf_dist_npu._backend.world import is_launched
from hf_dist_npu._checks import bench, doctor
from hf_dist_npu._checks.expected import expect
from hf_dist_npu._checks.links import TOLERANCE, Judge
from hf_dist_npu._checks.ranks import Ranks, Report

_EXAMPLES = """\
examples:
  hf-dist-npu doctor --device h100-sxm-80gb
  hf-spawn --nnodes 64 --nproc-per-node 8 ... -m hf_dist_npu doctor --baseline last-week.json
  hf-spawn --health-check 'hf-dist-npu doctor --quick' ... train.py
  hf-dist-npu bench --ranks 8 --max-bytes 1G --output network.json
  hf-spawn --nnodes 4 --nproc-per-node 8 ... -m hf_dist_npu bench --output network.json

exit status: 0 all is well, 1 something is wrong or slow, 2 bad input"""
_MOST_BYTES = 16 << 30


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = int(match[1]) * 1024 ** " KMG".index(match[2] or " ") if match else 0
    if not 4 <= size <= _MOST_BYTES:
        raise argparse.ArgumentTypeError(f"must be a size from 4 to 16G, such as 4096 or 64M, not {text!r}")
    return size


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        "hf-dist-npu", description="Measure and check a cluster's links.", **style
    )
    parser.add_argument("--version", action="version", version=f"hf-dist-npu {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench_parser = commands.add_parser("bench", help="time six collectives over a range of sizes", **style)
    bench_parser.add_argument("--min-bytes", type=_size, metavar="B", help="smallest size (default 1K)")
    bench_parser.add_argument(
        "--max-bytes", type=_size, metavar="B", help="largest size (default 256M; 16M on CPUs)"
    )
    doctor_parser = commands.add_parser(
        "doctor", help="check the software, and name bad nodes, devices and links", **style
    )
    doctor_parser.add_argument(
        "--tolerance",
        type=float,
        help=f"how many times slower is slow (default: steadily a fifth slower than its peers, or else {TOLERANCE})",
    )
    doctor_parser.add_argument(
        "--load-seconds",
        type=float,
        metavar="S",
        help="how long to load the devices (default 30; 1.5 on CPUs)",
    )
    doctor_parser.add_argument(
        "--quick", action="store_true", help="fewer tests, as a health check of a node"
    )
    source = doctor_parser.add_mutually_exclusive_group()
    source.add_argument("--device", metavar="NAME", help="expect this device's speeds, as h100-sxm-80gb")
    source.add_argument(
        "--baseline", type=Path, metavar="FILE", help="expect the speeds of an earlier report"
    )
    doctor_parser.add_argument(
        "--network-gbps", type=float, metavar="G", help="expect each device's adapter to have this many Gb/s"
    )
    for command in (bench_parser, doctor_parser):
        command.add_argument("--ranks", type=int, metavar="N", help="default: all devices, or 4 on CPUs")
        command.add_argument("--backend", choices=["auto", *ACCELERATORS])
        command.add_argument("--output", type=Path, metavar="FILE", help="save the JSON report here too")
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        # For ranks to report to the parent that started them.
        command.add_argument("--raw-report", type=Path, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(arguments)
    try:
        _check(options)
        run = _run_bench if options.command == "bench" else _run_doctor
        report = run(options, Ranks(options.ranks, arguments, _say))
        if report is None:
            return 0
        if options.raw_report:
            options.raw_report.write_text(json.dumps(report))
            return 0
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        render = bench.to_text if options.command == "bench" else partial(doctor.to_text, colour=colour)
        try:
            print(json.dumps(report, indent=2) if options.json else render(report), flush=True)
        except BrokenPipeError:  # the reader, such as head, has seen enough, and the file is still wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if options.output:
            options.output.write_text(json.dumps(report, indent=2) + "\n")
        return 0 if report.get("healthy", True) else 1
    except (ValueError, BackendError) as error:
        _say(str(error))
        return 2
    except (bench.WrongResult, OSError) as error:
        _say(str(error))
        return 1
    except subprocess.CalledProcessError:  # hf-spawn has said why
        return 1
    except KeyboardInterrupt:
        return 130


def _say(text: str) -> None:
    print(f"hf-dist-npu: {text}", file=sys.stderr)


def _check(options: argparse.Namespace) -> None:
    if options.ranks is not None and not 2 <= options.ranks <= 1024:
        raise ValueError(f"--ranks must be from 2 to 1024, not {options.ranks}.")
    if is_launched() and options.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"The launcher started {os.environ['WORLD_SIZE']} ranks. Drop --ranks.")
    if options.command == "doctor":
        for flag, value, least in (
            ("--tolerance", options.tolerance, 1),
            ("--load-seconds", options.load_seconds, 0),
        ):
            if value is not None and not least < value < math.inf:
                raise ValueError(f"{flag} must be a finite number above {least}, not {value}.")
    writes = options.output and (not is_launched() or os.environ["RANK"] == "0")
    if writes and (options.output.is_dir() or not os.access(options.output.absolute().parent, os.W_OK)):
        raise ValueError(f"--output {options.output} cannot be written. Name a file in a folder that exists.")


def _run_doctor(options: argparse.Namespace, ranks: Ranks) -> Report | None:
    baseline = options.baseline if not is_launched() or os.environ["RANK"] == "0" else None
    expected = expect(options.device, baseline, options.network_gbps)
    judge = Judge(options.tolerance or TOLERANCE, expected, by_noise=options.tolerance is None)
    ranks = replace(ranks, on_cpus=2) if options.quick else ranks
    return doctor.run(
        ranks,
        options.backend,
        judge,
        quick=options.quick,
        load_s=options.load_seconds,
        links_only=bool(options.raw_report),
    )


def _run_bench(options: argparse.Namespace, ranks: Ranks) -> Report | None:
    accelerator = detect(options.backend)
    max_bytes = options.max_bytes or max(
        (16 if accelerator.backend == "gloo" else 256) << 20, options.min_bytes or 0
    )
    min_bytes = options.min_bytes or min(1024, max_bytes)
    if min_bytes > max_bytes:
        raise ValueError(f"--min-bytes {min_bytes} is more than --max-bytes {max_bytes}.")
    if ranks.count(accelerator) < 2:
        raise ValueError("A collective needs two ranks, and there is only one. --backend gloo uses the CPU.")
    return ranks.run(accelerator, lambda world: bench.run(world, min_bytes, max_bytes))
