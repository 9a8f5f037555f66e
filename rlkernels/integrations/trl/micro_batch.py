"""A micro-batch of the GRPO or the RLOO trainer. TRL's per-token tensors cover only the completions."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl.trainer.utils import pad

from rlkernels.integrations.trl.base import Inputs
from rlkernels.models.api import PixelParts
from rlkernels.ops.head.topk_divergence import topk_divergence_with_sampled
from rlkernels.results import TokenScores

OLD = "old_per_token_logps"
# A micro-batch holds these under the names that the model takes them by.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # they cover the prompts too
_IMAGES = (
    "pixel_values",
    "image_grid_thw",
    "pixel_attention_mask",
    "spatial_shapes",
    "image_sizes",
    "image_position_ids",
)
MODEL_INPUTS = (*_TOKEN_TYPES, *_IMAGES)
IMAGE_COUNTS = ("num_images", "num_tiles")  # lists, with one number for each rollout
_PADDING = {"sampling_mask": -1}  # where it is not 0


class MicroBatch(NamedTuple):
    """TRL's inputs with the model's scores. Tensors are `[B, T]`, except that `advantages` may be `[B, 1]`."""

    inputs: Inputs
    logprobs: Tensor
    entropy: Tensor | None = None
    extra_logprobs: Tensor | None = None  # `[B, T, K]`, the policy's, of the sampler's top tokens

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
        return self.inputs["completion_mask"] * self.inputs.get("tool_mask", 1) * self.was_run

    @property
    def was_run(self) -> Tensor:
        """`[B, 1]`. With `score_all=False` some rollouts have no scores, and no metric counts them."""
        given = self.inputs.get("was_run")
        return torch.ones_like(self.logprobs[:, :1], dtype=torch.bool) if given is None else given[:, None]

    @property
    def scored_mask(self) -> Tensor:
        """The loss's tokens, and each completion's first, which `counted` may take in whoever wrote it."""
        return torch.cat([self.inputs["completion_mask"][:, :1], self.mask[:, 1:]], 1)

    def counted(self, values: Tensor) -> Tensor:
        """What TRL's metrics average over. It takes any single column for one value a rollout, and masks none of it."""
        return self.was_run if values.shape[1] == 1 else self.mask != 0

    @property
    def old_logprobs(self) -> Tensor:
        """The trainer's own, from the time of sampling. They are missing or NaN while the weights have not changed."""
        old, current = self.inputs.get(OLD), self.logprobs.detach()
        return current if old is None else self.column(OLD).where(~self.column(OLD).isnan(), current)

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
        """Against the old log-probs: `[B, T]`, or each rollout's mean as `[B, 1]`."""
        per_token, mask = self.logprobs - self.old_logprobs, self.mask
        if level == "token":
            return per_token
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
    return nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (0, width - values.shape[1]))


def joined(batches: Sequence[Inputs], names: Iterable[str]) -> Inputs:
    """One batch with the tokens and those other entries. TRL cuts each micro-batch to its own longest completion."""
    names = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", *names)
    return {name: _joined(batches, name) for name in names}


def _joined(batches: Sequence[Inputs], name: str) -> Any:
    parts, widths = [inputs[name] for inputs in batches], [inputs["completion_ids"].shape[1] for inputs in batches]
    if name in IMAGE_COUNTS:
        return [count for counts in parts for count in counts]
    if name == "pixel_values" and len(parts) > 1:
        return PixelParts(parts)
    if name in _IMAGES or parts[0].dim() == 1:
        return torch.cat(parts)
    if name in _TOKEN_TYPES:
        halves = (part.tensor_split([-width], 1) for part, width in zip(parts, widths, strict=True))
        prompts, completions = zip(*halves, strict=True)
        return torch.cat([_padded(prompts, padding_side="left"), _padded(completions)], 1)
    if name in ("prompt_ids", "prompt_mask"):
        return _padded(parts, padding_side="left")
    parts = [part[:, :width].expand(-1, width, *part.shape[2:]) for part, width in zip(parts, widths, strict=True)]
    return _padded(parts, padding_value=_PADDING.get(name, 0))


def _padded(parts: Iterable[Tensor], **how: Any) -> Tensor:
    return pad([row for part in parts for row in part], **how)


def have_like_images(batches: Sequence[Inputs]) -> bool:
    """Whether they can be joined. Those of two generations may be padded to different sizes."""
    given = [model_inputs(inputs) for inputs in batches]
    sizes = [{name: x.shape[1:] if name in _IMAGES else None for name, x in each.items()} for each in given]
    return all(each == sizes[0] for each in sizes)


def model_inputs(inputs: Inputs) -> dict[str, Tensor]:
    return {name: inputs[name] for name in MODEL_INPUTS if inputs.get(name) is not None}


def sequences(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Its `input_ids` and `attention_mask`."""
    ids, mask = (torch.cat([inputs["prompt_" + name], inputs["completion_" + name]], 1) for name in ("ids", "mask"))
    return ids, mask


def after_prompt(inputs: Inputs, values: Any) -> Any:
    """Per-token `values` of the completions, moved to their places in `sequences`."""
    if values is None or values.dim() == 1:
        return values
    return nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (inputs["prompt_ids"].shape[1], 0))


def with_scores(inputs: Inputs, scores: TokenScores, start: int) -> MicroBatch:
    """From the scores of whole sequences, whose completions begin at column `start`."""
    columns = slice(start, start + inputs["completion_ids"].shape[1])
    entropy, extra_logprobs = (None if each is None else each[:, columns] for each in scores[1:])
    return MicroBatch(inputs, scores.logprobs[:, columns], entropy, extra_logprobs)
