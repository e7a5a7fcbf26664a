"""What the launcher tells a process that keeps snapshots, and what it says when that one has gone."""

import pytest

KEEPER = """
import hf_spawn, socket

def start_keeper(dies):
    if not (pid := os.fork()):
        os.setsid()
        keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        keeper.connect("\\0" + os.environ["HF_SPAWN_KEEPER_SOCKET"])
        Path(f"keeper-{attempt}").touch()
        time.sleep(1) if dies else keeper.send(b"the keeper heard " + keeper.recv(9))
        os._exit(0)
    os.waitpid(pid, 0) if dies else wait_for(f"keeper-{attempt}")
"""
GONE = "had gone before the job ended, so it cannot write the last snapshot"


@pytest.mark.parametrize(
    "ending",
    [
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); print('ready'); time.sleep(999)",
        "hf_spawn.finished(False)",
    ],
)
def test_a_job_that_was_stopped_does_not_tell_its_keeper_of_a_success(jobs, ending):
    job = jobs.run(f"{KEEPER}\nstart_keeper(dies=False)\n{ending}", ranks=1)
    if "ready" in ending:
        job.expect("ready")
        job.process.terminate()
    assert "the keeper heard 75" in job.wait(75).output


@pytest.mark.parametrize(("status", "restarts", "is_said"), [(1, 0, True), (0, 0, False), (1, 1, False)])
def test_a_failed_job_is_told_that_its_keeper_had_gone_unless_another_came(jobs, status, restarts, is_said):
    source = f"{KEEPER}\nstart_keeper(dies=not attempt)\nsys.exit({status})"
    assert (GONE in jobs.run(source, "--max-restarts", restarts, ranks=1).wait(status).output) == is_said


DETACHING = """
import psutil
from hf_spawn._launcher import keepers
from hf_spawn._os import prctl

prctl.adopt_orphans()
reader, writer = os.pipe()
if not (middle := os.fork()):
    if not os.fork():
        os.write(writer, str(os.getpid()).encode())
    time.sleep(999)
keeper, ppid = int(os.read(reader, 20)), psutil.Process.ppid

def ppid_and_it_exits(process):
    if (parent := ppid(process)) == middle:
        os.kill(middle, signal.SIGKILL)
        os.waitpid(middle, 0)
    return parent

psutil.Process.ppid = ppid_and_it_exits
print("let in:", keepers._is_descendant(keeper), keepers._is_descendant(os.getppid()))
os.kill(keeper, signal.SIGKILL)
"""


def test_a_keeper_is_let_in_although_its_parent_exits_while_it_is_looked_up(jobs):
    assert "let in: True False" in jobs.run(DETACHING, ranks=1).wait(0).output
