"""What each kind of weights means for a kernel's tiles and for the output check."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    """How far a row of output may be from the expected row."""

    norm: float
    """The norm of the error, over the norm of the row."""
    element: float
    """The largest element of the error, over the largest element of the row."""


class Scheme(NamedTuple):
    """The element sizes of one kind of weights, and the tolerance of its output check."""

    weight_bytes: float
    activation_bytes: int
    epsilons: float = 2
    """How far a row of output may be from stock's, in machine epsilons of the output's type."""
    relative: float = 0
    """The same tolerance as a plain ratio. The larger of the two applies."""
    element_factor: float = 2
    """How many times that tolerance one element may be off, relative to its row's largest."""
    between_backends: float = 0
    """The tolerance for a row between two backends, if twice that between configs is too little."""

    def tolerance(self, epsilon: float, *, two_backends: bool = False) -> Tolerance:
        """`epsilon` is the machine epsilon of the output's type."""
        norm = max(self.epsilons * epsilon, self.relative)
        if two_backends:
            # Backends also round at different steps.
            return Tolerance(max(2 * norm, self.between_backends), 4 * norm)
        return Tolerance(norm, self.element_factor * norm)

    @property
    def weights_only(self) -> bool:
        return self.weight_bytes < self.activation_bytes


# Activations are quantized again between the GEMMs. A difference d there moves a share d/q of them
# by a whole quantization step q, so the error grows to sqrt(d q). That is 2% for bfloat16's d and
# fp8's q. A trained layer has a few large activations, and one step of those can move a single
# element much further. Two fp8 backends that round their scales differently share no rounding at
# all, and differ by 6% in an average row.
_FP8 = Scheme(1, 1, relative=0.04, element_factor=3, between_backends=0.12)
_INT8 = Scheme(1, 1, relative=0.03)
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
