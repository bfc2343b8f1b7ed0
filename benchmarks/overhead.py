"""What the plugin costs a server: for a step and an eager call, and for a process when off."""

import json
import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path
from types import SimpleNamespace

from moe_autotune_vllm import emulation

MAX_STEP_US, MAX_DISABLED_MS = 2.0, 10.0
_ROOT = Path(__file__).resolve().parents[1]
_ENVIRONMENTS = {"vLLM": ".venv-vllm", "SGLang": ".venv-sglang-cuda"}
_STEPS = 200_000
_DISABLED = """
import importlib.metadata, time
import vllm.plugins
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="moe_autotune")
start = time.perf_counter()
entry.load()()
print((time.perf_counter() - start) * 1000)
"""


def disabled_ms() -> float:
    """Importing and calling the entry point, in a fresh process that has imported vLLM."""
    variables = emulation.environment(os.environ)
    for name in ("MOE_AUTOTUNE", "VLLM_PLUGINS"):
        variables.pop(name, None)
    command = [sys.executable, "-c", _DISABLED]
    runs = (subprocess.check_output(command, env=variables, text=True) for _ in range(5))
    return statistics.median(float(output.split()[-1]) for output in runs)


def step_us() -> float:
    """The whole wrapper around the model runner's step, while the saver's thread runs."""
    emulation.enter()
    from moe_autotune.monitor.counter import StepCounter
    from moe_autotune_vllm.counting import counting

    batches = [SimpleNamespace(num_tokens=n, num_tokens_after_padding=n) for n in range(1, 8193)]

    def step(index: int, *arguments: object) -> object:
        return batches[index % len(batches)]

    counter = StepCounter([], "benchmark", "benchmark", lambda records: None)
    counter.start()
    seconds = [
        min(timeit.repeat(lambda f=f: [f(i, 0, 0, 0) for i in range(_STEPS)], number=1))  # type: ignore[misc]
        for f in (step, counting(step, counter))
    ]
    counter.stop()
    return (seconds[1] - seconds[0]) / _STEPS * 1e6


def call_us(environment: str) -> dict[str, dict[str, float]]:
    """Returns what `call_time.py` measures, by shape."""
    python = str(_ROOT / environment / "bin/python")
    command = [python, "-m", "tests.dry", python, "benchmarks/call_time.py"]
    output = subprocess.check_output([*command, "qwen3-30b-a3b", "deepseek-v3-tp8"], cwd=_ROOT)
    times: dict[str, dict[str, float]] = json.loads(output.splitlines()[-1])
    return times


def main() -> None:
    is_slower = False
    for engine, environment in _ENVIRONMENTS.items():
        for shape, times in call_us(environment).items():
            for kernel in ("decode", "grouped"):
                ours, theirs = times[kernel], times[f"engine beside {kernel}"]
                print(f"{kernel} call, {shape}: {ours:.0f} µs in Python ({engine}: {theirs:.0f})")
                is_slower |= ours > theirs
    disabled, step = disabled_ms(), step_us()
    print(f"step counter: {step:.2f} µs per step (target {MAX_STEP_US:.0f})")
    print(f"disabled plugin: {disabled:.2f} ms per process (target {MAX_DISABLED_MS:.0f})")
    is_missed = is_slower or step > MAX_STEP_US or disabled > MAX_DISABLED_MS
    sys.exit("a target was missed" if is_missed else 0)


if __name__ == "__main__":
    main()
