"""Runs calls of a model, and scores their positions from the head's input or, failing that, from its own logits."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlkernels._checks import check_flag
from rlkernels.models import head, wrappers

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


class Call(NamedTuple):
    inputs: dict[str, Any]
    shape: torch.Size  # of its positions
    sources: Tensor  # the flat indices of the positions that predict a scored token
    targets: Tensor  # the flat indices of those tokens, in the caller's batch
    routed: Tensor | None = None  # the flat index of each real token, if the routers' logits are wanted
    with_graph: bool = True
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def pick(self, values: Tensor, places: Tensor) -> Tensor:
        """From `[rows, positions, width]`. Positions that a model adds, such as a tuned prompt, come first."""
        return values[:, -self.shape[1] :].flatten(0, 1).index_select(0, places.to(values.device))


class Outcome(NamedTuple):
    results: list[tuple[Any, ...]]  # one of `from_hidden`, or one of `from_logits` a call
    is_from_hidden: bool
    router_logits: tuple[Tensor, ...]  # by layer, a row for each real token
    last_output: Any


def exclusive(model: nn.Module) -> AbstractContextManager[Any]:
    """Checks and calls alter the model while they run, so threads take turns."""
    return _locks.setdefault(wrappers.causal_lm(model), threading.RLock())


def all_targets(calls: Sequence[Call]) -> Tensor:
    return torch.cat([call.targets for call in calls])


def run(
    model: nn.Module,
    calls: Sequence[Call],
    from_hidden: Callable[[Tensor, head.Head], tuple[Any, ...]],
    from_logits: Callable[[Tensor, Tensor], tuple[Any, ...]],
    float32_head: bool,
) -> Outcome:
    """`from_hidden` gets one row for each of `all_targets`. `from_logits` gets a call's rows and its targets."""
    check_flag("float32_head", float32_head)
    # The first time, the model may have been changed since it was measured. The second time it depends on the data.
    for _ in range(2):
        if (transform := head.find_transform(model, calls[0].sources.device)) is None:
            break
        try:
            return _run_with_head(model, calls, transform, from_hidden, float32_head)
        except head.HeadChanged:
            pass
    else:
        head.give_up(model, "what it does to its logits depends on its input")
    return _run_with_logits(model, calls, from_logits, float32_head)


def _run_with_head(
    model: nn.Module,
    calls: Sequence[Call],
    transform: head.Transform,
    from_hidden: Callable[[Tensor, head.Head], tuple[Any, ...]],
    float32_head: bool,
) -> Outcome:
    """The earlier calls only collect their rows, so that the head runs once, and a loss sees the whole batch."""
    rows: list[Tensor] = []
    routers = []

    def work(hidden: Tensor, layer: head.Head) -> tuple[Any, ...]:
        picked = call.pick(hidden, call.sources)
        if call is not calls[-1]:
            return (picked,)
        picked = torch.cat([*rows, picked]) if rows else picked
        if not float32_head:
            return from_hidden(picked, layer)
        with torch.autocast(hidden.device.type, enabled=False):
            return from_hidden(picked, layer._replace(options=layer.options | {"logits_dtype": torch.float32}))

    for call in calls:
        with _running(call):
            result, output = head.call_with_head(model, _inputs(call), transform, work)
            rows.append(result[0])
            routers.append(_router_logits(call, output))
    return Outcome([result], True, _joined(routers), output)


def _run_with_logits(
    model: nn.Module,
    calls: Sequence[Call],
    from_logits: Callable[[Tensor, Tensor], tuple[Any, ...]],
    float32_head: bool,
) -> Outcome:
    inner = wrappers.causal_lm(model)
    # Where the model's forward changes the logits, it may count on having those of every position.
    can_trim = "logits_to_keep" in inspect.signature(type(inner).forward).parameters and not head.linear_layers(model)
    results, routers = [], []
    for call in calls:
        inputs, kept = _inputs(call), call
        if can_trim and len(call.sources):
            width = call.shape[1]
            columns, column_of = torch.unique(call.sources % width, return_inverse=True)
            inputs["logits_to_keep"] = columns - width
            sources = call.sources // width * len(columns) + column_of
            kept = call._replace(shape=torch.Size([call.shape[0], len(columns)]), sources=sources)
        with _running(call):
            with _in_float32(inner.get_output_embeddings()) if float32_head else nullcontext():
                output = wrappers.to_call(model)(**inputs)
            results.append(from_logits(kept.pick(wrappers.logits_of(model, output), kept.sources), call.targets))
            routers.append(_router_logits(call, output))
    return Outcome(results, False, _joined(routers), output)


def _inputs(call: Call) -> dict[str, Any]:
    return {"use_cache": False, "return_dict": True} | call.inputs


def _running(call: Call) -> ExitStack:
    with ExitStack() as stack:
        stack.enter_context(call.context())
        if not call.with_graph:
            stack.enter_context(torch.no_grad())
            # Autocast would hand the weights that it cast without a graph to the call that needs one.
            stack.callback(torch.clear_autocast_cache)
        return stack.pop_all()


def _in_float32(layer: nn.Module) -> AbstractContextManager[None]:
    if any(weight.dtype != torch.float32 for weight in layer.parameters()):
        raise ValueError("float32_head needs float32 weights in a head that is scored from its own logits")
    own = getattr(layer, wrappers.forward_slot(layer))

    def forward(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return own(hidden.float())

    return wrappers.replaced_forward(layer, forward)


def _router_logits(call: Call, output: Any) -> list[Tensor]:
    if call.routed is None:
        return []
    layers = getattr(output, "router_logits", None) or ()
    return [call.pick(logits.reshape(call.shape[0], -1, logits.shape[-1]), call.routed) for logits in layers]


def _joined(routers: list[list[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*routers, strict=True)))
