"""The stages of `gpu.py` in order. Each saves what it finds, and is passed over once it is done."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import gpu_compare
import gpu_layers
import gpu_references
import gpu_report
import gpu_sweep
from gpu_results import OtherResultsError, Results
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup

_BESIDES_TUNING_S = 30
"""What a comparison is expected to take beyond its tuning, or a sweep beyond its timings."""
_LEAST_BUDGET_S = 20


class Stage(StrEnum):
    COMPARE = "compare"
    REFERENCES = "references"
    SWEEP = "sweep"


@dataclass(frozen=True)
class Visit:
    """The measurements of some shapes on one kind of GPU, over as many runs as they take."""

    engine: str
    names: Sequence[str]
    """The names of the shapes."""
    tokens: Sequence[int]
    results: Results

    def compare(self, budget_s: float, first_results: Deadline, end: Deadline) -> None:
        """Shortens each shape's budget if all could not otherwise be done by `first_results`."""
        names = self._waiting(Stage.COMPARE)
        for done, name in enumerate(names):
            if end.left_s < min(budget_s, _LEAST_BUDGET_S) + _BESIDES_TUNING_S:
                return
            with self._attempt(name, Stage.COMPARE) as group:
                share_s = min(first_results.left_s / (len(names) - done), end.left_s)
                allowed_s = min(budget_s, max(_LEAST_BUDGET_S, share_s - _BESIDES_TUNING_S))
                cache = self.results.path(name, "msgpack")
                self.results.save(name, gpu_compare.compare(group, self.tokens, allowed_s, cache))
            self.print_report(name)

    def add_references(self, end: Deadline) -> None:
        for name in self._waiting(Stage.REFERENCES):
            if end.passed:
                return
            report, cache = self.results.report(name), self.results.path(name, "msgpack")
            with self._attempt(name, Stage.REFERENCES) as group:
                for _ in gpu_references.add_references(group, report, cache, end):
                    self.results.save(name, report)

    def sweep(self, end: Deadline) -> None:
        """Finishes one shape before it begins the next, as only a whole sweep can be replayed."""
        end_of_timings = end.shifted(-_BESIDES_TUNING_S)
        for name in self._waiting(Stage.SWEEP):
            if end_of_timings.passed:
                return
            report = self.results.report(name)
            cache, path = (self.results.path(name, suffix) for suffix in ("msgpack", "jsonl"))
            with self._attempt(name, Stage.SWEEP) as group:
                gpu_sweep.advance(group, report, cache, path, end_of_timings)
                self.results.save(name, report)

    def is_finished(self) -> bool:
        return not any(map(self._waiting, Stage))

    def verify(self) -> None:
        """Raises OtherResultsError unless the reports so far are for this visit."""
        here = {
            "ran_on": gpu_layers.find_device().value,
            "device": gpu_layers.device_name(),
            "engine": self.engine,
            "tokens": list(self.tokens),
        }
        for name in self.names:
            self._verify(name, here)

    def faults(self) -> Iterator[str]:
        """A default backend that kills the process is no fault of the plugin's."""
        for name in self.names:
            if report := self.results.report(name):
                yield from (f"{name}: {fault}" for fault in gpu_report.faults_of(report))
            for stage in (Stage.COMPARE, Stage.SWEEP):
                if self._has_given_up(name, stage):
                    yield f"{name}: gave up, as the process kept dying in the stage {stage}"

    def print_report(self, name: str) -> None:
        if report := self.results.report(name):
            if self._has_given_up(name, Stage.REFERENCES):
                backend = report.get("default_backend", "unknown")
                report["default_backend"] = f"{backend}; the process kept dying while it was timed"
            print("", *gpu_report.lines_of(name, report), sep="\n", flush=True)

    def _waiting(self, stage: Stage) -> list[str]:
        """Returns the shapes for which this stage can and should run."""
        names = (name for name in self.names if self._is_due(name, stage))
        return [name for name in names if not self._has_given_up(name, stage)]

    def _is_due(self, name: str, stage: Stage) -> bool:
        report = self.results.report(name)
        if stage is Stage.COMPARE:
            return not report
        is_complete = gpu_sweep.is_complete if stage is Stage.SWEEP else gpu_references.is_complete
        return bool(report) and not is_complete(report)

    @contextlib.contextmanager
    def _attempt(self, name: str, stage: Stage) -> Iterator[LayerGroup]:
        with self.results.attempt(self._step(name, stage)):
            group = gpu_layers.build(self.engine, gpu_layers.SHAPES[name], max(self.tokens))
            self._verify(name, dataclasses.asdict(group.environment))
            yield group

    def _has_given_up(self, name: str, stage: Stage) -> bool:
        return self.results.has_given_up(self._step(name, stage))

    def _step(self, name: str, stage: Stage) -> str:
        """The name says how far the stage has got, so only deaths at the same point add up."""
        done = 0
        if stage is Stage.REFERENCES:
            done = gpu_references.timings_in(self.results.report(name))
        elif stage is Stage.SWEEP:
            done = len(gpu_sweep.recorded(self.results.path(name, "jsonl")))
        return f"{name} {stage} after {done} timings"

    def _verify(self, name: str, here: Mapping[str, object]) -> None:
        if report := self.results.report(name):
            tokens = [row["tokens"] for row in report["rows"]]
            there = {"ran_on": report["ran_on"], "tokens": tokens, **report["environment"]}
            for key, value in here.items():
                if there[key] != value:
                    path = self.results.path(name, "json")
                    raise OtherResultsError(f"{path} has {key} {there[key]}, and this run {value}")
