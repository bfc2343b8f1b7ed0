"""What a leading rank does in the background while it serves: routing records and metrics."""

import collections
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from moe_autotune import log
from moe_autotune.deadline import paced
from moe_autotune.engine.group import LayerGroup
from moe_autotune.engine.own_group import OwnGroup
from moe_autotune.errors import describe
from moe_autotune.monitor import metrics
from moe_autotune.monitor.counter import PERIOD_S, StepCounter
from moe_autotune.monitor.sampler import RoutingSampler
from moe_autotune.monitor.summary import Reason, Summary, Verdict
from moe_autotune.policy.observed import MIN_STEPS
from moe_autotune.policy.served import Source, weighted_gain
from moe_autotune.records import DAY_S, LayerShape, Routing
from moe_autotune.store.deaths import TACTICS, Tactics
from moe_autotune.store.writer import CacheWriter

_COUNTS_PER_S = 100
"""The metrics wait a second for every so many token counts, as computing them holds the GIL."""


class Reporter:
    """Saves the traffic and routing of the groups that this rank leads, and publishes metrics."""

    def __init__(self, workload: str, writer: CacheWriter) -> None:
        self.about = dict.fromkeys(("model", "mode", "chosen_by"), "")
        """The labels that all of the server's layer groups share."""
        self.has_tactics = False
        self.has_failed = False
        """Whether a start has failed as a whole, so that its groups have no summaries."""
        self._backends: dict[str, list[str]] = {}
        self.shapes: list[LayerShape] = []
        self.tuning_s = 0.0
        self._workload, self._writer = workload, writer
        self._served: dict[str, Summary] = {}
        """The summaries by the names of their groups."""
        self._samplers: list[RoutingSampler] = []
        self._between_steps: list[Callable[[int], None]] = []
        self._saved = collections.Counter[tuple[LayerShape, int]]()
        self._saved_at = 0.0
        self._saving = threading.Lock()
        self._published: list[metrics.Sample] = []
        self._computed_at = self._pause_s = 0.0

    def add(self, summary: Summary, group: LayerGroup, *, sample_routing: bool) -> None:
        """Report on this group too. Call this before the group's graphs are captured.

        Counting may already have begun for other groups.
        """
        if summary.name in self._served:
            return
        self._served[summary.name], in_front = summary, isinstance(group, OwnGroup)
        self._backends[summary.name] = [group.kernel_source]
        if isinstance(group, OwnGroup):
            self._backends[summary.name] = [group.source_of(m.name) for m in group.family.members]
        if group.shape in self.shapes:
            return
        self.shapes.append(group.shape)
        if sample_routing and not group.why_untuned:
            # A middle layer is sampled, because the first and the last route least like the others.
            layer = group.layers[len(group.layers) // 2]
            most_tokens = group.largest_batch if in_front else group.max_tokens
            sampler = RoutingSampler(layer, most_tokens, in_front=in_front)
            self._samplers.append(sampler)
            self._between_steps.append(sampler.between_steps)

    def start(self) -> StepCounter:
        counter = StepCounter(self.shapes, self._workload, self._writer.id, self._writer.add)
        counter.between_steps = self._between_steps
        counter.every_tick = lambda now: self._tick(counter.steps, now)
        counter.start()
        return counter

    def publish_without_steps(self) -> None:
        self._tick(dict, time.time())

    def save_routing(self, now: float, *, only_if_due: bool = False) -> None:
        """A band is saved as soon as it has enough steps to be used, and then every period."""
        with self._saving:
            for sampler in self._samplers:
                if now // DAY_S != self._saved_at // DAY_S and self._saved_at:
                    # A record holds one day. Clearing loses at most one period's samples.
                    sampler.sums.clear()
                sampler.add_up()
            sums = {(s.shape, band): each for s in self._samplers for band, each in s.sums.items()}
            changed = {key: each for key, each in sums.items() if each[0] != self._saved[key]}
            usable = any(self._saved[k] < MIN_STEPS <= each[0] for k, each in changed.items())
            new_day = now // DAY_S != self._saved_at // DAY_S
            if only_if_due and not (usable or new_day or now - self._saved_at >= PERIOD_S):
                return
            self._saved_at, owner = now, (self._workload, self._writer.id, int(now // DAY_S))
            for (shape, band), each in changed.items():
                self._saved[shape, band] = int(each[0])
                self._writer.add([Routing(shape, *owner, band, tuple(each.tolist()), now)])

    def _tick(self, read_steps: Callable[[], Mapping[int, int]], now: float) -> None:
        try:
            self.save_routing(now, only_if_due=True)
            if abs(now - self._computed_at) < self._pause_s:
                return
            steps = read_steps()
            self._computed_at, self._pause_s = now, min(len(steps) / _COUNTS_PER_S, PERIOD_S)
            if (samples := list(self._samples(steps))) != self._published:
                metrics.publish(samples)
                self._published = samples
        except Exception as error:  # noqa: BLE001 - this thread must live on, to save the counts
            log.warn_once(f"cannot report routing or metrics: {describe(error)}")

    def _samples(self, steps: Mapping[int, int]) -> Iterator[metrics.Sample]:
        yield "tuning_seconds", {}, self.tuning_s
        yield "restored_tactics", {}, int(self.has_tactics)
        yield "failed_saves_total", {}, self._writer.failures
        if self.has_failed:
            unknown = dict.fromkeys(("layer", "backend", "device"), "")
            failed = {"verdict": Verdict.NOT_TUNED, "reason": Reason.FAILED}
            yield "layer_info", unknown | failed | self.about, 1
        summaries = list(self._served.values())
        for summary in summaries:
            yield from self._of_group(summary)
        for shape in list(self.shapes):
            yield from _of_steps(shape, [each for each in summaries if each.shape == shape], steps)

    def _of_group(self, summary: Summary) -> Iterator[metrics.Sample]:
        labels, (verdict, reason) = {"layer": summary.name}, summary.verdict
        outcome = {"device": summary.environment.device, "verdict": verdict, "reason": reason}
        for backend in self._backends[summary.name]:
            yield "layer_info", labels | {"backend": backend} | outcome | self.about, 1
        if summary.digest:
            yield "table_info", {**labels, "digest": summary.digest}, 1
        yield "buckets_tuned", labels, summary.buckets_tuned
        yield "ranks_differing", labels, summary.ranks_differing
        kinds = [TACTICS if isinstance(s, Tactics) else "config" for s in summary.set_aside]
        for kind in ("config", TACTICS):
            yield "set_aside", {**labels, "kind": kind}, kinds.count(kind)


def _of_steps(
    shape: LayerShape, summaries: Sequence[Summary], steps: Mapping[int, int]
) -> Iterator[metrics.Sample]:
    """A step counts once for a shape, whether the winner is one of our kernels or the backend's."""
    ours_first = sorted(summaries, key=lambda summary: not summary.environment.is_ours)
    winners: dict[int, Source] = {}
    for tokens in paced(steps):
        if source := next((s.winners[tokens] for s in ours_first if tokens in s.winners), None):
            winners[tokens] = source
    labels, total = {"layer": str(shape)}, sum(steps.values())
    tuned_steps = sum(steps[tokens] for tokens in paced(winners))
    yield "steps_total", {**labels, "config": "winner"}, tuned_steps
    yield "steps_total", {**labels, "config": "stock"}, total - tuned_steps
    if steps:
        yield "tuned_step_ratio", labels, tuned_steps / total
        if not any(each.environment.interpreted or each.forecast.pin for each in summaries):
            yield "layer_gain_ratio", labels, weighted_gain(shape, steps, winners, paced)
