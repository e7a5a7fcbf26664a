"""Where the body of a loop with several optimisers ends, going by the order of their steps."""

from typing import Any

_LONGEST = 8  # steps, after which the end of a round is no longer waited for


class Rounds:
    """A round has ended when all have stepped and the first steps again. From then on its end is foreseen."""

    def __init__(self, optimizers: int) -> None:
        self._optimizers = optimizers
        self._usual: list[int] | None = [0] if optimizers == 1 else None
        self._steps: list[int] = []
        self._is_new = False
        self.is_irregular = False

    def state(self) -> dict[str, Any]:
        return {"usual": self._usual, "steps": self._steps}

    def load(self, state: dict[str, Any] | None) -> None:
        self._steps, self._is_new = [], False
        if state:
            self._usual, self._steps = state["usual"], list(state["steps"])

    def stepped(self, optimizer: int) -> None:
        steps = self._steps
        if self._usual is None and len(set(steps)) == self._optimizers and optimizer == steps[0]:
            self._usual = list(steps)
        if steps == self._usual or len(steps) == _LONGEST:
            steps.clear()
        steps.append(optimizer)
        self._is_new = True
        if self._usual is None and len(steps) == _LONGEST:
            self._usual = list(steps) if len(set(steps)) > 1 else steps[:1]  # the others may be idle
            del steps[len(self._usual) :]
        elif self._usual is not None and steps != self._usual[: len(steps)]:
            self.is_irregular = True

    def has_just_ended(self) -> bool:
        """True once for each round."""
        has_ended = self._is_new and (self.is_irregular or self._steps == self._usual)
        self._is_new &= not has_ended
        return has_ended
