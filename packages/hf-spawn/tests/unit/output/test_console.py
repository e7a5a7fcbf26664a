import os
import random
import re
import threading
from pathlib import Path

import pytest

from hf_spawn._output.console import Console, close_consoles
from hf_spawn._output.log_files import LogFile, LogFolder, LogOptions
from hf_spawn._output.relay import LineWriter
from hf_spawn._output.sink import Sink


def test_any_cutting_of_the_streams_keeps_every_line_whole(tmp_path):
    seeded = random.Random(1)
    with (tmp_path / "out").open("wb") as file:
        console = Console(file.fileno())
        writers = [LineWriter(console, b"%d:" % n) for n in range(3)]
        texts = [bytearray(b"".join(b"%c%d.\n" % (97 + n, i) for i in range(200))) for n in range(3)]
        while any(texts):
            n, size = seeded.randrange(3), seeded.randrange(1, 12)
            writers[n].feed(bytes(texts[n][:size]))
            del texts[n][:size]
            if seeded.random() < 0.2:
                writers[n].draw()
        assert console.sink.wait_until_written(60)
    lines = (tmp_path / "out").read_text().splitlines()
    assert all(re.fullmatch(r"(0:a|1:b|2:c)\d*\.?", line) for line in lines)
    assert {line for line in lines if line.endswith(".")} == {
        f"{n}:{'abc'[n]}{i}." for n in range(3) for i in range(200)
    }


def test_output_past_the_backlog_is_dropped_and_counted(monkeypatch):
    monkeypatch.setattr("hf_spawn._output.sink._BACKLOG_BYTES", 100_000)
    read_fd, write_fd = os.pipe()
    console = Console(write_fd)
    for _ in range(1000):
        console.write("rank", b"x" * 999 + b"\n")
    data = b""
    while not data.endswith(b"in time\n"):
        data += os.read(read_fd, 1 << 16)
    assert data.count(b"x\n") * 1000 + sum(map(int, re.findall(rb"dropped (\d+)", data))) == 1_000_000


@pytest.mark.parametrize("can_spill", [True, False])
def test_a_stalled_file_gets_every_byte_in_order_in_the_end(monkeypatch, tmp_path, can_spill):
    monkeypatch.setattr("hf_spawn._output.sink._BACKLOG_BYTES", 10_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if can_spill else tmp_path / "absent"))
    answers, losses = threading.Event(), []
    sink = Sink(
        "out",
        lambda: answers.wait() and os.open(tmp_path / "out", os.O_WRONLY | os.O_CREAT),
        True,
        losses.append,
    )
    lines = [b"%099d\n" % n for n in range(60_000)]
    for n, line in enumerate(lines):
        sink.write(line)
        if n == 40_000:
            assert bool(sink._spilled) == can_spill
            answers.set()
    assert sink.wait_until_written(60)
    assert ((tmp_path / "out").read_bytes(), losses) == (b"".join(lines), [])
    sink.close()


def test_a_console_on_a_plain_file_has_no_backlog_limit(monkeypatch, tmp_path):
    monkeypatch.setattr("hf_spawn._output.sink._BACKLOG_BYTES", 0)
    with (tmp_path / "out").open("wb") as file:
        console = Console(file.fileno())
        for _ in range(3000):
            console.write("rank", b"line\n")
        assert console.sink.wait_until_written(60)
    assert (tmp_path / "out").read_bytes() == b"line\n" * 3000


def test_the_end_counts_what_a_full_and_a_stalled_log_did_not_get(monkeypatch, tmp_path):
    monkeypatch.setattr("hf_spawn._output.console._HURRIED_PATIENCE_S", 0.2)
    os.mkfifo(tmp_path / "stalled.log")
    with (tmp_path / "err").open("wb") as file:
        console = Console(file.fileno())
        for path in (tmp_path / "stalled.log", Path("/dev/full")):
            log = LogFile(path, lambda text: None)
            log.write(b"12345")
            log.close()
        close_consoles({1: console, 2: console}, lambda: True, lambda: None)
    said = (tmp_path / "err").read_text()
    assert "lost 5 bytes of output to /dev/full" in said
    assert f"lost 5 bytes of output to {tmp_path}/stalled.log: it took no more" in said


def test_a_log_folder_that_does_not_answer_holds_nothing_up(monkeypatch, tmp_path):
    logs = LogFolder(LogOptions(tmp_path, (), (), frozenset(), "", {}), "run")
    assert logs.attempt_folder(0).is_dir()
    answers = threading.Event()
    monkeypatch.setattr("hf_spawn._output.log_files._STALL_S", 0.05)
    monkeypatch.setattr(Path, "mkdir", lambda *args, **options: answers.wait())
    assert logs.attempt_folder(1) is None
    assert logs.file(1, "a") == logs.path / "attempt_1/a"
    assert tmp_path not in logs.error_file(1, 0).parents
    answers.set()
