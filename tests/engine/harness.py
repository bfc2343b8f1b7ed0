"""Starts the real engine in a subprocess. A missing engine is a failure, never a skip."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from moe_autotune import log
from moe_autotune.records import Config
from moe_autotune.store.file import read_cache
from moe_autotune_vllm import emulation

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ON = {"MOE_AUTOTUNE": "1"}
ENGINE = {
    "enforce_eager": True,
    "max_model_len": 32,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 16,
    "max_logprobs": -1,
    "moe_backend": "triton",
    "enable_prefix_caching": False,
}


@dataclass
class Start:
    exit_code: int
    output: str
    report: dict
    cache: object

    @property
    def log(self):
        lines = (line.partition(log.PREFIX)[2] for line in self.output.splitlines())
        return [line for line in lines if line]

    def lines_with(self, text):
        return [line for line in self.log if text in line]

    def launched(self, phase, rank=0):
        """(tokens, gemm) to the configs that reached the kernel."""
        configs = {}
        for launch in self.report[phase][rank]:
            key = launch["tokens"], launch["gemm"]
            configs.setdefault(key, set()).add(Config(launch["config"]))
        return configs


def run(command, variables, timeout_s=600, **options):
    """Ends every process that the command started."""
    process = subprocess.Popen(
        [str(word) for word in command],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        output, _ = process.communicate(timeout=timeout_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


def start(
    model,
    folder,
    variables=ON,
    *,
    prompts=(),
    faults=(),
    linger_s=0,
    before="",
    dies=False,
    python=sys.executable,
    **engine,
):
    """The cache is `folder/cache.msgpack`. `before` is Python to run ahead of the engine."""
    folder.mkdir(exist_ok=True)
    job, cache = folder / "job.json", folder / "cache.msgpack"
    engine = {"model": str(model), **ENGINE, **engine}
    job.write_text(
        json.dumps({"engine": engine, "prompts": prompts, "linger_s": linger_s, "before": before})
    )
    defaults = {
        "PYTHONPATH": str(HERE),
        "TEST_FAULTS": json.dumps(faults),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "MOE_AUTOTUNE_CACHE": str(cache),
        "MOE_AUTOTUNE_BUDGET": "400",  # so that a slow machine changes no result
    }
    variables = emulation.environment({**os.environ, **defaults, **variables})
    exit_code, output = run([python, HERE / "driver.py", job], variables, cwd=folder)
    (folder / "output.log").write_text(output)
    report = json.loads(job.read_text())
    assert ("serving" not in report) == dies, output[-6000:]
    return Start(exit_code, output, report, read_cache(cache) if cache.is_file() else None)
