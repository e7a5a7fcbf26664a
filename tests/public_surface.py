"""What each package promises, one line an item: names, signatures, flags, JSON keys, extras and entry points.

The record is in tests/public/. To promise something new, run `python tests/public_surface.py [PACKAGE ...]`,
which adds lines and never removes one.
"""

import argparse
import dataclasses
import enum
import importlib
import importlib.metadata
import inspect
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import public_json

RECORDS = Path(__file__).parent / "public"
PACKAGES = ["hf-numa", "hf-spawn", "hf-runtime", "hf-dist-npu", "hf-autosettings"]
# Users get these from functions and hand them back, so only the members named here are promised.
OPAQUE = {"hf_autosettings.Profile": ["save"], "hf_autosettings.Model": ["name", "layers", "parameters"]}
# Users read these and never make one.
RESULTS = {
    "ProcessContext",
    "Device",
    "Node",
    "Topology",
    "Plan",
    "Candidate",
    "Shortfall",
    "Explanation",
    "Stage",
    "Emitted",
    "Scores",
    "Setup",
    "Split",
    "SplitPlan",
}
INTERNAL_FLAGS = {"--raw-report"}


def signature(function):
    """Without annotations, which may be reworded."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{key} = {member.value!r}" for key, member in cls.__members__.items())
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hf_")]
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-3] if base.__name__[0] != "_")
    attributes = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    if dataclasses.is_dataclass(cls):
        attributes |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    for base in ours:
        attributes |= dict.fromkeys(re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(base)))
    if cls.__name__ in RESULTS:
        del attributes["__init__"]
    for key, value in attributes.items():
        if name in OPAQUE and key not in OPAQUE[name]:
            continue
        if not key.startswith("_") or key in ("__init__", "__new__", "__enter__"):
            function = getattr(value, "__func__", value)
            yield f"{name}.{key}{signature(function) if inspect.isfunction(function) else ''}"


def names(package):
    module = importlib.import_module(package.replace("-", "_"))
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        yield name + (signature(value) if inspect.isfunction(value) else "")
        if inspect.isclass(value):
            yield from members(name, value)


class Caught(BaseException):
    pass


def parser_of(script):
    def catch(parser, *args, **kwargs):
        raise Caught(parser)

    with mock.patch.multiple(argparse.ArgumentParser, parse_args=catch, parse_known_args=catch):
        try:
            script.load()(["--help"])
        except Caught as caught:
            return caught.args[0]
    raise AssertionError(f"{script.name} parsed no arguments")


def flags(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from flags(f"{command} {name}", child)
        elif not isinstance(action, argparse._HelpAction):
            for flag in set(action.option_strings) - INTERNAL_FLAGS:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def packaging(package):
    distribution = importlib.metadata.distribution(package)
    yield from (
        f"extra {extra}" for extra in distribution.metadata.get_all("Provides-Extra") if extra != "test"
    )
    for entry in distribution.entry_points:
        yield f"entry point {entry.group}: {entry.name}"
        if entry.group == "pytest11":
            plugin, parser = entry.load(), mock.Mock()
            plugin.pytest_addoption(parser)
            yield from (f"pytest {call.args[0]}" for call in parser.mock_calls if "add" in call[0])
            yield from (f"fixture {name}" for name in vars(plugin) if name.startswith("dist_"))


def surface(package, folder):
    scripts = importlib.metadata.distribution(package).entry_points.select(group="console_scripts")
    commands = [line for script in scripts for line in flags(script.name, parser_of(script))]
    code = [*names(package), *commands, *packaging(package)]
    return {*code, *public_json.keys(package, folder)}


def is_kept(line, now):
    """Whether a recorded line still holds. A signature may have gained optional parameters since."""
    name, _, old = line.partition("(")
    if line in now or not old:
        return line in now
    later = (each.partition("(")[2] for each in now if each.startswith(f"{name}("))
    return any(only_adds_options(old, new) for new in later)


def only_adds_options(old, new):
    (old_positional, old_named), (positional, named) = parameters(old), parameters(new)
    added = [*positional[len(old_positional) :], *(named - old_named)]
    keeps_all = positional[: len(old_positional)] == old_positional and old_named <= named
    return keeps_all and all("=" in each for each in added)


def parameters(text):
    """The positional ones in order, and the keyword-only ones, each with its default."""
    positional, _, named = f", {text.removesuffix(')')}".partition(", *, ")
    return list(filter(None, positional.split(", "))), set(filter(None, named.split(", ")))


def recorded(package):
    return set((RECORDS / f"{package}.txt").read_text().splitlines())


if __name__ == "__main__":
    for package in sys.argv[1:] or PACKAGES:
        record = RECORDS / f"{package}.txt"
        record.touch()
        with tempfile.TemporaryDirectory() as scratch:
            lines = recorded(package) | surface(package, Path(scratch))
        record.write_text("".join(f"{line}\n" for line in sorted(lines)))
