"""Finds any config of the engine's own that overflows shared memory, and gives it a substitute.

The engine would crash on such a config. Its substitute is stock for the rest of the start: it is
raced against, it is the reference of the output check, and it is served and exported wherever
there is no winner.
"""

import itertools
import time

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.families import label
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_fit import shrunk, surely_fits
from moe_autotune.families.triton_knobs import is_complete
from moe_autotune.measure.builder import Priority
from moe_autotune.policy.bans import ruled_out
from moe_autotune.records import Candidate, Rejection
from moe_autotune.settings import Mode
from moe_autotune.warmup.audit import recorded_counts
from moe_autotune.warmup.tuning import Tuning


def rescue(tuning: Tuning, deadline: Deadline) -> None:
    """Call this before anything is planned, as a decision holds only for the stock that it met."""
    group = tuning.group
    is_compiled = isinstance(group.family, TritonFamily) and not group.environment.interpreted
    if group.why_untuned or tuning.runner.failure or not is_compiled:
        return
    substitutes = {}
    for stock, tokens in _doubtful(tuning).items():
        if not (reason := _overflow(tuning, stock, tokens, deadline)):
            continue
        problem = (
            f"the engine's own config {label(stock)} would crash [{group.shape}] "
            f"from {tokens} tokens, because {reason}"
        )
        if tuning.mode is Mode.OBSERVE:
            log.warn_once(f"{problem}; mode observe leaves it in place")
            continue
        substitutes[stock] = shrunk(stock, group.shape, group.limits)
        log.warn_once(
            f"{problem}; {label(substitutes[stock])} takes its place as stock, and "
            "`moe-autotune export` writes a config file that cures the crash without the plugin"
        )
        tuning.runner.rules.barred.add(stock)
        if stock not in ruled_out(tuning.cache, *tuning.scope):
            tuning.context.writer.add([Rejection(*tuning.scope, stock, reason, time.time())])
    if substitutes:
        group.substitute(substitutes)
        tuning.is_rescued = True


def _doubtful(tuning: Tuning) -> dict[Candidate, int]:
    """Returns the engine's configs that may not fit, each with its lowest token count.

    Counts above this server's largest batch are included, because an exported file covers them.
    """
    group, lowest = tuning.group, dict[Candidate, int]()
    for stock, counts in itertools.groupby(recorded_counts(group), group.stock):
        has_tiles = is_complete(stock.up) and is_complete(stock.down)
        if has_tiles and not surely_fits(stock, group.shape, group.limits):
            lowest.setdefault(stock, next(counts))
    return lowest


def _overflow(tuning: Tuning, stock: Candidate, tokens: int, deadline: Deadline) -> str | None:
    """Returns why the config does not fit, or None if it does."""
    group, runner, builder = tuning.group, tuning.runner, tuning.runner.builder
    blank = runner.inputs.blank(min(tokens, group.max_tokens))
    variants = builder.variants(lambda: group.run(stock, 0, *blank))
    builder.request(variants, Priority.SERVING)
    while not (builder.is_built(variants) or deadline.passed):
        runner.pool.wait(deadline.left_s)
    flaw = builder.flaw(variants, is_stock=True)
    if flaw and flaw.lasting:
        return flaw.reason
    if builder.is_built(variants) and not flaw:
        return None
    # The compiler has failed or is late, so only an overflow that is beyond doubt is acted on.
    family = group.family
    assert isinstance(family, TritonFamily)
    configs = [family.adapt(config) or config for config in (stock.up, stock.down)]
    return (
        "it needs more shared memory than the GPU has" if family.overflows(configs).any() else None
    )
