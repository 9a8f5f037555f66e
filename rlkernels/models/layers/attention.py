"""Attention on a packed row, inside a model that knows nothing of trees.

The model asks Transformers for its masks as usual, and gets a `RowMask` for each. It hands that to its layers like any
mask, also when a checkpointed layer runs again, so the row reaches each attention function as an argument.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlkernels.backends.tree_interface import LARGEST_HEAD
from rlkernels.models.layers.held import HeldPath
from rlkernels.models.layouts import Layout, Unsupported
from rlkernels.ops.tree.prefix_tree import PrefixTree, tree_of_row
from rlkernels.ops.tree.tree_attention import tree_attention
from rlkernels.ops.tree.varlen import has_varlen_attention, varlen_attention

OWN_ATTENTION = "it does not leave its attention to Transformers' attention interface"
RECURRENT_ROW = "rlkernels_row"  # the keyword of the forward that carries the row to recurrent layers
_TENSORS_FOR_ANY_LAYOUT = ("position_ids", "cache_position", "s_aux")
_OF_THE_WHOLE_ROW = ("position_ids", "cache_position", RECURRENT_ROW)
# cuDNN would build and keep a plan for every length.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _MaskWasRead(Unsupported, AttributeError):
    """Wrappers ask any argument for attributes, and expect to be told no."""


class Row:
    """The tokens of one call in depth-first order, and what the model's layers have done with them."""

    def __init__(self, token_ids: np.ndarray, positions: np.ndarray, path: HeldPath, is_trunk: bool) -> None:
        self.token_ids, self.positions, self.path, self.is_trunk = token_ids, positions, path, is_trunk
        self.n_ancestors = int(positions[0])
        self.offsets = np.append(np.flatnonzero(np.diff(positions, prepend=-2) != 1), len(positions))
        self.shares = is_trunk or bool(positions[self.offsets[:-1]].any())
        self.tree: Callable[[torch.device], PrefixTree] = functools.cache(
            functools.partial(tree_of_row, token_ids, positions)
        )
        self.entered: set[nn.Module] = set()
        self.shortest_chunk = float("inf")  # of attention that is confined to chunks
        self.takes_varlen = True
        self.is_first_pass = True  # and not that of a checkpoint
        self.attention_inputs: list[Tensor] | None = None  # of each layer, if a trial asks for them

    def enter(self, layer: nn.Module, *lengths: int) -> None:
        """For each layer that mixes tokens, with the number of tokens in each of its inputs."""
        if any(length != len(self.token_ids) for length in lengths):
            raise Unsupported("it adds tokens of its own")
        if self.is_trunk and self.is_first_pass and layer in self.entered:
            raise Unsupported("it runs a layer more than once", Layout.SHARED)
        self.entered.add(layer)

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        ids, positions = self.tree(device).token_ids[None], self.tree(device).positions[None]
        # Without a mask, Transformers would read the positions as sequences that are merely packed.
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}


class RowMask:
    """Stands for one of the model's masks. `build` is the model's own builder, and `request` what it was to get."""

    def __init__(self, row: Row, build: Callable[..., Any], request: dict[str, Any]) -> None:
        from transformers.masking_utils import causal_mask_function

        may_attend, size = request["mask_function"], request.get("local_size")
        if request["kv_length"] != len(row.token_ids):
            raise Unsupported("it adds tokens of its own")
        # Transformers allows the skip only where the mask is causal, within `local_size` if that is given.
        if not request.get("allow_is_causal_skip", True) or (size is None and may_attend is not causal_mask_function):
            raise Unsupported("its attention mask is neither causal nor a causal window")
        self.row, self.window, self.chunk = row, size, float("inf")
        # A window reaches back across a multiple of its size, and a chunk does not.
        if size is not None and size > 1 and not may_attend(*torch.tensor([0, 0, size, size - 1]).unbind()):
            self.window, self.chunk = None, size
        self.of_length = functools.cache(
            lambda length: build(**request | {"q_length": length, "kv_length": length, "attention_mask": None})
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskWasRead(OWN_ATTENTION)

    def __getitem__(self, index: Any) -> NoReturn:
        raise Unsupported(OWN_ATTENTION)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(OWN_ATTENTION)


@torch.compiler.disable
def attend(
    own: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: RowMask,
    **keywords: Any,
) -> Tensor:
    """From `[1, heads, N, width]` to `[1, N, heads, width]`. `own` is the model's own attention function."""
    mask, row = attention_mask, attention_mask.row
    for name, setting in keywords.items():
        if isinstance(setting, Tensor) and name not in _TENSORS_FOR_ANY_LAYOUT:
            raise Unsupported(f"its attention reads {name}")
    row.enter(module, query.shape[2], key.shape[2])
    if row.attention_inputs is not None:
        row.attention_inputs += query, key, value
    row.shortest_chunk = min(row.shortest_chunk, mask.chunk)

    if obstacle := _beyond_the_kernel(query, value, mask, keywords):
        if row.shares:
            raise Unsupported(f"its attention has {obstacle}", Layout.PACKED)
        return _each_sequence(own, module, query, key, value, mask, keywords)

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    options = {"scale": keywords.get("scaling"), "window": mask.window}
    extras = {"softcap": keywords.get("softcap"), "sinks": keywords.get("s_aux")}
    is_plain = all(extra is None for extra in extras.values())
    takes_varlen = is_plain and has_varlen_attention(query, key, value, window=mask.window)
    row.takes_varlen &= takes_varlen
    if takes_varlen and not row.shares:
        offsets = torch.from_numpy(row.offsets).to(query.device, torch.int32, non_blocking=True)
        return varlen_attention(query, key, value, offsets, int(np.diff(row.offsets).max()), **options)[None]

    ancestors = None
    if row.is_trunk or row.n_ancestors:
        if row.is_trunk and row.is_first_pass:
            row.path.leave((module, "key"), key, row.n_ancestors)
            row.path.leave((module, "value"), value, row.n_ancestors)
        key, keys_above = row.path.joined((module, "key"), key, row.n_ancestors, row.is_trunk)
        value, values_above = row.path.joined((module, "value"), value, row.n_ancestors, row.is_trunk)
        ancestors = (keys_above, values_above) if row.n_ancestors else None
    return tree_attention(query, key, value, row.tree(query.device), ancestors=ancestors, **options, **extras)[None]


def _beyond_the_kernel(query: Tensor, value: Tensor, mask: RowMask, keywords: dict[str, Any]) -> str | None:
    if keywords.get("dropout"):
        return "dropout"
    if mask.row.positions.max() >= mask.chunk:
        return f"chunks of {mask.chunk} tokens"
    if max(query.shape[-1], value.shape[-1]) > LARGEST_HEAD:
        return f"heads that are wider than {LARGEST_HEAD}"
    return None


def _each_sequence(
    own: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: RowMask,
    keywords: dict[str, Any],
) -> Tensor:
    lengths = np.diff(mask.row.offsets).tolist()
    keywords = {name: setting for name, setting in keywords.items() if name not in _OF_THE_WHOLE_ROW}
    pieces = zip(*(states.split(lengths, 2) for states in (query, key, value)), strict=True)
    with sdpa_kernel(_WITHOUT_CUDNN):
        return torch.cat([own(module, *qkv, mask.of_length(qkv[0].shape[2]), **keywords)[0] for qkv in pieces], 1)
