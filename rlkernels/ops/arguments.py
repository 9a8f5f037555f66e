"""Checks the per-token arguments and brings them to the two-dimensional form that backends take."""

import torch
from torch import Tensor

from rlkernels.backends.interface import Tokens
from rlkernels.objectives import DPPO, Objective, Rule

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
REAL_DTYPES = (*FLOAT_DTYPES, torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDEX_DTYPES = (torch.int32, torch.int64)


def is_dtensor(value: object) -> bool:
    """Without the slow import of the class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}")
    if value.dtype not in dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {names}; got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a sparse or nested one")
    if is_dtensor(value):
        raise TypeError(f"{name} must be a local tensor; got a DTensor, so pass its to_local() or full_tensor()")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the other inputs; got {value.device}")
    if torch.compiler.is_compiling():
        return
    try:
        storage = value.untyped_storage()
    except NotImplementedError:
        raise TypeError(f"{name} must have storage; torch.func transforms such as vmap are not supported") from None
    # FSDP frees a tensor by resizing its storage to nothing, which leaves the shape in place.
    if not storage.nbytes() and value.numel():
        raise ValueError(f"{name} must have storage; it has been freed")


def awaited(values: Tensor) -> Tensor:
    """The tensor inside the result of an asynchronous collective, whose own pointer is null. Bypasses autograd."""
    return values.trigger_wait() if hasattr(values, "trigger_wait") else values


def readable(values: Tensor) -> Tensor:
    """For kernels, which read memory: a lazily negated view has its old sign there, and a collective's result none."""
    return values.clone() if hasattr(values, "trigger_wait") else values.resolve_neg()


def check_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance such as rlkernels.{example}; got {value!r}")


def objective_rule(objective: Objective, divergence: Tensor | None) -> Rule:
    rule = objective._rule()
    if divergence is None:
        return rule
    if not isinstance(objective, DPPO):
        raise ValueError(f"divergence is used by DPPO only; got the objective {type(objective).__name__}")
    return Rule("dppo_given", rule.parameters)


def gather_tokens(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tokens:
    check_tensor("logprobs", logprobs, FLOAT_DTYPES)
    shape, device = logprobs.shape, logprobs.device
    if len(shape) not in (1, 2):
        raise ValueError(f"logprobs must have the shape [B, T] or [N]; got {list(shape)}")
    n_sequences = 1 if len(shape) == 1 else shape[0]
    if cu_seqlens is not None:
        cu_seqlens = _offsets(cu_seqlens, logprobs)
        n_sequences = cu_seqlens.shape[0] - 1

    return Tokens(
        _rows(logprobs),
        _per_token("old_logprobs", old_logprobs, FLOAT_DTYPES, shape, device),
        _per_token_or_sequence("advantages", advantages, shape, device, n_sequences),
        None if mask is None else _per_token("mask", mask, REAL_DTYPES, shape, device),
        None if weights is None else _per_token_or_sequence("weights", weights, shape, device, n_sequences),
        None if divergence is None else _per_token("divergence", divergence, FLOAT_DTYPES, shape, device),
        None if ref_logprobs is None else _per_token("ref_logprobs", ref_logprobs, FLOAT_DTYPES, shape, device),
        cu_seqlens,
    )


def _per_token(
    name: str, values: Tensor, dtypes: tuple[torch.dtype, ...], shape: torch.Size, device: torch.device
) -> Tensor:
    check_tensor(name, values, dtypes, device)
    if values.shape != shape:
        raise ValueError(f"{name} must have the shape of logprobs, {list(shape)}; got {list(values.shape)}")
    return _rows(values)


def _per_token_or_sequence(
    name: str, values: Tensor, shape: torch.Size, device: torch.device, n_sequences: int
) -> Tensor:
    check_tensor(name, values, REAL_DTYPES, device)
    if values.shape == shape or values.shape == (n_sequences, 1):
        return _rows(values)
    if values.shape == (n_sequences,):
        return _rows(values[:, None])
    raise ValueError(
        f"{name} must have the shape of logprobs, {list(shape)}, or one value a sequence, "
        f"[{n_sequences}] or [{n_sequences}, 1]; got {list(values.shape)}"
    )


def _rows(values: Tensor) -> Tensor:
    return readable(values[None] if values.ndim == 1 else values)


def _offsets(cu_seqlens: Tensor, logprobs: Tensor) -> Tensor:
    """Backends check the values, each in the way that its device allows."""
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, logprobs.device)
    if logprobs.dim() != 1:
        raise ValueError(f"cu_seqlens needs packed logprobs of the shape [N]; got {list(logprobs.shape)}")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have the shape [sequences + 1]; got {list(cu_seqlens.shape)}")
    return readable(cu_seqlens).contiguous()
