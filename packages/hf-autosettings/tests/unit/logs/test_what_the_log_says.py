"""A log's hosts, devices, transport, memory and times decide which causes are offered."""

import re
import shlex
from dataclasses import replace

import pytest

from hf_autosettings import InputError, diagnose, validate
from hf_autosettings._logs.causes import causes_of
from hf_autosettings._logs.hardware import Hardware, hardware_in
from hf_autosettings._logs.log import read_log
from hf_autosettings._search.problem import Problem
from log_kit import JOB, kinds, megatron_text, nccl_text, predicted, titan_04_text, titan_text, trainer_text
from plan_kit import H100, cli

TWO_NODES_OF_FOUR = replace(JOB, devices=8, devices_per_node=4)


def messages(diagnosis):
    return {each.kind: each.message for each in diagnosis.findings}


def causes(log):
    """All of them, whether or not the gap is beyond the model's error."""
    run = read_log(log)
    return [cause.finding.kind for cause in causes_of(run, Problem.of(run.job(H100)))]


def test_sockets_between_two_nodes_of_four_are_the_first_cause(write):
    text = megatron_text([40] * 12, world_size=8)
    found = diagnose(write(nccl_text(2, 4) + text), device=H100)
    assert found.predicted_step_time_s == pytest.approx(predicted(TWO_NODES_OF_FOUR, dp=4).step_time_s)
    assert kinds(found)[:2] == ["slow", "network"] and "uses sockets" in messages(found)["network"]
    assert "host-0 and host-1" in messages(found)["next"] and "is assumed" not in " ".join(found.notes)
    assert "so 8 is assumed" in " ".join(diagnose(write(text), device=H100).notes)
    assert "network" not in kinds(diagnose(write(nccl_text(2, 4) + text), device=H100, devices_per_node=8))


def test_the_transport_counts_only_where_it_can_be_the_cause(write):
    healthy_s = predicted().step_time_s
    assert "network" not in kinds(diagnose(write(nccl_text() + megatron_text([healthy_s] * 12)), device=H100))
    one_node = write(nccl_text(1, 8) + megatron_text([40] * 12, world_size=8))
    assert "network" not in kinds(diagnose(one_node, device=H100))
    hidden = predicted(recompute="full")
    slow = megatron_text([hidden.step_time_s] * 12, hidden.peak_allocated_gib)
    firsts = [causes(write(nccl_text(transport=each) + slow))[0] for each in ("Socket", "IB")]
    assert firsts == ["network", "recompute"]


def test_a_restart_on_other_nodes_is_judged_by_its_own_lines(write):
    slow = megatron_text([20] * 12)
    found = diagnose(write(nccl_text(4, 4) + slow + nccl_text(2, 8, "IB") + slow), device=H100)
    assert found.predicted_step_time_s == pytest.approx(predicted().step_time_s)
    assert "NCCL uses IB" in messages(found)["network"] and "sockets" not in str(found.findings)


def test_traffic_through_the_hosts_memory_puts_the_links_first(write):
    line = "host-0:1:2 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct\n"
    slow = megatron_text([20] * 12)
    assert [kinds(diagnose(write(text), device=H100))[1] for text in (slow, line + slow)] == [
        "network",
        "links",
    ]


@pytest.mark.parametrize(
    ("text", "per_node"),
    [
        (nccl_text(4, 4), 4),
        (nccl_text(4, 4).partition("\nhost-0:101")[0], 4),
        (nccl_text(2, 4, communicator=False), 4),
        (nccl_text(4, 1, communicator=False), None),
        (nccl_text(16, 1, communicator=False), 1),
        (nccl_text(4, 4).replace("nNodes 4", "nNodes 1").replace("MNNVL 0", "MNNVL 1"), 4),
        ("[INFO] [launch.py:142:main] nnodes=8, num_local_procs=2, node_rank=0", 2),
        ("+ torchrun --nnodes=4 --nproc_per_node=4 train.py", 4),
        ("", None),
    ],
    ids=["all", "rank 0", "two nodes", "first ranks", "one each", "rack", "deepspeed", "torchrun", "nothing"],
)
def test_the_size_of_a_node_is_read_from_any_part_that_proves_it(text, per_node):
    assert hardware_in(text, 16).devices_per_node == per_node


@pytest.mark.parametrize(
    ("name", "gib", "device"),
    [
        ("NVIDIA H100 80GB HBM3", 79.19, H100),
        ("NVIDIA H100 PCIe", 79.1, "h100-pcie-80gb"),
        ("NVIDIA H100 NVL", 93.1, "h100-nvl-94gb"),
        ("NVIDIA A100-SXM4-40GB", 39.4, "a100-sxm-40gb"),
        ("NVIDIA A100 80GB PCIe", 79.25, "a100-pcie-80gb"),
        ("NVIDIA RTX 6000 Ada Generation", 47.5, "rtx-6000-ada-48gb"),
        ("Ascend910B3", 61.0, "ascend-910b3"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9.5, None),
        ("AMD Instinct MI300X", 192.0, None),
    ],
)
def test_a_drivers_name_is_a_built_in_device(name, gib, device):
    assert getattr(Hardware(name, gib).device, "name", None) == device


def test_the_device_is_the_logs_unless_it_is_given(write):
    log = write(titan_04_text())
    assert diagnose(log).predicted_step_time_s == diagnose(log, device=H100).predicted_step_time_s
    assert f"that is {H100}" in diagnose(log, device="h100-pcie-80gb").notes[0]
    with pytest.raises(InputError, match=r"ran on NVIDIA Z9 80GB HBM3.*Give --device"):
        diagnose(write(titan_04_text().replace("H100", "Z9")))


@pytest.mark.parametrize("after", [1, 2])
def test_memory_of_the_first_step_also_rules_recompute_out(write, after):
    hidden = predicted(recompute="full")
    texts = (
        megatron_text([hidden.step_time_s] * 12, each.peak_allocated_gib) for each in (hidden, predicted())
    )
    found = [causes(write(text.replace("after 2", f"after {after}"))) for text in texts]
    assert ["recompute" in each for each in found] == [True, False]


def test_reserved_memory_rules_recompute_out(write):
    text = titan_04_text(tokens=8192)
    stated = diagnose(write(text))
    hidden = diagnose(write("Applied FullAC activation checkpointing to the model\n" + text))
    text = titan_04_text(tokens=8192, tps=round(16384 / hidden.predicted_step_time_s))
    logs = (write(text.replace("50.00", f"{each.predicted_memory_gib:.2f}")) for each in (hidden, stated))
    assert ["recompute" in causes(log) for log in logs] == [True, False]


def test_a_setting_is_not_blamed_if_some_steps_ran_without_its_cost(write):
    hidden = predicted(recompute="full")
    times_s = [predicted().step_time_s] * 8 + [hidden.step_time_s] * 20
    found = causes(write(megatron_text(times_s, hidden.peak_allocated_gib)))
    assert "device" in found and "recompute" not in found


def test_full_memory_is_not_said_to_slow_a_run_that_is_not_slow(write):
    texts = (megatron_text([factor * predicted().step_time_s] * 12, 78) for factor in (1, 3))
    assert ["can slow" in messages(diagnose(write(text), device=H100))["memory"] for text in texts] == [
        False,
        True,
    ]


def test_no_layout_is_offered_that_is_slower_than_the_run(write):
    texts = (megatron_text([time_s] * 12, recompute_granularity="full") for time_s in (1, 30))
    assert ["layout" in messages(diagnose(write(text), device=H100)) for text in texts] == [False, True]


def test_a_warning_of_memory_that_steps_follow_is_no_failure(write):
    text = megatron_text([7] * 12).replace(
        " [2026", "Autotuner: a kernel is out of memory, skipped\n [2026", 1
    )
    assert "memory" not in kinds(diagnose(write(text), device=H100))


def test_validate_takes_the_size_of_a_node_from_the_log_or_the_flag(write):
    text = megatron_text([2 * predicted(TWO_NODES_OF_FOUR, dp=4).step_time_s] * 12, world_size=8)
    silent, telling = write(text, "a.log"), write(nccl_text(2, 4) + text, "b.log")

    def error(*words):
        return cli("validate", *words, "--device", H100, "--json").json["tables"][0]["time_error"]

    assert [error(telling), error(silent, "--devices-per-node", "4")] == pytest.approx([0.5, 0.5], abs=1e-4)
    assert error(silent) > 0.501


def test_the_size_of_a_node_fills_a_tables_blanks_only(write):
    def error(cell, **given):
        header = (
            "model,device,devices,global_batch,seq_len,tp,pp,dp,zero,micro_batch,step_time_s,devices_per_node"
        )
        table = write(f"{header}\nllama-3.1-8b,{H100},8,8,1024,1,1,8,1,1,9,{cell}\n", "runs.csv")
        return validate(table, **given)[0].time_error

    assert error("", devices_per_node=2) == error(2) != error("") == error(8, devices_per_node=2)
    with pytest.raises(InputError, match="only for logs"):
        error("", seq_len=2048)


def test_diagnose_ends_with_a_command_that_fits_the_run_as_it_was_read(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("{}", "cluster.json")
    flags = ("--device", H100, "--seq-len", "2048", "--devices-per-node", "4", "--set", "torch_compile=true")

    def diagnosed(*more):
        return cli("diagnose", "my run.log", *flags, *more)

    write(trainer_text([9] * 3), "my run.log")
    time_s = 1.3 * diagnosed("--json").json["predicted_step_time_s"]
    write(trainer_text([time_s] * 12), "my run.log")
    program, *words = shlex.split(diagnosed().out.splitlines()[-1])
    assert (program, words) == (
        "hf-autosettings",
        ["calibrate", "my run.log", *flags, "--output", "cluster-2.json"],
    )
    assert cli(*words).status == 0
    refitted = diagnosed("--profile", "cluster-2.json", "--json").json
    assert abs(refitted["predicted_step_time_s"] - time_s) < (time_s - time_s / 1.3) / 2
    assert "--profile cluster-2.json" in refitted["calibrate_command"]


def test_a_run_without_a_step_is_offered_no_profile(write):
    text = titan_text([]).partition("\x1b")[0] + "torch.OutOfMemoryError: CUDA out of memory.\n"
    assert cli("diagnose", write(text), "--device", H100, "--json").json["calibrate_command"] is None


def test_spikes_after_the_logs_own_evaluations_are_not_blamed_on_the_cluster(write):
    text = megatron_text([70 if step in (8, 15, 33) else 7 for step in range(2, 41)])
    told = re.sub(r".*\(ms\): 70000", r" validation loss at iteration 1 | lm loss value: 7.1 |\n\g<0>", text)
    silent, telling = (messages(diagnose(write(each), device=H100))["spiky"] for each in (text, told))
    assert "no fixed interval" in silent and "follow the log's evaluations" in telling
