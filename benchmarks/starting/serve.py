"""The process that starts the engine and sends it requests. Its task is JSON in a variable.

Workers that the engine spawns import this file again, so they are prepared as forked ones are.
"""

import importlib
import json
import os
import time

from starting import notes, worker

_SAVED_S = 2.5
"""Long enough for a token count that is new to reach the cache."""

task = json.loads(os.environ["START_TASK"])
engine = importlib.import_module(f"starting.in_{task['engine']}")


def in_worker() -> None:
    worker.watch()
    if task["dry"]:
        from tests.dry.stand_ins import stand_in

        stand_in(task["engine"], notes.write)


def main() -> None:
    server = engine.Server(task["model"], task["options"])
    time.sleep(0.5)  # so that no late note of the start is taken for one of a request
    notes.write("started", kv_tokens=server.kv_tokens)
    for length in task["prompts"]:
        answered = server.generate([3 + i % 97 for i in range(length)], task["new_tokens"])
        if answered != task["new_tokens"]:
            raise SystemExit(f"a request got {answered} of its {task['new_tokens']} tokens")
    time.sleep(_SAVED_S)
    notes.write("served")
    server.close()


engine.prepare_workers(in_worker)
if __name__ == "__main__":
    main()
