"""Random experts in any layout, beside what they compute, worked out from the plain weights."""

import dataclasses

import torch
from torch.nn import functional

from moe_autotune.emulation.ops import align_to_blocks
from moe_autotune.kernels.experts import Activation, Experts, Layout, Matrices

ACTIVATIONS = {
    Activation(): lambda g, u: functional.silu(g) * u,
    Activation("gelu"): lambda g, u: functional.gelu(g) * u,
    Activation("gelu_tanh"): lambda g, u: functional.gelu(g, approximate="tanh") * u,
    Activation("silu", 0.5): lambda g, u: functional.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5),
    Activation("silu", 0.5, "after"): (
        lambda g, u: functional.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)
    ),
    Activation("silu", 1.0, alpha=1.702, beta=1.0): (
        lambda g, u: g.clamp(max=1) * torch.sigmoid(1.702 * g.clamp(max=1)) * (u.clamp(-1, 1) + 1)
    ),
}
UNGATED = {
    Activation("relu2"): lambda g, _: g.relu() ** 2,
    Activation("relu2", 1.5, "soft"): lambda g, _: (1.5 * torch.tanh(g / 1.5)).relu() ** 2,
    Activation("gelu"): lambda g, _: functional.gelu(g),
}


@dataclasses.dataclass
class MadeUp:
    """`scales` is None, "row", "tensor" or a block. `placing` says which ids are this rank's."""

    hidden: int
    inner: int
    local: int = 3
    topk: int = 2
    dtype: torch.dtype = torch.float16
    eight_bits: torch.dtype = torch.float8_e4m3fn
    scales: object = None
    layout: Layout = Layout()  # noqa: RUF009
    activation: Activation = Activation()  # noqa: RUF009
    gated: bool = True
    bias: bool = False
    placing: str = "all"
    weighs_input: bool = False
    factor: float = 1.0
    seed: int = 0

    def __post_init__(self):
        self._random = torch.Generator().manual_seed(self.seed)
        up, self._up = self._matrices((1 + self.gated) * self.inner, self.hidden)
        down, self._down = self._matrices(self.hidden, self.inner)
        self.ids = self.local if self.placing == "all" else 2 * self.local + 1
        self._mine = list(range(self.local))
        expert_map, first = None, 0
        if self.placing == "map":
            self._mine = torch.randperm(self.ids, generator=self._random)[: self.local].tolist()
            expert_map = torch.full((self.ids,), -1, dtype=torch.int32)
            expert_map[self._mine] = torch.arange(self.local, dtype=torch.int32)
        elif self.placing == "range":
            first, self._mine = 2, list(range(2, 2 + self.local))
        options = self.activation, self.layout, expert_map, first, self.weighs_input, self.factor
        self.experts = Experts(up, down, *options)

    def inputs(self, tokens, padding=0, crowded=False):
        """Padding rows hold NaN and go to no expert. If `crowded`, one expert gets every token."""
        hidden = self._normal(tokens, self.hidden).to(self.dtype)
        scores = torch.rand(tokens, self.ids, generator=self._random)
        scores[: tokens if crowded else 1, self._mine[0]] = 2
        ids = scores.topk(self.topk).indices.int()
        hidden[tokens - padding :], ids[tokens - padding :] = torch.nan, -1
        return hidden, 0.2 + torch.rand(ids.shape, generator=self._random), ids

    def expected(self, hidden, weights, ids):
        """Every expert takes every token, and most get a weight of zero."""
        hidden, output = hidden.float().nan_to_num(), torch.zeros(hidden.shape)
        function = (ACTIVATIONS if self.gated else UNGATED)[self.activation]
        for expert, its_id in enumerate(self._mine):
            weight = (weights * (ids == its_id)).sum(1, keepdim=True)
            rows = self._linear(hidden, self._up, self.experts.up, expert)
            between = function(*self._split(rows * weight if self.weighs_input else rows))
            result = self._linear(between, self._down, self.experts.down, expert)
            output += result * (weight != 0 if self.weighs_input else weight)
        return output * self.factor

    def _split(self, rows):
        if not self.gated:
            return rows, None
        run = self.layout.run or self.inner
        is_up = torch.arange(2 * self.inner) // run % 2 != self.layout.up_first
        return rows[:, ~is_up], rows[:, is_up]

    def _linear(self, inputs, plain, matrices, expert):
        bias = 0 if matrices.bias is None else matrices.bias[expert]
        return inputs @ plain[expert].T + bias

    def _matrices(self, rows, depth):
        values, scales, block = self._normal(self.local, rows, depth), None, None
        bias = self._normal(self.local, rows) / 2 if self.bias else None
        if self.scales is None:
            values = (values * depth**-0.5).to(self.dtype)
            return Matrices.of(values, None, None, bias), values.float()
        spread = 30 if self.eight_bits == torch.int8 else 1
        values = (values * spread).clamp(-127, 127).to(self.eight_bits)
        covers = {"row": (1, depth), "tensor": (rows, depth)}.get(self.scales, self.scales)
        size = self.local, -(-rows // covers[0]), -(-depth // covers[1])
        scales = (0.5 + torch.rand(size, generator=self._random)) * depth**-0.5 / spread
        each = scales.repeat_interleave(covers[0], 1).repeat_interleave(covers[1], 2)
        if isinstance(self.scales, str):
            scales = scales.squeeze((1, 2))
        else:
            block = self.scales
        return Matrices.of(values, scales, block, bias), values.float() * each[:, :rows, :depth]

    def _normal(self, *size):
        return torch.randn(size, generator=self._random)


def align(ids, block, experts, keeps_others=False):
    """If it `keeps_others`, pairs of no local expert get blocks of expert -1, as in SGLang."""
    local, count = ids.flatten().long(), experts.up.values.size(0)
    if experts.expert_map is not None:
        local = torch.where(local < 0, -1, experts.expert_map[local].long())
    size = ids.numel() + (count + 1) * block
    order, owners, total = (torch.empty(n, dtype=torch.int32) for n in (size, size // block, 1))
    align_to_blocks(local + keeps_others, count + 1, block, order, owners, total)
    return order, owners - int(keeps_others), total
