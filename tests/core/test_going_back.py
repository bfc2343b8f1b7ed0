"""Listing the tables that were served, pinning a server to one, and lifting a ban."""

import dataclasses
import itertools
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.distributed import HashStore

from moe_autotune.errors import SettingError
from moe_autotune.families import marlin
from moe_autotune.monitor import metrics
from moe_autotune.monitor.reporter import Reporter
from moe_autotune.policy.bans import banned
from moe_autotune.records import Ban, Decision, LiftedBan, ModelName, Rejection, Table
from moe_autotune.settings import Mode, Settings, load_settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of, short_id
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from moe_autotune.tuner import Tuner
from moe_autotune.warmup.ranks import Ranks
from tests.core.simulated import CLOCK, SHAPE, Simulated, use_clock
from tests.core.test_cache import file_of, merged, tables_of
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, WINNER, decision, measurement

OLD, ALSO_OLD, NEW = map(marlin.of_size, (8, 16, 32))
YESTERDAY = {1: OLD, 2: OLD, 3: ALSO_OLD, 4: ALSO_OLD, 5: ALSO_OLD}


def won(tokens, winner, at):
    layer = Simulated()
    scope = {"environment": layer.environment, "shape": SHAPE}
    return decision(tokens, **scope, stock=layer.stock(tokens), winner=winner, at=at)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A cache that served one table, and then another. Returns its bytes and their digests."""
    path, digests = tmp_path_factory.mktemp("history") / "cache", []
    for at, winners in enumerate(({1: OLD, 2: OLD, 4: ALSO_OLD}, dict.fromkeys((1, 2, 4), NEW))):
        update_cache(path, Cache(won(t, winner, NOW + at) for t, winner in winners.items()))
        digests.append(Simulated().start(path, mode=Mode.USE).led[0].digest)
    return update_cache(path, Cache([ModelName(SHAPE, "org/tiny", NOW)])).to_bytes(), *digests


@pytest.fixture
def old(history, cache, monkeypatch, caplog):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)
    cache.write_bytes(history[0])
    return history[1]


def test_the_tables_are_listed_latest_first_with_their_winners(run, old, history):
    listed = json.loads(run("cache", "tables", "--json").out)["tables"]
    assert [table["digest"] for table in listed] == [history[2], old]
    assert listed[1]["winners"] == [short_id(OLD), short_id(ALSO_OLD)]
    out = run("cache", "tables", "--model", "TINY").out
    assert out.index("org/tiny") < out.index("last start") < out.index(history[2]) < out.index(old)
    assert "no config table of that model" in run("cache", "tables", "--model", "other").error


def test_a_pin_serves_the_old_table_and_changes_no_decision(cache, old, caplog):
    decisions = read_cache(cache).read(Decision)
    layer = Simulated().start(cache, pin=("0123456789ab", old))
    assert (layer.winners, layer.timed, layer.led[0].digest) == (YESTERDAY, [], old)
    assert f"pinned [{SHAPE}]" in caplog.text and "WARNING" not in caplog.text
    assert read_cache(cache).read(Decision) == decisions


def test_a_pinned_server_claims_no_gain(cache, old):
    (summary,) = (layer := Simulated()).start(cache, pin=(old,)).led
    summary.environment = ENVIRONMENT
    (reporter := Reporter("default", CacheWriter(Path("unused")))).add(
        summary, layer, sample_routing=False
    )
    names = {name for name, _, _ in reporter._samples({1: 1})}
    assert "tuned_step_ratio" in names and "layer_gain_ratio" not in names


def test_the_other_ranks_follow_the_leaders_pin_and_do_not_save_it(cache, old, tmp_path):
    leader, other, store = Simulated(), Simulated(), HashStore()
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(leader.start, cache, Ranks(store, 0, 2), pin=(old,))
        other.start(tmp_path / "other", Ranks(store, 1, 2))
    assert leading.result().winners == other.winners == YESTERDAY
    assert read_cache(tmp_path / "other").read(Decision) == []


def test_ranks_with_a_cache_of_their_own_obey_the_ban_of_a_pinned_leader(run, cache, old, tmp_path):
    assert not run("cache", "ban", short_id(OLD)).error
    leader, other, store = Simulated(), Simulated(), HashStore()
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(leader.start, cache, Ranks(store, 0, 2), pin=(old,))
        other.start(tmp_path / "other", Ranks(store, 1, 2), pin=(old,))
    assert leading.result().winners == other.winners == dict.fromkeys((3, 4, 5), ALSO_OLD)


def test_a_pin_obeys_a_ban_until_it_is_lifted(run, cache, old, caplog):
    assert not run("cache", "ban", short_id(OLD)).error
    assert f"would replace the banned {short_id(OLD)}" in run("cache", "tables").out
    assert Simulated().start(cache, pin=(old,)).winners == dict.fromkeys((3, 4, 5), ALSO_OLD)
    assert f"all of the pinned table {old}: stock is served at 1-2 tokens" in caplog.text
    assert not run("cache", "unban", short_id(OLD)).error
    assert Simulated().start(cache, pin=(old,)).winners == YESTERDAY


def test_a_pin_obeys_the_output_check(cache, old):
    layer = Simulated()
    layer.run = lambda c, *call: Simulated.run(layer, c, *call) * (2 if c == OLD else 1)
    assert set(layer.start(cache, pin=(old,)).winners.values()) == {ALSO_OLD}


def test_pruning_keeps_what_a_pin_needs(run, cache, old):
    assert not run("cache", "prune").error
    assert Simulated().start(cache, pin=(old,)).winners == YESTERDAY


def test_a_table_that_is_too_old_to_rebuild_is_refused_whole(run, cache, old, caplog):
    tables = tables_of(cache.read_bytes())
    del tables["candidates"][id_of(OLD)]  # as an earlier release's `prune` did
    cache.write_bytes(file_of(tables))
    assert "too old to rebuild" in run("cache", "tables").out
    assert Simulated().start(cache, pin=(old,)).winners == {}
    assert "too old to rebuild" in caplog.text and "not tuned" in caplog.text


@pytest.mark.parametrize("cause", ["no table of this", "another environment", "pin only one"])
def test_a_pin_that_does_not_fit_gives_stock_and_never_the_latest_winners(
    cache, old, history, caplog, cause
):
    layer = Simulated()
    if cause == "another environment":
        layer.environment = dataclasses.replace(layer.environment, engine_version="9")
    pin = {"no table of this": ("0123456789ab",), "pin only one": history[1:]}.get(cause, (old,))
    assert (layer.start(cache, pin=pin).winners, layer.timed) == ({}, [])
    assert cause in caplog.text and len(read_cache(cache).read(Table)) == 2


def test_the_setting_takes_digests_as_people_write_them():
    both = "0123456789ab", "ba9876543210"
    settings = load_settings(True, environ={"MOE_AUTOTUNE_PIN": " 0123456789AB, ba9876543210,"})
    assert (settings.pin, settings.mode) == (both, Mode.USE)
    assert load_settings({"pin": list(both)}, environ={}).pin == both
    with pytest.raises(SettingError, match=r"MOE_AUTOTUNE_PIN.*12 hex digits"):
        load_settings(True, environ={"MOE_AUTOTUNE_PIN": "yesterday"})


def test_a_lift_survives_merging_in_any_order_and_a_later_ban_survives_it():
    ban = Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW)
    parts = [Cache([ban]), Cache([LiftedBan(MIXTRAL, WINNER, NOW + 1)]), Cache([decision()])]
    for order in itertools.permutations(parts):
        # An earlier release reads only the rejections, so the ban itself must have gone.
        assert not tables_of(merged(*order).to_bytes())["rejections"]
        again = dataclasses.replace(ban, at=NOW + 2)
        assert banned(merged(Cache([again]), *order), MIXTRAL) == {WINNER}


def test_a_lifted_ban_that_an_earlier_release_merged_back_in_stays_lifted():
    ban = Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW)
    tables = tables_of(Cache([LiftedBan(MIXTRAL, WINNER, NOW + 1)]).to_bytes())
    assert not banned(
        Cache.from_bytes(file_of(tables | tables_of(Cache([ban]).to_bytes()))), MIXTRAL
    )


def test_a_lifted_ban_does_not_hide_a_later_rejection():
    ban = Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW)
    wrong = Rejection(ENVIRONMENT, MIXTRAL, WINNER, "its output differs", NOW + 2)
    parts = [ban], [LiftedBan(MIXTRAL, WINNER, NOW + 1), wrong], [ban]
    assert merged(*map(Cache, parts)).read(Rejection) == [wrong]


def test_a_ban_and_its_lift_each_win_over_a_clock_that_was_ahead(run, cache):
    ban = Ban(ENVIRONMENT, MIXTRAL, WINNER, 2 * NOW)
    assert short_id(WINNER) in run("show", records=[ban]).out
    assert not run("cache", "unban", short_id(WINNER), records=[decision(), ban]).error
    assert "no banned winner has the id" in run("cache", "unban", short_id(WINNER)).error
    assert not run("cache", "ban", short_id(WINNER)).error
    assert banned(read_cache(cache), MIXTRAL) == {WINNER}


def test_a_winner_whose_ban_is_lifted_is_raced_again_once(run, cache, monkeypatch):
    use_clock(monkeypatch)
    best = Simulated(1).start(cache).winners[1]
    run("cache", "ban", short_id(best))
    assert Simulated(1).start(cache).winners.get(1) != best
    run("cache", "unban", short_id(best))
    assert Simulated(1).start(cache).winners[1] == best
    assert Simulated(1).start(cache).timed == []


def test_a_banned_winners_latency_is_hidden_except_where_it_is_stock(run):
    records = [decision(16), decision(64, stock=WINNER, winner=WINNER)]
    records += [measurement(16), measurement(64), measurement(128, candidate=STOCK)]

    def shown():
        tokens = [row["num_tokens"] for row in run("export").rows]
        assert f"{len(tokens)} latency rows" in run("show").out
        return tokens

    assert not run("cache", "ban", short_id(WINNER), records=records).error
    assert shown() == ["64", "128"]
    run("cache", "unban", short_id(WINNER))
    assert shown() == ["16", "64", "128"]


def test_the_metrics_tell_a_pin_from_a_refused_one_and_count_its_buckets(cache, monkeypatch):
    def metrics_of(path=cache, **settings):
        tuner, model, samples = Tuner(Settings(path, **settings)), OneWinner().as_model(), []
        monkeypatch.setattr(metrics, "publish", samples.extend)
        tuner.before_capture(model)
        if counter := tuner.after_capture(model):
            tuner.stop_counting()
            counter.count(1, 1)
            counter.every_tick(time.time())
        labels = {name: labels for name, labels, _ in samples}
        values = {(name, labels.get("config")): value for name, labels, value in samples}
        return labels, values, (labels["layer_info"]["verdict"], labels["layer_info"]["reason"])

    class OneWinner(Simulated):
        def run(self, candidate, layer, hidden, *routing):
            CLOCK.last = self, len(hidden), 1 if candidate.up["block_size_m"] == 16 else 10
            return hidden

    use_clock(monkeypatch)
    labels, values, verdict = metrics_of()
    assert (verdict, values["buckets_tuned", None]) == (("tuned", ""), 4)
    assert (values["steps_total", "winner"], values["steps_total", "stock"]) == (1, 0)
    assert (labels["layer_info"]["mode"], labels["layer_info"]["chosen_by"]) == ("tune", "engine")
    _, values, verdict = metrics_of(pin=(labels["table_info"]["digest"],))
    assert (verdict, values["buckets_tuned", None]) == (("pinned", ""), 4)
    _, values, verdict = metrics_of(pin=("0" * 12,))
    assert (verdict, values["steps_total", "stock"]) == (("not tuned", "pin refused"), 1)
    cache.with_name("other").write_text("somebody else's file")
    assert metrics_of(cache.with_name("other"))[2] == ("not tuned", "failed")
