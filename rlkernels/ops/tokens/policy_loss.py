"""`policy_loss`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_choice, check_number
from rlkernels.backends.interface import REDUCTIONS, Backend, LossOutput, LossSpec, Tokens
from rlkernels.objectives import KLPenalty, Objective, Reinforce
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import (
    REAL_DTYPES,
    check_instance,
    check_tensor,
    readable,
    result_dtype,
    warn_of_lost_gradients,
)
from rlkernels.ops.registration import Derivative, Op
from rlkernels.ops.schema import on_device
from rlkernels.ops.tokens.inputs import gather_tokens, objective_rule, read_by
from rlkernels.results import LOSS_FIELDS, LossStats, PolicyLoss


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    objective: Objective,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    kl_penalty: KLPenalty | None = None,
    cu_seqlens: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    backend: str | None = None,
) -> PolicyLoss:
    """The policy loss and its statistics in one pass. Only `logprobs` gets a gradient.

    A live token's term is `weights · objective + kl_penalty.coef · KL estimate`, and `reduction` turns the terms into
    the loss. A masked token has no effect even if it holds a NaN, and its gradient is exactly 0.

    Args:
        logprobs: `[B, T]`, or `[N]` for one sequence. Sequences packed by `cu_seqlens` are `[N]` or `[1, N]`.
        old_logprobs: those of the policy that sampled the tokens. With `Reinforce` it may be None.
        advantages: one for each token, or one for each sequence as `[B]` or `[B, 1]`. If a packed batch has as many
            sequences as tokens, `[N]` means one for each token.
        mask: non-zero where a token is live. By default every token is.
        objective: `DPPO()`, `PPO()` or another objective, such as one from `custom_objective`.
        reduction: `token-mean` divides the sum of the terms by the live tokens, and `token-sum` by 1.
            `seq-mean-token-mean` and `seq-mean-token-sum` add up each sequence's mean or sum, and divide by the
            sequences that have a live token. `none` returns the terms.
        normalizer: a number or a 0-d tensor that replaces that divisor, so that parts of a batch add up to the whole.
            See `global_normalizer`. A divisor of 0 gives a loss of 0 and zero gradients.
        weights: multiply the objective, and are shaped as `advantages` may be. Even a weight of 0 changes no count.
        divergence: replaces the one that DPPO would compute for each token. See `topk_divergence`.
        ref_logprobs: those of the reference policy, for `kl_penalty`.
        kl_penalty: a `KLPenalty`. It needs `ref_logprobs`, unless its coefficient is 0.
        cu_seqlens: `[sequences + 1]` offsets into packed tokens, in int32 or int64.
        inputs: what a custom objective reads as `token.inputs["name"]`, each shaped as `advantages` may be.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.

    Returns:
        `(loss, stats)`. `LossStats` describes the statistics.

    Precision and memory:
        Tensors may have any strides, and are not copied. The dtype of `logprobs` sets the precision for all inputs.
        Half precision gives a float32 loss, and a gradient in its own dtype. float64 runs on the reference.

        One float32 for each token is kept for the backward. It becomes the gradient, unless the graph is retained or
        the input is in half precision. The sums take about 100 bytes for each sequence and each 1,024 tokens.

    Non-finite values:
        A live token's term and gradient are NaN if any of its inputs is NaN, a log-prob is +inf, its advantage or
        weight is infinite, or both sides of a log-ratio are −inf. An old or reference log-prob of −inf acts like a very
        low one, except in `DRO`, whose penalty is then infinite.

        On a GPU, two mistakes give a NaN loss and no error, because a check would mean waiting. They are a `normalizer`
        tensor that is negative or not finite, and `cu_seqlens` that are out of order. After the second,
        `stats.to_dict()` raises. Neither makes a kernel read out of bounds.
    """
    anchor = logprobs if old_logprobs is None and isinstance(objective, Reinforce) else old_logprobs
    inputs = read_by(objective, inputs)
    tokens = gather_tokens(
        logprobs,
        anchor,
        advantages,
        mask,
        weights=weights,
        divergence=divergence,
        ref_logprobs=ref_logprobs,
        cu_seqlens=cu_seqlens,
        inputs=inputs,
    )
    spec = loss_spec(tokens, objective, reduction, normalizer, kl_penalty)
    constants = {"advantages": advantages, "weights": weights, "normalizer": normalizer, **inputs}
    warn_of_lost_gradients("policy_loss", constants)

    output = attached_loss(tokens, spec, backend)
    loss = output.loss.squeeze(0) if spec.reduction.per_token and logprobs.dim() == 1 else output.loss
    return PolicyLoss(loss, LossStats(output.totals, spec.kl_penalty is not None))


def loss_spec(
    tokens: Tokens,
    objective: Objective,
    reduction: str,
    normalizer: float | Tensor | None,
    kl_penalty: KLPenalty | None,
) -> LossSpec:
    """Checks the options of a loss against its tokens."""
    device = tokens.logprobs.device
    check_choice("reduction", reduction, REDUCTIONS)
    if kl_penalty is not None:
        check_instance("kl_penalty", kl_penalty, KLPenalty, "KLPenalty(0.01)")
        if tokens.ref_logprobs is None and kl_penalty.coef == 0:
            kl_penalty = None
    if (kl_penalty is None) != (tokens.ref_logprobs is None):
        raise ValueError("kl_penalty and ref_logprobs must be given together")
    if normalizer is not None:
        if REDUCTIONS[reduction].per_token:
            raise ValueError(f"normalizer divides a sum, and reduction={reduction!r} has none")
        normalizer = checked_normalizer(normalizer, device)
    rule = objective_rule(objective, device, tokens.divergence is not None)
    return LossSpec(rule, None if kl_penalty is None else kl_penalty._rule(), REDUCTIONS[reduction], normalizer)


def checked_normalizer(normalizer: float | Tensor, device: torch.device) -> float | Tensor:
    """A number if the host can read it for free, and otherwise a tensor on `device`."""
    if not isinstance(normalizer, Tensor):
        check_number("normalizer", normalizer, or_equal=True, finite=True)
        return normalizer
    check_tensor("normalizer", normalizer, REAL_DTYPES, None if normalizer.is_cpu else device)
    if normalizer.dim() != 0:
        raise ValueError(f"normalizer must be a number or a 0-d tensor; got the shape {list(normalizer.shape)}")
    if not normalizer.is_cpu:
        return readable(normalizer.detach())
    if torch_private.is_traced():
        return on_device([normalizer.detach()], device)[0]
    return checked_normalizer(float(normalizer.item()), device)


def attached_loss(tokens: Tokens, spec: LossSpec, backend: str | None) -> LossOutput:
    """Its `loss` carries the gradient of `tokens.logprobs`."""
    if torch_private.is_traced():  # a graph may be run again on log-probs that do require a gradient
        return _loss_op(tokens, _Options(spec, tokens.logprobs.dtype, backend))
    dtype = tokens.logprobs.dtype if tokens.logprobs.requires_grad and torch.is_grad_enabled() else None
    return _loss_op(tokens, _Options(spec, dtype, backend, backends.select(backend, tokens.logprobs)))


def run_loss(tokens: Tokens, spec: LossSpec, with_gradient: bool, backend: str | None) -> LossOutput:
    if isinstance(spec.normalizer, Tensor) and spec.normalizer.is_cpu:  # from a graph, so not yet checked
        spec = spec._replace(normalizer=checked_normalizer(spec.normalizer, tokens.logprobs.device))
    return backends.select(backend, tokens.logprobs).policy_loss(tokens, spec, with_gradient)


class _Options(NamedTuple):
    spec: LossSpec
    gradient_dtype: torch.dtype | None  # None if no gradient will be asked for
    backend: str | None
    kernels: Backend | None = None  # an eager call chooses once, for both ways


class _Saved(NamedTuple):
    gradient: Tensor
    denominator: Tensor


class _Unscaled(NamedTuple):
    gradient: Tensor
    denominator: Tensor
    upstream: Tensor


class _ScaleOptions(NamedTuple):
    dtype: torch.dtype
    backend: str | None


def _loss(tokens: Tokens, options: _Options) -> LossOutput:
    spec, dtype, backend, kernels = options
    if kernels is None:
        return run_loss(tokens, spec, dtype is not None, backend)
    return kernels.policy_loss(tokens, spec, dtype is not None)


def _fake_loss(tokens: Tokens, options: _Options) -> LossOutput:
    like, dtype = tokens.logprobs, result_dtype(tokens.logprobs)
    return LossOutput(
        loss=like.new_empty(like.shape if options.spec.reduction.per_token else (), dtype=dtype),
        gradient=None if options.gradient_dtype is None else like.new_empty(like.shape, dtype=dtype),
        denominator=None if options.gradient_dtype is None else like.new_empty((), dtype=torch.float64),
        totals=like.new_empty(len(LOSS_FIELDS), dtype=torch.float64),
    )


def _backward(saved: _Saved, options: _Options, needed: Sequence[bool], grad_loss: Tensor) -> tuple[Tensor]:
    (gradient, denominator), dtype = saved, options.gradient_dtype
    assert dtype is not None
    if options.kernels is None or torch_private.is_traced():
        return (_scale_op(_Unscaled(gradient, denominator, grad_loss), _ScaleOptions(dtype, options.backend)),)
    # Without retain_graph nothing reads the saved gradient again, so it can become the result.
    in_place = gradient.dtype is dtype and not torch_private.graph_is_retained()
    out = gradient if in_place else torch.empty_like(gradient, dtype=dtype)
    options.kernels.scale_gradient(gradient, grad_loss, denominator, out)
    return (out,)


def _scale(inputs: _Unscaled, options: _ScaleOptions) -> Tensor:
    gradient, out = inputs.gradient.contiguous(), _empty_scaled(inputs, options)
    backends.select(options.backend, gradient).scale_gradient(gradient, inputs.upstream, inputs.denominator, out)
    return out


def _empty_scaled(inputs: _Unscaled, options: _ScaleOptions) -> Tensor:
    return inputs.gradient.new_empty(inputs.gradient.shape, dtype=options.dtype)


_derivative = Derivative(("loss",), ("logprobs",), lambda _, out: _Saved(out.gradient, out.denominator), _backward)
_loss_op = Op("policy_loss", _loss, _fake_loss, _derivative)
_scale_op = Op("scale_gradient", _scale, _empty_scaled)
