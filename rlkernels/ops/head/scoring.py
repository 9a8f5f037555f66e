"""The per-row tensors around the vocabulary kernels: the ids that go in, and the scores that come out."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID, RowScores
from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor, result_dtype
from rlkernels.results import TokenScores

SCORES = ("logprobs", "entropy", "extra_logprobs")


class Scored(NamedTuple):
    """`RowScores`, and the y of each id. The backward needs the last two."""

    logprobs: Tensor
    entropy: Tensor
    extra_logprobs: Tensor
    totals: Tensor
    picked: Tensor

    @property
    def scores(self) -> RowScores:
        return RowScores(self.logprobs, self.entropy, self.extra_logprobs, self.totals)


def gather_ids(
    name: str,
    rows: Tensor,
    token_ids: Tensor,
    mask: Tensor | None,
    extra_ids: Tensor | None,
    is_shard: bool = False,
    extra_name: str = "extra_ids",
) -> Tensor:
    """`Tile.ids` for `rows`, the logits or hidden states that errors call `name`."""
    if rows.dim() == 0 or (rows.shape[-1] == 0 and not is_shard):
        raise ValueError(f"{name} must have a last dimension that is not empty; got the shape {list(rows.shape)}")
    shape = rows.shape[:-1]
    check_tensor("token_ids", token_ids, INDEX_DTYPES, rows.device)
    if token_ids.shape != shape:
        raise ValueError(
            f"token_ids must have the shape of {name} without its last dimension, {list(shape)}; "
            f"got {list(token_ids.shape)}"
        )
    if mask is not None:
        check_tensor("mask", mask, REAL_DTYPES, rows.device)
        if mask.shape != shape:
            raise ValueError(f"mask must have the shape of token_ids, {list(shape)}; got {list(mask.shape)}")
        token_ids = torch.where(mask.bool(), token_ids, IGNORED_ID)
    columns = [token_ids[..., None].long()]
    if extra_ids is not None:
        check_tensor(extra_name, extra_ids, INDEX_DTYPES, rows.device)
        if extra_ids.dim() != rows.dim() or extra_ids.shape[:-1] != shape:
            raise ValueError(
                f"{extra_name} must have the shape of token_ids, {list(shape)}, and one more dimension; "
                f"got {list(extra_ids.shape)}"
            )
        columns.append(extra_ids.long())
    ids = torch.cat(columns, -1)
    return ids.reshape(-1, ids.shape[-1]).contiguous()


def check_id_range(ids: Tensor, vocab_size: int, extra_name: str = "extra_ids") -> None:
    """On a GPU this would stall the stream, so there the kernels answer with NaN."""
    if not ids.is_cpu:
        return
    outside = ((ids < 0) | (ids >= vocab_size)) & (ids != IGNORED_ID) & (ids[:, :1] != IGNORED_ID)
    if outside.any():
        row, column = outside.nonzero()[0].tolist()
        raise ValueError(
            f"{extra_name if column else 'token_ids'} must lie in [0, {vocab_size}) or be {IGNORED_ID}; "
            f"got {int(ids[row, column])} for token {row}"
        )


def as_three_dims(rows: Tensor) -> Tensor:
    """`[..., width]` as `[B, T, width]`. Two strides describe `x[:, :-1]`, which one could not."""
    while rows.dim() < 3:
        rows = rows[None]
    return rows.flatten(0, -3)


def empty_scored(ids: Tensor, like: Tensor, entropy: bool) -> Scored:
    """For the rows of `ids`. `picked` is 0, so that shards can add theirs up."""
    (n_rows, n_ids), dtype = ids.shape, result_dtype(like)
    return Scored(
        logprobs=ids.new_empty(n_rows, dtype=dtype),
        entropy=ids.new_empty(n_rows if entropy else 0, dtype=dtype),
        extra_logprobs=ids.new_empty((n_rows, n_ids - 1), dtype=dtype),
        totals=ids.new_empty((n_rows, 3), dtype=torch.float64),
        picked=ids.new_zeros(ids.shape, dtype=torch.float64),
    )


def token_scores(flat: Scored | TokenScores, token_ids: Tensor, entropy: bool, extra_ids: Tensor | None) -> TokenScores:
    """Copies, because an in-place edit of a view drops its hooks, such as the one that FSDP2 puts on an output."""
    assert flat.entropy is not None and flat.extra_logprobs is not None
    return TokenScores(
        flat.logprobs.view(token_ids.shape).clone(),
        flat.entropy.view(token_ids.shape).clone() if entropy else None,
        None if extra_ids is None else flat.extra_logprobs.view(extra_ids.shape).clone(),
    )


def pack_upstream(
    n_rows: int, like: Tensor, of_logprobs: Tensor | None, of_entropy: Tensor | None, of_extra: Tensor | None
) -> Tensor:
    """The `upstream` of `logits_gradient`, from the gradients of the scores. Unused extra ids are left out."""
    zeros = like.new_zeros((n_rows, 1), dtype=result_dtype(like))
    columns = [zeros if g is None or g.shape[0] == 0 else g[:, None] for g in (of_entropy, of_logprobs)]
    return torch.cat(columns if of_extra is None else [*columns, of_extra], 1)
