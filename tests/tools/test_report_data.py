"""The figures and labels that the report is drawn from, checked without a browser."""

import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_autotune
from moe_autotune.families import Features, family_of
from moe_autotune.families.base import H100
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.measure.routing import draw_routing
from moe_autotune.policy.served import Rules, weighted_gain, what_is_served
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
from tests.forecasts import served_next
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK, candidate, decision, measurement
from tests.tools.installed import MODEL_CONFIGS
from tests.tools.report_page import on, write_cache


@pytest.fixture
def data(tmp_path):
    def data(*files):
        moe_autotune.report(files, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])

    return data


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
    assert active_experts(experts, topk, ep, tokens, "power_law_1.2") == pytest.approx(
        mean, rel=0.05
    )


@pytest.mark.parametrize(("inter", "matrices"), [(1856, 2), (1920, 3)])
def test_a_tables_roofline_has_no_gate_for_a_well_known_model_without_one(
    data, tmp_path, inter, matrices
):
    layer = "float16", 64, 2688, inter, 6, 128, 1, 1
    row = LatencyRow("VLLM", "1", ENVIRONMENT.device, "moe", "", *layer, "balanced", 1.0)
    (tmp_path / "table").write_bytes(csv_bytes(LatencyTable([row])))
    (curve,) = data(tmp_path / "table")["curves"]
    assert curve["roofline_ms"] == pytest.approx([128 * matrices * 2688 * inter * 2 / 3.35e9], 1e-4)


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
