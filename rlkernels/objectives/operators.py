"""The torch ops that a custom objective may use, each spelled in the few primitives that a program has.

The tracer and the reference both run the user's function through this file, and differ in their `Arithmetic` alone.
That these ops mean what torch's own mean is checked by audit/user_objective.py, which uses none of them.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor

from rlkernels.objectives.program import SEQUENCE_OPS


class Arithmetic(Protocol):
    def constant(self, number: float) -> Any: ...

    def apply(self, op: str, *operands: Any) -> Any:
        """A program's ops, `detach`, `sigmoid`, and `with_slope(x, value, slope)`: `value`, with that slope by x."""


class Refusal(BaseException):
    """Not an Exception, which the user's function might catch, and so take a path that it never takes in torch."""


class Value(Tensor):
    """What the user's function takes for a tensor. It hands every op to its `Operators`.

    It is on the meta device, so whatever gets past them finds no data to read.
    """

    operators: "Operators"
    content: Any  # the arithmetic's own
    kind: str  # "number", "flag", "input", which may serve as either, or "unknown", which cannot be read
    aliases: "list[weakref.ref[Value]]"  # the values that may share its memory in torch, itself included
    memory: object  # the same object for those that are certain to

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if func is Tensor.where:
            name = "where_else"
        value = next((argument for argument in (*args, *kwargs.values()) if isinstance(argument, Value)), None)
        if value is None:
            raise Refusal(f"`{name}` is not supported")
        return value.operators.call(name, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.kind} of each token>"


Operand = Tensor | float

_SPELLINGS = {
    "absolute": "abs", "clip": "clamp", "divide": "div", "greater": "gt", "greater_equal": "ge", "less": "lt",
    "less_equal": "le", "multiply": "mul", "negative": "neg", "not_equal": "ne", "sgn": "sign", "subtract": "sub",
    "true_divide": "div", "truediv": "div", "pos": "positive", "special_expit": "sigmoid",
    "special_expm1": "expm1", "special_log1p": "log1p",
    "and": "logical_and", "or": "logical_or", "invert": "logical_not", "bitwise_and": "logical_and",
    "bitwise_or": "logical_or", "bitwise_not": "logical_not", "float": "as_number", "bool": "as_flag",
}  # fmt: skip
_REFLECTED = {f"__r{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}
_AUGMENTED = {f"__i{name}__": name for name in _REFLECTED.values()}
_NO_NUMBER = "a tensor or a numeric parameter has no Python value here, so use torch's functions on it"
_ADVICE = {
    "__bool__": "a Python `if`, `and`, `or`, `not`, `min` or `max` cannot test a tensor or a numeric parameter; "
    "use torch.where, `&`, `|`, `~` or clamp",
    **{name: f"`{name}` is not supported: {_NO_NUMBER}" for name in ("__float__", "__int__", "__index__", "item")},
    **{name: f"`{name}` is not supported; use token.sequence_{name}" for name in ("sum", "mean")},
}
_OPS: dict[str, Callable[..., Any]] = {}
_signature = functools.cache(inspect.signature)


def _op(method: Callable[..., Any]) -> Callable[..., Any]:
    """Offers a method to the user under its name. Its arguments have torch's names."""
    _OPS[method.__name__] = method
    return method


def _unary(op: str) -> Callable[..., Value]:
    return lambda self, input: self.compute(op, input)


def _binary(op: str, on_flags: str | None = None) -> Callable[..., Value]:
    def method(self: "Operators", input: Operand, other: Operand) -> Value:
        if on_flags and _is_flag(input) and _is_flag(other):
            return self.combine(on_flags, input, other)
        return self.compute(op, input, other)

    return method


def _comparison(op: str, swap: bool = False) -> Callable[..., Value]:
    return lambda self, input, other: self.compare(op, *((other, input) if swap else (input, other)))


def _is_flag(x: object) -> bool:
    if isinstance(x, Value):
        return x.kind == "flag"
    return isinstance(x, bool) or (isinstance(x, Tensor) and x.dtype is torch.bool)


_OPS |= {op: _unary(op) for op in ("neg", "abs", "sqrt", "exp", "log", "sigmoid")}
_OPS |= {op: _binary(op) for op in ("sub", "div")}
_OPS |= {op: _binary(op, on_flags="or") for op in ("add", "maximum")}
_OPS |= {op: _binary(op, on_flags="and") for op in ("mul", "minimum")}
_OPS |= {op: _unary(op) for op in SEQUENCE_OPS}
_OPS |= {op: _comparison(op) for op in ("lt", "le", "eq", "ne")}
_OPS |= {"gt": _comparison("lt", swap=True), "ge": _comparison("le", swap=True)}


class Operators:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _ADVICE:
            raise Refusal(_ADVICE[name])
        if name in _REFLECTED:
            name, args = _REFLECTED[name], args[::-1]
        in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        op = _AUGMENTED.get(name, name.strip("_"))
        method = _OPS.get(_SPELLINGS.get(op, op))
        if method is None:
            raise Refusal(f"`{name}` is not supported")
        try:
            _signature(method).bind(self, *args, **kwargs)
        except TypeError as error:
            raise Refusal(f"`{name}` is not supported with these arguments ({error})") from None
        if in_place and not isinstance(args[0], Value):
            raise Refusal(f"`{name}` cannot write into a tensor that does not come from the token")

        # Every op is recorded, and the caller's grad mode then decides in one place what becomes of its history.
        keeps_history = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            result = method(self, *args, **kwargs)
            if name == "detach_":
                args[0].content = result.content
            elif in_place:
                self.write(args[0], result, keeps_history)
            elif not keeps_history and isinstance(result, Value):
                is_given = any(result is argument for argument in (*args, *kwargs.values()))
                result.content = result.content if is_given else self.arithmetic.apply("detach", result.content)
        return args[0] if in_place else result

    def write(self, target: Value, result: Value, with_history: bool) -> None:
        """As in torch, all aliases get the new value, and each keeps its gradient unless the write is its history."""
        if target.kind == "number":
            result = self.as_number(result)
        for alias in (reference() for reference in target.aliases):
            if alias is target and with_history:
                target.content, target.kind = result.content, result.kind
            elif alias is not None and alias.memory is not target.memory:
                alias.kind = "unknown"
            elif alias is not None:
                alias.content = self.arithmetic.apply("with_slope", alias.content, result.content, self.number(1.0))
                alias.kind = result.kind

    def wrap(self, content: Any, kind: str = "number", alias_of: Value | None = None) -> Value:
        value = torch.empty((), device="meta").as_subclass(Value)
        value.operators, value.content, value.kind = self, content, kind
        value.aliases, value.memory = ([], object()) if alias_of is None else (alias_of.aliases, alias_of.memory)
        value.aliases.append(weakref.ref(value))
        return value

    def number(self, x: Operand) -> Any:
        if isinstance(x, Value):
            if x.operators is not self:
                raise Refusal("a value was kept from an earlier call of the function")
            if x.kind == "unknown":
                raise Refusal("whether an earlier write changed this input depends on its dtype; write into a `clone`")
            return self.where(x, 1.0, 0.0).content if x.kind == "flag" else x.content
        if isinstance(x, Tensor) and x.is_meta:
            raise Refusal("a value of the token was copied by a route that is not supported; use `clone` or `detach`")
        if isinstance(x, Tensor) and (x.dim() or x.requires_grad):
            raise Refusal("a tensor from outside the function cannot be used; pass it in policy_loss's `inputs`")
        if not isinstance(x, (Real, Tensor)):
            raise Refusal(f"expected a tensor or a number; got {type(x).__name__}")
        return self.arithmetic.constant(float(x))

    def flag(self, x: Operand) -> Any:
        if isinstance(x, Value) and x.kind == "flag" and x.operators is self:
            return x.content
        if _is_flag(x) or (isinstance(x, Value) and x.kind != "number"):
            return self.compare("ne", x, 0.0).content
        raise Refusal("a condition must be the result of a comparison; got a number")

    def compute(self, op: str, *operands: Operand) -> Value:
        return self.wrap(self.arithmetic.apply(op, *map(self.number, operands)))

    def compare(self, op: str, left: Operand, right: Operand) -> Value:
        return self.wrap(self.arithmetic.apply(op, self.number(left), self.number(right)), "flag")

    def combine(self, op: str, *flags: Operand) -> Value:
        return self.wrap(self.arithmetic.apply(op, *map(self.flag, flags)), "flag")

    @_op
    def where(self, condition: Operand, input: Operand, other: Operand) -> Value:
        read, kind = (self.flag, "flag") if _is_flag(input) and _is_flag(other) else (self.number, "number")
        return self.wrap(self.arithmetic.apply("where", self.flag(condition), read(input), read(other)), kind)

    @_op
    def where_else(self, input: Operand, condition: Operand, other: Operand) -> Value:
        return self.where(condition, input, other)

    @_op
    def masked_fill(self, input: Operand, mask: Operand, value: Operand) -> Value:
        return self.where(mask, self.as_flag(value) if _is_flag(input) else value, input)

    @_op
    def clamp(self, input: Operand, min: Operand | None = None, max: Operand | None = None) -> Operand:
        """At a bound the gradient goes to `input`, on which torch's versions differ. A NaN bound gives NaN."""
        if min is not None:
            input = self.where(self.combine("or", self.compare("lt", input, min), self.is_nan(min)), min, input)
        if max is not None:
            input = self.where(self.combine("or", self.compare("lt", max, input), self.is_nan(max)), max, input)
        return input

    def is_nan(self, x: Operand) -> Value:
        return self.compare("ne", x, x)

    @_op
    def clamp_min(self, input: Operand, min: Operand) -> Operand:
        return self.clamp(input, min=min)

    @_op
    def clamp_max(self, input: Operand, max: Operand) -> Operand:
        return self.clamp(input, max=max)

    @_op
    def min(self, input: Operand, other: object = None) -> Any:
        if not isinstance(other, Tensor):
            raise Refusal("`min` over a dimension is not supported; use -token.sequence_max(-x)")
        return _OPS["minimum"](self, input, other)

    @_op
    def max(self, input: Operand, other: object = None) -> Any:
        if not isinstance(other, Tensor):
            raise Refusal("`max` over a dimension is not supported; use token.sequence_max")
        return _OPS["maximum"](self, input, other)

    @_op
    def pow(self, input: Operand, exponent: object) -> Value:
        if not isinstance(exponent, (int, float)) or exponent % 1 != 0:
            raise Refusal("`pow` needs a whole exponent that is a constant, or a parameter annotated as int")
        if exponent < 0:
            return self.reciprocal(self.pow(input, -exponent))
        if exponent < 2:
            return self.wrap(self.number(input if exponent else 1.0))
        even = self.square(self.pow(input, exponent // 2))
        return self.compute("mul", even, input) if exponent % 2 else even

    @_op
    def square(self, input: Operand) -> Value:
        return self.compute("mul", input, input)

    @_op
    def reciprocal(self, input: Operand) -> Value:
        return self.compute("div", 1.0, input)

    @_op
    def sign(self, input: Value) -> Value:
        if _is_flag(input):
            return self.clone(input)
        return self.where(self.compare("lt", 0.0, input), 1.0, self.where(self.compare("lt", input, 0.0), -1.0, 0.0))

    # These four are within a few roundings of the true function, also near 0, where plain formulas lose every digit.

    @_op
    def log1p(self, input: Value) -> Value:
        """x / (u − 1) undoes the rounding of u."""
        x = self.constant_of(input)
        u = 1 + x
        value = torch.where((u == 1) | (u == math.inf), x, u.log() * (x / (u - 1)))
        return self.compute("with_slope", input, value, 1 / u)

    @_op
    def expm1(self, input: Value) -> Value:
        """Near 0, x / ln u undoes the rounding of u."""
        x = self.constant_of(input)
        u = x.exp()
        value = torch.where(u == 1, x, torch.where(x.abs() < 1, (u - 1) * (x / u.log()), u - 1))
        return self.compute("with_slope", input, value, u)

    @_op
    def tanh(self, input: Value) -> Value:
        x = self.constant_of(input)
        fall = (-2 * x.abs()).expm1()
        value = fall / (fall + 2) * -x.sign()
        return self.compute("with_slope", input, value, 1 - value * value)

    @_op
    def log_sigmoid(self, input: Value) -> Value:
        x = self.constant_of(input)
        value = x.clamp(max=0) - (-x.abs()).exp().log1p()
        return self.compute("with_slope", input, value, (-x).sigmoid())

    def constant_of(self, x: Value) -> Value:
        return self.detach(self.as_number(x))

    @_op
    def logical_and(self, input: Operand, other: Operand) -> Value:
        return self.combine("and", input, other)

    @_op
    def logical_or(self, input: Operand, other: Operand) -> Value:
        return self.combine("or", input, other)

    @_op
    def logical_not(self, input: Operand) -> Value:
        return self.combine("not", input)

    @_op
    def detach(self, input: Value) -> Value:
        return self.wrap(self.arithmetic.apply("detach", input.content), input.kind, alias_of=input)

    @_op
    def clone(self, input: Value) -> Value:
        return self.wrap(input.content, input.kind)

    @_op
    def positive(self, input: Value) -> Value:
        return input

    @_op
    def as_number(self, input: Operand) -> Value:
        return self.converted(input, self.number(input), "number")

    @_op
    def as_flag(self, input: Operand) -> Value:
        return self.converted(input, self.compare("ne", input, 0.0).content, "flag")

    def converted(self, x: Operand, content: Any, kind: str) -> Value:
        """In torch, a conversion that changes nothing returns its argument. An input's dtype is not known here."""
        if isinstance(x, Value) and x.kind == kind:
            return x
        result = self.wrap(content, kind, alias_of=x if isinstance(x, Value) and x.kind == "input" else None)
        result.memory = object()
        return result

    @_op
    def to(self, input: Operand, dtype: object) -> Value:
        if dtype not in (torch.float32, torch.bool):
            raise Refusal("`to` is supported for torch.float32 and torch.bool only")
        return self.as_flag(input) if dtype is torch.bool else self.as_number(input)

    @_op
    def as_tensor(self, data: Value, dtype: object = None, device: object = None) -> Value:
        return data if dtype is None else self.to(data, dtype)

    @_op
    def tensor(self, data: Value, dtype: object = None, device: object = None) -> Value:
        return self.detach(self.clone(self.as_tensor(data, dtype)))

    @_op
    def full_like(self, input: Operand, fill_value: Operand) -> Value:
        return self.clone(self.to(fill_value, self.dtype(input)))

    @_op
    def zeros_like(self, input: Operand) -> Value:
        return self.full_like(input, 0.0)

    @_op
    def ones_like(self, input: Operand) -> Value:
        return self.full_like(input, 1.0)

    @_op
    def dtype(self, input: Operand) -> torch.dtype:
        return torch.bool if _is_flag(input) else torch.float32

    @_op
    def device(self, input: Operand) -> torch.device:
        return torch.device("cpu")
