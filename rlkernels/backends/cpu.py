"""The C++ kernels. This module allocates their outputs; csrc/ checks every tensor again and does the work."""

import functools
import operator
import os
from collections.abc import Sequence

import torch  # first, so that the C++ module binds to the OpenMP runtime that torch ships
from torch import Tensor
from torch.utils.dlpack import to_dlpack

import rlkernels._C as _C
from rlkernels.backends.cpu_program import assemble
from rlkernels.backends.interface import LossOutput, LossSpec, Numbers, Tokens
from rlkernels.backends.rollout_interface import (
    CORRECTION_FIELDS,
    Advantages,
    CorrectionOutput,
    CorrectionSpec,
    Episodes,
    Samples,
)
from rlkernels.backends.tree_interface import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutput,
    AttentionSpec,
    empty_output,
)
from rlkernels.backends.vocab_interface import Metric, Operand, RowScores, Softmax, Terms, Tile, Transform
from rlkernels.objectives import Rule
from rlkernels.objectives.program import HEADING, parse
from rlkernels.results import DRIFT_FIELDS, LOSS_FIELDS

INSTRUCTION_SETS = tuple(_C.instruction_sets())
_CPU = torch.device("cpu")
_policy_inputs = operator.attrgetter(*_C.policy_inputs())


def instruction_set() -> str:
    name = os.environ.get("RLKERNELS_CPU_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise ValueError(
            f"RLKERNELS_CPU_ISA must be one that this CPU runs: {', '.join(INSTRUCTION_SETS)}; got {name!r}"
        )
    return name


def _runtime() -> tuple[str, int]:
    # OpenMP's own thread count would be wrong on any Python thread but the first.
    return instruction_set(), torch.get_num_threads()


def _views(*tensors: Tensor | None) -> list[object]:
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors]


def _batch(inputs: Sequence[Tensor | None], mask: Tensor | None, cu_seqlens: Tensor | None) -> list[object]:
    columns = [None if tensor is None else to_dlpack(tensor) for tensor in inputs]
    return [columns, None if mask is None else to_dlpack(mask), None if cu_seqlens is None else to_dlpack(cu_seqlens)]


def _policy_batch(tokens: Tokens) -> list[object]:
    return _batch(_policy_inputs(tokens) + tokens.inputs, tokens.mask, tokens.cu_seqlens)


def _floats(numbers: Numbers) -> Sequence[float]:
    return numbers.tolist() if isinstance(numbers, Tensor) else numbers


def _rule(rule: Rule) -> tuple[str, Sequence[float], bool]:
    return HEADING if rule.is_program else rule.name, _floats(rule.parameters), rule.sequence_ratio


@functools.cache
def _program(text: str) -> _C.Program:
    return _C.Program(*assemble(parse(text)))


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # By keyword torch parses the size in half the time, which shows on a small batch.
    return torch.empty(size=shape, dtype=dtype, device=_CPU)


def policy_loss(tokens: Tokens, spec: LossSpec, with_gradient: bool) -> LossOutput:
    objective, kl_penalty, reduction, normalizer = spec
    shape = tokens.logprobs.shape
    loss = _empty(shape if reduction.per_token else (), torch.float32)
    gradient = _empty(shape, torch.float32) if with_gradient else None
    denominator = _empty((), torch.float64) if with_gradient else None
    totals = _empty((len(LOSS_FIELDS),), torch.float64)
    _C.policy_loss(
        _policy_batch(tokens),
        _rule(objective),
        _program(objective.name) if objective.is_program else None,
        None if kl_penalty is None else _rule(kl_penalty),
        reduction,
        None if normalizer is None else float(normalizer),
        to_dlpack(loss),
        None if gradient is None else to_dlpack(gradient),
        None if denominator is None else to_dlpack(denominator),
        to_dlpack(totals),
        instruction_set(),
        torch.get_num_threads(),
    )
    return LossOutput(loss, gradient, denominator, totals)


def scale_gradient(gradient: Tensor, upstream: Tensor, denominator: Tensor, out: Tensor) -> None:
    _C.scale_gradient(to_dlpack(gradient), to_dlpack(upstream), to_dlpack(denominator), to_dlpack(out), *_runtime())


def dppo_mask(tokens: Tokens, dppo: Rule) -> Tensor:
    keep = _empty(tokens.logprobs.shape, torch.bool)
    _C.dppo_mask(_policy_batch(tokens), _rule(dppo), to_dlpack(keep), *_runtime())
    return keep


def drift_scan(tokens: Tokens, dppo: Rule, ppo: Rule) -> tuple[Tensor, Tensor]:
    totals, magnitudes = _empty((len(DRIFT_FIELDS),), torch.float64), _empty((tokens.logprobs.numel(),), torch.float32)
    _C.drift_scan(_policy_batch(tokens), _rule(dppo), _rule(ppo), to_dlpack(totals), to_dlpack(magnitudes), *_runtime())
    return totals, magnitudes


def order_statistics(magnitudes: Sequence[Tensor], totals: Tensor, quantiles: Numbers) -> Tensor:
    out = _empty((2 * len(quantiles),), torch.float64)
    levels = _floats(quantiles)
    _C.order_statistics(_views(*magnitudes), to_dlpack(totals), levels, to_dlpack(out), torch.get_num_threads())
    return out


def rollout_correction(samples: Samples, spec: CorrectionSpec) -> CorrectionOutput:
    shape = samples.logprobs.shape
    output = CorrectionOutput(
        _empty(shape, torch.float32), _empty(shape, torch.bool), _empty((len(CORRECTION_FIELDS),), torch.float64)
    )
    # The kernel stages its blocks as the policy ops do, which always have advantages.
    zeros = torch.zeros((), dtype=torch.float32, device=_CPU).expand(shape)
    tokens = Tokens(samples.logprobs, samples.sampler_logprobs, zeros, samples.mask, cu_seqlens=samples.cu_seqlens)
    weights, mask, totals = _views(*output)
    choices = spec.level, spec.measure, spec.action
    _C.rollout_correction(_policy_batch(tokens), *choices, _floats(spec.bounds), weights, mask, totals, *_runtime())
    return output


def gae(episodes: Episodes, discounts: Numbers) -> Advantages:
    advantages, returns = (_empty(episodes.estimates.shape, torch.float32) for _ in range(2))
    batch = _batch((episodes.estimates, episodes.rewards), episodes.mask, episodes.cu_seqlens)
    _C.gae(batch, _floats(discounts), to_dlpack(advantages), to_dlpack(returns), *_runtime())
    return Advantages(advantages, returns)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    out = _empty(shape, dtype)
    _C.advise_huge_pages(to_dlpack(out))
    return out


def _inv_temperature(inv_temperature: float | Tensor) -> object:
    return (
        to_dlpack(inv_temperature)
        if isinstance(inv_temperature, Tensor) and inv_temperature.dim()
        else float(inv_temperature)
    )


def _transform(transform: Transform) -> tuple[object, float | None]:
    return _inv_temperature(transform.inv_temperature), None if transform.inv_softcap is None else float(
        transform.inv_softcap
    )


def scan_logits(tile: Tile, transform: Transform, with_moment: bool, partial: Tensor, picked: Tensor) -> None:
    logits, ids, partial_out, picked_out = _views(tile.logits, tile.ids, partial, picked)
    _C.scan_logits((logits, ids, tile.offset), _transform(transform), with_moment, partial_out, picked_out, *_runtime())


def merge_partials(
    partials: Tensor, picked: Tensor, ids: Tensor, vocab_size: int, inv_temperature: float | Tensor, out: RowScores
) -> None:
    _C.merge_partials(
        _views(partials, picked, ids),
        vocab_size,
        _inv_temperature(inv_temperature),
        _views(*out),
        torch.get_num_threads(),
    )


def logits_gradient(
    tile: Tile, transform: Transform, totals: Tensor, picked: Tensor, upstream: Tensor, out: Tensor
) -> None:
    logits, ids, target, *rows = _views(tile.logits, tile.ids, out, totals, picked, upstream)
    _C.logits_gradient((logits, ids, tile.offset), _transform(transform), rows, target, *_runtime())


def _softmaxes(policy: Softmax, other: Softmax) -> list[list[object]]:
    return [_views(softmax.logits[None], softmax.constants) for softmax in (policy, other)]


def divergence_sums(policy: Softmax, other: Softmax, metric: Metric, sums: Tensor) -> None:
    _C.divergence_sums(_softmaxes(policy, other), metric.name, float(metric.beta), to_dlpack(sums), *_runtime())


def divergence_gradient(policy: Softmax, other: Softmax, metric: Metric, upstream: Tensor, out: Tensor) -> None:
    gradient, target = _views(upstream, out[None])
    _C.divergence_gradient(_softmaxes(policy, other), metric.name, float(metric.beta), gradient, target, *_runtime())


def _operand(operand: Operand) -> tuple[object, object]:
    return to_dlpack(operand.rows), to_dlpack(_empty((0,), operand.rounding))


def gathered_products(hidden: Operand, first_row: int, weight: Operand, columns: Tensor, out: Tensor) -> None:
    _C.gathered_products(_operand(hidden), first_row, _operand(weight), to_dlpack(columns), to_dlpack(out), *_runtime())


def weighted_sums(source: Operand, terms: Terms, add: bool, out: Tensor) -> None:
    _C.weighted_sums(_operand(source), _views(*terms), add, to_dlpack(out), *_runtime())


def topk_divergence(logprobs: Tensor, old_logprobs: Tensor, metric: str) -> Tensor:
    out = _empty(logprobs.shape[:1], torch.float32)
    new, old, target = _views(logprobs, old_logprobs, out)
    _C.topk_divergence(new, old, metric == "kl", target, *_runtime())
    return out


def _tree(inputs: AttentionInputs, spec: AttentionSpec) -> tuple[list[object], tuple[float, float | None, int | None]]:
    links = _views(inputs.positions, inputs.parents, inputs.subtree_ends, inputs.ancestor_ends)
    return links, (float(spec.scale), None if spec.softcap is None else float(spec.softcap), spec.window)


def tree_attention(inputs: AttentionInputs, spec: AttentionSpec) -> AttentionOutput:
    forward = empty_output(inputs)
    *states, sinks, output, logsumexp = _views(*inputs[:6], *forward)
    _C.advise_huge_pages(output)
    _C.tree_attention(states, sinks, *_tree(inputs, spec), output, logsumexp, *_runtime())
    return forward


def tree_attention_backward(
    inputs: AttentionInputs, spec: AttentionSpec, forward: AttentionOutput, grad_output: Tensor
) -> AttentionGradients:
    sums, delta = [empty(x.shape, torch.float32, _CPU).zero_() for x in inputs[:5]], torch.empty_like(forward.logsumexp)
    *states, output, logsumexp, upstream, delta_out = _views(*inputs[:5], *forward, grad_output, delta)
    tree = _tree(inputs, spec)
    _C.tree_attention_backward(states, *tree, output, logsumexp, upstream, _views(*sums), delta_out, *_runtime())
    of_sinks = None if inputs.sinks is None else -((inputs.sinks[:, None] - forward.logsumexp).exp() * delta).sum(1)
    return AttentionGradients._make((*(x.to(grad_output.dtype) for x in sums), of_sinks))


def exact_math(function: str, x: Tensor) -> Tensor:
    """The kernels' own `"exp"` or `"log"` of a flat tensor."""
    out = _empty(x.shape, torch.float32)
    {"exp": _C.exact_exp, "log": _C.exact_log}[function](to_dlpack(x[None]), to_dlpack(out), *_runtime())
    return out
