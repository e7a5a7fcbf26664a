import subprocess

import pytest

from readme_examples import ROOT, run_examples

READMES = [
    "README.md",
    *(f"docs/{task}.md" for task in ("plan", "launch", "survive", "watch", "test")),
    *(f"packages/{folder.name}/README.md" for folder in sorted(ROOT.glob("packages/hf-*"))),
]


@pytest.mark.parametrize("readme", READMES)
def test_the_examples_run(readme, tmp_path):
    assert run_examples(ROOT / readme, tmp_path) > 0


@pytest.mark.parametrize(
    "block", ["sh\nfalse | cat\ntrue", "sh\npip install x\nfalse", "python\nimport no_such"]
)
def test_a_broken_example_is_noticed(block, tmp_path):
    (tmp_path / "README.md").write_text(f"```text\nnot run\n```\n```{block}\n```\n")
    with pytest.raises(subprocess.CalledProcessError):
        run_examples(tmp_path / "README.md", tmp_path)
