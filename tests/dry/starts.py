"""Production starts of the engine under test, with small limits so that they plan few buckets."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import start as benchmark
from moe_autotune import log
from moe_autotune.families import marlin
from moe_autotune.records import Decision
from moe_autotune.store.file import read_cache
from starting.notes import Notes
from tests import ENGINE_NAME, ROOT
from tests.forecasts import served_next

MODEL = ROOT / "benchmarks/models/qwen3-30b-a3b"
TOPK, MAX_TOKENS = 8, 256
PROMPTS, NEW_TOKENS = (11, 60, 110), 4
"""The last runs without a graph, within the reach of the bucket at 128 tokens."""
BUDGET_S = 80
"""Several times what deciding every bucket takes, so that a slow host changes no result."""
ONLY_NCCL = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
"""Other all-reduces, like the engines' custom ones, map another GPU's memory. A dry GPU cannot."""
_LIMITS = {
    "vllm": {"max_num_batched_tokens": MAX_TOKENS, "max_model_len": 512, "max_num_seqs": 8},
    "sglang": {
        "chunked_prefill_size": MAX_TOKENS,
        "cuda_graph_max_bs_decode": 8,
        # The longest prompt then runs without a graph, on kernels that no capture has compiled.
        "cuda_graph_max_bs_prefill": 64,
    },
}


@dataclass(frozen=True)
class Start:
    notes: Notes
    summary: dict
    log: str
    """The plugin's lines."""
    cache: object
    """As this start left it."""
    decisions: dict
    """By each token count that a decision covers."""

    def gemms_served(self):
        return [run for note in self.notes.while_serving("ran") for run in note["runs"]]

    def kernels_served(self, *, replayed):
        """Returns the family that served each token count, in graphs or outside them."""
        runs = (run for run in self.gemms_served() if run["replayed"] == replayed)
        counts = {run["rows"] // TOPK for run in runs}
        return {t: self.decisions[t].winner.family for t in counts if t in self.decisions}

    def assert_serves_its_decisions(self):
        """In graphs too, and with a winner that is not stock in at least one of them."""
        winners_in_graphs = 0
        for run in self.gemms_served():
            if decision := self.decisions.get(run["rows"] // TOPK):
                expected = getattr(decision.winner, run["gemm"]).to_dict()
                expected.pop("USE_TMA", None)
                assert run["config"] == expected, run
                winners_in_graphs += run["replayed"] and not decision.stock_won
        assert winners_in_graphs


def start(
    folder: Path, variables=(), model=MODEL, prompts=PROMPTS, new_tokens=NEW_TOKENS, **options
):
    """Starts in one folder share our cache and every compile cache."""
    path, log_file = folder / "cache.msgpack", folder / f"start-{len([*folder.iterdir()])}.log"
    ours = {"MOE_AUTOTUNE_CACHE": str(path), "MOE_AUTOTUNE_BUDGET": str(BUDGET_S)}
    compile_caches = Path(os.environ.get("TEST_COMPILE_CACHES", folder))
    with log_file.open("w") as output:
        try:
            notes = benchmark.start(
                ENGINE_NAME,
                model,
                {**os.environ, **benchmark.compile_caches_in(compile_caches), **ours}
                | dict(variables),
                dry=True,
                options=_LIMITS[ENGINE_NAME] | options,
                prompts=prompts,
                new_tokens=new_tokens,
                output=output,
            )
        except benchmark.StartFailed as error:
            raise AssertionError(log_file.read_text()[-8000:]) from error
    lines = (line.partition(log.PREFIX)[2] for line in log_file.read_text().splitlines())
    cache, decisions = read_cache(path), {}
    # Where one of our kernels has won, it serves in place of the backend.
    for environment, shape in sorted(cache.scopes(Decision), key=lambda scope: scope[0].is_ours):
        served = served_next(cache, path, environment, shape, "default")
        for tokens in range(1, MAX_TOKENS + 1):
            if (d := served.at(tokens)) and not (environment.is_ours and d.stock_won):
                # The cache does not say where Marlin's stock changes.
                decisions |= (
                    {tokens: d} if d.stock.family != marlin.NAME or tokens == d.tokens else {}
                )
    text = "\n".join(filter(None, lines))
    print(text)
    return Start(notes, benchmark.summarize(notes), text, cache, decisions)


def quantized(folder: Path, quantization, **changes):
    """`MODEL` with this quantization."""
    config = json.loads((MODEL / "config.json").read_text()) | changes
    (folder / "model").mkdir()
    text = json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    (folder / "model/config.json").write_text(text)
    return folder / "model"
