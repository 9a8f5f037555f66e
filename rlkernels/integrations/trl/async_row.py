"""The loss of one row that TRL's asynchronous trainer has packed as a prefix tree."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl.trainer.async_grpo_trainer import unpad_tree

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.integrations.trl.sampler import IMPOSSIBLE
from rlkernels.models import calls, head, wrappers
from rlkernels.models.scoring import balancing_loss
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.linear_policy_loss import linear_policy_loss
from rlkernels.ops.head.loss import LossOptions, loss_of_scores
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.results import TokenScores


class Row(NamedTuple):
    """After `model_inputs`, one entry for each trained token of each sample. Samples may share a position."""

    model_inputs: dict[str, Any]
    positions: Tensor  # in the tree, of the token that predicts this one
    samples: Tensor
    token_ids: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    support_ids: Tensor | None

    @classmethod
    def of(cls, inputs: dict[str, Tensor]) -> "Row":
        """From TRL's micro-batch, which is padded to the longest row of any rank."""
        real, trained = inputs["attention_mask"].bool(), inputs["token_index"] >= 0
        positions = inputs["token_index"][trained]
        top_ids, top_logprobs = inputs["sampler_ids"][0, positions], inputs["sampler_log_probs"][0, positions]
        is_empty = (top_ids < 0) | (top_logprobs <= IMPOSSIBLE)
        support_ids = _support(inputs["sampling_mask"][0], inputs["sampling_mask_counts"][real])
        return cls(
            {name: inputs[name][real][None] for name in ("input_ids", "position_ids")} | unpad_tree(inputs),
            positions,
            inputs["segment_id"][trained],
            inputs["shift_labels"][0, positions],
            inputs["old_log_probs"][trained],
            inputs["advantages"][trained],
            top_ids.masked_fill(is_empty, IGNORED_ID),
            top_logprobs.masked_fill(is_empty, -torch.inf),
            None if support_ids is None else support_ids[positions],
        )

    def in_tree(self, values: Tensor) -> Tensor:
        """`[1, positions, ...]`, as TRL's own head returns them."""
        spread = values.new_zeros((self.model_inputs["input_ids"].shape[1], *values.shape[1:]))
        return spread.index_put_((self.positions,), values)[None]


def _support(candidates: Tensor, counts: Tensor) -> Tensor | None:
    """TRL lays the positions' candidates end to end."""
    if not (width := int(counts.max())):
        return None
    is_filled = torch.arange(width, device=counts.device) < counts[:, None]
    return candidates.new_full(is_filled.shape, IGNORED_ID).masked_scatter_(is_filled, candidates)


def row_loss(
    model: nn.Module, row: Row, *, temperature: float, with_top: bool, router_loss: bool, **loss: Any
) -> tuple[Tensor, TokenScores, Tensor | None]:
    """The policy's loss, the scores as constants, and the routers' loss. `loss` goes to `linear_policy_loss`.

    The log-probs are over the sampler's candidates where it gave any. As in TRL, the entropy never is.
    """
    is_truncated = row.support_ids is not None
    untruncated: dict[str, Any] = {"temperature": temperature, "entropy": True}
    scoring: dict[str, Any] = untruncated | {"entropy": not is_truncated, "support_ids": row.support_ids}
    loss |= {"old_logprobs": row.old_logprobs, "advantages": row.advantages, "entropy_coef": 0.0}
    loss |= {"top_ids": row.top_ids, "top_logprobs": row.top_logprobs} if with_top else {}

    def from_hidden(hidden: Tensor, layer: head.Head) -> tuple[Any, ...]:
        value, _, scores = linear_policy_loss(hidden, layer.weight, row.token_ids, **loss, **scoring, **layer.options)
        if is_truncated:
            with torch.no_grad():
                whole = linear_logprobs(hidden, layer.weight, row.token_ids, **untruncated, **layer.options)
            scores = scores._replace(entropy=whole.entropy)
        return value, *scores

    def from_logits(logits: Tensor, _: Tensor) -> tuple[Any, ...]:
        scores = token_logprobs(logits, row.token_ids, extra_ids=loss.get("top_ids"), **scoring)
        value = loss_of_scores(scores, row.token_ids, None, LossOptions(**loss)).loss
        if is_truncated:
            whole = token_logprobs(logits.detach(), row.token_ids, **untruncated)
            scores = scores._replace(entropy=whole.entropy)
        return value, *(None if each is None else each.detach() for each in scores)

    ids = row.model_inputs["input_ids"]
    inputs = row.model_inputs | ({"output_router_logits": True} if router_loss else {})
    routed = torch.arange(ids.numel(), device=ids.device) if router_loss else None
    call = calls.Call(inputs, ids.shape, row.positions, row.positions, routed)
    with calls.exclusive(model):
        _measure_head(model, ids.device)
        outcome = calls.run(model, [call], from_hidden, from_logits, float32_head=False)
    value, *scores = outcome.results[0]
    return (
        value,
        TokenScores(*scores),
        balancing_loss(model, outcome.router_logits, ids.device) if router_loss else None,
    )


def _measure_head(model: nn.Module, device: torch.device) -> None:
    """The head is measured once on a few plain tokens, which TRL's attention cannot take: it needs a tree."""
    config = wrappers.causal_lm(model).config.get_text_config()
    attention, config._attn_implementation = config._attn_implementation, "eager"
    try:
        head.find_transform(model, device)
    finally:
        config._attn_implementation = attention
