"""The divergence of two models over the calls of a plan."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import step, wrappers
from rlkernels.models.batch import check_per_token
from rlkernels.models.dispatch import RunOptions
from rlkernels.models.pair import Follower, Other, run_pair
from rlkernels.models.readout import Readout, ScoreOptions, Targets, spread
from rlkernels.models.run import Finished, Runner, Work
from rlkernels.models.scoring import checked_batch
from rlkernels.objectives import Reinforce
from rlkernels.ops.head.linear_divergence import DivergenceOptions, ScoredDivergence, checked_metric
from rlkernels.ops.tokens.policy_loss import policy_loss

_Part = tuple[Targets, ScoredDivergence]


class BatchDivergence:
    """Checks all that can be checked before a model runs. Its methods also return the work of both models."""

    def __init__(
        self,
        model: nn.Module,
        other: nn.Module | None,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        mask: Tensor | None,
        model_inputs: Mapping[str, Any],
        options: DivergenceOptions,
    ) -> None:
        checked_metric(options.metric, options.beta)
        self._model, self._other, self._options = model, Other.of(model, other), options
        for each in (model, self._other.model):
            wrappers.check_head(each)
            wrappers.check_keywords(each, model_inputs)
        scoring = ScoreOptions(options.temperature, scratch_bytes=options.scratch_bytes)
        self._batch = batch = checked_batch(model, input_ids, attention_mask, mask, None, model_inputs, scoring)
        if wrappers.vocab_size(self._other.model) < wrappers.vocab_size(model):
            checked_batch(self._other.model, input_ids, attention_mask, mask, None, model_inputs, scoring)
        if options.weights is not None:
            check_per_token("weights", options.weights, input_ids, or_per_sequence=True)
        scored = Targets.of(batch, np.arange(len(input_ids)))
        self._mask = spread([(scored, torch.ones_like(scored.rows, dtype=torch.bool))], input_ids.shape)
        self._reduced(torch.zeros(input_ids.shape, device=batch.device))

    @torch.compiler.disable
    def forward(self, run: RunOptions) -> tuple[ScoredDivergence, Work]:
        # Without a reduction, each token gets its own factor in the backward.
        shares = self._shares() if run.with_graph and self._options.reduction != "none" else None

        def attempt(runner: Runner, follower: Follower) -> tuple[list[Finished], Work]:
            calls = step.forward_all(runner, functools.partial(self._read, follower, shares))
            return calls, _of_both(runner.work, follower.work)

        calls, work = run_pair(self._model, self._other, self._batch, run, attempt)
        parts = [(call.targets, ScoredDivergence(*call.result)) for call in calls if call.result is not None]
        whole = self._whole(parts)
        if not run.with_graph:
            return whole, work
        if shares is None:
            value = self._reduced(spread([(targets, part.value) for targets, part in parts], self._mask.shape))
        else:
            value = torch.stack([part.value.to(self._batch.device) for _, part in parts]).sum()
            value.detach().copy_(whole.value)  # the parts give the gradient, and the whole gives the bits
        return whole._replace(value=value), work

    @torch.compiler.disable
    def backward(
        self, run: RunOptions, backward: step.Backward, last_backward: step.Backward | None
    ) -> tuple[ScoredDivergence, Work]:
        shares = self._shares()

        def attempt(runner: Runner, follower: Follower) -> tuple[ScoredDivergence, Work]:
            parts: list[_Part] = []

            def loss_of(call: Finished) -> Tensor:
                if call.result is None:
                    return torch.zeros_like(call.link)
                part = ScoredDivergence(*call.result)
                parts.append((call.targets, part._replace(value=part.value.detach())))
                return part.value.to(call.link.device)

            read = functools.partial(self._read, follower, shares)
            step.walk(runner, read, loss_of, backward, last_backward=last_backward)
            return self._whole(parts), _of_both(runner.work, follower.work)

        return run_pair(self._model, self._other, self._batch, run, attempt)

    def _read(self, follower: Follower, shares: Tensor | None, readout: Readout, targets: Targets) -> ScoredDivergence:
        temperature = ScoreOptions(self._options.temperature).mapped(targets.take).temperature
        options = self._options._replace(temperature=temperature, reduction="none", normalizer=None, weights=None)
        if shares is not None:
            options = options._replace(reduction="token-sum", weights=targets.take(shares))
        return readout.divergence(follower.beside(readout), options)

    def _whole(self, parts: list[_Part]) -> ScoredDivergence:
        per_token = spread([(targets, part.per_token) for targets, part in parts], self._mask.shape)
        entropies = [(targets, part.entropy) for targets, part in parts if part.entropy is not None]
        entropy = spread(entropies, self._mask.shape) if entropies else None
        return ScoredDivergence(self._reduced(per_token), per_token, entropy)

    def _shares(self) -> Tensor:
        """What each token's divergence counts for in the result, which is linear in them."""
        zeros = torch.zeros(self._mask.shape, device=self._mask.device, requires_grad=True)
        return torch.autograd.grad(self._reduced(zeros).sum(), zeros)[0]

    def _reduced(self, per_token: Tensor) -> Tensor:
        """As in `linear_divergence`, this is `Reinforce` on minus the divergences."""
        names = ("reduction", "normalizer", "weights", "backend")
        options = {name: getattr(self._options, name) for name in names}
        ones = per_token.new_ones(()).expand(per_token.shape)
        return policy_loss(-per_token, None, ones, self._mask, objective=Reinforce(), **options).loss


def _of_both(work: Work, other_work: Work) -> Work:
    return Work._make(map(sum, zip(work, other_work, strict=True)))
