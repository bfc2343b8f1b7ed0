"""Runs the buckets' races in rounds, within budgets of configs, samples and time.

The opening round decides every bucket. The later ones go first to where they can save most.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.kernels.base import KernelFamily
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.field import Field, Heats
from moe_autotune.search.opening import Opening
from moe_autotune.search.prior import Prior
from moe_autotune.search.propose import Proposer
from moe_autotune.search.race import MIN_RIVALS, Race, Result

_BASE_CONFIGS, _CONFIGS_PER_BUCKET = 12, 4
"""Compiling costs far more than timing, and buckets share most of their configs."""
_CONFIGS_FOR_A_PACE = 3
"""A round with fewer new configs leaves cores idle, so it does not show how fast the host is."""


@dataclass(frozen=True)
class _Round:
    """One round after the opening: how it proposes candidates, and what it may spend."""

    propose: Callable[[Proposer, Race, Sequence[Race]], Iterator[Candidate]]
    entrants: int
    samples: int
    """The timings for each bucket that has entrants, finals included. Unused ones carry over."""
    configs: float
    """The share of the config budget that may be used up by the end of this round."""
    time: float
    """The share of the remaining time that its new configs may take to compile."""


@dataclass(frozen=True)
class Effort:
    """How far a search goes: a bucket's entrants and samples in the opening, and what follows."""

    opening_entrants: int
    opening_samples: int
    rounds: Sequence[_Round] = ()


FULL_SEARCH = Effort(
    opening_entrants=MIN_RIVALS,
    opening_samples=10,
    rounds=(
        _Round(Proposer.from_prior, entrants=8, samples=21, configs=0.6, time=0.5),
        _Round(Proposer.local_moves, entrants=5, samples=18, configs=0.8, time=0.5),
        _Round(Proposer.local_moves, entrants=4, samples=17, configs=1.0, time=0.8),
        _Round(Proposer.split_gemms, entrants=6, samples=22, configs=1.2, time=0.8),
        _Round(Proposer.join_gemms, entrants=2, samples=12, configs=1.2, time=0.8),
    ),
)
QUICK_SEARCH = Effort(opening_entrants=4, opening_samples=14)
"""The effort under the interpreter, where a timing is a thousand times slower and meaningless."""


class Search:
    """The search over one layer group's buckets.

    `open` and `finish` yield a bucket's result whenever it changes. The last one for a bucket
    stands.
    """

    def __init__(
        self,
        bench: Bench,
        family: KernelFamily,
        prior: Prior,
        stocks: Mapping[Bucket, Candidate],
        seeds: Mapping[Bucket, Sequence[Candidate]],
        effort: Effort,
    ) -> None:
        """`stocks` lists the buckets, most urgent first. `seeds` are entered before all else."""
        self._family, self._prior, self._seeds, self._effort = family, prior, seeds, effort
        self._field = Field(bench, prior.shape, stocks)
        self._proposer = Proposer(family, prior, self._field.compiled)
        self._unopened = list(self._field.races)
        self._seconds_per_config = 0.0
        self._was_cramped = False
        """Whether a round was made smaller for lack of time, which leaves its races unfinished."""
        self.withdraw = self._field.withdraw

    def open(self, buckets: Collection[Bucket]) -> Iterator[Result]:
        """Run the opening round for these buckets."""
        field, races = self._field, [race for race in self._unopened if race.bucket in buckets]
        if races and field.has_time:
            self._unopened = [race for race in self._unopened if race not in races]
            field.renew_patience()
            field.granted_samples += self._effort.opening_samples * len(races)
            with self._noting_pace():
                opening = Opening(field, self._family, self._prior, races, self._seeds)
                yield from opening.run(self._effort.opening_entrants)

    def finish(self) -> Iterator[Result]:
        """Run the opening for the buckets that have not had it, and then all the later rounds."""
        field = self._field
        yield from self.open([race.bucket for race in self._unopened])
        field.renew_patience()
        busy = [race for race in field.races if race.bucket.share > 0]
        idle = [race for race in field.races if race not in busy]
        # Buckets without traffic get the time that is left when the others are done.
        for races, so_far in ((busy, len(busy)), (idle, len(field.races))):
            yield from self._run_rounds(races, _BASE_CONFIGS + _CONFIGS_PER_BUCKET * so_far)
            if field.has_time and not self._was_cramped:
                yield from field.final_results(races)

    def _run_rounds(self, races: Sequence[Race], config_budget: int) -> Iterator[Result]:
        """Run the rounds, and again for as long as time was left over after shrinking them."""
        field = self._field
        while True:
            self._was_cramped, compiled_before = False, len(field.compiled)
            for stage in self._effort.rounds:
                with self._noting_pace():
                    yield from self._run_round(stage, races, stage.configs * config_budget)
            has_advanced = len(field.compiled) > compiled_before
            if not (self._was_cramped and has_advanced and not field.is_impatient):
                return

    def _run_round(self, stage: _Round, races: Sequence[Race], budget: float) -> Iterator[Result]:
        field, stakes = self._field, self._field.stakes()
        races = sorted((r for r in races if not r.abandoned), key=stakes.__getitem__, reverse=True)
        if self._seconds_per_config:
            # A slow host gets small rounds, since each learns from the one before it.
            affordable = stage.time * field.bench.time_left_s() / self._seconds_per_config
            if len(field.compiled) + affordable < budget:
                budget = len(field.compiled) + round(affordable)
                # The first round cuts no race short: the opening's few configs understate the pace,
                # and later rounds can catch up.
                self._was_cramped |= stage is not self._effort.rounds[0]
        heats = self._enter(stage, races, budget)
        field.granted_samples += stage.samples * len(heats)
        while heats and field.has_time:
            if ready := next((race for race in heats if self._can_start(race, heats[race])), None):
                yield from field.run_heat(ready, heats)
            else:
                field.bench.wait()

    def _enter(self, stage: _Round, races: Sequence[Race], budget: float) -> Heats:
        """Choose each race's entrants, and start compiling them."""
        field, heats = self._field, {}
        for done, race in enumerate(races):
            if not field.has_time:
                break
            # Early buckets may take more than an even share, since later ones reuse their configs.
            fair = 1.5 * (budget - len(field.compiled)) / (len(races) - done + 0.5)
            limit = min(int(budget), len(field.compiled) + round(fair))
            proposals = stage.propose(self._proposer, race, field.races)
            entrants = list(itertools.islice(field.admit(race, proposals, limit), stage.entrants))
            if entrants or race.result is None:
                heats[race] = entrants
        return heats

    def _can_start(self, race: Race, entrants: Sequence[Candidate]) -> bool:
        may_miss = len(entrants) // 2 if self._field.is_impatient else 0
        return len(self._field.those(State.COMPILING, race, entrants)) <= may_miss

    @contextlib.contextmanager
    def _noting_pace(self) -> Iterator[None]:
        field = self._field
        left_s, configs_before = field.bench.time_left_s(), len(field.compiled)
        yield
        configs = len(field.compiled) - configs_before
        if configs >= _CONFIGS_FOR_A_PACE and math.isfinite(left_s):
            self._seconds_per_config = (left_s - field.bench.time_left_s()) / configs
