"""A script's conditions, which are true, false, or hang on something that only running could tell."""

import fnmatch
import glob
import operator
import re

from hf_autosettings._shell.unknowns import unknown, unknowns_in, without_marks

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

Verdict = bool | str  # A condition's value, or the mark of what it hangs on.


def negate(verdict: Verdict) -> Verdict:
    return verdict if isinstance(verdict, str) else not verdict


def both(left: Verdict, right: Verdict) -> Verdict:
    return False if False in (left, right) else left if isinstance(left, str) else right


def either(left: Verdict, right: Verdict) -> Verdict:
    return negate(both(negate(left), negate(right)))


def holds(words: list[str]) -> Verdict:
    for joints, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        for at, word in enumerate(words):
            if word in joints:
                return combine(holds(words[:at]), holds(words[at + 1 :]))
    if words[:1] == ["!"]:
        return negate(holds(words[1:]))
    match words:
        case ["-z" | "-n" as test, text] if without_marks(text) or all(map(_is_unset, unknowns_in(text))):
            return bool(without_marks(text)) == (test == "-n")
        case [left, "=" | "==" | "!=" as test, right]:
            return negate(matches(left, right)) if test == "!=" else matches(left, right)
        case [left, test, right] if test in _COMPARISONS and left.isdecimal() and right.isdecimal():
            return bool(_COMPARISONS[test](int(left), int(right)))
    return "".join(map(unknown, unknowns_in(" ".join(words)) or [f"[ {' '.join(words)} ]"]))


def _is_unset(what: str) -> bool:
    return bool(re.fullmatch(r"\$\w+", what))


def pattern_of(source: str, text: str) -> str:
    """A word that is all in quotes matches only itself."""
    return glob.escape(text) if re.fullmatch(r"\"[^\"]*\"|'[^']*'", source) else text


def matches(text: str, pattern: str) -> Verdict:
    if pattern != "*" and (missing := unknowns_in(text + pattern)):
        return "".join(map(unknown, missing))
    return fnmatch.fnmatchcase(text, pattern)
