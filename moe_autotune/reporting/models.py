"""Names for layers. A latency table names no model, so well-known ones are told by their sizes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from moe_autotune.records import LatencyRow, LayerShape, ModelName

Sizes = tuple[int, int, int, int]
"""The number of experts, top-k, the hidden size and the intermediate size."""


class KnownModel(NamedTuple):
    """A published model, with what its roofline needs and a latency row does not say."""

    name: str
    gated: bool = True


KNOWN_MODELS: dict[Sizes, KnownModel] = {
    (8, 2, 4096, 14336): KnownModel("Mixtral-8x7B"),
    (8, 2, 6144, 16384): KnownModel("Mixtral-8x22B"),
    (16, 1, 5120, 8192): KnownModel("Llama-4-Scout"),
    (128, 1, 5120, 8192): KnownModel("Llama-4-Maverick"),
    (32, 4, 2880, 2880): KnownModel("gpt-oss-20b"),
    (128, 4, 2880, 2880): KnownModel("gpt-oss-120b"),
    (60, 4, 2048, 1408): KnownModel("Qwen1.5-MoE-A2.7B"),
    (128, 8, 2048, 768): KnownModel("Qwen3-30B-A3B"),
    (128, 8, 4096, 1536): KnownModel("Qwen3-235B-A22B"),
    (160, 8, 6144, 2560): KnownModel("Qwen3-Coder-480B-A35B"),
    (256, 8, 2048, 512): KnownModel("Qwen3.5-35B-A3B"),
    (256, 8, 3072, 1024): KnownModel("Qwen3.5-122B-A10B"),
    (512, 10, 4096, 1024): KnownModel("Qwen3.5-397B-A17B"),
    (256, 8, 7168, 2048): KnownModel("DeepSeek-V3 / DeepSeek-R1"),
    (256, 6, 4096, 2048): KnownModel("DeepSeek-V4-Flash"),
    (384, 6, 7168, 3072): KnownModel("DeepSeek-V4-Pro"),
    (384, 8, 7168, 2048): KnownModel("Kimi-K2"),
    (896, 16, 3584, 3072): KnownModel("Kimi-K3"),
    (256, 8, 6144, 2048): KnownModel("GLM-5"),
    (256, 8, 3072, 1536): KnownModel("MiniMax-M2"),
    (128, 4, 6144, 3072): KnownModel("MiniMax-M3"),
    (256, 8, 4096, 2048): KnownModel("MiMo-V2-Flash"),
    (128, 8, 2816, 704): KnownModel("Gemma-4-26B-A4B"),
    (288, 8, 4096, 1280): KnownModel("Step-3.7-Flash"),
    (128, 6, 2688, 1856): KnownModel("Nemotron-3-Nano", gated=False),
    (512, 22, 1024, 2688): KnownModel("Nemotron-3-Super", gated=False),
    (512, 22, 2048, 5120): KnownModel("Nemotron-3-Ultra", gated=False),
    # Some of NVIDIA's tables give these experts the model's hidden size, which is not their own.
    (512, 22, 4096, 2688): KnownModel("Nemotron-3-Super, widened", gated=False),
    (512, 22, 8192, 5120): KnownModel("Nemotron-3-Ultra, widened", gated=False),
}
"""The sizes are those of the models' published configs."""


def sizes_text(sizes: Sizes) -> str:
    return "{} experts, top-{}, hidden {}, intermediate {}".format(*sizes)


def sizes_of(layer: LayerShape | LatencyRow) -> Sizes:
    return layer.num_experts, layer.topk, layer.hidden_size, layer.inter_size


class ModelNames:
    """What to call the model that has a layer: its name in the caches, or a well-known one."""

    def __init__(self, records: Iterable[ModelName]) -> None:
        self._by_shape: dict[LayerShape, set[str]] = defaultdict(set)
        self._by_sizes: dict[Sizes, set[str]] = defaultdict(set)
        for record in records:
            self._by_shape[record.shape].add(record.name)
            self._by_sizes[sizes_of(record.shape)].add(record.name)

    def of_shape(self, shape: LayerShape) -> str:
        """Names a cache's layer. A model that is not on record is only likened to a known one."""
        return ", ".join(self.on_record(shape)) or self.stand_in(shape)

    def on_record(self, shape: LayerShape) -> list[str]:
        """Returns the names under which servers loaded the models that have this layer."""
        return sorted(self._by_shape.get(shape, ()))

    @staticmethod
    def stand_in(shape: LayerShape) -> str:
        """Returns what the layer's model is called until it has a name on record."""
        known = KNOWN_MODELS.get(sizes_of(shape))
        return f"Shaped like {known.name}" if known else sizes_text(sizes_of(shape))

    def of_sizes(self, sizes: Sizes) -> str:
        """Returns every name for these sizes, or "" if they have none."""
        names = sorted(self._by_sizes.get(sizes, ()))
        known = KNOWN_MODELS.get(sizes)
        if known and not any(known.name.casefold() in name.casefold() for name in names):
            names.insert(0, known.name)
        return ", ".join(names)
