"""What MindSpeed's and MindSpeed-LLM's parsers demand. They are in no registry, so their verdicts are kept here."""

import logging
from argparse import Namespace

import pytest

from hf_autosettings import AutoSettings, InputError, Layout, emit
from hf_autosettings._mindspeed import auto_settings
from megatron_plans import flags_in
from plan_kit import TINY, llama_job

MIXTRAL, LLAMA = "mixtral-8x7b", "llama-3.1-8b"
QWEN2_MOE = {**TINY, "model_type": "qwen2_moe", "num_experts": 4, "num_experts_per_tok": 2}
SPLIT = {"tp": 2, "dp": 32, "sequence_parallel": True}


def emitted(model, **values):
    job = llama_job(model, framework="mindspeed", device="ascend-910b3")
    return emit(job, Layout(**{"dp": 64, "zero": 1, **values}))


@pytest.mark.parametrize(
    ("model", "values", "present", "absent", "note"),
    [
        ("mistral-7b", {}, {"sliding-window": 4096, "transformer-impl": "local"}, "window-size", ""),
        (
            QWEN2_MOE,
            {},
            {"shared-expert-gate": True, "transformer-impl": "local"},
            "moe-shared-expert-gate",
            "",
        ),
        ("deepseek-v3", {}, {"first-k-dense-replace": 3, "moe-layer-freq": 1}, "", ""),
        (
            LLAMA,
            {"pp": 2, "dp": 32, "first_stage_layers": 17, "last_stage_layers": 15},
            {"decoder-first-pipeline-num-layers": 17},
            "decoder-last-pipeline-num-layers",
            "",
        ),
        (
            "qwen2.5-7b",
            {"pp": 2, "dp": 32, "vpp": 15, "first_stage_layers": 14, "last_stage_layers": 14},
            {"num-virtual-stages-per-pipeline-rank": 15},
            "num-layers-per-virtual-pipeline-stage",
            "",
        ),
        (
            LLAMA,
            {"layers_impl": "legacy"},
            {"ckpt-format": "torch", "transformer-impl": "local"},
            "overlap-param-gather",
            "no longer take",
        ),
        (LLAMA, {"cp": 2, "dp": 32, "mtp_layers": 1}, {"mtp-num-layers": 1}, "", ""),
        (MIXTRAL, {**SPLIT, "tp_overlap": True}, {"use-ascend-coc": True}, "use-ascend-mc2", "CoC"),
        (
            MIXTRAL,
            {"lora_rank": 8, "kernels_off": "moe_permute"},
            {"moe-token-dispatcher-type": "alltoall_seq"},
            "",
            "--lora-alpha",
        ),
        (
            MIXTRAL,
            {"ep": 8, "ep_overlap": True, "moe_dispatcher": "allgather", "kernels_off": "moe_permute"},
            {"moe-permutation-async-comm": True},
            "",
            "",
        ),
    ],
)
def test_a_command_has_mindspeeds_spelling(model, values, present, absent, note):
    command = emitted(model, **values)
    flags = flags_in(command.arguments)
    assert flags.items() >= present.items()
    assert absent not in flags
    assert note in " ".join(command.notes)


@pytest.mark.parametrize(
    ("model", "values", "reason"),
    [
        (MIXTRAL, {"dtype": "fp16"}, "grouped_gemm in kernels_off"),
        (MIXTRAL, {"dtype": "fp16", "ep": 8, "kernels_off": "grouped_gemm"}, "need ep 1"),
        (MIXTRAL, {"moe_dispatcher": "allgather"}, "moe_permute in kernels_off"),
        (MIXTRAL, {"lora_rank": 8}, "moe_permute in kernels_off"),
        (MIXTRAL, {**SPLIT, "lora_rank": 8, "etp": 1}, "etp equal to tp"),
        ("mistral-7b", {"cp": 2, "dp": 32}, "sliding window"),
        ("gpt2", {"mtp_layers": 1}, "learned positions"),
        (LLAMA, {"offload_optimizer": True, "reuse_fp32_param": True}, "does not go with"),
        (LLAMA, {"dtype": "fp16", "optimizer": "muon"}, "muon"),
        (LLAMA, {"layers_impl": "legacy", "cp": 2, "dp": 32}, "no cp"),
        (LLAMA, {"layers_impl": "legacy", "mtp_layers": 1}, "no MTP"),
        (LLAMA, {"lora_rank": 8, "offload_layers": "modules: attn"}, "no offload_layers"),
        (LLAMA, {"lora_rank": 8, "pp": 2, "dp": 32, "pipeline_layout": "Et*32|L"}, "every chunk"),
    ],
)
def test_what_mindspeed_refuses_is_not_emitted(model, values, reason):
    with pytest.raises(InputError, match=reason):
        emitted(model, **values)


def namespace(**values):
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 128}
    return Namespace(**sizes, seq_length=64, max_position_embeddings=64, global_batch_size=16, **values)


def test_a_machine_without_a_device_is_not_planned_for_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(auto_settings, "detect_device", lambda: "cpu")
    with pytest.raises(InputError, match=r"no NPU.*--auto-settings-device"):
        AutoSettings().search(namespace(use_fused_rmsnorm=True))
    with caplog.at_level(logging.WARNING, "hf_autosettings"):
        assert AutoSettings().search(namespace(nproc_per_node=2))
    assert "the plan is for its CPUs" in caplog.text


@pytest.mark.parametrize(("typed", "per_node"), [([], 8), (["--nproc-per-node=1"], 1)])
def test_one_process_a_node_counts_only_if_the_user_gave_it(monkeypatch, typed, per_node):
    monkeypatch.setattr("sys.argv", ["pretrain_gpt.py", *typed])
    args = namespace(auto_settings_device="ascend-910b3", auto_settings_ranks=16, nproc_per_node=1)
    job, setup = AutoSettings()._job(args)
    assert (job.devices, job.devices_per_node) == (16, per_node)
    assert any("default of 1" in note for note in setup.notes) == (not typed)
