"""What all of a search's races share: the time, the allowance of timings, the noise."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from moe_autotune.policy.traffic import roofline_cost
from moe_autotune.records import Bucket, Candidate, LayerShape
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.final import MAX_PAIRS
from moe_autotune.search.race import MIN_RIVALS, Race, Result
from moe_autotune.search.stats import MIN_PAIRS, Noise

_QUIET_SIGMA = 0.03
_MAX_NOISE_FACTOR = 3.0
"""Above `_QUIET_SIGMA`, the samples allowed grow with the variance, up to this factor."""
_SAMPLES_PER_ENTRANT, _SAMPLES_PER_HEAT = 5, 12
_EVEN = 0.1
"""This share of the effort is spread evenly over the buckets, because the traffic may move."""
_FINAL_SHARE = 0.2
"""The share of a race's samples that its heat must leave for a final."""
_IMPATIENT_BELOW = 1 / 3
"""With this share of the time left, a heat no longer waits for its slowest compilations."""
_NEAREST_TO_ROOFLINE = 1.2
"""How many times the roofline a layer takes at its most efficient token count, on an H100."""

Heats = dict[Race, list[Candidate]]
"""The races that are due a heat, each with its entrants."""


class Field:
    """The races of one search, and the timings and time that they share."""

    def __init__(self, bench: Bench, shape: LayerShape, stocks: Mapping[Bucket, Candidate]) -> None:
        self.bench, self._shape, self._noise = bench, shape, Noise()
        self.races = [Race(bench, bucket, stock, self._noise) for bucket, stock in stocks.items()]
        self._granted = self.waits = 0
        """`waits` counts how often no heat could run, as its entrants were still compiling."""
        self._cut_short: set[Race] = set()
        """The races that went without some of their entrants for lack of time."""
        self._closed: set[Race] = set()
        """The races that get no further round, as there is nothing left to gain in them."""
        self._reported: dict[Race, Candidate] = {}
        self._impatient_s = 0.0

    def renew_patience(self) -> None:
        """Call this whenever the bench may have been given another deadline."""
        self._impatient_s = self.bench.time_left_s() * _IMPATIENT_BELOW

    @property
    def has_time(self) -> bool:
        return self.bench.time_left_s() > 0

    def live(self, races: Iterable[Race]) -> list[Race]:
        """Returns the races that may have another heat, those with most to save first."""
        live = (race for race in races if not (race.abandoned or race in self._closed))
        return sorted(live, key=self.weights(self.races).__getitem__, reverse=True)

    def admit(self, race: Race, proposals: Iterable[Candidate]) -> list[Candidate]:
        """Start compiling stock and the proposals that are new. Returns those that can run."""
        race.abandoned = race.abandoned or not self.bench.prepare(race.bucket, race.stock)
        new = (c for c in dict.fromkeys(proposals) if not (c in race.tried or race.abandoned))
        admitted = [candidate for candidate in new if self.bench.prepare(race.bucket, candidate)]
        race.tried.update(admitted)
        return admitted

    def those(self, state: State, race: Race, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Returns the candidates that are in this state at the race's bucket."""
        return [c for c in candidates if self.bench.state(race.bucket, c) is state]

    def weights(self, races: Collection[Race]) -> dict[Race, float]:
        """Returns each race's part of the effort, by what it could still save. They add up to 1.

        That is the bucket's share, times the part of its time that lies above the roofline. The
        device's peak rates are not known, so the most efficient bucket gives the scale.
        """
        ms_per_cost = {
            race: race.result.winner_ms / roofline_cost(self._shape, race.bucket.real_tokens)
            for race in self.races
            if race.result
        }
        roofline = min(ms_per_cost.values(), default=0) / _NEAREST_TO_ROOFLINE
        stakes = {r: r.bucket.share * (1 - roofline / ms_per_cost.get(r, math.inf)) for r in races}
        even, at_stake = 1 / max(1, len(races)), sum(stakes.values())
        shares = {race: stakes[race] / at_stake if at_stake else even for race in races}
        return {race: _EVEN * even + (1 - _EVEN) * shares[race] for race in races}

    def run_heats(self, heats: Heats, seeded: int = 0) -> Iterator[Result]:
        """Run each heat once its entrants are compiled. `seeded` of them have a likely winner."""
        entrants = sum(map(len, heats.values()))
        self._granted += _SAMPLES_PER_HEAT * len(heats) + _SAMPLES_PER_ENTRANT * entrants
        self._granted += 2 * MAX_PAIRS * seeded
        while heats and self.has_time:
            if ready := next((race for race in heats if self._can_start(race, heats[race])), None):
                yield from self._run_heat(ready, heats)
            else:
                self.waits += 1
                self.bench.wait()

    def _can_start(self, race: Race, entrants: Sequence[Candidate]) -> bool:
        """When time runs short, half of the entrants will do, in case a compilation never ends."""
        may_miss = len(entrants) // 2 if self.bench.time_left_s() < self._impatient_s else 0
        compiling = self.those(State.COMPILING, race, [race.stock, *entrants])
        return len(compiling) <= may_miss and race.stock not in compiling

    def _run_heat(self, race: Race, heats: Heats) -> Iterator[Result]:
        """Run the race's heat and take it out of `heats`. Yields the result if it is new."""
        noisy = min(max((self._noise.sigma / _QUIET_SIGMA) ** 2, 1), _MAX_NOISE_FACTOR)
        left = noisy * self._granted - sum(other.samples for other in self.races)
        # Half of the samples go evenly, and half to where there is most to save.
        even = 1 / len(heats)
        share = (even + self.weights(heats)[race]) / 2 if race.result else even
        entrants = heats.pop(race)
        ready = self.those(State.READY, race, entrants)
        if self.those(State.COMPILING, race, entrants):
            self._cut_short.add(race)
        for_final = max(noisy * 2 * MIN_PAIRS, _FINAL_SHARE * left * share)
        for_heat = max(left * share - for_final, min(left, len(ready) + 1))
        # A final may borrow from the later heats, but leaves each enough to time its entrants.
        reserved = sum(len(others) + 1 + 2 * MIN_PAIRS for others in heats.values())
        in_all = max(left - reserved, for_heat)
        # Every race must be decided, however many samples the others have used.
        if len(race.rivals) < MIN_RIVALS:
            for_heat = max(for_heat, len(ready) + 1)
            in_all = max(in_all, for_heat + 2 * MIN_PAIRS)
        in_use = {other.result.winner for other in self.races if other.result}
        race.run(ready, in_use, max(0, int(for_heat)), int(in_all))
        if race.result and race.is_decided and self._reported.get(race) != race.result.winner:
            self._reported[race] = race.result.winner
            yield race.result

    def withdraw(self, bucket: Bucket) -> None:
        """Forget a result whose timings turned out to be unsound."""
        race = next(race for race in self.races if race.bucket == bucket)
        race.withdraw()
        self._reported.pop(race, None)

    def close(self, bucket: Bucket) -> None:
        self._closed.update(race for race in self.races if race.bucket == bucket)

    def final_results(self, races: Iterable[Race]) -> Iterator[Result]:
        """Yields the final results of races that have had all their rounds, if time is left."""
        for race in races if self.has_time else ():
            if race.result and race.is_decided and race not in self._cut_short:
                yield dataclasses.replace(race.result, final=True)
