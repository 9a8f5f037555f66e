"""The walk: each call's backward follows its forward, and a trunk's follows those of its branches."""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from rlkernels.models import wrappers
from rlkernels.models.dispatch import PARTIAL
from rlkernels.models.layouts import Contradiction
from rlkernels.models.plan import Call
from rlkernels.models.run import Finished, Read, Runner

Backward = Callable[[Tensor], object]


def forward_all(runner: Runner, read: Read) -> list[Finished]:
    """For a caller who wants no backward, or will run it later."""
    return [
        runner.forward(call, read, synchronised=call.with_graph and call is runner.calls[-1]) for call in runner.calls
    ]


def walk(
    runner: Runner,
    read: Read,
    loss_of: Callable[[Finished], Tensor],
    backward: Backward,
    before_first: Callable[[], None] = lambda: None,
) -> None:
    """`loss_of` sees each sequence once, in the call that finishes it. `before_first` precedes any backward."""
    wrappers.check_several_backwards(runner.setup.model)
    trunks: list[Callable[[], Tensor | None]] = []

    def loss_of_call(call: Call) -> Tensor | None:
        finished = runner.forward(call, read, synchronised=call is runner.calls[-1])
        loss = finished.link + loss_of(finished)
        return loss if call.with_graph else None

    def held(call: Call) -> Callable[[], Tensor | None]:
        if runner.setup.ranks.keeps_graphs or not call.with_graph:
            loss = loss_of_call(call)
            return lambda: loss
        runner.forward(call._replace(with_graph=False), read)
        return lambda: loss_of_call(call)

    def run_backward(loss: Tensor | None) -> None:
        if loss is not None:
            if not runner.changed_gradients:
                before_first()
            runner.changed_gradients = True
            with torch.autocast(loss.device.type, enabled=False):
                backward(loss)

    try:
        for call, following in zip(runner.calls, [*runner.calls[1:], Call.idle(False)], strict=True):
            if following.depth > call.depth:
                trunks.append(held(call))
                continue
            run_backward(loss_of_call(call))
            while len(trunks) > following.depth:
                run_backward(trunks.pop()())
    except BaseException as error:
        trunks.clear()
        if runner.changed_gradients and not isinstance(error, Contradiction):
            error.add_note(PARTIAL)
        traceback.clear_frames(error.__traceback__)  # their variables hold the graph
        raise
