"""From decisions to what is launched at each token count."""

from collections.abc import Iterable

from moe_autotune.records import Decision
from moe_autotune.workload.plan import Stock, distance


def serving_table(
    decisions: Iterable[Decision], max_tokens: int, stock: Stock
) -> dict[int, Decision]:
    """Each count gets the nearest decision that covers it and that faced its own stock config.

    So a winner only ever replaces the config that it beat, and other counts stay on stock.
    """
    table: dict[int, Decision] = {}
    for decision in sorted(decisions, key=lambda d: d.tokens):
        for tokens in range(decision.low, min(decision.high, max_tokens) + 1):
            held = table.get(tokens)
            nearer = not held or distance(tokens, decision.tokens) <= distance(tokens, held.tokens)
            if nearer and stock(tokens) == decision.stock:
                table[tokens] = decision
    return dict(sorted(table.items()))
