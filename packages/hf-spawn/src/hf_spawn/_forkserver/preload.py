"""What the fork server may import before it forks, judged from the script's source."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal

from hf_spawn._protocol.script import Script

_CHANGES_SETUP = re.compile(
    r"(\w+\.)?(environb?\.(update|setdefault|pop|clear)|putenv|unsetenv|load_dotenv)|sys\.path\.insert"
)
# These import torch's compiler on first use, which takes each rank as long again as torch itself.
_NEEDS_COMPILER = re.compile(
    rb"torch\.optim|import optim|DistributedDataParallel|fully_shard|torch\.compile|transformers|lightning"
    rb"|Checkpointer"
)
_MOST_FILES = 200
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class Preload:
    modules: tuple[str, ...] = ()
    exec_reason: str | None = None


@dataclass(frozen=True)
class _Step:
    kind: Literal["setup", "import", "late import"]
    subject: str  # the place of a change to the environment, or the top-level name of an import
    loaded: frozenset[str] = frozenset()  # what the same file or function has imported by then


def plan_preload(script: Script, requested: Sequence[str], has_torch: bool) -> Preload:
    modules = [*(["torch", "torch.distributed"] if has_torch else []), *requested]
    reader = _Reader(script.folder)
    steps = list(reader.steps_of_script(script))
    for module in {module.partition(".")[0] for module in modules}:
        if place := _setup_before(module, steps):
            return Preload(exec_reason=f"{place} changes the environment before {module} is imported")
    # The compiler reads variables of its own, which a script may well set after it has imported torch.
    if has_torch and reader.needs_compiler and not any(step.kind == "setup" for step in steps):
        modules.append("torch._dynamo")
    return Preload(tuple(modules))


def _setup_before(module: str, steps: Sequence[_Step]) -> str | None:
    """Where the script changes its environment while `module` may not have been imported yet."""
    place = None
    late_import = False
    for step in steps:
        if step.kind == "setup":
            if module not in step.loaded:
                place = place or step.subject
        elif step.kind == "late import":
            late_import = True
        elif place or step.subject == module:  # any library may be the one that imports it
            return place
    return place if late_import else None


class _Reader:
    """Follows a script and the modules beside it, in the order in which Python would run them."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._homes: dict[str, Path] = {}  # for `-m`, the folder that holds its package
        self._seen: set[Path] = set()
        self.needs_compiler = False

    def steps_of_script(self, script: Script) -> Iterator[_Step]:
        if not script.is_module:
            path = Path(script.target)
            return self._steps_of_file(path / "__main__.py" if path.is_dir() else path)
        parts = script.target.split(".")
        if spec := PathFinder.find_spec(parts[0], [str(self._folder), *sys.path]):
            location = next(iter(spec.submodule_search_locations or ()), spec.origin)
            home = self._homes[parts[0]] = Path(location or ".").parent
            if home.name not in _INSTALL_FOLDERS:  # there, its neighbours are libraries, not the user's code
                self._folder = home
        return self._steps_of_module(self._homes.get(parts[0], self._folder), [*parts, "__main__"])

    def _steps_of_module(self, folder: Path, parts: Sequence[str]) -> Iterator[_Step]:
        for part in parts:
            yield from self._steps_of_file(folder / part / "__init__.py")
            yield from self._steps_of_file(folder / f"{part}.py")
            folder /= part

    def _steps_of_file(self, path: Path) -> Iterator[_Step]:
        if path in self._seen or len(self._seen) >= _MOST_FILES or not path.is_file():
            return
        self._seen.add(path)
        try:
            source = path.read_bytes()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):  # the rank will say what is wrong with it
            return
        self.needs_compiler |= bool(_NEEDS_COMPILER.search(source))
        pending: list[tuple[ast.AST, bool, set[str]]] = [(tree, False, set())]
        while pending:
            node, late, loaded = pending.pop()
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from self._steps_of_import(node, path, late)
                names = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                )
                loaded.update(name.partition(".")[0] for name in names)
            elif isinstance(node, ast.expr | ast.AugAssign) and _changes_setup(node):
                yield _Step("setup", f"{path.name}, line {node.lineno},", frozenset(loaded))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.If):  # runs later, or never
                late, loaded = True, set(loaded)
            pending += [(child, late, loaded) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _steps_of_import(self, node: ast.Import | ast.ImportFrom, path: Path, late: bool) -> Iterator[_Step]:
        package = node.module.split(".") if isinstance(node, ast.ImportFrom) and node.module else []
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        parents = path.absolute().parents
        for alias in node.names:
            parts = package + alias.name.split(".")
            folder = (
                parents[min(level, len(parents)) - 1] if level else self._homes.get(parts[0], self._folder)
            )
            local = (folder / f"{parts[0]}.py").is_file() or (folder / parts[0]).is_dir()
            if level or (local and parts[0] != "torch"):
                for step in self._steps_of_module(folder, parts):
                    yield _Step("late import", step.subject) if late and step.kind == "import" else step
            elif parts[0] not in sys.stdlib_module_names:
                yield _Step("late import" if late else "import", parts[0])


def _changes_setup(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_CHANGES_SETUP.fullmatch(_dotted_name(node.func)))
    if isinstance(node, ast.AugAssign):
        return _dotted_name(node.target).endswith("environ")
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _dotted_name(node.value).endswith(("environ", "environb"))
    return False


def _dotted_name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
