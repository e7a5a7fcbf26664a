import base64
import gzip
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

from hf_autosettings import InputError, explain, search, write_report
from hf_autosettings._report import page
from hf_autosettings._report.filters import unbeaten
from hf_autosettings._report.listing import listing
from hf_autosettings._search.choice import IDENTITY
from hf_autosettings._search.search import whole_space
from plan_kit import llama_job


@pytest.fixture(scope="module")
def plan():
    return search(llama_job("llama-3.1-8b", devices=8, global_batch=16))


def test_what_is_kept_is_exactly_what_nothing_of_its_kind_beats(plan):
    space, kinds = whole_space(plan), defaultdict(set)

    def kind_and_point(row):
        layout = space.layouts.row(row)
        kind = tuple(getattr(layout, name) for name in ("tp", *IDENTITY, "recompute"))
        return kind, (space.estimates.step_time_s[row], space.estimates.needed_gib[row])

    for kind, point in map(kind_and_point, space.estimates.fits.nonzero()[0]):
        kinds[kind].add(point)
    expected = [
        (kind, point)
        for kind, points in kinds.items()
        for point in points
        if sum(other[0] <= point[0] and other[1] <= point[1] for other in points) == 1
    ]
    assert len(kinds) < len(expected) < sum(map(len, kinds.values()))
    assert sorted(map(kind_and_point, unbeaten(space))) == sorted(expected)


def test_the_first_numbers_are_the_terminals(plan):
    listed = listing(plan)
    assert listed.numbers[:3] == ["1", "2", "3"]
    assert [listed.space.layouts.row(row) for row in range(3)] == [each.layout for each in plan.layouts]
    assert len(set(listed.numbers)) == len(listed.numbers)


def test_the_stored_figures_are_the_plans(plan, tmp_path):
    write_report(plan, tmp_path / "plan.html")
    packed = re.search(r'type="application/gzip">(.*?)<', (tmp_path / "plan.html").read_text())[1]
    rows = json.loads(gzip.decompress(base64.b64decode(packed)))["sizes"][0]["plan"]["rows"]
    for row, candidate in enumerate(plan.layouts):
        assert rows["step_s"][row] == pytest.approx(candidate.step_time_s)
        assert sum(rows["causes"][row]) == pytest.approx(candidate.step_time_s, rel=0.005)
        assert rows["free_gib"][row] == pytest.approx(candidate.headroom_gib, abs=0.001)
        assert rows["tflops_per_device"][row] / rows["step_s"][row] == pytest.approx(
            candidate.tflops_per_device, rel=1e-4
        )


def test_the_terminal_names_uneven_stages_and_what_a_slower_layout_wins_back():
    job, same = llama_job(seq_len=4096), {"tp": 4, "cp": 1, "vpp": 1, "micro_batch": 1, "recompute": "none"}
    even = search(job, pp=8, first_stage_layers=0, **same).layouts[0]
    uneven = explain(job, against=even, pp=8, first_stage_layers=4, last_stage_layers=4, **same)
    assert re.search(r"It spends [\d.]+ s more on uneven stages", uneven.verdict)
    assert "matrix multiplies" not in uneven.verdict
    # Without tp there is no tensor-parallel traffic, whatever else it costs.
    slower = explain(job, against=even, tp=1, pp=32, recompute="full")
    assert re.search(r", but .*s less on tensor-parallel traffic", slower.verdict)


def test_a_list_of_plans_is_refused(plan, tmp_path):
    with pytest.raises(InputError, match="one Plan"):
        write_report([plan], tmp_path / "plan.html")


def test_it_has_the_theme_of_hf_watchs_page():
    theirs = next((Path(__file__).parents[4] / "hf-spawn/src").rglob("page.css"))
    assert theirs.read_text().startswith(Path(page.__file__).with_name("theme.css").read_text())
