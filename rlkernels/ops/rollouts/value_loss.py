"""`value_loss`: one more objective of the loss driver, with the values in the log-probs' place."""

import math
from typing import NamedTuple

from torch import Tensor

from rlkernels._checks import check_number
from rlkernels.backends.interface import Tokens
from rlkernels.objectives import Objective, Rule
from rlkernels.ops.arguments import FLOAT_DTYPES, REAL_DTYPES, warn_of_lost_gradients
from rlkernels.ops.rollouts.statistics import ValueStats
from rlkernels.ops.tokens.inputs import TokenLayout
from rlkernels.ops.tokens.policy_loss import attached_loss, loss_spec


class ValueLoss(NamedTuple):
    loss: Tensor
    stats: ValueStats


class _Critic(Objective):
    def __init__(self, clip: float) -> None:
        self._clip = clip

    def _rule(self) -> Rule:
        return Rule("critic", (self._clip,))


def value_loss(
    values: Tensor,
    old_values: Tensor | None,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float | None = None,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> ValueLoss:
    """The critic's loss, ½(values − returns)², and its statistics in one pass. Only `values` gets a gradient.

    Args:
        values: the critic's, as `[B, T]` or `[N]`. Sequences packed by `cu_seqlens` are `[N]` or `[1, N]`.
        old_values: those from before the update. They are read only with `clip`, and may otherwise be None.
        returns: the targets, one a token or one a sequence.
        mask: non-zero where a token is live. Values under the mask have no effect.
        clip: a token's loss is at least that of its value held to within `clip` of the old one. Where that is the
            larger loss, the token counts as clipped and has no gradient.
        reduction: one of `policy_loss`'s.
        normalizer: replaces what the reduction divides by, so that parts of a batch add up to the whole.
        cu_seqlens: `[sequences + 1]` offsets into packed tokens.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.
    """
    layout = TokenLayout("values", values, cu_seqlens)
    new = layout.values
    old = new if old_values is None else layout.rows("old_values", old_values, FLOAT_DTYPES)
    if clip is not None:
        check_number("clip", clip, or_equal=True)
        if old_values is None:
            raise ValueError("old_values must be given with clip")
    tokens = Tokens(
        new,
        new if clip is None else old,
        layout.rows("returns", returns, REAL_DTYPES, per_sequence=True),
        None if mask is None else layout.rows("mask", mask, REAL_DTYPES),
        cu_seqlens=layout.cu_seqlens,
    )
    spec = loss_spec(tokens, _Critic(math.inf if clip is None else clip), reduction, normalizer, None)
    warn_of_lost_gradients("value_loss", {"returns": returns, "normalizer": normalizer})
    output = attached_loss(tokens, spec, backend)
    loss = output.loss.view(values.shape) if spec.reduction.per_token else output.loss
    return ValueLoss(loss, ValueStats(output.totals))
