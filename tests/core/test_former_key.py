"""A host whose key has gained a switch is another environment, in which bans still hold."""

from dataclasses import replace

from moe_autotune.settings import Mode
from moe_autotune.store.codec import short_id
from tests.core.simulated import Simulated, use_clock


class WithoutNvcc(Simulated):
    environment = replace(
        Simulated.environment, kernel_hash=f"{Simulated.environment.kernel_hash}+no usable DeepGEMM"
    )


def test_it_races_for_itself_and_obeys_a_ban_from_under_the_other_key(run, cache, monkeypatch):
    use_clock(monkeypatch)
    banned = Simulated(1).start(cache).winners[1]
    assert WithoutNvcc(1).start(cache, mode=Mode.USE).winners == {}
    assert not run("cache", "ban", short_id(banned)).error
    assert WithoutNvcc(1).start(cache).winners[1] != banned
