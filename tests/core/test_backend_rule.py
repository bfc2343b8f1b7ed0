"""Which backend a race's curves lead to."""

import importlib
from dataclasses import replace

import pytest

from moe_autotune.backends.forecast import backend_races
from moe_autotune.backends.rule import choose, latency_ms
from moe_autotune.engine.description import known_engines
from moe_autotune.records import ImportedTraffic, StepCount, Traffic
from moe_autotune.store.cache import Cache
from tests.forecasts import choice_for
from tests.samples import MIXTRAL, NOW, curve

DECODE, PREFILL = {16: 1000}, {16: 10, 4096: 10}


def choice(*rivals, steps=DECODE, default=None, engine="vllm", largest=0, requests=0):
    why_never = known_engines()[engine].why_never
    return choose([default or curve(), *rivals], steps, why_never, largest, requests)


def chosen(*rivals, **options):
    return choice(*rivals, **options).chosen.curve.backend


def test_the_backend_with_the_least_traffic_weighted_time_is_chosen():
    rivals = curve("a", ms=0.8, prefill_ms=1.1), curve("b", ms=0.9, prefill_ms=0.5)
    assert (chosen(*rivals), chosen(*rivals, steps=PREFILL)) == ("a", "b")
    assert choice(*rivals).chosen.gain == pytest.approx(1.25)


def test_a_rival_must_gain_three_percent():
    assert (chosen(curve("a", 1 / 1.029)), chosen(curve("a", 1 / 1.031))) == ("auto", "a")


def test_a_slower_rival_is_not_said_to_gain():
    rivals = choice(curve("a", 1 / 0.85), curve("b", 1), curve("c", 1 / 1.02)).standings[1:]
    assert [each.objection for each in rivals] == [
        "it is slower than the default",
        *["it gains less than 3%"] * 2,
    ]


def test_a_rival_may_grow_by_under_half_a_percent_of_the_device():
    assert chosen(curve("a", 0.5, memory_mib=1399)) == "a"
    refused = choice(curve("a", 0.5, memory_mib=1400))
    assert refused.keeps_default and "400 MiB more" in refused.standings[1].objection


def test_a_wrong_or_crashed_backend_loses_and_the_next_best_is_chosen():
    wrong, crashed = curve("a", 0.1, problem="it is wrong"), curve("b", tokens=(), nanoseconds=())
    made = choice(wrong, replace(crashed, problem="it crashed"), curve("c", 0.9))
    assert [s.objection for s in made.standings] == ["", "it is wrong", "it crashed", ""]
    assert made.chosen.curve.backend == "c"


@pytest.mark.parametrize("nanoseconds", [(1, 1), (0, 1, 1, 1, 1)])
def test_a_curve_with_missing_times_is_never_chosen(nanoseconds):
    assert chosen(curve("a", nanoseconds=nanoseconds)) == "auto"


def test_without_traffic_a_rival_must_lose_neither_decode_nor_prefill():
    assert chosen(curve("a", ms=1.05, prefill_ms=0.2), steps={}) == "auto"
    assert chosen(curve("a", ms=0.2, prefill_ms=1.05), steps={}) == "auto"
    assert chosen(curve("a", ms=0.9, prefill_ms=1.0), steps={}) == "a"


def test_a_chat_pools_choice_is_not_vetoed_by_prefill_until_its_traffic_is_known():
    rival = curve("a", ms=0.8, prefill_ms=2)
    assert [chosen(rival, steps={}, requests=n) for n in (0, 16, 64, 256)] == [
        "auto",
        "a",
        "a",
        "auto",
    ]
    assert chosen(rival, steps=PREFILL, requests=16) == "auto"
    assert chosen(curve("a", ms=1.05, prefill_ms=0.2), steps={}, requests=16) == "auto"


def test_curves_that_miss_the_traffic_choose_nothing():
    short = {"tokens": (1, 16), "nanoseconds": (1000, 1000)}
    default, rival = curve(**short), curve("a", **short | {"nanoseconds": (500, 500)})
    assert chosen(rival, default=default, steps={32: 1}) == "a"
    assert chosen(rival, default=default, steps=PREFILL) == "auto"


def timed_at(*tokens, **changes):
    """A default, and a rival that takes half its time at each of these counts."""
    return [
        curve(name, tokens=tokens, nanoseconds=(time,) * len(tokens), **changes)
        for name, time in (("auto", 1000), ("a", 500))
    ]


@pytest.mark.parametrize("tokens", [(1, 4), (1, 16, 512), (64, 512, 16384)])
def test_without_traffic_curves_that_miss_some_batch_sizes_choose_nothing(tokens):
    default, rival = timed_at(*tokens)
    made = choice(rival, default=default, steps={})
    assert made.keeps_default and "it was timed only from" in made.standings[1].objection


def test_without_traffic_curves_must_come_within_a_factor_of_two_of_the_largest_batch():
    default, rival = timed_at(1, 16, 512)
    choices = [chosen(rival, default=default, steps={}, largest=each) for each in (1024, 1025)]
    assert choices == ["a", "auto"]


def test_without_traffic_a_gain_above_the_largest_batch_does_not_count():
    default = curve(nanoseconds=(1000,) * 5)
    rival = curve("a", nanoseconds=(1000, 1000, 1000, 1200, 100))
    choices = [chosen(rival, default=default, steps={}, largest=each) for each in (8192, 512)]
    assert choices == ["a", "auto"]


def with_memory(backend, ms, *mib):
    """A curve with its memory at largest batches of 4,096 and 16,384 tokens."""
    kib = tuple(1024 * each for each in mib)
    return curve(backend, ms, memory_mib=mib[-1], memory_tokens=(4096, 16384), memory_kib=kib)


@pytest.mark.parametrize(
    ("largest", "growth_mib"), [(512, 116), (4096, 116), (8192, 244), (0, 500), (32768, 1012)]
)
def test_memory_is_judged_at_the_servers_largest_batch_or_else_at_the_races(largest, growth_mib):
    default, rival = with_memory("auto", 1, 1100, 1400), with_memory("a", 0.5, 1216, 1900)
    made = choice(rival, default=default, largest=largest)
    assert made.standings[1].growth_mib == pytest.approx(growth_mib)
    assert made.keeps_default == (growth_mib >= 400)
    assert (f"at {largest or 16384} tokens" in made.standings[1].objection) == made.keeps_default


def test_padded_weights_rule_a_rival_out_where_its_smaller_workspace_does_not_make_up_for_them():
    default, rival = with_memory("auto", 1, 1100, 2000), with_memory("a", 0.5, 1600, 1900)
    assert [chosen(rival, default=default, largest=each) for each in (4096, 16384)] == ["auto", "a"]


@pytest.mark.parametrize(
    "damage",
    [
        {"memory_kib": (1,)},
        {"memory_tokens": (16384, 16384)},
        {"memory_tokens": (), "memory_kib": ()},
    ],
)
def test_a_rival_whose_memory_is_not_known_is_never_chosen(damage):
    default, rival = with_memory("auto", 1, 1100, 1400), with_memory("a", 0.5, 1100, 1400)
    made = choice(replace(rival, **damage), default=default, largest=4096)
    assert made.keeps_default and "is not known; race again" in made.standings[1].objection


def test_a_curve_is_interpolated_between_its_token_counts():
    assert [latency_ms(curve(), tokens) for tokens in (1, 16, 136, 8192)] == [1, 1, 8.5, 512]
    assert latency_ms(curve(), 16384) == pytest.approx(1024, rel=0.1)


GPT_OSS = {"activation": "swigluoai", "bias": True}
NEVER = [
    # The engine, the GPU, the shape, and the default's and the rival's backend and weights.
    *(
        (engine, 90, {}, (one, weights), (other, rivals_weights))
        for engine in ("vllm", "sglang")
        for weights in ("fp8", "fp8_block", "nvfp4")
        for slow in ("marlin", "humming")
        for one, other in (("triton", slow), (slow, "triton"))
        # The engine may or may not say that these keep the activations in 16 bits.
        for rivals_weights in (weights, "fp8_wo")
    ),
    ("vllm", 80, {}, ("marlin", "fp8_wo"), ("humming", "fp8_wo")),
    (
        "vllm",
        100,
        GPT_OSS,
        ("flashinfer_trtllm", "w4a16_mxfp4"),
        ("flashinfer_cutlass", "w4a8_mxfp4_mxfp8"),
    ),
    ("vllm", 100, {}, ("flashinfer_trtllm", "w4a8_mxfp4_mxfp8"), ("marlin", "w4a16_mxfp4")),
    ("vllm", 90, {}, ("humming", "w4a16_mxfp4"), ("marlin", "w4a16_mxfp4")),
    ("sglang", 100, GPT_OSS, ("flashinfer_mxfp4", "w4a16_mxfp4"), ("marlin", "w4a16_mxfp4")),
    ("sglang", 90, {}, ("flashinfer_mxfp4", "w4a8_mxfp4_mxfp8"), ("marlin", "w4a8_mxfp4_mxfp8")),
    ("vllm", 90, {}, ("triton", "fp8_block"), ("deep_gemm", "fp8_block")),
    ("vllm", 90, {}, ("triton_or_deep_gemm", "fp8_block"), ("triton", "fp8_block")),
    ("sglang", 100, {}, ("triton", "fp8_block"), ("deep_gemm", "fp8_block")),
    ("vllm", 90, GPT_OSS, ("triton", ""), ("flashinfer_cutlass", "")),
    ("sglang", 90, GPT_OSS, ("marlin", "w4a16_mxfp4"), ("triton", "w4a16_mxfp4")),
    ("sglang", 90, GPT_OSS, ("marlin", "w4a16_mxfp4"), ("triton", "")),
    ("sglang", 100, {}, ("flashinfer_trtllm", "nvfp4"), ("flashinfer_cutlass", "nvfp4")),
    ("sglang", 100, {}, ("flashinfer_trtllm", "nvfp4"), ("flashinfer_cutedsl", "nvfp4")),
    ("vllm", 90, GPT_OSS, ("triton", "w4a16_mxfp4"), ("triton_unfused", "w4a16_mxfp4")),
    ("sglang", 100, {}, ("marlin", "w4a16_nvfp4"), ("flashinfer_trtllm", "w4a16_nvfp4")),
    # An engine has added a backend, a default backend or a kind of weights.
    *(
        (engine, 90, {}, (one, weights), (other, weights))
        for engine in ("vllm", "sglang")
        for weights in ("", "fp8_block", "int4_wo")
        for one, other in (("triton", "triton_next"), ("triton_next", "triton"))
    ),
    ("vllm", 90, {}, ("triton", "fp6"), ("flashinfer_cutlass", "fp6")),
]
PERMITTED = [
    ("vllm", 90, {}, ("flashinfer_cutedsl", ""), ("triton", "")),
    ("vllm", 100, {}, ("flashinfer_trtllm", ""), ("flashinfer_cutlass", "")),
    ("vllm", 90, {}, ("triton", "fp8_block"), ("flashinfer_cutlass", "fp8_block")),
    ("vllm", 90, {}, ("humming", "int4_wo"), ("marlin", "int4_wo")),
    ("vllm", 90, GPT_OSS, ("triton", "w4a16_mxfp4"), ("humming", "w4a16_mxfp4")),
    ("vllm", 100, {}, ("flashinfer_trtllm", "nvfp4"), ("flashinfer_cutlass", "nvfp4")),
    ("sglang", 90, {}, ("triton", "fp8_block"), ("deep_gemm", "fp8_block")),
    ("sglang", 100, {}, ("triton", ""), ("deep_gemm", "")),
    ("sglang", 90, GPT_OSS, ("marlin", "w4a16_mxfp4"), ("flashinfer_mxfp4", "w4a16_mxfp4")),
    ("sglang", 100, {}, ("flashinfer_trtllm", "nvfp4"), ("flashinfer_trtllm_routed", "nvfp4")),
]


def swaps(engine, capability, details, default, rival):
    """Whether a rival that is ten times as fast, and has the right output, is chosen."""
    race = {"shape": replace(MIXTRAL, quantization=default[1], **details), "capability": capability}
    known = importlib.import_module(f"moe_autotune_{engine}.alike").KERNELS
    kernels = [known.get(name, [f"{engine}_{name}"])[0] for name, _ in (default, rival)]
    ours = curve(kernel=kernels[0], **race)
    theirs = curve(rival[0], 0.1, weights=rival[1], kernel=kernels[1], **race)
    return not choice(theirs, default=ours, engine=engine).keeps_default


@pytest.mark.parametrize("swap", NEVER)
def test_a_swap_that_may_change_the_arithmetic_is_never_chosen(swap):
    assert not swaps(*swap)


@pytest.mark.parametrize("swap", PERMITTED)
def test_a_swap_that_keeps_the_arithmetic_can_be_chosen(swap):
    assert swaps(*swap)


def test_an_unlisted_kernel_is_shown_with_its_gain_whichever_name_led_to_it():
    made = choice(curve("triton", 0.5, kernel="vllm_brand_new_experts"))
    assert made.keeps_default and made.standings[1].gain == pytest.approx(2)
    assert "not known to be a safe substitute" in made.standings[1].objection


def test_a_kernel_that_runs_the_shared_experts_too_is_still_the_listed_one():
    default = curve(kernel="sglang_fused_moe_triton_with_shared")
    rival = curve("deep_gemm", 0.5, kernel="sglang_deep_gemm_with_shared")
    assert chosen(rival, default=default, engine="sglang") == "deep_gemm"


def test_only_the_curves_of_the_latest_race_are_compared():
    cache = Cache([curve(), curve("a", 0.1), curve("b", 0.9)])
    cache.add([curve(at=NOW + 1), curve("b", 0.8, at=NOW + 1)])
    (race,) = backend_races(Cache.from_bytes(cache.to_bytes()))
    assert race == [curve(at=NOW + 1), curve("b", 0.8, at=NOW + 1)]


def test_a_workloads_traffic_counts_on_whichever_backend_it_was_served(monkeypatch):
    monkeypatch.setattr("time.time", lambda: NOW)
    held = replace(MIXTRAL, quant_block=32)
    race = [curve(), curve("a", 0.5, 2), curve("b", 2, 0.5, backend_shape=held)]
    decode, prefill = (StepCount(16, 16, 9),), (StepCount(4096, 4096, 9),)
    cache = Cache(
        [Traffic(held, "batch", "w", 1, prefill, NOW), ImportedTraffic("chat", "s", decode, NOW)]
    )
    names = ("chat", "batch", "default")
    assert [choice_for(cache, race, name).chosen.curve.backend for name in names] == [
        "a",
        "b",
        "auto",
    ]
