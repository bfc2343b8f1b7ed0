"""Prints the result of a backend race."""

import math
from typing import TYPE_CHECKING

from moe_autotune.cli.printing import say, say_table
from moe_autotune.records import INTERPRETER_DEVICE, INTERPRETER_NOTE

if TYPE_CHECKING:
    from moe_autotune.commands.tune import Tuned


def say_backends(tuned: "Tuned") -> None:
    rows, interpreted = tuned.backends, tuned.device == INTERPRETER_DEVICE
    timed = [row for row in rows if row["latency_ms"]]
    note = f"; {INTERPRETER_NOTE}" if interpreted else ""
    say(f"{tuned.shape}, on {tuned.device}{note}", "")
    say_table(
        ["tokens", *(f"{row['backend']} (ms)" for row in timed)],
        ([t, *(row["latency_ms"].get(t) for row in timed)] for t in rows[0]["latency_ms"]),
    )
    say("")
    say_table(
        ["backend", "kernel that ran", "gain", "memory (MiB)", "verdict"],
        (
            [
                row["backend"],
                row["kernel"],
                # A ratio of the interpreter's times would read as a speed-up.
                None if interpreted or not row["gain"] else f"{row['gain']:.2f}x",
                row["memory_mib"] and math.ceil(row["memory_mib"]),
                "chosen" if row["chosen"] else row["objection"] or "another is faster",
            ]
            for row in rows
        ),
    )
    chosen = next(row for row in rows if row["chosen"])
    advice = f"{chosen['backend']}. Serve with {' '.join(tuned.flags)}"
    advice = advice if tuned.flags else "the default. It needs no flag"
    say("", f"{tuned.basis.capitalize()}, the choice is {advice}.")
