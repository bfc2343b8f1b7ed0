"""`moe-autotune`, with stand-ins in each backend's trial: python -m tests.dry.tune ARGUMENT...

Humming's trial is killed, which also spares the minutes that its kernels take to build.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

from moe_autotune import cli
from moe_autotune.backends import trial, trials
from tests import ENGINE_NAME

if sys.argv[1] == "trial":
    del sys.argv[1]
    task = pickle.loads(Path(sys.argv[1], trial.TASK).read_bytes())
    if task.job.target.moe_backend == "humming":
        os.kill(os.getpid(), signal.SIGKILL)

    from tests.dry.stand_ins import stand_in

    stand_in(ENGINE_NAME, lambda *args, **kwargs: None)
    trial.main()
else:
    trials.COMMAND = [sys.executable, "-m", "tests.dry.tune", "trial"]
    cli.main()
