"""Turns the DTensor arguments of the vocabulary ops into local tensors, and a group if the vocabulary stays sharded.

torch.distributed.tensor is slow to import, so it is imported only where a caller already has.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlkernels.ops.arguments import is_dtensor
from rlkernels.ops.distributed import collectives

# Asked for an average, the reduce-scatter of gloo returns the sum in torch 2.8. It is right in 2.11.
GLOO_AVERAGES = torch.__version__ >= "2.11"


@collectives.outside_graphs
def local_logits(logits: Any, group: "collectives.Group | None") -> tuple[Tensor, "collectives.Group | None"]:
    mesh, placements = logits.device_mesh, logits.placements
    sharded = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
    if len(sharded) > 1 or not all(_splits(placements[dim], logits.dim() - 1, logits) for dim in sharded):
        raise ValueError(
            "logits that are a DTensor must be replicated, or sharded along the vocabulary on one dimension of their "
            f"mesh; got {placements}. For tokens that are sharded, pass logits.to_local()"
        )
    if group is not None and [_dimension_of(group, mesh, "logits")] != sharded:
        raise ValueError(f"group must be the one over which logits are sharded; got the placements {placements}")
    return logits.to_local(), mesh.get_group(sharded[0]) if sharded else None


@collectives.outside_graphs
def local_head(
    hidden: Any, weight: Any, bias: Any, group: "collectives.Group | None"
) -> tuple[Tensor, Tensor, Tensor | None, "collectives.Group | None"]:
    """FSDP2 and tensor parallelism both shard a head's rows, so placements cannot tell whether ranks share tokens.

    `group` says that they do, and so does a `hidden` that is a DTensor. There the vocabulary stays sharded. On every
    other dimension of the mesh the head is gathered and its gradient averaged, which is right either way: it is what
    FSDP2 does for different tokens, and the same tokens give equal gradients.
    """
    whole_hidden = hidden.full_tensor() if is_dtensor(hidden) else hidden
    if bias is not None and getattr(bias, "device_mesh", None) != getattr(weight, "device_mesh", None):
        raise TypeError("weight and bias must be DTensors on one mesh if either is a DTensor")
    if not is_dtensor(weight):
        return whole_hidden, weight, bias, group

    mesh, kept = weight.device_mesh, None
    if group is not None:
        kept = _dimension_of(group, mesh, "weight")
    elif is_dtensor(hidden):
        same_tokens = _ranks_by_dimension(hidden.device_mesh)
        for dim, ranks in enumerate(_ranks_by_dimension(mesh)):
            if ranks in same_tokens and _splits(weight.placements[dim], 0, weight):
                kept = dim
    local_bias = None if bias is None else _local_rows(bias, kept)
    return whole_hidden, _local_rows(weight, kept), local_bias, None if kept is None else mesh.get_group(kept)


@collectives.outside_graphs
def local_constant_head(
    hidden: Any, weight: Any, bias: Any, group: "collectives.Group | None"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A head that gets no gradient. It stays sharded over `group` if that is a dimension of its mesh."""
    if group is not None:
        collectives.check_group(group)
        if not (is_dtensor(weight) and dist.get_process_group_ranks(group) in _ranks_by_dimension(weight.device_mesh)):
            group = None
    with torch.no_grad():
        return local_head(hidden.full_tensor() if is_dtensor(hidden) else hidden, weight, bias, group)[:3]


def _local_rows(parameter: Any, kept: int | None) -> Tensor:
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh = parameter.device_mesh
    dims = range(mesh.ndim)
    partial = Partial("avg" if GLOO_AVERAGES or mesh.device_type != "cpu" else "sum")
    gathered = parameter.redistribute(placements=[Shard(0) if dim == kept else Replicate() for dim in dims])
    local: Tensor = gathered.to_local(grad_placements=[Shard(0) if dim == kept else partial for dim in dims])
    if partial.reduce_op == "sum" and gathered.requires_grad:
        n_ranks = mesh.size() // (1 if kept is None else mesh.size(kept))
        local.register_hook(lambda gradient: None if gradient is None else gradient / n_ranks)
    return local


def _splits(placement: Any, dim: int, tensor: Tensor) -> bool:
    return bool(placement.is_shard() and placement.dim % tensor.dim() == dim)


def _ranks_by_dimension(mesh: Any) -> list[list[int]]:
    return [dist.get_process_group_ranks(group) for group in mesh.get_all_groups()]


def _dimension_of(group: collectives.Group, mesh: Any, name: str) -> int:
    collectives.check_group(group)
    ranks, candidates = dist.get_process_group_ranks(group), _ranks_by_dimension(mesh)
    if ranks not in candidates:
        raise ValueError(f"group must be a dimension of the mesh of {name}, one of {candidates}; got the ranks {ranks}")
    return candidates.index(ranks)
