"""Runs a README's `sh` and `python` blocks in order, in a new folder, with this Python's programs.

python tests/readme_examples.py packages/hf-numa/README.md
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
# Set-up is what `nox -s install` checks, and nox would run these tests again.
SET_UP = re.compile(r"(?m)^(pip install|nox)\b(.*\\\n)*.*\n")


def examples(readme):
    blocks = [(kind, SET_UP.sub("", code)) for kind, code in BLOCK.findall(readme.read_text())]
    return [(kind, code) for kind, code in blocks if kind in ("sh", "python") and code.strip()]


def run_examples(readme, folder):
    """Returns how many ran."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = examples(readme)
    for number, (kind, code) in enumerate(blocks):
        script = folder / f"example_{number}.{'sh' if kind == 'sh' else 'py'}"
        script.write_text(code)
        print(f"--- {readme}\n{code}---", flush=True)
        interpreter = ["bash", "-euo", "pipefail"] if kind == "sh" else [sys.executable]
        subprocess.run(
            [*interpreter, script], cwd=folder, env=environment, stdin=subprocess.DEVNULL, check=True
        )
    return len(blocks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="hf-readme-") as scratch:
        if not run_examples(Path(sys.argv[1]), Path(scratch)):
            sys.exit(f"{sys.argv[1]} has no example to run")
