"""A node's way through one round. The launcher and its store process each follow it by the messages between them."""

import enum
from typing import Literal

Request = Literal["join", "healthy", "unhealthy", "announce", "share", "publish", "result", "judged", "leave"]
Reply = Literal["check", "joined", "stays", "say", "event", "summaries", "view", "results", "verdict"]


class Stage(enum.Enum):
    JOINING = enum.auto()
    CHECKING = enum.auto()  # it has waited for so long that it checks its health again
    RUNNING = enum.auto()
    DECIDING = enum.auto()  # its result is handed in
    JUDGING = enum.auto()  # on one node, which has been sent all results
    DECIDED = enum.auto()
    HOSTING = enum.auto()  # it is unfit, and stays only for the others' store


_FROM_ANY = {"join": Stage.JOINING, "joined": Stage.RUNNING, "stays": Stage.HOSTING}
_AFTER = {
    (Stage.JOINING, "check"): Stage.CHECKING,
    (Stage.CHECKING, "healthy"): Stage.JOINING,
    (Stage.RUNNING, "result"): Stage.DECIDING,
    (Stage.DECIDING, "results"): Stage.JUDGING,
    (Stage.DECIDING, "verdict"): Stage.DECIDED,
    (Stage.JUDGING, "verdict"): Stage.DECIDED,
}


def next_state(stage: Stage, message: Request | Reply) -> Stage:
    return _FROM_ANY.get(message) or _AFTER.get((stage, message), stage)
