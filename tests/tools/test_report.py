"""The report, in headless Chromium with no network."""

import dataclasses
import shutil
import time

import pytest
from playwright.sync_api import sync_playwright

from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import INTERPRETER_DEVICE, ModelName, Routing, StepCount, Traffic
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK, decision, measurement

HOSTILE = "<script>alert(1)</script><b>&amp;</b><!--"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def opened(browser, run, tmp_path):
    """Fails the test if the page logs an error, opens a dialog or asks for anything."""
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url != path.as_uri() and problems.append(asked.url))

    def opened(*files, records=None):
        assert not run("report", *files, "-o", path, records=records).error
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert problems == []


def on(device):
    return dataclasses.replace(ENVIRONMENT, device=device)


def drawn(page, plot):
    """The traces' values, after a check that each is in the picture."""
    values = page.evaluate(f"document.getElementById('{plot}').data.map((trace) => trace.y)")
    assert page.locator(f"#{plot} svg .trace:has(path[d])").count() == len(values)
    return values


def cells(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def a_served_layer(environment):
    now, counts = time.time(), (StepCount(4, 4, 300), StepCount(60, 64, 100))
    return [
        decision(4, environment=environment, stock_ms=1.0, winner_ms=0.5, active_experts=5),
        decision(64, environment=environment, stock_ms=2.0, winner_ms=2.0, winner=STOCK),
        Traffic(MIXTRAL, "default", "writer", 1, counts, now),
        Routing(MIXTRAL, "default", "writer", 1, 5, (10, 40, 50, 80, 30, *[10] * 7), now),
        ModelName(MIXTRAL, HOSTILE, now),
    ]


def test_a_cache_shows_latency_roofline_traffic_load_gain_and_winners(opened):
    page = opened(records=a_served_layer(ENVIRONMENT))
    stock, tuned, roofline = drawn(page, "race")
    assert (stock, tuned) == ([1, 2], [0.5, 2])
    assert roofline[0] == pytest.approx(5 * 3 * 4096 * 14336 * 2 / 3.35e9), "five experts' bytes"
    assert drawn(page, "traffic")[0] == pytest.approx([0, 0, 0.75, 0, 0, 0, 0.25])
    assert drawn(page, "load") == [pytest.approx([3, *[1] * 7])]
    small, large = 300 * step_cost(MIXTRAL, 4), 100 * step_cost(MIXTRAL, 64)
    assert page.inner_text("#gain") == f"{(small + large) / (small / 2 + large):.2f}x"
    assert [row[3:5] for row in cells(page, "winners")] == [
        ["2.00x", "16x128x128 g1 w4 s4"],
        ["1.00x", "stock"],
    ]
    assert HOSTILE in page.inner_text("#layer") and page.is_hidden("#emulated")


def test_an_interpreters_timings_show_no_gain(opened):
    page = opened(records=a_served_layer(on(INTERPRETER_DEVICE)))
    assert page.is_visible("#emulated") and len(drawn(page, "race")) == 2
    assert "2.00x" not in page.inner_text("body") and page.inner_text("#gain") == "n/a"


def test_tables_are_compared_and_filtered_and_names_stay_text(opened, tmp_path):
    fp8, other = (
        dataclasses.replace(MIXTRAL, **change) for change in ({"quantization": "fp8"}, {"topk": 1})
    )
    curves = [(MIXTRAL, "power_law_1.2", 1), (MIXTRAL, "power_law_1.01", 2)]
    curves += [(fp8, "power_law_1.2", 3), (other, "power_law_1.2", 4)]
    for name, device, factor, count in (("a", "<script>", 1, 4), ("<i>", HOSTILE, 3, 3)):
        rows = latency_rows(
            measurement(t, environment=on(device), shape=s, distribution=d, latency_ms=ms * factor)
            for s, d, ms in curves[:count]
            for t in (1, 8)
        )
        (tmp_path / name).write_bytes(csv_bytes(LatencyTable(rows)))
    page = opened(tmp_path / "a", tmp_path / "<i>")
    names = ["VLLM 0.35.0 on <script>", f"VLLM 0.35.0 on {HOSTILE}"]
    assert page.locator("#latency .legendtext").all_text_contents() == names
    assert [(row[0], row[-1]) for row in cells(page, "sources")] == [
        (names[0], "1.00x"),
        (names[1], "3.00x"),
    ]
    assert "a, <i>." in page.inner_text("header")
    assert drawn(page, "latency") == [[2, 2], [6, 6]] and drawn(page, "ratio")[1] == [3, 3]
    page.select_option("#distribution", "power_law_1.2")
    assert drawn(page, "latency") == [[1, 1], [3, 3]]
    page.select_option("#dtype", "fp8")
    assert drawn(page, "latency") == [[3, 3], [9, 9]]
    page.select_option("#shape", index=0)
    assert drawn(page, "latency") == [[4, 4]] and names[1] in page.inner_text("#absent")
