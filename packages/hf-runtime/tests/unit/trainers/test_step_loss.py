import math

import pytest

from hf_runtime._trainers import loss

torch = pytest.importorskip("torch")
INF = math.inf


@pytest.mark.parametrize(
    ("is_scaled", "expected"), [(False, [1, 2, INF, 3, INF, INF, INF]), (True, [None, None, 2, 3, 3, 3, INF])]
)
def test_under_a_loss_scale_only_three_overflows_in_a_row_are_told(monkeypatch, is_scaled, expected):
    told, losses = [], loss.StepLoss(is_scaled=is_scaled)
    monkeypatch.setattr(loss.progress, "reached", lambda _, value: told.append(value and float(value)))
    for step, value in enumerate([1, 2, INF, 3, INF, INF, INF]):
        for _ in range(2):
            losses.add(torch.tensor(float(value)), 0.5)
        losses.reached(step)
    assert told == expected
