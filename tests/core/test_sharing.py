"""One cache under several users and several names. Changing the user takes root."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import pytest

from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import Decision, Traffic
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import Ending
from moe_autotune.store.file import read_cache, update_cache, verify_usable
from moe_autotune.store.journal import Journal
from moe_autotune.store.lock import lock_of, locked
from moe_autotune.store.spool import Spool
from tests.core.simulated import Simulated, use_clock
from tests.forecasts import suspects
from tests.samples import ENVIRONMENT, MIXTRAL, WINNER, candidate, decision

ROOT, ANN, BOB, TEAM = 0, 61001, 61002, 61000
FORK = multiprocessing.get_context("fork")
needs_root = pytest.mark.skipif(os.geteuid() != ROOT, reason="only root can become another user")


@pytest.fixture
def shared():
    """A cache in a folder that other users can reach, which pytest's own is not."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "cache")


def give(path, owner, group, mode):
    os.chown(path, owner, group)
    path.chmod(mode)


def as_user(user, work, *arguments):
    """Returns the error of the work, or "", from a process of that user under umask 022."""

    def run():
        os.setgroups([TEAM] if user else []), os.setgid(user), os.setuid(user), os.umask(0o022)
        try:
            work(*arguments)
        except (CacheError, AssertionError, OSError) as error:
            sender.send(describe(error))
        else:
            sender.send("")

    receiver, sender = FORK.Pipe(duplex=False)
    (process := FORK.Process(target=run)).start()
    process.join()
    assert process.exitcode == 0
    return receiver.recv()


@needs_root
def test_a_folder_that_root_has_made_for_the_cache_does_not_lock_the_server_out(shared):
    give(shared.parent, ANN, ANN, 0o755)
    cache = shared.parent / "new/deeper/cache"
    assert as_user(ROOT, use, cache, 1) == as_user(ANN, use, cache, 2) == ""


def use(cache, tokens):
    """Do all that a start does on disk, and find what the earlier users have left."""
    verify_usable(cache)
    journal = Journal(cache, ENVIRONMENT, MIXTRAL)
    journal.verify_writable()
    Spool(cache).write([Traffic(MIXTRAL, "default", str(tokens), 1, (), time.time())])
    Spool(cache).fold_if_due()
    with journal.turn(Deadline.after(0)) as has_turn, journal.on_record(WINNER):
        assert has_turn
    journal.record_failure(candidate(group=tokens), Ending.DEVICE_FAULT)
    assert len(suspects(cache, ENVIRONMENT, MIXTRAL).barred) == tokens
    update_cache(cache, Cache([decision(tokens)]))
    # NFS locks only a file that is open for writing.
    lock_of(cache).open("a").close()


@needs_root
@pytest.mark.parametrize(
    ("folder", "users"),
    [
        ((ANN, ANN, 0o755), [ROOT, ANN, ROOT, ANN]),
        ((ANN, ANN, 0o700), [ANN, ROOT, ANN]),
        ((ROOT, TEAM, 0o775), [ANN, BOB, ROOT, ANN, BOB]),
        ((ROOT, TEAM, 0o2775), [ROOT, ANN, BOB, ANN]),
        ((ROOT, ROOT, 0o777), [ANN, BOB, ANN]),
    ],
    ids=["root first", "root later", "a group", "an inherited group", "everybody"],
)
def test_all_who_may_write_in_the_folder_share_the_cache(shared, folder, users):
    give(shared.parent, *folder)
    assert [as_user(user, use, shared, n) for n, user in enumerate(users, 1)] == [""] * len(users)
    assert len(read_cache(shared).read(Decision)) == len(users)


@needs_root
def test_the_lock_and_the_journal_take_the_caches_owner_and_permissions(shared):
    shared.write_bytes(Cache().to_bytes())
    give(shared, ANN, TEAM, 0o660)
    assert as_user(ROOT, use, shared, 1) == ""
    for path, bits in ((lock_of(shared), 0o660), (Path(f"{shared}.journal"), 0o770)):
        found = path.stat()
        assert (found.st_uid, found.st_gid, found.st_mode & bits) == (ANN, TEAM, bits)
        assert not found.st_mode & 0o002


@needs_root
def test_a_lock_that_an_earlier_release_left_as_root_still_works(shared):
    give(shared.parent, ANN, ANN, 0o755)
    lock_of(shared).touch()
    give(lock_of(shared), ROOT, ROOT, 0o644)
    assert as_user(ANN, update_cache, shared, Cache([decision()])) == ""
    with locked(shared, 0):
        give(lock_of(shared), ROOT, ROOT, 0o644)
        assert "stays held" in as_user(ANN, lambda: locked(shared, 0).__enter__())


@needs_root
@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("cache.lock", lambda path: path.touch(0o600), "cannot use the cache's lock"),
        ("cache.journal", lambda path: path.mkdir(0o755), "cannot keep the crash journal"),
        ("cache", lambda path: (path.touch(0o644), give(path.parent, 0, 0, 0o1777)), "sticky"),
    ],
)
def test_what_would_stop_a_user_from_saving_is_found_beforehand(shared, name, make, cause):
    give(shared.parent, ANN, ANN, 0o755)
    assert as_user(ANN, verify_usable, shared) == ""
    make(shared.with_name(name))
    assert cause in as_user(ANN, verify_usable, shared)
    assert [path.name for path in shared.parent.iterdir()] == [name]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_lock_that_is_a_link_does_not_open_its_target_to_others(cache, link):
    (private := cache.with_name("private")).touch(0o600)
    link(lock_of(cache), private)
    cache.parent.chmod(0o777)
    try:
        update_cache(cache, Cache())
    except CacheError as error:
        assert "cannot use the cache's lock" in str(error)
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_candidate_that_faulted_is_not_served_through_a_link(cache, monkeypatch):
    use_clock(monkeypatch)
    faulted = Simulated(2).start(cache).winners[1]
    Journal(cache, Simulated.environment, Simulated.shape).record_failure(
        faulted, Ending.DEVICE_FAULT
    )
    (link := cache.with_name("link")).symlink_to(cache)
    assert faulted not in Simulated(2).start(link, mode=Mode.USE).winners.values()
