"""`topk_divergence`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_choice
from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, readable, result_dtype
from rlkernels.ops.registration import Op
from rlkernels.results import TokenScores


def topk_divergence(
    logprobs: Tensor, old_logprobs: Tensor, *, metric: str = "tv", backend: str | None = None
) -> Tensor:
    """The divergence between two policies over K tokens and one bucket for the rest (arXiv 2602.04879).

    It decides DPPO's mask through `policy_loss(divergence=...)`, and like that mask it carries no gradient. The
    result has the shape `[...]`. The bucket has a probability of at least 1e-12.

    Args:
        logprobs: `[..., K]`, of K distinct tokens.
        old_logprobs: the sampler's, of the same tokens. A slot is empty if it is −inf here, and −inf or 0 in
            `logprobs`: the log-prob ops give 0 to an id of −100.
        metric: `tv`, half the L1 distance, or `kl`, KL(old‖new).
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.
    """
    check_tensor("logprobs", logprobs, FLOAT_DTYPES)
    check_tensor("old_logprobs", old_logprobs, FLOAT_DTYPES, logprobs.device)
    check_choice("metric", metric, ("tv", "kl"))
    shape = logprobs.shape
    if not shape:
        raise ValueError("logprobs must have the shape [..., K]; got a 0-d tensor")
    if old_logprobs.shape != shape:
        raise ValueError(f"old_logprobs must have the shape of logprobs, {list(shape)}; got {list(old_logprobs.shape)}")
    if old_logprobs.dtype is torch.float64:
        old_logprobs = old_logprobs.to(result_dtype(logprobs))
    *leading, width = shape
    new = readable(logprobs.detach()).reshape(math.prod(leading), width)
    old = readable(old_logprobs.detach()).reshape(math.prod(leading), width)
    return _divergence_op(_Policies(new, old), _DivergenceOptions(metric, backend)).reshape(leading)


def topk_divergence_with_sampled(
    scores: TokenScores,
    token_ids: Tensor,
    old_logprobs: Tensor,
    top_ids: Tensor,
    top_logprobs: Tensor,
    metric: str,
    backend: str | None = None,
) -> Tensor:
    """Top-K DPPO's divergence: the sampled token joins the sampler's top K, unless it is among them.

    `scores` are the policy's, with `top_ids` as their extra ids.
    """
    assert scores.extra_logprobs is not None
    is_listed = (top_ids == token_ids[..., None]).any(-1, keepdim=True)
    is_empty = torch.cat([top_ids == IGNORED_ID, is_listed], -1)
    new = torch.cat([scores.extra_logprobs, scores.logprobs[..., None]], -1)
    old = torch.cat([top_logprobs.to(new.dtype), old_logprobs[..., None]], -1)
    new, old = (logprobs.masked_fill(is_empty, -torch.inf) for logprobs in (new, old))
    return topk_divergence(new, old, metric=metric, backend=backend)


class _Policies(NamedTuple):
    logprobs: Tensor
    old_logprobs: Tensor


class _DivergenceOptions(NamedTuple):
    metric: str
    backend: str | None


def _divergence(policies: _Policies, options: _DivergenceOptions) -> Tensor:
    return backends.select(options.backend, policies.logprobs).topk_divergence(*policies, options.metric)


def _fake_divergence(policies: _Policies, options: _DivergenceOptions) -> Tensor:
    return policies.logprobs.new_empty(policies.logprobs.shape[0], dtype=result_dtype(policies.logprobs))


_divergence_op = Op("topk_divergence", _divergence, _fake_divergence)
