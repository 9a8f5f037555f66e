"""What surrounds the vocabulary kernels: the ids and temperatures that go in, and the scores that come out."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_number
from rlkernels.backends.vocab_interface import IGNORED_ID, RowScores, Transform
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor, result_dtype
from rlkernels.ops.schema import on_device
from rlkernels.ops.tokens.inputs import checked_offsets
from rlkernels.results import TokenScores

SCORES = ("logprobs", "entropy", "extra_logprobs")
# Within these bounds float32 holds the gradient's factor of inv_temperature².
_SMALLEST, _LARGEST = 1e-15, 1e15
_RULE = "temperature, logit_scale and softcap must be positive, and within a factor of 1e15 of each other"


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


def check_rows(ids: Tensor, transform: Transform, vocab_size: int, extra_name: str = "extra_ids") -> None:
    """The ids and the temperatures of the live rows. On a GPU, a bad one of either makes its row NaN."""
    check_id_range(ids, vocab_size, extra_name)
    if isinstance(transform.inv_temperature, Tensor) and ids.is_cpu:
        unusable = transform.inv_temperature.isnan() & (ids[:, 0] != IGNORED_ID)
        if unusable.any():
            raise ValueError(f"{_RULE}; they are not for token {int(unusable.nonzero()[0])}")


def make_transform(
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    token_ids: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    prefix: str = "",  # errors put it before the names of the scale and the softcap
    shaped_by: str = "token_ids",  # the argument whose shape errors cite
) -> Transform:
    """Where the values are tensors, a result that is out of bounds becomes NaN, since reading it could be a sync."""
    check_number(f"{prefix}logit_scale", logit_scale, finite=True)
    if softcap is not None:
        check_number(f"{prefix}softcap", softcap, finite=True)
    if isinstance(temperature, Tensor):
        temperature = _per_row(temperature, token_ids, cu_seqlens, shaped_by)
    else:
        check_number("temperature", temperature, finite=True)
        if not torch_private.is_traced():
            return _on_host(float(temperature), float(logit_scale), None if softcap is None else float(softcap))
        temperature = on_device([temperature], token_ids.device)[0]

    scale = on_device([logit_scale], token_ids.device)[0]
    cap = None if softcap is None else on_device([softcap], token_ids.device)[0]
    inv_temperature, inv_softcap = (scale / temperature, None) if cap is None else (cap / temperature, scale / cap)
    usable = _in_bounds(inv_temperature)
    if inv_softcap is not None:
        usable = usable & _in_bounds(inv_softcap)
    return Transform(inv_temperature.where(usable, torch.nan), inv_softcap)


def _on_host(temperature: float, scale: float, cap: float | None) -> Transform:
    inv_temperature, inv_softcap = (scale / temperature, None) if cap is None else (cap / temperature, scale / cap)
    if not all(factor is None or _SMALLEST <= factor <= _LARGEST for factor in (inv_temperature, inv_softcap)):
        raise ValueError(f"{_RULE}; got {temperature}, {scale} and {cap}")
    return Transform(inv_temperature, inv_softcap)


def _in_bounds(factor: Tensor) -> Tensor:
    return (factor >= _SMALLEST) & (factor <= _LARGEST)


def _per_row(temperature: Tensor, token_ids: Tensor, cu_seqlens: Tensor | None, shaped_by: str) -> Tensor:
    """Flat and float64, or 0-d if it is one value."""
    if temperature.dim() == 0:
        check_tensor("temperature", temperature, REAL_DTYPES, None if temperature.is_cpu else token_ids.device)
        return on_device([temperature.detach()], token_ids.device)[0]
    check_tensor("temperature", temperature, REAL_DTYPES, token_ids.device)
    shape = token_ids.shape
    if cu_seqlens is not None:
        offsets = checked_offsets(cu_seqlens, shaped_by, token_ids)
        if temperature.shape == (offsets.shape[0] - 1, 1) and offsets.shape[0] > 1:
            # Unlike repeat_interleave, a search takes no sync and stays in bounds whatever the offsets hold.
            places = torch.arange(token_ids.numel(), device=token_ids.device)
            temperature = temperature[torch.searchsorted(offsets[1:-1].long(), places, right=True)].view(shape)
    if temperature.shape != shape and (len(shape) < 2 or temperature.shape != (*shape[:-1], 1)):
        raise ValueError(
            f"temperature must be a number, or have the shape of {shaped_by}, {list(shape)}, or have one value a "
            f"sequence as [B, 1]; got {list(temperature.shape)}"
        )
    return temperature.detach().double().expand(shape).flatten()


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
    n_rows: int, like: Tensor, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, grad_extra: Tensor | None
) -> Tensor:
    """The `upstream` of `logits_gradient`, from the gradients of the scores. Unused extra ids are left out."""
    zeros = like.new_zeros((n_rows, 1), dtype=result_dtype(like))
    columns = [zeros if g is None or g.shape[0] == 0 else g[:, None] for g in (grad_entropy, grad_logprobs)]
    return torch.cat(columns if grad_extra is None else [*columns, grad_extra], 1)
