"""The floor of the head: its matrix products, and nothing else."""

import torch
from torch import Tensor

from benchmarks.harness.machine import ON_GPU, seconds_of

_TILE_WIDTHS = (8192, 32768, 1 << 18) if ON_GPU else (512, 2048, 8192)


class BareProducts:
    """Logits for the live rows, and both gradients for the rows that have one, into memory that is already mapped.

    The vocabulary goes in tiles of whichever width is fastest on this machine.
    """

    def __init__(self, live_rows: Tensor, n_with_gradient: int, weight: Tensor) -> None:
        self._live, self._rows, self._weight = live_rows, live_rows[:n_with_gradient], weight
        self._of_rows, self._of_weight = torch.zeros_like(self._rows), torch.zeros_like(weight)
        widths = {min(width, len(weight)) for width in _TILE_WIDTHS}
        self._logits = weight.new_zeros(len(live_rows) * max(widths))
        self._width = min(widths, key=self._seconds_a_column)

    def __call__(self, *, recompute: bool) -> None:
        self._multiply(len(self._weight), self._width, recompute)

    def _seconds_a_column(self, width: int) -> float:
        return min(seconds_of(lambda: self._multiply(width, width, False)) for _ in range(3)) / width

    def _multiply(self, n_columns: int, width: int, recompute: bool) -> None:
        tiles = (matrix[:n_columns].split(width) for matrix in (self._weight, self._of_weight))
        for tile, of_tile in zip(*tiles, strict=True):
            logits = self._logits[: len(self._live) * len(tile)].view(-1, len(tile))
            torch.mm(self._live, tile.T, out=logits)
            gradient = logits[: len(self._rows)]
            if recompute:
                torch.mm(self._rows, tile.T, out=gradient)
            torch.mm(gradient, tile, out=self._of_rows)
            torch.mm(gradient.T, self._rows, out=of_tile)
