"""The `ab` command: whether a whole server is right, and faster, with the plugin."""

import contextlib
import dataclasses
import os
import re
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_autotune.commands.ab import folder, sides, verdict
from moe_autotune.commands.ab.frozen import FrozenCache
from moe_autotune.commands.ab.load import Load
from moe_autotune.commands.ab.run import Run, fitted, measure
from moe_autotune.commands.ab.statistics import order_of
from moe_autotune.commands.ab.streams import Sender
from moe_autotune.commands.ab.subject import subject_of
from moe_autotune.commands.serving import Client, serving
from moe_autotune.errors import AutotuneError, InputError
from moe_autotune.monitor import metrics
from moe_autotune.offline.plugin import Launch, plugin_of
from moe_autotune.offline.server_command import ServerCommand, serving_variables
from moe_autotune.settings import SWITCH, Mode, Settings

Echo = Callable[[str], None]
MakeRun = Callable[[str, Sequence[Run]], Run]
"""A function from a side, and the runs before it, to that side's next run."""

_BUSY_CLIENT = 0.8


def compare_starts(
    server: ServerCommand, settings: Settings, load: Load, starts: int, out: Path, echo: Echo
) -> verdict.Outcome:
    """Each run is a start of its own. The same comparison goes on after an interruption."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="moe-autotune-"))
        frozen = FrozenCache(settings.cache, Path(scratch))
        added, served = sides.what_b_serves(server, settings, frozen.path)
        if added:
            echo(f"B adds {' '.join(added)}, as the line that `tune` prints does")
        asked = {"the load": load, "--starts": starts, "what B serves": (settings, added, served)}
        files = stack.enter_context(folder.opened(out, subject_of(server, asked)))

        def run(side: str, earlier: Sequence[Run]) -> Run:
            log_file = files.log_file(len(earlier) + 1, side)
            published = Path(tempfile.mkdtemp(dir=scratch))
            launch = _launch(server, side, settings, frozen, published, added)
            with serving(launch, log_file, lambda line: None, server.flags.api_key, echo) as client:
                serves = sides.Serves(is_real=True)
                if side == "B":
                    serves = sides.verify_b(published, log_file, has_other_backend=bool(added))
                    if any(each.side == side and each.tables != serves.tables for each in earlier):
                        raise AutotuneError(f"B serves other configs than before; see {log_file}")
                try:
                    made = _load(client, side, serves, load, earlier, echo)
                except AutotuneError as error:
                    raise AutotuneError(f"{error}; its log is {log_file}") from error
                if side == "A":
                    sides.verify_a(client, published, log_file)
                return made

        return _compare(run, starts, load, files, [], echo)


def compare_urls(
    urls: Sequence[str], load: Load, rounds: int, out: Path, echo: Echo
) -> verdict.Outcome:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    clients = {side: Client(_base_of(url), key) for side, url in zip("AB", urls, strict=True)}
    if clients["A"].url == clients["B"].url:
        raise InputError("--urls names the same server twice")
    models = [client.model() for client in clients.values()]
    serves = {side: sides.look_at(client) for side, client in clients.items()}
    notes = list(_notes_on_running(serves["A"], serves["B"], models))

    def run(side: str, earlier: Sequence[Run]) -> Run:
        return _load(clients[side], side, serves[side], load, earlier, echo, models)

    # Another server may answer at the same address later, so these runs are never resumed.
    with folder.opened(out, None) as files:
        return _compare(run, rounds, load, files, notes, echo)


def _compare(
    run: MakeRun, starts: int, load: Load, files: folder.Folder, notes: list[str], echo: Echo
) -> verdict.Outcome:
    runs, order = files.begin(echo), order_of(starts)
    while len(runs) < len(order) and not verdict.is_surely_wrong(runs):
        side = order[len(runs)]
        echo(f"run {len(runs) + 1} of {len(order)}: {side}")
        runs.append(run(side, runs))
        if side == "A":
            verdict.verify_reference(runs)
        files.save(runs, is_finished=False)
    files.save(runs, is_finished=True)
    return verdict.judge(runs, [*notes, *_notes_on_runs(load, runs)])


def _launch(
    server: ServerCommand,
    side: str,
    settings: Settings,
    frozen: FrozenCache,
    published: Path,
    added: Sequence[str],
) -> Launch:
    variables = {**os.environ, **server.variables, metrics.FOLDER: str(published)}
    if side == "A":
        return Launch(server.words, variables | {SWITCH: "0"})
    cache = frozen.lend()
    variables |= serving_variables(dataclasses.replace(settings, cache=cache))
    # A flag overrides its variable, so the command's own flags for these need overriding too.
    ours = {"cache": str(cache), "mode": Mode.USE.value}
    ours = {name: value for name, value in ours.items() if name in server.flags.settings}
    flags = plugin_of(server.engine).overriding_flags(server.given, ours) if ours else []
    return Launch([*server.words, *added, *flags], variables | {f"{SWITCH}_MODE": Mode.USE.value})


def _load(
    client: Client,
    side: str,
    serves: sides.Serves,
    load: Load,
    earlier: Sequence[Run],
    echo: Echo,
    others: Sequence[Mapping[str, Any]] = (),
) -> Run:
    """`others` describe the models of any other servers that will get the same requests."""
    model = client.model()
    models = [model, *others]
    # Tokens are best told apart by their ids, but not every engine can name them so.
    by_id = all(each.get("owned_by") == model.get("owned_by") for each in models)
    fields = {"model": model["id"], "return_tokens_as_token_ids": by_id}
    sender = Sender(client, fields, load.stall_s, lambda line: echo(f"    {line}"))
    contexts = [room for each in models if isinstance(room := each.get("max_model_len"), int)]
    sizes = earlier[0].sizes if earlier else fitted(load, sender, min(contexts, default=0))
    load, pair = dataclasses.replace(load, sizes=sizes), len(earlier) // 2
    measured = [measure(sender, load, each, pair) for each in load.concurrencies]
    return Run(side, model["id"], sizes, measured, serves.is_real, serves.tables)


def _base_of(url: str) -> str:
    base = re.sub(r"(/v1)?/*$", "", url if "://" in url else f"http://{url}")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(base)
        if parts.scheme in ("http", "https") and parts.hostname and not re.search("[@?]", base):
            return base
    raise InputError(
        "--urls takes addresses such as http://host:8000, without a password or a query",
        fix="a key goes in OPENAI_API_KEY",
    )


def _notes_on_running(
    a: sides.Serves, b: sides.Serves, models: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """These are no errors, since both servers may have the plugin, as before an upgrade."""
    yield "with two running servers, the effect of their hosts cannot be told from the plugin's"
    if a.has_plugin:
        yield "A has the plugin on, so this is no comparison with stock"
    if not b.has_plugin:
        yield "B's /metrics shows no sign of the plugin"
    for reason in b.faults:
        yield f"B does not serve all that was tuned, as its verdict has the reason '{reason}'"
    roots = [model.get("root") for model in models]
    if roots[0] != roots[1]:
        yield f"A has loaded its model from {roots[0]}, and B from {roots[1]}"


def _notes_on_runs(load: Load, runs: Sequence[Run]) -> Iterator[str]:
    asked, sizes = load.sizes, runs[0].sizes
    shrunk = "to fit the context, the {} were shrunk from {} to {} tokens"
    if sizes.input_tokens < asked.input_tokens and not load.prompts:
        yield shrunk.format("prompts", asked.input_tokens, sizes.input_tokens)
    if sizes.output_tokens < asked.output_tokens:
        yield shrunk.format("answers", asked.output_tokens, sizes.output_tokens)
    if 0 < len(set(load.prompts)) < max(load.concurrencies):
        yield "copies of a prompt ran together and shared their experts; give more --prompts"
    if any(each.client_busy > _BUSY_CLIENT for run in runs for each in run.measured):
        yield "this command was busy reading answers, so it may have limited the throughput"
    if not all(run.is_real for run in runs):
        yield "there are no timings, as they would be those of an emulated or a dry device"
