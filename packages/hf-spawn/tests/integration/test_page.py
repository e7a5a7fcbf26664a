"""The page in a browser, and `hf-watch serve` under a real Prometheus."""

import itertools
import json
import re
import shutil
import signal
import sys
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import quote

import pytest

import hf_spawn
from hf_spawn._history import events
from hf_spawn._history.events import AttemptTotals, Incident, Slice
from hf_spawn._history.render import text
from hf_spawn._history.render.page import page as render
from spawn_jobs import PATIENCE_S, free_port, wait_until

HF_WATCH = [sys.executable, "-c", "import sys, hf_spawn._cli.watch as w; sys.exit(w.main())"]
EXAMPLES = Path(__file__).parents[4] / "examples"
WIDTHS = pytest.mark.parametrize("width", [1280, 375])
HANGING = """
    import hf_spawn
    def stuck_in_the_loader():
        time.sleep(999)
    print("ready")
    while not Path("hang").exists():
        time.sleep(0.02); hf_spawn.progress(loss=0.05)
    stuck_in_the_loader()
"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


def visit(browser, url, width):
    page = browser.new_context(viewport={"width": width, "height": 800}).new_page()
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(url)
    return page


def write_night(folder, incidents):
    """Attempts of ten steps. The third ends in a long hang, and host bad-node fails in every other."""
    at, lines = 1e9, []
    for number in range(1, incidents + 2):
        name, stalled_s = str(number), 11.0 if number == 3 else 1.0
        incident = Incident(
            at + 12,
            "exception",
            f"ECC error {number}\n" + "<img src=x> " * 5000,
            1,
            "bad-node",
            "in forward\n" * 900,
        )
        if number % 2:
            incident = Incident(
                at + 12, "hang", "no step", number % 16, f"n{number % 16}", f"in read_{number}"
            )
        slices = [
            Slice({"starting": 2.0}),
            Slice({"training": 10.0}, 10, 10.0, 1 / number),
            Slice({"stalled": 1.0}),
        ]
        slow = [events.Straggler(2, "n2", 1.5, 0.3, 8, False, 3, 9, 3.5)] * (number == 1)
        late_s, first = stalled_s - 1, 10 * number - 10
        slices.insert(2, Slice({"stalled": late_s}))
        totals = AttemptTotals(
            slices, first, first + 10, 1.0, stragglers=slow, late_s=late_s, loss=str(1 / number)
        )
        lines.append(events.Started(at, name, number, 3, 16, "train.py", "cpu"))
        if number == 1:
            lines.append(
                events.Stalled(at + 5, name, Incident(at + 5, "stall", "slow", 0, "n0", "in upload"))
            )
            lines.append(
                events.Judged(at, name, events.HostVerdict("bad-node", "replaced", "has given its place"))
            )
        at += 12 + stalled_s
        is_last = number > incidents
        lines.append(
            events.Ended(
                at, name, "succeeded" if is_last else "failed", totals, None if is_last else incident
            )
        )
    (folder / "events.jsonl").write_text("\n".join(json.dumps(events.event_to_json(each)) for each in lines))
    (folder / "job.html").write_text(render(hf_spawn.read_report(folder)))
    return (folder / "job.html").as_uri()


@WIDTHS
@pytest.mark.parametrize("incidents", [6, 200])
def test_the_page_of_a_troubled_night(browser, tmp_path, width, incidents):
    page = visit(browser, write_night(tmp_path, incidents), width)
    row = page.locator("#summary tr", has_text="bad-node")
    assert row.bounding_box()["y"] + row.bounding_box()["height"] < 800
    assert row.locator("td").all_inner_texts()[3] == str(incidents // 2)
    assert page.locator("article:has(.costliest)").get_attribute("id") == "incidents-3"
    assert "lost 13.0 s" in page.locator("#incidents-3").inner_text()
    assert page.locator("#loss .line").bounding_box()["width"] > width / 2
    shown = page.inner_text("main")
    assert "steps 3 to 9 lost 3.5 s" in shown
    assert "straggler" not in shown

    def boxes(selector):
        return page.eval_on_selector_all(selector, "all => all.map(e => e.getBoundingClientRect().toJSON())")

    for a, b in itertools.combinations(boxes(".marks a"), 2):
        assert (
            a["right"] <= b["left"]
            or b["right"] <= a["left"]
            or a["bottom"] <= b["top"]
            or b["bottom"] <= a["top"]
        )
    assert max(box["height"] for box in boxes("article")) < 800
    for name in ("stalls-1", "incidents-2", f"incidents-{incidents - 1}"):
        stack = page.locator(f"#{name} .stack pre")
        assert not stack.is_visible()
        page.click(f"#{name} h3 a")
        assert stack.is_visible()
        assert page.locator(f"#{name}").bounding_box()["height"] < 800
    page.get_by_label("Incident 3", exact=True).click()
    assert page.url.endswith("#incidents-3")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if incidents < 10:
        axe = pytest.importorskip("axe_playwright_python.sync_playwright")
        assert [each["id"] for each in axe.Axe().run(page).response["violations"]] == []


def test_the_terminal_opens_with_the_same_summary(tmp_path):
    write_night(tmp_path, 200)
    lines = text.report(hf_spawn.read_report(tmp_path)).splitlines()
    assert lines[2] == "host bad-node has given its place"
    assert lines[5].split()[:5] == ["bad-node", "1", "100", "5.0", "min"]
    assert ["lost 13.0 s" in line for line in lines if "costliest" in line] == [True]


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=PATIENCE_S) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


def serve(jobs, folder):
    return jobs.command(*HF_WATCH, "serve", folder, "--port", 0).expect("hf-watch: serving")[0].split()[-1]


def test_the_server_gives_only_its_two_pages_and_only_on_loopback(jobs):
    write_night(jobs.folder, 6)
    url = serve(jobs, ".")
    assert url.startswith("http://127.0.0.1:")
    assert [get(url + path)[0] for path in ("", "events.jsonl", "../events.jsonl")] == [200, 404, 404]
    assert get(url, Host="other.invalid")[0] == 403
    for port in (url.rstrip("/").rpartition(":")[2], "70000"):
        assert "--port" in jobs.command(*HF_WATCH, "serve", ".", "--port", port).wait(2).output
    pytest.importorskip("prometheus_client")
    metrics = get(url + "metrics")[1]
    assert 'hf_job_incidents_total{host="bad-node",kind="exception"} 3.0' in metrics
    assert 'hf_job_seconds_total{cause="training"} 70.0' in metrics
    used = "".join(
        (EXAMPLES / name).read_text() for name in ("prometheus-alerts.yml", "grafana-dashboard.json")
    )
    assert set(re.findall(r"hf_job_\w+", used)) == set(re.findall(r"# TYPE (\w+)", metrics))


def test_a_hang_shows_on_the_live_page_and_fires_the_rule_in_prometheus(jobs, browser):
    pytest.importorskip("prometheus_client")
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not installed")
    job = jobs.run(HANGING, "--on-incident", "cat > told", ranks=1)
    job.expect("ready")
    assert wait_until((jobs.folder / "logs/events.jsonl").exists)
    url, address = serve(jobs, "logs"), f"127.0.0.1:{free_port()}"
    config = (EXAMPLES / "prometheus.yml").read_text().replace("127.0.0.1:9477", url.split("/")[2])
    (jobs.folder / "prometheus.yml").write_text(config)
    shutil.copy(EXAMPLES / "prometheus-alerts.yml", jobs.folder)
    jobs.command(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    )

    def query(expression):
        status, body = get(f"http://{address}/api/v1/query?query={quote(expression)}")
        return json.loads(body)["data"]["result"] if status == 200 else []

    pages = [visit(browser, url, width) for width in (1280, 375)]
    assert wait_until(lambda: query("hf_job_loss == 0.05"))
    assert not query("ALERTS")
    (jobs.folder / "hang").touch()
    firing = wait_until(lambda: query('ALERTS{alertstate="firing"}'))
    assert [each["metric"]["alertname"] for each in firing] == ["JobHanging"]
    assert query("hf_job_seconds_since_step > 10")
    for page in pages:
        assert page.wait_for_selector("text=The job is hanging at rank 0").bounding_box()["y"] < 200
        assert re.match(r"Made \w+ \d+ \d\d:\d\d:\d\d", page.inner_text("#made"))
    told = jobs.folder / "told"
    assert wait_until(lambda: told.exists() and '"kind": "stall"' in told.read_text())
    job.process.send_signal(signal.SIGTERM)
    job.wait(128 + signal.SIGTERM)
    for page in pages:
        page.wait_for_selector("#incidents-1 h3:has-text('hang: rank 0')")
        assert "stuck_in_the_loader" in page.inner_text("#incidents-1")
