"""What the plugin costs a server: per step when it is on, and per process when it is off."""

import os
import statistics
import subprocess
import sys
import timeit
from types import SimpleNamespace

from moe_autotune_vllm import emulation

MAX_STEP_US, MAX_DISABLED_MS = 2.0, 10.0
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


def main() -> None:
    disabled, step = disabled_ms(), step_us()
    print(f"step counter: {step:.2f} µs per step (target {MAX_STEP_US:.0f})")
    print(f"disabled plugin: {disabled:.2f} ms per process (target {MAX_DISABLED_MS:.0f})")
    sys.exit(0 if step <= MAX_STEP_US and disabled <= MAX_DISABLED_MS else "a target was missed")


if __name__ == "__main__":
    main()
