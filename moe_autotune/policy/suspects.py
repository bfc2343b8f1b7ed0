"""What the deaths in the crash journal mean for the next start."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from moe_autotune.records import DAY_S, Candidate
from moe_autotune.store.journal import Death, Subject

QUARANTINE_S = 7 * DAY_S


@dataclass(frozen=True)
class Suspects:
    """What was being tried when a process died, by whether it may run again."""

    barred: frozenset[Subject] = frozenset()
    released: dict[Candidate, float] = field(default_factory=dict)
    """The candidates whose quarantine is over, each with the time at which it ended."""

    @property
    def candidates(self) -> set[Candidate]:
        return {subject for subject in self.barred if isinstance(subject, Candidate)}


def suspects_of(deaths: Iterable[Death], now: float) -> Suspects:
    """A death may have been a kill from outside, so only one after a week bars for good."""
    by_subject, barred, released = defaultdict(list), set(), {}
    for death in deaths:
        by_subject[death.subject].append(death)
    for subject, own in by_subject.items():
        ends = min(death.at for death in own) + QUARANTINE_S
        if now < ends or any(death.device_fault or death.at >= ends for death in own):
            barred.add(subject)
        elif isinstance(subject, Candidate):
            released[subject] = ends
    return Suspects(frozenset(barred), released)
