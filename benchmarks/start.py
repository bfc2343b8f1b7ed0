"""Makes one production start of an engine on its Triton backend, and serves a few requests.

It runs on a GPU if there is one, and else on the dry device. The plugin is on unless
MOE_AUTOTUNE=0, and takes its settings from the environment. The last line is JSON, whose keys
docs/benchmarks.md explains.
"""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

from starting import notes  # noqa: E402
from tests.dry import build  # noqa: E402

PROMPTS, NEW_TOKENS = (15, 61, 1001), 256
"""The lengths are off the plan's counts but within its buckets, so a restart adds no bucket."""
_COMPILE_CACHES = (
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TVM_FFI_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"),
)


class StartFailed(Exception):
    """The engine ended before it had served every request."""


def has_gpu() -> bool:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        return not driver.cuInit(0) and not build.is_dry(driver)
    return False


def compile_caches_in(folder: Path) -> dict[str, str]:
    return {name: str(folder.absolute() / name.lower()) for name in _COMPILE_CACHES}


def start(
    engine: str,
    model: Path,
    variables: Mapping[str, str],
    *,
    dry: bool,
    options: Mapping[str, Any],
    prompts: Sequence[int] = PROMPTS,
    new_tokens: int = NEW_TOKENS,
    batches: Sequence[int] = (),
    output: Any = None,
) -> notes.Notes:
    """`options` are the engine's own. Its log goes to the file `output`, or else to stdout.

    After the prompts, decoding is timed at each size in `batches`.
    """
    task = {"engine": engine, "model": str(model.absolute()), "dry": dry, "options": options}
    task |= {"prompts": prompts, "new_tokens": new_tokens, "batches": batches}
    paths = (str(ROOT / "benchmarks"), str(ROOT), variables.get("PYTHONPATH"))
    with tempfile.NamedTemporaryFile() as notes_file:
        variables = (build.environment if dry else build.offline)(variables) | {
            "MOE_AUTOTUNE": variables.get("MOE_AUTOTUNE") or "1",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # as `vllm serve` has it
            "START_TASK": json.dumps(task),
            notes.VARIABLE: notes_file.name,
        }
        # In a session of its own, because SGLang kills its parent when one of its children dies.
        process = subprocess.Popen(
            [sys.executable, "-m", "starting.serve"],
            env=variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        taken = notes.Notes(Path(notes_file.name))
    if not taken.of("served"):
        raise StartFailed(f"{engine} ended before it had served the requests; see its log")
    return taken


def summarize(taken: notes.Notes) -> dict[str, Any]:
    """With several layer groups, a count is decided only if it is in every group that plans it."""
    warmups = taken.of("warmed_up")
    groups = [group for warmup in warmups for group in warmup["groups"]]
    planned = list(dict.fromkeys(tokens for group in groups for tokens in group["planned"]))
    left = {t for group in groups for t in group["planned"] if t not in group["decided"]}

    def slowest_rank(key: str) -> float:
        ranks = {warmup["process"] for warmup in warmups}
        totals = (sum(w[key] for w in warmups if w["process"] == rank) for rank in ranks)
        return round(float(max(totals, default=0)), 2)

    # A layer that our kernels cannot stand in front of is not seen when it is captured.
    graphs = (note["served"] for kind in ("graphs", "captured") for note in taken.of(kind))
    served = {int(tokens): source for each in graphs for tokens, source in each.items()}
    return {
        "kv_tokens": taken.of("started")[0]["kv_tokens"],
        "plugin_seconds": slowest_rank("seconds"),
        "engine_build_seconds": slowest_rank("engine_builds_s"),
        "planned": planned,
        "decided": [tokens for tokens in planned if tokens not in left],
        "served": dict(sorted(served.items())),
        "timings": sum(group["timings"] for group in groups),
        "compiled_while_serving": sum(n["in_moe_layer"] for n in taken.while_serving("compiled")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument(
        "--compile-caches",
        type=Path,
        help="keep every compile cache in this folder; a new folder makes a cold start",
    )
    parser.add_argument(
        "--options", type=json.loads, default={}, help="the engine's arguments, as a JSON object"
    )
    arguments = parser.parse_args()
    if not (arguments.model / "config.json").is_file():
        parser.error(f"{arguments.model} is not a folder with a config.json")
    if not isinstance(arguments.options, dict):
        parser.error("--options must be a JSON object")
    variables, dry = dict(os.environ), not has_gpu()
    if arguments.compile_caches:
        variables |= compile_caches_in(arguments.compile_caches)
    try:
        taken = start(
            arguments.engine, arguments.model, variables, dry=dry, options=arguments.options
        )
    except StartFailed as error:
        sys.exit(str(error))
    for note in taken.while_serving("compiled"):
        where = "in" if note["in_moe_layer"] else "outside"
        print(f"compiled while serving, {where} the MoE layer: {note['kernel']}")
    if dry:
        print("This ran on the dry device, whose kernel times and gains say nothing about a GPU.")
    print(json.dumps(summarize(taken)))


if __name__ == "__main__":
    main()
