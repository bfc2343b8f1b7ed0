"""The third step of a start: serve each winner once all its kernels are built and checked.

Triton compiles one config into several variants, and the token count decides which one runs. A
variant that was first needed by a live request would stall that request while it compiled.
"""

import contextlib
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority, Variants
from moe_autotune.measure.runner import Runner
from moe_autotune.policy.served import Served, Source, what_is_served
from moe_autotune.policy.tables import table_with, text_of
from moe_autotune.records import Candidate, Decision, StockRange, Table, after
from moe_autotune.search.bench import State
from moe_autotune.warmup.audit import stock_ranges
from moe_autotune.warmup.team import Team
from moe_autotune.warmup.tuning import Context, Tuning

_EXHAUSTIVE_TOKENS = 256
_PERIOD = 16
_RECORD_EVERY_S = 600


def install(team: Team, context: Context) -> None:
    """Every rank installs its leader's decisions, and the leader records what it then serves."""
    for tuning in team.tunings:
        team.follow(tuning)
        _install_winners(tuning, context.budget.end)
        if not tuning.group.why_untuned:
            group, winners = tuning.group, _candidates(tuning.summary.winners)
            text = text_of(winners, group.stock, group.max_tokens)
            table = table_with(tuning.scope, text, time.time())
            tuning.summary.digest = table.digest
            is_known = tuning.decisions or tuning.forecast.pin or tuning.is_rescued
            if tuning.leads and (is_known or _in_front_of(tuning)):
                _record_table(tuning, table)
    team.say_served()


def _record_table(tuning: Tuning, table: Table) -> None:
    """A rollout starts hundreds of replicas on one table, and the cache needs to hear it once."""
    known = tuning.cache.read(StockRange, *tuning.scope)
    latest = max((each.at for each in known), default=0)
    last = max(tuning.cache.read(Table, *tuning.scope), key=lambda each: each.at, default=None)
    is_recent = last and last.digest == table.digest and 0 <= table.at - last.at < _RECORD_EVERY_S
    if is_recent and {*stock_ranges(tuning.group, latest)} == {r for r in known if r.at == latest}:
        return
    tuning.save([table, *stock_ranges(tuning.group, after(table.at, [latest]))])


@contextlib.contextmanager
def stock_on_failure(team: Team) -> Iterator[None]:
    """If the block fails, every group goes back to stock, as the log will say that it has."""
    try:
        yield
    except BaseException:
        for tuning in team.tunings:
            tuning.group.install({})
            tuning.variants = Variants()
        raise


def compile_ahead(tuning: Tuning, decisions: Iterable[Decision], deadline: Deadline) -> None:
    """Start building these winners in the background, so that they are ready for `install`."""
    for decision in decisions:
        alone = Served({decision.tokens: decision}, tuning.runner.rules)
        counts = alone.winners(range(decision.low, min(decision.high, tuning.group.max_tokens) + 1))
        reached = request_variants(tuning.runner, decision.winner, list(counts), deadline)
        for tokens in (reached or {}).values():  # The output check needs stock's variants too.
            tuning.runner.prepare(decision.stock, tokens, Priority.SERVING)


def _install_winners(tuning: Tuning, deadline: Deadline) -> None:
    """A winner that fails its check, or is not built by the deadline, is replaced by stock."""
    group, runner, pin = tuning.group, tuning.runner, tuning.forecast.pin
    workload = tuning.context.settings.workload
    served = what_is_served(tuning.decisions.values(), runner.rules, workload)
    served = dataclasses.replace(served, pinned=pin.ranges if pin else ())
    counts: dict[Source, list[int]] = defaultdict(list)
    for tokens, source in served.winners(range(1, group.max_tokens + 1)).items():
        counts[source].append(tokens)
    urgent = (served.decisions.get(tokens) for tokens in tuning.summary.planned)

    probes = {}
    for source in dict.fromkeys([*(d for d in urgent if d and d in counts), *counts]):
        reached = request_variants(runner, source.winner, counts[source], deadline)
        if reached is not None:
            probes[source] = reached
            for tokens in reached.values():
                runner.prepare(group.stock(tokens), tokens, Priority.SERVING)
    passed = [s for s in probes if _verify(runner, s.winner, probes[s].values(), deadline)]
    # A candidate that failed in one bucket is not trusted in another.
    passed = [source for source in passed if source.winner not in runner.rules.barred]

    winners = {tokens: source for source in passed for tokens in counts[source]}
    kept = [variants for source in passed for variants in probes[source]]
    in_front = _in_front_of(tuning)
    if (winners or in_front or tuning.is_rescued) and not group.environment.is_ours:
        kept += _load_stock(runner, {*winners, *in_front}, deadline)
    group.install(_candidates(winners))
    tuning.summary.buckets_tuned = len(passed)
    if pin:
        # A table joins neighbouring buckets that have one winner, so the cache tells them apart.
        known = (d for d in tuning.cache.read(Decision, *tuning.scope) if d.low <= group.max_tokens)
        raced = {d.tokens for d in known if min(d.tokens, group.max_tokens) in winners}
        tuning.summary.buckets_tuned = max(len(raced), len(passed))
    tuning.summary.winners, tuning.variants = winners, Variants(itertools.chain.from_iterable(kept))


def _in_front_of(tuning: Tuning) -> Collection[int]:
    """Returns the counts at which our own kernels, which are installed first, serve the layers."""
    return tuning.front.summary.winners if tuning.front else ()


def _candidates(winners: Mapping[int, Source]) -> dict[int, Candidate]:
    return {tokens: source.winner for tokens, source in winners.items()}


def probe_counts(counts: Sequence[int], num_experts: int) -> list[int]:
    """A few of the sorted `counts`, which together reach every variant that all of them do.

    An engine changes its launch only while tokens are fewer than the tile's rows or the experts.
    Above that, the variant depends on the count modulo 16, and on one threshold: SGLang launches
    batches of over 512 rows in another way, and so does Triton on HIP for buffers over 2 GiB.
    """
    small = max(_EXHAUSTIVE_TOKENS, num_experts)
    probes = [tokens for tokens in counts if tokens <= small]
    large = counts[len(probes) :]
    # Take the smallest and the largest count of each remainder.
    for order in (large[::-1], large):
        probes += {tokens % _PERIOD: tokens for tokens in order}.values()
    return sorted(set(probes))


def request_variants(
    runner: Runner, candidate: Candidate, counts: Sequence[int], deadline: Deadline
) -> dict[Variants, int] | None:
    """Start building every variant that these counts reach.

    Returns a token count for each set of variants, or None if the candidate cannot be served.
    """
    reached: dict[Variants, int] = {}
    probes = probe_counts(counts, runner.group.shape.num_experts)
    # The roundest count is most often the bucket's own, for which stock is compiled already.
    for tokens in sorted(probes, key=lambda tokens: -(tokens & -tokens)):
        variants = None if deadline.passed else runner.prepare(candidate, tokens, Priority.SERVING)
        if variants is None:
            return None
        reached.setdefault(variants, tokens)
    return reached


def wait_until_built(runner: Runner, candidate: Candidate, tokens: int, deadline: Deadline) -> bool:
    """Returns False if the candidate was rejected, or if the deadline has passed."""
    while runner.state(candidate, tokens) is State.COMPILING and not deadline.passed:
        runner.pool.wait(deadline.left_s)
    return runner.state(candidate, tokens) is State.READY and not deadline.passed


def _verify(runner: Runner, winner: Candidate, counts: Iterable[int], deadline: Deadline) -> bool:
    """Check the output, even of a cached winner. This also puts each variant on the device."""
    return all(
        wait_until_built(runner, winner, tokens, deadline)
        and wait_until_built(runner, runner.group.stock(tokens), tokens, deadline)
        and runner.check(winner, tokens, tokens)
        for tokens in counts
    )


def _load_stock(runner: Runner, tuned: Collection[int], deadline: Deadline) -> list[Variants]:
    """Load the variants of the counts that stay on stock, as far as time allows.

    The engine's own warmup may have reached them only through counts that now run a winner.
    """
    group = runner.group
    counts: dict[Candidate, list[int]] = defaultdict(list)
    for tokens in range(1, group.max_tokens + 1):
        if tokens not in tuned:
            counts[group.stock(tokens)].append(tokens)
    wanted = {stock: request_variants(runner, stock, counts[stock], deadline) for stock in counts}
    loaded = []
    for stock, reached in wanted.items():
        for variants, tokens in (reached or {}).items():
            if wait_until_built(runner, stock, tokens, deadline):
                runner.builder.load(variants)
                loaded.append(variants)
    return loaded
