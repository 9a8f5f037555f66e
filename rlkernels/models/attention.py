"""Attention over a prefix tree, inside a model that knows nothing of trees.

While a tree is scored, Transformers' mask builders return a `_TreeMask`. The model hands it to each layer like any
mask, also when a checkpointed layer runs again, and the attention function that receives one attends branch by branch.
Both registries are wrapped once, and the wrappers pass every other call on.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import modeling_utils

from rlkernels.models.batch import to_device
from rlkernels.models.tree import Span, Tree

_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_BEYOND_SDPA = {"softcap": "a softcap", "s_aux": "sinks"}
_TENSORS_FOR_ANY_LAYOUT = ("position_ids", "cache_position", "s_aux")
_LARGEST_FLASH_HEAD = 256
_OWN_ATTENTION = "it does not leave its attention to Transformers' attention interface"

_this_thread = threading.local()


class NotATree(Exception):
    """The model's attention cannot run on a tree. The message says why."""


@contextmanager
def attending(tree: Tree) -> Iterator[None]:
    """Around a call of a model on the tree's row."""
    _wrap_registries()
    masks: list[_TreeMask] = []
    _this_thread.tree = tree, masks
    try:
        yield
    except (AttributeError, TypeError) as error:
        if _TreeMask.__name__ not in str(error):
            raise
        raise NotATree(_OWN_ATTENTION) from error
    finally:
        del _this_thread.tree
    if not any(mask.is_used for mask in masks):
        raise NotATree(_OWN_ATTENTION)


@functools.cache
def _wrap_registries() -> None:
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    if not hasattr(functions, "get_interface"):
        raise NotATree("this version of Transformers is too old")
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    find = functions.get_interface

    def get_interface(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_attend, name, find(name, default))

    functions.get_interface = get_interface
    for name in set(_IMPLEMENTATIONS) & set(builders):
        builders[name] = functools.partial(_build_mask, builders[name])


def _build_mask(build: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    if getattr(_this_thread, "tree", None) is None:
        return build(*args, **keywords)
    return _tree_mask(*args, **keywords)


def _attend(name: str, own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    mask = args[4] if len(args) > 4 else keywords.get("attention_mask")
    if not isinstance(mask, _TreeMask):
        return own(*args, **keywords)
    return _attend_to_tree(own if name == "eager" else None, *args, **keywords), None


@torch.compiler.disable
def _tree_mask(
    *, kv_length: int, mask_function: Any, allow_is_causal_skip: bool = True, local_size: int | None = None, **_: Any
) -> "_TreeMask":
    from transformers.masking_utils import causal_mask_function

    tree, masks = _this_thread.tree
    if kv_length != len(tree.token_ids):
        raise NotATree("it adds tokens of its own")
    # Transformers allows the skip only where the mask is causal, within `local_size` if that is given.
    if not allow_is_causal_skip or (local_size is None and mask_function is not causal_mask_function):
        raise NotATree("its attention mask is neither causal nor a causal window")
    masks.append(_TreeMask(tree, mask_function, local_size))
    return masks[-1]


class _TreeMask:
    """One of the model's masks, for a tree. The layers that use it share its tensors."""

    def __init__(self, tree: Tree, may_attend: Callable[..., Tensor], window: int | None) -> None:
        self.runs, self._keys = tree.attention(window)
        self.is_used = False
        self._may_attend, self._window = may_attend, window
        self._tensors: dict[Any, Tensor] = {}

    def gather(self, states: Tensor) -> Tensor:
        """The keys or values of every span, from those of the row."""
        if self._keys is None:
            return states
        if states.device not in self._tensors:
            self._tensors[states.device] = to_device(self._keys, states.device)
        return states.index_select(0, self._tensors[states.device])

    def is_causal(self, span: Span) -> bool:
        return self._window is None or span.end <= self._window

    def additive(self, span: Span, like: Tensor) -> Tensor:
        """The model's own pattern at the span's positions."""
        if (key := (span, like.dtype, like.device)) not in self._tensors:
            keys = torch.arange(span.first_key, span.end, device=like.device)
            zero = keys.new_zeros(())
            allowed = self._may_attend(zero, zero, keys[span.start - span.first_key :, None], keys)
            self._tensors[key] = like.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)[None, None]
        return self._tensors[key]


@torch.compiler.disable
def _attend_to_tree(
    eager: Callable[..., Any] | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _TreeMask,
    **keywords: Any,
) -> Tensor:
    """From `[1, heads, N, width]` to `[1, N, heads, width]`. A model that is set to `eager` keeps its own function."""
    mask, mask.is_used = attention_mask, True
    for name, setting in keywords.items():
        if isinstance(setting, Tensor) and name not in _TENSORS_FOR_ANY_LAYOUT:
            raise NotATree(f"its attention reads {name}")
    for name, feature in _BEYOND_SDPA.items():
        if eager is None and keywords.get(name) is not None:
            raise NotATree(f"its attention has {feature}, which on a tree needs attn_implementation='eager'")

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    query_sizes = [count * (span.end - span.start) for span, count in mask.runs]
    key_sizes = [count * (span.end - span.first_key) for span, count in mask.runs]
    pieces = query.split(query_sizes), mask.gather(key).split(key_sizes), mask.gather(value).split(key_sizes)
    outputs = []
    for (span, count), *states in zip(mask.runs, *pieces, strict=True):
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in states)
        if eager is None:
            output = _sdpa(q, k, v, mask, span, keywords.get("dropout", 0.0), keywords.get("scaling")).transpose(1, 2)
        else:
            output = eager(module, q, k, v, mask.additive(span, q), **keywords)[0]
        outputs.append(output.flatten(0, 1))
    return (outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs))[None]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: _TreeMask, span: Span, dropout: float, scale: float | None) -> Tensor:
    causal = mask.is_causal(span)
    bias: Tensor | None
    if causal and span.start == 0:
        bias = None
    elif causal and _has_lower_right_kernels(q):
        bias = causal_lower_right(q.shape[2], k.shape[2])
    else:
        bias = mask.additive(span, q)
    # On a GPU only FlashAttention takes grouped heads; the other fused kernel needs them repeated.
    takes_flash = causal and q.itemsize == 2 and k.shape[3] == v.shape[3] <= _LARGEST_FLASH_HEAD
    if q.shape[1] != k.shape[1] and not (q.is_cpu or takes_flash):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=grouped
    )


def _has_lower_right_kernels(query: Tensor) -> bool:
    """Elsewhere torch would build that mask anew in each layer."""
    return query.is_cuda
