"""Stalled readers and full disks."""

import os
import re
import subprocess

from runtime_harness import CLI, environment, python, run, started, unshare, until

FLOOD = "for _ in range(48): sys.stdout.buffer.write(b'x' * (1 << 20))\n"


def test_a_stalled_reader_delays_neither_a_save_nor_the_exit(tmp_path):
    code = f"start()\n{FLOOD}open('{tmp_path}/up', 'w'); until(should_suspend)\n{FLOOD}go_suspend()"
    with started(["sh", "-c", 'exec "$@" 2>&1', "sh", *CLI, "run", "--", *python(code)]) as manager:
        until((tmp_path / "up").exists)
        manager.terminate()
        assert manager.wait(60) == 75


def test_what_a_stalled_reader_missed_is_counted(tmp_path):
    command = [*CLI, "run", "--", *python(f"{FLOOD}open('{tmp_path}/done', 'w')")]
    with subprocess.Popen(command, env=environment(), stdout=-1, stderr=-1, text=True) as manager:
        until((tmp_path / "done").exists)
        out, err = manager.communicate()
    assert len(out) + int(re.search(r"(\d+) bytes of output to stdout are lost", err)[1]) == 48 << 20


def test_a_plain_file_gets_every_byte(tmp_path):
    with open(tmp_path / "log", "w") as log:
        subprocess.run([*CLI, "run", "--", *python(FLOOD * 2)], stdout=log, env=environment(), check=True)
    assert os.path.getsize(tmp_path / "log") == 96 << 20


def test_output_lost_to_a_full_disk_is_reported_on_the_other_stream():
    lost = "4 bytes of output to stdout are lost: No space left on device"
    assert lost in run(["sh", "-c", '"$@" >/dev/full', "sh", *CLI, "run", "--", "echo", "1.5"]).stderr
    both = run(["sh", "-c", '"$@" 2>/dev/full', "sh", *CLI, "run", "--", "sh", "-c", "echo 1.5 >&2"])
    assert "output to stderr are lost" in both.stdout


def test_a_disk_that_fills_ends_nothing_and_loses_nothing_once_there_is_room(tmp_path):
    code = f"""
        if get_whole_life_state() == 0:
            os.system("cat /dev/zero > {tmp_path}/filler 2>/dev/null")
            print("x" * 10_000); set_whole_life_state(1); go_suspend()
        os.remove("{tmp_path}/filler")
    """
    script = (
        'mount -t tmpfs -o size=64k none "$0" && "$@" > "$0/log" && wc -c < "$0/log" && cat "$0/state.json"'
    )
    manager = [*CLI, "run", "--state-dir", tmp_path, "--", *python(code)]
    done = run([*unshare("--mount"), "sh", "-c", script, tmp_path, *manager])
    assert done.stdout.startswith("10001\n")
    assert '"life_state": 1' in done.stdout
    assert done.stderr.count("Cannot write to") == 1
