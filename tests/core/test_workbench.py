"""`plan`, the API, and what `tune`, `doctor` and `report` do without an engine."""

import dataclasses
import json
import time

import pytest
import torch

import moe_autotune
from moe_autotune.families.untuned import AS_IT_IS
from moe_autotune.offline.random_weights import fill
from moe_autotune.policy.buckets import TOKEN_GRID, plan_ahead, plan_buckets
from moe_autotune.records import Decision, Measurement, ModelName, Start, StepCount, Traffic
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.core.simulated import Simulated, use_clock
from tests.samples import MIXTRAL, decision, measurement

CONFIG = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
GRAPHS = (1, 2, 4, *range(8, 513, 8))


@pytest.fixture
def model(tmp_path):
    def model(config=CONFIG, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes), "utf-8-sig")
        return tmp_path

    return model


def test_plan_gives_the_shape_of_the_model_and_of_a_rank(run, model):
    planned = json.loads(run("plan", model(), "--tp", 2, "--ep", 4, "--json").out)
    names = "hidden_size inter_size topk num_experts local_experts sharded_intermediate"
    assert [planned[name] for name in names.split()] == [4096, 14336, 2, 8, 2, 7168]
    assert {1, 24, 16384} < {*planned["buckets"]} and len(planned["buckets"]) <= 24
    out = run("plan", model() / "config.json", "--tp", 2, "--ep", 4).out
    assert "2 experts, intermediate 7168, on each of 8 GPUs; 336 MiB a layer" in out


def test_plan_reads_a_nested_config_by_its_hub_id(run, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--team--model"
    for name, text in (("refs/main", "a" * 40), (f"snapshots/{'a' * 40}/config.json", None)):
        (repository / name).parent.mkdir(parents=True)
        nested = {"hidden_size": 1, "text_config": CONFIG, "quantization_config": {"bits": 4}}
        (repository / name).write_text(text or json.dumps(nested))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert moe_autotune.plan("team/model").shape == dataclasses.replace(
        MIXTRAL, quantization="int4_wo"
    )
    assert "set HF_TOKEN if it is gated" in run("plan", "team/other").error


def test_plan_says_what_the_cache_covers_and_puts_traffic_first(run, model):
    live = dataclasses.replace(MIXTRAL, fused_shared=1)
    records = [decision(t, shape=live) for t in (1, 2)] + [decision(4, shape=live, final=False)]
    records += [decision(8, shape=dataclasses.replace(live, tp_size=2)), measurement(shape=live)]
    records.append(Traffic(live, "default", "writer", 1, (StepCount(7, 7, 9),), time.time()))
    planned = json.loads(run("plan", model(), "--max-tokens", 8, "--json", records=records).out)
    assert (planned["buckets"], planned["observed"]) == ([7, 1, 2, 4, 8], [7])
    (held,) = planned["cached"]
    assert (held["decided"], held["missing"], held["latency_rows"]) == ([1, 2, 4], [4, 7, 8], 1)


def test_plan_finds_a_layer_that_the_engine_runs_as_another_kind(run, model):
    def kinds(folder, *records):
        held = [decision(shape=fp8), decision(shape=marlin), *records]
        planned = json.loads(run("plan", folder, "--json", records=held).out)
        assert planned["tunable"]
        return [each["shape"]["quantization"] for each in planned["cached"]]

    fp8, marlin = (dataclasses.replace(MIXTRAL, quantization=q) for q in ("fp8", "w4a16_nvfp4"))
    assert kinds(model()) == []
    assert kinds(model(), ModelName(fp8, str(model()), 0)) == ["fp8"]
    assert kinds(model(quantization_config={"quant_algo": "NVFP4"})) == ["w4a16_nvfp4"]
    assert not moe_autotune.plan(model(quantization_config={"quant_algo": "W4A8_AWQ"})).tunable


@pytest.mark.parametrize(("name", "power"), [("scale_2", 1), ("global_scale", -1)])
def test_random_nvfp4_scales_are_in_marlins_range_and_keep_outputs_near_one(name, power):
    layer, depth = torch.nn.Module(), 7168
    kinds = {"": torch.uint8, "_scale": torch.float8_e4m3fn, f"_{name}": torch.float32}
    for suffix, dtype in kinds.items():
        weight = torch.nn.Parameter(torch.zeros(2, 8, 8, dtype=dtype), requires_grad=False)
        layer.register_parameter(f"w13_weight{suffix}", weight)
    layer.w2_weight = torch.nn.Parameter(layer.w13_weight.clone(), requires_grad=False)
    fill(layer, depth, torch.device("cpu"))
    blocks = layer.w13_weight_scale.float()
    # fp4's values have a root mean square of about 3.
    gain = 3 * depth**0.5 * blocks * getattr(layer, f"w13_weight_{name}") ** power
    assert blocks.min() >= 2**-6 and 0.1 < gain.min() < gain.max() < 2


@pytest.mark.parametrize("command", ["plan", "tune"])
@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"num_local_experts": None, "num_experts_per_tok": None}, [], "is a dense model"),
        ({"num_experts_per_tok": None}, [], "has no num_experts_per_tok, under any name; add it"),
        ({"hidden_size": "wide"}, [], "gives 'wide' for hidden_size"),
        ({"quantization_config": [1]}, [], "malformed quantization_config"),
        ({}, ["--tp", 3], "--tp 3 does not divide an expert's intermediate size, 14336; use 1, 2"),
        ({}, ["--ep", 0], "--ep 0 does not divide the number of experts"),
    ],
)
def test_a_bad_model_gets_one_line(run, cache, model, command, changes, flags, cause):
    (line,) = run(command, model(**changes), *flags).error.splitlines()
    assert cause in line and not cache.exists()


def test_a_missing_engine_is_named_with_the_fix(run, model):
    fix = "install moe-autotune into the engine's environment"
    assert (
        f"sglang is not installed here; {fix}" in run("tune", model(), "--engine", "SGLang").error
    )
    ended = run("doctor")
    assert fix in ended.error and "ok    settings  mode tune" in ended.out


@pytest.mark.parametrize(
    ("variables", "topic", "fix"),
    [
        ({"MOE_AUTOTUNE": "0"}, "settings", "set MOE_AUTOTUNE=1"),
        ({"MOE_AUTOTUNE_MODE": "observe"}, "settings", "unset MOE_AUTOTUNE_MODE"),
        ({"MOE_AUTOTUNE_BUDGET": "soon"}, "settings", "correct it"),
        ({"MOE_AUTOTUNE_MODE": "use"}, "cache", "fill it with `tune`"),
        ({"MOE_AUTOTUNE_CACHE": "/proc/version/cache"}, "cache", "set MOE_AUTOTUNE_CACHE"),
        ({"MOE_AUTOTUNE_CACHE": "/proc/new/cache"}, "cache", "set MOE_AUTOTUNE_CACHE"),
    ],
)
def test_doctor_names_a_mistake_with_its_fix(cache, monkeypatch, variables, topic, fix):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, failed = (f for f in moe_autotune.doctor().findings if f.status == "fail")
    assert failed.topic == topic and failed.fix.startswith(fix)
    assert not any(cache.parent.iterdir())


@pytest.mark.parametrize("batch", [2048, 8192, 16384])
@pytest.mark.parametrize("largest_graph", [0, 64, 256, 512])
def test_planning_ahead_covers_the_servers_plan(batch, largest_graph):
    def stock(tokens):
        return AS_IT_IS if tokens % 200 < 90 else None

    ahead = {bucket.tokens for bucket in plan_ahead(MIXTRAL, {}, GRAPHS, 16384, stock)}
    graphs = [size for size in GRAPHS if size <= largest_graph]
    assert {bucket.tokens for bucket in plan_buckets(MIXTRAL, {}, graphs, batch, stock)} <= ahead
    assert len(ahead) < 40


def test_a_warmup_ahead_resumes_and_measures_the_whole_grid(cache, monkeypatch):
    use_clock(monkeypatch)

    def ahead(progress):
        layer, server = Simulated(TOKEN_GRID[-1]), Server(ahead=True, progress=progress)
        server = dataclasses.replace(server, token_counts=[1, 2, 4])
        return layer, warm_up(lambda: [layer], server, Settings(cache, 600), Ranks())

    def interrupt(stage, done, whole):
        if stage == "measuring" and done == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ahead(interrupt)
    decided, stages = read_cache(cache).read(Decision), []
    layer, (served,) = ahead(lambda *stage: stages.append(stage))
    assert stages[-1] == ("measuring", 44, 44) and len(layer.timed) == 44
    assert served.unfinished == 0 and read_cache(cache).read(Decision) == decided
    assert {row.tokens for row in read_cache(cache).read(Measurement)} == {*TOKEN_GRID}
    assert read_cache(cache).read(Start) == [], "it is no start of a server"


def test_report_refuses_what_it_cannot_plot_and_loses_nothing(run, cache, tmp_path):
    assert "nothing to plot yet" in run("report", "-o", tmp_path / "r.html", records=[]).error
    table = tmp_path / "t.csv"
    run("export", "-o", table, records=[measurement()])
    assert "one of the report's files" in run("report", table, "-o", table).error
    assert "is a cache" in run("report", table, "-o", cache).error
    assert table.read_text() == run("export").out


def test_the_api_does_what_the_commands_do(run, cache, tmp_path):
    shown = json.loads(run("show", "--json", records=[decision(), measurement()]).out)
    assert moe_autotune.show() == moe_autotune.show(str(cache)) == shown
    moe_autotune.export(str(tmp_path / "a.csv"))
    moe_autotune.convert(tmp_path / "a.csv", str(tmp_path / "b.parquet"))
    compared = moe_autotune.compare(cache, tmp_path / "b.parquet")
    assert isinstance(compared, moe_autotune.Comparison) and compared.geometric_mean == 1
    with pytest.raises(moe_autotune.AutotuneError, match="'xml' is no format"):
        moe_autotune.export(None, format="xml")
    assert all(getattr(moe_autotune, name) for name in moe_autotune.__all__)
    assert not hasattr(moe_autotune, "Settings")
