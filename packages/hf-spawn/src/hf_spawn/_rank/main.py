"""Running the user's script in a rank, as `python -u SCRIPT` or `python -u -m MODULE` would."""

import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Mapping, Sequence
from typing import NoReturn

from hf_spawn._diagnosis.peer_errors import is_peer_error
from hf_spawn._protocol.progress_page import open_page
from hf_spawn._protocol.script import Script, python_command
from hf_spawn._rank import progress
from hf_spawn._rank.client import RankClient
from hf_spawn._rank.imports.recorder import ImportRecorder
from hf_spawn._rank.torch_hooks.transfers import record_transfers


def reseed() -> None:
    """Give a forked process its own random streams. Python's `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def take_streams(stdout: int, stderr: int) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)


def set_name(role: str) -> None:
    """A fork has its fork server's command line, so this is how top and pgrep tell the ranks."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(f"hf-{role}-{os.environ['RANK']}")


def prepare(page_fd: int, role: str = "rank") -> None:
    """What must come before any import of the script's."""
    set_name(role)
    record_transfers()
    progress.attach(open_page(page_fd))


def run_script(script: Script, client: RankClient, record_fd: int, page_fd: int) -> None:
    """Returning from here ends the interpreter in the usual way: threads are joined and atexit runs."""
    client.serve_collectives()
    os.set_inheritable(record_fd, False)
    if (page := open_page(page_fd)).records_imports:
        ImportRecorder(record_fd, page)
    else:
        os.close(record_fd)
    os.close(page_fd)
    try:
        _run_as_main(script)
    except SystemExit as request:
        client.exiting(request)
        raise
    except BaseException as error:  # noqa: BLE001
        _hide_our_frames(error)
        # Echoes are folded into one line of the report, unless the script has its own use for them.
        own_hook = not str(getattr(sys.excepthook, "__module__", "")).startswith(("sys", "torch"))
        client.raised(error)
        if own_hook or not client.is_rank or not is_peer_error(error):
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    client.exiting(SystemExit(0))


def _hide_our_frames(error: BaseException) -> None:
    while (entry := error.__traceback__) and entry.tb_frame.f_code.co_filename == __file__:
        error.__traceback__ = entry.tb_next


def _run_as_main(script: Script) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if script.is_module else script.target, *script.args]
    sys.orig_argv = [sys.executable, *script.python_args]
    path = os.path.join(os.getcwd(), script.target)
    # The interpreter itself calls this for -m; unlike run_module, it leaves __main__ in place for atexit.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]

    if not script.is_module and pkgutil.get_importer(path):  # a folder or zip file with a __main__.py
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, script.folder)
    if script.is_module:
        run_module(script.target)
        return
    loader: importlib.machinery.SourcelessFileLoader | importlib.machinery.SourceFileLoader
    if path.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code or "", vars(main))


def exec_program(command: Sequence[str], fds: Sequence[int], environment: Mapping[str, str]) -> NoReturn:
    for fd in fds:
        os.set_inheritable(fd, True)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        sys.stderr.write(f"cannot run {command[0]}: {error.strerror}\n")
        os._exit(126)


def exec_script(script: Script, fds: Sequence[int], environment: Mapping[str, str]) -> NoReturn:
    """`fds` are the events file, its doorbell, the record of imports and the page."""
    exec_program(python_command(__name__, *arguments(script, fds)), fds, environment)


def arguments(script: Script, fds: Sequence[int]) -> list[str]:
    return [",".join(map(str, fds)), str(int(script.is_module)), script.target, *script.args]


def from_arguments() -> tuple[Script, list[int]]:
    _, fds, is_module, target, *args = sys.argv
    return Script(target, tuple(args), is_module == "1"), list(map(int, fds.split(",")))


def main() -> None:
    """The start of a rank that was exec'd and not forked."""
    script, (file_fd, bell_fd, record_fd, page_fd) = from_arguments()
    client = RankClient(file_fd, bell_fd, int(os.environ["RANK"]))
    prepare(page_fd)
    run_script(script, client, record_fd, page_fd)
