"""What the deaths in the crash journal mean for the next start.

A subject is a candidate or a set of tactics. It is proven once it has come through a
start. A death is then most likely the fault of something else, and counts for far less.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from moe_autotune.families import own_names
from moe_autotune.records import DAY_S, Candidate
from moe_autotune.store.deaths import Death, Ending, Subject

QUARANTINE_S = 7 * DAY_S
FIRST_PAUSE_S = 3600
_LAST_DATE = 2.0**37


class SetAside(NamedTuple):
    """A subject that may not run for now."""

    subject: Subject
    ending: Ending
    until: float
    """It is infinite if the subject stays so until an operator clears it."""
    flags: str
    """The digest of the command line of the servers for which this holds, or "" for all."""
    is_proven: bool

    @property
    def outcome(self) -> str:
        """The words that complete "an earlier start with it"."""
        return f"{self.ending}; {self.term}"

    @property
    def term(self) -> str:
        end = "`moe-autotune cache retry`"
        if 0 < self.until < _LAST_DATE:
            end = f"{datetime.fromtimestamp(self.until, UTC):%Y-%m-%d %H:%M} UTC, or {end}"
        servers = f", for servers with the flags {self.flags}," if self.flags else ""
        return f"it is set aside{servers} until {end}"


@dataclass(frozen=True)
class Suspects:
    """What was being tried when a process died, by whether it may run again."""

    set_aside: Sequence[SetAside] = ()
    released: dict[Candidate, float] = field(default_factory=dict)
    """The unproven candidates whose quarantine is over, each with the time at which it ended."""

    @property
    def barred(self) -> dict[Subject, SetAside]:
        return {each.subject: each for each in self.set_aside}

    @property
    def candidates(self) -> set[Candidate]:
        return {subject for subject in self.barred if isinstance(subject, Candidate)}

    @property
    def of_own_kernels(self) -> list[tuple[str, SetAside]]:
        """Our kernels' candidates that faulted the device or died unproven, with their families."""
        return [
            (each.subject.family, each)
            for each in self.set_aside
            if isinstance(each.subject, Candidate) and each.subject.family in own_names.NAMES
            if each.ending is Ending.DEVICE_FAULT
            or not (each.is_proven or each.ending is Ending.STOPPED)
        ]

    @property
    def faulty_kernels(self) -> set[str]:
        """Those of our kernels in which any candidate has faulted the device."""
        return {name for name, each in self.of_own_kernels if each.ending is Ending.DEVICE_FAULT}

    @property
    def paused(self) -> set[Subject]:
        """The proven subjects that will be back by themselves, so that none needs replacing."""
        lasting = {each.subject for each in self.set_aside if each.until == math.inf}
        return {each.subject for each in self.set_aside if each.is_proven} - lasting


def suspects_of(deaths: Iterable[Death], now: float, flags: str = "") -> Suspects:
    """`flags` are this server's. Without them, what holds for any server is taken to hold."""
    by_subject, set_aside, released = defaultdict(list), [], {}
    for death in sorted(deaths, key=lambda death: death.began):
        by_subject[death.subject].append(death)
    for subject, own in by_subject.items():
        if any(death.is_proven for death in own):
            set_aside += [each for each in _of_proven(own, flags) if now < each.until]
        elif now < (quarantine := _of_unproven(own)).until:
            set_aside.append(quarantine)
        elif isinstance(subject, Candidate):
            released[subject] = quarantine.until
    return Suspects(tuple(set_aside), released)


def _of_unproven(deaths: Sequence[Death]) -> SetAside:
    """A death may have been a kill from outside, so only one after a week bars for good."""
    ends = deaths[0].began + QUARANTINE_S
    for death in deaths:
        if death.ending is Ending.DEVICE_FAULT or death.began >= ends:
            return SetAside(death.subject, death.ending, math.inf, "", is_proven=False)
    return SetAside(deaths[0].subject, deaths[-1].ending, ends, "", is_proven=False)


def _of_proven(deaths: Sequence[Death], only_flags: str) -> Iterator[SetAside]:
    """Each command line has a count of its own, so a bad one neither hides nor harms others."""
    failures = [death for death in deaths if death.ending is not Ending.STOPPED]
    for flags in [only_flags] if only_flags else sorted({death.flags for death in failures}):
        until, pause_s, last = -math.inf, FIRST_PAUSE_S / 2, None
        for death in (death for death in failures if death.flags in ("", flags)):
            # A start that began before the last pause was over did not know of the last death.
            if death.began >= until:
                pause_s *= 2
            is_sure = death.ending is not Ending.UNEXPLAINED
            if (ends := math.inf if is_sure else death.ended + pause_s) > until:
                until, last = ends, death
        if last:
            yield SetAside(last.subject, last.ending, until, last.flags, is_proven=True)
