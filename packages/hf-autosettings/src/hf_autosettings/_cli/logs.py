"""The command that takes a training log."""

import os
import shlex
from argparse import Namespace
from itertools import count
from typing import Any

import hf_autosettings as api
from hf_autosettings._cli import text
from hf_autosettings._cli.output import Output

_ABOUT_LOGS = (
    *("device", "model", "devices", "seq_len", "framework"),
    *("devices_per_node", "node_network_gbps", "nvlink_domain"),
)


def about_logs(args: Namespace) -> dict[str, Any]:
    """The keywords that `diagnose`, `calibrate` and `validate` share."""
    return {name: getattr(args, name) for name in _ABOUT_LOGS} | {"values": dict(args.set)}


def diagnose(args: Namespace) -> Output:
    found = api.diagnose(args.log, profile=args.profile, **about_logs(args))
    memory = f"{found.predicted_memory_gib:.1f} GiB of memory is predicted"
    if found.measured_memory_gib:
        memory = f"The log shows {found.measured_memory_gib:.1f} GiB, and {memory.replace(' of memory', '')}"
    findings = (
        "\n".join(f"- {each.kind}: {each.message}" for each in found.findings) or "There is no finding."
    )
    shown = text.with_notes([f"{found.layout}\n{found.verdict} {memory}.", findings], found.notes)
    command = None
    if found.measured_step_time_s and all(each.kind != "impossible" for each in found.findings):
        names = (f"cluster{f'-{at}' * (at > 1)}.json" for at in count(1))
        output = next(name for name in names if not os.path.lexists(name))
        command = _calibrate_command(args, output)
        offer = (
            f"If this speed is usual for your cluster, fit a profile to it, and plan with --profile {output}."
        )
        shown += f"\n\n{text.fitted(f'{offer} Add the logs of other layouts if you have them:')}\n  {command}"
    return Output(found.to_json() | {"calibrate_command": command}, shown)


def _calibrate_command(args: Namespace, output: str) -> str:
    """It reads the log as `diagnose` did."""
    words = ["hf-autosettings", "calibrate", args.log]
    for name in (*_ABOUT_LOGS, "profile"):
        if (value := getattr(args, name)) is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    for name, value in args.set:
        words += ["--set", f"{name.lstrip('-')}={value}"]
    return shlex.join([*words, "--output", output])
