"""Two heads, their divergence by torch's own distributions, and ways to run that and the op alike."""

import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

import rlkernels as rk
from tests.support.tokens import call
from tests.support.vocab import leaf, make_head, with_gradients

METRICS = ("kl", "reverse_kl", "jsd", "tv")
CAPPED = {"temperature": 0.7, "logit_scale": 1.5, "softcap": 4.0, "other_logit_scale": 0.5, "other_softcap": 9.0}


def make_heads(shape, vocab_size, dtype=torch.float32):
    """The hidden states, weight and bias of each policy. Their widths differ."""
    return make_head(shape, 8, vocab_size, dtype)[0], make_head(shape, 5, vocab_size, dtype, seed=1)[0]


def heads_of(logits, other_logits):
    """Heads that give every one of two rows these logits."""
    return [
        [torch.ones(2, 1), torch.zeros(len(values), 1), torch.as_tensor(values, dtype=torch.float32)]
        for values in (logits, other_logits)
    ]


def _distribution(head, temperature, logit_scale, softcap):
    z = F.linear(*head).to(torch.promote_types(head[0].dtype, torch.float32)) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return Categorical(logits=z / (temperature[..., None] if isinstance(temperature, torch.Tensor) else temperature))


def plain_divergence(head, other, metric, beta=0.5, temperature=1.0, **options):
    p = _distribution(head, temperature, options.pop("logit_scale", 1), options.pop("softcap", None))
    q = _distribution(other, temperature, options.pop("other_logit_scale", 1), options.pop("other_softcap", None))
    assert not options
    if metric == "tv":
        return (p.probs - q.probs).abs().sum(-1) / 2
    if metric == "jsd":
        mixture = Categorical(logits=((1 - beta) * p.probs + beta * q.probs).log())
        return beta * kl_divergence(q, mixture) + (1 - beta) * kl_divergence(p, mixture)
    return kl_divergence(q, p) if metric == "kl" else kl_divergence(p, q)


def run_plain_divergence(
    head, other, mask=None, *, reduce=torch.clone, upstream=None, dtype=torch.float64, device="cpu", **options
):
    """The result, then the gradients of `head`. In float64 it is the oracle."""
    leaves = [leaf(x.to(dtype), device) for x in head]
    values = plain_divergence(leaves, [x.to(device, dtype) for x in other], **options)
    return with_gradients([reduce(values if mask is None else values * mask)], leaves, upstream)


def run_divergence(target, head, other, mask=None, *, upstream=None, **options):
    leaves = [leaf(x, target.device) for x in head]
    biases = {name: x[2] for name, x in (("bias", leaves), ("other_bias", other)) if len(x) > 2}
    result = call(rk.linear_divergence, target, *leaves[:2], *other[:2], mask, **biases, **options)
    return with_gradients([result], leaves, upstream)
