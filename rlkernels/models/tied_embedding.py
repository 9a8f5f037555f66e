"""Lets an embedding that is tied to the head add its few rows to the head's gradient.

Left alone, its backward fills a second `[V, H]` matrix with zeros in each micro-batch, and autograd adds the two. So
for one call the lookup hands the head an alias of the weight, whose gradient then passes through the lookup's backward.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlkernels.models import wrappers
from rlkernels.ops import torch_private

_this_thread = threading.local()


@contextmanager
def sharing_gradient(model: nn.Module, head_layers: list[nn.Module]) -> Iterator[dict[Tensor, Tensor]]:
    """Around a call of the model. Once the lookup has run, the dictionary maps its weight to the alias."""
    embedding, aliases = wrappers.causal_lm(model).get_input_embeddings(), dict[Tensor, Tensor]()
    with ExitStack() as stack:
        if _is_plain(embedding) and any(layer.weight is embedding.weight for layer in head_layers):
            stack.enter_context(wrappers.replaced_forward(embedding, MethodType(_look_up, embedding)))
            _this_thread.aliases = aliases
            stack.callback(delattr, _this_thread, "aliases")
        yield aliases


def _is_plain(layer: Any) -> bool:
    if getattr(getattr(layer, wrappers.forward_slot(layer), None), "__func__", None) is not nn.Embedding.forward:
        return False
    # Between calls ZeRO-3's weight is empty, and an alias would keep it from being freed.
    return layer.max_norm is None and not (layer.scale_grad_by_freq or layer.sparse) and layer.weight.numel() > 0


def _look_up(layer: Any, input: Tensor) -> Tensor:
    """One function for every call, so that a compiled model is not compiled anew."""
    weight = layer.weight
    if (
        torch.compiler.is_compiling()
        or (aliases := getattr(_this_thread, "aliases", None)) is None
        or type(weight) not in (Tensor, nn.Parameter)
        or not (weight.requires_grad and torch.is_grad_enabled())
        or torch_private.saves_through_hooks()  # a checkpoint would run the embedding's own forward the second time
    ):
        return nn.Embedding.forward(layer, input)
    # Equal ids all read the first of their rows. So torch sums their gradients as it always does, the other rows get
    # zeros, and the order in which a GPU adds the rows cannot matter. `unique` would wait for the device.
    ordered = input.flatten().sort().values
    rows, aliases[weight] = _RowsAndAlias.apply(aliases.get(weight, weight), ordered, layer.padding_idx)
    return F.embedding(torch.searchsorted(ordered, input.contiguous()), rows)


class _RowsAndAlias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids, ctx.padding_id = ids, padding_id
        return F.embedding(ids, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_alias: Tensor) -> tuple[Tensor, None, None]:
        if ctx.padding_id is not None:
            of_rows = of_rows.masked_fill(ctx.ids[:, None] == ctx.padding_id, 0)
        # Only our head reads the alias, and it gives its gradient away.
        return of_alias.index_add_(0, ctx.ids, of_rows), None, None
