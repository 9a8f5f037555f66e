"""What a trunk leaves for the calls of its branches, and how their gradients get back to it.

A branch's graph ends at copies of the trunk's states, and its backward adds their gradients up. The trunk's backward
comes last, and takes those sums in where each state was made. It is thus an ordinary backward from the model's output,
which checkpointing and sharding need. The sums already carry a gradient scaler's factor, and do not get it again.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels.models.batch import to_device
from rlkernels.models.plan import Call

_ByPosition = dict[int, dict[Hashable, Tensor]]


class HeldPath:
    """For each layer, its states at each position of the held trunks, which form one path from a root."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stacks: dict[Hashable, _Stack] = {}
        self._trunks: list[tuple[Call, _ByPosition]] = []  # by depth

    def leave(self, name: Hashable, states: Tensor, start: int) -> None:
        """A trunk's `states`, in its first pass."""
        if name not in self._stacks:
            self._stacks[name] = _Stack(states.new_empty((self._capacity, *states.shape[1:])))
        stack = self._stacks[name]
        # Through `data`, since graphs have saved the positions above, and would take this write for a change.
        stack.states.data[start : start + len(states)] = states.detach()
        stack.is_trained = _may_be_trained(states) or (start > 0 and stack.is_trained)
        if stack.grad is not None:
            stack.grad[start : start + len(states)] = 0

    def joined(self, name: Hashable, states: Tensor, start: int, is_trunk: bool) -> tuple[Tensor, Tensor]:
        """A row's `states`, and those of the `start` positions above the row."""
        stack = self._stacks[name]
        if start and stack.is_trained and not states.requires_grad:  # as in text after an image, under frozen layers
            states = states.detach().requires_grad_()
        return _Join.apply(states, stack, start, is_trunk)

    def recurrent_states(self, call: Call) -> "HeldStates":
        """Unlike keys, they are held only at the positions at which a branch leaves a trunk."""
        if call.is_trunk:
            self._trunks[call.depth :] = [(call, {position: {} for position in call.exits})]
        trunks = self._trunks[: call.depth + call.is_trunk]
        return HeldStates({position: each for _, held in trunks for position, each in held.items()}, call.exits)

    def clear(self) -> None:
        for _, by_position in self._trunks:
            for states in by_position.values():
                states.clear()
        for stack in self._stacks.values():
            vars(stack).clear()


class HeldStates(NamedTuple):
    """What one call sees of the held states of recurrent layers. A state's position counts the tokens before it."""

    by_position: _ByPosition
    exits: list[int]  # the positions at which this call leaves some

    def leave(self, name: Hashable, states: list[Tensor], output: Tensor) -> Tensor:
        """Returns the layer's output. Its backward gives `states` what the branches have left for them."""
        links = []
        for position, state in zip(self.exits, states, strict=True):
            if name not in self.by_position[position]:
                self.by_position[position][name] = _leaf(state).requires_grad_(_may_be_trained(state))
            if state.requires_grad:
                links.append(_Link.apply(state, self.by_position[position][name]))
        return output + torch.stack(links).sum() if links else output


class _Stack:
    def __init__(self, states: Tensor) -> None:
        self.states = states
        self.grad: Tensor | None = None
        self.is_trained = False


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, stack: _Stack, start: int, is_trunk: bool) -> tuple[Tensor, Tensor]:
        ctx.stack, ctx.start, ctx.is_trunk = stack, start, is_trunk
        return states.view_as(states), stack.states.data[:start]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_above: Tensor) -> tuple[Tensor, None, None, None]:
        stack, start = ctx.stack, ctx.start
        if stack.grad is None:
            stack.grad = torch.zeros_like(stack.states, dtype=_for_sums(grad.dtype))
        stack.grad[:start] += grad_above
        if ctx.is_trunk:
            grad = (grad + stack.grad[start : start + len(grad)]).to(grad.dtype)
        return grad, None, None, None


class HeldRows:
    """One output of the model, at those positions of the held trunks that branches read."""

    def __init__(self) -> None:
        self._by_depth: list[_Rows] = []

    def hold(self, trunk: Call, positions: np.ndarray, rows: Tensor) -> Tensor:
        """Returns a zero to add to the trunk's loss. Its backward gives `rows` what the branches have left for them."""
        self._by_depth[trunk.depth :] = [_Rows(trunk, positions, _leaf(rows))]
        return _Link.apply(rows, self._by_depth[trunk.depth].leaf)

    def fill(self, rows: Tensor, places: np.ndarray, depth: int) -> Tensor:
        """Writes position p of the held path into each of `rows` whose place is −1 − p."""
        for trunk, positions, leaf in self._by_depth[:depth]:
            _, start, end = trunk.spans[0]
            if len(found := np.flatnonzero((-1 - places >= start) & (-1 - places < end))):
                held = leaf.index_select(0, to_device(positions.searchsorted(-1 - places[found]), leaf.device))
                rows.index_copy_(0, to_device(found, rows.device), held.to(rows.dtype))
        return rows

    def clear(self) -> None:
        self._by_depth.clear()


class _Rows(NamedTuple):
    trunk: Call
    positions: np.ndarray  # sorted
    leaf: Tensor


def reaching(values: Tensor) -> Tensor:
    """A zero to add to a loss, so that its backward visits all that made `values`."""
    return _Link.apply(values, None)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, leaf: Tensor | None) -> Tensor:
        ctx.leaf, ctx.shape, ctx.dtype = leaf, rows.shape, rows.dtype
        return rows.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from_branches = None if ctx.leaf is None else ctx.leaf.grad
        return (grad.new_zeros(ctx.shape) if from_branches is None else from_branches).to(ctx.dtype), None


def _may_be_trained(states: Tensor) -> bool:
    """A frozen layer is spared its backward. The first pass of a reentrant checkpoint cannot tell which are."""
    return states.requires_grad or not torch.is_grad_enabled()


def _leaf(values: Tensor) -> Tensor:
    return values.detach().to(_for_sums(values.dtype), copy=True).requires_grad_()


def _for_sums(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
