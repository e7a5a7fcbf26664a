"""What DeepSpeed refuses."""

from collections.abc import Iterator

from hf_autosettings._model.model import Model
from hf_autosettings._spec.rule import Rule


def rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "zero offload_optimizer",
        lambda x: x.offload_optimizer <= x.zero,
        "offload_optimizer needs zero above 0",
    )
