"""DDP, which is to synchronise once in a step, although its ranks make unequal numbers of calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlkernels.models import wrappers


def is_replicated(model: nn.Module) -> bool:
    return _ddp(model) is not None


@contextmanager
def unsynchronised(model: nn.Module) -> Iterator[None]:
    """Around a forward that other ranks need not make. Unlike a call past DDP, it keeps an outer `torch.compile`."""
    if (ddp := _ddp(model)) is None:
        yield
        return
    owes_buffers, ddp.require_forward_param_sync = ddp.require_forward_param_sync, False
    try:
        with ddp.no_sync():
            yield
    finally:
        ddp.require_forward_param_sync = owes_buffers


def begin_step(model: nn.Module) -> None:
    """With `before_last_backward`, these are the two halves of DDP's forward, with the whole step between them.

    DDP synchronises the backward that directly follows its forward, but the last one of a step may be that of a trunk.
    """
    if (ddp := _ddp(model)) is None:
        return
    if ddp.static_graph:
        raise ValueError("DDP's static_graph cannot follow a step of several backwards; leave it False")
    ddp._pre_forward(None)
    ddp.require_forward_param_sync = False  # one rank may begin again, with another plan


def before_last_backward(model: nn.Module, loss: Tensor) -> Tensor:
    return loss if (ddp := _ddp(model)) is None else ddp._post_forward(loss)


def _ddp(model: nn.Module) -> Any:
    return next((wrapper for wrapper in wrappers.around(model) if isinstance(wrapper, DistributedDataParallel)), None)
