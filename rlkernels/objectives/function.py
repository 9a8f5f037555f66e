"""What a custom objective's function receives and returns, and how it is called."""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.overrides import TorchFunctionMode

from rlkernels.objectives import operators
from rlkernels.objectives.operators import Arithmetic, Operators, Refusal, Value
from rlkernels.objectives.program import MAX_INPUTS

_NOT_THE_USERS = (__file__, operators.__file__, os.path.dirname(torch.__file__) + os.sep)


class Term(NamedTuple):
    """A token's loss, and what the statistics count it as."""

    loss: Tensor
    clipped: Tensor | bool = False  # the trust region acted
    capped: Tensor | bool = False  # a cap held the ratio


def _users_line(frames: Sequence[traceback.FrameSummary]) -> str:
    frame = next(frame for frame in reversed(frames) if not frame.filename.startswith(_NOT_THE_USERS))
    return f"{frame.filename}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")


class Inputs:
    """`token.inputs`. An input's position is the order in which the function first reads it."""

    def __init__(self, read: Callable[[int], Value]) -> None:
        self._read = read
        self._values: dict[str, Value] = {}
        self.lines: dict[str, str] = {}

    def __getitem__(self, name: str) -> Tensor:
        if not isinstance(name, str):
            raise Refusal('token.inputs can only be read by name, as in token.inputs["teacher"]')
        if name not in self._values:
            if len(self._values) == MAX_INPUTS:
                raise Refusal(f"at most {MAX_INPUTS} inputs can be read")
            self._values[name] = self._read(len(self._values))
            self.lines[name] = _users_line(traceback.extract_stack(limit=2))
        return self._values[name]


class Token:
    """A live token. Gradients flow through `logprob`, `prob`, `log_ratio` and `ratio`."""

    logprob: Tensor
    old_logprob: Tensor
    prob: Tensor
    old_prob: Tensor
    log_ratio: Tensor  # logprob − old_logprob, clamped to ±20
    ratio: Tensor
    advantage: Tensor

    def __init__(self, arithmetic: Arithmetic, fields: Sequence[Any], read_input: Callable[[int], Any]) -> None:
        """`fields` follows TOKEN_FIELDS."""
        self._operators = ops = Operators(arithmetic)
        self.logprob, self.old_logprob, self.advantage, self.log_ratio, self.ratio = map(ops.wrap, fields)
        self.prob, self.old_prob = ops.compute("exp", self.logprob), ops.compute("exp", self.old_logprob)
        self.inputs = Inputs(lambda position: ops.wrap(read_input(position), "input"))

    def sequence_sum(self, x: Tensor) -> Tensor:
        """The sum of `x` over the live tokens of this token's sequence. It carries no gradient."""
        return self._operators.call("sequence_sum", (x,), {})

    def sequence_mean(self, x: Tensor) -> Tensor:
        """The mean of `x` over the live tokens of this token's sequence. It carries no gradient."""
        return self._operators.call("sequence_mean", (x,), {})

    def sequence_max(self, x: Tensor) -> Tensor:
        """The largest `x` among the live tokens of this token's sequence. It carries no gradient."""
        return self._operators.call("sequence_max", (x,), {})

    if not TYPE_CHECKING:  # which would let a type checker accept any member

        def __getattr__(self, name: str) -> NoReturn:
            members = ", ".join(member for member in dir(self) if not member.startswith("_"))
            raise AttributeError(f"the token has no member {name!r}; it has {members}")


class _EveryCall(TorchFunctionMode):
    """Sees the calls that torch does not offer to a subclass, such as `torch.tensor(ratio)` and `torch.rand(())`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(argument, Value) for argument in (*args, *kwargs.values())):
            return Value.__torch_function__(func, types, args, kwargs)
        if _is_random(func.__name__):
            raise Refusal(f"`{func.__name__}` is not supported; pass random numbers in policy_loss's `inputs`")
        return func(*args, **kwargs)


@functools.cache
def _is_random(name: str) -> bool:
    op: Any = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, overload) for overload in getattr(op, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def refuse_autograd_functions(frame: FrameType, event: str, argument: object) -> None:
    """For `sys.setprofile`. Torch has no hook on `Function.apply`, which would lose the backward."""
    is_applied = event == "c_call" and isinstance(getattr(argument, "__self__", None), FunctionMeta)
    # Since torch 2.14 `apply` is all C, so a call from C, as by `functools.partial`, shows only in the `ctx` it makes.
    has_ctx = event == "call" and any(issubclass(type(each), FunctionCtx) for each in frame.f_locals.values())
    if is_applied or has_ctx:
        raise Refusal(
            "a torch.autograd.Function is not supported; for a value of f(x) with the gradient of g(x), write "
            "f(x).detach() + (g(x) - g(x).detach())"
        )


class Variant(NamedTuple):
    """A function with the arguments that shape its program. Its other arguments are the rule's numbers, in order."""

    function: Callable[..., Term | Tensor]
    options: tuple[tuple[str, object], ...]
    numbers: tuple[str, ...]

    def evaluate(self, token: Token, numbers: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The fields of the function's `Term`, in the form of the token's arithmetic."""
        ops, name = token._operators, self.function.__name__
        arguments = dict(zip(self.numbers, map(ops.wrap, numbers), strict=True))
        try:
            with torch.enable_grad(), _EveryCall():  # a grad mode that the function sets ends with it
                result = self.function(token, **dict(self.options), **arguments)
        except Refusal as refusal:
            line = _users_line(traceback.extract_tb(refusal.__traceback__))
            raise TypeError(f"in the objective {name}, {refusal}\n  at {line}") from None

        loss, clipped, capped = result if isinstance(result, Term) else Term(result)
        if not isinstance(loss, Value):
            raise TypeError(
                f"the objective {name} must return a loss that is computed from its token, alone or in a "
                f"rlkernels.Term; got {type(loss).__name__}"
            )
        try:
            return ops.number(loss), ops.flag(clipped), ops.flag(capped)
        except Refusal as refusal:
            raise TypeError(f"in the Term that the objective {name} returns, {refusal}") from None
