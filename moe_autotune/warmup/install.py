"""Makes winners safe to serve in this process: every variant built, loaded and checked."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority, Variants
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Candidate, Decision
from moe_autotune.search.bench import State

_EXHAUSTIVE_TOKENS = 256
_PERIOD = 16
_WAIT_S = 0.2


@dataclass(frozen=True)
class Installed:
    winners: dict[int, Candidate]
    variants: Variants
    """All that serving needs of the kernels that we loaded."""


def probe_counts(counts: Sequence[int], num_experts: int) -> list[int]:
    """Those of the sorted `counts` that between them reach every variant which any of them does.

    An engine changes its launch only while tokens are fewer than the tile's rows or the experts.
    Above that, the variant depends on the count modulo 16, and on HIP on buffers passing 2 GiB.
    """
    small = max(_EXHAUSTIVE_TOKENS, num_experts)
    probes = [tokens for tokens in counts if tokens <= small]
    large = counts[len(probes) :]
    for order in (large, large[::-1]):
        probes += {tokens % _PERIOD: tokens for tokens in order}.values()
    return sorted(set(probes))


def request_variants(
    runner: Runner, candidate: Candidate, counts: Sequence[int], deadline: Deadline
) -> dict[Variants, int] | None:
    """Start building all that `counts` can reach. Gives a count that reaches each set of them."""
    reached: dict[Variants, int] = {}
    for tokens in probe_counts(counts, runner.adapter.shape.num_experts):
        variants = None if deadline.passed else runner.prepare(candidate, tokens, Priority.SERVING)
        if variants is None:
            return None
        reached.setdefault(variants, tokens)
    return reached


def install(
    runner: Runner, table: Mapping[int, Decision], urgent: Sequence[int], deadline: Deadline
) -> Installed:
    """A winner that fails, or is not ready by the deadline, leaves its counts on stock.

    `urgent` are the buckets to take first, by their token count.
    """
    adapter = runner.adapter
    served: dict[Decision, list[int]] = defaultdict(list)
    for tokens, decision in table.items():
        if not decision.stock_won:
            served[decision].append(tokens)
    order = sorted(
        served, key=lambda d: urgent.index(d.tokens) if d.tokens in urgent else len(urgent)
    )

    probes = {}
    for decision in order:
        reached = request_variants(runner, decision.winner, served[decision], deadline)
        if reached is not None:
            probes[decision] = reached
            for tokens in reached.values():
                runner.prepare(decision.stock, tokens, Priority.SERVING)
    passed = [d for d in probes if _verify(runner, d, probes[d].values(), deadline)]
    # A candidate that failed in one bucket is not trusted in another.
    passed = [decision for decision in passed if decision.winner not in runner.rejected]

    winners = {tokens: decision.winner for decision in passed for tokens in served[decision]}
    kept = [variants for decision in passed for variants in probes[decision]]
    if winners:
        kept += _load_stock(runner, winners, deadline)
    adapter.install(winners)
    return Installed(winners, Variants(itertools.chain.from_iterable(kept)))


def wait_until_built(runner: Runner, candidate: Candidate, tokens: int, deadline: Deadline) -> bool:
    """False if it was rejected, or if the deadline has passed."""
    while runner.state(candidate, tokens) is State.COMPILING and not deadline.passed:
        runner.pool.wait(min(_WAIT_S, deadline.left_s))
    return runner.state(candidate, tokens) is State.READY and not deadline.passed


def _verify(runner: Runner, decision: Decision, counts: Iterable[int], deadline: Deadline) -> bool:
    """Also on a cache hit. The check launches each variant, which puts it on the device."""
    return all(
        wait_until_built(runner, decision.winner, tokens, deadline)
        and wait_until_built(runner, decision.stock, tokens, deadline)
        and runner.check(decision.winner, tokens, tokens)
        for tokens in counts
    )


def _load_stock(runner: Runner, tuned: Collection[int], deadline: Deadline) -> list[Variants]:
    """Load the variants of the counts that stay on stock, as far as time allows.

    The engine's own warmup may have reached them only through counts that now run a winner.
    """
    adapter = runner.adapter
    counts: dict[Candidate, list[int]] = defaultdict(list)
    for tokens in range(1, adapter.max_tokens + 1):
        if tokens not in tuned:
            counts[adapter.stock(tokens)].append(tokens)
    wanted = {stock: request_variants(runner, stock, counts[stock], deadline) for stock in counts}
    loaded = []
    for stock, reached in wanted.items():
        for variants, tokens in (reached or {}).items():
            if wait_until_built(runner, stock, tokens, deadline):
                runner.builder.load(variants)
                loaded.append(variants)
    return loaded
