"""The combinations of options that one framework refuses. They are the `rules` of the file with its name."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

from hf_autosettings._model.model import Model
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.rule import Rule


def own_rules(framework: Framework, model: Model) -> Iterable[Rule]:
    module = f"{__name__}.{framework.name}"
    return import_module(module).rules(model) if find_spec(module) else ()
