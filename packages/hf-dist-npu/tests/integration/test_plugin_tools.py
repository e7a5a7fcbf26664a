"""Coverage, warnings, JUnit and the debugger reach into the ranks, and late failures reach the summary."""

import json
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from dist_support import HEAD

pytest_plugins = ["pytester"]

LIBRARY = """
def by_rank(rank):
    if rank == 0:
        return "first"
    if rank == 1:
        return "second"
    return "never"
def before_a_stop():
    return "reached"
"""


def test_coverage_warnings_and_properties_of_every_rank_are_kept(suite, pytester):
    pytest.importorskip("pytest_cov")
    pytester.makepyfile(library=LIBRARY)
    result = suite(
        """
import library
def test_each(dist_rank, record_property, record_testsuite_property):
    record_property(library.by_rank(dist_rank), dist_rank)
    record_testsuite_property("world", 2)
    warnings.warn(f"going away on {dist_rank}", DeprecationWarning)
def test_stopped(dist_rank):
    assert dist_rank == 0
    library.before_a_stop()
    dist.barrier()
""",
        *["--cov=library", "--cov-report=json", "-o", "junit_family=xunit1"],
        passed=1,
        failed=1,
        warnings=2,
    )
    assert json.loads((pytester.path / "coverage.json").read_text())["files"]["library.py"][
        "missing_lines"
    ] == [6]
    assert all(f"DeprecationWarning: going away on {rank}" in result.stdout.str() for rank in (0, 1))
    properties = ElementTree.parse(pytester.path / "out.xml").iter("property")
    assert sorted((each.get("name"), each.get("value")) for each in properties) == [
        ("first", "0"),
        ("second", "1"),
        ("world", "2"),
    ]


def test_breakpoint_and_pdb_open_in_the_rank_and_stop_the_clocks(pytester):
    source = """
@pytest.mark.distributed(timeout=5)
def test_stops(dist_rank):
    secret = 6 * (6 + dist_rank)
    if dist_rank == 1:
        breakpoint()
    dist.barrier()
def test_fails(dist_rank):
    secret = f"left on {dist_rank}"
    assert dist_rank == 0
"""
    pytester.makepyfile(test_inner=HEAD + source)
    command = [sys.executable, "-m", "pytest", "--pdb", "--tb=line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        output = ""
        while not output.endswith("[rank 1] (Pdb) ") and (letter := run.stdout.read(1)):
            output += letter
        time.sleep(5.5)  # longer than the test's timeout
        output += run.communicate("p secret\nc\np secret\nc\n")[0]
    assert "[rank 1] (Pdb) 42" in output
    assert "[rank 1] (Pdb) 'left on 1'" in output
    assert "1 failed, 1 passed" in output


def test_a_slow_failure_is_not_hidden_by_an_earlier_skip_or_by_the_end_of_the_run(suite, pytester):
    pytester.makeconftest("from hf_dist_npu._pytest import run\nrun._GRACE_S['skipped'] = 0.3")
    result = suite(
        """
@pytest.fixture(scope="session")
def spoilt(dist_rank):
    yield
    assert dist_rank == 0, "spoilt at the end"
def test_slow(dist_rank):
    if dist_rank == 0:
        pytest.skip("nothing to do here")
    time.sleep(1.5)
    assert False, "at last"
def test_uses_it(spoilt): pass
def test_last_and_local(): pass

pytestmark = []
test_slow, test_uses_it = map(pytest.mark.distributed(2), [test_slow, test_uses_it])
""",
        passed=2,
        failed=1,
        errors=1,
    )
    assert "at last" in result.said["test_slow"]
    assert "spoilt at the end" in result.said["test_last_and_local"]
