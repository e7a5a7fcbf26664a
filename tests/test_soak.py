import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parent.parent / "benchmarks" / "soak.py"


@pytest.mark.timeout(600)
def test_training_survives_one_fault_of_each_kind_and_leaves_nothing():
    done = subprocess.run([sys.executable, SOAK, "--faults", "8"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    faults = set(re.findall(r" \d (\w+) +after", done.stdout))
    assert faults == {"suspend", "hang", "lose_node"} | {
        f"kill_{what}" for what in ("rank", "launcher", "manager", "keeper", "in_save")
    }


@pytest.mark.stress
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("campaign", ["night.py", "incident_cost.py"])
def test_a_night_with_nobody_on_call(campaign):
    done = subprocess.run([sys.executable, SOAK.with_name(campaign)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
