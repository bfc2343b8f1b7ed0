"""The cache files that earlier releases wrote open whole, and serve what they did there."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from moe_autotune.backends.forecast import backend_races
from moe_autotune.families import marlin
from moe_autotune.policy.bans import banned
from moe_autotune.policy.tables import ranges_of
from moe_autotune.records import Table
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.tables import TABLES
from tests.core.release import tables
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.forecasts import choice_for

GOLDEN = Path(__file__).parent / "golden/c6a55e2.msgpack"
DIGEST = "a71ebcda39df"
RECORDS = {
    **{"Decision": 15, "Rejection": 1, "Measurement": 31, "Traffic": 3, "Routing": 3, "Table": 4},
    **{"Start": 6, "ModelName": 2, "StockRange": 3, "ImportedConfig": 5, "ImportedTraffic": 1},
    **{"BackendCurve": 3, "TunedTactic": 1, "LiftedBan": 1, "Ban": 2},
}
"""How many records of each kind that release reads from the file."""
FROM_AN_H100 = GOLDEN.with_name("cbd8170.msgpack")


class Chat(Simulated):
    environment = replace(Simulated.environment, engine_version="0.35.1")


def test_every_record_is_read_and_survives_a_rewrite(caplog):
    golden = read_cache(GOLDEN)
    for cache in (golden, Cache.from_bytes(golden.to_bytes())):
        assert {kind.__name__: len(cache.read(kind)) for kind in TABLES}.items() >= RECORDS.items()
    assert golden.first_problem() == caplog.text == ""
    assert marlin.of_size(48) in banned(golden, SHAPE)


@pytest.mark.parametrize("settings", [{}, {"mode": Mode.USE}, {"pin": (DIGEST,)}])
def test_a_start_serves_the_same_table_without_a_race(cache, monkeypatch, settings):
    use_clock(monkeypatch)
    shutil.copy(GOLDEN, cache)
    layer = Chat(16).start(cache, **settings)
    assert layer.winners == dict.fromkeys(range(1, 17), marlin.of_size(8))
    assert (layer.led[0].digest, layer.timed) == (DIGEST, [])


def test_its_backend_race_is_still_shown_but_gives_no_advice():
    (race,) = backend_races(cache := read_cache(GOLDEN))
    choice = choice_for(cache, race, "no traffic")
    assert choice.keeps_default and choice.standings[-1].gain > 1
    assert choice.standings[-1].objection.endswith("race again")


def test_the_cache_that_cbd8170_wrote_on_an_h100_opens_whole_and_survives_a_save(cache, caplog):
    shutil.copy(FROM_AN_H100, cache)
    golden = update_cache(cache, Cache())
    counts = {kind.__name__: count for kind in TABLES if (count := len(golden.read(kind)))}
    assert counts == {"Decision": 54, "Measurement": 144, "Table": 3, "Start": 3, "StockRange": 27}
    assert all(ranges_of(table, golden) for table in golden.read(Table))
    assert golden.first_problem() == caplog.text == ""
    assert tables(cache).items() >= tables(FROM_AN_H100).items()
