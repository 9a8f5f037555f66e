"""Finds a model's head, measures what the model does to its logits, and works in the head's place.

The model's own `forward` always runs, because wrappers arm their hooks there. For that call the head's `forward` is
ours: it scores the hidden states and returns three rows of known logits. What the model then makes of those rows shows
its scale and its softcap, or that it does something else. They are compared on every call, so a later change is seen.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import patches, wrappers
from rlkernels.models.batch import to_device
from rlkernels.models.distributed import replicas
from rlkernels.models.layouts import HeadChanged
from rlkernels.ops.arguments import FLOAT_DTYPES, is_dtensor

# Too small for a cap to bend, of the size of real logits, and large enough to reach any cap. float16 holds them all.
_MAGNITUDES = (2.0**-10, 2.0**5, 2.0**14)
_TOLERANCE, _HALF_ROUNDINGS = 1e-5, 2
_SAMPLE_TOKENS = 4


class Head(NamedTuple):
    """The arguments of `linear_logprobs` that give the model's own logits."""

    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None
    logits_dtype: torch.dtype | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Head":
        return self._replace(weight=change(self.weight), bias=None if self.bias is None else change(self.bias))

    def precision(self) -> AbstractContextManager[Any]:
        """Around an op on this head. Autocast would round the operands of a head in float32."""
        return nullcontext() if self.logits_dtype is None else torch.autocast(self.weight.device.type, enabled=False)


class Transform(NamedTuple):
    """What a model does to its head's logits, and so to the known rows."""

    n_tokens: int  # the rows of the weight beyond these are padding
    scale: float
    softcap: float | None
    of_known_logits: Tensor

    def still_holds(self, logits: Tensor) -> bool:
        expected = self.of_known_logits
        return logits.shape == expected.shape and torch.allclose(logits.to(expected), expected, _TOLERANCE, atol=0.0)

    def head(self, layer: Any, in_float32: bool) -> Head:
        weight, bias = layer.weight, layer.bias
        if self.n_tokens < len(weight):
            weight, bias = weight[: self.n_tokens], None if bias is None else bias[: self.n_tokens]
        return Head(weight, bias, self.scale, self.softcap, torch.float32 if in_float32 else None)


class HeadTap:
    """Takes the place of one model's head. It serves every call, so that a compiled model is not compiled anew."""

    def __init__(self) -> None:
        self.results: list[tuple[Any, ...]] = []  # one for each time that the head ran
        self.known_logits = torch.empty(0)
        self._thread: int | None = None
        self._work: Callable[[Any, Tensor], tuple[Any, ...]] | None = None

    @contextmanager
    def installed(self, model: nn.Module, work: Callable[[Any, Tensor], tuple[Any, ...]]) -> Iterator[None]:
        """Around a call of the model, in which `work(layer, hidden)` runs."""
        self.results, self._thread, self._work = [], threading.get_ident(), work
        try:
            with ExitStack() as stack:
                for layer in linear_layers(model):
                    stack.enter_context(patches.replaced_forward(layer, MethodType(self._forward, layer)))
                yield
        finally:
            self.results, self._thread, self._work = [], None, None

    @torch.compiler.disable
    def _forward(self, layer: Any, hidden: Tensor) -> Tensor:
        if threading.get_ident() != self._thread or self._work is None:
            return nn.Linear.forward(layer, hidden)
        self.results.append(self._work(layer, hidden))
        self.known_logits = _known_logits(layer.weight)
        return _Follows.apply(self.known_logits, False, *filter(_has_graph, self.results[-1]))

    def result_after(self, logits: Tensor) -> tuple[Any, ...]:
        """What the work returned, with a backward that starts at the model's `logits`."""
        return tuple(following(x, logits) if _has_graph(x) else x for x in self.results[0])


class Reader(NamedTuple):
    """Calls a model, and hands rows of its hidden states with its head to some work, or else rows of its logits."""

    tap: HeadTap
    transform: Transform | None
    in_float32: bool = False

    def call(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        places: np.ndarray,
        work: Callable[[Tensor, Head | None], tuple[Any, ...]],
        width: int | None = None,
    ) -> tuple[tuple[Any, ...], Any]:
        """The result of the work on the rows at `places` of the flattened `input_ids`, and the model's output.

        `width` is for a model that keeps only so many of its positions, as under sequence parallelism.
        """
        inputs, width = {"use_cache": False, "return_dict": True} | inputs, width or inputs["input_ids"].shape[1]
        if (transform := self.transform) is None:
            return self._call_for_logits(model, inputs, width, places, work)

        def in_head(layer: Any, hidden: Tensor) -> tuple[Any, ...]:
            return work(rows_at(hidden, width, places), transform.head(layer, self.in_float32))

        with self.tap.installed(model, in_head):
            logits = wrappers.logits_of(model, output := model(**inputs))
            if len(self.tap.results) != 1 or not transform.still_holds(logits):
                raise HeadChanged("what it does to its logits has changed")
            return self.tap.result_after(logits), output

    def _call_for_logits(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        width: int,
        places: np.ndarray,
        work: Callable[[Tensor, Head | None], tuple[Any, ...]],
    ) -> tuple[tuple[Any, ...], Any]:
        parameters = inspect.signature(type(wrappers.causal_lm(model)).forward).parameters
        # With a plain head we are here because the logits are changed later, which may need those of every position.
        if "logits_to_keep" in parameters and not linear_layers(model):
            columns, column_of = np.unique(places % width if len(places) else [0], return_inverse=True)
            inputs["logits_to_keep"] = to_device(columns - width, inputs["input_ids"].device)
            places, width = places // width * len(columns) + column_of[: len(places)], len(columns)
        with _own_head_in_float32(model) if self.in_float32 else nullcontext():
            output = model(**inputs)
        return work(rows_at(wrappers.logits_of(model, output), width, places), None), output


def rows_at(values: Tensor, width: int, places: np.ndarray) -> Tensor:
    """From `[rows, positions, ...]`. What a model adds to the `width` given, such as a tuned prompt, comes first."""
    n_added = values.shape[1] - width
    return values.flatten(0, 1).index_select(0, to_device(places + (places // width + 1) * n_added, values.device))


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
    weight = layer.weight
    is_unquantised = (type(weight) in (Tensor, nn.Parameter) or is_dtensor(weight)) and weight.dtype in FLOAT_DTYPES
    return getattr(patches.own_forward(layer), "__func__", None) is nn.Linear.forward and is_unquantised


def measure(model: nn.Module, tap: HeadTap, device: torch.device) -> Transform | str:
    """The transform, or the reason why there is none. It calls the model once, and must not have a graph."""
    ids = wrappers.sample_ids(model, _SAMPLE_TOKENS).to(device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}

    def sees_all_positions(_layer: Any, hidden: Tensor) -> tuple[bool]:
        # A trainable scale or bias after the head may be neutral today. From here on it would leave a graph.
        torch.set_grad_enabled(True)
        return (hidden.dim() == 3 and hidden.shape[1] >= _SAMPLE_TOKENS,)

    with torch.no_grad(), replicas.unsynchronised(model), tap.installed(model, sees_all_positions):
        output = wrappers.to_call(model)(**inputs)
        if tap.results != [(True,)]:
            return "it does not call its head once on all positions"
    logits = wrappers.logits_of(model, output)
    transform = None if logits.requires_grad else _fit(tap.known_logits.to(logits.device), logits)
    return transform or "it changes its logits by more than a fixed scale and a softcap"


def _known_logits(weight: Tensor) -> Tensor:
    """`[1, 3, V]`, none of them 0. They have eight bits, so that a wrapper's cast to bfloat16 leaves them whole."""
    column = torch.arange(len(weight), device=weight.device)
    pattern = (256 - column * 37 % 255) * (1 - column % 2 * 2) / 256
    pattern = pattern.to(torch.promote_types(weight.dtype, torch.float32))
    return torch.stack([pattern * magnitude for magnitude in _MAGNITUDES])[None]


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


@contextmanager
def _own_head_in_float32(model: nn.Module) -> Iterator[None]:
    layer, thread = wrappers.causal_lm(model).get_output_embeddings(), threading.get_ident()
    if any(weight.dtype != torch.float32 for weight in layer.parameters()):
        raise ValueError("float32_head needs float32 weights in a head that is scored from its own logits")
    own = patches.own_forward(layer)

    def forward(hidden: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return own(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return own(hidden.float())

    with patches.replaced_forward(layer, forward):
        yield


def following(value: Tensor, *outputs: Tensor) -> Tensor:
    """A copy of `value` whose backward also gives zeros to these outputs of the model, where its wrappers wait."""
    return _Follows.apply(value, True, *filter(_has_graph, outputs))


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
