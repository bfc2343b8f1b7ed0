"""What the commands ask of SGLang, as `offline.plugin.Plugin` describes it."""

import itertools
import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from moe_autotune.offline.plugin import Endpoint, Launch, Load, Setup, Target
from moe_autotune_sglang import FLAG, emulation
from moe_autotune_sglang.defaults import DEFAULTS as DEFAULTS
from moe_autotune_sglang.description import DESCRIPTION
from moe_autotune_sglang.flags import read_flags as read_flags
from moe_autotune_sglang.symbols import POINTS as POINTS

if TYPE_CHECKING:
    import torch

    from moe_autotune.offline.first_rank import Built

_WARMUP_CONTEXT = 64
"""SGLang's own warmup request needs this context, where a token is a byte."""

emulate = emulation.enter


def build(target: Target, device: "torch.device", tokens: int) -> AbstractContextManager["Built"]:
    from moe_autotune_sglang import offline

    return offline.build(target, device, tokens)


def benchmark_client(server: Endpoint, load: Load, seed: int, result: Path) -> list[str]:
    options: list[object] = ["--base-url", server.url, "--seed", seed]
    options += ["--model", server.tokenizer, "--served-model-name", server.model]
    options += ["--num-prompts", load.requests, "--max-concurrency", load.concurrency]
    options += ["--warmup-requests", load.concurrency, "--output-file", result]
    if load.prompts:
        # The client uses each line once, and takes only conversations that have an answer.
        texts = itertools.islice(itertools.cycle(load.prompts), load.requests)
        turns = ({"conversations": [{"content": text}, {"content": ""}]} for text in texts)
        prompts = result.with_name("prompts.jsonl")
        prompts.write_text("".join(json.dumps(each) + "\n" for each in turns))
        options += [
            "--backend",
            "sglang-oai",
            "--dataset-name",
            "custom",
            "--dataset-path",
            prompts,
        ]
        options += ["--sharegpt-output-len", load.output_tokens]
    else:
        # Only token ids have an exact length, and the client sends them only to SGLang's own API.
        options += ["--backend", "sglang", "--dataset-name", "random-ids", "--tokenize-prompt"]
        options += ["--random-range-ratio", 1, "--random-input-len", load.input_tokens]
        options += ["--random-output-len", load.output_tokens]
    source = DESCRIPTION.installed_at() or Path()
    is_renamed = (source / "benchmark/server_traffic.py").exists()
    client = "sglang.benchmark.server_traffic" if is_renamed else "sglang.bench_serving"
    return [sys.executable, "-m", client, *map(str, options)]


def demo_launch(setup: Setup, variables: Mapping[str, str]) -> Launch:
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(setup.model), FLAG]
    command += ["--moe-runner-backend", setup.backend]
    command += ["--max-running-requests", str(setup.max_requests)]
    command += ["--context-length", str(max(setup.context, _WARMUP_CONTEXT))]
    command += ["--chunked-prefill-size", str(setup.max_tokens), "--disable-radix-cache"]
    command += ["--enable-metrics"]
    if setup.emulated:
        command += emulation.flags()
        variables = emulation.environment(variables)
        if not setup.is_tiny:
            # A step takes so long here that SGLang would give up on its own requests, or take the
            # scheduler for stuck.
            command += ["--skip-server-warmup", "--watchdog-timeout", "86400"]
            variables["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
        return Launch(command, variables)
    if setup.is_tiny:
        # The tiny DeepSeek's latent size is not one that the other attention kernels support.
        command += ["--attention-backend", "triton", "--mem-fraction-static", "0.2"]
    return Launch(command, {**variables, **emulation.loopback()})
