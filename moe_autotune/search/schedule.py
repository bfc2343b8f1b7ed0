"""The stages of the search over one layer group's buckets.

The opening decides every bucket. Rounds then use an allowance of configs, after which a bucket is
final. Further allowances follow for as long as they find something.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from moe_autotune.families.base import Space
from moe_autotune.records import Bucket, Candidate, LayerShape
from moe_autotune.search.belief import Fits
from moe_autotune.search.bench import Bench
from moe_autotune.search.field import Field
from moe_autotune.search.race import Result
from moe_autotune.search.rounds import Rounds

_WORTH_GOING_ON = 0.001
"""The search has converged when a whole allowance of configs saves less of the MoE time."""


class Search:
    """`open`, `finish` and `go_on` are the stages.

    Each yields a bucket's result whenever it changes, and the last one for a bucket stands.
    """

    def __init__(
        self,
        bench: Bench,
        spaces: Sequence[Space],
        shape: LayerShape,
        stocks: Mapping[Bucket, Candidate],
        seeds: Mapping[Bucket, Sequence[Candidate]],
        effort: int = 1,
        compilers: int = 1,
        fits: Fits = lambda candidate, tokens: True,
    ) -> None:
        """`stocks` lists the buckets, most urgent first. `seeds` are entered before all else.

        `effort` multiplies each family's allowance of configs. With 0, only seeds are raced.
        """
        self._field = field = Field(bench, shape, stocks)
        self._families = [Rounds(field, each, seeds, fits, effort, compilers) for each in spaces]
        self._finished: set[Bucket] = set()
        self.withdraw, self.close = field.withdraw, field.close

    def open(self, buckets: Collection[Bucket]) -> Iterator[Result]:
        """Have each family meet stock in these buckets."""
        self._field.renew_patience()
        for family in self._families:
            yield from family.open([race for race in family.races if race.bucket in buckets])

    def finish(self) -> Iterator[Result]:
        """Run the families' rounds. A bucket is final once all of its families have had theirs."""
        field = self._field
        yield from self.open([race.bucket for race in field.races])
        for done, family in enumerate(self._families, 1):
            yield from family.finish()
            waiting = {race for later in self._families[done:] for race in later.races}
            for result in field.final_results(r for r in family.races if r not in waiting):
                self._finished.add(result.bucket)
                yield result

    def go_on(self) -> Iterator[Result]:
        """Run further rounds, until the time is over or they have stopped finding anything."""
        field, saved = self._field, _WORTH_GOING_ON
        field.renew_patience()
        while field.has_time and saved >= _WORTH_GOING_ON:
            before = {race: race.progress for race in field.races}
            for family in self._families:
                family.allow_more()
                for result in family.finish():
                    yield dataclasses.replace(result, final=result.bucket in self._finished)
            weights = field.weights(field.races)
            saved = sum(weights[race] * (race.progress - before[race]) for race in field.races)
