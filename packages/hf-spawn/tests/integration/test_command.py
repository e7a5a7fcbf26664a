import socket

from hf_spawn._cli.flags import _SHORT, _TAKES_VALUE
from spawn_jobs import HF_SPAWN, needs_torch


def test_a_busy_port_a_bad_log_folder_and_a_missing_preload_are_bad_input(jobs):
    script = jobs.write("")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in jobs.launch("--master-port", busy.getsockname()[1], script).wait(2).output
    assert "--log-dir" in jobs.launch("--log-dir", script, script).wait(2).output
    assert "No module named 'absent'" in jobs.launch("--preload", "absent", script).wait(2).output


def test_help_has_examples_and_version_prints(jobs):
    assert "examples:" in jobs.command(*HF_SPAWN, "--help").wait().output
    assert jobs.command(*HF_SPAWN, "--version").wait().output == "hf-spawn 0.3.0"


@needs_torch
def test_every_flag_of_the_installed_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    theirs = {
        flag.replace("_", "-") for action in get_args_parser()._actions for flag in action.option_strings
    }
    assert theirs - {"-h", "--help"} <= {*_TAKES_VALUE, *_SHORT.values()}
