"""A generated suite gives the same results in plain pytest, and on ranks of which any one has the fault."""

import json
import os
import random

import pytest

from dist_support import python

RECORDER = """
import json, os
seen = {}
def pytest_runtest_logreport(report):
    context = getattr(report, "context", None)
    entry = [report.when, report.outcome, hasattr(report, "wasxfail"), context and repr(context.kwargs)]
    seen.setdefault(report.nodeid, []).append(entry)
def pytest_warning_recorded(warning_message, when, nodeid):
    if when == "runtest":
        seen.setdefault(f"warnings of {nodeid}", []).append(warning_message.category.__name__)
def pytest_sessionfinish():
    if "RANK" not in os.environ:
        with open("seen.json", "w") as file:
            json.dump(seen, file)
"""
HEAD = """
import os, sys, threading, unittest, warnings, pytest

def on(culprit, fault, then_meet=False):
    if os.environ.get("RANK", str(culprit)) == str(culprit):
        fault()
    if then_meet and "RANK" in os.environ:
        import torch.distributed as dist
        dist.barrier()

def passes(): pass
def fails(): assert 1 == 2
def skips(): pytest.skip("not here")
def xfails(): pytest.xfail("known")
def exits_0(): sys.exit(0)
def warns(): warnings.warn("going away", DeprecationWarning)
def thread_fails():
    thread = threading.Thread(target=fails)
    thread.start()
    thread.join()
class Unraisable:
    def __del__(self): fails()

if size := int(os.environ["SIZE"]):
    pytestmark = pytest.mark.distributed(size)
"""
FAULTS = ["passes", "fails", "skips", "xfails", "exits_0", "warns", "thread_fails", "Unraisable"]
CALL = "def test_NAME(): FAULT"
FIXTURE = """
class Test_NAME:
    @pytest.fixture(scope="{scope}")
    def NAME(self):
        {setup}
        yield
        {teardown}
    def test(self, NAME): pass
"""
PLACES = {
    "call": CALL,
    "xfail": f"@pytest.mark.xfail\n{CALL}",
    "strict_xfail": f"@pytest.mark.xfail(strict=True)\n{CALL}",
    "xfail_of_another_error": f"@pytest.mark.xfail(raises=KeyError)\n{CALL}",
    "warnings_as_errors": f"@pytest.mark.filterwarnings('error')\n{CALL}",
    "setup": FIXTURE.format(scope="function", setup="FAULT", teardown=""),
    "teardown": FIXTURE.format(scope="function", setup="", teardown="FAULT"),
    "class_setup": FIXTURE.format(scope="class", setup="FAULT", teardown=""),
    "class_teardown": FIXTURE.format(scope="class", setup="", teardown="FAULT"),
    "teardown_after_a_skip": FIXTURE.format(scope="function", setup="", teardown="FAULT").replace(
        "pass", "skips()"
    ),
    "unittest_teardown": "class Test_NAME(unittest.TestCase):\n def tearDown(self): FAULT\n def test(self): pass",
}
if hasattr(pytest, "Subtests"):
    SUBTESTS = """
    for n, step in enumerate([passes, skips, lambda: FAULT, passes]):
        with {subtest}(n=n, kind="fp8"):
            step()
"""
    PLACES["subtest"] = "def test_NAME(subtests):" + SUBTESTS.format(subtest="subtests.test")
    PLACES["unittest_subtest"] = "class Test_NAME(unittest.TestCase):\n def test(self):" + SUBTESTS.format(
        subtest="self.subTest"
    )
EVERY_CASE = [
    (place, fault)
    for place in PLACES
    for fault in FAULTS
    # Plain pytest does not recover from this in a fixture, and fails the next test too.
    if not (fault == "exits_0" and "teardown" in place and "unittest" not in place)
]
HARMLESS = [
    ("teardown_after_a_skip", "passes"),
    ("call", "warns"),
    ("strict_xfail", "fails"),
    ("setup", "xfails"),
]
EASILY_LOST = [
    ("unittest_subtest", "fails"),
    ("subtest", "fails"),
    ("strict_xfail", "passes"),
    ("teardown_after_a_skip", "fails"),
    ("class_teardown", "fails"),
    ("warnings_as_errors", "thread_fails"),
    ("warnings_as_errors", "Unraisable"),
    ("call", "exits_0"),
]


def compare(folder, cases, size, seed, share_that_meet):
    """Returns the exit status. In a share of the tests, the sound ranks go on into a collective."""
    draw = random.Random(seed)

    def meets(place, fault):
        # To skip only a part of a test while the others wait in that part is a deadlock, and fails.
        deadlocks = fault in ("skips", "xfails") and ("subtest" in place or "teardown" in place)
        return draw.random() < share_that_meet and not deadlocks

    tests = [
        PLACES[place]
        .replace("NAME", f"{fault}_in_{place}")
        .replace("FAULT", f"on({(seed + n) % size}, {fault}, {meets(place, fault)})")
        for n, (place, fault) in enumerate(cases)
        if place in PLACES
    ]
    draw.shuffle(tests)
    (folder / "pytest.ini").touch()  # nox keeps its temporary files in the checkout
    (folder / "conftest.py").write_text(RECORDER)
    (folder / "test_generated.py").write_text("\n".join([HEAD, *tests]))
    results = []
    for ranks in (0, size):
        environment = {**os.environ, "SIZE": str(ranks), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        flags = ["-p", "hf_dist_npu._pytest.plugin", "--tb=line"]
        run = python("-m", "pytest", *flags, cwd=folder, env=environment, timeout=1500)
        (folder / f"output-{ranks}.txt").write_text(run.stdout + run.stderr)
        seen = (folder / "seen.json").rename(folder / f"seen-{ranks}.json")
        results.append({**json.loads(seen.read_text()), "status": run.returncode})
    plain, marked = results
    assert sum(name.startswith("test_generated.py") for name in plain) == len(tests)
    assert marked == plain
    return marked["status"]


def test_failures_that_are_easily_lost_are_reported_as_in_plain_pytest(tmp_path):
    assert compare(tmp_path, EASILY_LOST, size=2, seed=1, share_that_meet=0.2) == 1


def test_a_suite_that_plain_pytest_passes_is_passed(tmp_path):
    assert compare(tmp_path, HARMLESS, size=2, seed=1, share_that_meet=1) == 0


@pytest.mark.stress
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("seed", range(3))
def test_every_fault_in_every_place_on_each_of_three_ranks(tmp_path, seed):
    assert compare(tmp_path, EVERY_CASE, size=3, seed=seed, share_that_meet=0.3) == 1
