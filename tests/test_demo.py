import re
import statistics
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"


def test_the_demo_survives_a_kill_a_hang_and_a_suspend_to_the_uninterrupted_loss(tmp_path):
    done = subprocess.run(
        [sys.executable, DEMO, "--steps", "200"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    assert "64 x h100-sxm-80gb" in done.stdout
    assert "64 x ascend-910b3" in done.stdout
    resumes = list(map(int, re.findall(r"resumed after step (\d+)", done.stdout)))
    assert len(resumes) >= 3
    assert 38 <= resumes[0] < resumes[1]  # the kill comes after step 40, and the first save at 100
    runs = done.stdout.split("$ hf-runtime run")[1:]
    troubled, straight = (list(dict.fromkeys(re.findall(r"step (\d+) loss (\S+)", run))) for run in runs)
    assert troubled == straight
    # One batch's loss is noisy, and the text differs between Python versions.
    assert statistics.mean(float(loss) for _, loss in straight[-5:]) < 0.95 * float(straight[0][1])
    (report,) = tmp_path.iterdir()
    assert all(word in report.read_text() for word in ("SIGKILL", "hang", "suspend"))
