"""The report of latency tables in a browser: its filters, links, tooltip and rooflines."""

import pytest

from tests.tools.report_page import HOSTILE, browser, opened, rows, write_table  # noqa: F401

MIXTRAL = "Mixtral-8x7B (8 experts, top-2, hidden 4096, intermediate 14336)"
UNKNOWN = "4 experts, top-1, hidden 4096, intermediate 14336"
A, B = "VLLM 1 on NVIDIA L40S", f"VLLM 1 on {HOSTILE}"
USUAL = [MIXTRAL, "TP1 EP1", "float16", "balanced"]
EXPERT_MS = 3 * 4096 * 14336 * 2 / 864e6
"""The time in which an L40S reads one of Mixtral's experts."""
OF_A, OF_B = {1: 1.0, 64: 4.0, 80: 5.0, 1024: 6.0}, {1: 3.0, 64: 12.0, 96: 18.0}


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("tables")
    a = rows("NVIDIA L40S", OF_A) + rows("NVIDIA L40S", {1: 7}, moe_dtype="fp8")
    a += rows("NVIDIA L40S", {1: 9, 2: 9}, num_experts=4, topk=1, distribution="power_law_1.2")
    a += rows("NVIDIA L40S", {1: 0.011, 4: 0.05, 8: 0.2, 4096: 0.01}, moe_tp_size=32)
    b = rows(HOSTILE, OF_B) + rows(HOSTILE, {2: 8}, moe_dtype="fp8")
    with opened(browser, write_table(folder / "a", a), write_table(folder / "<i>", b)) as page:
        yield page


def test_a_known_shape_has_its_models_name_and_the_numbers_are_the_tables(report):
    assert report.show("compare").options("model") == [MIXTRAL, UNKNOWN]
    assert report.filters() == USUAL and "from a, <i>." in report.page.inner_text("header")
    latency = report.drawn("latency")
    assert (latency[A], latency[B]) == (OF_A, OF_B)
    assert latency["Roofline of NVIDIA L40S"][1] == pytest.approx(2 * EXPERT_MS, rel=1e-4)
    assert report.drawn("ratio")[B] == {1: 3, 64: 3}
    assert report.cells("sources")[1][2:] == ["3.00x", "n/a", "3", "3.000", "18.00"]
    assert f"No roofline is known for {HOSTILE}" in report.text("roofline-note")


def hover(report, tokens):
    """Points just right of a token count, and returns the tooltip's rows for the two sources."""
    page = report.page
    page.mouse.move(*report.point_at(tokens))
    page.wait_for_selector(f"#latency-tip strong:text-is('Tokens in a step: {tokens}')")
    lines = page.locator("#latency-tip li")
    return [lines.filter(has_text=name).locator("b").inner_text() for name in (A, B)]


def test_the_tooltip_never_shows_a_neighbouring_token_counts_latency(report):
    report.show("compare")
    assert hover(report, 64) == ["4.000", "12.00"]
    assert hover(report, 80) == ["5.000", "no value"]
    assert hover(report, 96) == ["no value", "18.00"]
    assert HOSTILE in report.text("latency-tip")


@pytest.mark.parametrize("tokens", [1, 64, 96])
def test_the_tooltip_lies_beside_its_points_with_the_highest_value_first(report, tokens):
    hover(report.show("compare"), tokens)
    x, tip = report.point_at(tokens)[0], report.page.locator("#latency-tip").bounding_box()
    assert not tip["x"] - 8 < x < tip["x"] + tip["width"] + 8
    assert tip["x"] >= 0 and tip["x"] + tip["width"] <= 1280
    texts = report.page.locator("#latency-tip b").all_inner_texts()
    values = [float(text.replace("no value", "0")) for text in texts]
    assert values == sorted(values, reverse=True)


def test_a_choice_that_changes_other_filters_says_which(report):
    report.show("compare").choose("dtype", "fp8")
    assert report.text("compare-filters-news") == ""
    report.choose("model", UNKNOWN)
    assert report.filters() == [UNKNOWN, "TP1 EP1", "float16", "power_law_1.2"]
    assert report.text("compare-filters-news").endswith(
        "Weights changed from “fp8” to “float16”. "
        "Routing changed from “balanced” to “power_law_1.2”."
    )
    assert report.page.locator("label.changed").count() == 2
    report.choose("layout", "TP32 EP1")
    assert report.filters()[:2] == [UNKNOWN, "TP32 EP1"] and not report.text("comparison")
    report.page.get_by_role("button", name="Change the model").click()
    assert report.filters() == [MIXTRAL, "TP32 EP1", "float16", "balanced"]
    assert f"Model changed from “{UNKNOWN}”" in report.text("compare-filters-news")


def test_weights_that_only_another_model_has_leave_the_model_as_it_is(report):
    before = report.show("compare", model=UNKNOWN).filters()
    report.choose("dtype", "fp8")
    assert report.text("compare-filters-news").startswith("This model has no rows for “fp8”.")
    report.choose("dtype", "float16")
    assert report.filters() == before


def test_a_link_to_what_the_report_lacks_says_so(report):
    assert report.show("no such view", dtype="int3").filters() == USUAL
    assert "Weights changed from “int3” to “float16”" in report.text("compare-filters-news")


def test_where_there_is_no_ratio_there_is_no_plot_and_a_reason(report):
    report.show("compare", model=UNKNOWN)
    assert report.page.is_hidden("#ratio-canvas") and B in report.text("absent")
    assert f"only {A} has rows" in report.text("ratio-why")
    assert "no other source has a token count" in report.show("compare", dtype="fp8").text("ratio")
    assert report.page.is_hidden("#ratio-canvas")
    assert report.show("compare").page.is_visible("#ratio-canvas") and not report.text("ratio-why")


def test_reload_back_and_forward_restore_the_filters_and_the_plots_together(report):
    def shown():
        return report.settle().filters(), report.drawn("latency")[A]

    page = report.show("compare").page
    report.choose("dtype", "fp8")
    fp8 = ([MIXTRAL, "TP1 EP1", "fp8", "balanced"], {1: 7})
    page.goto(report.elsewhere)
    page.go_back()
    assert shown() == fp8
    page.go_back()
    assert shown() == (USUAL, OF_A)
    page.go_forward()
    assert shown() == fp8
    page.reload()
    assert shown() == fp8


def test_the_baseline_and_the_hidden_sources_are_in_the_link(report):
    page = report.show("compare").page
    page.press("#baseline-1", "Space")
    assert report.settle().drawn("ratio")[A] == pytest.approx({1: 1 / 3, 64: 1 / 3})
    page.press("#show-0", "Space")
    link = page.url
    report.show("compare")
    page.goto(link)
    assert list(report.settle().drawn("latency")) == [B] and page.is_checked("#baseline-1")


def test_a_point_below_the_roofline_stays_as_measured_and_is_ringed(report):
    latency = report.show("compare", layout="TP32 EP1").drawn("latency")
    assert latency["Below the roofline"] == {1: 0.011, 4: 0.05, 4096: 0.01}
    assert latency[A] == latency["Below the roofline"] | {8: 0.2}
    assert "A ringed point" in report.text("roofline-note")
    assert "ringed" not in report.show("compare").text("roofline-note")


def test_a_point_below_the_roofline_is_marked_in_the_tables_and_their_files(report):
    values = report.show("compare", layout="TP32 EP1").open_values("latency")
    notes = ["below the roofline", "below the roofline", "", "below the roofline"]
    assert [row[1].partition("\n")[2] for row in report.cells(values)] == notes
    assert [row[f"{A} (note)"] for row in report.saved(values)] == notes
    assert report.cells("sources")[0][3].endswith("3 points below it")
    assert report.saved("sources")[0]["Points below the roofline"] == "3"
    report.page.press("#latency summary", "Enter")


@pytest.mark.parametrize(("plot", "unit"), [("latency", "ms"), ("ratio", "time over baseline")])
def test_every_plotted_value_is_in_a_table_that_the_keyboard_reaches(report, plot, unit):
    series, page = report.show("compare").drawn(plot), report.page
    page.press(f"#{plot} summary", "Enter")
    page.wait_for_selector(f"#{plot}-values table")
    page.keyboard.press("Tab")
    assert page.locator(f"#{plot}-values .scroller:focus").count() == 1
    saved = report.saved(f"{plot}-values")
    for name, points in series.items():
        cells = {int(row["Tokens in a step"]): row[f"{name} ({unit})"] for row in saved}
        assert {tokens: float(cell) for tokens, cell in cells.items() if cell} == points
    assert len({trace["marker"]["symbol"] for trace in report.traces(plot)}) == len(series)


@pytest.mark.parametrize("width", [390, 640])
def test_a_window_that_is_narrowed_holds_the_page_and_its_plots(report, width):
    page_width, plots = report.show("compare").narrowed(width)
    assert page_width == width and len(plots) == 2
    assert all(0.8 * width < plot < width for plot in plots)
