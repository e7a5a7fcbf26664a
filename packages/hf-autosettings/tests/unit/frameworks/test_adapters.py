"""Only a framework's own folder knows it by name."""

import ast
import re
from pathlib import Path

import pytest

import hf_autosettings
from hf_autosettings._spec.framework import framework_names

SOURCE = Path(hf_autosettings.__file__).parent
# These spell the same word, and mean a Python package, a program, or a checkpoint's format.
OTHER_MEANINGS = {
    "_frameworks/megatron/deepspeed_fork.py": {"deepspeed"},  # An argument of the fork's.
    "_trials/runner.py": {"torch"},
    "_trials/command.py": {"deepspeed"},
    "_frameworks/mindspeed/setting_flags.py": {"torch"},
    # Keys of the Trainer's.
    **{
        f"_frameworks/trainer/{name}.py": {"deepspeed", "fsdp"}
        for name in ("edits", "llama_factory", "read_log", "swift", "tuning")
    },
}


def names_in(text):
    strings = {node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)}
    return strings & set(framework_names())


def compared_in(text):
    """The names that a comparison or a `match` holds."""
    tests = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare | ast.MatchValue)]
    return {name for node in tests for name in names_in(ast.unparse(node))}


def test_no_code_compares_a_frameworks_name_or_holds_one_outside_its_folder():
    found = {}
    for path in SOURCE.rglob("*.py"):
        name, text = path.relative_to(SOURCE).as_posix(), path.read_text()
        own = re.findall(r"^_frameworks/(\w+)/", name)
        if names := (names_in(text) - {*own, *OTHER_MEANINGS.get(name, ())}) | compared_in(text):
            found[name] = names
    assert found == {}, "Ask the framework's adapter, or add a key to its spec.json."


def test_the_reports_page_holds_no_frameworks_name():
    quoted = re.compile(f"[\"'`]({'|'.join(framework_names())})[\"'`]")
    assert [path.name for path in SOURCE.rglob("*.js") if quoted.search(path.read_text())] == []


@pytest.mark.parametrize(
    "code", ['x == "megatron"', 'x not in ("fsdp", "y")', 'match x:\n case "torch": pass']
)
def test_a_comparison_is_seen_in_each_form(code):
    assert compared_in(code)
