"""The page in a real browser that is offline."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import replace

import pytest

from hf_autosettings import Job, Trials, emit, measured_search, search, write_report
from plan_kit import H100, TINY, cli, llama_job

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {{report.js}}'
JOB = ["--model", "llama-3.1-70b", "--device", H100, "--global-batch", 512, "--seq-len", 8192]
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
    run = ["--tokens", "2T", "--price-per-device-hour", 2.5, "--device-mtbf-hours", 20_000]
    return path, written(path, *JOB, "--devices", 64, *run)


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


def test_it_opens_on_the_terminals_answer_with_its_cost(page, llama):
    best = llama[1]["layouts"][0]
    facts = dict(zip(*(page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    names = {
        "Step": "step_time_s",
        "Days, without failures": "days",
        "Cost, without failures": "cost",
        "TFLOP/s a device": "tflops_per_device",
    }
    for name, key in names.items():
        assert number(facts[name]) == pytest.approx(best[key], rel=0.005)
    assert "bf16" in facts["TFLOP/s a device"]
    emitted = emit(llama_job(), search(llama_job()).layouts[0].layout)
    assert page.inner_text("#command") == emitted.command
    assert set(page.locator("#before li").all_inner_texts()) == set(emitted.notes)
    assert "predicted" in page.inner_text("#sure")
    assert "It beats #2" in page.inner_text("#why")
    for line, way in zip(page.locator("#failures tr").all()[1:], ("disk", "snapshots"), strict=True):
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
    assert copied(page) == page.inner_text("#command")
    assert "--recompute-granularity full" in page.inner_text("#command")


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
        page.click("#clear")  # A choice is always drawn, so it could displace the next point.
        page.evaluate("location.hash = 'variants=all'")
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
    while page.is_enabled("#longer"):
        page.click("#longer")
    rows = table(page)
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


def test_a_layout_without_a_stored_command_gives_pins_that_print_it(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_autosettings._report.page._COMMANDS_OF_FASTEST", 10)
    written(tmp_path / "plan.html", *JOB, "--devices", 64)
    page = visit(tmp_path / "plan.html")
    page.check("#variants")
    page.click("#head button:text('step s')")
    page.click("#head button:text('step s')")
    slowest = next(at for at, row in enumerate(table(page)) if "." in row["#"])
    page.locator("#rows [name=chosen]").nth(slowest).check()
    pins = shlex.split(page.inner_text("#command").replace("\\\n", ""))
    answer = cli("search", *JOB, "--devices", 64, *pins, "--json").json
    (layout,) = answer["layouts"]
    assert layout["step_time_s"] == pytest.approx(number(table(page)[slowest]["step s"]), rel=0.001)
    assert answer["emit"]["command"]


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
    assert headings[1:4] == ["step s", "free GiB", "layout"]
    assert max(line.bounding_box()["height"] for line in page.locator("#rows tr").all()) < 150
    for cell in page.locator("#failures td:nth-last-child(-n+3)").all():  # No figure breaks across lines.
        lines = "cell => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length }"
        assert cell.evaluate(lines) == 1


@on_each_screen
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_it_follows_the_theme_and_is_accessible(page, theme):
    axe = pytest.importorskip("axe_playwright_python.sync_playwright")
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
    assert page.inner_text("#title").startswith(HOSTILE)
    assert page.locator("img").count() == 0
    assert "Pinned: pp=1" in page.inner_text("#summary")


def test_what_does_not_fit_is_not_offered(visit, tmp_path, use):
    written(tmp_path / "plan.html", *JOB, "--devices", 8)
    page = visit(tmp_path / "plan.html")
    assert "No layout fits" in page.inner_text("#shortfall")
    use(page.locator("#rows [name=chosen]").nth(2))
    assert "It does not fit" in page.inner_text("#warnings")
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
