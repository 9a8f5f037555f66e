"""`RLOOTrainer` and `RLOOConfig`."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor

from rlkernels.integrations.trl import scoring
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.config import SavingSettings, check_savings, checked_record_dir
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import OLD, MicroBatch
from rlkernels.integrations.trl.scoring import SCORING_METHOD
from rlkernels.integrations.trl.synchronous import SynchronousTrainer
from rlkernels.models.api import needs_backward
from rlkernels.objectives import DPPO, PPO


@dataclass
class RLOOConfig(SavingSettings, trl.RLOOConfig):
    """`trl.RLOOConfig`, with recording and the settings of the savings.

    Args:
        record_dir: a folder in which to record the run, for `rlkernels drift` and `rlkernels trajectories`. Rewards are
            recorded before `reward_clip_range`, like TRL's logged `reward`.
        savings, token_budget, score_all: as in `GRPOConfig`.
    """

    _trainer_name = "RLOOTrainer"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_savings(self)
        self.record_dir = checked_record_dir(self)


class RLOOTrainer(SynchronousTrainer, trl.RLOOTrainer):
    """`trl.RLOOTrainer` that runs each distinct token once, with `drift/` in the logs and `record_dir`.

    It takes TRL's arguments. RLOO's KL penalty is part of the reward. So unless `beta` is 0, the old log-probs need a
    pass of their own, and a group of equal rewards still has advantages and gets its backward pass. Such a group gets
    one with `normalize_advantages` too.

    `drift/` compares each token's log-prob with the trainer's own from the time of sampling, because TRL's RLOO
    discards vLLM's. It is zero until later weights train on the rollouts, as with `num_iterations=2`. Its counts say
    what `DPPO()`, and PPO with your `epsilon`, would do to each token. RLOO itself clips the ratio of a whole sequence,
    and `clip_ratio/` reports on that.

    A subclass that replaces the loss keeps `drift/` and the recording, at the cost of one more forward pass.
    """

    _stock_class = trl.RLOOTrainer

    @functools.wraps(trl.RLOOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any, args: Any = None, *more: Any, **keywords: Any) -> None:
        check_savings(args)
        super().__init__(model, reward_funcs, args, *more, **keywords)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        prompt_ids, token_ids, completions = super()._generate(prompts)
        self._record_rollouts(self._tokenizer, token_ids, None, completions)
        return prompt_ids, token_ids, completions

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Inputs:
        """TRL keeps only each rollout's sum of the old log-probs. Drift needs every token's."""
        batch = super()._generate_and_score_completions(inputs)
        if self._defers_anchor:
            return batch
        if self._anchor is not None and not overrides(self, SCORING_METHOD):
            return batch | {OLD: self._anchor}
        size = self.args.per_device_train_batch_size if self.model.training else self.args.eval_batch_size
        with torch.no_grad():
            return batch | {OLD: scoring.score_by_method(self, self.model, batch, batch_size=size)[0]}

    @property
    def _wants_anchor(self) -> bool:
        return True

    @property
    def _reads_anchor_early(self) -> bool:
        return self.beta != 0

    def _needs_gradient(self, batch: MicroBatch) -> Tensor | None:
        return needs_backward(PPO(), batch.advantages, batch.mask)

    def _shares(self, batch: MicroBatch) -> Inputs:
        return {"loss_share": torch.full_like(batch.logprobs[:, 0], 1 / len(batch.logprobs))}

    def _loss_of_rollouts(self, batch: MicroBatch) -> Tensor:
        # One number a rollout, in plain torch: `policy_loss` holds log-ratios within ±20, and a sum can pass that.
        ratio, advantages = _sequence_ratio(batch), batch.advantages
        held = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        return -(torch.minimum(ratio * advantages, held * advantages) * batch.column("loss_share")).sum()

    def _loss_of_micro_batch(self, batch: MicroBatch, ends_step: bool) -> tuple[Tensor, Metrics]:
        assert batch.entropy is not None
        metrics, ratio = Metrics(), _sequence_ratio(batch).detach()
        metrics.mean("entropy", batch.entropy, batch.mask != 0)
        clipped = torch.where(batch.advantages < 0, ratio < 1 - self.epsilon_low, ratio > 1 + self.epsilon_high)
        metrics.clip_ratios(clipped, batch.advantages, batch.was_run)
        return self._loss_of_rollouts(batch), metrics

    def _track_drift(self, batch: MicroBatch) -> None:
        if "old_logps" in batch.inputs and OLD not in batch.inputs:
            self._awaiting_drift = None
            warnings.warn(f"drift/ is left out, because the micro-batch has no {OLD}", stacklevel=1)
            return
        tokens = batch.logprobs.detach(), batch.old_logprobs, batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=DPPO(), ppo=PPO(self.epsilon_low, self.epsilon_high))


def _sequence_ratio(batch: MicroBatch) -> Tensor:
    """Against TRL's sums, unless the first update's own forward gave the old log-probs."""
    new, old = ((each * batch.mask).sum(1, keepdim=True) for each in (batch.logprobs, batch.old_logprobs))
    if "old_logps" in batch.inputs:
        old = batch.column("old_logps") * batch.was_run
    return (new - old).exp()
