"""Finds a model's head, measures what the model does to its logits, and scores in the head's place.

The model's own `forward` always runs, because wrappers arm their hooks there. For that call the head's `forward` is
ours: it scores the hidden states and returns three rows of known logits. What the model then makes of those rows shows
its scale and its softcap, or that it does something else. They are compared on every call, so a later change is seen.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlkernels.models import tied_embedding, wrappers
from rlkernels.ops.arguments import FLOAT_DTYPES, is_dtensor

_CHECK_TOKENS = 4
# Too small for a cap to bend, of the size of real logits, and large enough to reach any cap. float16 holds them all.
_MAGNITUDES = (2.0**-10, 2.0**5, 2.0**14)
_TOLERANCE, _HALF_ROUNDINGS = 1e-5, 2


class Transform(NamedTuple):
    """What a model does to its head's logits, and so to the known rows."""

    n_tokens: int  # the rows of the weight beyond these are padding
    scale: float
    softcap: float | None
    of_known_logits: Tensor

    def still_holds(self, logits: Tensor) -> bool:
        expected = self.of_known_logits
        return logits.shape == expected.shape and torch.allclose(logits.to(expected), expected, _TOLERANCE, atol=0.0)


class Head(NamedTuple):
    """The arguments of `linear_logprobs` that give the model's own logits."""

    weight: Tensor
    options: dict[str, Any]


class HeadChanged(Exception):
    """The model no longer treats its logits as it did when it was measured."""


_transforms: WeakKeyDictionary[nn.Module, Transform | None] = WeakKeyDictionary()
_this_thread = threading.local()


def linear_layers(model: nn.Module) -> list[nn.Module]:
    """The layers of which one runs as the whole head, or none if the head is more than a matrix and a bias."""
    head = wrappers.causal_lm(model).get_output_embeddings()
    # PEFT's modules_to_save keeps a copy of the layer for each adapter.
    is_switch = hasattr(head, "original_module") and hasattr(head, "modules_to_save")
    layers = [head.original_module, *head.modules_to_save.values()] if is_switch else [head]
    return layers if all(map(_is_plain, layers)) else []


def _is_plain(layer: Any) -> bool:
    if not isinstance(layer, nn.Linear):
        return False
    forward, weight = getattr(layer, wrappers.forward_slot(layer)), layer.weight
    is_unquantised = (type(weight) in (Tensor, nn.Parameter) or is_dtensor(weight)) and weight.dtype in FLOAT_DTYPES
    return getattr(forward, "__func__", None) is nn.Linear.forward and is_unquantised


def find_transform(model: nn.Module, device: torch.device) -> Transform | None:
    """None if the model must be scored from its own logits."""
    inner = wrappers.causal_lm(model)
    if not linear_layers(model):
        _log_own_logits(model, "its head is not a plain nn.Linear")
        return None
    if inner not in _transforms:
        if isinstance(found := _measure(model, device), str):
            give_up(model, found)
        else:
            _transforms[inner] = found
    return _transforms[inner]


def give_up(model: nn.Module, reason: str) -> None:
    _log_own_logits(model, reason)
    _transforms[wrappers.causal_lm(model)] = None


def call_with_head(
    model: nn.Module, inputs: dict[str, Any], transform: Transform, work: Callable[[Tensor, Head], tuple[Any, ...]]
) -> tuple[tuple[Any, ...], Any]:
    """Calls the model, and `work(hidden, head)` in place of its head. Returns both results."""
    results: list[tuple[Any, ...]] = []

    def stand_in(layer: Any, hidden: Tensor) -> Tensor:
        weight, bias = aliases.get(layer.weight, layer.weight), layer.bias
        known = _known_logits(weight)
        if transform.n_tokens < len(weight):
            weight, bias = weight[: transform.n_tokens], None if bias is None else bias[: transform.n_tokens]
        options = {"bias": bias, "logit_scale": transform.scale, "softcap": transform.softcap}
        results.append(work(hidden, Head(weight, options)))
        return _Follows.apply(known, False, *filter(_has_graph, results[-1]))

    with tied_embedding.sharing_gradient(model, linear_layers(model)) as aliases:
        output = _call(model, inputs, stand_in)
    logits = wrappers.logits_of(model, output)
    if len(results) != 1 or not transform.still_holds(logits):
        _transforms.pop(wrappers.causal_lm(model), None)
        raise HeadChanged
    return tuple(_Follows.apply(x, True, logits) if _has_graph(x) else x for x in results[0]), output


def _has_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Follows(torch.autograd.Function):
    """A copy of `value` that the backward visits before `others`.

    The scores follow the model's logits, which follow the scores as they were in the head. So the hooks that wrappers
    put on the logits, to gather weights or to find the parameters in use, act before the head's backward as usual.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, send_zeros: bool, *others: Tensor) -> Tensor:
        ctx.gradients = [torch.zeros_like(other) if send_zeros else None for other in others]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *ctx.gradients


def _call(model: nn.Module, inputs: dict[str, Any], stand_in: Callable[[Any, Tensor], Tensor]) -> Any:
    with ExitStack() as stack:
        for layer in linear_layers(model):
            stack.enter_context(wrappers.replaced_forward(layer, MethodType(_head_forward, layer)))
        _this_thread.stand_in = stand_in
        stack.callback(delattr, _this_thread, "stand_in")
        return wrappers.to_call(model)(**inputs)


@torch.compiler.disable
def _head_forward(layer: Any, hidden: Tensor) -> Tensor:
    """One function for every call, so that a compiled model is not compiled anew. Other threads get real logits."""
    return getattr(_this_thread, "stand_in", nn.Linear.forward)(layer, hidden)


def _known_logits(weight: Tensor) -> Tensor:
    """`[1, 3, V]`, none of them 0. They have eight bits, so that a wrapper's cast to bfloat16 leaves them whole."""
    column = torch.arange(len(weight), device=weight.device)
    pattern = (256 - column * 37 % 255) * (1 - column % 2 * 2) / 256
    pattern = pattern.to(torch.promote_types(weight.dtype, torch.float32))
    return torch.stack([pattern * magnitude for magnitude in _MAGNITUDES])[None]


def _measure(model: nn.Module, device: torch.device) -> Transform | str:
    """The transform, or the reason why there is none."""
    known: list[Tensor] = []

    def stand_in(layer: Any, hidden: Tensor) -> Tensor:
        if hidden.dim() == 3 and hidden.shape[1] >= _CHECK_TOKENS:
            known.append(_known_logits(layer.weight))
        # A trainable scale or bias after the head may be neutral today. From here on it would leave a graph.
        torch.set_grad_enabled(True)
        return _known_logits(layer.weight)

    with wrappers.checking(model, device):
        ids = wrappers.sample_ids(model, _CHECK_TOKENS, device)[None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        try:
            logits = wrappers.logits_of(model, _call(model, inputs, stand_in))
        except Exception as error:
            return f"its head could not be checked ({wrappers.failure(error)})"
        if len(known) != 1:
            return "it does not call its head once on all positions"
        if logits.requires_grad or (transform := _fit(known[0].to(logits.device), logits)) is None:
            return "it changes its logits by more than a fixed scale and a softcap"
    return transform


def _fit(known: Tensor, logits: Tensor) -> Transform | None:
    if logits.shape[:2] != known.shape[:2] or logits.shape[2] > known.shape[2]:
        return None
    before, after = known[0, :, : logits.shape[2]].double(), logits[0].double()

    def slope(values: Tensor) -> float:
        return float(values @ before[0] / (before[0] @ before[0]))

    largest = float(after[-1].abs().max())
    softcap = largest if largest < 0.9 * slope(after[0]) * _MAGNITUDES[-1] else None
    scale = slope(after[0] if softcap is None else softcap * (after[0] / softcap).atanh())
    if not scale > 0:
        return None
    expected = before * scale if softcap is None else softcap * (before * scale / softcap).tanh()
    # A wrapper may have rounded the logits to half precision, and another may have widened them again.
    halves = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(after.to(dtype).double(), after)]
    tolerance = _HALF_ROUNDINGS * torch.finfo(halves[0]).eps if halves else _TOLERANCE
    if not torch.allclose(after, expected, tolerance, atol=0.0):
        return None
    return Transform(logits.shape[2], scale, softcap, logits.to(known.dtype))


def _log_own_logits(model: nn.Module, reason: str) -> None:
    wrappers.log_once(model, logging.WARNING, f"is scored from its own logits, which takes more memory: {reason}")
