"""The page in a real browser that is offline."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from urllib.parse import urlencode

import pytest

from hf_autosettings import Budget, Job, Trials, choose_size, emit, measured_search, search, write_report
from plan_kit import H100, TINY, cli, llama_job

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {{report.js}}'
JOB = ["--model", "llama-3.1-70b", "--device", H100, "--global-batch", 512, "--seq-len", 8192]
RUN = ["--tokens", "2T", "--price-per-device-hour", 2.5, "--device-mtbf-hours", 20_000]
SMALL = ["--model", "llama-3.1-8b", "--global-batch", 16, "--seq-len", 4096, "--tokens", "10B", "--cp", 1]
A100 = "a100-sxm-80gb"
SCREENS = {"desktop": {"width": 1400, "height": 1000}, "phone": {"width": 375, "height": 700}}
on_each_screen = pytest.mark.parametrize("screen", SCREENS)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        pytest.skip("no Chromium on the PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def visit(browser, screen):
    """Opens a file in a new tab. Any console error or request fails the test."""
    context, complaints = browser.new_context(offline=True, viewport=SCREENS[screen]), []
    context.set_default_timeout(120_000)
    context.on("console", lambda said: said.type in ("error", "warning") and complaints.append(said.text))
    context.on("weberror", lambda failure: complaints.append(failure.error))
    context.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or complaints.append(sent.url))

    def visit(address):
        page = context.new_page()
        page.goto(address if isinstance(address, str) else address.as_uri())
        page.wait_for_selector("main[aria-busy=false]")
        return page

    yield visit
    context.close()
    assert complaints == []


@pytest.fixture(params=["mouse", "keyboard"])
def use(request):
    """Presses a button, or ticks a box."""
    return lambda control: control.click() if request.param == "mouse" else control.press("Space")


def written(path, *flags):
    result = cli("search", *flags, "--report", path, "--json")
    assert path.exists(), result.err
    return result.json


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The README's search: its page, and its JSON."""
    path = tmp_path_factory.mktemp("report") / "plan.html"
    return path, written(path, *JOB, "--devices", 64, *RUN)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two types under a deadline, and one that is too slow for it: the page, and the terminal's text."""
    folder = tmp_path_factory.mktemp("report")
    days = cli("search", *SMALL, "--device", A100, "--devices", 16, "--json").json["layouts"][0]["days"]
    limits = ["--deadline-days", f"{1.3 * days:.2g}", "--device-mtbf-hours", 2000]
    types = ["--device", f"{H100},cpu,{A100}", "--price-per-device-hour", "9,0.1,1"]
    with pytest.MonkeyPatch.context() as patch:  # As on a large page, slow layouts have no stored command.
        for name in ("FASTEST", "KINDS"):
            patch.setattr(f"hf_autosettings._report.plan_data._COMMANDS_OF_{name}", 10)
        result = cli("search", *SMALL, *limits, *types, "--report", folder / "plan.html")
    assert result.status == 0, result.err
    return folder / "plan.html", result.out, float(limits[1])


@pytest.fixture
def page(visit, llama):
    return visit(llama[0])


def box(page, name, value):
    return page.locator(f"#filters input[name={name}][value='{value}']")


def table(page):
    return page.evaluate(
        """() => [...document.querySelectorAll("#rows tr")].map((line) => Object.fromEntries(
            [...line.cells].map((cell, at) => [document.querySelector("#head").cells[at].textContent, cell.textContent.trim()])))"""
    )


def number(text):
    return float(re.match(r"-?[\d,.]+", text)[0].replace(",", ""))


def chosen(page):
    return re.search(r"#([\d.]+)", page.inner_text("#chosen"))[1]


def copied(page):
    page.evaluate("document.body.append(Object.assign(document.createElement('textarea'), {id: 'pasted'}))")
    page.press("#pasted", "Control+v")
    return page.input_value("#pasted")


def follow(page, fragment):
    """Goes to a link within the page, and waits until it is drawn."""
    page.evaluate(
        """(fragment) => new Promise((done) => {
            history.replaceState(null, "", "#elsewhere");
            addEventListener("hashchange", () => done(), {once: true});
            location.hash = fragment;
        })""",
        fragment,
    )


def run(command):
    """The JSON of a command that the page shows."""
    program, *words = shlex.split(command.replace("\\\n", ""))
    result = cli(*words, "--json")
    assert (program, result.status) == ("hf-autosettings", 0), result.err
    return result.json


def chosen_row(page):
    return next(row for row in table(page) if row["#"] == chosen(page))


def choose_the_slowest(page):
    page.check("#variants")
    page.click("#head button:text('step s')")
    page.click("#head button:text('step s')")
    page.locator("#rows [name=chosen]").first.check()


def test_it_opens_on_the_terminals_answer_with_its_cost(page, llama):
    best = llama[1]["layouts"][0]
    facts = dict(zip(*(page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    names = {
        "Step": "step_time_s",
        "Days, with failures": "days",
        "Cost, with failures": "cost",
        "TFLOP/s a device": "tflops_per_device",
    }
    for name, key in names.items():
        assert number(facts[name]) == pytest.approx((best | best["failures"]["disk"])[key], rel=0.005)
    assert "bf16" in facts["TFLOP/s a device"]
    emitted = emit(llama_job(), search(llama_job()).layouts[0].layout)
    assert page.inner_text("#command") == emitted.command
    assert set(page.locator("#before li").all_inner_texts()) == set(emitted.notes)
    assert "predicted" in page.inner_text("#sure")
    assert {"#1", "#2"} == set(re.findall(r"#\d+", page.inner_text("#why")))
    _, *ways, unharmed = page.locator("#failures tr").all()
    assert number(unharmed.locator("td").last.inner_text()) == pytest.approx(best["cost"], abs=1)
    for line, way in zip(ways, ("disk", "snapshots"), strict=True):
        every, _, days, _ = map(number, line.locator("td").all_inner_texts())
        assert every == best["failures"][way]["interval_steps"]
        assert days == pytest.approx(best["failures"][way]["days"], rel=0.005)


def test_tight_layouts_are_marked_and_a_note_says_what_avoiding_them_costs(page, llama):
    rows = table(page)
    (note,) = (note for note in llama[1]["notes"] if "fits at all" in note)
    assert note in page.inner_text("#notes")
    assert "tight" not in rows[0]["free GiB"]
    assert {"tight" in row["free GiB"] for row in rows if number(row["free GiB"]) < 3.1} == {True}
    assert not any("tight" in row["free GiB"] for row in rows if number(row["free GiB"]) > 3.3)


@on_each_screen
def test_filters_find_the_roomy_layout_without_a_pipeline(page, use):
    use(box(page, "tp", 4))
    use(box(page, "tp", 8))
    assert {row["tp"] for row in table(page)} == {"4", "8"}
    use(box(page, "tp", 4))
    use(box(page, "pp", 1))
    page.locator("#free").press_sequentially("10")
    use(page.locator("#variants"))
    assert {(row["tp"], row["pp"]) for row in table(page)} == {("8", "1")}
    assert min(number(row["free GiB"]) for row in table(page)) >= 10
    use(box(page, "recompute", "full"))
    assert all(word in page.inner_text("#label").split() for word in ("tp=8", "pp=1", "recompute=full"))

    use(page.locator("#copy"))
    assert chosen(page) in {row["#"] for row in table(page)}
    command = page.inner_text("#command")
    assert copied(page) == command
    is_stored = not command.startswith("hf-autosettings search")
    assert "--recompute-granularity full" in (command if is_stored else run(command)["emit"]["command"])


def test_nothing_is_on_offer_when_no_layout_passes(page, use):
    page.fill("#free", "500")
    assert (table(page), page.is_disabled("#copy"), page.is_visible("#command")) == ([], True, False)
    use(page.locator("#clear"))
    assert chosen(page) == "1"


@on_each_screen
def test_each_point_is_hit_at_its_centre_and_tells_its_time_and_memory(page):
    page.check("#variants")
    points = page.locator("#space circle")
    numbers = points.evaluate_all("all => all.map((each) => each.dataset.number)")
    assert len(numbers) > 100
    for name in numbers[:: len(numbers) // 8]:
        follow(page, "variants=all")  # A choice is always drawn, so it could displace the next point.
        point = page.locator(f"#space circle[data-number='{name}']")
        point.hover()
        assert re.match(rf"#{name}: [\d.]+ s, [\d.]+ GiB free", page.inner_text("#tip"))
        point.click()
        assert chosen(page) == name


@on_each_screen
def test_the_layouts_that_fit_fill_the_chart_and_it_zooms(page, use):
    def places(axis):
        return page.eval_on_selector_all(
            "#space circle", f"all => all.map((each) => each.c{axis}.baseVal.value)"
        )

    def hidden():
        return number(re.search(r"Out of view: (.*)|$", page.inner_text("#drawn"))[1] or "0")

    size = page.locator("#space").bounding_box()
    assert max(places("x")) - min(places("x")) > 0.65 * size["width"]
    assert max(places("y")) - min(places("y")) > 0.65 * size["height"]
    at_first = hidden()
    use(page.locator("#zoom-in"))
    assert hidden() > at_first
    use(page.locator("#zoom-all"))
    assert hidden() == 0
    corner = {"x": size["width"] / 2, "y": size["height"] - 45}
    page.drag_and_drop("#space", "#space", source_position={"x": 60, "y": 150}, target_position=corner)
    assert hidden() > 0


@on_each_screen
def test_the_address_holds_the_choice_the_comparison_and_the_filters(page, visit, use):
    use(box(page, "tp", 8))
    use(page.locator("#rows [name=chosen]").nth(4))
    use(page.locator("#rows [name=other]").nth(6))
    colleague = visit(page.url)
    assert chosen(colleague) == table(page)[4]["#"]
    assert colleague.inner_text("main") == page.inner_text("main")
    assert table(page)[6]["#"] in colleague.inner_text("#theirs h3")


def test_a_link_to_a_layout_that_is_not_listed_says_so(visit, llama):
    assert "does not list: tp=3" in visit(f"{llama[0].as_uri()}#layout=tp%3D3").inner_text("#alerts")


@on_each_screen
def test_two_layouts_stand_side_by_side_on_a_scale_that_stays(page, use):
    def first_bar(side):
        cell = page.locator("#time tr").nth(1).locator("td").nth(side)
        return cell.inner_text(), cell.locator("i").evaluate("bar => bar.style.width")

    best = first_bar(0)
    assert number(best[0]) > 0
    use(page.locator("#rows [name=chosen]").nth(9))
    assert first_bar(1) == best
    assert page.locator("#differences tr").first.inner_text().split()[1:] == [f"#{chosen(page)}", "#1"]

    totals = page.locator("#theirs .stages td:nth-child(4)").all_inner_texts()
    assert len(totals) == int(table(page)[0]["pp"])
    assert [number(each) for each in totals if "fullest" in each] == [max(map(number, totals))]
    assert page.locator("#theirs .stages .bar b").count() == len(totals)  # The device's limit.


def test_every_layout_looks_different_and_has_a_timeline(page):
    page.check("#variants")
    for _ in range(3):
        page.click("#longer")
    assert len(table(page)) == 15 * 4**3
    rows = page.evaluate(  # Drawing them all would take seconds.
        "(columns => rows.map((row) => Object.fromEntries(columns.map(([name, , text]) => [name, text(row)]))))(tableColumns())"
    )
    figures = ("#", "step s", "free GiB", "TFLOP/s", "days", "cost", "layout")
    wide = {tuple(text for name, text in row.items() if name not in figures) for row in rows}
    assert len(wide) == len({row["layout"] for row in rows}) == len(rows) > 1000
    drawn = page.evaluate(
        """() => [...new Map(rows.map((row) => [row.timeline, row])).values()].map((row) => {
            drawComparison(row);
            const paths = [...document.querySelectorAll("#ours path")];
            return [paths.length, paths[0].getBBox().height > row.text("pp") - 1];
        })"""
    )
    assert all(count >= 2 and has_every_stage for count, has_every_stage in drawn)


def test_a_layout_without_a_stored_command_gives_the_search_that_prints_it(visit, tmp_path, monkeypatch):
    for name in ("FASTEST", "KINDS"):
        monkeypatch.setattr(f"hf_autosettings._report.plan_data._COMMANDS_OF_{name}", 1)
    config = tmp_path / "it's my $model.json"
    config.write_text(json.dumps(TINY | {"hidden_size": 4096, "intermediate_size": 8192}))
    job = ["--model", config, "--device", "h100", "--devices", 8, "--global-batch", 8, "--seq-len", 1024]
    cluster = ["--devices-per-node", 2, "--node-network-gbps", 10, "--tp-overlap", 0, "--fused-norm", 0]
    written(tmp_path / "plan.html", *job, *cluster)
    page = visit(tmp_path / "plan.html")
    box(page, "tp", 2).check()
    choose_the_slowest(page)
    answer = run(page.inner_text("#command"))
    (layout,) = answer["layouts"]
    assert layout["step_time_s"] == pytest.approx(number(chosen_row(page)["step s"]), rel=0.001)
    assert (layout["tp_overlap"], bool(answer["emit"]["command"])) == (False, True)


@on_each_screen
def test_the_first_line_is_the_terminals_answer_among_device_types(visit, fleet, screen):
    page, (_, terminal, deadline) = visit(fleet[0]), fleet
    first = page.inner_text("main").split("\n")[0].replace("\u00d7", "x")
    shape = rf"(\d+ x {A100}): ([\d.]+) days against a deadline of {deadline:g}, at a cost of ([\d,]+)"
    name, days, cost = re.fullmatch(shape, first).groups()
    assert f"\n{first}, with failures.\n{name} is cheapest" in terminal
    assert name in page.inner_text("#chosen").replace("\u00d7", "x")
    assert (chosen_row(page)["days"], chosen_row(page)["cost"]) == (days, cost)
    dearer, too_slow, cheapest = page.locator("#sizes tr").all_inner_texts()[1:]
    assert "cheapest" in cheapest and cost in cheapest and "cheapest" not in dearer
    assert "no number of cpu devices" in too_slow
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[screen]["width"]


def test_each_size_has_its_own_layouts_and_link(visit, fleet):
    page = visit(fleet[0])
    first = page.inner_text("h1")
    page.locator("#sizes input").first.press("Space")
    count = re.search(rf"{H100} +megatron +(\d+)", fleet[1])[1]
    answer = cli("search", *SMALL, "--device", H100, "--devices", count, "--emit", "megatron")
    assert page.inner_text("#command") == answer.out.rstrip()
    assert chosen_row(page)["cost"] in page.inner_text("#sizes .chosen")
    assert page.inner_text("h1") == first
    box(page, "pp", 2).check()
    page.click("#copy-link")
    assert visit(copied(page)).inner_text("#decision") == page.inner_text("#decision")


def test_a_list_of_counts_opens_on_the_terminals_choice(visit, tmp_path):
    counts = ["--device", H100, "--devices", "1,7,4,8", "--pp", 1, "--report", tmp_path / "plan.html"]
    terminal = cli("search", *SMALL, *counts).out
    page = visit(tmp_path / "plan.html")
    assert page.inner_text("h1").startswith("8 \u00d7")
    assert f"The quickest is {page.inner_text('h1')}.".replace("\u00d7", "x") in terminal
    assert [each.is_enabled() for each in page.locator("#sizes input").all()] == [True, False, True, True]
    page.locator("#sizes input").first.check()
    assert "No layout fits" in page.inner_text("#shortfall")

    assert cli("search", *SMALL, *counts, "--devices", "7,11").status == 1
    page = visit(tmp_path / "plan.html")
    assert (page.inner_text("h1"), page.is_visible("#decision")) == ("None of these sizes will do", False)
    assert page.inner_text("#sizes").count("is legal") == 2


def test_the_fewest_devices_stand_beside_the_cheapest(visit, tmp_path):
    job, budget = llama_job(global_batch=64, seq_len=4096), Budget(1e10, 2)
    # So few must recompute every layer.
    plan = choose_size(
        job,
        budget,
        deadline_days=1000,
        tp=8,
        cp=1,
        vpp=1,
        micro_batch=4,
        recompute=["none", "full"],
        recompute_layers=0,
    )
    write_report(plan, tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    assert page.inner_text("h1").startswith(f"{plan.job.devices} \u00d7 {H100}")
    assert "deadline of 1000" in page.inner_text("h1")
    fewest, cheapest = page.locator("#sizes tr").all()[1:]
    costs = [number(line.locator("td").last.inner_text()) for line in (fewest, cheapest)]
    assert costs[1] < costs[0] == round(budget.figures(plan.layouts[0])["cost"])
    assert "cheapest" in cheapest.inner_text()


def test_a_layout_that_misses_the_deadline_is_marked_and_can_still_be_launched(visit, fleet):
    page, deadline = visit(fleet[0]), fleet[2]
    rows = table(page)
    choose_the_slowest(page)
    marks = {
        (number(row["days"]) > deadline, "late" in row["days"])
        for row in rows + table(page)
        if number(row["days"]) != deadline  # It is rounded.
    }
    assert marks == {(True, True), (False, False)}
    assert f"misses the deadline of {deadline:g} days" in page.inner_text("#warnings")
    (layout,) = run(page.inner_text("#command"))["layouts"]
    assert layout["step_time_s"] == pytest.approx(number(chosen_row(page)["step s"]), rel=0.001)


def test_a_layout_over_the_limit_on_the_cost_is_marked(visit, tmp_path):
    job = [*SMALL, "--device", H100, "--price-per-device-hour", 2, "--pp", 1, "--micro-batch", 1]
    limit = round(1.05 * cli("search", *job, "--devices", 8, "--json").json["layouts"][0]["cost"])
    written(tmp_path / "plan.html", *job, "--max-cost", limit)
    page = visit(tmp_path / "plan.html")
    assert page.inner_text("h1").endswith(f"against a limit of {limit:,}")
    assert "too dear" not in chosen_row(page)["days"]
    choose_the_slowest(page)
    assert "too dear" in chosen_row(page)["days"] and "more than the limit" in page.inner_text("#warnings")


def test_a_choice_outlasts_a_filter_only_if_the_reader_made_it(page):
    command = page.inner_text("#command")
    box(page, "pp", 16).check()
    box(page, "tp", 2).check()
    assert chosen(page) != "1" and "layout=" not in page.url
    box(page, "pp", 16).uncheck()
    box(page, "tp", 2).uncheck()
    assert (chosen(page), page.inner_text("#command")) == ("1", command)

    box(page, "tp", 2).check()
    page.locator("#rows [name=chosen]").nth(7).click()
    mine = chosen(page)
    page.click("#clear")
    assert chosen(page) == mine != "1"


def test_clicking_the_layout_that_a_filter_chose_keeps_it(page):
    box(page, "tp", 2).check()
    page.click("#rows [name=chosen]:checked")
    mine = chosen(page)
    page.click("#clear")
    assert chosen(page) == mine != "1"


def test_a_filter_finds_what_the_terminal_does_with_that_pin(page):
    for fragment, pins in {
        "without=interleaving&without=uneven+stages&pp=16": {"pp": 16, "vpp": 1, "first_stage_layers": 0},
        "cp=2&micro_batch=2": {"cp": 2, "micro_batch": 2},
        "dp=1&zero=0": {"dp": 1, "zero": 0},
        "tp=4&pp=4&cp=1&free=20": {"tp": 4, "pp": 4, "cp": 1},
    }.items():
        follow(page, fragment)
        job = llama_job(min_free_gib=20 if "free" in fragment else None)
        plan = search(job, **pins)
        fastest_s = min(number(row["step s"]) for row in table(page))
        assert fastest_s <= plan.layouts[0].step_time_s * 1.001, fragment
        assert not page.is_visible("#partial")
        if "free" not in fragment:
            assert page.inner_text("#command") == emit(job, plan.layouts[0]).command, fragment


def test_a_page_too_small_for_all_layouts_answers_one_filter_and_gives_the_search_for_more(
    visit, tmp_path, monkeypatch
):
    monkeypatch.setattr("hf_autosettings._report.plan_data.MOST_LISTED", 8)
    job = [*SMALL, "--device", H100, "--devices", 8]
    written(tmp_path / "plan.html", *job)
    page = visit(tmp_path / "plan.html")
    box(page, "pp", 8).check()
    assert page.inner_text("#command") == cli("search", *job, "--pp", 8, "--emit", "megatron").out.rstrip()
    assert not page.is_visible("#partial")
    box(page, "recompute", "full").check()
    page.click("#copy-search")
    assert {(each["pp"], each["recompute"]) for each in run(copied(page))["layouts"]} == {(8, "full")}


@on_each_screen
def test_the_reason_adds_up_names_uneven_stages_and_is_on_screen_while_comparing(page, screen):
    even, uneven = page.evaluate(  # 80 layers on 16 stages, with five on each or up to six.
        """[5, 6].map((most) => rows.find((row) => Math.max(...stagesOf(row)[0]) === most && row.text("pp") === "16"
            && row.text("tp") === "4" && row.text("micro_batch") === "1" && row.text("recompute") === "none").address)"""
    )
    follow(page, urlencode({"layout": uneven, "versus": even}))
    assert re.search(r"longer a step than #[\d.]+: [\d.]+ s more on uneven stages", page.inner_text("#why"))
    assert "more on matrix multiplies" not in page.inner_text("#why")

    follow(page, "")
    offsets = []
    for at in range(3, 15, 2):
        page.locator("#rows [name=other]").nth(at).check()
        place, reason = page.locator("#versus").bounding_box(), page.inner_text("#versus")
        assert 0 <= place["y"] <= SCREENS[screen]["height"] - place["height"] + 1
        more, less = (sum(map(float, re.findall(rf"([\d.]+) s {word}", reason))) for word in ("more", "less"))
        gap = abs(number(table(page)[at]["step s"]) - number(table(page)[0]["step s"]))
        # A tenth of the gap may go unnamed, and each part has two digits.
        assert "as fast as" in reason or abs(more - less - gap) <= 0.1 * gap + 0.05 * (more + less) + 0.01
        offsets.append(less)
    assert any(offsets)


@on_each_screen
def test_no_control_moves_when_it_is_used(page):
    def click(control):
        control.scroll_into_view_if_needed()
        before = control.bounding_box()
        control.click()
        assert control.bounding_box() == pytest.approx(before, abs=1)

    for control in (box(page, "tp", 2), box(page, "pp", 1), page.locator("#clear"), page.locator("#copy")):
        click(control)
    click(page.locator("#rows tr:has-text('tight') [name=chosen]").first)  # Its warning takes a line or two.
    click(page.locator("#rows [name=chosen]").first)
    for _ in range(2):
        click(page.locator("#head button:text('free GiB')"))


def test_no_control_moves_where_the_page_cannot_scroll(page):
    page.set_viewport_size({"width": 1400, "height": 2000})
    before = page.locator("#clear").bounding_box()
    page.locator("#free").press_sequentially("500")  # The layout above it goes, with its command.
    assert page.locator("#clear").bounding_box() == pytest.approx(before, abs=1)


def test_more_dimensions_are_a_few_words(page):
    page.click("#more summary")
    labels = [text.strip() for text in page.locator("#more label").all_inner_texts()]
    assert len(labels) <= 10 and all(re.fullmatch(r"[A-Za-z ]+", text) for text in labels)
    page.check("#variants")
    box(page, "pp", 16).check()
    strings = "state.shown.filter((row) => row.label.includes('pipeline_layout')).length"
    assert page.evaluate(strings) > 0
    box(page, "without", "a pipeline string").check()
    assert table(page) and page.evaluate(strings) == 0


def test_the_table_is_a_few_keys_away(page):
    def is_in_table():
        return page.evaluate("Boolean(document.activeElement.closest('#rows'))")

    for _ in range(12):
        page.keyboard.press("Tab")
    assert is_in_table()
    page.reload()
    page.wait_for_selector("main[aria-busy=false]")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert is_in_table()

    box(page, "tp", 1).focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Space")
    assert {row["tp"] for row in table(page)} == {"2"}


@on_each_screen
def test_the_table_neither_traps_the_keyboard_nor_swallows_shortcuts(page):
    page.evaluate(
        "seen = []; addEventListener('keydown', (key) => setTimeout(() => seen.push(key.defaultPrevented)))"
    )
    page.locator("#rows [name=chosen]").first.focus()
    for key in ("Control+c", "Control+f", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert chosen(page) == "3"
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "longer"
    seen = page.evaluate("new Promise((done) => setTimeout(() => done(seen)))")
    assert seen == [False] * 7


@pytest.mark.parametrize("screen", ["phone"])
def test_on_a_phone_time_and_memory_are_on_screen(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS["phone"]["width"]
    headings = [each.inner_text().strip() for each in page.locator("#head th:visible").all()]
    assert headings[1:4] == ["step s", "free GiB", "days"]
    assert "layout" in headings
    assert max(line.bounding_box()["height"] for line in page.locator("#rows tr").all()) < 150
    for cell in page.locator("#failures td:nth-last-child(-n+3)").all():  # No figure breaks across lines.
        lines = "cell => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length }"
        assert cell.evaluate(lines) == 1


@on_each_screen
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_it_follows_the_theme_and_is_accessible(visit, fleet, theme):
    axe = pytest.importorskip("axe_playwright_python.sync_playwright")
    page = visit(fleet[0])
    page.emulate_media(color_scheme=theme)
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 64) if theme == "dark" else (red > 192)
    page.click("#more summary")
    results = axe.Axe().run(page)
    assert results.violations_count == 0, results.generate_report()


def test_a_models_name_stays_text(visit, tmp_path):
    job = llama_job("llama-3.1-8b", devices=4)
    write_report(search(replace(job, model=replace(job.model, name=HOSTILE)), pp=1), tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    assert page.inner_text("#summary").startswith(HOSTILE) and page.title().startswith(HOSTILE)
    assert page.locator("img").count() == 0
    assert "Pinned: pp=1" in page.inner_text("#listed")


def test_what_does_not_fit_is_not_offered_and_has_no_days_or_cost(visit, tmp_path, use):
    written(tmp_path / "plan.html", *JOB, "--devices", 8, *RUN)
    page = visit(tmp_path / "plan.html")
    assert "No layout fits" in page.inner_text("#shortfall")
    use(page.locator("#rows [name=chosen]").nth(2))
    assert "It does not fit" in page.inner_text("#warnings")
    assert page.inner_text("h1") == f"8 \u00d7 {H100}: no layout fits"
    assert not re.search("Days|Cost", page.inner_text("#decision"))
    assert {row[name] for row in table(page) for name in ("days", "cost")} == {"\u2013"}
    assert not re.search(r"(Days|Cost)\D*\d", page.inner_text("#differences"))
    assert (page.is_disabled("#copy"), page.is_visible("#command")) == (True, False)


def test_your_script_stands_beside_the_best(visit, tmp_path):
    script = tmp_path / "pretrain.sh"
    command = cli("search", *JOB, "--devices", 64, "--tp", 8, "--pp", 8, "--emit", "megatron").out
    script.write_text(f"{command.rstrip()} --my-own-flag\n")
    answer = written(tmp_path / "plan.html", "--from-script", script, "--device", H100)
    page = visit(tmp_path / "plan.html")
    assert page.locator("#changes li").all_inner_texts() == answer["changes"] != []
    assert "my-own-flag" in page.inner_text("#notes")
    assert page.inner_text("#theirs h3").startswith("yours")
    (yours,) = (row for row in table(page) if row["#"] == "yours")
    assert (yours["tp"], yours["pp"]) == ("8", "8")


def test_predictions_never_rank_above_measurements(visit, tmp_path):
    pytest.importorskip("hf_spawn")
    job, pins = (
        Job(TINY, device="cpu", devices=1, global_batch=64, seq_len=32),
        {"zero": 0, "recompute": "none"},
    )
    failing = search(job, **pins).layouts[0].layout.micro_batch
    code = f"print('{{\"step_time_s\":', 50 + 1 / ({{micro_batch}} != {failing}) + {{micro_batch}}, '}}')"
    (tmp_path / "train.py").write_text("import sys; exec(sys.argv[1])")
    trials = Trials([sys.executable, str(tmp_path / "train.py"), code], work_dir=tmp_path / "trials")
    plan = measured_search(job, trials, **pins)
    write_report(plan, tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    assert "the fastest that was measured" in page.inner_text("#chosen")
    page.check("#variants")
    for _ in range(2):
        measured = ["measured" in row["step s"] for row in table(page)]
        assert measured == sorted(measured, reverse=True)
        assert 0 < sum(measured) < len(measured)
        page.click("#head button:text('step s')")
    page.click("#rows tr:has-text('trial: failed')")
    assert page.is_disabled("#copy")


@pytest.mark.parametrize(("model", "devices"), [("deepseek-v3", 2048), ("llama-3.1-405b", 16384)])
def test_the_largest_searches_stay_under_5_mb_and_open_offline(visit, tmp_path, model, devices):
    job = llama_job(model, devices=devices, global_batch=15360)
    plan = search(job)
    write_report(plan, tmp_path / "plan.html")
    assert (tmp_path / "plan.html").stat().st_size < 5e6
    assert visit(tmp_path / "plan.html").inner_text("#command") == emit(job, plan.layouts[0].layout).command
