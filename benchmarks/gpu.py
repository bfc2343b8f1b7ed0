"""Gathers what evidence a short visit to a GPU allows, on one layer of each of four shapes.

The first eight minutes tune each shape and time our picks against stock, with outputs checked
against float32 and free memory before and after. The roofline, the engine's default backend and
brute force follow. Results are saved as they come, and packed into one archive at the end.

It exits with 0 when all is done, with 75 if the same command should be run again to go on, and with
1 if it found a fault. Without a GPU it rehearses, and reports no speed-up.
"""

import argparse
import contextlib
import logging
import multiprocessing
import re
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import torch

import gpu_layers
from gpu_layers import SHAPES, Device
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError
from moe_autotune.offline.installed import choose_engine

if TYPE_CHECKING:
    from gpu_visit import Visit

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""The stock tuner's."""
UNFINISHED = 75
FIRST_RESULTS_S = 480
_OVERRUN_S = 30
"""How long past `--seconds` the measuring process may run before it is killed."""
_MOST_PROCESSES = 9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--smoke", action="store_true", help="only compare one shape, briefly")
    parser.add_argument("--engine", default="", help="vllm or sglang; default: the installed one")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--budget", type=float, help="seconds for our tuning (60; smoke 20)")
    parser.add_argument("--seconds", type=float, default=540, help="the length of this run")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/<device>/<engine>")
    parser.add_argument("--archive", type=Path, help="default: the same, with .tar.gz")
    arguments = parser.parse_args()
    budget_s = 1 if arguments.budget is None else arguments.budget
    if min(arguments.tokens or [1]) < 1 or min(budget_s, arguments.seconds) <= 0:
        parser.error("--tokens, --budget and --seconds must be above 0")
    try:
        arguments.engine = choose_engine(arguments.engine).name
    except AutotuneError as error:
        parser.error(str(error))
    usual = (1, 64, 1024) if arguments.smoke else TOKENS
    interpreted = gpu_layers.find_device() is Device.INTERPRETER
    arguments.tokens = sorted(set(arguments.tokens or ((1, 8) if interpreted else usual)))
    arguments.budget = arguments.budget or (20 if arguments.smoke else 60)
    arguments.shapes = arguments.shapes[:1] if arguments.smoke else arguments.shapes
    return arguments


def open_visit(arguments: argparse.Namespace) -> "Visit":
    gpu_layers.enter(arguments.engine)
    from gpu_visit import Visit

    return Visit(arguments.engine, arguments.shapes, arguments.tokens, arguments.out)


def measure(arguments: argparse.Namespace, began: Deadline) -> None:
    """Runs in a process of its own, which a kernel that faults the device may kill."""
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("moe_autotune").setLevel(logging.INFO)
    visit, end = open_visit(arguments), began.shifted(arguments.seconds)
    visit.compare(arguments.budget, began.shifted(FIRST_RESULTS_S), end)
    if not arguments.smoke:
        visit.add_references(end)
        visit.sweep(end)


def supervise(arguments: argparse.Namespace, began: Deadline) -> bool:
    """Starts `measure` again whenever it dies. False if it never stopped dying."""
    end = began.shifted(arguments.seconds)
    for _ in range(_MOST_PROCESSES):
        process = multiprocessing.get_context("spawn").Process(
            target=measure, args=(arguments, began)
        )
        process.start()
        try:
            process.join(end.left_s + _OVERRUN_S)
        finally:
            process.kill()
        if process.exitcode == 0 or end.passed:
            return True
    return False


def usual_folder(engine: str) -> Path:
    on_gpu = gpu_layers.find_device() is Device.GPU
    device = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower()) if on_gpu else "rehearsal"
    return Path(__file__).parent / "results" / device / engine


def main() -> int | str:
    began, arguments = Deadline.after(0), parse_arguments()
    if gpu_layers.find_device() is not Device.GPU:
        print(f"There is no GPU, so this is a rehearsal on {gpu_layers.find_device()}.", flush=True)
    with contextlib.ExitStack() as cleanup:
        if arguments.smoke and not arguments.out:
            arguments.out = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        out = arguments.out = (arguments.out or usual_folder(arguments.engine)).resolve()
        out.mkdir(parents=True, exist_ok=True)
        if arguments.archive or not arguments.smoke:
            archive = arguments.archive or out.with_name(f"{out.name}.tar.gz")
            cleanup.callback(pack, out, archive)
        visit = open_visit(arguments)
        try:
            visit.is_finished()
        except ValueError as error:  # the folder holds results for other token counts
            return str(error)
        ended_well = supervise(arguments, began)
        for name in () if arguments.smoke else visit.names:  # again, now with all stages' results
            visit.print_report(name)
        if faults := [*visit.faults(), *["the measuring process kept dying"] * (not ended_well)]:
            return "\n".join(faults)
        if visit.report(visit.names[0]) if arguments.smoke else visit.is_finished():
            return 0
    print("The measurements are unfinished; run the same command again.")
    return UNFINISHED


def pack(folder: Path, archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    print(f"\nThe results are in {archive}")


if __name__ == "__main__":
    sys.exit(main())
