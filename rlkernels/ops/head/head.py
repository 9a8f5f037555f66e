"""The arguments that the ops on a language-model head share, and their checks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_flag, checked_count
from rlkernels.backends.vocab_interface import Transform
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, result_dtype
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head.products import Precision
from rlkernels.ops.head.sharding import Shard

CPU_SCRATCH_BYTES, GPU_SCRATCH_BYTES = 512 * 10**6, 2 * 10**9
DIFFERENTIABLE = ("hidden", "weight", "bias")


class Head(NamedTuple):
    hidden: Tensor  # [B, T, H]
    weight: Tensor
    bias: Tensor | None
    ids: Tensor


class HeadOptions(NamedTuple):
    transform: Transform
    precision: Precision
    entropy: bool
    sync_free: bool
    scratch_bytes: int
    backend: str | None
    extra_name: str  # what errors call the extra ids
    shard: Shard | None = None


class Needed(NamedTuple):
    """Which gradients are asked for."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class GradientOptions(NamedTuple):
    head: HeadOptions
    needed: Needed


def fake_gradients(inputs: Any, options: Any) -> Gradients:
    """For the op of a backward, whose `inputs.saved` has the fields of a `Head` and whose options have `needed`."""
    wanted = (getattr(inputs.saved, name) if getattr(options.needed, name) else None for name in DIFFERENTIABLE)
    return Gradients._make(None if x is None else x.new_empty(x.shape) for x in wanted)


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, is_shard: bool, prefix: str = "") -> None:
    """Errors put `prefix` before each name."""
    check_tensor(f"{prefix}hidden", hidden, FLOAT_DTYPES)
    check_tensor(f"{prefix}weight", weight, FLOAT_DTYPES, hidden.device)
    if weight.dim() != 2 or (weight.shape[0] == 0 and not is_shard) or weight.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"{prefix}weight must have the shape [V, H] with V > 0, for {prefix}hidden of the shape [..., H]; "
            f"got {list(weight.shape)} and {list(hidden.shape)}"
        )
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, FLOAT_DTYPES, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{prefix}bias must have the shape [V], [{weight.shape[0]}]; got {list(bias.shape)}")


def head_options(
    head: Head,
    transform: Transform,
    *,
    logits_dtype: torch.dtype | None,
    entropy: bool,
    sync_free: bool,
    scratch_bytes: int | None,
    backend: str | None,
    extra_name: str = "extra_ids",
) -> HeadOptions:
    check_flag("entropy", entropy)
    check_flag("sync_free", sync_free)
    if scratch_bytes is None:
        scratch_bytes = CPU_SCRATCH_BYTES if head.hidden.is_cpu else GPU_SCRATCH_BYTES
    else:
        scratch_bytes = checked_count("scratch_bytes", scratch_bytes, 1, 2**63 - 1)
    return HeadOptions(
        transform, _precision(head, logits_dtype), entropy, sync_free, scratch_bytes, backend, extra_name
    )


def sharded(
    head: Head, options: HeadOptions, group: collectives.Group, compared: Mapping[str, Iterable[float]] | None = None
) -> HeadOptions:
    """A collective. `compared` are further settings on which the ranks must agree."""
    if options.sync_free:
        raise ValueError("sync_free cannot be kept with a sharded vocabulary, where the host reads the shards' sizes")
    hidden = head.hidden
    described = [hidden.shape[2], result_dtype(hidden).itemsize, hidden.requires_grad and torch.is_grad_enabled()]
    compared = {"hidden's width, dtype and requires_grad": described, **(compared or {})}
    shard = Shard(group, len(head.weight), head.ids, options.transform, options.entropy, compared)
    return options._replace(shard=shard)


def _precision(head: Head, logits_dtype: torch.dtype | None) -> Precision:
    if logits_dtype is not None and logits_dtype not in FLOAT_DTYPES:
        raise TypeError(f"logits_dtype must be None or a dtype such as torch.float32; got {logits_dtype!r}")
    dtypes = [x.dtype for x in (head.hidden, head.weight, head.bias) if x is not None]
    if torch.float64 in (*dtypes, logits_dtype):
        if any(dtype not in (torch.float64, None) for dtype in (*dtypes, logits_dtype)):
            raise TypeError("hidden, weight, bias and logits_dtype must all be float64 if one is")
        return Precision(torch.float64, torch.float64)

    device = head.hidden.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        operands = torch.get_autocast_dtype(device)
    elif all(dtype == head.hidden.dtype for dtype in dtypes):
        operands = head.hidden.dtype
    elif logits_dtype is not None:
        operands = torch.float32
    else:
        raise TypeError(
            "hidden, weight and bias must have one dtype, unless autocast is on or logits_dtype is given; "
            f"got {', '.join(str(dtype) for dtype in dtypes)}"
        )
    return Precision(operands, operands if logits_dtype is None else logits_dtype)
