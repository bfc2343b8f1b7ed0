"""Turns any known file into points, which `compare` joins with those of another file."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_autotune.commands.names import is_spelled_out, named, versions_named
from moe_autotune.devices import is_name_for
from moe_autotune.families import triton_knobs
from moe_autotune.families.own_names import is_own_source
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.formats.latency import (
    WITH_SHARED,
    curve_of,
    latency_rows,
    layer_text,
    source_text,
)
from moe_autotune.formats.shape_log import ShapeLog
from moe_autotune.formats.tactics import Tactic, TacticCache
from moe_autotune.policy.bans import measurements
from moe_autotune.records import Candidate, Knob, LatencyRow
from moe_autotune.store.cache import Cache


class Key(NamedTuple):
    """What two points must have in common to be compared."""

    shape: str
    tokens: int
    distribution: str = ""


@dataclass(frozen=True, slots=True)
class Point:
    """One value of a file, with its key and where it was measured."""

    key: Key
    number: float | None = None
    """A latency in milliseconds, or a count of calls."""
    choice: str | None = None
    """A tactic or a config."""
    source: str = ""
    kernel: str = ""
    tuned: bool = False

    @property
    def with_shared(self) -> bool:
        return self.kernel.endswith(WITH_SHARED)


def of_rows(
    rows: Sequence[LatencyRow], only: str = "", kind: str = "", tuned: Container[LatencyRow] = ()
) -> Iterator[Point]:
    """Yields the rows whose engine, version, device, kernel or `kind` has every word of `only`."""
    chosen = _chosen_curves(set(map(curve_of, rows)), only, kind)
    described = {curve: (layer_text(curve), source_text(curve)) for curve in chosen}
    for row in rows:
        if texts := described.get(curve_of(row)):
            key = Key(texts[0], row.num_tokens, row.distribution)
            yield Point(key, row.latency, None, texts[1], row.kernel_source, row in tuned)


def _chosen_curves(curves: set[LatencyRow], only: str, kind: str) -> set[LatencyRow]:
    # The word "on" is taken too, so that a source can be pasted from a message.
    about = {curve: f"{curve.framework} on {curve.kernel_source} {kind}" for curve in curves}
    chosen = set(curves)
    for word in only.split():
        texts = named(word, about.values())
        versions = versions_named(word, {curve.version for curve in curves})
        devices = {name for name in {curve.device for curve in curves} if is_name_for(word, name)}
        chosen = {
            c for c in chosen if about[c] in texts or c.version in versions or c.device in devices
        }
    # No word can exclude H200 NVL in favor of H200, so a device whose whole name is given wins.
    return {curve for curve in chosen if is_spelled_out(curve.device, only)} or chosen


def of_cache(cache: Cache, only: str) -> Iterator[Point]:
    """Yields the rows that `export` would choose, unless `only` asks for `stock` or `tuned`."""
    kind = next((word for word in only.casefold().split() if word in ("stock", "tuned")), "")
    chosen = [m for m in measurements(cache) if not kind or m.tuned == (kind == "tuned")]
    # Tuned curves come first, so that they win where two backends were measured on one shape.
    tuned = set(latency_rows(m for m in chosen if m.tuned))
    # Of those, our own kernels' come first, as they serve wherever they have a row.
    rows = sorted(
        latency_rows(chosen),
        key=lambda row: (row not in tuned, not is_own_source(row.kernel_source)),
    )
    return of_rows(rows, only, kind, tuned)


def of_log(log: ShapeLog) -> Iterator[Point]:
    counts: dict[Key, int] = defaultdict(int)
    for call, count in log.counts.items():
        tokens, sizes = call.decoded() or (0, f"{call.op} {call.shape}")
        counts[Key(str(sizes), tokens)] += count
    return (Point(key, count) for key, count in counts.items())


def of_tactics(cache: TacticCache, *, with_variants: bool) -> Iterator[Point]:
    """Yields a point for each op and size, with all ranks' tactics and the slowest rank's time."""
    groups: dict[Key, list[Tactic]] = defaultdict(list)
    for tactic in cache.tactics:
        tokens, sizes = tactic.decoded() or (0, tactic.shapes)
        variant = f" {tactic.variant}" if with_variants and tactic.variant else ""
        groups[Key(f"{tactic.op} {sizes}{variant}", tokens)].append(tactic)
    for key, tactics in groups.items():
        slowest = max((t.latency_ms for t in tactics if t.latency_ms), default=None)
        yield Point(key, slowest, " or ".join(sorted({tactic.tactic for tactic in tactics})))


def of_configs(file: ConfigFile, counts: Iterable[int]) -> Iterator[Point]:
    """Yields the config that the engine would take at each of `counts`."""
    return (Point(Key("config", tokens), choice=config_text(file.at(tokens))) for tokens in counts)


def config_text(knobs: dict[str, Knob]) -> str:
    config = triton_knobs.as_launched(knobs)
    if triton_knobs.is_complete(config):
        return triton_knobs.label(Candidate(triton_knobs.NAME, config, config))
    return json.dumps(knobs, sort_keys=True)
