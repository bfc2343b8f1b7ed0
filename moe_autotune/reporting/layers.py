"""What a cache says of each layer group: what serves it, where its traffic lies, and the gain."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from moe_autotune.backends.forecast import BackendRace, backend_races, shapes_of
from moe_autotune.families import label
from moe_autotune.formats.latency import SIXTEEN_BITS
from moe_autotune.policy.roofline import roofline_of
from moe_autotune.records import (
    OWN_KERNELS,
    UNTUNED,
    Decision,
    Environment,
    ImportedTraffic,
    LayerShape,
    Measurement,
    Routing,
    Traffic,
)
from moe_autotune.reporting import backends
from moe_autotune.reporting.active_experts import active_experts
from moe_autotune.reporting.labels import (
    date_text,
    distinct_labels,
    environment_details,
    environment_parts,
    full_label,
    layer_parts,
    layout_text,
)
from moe_autotune.reporting.models import ModelNames, sizes_of, sizes_text
from moe_autotune.reporting.ranges import TokenRange, ranges_of
from moe_autotune.reporting.traffic import DIGITS, Shares, Workload, workload_of
from moe_autotune.settings import Settings
from moe_autotune.store.codec import short_id
from moe_autotune.warmup.next_start import NextStart

Scope = tuple[Environment | None, LayerShape]
"""A layer group. Its environment is None if it has traffic and was never timed."""

# Thousands of decisions share a few candidates.
_label, _short_id = functools.cache(label), functools.cache(short_id)


@dataclass(frozen=True)
class CacheFile:
    """A cache that the report is about."""

    name: str
    start: NextStart
    measurements: Sequence[Measurement]
    """The latency rows that an export would hand out."""


def layers_of(files: Sequence[CacheFile], models: ModelNames, now: float) -> list[dict[str, Any]]:
    """Returns the page's data for each cache, layer group and workload, the latest first."""
    readers = [_Reader(file, now) for file in files]
    scopes = {scope for reader in readers for scope in reader.dates}
    environments = distinct_labels({e: environment_parts(e) for e, _ in scopes if e})
    by_model = defaultdict(set)
    for _, shape in scopes:
        by_model[models.of_shape(shape)].add(shape)
    layers: dict[LayerShape, str] = {}
    for shapes in by_model.values():
        layers |= distinct_labels({shape: layer_parts(shape) for shape in shapes})
    return [
        {
            "file": reader.file.name,
            "model": models.of_shape(shape),
            "layer": layers[shape],
            "environment": environments[where] if where else "not timed",
            "workload": workload,
            "model_names": [*models.on_record(shape), models.stand_in(shape)],
            "in_full": {
                "layer": full_label(layer_parts(shape)),
                "environment": full_label(environment_parts(where)) if where else "not timed",
            },
            "layout": layout_text(shape),
            "sizes": sizes_text(sizes_of(shape)),
            "dtype": shape.quantization or SIXTEEN_BITS,
            "device": where.device if where else "",
            **reader.group(where, shape, workload),
        }
        for reader in readers
        for where, shape in sorted(reader.dates, key=lambda scope: -reader.dates[scope])
        for workload in reader.workloads(where, shape)
    ]


class _Reader:
    """Finds a cache's layer groups, and gives the page's data for each."""

    def __init__(self, file: CacheFile, now: float) -> None:
        self.file, self._cache, self._now = file, file.start.cache, now
        self._races: dict[Scope, list[BackendRace]] = defaultdict(list)
        self._imported = self._cache.read(ImportedTraffic)
        self._backends: dict[Scope, str] = {}
        self.dates: dict[Scope, float] = {}
        """When each layer group was last timed, or else last counted."""
        self._workload = functools.cache(self._read_workload)
        self._index()

    def _index(self) -> None:
        decisions = self._cache.read(Decision)
        timed = [((d.environment, d.shape), d.at, d.stock.family) for d in decisions]
        for m in self.file.measurements:
            family = m.candidate.family
            timed.append(
                ((m.environment, m.shape), m.at, m.kernel_source if family == UNTUNED else family)
            )
        for scope, at, backend in sorted(timed, key=lambda each: each[1]):
            self.dates[scope] = at
            self._backends[scope] = OWN_KERNELS if scope[0].is_ours else backend
        self._index_races()
        timed_shapes = {shape for _, shape in self.dates}
        for each in sorted(self._cache.read(Traffic), key=lambda each: each.at):
            if each.shape not in timed_shapes:
                self.dates[None, each.shape] = each.at

    def _index_races(self) -> None:
        """Gives each backend race to its model's layer groups, and makes one if there is none."""
        by_shape = defaultdict(list)
        for where, shape in self.dates:
            by_shape[shape].append(where)
        for race in backend_races(self._cache):
            default = race[0]
            scopes = [
                (where, shape)
                for shape in shapes_of(race)
                for where in by_shape[shape]
                if where and not where.is_ours and where.differs_only_in_kernel(default.environment)
            ]
            if not scopes:
                scopes = [(default.environment, default.shape)]
                self.dates.setdefault(scopes[0], default.at)
                self._backends.setdefault(scopes[0], default.kernel)
            for scope in scopes:
                self._races[scope].append(race)

    def workloads(self, where: Environment | None, shape: LayerShape) -> list[str]:
        names = {each.name for each in self._traffic_of(shape)}
        names |= {d.workload for d in self._cache.read(Decision, where, shape)}
        return sorted(names) or [Settings.workload]

    def group(self, where: Environment | None, shape: LayerShape, name: str) -> dict[str, Any]:
        workload, served, stock_changes = self._workload(shape, name), None, []
        if where:
            served = self.file.start.served(where, shape, name)
            stock_changes = [each.low for each in self.file.start.group(where, shape).ranges]
        decisions = list(served.decisions.values()) if served else []
        ranges = ranges_of(served, stock_changes, workload.tokens)
        shares = {r: workload.shares(r.low, r.high) for r in ranges} if workload.tokens else {}
        is_interpreted = where is not None and where.interpreted
        has_gain = bool(decisions) and not is_interpreted
        on_winners = _on_winners(shares) if where and shares else (None, None)
        details = environment_details(where) if where else ()
        backend, races = self._backends.get((where, shape), ""), self._races[where, shape]
        return {
            "about": "; ".join(filter(None, (str(shape), *details))),
            "interpreted": is_interpreted,
            "backend": backend,
            "date": date_text(self.dates[where, shape]) if where else "",
            "gain": _weighted_gain(shares) if has_gain and shares else None,
            "best": max(d.gain for d in decisions) if has_gain else None,
            "winner_steps": on_winners[0],
            "winner_time": on_winners[1],
            "decisions": [_decision(decision) for decision in decisions],
            "ranges": [_range(each, shares.get(each)) for each in ranges],
            "races": backends.races_data(self.file.start, races, name, where, backend),
            **workload.data,
        }

    def _traffic_of(self, shape: LayerShape) -> Iterator[Traffic | ImportedTraffic]:
        yield from self._cache.read(Traffic, shape=shape)
        yield from (each for each in self._imported if each.fits(shape))

    def _read_workload(self, shape: LayerShape, name: str) -> Workload:
        traffic = [each for each in self._traffic_of(shape) if each.name == name]
        routing = [each for each in self._cache.read(Routing, shape=shape) if each.name == name]
        return workload_of(shape, traffic, routing, self._now)


def _on_winners(shares: dict[TokenRange, Shares]) -> Shares:
    won = [each for r, each in shares.items() if r.winner]
    return Shares(sum(each.steps for each in won), sum(each.time for each in won)).rounded()


def _weighted_gain(shares: dict[TokenRange, Shares]) -> float:
    """Returns what `weighted_gain` gives for every token count, from the sums over the ranges."""
    tuned = sum(each.time / (r.winner.gain if r.winner else 1) for r, each in shares.items())
    return round(1 / tuned, DIGITS)


def _range(each: TokenRange, shares: Shares | None) -> dict[str, Any]:
    steps, time = shares.rounded() if shares else (None, None)
    raced_at = each.decision.tokens if each.decision else None
    return {"low": each.low, "high": each.high, "raced_at": raced_at, "steps": steps, "time": time}


def _decision(d: Decision) -> dict[str, Any]:
    return {
        "tokens": d.tokens,
        "stock_ms": d.stock_ms,
        "winner_ms": d.winner_ms,
        "roofline_ms": _roofline_ms(d),
        "gain": None if d.environment.interpreted else d.gain,
        "id": "" if d.stock_won else _short_id(d.winner),
        "winner": ("stock" if d.stock_won else _label(d.winner)) + ("" if d.final else " (so far)"),
        "stock": _label(d.stock),
        "date": date_text(d.at),
    }


def _roofline_ms(d: Decision) -> float | None:
    """Takes the experts that the race saw, or else those that its routing usually activates."""
    shape, layout = d.shape, (d.shape.num_experts, d.shape.topk, d.shape.ep_size)
    active = d.active_experts or active_experts(*layout, d.real_tokens, d.routing)
    roofline = roofline_of(d.environment.device, shape)
    return round(roofline.ms(d.real_tokens, active), DIGITS) if roofline and active else None
