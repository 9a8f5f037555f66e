"""Audits an objective from a user's file: the kernels against the reference, and the reference against eager torch."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlkernels._files.errors import InputError
from rlkernels.audit.calls import Call, leaf
from rlkernels.audit.cases import objective_calls
from rlkernels.audit.promises import SAME_BITS, Judges, Verdict
from rlkernels.audit.registry import Calls, Case
from rlkernels.audit.user_code import blamed_on, load_module
from rlkernels.backends.interface import LOG_RATIO_LIMIT
from rlkernels.objectives import Objective, Term
from rlkernels.objectives.custom import CustomObjective
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.recording.batches import Batch

_TOLERANCE = 1e-5  # torch rounds to float32 what it makes of Python numbers alone, as in where(condition, 0.1, 0.2)
_LOGICAL = re.compile(r"(logical_|bitwise_)(and|or|not)_?|__([ir]?(and|or)|invert)__")


@contextmanager
def objective_cases(place: str) -> Iterator[list[Case]]:
    """`place` is FILE.py:NAME, and names an objective or a constructor that needs no argument."""
    file, _, name = place.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"--objective must be FILE.py:NAME; got {place!r}")
    path = Path(file)
    with load_module(path) as module:
        if not hasattr(module, name):
            raise InputError(f"{path} does not define {name}")
        objective = getattr(module, name)
        if isinstance(objective, type) and issubclass(objective, Objective):
            with blamed_on(path, f"{name}() failed, so name an objective that has its parameters"):
                objective = objective()
        if not isinstance(objective, Objective):
            raise InputError(f"{name} in {path} must come from rlkernels.custom_objective")
        with blamed_on(path, f"{name} cannot be traced"):
            objective._rule()
        cases = [Case(policy_loss.__name__, policy_loss, SAME_BITS, partial(objective_calls, objective))]
        if isinstance(objective, CustomObjective):
            cases.append(Case(name, _reference_terms, _AsEagerTorch(), partial(_eager_calls, objective)))
        yield cases


def eager_terms(
    logprobs: Tensor,
    old: Tensor,
    advantages: Tensor,
    mask: Tensor,
    objective: CustomObjective,
    inputs: dict[str, Tensor],
) -> Term:
    """The objective's function on plain float64 tensors of the shape `[B, T]`. Nothing of the tracer takes part."""

    def over_sequence(reduce: Callable[..., Tensor], neutral: float) -> Callable[[Tensor], Tensor]:
        return lambda x: reduce((x + torch.zeros_like(old)).detach().where(mask, neutral), 1, True).expand_as(old) + 0

    log_ratio = (logprobs - old).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    fields = {"logprob": logprobs, "prob": logprobs.exp(), "log_ratio": log_ratio, "ratio": log_ratio.exp()}
    fields |= {"old_logprob": old, "old_prob": old.exp(), "advantage": advantages}
    token = SimpleNamespace(
        **{name: values.clone() for name, values in fields.items()},
        inputs={name: values.expand_as(old).clone() for name, values in inputs.items()},
        sequence_sum=over_sequence(torch.sum, 0.0),
        sequence_mean=over_sequence(torch.nanmean, math.nan),
        sequence_max=over_sequence(torch.amax, -math.inf),
    )
    numbers = {name: old.new_tensor(getattr(objective, name)) for name in objective._numbers()}
    # With copies saved, a later write into a tensor does not stop the backward.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_copy, lambda saved: saved), _InFloat64():
        result = type(objective)._function(token, **vars(objective) | numbers)
    return result if isinstance(result, Term) else Term(result)


def _copy(values: Tensor) -> Tensor:
    return values.detach().clone()


class _InFloat64(TorchFunctionMode):
    """Only dtypes change: float32 means float64, and an input, which is a float here, may serve as a condition."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        args = [_widened(argument) for argument in args]
        kwargs = {key: _widened(argument) for key, argument in (kwargs or {}).items()}
        for place, argument in enumerate(args):
            is_condition = (
                place == 0 if func is torch.where else place == 1 and name.startswith(("where", "masked_fill"))
            )
            if (is_condition or _LOGICAL.fullmatch(name)) and isinstance(argument, Tensor):
                args[place] = argument.bool()
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs)


def _widened(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument


def _reference_terms(
    logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, objective: Objective, inputs: dict[str, Tensor]
) -> Tensor:
    options: dict[str, Any] = {"objective": objective, "inputs": inputs, "reduction": "none", "backend": "reference"}
    return policy_loss(logprobs, old, advantages, mask, **options).loss


def _eager_calls(objective: Objective, batch: Batch) -> Calls:
    """The log-probs are moved off any bound of a `clamp`, where the gradient depends on torch's version."""
    finite = batch.logprobs.isfinite() & batch.old_logprobs.isfinite() & batch.advantages.isfinite()
    new, old, advantages = (values.double().where(finite, -1) for values in batch[:3])
    new = new - 1e-3 * torch.rand(new.shape, generator=torch.Generator().manual_seed(0))
    names = [name for name, _ in objective._inputs()]
    for offset in (0, 1) if names else (0,):  # a made-up input is a log-prob, and then at least 0
        inputs = {name: old.roll(shift, -1) for shift, name in enumerate(names, 1)}
        inputs = {name: (-0.5 - values).clamp(min=0) if offset else values for name, values in inputs.items()}
        yield Call("against eager torch", leaf(new), old, advantages, finite & (batch.mask != 0), objective, inputs)


class _AsEagerTorch:
    """Each token's loss and gradient are those of `eager_terms`, wherever those are finite."""

    name: ClassVar[str] = "as eager torch"

    def judges(self, function: Callable[..., Any], call: Call, device: torch.device) -> Judges:
        def masked_terms(
            logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, objective: Any, inputs: Any
        ) -> Tensor:
            logprobs = logprobs.where(mask, old)  # so that a masked token gets no gradient, even a NaN
            return eager_terms(logprobs, old, advantages, mask, objective, inputs).loss.where(mask, 0)

        return {name: partial(_compare, expected) for name, expected in call.run(masked_terms, device).items()}


def _compare(expected: Tensor, actual: Tensor) -> Verdict:
    actual, expected = actual[expected.isfinite()], expected[expected.isfinite()]
    sizes = expected.abs()
    typical = sizes[sizes > 0].median().nan_to_num(1.0)  # for a token whose parts cancel
    ratios = ((actual - expected).abs() / (_TOLERANCE * (sizes + typical))).nan_to_num(math.inf)
    return Verdict(error_ratio=ratios.max().item() if ratios.numel() else 0.0)
