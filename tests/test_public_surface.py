import pytest

from public_surface import PACKAGES, Manual, broken, is_kept, recorded, signature, surfaces


@pytest.mark.parametrize("package", PACKAGES)
def test_what_the_manual_showed_still_works(package, tmp_path):
    (now, shown), promised = surfaces(package, tmp_path), recorded(package)
    assert broken(promised, now) == [], (
        "Bring these back. If users gain by the break, give it an upgrade step in CHANGELOG.md, "
        "and run tests/public_surface.py."
    )
    assert sorted(shown - promised) == [], (
        "The manual shows these. Run tests/public_surface.py to record them."
    )


def test_only_code_on_a_page_about_the_package_counts_as_shown(tmp_path):
    (tmp_path / "docs/guides").mkdir(parents=True)
    (tmp_path / "README.md").write_text("Another package has `--other`.")
    (tmp_path / "docs/guides/plan.md").write_text(
        "hf-x is quick: `--top-k`.\n\n```python\nf(1, shown=2).size\n```\n"
    )
    manual = Manual("hf-x", root=tmp_path)
    assert manual.shows("--top-k", "f(", ".size")
    assert not any(map(manual.shows, ["--other", "quick", "--top", "top"]))
    assert signature(lambda a, b=1, *, shown=2, hidden=3: None, "f", manual) == "(a, b=1, *, shown=2)"


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, d=0, *, c=2)", True),
        ("f(a, b=1, c=2)", True),
        ("f(a, b=1, *, c=2, **more)", True),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, kept):
    assert is_kept("f(a, b=1, *, c=2)", {new}) == kept
