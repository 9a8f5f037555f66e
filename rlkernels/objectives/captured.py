"""Tells whether the globals and enclosing variables of a function are unchanged, without running it."""

import builtins
import dis
import functools
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# What a function gets from these depends on its arguments alone.
_LIBRARIES = ("torch", "math", "rlkernels")
_BUILTINS = "abs all any bool dict enumerate float int isinstance len list max min pow range str sum tuple zip"
_PURE = {id(getattr(builtins, name)) for name in _BUILTINS.split()}
_IMMUTABLE = (bool, int, float, str, type(None))


def captured_state(function: Any, callers: tuple[object, ...] = ()) -> tuple[object, ...] | None:
    """The values that the function captures, also through the functions that it calls. Plain imports are left out.

    None if it captures anything that can change from within, such as a dict, an object or a tensor.
    """
    names = _global_names(function.__code__)
    if names is None or function in callers:
        return None
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # an enclosing variable that has no value yet
        return None
    variables = list(zip(function.__code__.co_freevars, cells, strict=True))
    variables += [(name, function.__globals__.get(name, vars(builtins).get(name))) for name in names]
    if callers:  # an objective's own defaults are its parameters
        variables += [
            ("", value) for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        ]

    state: list[object] = []
    for name, value in variables:
        if type(value) in _IMMUTABLE:
            state.append(repr(value))  # which tells 1 from True, and equals itself for a NaN
        elif not _is_library(value):
            is_plain = type(value) is FunctionType and not vars(value)
            if not is_plain or (inner := captured_state(value, (*callers, function))) is None:
                return None
            state.append((value.__code__, inner))
        elif not isinstance(value, ModuleType) and name != value.__name__:  # as after `gate = torch.tanh`
            state.append(value)
    return tuple(state)


def _is_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if not isinstance(value, (type, FunctionType, BuiltinFunctionType)):
        return False
    # A library also makes functions and classes around the user's, and those it does not hold by name.
    module = sys.modules.get(value.__module__)
    return id(value) in _PURE or (_is_library(module) and getattr(module, value.__name__, None) is value)


@functools.cache
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those that the code and the code within it read. None if it imports, since a module may hold anything."""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            return None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (inner := _global_names(constant)) is None:
                return None
            names += inner
    return tuple(dict.fromkeys(names))
