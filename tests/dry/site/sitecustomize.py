"""Gives each process of a command on the dry device its stand-ins, once it needs them."""

import functools
import os
import pickle
import sys
from pathlib import Path

from moe_autotune.engine.after_import import Watcher

_FIRST_USES = {
    "vllm": "vllm.v1.worker.gpu_worker",
    "sglang": "sglang.srt.model_executor.model_runner",
}


def _stand_in(engine):
    from tests.dry.stand_ins import stand_in

    stand_in(engine, lambda *args, **kwargs: None)


def _refuse_long_builds():
    backend = pickle.loads(Path(sys.argv[1], "task.pickle").read_bytes()).job.target.moe_backend
    if backend not in ("auto", "triton", "marlin"):
        print("the dry device does not build this backend's kernels", flush=True)
        os._exit(1)


for _engine, _module in _FIRST_USES.items():
    sys.meta_path.insert(0, Watcher(_module, functools.partial(_stand_in, _engine)))
if "moe_autotune.backends.trial" in sys.orig_argv:
    sys.meta_path.insert(0, Watcher("moe_autotune.backends.trial", _refuse_long_builds))
