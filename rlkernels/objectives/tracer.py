"""Records an objective's function as a program, and appends its derivative.

The derivative takes autograd's formulas in autograd's order, so it has the bits of the reference, which runs the
function under autograd itself.
"""

import contextvars
import itertools
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.objectives.captured import captured_state
from rlkernels.objectives.function import Token, Variant, refuse_autograd_functions
from rlkernels.objectives.program import MAX_STEPS, Program, Results, Step

_DIFFERENTIABLE = (
    "add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "sigmoid", "minimum", "maximum", "where",
)  # fmt: skip


class Trace(NamedTuple):
    text: str
    inputs: tuple[tuple[str, str], ...]  # each one's name, and the user's line that first reads it
    needs_advantage: bool
    constants: tuple[float, ...]  # the program's last parameters, if the function reads values from outside itself


class _Symbol(NamedTuple):
    step: int
    node: int | None = None  # on the tape, if a gradient flows through it


class _Node(NamedTuple):
    op: str
    operands: tuple[_Symbol, ...]
    result: int


class _Recorder:
    """An `Arithmetic` that writes steps. Equal steps are shared; tape nodes are not, since autograd's are not."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._indices: dict[Step, int] = {}
        self._tape: list[_Node] = []

    def step(self, op: str, *operands: int, literal: str = "") -> int:
        simpler = self._simplified(op, operands)
        if simpler is not None:
            return simpler
        step = Step(op, operands, literal)
        if step not in self._indices:
            self._indices[step] = len(self.steps)
            self.steps.append(step)
        return self._indices[step]

    def _simplified(self, op: str, operands: tuple[int, ...]) -> int | None:
        """Only rewrites that change no bit of any value."""
        steps = [self.steps[operand] for operand in operands]
        if op == "neg" and steps[0].op == "constant":
            return self.number(-float(steps[0].literal))
        if op in ("neg", "not") and steps[0].op == op:
            return steps[0].operands[0]
        if op == "where" and steps[0].op == "not":
            return self.step("where", steps[0].operands[0], operands[2], operands[1])
        if op == "mul":
            for factor, other in (operands, operands[::-1]):
                if factor == self.number(1.0):
                    return other
                if factor == self.number(-1.0):
                    return self.step("neg", other)
        return None

    def number(self, number: float) -> int:
        return self.step("constant", literal=repr(number))

    def constant(self, number: float) -> _Symbol:
        return _Symbol(self.number(number))

    def apply(self, op: str, *operands: _Symbol) -> _Symbol:
        steps = [operand.step for operand in operands]
        if op == "detach":
            return _Symbol(steps[0])
        if op == "with_slope":
            return _Symbol(steps[1]) if operands[0].node is None else self._record(op, operands, steps[1])
        if op == "sigmoid":
            one = self.number(1.0)
            result = self.step("div", one, self.step("add", one, self.step("exp", self.step("neg", *steps))))
        else:
            result = self.step(op, *steps)
        flows = any(operand.node is not None for operand in operands)
        return self._record(op, operands, result) if flows and op in _DIFFERENTIABLE else _Symbol(result)

    def _record(self, op: str, operands: tuple[_Symbol, ...], result: int) -> _Symbol:
        self._tape.append(_Node(op, operands, result))
        return _Symbol(result, len(self._tape) - 1)

    def token(self) -> Token:
        """The log-ratio and the ratio come from the driver, which needs them for its statistics anyway."""
        logprob = self._record("logprob", (), self.step("logprob"))
        old_logprob, advantage = _Symbol(self.step("old_logprob")), _Symbol(self.step("advantage"))
        log_ratio = self._record("log_ratio", (logprob, old_logprob), self.step("log_ratio"))
        ratio = self._record("exp", (log_ratio,), self.step("ratio"))
        fields = (logprob, old_logprob, advantage, log_ratio, ratio)
        return Token(self, fields, lambda position: _Symbol(self.step("input", literal=str(position))))

    def derivative(self, loss_node: int) -> int:
        """By the log-prob, which is the tape's first node. Autograd also visits nodes from the last to the first."""
        gradients = {loss_node: self.number(1.0)}
        for index in range(loss_node, 0, -1):
            if index not in gradients:
                continue
            node = self._tape[index]
            for operand, part in zip(node.operands, self._backward(node, gradients[index]), strict=False):
                if operand.node is not None:
                    earlier = gradients.get(operand.node)
                    gradients[operand.node] = part if earlier is None else self.step("add", earlier, part)
        return gradients[0]

    def _backward(self, node: _Node, gradient: int) -> tuple[int, ...]:
        """The gradient of each operand. Those that nobody needs are pruned later."""
        step, zero, one, result = self.step, self.number(0.0), self.number(1.0), node.result
        x, y = node.operands[0].step, node.operands[-1].step
        match node.op:
            case "add":
                return gradient, gradient
            case "sub":
                return gradient, step("neg", gradient)
            case "mul":
                return step("mul", gradient, y), step("mul", gradient, x)
            case "div":
                return step("div", gradient, y), step("mul", step("neg", gradient), step("div", result, y))
            case "neg":
                return (step("neg", gradient),)
            case "abs":
                otherwise = step("where", step("lt", x, zero), self.number(-1.0), zero)
                return (step("mul", gradient, step("where", step("lt", zero, x), one, otherwise)),)
            case "sqrt":
                return (step("div", gradient, step("add", result, result)),)
            case "exp":
                return (step("mul", gradient, result),)
            case "log":
                return (step("div", gradient, x),)
            case "sigmoid":
                return (step("mul", gradient, step("mul", result, step("sub", one, result))),)
            case "minimum" | "maximum":
                shared = step("where", step("eq", x, y), step("mul", gradient, self.number(0.5)), gradient)
                losers = (step("lt", y, x), step("lt", x, y))
                parts = tuple(step("where", lost, zero, shared) for lost in losers)
                return parts if node.op == "minimum" else parts[::-1]
            case "where":
                return zero, step("where", x, gradient, zero), step("where", x, zero, gradient)
            case "with_slope":
                return (step("mul", gradient, y),)
            case "log_ratio":
                return (step("where", step("eq", result, step("sub", x, y)), gradient, zero),)
        raise AssertionError(node.op)


_LATEST: dict[Variant, tuple[tuple[object, ...] | None, Trace]] = {}  # with the state that each was traced in
_VARIANTS: dict[str, Variant] = {}
_SERIALS: dict[Variant, int] = defaultdict(itertools.count().__next__)


def trace(variant: Variant) -> Trace:
    """What the function computes now. It runs again unless all that it captures is known to be unchanged."""
    state, latest = captured_state(variant.function), _LATEST.get(variant)
    if latest is not None and state is not None and state == latest[0]:
        return latest[1]

    # A thread of its own has none of the caller's modes, such as no_grad or fake tensors.
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(refuse_autograd_functions,)) as thread:

        def run() -> Trace:
            return thread.submit(contextvars.copy_context().run, _trace, variant, state != ()).result()

        result = run()
        if latest is None and state != () and repr(run()) != repr(result):
            raise ValueError(
                f"the objective {variant.function.__name__} computes something else each time that it runs. It must "
                "not draw random numbers or count its calls: pass such values as parameters or in `inputs`"
            )
    _LATEST[variant] = state, result
    return result


def _trace(variant: Variant, captures: bool) -> Trace:
    name, recorder = variant.function.__name__, _Recorder()
    numbers = [_Symbol(recorder.step("parameter", literal=str(index))) for index in range(len(variant.numbers))]
    token = recorder.token()
    loss, clipped, capped = variant.evaluate(token, numbers)
    if loss.node is None:
        raise ValueError(
            f"the loss of the objective {name} has no gradient: it must depend on token.logprob, prob, log_ratio or "
            "ratio other than through detach, a comparison or a sequence's sum, mean or maximum"
        )
    results = Results(loss.step, recorder.derivative(loss.node), clipped.step, capped.step)
    program = Program(len(numbers), len(token.inputs.lines), tuple(recorder.steps), results).pruned()
    if len(program.steps) > MAX_STEPS:
        raise ValueError(
            f"the objective {name} and its derivative take {len(program.steps)} steps; the limit is {MAX_STEPS}"
        )
    needs_advantage, constants, origin = program.needs_advantage(), tuple[float, ...](), ""
    # Functions with one text are interchangeable, unless they capture values. Those get a text of their own, and leave
    # their constants out of it, so that a schedule does not compile a kernel for each step.
    if captures:
        (program, constants), origin = program.without_constants(), f"{name}#{_SERIALS[variant]}"
    text = program.text(origin)
    _VARIANTS[text] = variant
    return Trace(text, tuple(token.inputs.lines.items()), needs_advantage, constants)


@torch.library.custom_op("rlkernels::unchanged_constants", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unchanged_constants(text: str, constants: list[float]) -> Tensor:
    """Checks in each run of a compiled graph that the function still has the trace that was compiled.

    The graph cannot follow a change, because torch.compile puts off the assignments within it until it has run.
    """
    if variant := _VARIANTS.get(text):  # an exported graph may run where its function does not exist
        now = trace(variant)
        if now.text != text or repr(list(now.constants)) != repr(constants):
            raise RuntimeError(
                f"the objective {variant.function.__name__} reads a value from outside itself that has changed since "
                "it was compiled. Pass that value as a parameter, which may change without a new compilation"
            )
    return torch.tensor(constants, dtype=torch.float64, device="cpu")


unchanged_constants.register_fake(lambda _, constants: torch.empty(len(constants), dtype=torch.float64, device="cpu"))


def variant_of(text: str) -> Variant:
    """The function that a program was traced from."""
    if text not in _VARIANTS:
        raise RuntimeError("the reference backend runs an objective's function, and this process has not seen that one")
    return _VARIANTS[text]
