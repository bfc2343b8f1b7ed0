"""One run of `ab`: loads a server with the engine's own benchmark client."""

import dataclasses
import json
import os
import tempfile
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.commands.serving import Client
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError, InputError
from moe_autotune.formats.text import MAX_NESTED_BYTES, decode, read_bytes
from moe_autotune.offline.plugin import Endpoint, Load, plugin_of
from moe_autotune.session import in_own_session

USUAL = Load(requests=256, concurrency=32, input_tokens=1024, output_tokens=256)
EMULATED = Load(requests=2, concurrency=1, input_tokens=8, output_tokens=4)
_PROMPTS = ("The capital of", "1, 2, 3,", "def main():")
_ANSWER_TOKENS = 32
_TIMES = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")


@dataclass(frozen=True)
class Run:
    """What one start, or one round on a running server, has measured."""

    tokens_per_s: float
    """The throughput in output tokens."""
    median_ttft_ms: float
    p99_ttft_ms: float
    """TTFT is the time to the first token, and TPOT the time per token after it."""
    median_tpot_ms: float
    p99_tpot_ms: float
    answers: Mapping[str, str]
    """The server's greedy answers to a few prompts."""
    side: str = ""
    is_real: bool = True
    """It is False if the server ran under emulation or on the dry device."""


def read_prompts(path: Path) -> list[str]:
    """Each line is a prompt. In a `.jsonl` file, it is an object with the field `prompt`."""
    lines = decode(path, read_bytes(path, MAX_NESTED_BYTES)).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if path.suffix.lower() in (".jsonl", ".json"):
        try:
            prompts = [json.loads(line)["prompt"].strip() for line in prompts]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f'each line of {path} must be like {{"prompt": "text"}}') from None
    if not any(prompts):
        raise InputError(f"{path} has no prompt")
    return list(filter(None, prompts))


def measure(
    engine: EngineDescription,
    client: Client,
    load: Load,
    seed: int,
    log_file: Path,
    *,
    tokenizer: str,
    trust_remote_code: bool = False,
) -> Run:
    model = client.model()
    if room := model.get("max_model_len"):
        # The engines keep a few tokens of the context to themselves.
        output = min(load.output_tokens, room // 4)
        longest = min(load.input_tokens, room - output - room // 8)
        load = dataclasses.replace(load, input_tokens=longest, output_tokens=output)
    tokenizer = tokenizer or model.get("root") or model["id"]
    endpoint = Endpoint(client.url, model["id"], tokenizer, trust_remote_code)
    variables = {**engine.offline_variables, **os.environ, "OPENAI_API_KEY": client.api_key}
    # A proxy would be timed along with the server.
    variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), _without_proxy(client.url))
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as folder:
        result = Path(folder, "result.json")
        command = plugin_of(engine).benchmark_client(endpoint, load, seed, result)
        with in_own_session(command, log_file, variables) as process:
            process.wait()
        if not result.exists():
            raise AutotuneError(f"the benchmark client failed; its log is {log_file}")
        figures = json.loads(result.read_bytes())
    if figures["completed"] != load.requests or not figures["output_throughput"] > 0:
        raise AutotuneError(
            f"only {figures['completed']} of {load.requests} requests were answered; "
            f"the client's log is {log_file}"
        )
    tokens = min(_ANSWER_TOKENS, load.output_tokens)
    prompts = (load.prompts or _PROMPTS)[: len(_PROMPTS)]
    answers = {prompt: client.complete(prompt, tokens, model["id"]) for prompt in prompts}
    times = {name: figures[name] for name in _TIMES}
    return Run(figures["output_throughput"], **times, answers=answers)


def _without_proxy(url: str) -> str:
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return ",".join(filter(None, (listed, urllib.parse.urlsplit(url).hostname)))
