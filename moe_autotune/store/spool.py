"""Traffic's way into the cache, which takes the cache's lock no more often in a large fleet.

Each process keeps its totals of a day in a file of its own, in the spool: a folder beside the
cache. Now and then one process folds the spool, which gives the cache the sums of those files.
They replace the last sums, so folding twice, or being killed while folding, does no harm.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import heapq
import os
import shutil
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moe_autotune.deadline import Pace
from moe_autotune.errors import CacheError
from moe_autotune.records import DAY_S, RETENTION_S, Routing, StepCount, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import PATIENT, changing, read_alone, replace_file, verify_writable
from moe_autotune.store.lock import try_lock
from moe_autotune.store.sharing import make_folders, open_for_all, share, share_folder

EXACT_COUNTS = 256
REST = 20
"""After a fold, the spool rests for this many times as long as the fold took."""
_MOST_REST_S = 300.0
_FOLDED = "folded"
"""The file in a day's folder that says which of its files the last fold has seen."""

Counted = Traffic | Routing


class Spool:
    """One process's access to the spool of a cache."""

    def __init__(self, cache: Path) -> None:
        self._cache = Path(os.path.realpath(cache))
        self._folder = Path(f"{self._cache}.traffic")

    def write(self, records: Sequence[Counted]) -> None:
        """A record replaces its writer's earlier one with the same key."""
        verify_writable(self._cache)
        for day, writer in sorted({(record.day, record.writer) for record in records}):
            path, totals = self._file_of(day, writer), Cache()
            with contextlib.suppress(CacheError):
                totals = read_alone(path)
            totals.add(each for each in records if (each.day, each.writer) == (day, writer))
            make_folders(path.parent)
            for folder in (self._folder, path.parent):
                share_folder(folder, self._cache)
            replace_file(path, totals.to_bytes())
            with path.open("rb") as file:
                share(file.fileno(), self._cache)

    def fold_if_due(self) -> float:
        """Returns 0 once the cache has all that was written, or the seconds until the next try."""
        with open_for_all(rest := self._folder / "rest") as file:
            if not try_lock(file.fileno(), fcntl.LOCK_EX):
                return 1
            # The file says when the rest ends. A time far ahead comes from a wrong clock.
            with contextlib.suppress(ValueError):
                if 0 < (wait_s := float(_text_of(rest)) - time.time()) <= _MOST_REST_S:
                    return wait_s
            began = time.monotonic()
            self._fold()
            ends = time.time() + min(REST * (time.monotonic() - began), _MOST_REST_S)
            file.truncate(0)
            print(ends, file=file)
        return 0

    def _fold(self) -> None:
        sums, seen = list[Counted](), {}
        for folder in filter(Path.is_dir, self._folder.glob("*-*")):
            files = sorted(folder.glob("*.msgpack"))
            stats = [file.stat() for file in files]
            facts = [(each.st_ino, each.st_mtime_ns, each.st_size) for each in stats]
            state = hashlib.sha256(repr(facts).encode()).hexdigest()
            if _text_of(folder / _FOLDED) != state:
                sums += _sums_of(files, writer=folder.name)
                seen[folder] = state
            elif all(each.st_mtime < time.time() - 2 * DAY_S for each in stats or [folder.stat()]):
                shutil.rmtree(folder, ignore_errors=True)
        if sums:
            with changing(self._cache, patience=PATIENT) as cache:
                cache.add((s for s in sums if s.at >= time.time() - RETENTION_S), over_later=True)
        for folder, state in seen.items():
            with open_for_all(folder / _FOLDED) as file:
                file.truncate(0)
                file.write(state)

    def _file_of(self, day: int, writer: str) -> Path:
        """A folder's name has a random part, which keeps two spools apart in merged caches."""
        name = f"{hashlib.sha256(writer.encode()).hexdigest()[:16]}.msgpack"
        folders = sorted(self._folder.glob(f"{day}-*"))
        folders = folders or [self._folder / f"{day}-{uuid.uuid4().hex[:8]}"]
        return next((f for f in folders if (f / name).exists()), folders[0]) / name


def _text_of(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _sums_of(files: Sequence[Path], writer: str) -> Iterator[Counted]:
    alike: dict[object, list[Counted]] = defaultdict(list)
    for file in files:
        with contextlib.suppress(CacheError):
            totals = read_alone(file)
            for traffic in totals.read(Traffic):
                alike[traffic.shape, traffic.name].append(traffic)
            for routing in totals.read(Routing):
                alike[routing.shape, routing.name, routing.band, len(routing.sums)].append(routing)
    for records in alike.values():
        latest = dataclasses.replace(max(records, key=lambda each: each.at), writer=writer)
        if len(records) == 1:
            yield latest
        elif isinstance(latest, Routing):
            columns = zip(*(r.sums for r in records if isinstance(r, Routing)), strict=True)
            yield dataclasses.replace(latest, sums=tuple(map(sum, columns)))
        else:
            steps: dict[tuple[int, int], int] = defaultdict(int)
            for counts in (r.counts for r in records if isinstance(r, Traffic)):
                for real, padded, count in counts:
                    steps[real, padded] += count
            yield dataclasses.replace(latest, counts=compact(steps))


def compact(steps: Mapping[tuple[int, int], int], pace: Pace = iter) -> tuple[StepCount, ...]:
    """Keep the most frequent (real, padded) pairs exact, and round the rest down by under 1/8.

    Prefill produces thousands of distinct counts, and a whole fleet writes to one file.
    """
    exact = set(heapq.nlargest(EXACT_COUNTS, pace(steps), key=steps.__getitem__))
    kept: Counter[tuple[int, int]] = Counter()
    for (real, padded), count in pace(steps.items()):
        if (real, padded) not in exact:
            padded = _round_down(padded) if real == padded else padded
            real = _round_down(real)
        kept[real, padded] += count
    return tuple(StepCount(real, padded, kept[real, padded]) for real, padded in pace(sorted(kept)))


def _round_down(tokens: int) -> int:
    low_bits = max(0, tokens.bit_length() - 4)
    return tokens >> low_bits << low_bits
