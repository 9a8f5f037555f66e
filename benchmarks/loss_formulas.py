"""The objectives as a trainer would write them in torch, with verl's default settings.

Each gives the tokens' terms and the flags whose means verl logs for it.
"""

import torch


def ratio_of(logprobs, old_logprobs):
    return (logprobs - old_logprobs).clamp(-20, 20).exp()


def blocked_by_tv(logprobs, old_logprobs, advantages):
    drift = logprobs.exp() - old_logprobs.exp()
    return torch.where(advantages > 0, drift, -drift) > 0.2


def blocked_by_kl(logprobs, old_logprobs, advantages):
    p, q = logprobs.exp(), old_logprobs.exp()
    kl = q * (old_logprobs - logprobs) + (1 - q) * ((1 - q + 1e-8) / (1 - p + 1e-8)).log()
    return (kl > 0.2) & (torch.where(advantages > 0, p - q, q - p) > 0)


def dppo(blocked_by):
    def formula(logprobs, old_logprobs, advantages, mask):
        ratio = ratio_of(logprobs.detach(), old_logprobs)
        blocked = blocked_by(logprobs.detach(), old_logprobs, advantages)
        # Compiled, this select is several times as fast as a product with the mask.
        weight = torch.where(blocked, 0, ratio.clamp(max=3))
        return -advantages * weight * logprobs, blocked, (ratio > 3) & ~blocked

    return formula


def clipped(ratio, advantages):
    plain, held = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    return plain.maximum(held), held > plain


def ppo(logprobs, old_logprobs, advantages, mask):
    ratio = ratio_of(logprobs, old_logprobs)
    terms, is_clipped = clipped(ratio, advantages)
    capped = (advantages < 0) & (ratio > 3)
    return torch.where(capped, -3 * advantages, terms), is_clipped, capped


def ppo_with_kl_penalty(logprobs, old_logprobs, advantages, mask):
    """The old policy stands in for the reference."""
    terms, *flags = ppo(logprobs, old_logprobs, advantages, mask)
    log_ratio = (old_logprobs - logprobs).clamp(-20, 20)
    penalty = log_ratio.exp() - log_ratio - 1
    return terms + 0.04 * penalty, *flags, penalty


def gspo(logprobs, old_logprobs, advantages, mask):
    mean = ((logprobs.detach() - old_logprobs) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return clipped((logprobs - logprobs.detach() + mean).exp(), advantages)


def cispo(logprobs, old_logprobs, advantages, mask):
    ratio = ratio_of(logprobs.detach(), old_logprobs)
    weight = ratio.clamp(0.8, 1.2)
    return -advantages * weight * logprobs, weight != ratio


def sapo(logprobs, old_logprobs, advantages, mask):
    tau = torch.where(advantages > 0, 1.0, 1.05)
    return (-advantages * 4 / tau * (tau * (ratio_of(logprobs, old_logprobs) - 1)).sigmoid(),)


def dro(logprobs, old_logprobs, advantages, mask):
    return (0.025 * (logprobs - old_logprobs).square() - advantages * logprobs,)


def importance_sampling(logprobs, old_logprobs, advantages, mask):
    return (-advantages * ratio_of(logprobs, old_logprobs),)


def reinforce(logprobs, old_logprobs, advantages, mask):
    return (-advantages * logprobs,)
