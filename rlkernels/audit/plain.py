"""The vocabulary ops as one would write them in torch. In float64 they are the audit's oracle."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkernels.objectives import Objective
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.results import TokenScores


def _tempered(logits: Tensor, temperature: float | Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    capped = scaled if softcap is None else softcap * torch.tanh(scaled / softcap)
    return capped / (temperature[..., None] if isinstance(temperature, Tensor) else temperature)


def plain_token_logprobs(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
) -> TokenScores:
    tempered = _tempered(logits, temperature, logit_scale, softcap)
    inside = torch.full_like(logits, support_ids is None, dtype=torch.bool)
    if support_ids is not None:
        token = token_ids[..., None]
        inside.scatter_(-1, torch.cat([token, support_ids.where(support_ids >= 0, token)], -1), True)
    logprobs = tempered.where(inside, -torch.inf).log_softmax(-1)
    return TokenScores(
        logprobs.gather(-1, token_ids[..., None])[..., 0] * mask,
        -(logprobs.exp() * logprobs.where(inside, 0)).sum(-1) * mask if entropy else None,
        None if extra_ids is None else logprobs.gather(-1, extra_ids) * mask[..., None],
    )


def plain_linear_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, mask: Tensor, *, bias: Tensor | None = None, **options: Any
) -> TokenScores:
    return plain_token_logprobs(F.linear(hidden, weight, bias), token_ids, mask, **options)


def plain_linear_policy_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    objective: Objective,
    entropy_coef: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The loss and the log-probs. The per-token part is the reference, against which it is audited on its own."""
    logprobs, entropy, _ = plain_linear_logprobs(hidden, weight, token_ids, mask, **options)
    loss = policy_loss(logprobs, old_logprobs, advantages, mask, objective=objective, backend="reference").loss
    return loss if entropy is None else loss - entropy_coef * entropy.sum() / mask.sum(), logprobs.detach()


def plain_linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    other_hidden: Tensor,
    other_weight: Tensor,
    mask: Tensor,
    *,
    metric: str,
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    reduction: str = "none",
    bias: Tensor | None = None,
    softcap: float | None = None,
    other_logit_scale: float = 1.0,
) -> Tensor:
    """`reduction` is `none` or `token-mean`."""
    log_p = _tempered(F.linear(hidden, weight, bias), temperature, 1.0, softcap).log_softmax(-1)
    log_q = _tempered(F.linear(other_hidden, other_weight), temperature, other_logit_scale, None).log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    log_mixture = (beta * q + (1 - beta) * p).log()
    terms = {
        "kl": q * (log_q - log_p),
        "reverse_kl": p * (log_p - log_q),
        "jsd": beta * q * (log_q - log_mixture) + (1 - beta) * p * (log_p - log_mixture),
        "tv": (p - q).abs() / 2,
    }
    divergences = terms[metric].sum(-1) * mask
    return divergences if reduction == "none" else divergences.sum() / mask.sum()
