"""Faults that a kernel could have, made in the output of an `Fp8Layer`."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from fp8_layer import Arithmetic, Batch, Expert, Fp8Layer, Matrix


class Tile(NamedTuple):
    """The size of the part of a GEMM's output that one program of the kernel writes."""

    gemm: str
    """It is `up` or `down`."""
    rows: int
    columns: int


SMALL_TILE = Tile("down", 16, 32)


class Call:
    """One correct call of a layer. Each method returns its output with one kind of fault."""

    def __init__(self, layer: Fp8Layer, batch: Batch, arithmetic: Arithmetic, seed: int) -> None:
        self._layer, self._batch, self._arithmetic = layer, batch, arithmetic
        self._rng = random.Random(seed)
        self._parts = layer.parts(batch, arithmetic)
        self.output = self._parts.sum(1)

    def one_tile_skipped(self, tile: Tile) -> torch.Tensor:
        """Each tile that the kernel launches is equally likely to be the one."""
        launched = [rows for expert in self._active() for rows in self._row_tiles(expert, tile)]
        return self._without_tiles([self._rng.choice(launched)], tile)

    def a_tile_skipped_for_every_expert(self) -> torch.Tensor:
        last = [self._row_tiles(expert, SMALL_TILE)[-1] for expert in self._active()]
        return self._without_tiles(last, SMALL_TILE)

    def a_wrong_expert(self) -> torch.Tensor:
        """One expert's tokens get the weights of its neighbour."""
        number, parts = self._rng.choice(self._active()), self._parts.clone()
        self._run_again(
            parts, (self._batch.ids == number).nonzero(), self._layer.experts[number - 1]
        )
        return parts.sum(1)

    def scales_shifted_by_one_block(self) -> torch.Tensor:
        """The down GEMM reads its neighbour's scale for each block, or else for each channel."""
        experts = []
        for up, (values, scales) in self._layer.experts:
            shifted = scales.roll(1, dims=int(scales.size(1) > 1))
            experts.append(Expert(up, Matrix(values, shifted)))
        return self._layer.parts(self._batch, self._arithmetic, experts).sum(1)

    def one_zeroed_row(self) -> torch.Tensor:
        output = self.output.clone()
        output[self._rng.randrange(len(output))] = 0
        return output

    def _active(self) -> list[int]:
        return sorted(set(self._batch.ids.flatten().tolist()))

    def _row_tiles(self, expert: int, tile: Tile) -> list[torch.Tensor]:
        """Returns the places in the batch's ids that each of the expert's tiles covers."""
        return list(torch.split((self._batch.ids == expert).nonzero(), tile.rows))

    def _without_tiles(self, row_tiles: list[torch.Tensor], tile: Tile) -> torch.Tensor:
        """A tile that is skipped leaves zeros, and so do weights whose scales are zero."""
        parts = self._parts.clone()
        for places in row_tiles:
            expert = self._layer.experts[self._batch.ids[tuple(places[0])]]
            values, scales = getattr(expert, tile.gemm)
            first, scales = self._rng.randrange(0, len(scales), tile.columns), scales.clone()
            scales[first : first + tile.columns] = 0
            self._run_again(parts, places, expert._replace(**{tile.gemm: Matrix(values, scales)}))
        return parts.sum(1)

    def _run_again(self, parts: torch.Tensor, places: torch.Tensor, expert: Expert) -> None:
        rows, slots = places.T
        weights = self._batch.weights[rows, slots, None]
        alone = Batch(self._batch.hidden[rows], torch.zeros_like(weights).long(), weights)
        parts[rows, slots] = self._layer.parts(alone, self._arithmetic, [expert])[:, 0]


FAULTS: list[Callable[[Call], torch.Tensor]] = [
    Call.a_tile_skipped_for_every_expert,
    Call.a_wrong_expert,
    Call.scales_shifted_by_one_block,
    Call.one_zeroed_row,
]
"""The faults that the output check must always catch."""
