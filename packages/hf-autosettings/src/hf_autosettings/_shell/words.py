"""Expands a word's quotes, variables and arithmetic. What only running could tell becomes an `unknown` mark."""

import re
from collections.abc import Mapping

from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import MIB
from hf_autosettings._shell.arithmetic import evaluate
from hf_autosettings._shell.syntax import skip
from hf_autosettings._shell.unknowns import marks_in, unknown, unknowns_in

_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_BRACED = re.compile(r"(#?)(\w+|[@*])(?:\[([^\]]*)\])?(?:(:?[-=+?])(.*))?", re.S)
_CHANGED = re.compile(r"(\w+)(?:\[[^\]]*\])?\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
_BREAK = "\0"  # Between the fields of one word.


def may_multiply(word: str) -> bool:
    """Whether it has a glob or a brace expansion, which are not followed."""
    bare = re.sub(r"\$\{[^}]*\}|\$\(.*\)|\$[*?]|\"[^\"]*\"|'[^']*'|\\.", "", word)
    return bool(re.search(r"[*?]|\{.*(,|\.\.).*\}", bare))


def changed_in(arithmetic: str) -> list[str]:
    return [before or after for before, after in _CHANGED.findall(arithmetic)]


class Variables:
    """Every variable is an array, as in bash. Those that the user sets win over the script's."""

    def __init__(self, fixed: Mapping[str, str]) -> None:
        self.fixed = fixed
        self.values: dict[str, list[str]] = {}
        self.reached: bool | str = True  # Whether the command that is being expanded is, for `${A:=1}`.
        self.arguments: list[str] | None = None  # Of the function that is being followed, or else the user's.
        if last := max((int(name) for name in fixed if re.fullmatch(r"[1-9]\d?", name)), default=0):
            self.arguments = [fixed.get(str(at), unknown(f"${at}")) for at in range(1, last + 1)]

    def get(self, name: str) -> list[str] | None:
        if self.arguments is not None and name in ("@", "*"):
            return self.arguments
        if self.arguments is not None and re.fullmatch(r"[1-9]\d?", name):
            return self.arguments[int(name) - 1 :][:1] or None
        return [self.fixed[name]] if name in self.fixed else self.values.get(name)

    def assign(self, name: str, new: list[str], reached: bool | str) -> None:
        """`reached` is true, or the mark of what the assignment hangs on."""
        old = self.values.get(name, [])
        if isinstance(reached, str) and new != old:
            # What was there stays if the branch only adds flags to it.
            only_adds = "--" in " ".join(old) and f"{' '.join(new)} ".startswith(f"{' '.join(old).rstrip()} ")
            doubt = unknown(f"${name}, set depending on {', '.join(dict.fromkeys(unknowns_in(reached)))}")
            new = [doubt] if not only_adds else [*old, doubt] if len(old) > 1 else [f"{old[0]} {doubt}"]
        self.values[name] = new

    def forget(self, name: str, why: str) -> None:
        self.values[name] = [unknown(f"${name}, {why}")]

    def restore(self, hidden: Mapping[str, list[str] | None]) -> None:
        for name, value in hidden.items():
            self.values.pop(name, None)
            self.values |= {} if value is None else {name: value}

    def fields(self, word: str) -> list[str]:
        fields = [field for field in self._expand(word, quoted=False).split(_BREAK) if field]
        return fields or [""] * (word[:1] in ("'", '"') and "@" not in word)

    def text(self, word: str) -> str:
        """As on the right of an assignment, where nothing is split."""
        return self._expand(word, quoted=False).replace(_BREAK, " ")

    def arithmetic(self, expression: str) -> str:
        text, missing = self.text(expression), []

        def value_of(name: str) -> int:
            value = (self.get(name) or [unknown(f"${name}")])[0]
            missing.extend(unknowns_in(value))
            return int(evaluate(value, value_of))

        if changed := changed_in(text):
            for name in changed:
                self.forget(name, "set inside arithmetic")
            return unknown(f"$(({expression}))")
        try:
            return str(int(evaluate(text, value_of)))
        except (ValueError, TypeError):
            return "".join(map(unknown, dict.fromkeys(unknowns_in(text) + missing or [f"$(({expression}))"])))

    def _expand(self, word: str, quoted: bool) -> str:
        parts, at, size = [], 0, 0
        while at < len(word):
            char = word[at]
            end = skip(word, at) if char in "\\`$" or (char in "'\"" and not quoted) else at + 1
            piece = word[at:end]
            if char == "\\":
                piece = "" if piece == "\\\n" else piece if quoted and piece[1:] not in '$`"\\' else piece[1:]
            elif char in "'\"" and not quoted:
                piece = piece[1:-1] if char == "'" else self._expand(piece[1:-1], quoted=True)
            elif char in "$`":
                if piece == "$" and (name := _NAME.match(word, end)):
                    piece, end = f"${{{name[0]}}}", name.end()
                piece = self._substitute(piece)
                piece = piece if quoted else re.sub(r"\s+", _BREAK, piece)
            parts.append(piece)
            at, size = end, size + len(piece)
            if size > MIB:
                raise InputError("a variable grows past the limit of 1 MiB.")
        return "".join(parts)

    def _substitute(self, piece: str) -> str:
        if piece.startswith("$((") and piece.endswith("))"):
            return self.arithmetic(piece[3:-2])
        if piece.startswith("$["):
            return self.arithmetic(piece[2:-1])
        found = _BRACED.fullmatch(piece[2:-1]) if piece.startswith("${") else None
        if not found:
            return piece if piece == "$" else unknown(piece)
        count, name, index, operator, other = found.groups()
        values, whole = self.get(name), (index or name) in ("@", "*")
        if index and (marks := marks_in("".join(values or []))) and (count or not whole):
            return marks  # One mark may stand for any number of elements.
        if values is not None and not whole:
            position = self.arithmetic(index or "0")
            if not position.isdigit():
                return marks_in(position) or unknown(piece)
            values = values[int(position) :][:1] or (None if operator else [])
        marks = marks_in(text := "".join(values or []))
        if marks and (count or (operator in ("+", ":+") and marks == text)):
            return marks
        if operator:
            is_set = values is not None and (any(values) or ":" not in operator)
            if is_set == (operator[-1] == "+") and operator[-1] != "?":
                values = [self.text(other)]
                if operator[-1] == "=":
                    self.assign(name, values, self.reached)
            elif operator[-1] == "+":
                values = []
        if values is None:
            return unknown(f"${name}")
        if count:
            return str(len(values) if whole else len("".join(values)))
        return (" " if "*" in (index, name) else _BREAK).join(values)
