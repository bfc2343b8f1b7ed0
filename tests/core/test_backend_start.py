"""What a server does about its backend before it loads weights."""

import logging
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from moe_autotune.backends import agreement
from moe_autotune.backends.agreement import decide_together
from moe_autotune.backends.checkpoint import Checkpoint, checkpoint_of, installed_libraries
from moe_autotune.backends.loading import Deployment, decide
from moe_autotune.errors import SettingError
from moe_autotune.settings import BackendPolicy, Mode, Settings, load_settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from moe_autotune.warmup.ranks import Ranks
from tests.forecasts import die_during
from tests.samples import ENVIRONMENT, NOW, curve

CHECKPOINT = Checkpoint("a checkpoint", "as served")
SERVER = Deployment("vllm", "0.35.0", ENVIRONMENT.device, CHECKPOINT, "/models/my model", tp=2)


def race(settings, rival_ms=0.8, **changes):
    changes = {"libraries": installed_libraries()} | changes
    curves = [curve(**changes), curve("triton", rival_ms, memory_mib=1200, **changes)]
    update_cache(settings.cache, Cache(curves))


@pytest.fixture
def best(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = Settings(tmp_path / "cache", backend=BackendPolicy.BEST)
    race(settings)
    return settings


def test_best_takes_the_winner_and_says_what_it_gains_and_costs(best):
    swap = decide(best, SERVER)
    assert swap.chosen.backend == "triton"
    assert "1.25 times as fast" in swap.announcement
    assert "200 MiB more per GPU, out of the KV cache" in swap.announcement


def test_keep_is_the_default_and_says_what_best_would_gain(best, caplog):
    assert load_settings(listed=True, environ={}).backend is BackendPolicy.KEEP
    assert decide(replace(best, backend=BackendPolicy.KEEP), SERVER) is None
    (line,) = caplog.messages
    assert "MOE_AUTOTUNE_BACKEND=best would take the backend triton" in line and "1.25" in line
    assert not Path(f"{best.cache}.journal").exists()


@pytest.mark.parametrize(
    ("rival_ms", "reason"),
    [(1.1, "which is the best for this workload"), (0.99, "ruled out: it gains less than 3%")],
)
def test_the_log_says_why_the_default_is_the_choice(best, caplog, rival_ms, reason):
    race(best, rival_ms, at=NOW + 1)
    assert decide(best, SERVER) is None and reason in caplog.text


def test_a_backends_name_is_no_value_of_the_setting():
    assert load_settings({"backend": " Best"}, environ={}).backend is BackendPolicy.BEST
    with pytest.raises(SettingError, match="must be keep or best"):
        load_settings(listed=True, environ={"MOE_AUTOTUNE_BACKEND": "triton"})


@pytest.mark.parametrize("change", [{"checkpoint": ("another", "one")}, {"device": "NVIDIA B200"}])
def test_without_a_race_the_log_gives_the_command_that_makes_one(best, caplog, change):
    assert decide(replace(best, workload="chat"), replace(SERVER, **change)) is None
    (line,) = caplog.messages
    assert shlex.split(line.partition("run: ")[2]) == [
        *("moe-autotune", "tune", "/models/my model", "--engine", "vllm", "--moe-backend", "best"),
        *("--tp", "2", "--workload", "chat", "--cache", str(best.cache)),
    ]


def test_a_race_with_other_libraries_or_another_engine_version_is_not_used(best, caplog):
    assert decide(best, replace(SERVER, version="0.36.0")) is None
    other = replace(best, cache=best.cache.with_name("other"))
    race(other, libraries=f"{installed_libraries()}, deep_gemm 0.1")
    assert decide(other, SERVER) is None
    engine, library = caplog.messages
    assert "raced with vllm 0.35.0, and this host has vllm 0.36.0" in engine
    assert "raced with deep_gemm 0.1" in library


@pytest.mark.parametrize(
    ("mode", "why_fixed"), [(Mode.TUNE, "--moe-backend names marlin"), (Mode.OBSERVE, "")]
)
def test_an_operators_flag_and_mode_observe_keep_the_engines_backend(best, caplog, mode, why_fixed):
    assert decide(replace(best, mode=mode), replace(SERVER, why_fixed=why_fixed)) is None
    (line,) = caplog.messages
    assert (why_fixed or "mode observe") in line


def test_a_model_without_experts_gets_no_line(best, caplog):
    assert decide(best, replace(SERVER, checkpoint=None)) is None and not caplog.messages


def test_after_a_failed_start_the_engines_backend_is_kept_until_the_next_race(best, caplog):
    decide(best, SERVER).probation.withdraw()
    running = decide(best, SERVER)
    decide(best, SERVER).probation.withdraw()  # A replica that is still starting has not failed.
    die_during(running.probation)
    assert decide(best, SERVER) is None
    assert "an earlier start on triton did not finish" in caplog.text
    race(best, at=NOW + 1)
    assert decide(best, SERVER)


def test_without_a_journal_the_engines_backend_is_kept(best, caplog):
    Path(f"{best.cache}.journal").write_text("a file, where the folder should be")
    assert decide(best, SERVER) is None
    assert "a failed start could not be recorded" in caplog.text


def test_a_damaged_cache_keeps_the_engines_backend_and_is_not_touched(best, caplog):
    damaged = best.cache.read_bytes()[:-9]
    best.cache.write_bytes(damaged)
    assert decide(best, SERVER) is None and best.cache.read_bytes() == damaged
    assert "the cache cannot be read" in caplog.text


def on_two_ranks(first, second):
    store = HashStore()
    with ThreadPoolExecutor() as pool:
        calls = enumerate((first, second))
        swaps = pool.map(lambda call: decide_together(*call[1], Ranks(store, call[0], 2)), calls)
    return [swap and swap.chosen for swap in swaps]


def test_ranks_take_the_first_ranks_choice_even_with_other_caches(best):
    empty = replace(best, cache=best.cache.with_name("empty"))
    first, second = on_two_ranks((best, SERVER), (empty, SERVER))
    assert first == second and first.backend == "triton"
    assert on_two_ranks((empty, SERVER), (best, SERVER)) == [None, None]


def test_all_ranks_judge_memory_at_the_servers_largest_batch(best):
    """The rival takes 244 MiB more at 8,192 tokens and 500 at 16,384, where 400 are allowed."""
    sizes = {"libraries": installed_libraries(), "at": NOW + 1, "memory_tokens": (8192, 16384)}
    default = curve(**sizes, memory_kib=(1000 << 10, 1000 << 10))
    rival = curve("triton", 0.8, **sizes, memory_kib=(1244 << 10, 1500 << 10), memory_mib=1500)
    update_cache(best.cache, Cache([default, rival]))
    small, large = (replace(SERVER, largest_batch=tokens) for tokens in (8192, 16384))
    assert "244 MiB more per GPU" in decide(best, small).announcement
    assert on_two_ranks((best, small), (best, small)) == [rival, rival]
    assert on_two_ranks((best, large), (best, large)) == [None, None]


def test_ranks_on_unequal_gpus_keep_the_engines_backend(best):
    assert on_two_ranks((best, SERVER), (best, replace(SERVER, device="another"))) == [None, None]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_if_one_rank_is_late_none_swaps_and_no_failure_is_recorded(best, monkeypatch, order):
    monkeypatch.setattr(agreement, "WAIT_S", 0.01)
    store = HashStore()
    assert [decide_together(best, SERVER, Ranks(store, rank, 2)) for rank in order] == [None, None]
    assert not [*Path(f"{best.cache}.journal").glob("*.json")]


def test_a_checkpoints_digest_depends_on_its_moe_layers_alone():
    def digest(*options, **changes):
        config = SimpleNamespace(**{"num_local_experts": 8, "hidden_size": 64} | changes)
        return checkpoint_of(config, config, *options)

    assert digest() == digest(_name_or_path="a fine-tune", max_position_embeddings=9)
    others = digest(2), digest(hidden_size=32), digest(quantization_config={"bits": 4})
    assert len({digest(), *others}) == 4
    assert digest(num_local_experts=None) is None
    tuned = digest(router_aux_loss_coef=0.02), digest(output_router_logits=True)
    assert {each.served for each in tuned} == {digest().served} != {digest(2).served}
    assert digest(router_aux_loss_coef=0.02).whole == "d53634d802b11128", "earlier releases' key"


def test_a_fine_tune_takes_the_race_of_its_model(best):
    fine_tune = replace(SERVER, checkpoint=CHECKPOINT._replace(whole="another"))
    assert decide(best, fine_tune) is None
    race(best, at=NOW + 1, served_checkpoint=CHECKPOINT.served)
    assert decide(best, fine_tune).chosen.backend == "triton"
