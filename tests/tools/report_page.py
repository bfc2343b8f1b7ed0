"""Opens a report in headless Chromium with no network, and reads what the page shows."""

import contextlib
import csv
import dataclasses
import math
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

import moe_autotune
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import LatencyRow
from moe_autotune.store.cache import Cache
from tests.samples import ENVIRONMENT

HOSTILE = "<script>alert(1)</script><b>&amp;</b>%{y}<!--"
_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_CELLS = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"


def on(device, **changes):
    return dataclasses.replace(ENVIRONMENT, device=device, **changes)


def rows(device, points, **changes):
    """Latency rows of Mixtral's layer. `points` has the milliseconds by token count."""
    sizes = 4096, 14336, 2, 8, 1, 1
    row = LatencyRow("VLLM", "1", device, "moe", "kernel", "float16", 1, *sizes, "balanced", 1)
    return [row._replace(num_tokens=t, latency=ms, **changes) for t, ms in points.items()]


def write_table(path, latency_rows):
    path.write_bytes(csv_bytes(LatencyTable(latency_rows)))
    return path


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
def opened(browser, *files, width=1280, has_touch=False):
    """Fails if the page logs an error, opens a dialog or asks for anything but a local file."""
    path, problems = files[0].with_name("report.html"), []
    moe_autotune.report(files, path)
    path.with_name("elsewhere.html").write_text('<link rel="icon" href="data:,">Elsewhere')
    ours = path.as_uri(), path.with_name("elsewhere.html").as_uri()
    page = browser.new_page(
        offline=True, viewport={"width": width, "height": 900}, has_touch=has_touch
    )
    page.set_default_timeout(120_000)  # A busy machine takes long to load 5 MB.
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url.startswith(ours) or problems.append(asked.url))
    page.goto(ours[0])
    yield Report(page, *ours)
    page.close()
    assert problems == [], problems


class Report:
    """A report in the browser. Loading one is slow, so the tests of a file share it."""

    def __init__(self, page, address, elsewhere):
        self.page, self.address, self.elsewhere = page, address, elsewhere

    def settle(self):
        self.page.evaluate(_PAINTED)
        return self

    def show(self, view, **selection):
        return self.follow(f"#{urlencode({'view': view, **selection})}")

    def follow(self, link):
        """Opens the link's part from the "#" on, whichever report it was copied from."""
        self.page.evaluate("(part) => { location.hash = part }", link.partition("#")[2])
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
        return self.saved_with_name(table)[1]

    def saved_with_name(self, table):
        """The name and the rows of the table's CSV file, saved with the keyboard."""
        with self.page.expect_download() as download:
            self.page.press(f"#{table} button.save", "Enter")
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return download.value.suggested_filename, list(csv.DictReader(file))

    def open_values(self, plot):
        if not self.page.is_visible(f"#{plot}-values table"):
            self.page.press(f"#{plot} summary", "Enter")
            self.page.wait_for_selector(f"#{plot}-values table")
        return f"{plot}-values"

    def point_at(self, tokens):
        """The place in the window that is just right of a token count in the latency plot."""
        self.page.locator("#latency-canvas").scroll_into_view_if_needed()
        area = self.page.locator("#latency .nsewdrag").bounding_box()
        axis = "document.getElementById('latency-canvas').layout.xaxis.range"
        low, high = self.page.evaluate(axis)
        x = area["x"] + area["width"] * (math.log10(tokens) - low) / (high - low)
        return x + 2, area["y"] + area["height"] / 2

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
