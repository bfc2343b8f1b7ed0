"""The report of a cache in a browser: the overview, and the details of a layer."""

import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import (
    DAY_S,
    INTERPRETER_DEVICE,
    BackendCurve,
    Ban,
    LayerShape,
    ModelName,
    Routing,
    StepCount,
    Traffic,
)
from moe_autotune.store.codec import short_id
from tests.samples import (
    ENVIRONMENT,
    KERNELS,
    MIXTRAL,
    STOCK,
    WINNER,
    candidate,
    decision,
    measurement,
)
from tests.tools.report_page import HOSTILE, browser, on, opened, write_cache  # noqa: F401

NOW = time.time()
QWEN, OLD = LayerShape(128, 8, 2048, 768, "bfloat16"), LayerShape(16, 2, 512, 256, "bfloat16")
H100 = "vLLM 0.35.0 on NVIDIA H100 80GB HBM3"
SERVED = {"model": "acme/chat", "environment": f"{H100}, Triton 3.8.0", "workload": "default"}
STEPS = {4: 300, 5: 100, 12: 50, 64: 40, 1000: 10}
COSTS = {tokens: steps * step_cost(MIXTRAL, tokens) for tokens, steps in STEPS.items()}
ON_WINNER = (COSTS[4] + COSTS[5]) / sum(COSTS.values())
GAIN = 1 / (1 - ON_WINNER / 2)


def day(days_ago):
    return f"{datetime.fromtimestamp(NOW - days_ago * DAY_S, UTC):%Y-%m-%d}"


def traffic(shape, steps, days_ago=0, workload="default"):
    counts = tuple(StepCount(tokens, tokens, count) for tokens, count in steps.items())
    return Traffic(shape, workload, "writer", days_ago, counts, NOW - days_ago * DAY_S)


def backend(name, *ms, **others):
    nanoseconds = tuple(int(each * 1e6) for each in ms)
    # The default backend has another kernel than the layer group that was tuned.
    curve = BackendCurve(replace(ENVIRONMENT, kernel_hash="ff"), MIXTRAL, "c", "", name, NOW)
    memory_kib = (1024 * others.get("memory_mib", 0),) * 2
    others |= {"memory_tokens": (1, 16384), "memory_kib": memory_kib, "own_kernels": True}
    return replace(curve, tokens=(1, 1024) if ms else (), nanoseconds=nanoseconds, **others)


def records():
    raced, banned = NOW - 3 * DAY_S, candidate(n=32)
    for where in (ENVIRONMENT, on(INTERPRETER_DEVICE)):
        yield decision(4, environment=where, stock_ms=1, winner_ms=0.5, active_experts=5, at=raced)
        yield decision(64, environment=where, stock_ms=2, winner_ms=2, winner=STOCK, at=raced)
        yield measurement(4, environment=where, at=raced)
    newer = replace(ENVIRONMENT, triton_version="3.9.0")
    yield decision(64, environment=newer, stock_ms=2.2, winner_ms=2, at=NOW - DAY_S)
    yield measurement(4, environment=newer, latency_ms=2.5, at=NOW - DAY_S)
    yield from (traffic(MIXTRAL, STEPS), traffic(MIXTRAL, STEPS, 2), traffic(MIXTRAL, {9: 9}, 30))
    yield Routing(MIXTRAL, "default", "writer", 1, 5, (10, 40, 50, 80, 30, *[10] * 7), NOW)
    yield ModelName(MIXTRAL, "acme/chat", NOW)
    yield backend("auto", 1, 4, memory_mib=64, kernel=KERNELS["auto"])
    yield backend("triton", 0.8, 3.2, kernel=KERNELS["triton"])
    yield backend("fast", 0.5, 2, backend_shape=replace(MIXTRAL, quantization="fp8"))
    yield backend(HOSTILE, problem="it crashed")

    yield decision(16, shape=QWEN, stock_ms=3, at=NOW)
    yield traffic(QWEN, {16: 5}, workload="decode")
    yield decision(512, shape=QWEN, winner=banned, at=NOW)
    yield measurement(512, shape=QWEN, candidate=banned, at=NOW)
    yield measurement(16, shape=QWEN, at=NOW)
    yield Ban(ENVIRONMENT, QWEN, banned, NOW)

    yield decision(16, shape=OLD, at=NOW - 50 * DAY_S)
    yield from (traffic(OLD, {16: 5}, 40), traffic(OLD, {16: 5}, 29))
    yield Routing(OLD, "default", "writer", 1, 5, (10, 40, 50, 80, 30, *[10] * 7), NOW - 40 * DAY_S)
    yield ModelName(OLD, f"={HOSTILE}", NOW)


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):  # noqa: F811
    with opened(
        browser, write_cache(tmp_path_factory.mktemp("fleet") / "cache", records())
    ) as page:
        assert page.text("overview"), "the overview comes first"
        yield page


def test_the_overview_gives_gain_steps_backend_and_date_for_each_model_and_environment(report):
    rows = report.show("overview").cells("overview")
    layer = "\nbfloat16, TP1 EP1"
    assert len(rows) == 6
    assert [row[:3] for row in rows[:2]] == [
        [f"Shaped like Qwen3-30B-A3B{layer}", SERVED["environment"], "decode"],
        [f"acme/chat{layer}", SERVED["environment"], "default"],
    ]
    assert [row[3:] for row in rows[:2]] == [
        ["3.00x", "100%", "triton", day(0)],
        [f"{GAIN:.2f}x", "80.0%", "triton\nrace chose triton, 1.25x", day(3)],
    ]
    reasons = {row[3] for row in rows[3:]}
    assert reasons == {"n/a\ninterpreter", "n/a\ntraffic expired", "n/a\nno traffic"}


def test_the_overview_sorts_both_ways_finds_and_leads_to_the_details(report):
    page = report.show("overview").page
    falling = [row[3] for row in report.cells("overview")]
    page.press("#sort-gain", "Enter")
    rising = [row[3] for row in report.cells("overview")]
    assert rising[:3] == falling[2::-1] and all(gain.startswith("n/a") for gain in rising[3:])
    assert page.evaluate("document.activeElement.id") == "sort-gain"
    page.click("#sort-date")
    assert [row[-1] for row in report.cells("overview")] == [day(n) for n in (0, 0, 1, 3, 3, 50)]
    page.type("#find", "CHAT 3.9")
    assert [row[1] for row in report.cells("overview")] == [f"{H100}, Triton 3.9.0"]
    page.click("#overview a")
    page.wait_for_selector("#layer-view")
    assert report.filters() == [
        "acme/chat",
        "bfloat16, TP1 EP1",
        f"{H100}, Triton 3.9.0",
        "default",
    ]
    assert report.settle().drawn("race")["Stock"] == {64: 2.2}
    page.go_back()
    page.wait_for_selector("#overview-view")
    assert page.input_value("#find") == "CHAT 3.9" and len(report.cells("overview")) == 1


@pytest.mark.parametrize(
    ("find", "count"),
    [("Qwen/Qwen3-30B-A3B", 2), ("Qwen/Qwen3-30B-A3B-Base", 2), ("bf16", 6), ("fp16", 0)],
)
def test_the_search_knows_hub_ids_and_the_short_names_of_weights(report, find, count):
    assert len(report.show("overview", find=find).cells("overview")) == count


def test_traffic_stands_beside_the_config_that_serves_it_in_the_histograms_ranges(report):
    report.show("layer", **SERVED)
    ranges = {"3–5": (4, 5), "9–16": (12,), "46–90": (64,), "513–1,024": (1000,)}  # noqa: RUF001
    steps, costs = (
        {name: sum(each[t] for t in counts) / sum(each.values()) for name, counts in ranges.items()}
        for each in (STEPS, COSTS)
    )
    bars = report.drawn("traffic")
    assert bars["Share of steps"] == pytest.approx(steps, abs=1e-6)
    assert bars["Share of MoE time"] == pytest.approx(costs, abs=1e-6)
    rows = report.cells("ranges")
    assert [row[1:3] for row in rows] == [[f"{steps[r]:.1%}", f"{costs[r]:.1%}"] for r in ranges]
    assert [row[0].removesuffix("busiest") for row in rows] == list(ranges)
    assert [row[3:8] for row in rows[:3]] == [
        [f"16x128x128 g1 w4 s4id {short_id(WINNER)}", "4", "1.000", "0.5000", "2.00x"],
        ["stocknot raced", "n/a", "n/a", "n/a", "n/a"],
        ["stock", "64", "2.000", "2.000", "1.00x"],
    ]
    assert rows[0][0].endswith("busiest") and short_id(WINNER) in report.text("busiest")
    cards = [report.text(name) for name in ("gain", "best", "winner-steps", "winner-time")]
    assert cards == [f"{GAIN:.2f}x", "2.00x", "80.0%", f"{ON_WINNER:.1%}"]
    first = report.saved("ranges")[0]
    assert (first["From tokens"], first["To tokens"], first["Share of steps (fraction)"]) == (
        "3",
        "5",
        "0.8",
    )


def test_the_race_its_roofline_and_the_experts_load_are_plotted(report):
    race = report.show("layer", **SERVED).drawn("race")
    assert (race["Stock"], race["Tuned"]) == ({4: 1, 64: 2}, {4: 0.5, 64: 2})
    five_experts_ms = 5 * 3 * 4096 * 14336 * 2 / 3.35e9
    assert race["Roofline"][4] == pytest.approx(five_experts_ms, rel=1e-5)
    assert "below the roofline at 4 tokens" in report.text("race-below")
    assert list(report.drawn("load")["4 tokens, 5 active experts"].values()) == [3, *[1] * 7]


def test_traffic_has_its_dates_and_old_traffic_is_called_expired(report):
    dates = report.show("layer", **SERVED).text("traffic-dates")
    assert f"Counted from {day(2)} to {day(0)}" in dates
    assert f"Expired, and left out: the traffic on {day(30)}" in dates
    dates = report.show("layer", model=f"={HOSTILE}").text("traffic-dates")
    assert dates.startswith(f"Expired: the traffic was counted from {day(40)} to {day(29)}")
    assert report.text("gain") == "n/a" and report.drawn("traffic") == {}
    assert report.text("load-why").startswith("Expired") and day(40) in report.text("load-why")
    report.show("layer", model="Shaped like Qwen3-30B-A3B", workload="default")
    assert report.text("traffic-dates").startswith("No traffic is on record")


def test_backends_stand_side_by_side_with_the_choice_marked(report):
    assert report.show("layer", **SERVED).cells("standings") == [
        [f"auto (the engine's default)\n{KERNELS['auto']}", "1.00x", "0", "slower than the choice"],
        [HOSTILE, "n/a", "n/a", "ruled out: it crashed"],
        ["fast", "2.00x", "-64", "ruled out: it changes the arithmetic, from 16 bits to fp8"],
        [f"triton\n{KERNELS['triton']}", "1.25x", "-64", "✓ chosen"],
    ]
    assert report.drawn("backends") == {
        "auto (the engine's default)": {1: 1, 1024: 4},
        "fast": {1: 0.5, 1024: 2},
        "triton, chosen": {1: 0.8, 1024: 3.2},
    }
    report.choose("environment", f"{H100}, Triton 3.9.0")
    assert report.cells("standings") == [] and "No backend race" in report.text("backends-why")


def test_one_shape_in_two_environments_has_two_curves_with_labels_that_differ(report):
    report.show("compare")
    assert report.filters()[0].startswith("Mixtral-8x7B, acme/chat (8 experts, top-2")
    curves, source = report.drawn("latency"), "VLLM 0.35.0 on NVIDIA H100 80GB HBM3"
    assert curves[f"{source}, Triton 3.8.0"] == {4: 1.25}
    assert curves[f"{source}, Triton 3.9.0"] == {4: 2.5}
    assert list(report.drawn("ratio").values()) == [{4: 1}, {4: 2}], "none for the interpreter"
    assert report.text("emulated-rows")


def test_an_interpreters_timings_show_no_gain(report):
    report.show("layer", model="acme/chat", environment=f"vLLM 0.35.0 on {INTERPRETER_DEVICE}")
    assert report.text("emulated") and list(report.drawn("race")) == ["Stock", "Tuned"]
    assert "2.00x" not in report.text("layer-view") and report.text("gain") == "n/a"
    assert {row["Gain"] for row in report.saved("ranges")} == {""}


def test_a_banned_winner_and_its_latency_rows_are_left_out(report):
    report.show("layer", model="Shaped like Qwen3-30B-A3B")
    assert list(report.drawn("race")["Tuned"]) == [16]
    model = "Qwen3-30B-A3B (128 experts, top-8, hidden 2048, intermediate 768)"
    assert next(iter(report.show("compare", model=model).drawn("latency").values())) == {16: 1.25}


def test_names_stay_text_on_the_page_and_in_a_spreadsheet(report):
    assert f"={HOSTILE}" in report.show("overview").text("overview")
    rows = report.saved("overview")
    assert f"'={HOSTILE}" in [row["Model"] for row in rows]
    assert float(rows[1]["Gain"]) == pytest.approx(GAIN, abs=1e-6)


@pytest.mark.parametrize(("plot", "unit"), [("race", "ms"), ("load", "tokens"), ("backends", "ms")])
def test_every_plotted_value_is_in_a_table_and_colour_is_not_the_only_cue(report, plot, unit):
    series = report.show("layer", **SERVED).drawn(plot)
    report.page.press(f"#{plot} summary", "Enter")
    rows = report.saved(f"{plot}-values")
    for name, points in series.items():
        title = f"{name} ({unit})"
        assert {float(next(iter(row.values()))): float(row[title]) for row in rows} == points
    assert len({trace["marker"]["symbol"] for trace in report.traces(plot)}) == len(series)
    hatchings = [trace["marker"]["pattern"].get("shape") for trace in report.traces("traffic")]
    assert hatchings == ["/", None]


@pytest.mark.parametrize("width", [390, 640])
def test_a_window_that_is_narrowed_holds_the_page_and_its_plots(report, width):
    assert report.show("overview").narrowed(width) == (width, [])
    page_width, plots = report.show("layer", **SERVED).narrowed(width)
    assert page_width == width and len(plots) == 4
    assert all(0.8 * width < plot < width for plot in plots)
