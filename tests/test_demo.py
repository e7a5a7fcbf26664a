import re
import statistics
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"


def test_the_demo_plans_suspends_and_resumes_to_the_uninterrupted_loss(tmp_path):
    done = subprocess.run([sys.executable, DEMO], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    assert "64 x h100-sxm-80gb" in done.stdout
    assert "64 x ascend-910b3" in done.stdout
    resumed_at = int(re.search(r"resumed after step (\d+)", done.stdout)[1])
    losses = re.findall(r"step (\d+) loss (\S+)", done.stdout)
    suspended, straight = losses[: len(losses) // 2], losses[len(losses) // 2 :]
    assert 0 < resumed_at < int(straight[-1][0])
    assert suspended == straight
    # One batch's loss is noisy, and the text differs between Python versions.
    assert statistics.mean(float(loss) for _, loss in straight[-5:]) < 0.95 * float(straight[0][1])
    assert list(tmp_path.iterdir()) == []
