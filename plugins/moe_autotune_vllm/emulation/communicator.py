"""The two collectives that data parallelism needs and vLLM's CPU communicator lacks."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class EmulatedCommunicator(CpuCommunicator):  # type: ignore[misc]
    """vLLM's CPU communicator, with gathering and scattering of unequal parts."""

    def all_gatherv(self, parts: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(parts, list):
            return [self.all_gatherv(part, dim) for part in parts]
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, parts, group=self.device_group)
        return torch.cat(gathered, dim)

    def reduce_scatterv(
        self, whole: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = self.all_reduce(whole.clone())
        own: torch.Tensor = total.split(sizes or total.size(dim) // self.world_size, dim)[
            self.rank_in_group
        ]
        return own
