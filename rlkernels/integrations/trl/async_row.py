"""The loss of one row that TRL's asynchronous trainer has packed as a prefix tree."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl.trainer.async_grpo_trainer import unpad_tree

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.integrations.trl.sampler import IMPOSSIBLE
from rlkernels.models.api import Readout, ScoreOptions, Work, measure_head, read_positions
from rlkernels.ops.head.loss import LossOptions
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

    @property
    def work(self) -> Work:
        """A sample counts up to its last trained token."""
        n_run, depths = self.model_inputs["input_ids"].numel(), self.model_inputs["position_ids"][0, self.positions]
        lengths = depths.new_zeros(len(depths)).scatter_reduce_(
            0, self.samples.unique(return_inverse=True)[1], depths + 2, "amax"
        )
        return Work(int(lengths.sum()), n_run, n_run * torch.is_grad_enabled(), 1)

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
    top: dict[str, Any] = {"top_ids": row.top_ids, "top_logprobs": row.top_logprobs} if with_top else {}
    options = LossOptions(row.old_logprobs, row.advantages, **loss, **top)
    scoring = ScoreOptions(temperature, not is_truncated, options.top_ids, row.support_ids)

    def read(readout: Readout) -> tuple[Any, ...]:
        value, scores = readout.policy_loss(row.token_ids, scoring, options)
        if is_truncated:
            with torch.no_grad():
                scores = scores._replace(entropy=readout.scores(row.token_ids, ScoreOptions(temperature, True)).entropy)
        return value, *scores

    measure_head(model, row.positions.device)
    (value, *scores), of_routers = read_positions(model, row.model_inputs, row.positions, read, router_loss=router_loss)
    return value, TokenScores(*scores), of_routers
