"""Cuts a shell script into commands and words, with their quotes and expansions still in place."""

import re
from collections.abc import Iterator

from hf_autosettings._errors import InputError

_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_SEPARATOR = re.compile(r";;|&&|\|\||[;|&\n]")
_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?")
_REDIRECTION = re.compile(r"(\d*|&)(>>|>&|<&|<<<|>|<)[ \t]*")


def skip(text: str, at: int) -> int:
    """The end of the escape, quotation or expansion that starts at `at`, or of that one character."""
    char = text[at]
    if char == "\\":
        return at + 2
    if char in "'`":
        end = text.find(char, at + 1)
        if end < 0:
            raise _unclosed(text, at)
        return end + 1
    if char == '"':
        return _until(text, at, '"', within="\\`$")
    if char == "$" and text[at + 1 : at + 2] in _CLOSERS:
        return _until(text, at + 1, _CLOSERS[text[at + 1]], within="\\`$'\"(")
    if char == "(":
        return _until(text, at, ")", within="\\`$'\"(#")
    if char == "#" and text[at - 1 : at].isspace():
        return (text + "\n").index("\n", at)
    return at + 1


def _until(text: str, start: int, closer: str, within: str) -> int:
    at = start + 1
    while at < len(text):
        if text[at] == closer:
            return at + 1
        at = skip(text, at) if text[at] in within else at + 1
    raise _unclosed(text, start)


def _unclosed(text: str, at: int) -> InputError:
    return InputError(f"the {text[at]} on line {text.count(chr(10), 0, at) + 1} is never closed. Close it.")


def commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Each command's words, and the separator that ends it. Comments and redirections are dropped."""
    text = re.sub(r"\\[ \t]+\n", "\\\n", text) + "\n"  # A space after the backslash is a slip of the editor.
    at, words, here_ends = 0, list[str](), list[str]()
    while at < len(text):
        if text[at] in " \t\xa0" or text.startswith("\\\n", at):
            at += 1 + (text[at] == "\\")
        elif text[at] == "#":
            at = text.index("\n", at)
        elif "[[" in words and "]]" not in words and text[at] != "\n":
            end = max(_word_end(text, at), at + 1 + (text[at : at + 2] in ("&&", "||")))
            words.append(text[at:end])
            at = end
        elif not text.startswith("<<<", at) and (found := _HERE_DOCUMENT.match(text, at)):
            here_ends.append(found[1])
            at = found.end()
        elif found := _REDIRECTION.match(text, at):
            at = _word_end(text, found.end())
        elif found := _SEPARATOR.match(text, at):
            yield words, found[0]
            at, words = found.end(), []
            while found[0] == "\n" and here_ends:
                closing = re.compile(rf"^[ \t]*{here_ends.pop(0)}[ \t]*$", re.M).search(text, at)
                at = closing.end() if closing else len(text)
        else:
            end = _word_end(text, at)
            words.append(text[at:end])
            at = end
    yield words, "\n"


def _word_end(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\xa0\n;|&<>":
        at = skip(text, at)
    return at
