"""Every check of the repository. `nox` runs `lint` and `tests`; `nox -l` lists the rest.

Arguments after `--` go to pytest, or to the session's script.
"""

import functools
import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.error_on_missing_interpreters = True
# A shell's background job ignores SIGINT and hands that on, but some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).resolve().parent
CONSTRAINTS = ROOT / "constraints.txt"
# The hf-* names on the public index are not ours, so each install names these siblings itself.
SIBLINGS = {
    "hf-numa": [],
    "hf-spawn": ["hf-numa"],
    "hf-runtime": [],
    "hf-dist-npu": ["hf-numa", "hf-spawn"],
    "hf-autosettings": [],
}
PACKAGES = list(SIBLINGS)
WITHOUT_TORCH = [package for package in PACKAGES if package != "hf-dist-npu"]
PYTHONS = ["3.10", "3.11", "3.12", "3.13"]
TORCHES = {"oldest": "torch==2.6.0", "newest": "torch"}
LINTERS = ["ruff", "mypy", "import-linter", "types-psutil"]
TRAINING_LIBRARIES = [
    "transformers",
    "accelerate",
    "peft",
    "datasets",
    "lightning",
    "deepspeed",
    "torchdata",
    "megatron-core",
    "trl",
]
TEST_TOOLS = [
    *TRAINING_LIBRARIES,
    "py-spy",
    "prometheus-client",
    "playwright",
    "axe-playwright-python",
    "expecttest",
    "kubernetes-validate",
    "s3fs",
]
KUBERNETES = "1.34"
SEAWEEDFS = "seaweedfs=4.18"
# Its wheel has Megatron-LM's argument parser, which judges the flags that the planner emits.
MEGATRON_PARSER = "0.19.2"
# Likewise for torchtitan: the release of the flags, with the parser that it needs, and that of the recipes.
TORCHTITAN_PARSERS = {"0.2.2": ["tyro", "docstring-parser", "typeguard"], "0.4.0": []}
# The oldest that `attach` accepts, with what those releases need and LLaMA-Factory's bounds on the rest.
OLDEST_TRAINERS = [
    "transformers==5.3.0",
    "accelerate==1.3.0",
    "lightning==2.5.0",
    "peft==0.18.1",
    "datasets==4.0.0",
    "huggingface_hub==1.5.0",
    "tokenizers==0.22.2",
    "httpx==0.29.0",
    "httpcore==1.0.9",
    "dill==0.3.8",
    "multiprocess==0.70.16",
    "fsspec==2025.3.0",
]
# Half the time on two cores. A file's tests stay together, since some share a pool of ranks.
IN_PARALLEL = ["-n", "2", "--dist", "loadfile"]
# An editable install has to be made again when one of these changes.
INSTALL_INPUTS = [
    "constraints.txt",
    "packages/*/pyproject.toml",
    "packages/*/hatch_build.py",
    "packages/*/src/**/*.cpp",
]


def by_path(packages: Iterable[str], extra: str = "") -> list[str]:
    return [f"{ROOT / 'packages' / package}{extra and f'[{extra}]'}" for package in packages]


def install(session: nox.Session, *requirements: str, pin_torch: bool = True) -> None:
    constraints = CONSTRAINTS
    if not pin_torch:
        constraints = Path(session.create_tmp(), "constraints.txt")
        constraints.write_text(re.sub(r"(?m)^torch==.*$", "", CONSTRAINTS.read_text()))
    session.install("-c", str(constraints), *requirements)


def make_environment(session: nox.Session, folder: Path, *requirements: str, **variables: str) -> Path:
    """Returns the folder of its programs."""
    session.run(sys.executable, "-m", "venv", folder, external=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "-c", CONSTRAINTS]
    session.run(*pip, *requirements, env=variables, silent=True, external=True)
    return folder / "bin"


@functools.cache
def together(session: nox.Session) -> Path:
    """The programs of the one environment that has every tool, and every package as an editable install."""
    folder = session.cache_dir.resolve() / "together"
    requirements = [*(f"--editable={path}" for path in by_path(PACKAGES, "test")), *LINTERS, *TEST_TOOLS]
    inputs = [file.read_bytes() for pattern in INSTALL_INPUTS for file in sorted(ROOT.glob(pattern))]
    stamp = (
        folder / f"installed-{hashlib.sha256(repr([sys.version, requirements, inputs]).encode()).hexdigest()}"
    )
    is_compiled = any(ROOT.glob("packages/hf-numa/src/hf_numa/_core*.so"))  # `git clean` removes it.
    if not (stamp.exists() and is_compiled):
        for outdated in folder.glob("installed-*"):
            outdated.unlink()
        make_environment(session, folder, *requirements)
        stamp.touch()
    # Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile the packages anew.
    sources = ROOT.glob("packages/*/src")
    session.run(folder / "bin/python", "-m", "compileall", "-q", *sources, external=True, log=False)
    return folder / "bin"


def run_together(session: nox.Session, program: str, *arguments: str | Path, **variables: str) -> None:
    programs = together(session)
    path = os.pathsep.join([str(programs), os.environ["PATH"]])
    session.run(programs / program, *arguments, env={"PATH": path, **variables})


def unpack(session: nox.Session, folder: Path, *requirements: str) -> Path:
    """Wheels by themselves: they may ask for a newer Python than the environment has, or for another torch."""
    stamp = folder / "unpacked"
    if not stamp.exists():
        pip = [together(session) / "python", "-m", "pip", "install", "--upgrade", "--target", folder]
        options = [
            "--no-deps",
            "--only-binary=:all:",
            "--python-version=3.12",
            "--ignore-requires-python",
        ]
        session.run(*pip, *options, *requirements, silent=True, external=True)
        stamp.touch()
    return folder


def megatron_parser(session: nox.Session) -> Path:
    folder = session.cache_dir.resolve() / f"megatron-{MEGATRON_PARSER}"
    return unpack(session, folder, f"megatron-core=={MEGATRON_PARSER}")


def torchtitan_parsers(session: nox.Session) -> Path:
    folder = session.cache_dir.resolve() / "torchtitan"
    for release, others in TORCHTITAN_PARSERS.items():
        unpack(session, folder / release, "-c", str(CONSTRAINTS), f"torchtitan=={release}", *others)
    return folder


def from_conda_forge(session: nox.Session, program: str, *packages: str) -> list[str]:
    """What to add to PATH for this program."""
    if shutil.which(program):
        return []
    folder = session.cache_dir.resolve() / packages[0].replace("=", "-")
    if not (folder / "bin" / program).exists():
        if not (conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
            session.warn(f"Some tests need {program}. Put it on PATH, or install micromamba or conda.")
            return []
        channel = ["--override-channels", "-c", "conda-forge"]
        session.run(conda, "create", "-y", "-p", folder, *channel, *packages, silent=True, external=True)
    return [str(folder / "bin")]


def with_s3_server(session: nox.Session, *others: str) -> str:
    """A PATH."""
    weed = from_conda_forge(session, "weed", SEAWEEDFS)
    return os.pathsep.join([str(together(session)), os.environ["PATH"], *weed, *others])


def stacks(session: nox.Session) -> dict[str, str]:
    return {
        "HF_TEST_MEGATRON": str(megatron_parser(session)),
        "HF_TEST_TORCHTITAN": str(torchtitan_parsers(session)),
        "PATH": with_s3_server(session),
    }


def pytest(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "pytest", *arguments, *session.posargs)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """ruff, mypy and import-linter."""
    run_together(session, "ruff", "check")
    run_together(session, "ruff", "format", "--check")
    run_together(session, "mypy")
    run_together(session, "lint-imports")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """All tests that need no special hardware and no root, with the packages together."""
    run_together(session, "pytest", *(session.posargs or IN_PARALLEL), **stacks(session))


@nox.session(python=False)
def oldest_trainers(session: nox.Session) -> None:
    """The tests of `attach`, on the oldest releases that it accepts."""
    name = hashlib.sha256(repr(OLDEST_TRAINERS).encode()).hexdigest()[:8]
    folder = unpack(session, session.cache_dir.resolve() / f"trainers-{name}", *OLDEST_TRAINERS)
    tests = sorted(ROOT.glob("packages/hf-runtime/tests/integration/test_trainers*.py"))
    options = [*IN_PARALLEL, "-p", "no:huggingface_hub"]  # The newer release announces a plugin.
    run_together(session, "pytest", *options, *tests, *session.posargs, PYTHONPATH=str(folder))


@nox.session(python=False)
def quick(session: nox.Session) -> None:
    """The linters and the in-process tests, for use after each edit."""
    lint(session)
    run_together(
        session, "pytest", *IN_PARALLEL, *sorted(ROOT.glob("packages/*/tests/unit")), *session.posargs
    )


@nox.session(python=False)
def mutants(session: nox.Session) -> None:
    """Doubles each term of the cost model in turn, and names those that no test notices."""
    run_together(session, "python", "packages/hf-autosettings/tests/mutate_cost_model.py", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Plans a job, trains it through a kill, a hang and a suspend, and writes its report."""
    install(session, *by_path(PACKAGES))
    session.run("python", "examples/demo.py", *session.posargs)


@nox.session(python=False)
def megatron(session: nox.Session) -> None:
    """Plans a job, trains it with Megatron-LM on this machine's CPUs through faults, and writes its report."""
    wheel = str(megatron_parser(session))
    run_together(session, "python", "examples/megatron_day.py", *session.posargs, HF_TEST_MEGATRON=wheel)


@nox.session(python=PYTHONS)
def pythons(session: nox.Session) -> None:
    """The tests that need no torch, on each Python."""
    install(session, *by_path(WITHOUT_TORCH, "test"), "pytest-xdist")
    pytest(session, *IN_PARALLEL, *(f"packages/{package}" for package in WITHOUT_TORCH))


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def alone(session: nox.Session, package: str) -> None:
    """One package's tests, with only what that package requires."""
    install(session, *by_path(SIBLINGS[package]), *by_path([package], "test"))
    pytest(session, f"packages/{package}")


@nox.session
@nox.parametrize("requirement", list(TORCHES.values()), ids=list(TORCHES))
def torch(session: nox.Session, requirement: str) -> None:
    """The packages' tests on the oldest torch that they accept, and on the newest release."""
    install(session, "--upgrade", requirement, *by_path(PACKAGES, "test"), pin_torch=False)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    # The trainers and the documents are checked on the pinned torch.
    pytest(session, *IN_PARALLEL, "packages", "--ignore-glob=*/test_trainers*.py")


@nox.session(python=False)
def cpu(session: nox.Session) -> None:
    """The tests that `cuda` and `npu` run, on gloo."""
    run_together(
        session, "pytest", "packages/hf-dist-npu/tests/integration/test_hardware.py", *session.posargs
    )


@nox.session
def cuda(session: nox.Session) -> None:
    """The plugin, bench and doctor on two NVIDIA GPUs."""
    if not shutil.which("nvidia-smi"):
        session.error("This needs two NVIDIA GPUs, and there is no nvidia-smi here. Try `nox -s cpu`.")
    install(session, *by_path(SIBLINGS["hf-dist-npu"]), *by_path(["hf-dist-npu"], "test"))
    pytest(session, "packages/hf-dist-npu", "-m", "cuda")


@nox.session
def one_gpu(session: nox.Session) -> None:
    """All five packages on one NVIDIA GPU. `tests` runs the same on the CPU."""
    if not shutil.which("nvidia-smi"):
        session.error("This needs an NVIDIA GPU, and there is no nvidia-smi here. Try `nox -s tests`.")
    install(session, *by_path(PACKAGES, "test"), "nvidia-ml-py")
    pytest(session, "tests/test_one_gpu.py", "-m", "cuda")


@nox.session
def npu(session: nox.Session) -> None:
    """The plugin, bench and doctor on two Ascend NPUs. Source CANN's set_env.sh first."""
    if not shutil.which("npu-smi"):
        session.error("This needs two Ascend NPUs, and there is no npu-smi here. Try `nox -s cpu`.")
    # torch_npu chooses the torch that goes with it.
    packages = [*by_path(SIBLINGS["hf-dist-npu"]), *by_path(["hf-dist-npu"], "test,npu")]
    install(session, *packages, pin_torch=False)
    pytest(session, "packages/hf-dist-npu", "-m", "npu")


@nox.session
def numa_vm(session: nox.Session) -> None:
    """hf-numa on a real kernel with four nodes, in QEMU."""
    install(session, *by_path(["hf-numa"], "test"))
    pytest(session, "packages/hf-numa", "-m", "numa_vm")


@nox.session(python=False)
def slurm(session: nox.Session) -> None:
    """hf-runtime and hf-spawn under a real Slurm. Needs root."""
    run_together(session, "pytest", "packages/hf-runtime", "-m", "slurm", *session.posargs)


@nox.session(python=False)
def kubernetes(session: nox.Session) -> None:
    """The example manifests under a real API server and Job controller, from conda-forge. Needs root."""
    packages = [f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "etcd"]
    path = with_s3_server(session, *from_conda_forge(session, "kube-apiserver", *packages))
    run_together(session, "pytest", "packages/hf-runtime", "-m", "kubernetes", *session.posargs, PATH=path)


@nox.session(python=False)
def stress(session: nox.Session) -> None:
    """The full-length fault campaigns, fuzzing and sanitizers."""
    run_together(session, "pytest", "-m", "stress", *session.posargs, **stacks(session))


@nox.session(python=False)
def soak(session: nox.Session) -> None:
    """Trains through 100 seeded faults, to the loss of an uninterrupted run."""
    run_together(session, "python", "benchmarks/soak.py", *session.posargs)


@nox.session(python=False)
def bench(session: nox.Session) -> None:
    """Every benchmark beside its peer, or only those named after `--`."""
    names = {script.stem for script in ROOT.glob("benchmarks/*.py")} - {
        "soak",
        "planner_accuracy",
        "planner_tuned_gap",
    }
    for name in session.posargs or sorted(names):
        options: list[str | Path] = []
        env = {"PATH": with_s3_server(session)}
        if name == "goodput":  # Its peer is to use our torch.
            env["PYTHONPATH"] = str(folder := session.cache_dir.resolve() / "nvidia-resiliency-ext")
            peer = ["nvidia-resiliency-ext==0.4.1", "defusedxml", "nvidia-ml-py", "pynvml"]
            pip = ["python", "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--target", folder]
            run_together(session, *pip, *peer)
        if name == "planner_speed":  # Its peer pins a transformers that is years older than ours.
            folder = session.cache_dir.resolve() / "llm-analysis"
            session.run(sys.executable, "-m", "venv", folder)
            session.run(folder / "bin/pip", "install", "llm-analysis==0.2.2", silent=True)
            options = ["--peer-python", folder / "bin/python"]
        run_together(session, "python", f"benchmarks/{name}.py", *options, **env)
        if name == "goodput":
            run_together(session, "python", "benchmarks/goodput.py", "--job", "megatron", **stacks(session))


@nox.session
def build(session: nox.Session) -> None:
    """An sdist and a wheel of each package, in dist/."""
    build_all(session, ROOT / "dist")


def build_all(session: nox.Session, folder: Path) -> None:
    install(session, "build", "auditwheel", "patchelf")
    for old in folder.glob("hf_*"):
        old.unlink()
    for package in by_path(PACKAGES):  # The wheel is made from the sdist, which proves that whole.
        session.run("python", "-m", "build", "--outdir", folder, package, silent=True)
    (native,) = folder.glob("hf_numa-*.whl")
    session.run("auditwheel", "repair", "--wheel-dir", folder, native)
    native.unlink()
    session.log("Built %s", ", ".join(sorted(file.name for file in folder.glob("hf_*"))))


@nox.session(name="install")
@nox.parametrize("source", ["clone", "wheels", "git"], ids=["clone", "wheels", "git"])
def install_as_a_user(session: nox.Session, source: str) -> None:
    """Installs each package as its README says, outside the checkout, and runs that README's examples."""
    with tempfile.TemporaryDirectory(prefix="hf-install-") as scratch:
        wheels = Path(scratch, "wheels")
        if source == "wheels":
            build_all(session, wheels)

        def from_source(word: str) -> str:
            name, extras = re.fullmatch(r"\./packages/([a-z-]+)(.*)", word).groups()
            if source == "wheels":
                return f"{next(wheels.glob(name.replace('-', '_') + '-*.whl'))}{extras}"
            if source == "git":  # This is the last commit, without edits since.
                return f"{name}{extras} @ git+file://localhost{quote(str(ROOT))}#subdirectory=packages/{name}"
            return word

        for package in session.posargs or PACKAGES:
            readme = ROOT / "packages" / package / "README.md"
            words = shlex.split(re.search(r"(?m)^(?:\$ )?pip install (.*)", readme.read_text())[1], True)
            is_planner = package == "hf-autosettings"
            compilers = {"CC": "false", "CXX": "false"} if is_planner or source == "wheels" else {}
            folder = Path(scratch, package)
            programs = make_environment(session, folder, *map(from_source, words), **compilers)
            if is_planner and any(folder.glob("lib/*/site-packages/torch")):
                session.error("Installing the planner brought torch.")
            session.run(programs / "python", "tests/readme_examples.py", readme, external=True)
            shutil.rmtree(folder)
