"""MindSpeed's `AutoSettings`, driven by a Megatron argument namespace."""

import logging
import os
import shlex
import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.emit import layout_arguments
from hf_autosettings._frameworks.megatron.arguments import NAMESPACE
from hf_autosettings._frameworks.megatron.read import setup_from
from hf_autosettings._frameworks.reading import framework_of
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._input.errors import InputError, unknown_name
from hf_autosettings._mindspeed.local_device import detect_device
from hf_autosettings._model.load import load_model
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate
from hf_autosettings._search.search import plain_search
from hf_autosettings._search.vision_split import Split, search_dist_train
from hf_autosettings._spec.device import Device, load_device
from hf_autosettings._spec.layout import kept_choices
from hf_autosettings._trials.settings import Trials

log = logging.getLogger("hf_autosettings")

_TYPES = ("white", "black", "mixed")
_LEVELS = ("debug", "info", "warning", "error")
_FLAGS: dict[str, dict[str, Any]] = {
    "auto-settings": {"action": "store_true", "help": "search for the fastest layout"},
    "auto-settings-type": {
        "choices": _TYPES,
        "default": "white",
        "help": "predict, measure all, or measure the best",
    },
    "auto-settings-work-dir": {"default": "autosettings", "help": "where trials are recorded"},
    "auto-settings-ranks": {"type": int, "help": "devices to plan for (default: nnodes * nproc-per-node)"},
    "auto-settings-log-level": {"choices": _LEVELS, "type": str.lower, "default": "info"},
    "auto-settings-device": {"help": "a device name or file (default: this machine's)"},
    "auto-settings-model": {"help": "a config.json, in place of the model's flags; needed for --dist-train"},
    "auto-settings-profile": {"help": "constants from `hf-autosettings profile` or `calibrate`"},
    "target-nnodes": {"type": int, "help": "accepted, unused"},
    "nnodes": {"type": int, "default": 1},
    "nproc-per-node": {"type": int, "help": "devices on each node (default: all)"},
    "node-rank": {"type": int, "default": 0},
    "master-addr": {"default": "127.0.0.1"},
    "master-port": {"type": int, "default": 29400},
    "dist-train": {"action": "store_true", "help": "give the vision encoder devices of its own"},
}


def add_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Adds MindSpeed's auto-settings flags, except those that the parser has already."""
    group = parser.add_argument_group("auto-settings")
    for name, options in _FLAGS.items():
        with suppress(ArgumentError):
            group.add_argument(f"--{name}", **options)
    return parser


def _option(args: Namespace, name: str) -> Any:
    value = getattr(args, name.replace("-", "_"), None)
    if value is not None and _FLAGS[name].get("type") is int:
        # The caller's parser may have had the flag already, as torchrun's has, with text for values.
        if not str(value).isdecimal():
            raise InputError(f"--{name} must be a whole number, not {value!r}.")
        return int(value)
    return _FLAGS[name].get("default") if value is None else value


class AutoSettings:
    def init(self, args: Namespace) -> None:
        """Checks the arguments and sets the log level."""
        self._job(args)
        level = str(_option(args, "auto-settings-log-level")).lower()
        if level not in _LEVELS:
            raise unknown_name("--auto-settings-log-level", level, _LEVELS)
        log.setLevel(level.upper())
        if not log.hasHandlers():  # The result is logged, so it must have somewhere to go.
            log.addHandler(logging.StreamHandler())

    def search(self, args: Namespace) -> list[Candidate]:
        """The best three. Inside a trial, and on all nodes but the first, the list is empty."""
        if os.environ.get("HF_AUTOSETTINGS_TRIAL"):
            return []
        job, setup = self._job(args)
        pins = kept_choices(setup.layout)
        kind = _option(args, "auto-settings-type")
        if kind == "white":
            plan = plain_search(job, 3, pins)
        else:
            from hf_autosettings._trials.measured_search import measured_search

            plan = measured_search(job, _trials(args), type=kind, **pins)
        for note in (*plan.notes, *setup.notes, *filter(None, [plan.shortfall])):
            log.warning("%s", note)
        return list(plan.layouts)

    def auto_setting_fun(self, args: Namespace) -> list[Candidate] | list[Split]:
        """`init`, then the search that the arguments ask for. The result is logged and returned."""
        self.init(args)
        if _option(args, "dist-train"):
            return self.auto_tuning_disttrain(args)
        best, job = self.search(args), self._job(args)[0]
        for place, candidate in enumerate(best, 1):
            how = "measured" if candidate.measured else "predicted"
            flags = shlex.join(layout_arguments(job, candidate.layout))
            log.info("#%d: %.4g s a step (%s): %s", place, candidate.step_time_s, how, flags)
        return best

    def auto_tuning_disttrain(self, args: Namespace) -> list[Split]:
        """The best three splits of the devices between a vision encoder and the language model."""
        if _option(args, "auto-settings-type") != "white":
            raise InputError("--dist-train is a white search. Leave out --auto-settings-type.")
        job, setup = self._job(args)
        if not job.model.vision:
            raise InputError(
                "--dist-train needs the vision encoder's sizes. Give --auto-settings-model CONFIG."
            )
        plan = search_dist_train(job, **kept_choices(setup.layout))
        for note in setup.notes:
            log.warning("%s", note)
        for split in plan.splits:
            pools = (split.vision_devices, split.vision.layout, split.language_devices, split.language.layout)
            log.info("%.4g s a step: vision on %d (%s), language on %d (%s)", split.step_time_s, *pools)
        if plan.together:
            log.info("%.4g s a step: both together (%s)", plan.together.step_time_s, plan.together.layout)
        return list(plan.splits)

    def _job(self, args: Namespace) -> tuple[Job, Setup]:
        if (kind := _option(args, "auto-settings-type")) not in _TYPES:
            raise unknown_name("--auto-settings-type", kind, _TYPES)
        chosen = _option(args, "auto-settings-device")
        device = load_device(chosen or detect_device())
        nodes, (per_node, notes) = _option(args, "nnodes"), _per_node(args, device)
        devices = _option(args, "auto-settings-ranks") or nodes * per_node
        named = _option(args, "auto-settings-model")
        # The present layout is being replaced, and need not suit the device count.
        sizes = {f"{name}_parallel_size": 1 for name in ("tensor_model", "pipeline_model", "context")}
        values = {"micro_batch_size": 1, **{k: v for k, v in vars(args).items() if v is not None}, **sizes}
        for name in ("expert_tensor_parallel_size", "num_distributed_optimizer_instances"):
            values.pop(name, None)
        setup = setup_from({**values, "world_size": devices}, NAMESPACE, model=named and load_model(named))
        if device.kind == "cpu" and not chosen:
            remedy = "Name the device to plan for, as in --auto-settings-device ascend-910b3."
            if setup.framework:  # Megatron-LM's own arguments show none.
                raise InputError(f"these are MindSpeed's arguments, and this machine has no NPU. {remedy}")
            notes.append(f"This machine has no NPU or GPU, so the plan is for its CPUs. {remedy}")
        setup = replace(setup, notes=(*notes, *setup.notes))
        job = Job(
            setup.model,
            device=device,
            devices=devices,
            global_batch=setup.global_batch,
            seq_len=setup.seq_len,
            framework=framework_of(setup, device),
            profile=_option(args, "auto-settings-profile"),
        )
        return (replace(job, devices_per_node=per_node) if devices > per_node else job), setup


def _per_node(args: Namespace, device: Device) -> tuple[int, list[str]]:
    """MindSpeed's parser has a default of 1, which would put every link between nodes."""
    stated, usual = _option(args, "nproc-per-node"), device.devices_per_node
    is_typed = any(word.replace("_", "-").partition("=")[0] == "--nproc-per-node" for word in sys.argv)
    if stated != 1 or usual == 1 or is_typed or device.kind == "cpu":
        return stated or usual, []
    return usual, [
        f"--nproc-per-node is at MindSpeed's default of 1, so the plan is for nodes of {usual} {device.name}. "
        "Give it on the command line to plan for another number."
    ]


def _trials(args: Namespace) -> Trials:
    """Trials run the calling script again, with all its arguments but the one that starts a search."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else [sys.executable, sys.argv[0]]
    return Trials(
        command=[*program, *(word for word in sys.argv[1:] if word != "--auto-settings")],
        work_dir=_option(args, "auto-settings-work-dir"),
        nnodes=_option(args, "nnodes"),
        node_rank=_option(args, "node-rank"),
        master_addr=_option(args, "master-addr"),
        master_port=_option(args, "master-port"),
    )
