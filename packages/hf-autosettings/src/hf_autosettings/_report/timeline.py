"""Plays out the 1F1B schedule, plain or interleaved, to draw it."""

from collections.abc import Sequence

Slot = tuple[int, bool, float, float]  # Stage, whether it is a backward pass, start and end.


def timeline(stage_s: Sequence[float], vpp: int, micro_batches: int) -> list[Slot]:
    """`stage_s` is one micro-batch through each stage, of which the forward pass is taken as a third."""
    pp = len(stage_s)
    queues = [_order(stage, pp, vpp, micro_batches) for stage in range(pp)]
    free_at, done_at = [0.0] * pp, dict[tuple[bool, int, int], float]()
    slots: list[Slot] = []
    while any(queues):
        played = len(slots)
        for stage, queue in enumerate(queues):
            while queue:
                backward, chunk, batch = queue[-1]
                depth = chunk * pp + stage
                if not backward:
                    ready_at = done_at.get((False, depth - 1, batch)) if depth else 0.0
                else:
                    ready_at = done_at.get(
                        (True, depth + 1, batch) if depth < pp * vpp - 1 else (False, depth, batch)
                    )
                if ready_at is None:
                    break
                start = max(ready_at, free_at[stage])
                free_at[stage] = done_at[backward, depth, batch] = (
                    start + stage_s[stage] / vpp * (1 + backward) / 3
                )
                slots.append((stage, backward, start, free_at[stage]))
                queue.pop()
        if len(slots) == played:
            raise ValueError(f"{pp} stages cannot interleave {micro_batches} micro-batches")
    return slots


def _order(stage: int, pp: int, vpp: int, micro_batches: int) -> list[tuple[bool, int, int]]:
    """A stage's passes as (backward, chunk, micro-batch), last first."""

    def nth(step: int, backward: bool) -> tuple[bool, int, int]:
        chunk = step // pp % vpp
        return backward, vpp - 1 - chunk if backward else chunk, step // (pp * vpp) * pp + step % pp

    total = micro_batches * vpp
    warm_up = min((pp - 1 - stage) * (1 + (vpp > 1)) + (vpp - 1) * pp, total)
    passes = [nth(step, False) for step in range(warm_up)]
    for step in range(total):
        passes += [nth(warm_up + step, False)] * (warm_up + step < total) + [nth(step, True)]
    return passes[::-1]
