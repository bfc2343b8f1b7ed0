"""Racing backends with `tune`, and servers that start on the winner."""

import os
import shutil
import signal
import sys
import time
from dataclasses import replace

import pytest

import moe_autotune
from moe_autotune import log
from moe_autotune.backends import agreement, loading, tactics, trials
from moe_autotune.backends.checkpoint import installed_libraries
from moe_autotune.backends.loading import Swap
from moe_autotune.backends.probation import Probation
from moe_autotune.records import BackendCurve, Environment, LayerShape, TunedTactic
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import Change
from moe_autotune.store.file import read_cache, update_cache
from tests.engine.checkpoints import CONFIGS, write_with_int4_experts
from tests.engine.engine import NAME
from tests.engine.forks import forked
from tests.engine.harness import ON, SAVED_S, start
from tests.engine.test_layers import Model
from tests.engine.test_workbench import command
from tests.samples import ENVIRONMENT, NOW, curve

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")
KEEP = ON | {"MOE_AUTOTUNE_MODE": "use"}
BEST = KEEP | {"MOE_AUTOTUNE_BACKEND": "best"}
SMALL = {"prompts": [2], "steps": 2, "max_tokens": 2}
ON_TRITON = "UnquantizedFusedMoEMethod/TritonExperts"
pytestmark = pytest.mark.xdist_group("backends")


@pytest.fixture(scope="module")
def int4(mixtral, tmp_path_factory):
    """SGLang's default for it is Marlin, which launches no Triton GEMM."""
    return write_with_int4_experts(mixtral, tmp_path_factory.mktemp("int4") / "model")


def race(model, folder, *options, fastest, wrong="", finishes=True):
    def use_the_virtual_clock():
        trials.COMMAND = [sys.executable, "-m", "tests.engine.trial", fastest, wrong]

    arguments = "--moe-backend", "best", "--tokens", "1,2", "--max-tokens", 2, *options
    code, out, log = command(folder, "tune", model, *arguments, before=use_the_virtual_clock)
    assert code == 0 if finishes else "run the same command to resume" in code, log
    return out


@pytest.fixture(scope="module")
def raced(int4, tmp_path_factory):
    """The output and the cache of a race that Triton has won."""
    folder = tmp_path_factory.mktemp("raced")
    return race(int4, folder, fastest="triton"), folder / "cache.msgpack"


@pytest.fixture
def folder(raced, tmp_path):
    shutil.copy(raced[1], tmp_path)
    return tmp_path


@SGLANG_ONLY
def test_tune_races_marlin_and_triton_and_names_the_flag_of_the_winner(raced):
    curves = read_cache(raced[1]).read(BackendCurve)
    assert {(c.backend, c.kernel, c.tokens, c.problem) for c in curves} == {
        ("auto", "sglang_marlin_moe", (1, 2), ""),
        ("triton", "sglang_fused_moe_triton", (1, 2), ""),
    }
    # Two layers of eight experts have three matrices each, of 64 by 128 nibbles, and their scales.
    assert all(1 < c.memory_mib * 2**20 / (2 * 8 * 3 * 64 * 128 / 2) < 1.3 for c in curves)
    assert {(c.memory_tokens, c.memory_kib[-1] - int(c.memory_mib * 1024)) for c in curves} == {
        ((1, 2), 0)
    }
    assert "auto (ms)  triton (ms)" in raced[0] and "--moe-runner-backend triton" in raced[0]


@SGLANG_ONLY
def test_best_starts_on_the_winner_and_answers_as_naming_it_does(int4, folder):
    chosen = start(int4, folder, BEST, **SMALL)
    assert len(chosen.lines_with("taking the backend triton")) == 1 and not chosen.warnings
    assert not chosen.lines_with("a winner is not installed") and chosen.launched()
    assert not [*folder.glob("*.journal/*.json")]
    named = start(int4, folder, KEEP, moe_runner_backend="triton", **SMALL)
    assert chosen.launched() == named.launched()
    chosen.assert_answers_as(named, tolerance=0)

    kept = start(int4, folder, KEEP, **SMALL)
    assert kept.lines_with("best would take the backend triton") and not kept.launches
    chosen.assert_answers_as(kept)


@SGLANG_ONLY
def test_an_operators_flag_wins(int4, folder):
    started = start(int4, folder, BEST, moe_runner_backend="marlin", **SMALL)
    assert started.lines_with("because --moe-runner-backend names marlin") and not started.launches


@SGLANG_ONLY
@pytest.mark.full
def test_a_start_that_dies_on_the_winner_is_followed_by_one_on_the_engines_backend(int4, folder):
    def die_while_loading():
        from sglang.srt.layers.quantization.compressed_tensors import schemes

        on_triton = schemes.CompressedTensorsWNA16TritonMoE
        on_triton.process_weights_after_loading = lambda *call: os.killpg(0, signal.SIGKILL)

    start(int4, folder, BEST, before=die_while_loading, dies=True, **SMALL)
    second = start(int4, folder, BEST, before=die_while_loading, **SMALL)
    assert second.lines_with("an earlier start on triton did not finish") and second.logprobs


@SGLANG_ONLY
@pytest.mark.full
@pytest.mark.parametrize(("fastest", "wrong"), [("auto", ""), ("triton", "triton")])
def test_best_stays_on_the_default_if_the_rival_is_slower_or_wrong(int4, tmp_path, fastest, wrong):
    out = race(int4, tmp_path, fastest=fastest, wrong=wrong)
    assert ("its output differs from the default's" in out) == bool(wrong)
    started = start(int4, tmp_path, BEST, **SMALL)
    assert started.lines_with("its output differs" if wrong else "which is the best for this")
    assert not started.launches


@SGLANG_ONLY
@pytest.mark.full
def test_a_race_whose_default_was_cut_short_counts_only_once_it_has_been_resumed(int4, tmp_path):
    race(int4, tmp_path, "--budget", 0.001, fastest="triton", finishes=False)
    started = start(int4, tmp_path, BEST, **SMALL)
    assert started.lines_with("before its own tuning was finished") and not started.launches
    assert "the choice is triton" in race(int4, tmp_path, fastest="triton")


@SGLANG_ONLY
@pytest.mark.full
def test_two_ranks_start_on_the_winner(int4, tmp_path):
    race(int4, tmp_path, "--ep", 2, fastest="triton")
    layout = SMALL | {"ranks": 2, "ep": True}
    chosen = start(int4, tmp_path, BEST, **layout)
    assert chosen.launched(rank=0) == chosen.launched(rank=1) != {}
    named = start(int4, tmp_path, KEEP, moe_runner_backend="triton", **layout)
    chosen.assert_answers_as(named, tolerance=0)


def store_a_race_won_by(backend):
    """Under emulation vLLM has only Triton, so these curves are made up for the starting server."""
    decide = agreement.decide

    def with_race(settings, server):
        race = {
            "environment": Environment(server.engine, server.version, "", "", server.device),
            "shape": LayerShape(8, 2, 128, 64, "float16"),
            "checkpoint": server.checkpoint.whole,
            "libraries": installed_libraries(),
            "implementation": ON_TRITON,
        }
        default = curve(**race)
        update_cache(
            settings.cache,
            Cache([default, replace(curve(backend, 0.5), **race, backend_shape=None)]),
        )
        return decide(settings, server)

    agreement.decide = with_race


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        ("SIGTERM to the launcher", None),
        pytest.param("SIGINT to every process", None, marks=pytest.mark.full),
        pytest.param("SIGTERM to the worker", "unexplained", marks=pytest.mark.full),
        ("an exception", "raised"),
    ],
)
def test_a_stop_while_a_proven_backend_loads_is_told_from_a_crash(
    request, mixtral, tmp_path, how, ending
):
    """The launcher and the worker are processes of their own, as they are in a pod."""
    if NAME == "sglang":
        model, options = request.getfixturevalue("int4"), SMALL
        shutil.copy(request.getfixturevalue("raced")[1], tmp_path)
    else:
        model, options = mixtral, SMALL | {"moe_backend": "auto"}

    def prepare():
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if NAME == "vllm":
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `vllm serve` does
            store_a_race_won_by("triton")

    def end_while_loading():
        launcher = os.getpid()

        def end(*call):
            if how == "an exception":
                raise RuntimeError("no kernel image is available")
            whom = {"launcher": launcher, "process": 0, "worker": os.getpid()}[how.split()[-1]]
            os.kill(whom, signal.Signals[how.split()[0]])
            time.sleep(20)
            os.killpg(0, signal.SIGKILL)  # The pod's grace period is over.

        prepare()
        if NAME == "vllm":
            from vllm.model_executor.models.mixtral import MixtralForCausalLM
        else:
            from sglang.srt.models.mixtral import MixtralForCausalLM
        MixtralForCausalLM.load_weights = end

    assert start(model, tmp_path, BEST, before=prepare, **options).lines_with("taking the backend")
    start(model, tmp_path, BEST, before=end_while_loading, dies=True, **options)
    assert [*tmp_path.glob("*.journal/*.json")]
    set_aside = moe_autotune.show(tmp_path / "cache.msgpack")["set_aside"]
    assert [each["ending"] for each in set_aside] == ([ending] if ending else [])
    assert all(each["flags"] for each in set_aside)


def test_the_choice_is_made_for_the_servers_own_largest_batch(mixtral, tmp_path):
    def before():
        def decide(settings, server):
            log.info(f"choosing for {server.largest_batch} tokens")

        loading.decide = agreement.decide = decide

    started = start(mixtral, tmp_path, BEST, before=before, **SMALL)
    assert started.lines_with("choosing for 2 tokens")


@VLLM_ONLY
def test_a_choice_that_vllm_refuses_costs_one_line(mixtral, tmp_path):
    def before():
        store_a_race_won_by("flashinfer_trtllm")

    started = start(mixtral, tmp_path, BEST, before=before, moe_backend="auto", **SMALL)
    (line,) = started.lines_with("backend")
    assert "keeping the engine's backend, because vLLM refuses flashinfer_trtllm here" in line
    assert started.launched() and not [*tmp_path.glob("*.journal/*.json")]


@VLLM_ONLY
@pytest.mark.full
def test_both_of_vllms_ranks_take_the_first_ranks_choice(mixtral, tmp_path):
    def before():
        store_a_race_won_by("triton")

    started = start(mixtral, tmp_path, BEST, before=before, moe_backend="auto", ranks=2, **SMALL)
    assert len(started.lines_with("taking the backend triton")) == 2


@VLLM_ONLY
@forked
def test_only_the_raced_layer_is_swapped_and_the_compile_caches_key_changes_with_it(tmp_path):
    from vllm.config import get_current_vllm_config

    from moe_autotune_vllm.swapping import Swapping

    model, shape = Model(tmp_path, "auto"), LayerShape(4, 2, 128, 128, "float16")
    config, race = get_current_vllm_config(), {"shape": shape, "implementation": ON_TRITON}
    usual = config.compile_factors().get("additional")
    unused = Probation(tmp_path / "cache", ENVIRONMENT, shape, Change("backend", "triton"))
    swapping = Swapping(Swap(curve(**race), curve("triton", **race), "taking it", unused), config)

    def backend_of(**layer):
        return model.add(**layer).routed_experts.moe_config.moe_backend

    assert backend_of(inter=64) == backend_of(quantization=CONFIGS["fp8 blocks"]) == "auto"
    assert config.compile_factors().get("additional") == usual
    assert backend_of() == "triton" and config.compile_factors().get("additional") != usual
    swapping.end()
    assert backend_of() == "auto"


@VLLM_ONLY
def test_a_model_with_a_step_of_its_own_after_loading_keeps_its_backend(mixtral, tmp_path):
    def before():
        from vllm.model_executor.models.mixtral import MixtralMoE

        MixtralMoE.process_weights_after_loading = lambda self: None
        store_a_race_won_by("triton")

    started = start(mixtral, tmp_path, BEST, before=before, moe_backend="auto", **SMALL)
    (line,) = started.lines_with("backend")
    assert "because the model's MixtralMoE has a process_weights_after_loading" in line
    assert started.launched() and not [*tmp_path.glob("*.journal/*.json")]


def test_a_start_restores_tactics_before_it_tunes_and_then_records_the_engines(mixtral, tmp_path):
    """FlashInfer's tuner needs a GPU, so `tests/dry` has it. This checks where it is called."""

    def restore(*call):
        (group,) = call[-1]()
        log.info(f"restoring for {group.num_layers} layers")

    def before():
        tactics.restore = restore
        tactics.tuned_by_engine = lambda _, *scope: [TunedTactic(*scope, "{}", "op", "[]", NOW)]

    started = start(mixtral, tmp_path, BEST, before=before, linger_s=SAVED_S, **SMALL)
    assert started.launched() and not started.lines_with("not restoring")
    assert started.log.index("restoring for 2 layers") < started.log.index(
        started.lines_with("tuned [")[0]
    )
    assert [tactic.op for tactic in started.cache.read(TunedTactic)] == ["op"]
