import re
import shlex

import pytest

from readme_examples import BLOCK, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the repository, as its file and its anchor."""
    targets = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.exists()
        assert file.is_relative_to(ROOT)
        assert not anchor or anchor in anchors(file)


@each_page
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(
        r"\b(?:docs|benchmarks|examples)/[\w/-]+\.\w+", re.sub(r"https?://\S+", "", page.read_text())
    )
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_no_install_takes_our_names_from_the_public_index(page):
    for arguments in re.findall(r"pip install ([^`\n]*)", page.read_text()):
        words = shlex.split(arguments.rstrip("\\"), comments=True)
        assert [word for word in words if re.match(r"hf[-_][^@]*$", word)] == []


def test_the_readme_leads_to_every_page():
    indexes = (ROOT / "README.md", ROOT / "docs/reference/README.md")
    assert set(ROOT.glob("docs/**/*.md")) <= {file for page in indexes for file, _ in links(page)}


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_tours_of_the_code_name_only_files_and_folders_that_exist(page):
    text = re.sub(r"Create `.*`", "", (ROOT / "docs" / page).read_text())
    sources = [path.as_posix() for path in ROOT.glob("packages/*/src/**/*")]
    named = re.findall(r"`((?:hf)?_[\w/.]*/[\w.]*)`", text)
    assert named
    assert [
        name for name in named if not any(each.endswith(f"/{name.rstrip('/')}") for each in sources)
    ] == []
