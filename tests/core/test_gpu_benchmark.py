"""The GPU benchmark's bookkeeping: its faults, its words, its archive and its time limit."""

import dataclasses
import functools
import io
import os
import select
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

import gpu
import gpu_compare
import gpu_report
import gpu_results
import gpu_timing
from gpu_layers import Device
from gpu_results import OtherResultsError, Results, Stopped
from gpu_visit import Visit
from moe_autotune.deadline import Deadline
from moe_autotune.families import marlin
from tests.core.simulated import SHAPE, Simulated, use_clock

TOKENS = 64
TOO_LARGE = "it needs 245760 bytes of shared memory, of 232448"


class Watched(Simulated):
    """It notes each call's routing. With `is_wrong`, only stock computes the right output."""

    def __init__(self, is_wrong=False):
        super().__init__(TOKENS)
        self.is_wrong, self.routings = is_wrong, []

    def run(self, candidate, layer, hidden, weights, ids):
        self.routings.append(ids.sort().values.numpy().tobytes())
        output = super().run(candidate, layer, hidden, weights, ids)
        return -output if self.is_wrong and candidate != self.stock(0) else output


@pytest.fixture
def tune(tmp_path, monkeypatch):
    use_clock(monkeypatch)
    return lambda group: gpu_compare.tune(group, [TOKENS], 60, tmp_path / "cache")


def report(ran_on=Device.GPU, row=(), **changes):
    tuning = {"budget_s": 60, "seconds": 9, "decided": [TOKENS], "won": [], "rejected": {}}
    times = {"tokens": TOKENS, "stock_ms": 2, "ours_ms": 1, "stock_error": 0, "ours_error": 0}
    times["family"] = "decode"
    return {
        "ran_on": ran_on,
        "environment": dataclasses.asdict(Simulated.environment),
        "shape": dataclasses.asdict(SHAPE),
        "tuning": tuning | {"free_mib_before": 9000, "free_mib_after": 9000, "is_first": False},
        "rows": [times | dict(row)],
    } | changes


def text_of(made):
    return "\n".join(gpu_report.lines_of("a shape", made))


def test_a_tuning_that_rejects_every_candidate_is_a_fault(tune):
    tuning = tune(Watched(is_wrong=True))
    count = len(marlin.BLOCK_SIZES) - 1
    assert tuning["decided"] and not tuning["won"] and len(tuning["rejected"]) == count
    (fault,) = gpu_report.faults_of(report(tuning=tuning))
    assert (
        fault.startswith(f"tuning rejected {count} of its candidates because") and "diff" in fault
    )
    assert f"rejected candidates: {count}, of which 0" in text_of(report(tuning=tuning))


def test_a_config_that_does_not_fit_the_gpu_is_counted_and_is_no_fault(tune):
    tuning = tune(Watched())
    assert tuning["won"] and tuning["rejected"] == {}
    made = report(tuning=tuning | {"rejected": {"256x256x128 g1 w8 s5": TOO_LARGE}})
    assert list(gpu_report.faults_of(made)) == []
    assert "rejected candidates: 1, of which 1 do not fit" in text_of(made)


@pytest.mark.parametrize(
    ("kept", "is_first", "is_fault"), [(80, True, False), (80, False, True), (150, True, True)]
)
def test_only_the_first_tuning_of_a_process_may_keep_more_memory(kept, is_first, is_fault):
    made = report()
    made["tuning"] |= {"free_mib_after": 9000 - kept, "is_first": is_first}
    assert bool([*gpu_report.faults_of(made)]) == is_fault


def test_the_gain_is_timed_on_one_set_of_draws_that_the_race_never_saw(tune, tmp_path):
    group = Watched()
    tune(group)
    raced, pair = set(group.routings), [group.stock(TOKENS), group.winners[TOKENS]]
    with gpu_timing.open_runner(group, tmp_path / "cache") as runner:
        gpu_timing.time_side_by_side(runner, {TOKENS: pair})
        group.routings.clear()  # The first time also ran blank inputs, to find the kernels.
        ms = gpu_timing.time_side_by_side(runner, {TOKENS: pair})[TOKENS]
    for_stock, for_winner = group.routings
    assert for_stock == for_winner and for_stock not in raced
    assert ms[pair[1]] < ms[pair[0]]


@pytest.mark.parametrize(("timed", "share"), [(100, "10%"), (999, "99%"), (1000, "100%")])
def test_only_a_finished_sweep_is_called_brute_forces_time(timed, share):
    sweep = {"timed": timed, "failed": 7, "left": 1000 - timed}
    row = {"brute_force_ms": 1, "ours_beside_brute_force_ms": 0.9}
    text = text_of(report(row=row, sweep=sweep))
    assert f"has made {share} of its timings" in text and "7 could not run" in text
    assert ("0.9000 of brute force's time" in text) == (timed == 1000)
    assert (f"in the first {share} of the sweep" in text) == (timed < 1000)
    assert "ours " not in text_of(report(Device.DRY, row, sweep=sweep)).split("could not run")[1]


def test_a_sweep_in_which_nothing_could_run_is_a_fault():
    made = report(sweep={"timed": 40, "failed": 40, "left": 0})
    assert list(gpu_report.faults_of(made)) == ["none of brute force's configs could run"]


def host(tmp_path, name):
    (tmp_path / name).mkdir()
    return Results(tmp_path / name)


def run_on(results, archive, **saved):
    """What a run does with its files. Returns whether it went on from the archive."""
    resumed = results.resume_from(archive)
    results.count_run()
    results.save("shape", results.report("shape") | saved)
    results.pack(archive)
    return resumed


def test_a_visit_goes_on_from_whichever_of_folder_and_archive_has_seen_more_runs(tmp_path):
    first, second, archive = host(tmp_path, "first"), host(tmp_path, "second"), tmp_path / "a.tgz"
    (first.folder / "shape.journal").mkdir()
    (first.folder / "shape.journal/entry.json").write_text("a crash")
    assert not run_on(first, archive, one=1)
    stale = archive.read_bytes()
    assert run_on(second, archive, two=2)
    assert (second.folder / "shape.journal/entry.json").read_text() == "a crash"
    assert run_on(first, archive, three=3)
    archive.write_bytes(stale)
    assert not run_on(first, archive)
    assert first.report("shape") == {"one": 1, "two": 2, "three": 3}


def test_a_damaged_or_foreign_archive_is_refused(tmp_path):
    results, archive = host(tmp_path, "host"), tmp_path / "a.tgz"
    run_on(results, archive, noise=os.urandom(50_000).hex())
    archive.write_bytes(archive.read_bytes()[:20_000])
    with pytest.raises(OtherResultsError, match="cannot be read"):
        results.resume_from(archive)
    with tarfile.open(archive, "w:gz") as file:
        file.addfile(tarfile.TarInfo("photos/empty"), io.BytesIO())
    with pytest.raises(OtherResultsError, match="holds no results"):
        results.resume_from(archive)


def test_results_of_another_gpu_or_other_token_counts_are_not_added_to(tmp_path):
    results = Results(tmp_path)
    results.save("shape", report(Device.INTERPRETER))
    Visit("vllm", ["shape"], [TOKENS], results).verify()
    with pytest.raises(OtherResultsError, match="has tokens"):
        Visit("vllm", ["shape"], [1], results).verify()
    results.save("shape", report(Device.GPU))
    with pytest.raises(OtherResultsError, match="has ran_on a GPU"):
        Visit("vllm", ["shape"], [TOKENS], results).verify()


def test_a_step_is_given_up_for_dying_or_hanging_and_not_for_a_runs_end(tmp_path, monkeypatch):
    results = Results(tmp_path)

    def gives_up_after_two(step, error):
        for _ in range(2):
            with pytest.raises(error), results.attempt(step):
                raise error
        return results.has_given_up(step)

    assert gives_up_after_two("dying", RuntimeError)
    assert not gives_up_after_two("begun late", Stopped)
    monkeypatch.setattr(gpu_results, "_AMPLE_S", 0)
    assert gives_up_after_two("hanging", Stopped)


@pytest.mark.parametrize("seconds", [10, gpu.RUN_S])
def test_a_run_leaves_time_to_pack_within_its_seconds(seconds):
    end, stop, kill = (each.monotonic_s for each in gpu.Schedule.within(Deadline(0), seconds))
    assert seconds / 2 < end < stop < kill < seconds <= 480


def test_a_step_that_outlasts_the_run_is_stopped_with_all_that_it_started(tmp_path):
    """The shell stands for an engine's build, and its child holds a pipe open while it lives."""
    os.mkfifo(pipe := tmp_path / "pipe")
    build = functools.partial(subprocess.run, ["sh", "-c", f"sleep 900 > {pipe}; :"])
    held = []

    class OnceTheBuildRuns:
        @property
        def left_s(self):
            held.append(pipe.open())
            return 0

    schedule = SimpleNamespace(
        end=Deadline.after(0), stop=OnceTheBuildRuns(), kill=Deadline.after(900)
    )
    assert gpu.supervise(build, schedule) == []
    with held[0] as reader:
        # The pipe reads as ended, and does not block, once its writer is gone.
        assert select.select([reader], [], [], 60)[0] and reader.read() == ""
