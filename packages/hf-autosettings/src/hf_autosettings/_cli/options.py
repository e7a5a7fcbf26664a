"""The command line's grammar."""

import argparse
import logging
import re
from collections.abc import Callable
from typing import Any

from hf_autosettings import __version__
from hf_autosettings._frameworks.registry import adapter_names
from hf_autosettings._spec.framework import framework_names
from hf_autosettings._spec.layout import DIMENSIONS
from hf_autosettings._spec.values import Switch

_JOB = "--model llama-3.1-70b --device h100-sxm-80gb --devices 64 --global-batch 512 --seq-len 8192"
_LOCAL = "--model config.json --device cpu --devices 2 --global-batch 16 --seq-len 256"
_COMMANDS = {
    "search": (
        "find the fastest layouts that fit",
        f"search {_JOB}",
        "search ... --tp 4,8 --dtype fp8 --emit megatron --report plan.html",
        "search ... --devices 64,128,256 --tokens 2T --price-per-device-hour 2.5",
        "search ... --tokens 2T --deadline-days 30 --device-mtbf-hours 50000",
        "search ... --device h100-sxm-80gb,b200-sxm-180gb --tokens 2T --price-per-device-hour 2.5,5",
        "search --from-script pretrain.sh --device h100-sxm-80gb --set vocab-size=128256",
        f"search {_LOCAL} --type mixed",
        "search ... --type mixed -- pretrain_gpt.py --num-layers 32 ...",
    ),
    "explain": (
        "show where a layout's time and memory go, and why it is not the best",
        f"explain {_JOB} --tp 8 --pp 4",
        "explain --from-script pretrain.sh --device ascend-910b3",
    ),
    "profile": (
        "measure a cut-down model and the links at hand, to plan a bigger cluster",
        f"profile {_LOCAL} --output here.json",
    ),
    "diagnose": (
        "say from a training log why the run is slow",
        "diagnose train.log --device h100-sxm-80gb",
    ),
    "predict": ("add predictions to a runs table", "predict runs.csv > predicted.csv"),
    "calibrate": (
        "fit a profile to measured runs",
        "calibrate runs.csv --network links.json --output cluster.json",
        "calibrate a.log b.log --device h100-sxm-80gb --output cluster.json",
    ),
    "validate": ("score predictions against measured runs", "validate runs/*.csv --hold-out model"),
    "devices": ("list the built-in devices", "devices --json"),
    "models": ("list the built-in models", "models --json"),
}


def _scaled(scales: dict[str, float], example: str) -> Any:
    def parse(text: str) -> float:
        found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*([a-z]?)", text.strip().lower().replace("_", ""))
        if not found or found[2] not in ("", *scales):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number such as {example}")
        return float(found[1]) * scales.get(found[2], 1)

    return parse


_tokens = _scaled({"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}, "300B or 2e12")
_seconds = _scaled({"s": 1, "m": 60, "h": 3600}, "90, 20m or 2h")


def _counts(text: str) -> list[int]:
    joined = text.replace(",", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        ambiguity = f"{text} is ambiguous, because commas separate counts here. For one count, write {joined}"
        if ",0" in text:
            raise argparse.ArgumentTypeError(ambiguity)
        if int(joined) % 512 == 0:
            logging.getLogger("hf_autosettings").warning("--devices %s.", ambiguity)
    try:
        return list(dict.fromkeys(int(count) for count in text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count such as 64, or a list such as 64,128"
        ) from None


def _prices(text: str) -> list[float]:
    try:
        return [float(price) for price in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a price such as 2.5, or one for each device such as 2.5,4"
        ) from None


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.lstrip("$"), value


def build_parser() -> argparse.ArgumentParser:
    def look(*examples: str) -> dict[str, Any]:
        epilog = "examples:\n" + "\n".join(f"  hf-autosettings {example}" for example in examples)
        epilog += "\n\nexit status: 0 done, 1 nothing fits or no trial ran, 2 bad input"
        return {
            "epilog": epilog,
            "formatter_class": argparse.RawDescriptionHelpFormatter,
            "allow_abbrev": False,
        }

    parser = argparse.ArgumentParser(
        "hf-autosettings",
        description="Finds the fastest parallel layout that fits.",
        **look(*(_COMMANDS[name][1] for name in ("search", "explain", "predict"))),
    )
    parser.add_argument("--version", action="version", version=f"hf-autosettings {__version__}")
    chooser = parser.add_subparsers(dest="action", required=True, metavar="COMMAND")
    command = {}
    for name, (summary, *examples) in _COMMANDS.items():
        command[name] = chooser.add_parser(name, help=summary, description=summary, **look(*examples))
        command[name].add_argument("--json", action="store_true", help="print one JSON document")
        if name not in ("devices", "models"):
            command[name].add_argument(
                "--profile", metavar="FILE", help="constants from `calibrate` or `profile`"
            )

    for name in ("search", "explain", "profile"):
        _job_options(command[name])
        _pin_options(command[name])
    _search_options(command["search"])
    _run_options(command["search"])
    for name in ("search", "profile"):
        _trial_options(command[name])
    command["profile"].add_argument("--layers", type=int, default=2, help="of the cut-down model (default 2)")
    for name in ("profile", "calibrate"):
        command[name].add_argument("--output", metavar="PROFILE", required=True, help="the profile to write")

    command["predict"].add_argument("table", metavar="RUNS.csv")
    for name in ("calibrate", "validate"):
        command[name].add_argument(
            "tables", metavar="RUNS.csv", nargs="+", help="runs tables, or training logs"
        )
    command["diagnose"].add_argument(
        "log", metavar="LOG", help="of Megatron, MindSpeed, torchtitan or the Trainer, from its start"
    )
    for name in ("diagnose", "calibrate", "validate"):
        _log_options(command[name])
    add = command["calibrate"].add_argument
    add(
        "--network",
        metavar="FILE",
        action="append",
        default=[],
        help="a result of `hf-dist-npu bench`; repeatable",
    )
    add("--from-scratch", action="store_true", help="start from the priors, as the shipped profile does")
    command["validate"].add_argument(
        "--hold-out",
        choices=("model", "table"),
        help="predict each model, or table, from a fit that leaves it out",
    )
    return parser


def _job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job").add_argument
    add("--model", help="a config.json, a model folder, a Hub name, or one of `hf-autosettings models`")
    add(
        "--device",
        required=True,
        metavar="NAME[,NAME...]",
        help="one of `hf-autosettings devices`, a short name such as h100, or a device file; a search compares several",
    )
    add("--devices", type=_counts, metavar="N[,N...]", help="how many; a search compares several counts")
    add("--global-batch", type=int, metavar="N", help="sequences a step")
    add("--seq-len", type=int, metavar="N", help="tokens a sequence")
    add("--framework", help=f"one of {', '.join(framework_names())}")
    _cluster_options(add)
    add("--images-per-sequence", type=int, metavar="N", help="for a vision-language model (default 1)")
    add(
        "--min-free-gib",
        type=float,
        metavar="X",
        help="memory that a pick must leave free (default 4%% of the device's); 0 asks for the fastest that fits at all",
    )
    add(
        "--from-script",
        metavar="FILE",
        help="take the job from a launch script or log, or the config of torchtitan, DeepSpeed, Accelerate or a fine-tuning stack",
    )
    _set_option(add, "a variable or flag of that script")


def _set_option(add: Callable[..., object], about: str) -> None:
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help=about)


def _cluster_options(add: Callable[..., object]) -> None:
    add("--devices-per-node", type=int, metavar="N", help="default: the device's usual")
    add("--node-network-gbps", type=float, metavar="N", help="gigabits a second out of one node")
    add("--nvlink-domain", type=int, metavar="N", help="devices on one fast fabric: a rack or a super-node")


def _log_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what a log does not say").add_argument
    add("--device", help="one of `hf-autosettings devices`, or a device file")
    add("--model", help="in place of the one that the log describes")
    add("--devices", type=int, metavar="N", help="how many, if the log does not say")
    add("--seq-len", type=int, metavar="N", help="tokens a sequence, which the Trainer does not log")
    add("--framework", help="megatron or mindspeed, if the log and the device do not tell")
    _cluster_options(add)
    _set_option(add, "an argument that the log lacks")


def _pin_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "pins", "Each takes one value, or several separated by commas."
    ).add_argument
    for name, about in DIMENSIONS.items():
        bare: dict[str, Any] = {"nargs": "?", "const": ["1"]} if isinstance(about.values, Switch) else {}
        # Megatron's notation has commas of its own.
        listed = (lambda text: [text]) if name == "pipeline_layout" else lambda text: text.split(",")
        add(f"--{name.replace('_', '-')}", type=listed, metavar=about.values.metavar, help=about.help, **bare)


def _search_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add(
        "--type",
        choices=("white", "black", "mixed"),
        default="white",
        help="predict (default), measure all, or measure the best five",
    )
    add("--top", type=int, default=3, metavar="N", help="layouts to show (default 3)")
    add("--dist-train", action="store_true", help="give the vision encoder devices and a layout of its own")
    add(
        "--emit",
        choices=adapter_names(),
        help="print the best layout's launch command",
    )
    add("--report", metavar="FILE.html", help="write a page of the sizes and layouts, which works offline")


def _run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the whole run").add_argument
    add("--tokens", type=_tokens, help="such as 2T: shows days")
    add(
        "--price-per-device-hour",
        type=_prices,
        metavar="PRICE",
        help="with --tokens: shows the cost. One for each --device",
    )
    add("--deadline-days", type=float, metavar="D", help="in place of --devices: the fewest that end in time")
    add(
        "--max-cost",
        type=_scaled({"k": 1e3, "m": 1e6}, "500k or 2e6"),
        metavar="C",
        help="in place of --devices: the count that ends soonest within this cost",
    )
    add(
        "--device-mtbf-hours",
        type=float,
        metavar="H",
        help="between failures of one device: shows how often to save, and the time lost",
    )
    add(
        "--restart-time",
        dest="restart_s",
        type=_seconds,
        metavar="TIME",
        help="from a failure until the ranks run again (default 5m)",
    )
    add("--storage-gb-s", type=float, metavar="N", help="gigabytes a second for a checkpoint (default 10)")


def _trial_options(parser: argparse.ArgumentParser) -> None:
    about = "Your own training command goes last, after `--`. Without one, the built-in trainer runs."
    add = parser.add_argument_group("trials", about).add_argument
    add("--work-dir", metavar="DIR", help="for the runs table and the logs (default ./autosettings)")
    add("--steps", type=int, metavar="N", help="timed steps of a trial (default 5)")
    add("--warmup-steps", type=int, metavar="N", help="steps dropped first (default 2)")
    add(
        "--hang-timeout",
        dest="hang_timeout_s",
        type=_seconds,
        metavar="TIME",
        help="longest wait for a step (default 10m)",
    )
    add("--max-trials", type=int, metavar="N", help="stop after this many, counting those of earlier runs")
    add("--budget", dest="budget_s", type=_seconds, metavar="TIME", help="stop after this long, such as 20m")
    add("--nnodes", type=int, metavar="N", help="nodes that take part; start the same command on each")
    add("--node-rank", type=int, metavar="N", help="node 0 searches, and the others run its trials")
    add("--master-addr", metavar="HOST", help="of node 0")
    add("--master-port", type=int, metavar="PORT", help="default 29400")
