"""One rank of a deployment, with no other ranks and no checkpoint.

The engine builds the model itself, so that its layers have every detail that a server's have:
fused shared experts, padding, the layers left out of quantization, the backend.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError

_LARGE = 1 << 16
"""The number of elements from which a weight's memory is given back."""


WholeLayer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""A function from hidden states and the router's logits to the local experts' output."""


class Contestant(NamedTuple):
    """What a backend race needs to know about a model that an engine has built on one backend."""

    implementation: str
    """It is as in `BackendCurve`."""
    layer_count: int
    """The number of the model's MoE layers, of which only a few have weights here."""
    modules: Sequence[torch.nn.Module]
    layers: Sequence[WholeLayer]
    """This and `modules` are the layers that have weights, each behind the model's own router."""
    rivals: Callable[[], Sequence[str]]
    """A function that names the other backends to try. Nothing may be run after calling it."""
    why_unfit: str = ""
    """Why no rival may be chosen for this model, however it does in its trial."""


class Built(NamedTuple):
    """The layer groups of a model that an engine has built, and how its server would run them."""

    groups: list[LayerGroup]
    capture_sizes: Sequence[int]
    inference_mode: bool
    contestant: Callable[[], Contestant]


@contextlib.contextmanager
def as_first_rank(ranks: int, coordinator: type[Any]) -> Iterator[None]:
    """Process groups made in this block have their true sizes, and communicate nothing.

    `coordinator` is the engine's class for process groups. Each of its `use_*` arguments opens a
    channel, so all are turned off.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise UnsupportedError("building a model needs a process of its own, with no engine in it")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    new_group, construct = dist.new_group, coordinator.__init__
    signature = inspect.signature(construct)
    channels = {name: False for name in signature.parameters if name.startswith("use_")}

    def silent_group(ranks: Sequence[int] | None = None, *args: Any, **options: Any) -> Any:
        return new_group(ranks, backend="fake")

    @functools.wraps(construct)
    def without_channels(*args: Any, **kwargs: Any) -> None:
        construct(**signature.bind(*args, **kwargs).arguments | channels)

    with (
        mock.patch.object(dist, "new_group", silent_group),
        mock.patch.object(coordinator, "__init__", without_channels),
    ):
        yield


@contextlib.contextmanager
def without_weights(moe_class: type, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Modules made in this block give back the memory of each large weight as they register it."""

    def hollow(module: torch.nn.Module, name: str, weight: Any) -> Any:
        if weight is None or weight.is_meta or weight.numel() < _LARGE:
            return None
        if not isinstance(module, moe_class):
            return torch.nn.Parameter(weight.data.to("meta"), requires_grad=False)
        # The parameter stays the same object, because the engine notes on it how to process it.
        weight.data = weight.data.new_empty(()).expand(weight.shape)
        return None

    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(hollow), device:
            yield
    finally:
        torch.set_default_dtype(usual)
