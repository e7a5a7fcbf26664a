"""Tables, namespaces and trial commands that differ from the tidy case."""

from argparse import Namespace

import pytest

from hf_autosettings import AutoSettings, InputError, Layout, Trials, search_dist_train
from hf_autosettings._trials.command import check_command, launch_of
from plan_kit import H100, cli, llama_job


def test_full_width_digits_and_letters_read_as_plain_ones(tmp_path):
    def predicted(cells):
        header = "model,device,devices,global_batch,micro_batch,tp,pp,dp,seq_len,recompute"
        (tmp_path / "runs.csv").write_text(f"{header}\ngpt2,{H100},8,64,1,1,1,8,{cells}\n", encoding="utf-8")
        return cli("predict", tmp_path / "runs.csv")

    wide = ",".join("".join(chr(ord(char) + 0xFEE0) for char in cell) for cell in ("1024", "full"))
    assert predicted(wide) == predicted("1024,full")


def test_a_namespace_may_hold_its_counts_as_text():
    sizes = {
        "num_layers": 4,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "vocab_size": 256,
        "seq_length": 128,
    }
    args = Namespace(auto_settings_device=H100, global_batch_size=16, nnodes="2", nproc_per_node="4", **sizes)
    layout = AutoSettings().search(args)[0].layout
    assert layout.tp * layout.pp * layout.cp * layout.dp == 8
    args.nnodes = "1:4"
    with pytest.raises(InputError, match="--nnodes must be a whole number"):
        AutoSettings().search(args)


def test_a_namespace_is_not_told_to_use_the_command_lines_set():
    with pytest.raises(InputError, match="--num-layers is missing"):
        AutoSettings().init(Namespace(auto_settings_device=H100))


def test_a_trial_runs_the_jobs_batch_and_depth_not_the_commands():
    command = ["pretrain.py", "--global-batch-size=4096", "--num-layers", "84", "--noop-layers", "0,81,82,83"]
    words = launch_of(llama_job(), Layout(dp=64), Trials(command=command)).arguments
    assert words[words.index("--global-batch-size") + 1] == "512"
    assert words[-2:] == ["--num-layers", "80"]
    assert not {"--noop-layers", "--seq-length"} & set(words)


@pytest.mark.parametrize(("tail", "warned"), [("", True), ('"$@"', False), ("$HF_AUTOSETTINGS_TP", False)])
def test_a_shell_script_that_ignores_the_layout_is_pointed_out(tmp_path, caplog, tail, warned):
    (tmp_path / "run.sh").write_text(f"torchrun pretrain_gpt.py {tail}\n")
    check_command(llama_job(), Trials(command=["bash", str(tmp_path / "run.sh")]))
    assert ("every trial may run the same layout" in caplog.text) == warned


def test_a_split_that_does_not_fit_says_by_how_much():
    plan = search_dist_train(llama_job("qwen2.5-vl-7b", devices=1, global_batch=8))
    assert "GiB more on each device" in plan.notes[0]
