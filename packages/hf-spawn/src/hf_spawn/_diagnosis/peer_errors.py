"""Telling a rank's own error from one that only says that another rank is gone."""

import ast
import linecache
import re
import traceback
from typing import Literal

from hf_spawn._protocol import contract

# What became of the peer: it is late, it has gone, the way to it is broken, or it sent too much.
Complaint = Literal["timeout", "gone", "network", "size"]

# Their names, and sentences that only they use.
_COLLECTIVE_LIBRARY = re.compile(
    r"gloo|nccl|hccl|c10d|Dist(Network|Store|Backend)Error|Connection closed by peer"
    r"|monitoredBarrier|Watchdog caught collective",
    re.IGNORECASE,
)
# torch_npu names the running operator, often a collective, in every error.
_RUNNING_OPERATOR = re.compile(r"working operator name is \w+")
_HCCL_TIMEOUT = re.compile(r"(error code( is|:)?|result ?=|error ?=) ?507048\b|\bEI0002\b", re.IGNORECASE)
_DEVICE_FAULT = re.compile(
    r"CUDA error|ncclUnhandledCudaError|out of memory|\bECC\b|\bUCE\b"
    r"|(ai ?core|aivec|vector core|aicpu) (error|exception|timeout|execution|trap)",
    re.IGNORECASE,
)
_COMPLAINTS: dict[Complaint, str] = {
    "size": r"preamble\.length <=|Received data size doesn't match",
    "network": r"ncclRemoteError|remote process exit|connectFullMesh(?!.*(wait timeout|Socket Timeout))"
    r"|network is (down|unreachable)|no route to host",
    "timeout": r"\btime[ds]? ?out\b|failed to pass monitoredBarrier|Work[NH]CCL::checkTimeout",
    "gone": r"(closed|reset) by (remote )?peer|connection (was likely )?(closed|refused)|broken pipe"
    r"|socket closed|communicator was aborted|failed to recv",
}
# The watchdog's own log line, a minute before it aborts. Its last words repeat the sentence in another form.
WATCHDOG_TIMEOUT = re.compile(rb"CCL\.cpp:\d+\] \[Rank \d+\] Watchdog caught collective operation timeout")
_LONGEST_MESSAGE = 8 << 10
_LONGEST_TRACEBACK = 48 << 10
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)


def is_peer_error(error: BaseException | str) -> bool:
    """Whether this is how gloo, NCCL, HCCL, torch's store or a library says that some other rank is dead or late.

    Give the exception, or its text with the class name, as a traceback ends. An exception counts by what
    began its chain: a collective that fails in the clean-up after the rank's own error does not make it one.
    """
    return complaint(error) is not None if isinstance(error, str) else not first_error(error)[1]


def complaint(text: str) -> Complaint | None:
    """What a peer error says of the peer. None for any other text."""
    if text.startswith(("assert ", "AssertionError")):  # a test's own words
        return None
    if declared := contract.declared_complaint(text):
        return next((kind for kind in _COMPLAINTS if kind == declared), "gone")
    if _HCCL_TIMEOUT.search(text):
        return "timeout"
    if _DEVICE_FAULT.search(text) or not _COLLECTIVE_LIBRARY.search(_RUNNING_OPERATOR.sub("", text)):
        return None
    return next((kind for kind, words in _COMPLAINTS.items() if re.search(words, text, re.IGNORECASE)), None)


def abort_for_a_peer(stderr: str) -> str | None:
    """The line in which a watchdog or gloo blames a peer as it aborts this rank.

    Only the exception that ended the process counts. An earlier warning of a timeout may have been survived.
    """
    _, found, last_words = stderr.rpartition("what():")
    if found:
        reason = last_words.partition("Exception raised from")[0].partition("Fatal Python error")[0].strip()
        return " ".join(reason.splitlines()[:3]) if complaint(reason) else None
    lines = [line.strip() for line in stderr.splitlines()]
    timeouts = [line for line in lines if re.search("Watchdog caught collective|CCL::checkTimeout", line)]
    return timeouts[0] if timeouts and not _DEVICE_FAULT.search(stderr) else None


def first_error(error: BaseException) -> tuple[BaseException, bool]:
    """The exception of a chain that tells what happened, and whether it is the rank's own."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    peers = [i for i, each in enumerate(chain) if isinstance(each, RuntimeError) and complaint(summary(each))]
    if not peers:
        return error, True
    for later, earlier in zip(chain[peers[-1] :], chain[peers[-1] + 1 :], strict=False):
        if not later.__suppress_context__ and is_fatal(earlier, later):
            return earlier, True
    return chain[peers[-1]], False


def is_fatal(error: BaseException, later: BaseException | None = None) -> bool:
    """Whether `error` was ending the rank when `later` came, or is now.

    It was not in `except FileNotFoundError: dist.barrier()`, which Python chains just as it does a `finally`.
    """
    if isinstance(error, _CONTROL_FLOW) or (caught := error.__traceback__) is None:
        return False
    frame = caught.tb_frame
    lines = dict(traceback.walk_tb(later.__traceback__)) if later else {}
    line = lines.get(frame, frame.f_lineno)
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return True

    def holds(node: ast.stmt | ast.ExceptHandler, number: int) -> bool:
        return node.lineno <= number <= (node.end_lineno or 0)

    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(holds(each, caught.tb_lineno) for each in node.body):
            for handler in (each for each in node.handlers if holds(each, line)):
                raises = [each for each in ast.walk(handler) if isinstance(each, ast.Raise)]
                if any(holds(each, line) for each in raises):  # `later` is the same error in other words
                    return False
                return bool(
                    raises
                    or re.search(r"exit\(|\Aexcept( (Base)?Exception\b|:)", ast.unparse(handler).lstrip())
                )
    return True


def summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(type(error), error)
    return cut("".join(line for line in lines if not line.startswith(" ")).strip())


def traceback_text(error: BaseException) -> str:
    """Each message is cut by itself, so that a huge one does not push out the frames."""
    return cut("".join(map(cut, traceback.format_exception(error))), _LONGEST_TRACEBACK)


def cut(text: str, most: int = _LONGEST_MESSAGE) -> str:
    """Reports go to every node, the console and the history."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"
