"""hf-watch, on real jobs."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from spawn_jobs import free_port, needs_torch, wait_until

HF_WATCH = [sys.executable, "-c", "import sys, hf_spawn._cli.watch as w; sys.exit(w.main())"]
HOSTILE = "<img src=x onerror=alert(1)>\x1b]0;title\x07\x1b[2J"
STEPPING = """
    import hf_spawn, itertools
    def keep_stepping():
        for step in itertools.count(1):
            time.sleep(0.02); hf_spawn.progress(step)
            if step == 5: print("ready")
            if Path("stop").exists(): return
    keep_stepping()
"""
EVENTFUL = f"""
    import hf_spawn
    with hf_spawn.phase("restoring"):
        hf_spawn.progress(10 * attempt)
    for step in range(10 * attempt + 1, 31):
        time.sleep(0.03); hf_spawn.progress(step)
        if step % 10 == 0:
            with hf_spawn.phase("saving"):
                time.sleep(0.1); hf_spawn.progress(step)
        if step == 15 and not attempt:
            meet()
            if rank == 1: raise ValueError({HOSTILE!r})
            time.sleep(999)
"""


def watch(jobs, *args, status=0):
    done = subprocess.run([*HF_WATCH, *map(str, args)], cwd=jobs.folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr


def test_status_and_stacks_of_a_running_job_with_and_without_its_folder(jobs):
    job = jobs.run(STEPPING)
    job.expect("ready", 2)
    assert wait_until(lambda: (watch(jobs, "status", "logs", "--json")["step"] or 0) > 5)
    status = watch(jobs, "status", "logs", "--json")
    assert status["running"]
    assert status["step_time_s"] >= 0.02
    assert {rank["pid"] for rank in status["ranks"]} == {p.pid for p in job.alive() if "hf-rank" in p.name()}
    assert str(jobs.folder / "logs") in [each["log_dir"] for each in watch(jobs, "status", "--json")["jobs"]]
    assert "in keep_stepping" in watch(jobs, "stacks", "logs")
    assert {r for group in watch(jobs, "stacks", "logs", "--json")["stacks"] for r in group["ranks"]} == {
        0,
        1,
    }
    (jobs.folder / "stop").touch()
    job.wait(0)
    assert watch(jobs, "status", "logs", "--json")["running"] is False
    assert "no job is running" in watch(jobs, "stacks", "logs", status=1)


def test_status_on_a_terminal_redraws_until_the_job_ends(jobs):
    job = jobs.run(STEPPING)
    job.expect("ready", 2)
    ours, theirs = pty.openpty()
    table = jobs.command(*HF_WATCH, "status", "logs", stdout=theirs)
    os.close(theirs)
    shown = b""
    while shown.count(b"\x1b[H") < 3:
        shown += os.read(ours, 4096)
    (jobs.folder / "stop").touch()
    table.wait(0)
    assert b"succeeded" in os.read(ours, 1 << 16)
    os.close(ours)


def test_the_history_goes_on_after_the_launcher_is_killed(jobs):
    job = jobs.run(STEPPING)
    job.expect("ready", 2)
    assert wait_until(lambda: watch(jobs, "report", "logs", "--json")["steps"] > 5)
    job.process.send_signal(signal.SIGKILL)
    job.wait(-signal.SIGKILL)
    assert watch(jobs, "status", "logs", "--json")["state"] == "killed"
    before = watch(jobs, "report", "logs", "--json")
    (jobs.folder / "stop").touch()
    jobs.run(STEPPING).wait(0)
    after = watch(jobs, "report", "logs", "--json")
    assert [each["outcome"] for each in after["attempts"]] == ["killed", "succeeded"]
    assert (after["steps"], after["incidents"][0]["kind"]) == (before["steps"], "lost")
    assert after["wall_s"] == pytest.approx(
        after["attempts"][1]["end"] - after["attempts"][0]["start"], abs=0.01
    )


@needs_torch
@pytest.mark.parametrize("folders", [("logs", "logs"), ("logs0", "logs1")], ids=["shared", "apart"])
def test_all_nodes_tell_one_story(jobs, folders):
    script = jobs.write(EVENTFUL + "    print('ready'); wait_for('stop')")
    flags = ["--nnodes", 2, "--master-port", free_port(), "--max-restarts", 1]
    nodes = [
        jobs.launch(*flags, "--node-rank", node, "--log-dir", folder, script, torch=True)
        for node, folder in enumerate(folders)
    ]
    for node in nodes:
        node.expect("ready")
    assert wait_until(lambda: watch(jobs, "status", folders[1], "--json")["step"] == 30)
    stacks = watch(jobs, "stacks", folders[1], "--json")["stacks"]
    assert {rank for group in stacks for rank in group["ranks"]} == {0, 1}
    assert [rank["rank"] for rank in watch(jobs, "status", folders[0], "--json")["ranks"]] == [0, 1]
    (jobs.folder / "stop").touch()
    for node in nodes:
        node.wait(0)
    first, second = (watch(jobs, "report", folder, "--json") for folder in folders)
    assert (first["steps"], first["restarts"], [each["rank"] for each in first["incidents"]]) == (30, 1, [1])
    assert (first["time_s"], first["goodput"]) == (second["time_s"], second["goodput"])


def test_a_jobs_text_stays_text_on_the_terminal(jobs):
    jobs.run(EVENTFUL, "--max-restarts", 1).wait(0)
    text = watch(jobs, "report", "logs")
    assert r"<img src=x onerror=alert(1)>\x1b]0;title\x07\x1b[2J" in text
    assert "30 steps, 1 restart, 3 saves, 2 restores" in text


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_in_a_browser(jobs, width):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    jobs.run(EVENTFUL, "--max-restarts", 1).wait(0)
    watch(jobs, "report", "logs", "--html", "job.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((jobs.folder / "job.html").as_uri())
        assert len(requests) == 1
        assert page.locator("#causes tr").count() == 7
        for shape in ("#timeline .training", "#timeline .redone", "#timeline .saving", "#steps rect"):
            assert page.locator(shape).first.bounding_box()["width"] > 0
        page.get_by_label("Incident 1").click()
        incident = page.locator("article:target")
        assert "rank 1" in incident.inner_text()
        assert "<img src=x onerror=alert(1)>" in incident.locator("pre").inner_text()
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("command", ["status", "stacks", "report"])
def test_a_folder_without_a_history_is_bad_input(jobs, command):
    assert "Give the --log-dir" in watch(jobs, command, "nowhere", status=2)
