"""Checks a padded batch and reads it to the host, the one time that planning waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor

PADDING = -1
_LARGEST_ID = 2**31 - 1


class Batch(NamedTuple):
    """Each sequence's real tokens, moved to the left."""

    token_ids: np.ndarray  # [B, T], then PADDING
    lengths: np.ndarray
    scored: np.ndarray  # [B, T], in step with token_ids
    needs_gradient: np.ndarray  # [B]
    real_as_given: np.ndarray  # [B, T]; this and the next are in the caller's layout
    scored_as_given: np.ndarray
    device: torch.device


def check_ids(input_ids: Tensor) -> None:
    check_tensor("input_ids", input_ids, INDEX_DTYPES)
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have the shape [B, T]; got {list(input_ids.shape)}")


def check_per_token(name: str, values: Tensor, input_ids: Tensor, or_per_sequence: bool = False) -> None:
    check_tensor(name, values, REAL_DTYPES, input_ids.device)
    shape, count = input_ids.shape, len(input_ids)
    if values.shape != shape and not (or_per_sequence and values.shape in ((count,), (count, 1))):
        other = f", or one value a sequence, [{count}] or [{count}, 1]" if or_per_sequence else ""
        raise ValueError(f"{name} must have the shape of input_ids, {list(shape)}{other}; got {list(values.shape)}")


def check_ids_per_token(name: str, ids: Tensor, input_ids: Tensor) -> None:
    check_tensor(name, ids, INDEX_DTYPES, input_ids.device)
    if ids.shape[:-1] != input_ids.shape:
        raise ValueError(
            f"{name} must have the shape of input_ids, {list(input_ids.shape)}, and one more dimension; "
            f"got {list(ids.shape)}"
        )


def check_positions(position_ids: Tensor, batch: Batch, has_attention_mask: bool) -> None:
    real = batch.real_as_given
    if position_ids.shape not in (real.shape, real[:1].shape, real.shape[1:]):
        raise ValueError(
            f"position_ids must have the shape of input_ids, {list(real.shape)}, or of one of its rows; "
            f"got {list(position_ids.shape)}"
        )
    if not has_attention_mask:
        # The model's own forward would keep such sequences apart. It gets a mask from us, and with one it does not.
        restarts = (torch.atleast_2d(position_ids)[:, 1:] == 0).cpu().numpy()
        _refuse(restarts, "each row of input_ids must hold one sequence; position_ids start again")


def read_batch(
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    needs_gradient: Tensor | None,
    vocab_size: int | None,
) -> Batch:
    """Without a `vocab_size` any id from 0 up passes: a placeholder for an image may lie beyond the vocabulary."""
    check_ids(input_ids)
    for name, flags in (("attention_mask", attention_mask), ("mask", mask)):
        if flags is not None:
            check_per_token(name, flags, input_ids)
    if needs_gradient is not None:
        check_tensor("needs_gradient", needs_gradient, REAL_DTYPES, input_ids.device)
        if needs_gradient.shape != input_ids.shape[:1]:
            raise ValueError(f"needs_gradient must have the shape [{len(input_ids)}]; got {list(needs_gradient.shape)}")
    # The copies queue up, and the host waits for the last one alone.
    copies = [x if x is None else x.bool().to("cpu", non_blocking=True) for x in (attention_mask, mask, needs_gradient)]
    ids = input_ids.cpu().numpy()
    real, scored_as_given, wanted = (x if x is None else x.numpy() for x in copies)

    real = np.ones(ids.shape, bool) if real is None else real
    if scored_as_given is None:
        scored_as_given = real & (real.cumsum(1) > 1)
    _refuse(scored_as_given > real, "mask must be 0 where attention_mask is 0; it scores padding")
    bounds = "not be negative" if vocab_size is None else f"lie in [0, {vocab_size})"
    outside = (ids < 0) | (ids >= (vocab_size or _LARGEST_ID))
    _refuse(outside & real, f"input_ids must {bounds} wherever attention_mask is not 0; one does not")

    lengths = np.count_nonzero(real, 1)
    filled = np.arange(ids.shape[1]) < lengths[:, None]
    token_ids, scored = np.full(ids.shape, PADDING, np.int32), np.zeros(ids.shape, bool)
    token_ids[filled], scored[filled] = ids[real], scored_as_given[real]
    _refuse(scored[:, :1], "mask must be 0 at a sequence's first token, which nothing predicts; it is not")
    wanted = np.ones(len(ids), bool) if wanted is None else wanted
    return Batch(token_ids, lengths, scored, wanted, real, scored_as_given, input_ids.device)


def _refuse(faults: np.ndarray, message: str) -> None:
    if faults.any():
        raise ValueError(f"{message} in sequence {faults.any(1).argmax()}")


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """As int64, without waiting for the device."""
    return torch.from_numpy(values.astype(np.int64, copy=False)).to(device, non_blocking=True)
