"""The process that starts the engine and sends it requests. Its task is JSON in a variable.

Workers that the engine spawns import this file again, so they are prepared as forked ones are.
"""

import importlib
import json
import os
import random
import statistics
import time
from typing import Any

from starting import notes, worker

_TIMED_TOKENS, _REPEATS = 128, 5
_SAVED_S = 2.5
"""Long enough for a token count that is new to reach the cache."""

task = json.loads(os.environ["START_TASK"])
engine = importlib.import_module(f"starting.in_{task['engine']}")


def in_worker() -> None:
    worker.watch()
    if task["dry"]:
        from tests.dry.stand_ins import stand_in

        stand_in(task["engine"], notes.write)


def _ms_per_token(server: Any, size: int) -> float:
    """Times the decoding of a batch of unlike prompts. The time of its prefill is taken off."""
    draw = random.Random(size)

    def seconds(tokens: int) -> float:
        prompts = [draw.choices(range(3, 30_000), k=16) for _ in range(size)]
        began = time.perf_counter()
        server.generate(prompts, tokens)
        return time.perf_counter() - began

    seconds(_TIMED_TOKENS)
    extra_s = statistics.median(seconds(1 + _TIMED_TOKENS) - seconds(1) for _ in range(_REPEATS))
    return 1000 * extra_s / _TIMED_TOKENS


def main() -> None:
    server = engine.Server(task["model"], task["options"])
    time.sleep(0.5)  # so that no late note of the start is taken for one of a request
    notes.write("started", kv_tokens=server.kv_tokens)
    for length in task["prompts"]:
        answered = server.generate([[3 + i % 97 for i in range(length)]], task["new_tokens"])
        if answered != task["new_tokens"]:
            raise SystemExit(f"a request got {answered} of its {task['new_tokens']} tokens")
    for size in task["batches"]:
        notes.write("timed", batch=size, ms=_ms_per_token(server, size))
    time.sleep(_SAVED_S)
    notes.write("served")
    server.close()


engine.prepare_workers(in_worker)
if __name__ == "__main__":
    main()
