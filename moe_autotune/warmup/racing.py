"""One layer group's search on the live device, from its results to decisions."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.live import LiveBench, race_routing, race_skew
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket, Candidate, Decision
from moe_autotune.search.prior import Prior
from moe_autotune.search.race import Result
from moe_autotune.search.schedule import FULL_SEARCH, QUICK_SEARCH, Search
from moe_autotune.warmup.server import Progress
from moe_autotune.workload.plan import token_range

_PROGRESS_EVERY_S = 5.0
_LEAST_UNSTABLE = 3
"""The device counts as busy once this many buckets, and most of those raced, are unstable."""
_BUSY = (
    "stock's own timings are unstable at most token counts, so something else may be using the "
    "GPU; promoting nothing more until the next start"
)


class Racing:
    def __init__(
        self,
        runner: Runner,
        prior: Prior,
        seeds: Mapping[Bucket, Sequence[Candidate]],
        keep: Callable[[Result], None],
        progress: Progress,
    ) -> None:
        """`seeds` has every bucket to race, most urgent first. `keep` gets each sound result."""
        adapter = runner.adapter
        self._runner, self._keep, self._progress = runner, keep, progress
        self._bench = LiveBench(runner, Deadline.after(0))
        stocks = {bucket: adapter.stock(bucket.tokens) for bucket in seeds}
        effort = QUICK_SEARCH if adapter.environment.interpreted else FULL_SEARCH
        self._search = Search(self._bench, adapter.family, prior, stocks, seeds, effort)
        self._done = dict.fromkeys(seeds, 0.0)
        self._next_report = Deadline.after(0)
        self.unstable: set[int] = set()
        """The token counts whose latest result was dropped because stock's timings disagreed."""
        self.device_is_busy = False

    @property
    def timings(self) -> int:
        return self._bench.samples

    def open(self, buckets: Collection[Bucket], deadline: Deadline) -> None:
        self._progress("racing", 0, len(self._done))
        self._run(self._search.open(buckets), deadline)

    def finish(self, deadline: Deadline) -> None:
        self._run(self._search.finish(), deadline)
        self._runner.pool.cancel(Priority.RACE)  # or they would hold up the next group's

    def _run(self, results: Iterator[Result], deadline: Deadline) -> None:
        self._bench.deadline = deadline
        try:
            while not self.device_is_busy and (result := next(results, None)):
                if self._bench.is_steady(result.bucket):
                    self._accept(result)
                else:
                    self._drop(result.bucket)
        finally:
            self._bench.release()

    def _accept(self, result: Result) -> None:
        done = self._done
        self.unstable.discard(result.bucket.tokens)
        self._keep(result)
        done[result.bucket] = 1 if result.final else (1 + done[result.bucket]) / 2
        self._progress("racing", sum(done.values()), len(done))
        if self._next_report.passed:
            self._next_report = Deadline.after(_PROGRESS_EVERY_S)
            decided = sum(map(bool, done.values()))
            log.info(
                f"{decided} of {len(done)} token counts have a result after {self.timings} timings"
            )

    def _drop(self, bucket: Bucket) -> None:
        self.unstable.add(bucket.tokens)
        steady = sum(done > 0 and b.tokens not in self.unstable for b, done in self._done.items())
        if len(self.unstable) >= max(min(_LEAST_UNSTABLE, len(self._done)), steady + 1):
            self.device_is_busy = True
            log.warn_once(_BUSY)


def decision_of(
    result: Result, earlier: Decision | None, runner: Runner, workload: str
) -> Decision:
    """`earlier` is the bucket's decision so far, which this one replaces."""
    bucket, unsplit = result.bucket, result.unsplit
    if earlier and result.winner.up != result.winner.down:  # it may have begun from that winner
        unsplit = unsplit or earlier.unsplit
    active_experts, busiest_load = race_skew(runner, bucket)
    return Decision(
        runner.adapter.environment,
        runner.adapter.shape,
        bucket.tokens,
        bucket.real_tokens,
        *token_range(bucket.tokens),
        stock=result.stock,
        winner=result.winner,
        stock_ms=result.stock_ms,
        winner_ms=result.winner_ms,
        routing=race_routing(runner, bucket),
        final=result.final,
        # Later than the one it replaces, even if that came from a host whose clock is ahead.
        at=max(time.time(), earlier.at + 0.001 if earlier else 0),
        active_experts=active_experts,
        busiest_load=busiest_load,
        workload=workload,
        unsplit=unsplit,
    )
