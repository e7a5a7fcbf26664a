import ast
import functools
import importlib
import re
import sys
import types
from pathlib import Path

import pytest

import hf_runtime
from hf_runtime._trainers import releases
from hf_runtime._trainers.accelerate.phase import Event, Phase, next_state

FOLDERS = [each.parent for each in Path(releases.__file__).parent.glob("*/private.py")]
OURS = {
    "_Anything",
    "_followed",
    "_getframe",
    "_hf_runtime_is_late",
    "_hf_runtime_loop",
    "_loaded",
    "_progress",
    "_replace",
    "_Unsaved",
}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda each: each.name)
def test_each_private_name_that_a_trainers_folder_uses_is_listed(folder):
    private, used = importlib.import_module(f"hf_runtime._trainers.{folder.name}.private"), set()
    for node in (each for file in folder.glob("*.py") for each in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            used.add(node.attr)
        elif isinstance(node, ast.Constant | ast.alias):
            used.add(str(node.value if isinstance(node, ast.Constant) else node.name))
    listed = " ".join([*private.NAMES.values(), getattr(private, "OPTIONAL", "")]).split()
    assert {each for each in used if re.fullmatch(r"_[a-zA-Z]\w+", each)} - {*listed, *OURS} == set()


@pytest.mark.parametrize(
    ("version", "refusal"),
    [("1.2.1", "accelerate 1.2.1 is too old"), ("1.10.0.dev0", "lacks accelerate.Accelerator._dataloaders")],
)
def test_a_release_that_is_too_old_or_lacks_a_name_is_refused(monkeypatch, version, refusal):
    class Accelerator:
        __module__ = "accelerate.accelerator"

        def train(self):
            self._custom_objects = self._dataloaders

    monkeypatch.setitem(
        sys.modules, "accelerate", types.SimpleNamespace(__version__=version, Accelerator=Accelerator)
    )
    with pytest.raises(ValueError, match=f"{refusal}.* Install a release from 1"):
        hf_runtime.attach(Accelerator())


@pytest.mark.parametrize(
    ("events", "phase"),
    [
        ([Event.BACKWARD, Event.PART_OF_A_STEP], Phase.ACCUMULATING),
        ([Event.BACKWARD, Event.STEP], Phase.AT_REST),
        ([Event.DONE_PASS, Event.DONE_PASS], Phase.SKIPPING),
        ([Event.DONE_PASS, Event.BACKWARD, Event.STEP], Phase.AT_REST),
        ([Event.BACKWARD, Event.DONE_PASS, Event.NEW_PASS], Phase.ACCUMULATING),
    ],
)
def test_an_accelerate_loop_rests_only_after_a_whole_step(events, phase):
    assert functools.reduce(next_state, events, Phase.AT_REST) == phase
