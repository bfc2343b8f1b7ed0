"""Gathers what evidence a short visit to a GPU allows, on one layer of each of four shapes.

It tunes each shape, our own kernels first, and times our picks against stock. It checks outputs
against float32, and free memory. The roofline, the engine's default backend and brute force follow.
Results are saved as they come, and packed into an archive, from which any host can go on.

It exits with 0 when all is done, with 75 if the same command should be run again to go on, and with
1 if it found a fault. Without a GPU it rehearses, and reports no speed-up.
"""

# ruff: noqa: E402

import time

_LAUNCHED_S = time.monotonic()
"""A run's time counts from here, as importing torch can take a minute on a new host."""

import argparse
import contextlib
import functools
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import gpu_layers
import gpu_server
from gpu_layers import SHAPES, Device
from gpu_results import OtherResultsError, Results, Stopped
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError
from moe_autotune.offline.installed import choose_engine

if TYPE_CHECKING:
    from gpu_visit import Visit

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""The stock tuner's."""
UNFINISHED = 75
RUN_S = 480
_REFUSED = 3
"""The exit code of a measuring process that has found the results to be of another environment."""
_CLOSING_S = 8
_MOST_PROCESSES = 9
_START_ANEW = "choose another --out and --archive"


class Schedule(NamedTuple):
    """When a run's measuring ends, by each of three means. The archive is packed after that."""

    end: Deadline
    """The stages plan to be done by then."""
    stop: Deadline
    """A step that is still running is interrupted."""
    kill: Deadline

    @classmethod
    def within(cls, began: Deadline, seconds: float) -> "Schedule":
        step_s = min(_CLOSING_S, seconds / 12)
        return cls(*(began.shifted(seconds - steps * step_s) for steps in (3, 2, 1)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--smoke", action="store_true", help="only compare one shape, briefly")
    parser.add_argument(
        "--server",
        nargs="?",
        const={},
        type=json.loads,
        metavar="OPTIONS",
        help="only time a whole server by batch size, with the engine's arguments as JSON",
    )
    parser.add_argument("--engine", default="", help="vllm or sglang; default: the installed one")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--budget", type=float, help="seconds for our tuning (60; smoke 20)")
    parser.add_argument("--seconds", type=float, default=RUN_S, help="this run ends within them")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/<device>/<engine>")
    parser.add_argument(
        "--archive", type=Path, help="read first, and written last; default: OUT.tar.gz"
    )
    arguments = parser.parse_args()
    budget_s = 1 if arguments.budget is None else arguments.budget
    if min(arguments.tokens or [1]) < 1 or min(budget_s, arguments.seconds) <= 0:
        parser.error("--tokens, --budget and --seconds must be above 0")
    try:
        arguments.engine = choose_engine(arguments.engine).name
    except AutotuneError as error:
        parser.error(str(error))
    if arguments.server is not None and gpu_layers.find_device() is Device.INTERPRETER:
        parser.error("--server needs a GPU or the dry device")
    usual = (1, 64, 1024) if arguments.smoke else TOKENS
    interpreted = gpu_layers.find_device() is Device.INTERPRETER
    arguments.tokens = sorted(set(arguments.tokens or ((1, 8) if interpreted else usual)))
    arguments.budget = arguments.budget or (20 if arguments.smoke else 60)
    arguments.shapes = arguments.shapes[:1] if arguments.smoke else arguments.shapes
    return arguments


def open_visit(arguments: argparse.Namespace) -> "Visit":
    gpu_layers.enter(arguments.engine)
    from gpu_visit import Visit

    return Visit(arguments.engine, arguments.shapes, arguments.tokens, Results(arguments.out))


def measure(arguments: argparse.Namespace, began: Deadline) -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("moe_autotune").setLevel(logging.INFO)
    visit, end = open_visit(arguments), Schedule.within(began, arguments.seconds).end
    visit.compare(arguments.budget, Schedule.within(began, RUN_S).end, end)
    if not arguments.smoke:
        visit.add_references(end)
        visit.sweep(end)


def supervise(work: Callable[[], None], schedule: Schedule) -> list[str]:
    """Do the work in a process of its own, and again whenever that dies. Returns any fault.

    A kernel that faults the device kills the process, and one step may outlast the run.
    """
    for _ in range(_MOST_PROCESSES):
        process = multiprocessing.get_context("spawn").Process(target=_until_stopped, args=(work,))
        process.start()
        try:
            process.join(schedule.stop.left_s)
        finally:
            process.terminate()
            process.join(min(_CLOSING_S, schedule.kill.left_s))
            process.kill()
            assert process.pid
            # The engine's own builds would otherwise run on, and hold our output open.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.exitcode == _REFUSED:
            return [f"the results so far are of another environment; {_START_ANEW}"]
        if process.exitcode == 0 or schedule.end.passed:
            return []
    return ["the measuring process kept dying"]


def _until_stopped(work: Callable[[], None]) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, _stop)
    try:
        work()
    except Stopped:
        print("The step under way was stopped, as this run must end.", flush=True)
    except OtherResultsError as error:
        print(error, flush=True)
        sys.exit(_REFUSED)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stop(*signal_and_frame: object) -> NoReturn:
    raise Stopped


def usual_folder(engine: str) -> Path:
    on_gpu = gpu_layers.find_device() is Device.GPU
    device = re.sub(r"\W+", "-", gpu_layers.device_name().lower()) if on_gpu else "rehearsal"
    return Path(__file__).parent / "results" / device / engine


def main() -> int | str:
    began, arguments = Deadline(_LAUNCHED_S), parse_arguments()
    if gpu_layers.find_device() is not Device.GPU:
        print(f"There is no GPU, so this is a rehearsal on {gpu_layers.find_device()}.", flush=True)
    with contextlib.ExitStack() as cleanup:
        if arguments.smoke and not arguments.out:
            arguments.out = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        out = arguments.out = (arguments.out or usual_folder(arguments.engine)).resolve()
        out.mkdir(parents=True, exist_ok=True)
        archive = (arguments.archive or out.with_name(f"{out.name}.tar.gz")).resolve()
        has_archive, visit = arguments.archive or not arguments.smoke, open_visit(arguments)
        try:
            if has_archive and visit.results.resume_from(archive):
                print(f"Going on from {archive}", flush=True)
            visit.verify()
        except OtherResultsError as error:
            return f"{error}; {_START_ANEW}"
        visit.results.count_run()
        if has_archive:
            cleanup.callback(pack, visit.results, archive)
        # A run that is ended from outside still packs what it has.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(UNFINISHED))
        if arguments.server is not None:
            report = gpu_server.time_server(arguments.engine, arguments.server, visit.results)
            print("", *gpu_server.lines_of(report), sep="\n")
            return 0
        schedule = Schedule.within(began, arguments.seconds)
        faults = supervise(functools.partial(measure, arguments, began), schedule)
        for name in () if arguments.smoke else visit.names:  # again, now with all stages' results
            visit.print_report(name)
        if faults := [*visit.faults(), *faults]:
            return "\n".join(faults)
        if visit.results.report(visit.names[0]) if arguments.smoke else visit.is_finished():
            return 0
    print("The measurements are unfinished; run the same command again.")
    return UNFINISHED


def pack(results: Results, archive: Path) -> None:
    results.pack(archive)
    print(f"\nThe results are in {archive}")


if __name__ == "__main__":
    sys.exit(main())
