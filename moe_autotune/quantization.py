"""What each kind of weights means for a kernel's tiles and for the output check."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """The element sizes of one kind of weights, and the tolerance of its output check."""

    weight_bytes: float
    activation_bytes: int
    epsilons: float = 2
    """How far a row of output may be from stock's, in machine epsilons of the output's type."""
    relative: float = 0
    """The same tolerance as a plain ratio. The larger of the two applies."""

    @property
    def weights_only(self) -> bool:
        return self.weight_bytes < self.activation_bytes


# Activations are quantized again between the GEMMs. A difference d there moves a share d/q of them
# by a whole quantization step q, so the error grows to sqrt(d q). That is 2% for bfloat16's d and
# fp8's q.
_FP8, _INT8 = Scheme(1, 1, relative=0.04), Scheme(1, 1, relative=0.03)
# fp4's q is four times fp8's, which doubles that error.
_FP4 = Scheme(1, 1, relative=0.08)
# Marlin may add up its partial sums in 16 bits.
_BYTES, _NIBBLES = Scheme(1, 2, epsilons=4), Scheme(0.5, 2, epsilons=4)

_SCHEMES = {
    "": Scheme(2, 2),
    "fp8": _FP8,
    "fp8_block": _FP8,
    "int8": _INT8,
    "int8_block": _INT8,
    "fp8_wo": _BYTES,
    "int8_wo": _BYTES,
    "int4_wo": _NIBBLES,
    "w4a16_mxfp4": _NIBBLES,
    "w4a16_nvfp4": _NIBBLES,
}
"""The kinds of weights that can be tuned, by `LayerShape.quantization`."""


def is_tunable(quantization: str) -> bool:
    return quantization in _SCHEMES


def scheme_of(quantization: str) -> Scheme:
    """Returns the scheme, or a guess for weights that are only counted and measured."""
    return _SCHEMES.get(quantization) or (_FP4 if quantization.endswith("fp4") else _FP8)


def w8a8(number_type: str, block: int) -> str:
    """Returns the name of a quantization in which weights and activations have 8 bits."""
    return f"{number_type}_block" if block else number_type
