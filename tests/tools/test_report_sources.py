"""Many sources in a browser: their baseline, colours, files and filters, by key and by touch."""

import pytest

from tests.tools.report_page import HOSTILE, browser, opened, rows, write_table  # noqa: F401

MIXTRAL = "Mixtral-8x7B (8 experts, top-2, hidden 4096, intermediate 14336)"
DEEPSEEK = "DeepSeek-V3 / DeepSeek-R1 (256 experts, top-8, hidden 7168, intermediate 2048)"
DEEPSEEK_SIZES = {"num_experts": 256, "topk": 8, "hidden_size": 7168, "inter_size": 2048}


def source(number):
    return f"VLLM 1 on GPU {number}"


def table():
    for n in range(10):
        yield from rows(f"GPU {n}", dict.fromkeys(range(1, 81), n + 1))
    for n in (2, 3, 9):
        yield from rows(f"GPU {n}", {1: n}, moe_tp_size=2)
    yield from rows("GPU 3", {1: 30}, moe_tp_size=2, kernel_source="second")
    for n in (1, 9):
        yield from rows(f"GPU {n}", {1: n}, moe_dtype="fp8", kernel_source="fp8 kernel")
    for dtype in ("fp8_block", "nvfp4"):
        yield from rows("GPU 1", {1: 5}, moe_dtype=dtype, moe_tp_size=8, **DEEPSEEK_SIZES)
    yield from rows(f"../{HOSTILE}", {1: 5}, moe_tp_size=4, **DEEPSEEK_SIZES)
    yield from rows("NVIDIA L40S", {1: 0.01}, op_name="moe_dispatch")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("sources") / "table.csv", list(table()))


@pytest.fixture(scope="module")
def report(browser, file):  # noqa: F811
    with opened(browser, file) as page:
        yield page


def baseline(report):
    label = report.page.get_attribute("[name=baseline]:checked", "aria-label")
    return label.removeprefix("Baseline: "), report.text("baseline-news")


def test_the_baseline_stays_when_its_name_changes_and_when_it_is_hidden(report):
    report.show("compare").page.click("#baseline-3")
    report.choose("layout", "TP2 EP1")
    assert baseline(report) == (f"{source(3)}, kernel", "")
    report.page.click("#show-1")
    assert baseline(report) == (f"{source(3)}, kernel", "")
    assert report.settle().drawn("ratio")[source(9)] == {1: 3}
    report.choose("layout", "TP1 EP1")
    assert baseline(report) == (source(3), "") and source(3) not in report.drawn("latency")


def test_a_baseline_without_rows_is_replaced_with_a_notice_and_comes_back(report):
    report.show("compare").choose("dtype", "fp8")
    notice = f"The baseline “{source(0)}” has no rows here, so the ratios are to “{source(1)}”."
    assert baseline(report) == (source(1), notice)
    report.choose("dtype", "float16")
    assert baseline(report) == (source(0), "")
    report.choose("dtype", "fp8")
    report.page.click("#baseline-0")
    assert baseline(report) == (source(1), "")


def test_the_last_source_does_not_silently_take_the_place_of_the_baseline(report):
    report.show("compare", model=DEEPSEEK, dtype="nvfp4").page.click("#baseline-0")
    report.choose("dtype", "float16")
    assert report.text("baseline-news").startswith(f"The baseline “{source(1)}” has no rows here")
    assert report.cells("sources")[0][2] == "n/a"


def test_a_baseline_whose_kernel_has_another_name_is_no_news(report):
    report.show("compare").page.click("#baseline-9")
    report.choose("dtype", "fp8")
    assert baseline(report) == (source(9), "")


def test_a_link_may_give_the_baseline_and_a_hidden_source_by_name(report):
    report.show("compare", baseline=source(4), hide=source(5))
    assert baseline(report) == (source(4), "") and source(5) not in report.drawn("latency")


def test_a_source_keeps_its_look_among_more_than_eight(report):
    def looks(**selection):
        names = report.show("compare", model=MIXTRAL, **selection).drawn("latency")
        marks = [(t["line"]["color"], t["marker"]["symbol"]) for t in report.traces("latency")]
        return dict(zip(names, marks, strict=True))

    all_ten, split, fp8 = looks(), looks(layout="TP2 EP1"), looks(dtype="fp8")
    assert len(set(all_ten.values())) == 10
    assert all_ten[source(9)] == split[source(9)] == fp8[source(9)]
    assert all_ten[source(3)] == split[f"{source(3)}, kernel"]
    assert len({colour for colour, _ in split.values()}) == len(split) == 4


def test_fp8_keeps_a_model_that_has_only_fp8_block_and_points_to_that(report):
    report.show("compare").choose("model", DEEPSEEK)
    report.choose("dtype", "fp8")
    assert report.filters()[1] == DEEPSEEK and not report.text("comparison")
    assert "but it has some for “fp8_block”" in report.text("compare-filters-news")
    report.page.get_by_role("button", name="Show fp8_block").click()
    assert report.settle().filters()[1:4] == [DEEPSEEK, "TP8 EP1", "fp8_block"]
    assert report.drawn("latency") == {source(1): {1: 5}}
    report.show("compare", dtype="fp8").choose("model", DEEPSEEK)
    assert "Weights changed from “fp8” to “fp8_block”" in report.text("compare-filters-news")


@pytest.mark.parametrize("name", ["layout", "dtype"])
def test_the_arrow_keys_reach_each_value_in_turn_and_keep_the_model(report, name):
    options = report.show("compare", model=DEEPSEEK).options(name)
    report.choose(name, options[0])
    seen, selector = [], f"#compare-filters-{name}"
    for key in ["ArrowDown"] * 3 + ["ArrowUp"] * 3:
        report.page.press(selector, key)
        seen.append(report.settle().page.input_value(selector))
        assert report.filters()[1] == DEEPSEEK
    assert seen == options[1:] + options[2::-1] and report.options(name) == options


def test_two_selections_are_saved_under_two_names_with_their_model_layout_gpu_and_unit(report):
    values = report.show("compare", dtype="fp8").open_values("latency")
    name, (row,) = report.saved_with_name(values)
    assert name.startswith("moe-latency-values-Mixtral-8x7B-TP1-EP1-fp8-balanced-2-GPUs-")
    assert (row["Model"], row["Layout"], row["GPU"]) == (MIXTRAL, "TP1 EP1", "GPU 1; GPU 9")
    assert row[f"{source(9)} (ms)"] == "9"
    assert [each["GPU"] for each in report.saved("sources")] == ["GPU 1", "GPU 9"]
    name, (row,) = report.show("compare", layout="TP4 EP1").saved_with_name(values)
    assert name.startswith("moe-latency-values-DeepSeek-V3-DeepSeek-R1-TP4-EP1-float16-balanced-")
    assert row["GPU"] == f"../{HOSTILE}" and "-balanced-script-alert-1-script-" in name


def test_a_table_of_values_keeps_its_headings_and_its_token_counts_in_sight(report):
    values = report.show("compare").open_values("latency")
    scroller = report.page.locator(f"#{values} .scroller")
    assert min(scroller.evaluate("(e) => (e.scrollTo(1e4, 1e4), [e.scrollTop, e.scrollLeft])")) > 0
    frame = scroller.bounding_box()
    assert scroller.locator("th").last.bounding_box()["y"] == pytest.approx(frame["y"], abs=1)
    last_count = scroller.locator("td:first-child").last.bounding_box()
    assert last_count["x"] == pytest.approx(frame["x"], abs=1) and frame["height"] < 900


def test_rows_of_another_operation_are_never_compared_with_whole_layers(report):
    assert report.show("compare").filters()[0] == "moe" and len(report.cells("sources")) == 10
    assert not report.text("other-operation")
    report.choose("operation", "moe_dispatch")
    assert report.drawn("latency") == {"VLLM 1 on NVIDIA L40S": {1: 0.01}}, "and no roofline"
    assert "not the whole layer" in report.text("other-operation")


def test_a_tap_shows_the_tooltip(browser, file):  # noqa: F811
    with opened(browser, file, width=390, has_touch=True) as phone:
        for tokens in (2, 4):
            phone.settle().page.touchscreen.tap(*phone.point_at(tokens))
            phone.page.wait_for_timeout(500)  # A tooltip that only flashes up is of no use.
            assert phone.text("latency-tip").startswith(f"Tokens in a step: {tokens}\n")
            phone.page.wait_for_function(
                "() => byId('latency-tip').getBoundingClientRect().bottom <= innerHeight + 1"
            )
        phone.page.tap("h2")
        assert phone.settle().text("latency-tip") == ""


def test_many_files_of_one_name_leave_a_phones_first_screen_to_the_filters(browser, tmp_path):  # noqa: F811
    files = [tmp_path / f"systems/data/gpu_{n}/moe/vllm/moe_perf.csv" for n in range(12)]
    for n, file in enumerate(files):
        file.parent.mkdir(parents=True)
        write_table(file, rows(f"GPU {n}", {1: 1}))
    with opened(browser, *files, width=390) as phone:
        assert phone.page.locator("header").bounding_box()["height"] < 200
        phone.page.press("#files summary", "Enter")
        assert "\ngpu_0/moe/vllm/moe_perf.csv, gpu_1/" in phone.text("files")
        assert str(tmp_path) not in phone.page.inner_text("body")
