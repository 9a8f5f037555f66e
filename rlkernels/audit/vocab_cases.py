"""The calls that the audit makes of the ops over a vocabulary.

A saved batch holds no logits. So a small random head stands in for the model, and each row scores the token whose
log-prob is nearest to one of the batch's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels.audit.calls import Call, leaf
from rlkernels.audit.plain import (
    plain_linear_divergence,
    plain_linear_logprobs,
    plain_linear_policy_loss,
    plain_token_logprobs,
)
from rlkernels.audit.promises import AsAccurateAs
from rlkernels.audit.registry import Calls, audited
from rlkernels.objectives import SAPO, Objective
from rlkernels.ops.head.linear_divergence import linear_divergence
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.linear_policy_loss import linear_policy_loss
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.ops.head.topk_divergence import topk_divergence
from rlkernels.recording.batches import Batch

_ROWS, _WIDTH, _VOCAB_SIZE, _TOP_K = (2, 12), 32, 1003, 20  # no register's width divides the vocabulary
_SMALL_VOCAB_SIZE = 29  # where Triton's interpreter runs a program for each row of the weight


class Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor
    logits: Tensor
    token_ids: Tensor
    mask: Tensor


def head_for(batch: Batch, vocab_size: int = _VOCAB_SIZE) -> Head:
    generator = torch.Generator().manual_seed(batch.logprobs.numel())
    # Multiples of 1/16 make each logit exact in float32, in whatever order a library adds it up.
    sizes = ((*_ROWS, _WIDTH), (vocab_size, _WIDTH), (vocab_size,))
    hidden, weight, bias = (torch.randint(-20, 21, size, generator=generator) / 16 for size in sizes)
    logits = hidden @ weight.T + bias

    recorded = batch.logprobs[batch.mask & batch.logprobs.isfinite()]
    wanted = recorded[torch.randint(len(recorded), (*_ROWS, 1), generator=generator)] if len(recorded) else 0.0
    token_ids = (logits.log_softmax(-1) - wanted).abs().argmin(-1)
    mask = torch.arange(token_ids.numel()).view(_ROWS) % 5 != 3
    hidden, weight, bias, logits = (x.to(batch.logprobs.dtype) for x in (hidden, weight, bias, logits))
    return Head(hidden, weight, bias, logits, token_ids, mask)


def _every_option(head: Head) -> dict[str, Any]:
    top = head.logits.topk(_TOP_K).indices
    temperature = 0.5 + torch.arange(head.token_ids.numel()).view(_ROWS) / 32
    return {"temperature": temperature, "logit_scale": 2.0, "softcap": 30.0, "entropy": True, "extra_ids": top}


def _over_a_support(head: Head) -> dict[str, Any]:
    """With a repeated id and a pad, and with extra ids that are inside it."""
    top = head.logits.topk(_TOP_K).indices
    support_ids = torch.cat([top, top[..., :1], torch.full_like(top[..., :1], -100)], -1)
    return {**_every_option(head), "support_ids": support_ids}


@audited(token_logprobs, AsAccurateAs(plain_token_logprobs))
def _(batch: Batch) -> Calls:
    head = head_for(batch)
    yield Call("token_logprobs", leaf(head.logits), head.token_ids, head.mask)
    yield Call("token_logprobs with every option", leaf(head.logits), head.token_ids, head.mask, **_every_option(head))
    yield Call("token_logprobs over a support", leaf(head.logits), head.token_ids, head.mask, **_over_a_support(head))


@audited(linear_logprobs, AsAccurateAs(plain_linear_logprobs, factor=1.05, half_factor=1.5))
def _(batch: Batch) -> Calls:
    head = head_for(batch)
    arguments = leaf(head.hidden), leaf(head.weight), head.token_ids, head.mask
    yield Call("linear_logprobs", *arguments)
    yield Call("linear_logprobs with every option", *arguments, bias=leaf(head.bias), **_every_option(head))
    head = head_for(batch, _SMALL_VOCAB_SIZE)
    arguments = leaf(head.hidden), leaf(head.weight), head.token_ids, head.mask
    yield Call("linear_logprobs over a support", *arguments, bias=leaf(head.bias), **_over_a_support(head))


def _loss_and_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    objective: Objective,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    tokens = token_ids, old_logprobs, advantages, mask
    loss, _, scores = linear_policy_loss(hidden, weight, *tokens, objective=objective, **options)
    return loss, scores.logprobs


@audited(
    linear_policy_loss, AsAccurateAs(plain_linear_policy_loss, factor=1.05, half_factor=1.5), through=_loss_and_logprobs
)
def _(batch: Batch) -> Calls:
    # A smooth objective, since a rounding could put a token on the other side of a clip; and terms that do not cancel.
    head = head_for(batch)
    old_logprobs = plain_token_logprobs(head.logits.float(), head.token_ids, head.mask).logprobs - 0.25
    advantages = (torch.arange(head.token_ids.numel()).view(_ROWS) % 3).float()
    arguments = leaf(head.hidden), leaf(head.weight), head.token_ids, old_logprobs, advantages, head.mask
    options = {"bias": leaf(head.bias), "entropy_coef": 0.125, **_every_option(head)}
    yield Call("linear_policy_loss", *arguments, objective=SAPO())
    yield Call("linear_policy_loss with every option", *arguments, objective=SAPO(), **options)


@audited(linear_divergence, AsAccurateAs(plain_linear_divergence, factor=1.05, half_factor=1.5))
def _(batch: Batch) -> Calls:
    # Few rows, since each metric has kernels of its own. The other head is the first half of the policy's.
    head = head_for(batch)
    hidden, mask = head.hidden[:, :3], head.mask[:, 1:4]
    arguments = leaf(hidden), leaf(head.weight), hidden[..., : _WIDTH // 2], head.weight[:, : _WIDTH // 2], mask
    yield Call("linear_divergence kl", *arguments, metric="kl")
    for metric in ("reverse_kl", "tv"):
        yield Call(f"linear_divergence {metric}", *arguments, metric=metric, reduction="token-mean")
    options = {"bias": leaf(head.bias), "temperature": 0.75, "softcap": 30.0, "other_logit_scale": 2.0}
    yield Call("linear_divergence jsd", *arguments, metric="jsd", beta=0.25, reduction="token-mean", **options)


@audited(topk_divergence)
def _(batch: Batch) -> Calls:
    # The batch's tokens in groups, each with a share of the mass.
    n_rows = min(batch.logprobs.numel() // 5, 1024)
    new, old = (x.flatten()[: 5 * n_rows].view(n_rows, 5) - 1.625 for x in (batch.logprobs, batch.old_logprobs))
    for metric in ("tv", "kl"):
        yield Call(f"topk_divergence {metric}", new, old, metric=metric)
