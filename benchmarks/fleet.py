"""Plays a year of 200 replicas on one cache, and then measures the cache's lock and `show`.

The year runs on a virtual clock, with the real crash journal, forecast and choice of backend. The
lock is measured in real time, with the real saving code. The last line is JSON, whose keys
docs/benchmarks.md explains.
"""

import argparse
import contextlib
import dataclasses
import functools
import heapq
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import fleet_cache
from fleet_cache import DEVICES, MONTH_S, MONTHS, SHAPES, environment_of
from moe_autotune import log
from moe_autotune.records import DAY_S, Candidate, Decision, LayerShape, Routing, Table, Traffic
from moe_autotune.settings import Settings
from moe_autotune.store import deaths, file, launcher
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.journal import Journal
from moe_autotune.store.saver import Saver
from moe_autotune.store.spool import Counted, Spool
from moe_autotune.warmup.next_start import NextStart

REPLICAS, LIFE_S = 200, 6 * 3600
LOADING_S, CHECKING_S = 570, 30
"""A start loads its weights, and then checks its winners."""
SURGE = 0.25
"""The share of the replicas that an upgrade starts at a time."""
STOPPED, KILLED = 0.02, 0.0001
SAVE_EVERY_S = 60


class Year:
    """The fleet's starts. Each is a generator, which yields the seconds that pass within it."""

    def __init__(self, path: Path, began: float, seed: int) -> None:
        self.now, self._path, self._began, self._rng = began, path, began, random.Random(seed)
        self.finished = self.tuned = 0
        self._answers: dict[object, dict[int, Candidate]] = {}

    def play(self, days: float) -> None:
        queue = [(self.now, pod, self._replica(pod)) for pod in range(REPLICAS)]
        while queue[0][0] < self._began + days * DAY_S:
            self.now, pod, replica = queue[0]
            heapq.heapreplace(queue, (self.now + next(replica), pod, replica))

    def _replica(self, pod: int) -> Iterator[float]:
        wave_s = int(pod / REPLICAS / SURGE) * (LOADING_S + CHECKING_S)
        yield wave_s
        while True:
            month = min(int((self.now - self._began) / MONTH_S), MONTHS - 1)
            if (yield from self._start(month, SHAPES[pod % len(SHAPES)])):
                upgrade = self._began + (month + 1) * MONTH_S + wave_s
                yield max(1, min(self._rng.uniform(0, 2 * LIFE_S), upgrade - self.now))

    def _start(self, month: int, shape: LayerShape) -> Any:
        """Returns whether the start has finished."""
        launch, chance = f"{self._rng.getrandbits(48):012x}", self._rng.random()
        ends_at = self._rng.uniform(0, LOADING_S + CHECKING_S)
        if chance >= STOPPED + KILLED:
            ends_at = LOADING_S + CHECKING_S
        scope = environment_of(month), shape
        os.environ[launcher.VARIABLE] = own = f"0 {launch} {shape.num_experts}x{shape.hidden_size}"
        start = NextStart(self._cache(month), Settings(self._path), launcher.this_launch().flags)
        winners = self._forecast(start, month, shape)
        earlier, journal, entries = start.deaths.of(*scope), Journal(self._path, *scope), []
        yield ends_at

        os.environ[launcher.VARIABLE] = own
        if chance < STOPPED + KILLED:
            if ends_at > LOADING_S and winners:
                entries.append(journal.begin(self._rng.choice([*winners.values()])))
            if chance < STOPPED:
                (mark := journal.folder / f"{launch}{deaths.STOPPED}").touch()
                os.utime(mark, (self.now, self.now))
        else:
            journal.record_success({*winners.values()}, earlier)
            self.finished += 1
            self.tuned += winners == self._all_winners(month, shape)
        for entry in entries:
            entry.close()
        return chance >= STOPPED + KILLED

    def _forecast(self, start: NextStart, month: int, shape: LayerShape) -> dict[int, Candidate]:
        """Returns the winners. A forecast is pure, so it is kept."""
        scope = environment_of(month), shape
        key = month, shape, frozenset(start.suspects(*scope).barred)
        if key not in self._answers:
            decisions = start.served(*scope).decisions
            self._answers[key] = {tokens: each.winner for tokens, each in decisions.items()}
        return self._answers[key]

    @functools.cache  # noqa: B019 - there is one year
    def _all_winners(self, month: int, shape: LayerShape) -> dict[int, Candidate]:
        decisions = self._cache(month).read(Decision, shape=shape)
        return {d.tokens: d.winner for d in decisions if d.workload == Settings.workload}

    @functools.cache  # noqa: B019 - there is one year
    def _cache(self, month: int) -> Cache:
        at = self._began + month * MONTH_S
        return Cache(r for s in SHAPES for r in fleet_cache.tuned(environment_of(month), s, at))


def play_a_year(path: Path, days: float, seed: int) -> Year:
    Path(f"{path}.journal").mkdir(exist_ok=True)
    year = Year(path, time.time() - 365 * DAY_S, seed)
    with (
        mock.patch("time.time", lambda: year.now),
        # Threads only guard against a disk that hangs, and would take most of the time.
        mock.patch.object(deaths, "call_within", lambda seconds, function: function()),
        mock.patch.dict(os.environ),
    ):
        year.play(days)
    return year


def fill_the_cache(path: Path) -> list[Decision]:
    """Write the year's records, four weeks of traffic, and a spool as full as at a day's end."""
    now, cache = time.time(), Cache()
    for month, device, shape in itertools.product(range(MONTHS), DEVICES, SHAPES):
        at = now - (MONTHS - month) * MONTH_S
        cache.add(fleet_cache.tuned(environment_of(month, device), shape, at))
    file.update_cache(path, cache)
    pods = [fleet_cache.counted(pod, "", now) for pod in range(REPLICAS)]
    for life, (pod, records) in itertools.product(range(DAY_S // LIFE_S), enumerate(pods)):
        Spool(path).write([dataclasses.replace(r, writer=f"{pod} {life}") for r in records])
    Spool(path).fold_if_due()
    with file.changing(path) as held:
        today: list[Counted] = [*held.read(Traffic), *held.read(Routing)]
        for record in today:
            days = ((record.day - ago, record.at - ago * DAY_S) for ago in range(1, 28))
            held.add(dataclasses.replace(record, day=day, at=at) for day, at in days)
    return cache.read(Decision)


def command(path: Path, *words: str) -> bool:
    line = [sys.executable, "-m", "moe_autotune", *words, "--cache", str(path)]
    return subprocess.run(line, stdout=subprocess.DEVNULL, check=False).returncode == 0


def measure_the_lock(path: Path, seconds: float, winner: str) -> tuple[float, int]:
    """Returns the share of time that servers hold the lock, and how many commands fail meanwhile.

    Each replica saves its traffic once a minute, and each start saves its table.
    """
    held_s, locked, failures, ends = [0.0], file.locked, [0], time.monotonic() + seconds  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def timed(cache: Path, timeout_s: float) -> Iterator[None]:
        with locked(cache, timeout_s):
            began = time.monotonic()
            yield
            held_s.append(time.monotonic() - began)

    def operator() -> None:
        for verb in itertools.cycle(("ban", "unban")):
            if time.monotonic() > ends:
                return
            failures.append(not command(path, "cache", verb, winner))
            time.sleep(seconds / 20)

    savers, began = [Saver(path) for _ in range(REPLICAS)], time.monotonic()
    (thread := threading.Thread(target=operator)).start()
    with mock.patch.object(file, "locked", timed):
        for turn in range(int(seconds / SAVE_EVERY_S * REPLICAS)):
            time.sleep(max(0, began + turn * SAVE_EVERY_S / REPLICAS - time.monotonic()))
            changes = Cache(fleet_cache.counted(pod := turn % REPLICAS, f"{pod} 0", time.time()))
            if turn % (LIFE_S // SAVE_EVERY_S) == 0:
                changes.add(
                    [Table(environment_of(MONTHS - 1), SHAPES[0], "0" * 12, "-", time.time())]
                )
            savers[pod].save(changes)
    thread.join()
    return sum(held_s) / seconds, sum(failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=365)
    parser.add_argument("--seconds", type=float, default=60, help="for measuring the lock")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    log.logger.setLevel(logging.ERROR)
    # The year's journal makes millions of small changes, so it lies in memory if it can.
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as folder:
        year = play_a_year(Path(folder, "cache.msgpack"), options.days, options.seed)
    print(f"{year.tuned} of {year.finished} finished starts served all that was tuned", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.msgpack")
        winner = short_id(fill_the_cache(path)[0].winner)
        print(f"the cache has {path.stat().st_size / 2**20:.1f} MiB", flush=True)
        busy, failed = measure_the_lock(path, options.seconds, winner)
        began = time.monotonic()
        failed += not command(path, "show")
        show_s = time.monotonic() - began
    figures = {"tuned_starts": year.tuned / year.finished, "lock_busy": busy}
    figures |= {"commands_failed": failed, "show_seconds": show_s}
    print(json.dumps({name: round(figure, 4) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
