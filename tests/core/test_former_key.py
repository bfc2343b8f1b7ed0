"""A host whose key has gained a switch still serves, and still bars, what its cache holds."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from torch.distributed import HashStore

from moe_autotune.records import WITHOUT_DEEP_GEMM, Decision, Rejection
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.deaths import Ending
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.ranks import Ranks
from tests.core.simulated import SHAPE, Simulated
from tests.core.test_going_back import ALSO_OLD, NEW, OLD, YESTERDAY, history, old  # noqa: F401
from tests.forecasts import served_next
from tests.samples import NOW

FORMER = Simulated.environment
LATEST = dict.fromkeys(YESTERDAY, NEW)
pytestmark = pytest.mark.usefixtures("old")


class WithoutNvcc(Simulated):
    environment = replace(FORMER, kernel_hash=f"{FORMER.kernel_hash}+{WITHOUT_DEEP_GEMM}")


def test_the_former_winners_are_served_and_the_commands_agree(cache):
    assert WithoutNvcc().start(cache, mode=Mode.USE).winners == LATEST
    served = served_next(read_cache(cache), cache, WithoutNvcc.environment, SHAPE, "default")
    assert {t: d.winner for t, d in served.winners(range(1, 9)).items()} == LATEST


def test_they_are_raced_again_once_and_the_other_hosts_keep_theirs(cache):
    theirs = read_cache(cache).read(Decision, FORMER)
    assert WithoutNvcc(4).start(cache).led[0].raced == {1, 2, 4}
    assert WithoutNvcc(4).start(cache).timed == []
    assert read_cache(cache).read(Decision, FORMER) == theirs


def test_a_host_with_deep_gemm_takes_nothing_from_one_without(tmp_path):
    assert WithoutNvcc(1).start(tmp_path / "new").winners
    assert Simulated(1).start(tmp_path / "new", mode=Mode.USE).winners == {}


def test_a_former_pin_is_served_on_two_ranks_without_a_warning(cache, old, tmp_path, caplog):  # noqa: F811
    leader, other, store = WithoutNvcc(), WithoutNvcc(), HashStore()
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(leader.start, cache, Ranks(store, 0, 2), pin=(old,))
        other.start(tmp_path / "other", Ranks(store, 1, 2), pin=(old,))
    assert leading.result().winners == other.winners == YESTERDAY
    own = leader.led[0].digest
    assert f"table {old} has the digest {own}" in caplog.text and "WARNING" not in caplog.text
    assert WithoutNvcc().start(cache, pin=(old, own)).winners == YESTERDAY


@pytest.mark.parametrize("cause", ["ban", "rejection", "crash"])
def test_what_was_barred_under_the_former_key_stays_barred(run, cache, old, cause):  # noqa: F811
    if cause == "ban":
        assert not run("cache", "reject", short_id(OLD)).error
    elif cause == "rejection":
        update_cache(cache, Cache([Rejection(FORMER, SHAPE, OLD, "its output differs", NOW)]))
    else:
        Journal(cache, FORMER, SHAPE).record_failure(OLD, Ending.DEVICE_FAULT)
    assert set(WithoutNvcc().start(cache, pin=(old,)).winners.values()) == {ALSO_OLD}
