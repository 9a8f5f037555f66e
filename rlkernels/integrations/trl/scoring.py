"""Scores TRL's batches with our models' functions, over the sampler's candidates where it gave any."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.micro_batch import (
    IMAGE_COUNTS,
    MODEL_INPUTS,
    MicroBatch,
    after_prompt,
    have_like_images,
    joined,
    model_inputs,
    sequences,
    with_scores,
)
from rlkernels.models.api import Pool, balancing_loss, can_be_divided, score_batch
from rlkernels.results import TokenScores

# A plan holds several dense copies of the sampler's candidates, where TRL widens one micro-batch at a time.
MOST_CANDIDATES = 2**26
SCORING_METHOD = "_get_per_token_logps_and_entropies"
SCORING_INPUTS = (*MODEL_INPUTS, *IMAGE_COUNTS, "sampling_mask")


class Request(NamedTuple):
    """Whole sequences, and what is to be scored in them."""

    input_ids: Tensor
    attention_mask: Tensor
    mask: Tensor
    model_inputs: dict[str, Any]
    candidates: Tensor | None = None  # `[B, T, K]`: the ids that a token was drawn from besides its own
    top_ids: Tensor | None = None

    @classmethod
    def of(cls, inputs: Inputs) -> "Request":
        batch = MicroBatch.unscored(inputs)
        request = cls(*sequences(inputs), after_prompt(inputs, batch.scored_mask), model_inputs(inputs))
        if "top_ids" in inputs:
            top_ids = batch.column("top_ids").where(batch.mask[..., None] != 0, IGNORED_ID)
            request = request._replace(top_ids=after_prompt(inputs, top_ids))
        candidates = inputs.get("sampling_mask")
        return request if candidates is None else request.over(after_prompt(inputs, candidates.int()))

    def over(self, candidates: Tensor | None) -> "Request":
        """TRL pads them with −1."""
        if candidates is None:
            return self
        is_other = (candidates >= 0) & (candidates != self.input_ids[..., None]) & (self.mask[..., None] != 0)
        return self._replace(candidates=candidates.where(is_other, IGNORED_ID))

    def dealt(self, pool: Pool | None) -> "Request":
        """Of the rollouts that this rank is to run. Only text can be pooled."""
        if pool is None:
            return self
        ids = {"candidates": self.candidates, "top_ids": self.top_ids}
        taken = pool.take(ids, fill=dict.fromkeys(ids, IGNORED_ID))
        return Request(pool.input_ids, pool.attention_mask, pool.mask, {}, **taken)

    def options(self, trainer: Any, entropy: bool) -> dict[str, Any]:
        options = {
            "temperature": trainer.temperature,
            "float32_head": getattr(trainer.args, "cast_lm_head_to_fp32", False),
            "savings": getattr(trainer.args, "savings", True),
            "entropy": entropy,
        }
        if self.top_ids is None and not entropy:
            return options | {"support_ids": self.candidates}
        # TRL's entropy is that of the whole vocabulary, so all of it is scored anyway.
        wanted = [ids for ids in (self.candidates, self.top_ids) if ids is not None]
        return options | {"extra_ids": torch.cat(wanted, -1) if len(wanted) > 1 else next(iter(wanted), None)}

    def normalised(self, scores: TokenScores, rows: Tensor | slice = slice(None)) -> TokenScores:
        """From what `options` gave for those rows, the log-probs over the candidates."""
        logprobs, entropy, extra_logprobs = scores
        if self.candidates is None or extra_logprobs is None:
            return scores
        others, top = extra_logprobs.tensor_split([self.candidates.shape[-1]], -1)
        others = others.where(self.candidates[rows] != IGNORED_ID, -torch.inf)
        logz = torch.cat([logprobs[..., None], others], -1).logsumexp(-1)
        return TokenScores(logprobs - logz, entropy, None if self.top_ids is None else top - logz[..., None])

    def scores(self, trainer: Any, model: nn.Module, entropy: bool, **how: Any) -> tuple[TokenScores, Tensor | None]:
        """Also each sequence's use of the experts, if `how` asks for it."""
        with trainer.accelerator.autocast():
            scores, expert_use, work = score_batch(
                model,
                self.input_ids,
                self.attention_mask,
                self.mask,
                self.model_inputs,
                **self.options(trainer, entropy),
                **how,
            )
        trainer._add_work(work)
        return self.normalised(scores), expert_use


def score(
    trainer: Any, model: nn.Module, inputs: Inputs, needs_gradient: Tensor | None = None
) -> tuple[MicroBatch, Tensor | None]:
    """One micro-batch for its loss, by a subclass's own method if it has one. Also returns the routers' loss."""
    with_routers = trainer.aux_loss_enabled
    if overrides(trainer, SCORING_METHOD):
        logprobs, entropy, aux_loss = score_by_method(
            trainer, model, inputs, compute_entropy=True, compute_aux_loss=with_routers
        )
        return MicroBatch(inputs, logprobs, entropy), aux_loss
    how = {"expert_use": with_routers, "needs_gradient": None if with_routers else needs_gradient}
    scores, expert_use = Request.of(inputs).scores(trainer, model, entropy=True, **how)
    aux_loss = None if expert_use is None else balancing_loss(expert_use.sum(0))
    return with_scores(inputs, scores, inputs["prompt_ids"].shape[1]), aux_loss


def score_by_method(trainer: Any, model: nn.Module, inputs: Inputs, **options: Any) -> tuple[Tensor, Any, Any]:
    options |= {name: inputs[name] for name in SCORING_INPUTS if name in inputs}
    width = inputs["completion_ids"].shape[1]
    return trainer._get_per_token_logps_and_entropies(model, *sequences(inputs), width, **options)


def in_place_of_model(
    trainer: Any, model: nn.Module, entropy: bool, max_tokens: int | None = None, group: Any = None
) -> Callable[..., FusedCausalLMOutput]:
    """For TRL's method of scoring, which cuts a batch and its images into chunks. `group` pools each chunk."""

    def forward(
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        fused_lm_head: bool,
        support_ids: Tensor | None = None,
        output_router_logits: bool = False,
        **further: Any,
    ) -> FusedCausalLMOutput:
        request = Request(input_ids, attention_mask, labels != IGNORED_ID, further).over(support_ids)
        pool = pool_of(trainer, model, request, group, max_tokens=max_tokens)
        how = {"max_tokens": max_tokens, "expert_use": output_router_logits}
        scores, expert_use = request.dealt(pool).scores(trainer, model, entropy, **how)
        aux_loss = None if expert_use is None else balancing_loss(expert_use.sum(0))
        scores = given_back(pool, scores)
        return FusedCausalLMOutput(log_probs=scores.logprobs, entropy=scores.entropy, aux_loss=aux_loss)

    return forward


def can_be_joined(model: nn.Module, batches: Sequence[Inputs]) -> bool:
    """Into one batch, in which we can tell the images of each rollout."""
    if not have_like_images(batches):
        return False
    whole = joined(batches, model_inputs(batches[0]))
    return can_be_divided(model, *sequences(whole), model_inputs(whole))


def pool_of(trainer: Any, model: nn.Module, request: Request, group: Any, **how: Any) -> Pool | None:
    if group is None:
        return None
    with trainer.accelerator.autocast():  # what a model can share is known for each precision
        return Pool(model, request.input_ids, request.attention_mask, request.mask, group=group, **how)


def given_back(pool: Pool | None, scores: TokenScores) -> TokenScores:
    return scores if pool is None else TokenScores(**pool.give_back(scores._asdict()))
