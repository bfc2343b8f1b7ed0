"""The flags, the modes, and what happens when something is wrong."""

import os
import sys

import pytest

from moe_autotune.records import Decision, Measurement, Workload
from tests.engine.harness import ON, run, start
from tests.samples import STOCK

SMALL = {"max_num_batched_tokens": 2}


def assert_serves_stock(started):
    served = started.launched("serving")
    assert served
    assert all(configs == {STOCK.up} for configs in served.values())


def test_additional_config_enables_it_and_mode_observe_only_counts_and_measures(mixtral, tmp_path):
    flag = {"moe_autotune": {"mode": "observe", "workload": "decode"}}
    started = start(mixtral, tmp_path, {}, prompts=[2], additional_config=flag, **SMALL)
    assert_serves_stock(started)
    assert started.cache.read(Decision) == []
    assert {(m.tokens, m.tuned) for m in started.cache.read(Measurement)} == {
        (1, False),
        (2, False),
    }
    assert [w.name for w in started.cache.read(Workload)] == ["decode"]


def test_additional_config_reaches_an_engine_forked_after_plugins_were_loaded(mixtral, tmp_path):
    started = start(
        mixtral,
        tmp_path,
        {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
        before="import vllm.plugins; vllm.plugins.load_general_plugins()",
        additional_config={"moe_autotune": {}},
        dtype="bfloat16",
        prompts=[2],
        **SMALL,
    )
    decisions = started.cache.read(Decision)
    assert {(d.tokens, d.shape.dtype) for d in decisions} == {(1, "bfloat16"), (2, "bfloat16")}
    assert not all(d.stock_won for d in decisions)


@pytest.mark.parametrize("variables", [ON | {"MOE_AUTOTUNE_MODE": "off"}, {"MOE_AUTOTUNE": "0"}])
def test_off_patches_nothing(variables):
    code = """
from vllm.plugins import load_general_plugins
from vllm.v1.worker.worker_base import WorkerWrapperBase as W
before = W.init_device
load_general_plugins()
print("patched:", W.init_device is not before)
"""
    from moe_autotune_vllm import emulation

    _, output = run([sys.executable, "-c", code], emulation.environment(os.environ | variables))
    assert "patched: False" in output


@pytest.mark.parametrize(
    ("variables", "flag", "named"),
    [
        (ON | {"MOE_AUTOTUNE_BUDGET": "soon"}, {}, "MOE_AUTOTUNE_BUDGET='soon'"),
        ({}, {"moe_autotune": {"mode": "fast"}}, "moe_autotune.mode='fast'"),
    ],
)
def test_a_bad_setting_stops_the_start_and_is_named(mixtral, tmp_path, variables, flag, named):
    started = start(mixtral, tmp_path, variables, additional_config=flag, dies=True)
    assert started.exit_code == 1
    assert named in started.output.splitlines()[-1]


OTHER_BACKEND = """
import moe_autotune_vllm.emulation.cpu_worker
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
select = method.select_unquantized_moe_backend
def other(*args, **kwargs):
    backend, experts = select(*args, **kwargs)
    return backend, type("FlashInferExperts", (experts,), {})
method.select_unquantized_moe_backend = other
"""


@pytest.mark.parametrize(
    ("variables", "before", "cause"),
    [
        (ON, "import vllm; vllm.__version__ = '0.99.0'", "vLLM 0.99.0 is unknown"),
        (
            ON | {"MOE_AUTOTUNE_CACHE": "/dev/null/cache"},
            "",
            "cannot read the cache /dev/null/cache",
        ),
        (ON, OTHER_BACKEND, "`--moe-backend triton` selects"),
    ],
    ids=["unknown version", "unreadable cache", "another backend"],
)
def test_any_other_problem_is_logged_once_and_serves_stock(
    mixtral, tmp_path, variables, before, cause
):
    started = start(mixtral, tmp_path, variables, before=before, prompts=[2], **SMALL)
    (line,) = started.log
    assert line.startswith("not tuned") and cause in line
    assert_serves_stock(started)


def test_dummy_weights_promote_nothing_and_reject_nothing(mixtral, tmp_path):
    started = start(mixtral, tmp_path, load_format="dummy", prompts=[2], **SMALL)
    assert len(started.lines_with("load real weights")) == 1
    assert_serves_stock(started)
    assert started.cache.read(Decision) == []


@pytest.mark.parametrize(("expert_parallel", "layout"), [(False, (2, 1)), (True, (1, 2))])
def test_two_ranks_serve_the_same_winners(models, tmp_path, expert_parallel, layout):
    started = start(
        models("deepseek"),
        tmp_path,
        prompts=[2],
        tensor_parallel_size=2,
        enable_expert_parallel=expert_parallel,
        **SMALL,
    )
    decisions = {d.tokens: d for d in started.cache.read(Decision)}
    shape = decisions[1].shape
    assert (shape.num_experts, shape.inter_size, shape.tp_size, shape.ep_size) == (12, 64, *layout)
    assert not all(d.stock_won for d in decisions.values())
    for rank in (0, 1):
        served = started.launched("serving", rank)
        assert served == {(t, g): {decisions[t].winner.up} for t in (1, 2) for g in ("up", "down")}
    assert len(started.lines_with("tuned [")) == len(started.cache.read(Workload)) == 1


def test_emulation_is_not_among_the_installed_entry_points():
    from importlib.metadata import entry_points

    assert not [e for e in entry_points(group="vllm.platform_plugins") if "moe_autotune" in e.value]
    assert entry_points(group="vllm.general_plugins", name="moe_autotune")
