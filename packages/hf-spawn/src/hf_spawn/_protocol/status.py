"""What each launcher tells node 0 about its ranks, a few times a second."""

from typing import NamedTuple


class RankStatus(NamedTuple):
    """A tuple, since node 0 builds one for every rank of the job from JSON lists."""

    rank: int
    host: str
    pid: int
    calls: int = 0  # how often it has reported a step
    step: int | None = None
    own_s: list[float | None] | tuple[()] = ()  # its own time in each of its latest steps, up to `timed`
    untimed: int = 0  # of `calls`, those whose times its device has yet to give
    phase: str = ""
    phase_limit: tuple[str, float, float] | None = None  # name, start on its own clock, seconds
    loss: float = 0.0
    loss_step: int = -1
    diverged_step: int = -1
    # These are known only while a step is late.
    activity: str = ""  # "exited", "stopped", or one of `_rank/sampler.py`
    is_waiting: bool = False
    waits: int = 0  # collectives that it has finished
    advances: int = 0  # how often it was seen to move bytes, finish a collective or begin a forward pass
    efforts: int = 0  # how often it was seen to compute or wait for the disk, which a deadlock can do too

    @property
    def timed(self) -> int:
        return self.calls - self.untimed

    @property
    def state(self) -> str:
        if self.activity in ("exited", "stopped", "debugging"):
            return self.activity
        usual = "training" if self.calls else "starting"
        activity = "" if self.activity == "evaluating" and self.calls < 2 else self.activity
        return self.phase or activity or ("waiting" if self.is_waiting else usual)
