"""Runs a custom objective's own function under autograd. The traced program serves only to find that function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlkernels.backends.reference import exact
from rlkernels.backends.reference.tokens import Batch
from rlkernels.objectives import Rule, Term, Token
from rlkernels.objectives.tracer import variant_of

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "abs": torch.abs,
    "sqrt": exact.sqrt,
    "exp": exact.exp,
    "log": exact.log,
    "sigmoid": exact.sigmoid,
    # Which of −0 and +0 torch returns for a tie depends on the device.
    "minimum": lambda a, b: torch.minimum(a, b) + 0,
    "maximum": lambda a, b: torch.maximum(a, b) + 0,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "ne": torch.ne,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "where": torch.where,
    "detach": torch.detach,
    "with_slope": exact.with_slope,
}


class _TensorArithmetic:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def constant(self, number: float) -> Tensor:
        return self._batch.layout.parameters([number])[0]

    def apply(self, op: str, *operands: Tensor) -> Tensor:
        if op in _ELEMENTWISE:
            return _ELEMENTWISE[op](*operands)
        x, usable = operands[0].detach(), self._batch.usable
        if op == "sequence_max":
            padded = torch.nn.functional.pad(x.where(usable, -torch.inf), (0, 1), value=-torch.inf)
            return padded.amax(-1, keepdim=True) + 0
        total = exact.ordered_sum(x.where(usable, 0))[:, None]
        return (total / self._batch.live.sum(-1, keepdim=True).clamp(min=1) if op == "sequence_mean" else total).to(x)


def custom_term(rule: Rule, batch: Batch, logprob: Tensor) -> Term:
    token = batch.token(logprob)
    fields: tuple[Any, ...] = (token.logprob, token.old_logprob, token.advantage, token.log_ratio, token.ratio)
    users_token = Token(_TensorArithmetic(batch), fields, batch.inputs.__getitem__)
    variant = variant_of(rule.name)
    # Any further parameters are the program's copies of constants, which the function reads for itself.
    return Term(*variant.evaluate(users_token, batch.parameters(rule)[: len(variant.numbers)]))
