"""Follows a launch script's assignments and branches to find the commands it would run. It runs none."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hf_autosettings._input.errors import InputError
from hf_autosettings._shell import assignments
from hf_autosettings._shell.assignments import ASSIGNMENT
from hf_autosettings._shell.branches import CLOSERS, Branches
from hf_autosettings._shell.conditions import Verdict, both, either, holds, negate, pattern_of
from hf_autosettings._shell.syntax import Command, commands, function_at
from hf_autosettings._shell.unknowns import shown, unknown, unknowns_in, without_marks
from hf_autosettings._shell.words import Variables

_DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}
_SLURM = {
    "SLURM_NNODES": "--nodes|-N",
    "SLURM_JOB_NUM_NODES": "--nodes|-N",
    "SLURM_NTASKS": "--ntasks|-n",
    "SLURM_NTASKS_PER_NODE": "--ntasks-per-node",
    "SLURM_GPUS_ON_NODE": "--gpus-per-node|--gres",
    "SLURM_GPUS_PER_NODE": "--gpus-per-node",
}
_ONLY_PRINTS = {"echo", "printf", "logger"}
_CASE_IN_BRACKETS = re.compile(r"\((?:[^()]|\(\))*\bcase\s+\S+\s+in\s")
_MOST_CALLS = 1000


class Script:
    """`load` gives the text of a sourced file, or None. `is_launch` tells the words of a training command."""

    def __init__(
        self,
        text: str,
        fixed: Mapping[str, str],
        load: Callable[[str], str | None] = lambda _: None,
        is_launch: Callable[[list[str]], bool] = lambda _: False,
    ) -> None:
        self.variables = Variables(fixed)
        self.commands: list[tuple[list[str], Verdict]] = []  # Expanded, each with whether it is reached.
        self.environments: dict[tuple[str, ...], dict[str, str]] = {}  # Of each training command.
        self.doubts: list[str] = []  # What is not followed, and may set any variable.
        self._load, self._is_launch = load, is_launch
        self._branches = Branches(self.variables)
        self._functions: dict[str, list[Command]] = {}
        self._locals: list[dict[str, list[str] | None]] = []  # For each call, the values that it hides.
        self._exported = set(_SLURM)
        self._calls = 0
        for name, flags in _SLURM.items():
            if found := re.search(rf"^#SBATCH[^#\n]*?[ \t](?:{flags})[=\s]*(?:\S*:)?(\d+)", text, re.M):
                self.variables.values[name] = [found[1]]
        self._follow(commands(text))

    def call_every_function(self) -> None:
        """For a script that starts its work in a way that is not followed, such as `srun bash -c train`."""
        for name in list(self._functions):
            self._call(name, [], True)

    def _doubt(self, what: str) -> None:
        if (note := f"{shown(what)[:80]} is not followed, and may change the flags.") not in self.doubts:
            self.doubts.append(note)

    def _follow(self, source: Iterator[Command], entered: Verdict = True, opener: str = "{") -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise InputError(f"it calls functions more than {_MOST_CALLS:,} times.")
        status: Verdict = True
        joint, branches, depth = "\n", self._branches, len(self._branches.open)
        branches.start(opener, entered)
        for words, separator in source:
            runs = {"&&": status, "||": negate(status)}.get(joint, True)
            if separator == "&" and not words:
                self._doubt("A case that falls through")
            if any(_CASE_IN_BRACKETS.search(word) for word in words):
                self._doubt("A case inside brackets")  # Its first pattern seems to close them.
            outermost = len(branches.open) == depth + 1 and (not depth or opener == "(")
            if words[:1] == ["exit"] and runs is True and outermost:
                break  # One in a branch is a guard, which a real launch gets past.
            if joint == "|" and words and re.fullmatch(r"[^(]*\)", words[0]):
                joint = ";"  # It parts the patterns of a case, and is no pipe.
            rest = branches.keywords(words, status, runs, (joint, separator))
            if function := function_at(rest, separator, source):
                self._define(*function, branches.reach(runs))
                status, separator = True, "\n"  # That separator was inside its body.
            elif rest:
                reached = self.variables.reached = branches.reach(runs)
                with self._subshell("|" in (joint, separator) or separator == "&"):
                    result = False if reached is False else self._command(rest, reached)
                combine = {"&&": both, "||": either}.get(joint)
                status = combine(status, result) if combine else result
            if joint == "|" or (words and words[0] in CLOSERS):
                status = unknown("the result of a pipeline or a group")
            if words or separator != "\n":
                joint = separator
        del branches.open[depth:]

    def _define(self, name: str, body: list[Command], reached: Verdict) -> None:
        if isinstance(reached, str) and name in self._functions:
            self._doubt(f"The choice between the definitions of {name}")
        if reached is not False:
            self._functions[name] = body

    @contextmanager
    def _subshell(self, is_one: bool = True) -> Iterator[None]:
        outside = dict(self.variables.values) if is_one else None
        yield
        if outside is not None:
            self.variables.values = outside

    def _command(self, words: list[str], reached: Verdict) -> Verdict:
        variables = self.variables
        if words[0] == "!":
            return negate(self._command(words[1:], reached)) if words[1:] else False
        if words[0] in ("[", "[[", "test"):
            sources = [word for word in words[1:] if word not in ("]", "]]")]
            return holds(
                [
                    pattern_of(word if words[0] == "[[" else "''", variables.text(word))
                    if before in ("=", "==", "!=")
                    else variables.text(word)
                    for before, word in zip(["", *sources], sources, strict=False)
                ]
            )
        if words[0].startswith("((") or words[0] == "let":
            parts = map(variables.text, words[1:]) if words[0] == "let" else [words[0][2:-2]]
            return [False, *(assignments.calculate(variables, part, reached) for part in parts)][-1]
        if words[0].startswith("(") and words[0].endswith(")"):
            with self._subshell():
                self._follow(commands(words[0][1:-1]), reached, "(")
            return unknown("the result of a subshell")
        if words[0] in _DECLARATIONS:
            self._declare(words, reached)
            return True
        settings = []
        while words and (found := ASSIGNMENT.fullmatch(words[0])):
            settings.append(found)
            words = words[1:]
        if fields := [field for word in words for field in variables.fields(word)]:
            # They are only in that command's environment.
            hidden = {found[1]: variables.values.get(found[1]) for found in settings}
            for found in settings:
                assignments.assign(variables, found, True)
            exported, self._exported = self._exported, self._exported | set(hidden)
            result = self._run(fields, reached)
            self._exported -= set(hidden) - exported
            variables.restore(hidden)
            return result
        for found in settings:
            self._assign(found, reached)
        substitutes = any(re.search(r"\$\((?!\()|`", found[4]) for found in settings)
        return unknown("the result of a command substitution") if substitutes else True

    def _assign(self, found: re.Match[str], reached: Verdict) -> None:
        if found[1] == "IFS":
            self._doubt("A change of IFS")
        assignments.assign(self.variables, found, reached)

    def _declare(self, words: list[str], reached: Verdict) -> None:
        options = "".join(word[1:] for word in words[1:] if word.startswith("-"))
        if set(options) - set("aAfgprx"):  # Such as -i and -n, which change what later assignments mean.
            self._doubt(" ".join(words))
        is_local = self._locals and words[0] in ("local", "declare", "typeset") and "g" not in options
        for word in (word for word in words[1:] if not word.startswith("-")):
            found = ASSIGNMENT.fullmatch(word)
            name = found[1] if found else word
            if not name.isidentifier():
                self._doubt(f"{words[0]} {word}")
                continue
            if is_local and name not in self._locals[-1]:
                self._locals[-1][name] = self.variables.values.get(name)
                if isinstance(reached, str) and name in self.variables.values:
                    self._locals[-1][name] = [unknown(f"${name}, which may be local")]
                assignments.unset(self.variables, [] if found else [name], reached)
            if words[0] == "export" or "x" in options:
                self._exported.add(name)
            if found:
                self._assign(found, reached)

    def _run(self, fields: list[str], reached: Verdict) -> Verdict:
        name, *rest = fields
        variables = self.variables
        assignments.forget_what_is_read(variables, fields)
        if name in self._functions:
            self._call(name, rest, reached)
        elif name in ("true", ":", "false"):
            return name != "false"
        elif name == "return":
            self._branches.leave(("call", "("), reached)
        elif name in ("break", "continue"):
            self._branches.leave(("for", "while", "until"), reached)
            if rest not in ([], ["1"]):
                self._doubt(" ".join(fields))
        elif name == "unset":
            assignments.unset(variables, rest, reached)
        elif name == "shift":
            count = variables.arithmetic("".join(rest) or "1")
            if variables.arguments is not None:
                known = reached is True and count.isdecimal()
                known &= not any(branch.repeats for branch in self._branches.open)
                variables.arguments = variables.arguments[int(count) :] if known else [unknown("shift")] * 9
        elif name == "set" and rest and ("--" in rest or rest[0][:1] not in "-+"):
            variables.arguments = [unknown("set --")] * 9
        elif name == "eval":
            self._evaluate(" ".join(rest), reached)
        elif name in (".", "source") and rest:
            self._source(rest, reached)
        elif name in _DECLARATIONS or (name in ("builtin", "command") and rest[:1] not in (["-v"], ["-V"])):
            self._doubt(" ".join(fields))
        elif name not in _ONLY_PRINTS:
            self._start(fields, reached)
        return unknown(f"the result of {name}")

    def _start(self, fields: list[str], reached: Verdict) -> None:
        if self._functions and not without_marks(fields[0]) and not self._is_launch(fields):
            self._doubt(f"The command {fields[0]}")  # It may name a function.
        inner = (
            [] if self._is_launch(fields) else [each for each in fields[1:] if self._is_launch(each.split())]
        )
        if not inner:
            self.commands.append((fields, reached))
        if self._is_launch(fields):
            known = self._exported & self.variables.values.keys()
            self.environments[tuple(fields)] = {
                name: " ".join(self.variables.get(name) or ()) for name in known
            }
        for text in inner:  # As `bash -c` and `ssh` take it.
            with self._subshell():
                for name in self.variables.values.keys() - self._exported:
                    self.variables.forget(name, "which is not exported")
                self._follow(commands(text), reached, "(")

    def _evaluate(self, text: str, reached: Verdict) -> None:
        lines = list(commands(text))
        if any(words and unknowns_in(words[0].partition("=")[0]) for words, _ in lines):
            self._doubt(f"eval {text}")
        self._follow(iter(lines), reached)

    def _source(self, words: list[str], reached: Verdict) -> None:
        moved = any(fields[0] in ("cd", "pushd") for fields, _ in self.commands) and words[0][:1] not in "/~"
        text = None if moved or words[1:] or unknowns_in(words[0]) else self._load(words[0])
        try:
            lines = None if text is None else list(commands(text))
        except InputError:
            lines = None
        if lines is None:
            self.doubts.append(f"{shown(words[0])} is not read.")
        else:
            self._follow(iter(lines), reached, "call")

    def _call(self, function: str, arguments: list[str], reached: Verdict) -> None:
        variables, outside = self.variables, self.variables.arguments
        if [unknowns_in(each) for each in arguments] not in ([["$@"]], [["$*"]]):  # Else the script's own.
            variables.arguments = arguments
        self._locals.append({})
        self._follow(iter(self._functions[function]), reached, "call")
        variables.arguments = outside
        variables.restore(self._locals.pop())
