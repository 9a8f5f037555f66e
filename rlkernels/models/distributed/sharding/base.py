"""The interface, as a model that is whole on this rank meets it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from rlkernels.ops.distributed.collectives import Group


class Sharding:
    is_out_of_step = False  # a forward has failed here, and left the other ranks waiting for weights
    frees_weights = False  # the weights of a module are whole only inside its forward

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def groups(self) -> "list[Group | None]":
        """One for each dimension of the sharding."""
        return []

    def completing_forward(self) -> AbstractContextManager[None]:
        """Around a forward. If it raises, the gathers that other ranks wait for still come."""
        return nullcontext()

    def set_aside(self) -> Callable[[], None]:
        """Lets other graphs come and go after the last forward. Returns what to call before that one's backward."""
        return lambda: None

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def abandon(self) -> None:
        """After an error, when the graphs so far will get no backward, or no more of it."""
