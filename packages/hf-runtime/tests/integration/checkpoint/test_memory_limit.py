"""A cgroup's limit, with files that stand in for the kernel's."""

import pytest

from hf_runtime import Checkpointer, CheckpointError
from hf_runtime._checkpoint.memory import cgroup

torch = pytest.importorskip("torch")
NoRoomError = pytest.importorskip("hf_runtime._checkpoint.memory.arena").NoRoomError
MIB = 1 << 20
VERSIONS = {
    "0::/job/step": ("", "memory.max", "memory.current", "inactive_file", "max"),
    "4:memory:/job/step": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        9223372036854771712,
    ),
}


@pytest.fixture(params=VERSIONS)
def use(request, tmp_path, monkeypatch):
    """Sets the use of a job whose limit of 1000 MiB lies one level above the process."""
    mount, limit, used, cached, unlimited = VERSIONS[request.param]
    (job := tmp_path / "cgroup" / mount / "job").joinpath("step").mkdir(parents=True)
    (job / "step" / limit).write_text(f"{unlimited}\n")
    (job / limit).write_text(f"{1000 * MIB}\n")
    (tmp_path / "own").write_text(f"1:cpu:/other\n{request.param}\n")
    monkeypatch.setattr(cgroup, "_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(cgroup, "_OWN", tmp_path / "own")
    monkeypatch.setattr(cgroup, "_groups", cgroup._groups.__wrapped__)

    def use(used_mib, cached_mib=0):
        (job / used).write_text(f"{used_mib * MIB}\n")
        (job / "memory.stat").write_text(f"shmem {900 * MIB}\n{cached} {cached_mib * MIB}\n")

    return use


def test_a_snapshot_that_would_pass_the_limit_is_refused_with_the_fix(use, tmp_path):
    checkpointer, state = Checkpointer(tmp_path / "steps"), {"weight": torch.ones(MIB)}
    use(999)
    message = r"limit of 1000 MiB is too small.* copies of \d MiB.* --mem"
    with pytest.raises(CheckpointError, match=message) as refusal:
        checkpointer.snapshot(1, state, background=True)
    assert isinstance(refusal.value.__cause__, NoRoomError)
    use(999, cached_mib=500)
    for step in (1, 2):
        checkpointer.snapshot(step, state)
    use(999)
    checkpointer.snapshot(3, state)  # into memory that it has
    assert checkpointer.restore(state) == 3
