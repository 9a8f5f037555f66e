"""Rewrites a traced program into the fewer and cheaper steps that the C++ interpreter has. No result changes a bit."""

from collections import Counter
from collections.abc import Sequence

from rlkernels.objectives.program import TOKEN_FIELDS, Program, Step

# What the driver computes for a whole block, at less cost than the interpreter would.
COLUMNS = (*TOKEN_FIELDS, "prob", "old_prob", "unclamped")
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


def rewritten(program: Program) -> Program:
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


def thresholds_of_change(program: Program, results: Sequence[int]) -> list[int]:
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
