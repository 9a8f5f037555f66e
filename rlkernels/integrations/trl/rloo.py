"""`RLOOTrainer` and `RLOOConfig`."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlkernels._checks import check_flag
from rlkernels.integrations.trl import micro_batch
from rlkernels.integrations.trl.base import Inputs, TrainerBase, overrides
from rlkernels.integrations.trl.config import OwnSettings, checked_record_dir
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import SCORING_METHOD, MicroBatch
from rlkernels.integrations.trl.savings import Regrouping
from rlkernels.models.api import needs_backward
from rlkernels.objectives import DPPO, PPO

_OLD = "old_per_token_logps"


@dataclass
class RLOOConfig(OwnSettings, trl.RLOOConfig):
    """`trl.RLOOConfig`, with two more settings.

    Args:
        record_dir: a folder in which to record the run, for `rlkernels drift` and `rlkernels trajectories`. Rewards are
            recorded before `reward_clip_range`, like TRL's logged `reward`.
        savings: False runs TRL's own micro-batches, padded, with a backward pass for every rollout.
    """

    _trainer_name = "RLOOTrainer"

    savings: bool = field(
        default=True,
        metadata={"help": "False runs TRL's own micro-batches, padded, with a graph for every sequence."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("savings", self.savings)
        self.record_dir = checked_record_dir(self)


class RLOOTrainer(TrainerBase, trl.RLOOTrainer):
    """`trl.RLOOTrainer` on `model_logprobs`, with `drift/` in the logs and `record_dir`. It takes TRL's arguments.

    It skips padding, repeated prompts and the backward pass of rollouts with zero advantage. RLOO's KL penalty is part
    of the reward, so unless `beta` is 0, a group of equal rewards still has advantages and is not skipped. The same
    holds with `normalize_advantages`.

    `drift/` compares each token's log-prob with the trainer's own from the time of sampling, because TRL's RLOO
    discards vLLM's. It is zero until later weights train on the rollouts, as with `num_iterations=2`. Its counts say
    what `DPPO()`, and PPO with your `epsilon`, would do to each token. RLOO itself clips the ratio of a whole sequence,
    and `clip_ratio/` reports on that.

    A subclass that replaces the loss keeps `drift/` and the recording, at the cost of one more forward pass.
    """

    _stock_class = trl.RLOOTrainer

    @functools.wraps(trl.RLOOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any, args: Any = None, *more: Any, **keywords: Any) -> None:
        super().__init__(model, reward_funcs, args, *more, **keywords)
        self._first_logprobs: Tensor | None = None
        self._regrouping = Regrouping(["old_logps"], self.pad_to_multiple_of)
        self.add_callback(self._regrouping)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        prompt_ids, token_ids, completions = super()._generate(prompts)
        self._record_rollouts(self._tokenizer, token_ids, None, completions)
        return prompt_ids, token_ids, completions

    def _calculate_rewards(self, *args: Any, **keywords: Any) -> Tensor:
        self._record_rewards(rewards := super()._calculate_rewards(*args, **keywords))
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Inputs:
        """TRL scores the policy first, and keeps only each rollout's sum. Drift needs every token's log-prob."""
        self._first_logprobs = None
        batch = super()._generate_and_score_completions(inputs)
        if self._first_logprobs is None or overrides(self, SCORING_METHOD):
            size = self.args.per_device_train_batch_size if self.model.training else self.args.eval_batch_size
            with torch.no_grad():
                self._first_logprobs = micro_batch.score_by_method(self, self.model, batch, batch_size=size)[0]
        return batch | {_OLD: self._first_logprobs}

    def _get_per_token_logps_and_entropies(self, *args: Any, **keywords: Any) -> tuple[Tensor, Any, Any]:
        scores = micro_batch.score_in_chunks(self, super()._get_per_token_logps_and_entropies, *args, **keywords)
        if self._first_logprobs is None:
            self._first_logprobs = scores[0].detach()
        return scores

    def _regroup(self, inputs: Inputs) -> Inputs:
        return self._regrouping.take(self, inputs)

    def _compute_loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        if (inherited := super()._compute_loss).__func__ is not trl.RLOOTrainer._compute_loss:
            return inherited(model, inputs)  # from a base listed after ours
        needs_gradient = needs_backward(PPO(), inputs["advantages"], inputs["completion_mask"])
        batch = micro_batch.score(self, model, inputs, needs_gradient)
        self._track_drift(batch)
        for original in self._regrouping.restore(batch) if self._regrouping.has_made(inputs) else [batch]:
            self._log_metrics(self._loss_metrics(original))
        # One number a rollout, in plain torch: `policy_loss` holds log-ratios within ±20, and a sum can pass that.
        ratio, advantages = _sequence_ratio(batch), batch.advantages
        held = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        loss = -torch.minimum(ratio * advantages, held * advantages).mean()
        return loss if batch.aux_loss is None else loss + self.router_aux_loss_coef * batch.aux_loss

    @torch.no_grad()
    def _loss_metrics(self, batch: MicroBatch) -> Metrics:
        assert batch.entropy is not None
        metrics = Metrics()
        if batch.aux_loss is not None:
            metrics.per_rank("aux_loss", batch.aux_loss)
        metrics.mean("entropy", batch.entropy, batch.mask != 0)
        ratio = _sequence_ratio(batch)
        clipped = torch.where(batch.advantages < 0, ratio < 1 - self.epsilon_low, ratio > 1 + self.epsilon_high)
        metrics.clip_ratios(clipped, batch.advantages, batch.counted(clipped))
        return metrics

    def _score_for_drift(self, inputs: Inputs) -> None:
        self._track_drift(micro_batch.score(self, self.model, inputs))

    def _track_drift(self, batch: MicroBatch) -> None:
        if _OLD not in batch.inputs:
            self._awaiting_drift = None
            warnings.warn(f"drift/ is left out, because the micro-batch has no {_OLD}", stacklevel=1)
            return
        tokens = batch.logprobs.detach(), batch.column(_OLD), batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=DPPO(), ppo=PPO(self.epsilon_low, self.epsilon_high), slot=micro_batch.slot(self))


def _sequence_ratio(batch: MicroBatch) -> Tensor:
    return ((batch.logprobs * batch.mask).sum(1, keepdim=True) - batch.column("old_logps")).exp()
