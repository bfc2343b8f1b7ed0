"""Opens a report in headless Chromium with no network, and reads what the page shows."""

import contextlib
import csv
import dataclasses
import shutil

import pytest
from playwright.sync_api import sync_playwright

import moe_autotune
from moe_autotune.store.cache import Cache
from tests.samples import ENVIRONMENT

HOSTILE = "<script>alert(1)</script><b>&amp;</b>%{y}<!--"
_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_CELLS = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"


def on(device, **changes):
    return dataclasses.replace(ENVIRONMENT, device=device, **changes)


def write_cache(path, records):
    path.write_bytes(Cache(records).to_bytes())
    return path


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@contextlib.contextmanager
def opened(browser, *files):
    """Fails if the page logs an error, opens a dialog or asks for anything but a local file."""
    path, problems = files[0].with_name("report.html"), []
    moe_autotune.report(files, path)
    path.with_name("elsewhere.html").write_text('<link rel="icon" href="data:,">Elsewhere')
    ours = path.as_uri(), path.with_name("elsewhere.html").as_uri()
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.set_default_timeout(120_000)  # A busy machine takes long to load 5 MB.
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url.startswith(ours) or problems.append(asked.url))
    page.goto(ours[0])
    yield Report(page, *ours)
    page.close()
    assert problems == []


class Report:
    """A report in the browser. Loading one is slow, so the tests of a file share it."""

    def __init__(self, page, address, elsewhere):
        self.page, self.address, self.elsewhere = page, address, elsewhere

    def settle(self):
        self.page.evaluate(_PAINTED)
        return self

    def show(self, view, **selection):
        values = {"view": view, **selection}
        self.page.evaluate("(values) => { location.hash = new URLSearchParams(values) }", values)
        self.page.wait_for_function("() => location.hash === drawnAddress")
        return self.settle()

    def choose(self, name, value):
        self.page.select_option(f"select[id$=-filters-{name}]:visible", value)
        self.settle()

    def filters(self):
        lists = self.page.locator("[id$=-filters] select:visible")
        return lists.evaluate_all("(lists) => lists.map((list) => list.value)")

    def options(self, name):
        options = self.page.locator(f"select[id$=-filters-{name}]:visible option")
        return options.evaluate_all("(options) => options.map((option) => option.value)")

    def text(self, name):
        """The text of the element with this id, or "" if the reader cannot see it."""
        return self.page.inner_text(f"#{name}") if self.page.is_visible(f"#{name}") else ""

    def cells(self, table):
        return self.page.locator(f"#{table} tbody tr").evaluate_all(_CELLS)

    def saved(self, table):
        """The table's CSV file, saved with the keyboard."""
        with self.page.expect_download() as download:
            self.page.press(f"#{table} button.save", "Enter")
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def drawn(self, plot):
        """Each series' points, by its name in the legend, after a check that all are drawn."""
        names = self.page.locator(f"#{plot}-legend li").evaluate_all(
            "(items) => items.map((item) => item.lastChild.data)"
        )
        traces = self.traces(plot)
        if traces:
            assert self.page.locator(f"#{plot} svg .trace:has(path[d])").count() == len(traces) + 1
        points = (dict(zip(trace["x"], trace["y"], strict=True)) for trace in traces)
        return dict(zip(names, points, strict=True))

    def traces(self, plot):
        """Plotly's traces, without the last, which only takes the pointer."""
        return self.page.evaluate(f"document.getElementById('{plot}-canvas').data ?? []")[:-1]

    def narrowed(self, width):
        """Narrows the window, and returns the widths of the page and of its plots."""
        self.page.set_viewport_size({"width": width, "height": 900})
        self.settle().settle()
        widths = self.page.evaluate(
            """() => ({
              page: document.documentElement.scrollWidth,
              plots: [...document.querySelectorAll(".canvas")]
                .filter((canvas) => canvas.offsetParent)
                .map((canvas) => canvas.querySelector("svg").getBoundingClientRect().width),
            })"""
        )
        self.page.set_viewport_size({"width": 1280, "height": 900})
        self.settle()
        return widths["page"], widths["plots"]
