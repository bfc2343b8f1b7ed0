from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from moe_autotune.deadline import Deadline
from moe_autotune.warmup.ranks import Ranks

NOW = Deadline.after(0)


@pytest.fixture
def ranks():
    store = HashStore()
    return [Ranks(store, rank, size=2, on_host=2) for rank in range(2)]


def test_each_topic_has_one_leader_whose_first_word_counts(ranks):
    assert ranks[0].roll_call({"a": True}, NOW, NOW) == {"a": {0: True}}
    present = ranks[1].roll_call({"a": False, "b": True}, NOW, NOW)
    assert present == {"a": {0: True, 1: False}, "b": {1: True}}
    assert [ranks[r].agree("a", p) for r, p in ((1, 0), (0, 0), (1, 1))] == [0, 0, 0]
    assert ranks[0].receive("a", Deadline.after(0)) is None
    ranks[1].publish("a", b"decisions")
    ranks[1].publish("a", b"nothing")
    assert ranks[0].receive("a", Deadline.after(0)) == b"decisions"


def test_a_rank_that_fails_still_waits_for_the_other(ranks):
    def fail():
        with ranks[1].together(lambda: Deadline.after(60)) as folder:
            raise RuntimeError(folder)

    with ThreadPoolExecutor() as pool:
        with ranks[0].together(lambda: Deadline.after(60)) as folder:
            failing = pool.submit(fail)
            with pytest.raises(TimeoutError):
                failing.result(0.2)
        assert failing.exception(60).args == (folder,)
    assert not folder.exists()


def test_a_dead_rank_hangs_no_other(ranks, caplog):
    with ranks[0].together(lambda: Deadline.after(0.05)):
        pass
    assert "going on without it" in caplog.text
