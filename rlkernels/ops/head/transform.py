"""Temperature, logit scale and softcap: their checks, and the two numbers that the kernels take in their place."""

import torch
from torch import Tensor

from rlkernels._checks import check_number
from rlkernels.backends.vocab_interface import IGNORED_ID, Transform
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import REAL_DTYPES, check_tensor
from rlkernels.ops.schema import on_device
from rlkernels.ops.tokens.inputs import checked_offsets

# Within these bounds float32 holds the gradient's factor of gain².
_SMALLEST, _LARGEST = 1e-15, 1e15
_RULE = "temperature, logit_scale and softcap must be positive, and within a factor of 1e15 of each other"


def make_transform(
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    token_ids: Tensor,
    cu_seqlens: Tensor | None = None,
) -> Transform:
    """Where the values are tensors, a gain that is out of bounds becomes NaN, since reading it could be a sync."""
    check_number("logit_scale", logit_scale, finite=True)
    if softcap is not None:
        check_number("softcap", softcap, finite=True)
    if isinstance(temperature, Tensor):
        temperature = _per_row(temperature, token_ids, cu_seqlens)
    else:
        check_number("temperature", temperature, finite=True)
        if not torch_private.is_traced():
            return _on_host(float(temperature), float(logit_scale), None if softcap is None else float(softcap))
        temperature = on_device([temperature], token_ids.device)[0]

    scale = on_device([logit_scale], token_ids.device)[0]
    cap = None if softcap is None else on_device([softcap], token_ids.device)[0]
    gain, squash = (scale / temperature, None) if cap is None else (cap / temperature, scale / cap)
    usable = _in_bounds(gain) if squash is None else _in_bounds(gain) & _in_bounds(squash)
    return Transform(gain.where(usable, torch.nan), squash)


def check_gains(transform: Transform, ids: Tensor) -> None:
    """On a GPU this would stall the stream, so there the kernels answer with NaN."""
    if isinstance(transform.gain, Tensor) and ids.is_cpu:
        unusable = transform.gain.isnan() & (ids[:, 0] != IGNORED_ID)
        if unusable.any():
            raise ValueError(f"{_RULE}; they are not for token {int(unusable.nonzero()[0])}")


def _on_host(temperature: float, scale: float, cap: float | None) -> Transform:
    gain, squash = (scale / temperature, None) if cap is None else (cap / temperature, scale / cap)
    if not all(factor is None or _SMALLEST <= factor <= _LARGEST for factor in (gain, squash)):
        raise ValueError(f"{_RULE}; got {temperature}, {scale} and {cap}")
    return Transform(gain, squash)


def _in_bounds(factor: Tensor) -> Tensor:
    return (factor >= _SMALLEST) & (factor <= _LARGEST)


def _per_row(temperature: Tensor, token_ids: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Flat and float64, or 0-d if it is one value."""
    if temperature.dim() == 0:
        check_tensor("temperature", temperature, REAL_DTYPES, None if temperature.is_cpu else token_ids.device)
        return on_device([temperature.detach()], token_ids.device)[0]
    check_tensor("temperature", temperature, REAL_DTYPES, token_ids.device)
    shape = token_ids.shape
    if cu_seqlens is not None:
        offsets = checked_offsets(cu_seqlens, "token_ids", token_ids)
        if temperature.shape == (offsets.shape[0] - 1, 1) and offsets.shape[0] > 1:
            # Unlike repeat_interleave, a search takes no sync and stays in bounds whatever the offsets hold.
            places = torch.arange(token_ids.numel(), device=token_ids.device)
            temperature = temperature[torch.searchsorted(offsets[1:-1].long(), places, right=True)].view(shape)
    if temperature.shape != shape and (len(shape) < 2 or temperature.shape != (*shape[:-1], 1)):
        raise ValueError(
            f"temperature must be a number, or have the shape of token_ids, {list(shape)}, or have one value a "
            f"sequence as [B, 1]; got {list(temperature.shape)}"
        )
    return temperature.detach().double().expand(shape).flatten()
