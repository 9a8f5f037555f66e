"""What every op asks of a tensor that it is given."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlkernels.ops import torch_private

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
REAL_DTYPES = (*FLOAT_DTYPES, torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDEX_DTYPES = (torch.int32, torch.int64)


def is_dtensor(value: object) -> bool:
    """Without the slow import of the class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_plain(value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> bool:
    """One quick test for eager calls. Nearly every tensor passes, and then needs no `check_tensor` or `readable`."""
    try:
        return (
            type(value) is Tensor
            and value.untyped_storage().data_ptr() != 0
            and value.dtype in dtypes
            and (device is None or value.device == device)
            and not (value.is_neg() or value.is_nested)
        )
    except RuntimeError:  # it has no storage
        return False


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not is_dynamo_compiling() and is_plain(value, dtypes, device):
        return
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
    if is_dynamo_compiling() or (type(value) is not Tensor and torch_private.is_traced()):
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
    """For kernels, which read memory. A negated view has its old sign there; a collective or a lazy zero has none."""
    if is_dynamo_compiling():
        return values.resolve_neg()
    if hasattr(values, "trigger_wait") or torch_private.is_zero_without_memory(values):
        return values.clone()
    return values.resolve_neg() if values.is_neg() else values


def saveable(values: Tensor) -> Tensor:
    """A sampler or a teacher may have made it in inference mode, and autograd refuses to save such a tensor."""
    refused = not torch.compiler.is_compiling() and values.is_inference() and torch.is_grad_enabled()
    return values.clone() if refused else values


def result_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype is torch.float64 else torch.float32


def warn_of_lost_gradients(op: str, constants: Mapping[str, object]) -> None:
    names = []
    for name, value in constants.items():
        if value is not None and isinstance(value, Tensor) and value.requires_grad:
            names.append(name)
    if names and torch.is_grad_enabled():
        _warn(f"{op} gives no gradient to {' and '.join(names)}; detach what requires one to silence this")


@torch_private.run_while_tracing
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def check_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        hint = ""
        if isinstance(value, type) and issubclass(value, kind):
            hint = f". Call it, as in {name}={value.__name__}(...)"
        raise TypeError(f"{name} must be an instance such as rlkernels.{example}; got {value!r}{hint}")
