import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parent.parent / "benchmarks" / "soak.py"


@pytest.mark.timeout(600)
def test_training_survives_one_fault_of_each_kind_and_leaves_nothing():
    done = subprocess.run([sys.executable, SOAK, "--faults", "6"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    faults = set(re.findall(r"(?m)^ +\d (\w+) +after", done.stdout))
    assert faults == {"suspend", "kill_rank", "kill_launcher", "kill_manager", "hang", "kill_in_save"}
