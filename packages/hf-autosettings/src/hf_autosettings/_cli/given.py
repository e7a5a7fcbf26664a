"""What the flags of search, explain and profile ask for."""

import os
from argparse import Namespace
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import hf_autosettings as api
from hf_autosettings._input.errors import InputError
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.failures import Failures
from hf_autosettings._search.job import Job
from hf_autosettings._search.whole_run import Run
from hf_autosettings._spec.device import load_device
from hf_autosettings._spec.layout import LAYOUT_COLUMNS, encode
from hf_autosettings._spec.stacks import stack_framework
from hf_autosettings._trials.settings import Trials

if TYPE_CHECKING:
    from hf_autosettings._frameworks.setup import Setup


def device_names(args: Namespace) -> list[str]:
    names = [args.device] if os.path.exists(args.device) else args.device.split(",")
    if len(names) > 1 and args.action != "search":
        raise InputError(f"{args.action} takes one device. Only search compares several.")
    return names


def chooses_size(args: Namespace) -> bool:
    return any(getattr(args, name, None) is not None for name in ("deadline_days", "max_cost"))


def runs_of(args: Namespace, devices: int) -> list[Run]:
    """One for each device type, since each has its price."""
    prices = args.price_per_device_hour or [None] * devices
    if args.tokens is None and (args.price_per_device_hour or chooses_size(args)):
        what = "a deadline" if args.deadline_days is not None else "a cost"
        raise InputError(f"{what} needs the length of the run. Add --tokens.")
    if len(prices) != devices:
        raise InputError(
            f"--price-per-device-hour has {len(prices)} and --device has {devices}. "
            "Give a price for each device, in the same order, with a point as the decimal mark."
        )
    stated = {
        name: value for name in ("restart_s", "storage_gb_s") if (value := getattr(args, name)) is not None
    }
    if stated and args.device_mtbf_hours is None:
        raise InputError("--restart-time and --storage-gb-s describe failures. Add --device-mtbf-hours.")
    failures = None if args.device_mtbf_hours is None else Failures(args.device_mtbf_hours, **stated)
    return [Run(None if args.tokens is None else Budget(args.tokens, price), failures) for price in prices]


def refuse_together(args: Namespace, mode: str, *others: str) -> None:
    for name in others:
        value = getattr(args, name)
        if value is not None and value is not False and value != "white":
            raise InputError(f"{mode} does not go with --{name.replace('_', '-')}. Leave out one of them.")


def job_of(args: Namespace, name: str) -> tuple[Job, "Setup | None"]:
    emit, device = getattr(args, "emit", None), load_device(name)
    if emit and args.framework and args.framework.lower() != emit:
        raise InputError(
            f"--emit {emit} plans for {emit}, not for --framework {args.framework}. Leave out one."
        )
    if args.devices and len(args.devices) > 1 and args.action != "search":
        raise InputError(f"{args.action} takes one device count. Only search compares several.")
    given = {name: getattr(args, name) for name in ("model", "global_batch", "seq_len", "devices_per_node")}
    given |= {"devices": args.devices and args.devices[0], "framework": emit or args.framework}
    setup = None
    if args.from_script:
        from hf_autosettings._frameworks import advice  # Only a script needs it, and it is slow to import.

        setup = api.read_script(
            args.from_script,
            values=dict(args.set),
            devices=given["devices"],
            model=args.model,
            seq_len=args.seq_len,
            micro_batch=encode("micro_batch", args.micro_batch[0]) if args.micro_batch else None,
            global_batch=args.global_batch,
        )
        given = advice.settings_of(setup, device, given)
    elif args.set:
        raise InputError("--set gives values to a script. Add --from-script FILE.")
    elif not given["framework"] and (
        args.quantization or args.options or args.stack
    ):  # Only the stacks have these.
        given["framework"] = stack_framework(is_fsdp=not args.offload_optimizer)
    if given["devices"] is None and (device.kind == "cpu" or chooses_size(args)):
        given["devices"] = device.devices_per_node
    if missing := [name for name in ("model", "devices", "global_batch", "seq_len") if given[name] is None]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise InputError(f"the job needs {flags}. Give them, or --from-script FILE.")
    extras = {
        name: getattr(args, name)
        for name in ("node_network_gbps", "nvlink_domain", "images_per_sequence", "profile", "min_free_gib")
    }
    return Job(device=device, **given, **extras), setup


def pins_of(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in LAYOUT_COLUMNS if getattr(args, name)}


def search_pins(args: Namespace, job: Job, setup: "Setup | None") -> dict[str, Any]:
    if not setup:
        return pins_of(args)
    from hf_autosettings._frameworks import advice

    return advice.pins_of(setup, job) | advice.limits_of(setup, job, setup.flags)[0] | pins_of(args)


def trials_of(args: Namespace) -> Trials:
    return Trials(
        **{
            each.name: getattr(args, each.name)
            for each in fields(Trials)
            if getattr(args, each.name) is not None
        }
    )
