"""Both ends of each item of the contract in docs/architecture.md."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hf_spawn
from hf_runtime import _launcher
from hf_runtime._backends.base import SUSPENDED_STATUS
from hf_runtime._peers import links
from hf_spawn._diagnosis.peer_errors import complaint, summary
from hf_spawn._protocol import contract

ROOT = Path(__file__).parent.parent
SPAWN = [sys.executable, "-m", "hf_spawn", "--standalone", "--no-preload"]


def test_the_manual_lists_each_item_and_neither_end_knows_more_of_the_other():
    items = [
        str(value) for name, value in vars(contract).items() if name.isupper() and name != "TYPE_CHECKING"
    ]
    manual = (ROOT / "docs/architecture.md").read_text()
    assert [each for each in items if each not in manual] == []
    for package, pattern, files in [
        ("hf-spawn", r"hf.runtime", []),
        ("hf-runtime", r"HF_SPAWN_|import.*hf_spawn|\.stopped", ["_launcher.py"]),
    ]:
        sources = (ROOT / "packages" / package / "src").rglob("*.py")
        assert [each.name for each in sources if re.search(pattern, each.read_text())] == files


def test_the_status_and_the_job_mark_are_the_same_at_both_ends():
    assert SUSPENDED_STATUS == contract.SUSPENDED
    assert _launcher.without_job_marks({f"{contract.JOB_MARK_PREFIX}1": "", "PATH": ""}) == {"PATH": ""}


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (links.gone(3), "gone"),
        (links.StoreGoneError("any words"), "gone"),
        (links.late(3, 60).echo(), "timeout"),
        (links.PeerError("A message from rank 3 was changed on its way."), None),
    ],
)
def test_a_declared_peer_error_is_known_by_its_class(error, kind):
    assert (hf_spawn.is_peer_error(error), complaint(summary(error))) == (kind is not None, kind)


def test_each_declared_wait_is_a_module_that_exists():
    assert len(waits := list(contract.declared(contract.WAITS))) == 3
    assert all(contract.is_declared_wait(importlib.import_module(each.module).__file__) for each in waits)
    assert not contract.is_declared_wait(_launcher.__file__)


def test_a_real_launcher_gives_what_the_runtime_reads(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os, signal, sys, time
from hf_runtime import _launcher
ready = {str(tmp_path / "ready")!r}
if os.environ["RANK"] == "1":
    while not os.path.exists(ready):
        time.sleep(0.01)
    sys.exit(1)
assert _launcher.keeper_socket() and not _launcher.has_stopped_this_rank()
assert not {{*os.environ}} & {{{contract.HISTORY_DIR!r}, {contract.HEARTBEAT_FILE!r}}}
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(_launcher.has_stopped_this_rank())))
open(ready, "w"); time.sleep(600)
""")
    (beat := tmp_path / "heartbeat").touch()
    os.utime(beat, (0, 0))
    environment = os.environ | _launcher.variables(tmp_path, str(beat)) | {"SLURM_JOB_ID": "1"}
    command = [*SPAWN, "--nproc-per-node", "2", tmp_path / "job.py"]
    assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == "True\n"
    assert beat.stat().st_mtime > 0
    assert _launcher.report(tmp_path, since=0)["outcome"] == "failed"
    assert _launcher.report(tmp_path, since=9e9) == {}


@pytest.mark.parametrize("keep", ["snapshot", "save"])
def test_a_step_that_diverged_is_taken_again_although_its_state_is_finite(tmp_path, keep):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(f"""
import os, torch, hf_runtime
from hf_runtime import _progress
checkpointer, state = hf_runtime.Checkpointer("checkpoints"), {{"weights": torch.zeros(1)}}
for step in range((checkpointer.restore(state) or 0) + 1, 5):
    print(step, end=" ")
    state["weights"] += 1
    checkpointer.{keep}(step, state)
    is_bad = step == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    _progress.reached(step, torch.tensor(float("inf") if is_bad else 1.0))
print(state["weights"].item())
""")
    command = [*SPAWN, "--on-divergence", "restart", "--max-restarts", "1", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "2", "3", "3", "4", "4.0"], done.stderr
