"""Everything that we change in Transformers or in a model. Each change passes all other callers on.

For the rest of the process, the mask builder and the attention function of a model's `attn_implementation` are
registered again, inside a wrapper. Under `eager`, which has no entry, the family's `eager_attention_forward` is
wrapped. The model's setting stays as it is, so it holds for other threads and when a checkpointed layer runs again.
The family's functions for recurrent and convolutional layers are wrapped in the same way. Where each layer holds its
own, the `forward` of its class is wrapped instead.

For one call, the `forward` of the head or of a rotary embedding is replaced, and settings of modules are overridden.
"""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils

from rlkernels.models.layers import attention, recurrent
from rlkernels.models.layers.attention import RECURRENT_ROW, Row, RowMask
from rlkernels.models.layouts import Unsupported
from rlkernels.models.plan import Call

# Transformers hands a mask builder none of the forward's keywords.
_this_thread = threading.local()
_registering = threading.Lock()


@contextmanager
def on_row(causal_lm: Any, row: Row) -> Iterator[None]:
    """Around a call of the model on the row."""
    with _registering:
        _register(causal_lm)
    _this_thread.row = row
    try:
        yield
    finally:
        del _this_thread.row
        row.is_first_pass = False
    if not row.entered:
        raise Unsupported(attention.OWN_ATTENTION)


@contextmanager
def outside_the_row() -> Iterator[None]:
    row, _this_thread.row = getattr(_this_thread, "row", None), None
    try:
        yield
    finally:
        _this_thread.row = row


def recurrent_inputs(causal_lm: Any, row: Row, call: Call) -> dict[str, Any]:
    """The further keyword of a call on the row, which only a model with recurrent or convolutional layers gets."""
    if not has_recurrent_layers(causal_lm):
        return {}
    with _registering:
        for family, name in itertools.product(_recurrent_families(causal_lm), recurrent.ON_A_ROW):
            if name in family and not _is_wrapped(family[name]):
                family[name] = functools.partial(recurrent.follow_row, name, family[name])
        for kind in _layers_with_own_functions(causal_lm):
            if not _is_wrapped(forward := vars(kind)["forward"]):
                kind.forward = functools.partialmethod(recurrent.follow_row_in_layer, forward)
    return {RECURRENT_ROW: recurrent.RecurrentRow(row, row.path.recurrent_states(call))}


def has_recurrent_layers(causal_lm: Any) -> bool:
    return bool(_recurrent_families(causal_lm) or _layers_with_own_functions(causal_lm))


def _layers_with_own_functions(causal_lm: Any) -> set[Any]:
    layers = (module for module in causal_lm.modules() if vars(module).keys() >= recurrent.FUNCTIONS_OF_A_LAYER)
    return {type(layer) for layer in layers if "forward" in vars(type(layer))}


def _recurrent_families(causal_lm: Any) -> list[dict[str, Any]]:
    """Every such layer that we know has a convolution. Some members of these families have none."""
    if not any(isinstance(module, nn.Conv1d) for module in causal_lm.modules()):
        return []
    return [family for family in _families(causal_lm) if recurrent.CONVOLUTION in family]


def _families(causal_lm: Any) -> list[dict[str, Any]]:
    """The globals of each file that defines a part of the model."""
    names = {kind.__module__ for own in set(map(type, causal_lm.modules())) for kind in own.__mro__}
    return [vars(sys.modules[name]) for name in names if name in sys.modules]


def _register(causal_lm: Any) -> None:
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    if not hasattr(functions, "get_interface"):
        raise Unsupported("this version of Transformers is too old")
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    name = causal_lm.config.get_text_config()._attn_implementation
    for registry, wrapper in ((builders, _build_mask), (functions, _attend)):
        if name in registry and not _is_wrapped(registry[name]):
            registry.register(name, functools.partial(wrapper, registry[name]))
    if name not in functions:
        for family in _families(causal_lm):
            if (eager := family.get("eager_attention_forward")) and not _is_wrapped(eager):
                family["eager_attention_forward"] = functools.partial(_attend, eager)


def _is_wrapped(function: Callable[..., Any]) -> bool:
    return getattr(function, "func", None) in (
        _build_mask,
        _attend,
        recurrent.follow_row,
        recurrent.follow_row_in_layer,
    )


def _build_mask(build: Callable[..., Any], *args: Any, **request: Any) -> Any:
    if getattr(_this_thread, "row", None) is None:
        return build(*args, **request)
    return _row_mask(build, request)


@torch.compiler.disable
def _row_mask(build: Callable[..., Any], request: dict[str, Any]) -> RowMask:
    return RowMask(_this_thread.row, build, request)


def _attend(own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    mask = args[4] if len(args) > 4 else keywords.get("attention_mask")
    if isinstance(mask, RowMask):
        return attention.attend(own, *args, **keywords), None
    return own(*args, **keywords)


@contextmanager
def eager_attention(causal_lm: Any) -> Iterator[None]:
    config = causal_lm.config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = own


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It builds and keeps a plan for each shape, which takes up to a second."""
    if not torch.backends.cuda.cudnn_sdp_enabled():  # the user or another thread has seen to it
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


@contextmanager
def with_a_pad_token(config: Any) -> Iterator[None]:
    """A classifier refuses several rows without one, which it needs only for an output that we do not read."""
    if getattr(config, "pad_token_id", 0) is not None:
        yield
        return
    config.pad_token_id = 0
    try:
        yield
    finally:
        config.pad_token_id = None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, _forward_slot(module))


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """`forward` runs inside the module's hooks, where a sharded model's weights are whole."""
    slot = _forward_slot(module)
    previous = vars(module).get(slot)
    vars(module)[slot] = forward
    try:
        yield
    finally:
        if previous is None:
            del vars(module)[slot]
        else:
            vars(module)[slot] = previous


def _forward_slot(module: nn.Module) -> str:
    """Accelerate wraps `forward` to bring offloaded weights in, and keeps the real one under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


@contextmanager
def turned_off(flag: str, modules: Iterable[nn.Module]) -> Iterator[None]:
    changed = [module for module in modules if vars(module).get(flag) is True]
    try:
        for module in changed:
            vars(module)[flag] = False
        yield
    finally:
        for module in changed:
            vars(module)[flag] = True
