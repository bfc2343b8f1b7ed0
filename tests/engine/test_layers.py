"""Every kind of layer, tuned on the engine's real layer and served through its own forward."""

import importlib

import pytest
import torch

from moe_autotune.commands.export import export_selection
from moe_autotune.commands.selection import Selection
from moe_autotune.families import marlin
from moe_autotune.formats.latency import latency_rows
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Candidate, Config, Decision, Measurement
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.engine import watch
from tests.engine.checkpoints import CONFIGS
from tests.engine.engine import NAME
from tests.engine.forks import forked
from tests.samples import candidate

Model = importlib.import_module(f"tests.engine.layers_{NAME}").Model
TOKENS = 2
SGLANG_ONLY = pytest.mark.only("sglang")


def tune(model, folder, tokens=TOKENS):
    watch.use_virtual_clock()
    server = Server(token_counts=[tokens], inference_mode=NAME == "vllm")
    warm_up(lambda: model.groups(tokens), server, Settings(folder / "cache", 600), Ranks())
    return read_cache(folder / "cache")


def inputs(tokens=TOKENS, experts=4, hidden=128):
    generator = torch.Generator().manual_seed(1)
    sizes = (tokens, hidden), (tokens, experts)
    values, logits = (torch.randn(size, generator=generator) for size in sizes)
    return values.half(), logits


def launches_of(work):
    launches = []
    watch.watch_kernels(launches.append)
    result = work()
    return result, [without_tma(launch["config"]) for launch in launches]


def without_tma(config):
    return {knob: value for knob, value in config.items() if knob != "USE_TMA"}


def assert_close(ours, stock):
    assert 0.01 < stock.float().std() < 1000
    assert (ours.float() - stock.float()).norm() <= 0.01 * stock.float().norm()


@pytest.mark.parametrize(
    ("name", "moe_dtype"),
    [
        ("fp8 per tensor", "fp8"),
        ("fp8 per channel", "fp8"),
        ("fp8 blocks", "fp8_block"),
        ("int8 w8a8", "int8"),
        pytest.param("int8 blocks", "int8_block", marks=SGLANG_ONLY),
        ("int8 w8a16", "int8_wo"),
        ("int4 GPTQ", "int4_wo"),
        ("int4 AWQ", "int4_wo"),
    ],
)
@forked
def test_a_quantized_layer_is_tuned_and_exported_and_gives_stocks_output(tmp_path, name, moe_dtype):
    model = Model(tmp_path)
    layer = model.add(CONFIGS[name])
    stock, stock_configs = launches_of(lambda: model.serve(layer, *inputs()))
    cache = tune(model, tmp_path)
    ours, configs = launches_of(lambda: model.serve(layer, *inputs()))

    (decision,) = cache.read(Decision)
    assert stock_configs == [without_tma(decision.stock.up), without_tma(decision.stock.down)]
    assert configs == [without_tma(decision.winner.up), without_tma(decision.winner.down)]
    assert configs != stock_configs
    assert_close(ours, stock)
    rows = latency_rows(cache.read(Measurement))
    assert {(r.moe_dtype, r.hidden_size, r.inter_size) for r in rows} == {(moe_dtype, 128, 128)}

    export_selection(Selection(tmp_path / "cache", cache), NAME, tmp_path / "files", None, "")
    model.groups(TOKENS)[0].install({})
    model.look_up_configs_in(tmp_path / "files")
    ours, configs = launches_of(lambda: model.serve(layer, *inputs()))
    exported = decision.unsplit if NAME == "vllm" and decision.unsplit else decision.winner
    assert configs == [without_tma(exported.up), without_tma(exported.down)] != stock_configs
    assert_close(ours, stock)


@forked
def test_gated_and_other_layers_of_several_shapes_each_get_their_own_winners(tmp_path):
    model = Model(tmp_path)
    sizes = [
        {"inter": 64},
        {"inter": 64},
        {"inter": 32, "experts": 6},
        {"inter": 64, "gated": False},
    ]
    layers = [model.add(**size) for size in sizes]
    given = [inputs(experts=size.get("experts", 4)) for size in sizes]
    stock = [model.serve(layer, *tokens) for layer, tokens in zip(layers, given, strict=True)]
    decisions = {
        (d.shape.inter_size, d.shape.gated): d for d in tune(model, tmp_path).read(Decision)
    }
    assert decisions.keys() == {(64, True), (32, True), (64, False)}

    groups = model.groups(TOKENS)
    assert [group.num_layers for group in groups] == [2, 1, 1]
    distinct = [candidate(n=n, k=32) for n in (16, 32, 64)]
    for group, winner in zip(groups, distinct, strict=True):
        assert group.layers[0].slot.winners[TOKENS] != group.stock(TOKENS)
        group.install({TOKENS: winner})
    for i, winner in enumerate([distinct[0], *distinct]):
        ours, configs = launches_of(lambda i=i: model.serve(layers[i], *given[i]))
        assert configs == [dict(winner.up)] * 2
        assert_close(ours, stock[i])


@SGLANG_ONLY
@pytest.mark.parametrize("name", ["fp8 blocks", "int8 blocks"])
@forked
def test_a_k_tile_across_two_blocks_is_never_proposed_and_fails_the_check(tmp_path, name):
    model = Model(tmp_path)
    model.add(CONFIGS[name], hidden=256)
    (group,) = model.groups(TOKENS)
    family, wrong, right = group.family, candidate(k=256), candidate(k=64)
    space = family.space([family.adapt(wrong.up)])
    reachable = {*space, *(near for config in space[::40] for near in family.neighbours(config))}
    assert max(config["BLOCK_SIZE_K"] for config in reachable) == 128
    assert not family.is_valid(wrong)

    family.is_valid, saved = lambda candidate: True, []
    runner = Runner(group, CompilerPool(1), None, saved.extend)
    for each in (wrong, right, group.stock(TOKENS)):
        runner.prepare(each, TOKENS, Priority.RACE)
    assert runner.check(right, TOKENS, TOKENS)
    assert not runner.check(wrong, TOKENS, TOKENS)
    assert [(r.candidate, r.reason) for r in saved] == [(wrong, "its output differs from stock's")]


@SGLANG_ONLY
@forked
def test_sglangs_own_overrides_beat_a_winner(tmp_path):
    from sglang.srt.layers.moe.moe_runner import triton_utils

    model = Model(tmp_path)
    layer = model.add(inter=64)
    (group,) = model.groups(TOKENS)
    group.install({TOKENS: candidate(n=16)})
    forced = dict(candidate(n=128).up)
    for override, expected in (
        (triton_utils.override_config(forced), forced),
        (triton_utils.override_config_lookup(100, 2), dict(group.stock(100).up)),
    ):
        with override:
            _, configs = launches_of(lambda: model.serve(layer, *inputs()))
        assert configs == [expected] * 2


@SGLANG_ONLY
@forked
def test_the_race_passes_router_weights_of_the_models_own_type(tmp_path):
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.models.llama4 import Llama4MoE

    model = Model(tmp_path)
    model.add(topk=1)
    model.layers.append(
        TopK(1, layer_id=0, custom_routing_function=Llama4MoE.custom_routing_function)
    )
    (group,) = model.groups(TOKENS)
    assert group.select(*inputs())[0].dtype == torch.float16


@SGLANG_ONLY
@forked
def test_a_layer_that_fails_its_probe_costs_only_itself(tmp_path):
    model = Model(tmp_path)
    model.add()
    model.add(inter=64).run_moe_core = lambda dispatched: dispatched.a_field_of_another_format
    good, bad = model.groups(TOKENS)
    assert not good.why_untuned
    assert "AttributeError" in bad.why_untuned and not bad.runs_alone


@pytest.mark.only("vllm")
@pytest.mark.parametrize(
    ("weights", "activations", "moe_dtype"),
    [
        ("uint4", None, "int4_wo"),
        ("float4e2m1", None, "w4a16_mxfp4"),
        ("nvfp4", "nvfp4", "nvfp4"),
        ("int4", torch.float8_e4m3fn, "w4afp8"),
        (torch.float8_e4m3fn, None, "fp8_wo"),
    ],
)
@forked
def test_other_backends_weights_go_by_the_schemas_names(tmp_path, weights, activations, moe_dtype):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, FusedMoEQuantDesc

    from moe_autotune_vllm.layer import shape_of

    quant = FusedMoEQuantConfig(
        *map(FusedMoEQuantDesc, (activations, activations, weights, weights))
    )
    assert shape_of(Model(tmp_path).add().moe_config, quant).quantization == moe_dtype


def marlin_knobs(call):
    tile = {knob: call[knob] for knob in marlin.TILE_KNOBS if knob in call}
    return Config({marlin.BLOCK_M: call["moe_block_size"], **tile})


@forked
def test_marlins_winner_reaches_the_ops_call(tmp_path):
    model, tokens = Model(tmp_path, "marlin"), 24
    layer = model.add(CONFIGS["int4 GPTQ"])
    stock = model.serve(layer, *inputs(tokens))
    cache = tune(model, tmp_path, tokens)
    (decision,) = cache.read(Decision)
    assert decision.winner.family == "marlin" and not decision.stock_won
    assert {row.kernel_source for row in cache.read(Measurement)} == {f"{NAME}_marlin_moe"}

    served = [decision.winner, marlin.of_size(48)]
    if NAME == "vllm":
        up = Config({"block_size_m": 32, "thread_k": 64, "thread_n": 256, "blocks_per_sm": 1})
        served.append(Candidate("marlin", up, up.replace({"thread_n": 128, "blocks_per_sm": 2})))
    for winner in served:
        assert_close(model.serve(layer, *inputs(tokens)), stock)
        if winner is not decision.winner:
            model.groups(tokens)[0].install({tokens: winner})
            assert_close(model.serve(layer, *inputs(tokens)), stock)
        assert [marlin_knobs(call) for call in model.marlin_calls[-2:]] == [winner.up, winner.down]


@forked
def test_marlins_stock_is_the_engines_choice(tmp_path):
    model = Model(tmp_path, "marlin")
    layer = model.add(CONFIGS["int4 GPTQ"])
    (group,) = model.groups(200)
    chosen = set()
    for tokens in (2, 14, 15, 28, 29, 57, 58, 86, 87, 200):
        model.serve(layer, *inputs(tokens))
        assert marlin_knobs(model.marlin_calls[-1]) == group.stock(tokens).up
        chosen.add(model.marlin_calls[-1]["moe_block_size"])
    assert chosen == set(marlin.BLOCK_SIZES)
