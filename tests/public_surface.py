"""What the manual shows of each package, one line an item: names, signatures, flags, JSON keys, extras and entry points.

`python tests/public_surface.py [PACKAGE ...]` writes the record in tests/public/ anew, and prints what that breaks.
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

ROOT = public_json.ROOT
RECORDS = ROOT / "tests" / "public"
PACKAGES = ["hf-numa", "hf-spawn", "hf-runtime", "hf-dist-npu", "hf-autosettings"]
# Users get these from functions and hand them back, so only the members named here are promised.
OPAQUE = {"hf_autosettings.Profile": ["save"], "hf_autosettings.Model": ["name", "layers", "parameters"]}
FOR_CONTRIBUTORS = {"architecture.md", "extending.md"}  # Their code is private.
# A name or a flag, an attribute, and a call.
WORDS = (r"[\w-]+", r"\.\w+", r"\w+\(")


class Manual:
    """The code on the pages that name a package or its commands. Prose would show every common word."""

    def __init__(self, *names, root=ROOT):
        named = re.compile("|".join(name.replace("-", "[-_]") for name in names))
        pages = [root / "README.md", *root.glob("packages/*/README.md"), *root.glob("docs/**/*.md")]
        texts = [
            text
            for page in pages
            if page.name not in FOR_CONTRIBUTORS and named.search(text := page.read_text())
        ]
        code = ["\n".join(re.findall(r"(?ms)^ *```.*?^ *```|`[^`]+`", text)) for text in texts]
        self.words = [{word for form in WORDS for word in re.findall(form, page)} for page in code]

    def shows(self, *words):
        """Whether one page has them all."""
        return any(page.issuperset(words) for page in self.words)


def signature(function, name, manual):
    """Without annotations, which may be reworded, and without the optional keywords that are not shown beside its name."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.KEYWORD_ONLY or each.default is each.empty or manual.shows(name, each.name)
    ]
    return str(inspect.Signature(parameters))


def members(name, cls, manual):
    short = name.rpartition(".")[2]
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{key} = {cls[key].value!r}" for key in cls.__members__ if manual.shows(short))
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hf_")]
    if issubclass(cls, BaseException) and manual.shows(short):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-3] if base.__name__[0] != "_")
    attributes = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    if dataclasses.is_dataclass(cls):
        attributes |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    for base in ours:
        attributes |= dict.fromkeys(re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(base)))
    for key, value in attributes.items():
        if key in ("__init__", "__new__", "__enter__"):
            is_shown, called = manual.shows(f"{short}("), short
        else:  # A result's class is seldom named, but its attributes are.
            is_shown, called = key[0] != "_" and (manual.shows(f".{key}") or manual.shows(short, key)), key
        if is_shown and key in OPAQUE.get(name, [key]):
            function = getattr(value, "__func__", value)
            yield f"{name}.{key}{signature(function, called, manual) if inspect.isfunction(function) else ''}"


def names(package, manual):
    module = importlib.import_module(package.replace("-", "_"))
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if manual.shows(key):
            yield name + (signature(value, key, manual) if inspect.isfunction(value) else "")
        if inspect.isclass(value):
            yield from members(name, value, manual)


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


def flags(command, parser, manual):
    """A flag counts for a command that is on its page."""
    if not manual.shows(last := command.split()[-1]):
        return
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from flags(f"{command} {name}", child, manual)
        elif not isinstance(action, argparse._HelpAction):
            # The layouts' dimensions are shown once, by the names from which their flags follow.
            for flag in action.option_strings:
                if manual.shows(flag) or manual.shows(last, flag[2:].replace("-", "_")):
                    yield f"{command} {flag}"
                    shown = (choice for choice in action.choices or () if manual.shows(str(choice)))
                    yield from (f"{command} {flag} {choice}" for choice in shown)


def packaging(package, manual):
    distribution = importlib.metadata.distribution(package)
    found = [("extra", extra) for extra in distribution.metadata.get_all("Provides-Extra") if extra != "test"]
    for entry in distribution.entry_points:
        found.append((f"entry point {entry.group}:", entry.name))
        if entry.group == "pytest11":
            plugin, parser = entry.load(), mock.Mock()
            plugin.pytest_addoption(parser)
            found += [("pytest", call.args[0]) for call in parser.mock_calls if "add" in call[0]]
            found += [("fixture", name) for name in vars(plugin) if name.startswith("dist_")]
    return [f"{kind} {name}" for kind, name in found if manual.shows(name)]


def surfaces(package, folder):
    """All that the package has, and the part of it that the manual shows."""
    scripts = importlib.metadata.distribution(package).entry_points.select(group="console_scripts")
    parsers, keys = {each.name: parser_of(each) for each in scripts}, public_json.keys(package, folder)

    def lines(manual):
        commands = (line for name, parser in parsers.items() for line in flags(name, parser, manual))
        code = {*names(package, manual), *commands, *packaging(package, manual)}
        return code | {f"json {name}: {path}" for name, path in keys if public_json.is_shown(path, manual)}

    return lines(mock.Mock(shows=lambda *words: True)), lines(Manual(package, *parsers))


def is_kept(line, now):
    """Whether a recorded line still holds. A signature may have gained optional parameters since."""
    name, _, old = line.partition("(")
    if line in now or not old:
        return line in now
    later = (each.partition("(")[2] for each in now if each.startswith(f"{name}("))
    return any(only_adds_options(old, new) for new in later)


def only_adds_options(old, new):
    (old_positional, old_named), (positional, named) = parameters(old), parameters(new)
    rest = {*positional[len(old_positional) :], *named}
    keeps_all = positional[: len(old_positional)] == old_positional and old_named <= rest
    return keeps_all and all("=" in each or each[0] == "*" for each in rest - old_named)


def parameters(text):
    """The positional ones in order, and the others, each with its default."""
    each = list(filter(None, text.removesuffix(")").split(", ")))
    star = next((at for at, word in enumerate(each) if word[0] == "*"), len(each))
    return each[:star], set(each[star:]) - {"*"}


def broken(promised, now):
    return sorted(line for line in promised if not is_kept(line, now))


def recorded(package):
    return set((RECORDS / f"{package}.txt").read_text().splitlines())


if __name__ == "__main__":
    for package in sys.argv[1:] or PACKAGES:
        with tempfile.TemporaryDirectory() as scratch:
            now, shown = surfaces(package, Path(scratch))
        for line in broken(recorded(package), now):
            print(f"Give this break an upgrade step in CHANGELOG.md: {line}")
        (RECORDS / f"{package}.txt").write_text("".join(f"{line}\n" for line in sorted(shown)))
