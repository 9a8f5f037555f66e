"""A traced objective: its loss and derivative as a list of elementwise steps, which every kernel backend can run.

A program travels as its text. That crosses a custom op, and means the same in every process, as compile caches need.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

HEADING = "program"
MAX_STEPS = 512
MAX_INPUTS = 8

# What the drivers hold for every token. Besides these a program reads `input`, `parameter` and `constant`.
TOKEN_FIELDS = ("logprob", "old_logprob", "advantage", "log_ratio", "ratio")
SEQUENCE_OPS = ("sequence_sum", "sequence_mean", "sequence_max")


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()  # earlier steps
    literal: str = ""  # the value of a constant, or the position of an input or a parameter


class Results(NamedTuple):
    """The steps that a driver takes from a program."""

    loss: int
    derivative: int
    clipped: int
    capped: int


class Program(NamedTuple):
    n_parameters: int
    n_inputs: int
    steps: tuple[Step, ...]
    results: Results

    def text(self, origin: str = "") -> str:
        lines = [
            " ".join([f"%{index} =", op, *(f"%{operand}" for operand in operands), literal]).rstrip()
            for index, (op, operands, literal) in enumerate(self.steps)
        ]
        head = f"{HEADING} {self.n_parameters} parameters {self.n_inputs} inputs {origin}".rstrip()
        return "\n".join([head, *lines, "return " + " ".join(f"%{index}" for index in self.results)])

    def reductions(self) -> list[int]:
        """The steps that run over a sequence. Each needs a pass over its tokens, after those of the ones before it."""
        return [index for index, step in enumerate(self.steps) if step.op in SEQUENCE_OPS]

    def needed_for(self, targets: Iterable[int]) -> list[int]:
        """The steps of one pass, in order. A reduction counts as given, since an earlier pass has computed it."""
        needed = set(targets)
        for index in reversed(range(len(self.steps))):
            if index in needed and self.steps[index].op not in SEQUENCE_OPS:
                needed.update(self.steps[index].operands)
        return sorted(needed)

    def uniform(self) -> set[int]:
        """The steps that have one value for a whole sequence."""
        found: set[int] = set()
        for index, (op, operands, _) in enumerate(self.steps):
            if op in SEQUENCE_OPS or (op not in (*TOKEN_FIELDS, "input") and found.issuperset(operands)):
                found.add(index)
        return found

    def needs_advantage(self) -> bool:
        """Whether the advantage is a factor of every part of the derivative."""
        zero: list[bool] = []
        for op, operands, literal in self.steps:
            given = [zero[operand] for operand in operands]
            if op in ("add", "sub", "minimum", "maximum", "where"):
                zero.append(all(given[-2:]))
            elif op in ("div", "neg", "abs", "sqrt"):
                zero.append(given[0])
            else:
                zero.append(
                    op == "advantage" or (op == "mul" and any(given)) or (op == "constant" and not float(literal))
                )
        return zero[self.results.derivative]

    def without_constants(self) -> tuple["Program", tuple[float, ...]]:
        """Turns the constants into further parameters, of which there is at least one. Zeros stay: they save work."""
        steps, constants = list(self.steps), list[float]()
        for index, (op, _, literal) in enumerate(self.steps):
            if op == "constant" and float(literal):
                steps[index] = Step("parameter", literal=str(self.n_parameters + len(constants)))
                constants.append(float(literal))
        constants = constants or [0.0]
        return self._replace(n_parameters=self.n_parameters + len(constants), steps=tuple(steps)), tuple(constants)

    def pruned(self) -> "Program":
        """Without the steps that no result depends on."""
        kept = self.needed_for(self.results)
        for index in reversed(self.reductions()):
            if index in kept:
                kept = self.needed_for([*kept, *self.steps[index].operands])
        moved = {old: new for new, old in enumerate(kept)}
        steps = (self.steps[index] for index in kept)
        return self._replace(
            steps=tuple(step._replace(operands=tuple(moved[operand] for operand in step.operands)) for step in steps),
            results=Results(*(moved[index] for index in self.results)),
        )


@functools.cache
def parse(text: str) -> Program:
    head, *lines, last = (line.split() for line in text.splitlines())

    def references(words: list[str]) -> tuple[int, ...]:
        return tuple(int(word[1:]) for word in words if word.startswith("%"))

    steps = (Step(op, references(rest), "" if references(rest) else "".join(rest)) for _, _, op, *rest in lines)
    return Program(int(head[1]), int(head[3]), tuple(steps), Results(*references(last)))
