"""FSDP, or DDP at zero 0. The user's script builds the model, so no flag states it."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from hf_autosettings._frameworks.base import Adapter, Written
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.trainer import flags, read_log
from hf_autosettings._frameworks.trainer.read import read_tuning
from hf_autosettings._frameworks.trainer.source import runs_trainer
from hf_autosettings._frameworks.words import Flags, as_words, words_in
from hf_autosettings._input.files import PathLike
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout

CONFIG_FILE = "accelerate.yaml"


class Fsdp(Adapter):
    pretrains = False
    reasons: ClassVar[Mapping[str, str | None]] = {
        **flags.REASONS,
        "grad_dtype": "gradients have the dtype of their weights",
    }

    def recognises(self, text: str, path: PathLike) -> bool:
        """Every file of a stack on the Trainer. The reader finds which engine it runs under."""
        return runs_trainer(text, path)

    def read(self, text: str, path: PathLike, given: Given) -> Setup:
        return read_tuning(text, path, given)

    def read_log(self, text: str, path: PathLike, given: Given) -> Setup | None:
        return read_log.read_setup(text, path, given) if read_log.is_trainers(text) else None

    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        arguments = as_words(flags.trainer_flags(job, layout))
        config, peft = _accelerate_config(job, layout), flags.peft_config(job, layout)
        launcher = f"accelerate launch --config_file {CONFIG_FILE}"
        if config["num_machines"] > 1:
            launcher += ' --main_process_ip "$MASTER_ADDR" --machine_rank "$NODE_RANK"'
        files = flags.written_files({CONFIG_FILE: config, flags.PEFT_FILE: peft})  # JSON is YAML too.
        return Written("train.py", arguments, files, config, peft, launcher)

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        yield from flags.script_notes(layout)
        if problem.job.devices > problem.job.devices_per_host:
            yield "Set NODE_RANK to each node's number, from 0."

    def takes(self, setup: Setup) -> bool:
        return flags.is_on_trainer(setup)


def _accelerate_config(job: Job, layout: Layout) -> dict[str, Any]:
    options = words_in(layout.options)
    is_mixed = layout.dtype != "fp32" and "pure-bf16" not in options
    several = "MULTI_NPU" if job.device.kind == "npu" else "MULTI_GPU"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if layout.zero else several if job.devices > 1 else "NO",
        "mixed_precision": layout.dtype if is_mixed else "no",
        "num_machines": job.devices // job.ranks_per_launcher,
        "num_processes": job.devices,
        "main_process_port": 29400,
    }
    if layout.zero:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": layout.zero == 3,
            "fsdp_offload_params": "offload-params" in options,
            "fsdp_cpu_ram_efficient_loading": layout.quantization == "none",
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
    if layout.zero_group and layout.zero_group < layout.dp:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": layout.dp // layout.zero_group,
            "parallelism_config_dp_shard_size": layout.zero_group,
        }
    return config
