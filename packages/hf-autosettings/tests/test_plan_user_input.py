"""Tables, namespaces and trial commands that differ from the tidy case."""

from argparse import Namespace

import pytest

from hf_autosettings import AutoSettings, InputError, Layout, Trials, search_dist_train
from hf_autosettings._trials.command import check_command, fingerprint, launch_of
from hf_autosettings._trials.profiling import _probes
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
    assert "--noop-layers" not in words


def test_a_trial_is_told_its_sizes_and_to_log_every_step_though_the_command_hides_them():
    words = " ".join(launch_of(llama_job(), Layout(dp=64), Trials(command=["pretrain.sh"])).arguments)
    assert "--log-interval 1 --seq-length 8192 --global-batch-size 512" in words


@pytest.mark.parametrize(
    ("command", "is_launcher"),
    [
        ("python -u -m torch.distributed.run train.py", True),
        ("-m hf_spawn train.py", True),
        ("env A=/x/y /opt/bin/torchrun train.py", True),
        ("timeout 10m ./run.sh", True),
        ("hf-runtime run --max-restarts 1 -- hf-spawn train.py", True),
        ("env A=1 python3 train.py --engine deepspeed", False),
        ("-m app.train deepspeed", False),
        ("./train --after x.sh", False),
    ],
)
def test_a_launcher_is_recognised_behind_wrappers(command, is_launcher):
    launch = launch_of(llama_job(), Layout(dp=64), Trials(command=command.split()))
    assert launch.starts_its_own_ranks == is_launcher


def test_a_profile_does_not_ask_a_launcher_for_one_device():
    def counts(*command):
        return {job.devices for job, _ in _probes(llama_job(devices=8), 2, Trials(command), {})}

    assert (counts("train.py"), counts("torchrun", "train.py")) == ({1, 8}, {8})


def test_an_edited_module_is_another_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    hashes = set()
    for source in ("one", "two"):
        (tmp_path / "app/train.py").write_text(source)
        hashes.add(fingerprint(llama_job(), Trials(["-m", "app.train"])))
    assert len(hashes) == 2


def test_nothing_is_emitted_when_nothing_fits():
    job = f"--model llama-3.1-70b --device {H100} --devices 2 --global-batch 8 --seq-len 8192"
    result = cli("search", *job.split(), "--emit", "megatron")
    assert (result.status, result.out.strip()) == (1, "")
    assert "No layout fits" in result.err


@pytest.mark.parametrize(("tail", "warned"), [("", True), ('"$@"', False), ("$HF_AUTOSETTINGS_TP", False)])
def test_a_shell_script_that_ignores_the_layout_is_pointed_out(tmp_path, caplog, tail, warned):
    (tmp_path / "run.sh").write_text(f"torchrun pretrain_gpt.py {tail}\n")
    check_command(llama_job(), Trials(command=["bash", str(tmp_path / "run.sh")]))
    assert ("every trial may run the same layout" in caplog.text) == warned


def test_a_split_that_does_not_fit_says_by_how_much():
    plan = search_dist_train(llama_job("qwen2.5-vl-7b", devices=1, global_batch=8))
    assert "GiB more on each device" in plan.notes[0]
