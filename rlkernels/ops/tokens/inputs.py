"""Checks the per-token arguments, and brings them to the two-dimensional form that backends take.

A new per-token input is an argument and a line of `gather_tokens`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlkernels.backends.interface import Tokens
from rlkernels.objectives import DPPO, Objective, Rule
from rlkernels.ops.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    REAL_DTYPES,
    check_instance,
    check_tensor,
    is_plain,
    readable,
)
from rlkernels.ops.schema import on_device, replaced


class TokenLayout:
    """The shape of one call's tokens, taken from the argument that errors call `name`. `values` are its rows."""

    def __init__(self, name: str, values: Tensor, cu_seqlens: Tensor | None) -> None:
        self._eager = not is_dynamo_compiling()
        if not (self._eager and is_plain(values, FLOAT_DTYPES, None)):
            values = _checked(name, values, FLOAT_DTYPES, None)
        self._name, self._shape, self._device = name, values.shape, values.device
        self._flat = len(self._shape) == 1
        if not self._flat and len(self._shape) != 2:
            raise ValueError(f"{name} must have the shape [B, T] or [N]; got {list(self._shape)}")
        self.values = values.unsqueeze(0) if self._flat else values
        self.cu_seqlens = None if cu_seqlens is None else checked_offsets(cu_seqlens, name, values)

    def rows(self, name: str, values: Any, dtypes: tuple[torch.dtype, ...], per_sequence: bool = False) -> Tensor:
        """`values` as `[B, T]` or `[1, N]`, or as `[B, 1]` if they may be, and are, one a sequence."""
        if not (self._eager and is_plain(values, dtypes, self._device)):
            values = _checked(name, values, dtypes, self._device)
        shape = values.shape
        if shape == self._shape:
            return values.unsqueeze(0) if self._flat else values
        count = self.cu_seqlens.shape[0] - 1 if self.cu_seqlens is not None else 1 if self._flat else self._shape[0]
        if per_sequence and (shape == (count,) or shape == (count, 1)):
            return values.unsqueeze(1) if len(shape) == 1 else values
        otherwise = f", or one value a sequence, [{count}] or [{count}, 1]" if per_sequence else ""
        raise ValueError(
            f"{name} must have the shape of {self._name}, {list(self._shape)}{otherwise}; got {list(shape)}"
        )

    def custom_rows(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.rows(f"inputs[{name!r}]", inputs[name], REAL_DTYPES, per_sequence=True) for name in inputs)


def gather_tokens(
    logprobs: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor | None,
    mask: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    shaped_by: str = "logprobs",  # the argument whose shape errors cite
) -> Tokens:
    """The fields of `Tokens`, as a caller gave them, with `inputs` from `read_by`."""
    layout = TokenLayout(shaped_by, logprobs, cu_seqlens)
    return Tokens(
        layout.values,
        layout.rows("old_logprobs", old_logprobs, FLOAT_DTYPES),
        layout.rows("advantages", advantages, REAL_DTYPES, per_sequence=True),
        None if mask is None else layout.rows("mask", mask, REAL_DTYPES),
        None if weights is None else layout.rows("weights", weights, REAL_DTYPES, per_sequence=True),
        None if divergence is None else layout.rows("divergence", divergence, FLOAT_DTYPES),
        None if ref_logprobs is None else layout.rows("ref_logprobs", ref_logprobs, FLOAT_DTYPES),
        layout.cu_seqlens,
        layout.custom_rows(inputs) if inputs else (),
    )


def read_by(objective: Objective, inputs: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """The caller's `inputs` in the order of the objective's program, which must read exactly these."""
    check_instance("objective", objective, Objective, "DPPO()")
    if inputs is None and not objective._inputs():
        return {}
    lines = dict(objective._inputs())
    if inputs is None:
        inputs = {}
    elif not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict of names and tensors; got {type(inputs).__name__}")
    for name, line in lines.items():
        if name not in inputs:
            raise ValueError(f"inputs must hold {name!r}, which the objective reads at {line}")
    for name in inputs:
        if name not in lines:
            raise ValueError(f"inputs holds {name!r}, which the objective {type(objective).__name__} does not read")
    return {name: inputs[name] for name in lines}


def _checked(name: str, values: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> Tensor:
    check_tensor(name, values, dtypes, device)
    return readable(values)


def checked_offsets(cu_seqlens: Tensor, name: str, packed: Tensor) -> Tensor:
    """Backends check the values, each in the way that its device allows."""
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, packed.device)
    if packed.dim() != 1 and packed.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs packed {name} of the shape [N] or [1, N]; got {list(packed.shape)}")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have the shape [sequences + 1]; got {list(cu_seqlens.shape)}")
    return readable(cu_seqlens).contiguous()


def objective_rule(objective: Objective, device: torch.device, given_divergence: bool = False) -> Rule:
    if not given_divergence:
        rule = objective._rule()
    elif isinstance(objective, DPPO):
        rule = objective._rule(given_divergence=True)
    else:
        raise ValueError(f"divergence is used by DPPO only; got the objective {type(objective).__name__}")
    if not is_dynamo_compiling():
        return rule
    # torch 2.11 compiles in a field that it meets only inside 1 + ε, so each field meets a tensor as well.
    fields = [getattr(objective, name) for name in getattr(objective, "__match_args__", ())]
    numbers = on_device([*rule.parameters, *(value for value in fields if isinstance(value, float))], device)
    return replaced(rule, parameters=numbers[: len(rule.parameters)])
