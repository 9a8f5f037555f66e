"""Lays a traced program out for the C++ interpreter, in fewer and cheaper steps that change no bit of a result.

csrc/tokens/program.h describes the slots.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rlkernels.objectives.program import TOKEN_FIELDS, Program, Step

# What the driver computes for a whole block, at less cost than the interpreter would.
_COLUMNS = (*TOKEN_FIELDS, "prob", "old_prob", "unclamped")
_COLUMN_OF = {
    "exp(logprob)": "prob",
    "exp(old_logprob)": "old_prob",
    "eq(log_ratio, sub(logprob, old_logprob))": "unclamped",
}
# By an op and the place of a product among its operands. The product is still rounded, but it is not stored.
_WITH_PRODUCT = {
    "mul": ("product_times", "product_times"),
    "add": ("product_plus", "product_plus"),
    "sub": ("product_minus", "minus_product"),
}
_ZERO = Step("constant", literal="0.0")
_MOST_THRESHOLDS = 2


class Instruction(NamedTuple):
    op: str
    out: int
    operands: Sequence[int]  # always three


class Routine(NamedTuple):
    kind: str  # the reduction that its result goes into, or "terms"
    uniform: list[Instruction]
    body: list[Instruction]
    results: Sequence[int]  # always four
    thresholds: Sequence[int]  # none, or the slots of `_thresholds_of_change`


def assemble(program: Program) -> tuple[int, int, list[float], list[Routine]]:
    """The arguments of the C++ module's `Program`."""
    program = _rewritten(program)
    steps, reductions = program.steps, program.reductions()
    constants = [index for index, step in enumerate(steps) if step.op == "constant"]
    first_parameter = len(_COLUMNS) + program.n_inputs
    first_constant = first_parameter + program.n_parameters

    given = {index: slot for slot, index in enumerate(constants + reductions, first_constant)}
    for index, (op, _, literal) in enumerate(steps):
        if op in _COLUMNS:
            given[index] = _COLUMNS.index(op)
        elif op in ("input", "parameter"):
            given[index] = (len(_COLUMNS) if op == "input" else first_parameter) + int(literal)

    first_free = first_constant + len(constants) + len(reductions)
    passes = [*((steps[index].op, steps[index].operands * 4) for index in reductions), ("terms", program.results)]
    routines = [_routine(program, kind, results, dict(given), first_free) for kind, results in passes]
    return program.n_inputs, program.n_parameters, [float(steps[index].literal) for index in constants], routines


def _routine(program: Program, kind: str, results: Sequence[int], slots: dict[int, int], next_slot: int) -> Routine:
    """A temporary takes the slot that was freed last, which is the likeliest to be in the cache."""
    computed, uniform = [index for index in program.needed_for(results) if index not in slots], program.uniform()
    last_reader = {operand: index for index in computed for operand in program.steps[index].operands}
    temporaries = set(computed) - uniform - set(results)
    routine, free = Routine(kind, [], [], (), ()), list[int]()
    for index in sorted(computed, key=lambda index: index not in uniform):
        op, operands, _ = program.steps[index]
        free += [slots[operand] for operand in temporaries.intersection(operands) if last_reader[operand] == index]
        if not free:
            free, next_slot = [next_slot], next_slot + 1
        slots[index] = free.pop()
        instruction = Instruction(op, slots[index], [slots[operand] for operand in (operands * 3)[:3]])
        (routine.uniform if index in uniform else routine.body).append(instruction)
    thresholds = [slots[index] for index in _thresholds_of_change(program, results)]
    return routine._replace(results=[slots[index] for index in results], thresholds=thresholds)


def _rewritten(program: Program) -> Program:
    cheaper = tuple(_cheaper(program.steps, step) for step in program.steps)
    return _with_products(program._replace(steps=cheaper).pruned()).pruned()


def _cheaper(steps: Sequence[Step], step: Step) -> Step:
    def spelled(step: Step, depth: int) -> str:
        operands = ", ".join(spelled(steps[operand], depth - 1) for operand in step.operands) if depth else ""
        return f"{step.op}({operands})" if step.operands else step.op

    if column := _COLUMN_OF.get(spelled(step, 2)):
        return Step(column, step.operands[:1])  # with no operand it would count as uniform
    # A condition has all its bits set or none, so it can mask a value whose alternative is +0.
    if step.op == "where" and steps[step.operands[2]] == _ZERO:
        return Step("and", step.operands[:2])
    if step.op == "where" and steps[step.operands[1]] == _ZERO:
        return Step("and_not", step.operands[::2])
    return step


def _with_products(program: Program) -> Program:
    """Moves each product that has one reader into that reader."""
    steps, uniform = list(program.steps), program.uniform()
    n_readers = Counter([*program.results, *(operand for step in steps for operand in step.operands)])
    for index, (op, operands, _) in enumerate(program.steps):
        for place, name in enumerate(_WITH_PRODUCT.get(op, ())):
            product = operands[place]
            if steps[product].op == "mul" and n_readers[product] == 1 and product not in uniform:
                steps[index] = Step(name, (*steps[product].operands, operands[1 - place]))
                break
    return program._replace(steps=tuple(steps))


def _thresholds_of_change(program: Program, results: Sequence[int]) -> list[int]:
    """The uniform steps that p − q is compared with, if nothing else is done with p and q, as in a trust region.

    The driver then needs the exact probabilities only near those thresholds.
    """
    uniform, steps = program.uniform(), program.steps
    probabilities: set[int] = set()
    changes: set[int] = set()  # p − q and q − p, also negated or as magnitudes
    thresholds: set[int] = set()
    for index in program.needed_for(results):
        op, operands, _ = steps[index]
        if op in ("prob", "old_prob"):
            probabilities.add(index)
        elif index in uniform or (probabilities | changes).isdisjoint(operands):
            continue
        elif (op == "sub" and len(probabilities.intersection(operands)) == 2) or (
            op in ("neg", "abs") and operands[0] in changes
        ):
            changes.add(index)
        elif op in ("lt", "le") and changes.intersection(operands) and uniform.intersection(operands):
            thresholds |= uniform.intersection(operands)
        else:
            return []
    only_compared = (probabilities | changes).isdisjoint(results)
    return sorted(thresholds) if only_compared and len(thresholds) <= _MOST_THRESHOLDS else []
