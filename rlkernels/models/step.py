"""The walk: each call's backward follows its forward, and a trunk's follows those of its branches."""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from rlkernels.models.dispatch import PARTIAL
from rlkernels.models.distributed import replicas
from rlkernels.models.layouts import Contradiction
from rlkernels.models.plan import Call
from rlkernels.models.run import Finished, Read, Runner

Backward = Callable[[Tensor], object]


def forward_all(runner: Runner, read: Read, kept: Callable[[Finished], Finished] = lambda call: call) -> list[Finished]:
    """For a caller who wants no backward, or will run it later."""
    runner.holds_several_graphs = sum(call.with_graph for call in runner.calls) > 1
    return [
        kept(runner.forward(call, read, synchronised=call.with_graph and call is runner.calls[-1]))
        for call in runner.calls
    ]


def walk(
    runner: Runner,
    read: Read,
    loss_of: Callable[[Finished], Tensor],
    backward: Backward,
    before_first: Callable[[], None] = lambda: None,
    last_backward: Backward | None = None,
) -> None:
    """`loss_of` sees each sequence once, in the call that finishes it. `before_first` precedes any backward."""
    model, sharding = runner.setup.model, runner.setup.ranks.sharding
    backward = sharding.backward if backward is Tensor.backward else backward
    trunks: list[tuple[Tensor | None, Callable[[], None]]] = []
    n_backwards_left = sum(call.with_graph for call in runner.calls)

    def loss_of_call(call: Call) -> Tensor | None:
        finished = runner.forward(call, read)
        loss = finished.link + loss_of(finished)
        return loss if call.with_graph else None

    def run_backward(loss: Tensor | None, resume: Callable[[], None] = lambda: None) -> None:
        nonlocal n_backwards_left
        if loss is None:
            return
        if not runner.changed_gradients:
            before_first()
        runner.changed_gradients = True
        n_backwards_left -= 1
        resume()
        with torch.autocast(loss.device.type, enabled=False):
            if n_backwards_left:
                backward(loss)
            else:
                (last_backward or backward)(replicas.before_last_backward(model, loss))

    replicas.begin_step(model)
    try:
        for call, following in zip(runner.calls, [*runner.calls[1:], Call.idle(False)], strict=True):
            if following.depth > call.depth:
                trunks.append((loss_of_call(call), sharding.set_aside()))
                continue
            run_backward(loss_of_call(call))
            while len(trunks) > following.depth:
                run_backward(*trunks.pop())
    except BaseException as error:
        trunks.clear()
        sharding.abandon()
        if runner.changed_gradients and not isinstance(error, Contradiction):
            error.add_note(PARTIAL)
        traceback.clear_frames(error.__traceback__)  # their variables hold the graph
        raise
