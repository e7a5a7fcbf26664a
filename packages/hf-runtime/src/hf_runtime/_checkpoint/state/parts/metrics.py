"""The running sums of torchmetrics' metrics, which their state dicts leave out."""

import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from hf_runtime._checkpoint.state import tree
from hf_runtime._checkpoint.state.parts.base import Part
from hf_runtime._checkpoint.state.parts.model import Model

SUFFIX = ".sums"


def inside(model: Model) -> Iterator[tuple[str, Any]]:
    if kind := getattr(sys.modules.get("torchmetrics"), "Metric", None):
        named = model.live.named_modules()
        yield from ((model.clean(name) + SUFFIX, each) for name, each in named if isinstance(each, kind))


class Sums(Part):
    reads_in_place = False  # those of a collection may be one tensor

    @cached_property
    def current(self) -> Any:
        return {name: getattr(self.live, name) for name in (*self.live._defaults, "_update_count")}

    def load(self, saved: Any) -> None:
        device = self.live.device
        vars(self.live).update(
            tree.map_leaves(saved, lambda _, each: each.to(device) if torch.is_tensor(each) else each),
            _computed=None,
        )
