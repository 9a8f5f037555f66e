"""Lays a traced program out for the C++ interpreter. csrc/tokens/program.h describes the slots."""

from collections.abc import Sequence
from typing import NamedTuple

from rlkernels.backends.cpu_rewrites import COLUMNS, rewritten, thresholds_of_change
from rlkernels.objectives.program import Program


class Instruction(NamedTuple):
    op: str
    out: int
    operands: Sequence[int]  # always three


class Routine(NamedTuple):
    kind: str  # the reduction that its result goes into, or "terms"
    uniform: list[Instruction]
    body: list[Instruction]
    results: Sequence[int]  # always four
    thresholds: Sequence[int]  # none, or the slots of `thresholds_of_change`


def assemble(program: Program) -> tuple[int, int, list[float], list[Routine]]:
    """The arguments of the C++ module's `Program`."""
    program = rewritten(program)
    steps, reductions = program.steps, program.reductions()
    constants = [index for index, step in enumerate(steps) if step.op == "constant"]
    first_parameter = len(COLUMNS) + program.n_inputs
    first_constant = first_parameter + program.n_parameters

    given = {index: slot for slot, index in enumerate(constants + reductions, first_constant)}
    for index, (op, _, literal) in enumerate(steps):
        if op in COLUMNS:
            given[index] = COLUMNS.index(op)
        elif op in ("input", "parameter"):
            given[index] = (len(COLUMNS) if op == "input" else first_parameter) + int(literal)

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
    thresholds = [slots[index] for index in thresholds_of_change(program, results)]
    return routine._replace(results=[slots[index] for index in results], thresholds=thresholds)
