"""The figures and labels that the report is drawn from, checked without a browser."""

import json
import re
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_autotune
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.kernels import Features, family_of
from moe_autotune.kernels.base import H100
from moe_autotune.measure.routing import draw_routing
from moe_autotune.offline.next_start import served_next
from moe_autotune.policy.served import Rules, what_is_served
from moe_autotune.policy.traffic import weighted_gain
from moe_autotune.records import (
    INTERPRETER_DEVICE,
    BackendCurve,
    ImportedTraffic,
    LatencyRow,
    LayerShape,
    ModelName,
    StepCount,
    Traffic,
)
from moe_autotune.reporting.active_experts import active_experts
from moe_autotune.reporting.models import KNOWN_MODELS
from moe_autotune.reporting.ranges import ranges_of
from moe_autotune.store.cache import Cache
from tests import SAMPLES
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK, candidate, decision, measurement
from tests.tools.installed import MODEL_CONFIGS
from tests.tools.report_page import on, write_cache

NVIDIAS_TABLES = MODEL_CONFIGS.parent / "systems" / "data"


@pytest.fixture
def data(tmp_path):
    def data(*files):
        moe_autotune.report(files, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])

    return data


def causes_in(data):
    return Counter(cause for curve in data["curves"] for cause in curve["below"].values())


@given(
    raced=st.sets(st.integers(1, 200), max_size=8),
    change=st.integers(2, 200),
    counted=st.sets(st.integers(1, 400)),
)
def test_the_ranges_say_of_every_token_count_what_the_server_does(raced, change, counted):
    def stock(tokens):
        return STOCK if tokens < change else candidate(m=32)

    rules = Rules(stock, family_of("triton", MIXTRAL, H100, Features()), set())
    served = what_is_served([decision(t, stock=stock(t)) for t in raced], rules, "default")
    ranges = ranges_of(served, [change], sorted(counted))
    for tokens in range(1, 401):
        holding = [each.decision for each in ranges if each.low <= tokens <= each.high]
        assert holding == [served.at(tokens)] or not (
            holding or served.at(tokens) or tokens in counted
        )


def test_the_gain_is_the_one_that_the_policy_gives_and_counts_imported_traffic(data, tmp_path):
    steps = {tokens: 1 + tokens % 7 for tokens in range(1, 300)}
    counts = tuple(StepCount(tokens, tokens, count) for tokens, count in steps.items())
    records = [decision(t, stock_ms=1 + t / 50) for t in (2, 16, 20, 128)]
    records.append(ImportedTraffic("default", "log", counts, time.time()))
    path = write_cache(tmp_path / "cache", records)
    winners = served_next(Cache(records), path, ENVIRONMENT, MIXTRAL, "default").winners(steps)
    (layer,) = data(path)["layers"]
    assert layer["gain"] == pytest.approx(weighted_gain(MIXTRAL, steps, winners), abs=1e-6)


def test_whatever_tells_two_layer_groups_apart_is_in_their_labels(data, tmp_path):
    changes = [{"kernel_hash": "other"}, {"kernel_hash": f"{ENVIRONMENT.kernel_hash}+switch"}]
    environments = [
        replace(ENVIRONMENT, **each) for each in ({}, *changes, {"triton_version": "4"})
    ]
    changes = [{"dtype": "float16"}, {"activation": "gelu"}, {"gated": False}, {"bias": True}]
    changes += [{"quant_block": 64}, {"quant_detail": "zeros"}, {"fused_shared": 1}, {"topk": 1}]
    shapes = [replace(MIXTRAL, **each) for each in ({}, *changes, {"tp_size": 2})]
    records = [ModelName(shape, "model", 1) for shape in shapes]
    records += [
        measurement(environment=environment, shape=shape, tuned=tuned)
        for environment in environments
        for shape in shapes
        for tuned in (False, True)
    ]
    for pool in ("east", "west"):
        (tmp_path / pool).mkdir()
    page = data(*(write_cache(tmp_path / pool / "cache", records) for pool in ("east", "west")))
    for items, names, count in (
        (page["layers"], ("model", "layer", "environment", "workload", "file"), 80),
        (page["curves"], ("model", "layout", "dtype", "distribution", "name"), 160),
    ):
        assert len({tuple(item[name] for name in names) for item in items}) == len(items) == count


def test_a_layer_with_only_traffic_or_only_a_backend_race_is_listed(data, tmp_path):
    race = BackendCurve(on(INTERPRETER_DEVICE), MIXTRAL, "c", "", "auto", 1, tokens=(1,))
    records = [
        replace(race, nanoseconds=(20,)),
        replace(race, backend="triton", nanoseconds=(10,)),
        Traffic(replace(MIXTRAL, topk=1), "pool", "w", 1, (StepCount(3, 3, 1),), time.time()),
    ]
    counted, raced = data(write_cache(tmp_path / "cache", records))["layers"]
    assert (counted["environment"], counted["workload"]) == ("not timed", "pool")
    assert [(each["low"], each["high"], each["steps"]) for each in counted["ranges"]] == [(3, 4, 1)]
    assert [each["gain"] for each in raced["races"][0]["backends"]] == [None, None], "interpreted"


@pytest.mark.parametrize(
    ("experts", "topk", "ep", "tokens"),
    [(8, 2, 1, 2), (8, 2, 4, 1), (60, 4, 8, 16), (128, 1, 1, 2048), (256, 8, 8, 32)],
)
def test_the_active_experts_are_those_of_the_routing_that_is_timed(experts, topk, ep, tokens):
    shape, rng = LayerShape(experts, topk, 1, 1, "", ep_size=ep), np.random.default_rng(1)
    draws = (np.unique(draw_routing(shape, tokens, "power_law_1.2", rng)) for _ in range(200))
    mean = np.mean([(ids < shape.local_experts).sum() for ids in draws])
    assert active_experts(experts, topk, ep, tokens, "power_law_1.2").mean == pytest.approx(
        mean, rel=0.05
    )


@pytest.mark.parametrize(
    ("sizes", "tokens", "routing", "experts_read", "cause"),
    [
        ((8, 2, 4096, 14336), 64, "balanced", 8.01, None),
        ((8, 2, 4096, 14336), 64, "balanced", 7.9, "L2"),
        ((8, 2, 4096, 14336), 64, "balanced", 6, "UNKNOWN"),
        ((8, 2, 4096, 14336), 2, "power_law_1.2", 2.5, "DRAWS"),
        ((128, 8, 4096, 1536), 2, "power_law_1.2", 13, "EARLIER_ROUTING"),
        ((512, 10, 4096, 1024), 48, "balanced", 400, "ROUNDED_IDS"),
        ((512, 10, 4096, 1024), 64, "balanced", 400, "UNKNOWN"),
        ((256, 8, 7168, 2048), 64, "balanced", 140, "GROUPS"),
        ((128, 6, 2688, 1856), 64, "balanced", 90, None),
        ((128, 6, 2688, 1920), 64, "balanced", 90, "UNGATED"),
    ],
)
def test_each_cause_is_given_only_where_it_fits(
    data, tmp_path, sizes, tokens, routing, experts_read, cause
):
    experts, topk, hidden, inter = sizes
    ms = experts_read * 3 * hidden * inter * 2 / 3.35e9
    layer = "float16", tokens, hidden, inter, topk, experts, 1, 1
    row = LatencyRow("VLLM", "1", ENVIRONMENT.device, "moe", "", *layer, routing, ms)
    (tmp_path / "table").write_bytes(csv_bytes(LatencyTable([row])))
    assert list(causes_in(data(tmp_path / "table"))) == ([cause] if cause else [])


def test_no_point_of_the_sample_tables_is_below_the_roofline_without_a_reason(data):
    if not (tables := sorted(SAMPLES.glob("perf-tables/*.txt"))):
        pytest.skip("the shared sample tables are absent")
    assert causes_in(data(*tables)).keys() == {"L2", "DRAWS", "EARLIER_ROUTING"}


@pytest.mark.full
def test_no_point_of_nvidias_hopper_tables_is_below_the_roofline_without_a_reason(data):
    causes = causes_in(data(*NVIDIAS_TABLES.glob("h[12]00_sxm/moe/vllm/0.24.0/*.parquet")))
    assert "UNKNOWN" not in causes and causes.keys() >= {"GROUPS", "ROUNDED_IDS"}


def test_the_well_known_shapes_are_those_of_the_published_configs(run):
    unpublished = {"Qwen1.5-MoE-A2.7B", "Nemotron-3-Super, widened", "Nemotron-3-Ultra, widened"}
    files = sorted(MODEL_CONFIGS.glob("*_config.json"))
    for sizes, model in KNOWN_MODELS.items():
        if model.name not in unpublished:
            name = model.name.split(" / ")[0].lower()
            file = next(f for f in files if name in f.name.lower() and "hf_quant" not in f.name)
            plan = json.loads(run("plan", file, "--json").out)
            names = "num_experts", "topk", "hidden_size", "inter_size"
            assert (tuple(plan[name] for name in names), plan["gated"]) == (sizes, model.gated), (
                name
            )
