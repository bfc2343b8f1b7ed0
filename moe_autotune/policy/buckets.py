"""Which token counts to race at, and which counts a result then holds for."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from moe_autotune.families.own_names import MOST_DECODE_TOKENS
from moe_autotune.policy.traffic import Load, step_cost
from moe_autotune.records import Bucket, Candidate, LayerShape

Stock = Callable[[int], Candidate]
"""A function that returns stock's candidate for a token count."""

TOKEN_GRID = (
    *(1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768),
    *(1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384),
)
"""The token counts at which the common schema (`formats/latency.py`) has rows."""
MOST_TOKENS = 1 << 20
"""The largest token count that a command accepts."""
MAX_BUCKETS = 24
SIGNIFICANT_SHARE = 0.05
"""A token count that holds this much of the MoE time is raced exactly."""
_REACH = math.sqrt(2)
"""The ratio of token counts over which a winner is trusted, to either side of its bucket.

With this ratio, the ranges around the powers of two just cover every count.
"""
_NEAR = 1.25
"""A token count within this ratio of a bucket needs no bucket of its own."""
_NEGLIGIBLE_SHARE = 0.001
_LEAST_BATCH = 2048
"""The lowest default that either engine has for its largest batch."""


def token_range(tokens: int) -> tuple[int, int]:
    """Returns the lowest and the highest token count that a bucket's result serves."""
    return math.ceil(tokens / _REACH), math.floor(tokens * _REACH)


def own_token_range(tokens: int) -> tuple[int, int]:
    """Returns `token_range` for our own kernels.

    The decode kernel's time grows with every token, so its buckets serve no count above their own.
    They reach down to the next power of two instead, and so does the first bucket beyond them.
    """
    low, high = token_range(tokens)
    low = tokens // 2 + 1 if tokens <= 2 * MOST_DECODE_TOKENS else low
    return low, tokens if tokens <= MOST_DECODE_TOKENS else high


def token_ladder(max_tokens: int) -> list[int]:
    """Returns the powers of two up to `max_tokens`."""
    return [1 << power for power in range(max_tokens.bit_length())]


def distance(tokens: float, other: float) -> float:
    """Returns the ratio of the larger count to the smaller."""
    return max(tokens, other) / min(tokens, other)


def plan_buckets(
    shape: LayerShape,
    traffic: Mapping[int, Load],
    capture_sizes: Sequence[int],
    max_tokens: int,
    stock: Stock,
    decided: Iterable[int] = (),
    *,
    settled: bool = False,
) -> list[Bucket]:
    """Returns the buckets that a server needs, the most urgent first.

    Observed counts come first, by their MoE time, then graph capture sizes, then powers of two. An
    observed count near one that is `decided` uses that bucket, so that steady traffic gives the
    same plan at every start.
    """
    traffic = {tokens: load for tokens, load in traffic.items() if tokens <= max_tokens}
    costs = {
        t: load.steps * step_cost(shape, round(load.real_tokens)) for t, load in traffic.items()
    }
    total_cost = sum(costs.values())
    shares = {tokens: cost / total_cost for tokens, cost in costs.items()}
    decided = [tokens for tokens in decided if tokens <= max_tokens]
    # A settled group needs twice the share for a bucket of its own. Otherwise a share that hovers
    # at the limit would reopen the search.
    gathered = _gather(shares, decided, stock, SIGNIFICANT_SHARE * (2 if settled else 1))
    observed = sorted(gathered, key=lambda tokens: -gathered[tokens])
    standard = [t for t in _standard_counts(capture_sizes, max_tokens, stock) if t not in observed]
    counts = [*observed, *standard][:MAX_BUCKETS]
    return [
        Bucket(
            tokens,
            min(tokens, round(traffic[tokens].real_tokens)) if tokens in traffic else tokens,
            gathered.get(tokens, 0.0) if traffic else 1 / len(counts),
        )
        for tokens in counts
    ]


def plan_ahead(
    shape: LayerShape,
    traffic: Mapping[int, Load],
    capture_sizes: Sequence[int],
    max_tokens: int,
    stock: Stock,
    decided: Collection[int] = (),
) -> list[Bucket]:
    """Returns the buckets for a server whose limits are not known yet.

    They cover every server whose largest batch and largest graph are these, or smaller powers of
    two.
    """
    powers = token_ladder(max_tokens)
    buckets: dict[int, Bucket] = {}
    for batch in (max_tokens, *(tokens for tokens in powers if tokens >= _LEAST_BATCH)):
        for largest_graph in (max_tokens, *powers):
            captured = [size for size in capture_sizes if size <= largest_graph]
            for bucket in plan_buckets(shape, traffic, captured, batch, stock, decided):
                buckets.setdefault(bucket.tokens, bucket)
    return list(buckets.values())


def _gather(
    shares: Mapping[int, float], decided: list[int], stock: Stock, exact: float
) -> dict[int, float]:
    """Give each observed count's share to a bucket, from the heaviest count down."""
    gathered: dict[int, float] = defaultdict(float)
    for tokens in sorted(shares, key=lambda tokens: -shares[tokens]):
        near = _nearest(tokens, [*gathered, *decided], stock)
        if near is None or shares[tokens] >= exact:
            near = tokens
        gathered[near] += shares[tokens]
    return {tokens: share for tokens, share in gathered.items() if share >= _NEGLIGIBLE_SHARE}


def _standard_counts(capture_sizes: Sequence[int], max_tokens: int, stock: Stock) -> list[int]:
    """Returns the buckets that are planned without traffic, so that traffic never shifts them."""
    ladder = token_ladder(max_tokens)
    if _nearest(max_tokens, ladder, stock) is None:
        ladder.append(max_tokens)
    captured = {size for size in capture_sizes if size <= max_tokens}
    between: list[int] = []
    # The roundest sizes are taken first: 24, 48 and 96 before 40, 56 and 72.
    for size in sorted(captured, key=lambda size: (size // (size & -size), size)):
        if _nearest(size, ladder + between, stock) is None:
            between.append(size)
    # The ladder comes first under the cap, because only it covers the counts that have no graph.
    counts = (ladder + between)[:MAX_BUCKETS]
    return sorted(counts, key=lambda tokens: tokens not in captured)


def _nearest(tokens: int, buckets: Iterable[int], stock: Stock) -> int | None:
    """Returns the nearest bucket that is close and has the same stock, or None if none is."""
    near = (b for b in buckets if distance(tokens, b) <= _NEAR and stock(b) == stock(tokens))
    return min(near, key=lambda bucket: distance(tokens, bucket), default=None)
