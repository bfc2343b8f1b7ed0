"""What `ab` concludes from its runs: first whether B is right, and then whether it is faster."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from moe_autotune.commands.ab import outputs
from moe_autotune.commands.ab.run import Run, Timings
from moe_autotune.commands.ab.statistics import Difference, difference
from moe_autotune.errors import AutotuneError

_LATENCIES = [each.name for each in dataclasses.fields(Timings) if each.name.endswith("_ms")]
_TOLERATED_LATENCY = 1.05
"""A faster server does get its next prompts sooner, which can lengthen a latency a little."""
_PLAINLY_WORSE = 1.25
"""A median that is worse by this much in every pair counts, however wide its interval is."""


class Verdict(StrEnum):
    """What `ab` says of B. Of several that apply, the first holds."""

    WRONG = "wrong"
    SLOWER = "slower"
    FASTER = "faster"
    NO_DIFFERENCE = "no difference shown"


@dataclass(frozen=True)
class AtLoad:
    """How B's timings compare with A's at one concurrency."""

    concurrency: int
    verdict: Verdict
    difference: Difference
    """B's throughput against A's."""
    worse: Mapping[str, float]
    """B's figure over A's, for each field of `Timings` in which B is clearly worse."""


@dataclass(frozen=True)
class Outcome:
    """All that `ab` has found."""

    runs: Sequence[Run]
    agreement: outputs.Agreement
    faults: Sequence[str]
    """Each says how B is wrong."""
    loads: Sequence[AtLoad]
    """It is empty if B is wrong, or if a side ran on no real GPU."""
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> Verdict:
        return Verdict.WRONG if self.faults else overall(self.loads)

    @property
    def difference(self) -> Difference | None:
        """The throughput at the load that has decided the verdict, with the largest effect."""
        deciding = [each.difference for each in self.loads if each.verdict is self.verdict]
        return max(deciding, key=lambda d: max(d.ratio, 1 / d.ratio), default=None)

    @property
    def differing_answers(self) -> list[dict[str, str]]:
        """The answers to our own prompts that differ, where the sides are furthest apart."""
        runs = self.runs[0], self.runs[self.agreement.run - 1]
        a, b = (run.openings(self.agreement.concurrency) for run in runs)
        return [{"prompt": p, "a": a[p], "b": b[p]} for p in a if a[p] != b[p]]


def overall(loads: Sequence[AtLoad]) -> Verdict:
    found = {each.verdict for each in loads}
    return next((verdict for verdict in Verdict if verdict in found), Verdict.NO_DIFFERENCE)


def verify_reference(runs: Sequence[Run]) -> None:
    """Raises unless B can be judged against A, whose run is the last."""
    for each in runs[-1].measured:
        if each.miscounted:
            got, asked = each.miscounted
            raise AutotuneError(f"A answered with {got} tokens where {asked} were asked for")
        if not all(answer.has_logprobs for answer in each.answers):
            raise AutotuneError("A gives no log-probabilities, so B's answers cannot be judged")
    if outputs.limit_for(own := outputs.own_gap(runs)) > outputs.MOST_LIMIT:
        raise AutotuneError(
            f"A's log-probabilities differ from its own by {own:.2f}, which is more than "
            "rounding explains, so B's cannot be judged"
        )


def is_surely_wrong(runs: Sequence[Run]) -> bool:
    """Whether B is wrong whatever the runs to come may show of A."""
    has_b = any(run.side == "B" for run in runs)
    return has_b and bool(_faults(runs) or outputs.agreement(runs).gap > outputs.MOST_LIMIT)


def judge(runs: Sequence[Run], notes: Sequence[str] = ()) -> Outcome:
    found, faults = outputs.agreement(runs), _faults(runs)
    if found.gap > found.limit:
        faults.append(
            f"in run {found.run}, at concurrency {found.concurrency}, B's log-probabilities "
            f"differ from A's by {found.gap:.2f}, where rounding may explain {found.limit:.2f}"
        )
    if faults or not all(run.is_real for run in runs):
        return Outcome(runs, found, faults, [], notes)
    loads, count = [], len(runs[0].measured)
    for index, each in enumerate(runs[0].measured):
        a, b = ([r.measured[index].timings for r in runs if r.side == side] for side in "AB")
        loads.append(at_load(each.concurrency, a, b, count))
    return Outcome(runs, found, [], loads, notes)


def at_load(concurrency: int, a: Sequence[Timings], b: Sequence[Timings], loads: int) -> AtLoad:
    """`a` and `b` are in pairs, and `loads` is the number of concurrencies that get a verdict."""
    worse = {}
    throughput = difference([t.tokens_per_s for t in a], [t.tokens_per_s for t in b], loads)
    pairs = list(zip(a, b, strict=True))
    if throughput.high < 1 or all(
        x.tokens_per_s > _PLAINLY_WORSE * y.tokens_per_s for x, y in pairs
    ):
        worse["tokens_per_s"] = throughput.ratio
    for name in _LATENCIES:
        of_a, of_b = ([getattr(timings, name) for timings in side] for side in (a, b))
        # An answer of one token has no time per token.
        if min(*of_a, *of_b) > 0:
            found = difference(of_a, of_b, loads * len(_LATENCIES))
            is_plain = all(y > _PLAINLY_WORSE * x for x, y in zip(of_a, of_b, strict=True))
            if found.low > _TOLERATED_LATENCY or (is_plain and name.startswith("median")):
                worse[name] = found.ratio
    gain = Verdict.FASTER if throughput.low > 1 else Verdict.NO_DIFFERENCE
    return AtLoad(concurrency, Verdict.SLOWER if worse else gain, throughput, worse)


def _faults(runs: Sequence[Run]) -> list[str]:
    """Returns the first fault of each run of B, of those that need no statistics."""
    return [
        f"in run {number}, {fault}"
        for number, run in enumerate(runs, 1)
        if run.side == "B" and (fault := next(_faults_of(run, runs[0]), None))
    ]


def _faults_of(b: Run, a: Run) -> Iterator[str]:
    if b.model != a.model:
        yield f"B serves {b.model!r}, and A {a.model!r}"
    for of_a, of_b in zip(a.measured, b.measured, strict=True):
        if of_b.miscounted:
            yield "B answered with {} tokens of {}".format(*of_b.miscounted)
        for ours, theirs in zip(of_a.answers, of_b.answers, strict=True):
            if theirs.prompt_tokens != ours.prompt_tokens:
                counts = theirs.prompt_tokens, ours.prompt_tokens
                yield "a prompt has {} tokens in B, and {} in A".format(*counts)
            if not theirs.has_logprobs:
                yield "an answer of B has no log-probabilities, or NaN for one"
