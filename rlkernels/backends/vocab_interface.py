"""What a backend receives and returns for the vocabulary ops."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

IGNORED_ID = -100
REST_FLOOR = 1e-12  # of the bucket that holds the tokens outside the top K
METRICS = ("kl", "reverse_kl", "jsd", "tv")


class Transform(NamedTuple):
    """Scale, softcap and temperature as two numbers, for a softmax of inv_temperature·y.

    y is the logit x itself, or tanh(inv_softcap·x). Either number may be a 0-d float64 tensor on the logits' device.
    `inv_temperature` may also be `[N]` and contiguous, one for each row.
    """

    inv_temperature: float | Tensor  # logit_scale / temperature, or softcap / temperature
    inv_softcap: float | Tensor | None  # logit_scale / softcap

    def of_rows(self, rows: Tensor | slice) -> "Transform":
        if isinstance(self.inv_temperature, Tensor) and self.inv_temperature.dim():
            return self._replace(inv_temperature=self.inv_temperature[rows])
        return self


class Tile(NamedTuple):
    """Some columns of N rows of logits: all of them, one tile of a head, or one shard of a vocabulary."""

    logits: Tensor  # [B, T, columns] with B·T = N and a last stride of 1
    ids: Tensor  # [N, 1 + K] contiguous int64: the token, then the extra ids. IGNORED_ID as the token masks the row
    offset: int  # the id of the first column


class RowScores(NamedTuple):
    """Masked rows and ignored ids score 0. A row with an id outside the vocabulary is NaN throughout."""

    logprobs: Tensor  # [N]
    entropy: Tensor  # [N], or empty
    extra_logprobs: Tensor  # [N, K]
    totals: Tensor  # [N, 3]: the partial of the whole vocabulary


class Softmax(NamedTuple):
    """Some columns of one policy's logits, once the whole of each row has been scanned."""

    logits: Tensor  # [N, columns], contiguous
    constants: Tensor  # [N, 4] contiguous float64: a row's peak, mass, inv_temperature, and inv_softcap or 0
    has_softcap: bool


class Metric(NamedTuple):
    name: str  # one of METRICS
    beta: float | Tensor  # the other policy's share of the mixture in "jsd"; a tensor is 0-d float64


class Operand(NamedTuple):
    """The rows of a matrix, whose values count as rounded to `rounding`, as they are under autocast."""

    rows: Tensor  # [B, T, H] with any strides
    rounding: torch.dtype


class Terms(NamedTuple):
    """Sum i has the terms from `starts[i]` up to `starts[i + 1]`, each a row times a factor. All are contiguous."""

    starts: Tensor  # int64
    rows: Tensor  # int64
    factors: Tensor


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For the backends that leave allocation to torch."""
    return torch.empty(shape, dtype=dtype, device=device)


class VocabBackend(Protocol):
    """The vocabulary ops.

    A partial is three float64 numbers for a row of a tile: its peak max(y), its mass Σ exp(z) and its moment
    Σ z·exp(z), where z = inv_temperature·(y − peak). Partials of disjoint tiles merge into that of their union.
    """

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Contiguous memory that matrix products will write."""

    def scan_logits(self, tile: Tile, transform: Transform, with_moment: bool, partial: Tensor, picked: Tensor) -> None:
        """Writes `partial` `[N, 3]`, and y into `picked` `[N, 1 + K]` at the ids in this tile. Skips masked rows."""

    def merge_partials(
        self,
        partials: Tensor,
        picked: Tensor,
        ids: Tensor,
        vocab_size: int,
        inv_temperature: float | Tensor,
        out: RowScores,
    ) -> None:
        """Merges `partials` `[tiles, N, 3]`, which cover the vocabulary, in their order."""

    def logits_gradient(
        self, tile: Tile, transform: Transform, totals: Tensor, picked: Tensor, upstream: Tensor, out: Tensor
    ) -> None:
        """Writes the tile's gradient to `out`, which has any float dtype and may be `tile.logits`.

        `upstream` is contiguous: the gradient of the entropy, then those of the first one or more ids. A row that is
        masked, or has only zeros there, gets zeros and is not read. At those ids y comes from `picked`, so that
        1 − p does not magnify the last bits in which a recomputed logit differs.
        """

    def divergence_sums(self, policy: Softmax, other: Softmax, metric: Metric, sums: Tensor) -> None:
        """Adds to the contiguous float64 `sums` `[N, 2]` the tile's terms of the divergence, and their slopes.

        A term's slope is its derivative by the policy's log-prob. reference/divergence.py defines both.
        """

    def divergence_gradient(
        self, policy: Softmax, other: Softmax, metric: Metric, upstream: Tensor, out: Tensor
    ) -> None:
        """Writes the gradient of `policy.logits` to `out`, which is contiguous, has any float dtype and may be them.

        `upstream` is contiguous `[N, 2]`: the gradient of a row's divergence, and that times the sum of all its slopes.
        A row whose gradient is 0 gets zeros, whatever its logits and constants are.
        """

    def gathered_products(self, hidden: Operand, first_row: int, weight: Operand, columns: Tensor, out: Tensor) -> None:
        """out[i, j] = hidden[first_row + i] · weight[columns[i, j]], both contiguous. A negative column gives 0."""

    def weighted_sums(self, source: Operand, terms: Terms, add: bool, out: Tensor) -> None:
        """Writes the sums to the contiguous `out` `[sums, H]`, or adds them to it if it is not half precision.

        Each is taken in float32 or better, in an order that repeats. A row whose factor is 0 is not read.
        """

    def topk_divergence(self, logprobs: Tensor, old_logprobs: Tensor, metric: str) -> Tensor:
        """`[N, K]` of any strides to `[N]`, with the same bits on every backend."""
