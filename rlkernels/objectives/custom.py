"""`custom_objective`."""

import dataclasses
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Concatenate, ParamSpec

import torch
from torch import Tensor

from rlkernels._checks import check_number
from rlkernels.objectives import tracer
from rlkernels.objectives.base import Objective, Rule
from rlkernels.objectives.function import Term, Token, Variant

P = ParamSpec("P")
Options = tuple[tuple[str, object], ...]


def _traced(function: Callable[..., Term | Tensor], numbers: tuple[str, ...], options: Options) -> tracer.Trace:
    if torch.compiler.is_compiling():
        from rlkernels.objectives import compiling

        return tracer.Trace(*compiling.trace(function, options, numbers))
    return tracer.trace(Variant(function, options, numbers))


def traced_rule(function: Callable[..., Term | Tensor], numbers: dict[str, float], options: Options = ()) -> Rule:
    trace = _traced(function, tuple(numbers), options)
    constants: Any = trace.constants
    if constants and torch.compiler.is_compiling():
        constants = tracer.unchanged_constants(trace.text, list(constants)).unbind()
    return Rule(trace.text, (*numbers.values(), *constants))


class CustomObjective(Objective):
    """The base of the frozen dataclasses that `custom_objective` makes."""

    _names: ClassVar[tuple[str, ...]]
    _function: ClassVar[Callable[..., Term | Tensor]]
    _whole: ClassVar[tuple[str, ...]]  # the parameters that are annotated as int
    _check: ClassVar[Callable[..., None] | None] = None

    def __post_init__(self) -> None:
        for name in self._numbers():
            check_number(name, getattr(self, name), above=-math.inf, or_equal=True)
            check_number(name, abs(getattr(self, name)), or_equal=True)
        check = type(self)._check
        if check is not None:
            check(*(getattr(self, name) for name in self._names))

    def _numbers(self) -> tuple[str, ...]:
        """The parameters that the kernels take at run time. Each value of another has a program of its own."""
        return tuple(name for name in self._names if not self._is_option(name, getattr(self, name)))

    def _is_option(self, name: str, value: object) -> bool:
        return value is None or isinstance(value, (bool, str)) or (name in self._whole and isinstance(value, int))

    def _options(self) -> Options:
        values = ((name, getattr(self, name)) for name in self._names)
        return tuple((name, _fixed(value)) for name, value in values if self._is_option(name, value))

    def _trace(self) -> tracer.Trace:
        return _traced(type(self)._function, self._numbers(), self._options())

    def _rule(self) -> Rule:
        numbers = {name: getattr(self, name) for name in self._numbers()}
        return traced_rule(type(self)._function, numbers, self._options())

    def _inputs(self) -> tuple[tuple[str, str], ...]:
        return self._trace().inputs

    def _needs_advantage(self) -> bool:
        return self._trace().needs_advantage

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles go by name, and the function's name holds this class only if the decorator was used as one."""
        kind = type(self)
        module = sys.modules.get(kind.__module__)
        named = functools.reduce(lambda owner, name: getattr(owner, name, None), kind.__qualname__.split("."), module)
        return _rebuild, (named if named is kind._function else kind, vars(self))


def _fixed(option: object) -> object:
    """torch.compile may have made an integer symbolic, and this has it compile for the value."""
    return operator.index(option) if type(option) is int else option


def _rebuild(source: Any, parameters: dict[str, object]) -> Objective:
    return (source if isinstance(source, type) else custom_objective(source))(**parameters)


def custom_objective(function: Callable[Concatenate[Token, P], Term | Tensor]) -> Callable[P, Objective]:
    """Turns a token's loss, written in torch, into a constructor of objectives that run in the fused kernels.

        @rk.custom_objective
        def ipo(token, delta=0.3, kappa=1e-3):
            inside = (token.prob - token.old_prob).abs() <= delta
            gain = torch.where(inside, token.advantage * token.ratio, 0.0)
            return rk.Term(kappa * token.log_ratio**2 - gain, clipped=~inside)

        rk.policy_loss(logprobs, old_logprobs, advantages, mask, objective=ipo(delta=0.2))

    The objective works in every loss function and under `torch.compile`, and it pickles as its function would. On a
    CPU it needs no compiler.

    Args:
        function: returns the loss, alone or in a `Term`. Its first argument is the token, and its other arguments are
            the constructor's.

    The token:
        `logprob`, `prob`, `log_ratio` and `ratio` have a gradient. The log-ratio is clamped to ±20. `old_logprob`,
        `old_prob` and `advantage` are constants.

        `inputs["name"]` is a constant from the loss's `inputs`, which must hold exactly the names that are read, up to
        eight. It arrives as float32, so the sum of two boolean inputs may be 2. A live token with a NaN input has a NaN
        loss, and adds nothing to its sequence's sum, mean or maximum.

        `sequence_sum(x)`, `sequence_mean(x)` and `sequence_max(x)` have no gradient, and each call costs one more pass
        over the tokens. To give a mean its gradient, write `token.sequence_mean(x) + (x - x.detach())` and use the
        reduction `seq-mean-token-mean`.

    The parameters:
        A number arrives as a float32 tensor, so use torch on it and not `math` or `if`. It may change at no cost.

        True, False, a string, None, and an integer whose parameter is annotated `int` arrive as themselves. They may
        decide an `if` or be an exponent, and the function is traced once for each value.

    Values from outside the function:
        A global, an enclosing variable or a 0-d tensor has the value that it has when the loss is called. A function
        that reads an object or a tensor is traced at every call, which takes a few milliseconds, and under
        `torch.compile` a change raises an error. So pass what changes as a parameter. The function may run any number
        of times for one loss, and must not draw random numbers or count its calls.

    The ops, as operators, methods or torch's functions:
        Arithmetic: `+`, `-`, `*`, `/`, whole powers, `abs`, `sign`, `sqrt`, `square` and `reciprocal`.
        Exponentials: `exp`, `log`, `sigmoid`, `tanh`, `expm1`, `log1p` and `logsigmoid`, in forms that have the same
            bits on every backend.
        Choices: `clamp`, `minimum`, `maximum`, `where` and `masked_fill`.
        Conditions: the six comparisons, `&`, `|` and `~`. A condition counts as 0 or 1, and an input may serve as one.
        Constants: numbers, `zeros_like`, `ones_like`, `full_like`, `detach` and `torch.tensor`.
        Every number is a float, so nothing is truncated to an integer.
        In-place ops, `clone` and the grad modes mean what they do in torch. A `torch.autograd.Function` is refused.

        Gradients are torch's: `minimum` and `maximum` share the gradient at a tie, and `clamp` passes it on at a bound.
        The function and its derivative together may take up to 512 steps. A loss with no gradient at all is refused.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"function must be a Python function; got {type(function).__name__}")
    return _class_of(function)


def checked_by(check: Callable[..., None]) -> Callable[[Callable[P, Objective]], Callable[P, Objective]]:
    """Has a constructor call `check` with its parameters, whose values the objective's function never sees."""

    def decorate(kind: Any) -> Any:
        kind._check = staticmethod(check)
        return kind

    return decorate


@functools.cache
def _class_of(function: Callable[..., Term | Tensor]) -> type:
    name, parameters = function.__name__, list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"the objective {name} must take the token as its first argument")
    parameters = parameters[1:]
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the objective {name} must take each parameter by its name; got {parameter}")
        if parameter.name.startswith("_"):
            raise TypeError(f"a parameter of the objective {name} must not start with an underscore; got {parameter}")

    def field(parameter: inspect.Parameter) -> tuple[str, Any, Any]:
        default = dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
        return parameter.name, Any, dataclasses.field(default=default, kw_only=parameter.kind is parameter.KEYWORD_ONLY)

    namespace = {
        "_function": staticmethod(function),
        "_names": tuple(parameter.name for parameter in parameters),
        "_whole": tuple(parameter.name for parameter in parameters if parameter.annotation in (int, "int")),
        "__doc__": function.__doc__,
    }
    kind = dataclasses.make_dataclass(
        name, map(field, parameters), bases=(CustomObjective,), namespace=namespace, frozen=True
    )
    kind.__module__, kind.__qualname__ = function.__module__, function.__qualname__
    return kind
