"""The internal names that the tests of compatibility need in order to stand in for an engine.

They are gathered here so that a change of layout edits this file, and leaves those tests alone.
"""

from moe_autotune import log, records, settings
from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.store.cache import Cache
from moe_autotune.tuner import Tuner
from tests.core import release
from tests.core.simulated import Simulated

LOGGER = log.logger


def _environment(device):
    return records.Environment("vllm", "0.35.0", "0123456789abcdef", "3.8.0", device)


class MarlinLayer(Simulated):
    """The layer on which the released commit made whole starts."""

    environment = _environment("Triton interpreter (CPU)")
    shape = records.LayerShape(16, 2, 16, 16, "float16", quantization="int4_wo")

    def stock(self, tokens):
        return marlin.of_size(64)


class TritonLayer(Simulated):
    """The layer for which the released commit was given made-up decisions from a GPU."""

    environment = _environment(release.H100)
    shape, local_expert_ids = records.LayerShape(8, 2, 4096, 14336, "bfloat16"), range(8)
    family = TritonFamily(shape, H100)

    def stock(self, tokens):
        config = records.Config(release.knobs(m=16 if tokens <= 40 else 64))
        return records.Candidate("triton", config, config)


def start(layer):
    """Start as a worker does, with the settings of the environment."""
    tuner = Tuner(settings.load_settings(listed=True))
    tuner.before_capture(layer.as_model())
    return tuner


def report_metrics(tuner, steps, now):
    counter = tuner.after_capture(Simulated().as_model())
    tuner.stop_counting()  # The test ticks by itself, in place of the background thread.
    for tokens in steps:
        counter.count(tokens, tokens)
    counter.every_tick(now)
    tuner.stop_counting()


def watch_settings(monkeypatch):
    """Collect the settings that a plugin arrives at, and keep it from hooking the engine."""
    load, seen = settings.load_settings, []
    for name in ("moe_autotune_vllm.plugin", "moe_autotune.settings"):
        monkeypatch.setattr(f"{name}.load_settings", lambda *a, **k: seen.append(load(*a, **k)))
    return seen


def stand_in_for_sglang(monkeypatch, server_args):
    from moe_autotune_sglang import symbols

    monkeypatch.setitem(vars(symbols), "ServerArgs", server_args)


def rewritten(data):
    """Decode every record of a cache, and encode it anew."""
    cache = Cache.from_bytes(data)
    return Cache(each for kind in records.Record.__args__ for each in cache.read(kind)).to_bytes()
