"""A long overview in a browser: its warnings and caveats, and the way to a layer and back."""

import time
from dataclasses import replace

import pytest

from moe_autotune.records import (
    INTERPRETER_DEVICE,
    INTERPRETER_NOTE,
    ModelName,
    StepCount,
    Traffic,
)
from tests.samples import ENVIRONMENT, MIXTRAL, curve, decision, measurement
from tests.tools.report_page import browser, on, opened, write_cache  # noqa: F401

NOW = time.time()
LONG = f"acme/{'a-very-long-name-' * 9}end"
OTHER_KERNEL = replace(ENVIRONMENT, kernel_hash="ff")
RACES = {
    "default-is-other": (OTHER_KERNEL, "triton", 1 / 0.85),
    "rival-is-other": (ENVIRONMENT, "flashinfer_cutlass", 0.5),
    "default-is-triton": (ENVIRONMENT, "flashinfer_cutlass", 2),
    "rival-is-triton": (OTHER_KERNEL, "triton", 0.5),
}
"""By model, the default's environment, the rival, and the rival's time over the default's."""


def records():
    for i, name in enumerate([*RACES, LONG, "demo", *(f"model-{n}" for n in range(54))]):
        shape = replace(MIXTRAL, hidden_size=128 * (i + 1))
        where = on(INTERPRETER_DEVICE) if name == "demo" else ENVIRONMENT
        yield ModelName(shape, name, NOW)
        yield decision(16, shape=shape, environment=where, at=NOW)
        yield measurement(16, shape=shape, environment=where, at=NOW)
        yield Traffic(shape, "default", "writer", 1, (StepCount(16, 16, 5),), NOW)
        if name in RACES:
            default, rival, ms = RACES[name]
            for each in (curve(shape=shape), curve(rival, ms, shape=shape)):
                yield replace(each, environment=default)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("fleet") / "cache", records())


@pytest.fixture(scope="module")
def report(browser, cache):  # noqa: F811
    with opened(browser, cache) as page:
        assert "says nothing about a GPU" in page.text("overview-emulated"), "on the first view"
        yield page


def test_the_overview_and_every_file_warn_of_the_interpreters_timings(report):
    warnings = {row["Model"]: row["Warning"] for row in report.show("overview").saved("overview")}
    assert {model: text for model, text in warnings.items() if text} == {"demo": INTERPRETER_NOTE}
    (row,) = report.show("overview", find="demo").cells("overview")
    assert row[3:5] == ["n/a\ninterpreter", "100%\ninterpreter"]
    assert not report.show("overview", find="model-").text("overview-emulated")
    for table in ("ranges", report.show("layer", model="demo").open_values("race")):
        assert report.saved(table)[0]["Warning"] == INTERPRETER_NOTE
    report.show("compare", model="8 experts, top-2, hidden 768, intermediate 14336")
    for table in ("sources", report.open_values("latency")):
        assert INTERPRETER_NOTE in report.saved(table)[0]["Warning"]


def test_a_backend_that_loses_is_called_slower_on_the_page_and_by_show(report, cache, run):
    rival = report.show("layer", model="default-is-other").cells("standings")[1]
    assert (rival[1], rival[3]) == ("0.85x", "ruled out: it is slower than the default")
    (line,) = [line for line in run("show", cache).out.splitlines() if "0.85x" in line]
    assert line.endswith("not chosen: it is slower than the default")


@pytest.mark.parametrize("model", [*RACES, "model-53"])
def test_a_gain_holds_only_on_triton_if_the_race_chose_another_kernel(report, model):
    caveat = "only on Triton" if model.endswith("other") else ""
    (row,) = report.show("overview", find=model).cells("overview")
    assert row[3] == f"1.50x\n{caveat}".strip()
    assert report.saved("overview")[0]["Gain holds"] == caveat
    notice = report.show("layer", model=model).text("gain-caveat")
    assert notice.partition(".")[0] == (caveat and f"These gains hold {caveat}")


def test_back_returns_to_the_same_place_and_focus_and_the_headings_stay_in_sight(report):
    page = report.show("overview", all="1").page
    link = page.locator("#overview a").nth(55)
    link.focus()
    place = "() => [scrollY, document.activeElement.textContent]"
    before = page.evaluate(place)
    assert before[0] > 1000 and page.locator("#overview th").first.bounding_box()["y"] == 0
    for _ in range(2):
        page.keyboard.press("Enter")
        page.wait_for_selector("#layer-view")
        assert report.settle().page.evaluate(place) == [0, "Stock against tuned"]
        page.evaluate("scrollTo(0, 200)")
        page.go_back()
        page.wait_for_selector("#overview-view")
        assert report.settle().page.evaluate(place) == before


def test_the_count_is_of_the_rows_that_match(report):
    assert report.show("overview").text("overview-count") == "Showing 50 of 60 rows."
    count = report.show("overview", find="model-").text("overview-count")
    assert count == "Showing 50 of 54 matching rows, out of 60 rows."


def test_showing_all_rows_takes_the_keyboard_to_the_first_new_one(report):
    report.show("overview").page.press("#show-all", "Enter")
    assert report.settle().page.locator("#overview tbody tr:nth-child(51) a:focus").count() == 1


def test_the_tabs_keep_the_chosen_model(report):
    def tab(view):
        report.page.click(f"#to-{view}")
        report.page.wait_for_selector(f"#{view}-view")
        return report.settle().filters()[0]

    report.show("layer", model="model-7")
    assert tab("compare").startswith("model-7 (") and not report.text("compare-filters-news")
    other = next(each for each in report.options("model") if each.startswith("model-9 ("))
    report.choose("model", other)
    assert (tab("layer"), tab("compare")) == ("model-9", other)


def test_a_reload_keeps_the_place(report):
    page = report.show("overview", sort="model").page
    page.evaluate("scrollTo(0, 800)")
    report.settle().page.reload()
    assert report.settle().page.evaluate("scrollY") == 800


def test_a_layers_files_say_which_model_layout_and_gpu_they_hold(report):
    name, (row,) = report.show("layer", model="model-1").saved_with_name("ranges")
    assert name.startswith("moe-ranges-model-1-bfloat16-TP1-EP1-NVIDIA-H100-80GB-HBM3-default-")
    assert (row["Model"], row["Layout"], row["GPU"]) == ("model-1", "TP1 EP1", ENVIRONMENT.device)
    assert len(report.show("layer", model=LONG).saved_with_name("ranges")[0]) < 130


@pytest.mark.parametrize("width", [390, 920])
def test_a_long_model_name_is_written_out_and_fits_the_window(report, width):
    assert report.show("overview").narrowed(width)[0] == width
    assert LONG in report.show("layer", model=LONG).text("layer-filters-chosen")
    assert report.narrowed(width)[0] == width
    report.show("compare", model="8 experts, top-2, hidden 640, intermediate 14336")
    assert LONG in report.text("compare-filters-chosen") and report.narrowed(width)[0] == width
