"""TRL's tensors to those of `model_logprobs` and back. TRL's results cover only the last `n` positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from rlkernels.models.scoring import score_batch
from rlkernels.results import TokenScores

_EMPTY = -100
# A micro-batch holds these under the names that TRL's scoring takes them by. The model takes the first kind.
MODEL_INPUTS = (
    *("pixel_values", "image_grid_thw", "pixel_attention_mask", "spatial_shapes", "image_sizes"),
    *("token_type_ids", "mm_token_type_ids", "image_position_ids"),
)
SCORING_INPUTS = (*MODEL_INPUTS, "num_images", "num_tiles", "sampling_mask")


def head_options(trainer: Any) -> dict[str, Any]:
    return {
        "temperature": trainer.temperature,
        "float32_head": getattr(trainer.args, "cast_lm_head_to_fp32", False),
        "savings": getattr(trainer.args, "savings", True),
    }


def scorer(model: nn.Module, **options: Any) -> Callable[..., FusedCausalLMOutput]:
    """Stands in for `model` in TRL's `_get_per_token_logps_and_entropies`, which cuts the batch into chunks."""

    def call(
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        fused_lm_head: bool,
        support_ids: Tensor | None = None,
        output_router_logits: bool = False,
        **model_inputs: Any,
    ) -> FusedCausalLMOutput:
        tokens = input_ids, attention_mask, labels != _EMPTY
        scores, aux_loss = score(model, *tokens, model_inputs, support_ids, router_loss=output_router_logits, **options)
        return FusedCausalLMOutput(log_probs=scores.logprobs, entropy=scores.entropy, aux_loss=aux_loss)

    return call


def score(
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
    rivals = candidates.masked_fill((candidates < 0) | (candidates == input_ids[..., None]), _EMPTY)
    if extra_ids is None and not options.get("entropy"):
        return score_batch(*batch, support_ids=rivals, **options)

    # TRL's entropy is that of the whole vocabulary, so all of it is scored anyway.
    wanted = rivals if extra_ids is None else torch.cat([rivals, extra_ids], -1)
    (logprobs, entropy, others), aux_loss = score_batch(*batch, extra_ids=wanted, **options)
    assert others is not None
    of_rivals, of_extra = others.tensor_split([rivals.shape[-1]], -1)
    of_rivals = of_rivals.where((rivals >= 0) & (mask[..., None] != 0), -torch.inf)
    mass = torch.cat([logprobs[..., None], of_rivals], -1).logsumexp(-1)
    return TokenScores(logprobs - mass, entropy, None if extra_ids is None else of_extra - mass[..., None]), aux_loss


def sequences(inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A micro-batch's `input_ids` and `attention_mask`."""
    ids, mask = (torch.cat([inputs["prompt_" + name], inputs["completion_" + name]], 1) for name in ("ids", "mask"))
    return ids, mask


def model_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: inputs[name] for name in MODEL_INPUTS if name in inputs}


def after_prompt(inputs: dict[str, Any], values: Any) -> Any:
    """Per-token `values` of the completions, moved to their places in `sequences`. Anything else is left as it is."""
    if isinstance(values, dict):
        return {name: after_prompt(inputs, value) for name, value in values.items()}
    if not isinstance(values, Tensor) or values.shape[:2] != inputs["completion_ids"].shape:
        return values
    return nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (inputs["prompt_ids"].shape[1], 0))


def of_completions(inputs: dict[str, Any], scores: TokenScores) -> TokenScores:
    return TokenScores._make(None if x is None else x[:, inputs["prompt_ids"].shape[1] :] for x in scores)
