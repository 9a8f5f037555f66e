"""`scored_divergence` from whole logits, for a model whose head is more than a matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkernels import backends
from rlkernels.backends.vocab_interface import Metric, Softmax
from rlkernels.ops.arguments import result_dtype
from rlkernels.ops.head.linear_divergence import DivergenceOptions, checked_metric
from rlkernels.ops.head.token_logprobs import token_logprobs


def logits_divergence(logits: Tensor, other_logits: Tensor, options: DivergenceOptions) -> tuple[Tensor, Tensor | None]:
    """From two `[N, V]`, each row's divergence before any weight or reduction, and its entropy as a constant."""
    logits, other_logits = (each.to(result_dtype(logits)).contiguous() for each in (logits, other_logits))
    with torch.no_grad():
        policy, entropy = _softmax(logits.detach(), options)
        other, _ = _softmax(other_logits.detach(), options._replace(entropy=False))
    metric = checked_metric(options.metric, options.beta)
    return _Divergence.apply(logits, other.logits, policy.constants, other.constants, metric, options.backend), entropy


def _softmax(logits: Tensor, options: DivergenceOptions) -> tuple[Softmax, Tensor | None]:
    peak, likeliest = logits.max(1)
    scores = token_logprobs(
        logits, likeliest, temperature=options.temperature, entropy=options.entropy, backend=options.backend
    )
    mass = (-scores.logprobs.double()).exp()
    # The mass is that of the temperature as the kernels round it.
    inv_temperature = (torch.ones_like(mass) / options.temperature).to(logits.dtype).double()
    constants = torch.stack([peak.double(), mass, inv_temperature, torch.zeros_like(mass)], 1)
    return Softmax(logits, constants, has_softcap=False), scores.entropy


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        other_logits: Tensor,
        constants: Tensor,
        other_constants: Tensor,
        metric: Metric,
        backend: str | None,
    ) -> Tensor:
        ctx.kernels, ctx.metric = backends.select(backend, logits), metric
        sums = constants.new_zeros((len(logits), 2))
        softmaxes = Softmax(logits.detach(), constants, False), Softmax(other_logits, other_constants, False)
        ctx.kernels.divergence_sums(*softmaxes, metric, sums)
        values, slopes = sums.to(logits.dtype).unbind(1)
        ctx.save_for_backward(logits, other_logits, constants, other_constants, slopes)
        return values.clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, other_logits, constants, other_constants, slopes = ctx.saved_tensors
        softmaxes = Softmax(logits.detach(), constants, False), Softmax(other_logits, other_constants, False)
        upstream = torch.stack([gradient, torch.where(gradient == 0, 0, gradient * slopes)], 1)
        ctx.kernels.divergence_gradient(*softmaxes, ctx.metric, upstream, out := torch.empty_like(logits))
        return out, None, None, None, None, None
