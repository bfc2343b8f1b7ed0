"""A layer's experts as a backend holds them, described so that our kernels can read them."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from moe_autotune.errors import UnsupportedError

LANE = 8
"""The number of neighbouring weights that one thread reads at once."""
_ALIGNMENT_BYTES = 16
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_EIGHT_BITS = (torch.float8_e4m3fn, torch.int8)


class Activation(NamedTuple):
    """What lies between the GEMMs: `function(gate) * (up + beta)`, or without `up` if ungated.

    The kernels take these fields in this order.
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu2"] = "silu"
    limit: float | None = None
    """If there is one, the gate is capped at it, and `up` is kept within it on both sides."""
    clamp: Literal["before", "after", "soft"] = "before"
    """Whether the gate is capped before the function, after it, or before it and by a tanh."""
    alpha: float = 1.0
    """The factor on the gate inside SiLU's sigmoid."""
    beta: float = 0.0

    def __str__(self) -> str:
        parts = {
            f"limit {self.limit} {self.clamp}": self.limit is not None,
            f"alpha {self.alpha}": self.alpha != 1,
            f"beta {self.beta}": self.beta != 0,
        }
        return " ".join([self.function, *(part for part, holds in parts.items() if holds)])


class Layout(NamedTuple):
    """The order of the up GEMM's rows. Runs of gate rows and of up rows take turns."""

    run: int | None = None
    """The rows in a run. None stands for two plain halves."""
    up_first: bool = False

    def __str__(self) -> str:
        order = "up first" if self.up_first else "gate first"
        return f"runs of {self.run} with {order}" if self.run else f"halves with {order}"


class Matrices(NamedTuple):
    """One GEMM's weights, as `[local experts, rows, depth]`."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    """The multipliers of 8-bit values, as `[local experts, blocks of rows, blocks of depth]`."""
    block: tuple[int, int] = (1, 1)
    """The rows and the depth that one scale covers."""
    bias: torch.Tensor | None = None

    @classmethod
    def of(
        cls,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        block: tuple[int, ...] | list[int] | None,
        bias: torch.Tensor | None = None,
    ) -> "Matrices":
        """Without a `block`, each row or each expert has a scale. Nothing is copied."""
        if values.dim() != 3:
            raise UnsupportedError("the weights are not one matrix for each expert")
        if scales is None:
            return cls(values, bias=bias)
        experts, rows, depth = values.shape
        if block:
            return cls(values, scales, (block[0] or 1, block[1]), bias)
        if scales.shape in ((experts, rows), (experts, rows, 1)):
            return cls(values, scales.view(experts, rows, 1), (1, depth), bias)
        if scales.numel() == experts:
            return cls(values, scales.view(experts, 1, 1), (rows, depth), bias)
        raise UnsupportedError(f"scales of the shape {list(scales.shape)} are not supported")

    @property
    def form(self) -> Hashable:
        tensors = self.values, self.scales, self.bias
        return self.block, _is_aligned(self.values), *map(_form_of, tensors)


class Experts(NamedTuple):
    """One rank's experts of a layer, and what a call is to compute with them."""

    up: Matrices
    down: Matrices
    activation: Activation = Activation()
    layout: Layout = Layout()
    expert_map: torch.Tensor | None = None
    """For each id its local expert, or -1 if another rank has that."""
    first_id: int = 0
    """Without a map, the id of the first local expert."""
    weighs_input: bool = False
    """Whether a router's weight multiplies the up GEMM's output, and not the down GEMM's."""
    output_factor: float = 1.0
    backend_clips: bool = False
    """Whether the backend rounds activations by fixed scales, and so clips large ones."""

    @property
    def hidden_size(self) -> int:
        return self.down.values.size(1)

    @property
    def intermediate_size(self) -> int:
        return self.down.values.size(2)

    @property
    def is_gated(self) -> bool:
        return self.up.values.size(1) == 2 * self.intermediate_size

    @property
    def run(self) -> int:
        return self.layout.run or self.intermediate_size

    @property
    def known_ids(self) -> int:
        """The number of ids from `first_id` on that may name a local expert."""
        return (self.up.values if self.expert_map is None else self.expert_map).size(0)

    def form(self, hidden: torch.Tensor) -> Hashable:
        """Returns all but the token count that decides which compiled kernel a call runs."""
        given = hidden.dtype, hidden.shape[1:], hidden.is_contiguous(), _is_aligned(hidden)
        tensors = self.up.form, self.down.form, _form_of(self.expert_map)
        options = self.activation, self.layout, self.first_id, self.weighs_input, self.output_factor
        return given, tensors, options

    def verify(self, hidden: torch.Tensor) -> None:
        """Raises UnsupportedError unless our kernels can run these experts on such an input."""
        if hidden.dtype not in _SIXTEEN_BITS:
            raise UnsupportedError(f"the activations are {hidden.dtype}, and not of 16 bits")
        for matrices in (self.up, self.down):
            _verify(matrices, hidden)
        (experts, rows, depth), width = self.up.values.shape, self.intermediate_size
        sizes_fit = (experts, depth) == self.down.values.shape[:2] and rows in (width, 2 * width)
        if not sizes_fit or hidden.shape[1:] != (depth,):
            raise UnsupportedError("the weights are padded or packed in a way that is not known")
        if self.is_gated and width % self.run:
            raise UnsupportedError(f"the intermediate size is not in whole runs of {self.run}")
        # Backends disagree on which scale such a block's rows take.
        if self.is_gated and self.up.block[0] < rows and width % self.up.block[0]:
            raise UnsupportedError("a block of scales spans both the gate's rows and the up rows")
        if self.is_gated and self.up.block[0] > rows:
            raise UnsupportedError("a block of scales is taller than an expert's weights")
        # The engines disagree on whether the router's weight multiplies such a bias.
        if self.weighs_input and (self.up.bias is not None or self.down.bias is not None):
            raise UnsupportedError("the layer has biases, and weighs its input")


def _verify(matrices: Matrices, hidden: torch.Tensor) -> None:
    values, scales, (block_rows, block_depth), bias = matrices
    experts, rows, depth = values.shape
    if values.dtype not in ((hidden.dtype,) if scales is None else _EIGHT_BITS):
        raise UnsupportedError(f"weights that are held as {values.dtype} are not supported")
    if any(each is not None and each.device != hidden.device for each in (values, scales, bias)):
        raise UnsupportedError("the weights are not all on this device")
    if depth % LANE or not (values.is_contiguous() and _is_aligned(values)):
        raise UnsupportedError(f"the weights' rows are not contiguous multiples of {LANE} values")
    if bias is not None and not (bias.shape == (experts, rows) and bias.is_contiguous()):
        raise UnsupportedError("the biases are not one for each row of the weights")
    if scales is not None:
        blocks = experts, -(-rows // block_rows), -(-depth // block_depth)
        is_number = scales.dtype in (torch.float32, *_SIXTEEN_BITS)
        if scales.shape != blocks or block_depth % LANE or not is_number:
            raise UnsupportedError("the scales are padded or packed in a way that is not known")


def _form_of(tensor: torch.Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT_BYTES == 0
