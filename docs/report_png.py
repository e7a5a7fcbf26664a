"""Retakes report.png. It needs Playwright, and Chromium on the PATH."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

SEARCH = (
    "search --model llama-3.1-70b --global-batch 2048 --seq-len 8192 --tokens 2T --deadline-days 30 "
    "--device h100,b200,a100 --price-per-device-hour 2.5,5,1.2"
)

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    report = Path(folder, "plan.html")
    subprocess.run([sys.executable, "-m", "hf_autosettings", *SEARCH.split(), "--report", report], check=True)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
    page = browser.new_page(viewport={"width": 1360, "height": 1440})
    page.goto(report.as_uri())
    page.wait_for_selector("main[aria-busy=false]")
    page.screenshot(path=Path(__file__).with_name("report.png"))
