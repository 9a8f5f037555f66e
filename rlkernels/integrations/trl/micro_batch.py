"""A micro-batch of the GRPO or the RLOO trainer, and its scoring. TRL's per-token tensors cover only completions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.models.api import model_policy_loss, score_batch
from rlkernels.ops.head.loss import LossOptions
from rlkernels.ops.head.topk_divergence import topk_divergence_with_sampled
from rlkernels.results import TokenScores

SCORING_METHOD = "_get_per_token_logps_and_entropies"
# A micro-batch holds these under the names that TRL's scoring takes them by. The model takes the first kind.
MODEL_INPUTS = (
    *("pixel_values", "image_grid_thw", "pixel_attention_mask", "spatial_shapes", "image_sizes"),
    *("token_type_ids", "mm_token_type_ids", "image_position_ids"),
)
SCORING_INPUTS = (*MODEL_INPUTS, "num_images", "num_tiles", "sampling_mask")


class MicroBatch(NamedTuple):
    """TRL's inputs with the model's scores. Tensors are `[B, T]`, except that `advantages` may be `[B, 1]`."""

    inputs: Inputs
    logprobs: Tensor
    entropy: Tensor | None = None
    extra_logprobs: Tensor | None = None  # `[B, T, K]`, the policy's, of the sampler's top tokens
    aux_loss: Tensor | None = None

    @classmethod
    def unscored(cls, inputs: Inputs) -> "MicroBatch":
        """NaN stands for what only the forward pass can tell."""
        token_ids = inputs["completion_ids"]
        return cls(inputs, torch.full(token_ids.shape, torch.nan, device=token_ids.device))

    @property
    def scores(self) -> TokenScores:
        return TokenScores(self.logprobs, self.entropy, self.extra_logprobs)

    @property
    def advantages(self) -> Tensor:
        return self.column("advantages")

    @property
    def mask(self) -> Tensor:
        return self.inputs["completion_mask"] * self.inputs.get("tool_mask", 1)

    @property
    def scored_mask(self) -> Tensor:
        """The loss's tokens, and each completion's first, which `counted` may take in whoever wrote it."""
        return torch.cat([self.inputs["completion_mask"][:, :1], self.mask[:, 1:]], 1)

    def counted(self, values: Tensor) -> Tensor:
        """What TRL's metrics average over. It takes any single column for one value a rollout, and masks none of it."""
        return torch.ones_like(values, dtype=torch.bool) if values.shape[1] == 1 else self.mask != 0

    @property
    def has_old_logprobs(self) -> bool:
        """TRL leaves them out when the weights cannot have changed since sampling."""
        return self.inputs.get("old_per_token_logps") is not None

    @property
    def old_logprobs(self) -> Tensor:
        """The trainer's own, from the time of sampling."""
        return self.inputs["old_per_token_logps"] if self.has_old_logprobs else self.logprobs.detach()

    @property
    def sampler_logprobs(self) -> Tensor | None:
        """NaN where the sampler gave none."""
        return self.inputs.get("sampling_per_token_logps")

    @property
    def anchor(self) -> Tensor:
        """The sampler's log-probs where there are any, else the old ones."""
        sampler = self.sampler_logprobs
        return self.old_logprobs if sampler is None else self.old_logprobs.where(sampler.isnan(), sampler)

    def column(self, name: str) -> Tensor:
        """TRL cuts only its own tensors to the micro-batch's longest completion."""
        values = self.inputs[name]
        return values[:, None] if values.dim() == 1 else values[:, : self.logprobs.shape[1]]

    def log_ratio(self, level: str) -> Tensor:
        """Against the old log-probs: `[B, T]`, with 0 where no token was scored, or each rollout's mean as `[B, 1]`."""
        per_token = self.logprobs - self.old_logprobs
        if level == "token":
            return per_token.where(self.scored_mask != 0, 0)
        mask = self.mask
        return per_token.where(mask != 0, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)

    def top_k_divergence(self, metric: str) -> Tensor | None:
        if self.extra_logprobs is None:
            return None
        top = self.column("top_ids"), self.column("top_logprobs")
        return topk_divergence_with_sampled(self.scores, self.inputs["completion_ids"], self.anchor, *top, metric)


def with_width(values: Tensor, width: int) -> Tensor:
    """Cut, or padded with zeros, to that many tokens. One value a rollout is left as it is."""
    if values.dim() == 1:
        return values
    return torch.nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (0, width - values.shape[1]))


def slot(trainer: Any) -> int:
    """The current micro-batch's place in its generation."""
    return trainer._step % trainer.args.steps_per_generation


def score(trainer: Any, model: nn.Module, inputs: Inputs, needs_gradient: Tensor | None = None) -> MicroBatch:
    """For the loss: with the entropy and the routers' loss, and by a subclass's own method if it has one."""
    if overrides(trainer, SCORING_METHOD):
        wanted = {"compute_entropy": True, "compute_aux_loss": trainer.aux_loss_enabled}
        logprobs, entropy, aux_loss = score_by_method(trainer, model, inputs, **wanted)
        return MicroBatch(inputs, logprobs, entropy, aux_loss=aux_loss)
    batch = MicroBatch.unscored(inputs)
    per_token = {"mask": batch.scored_mask, "candidates": inputs.get("sampling_mask")}
    if "top_ids" in inputs:
        per_token["extra_ids"] = batch.column("top_ids").where(batch.mask[..., None] != 0, IGNORED_ID)
    input_ids, attention_mask = _sequences(inputs)
    with trainer.accelerator.autocast():
        scores, aux_loss = _score_over_candidates(
            model,
            input_ids,
            attention_mask,
            model_inputs=_model_inputs(inputs),
            entropy=True,
            router_loss=trainer.aux_loss_enabled,
            needs_gradient=None if trainer.aux_loss_enabled else needs_gradient,
            **_after_prompt(inputs, per_token),
            **_head_options(trainer),
        )
    return _with_scores(inputs, scores, aux_loss)


def score_with_loss(trainer: Any, model: nn.Module, inputs: Inputs, options: LossOptions) -> tuple[MicroBatch, Tensor]:
    """The scores as constants, and a loss whose gradient the head took while it had the logits."""
    keywords = _after_prompt(inputs, options._asdict() | {"mask": MicroBatch.unscored(inputs).mask})
    keywords = {name: value for name, value in keywords.items() if value is not None or name == "old_logprobs"}
    input_ids, attention_mask = _sequences(inputs)
    with trainer.accelerator.autocast():
        loss, _, scores = model_policy_loss(
            model,
            input_ids,
            attention_mask,
            entropy=True,
            **keywords,
            **_head_options(trainer),
            **_model_inputs(inputs),
        )
    return _with_scores(inputs, scores), loss


def score_by_method(trainer: Any, model: nn.Module, inputs: Inputs, **options: Any) -> tuple[Tensor, Any, Any]:
    options |= {name: inputs[name] for name in SCORING_INPUTS if name in inputs}
    width = inputs["completion_ids"].shape[1]
    return trainer._get_per_token_logps_and_entropies(model, *_sequences(inputs), width, **options)


def score_in_chunks(
    trainer: Any,
    stock_method: Callable[..., tuple[Tensor, Any, Any]],
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    *more: Any,
    **keywords: Any,
) -> tuple[Tensor, Any, Any]:
    """TRL's method of scoring cuts the batch and its images into chunks. It gets our scoring in the model's place."""

    def forward(
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        fused_lm_head: bool,
        support_ids: Tensor | None = None,
        output_router_logits: bool = False,
        **model_inputs: Any,
    ) -> FusedCausalLMOutput:
        chunk = input_ids, attention_mask, labels != IGNORED_ID, model_inputs, support_ids
        options = {"entropy": compute_entropy, "router_loss": output_router_logits, **_head_options(trainer)}
        scores, aux_loss = _score_over_candidates(model, *chunk, **options)
        return FusedCausalLMOutput(log_probs=scores.logprobs, entropy=scores.entropy, aux_loss=aux_loss)

    tokens = input_ids, attention_mask, logits_to_keep
    return stock_method(forward, *tokens, batch_size, compute_entropy, *more, **keywords)


def _score_over_candidates(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    mask: Tensor,
    model_inputs: dict[str, Any],
    candidates: Tensor | None = None,
    extra_ids: Tensor | None = None,
    **options: Any,
) -> tuple[TokenScores, Tensor | None]:
    """`score_batch`, with log-probs normalised over the sampler's `candidates`, which TRL pads with −1."""
    batch = model, input_ids, attention_mask, mask, model_inputs
    if candidates is None:
        return score_batch(*batch, extra_ids=extra_ids, **options)
    others = candidates.masked_fill((candidates < 0) | (candidates == input_ids[..., None]), IGNORED_ID)
    if extra_ids is None and not options.get("entropy"):
        return score_batch(*batch, support_ids=others, **options)

    # TRL's entropy is that of the whole vocabulary, so all of it is scored anyway.
    wanted = others if extra_ids is None else torch.cat([others, extra_ids], -1)
    (logprobs, entropy, wanted_logprobs), aux_loss = score_batch(*batch, extra_ids=wanted, **options)
    assert wanted_logprobs is not None
    other_logprobs, extra_logprobs = wanted_logprobs.tensor_split([others.shape[-1]], -1)
    other_logprobs = other_logprobs.where((others >= 0) & (mask[..., None] != 0), -torch.inf)
    logz = torch.cat([logprobs[..., None], other_logprobs], -1).logsumexp(-1)
    extra = None if extra_ids is None else extra_logprobs - logz[..., None]
    return TokenScores(logprobs - logz, entropy, extra), aux_loss


def _head_options(trainer: Any) -> dict[str, Any]:
    return {
        "temperature": trainer.temperature,
        "float32_head": getattr(trainer.args, "cast_lm_head_to_fp32", False),
        "savings": getattr(trainer.args, "savings", True),
    }


def _sequences(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """A micro-batch's `input_ids` and `attention_mask`."""
    ids, mask = (torch.cat([inputs["prompt_" + name], inputs["completion_" + name]], 1) for name in ("ids", "mask"))
    return ids, mask


def _model_inputs(inputs: Inputs) -> dict[str, Any]:
    return {name: inputs[name] for name in MODEL_INPUTS if name in inputs}


def _after_prompt(inputs: Inputs, values: Any) -> Any:
    """Per-token `values` of the completions, moved to their places in `_sequences`. Anything else is left as it is."""
    if isinstance(values, dict):
        return {name: _after_prompt(inputs, value) for name, value in values.items()}
    if not isinstance(values, Tensor) or values.shape[:2] != inputs["completion_ids"].shape:
        return values
    return nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (inputs["prompt_ids"].shape[1], 0))


def _with_scores(inputs: Inputs, scores: TokenScores, aux_loss: Tensor | None = None) -> MicroBatch:
    start = inputs["prompt_ids"].shape[1]
    entropy, extra_logprobs = (None if each is None else each[:, start:] for each in scores[1:])
    return MicroBatch(inputs, scores.logprobs[:, start:], entropy, extra_logprobs, aux_loss)
