"""The stages of `gpu.py` in order. Each saves what it finds, and is passed over once it is done."""

import contextlib
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import gpu_compare
import gpu_layers
import gpu_references
import gpu_sweep
from gpu_compare import Report
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup

_BESIDES_TUNING_S = 30
"""What a shape's comparison is expected to take beyond its tuning."""
_LEAST_BUDGET_S = 20
_MOST_DEATHS = 2
_COLUMNS = {
    "stock_ms": "stock ms",
    "ours_ms": "ours ms",
    "brute_force_ms": "brute ms",
    "roofline_ms": "roofline ms",
    "default_backend_ms": "default ms",
    "stock_error": "stock error",
    "ours_error": "ours error",
}


@dataclass(frozen=True)
class Visit:
    engine: str
    names: Sequence[str]
    """Of the shapes."""
    tokens: Sequence[int]
    folder: Path

    def compare(self, budget_s: float, first_results: Deadline, end: Deadline) -> None:
        """Shortens each shape's budget if all could not otherwise be done by `first_results`."""
        names = [name for name in self._alive("compare") if not self.report(name)]
        for done, name in enumerate(names):
            if end.left_s < min(budget_s, _LEAST_BUDGET_S) + _BESIDES_TUNING_S:
                return
            with self._attempt(name, "compare") as group:
                share_s = min(first_results.left_s / (len(names) - done), end.left_s)
                allowed_s = min(budget_s, max(_LEAST_BUDGET_S, share_s - _BESIDES_TUNING_S))
                cache = self._path(name, "msgpack")
                self._save(name, gpu_compare.compare(group, self.tokens, allowed_s, cache))
            self.print_report(name)

    def add_references(self, end: Deadline) -> None:
        for name in self._alive("references"):
            if (report := self.report(name)) and "default_backend" not in report and not end.passed:
                with self._attempt(name, "references") as group:
                    gpu_references.add_references(group, report)
                    self._save(name, report)

    def sweep(self, end: Deadline) -> None:
        """The shapes share the time evenly."""
        names = self._to_sweep()
        for done, name in enumerate(names):
            if end.left_s > _BESIDES_TUNING_S:
                with self._attempt(name, "sweep") as group:
                    share = Deadline.after((end.left_s - _BESIDES_TUNING_S) / (len(names) - done))
                    report, path = self.report(name), self._path(name, "jsonl")
                    gpu_sweep.advance(group, report, self._path(name, "msgpack"), path, share)
                    self._save(name, report)

    def is_finished(self) -> bool:
        return all(map(self.report, self._alive("compare"))) and not self._to_sweep()

    def faults(self) -> Iterator[str]:
        for name in self.names:
            if report := self.report(name):
                yield from (f"{name}: {fault}" for fault in gpu_compare.faults_of(report))
            for stage in ("compare", "sweep"):
                if name not in self._alive(stage):
                    yield f"{name}: gave up, as the process kept dying in the stage {stage}"

    def report(self, name: str) -> Report:
        """Empty until the shape has been compared."""
        path = self._path(name, "json")
        report: Report = json.loads(path.read_text()) if path.exists() else {}
        if report and [row["tokens"] for row in report["rows"]] != list(self.tokens):
            raise ValueError(f"{path} is for other token counts; choose another --out")
        return report

    def print_report(self, name: str) -> None:
        if not (report := self.report(name)):
            return
        rows, tuning = report["rows"], report["tuning"]
        print(
            f"\n{name} in {self.engine} on {report['environment']['device']}: "
            f"{len(tuning['decided'])} of {len(rows)} token counts decided in {tuning['seconds']} s"
            f"\nfree MiB: {tuning['free_mib_before']} before, {tuning['free_mib_after']} after"
            f"\ndefault backend: {report.get('default_backend', 'not yet measured')}"
        )
        print("tokens", *(f"{heading:>11}" for heading in _COLUMNS.values()))
        for row in rows:
            cells = ("-" if row.get(key) is None else f"{row[key]:.4f}" for key in _COLUMNS)
            print(f"{row['tokens']:>6}", *(f"{cell:>11}" for cell in cells))
        if sweep := report.get("sweep"):
            print(f"brute force has made {sweep['timed']} timings, and has {sweep['left']} left")
        if report["ran_on"] != gpu_layers.Device.GPU:
            print("This is a rehearsal. Its timings say nothing about a GPU, so no ratio is given.")
            return
        gain = statistics.geometric_mean(row["stock_ms"] / row["ours_ms"] for row in rows)
        print(f"ours is {gain:.3f}x as fast as stock, as a geometric mean")
        if swept := [row for row in rows if "brute_force_ms" in row]:
            gaps = (row["ours_beside_brute_force_ms"] / row["brute_force_ms"] for row in swept)
            print(f"ours takes {statistics.geometric_mean(gaps):.4f} of brute force's time")

    def _to_sweep(self) -> list[str]:
        reports = {name: self.report(name) for name in self._alive("sweep")}
        return [name for name, r in reports.items() if r and not gpu_sweep.is_complete(r)]

    @contextlib.contextmanager
    def _attempt(self, name: str, stage: str) -> Iterator[LayerGroup]:
        """Leaves a mark until the block ends well, so that one bad shape does not cost the rest."""
        marks = self._path(name, f"{stage}-deaths")
        marks.write_text("x" * (self._deaths(name, stage) + 1))
        yield gpu_layers.build(self.engine, gpu_layers.SHAPES[name], max(self.tokens))
        marks.unlink()

    def _alive(self, stage: str) -> list[str]:
        return [name for name in self.names if self._deaths(name, stage) < _MOST_DEATHS]

    def _deaths(self, name: str, stage: str) -> int:
        marks = self._path(name, f"{stage}-deaths")
        return marks.stat().st_size if marks.exists() else 0

    def _save(self, name: str, report: Report) -> None:
        self._path(name, "tmp").write_text(json.dumps(report, indent=1))
        self._path(name, "tmp").replace(self._path(name, "json"))

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{name}.{suffix}"
