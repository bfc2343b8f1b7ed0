"""Stands in for the GPU under the real compiler: computes what a launch of the kernel would."""

import zlib

import torch


class Launcher:
    def __init__(self, kernel):
        self._names = kernel.arg_names
        self.launches = []

    def time_ms(self, work):
        """A tile always takes the same time: a CPU is never as steady as a race asks of a GPU."""
        first = len(self.launches)
        work()
        return sum(1 + zlib.crc32(repr(tile).encode()) % 8 for tile in self.launches[first:])

    def __call__(self, *call):
        a = dict(zip(self._names, call[-len(self._names) :], strict=True))
        self.launches.append((a["BLOCK_SIZE_M"], a["BLOCK_SIZE_N"], a["BLOCK_SIZE_K"]))
        pairs, experts = a["sorted_token_ids_ptr"], a["expert_ids_ptr"].long()
        if pairs is None:
            pairs = torch.arange(a["num_valid_tokens"])
        else:
            experts = experts.repeat_interleave(a["BLOCK_SIZE_M"])[: len(pairs)]
        output = a["c_ptr"].view(-1, a["N"])
        for expert in experts[experts >= 0].unique():
            rows = pairs[(experts == expert) & (pairs < a["num_valid_tokens"])].long()
            product = a["a_ptr"][rows // a["top_k"]].float() @ a["b_ptr"][expert].float().T
            if a["MUL_ROUTED_WEIGHT"]:
                product *= a["topk_weights_ptr"].flatten()[rows, None]
            output[rows] = product.to(output.dtype)
