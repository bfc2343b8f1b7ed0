"""A backend's trial on the virtual clock: python -m tests.engine.trial FASTEST WRONG FOLDER

FASTEST is the backend that wins, and WRONG is one whose output is 5% too large, or "".
"""

import pickle
import sys
from pathlib import Path

from moe_autotune.backends import trial
from tests.engine import engine, watch  # noqa: F401 - enters emulation

fastest, wrong = sys.argv.pop(1), sys.argv.pop(1)
backend = pickle.loads(Path(sys.argv[1], trial.TASK).read_bytes()).job.target.moe_backend
clock = watch.use_virtual_clock()
watch.watch_kernels(lambda launch: None)

from moe_autotune.backends import backend_curve  # noqa: E402 - it imports Triton

run_in_turn, outputs_of = backend_curve._run_in_turn, backend_curve.outputs_of


def timed(*call):
    clock[0] += 1 if backend == fastest else 2
    run_in_turn(*call)


def spoiled(*call):
    return [output * (1.05 if backend == wrong else 1) for output in outputs_of(*call)]


backend_curve._run_in_turn, backend_curve.outputs_of = timed, spoiled
trial.main()
