"""The loss of a head's scores, as a sum of parts that the per-token kernels compute.

Besides the policy's own part there may be an entropy bonus and score centering's correction. Each is −A·x for some x
under the policy's reduction, which is `Reinforce` with x in the place of the log-probs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.backends.interface import LossSpec, Tokens
from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.objectives import Reinforce
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import checksum
from rlkernels.ops.head.topk_divergence import topk_divergence
from rlkernels.ops.schema import replaced

Part = tuple[Tokens, LossSpec]


class LossInputs(NamedTuple):
    tokens: Tokens  # its `logprobs` give the shape alone
    top_logprobs: Tensor | None  # [N, K], of the extra ids

    def checksums(self, ids: Tensor) -> list[float]:
        """Of the values that have an effect."""
        tokens, used = self.tokens, (ids != IGNORED_ID) & (ids[:, :1] != IGNORED_ID)
        live = used[:, 0].view(tokens.logprobs.shape)
        given = tokens.old_logprobs, tokens.advantages, tokens.weights, tokens.divergence, tokens.ref_logprobs
        values = [x.where(live, 0) if x.shape == live.shape else x for x in (*given, *tokens.inputs) if x is not None]
        if tokens.cu_seqlens is not None:
            values.append(tokens.cu_seqlens)
        if self.top_logprobs is not None:
            values.append(self.top_logprobs.where(used[:, 1:], 0))
        return torch.cat([checksum(x.detach().float().view(torch.int32)) % 2**53 for x in values]).tolist()


class LossOptions(NamedTuple):
    spec: LossSpec
    own_anchor: bool  # there are no old log-probs, so the scores stand in for them
    entropy_coef: float | Tensor | None
    top_metric: str | None  # for top-K DPPO
    centering_band: tuple[float, ...] | Tensor | None


class Parts(NamedTuple):
    policy: Part
    bonus: Part | None
    centering: Part | None


class HeadLoss:
    def __init__(self, ids: Tensor, inputs: LossInputs, options: LossOptions, backend: str | None) -> None:
        self._ids, self._options, self._backend = ids, options, backend
        self.tokens, self._top_logprobs = inputs
        self.has_top = inputs.top_logprobs is not None

    def parts(self, scored: Scored, top_terms: Tensor | None) -> Parts:
        """`top_terms` is the result of the method of that name for all rows."""
        tokens, options, shape = self.tokens, self._options, self.tokens.logprobs.shape
        policy = replaced(tokens, logprobs=scored.logprobs.view(shape))
        if options.own_anchor:
            policy = replaced(policy, old_logprobs=policy.logprobs.detach())
        bonus = centering = None
        if options.entropy_coef is not None:
            coef = scored.entropy.new_ones(()) * options.entropy_coef
            bonus = self._linear(scored.entropy.view(shape), coef.expand(shape), None)
        if top_terms is not None and options.top_metric is not None:
            policy = replaced(policy, divergence=top_terms.view(shape))
        elif top_terms is not None:
            centering = self._linear(top_terms.view(shape), tokens.advantages, tokens.weights)
        return Parts((policy, options.spec), bonus, centering)

    def _linear(self, values: Tensor, advantages: Tensor, weights: Tensor | None) -> Part:
        mask, cu_seqlens = self.tokens.mask, self.tokens.cu_seqlens
        tokens = Tokens(values, values.detach(), advantages, mask, weights=weights, cu_seqlens=cu_seqlens)
        return tokens, replaced(self._options.spec, objective=Reinforce()._rule(), kl_penalty=None)

    def top_terms(self, scored: Scored, rows: Tensor | slice) -> Tensor:
        """What the sampler's top K make of each of `rows`: DPPO's divergence, or the x of the centering part."""
        new, old = self._top(scored, rows)
        if self._options.top_metric is None:
            slopes = self.centering_slopes(scored, rows)
            return (slopes * new.where(slopes != 0, 0)).sum(1)
        # The sampled token joins the K, unless it is among them.
        ids = self._ids[rows]
        listed = (ids[:, 1:] == ids[:, :1]).any(1, keepdim=True)
        sampled = scored.logprobs[rows], self.tokens.old_logprobs.flatten()[rows]
        new, old = (
            torch.cat([top, own[:, None].masked_fill(listed, -torch.inf)], 1)
            for top, own in zip((new, old), sampled, strict=True)
        )
        return topk_divergence(new, old, metric=self._options.top_metric, backend=self._backend)

    def centering_slopes(self, scored: Scored, rows: Tensor | slice) -> Tensor:
        """x is linear in the log-probs of the top K, and these are its coefficients (arXiv 2609.20807, appendix A.2).

        The sampler's expectation of the weighted score is exact over the K, and takes the rest as one more token. The
        policy's scores sum to zero over the vocabulary, which gives that token's score in terms of the K.
        """
        assert self._options.centering_band is not None
        low, high = self._options.centering_band[0], self._options.centering_band[1]
        new, old = self._top(scored, rows)
        q = old.exp()
        p = new.detach().exp() * (q > 0)
        rest_of_p, rest_of_q = (1 - mass.sum(1, keepdim=True) for mass in (p, q))
        rest_ratio = rest_of_p.clamp(min=0) / rest_of_q.clamp(min=torch.finfo(q.dtype).tiny)
        rest_counts, counts = (rest_ratio >= low) & (rest_ratio <= high), (p >= low * q) & (p <= high * q)
        # `0 * q` lets a NaN of the sampler's reach the loss.
        return p * rest_counts - p * counts + 0 * q

    def _top(self, scored: Scored, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The policy's and the sampler's log-probs of the top K, with −inf in empty slots."""
        assert self._top_logprobs is not None
        empty, new = self._ids[rows, 1:] == IGNORED_ID, scored.extra_logprobs[rows]
        old = self._top_logprobs[rows].detach().to(new.dtype)
        return new.masked_fill(empty, -torch.inf), old.masked_fill(empty, -torch.inf)
