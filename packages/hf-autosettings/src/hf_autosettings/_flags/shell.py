"""Follows a launch script's assignments and branches to find the commands it would run. It runs none."""

import fnmatch
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hf_autosettings._flags.shell_syntax import commands
from hf_autosettings._flags.shell_words import Variables, unknown, unknowns_in

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SLURM = {"SLURM_NNODES": "--nodes|-N", "SLURM_JOB_NUM_NODES": "--nodes|-N", "SLURM_NTASKS": "--ntasks|-n"}
_SLURM |= {"SLURM_GPUS_ON_NODE": "--gpus-per-node|--gres", "SLURM_GPUS_PER_NODE": "--gpus-per-node"}

Verdict = bool | str  # A condition's value, or the mark of what it hangs on.


@dataclass
class _Branch:
    """An `if` or a `case` that has not ended yet."""

    taken: Verdict = False
    earlier: Verdict = False  # Whether an earlier arm was.
    subject: str | None = None  # Of a case.
    matched: Verdict = False  # By the alternatives read so far of a pattern such as `a|b)`.

    def enter(self, verdict: Verdict) -> None:
        self.earlier = _either(self.earlier, self.taken)
        self.taken = _both(_negate(self.earlier), verdict)


def _negate(verdict: Verdict) -> Verdict:
    return verdict if isinstance(verdict, str) else not verdict


def _both(left: Verdict, right: Verdict) -> Verdict:
    return False if False in (left, right) else left if isinstance(left, str) else right


def _either(left: Verdict, right: Verdict) -> Verdict:
    return _negate(_both(_negate(left), _negate(right)))


class Script:
    def __init__(self, text: str, fixed: Mapping[str, str]) -> None:
        self.variables = Variables(fixed)
        self.commands: list[tuple[list[str], Verdict]] = []  # Expanded, each with whether it is reached.
        self._branches: list[_Branch] = []
        for name, flags in _SLURM.items():
            if found := re.search(rf"^#SBATCH\s+(?:{flags})[=\s]*(?:\S*:)?(\d+)", text, re.M):
                self.variables.values[name] = [found[1]]
        self._follow(text)

    def _follow(self, text: str) -> None:
        status: Verdict = True
        joint = "\n"
        for words, separator in commands(text):
            if words:
                words = self._structure(words, status, separator)
            if words:
                reached = {"&&": status, "||": _negate(status)}.get(joint, True)
                for branch in self._branches:
                    reached = _both(reached, branch.taken)
                result = False if reached is False else self._command(words, reached)
                status = (
                    _both(status, result)
                    if joint == "&&"
                    else _either(status, result)
                    if joint == "||"
                    else result
                )
            if words or separator != "\n":
                joint = separator

    def _structure(self, words: list[str], status: Verdict, separator: str) -> list[str]:
        """Takes the keywords off the front of a command."""
        while words:
            word, top = words[0], self._branches[-1] if self._branches else _Branch()
            if word == "if":
                self._branches.append(_Branch(taken=True))
            elif word in ("elif", "else"):
                top.enter(True)
            elif word == "then":
                top.taken = _both(top.taken, status)
            elif word in ("fi", "esac"):
                self._branches = self._branches[:-1]
            elif word == "case" and len(words) > 2:
                self._branches.append(_Branch(subject=self.variables.text(words[1])))
                words = words[2:]
            elif top.subject is not None and _is_pattern(words, separator):
                matches = _matches(top.subject, self.variables.text(word.removesuffix(")")))
                top.matched = _either(top.matched, matches)
                if word.endswith(")"):
                    top.enter(top.matched)
                    top.matched = False
            elif word == "for" and len(words) > 1:
                self.variables.values[words[1]] = [unknown(f"${words[1]}")]
                return []
            elif word not in ("do", "done", "{", "}", "time", "function") and not word.endswith("()"):
                break
            words = words[1:]
        return words

    def _command(self, words: list[str], reached: Verdict) -> Verdict:
        if words[0] == "!":
            return _negate(self._command(words[1:], reached)) if words[1:] else False
        if words[0] in ("[", "[[", "test"):
            return self._test([self.variables.text(word) for word in words[1:] if word not in ("]", "]]")])
        if words[0].startswith("((") or words[0] == "let":
            expression = (
                words[0][2:-2] if words[0] != "let" else self.variables.text(" ".join(words[1:]))
            ).strip()
            if found := re.fullmatch(r"(\w+)\s*=(?!=)(.*)", expression):
                self._assign(found[1], "", f"$(({found[2]}))", reached)
                return True
            value = self.variables.arithmetic(expression)
            return value if unknowns_in(value) else value != "0"
        if words[0] in _DECLARATIONS:
            words = [word for word in words if _ASSIGNMENT.fullmatch(word)]
        while words and (found := _ASSIGNMENT.fullmatch(words[0])):
            self._assign(found[1], found[2], found[3], reached)
            words = words[1:]
        fields = [field for word in words for field in self.variables.fields(word)]
        if not fields or fields[0] in ("true", ":", "false"):
            return fields[:1] != ["false"]
        self.commands.append((fields, reached))
        return unknown(f"the result of {fields[0]}")

    def _assign(self, name: str, appends: str, source: str, reached: Verdict) -> None:
        old = self.variables.values.get(name, [])
        if source.startswith("(") and source.endswith(")"):
            words = [word for line, _ in commands(source[1:-1]) for word in line]
            new = old * bool(appends) + [field for word in words for field in self.variables.fields(word)]
        else:
            new = ["".join(old[:1]) * bool(appends) + self.variables.text(source)]
        if isinstance(reached, str) and new != old:
            # What was there stays if the branch only adds flags to it.
            only_adds = "--" in " ".join(old) and " ".join(new).startswith(" ".join(old))
            doubt = unknown(f"${name}, set depending on {', '.join(unknowns_in(reached))}")
            new = [doubt] if not only_adds else [*old, doubt] if len(old) > 1 else [f"{old[0]} {doubt}"]
        self.variables.values[name] = new

    def _test(self, words: list[str]) -> Verdict:
        for joints, combine in ((("||", "-o"), _either), (("&&", "-a"), _both)):
            for at, word in enumerate(words):
                if word in joints:
                    return combine(self._test(words[:at]), self._test(words[at + 1 :]))
        if words[:1] == ["!"]:
            return _negate(self._test(words[1:]))
        match words:
            case ["-z" | "-n" as test, text] if re.fullmatch(
                r"\$\w+", "".join(unknowns_in(text))
            ) or not unknowns_in(text):
                return (not text or bool(unknowns_in(text))) == (test == "-z")  # An unset variable is empty.
            case [left, "=" | "==" | "!=" as test, right]:
                return _negate(_matches(left, right)) if test == "!=" else _matches(left, right)
            case [left, test, right] if test in _COMPARISONS and left.isdecimal() and right.isdecimal():
                return bool(_COMPARISONS[test](int(left), int(right)))
        return "".join(map(unknown, unknowns_in(" ".join(words)) or [f"[ {' '.join(words)} ]"]))


def _is_pattern(words: list[str], separator: str) -> bool:
    return (words[0].endswith(")") and "(" not in words[0]) or (len(words) == 1 and separator == "|")


def _matches(text: str, pattern: str) -> Verdict:
    if pattern != "*" and (missing := unknowns_in(text + pattern)):
        return "".join(map(unknown, missing))
    return fnmatch.fnmatchcase(text, pattern)
