"""`dppo_mask`."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.backends.interface import Tokens
from rlkernels.objectives import DPPO, Rule
from rlkernels.ops.arguments import check_instance
from rlkernels.ops.registration import Op
from rlkernels.ops.tokens.inputs import gather_tokens, objective_rule


def dppo_mask(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    objective: DPPO = DPPO(),
    divergence: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """True where a token is live and DPPO does not block it. The arguments are those of `policy_loss`.

    A zero advantage is judged like a negative one. A token with a NaN input is kept, so that the NaN reaches the loss.

    To take the mask against one set of old log-probs and the ratio against another, pass the mask as `weights` to a
    loss with `DPPO(delta=math.inf)`.
    """
    tokens = gather_tokens(logprobs, old_logprobs, advantages, mask, divergence=divergence)
    check_instance("objective", objective, DPPO, "DPPO()")
    keep = _mask_op(tokens, _MaskOptions(objective_rule(objective, logprobs.device, divergence is not None), backend))
    return keep.squeeze(0) if logprobs.dim() == 1 else keep


class _MaskOptions(NamedTuple):
    dppo: Rule
    backend: str | None


def _mask(tokens: Tokens, options: _MaskOptions) -> Tensor:
    return backends.select(options.backend, tokens.logprobs).dppo_mask(tokens, options.dppo)


_mask_op = Op("dppo_mask", _mask, lambda tokens, _: tokens.logprobs.new_empty(tokens.logprobs.shape, dtype=torch.bool))
