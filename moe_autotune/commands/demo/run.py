"""The demo's steps. Each is checked, so a demo that ends well has shown what it says."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

from moe_autotune.commands.demo.model import MAX_TOKENS, write_model
from moe_autotune.commands.demo.server import Launch, serving
from moe_autotune.deadline import Deadline
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import Measurement, Traffic
from moe_autotune.store.file import read_cache

# A byte is a token. The first start tunes these lengths, so the second has nothing to learn.
_PROMPTS = ("Mixtures", "Sixteen letters.")
_NEW_TOKENS = 4
_EMULATED_BUDGET_S = "600"
"""This lets a slow CPU finish the search, so that the restart has nothing left to time."""
_EMULATED_SIZES = {"hidden_size": 64}
"""The emulated model is narrower, because the interpreter's time grows with the tiles."""
_SAVE_TIMEOUT_S = 10


def run_demo(
    engine: EngineDescription, model: str, out: Path, cache: Path, echo: Callable[[str], None]
) -> None:
    if not engine.installed_at():
        raise AutotuneError(
            f"{engine.name} is not installed here; "
            f"run `make demo ENGINE={engine.name}`, or install it"
        )
    import torch

    on_gpu = torch.cuda.is_available()
    folder = (out / f"tiny-{model}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    echo(f"1. Writing a tiny {model} with random weights to {folder}")
    write_model(model, folder, **({} if on_gpu else _EMULATED_SIZES))

    overrides = "MOE_AUTOTUNE", engine.plugins_variable
    variables = {k: v for k, v in os.environ.items() if not k.startswith(overrides)}
    variables["MOE_AUTOTUNE_CACHE"] = str(cache.absolute())
    if not on_gpu:
        echo("   There is no GPU, so the real engine and kernel run on Triton's CPU interpreter.")
        variables["MOE_AUTOTUNE_BUDGET"] = _EMULATED_BUDGET_S
    launcher = engine.module("demo").demo_launch
    launch = functools.partial(launcher, folder, MAX_TOKENS, variables, emulated=not on_gpu)

    echo(f"2. Starting {engine.name} with the plugin on")
    first = _serve(launch(), cache, out / "first-start.log", echo)
    echo("3. Restarting on the cache")
    second = _serve(launch(), cache, out / "second-start.log", echo)
    echo(f"   The answers are {'the same' if first == second else 'not the same'} as before.")

    rows = latency_rows(read_cache(cache).read(Measurement))
    (out / "moe_perf.csv").write_bytes(csv_bytes(LatencyTable(rows)))
    echo(f"4. Exported {len(rows)} latency rows to {out / 'moe_perf.csv'}. The cache is {cache}")


def _serve(launch: Launch, cache: Path, log_file: Path, echo: Callable[[str], None]) -> list[str]:
    with serving(launch, log_file, echo) as server:
        if not any(line.startswith(("tuned", "cached")) for line in server.plugin_log):
            raise AutotuneError(f"the server started, but nothing was tuned; its log is {log_file}")
        expected = _counted_steps(cache) + len(_PROMPTS) * _NEW_TOKENS
        answers = [server.complete(prompt, _NEW_TOKENS) for prompt in _PROMPTS]
        for prompt, answer in zip(_PROMPTS, answers, strict=True):
            echo(f"   {prompt!a} -> {answer!a}")
        deadline = Deadline.after(_SAVE_TIMEOUT_S)
        while _counted_steps(cache) < expected - _NEW_TOKENS + 1 and not deadline.passed:
            # We wait until the last prompt's token count is saved.
            time.sleep(0.2)
        for line in server.metrics():
            echo(f"   /metrics: {line}")
    return answers


def _counted_steps(cache: Path) -> int:
    return sum(c.steps for traffic in read_cache(cache).read(Traffic) for c in traffic.counts)
