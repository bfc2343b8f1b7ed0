"""The types that the cache stores and every other module passes around.

Field names are part of the cache format (docs/commands.md). A new field needs a default.
`at` is the Unix time at which a record was made; of two with one key, the later is kept.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from moe_autotune.quantization import scheme_of

Knob = int | bool | str

INTERPRETER_DEVICE = "Triton interpreter (CPU)"
INTERPRETER_NOTE = "timed on the Triton interpreter, which says nothing about a GPU"
UNTUNED = "untuned"
"""The kernel family of every backend that is only measured."""
DAY_S = 86_400
RETENTION_S = 28 * DAY_S
"""How long the cache keeps traffic."""
BANNED = "an operator banned it"
"""The `reason` by which the cache file, and the output of `show`, tell a ban from a rejection."""
OWN_KERNELS = "our kernels"
"""What the last switch begins with in an environment of our own kernels."""
DEFAULT_BACKEND = "auto"
"""The value of an engine's backend flag that leaves the choice to the engine."""


class Config(Mapping[str, Knob]):
    """The launch settings of one GEMM. It is immutable, so that it can be a key."""

    __slots__ = ("_hash", "_knobs")

    def __init__(self, knobs: Mapping[str, Knob]) -> None:
        self._knobs = dict(sorted(knobs.items()))
        self._hash = hash(tuple(self._knobs.items()))

    def __getitem__(self, name: str) -> Knob:
        return self._knobs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._knobs)

    # `Mapping` would derive these two, at five times the cost of checking a config.
    def __contains__(self, name: object) -> bool:
        return name in self._knobs

    def items(self) -> ItemsView[str, Knob]:
        return self._knobs.items()

    def __len__(self) -> int:
        return len(self._knobs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._knobs == other._knobs

    def __reduce__(self) -> tuple[type[Config], tuple[dict[str, Knob]]]:
        # The hash is not pickled, because a string's hash differs from one process to the next.
        return Config, (self._knobs,)

    def __repr__(self) -> str:
        return f"Config({self._knobs})"

    def to_dict(self) -> dict[str, Knob]:
        return self._knobs.copy()

    def replace(self, changes: Mapping[str, Knob]) -> Config:
        return Config({**self._knobs, **changes})


@dataclass(frozen=True)
class Candidate:
    """One way to run a layer: a config for the gate-and-up GEMM and one for the down GEMM."""

    family: str
    up: Config
    down: Config


@dataclass(frozen=True)
class Environment:
    """What a timing depends on besides the shape. A winner holds in its own environment only."""

    engine: str
    engine_version: str
    kernel_hash: str
    """A hash of the kernel's source, and then a `+` and a name for each of `switches`."""
    triton_version: str
    device: str

    @property
    def switches(self) -> list[str]:
        """The engine's options that change the kernel, where they are not at their defaults."""
        return self.kernel_hash.split("+")[1:]

    @property
    def is_ours(self) -> bool:
        """Whether this is the environment of our own kernels, in front of a backend."""
        return f"+{OWN_KERNELS}" in self.kernel_hash

    @property
    def beneath(self) -> Environment:
        """The backend's environment. It is this one, unless `is_ours`."""
        return replace(self, kernel_hash=self.kernel_hash.partition(f"+{OWN_KERNELS}")[0])

    @property
    def interpreted(self) -> bool:
        return self.device == INTERPRETER_DEVICE

    def differs_only_in_kernel(self, other: Environment) -> bool:
        """This holds for the environments of two backends on one server."""
        return replace(self, kernel_hash="") == replace(other, kernel_hash="")


@dataclass(frozen=True)
class LayerShape:
    """A layer's global sizes, its kind of weights, and how it is split over ranks."""

    num_experts: int
    topk: int
    hidden_size: int
    inter_size: int
    dtype: str
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    quantization: str = ""
    """It is empty for 16-bit weights, and otherwise the common schema's `moe_dtype`."""
    quant_block: int = 0
    """The number of weights along K that share a scale, or 0 if they all do."""
    tp_size: int = 1
    ep_size: int = 1
    quant_detail: str = ""
    """What else changes the kernel, such as scales per channel or zero points."""
    fused_shared: int = 0
    """The shared experts that run in the same kernel. `num_experts` and `topk` leave them out."""

    @property
    def local_experts(self) -> int:
        """The number of experts on the rank that holds the most."""
        return -(-self.num_experts // self.ep_size)

    @property
    def sharded_intermediate(self) -> int:
        return self.inter_size // self.tp_size

    @property
    def up_columns(self) -> int:
        return self.sharded_intermediate * (2 if self.gated else 1)

    @property
    def weight_bytes(self) -> float:
        return scheme_of(self.quantization).weight_bytes

    @property
    def expert_bytes(self) -> float:
        """The size of one expert's weights on one rank."""
        return (self.up_columns + self.sharded_intermediate) * self.hidden_size * self.weight_bytes

    def active_experts(self, tokens: float) -> float:
        """Returns how many local experts receive a token, on average, under uniform routing."""
        return float(self.local_experts * (1 - (1 - self.topk / self.num_experts) ** tokens))

    def rows_per_expert(self, tokens: float) -> float:
        """Returns how many tokens each of those experts receives, on average."""
        return tokens * self.topk / self.ep_size / self.active_experts(tokens)

    def __str__(self) -> str:
        shared = f" + {self.fused_shared} shared" if self.fused_shared else ""
        weights = f"{self.quantization or self.dtype} {self.quant_detail}".strip()
        return (
            f"{self.num_experts}{shared} experts, top-{self.topk}, hidden {self.hidden_size}, "
            f"intermediate {self.inter_size}, {weights}, "
            f"TP{self.tp_size} EP{self.ep_size}"
        )


@dataclass(frozen=True)
class Bucket:
    """A token count that is raced. Its result also serves the counts around it."""

    tokens: int
    real_tokens: int
    """How many of `tokens` are real. The rest are graph padding, which goes to no expert."""
    share: float = 1.0
    """The bucket's share of the MoE time, as far as it is known."""


@dataclass(frozen=True)
class Decision:
    """The result of racing at `tokens`. It holds from `low` to `high`, where stock is `stock`."""

    environment: Environment
    shape: LayerShape
    tokens: int
    real_tokens: int
    low: int
    high: int
    stock: Candidate
    winner: Candidate
    """It equals `stock` if nothing beat stock."""
    stock_ms: float
    winner_ms: float
    routing: str
    final: bool
    """It is False if the budget ended the search of this bucket early."""
    at: float
    active_experts: float = 0
    busiest_load: float = 0
    """This and `active_experts` are means over the routing of the race, or 0 if not known."""
    workload: str = "default"
    """The workload whose traffic it was raced on. Others use it until they have their own."""
    unsplit: Candidate | None = None
    """If the winner's two configs differ, the best that beat stock with one config for both."""
    spread: bool | None = None
    """It is True if the winner is only safe while the tokens are spread over the experts, and False
    if a faster candidate was left out because the workload's were not known to be."""

    @property
    def stock_won(self) -> bool:
        return self.winner == self.stock

    @property
    def gain(self) -> float:
        return self.stock_ms / self.winner_ms


@dataclass(frozen=True)
class Rejection:
    """A candidate that must not be tried again on this layer group, at any token count."""

    environment: Environment
    shape: LayerShape
    candidate: Candidate
    reason: str
    at: float


@dataclass(frozen=True)
class Ban:
    """An operator's order not to serve a candidate on this shape, in any environment."""

    environment: Environment
    """Where the candidate had won."""
    shape: LayerShape
    candidate: Candidate
    at: float
    has_own_key: bool = False
    """Earlier releases stored a ban in the place of the candidate's rejection."""


@dataclass(frozen=True)
class LiftedBan:
    """The end of every earlier ban of a candidate on this shape, in whichever cache it was made."""

    shape: LayerShape
    candidate: Candidate
    at: float


@dataclass(frozen=True)
class Measurement:
    """A layer's latency by the common schema's method."""

    environment: Environment
    shape: LayerShape
    tuned: bool
    """Whether the server applies winners. If so, it is True even at counts where stock won."""
    tokens: int
    distribution: str
    candidate: Candidate
    kernel_source: str
    latency_ms: float | None
    """None withdraws the latency of a candidate that is no longer served."""
    at: float


class StepCount(NamedTuple):
    """How many steps had one pair of a real and a padded token count."""

    real_tokens: int
    padded_tokens: int
    steps: int


@dataclass(frozen=True)
class Traffic:
    """The steps that one process counted in one day.

    Saving it again replaces the earlier record.
    """

    shape: LayerShape
    name: str
    """The workload."""
    writer: str
    day: int
    counts: tuple[StepCount, ...]
    at: float


@dataclass(frozen=True)
class Routing:
    """The steps of one band of token counts that a process sampled in one day."""

    shape: LayerShape
    name: str
    """The workload."""
    writer: str
    day: int
    band: int
    sums: tuple[int, ...]
    """Sums of steps, tokens, active experts, token-expert pairs, and loads at fixed places."""
    at: float


@dataclass(frozen=True)
class Table:
    """What a server installed: a line for each range of token counts."""

    environment: Environment
    shape: LayerShape
    digest: str
    text: str
    at: float


@dataclass(frozen=True)
class Start:
    """A server start that was free to race this layer group. Enough of them settle the group."""

    environment: Environment
    shape: LayerShape
    writer: str
    at: float


@dataclass(frozen=True)
class ModelName:
    """A model that has a layer of this shape."""

    shape: LayerShape
    name: str
    at: float


@dataclass(frozen=True)
class StockRange:
    """Stock over one range of token counts. The ranges of one start have the same `at`."""

    environment: Environment
    shape: LayerShape
    file_name: str
    """The name of the config file that the engine looks for."""
    low: int
    high: int
    stock: Candidate
    at: float


@dataclass(frozen=True)
class ImportedConfig:
    """An entry of an engine's config file, with what the file's name says of the shape."""

    device: str
    quantization: str
    local_experts: int
    sharded_intermediate: int
    tokens: int
    candidate: Candidate
    at: float


@dataclass(frozen=True)
class ImportedTraffic:
    """Traffic from another tool, for shapes with these sizes on a rank. A 0 fits any size."""

    name: str
    """The workload."""
    source: str
    """A digest of the counts and the sizes, so that importing them twice adds nothing."""
    counts: tuple[StepCount, ...]
    at: float
    num_experts: int = 0
    hidden_size: int = 0
    sharded_intermediate: int = 0
    topk: int = 0

    def fits(self, shape: LayerShape) -> bool:
        experts, shared = (shape.local_experts, shape.num_experts), shape.fused_shared
        return (
            self.num_experts in (0, *experts, *(count + shared for count in experts))
            and self.hidden_size in (0, shape.hidden_size)
            and self.sharded_intermediate in (0, shape.sharded_intermediate)
            and self.topk in (0, shape.topk, shape.topk + shared)
        )


@dataclass(frozen=True)
class BackendCurve:
    """A model's MoE layer on one backend. The curves of one backend race have the same `at`.

    `environment` and `shape` are those of the default backend in every curve of the race.
    """

    environment: Environment
    shape: LayerShape
    checkpoint: str
    """What tells a race from those of other models: the id of its shape, or an older digest."""
    libraries: str
    """The versions of the kernel libraries that the backends come from."""
    backend: str
    """The value of the engine's backend flag."""
    at: float
    problem: str = ""
    """Why the backend lost whatever its speed, such as a crash or a wrong output."""
    kernel: str = ""
    """What really ran, as the `kernel_source` column of latency rows names it."""
    implementation: str = ""
    """What the engine has made of the backend's name, in its own terms."""
    backend_shape: LayerShape | None = None
    """The shape on this backend, whose kind of weights may differ from the default's."""
    tokens: tuple[int, ...] = ()
    nanoseconds: tuple[int, ...] = ()
    """The layer's time from the router's logits, at each of `tokens`."""
    memory_mib: float = 0
    """The memory of all MoE layers' weights and workspace on a rank, at the largest batch."""
    device_mib: float = 0
    capability: int = 0
    """The GPU's compute capability, such as 90, or 0 if it has none."""
    memory_tokens: tuple[int, ...] = ()
    """Some batch sizes, up to the race's largest."""
    memory_kib: tuple[int, ...] = ()
    """What `memory_mib` would be if each of `memory_tokens` were the largest batch."""
    own_kernels: bool = False
    """Whether our kernels stood in front of the backend wherever they had beaten it."""
    requests: int = 0
    """As in `Deployment`, for the command that was raced."""


@dataclass(frozen=True)
class PendingCurve(BackendCurve):
    """A rival's curve from a race that is not over. No advice goes by it, but `tune` resumes."""


@dataclass(frozen=True)
class TunedTactic:
    """An entry of FlashInfer's tuner: the kernel that it chose for an op at some input sizes."""

    environment: Environment
    shape: LayerShape
    """This and `environment` are those of the model's first layer group."""
    libraries: str
    """FlashInfer's own description of the GPU and the libraries, as JSON."""
    op: str
    """FlashInfer's key for the entry."""
    tactic: str
    """FlashInfer's value for the entry, as JSON."""
    at: float


def group_name(environment: Environment, shape: LayerShape) -> str:
    """Returns what the log and the metrics call a layer group."""
    return f"{shape}, {OWN_KERNELS}" if environment.is_ours else str(shape)


Record = (Decision | Rejection | Measurement | Traffic | Routing | Table | Start | ModelName) | (
    StockRange | ImportedConfig | ImportedTraffic | BackendCurve | TunedTactic | Ban | LiftedBan
)


def after(now: float, earlier: Iterable[float]) -> float:
    """Returns the `at` for a record that must replace others, whose hosts' clocks may be ahead."""
    return max([now, *(at + 0.001 for at in earlier)])


class LatencyRow(NamedTuple):
    """One row of the common schema, in its column order."""

    framework: str
    version: str
    device: str
    op_name: str
    kernel_source: str
    moe_dtype: str
    num_tokens: int
    hidden_size: int
    inter_size: int
    topk: int
    num_experts: int
    moe_tp_size: int
    moe_ep_size: int
    distribution: str
    latency: float
    """The latency in milliseconds."""
