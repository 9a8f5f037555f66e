"""One call of each op, forward and backward, that neither reads a result nor moves a tensor.

A step takes `make_inputs` and a hyperparameter in (0, 1), and returns tensors and statistics.
"""

from collections import Counter
from types import SimpleNamespace

import torch

import rlkernels as rk
from tests.support.programs import every_primitive
from tests.support.tokens import make_batch
from tests.support.trees import make_states, row_of
from tests.support.vocab import make_head, make_logits


def make_inputs(device, shape=(3, 5), seed=0):
    tensors = dict(zip(("logprobs", "old", "advantages", "mask"), make_batch(shape, seed), strict=True))
    (tensors["hidden"], tensors["weight"], tensors["bias"]), _ = make_head(shape, 16, 256, torch.bfloat16, seed)
    tensors["logits"], tensors["ids"] = make_logits((*shape, 256), torch.bfloat16, seed=seed)
    tensors["support_ids"] = tensors["logits"].topk(3).indices
    tensors["cu_seqlens"] = torch.arange(shape[0] + 1) * shape[1]
    tree = row_of(*[(shape[0], shape[1])] * shape[0])  # branches that hang off ancestors
    tensors |= tree._asdict() | make_states(tree, heads=2, kv_heads=1, sinks=True, seed=seed)
    tensors["grad_attended"], tensors["upstream"] = tensors["upstream"], torch.tensor(0.5 + seed)
    return SimpleNamespace(**{name: tensor.to(device) for name, tensor in tensors.items()})


def on_host(results):
    return [result.detach().cpu() if isinstance(result, torch.Tensor) else result.to_dict() for result in results]


def _leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def policy_loss(x, value):
    (leaf,) = _leaves(x.logprobs)
    loss, stats = rk.policy_loss(leaf, x.old, x.advantages, x.mask, objective=rk.DPPO(delta=value))
    return loss, stats, *torch.autograd.grad(loss, leaf, x.upstream)


def packed_loss(x, value):
    leaf, old, advantages, mask = (tensor.flatten() for tensor in (*_leaves(x.logprobs), x.old, x.advantages, x.mask))
    options = {"reduction": "seq-mean-token-mean", "cu_seqlens": x.cu_seqlens}
    penalty = {"kl_penalty": rk.KLPenalty(value), "ref_logprobs": old}
    normalizer = rk.global_normalizer(mask, **options)
    loss, stats = rk.policy_loss(
        leaf, old, advantages, mask, objective=rk.GSPO(value), normalizer=normalizer, **options, **penalty
    )
    return loss, rk.merge_loss_stats([stats, stats]), *torch.autograd.grad(loss, leaf, x.upstream)


def custom_loss(x, value):
    (leaf,) = _leaves(x.logprobs)
    options = {"objective": every_primitive(value), "inputs": {"teacher": x.old, "scale": x.advantages[:, :1]}}
    loss, stats = rk.policy_loss(leaf, x.old, x.advantages, x.mask, **options)
    return loss, stats, *torch.autograd.grad(loss, leaf, x.upstream)


def dppo_mask(x, value):
    return (rk.dppo_mask(x.logprobs, x.old, x.advantages, x.mask, objective=rk.DPPO(delta=value)),)


def drift_stats(x, value):
    return (rk.drift_stats(x.logprobs, x.old, x.advantages, x.mask, dppo=rk.DPPO(delta=value), quantiles=(value, 1)),)


def drift_accumulator(x, value):
    accumulator = rk.DriftAccumulator(ppo=rk.PPO(value))
    for advantages in (x.advantages, x.old):
        accumulator.update(x.logprobs, x.old, advantages, x.mask)
    return (accumulator.compute(),)


def rollout_correction(x, value):
    weights, mask, stats = rk.rollout_correction(
        x.logprobs, x.old, x.mask, level="geometric", low=value, action="reject"
    )
    return weights, mask, rk.CorrectionStats.merge([stats, stats])


def gae(x, value):
    rewards, values, mask = (tensor.flatten() for tensor in (x.advantages, x.old, x.mask))
    return rk.gae(rewards, values, mask, gamma=value, lam=1 - value, cu_seqlens=x.cu_seqlens)


def value_loss(x, value):
    (leaf,) = _leaves(x.logprobs)
    loss, stats = rk.value_loss(leaf, x.old, x.advantages, x.mask, clip=value)
    return loss, stats, *torch.autograd.grad(loss, leaf, x.upstream)


def token_logprobs(x, value):
    (leaf,) = _leaves(x.logits)
    scores = rk.token_logprobs(leaf, x.ids, x.mask, temperature=value, entropy=True)[:2]
    return *scores, *torch.autograd.grad(scores, leaf, (x.advantages, x.old))


def linear_logprobs(x, value, sync_free=True):
    hidden, weight, bias = leaves = _leaves(x.hidden, x.weight, x.bias)
    scores = rk.linear_logprobs(hidden, weight, x.ids, x.mask, bias=bias, temperature=value, sync_free=sync_free)
    return scores.logprobs, *torch.autograd.grad(scores.logprobs, leaves, x.advantages)


def linear_policy_loss(x, value, sync_free=True):
    hidden, weight, bias = leaves = _leaves(x.hidden, x.weight, x.bias)
    options = {"objective": rk.PPO(value), "temperature": 1 + x.old.abs(), "bias": bias, "sync_free": sync_free}
    loss, stats, scores = rk.linear_policy_loss(hidden, weight, x.ids, x.old, x.advantages, x.mask, **options)
    return loss, stats, scores.logprobs, *torch.autograd.grad(loss, leaves, x.upstream)


def linear_divergence(x, value):
    hidden, weight, bias = leaves = _leaves(x.hidden, x.weight, x.bias)
    options = {"metric": "jsd", "beta": value, "reduction": "token-mean", "bias": bias, "other_softcap": 9 * value}
    loss = rk.linear_divergence(hidden, weight, x.hidden / 2, x.weight, x.mask, sync_free=True, **options)
    return loss, *torch.autograd.grad(loss, leaves, x.upstream)


def divergence_of_each_token(x, value):
    hidden, weight = leaves = _leaves(x.hidden, x.weight)
    options = {"metric": "reverse_kl", "temperature": value, "sync_free": True}
    divergences = rk.linear_divergence(hidden, weight, x.hidden / 2, x.weight, x.mask, **options)
    return divergences, *torch.autograd.grad(divergences, leaves, x.advantages)


def logits_over_a_support(x, value):
    (leaf,) = _leaves(x.logits)
    scores = rk.token_logprobs(leaf, x.ids, x.mask, temperature=value, support_ids=x.support_ids).logprobs
    return scores, *torch.autograd.grad(scores, leaf, x.advantages)


def head_over_a_support(x, value):
    hidden, weight, bias = leaves = _leaves(x.hidden, x.weight, x.bias)
    scores = rk.linear_logprobs(hidden, weight, x.ids, x.mask, bias=bias, softcap=value, support_ids=x.support_ids)
    return scores.logprobs, *torch.autograd.grad(scores.logprobs, leaves, x.advantages)


def topk_divergence(x, value):
    return (rk.topk_divergence(x.logprobs - 4, x.old - 4),)


def tree_attention(x, value):
    leaves = _leaves(x.query, x.key, x.value, x.ancestor_key, x.ancestor_value, x.sinks)
    tree = rk.PrefixTree._make(getattr(x, name) for name in rk.PrefixTree._fields)
    options = {"scale": value, "softcap": 10 * value, "window": 32, "ancestors": leaves[3:5], "sinks": leaves[5]}
    output = rk.tree_attention(*leaves[:3], tree, **options)
    return output, *torch.autograd.grad(output, leaves, x.grad_attended)


# The Triton kernels that each step launches, forward and backward. A head repeats its own for each tile of logits.
_LOSS = Counter(_loss_kernel=1, _loss_totals_kernel=1, _scale_kernel=1)
_SCORES = Counter(_scan_kernel=1, _merge_kernel=1, _gradient_kernel=1)
_DIVERGENCE = Counter(_scan_kernel=2, _merge_kernel=2, _divergence_kernel=1)
LAUNCHES = {
    policy_loss: _LOSS,
    packed_loss: _LOSS,
    custom_loss: _LOSS,
    dppo_mask: Counter(_mask_kernel=1),
    drift_stats: Counter(_drift_kernel=1, _drift_totals_kernel=1, _count_kernel=4, _read_off_kernel=1),
    drift_accumulator: Counter(_drift_kernel=2, _drift_totals_kernel=2, _count_kernel=8, _read_off_kernel=1),
    rollout_correction: Counter(_correction_kernel=1, _correction_totals_kernel=1),
    gae: Counter(_gae_kernel=1),
    value_loss: _LOSS,
    token_logprobs: _SCORES,
    linear_logprobs: _SCORES,
    linear_policy_loss: _SCORES + Counter(_loss_kernel=1, _loss_totals_kernel=1),
    linear_divergence: _DIVERGENCE + Counter(_loss_kernel=2, _loss_totals_kernel=2, _divergence_gradient_kernel=1),
    divergence_of_each_token: _DIVERGENCE + _DIVERGENCE + _LOSS + Counter(_divergence_gradient_kernel=1),
    logits_over_a_support: _SCORES,
    head_over_a_support: _SCORES + Counter(_products_kernel=1, _sums_kernel=3),
    topk_divergence: Counter(_topk_kernel=1),
    tree_attention: Counter(_attention_kernel=1, _query_gradient_kernel=1, _key_gradient_kernel=1),
}
STEPS = list(LAUNCHES)
# Triton would specialize on a size of 1 and on multiples of 16.
SHAPES_AND_VALUES = [((3, 5), 0.15), ((1, 1), 0.5), ((16, 32), 0.25), ((1, 1031), 0.7)]
