"""The search's first round, which decides every bucket while compiling as few configs as it can."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from moe_autotune.families.base import KernelFamily
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import State
from moe_autotune.search.field import Field, Heats
from moe_autotune.search.prior import Prior
from moe_autotune.search.propose import SHORTLIST, crowding
from moe_autotune.search.race import MIN_RIVALS, Race, Result

_TOLERANCE = 2.5
"""A config suits a bucket if the prior scores it within this of the bucket's best."""
_MOST_FAILURES = 6
"""The opening gives up on a bucket in which this many rivals could not be timed."""


class Opening:
    """The first round of a search, in which stock meets a few rivals in every bucket.

    The races choose their rivals in the given order. Each enters all of its seeds first.
    """

    def __init__(
        self,
        field: Field,
        family: KernelFamily,
        prior: Prior,
        races: Sequence[Race],
        seeds: Mapping[Bucket, Sequence[Candidate]],
    ) -> None:
        self._field, self._family, self._races = field, family, list(races)
        self._seeds = {
            race: {
                s: None
                for s in seeds.get(race.bucket, ())
                if s != race.stock and family.is_valid(s)
            }
            for race in races
        }
        # One bucket's stock and seeds have to be compiled anyway, so they are free in the others.
        certain = (each for race in races for each in (race.stock, *self._seeds[race]))
        field.compiled |= dict.fromkeys(c for each in certain for c in (each.up, each.down))
        rankings = [prior.ranking(race.bucket.tokens) for race in races]
        shortlisted = (config for ranking in rankings for config in islice(ranking, SHORTLIST))
        self._configs = list(dict.fromkeys([*shortlisted, *filter(family.adapt, field.compiled)]))
        self._points = family.coordinates(self._configs)
        self._margins = np.full((len(races), len(self._configs)), -np.inf)
        """For each race and config, how far inside the tolerance the config's score lies."""
        for margins, ranking in zip(self._margins, rankings, strict=True):
            floor = max(ranking.values(), default=0) - _TOLERANCE
            margins[:] = [ranking.get(config, -np.inf) - floor for config in self._configs]
        self._supply = {race: field.admit(race, self._proposals(race)) for race in races}

    def run(self, entrants: int) -> Iterator[Result]:
        field, waiting = self._field, list(self._races)
        heats: Heats = {}
        while waiting and field.has_time:
            for race in waiting:
                if field.has_time:
                    self._fill_heat(race, heats, entrants)
            if ready := next((race for race in heats if self._can_start(race, heats[race])), None):
                yield from field.run_heat(ready, heats)
                if len(ready.rivals) >= MIN_RIVALS or ready not in self._supply:
                    waiting.remove(ready)
            elif heats:
                field.bench.wait()
            waiting = [race for race in waiting if not race.abandoned]

    def _fill_heat(self, race: Race, heats: Heats, entrants: int) -> None:
        """Enter rivals until the heat is full, replacing those that do not compile or fit."""
        field = self._field
        if race not in heats and not field.bench.prepare(race.bucket, race.stock):
            race.abandoned = True
            return
        heat = heats.setdefault(race, [])
        for rejected in field.those(State.REJECTED, race, heat):
            heat.remove(rejected)
        # When time runs short, a spare rival is entered, in case a compilation never ends.
        wanted = max(entrants, len(self._seeds[race])) + field.is_impatient
        while len(race.rivals) + len(heat) < wanted and race in self._supply:
            failures = len(race.tried - {race.stock, *race.rivals, *heat})
            if rival := next(self._supply[race], None) if failures < _MOST_FAILURES else None:
                heat.append(rival)
            else:
                race.out_of_rivals = True
                del self._supply[race]

    def _can_start(self, race: Race, heat: Sequence[Candidate]) -> bool:
        field = self._field
        compiling = field.those(State.COMPILING, race, [race.stock, *heat])
        enough = len(race.rivals) + len(heat) - len(compiling) >= MIN_RIVALS
        return not compiling or (enough and field.is_impatient and race.stock not in compiling)

    def _proposals(self, race: Race) -> Iterator[Candidate]:
        return filter(self._family.is_valid, chain(self._seeds[race], self._shared_rivals(race)))

    def _shared_rivals(self, race: Race) -> Iterator[Candidate]:
        """Yields rivals for the race, preferring configs that other races can use too.

        Configs that suit the race and are compiled anyway come first. Then come those that suit it
        and as many as possible of the races that have yet to choose.
        """
        place = self._races.index(race)
        margins = self._margins[place].copy()
        reach = np.maximum(self._margins[place:], 0).sum(axis=0)
        while np.isfinite(margins).any():
            suits = margins >= min(0, margins.max())
            free = suits & np.array([config in self._field.compiled for config in self._configs])
            choices, merits = (free, margins) if free.any() else (suits, reach + margins)
            best = int(np.where(choices, merits, -np.inf).argmax())
            margins[best] = -np.inf
            candidate = Candidate(self._family.name, self._configs[best], self._configs[best])
            if candidate not in race.tried:
                yield candidate
                if candidate in race.tried:
                    margins -= crowding(self._points, best)
