"""The `ab` command: whether a whole server is faster with the plugin than without it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.commands.ab import sides
from moe_autotune.commands.ab.load import Run, measure
from moe_autotune.commands.ab.statistics import Difference, difference
from moe_autotune.commands.serving import Client, serving
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError
from moe_autotune.monitor import metrics
from moe_autotune.offline.plugin import Endpoint, Launch, Load, plugin_of
from moe_autotune.offline.server_command import ServerCommand, serving_variables
from moe_autotune.settings import SWITCH, Settings
from moe_autotune.store.file import replace_file

Echo = Callable[[str], None]
_RUNS = "runs.json"


@dataclass(frozen=True)
class Outcome:
    """All that `ab` has found."""

    runs: Sequence[Run]
    difference: Difference | None
    """B's throughput against A's. It is None if a side ran on no real GPU."""
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> str:
        return self.difference.verdict if self.difference else "no difference shown"

    @property
    def differing_answers(self) -> list[dict[str, str]]:
        a, b = (next(run.answers for run in self.runs if run.side == side) for side in "AB")
        return [{"prompt": p, "a": a[p], "b": b[p]} for p in a if p in b and a[p] != b[p]]


def order_of(starts: int) -> str:
    """ABBA spreads a steady drift of the host evenly over both sides."""
    if starts < 2:
        raise InputError("--starts must be at least 2, as one start says nothing about the noise")
    return ("ABBA" * starts)[: 2 * starts]


def compare_starts(
    server: ServerCommand, settings: Settings, load: Load, starts: int, out: Path, echo: Echo
) -> Outcome:
    """Each run is a start of its own. The same command goes on after an interruption."""
    order, flags, served = order_of(starts), server.flags, sides.what_b_serves(server, settings)
    # What the client lacks should show before a server has spent minutes on its start.
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as folder:
        plugin_of(server.engine).benchmark_client(Endpoint("", "", ""), load, 0, Path(folder, "a"))
    variables = {"A": {SWITCH: "0"}, "B": serving_variables(settings) | {f"{SWITCH}_MODE": "use"}}

    def run(number: int, side: str) -> Run:
        log_file = out / f"{number}-{side}-server.log"
        with tempfile.TemporaryDirectory(prefix="moe-autotune-") as published:
            own = {**server.variables, **variables[side], metrics.FOLDER: published}
            launch = Launch(server.words, {**os.environ, **own})
            with serving(launch, log_file, lambda line: None, flags.api_key) as client:
                is_real = side == "A" or sides.verify_b(Path(published), log_file)
                tokenizer = flags.tokenizer or flags.model
                made = measure(
                    *(server.engine, client, load, 0, out / f"{number}-{side}-client.log"),
                    tokenizer=tokenizer,
                    trust_remote_code=flags.trust_remote_code,
                )
        return dataclasses.replace(made, side=side, is_real=is_real)

    subject = server.line(variables["B"]), served, load
    return _outcome(_all_runs(order, run, out, subject, echo), [])


def compare_urls(
    engine: EngineDescription,
    urls: Sequence[str],
    tokenizer: str,
    load: Load,
    rounds: int,
    out: Path,
    echo: Echo,
) -> Outcome:
    order, key = order_of(rounds), os.environ.get("OPENAI_API_KEY", "")
    bases = [re.sub(r"(/v1)?/*$", "", url if "://" in url else f"http://{url}") for url in urls]
    clients = {side: Client(base, key) for side, base in zip("AB", bases, strict=True)}
    for client in clients.values():
        client.model()  # A wrong address should show before the first round.

    def run(number: int, side: str) -> Run:
        # Each round has prompts of its own, which the servers' prefix caches do not hold yet.
        seed, log_file = (number - 1) // 2, out / f"{number}-{side}-client.log"
        made = measure(engine, clients[side], load, seed, log_file, tokenizer=tokenizer)
        return dataclasses.replace(made, side=side, is_real=sides.seems_real(clients[side]))

    note = "with two running servers, the effect of their hosts cannot be told from the plugin's"
    # Another server may answer at the same address later, so these runs are never resumed.
    return _outcome(_all_runs(order, run, out, (bases, time.time()), echo), [note])


def _all_runs(
    order: str, run: Callable[[int, str], Run], out: Path, subject: object, echo: Echo
) -> list[Run]:
    """`subject` says what is compared. It is saved only as a digest, as it may hold a key."""
    out.mkdir(parents=True, exist_ok=True)
    digest, runs = hashlib.sha256(ascii(subject).encode()).hexdigest(), []
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        saved = json.loads((out / _RUNS).read_bytes())
        if saved["subject"] == digest and len(saved["runs"]) < len(order):
            runs = [Run(**each) for each in saved["runs"]]
            echo(f"going on after the {len(runs)} runs in {out / _RUNS}")
    for number, side in list(enumerate(order, 1))[len(runs) :]:
        echo(f"run {number} of {len(order)}: {side}")
        runs.append(run(number, side))
        plain = {"subject": digest, "runs": [dataclasses.asdict(each) for each in runs]}
        replace_file(out / _RUNS, json.dumps(plain, indent=2).encode())
    return runs


def _outcome(runs: Sequence[Run], notes: list[str]) -> Outcome:
    if not all(run.is_real for run in runs):
        note = "there is no ratio, as the timings are those of an emulated or a dry device"
        return Outcome(runs, None, [note, *notes])
    a, b = ([run.tokens_per_s for run in runs if run.side == side] for side in "AB")
    return Outcome(runs, difference(a, b), notes)
