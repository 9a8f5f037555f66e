"""GRPO and DPPO in plain torch, as a user might write them for Tinker. The audit's tests plant faults in a copy."""

import torch


def blocked(logprobs, old_logprobs, advantages, delta):
    drift = logprobs.detach().exp() - old_logprobs.exp()
    return torch.where(advantages > 0, drift > delta, drift < -delta)


def token_terms(logprobs, old_logprobs, advantages, mask, mode, delta=0.15):
    ratio = (logprobs - old_logprobs).exp()
    if mode == "grpo":
        terms = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    else:
        surrogate = ratio.clamp(max=10).detach() * (logprobs - logprobs.detach()).exp()
        terms = -advantages * surrogate * ~blocked(logprobs, old_logprobs, advantages, delta)
    return terms * mask


def diagnostics(logprobs, old_logprobs, advantages, mask):
    live, ratio = mask != 0, (logprobs - old_logprobs).exp()
    clipped = ((advantages > 0) & (ratio > 1.2)) | ((advantages < 0) & (ratio < 0.8))
    removed = blocked(logprobs, old_logprobs, advantages, 0.15) & (advantages != 0)
    return {
        "n_loss_tokens": int(live.sum()),
        "grpo_clip_fraction": float(clipped[live].float().mean()),
        "dppo_removed_gradient_tokens": int(removed[live].sum()),
        "ratio_cap_hits": int((ratio[live] > 10).sum()),
    }


def make_loss(mode):
    def loss_fn(data, logprobs):
        keys = ("logprobs", "advantages", "mask")
        inputs = [torch.cat([datum.loss_fn_inputs[key].to_torch() for datum in data]) for key in keys]
        new = torch.cat(logprobs)
        return token_terms(new, *inputs, mode).sum(), diagnostics(new, *inputs)

    return loss_fn
