"""A layer's latency by the common schema's method, so that it compares with NVIDIA's tables.

Unlike the race, this includes top-k selection, and replays one layer without cooling L2.
"""

import statistics

from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Candidate

_DRAWS = 5
_REPLAYS = 3


def profile_latency_ms(
    runner: Runner, candidate: Candidate, tokens: int, distribution: str
) -> float | None:
    group = runner.group
    interpreted = group.environment.interpreted

    def measure() -> float:
        # The token count is the seed, so that tuned and stock rows get the same draws.
        inputs = Inputs(group, tokens, runner.observed, permuted=False)
        hidden = inputs.hidden(tokens)
        draws = [inputs.logits(tokens, distribution) for _ in range(_DRAWS)]

        def run(calls: int = _DRAWS) -> None:
            for logits in draws[:calls]:
                group.run(candidate, 0, hidden, *group.select(hidden, logits))

        if not interpreted:
            run(calls=1)
        stopwatch = runner.timer.prepare(run)
        return statistics.fmean(stopwatch() for _ in range(1 if interpreted else _REPLAYS)) / _DRAWS

    return runner.attempt(candidate, tokens, measure)
