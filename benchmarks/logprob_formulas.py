"""Ways to write a token's log-prob and the entropy in torch."""

import torch


def log_softmax(logits, ids):
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return logprobs.gather(-1, ids[..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)


def logsumexp(logits, ids):
    wide = logits.float()
    normalizer = wide.logsumexp(-1)
    return wide.gather(-1, ids[..., None])[..., 0] - normalizer, normalizer - (wide.softmax(-1) * wide).sum(-1)


def one_exp(logits, ids):
    """One exponential a logit, and a select in place of the gather, whose backward would need a pass of its own."""
    shifted = logits.float() - logits.detach().amax(-1, keepdim=True).float()
    weights = shifted.exp()
    mass = weights.sum(-1)
    picked = torch.where(torch.arange(logits.shape[-1], device=ids.device) == ids[..., None], shifted, 0).sum(-1)
    return picked - mass.log(), mass.log() - (weights * shifted).sum(-1) / mass


def cross_entropy(logits, ids):
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), ids.flatten(), reduction="none")
    return -losses.view_as(ids)


def one_exp_logprobs(logits, ids):
    """For the compiler, which drops the entropy."""
    return one_exp(logits, ids)[0]
