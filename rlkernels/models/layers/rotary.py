"""Dynamic RoPE and LongRoPE choose their frequencies by the longest sequence of a call, for all its sequences.

Dynamic RoPE also keeps those of an earlier, longer call.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlkernels.models import patches


def _rescaling_modules(model: nn.Module) -> list[Any]:
    kinds = ((module, str(vars(module).get("rope_type"))) for module in model.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


def longest_unscaled(model: nn.Module) -> float:
    """Up to this length, a sequence's frequencies are those of any other, whatever ran before."""
    limits = [float("inf")]
    for module in _rescaling_modules(model):
        parameters = getattr(module.config, "rope_parameters", None) or vars(module.config)
        by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
        limits.append(module.config.max_position_embeddings - 1)
        limits += [each.get("original_max_position_embeddings") or limits[0] for each in (parameters, *by_layer_type)]
    return min(limits)


@contextmanager
def each_by_its_own_length(model: nn.Module, lengths: list[int], width: int) -> Iterator[None]:
    """Around a call on rows that are padded on the right."""
    with ExitStack() as stack:
        for module in _rescaling_modules(model):
            forward = functools.partial(_row_by_row, patches.own_forward(module), threading.get_ident(), lengths, width)
            stack.enter_context(patches.replaced_forward(module, forward))
        yield


@torch.compiler.disable
def _row_by_row(
    forward: Callable[..., Any],
    thread: int,
    lengths: list[int],
    width: int,
    states: Tensor,
    position_ids: Tensor,
    *args: Any,
    **keywords: Any,
) -> Any:
    if threading.get_ident() != thread:
        return forward(states, position_ids, *args, **keywords)
    positions = position_ids.expand(*position_ids.shape[:-2], len(lengths), -1)
    n_added = positions.shape[-1] - width  # a tuned prompt comes before the tokens
    columns = torch.arange(positions.shape[-1], device=positions.device)
    rows = []
    for length, row in zip(lengths, positions.split(1, -2), strict=True):
        forward(states, torch.zeros_like(row[..., :1]), *args, **keywords)  # makes it forget a longer row
        rows.append(forward(states, row * (columns < n_added + length), *args, **keywords))
    if isinstance(rows[0], Tensor):
        return torch.cat(rows, -3)
    return tuple(torch.cat(parts, -3) for parts in zip(*rows, strict=True))
