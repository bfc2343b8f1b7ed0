"""An operator's bans outlive damage to the rest of the cache."""

import os
import shutil
from pathlib import Path

import pytest

from moe_autotune.policy.bans import banned
from moe_autotune.records import Ban, LiftedBan
from moe_autotune.store import file
from moe_autotune.store.bans import copy_of, salvaged
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import open_cache, read_alone, read_cache, update_cache
from tests.core.simulated import Simulated, use_clock
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, WINNER, decision

BAN = Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW, has_own_key=True)
GOLDEN = Path(__file__).parent / "golden/c6a55e2.msgpack"


def damage(path, how=lambda data: data[:100]):
    path.write_bytes(how(path.read_bytes()))
    os.utime(path, (0, 0))


def test_a_start_on_a_damaged_cache_races_again_and_serves_no_banned_winner(
    run, cache, monkeypatch, caplog
):
    use_clock(monkeypatch)
    winner = Simulated().start(cache).winners[1]
    assert not run("cache", "ban", short_id(winner)).error
    damage(cache)
    second = Simulated().start(cache)
    assert second.timed and winner not in second.winners.values()
    assert "keeps 1 bans\n" in caplog.text


@pytest.mark.parametrize(
    "loss",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
        lambda path: path.write_bytes(Cache([decision()]).to_bytes()),
    ],
    ids=["emptied", "deleted", "restored from an older copy"],
)
def test_a_ban_holds_after_the_file_is_lost_and_the_next_save_puts_it_back(cache, loss):
    update_cache(cache, Cache([BAN]))
    loss(cache)
    assert open_cache(cache).read(Ban) == [BAN]
    update_cache(cache, Cache())
    assert read_alone(cache).read(Ban) == [BAN]


def test_deleting_the_journal_too_forgets_the_bans(cache):
    update_cache(cache, Cache([BAN]))
    cache.unlink(), shutil.rmtree(f"{cache}.journal")
    assert open_cache(cache).size() == 0


def test_a_lift_outlives_damage_too(cache):
    update_cache(cache, Cache([BAN]))
    update_cache(cache, Cache([LiftedBan(MIXTRAL, WINNER, NOW + 1)]))
    damage(cache)
    assert open_cache(cache).read(Ban) == []
    assert update_cache(cache, Cache([BAN])).read(Ban) == []


def test_the_copy_brings_back_no_ban_that_an_earlier_release_has_lifted(cache):
    update_cache(cache, Cache([BAN]))
    cache.write_bytes(Cache([LiftedBan(MIXTRAL, WINNER, NOW + 1)]).to_bytes())
    assert read_cache(cache).read(Ban) == []


def test_a_cache_with_no_copy_yet_has_its_bans_picked_out_of_the_damage(cache, caplog):
    shutil.copy(GOLDEN, cache)
    bans = read_cache(cache).read(Ban)
    damage(cache, lambda data: data.replace(b"winner_ms", b"\xc1" * 5)[:-9])
    assert open_cache(cache).read(Ban) == read_alone(copy_of(cache)).read(Ban) == bans != []
    assert "make any other ban again" in caplog.text


def test_no_damaged_byte_makes_a_ban_of_something_else():
    data = Cache([BAN, decision()]).to_bytes()
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert {(ban.shape, ban.candidate) for ban in salvaged(damaged)} <= {(MIXTRAL, WINNER)}


def test_a_damaged_copy_costs_nothing_and_is_repaired(cache):
    update_cache(cache, Cache([BAN]))
    damage(copy_of(cache))
    assert update_cache(cache, Cache()).read(Ban) == read_alone(copy_of(cache)).read(Ban) == [BAN]


def test_a_ban_is_saved_with_a_warning_where_no_copy_can_be_made(cache, caplog):
    Path(f"{cache}.journal").touch()
    update_cache(cache, Cache([BAN]))
    assert read_cache(cache).read(Ban) == [BAN] and "cannot copy the cache's bans" in caplog.text


def test_a_link_leads_to_the_same_copy_which_has_the_caches_permissions(cache):
    update_cache(cache, Cache())
    cache.chmod(0o660)
    (link := cache.with_name("link")).symlink_to(cache)
    update_cache(link, Cache([BAN, Ban(ENVIRONMENT, MIXTRAL, STOCK, NOW)]))
    assert copy_of(cache).stat().st_mode & 0o777 == 0o660
    damage(cache)
    assert banned(open_cache(cache), MIXTRAL) == {WINNER, STOCK}


def test_a_start_that_dies_while_it_begins_a_new_cache_loses_no_ban(cache, monkeypatch):
    def die(*arguments, **more):
        raise KeyboardInterrupt

    cache.write_bytes(Cache([BAN, decision()]).to_bytes())
    damage(cache, lambda data: data.replace(b"winner_ms", b"?"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(file, "replace_file", die)
        open_cache(cache)
    assert open_cache(cache).read(Ban) == [BAN]
