"""The `if`, `case`, groups and loops that are open, and whether a command inside them is reached."""

import re
from dataclasses import dataclass

from hf_autosettings._shell.conditions import Verdict, both, either, matches, negate, pattern_of
from hf_autosettings._shell.unknowns import unknown, unknowns_in
from hf_autosettings._shell.words import Variables, changed_in, may_multiply

_ROUNDS = "how often a loop runs"
CLOSERS = ("fi", "esac", "}", "done")


@dataclass
class _Branch:
    opener: str
    entered: Verdict
    before: dict[str, list[str]]  # The variables at its start.
    piped: bool = False
    repeats: bool = False
    taken: Verdict = True
    earlier: Verdict = False  # Whether an earlier arm was.
    subject: str | None = None  # Of a case.
    matched: Verdict = False  # By the alternatives read so far of a pattern such as `a|b)`.

    def enter(self, verdict: Verdict) -> None:
        self.earlier = either(self.earlier, self.taken)
        self.taken = both(negate(self.earlier), verdict)


class Branches:
    """A loop's body is followed once. What it changes is unknown after it."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.open: list[_Branch] = []

    def reach(self, runs: Verdict) -> Verdict:
        reached = runs
        for branch in reversed(self.open):
            if branch.repeats and reached is False:  # A later round may get there.
                reached = unknown(_ROUNDS)
            reached = both(both(branch.entered, branch.taken), reached)
        return reached

    def start(self, opener: str, entered: Verdict, piped: bool = False) -> _Branch:
        self.open.append(_Branch(opener, entered, dict(self.variables.values), piped))
        return self.open[-1]

    def leave(self, openers: tuple[str, ...], reached: Verdict) -> None:
        """For `return`, `break` and `continue`: the rest of the innermost such branch is skipped."""
        for branch in reversed(self.open):
            if branch.opener in openers:
                branch.taken = both(branch.taken, negate(reached))
                return

    def keywords(
        self, words: list[str], status: Verdict, runs: Verdict, joints: tuple[str, str]
    ) -> list[str]:
        """Takes the keywords off the front of a command. `joints` are the separators around it."""
        piped = joints[0] == "|"
        while words:
            word, top = words[0], self.open[-1] if self.open else _Branch("", True, {})
            if word in ("if", "{", "while", "until"):
                self.start(word, runs, piped)
            elif word in ("elif", "else"):
                top.enter(True)
            elif word == "then":
                top.taken = both(top.taken, status)
            elif word == "do":
                if top.opener in ("while", "until"):
                    top.taken, top.repeats = status if top.opener == "while" else negate(status), True
            elif word in CLOSERS:
                self._close(joints[1] in ("|", "&"))
            elif word == "case" and len(words) > 2:
                branch = self.start(word, runs, piped)
                branch.subject, branch.taken = self.variables.text(words[1]), False
                words = words[2:]
            elif top.subject is not None and _is_pattern(words, joints[1]):
                source = word.removeprefix("(").removesuffix(")")
                pattern = pattern_of(source, self.variables.text(source))
                top.matched = either(top.matched, matches(top.subject, pattern))
                if word.endswith(")"):
                    top.enter(top.matched)
                    top.matched = False
            elif word in ("for", "select") and len(words) > 1:
                self._for(words, self.start("for", runs, piped))
                return []
            elif word != "time":
                break
            words = words[1:]
        return words

    def _for(self, words: list[str], loop: _Branch) -> None:
        if self.reach(True) is False:
            return
        items = [field for item in words[3:] for field in self.variables.fields(item)]
        listed = words[0] == "for" and words[2:3] == ["in"] and not any(map(may_multiply, words[3:]))
        known = listed and not unknowns_in("".join(items))
        loop.taken = bool(items) if known else unknown(_ROUNDS)
        loop.repeats = not known or len(items) > 1
        if loop.repeats:
            for name in changed_in(words[1]) or words[1:2]:
                self.variables.forget(name, "set by a loop")
        elif items:
            self.variables.assign(words[1], items, self.reach(True))

    def _close(self, piped: bool) -> None:
        if not self.open or self.open[-1].opener == "call":
            return
        branch = self.open.pop()
        if branch.repeats or branch.piped or piped:
            why = f"set depending on {_ROUNDS}" if branch.repeats else "set in a pipeline"
            for name, value in list(self.variables.values.items()):
                if value != branch.before.get(name):
                    self.variables.forget(name, why)


def _is_pattern(words: list[str], separator: str) -> bool:
    return bool(re.fullmatch(r"[^(]*\)|\([^(\s]*\)", words[0])) or (len(words) == 1 and separator == "|")
