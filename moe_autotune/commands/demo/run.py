"""The demo's steps. Each is checked, so a demo that ends well has shown what it says."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from moe_autotune.commands.demo import checkpoint
from moe_autotune.commands.demo.model import MAX_TOKENS, write_model
from moe_autotune.commands.serving import serving
from moe_autotune.deadline import Deadline
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError, InputError, UnsupportedError
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.formats.model_config import Model, read_model
from moe_autotune.offline.plugin import Launch, Setup, plugin_of
from moe_autotune.policy.bans import measurements
from moe_autotune.records import Traffic
from moe_autotune.store.file import read_cache

Echo = Callable[[str], None]

# A byte is a token. The first start tunes these lengths, so the second has nothing to learn.
_TINY_PROMPTS = ("Mixtures", "Sixteen letters.")
_CHECKPOINT_PROMPT = "The capital of France is"
_NEW_TOKENS = 4
_REAL_BATCH = 2048
_EMULATED_BUDGET_S = "600"
"""This lets a slow CPU finish the search, so that the restart has nothing left to time."""
_EMULATED_SIZES = {"hidden_size": 64}
"""The emulated model is narrower, because the interpreter's time grows with the tiles."""
_SAVE_TIMEOUT_S = 10


def run_demo(
    engine: EngineDescription,
    model: Model | str,
    prompt: str | None,
    out: Path,
    cache: Path,
    echo: Echo,
) -> None:
    """`model` is a checkpoint, or the name of a tiny model to write."""
    if not engine.installed_at():
        raise AutotuneError(
            f"{engine.name} is not installed here; "
            f"run `make demo ENGINE={engine.name}`, or install it"
        )
    import torch

    emulated = not torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    usual = _TINY_PROMPTS if isinstance(model, str) else [_CHECKPOINT_PROMPT]
    prompts = [prompt] if prompt else usual
    if isinstance(model, str):
        setup = _tiny_model(model, prompts, out, echo, emulated=emulated)
    else:
        setup = _checkpoint(engine, model, prompts, echo, emulated=emulated)

    overrides = "MOE_AUTOTUNE", engine.plugins_variable
    variables = {k: v for k, v in os.environ.items() if not k.startswith(overrides)}
    variables["MOE_AUTOTUNE_CACHE"] = str(cache.absolute())
    if emulated:
        echo("   There is no GPU, so the real engine and kernel run on Triton's CPU interpreter.")
        variables["MOE_AUTOTUNE_BUDGET"] = _EMULATED_BUDGET_S
    launch = functools.partial(plugin_of(engine).demo_launch, setup, variables)

    echo(f"2. Starting {engine.name} with the plugin on")
    first = _serve(launch(), prompts, cache, out / "first-start.log", echo)
    echo("3. Restarting on the cache")
    second = _serve(launch(), prompts, cache, out / "second-start.log", echo)
    echo(f"   The answers are {'the same' if first == second else 'not the same'} as before.")

    rows = latency_rows(measurements(read_cache(cache)))
    (out / "moe_perf.csv").write_bytes(csv_bytes(LatencyTable(rows)))
    echo(f"4. Exported {len(rows)} latency rows to {out / 'moe_perf.csv'}. The cache is {cache}")


def _tiny_model(
    name: str, prompts: Sequence[str], out: Path, echo: Echo, *, emulated: bool
) -> Setup:
    folder = (out / f"tiny-{name}").absolute()
    folder.mkdir(exist_ok=True)
    echo(f"1. Writing a tiny {name} with random weights to {folder}")
    write_model(name, folder, **(_EMULATED_SIZES if emulated else {}))
    context = _context_for(prompts, read_model(str(folder)), folder)
    return Setup(folder, "triton", MAX_TOKENS, context, emulated, is_tiny=True)


def _checkpoint(
    engine: EngineDescription, model: Model, prompts: Sequence[str], echo: Echo, *, emulated: bool
) -> Setup:
    weights = model.shape.quantization
    if (backend := engine.tunable_backends.get(weights)) is None:
        raise UnsupportedError(f"{engine.title} has no kernel that is tuned for {weights} weights")
    echo(f"1. Loading {model.name}")
    folder = checkpoint.folder_of(model)
    checkpoint.verify_has_weights(folder)
    context = _context_for(prompts, model, folder)
    echo(
        f"   It is served with {engine.backend_flag} {backend}, so gains are over that backend. "
        "The engine's default backend may be faster."
    )
    # With batches of one token, that is the only count to race, and every step runs on its winner.
    if emulated:
        echo("   Without a GPU it runs one token at a time, and each start takes many minutes.")
    return Setup(folder, backend, 1 if emulated else _REAL_BATCH, context, emulated, is_tiny=False)


def _context_for(prompts: Sequence[str], model: Model, folder: Path) -> int:
    """Returns a context length that holds each prompt with its answer."""
    longest = max(checkpoint.tokens_in(prompt, folder) for prompt in prompts)
    # SGLang keeps two tokens of the context to itself.
    needed = longest + _NEW_TOKENS + 2
    if needed > (limit := model.text_config.get("max_position_embeddings") or needed):
        raise InputError(
            f"the prompt has {longest} tokens, and this model has room for "
            f"{limit - needed + longest}; shorten it"
        )
    return max(needed, MAX_TOKENS)


def _serve(
    launch: Launch, prompts: Sequence[str], cache: Path, log_file: Path, echo: Echo
) -> list[str]:
    with serving(launch, log_file, echo) as server:
        if not any(line.startswith(("tuned", "cached")) for line in server.plugin_log):
            raise AutotuneError(f"the server started, but nothing was tuned; its log is {log_file}")
        expected = _counted_steps(cache) + len(prompts) * _NEW_TOKENS
        answers = [server.complete(prompt, _NEW_TOKENS) for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            echo(f"   {prompt!r} -> {answer!r}")
        deadline = Deadline.after(_SAVE_TIMEOUT_S)
        while _counted_steps(cache) < expected - _NEW_TOKENS + 1 and not deadline.passed:
            # We wait until the last prompt's token count is saved.
            time.sleep(0.2)
        for line in server.metrics():
            echo(f"   /metrics: {line}")
    return answers


def _counted_steps(cache: Path) -> int:
    return sum(c.steps for traffic in read_cache(cache).read(Traffic) for c in traffic.counts)
