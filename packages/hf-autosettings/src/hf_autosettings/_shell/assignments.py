"""The commands that set variables. Where one is not followed, its variables become unknown."""

import re

from hf_autosettings._shell.conditions import Verdict
from hf_autosettings._shell.syntax import commands
from hf_autosettings._shell.unknowns import marks_in, unknown
from hf_autosettings._shell.words import Variables, may_multiply

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=(.*)", re.S)
_UPDATE = re.compile(r"(\w+)\s*(?:([-+*/%]|<<|>>)?=(?!=)(.*)|(\+\+|--))")
_NAME = re.compile(r"[A-Za-z_]\w*")
_READERS = {"read": "REPLY", "mapfile": "MAPFILE", "readarray": "MAPFILE", "getopts": "OPTARG"}


def assign(variables: Variables, found: re.Match[str], reached: Verdict) -> None:
    name, index, appends, source = found.groups()
    old = variables.values.get(name, [])
    if index:
        variables.forget(name, "set element by element")
    elif source.startswith("(") and source.endswith(")"):
        words = [word for line, _ in commands(source[1:-1]) for word in line]
        if any(re.match(r"\[.*\]=", word) for word in words):
            variables.forget(name, "set element by element")
            return
        items = [
            field + unknown(word) * may_multiply(word) for word in words for field in variables.fields(word)
        ]
        variables.assign(name, old * bool(appends) + items, reached)
    else:
        variables.assign(name, ["".join(old[:1]) * bool(appends) + variables.text(source), *old[1:]], reached)


def calculate(variables: Variables, expression: str, reached: Verdict) -> Verdict:
    """`((...))`, or one word of `let`."""
    if found := _UPDATE.fullmatch(expression.strip()):
        name, sign, value, step = found.groups()
        value = f"{name}{step[0]}1" if step else f"{name}{sign}({value})" if sign else value
        variables.assign(name, [variables.arithmetic(value)], reached)
        return unknown(f"the result of (({expression}))")
    value = variables.arithmetic(expression)
    return marks_in(value) or value != "0"


def unset(variables: Variables, names: list[str], reached: Verdict) -> None:
    for name in names:
        if reached is True and _NAME.fullmatch(name):
            variables.values.pop(name, None)
        elif (base := name.partition("[")[0]) in variables.values:
            variables.forget(base, "changed by unset")


def forget_what_is_read(variables: Variables, fields: list[str]) -> None:
    if fields[0] in _READERS:
        names = [*fields[1:], _READERS[fields[0]]]
    else:
        names = fields[2:3] if fields[:2] == ["printf", "-v"] else []
    for name in names:
        if _NAME.fullmatch(base := name.partition("[")[0]):
            variables.forget(base, f"set by {fields[0]}")
