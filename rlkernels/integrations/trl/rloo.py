"""`RLOOTrainer` and `RLOOConfig`."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlkernels._checks import check_flag
from rlkernels.integrations.trl import construction, scoring
from rlkernels.integrations.trl.batch import Batch
from rlkernels.integrations.trl.config import checked_record_dir
from rlkernels.integrations.trl.generating import SCORING, GeneratingTrainer
from rlkernels.integrations.trl.metrics import PendingMetrics
from rlkernels.integrations.trl.settings_guard import OwnSettings
from rlkernels.objectives import DPPO, PPO

_OLD = "old_per_token_logps"


@dataclass
class RLOOConfig(trl.RLOOConfig, OwnSettings):
    """`trl.RLOOConfig`, with two more settings.

    Args:
        record_dir: a folder in which to record the run, for `rlkernels drift` and `rlkernels trajectories`. Rewards are
            recorded before `reward_clip_range`, like TRL's logged `reward`.
        savings: False runs TRL's own micro-batches, padded, with a backward pass for every rollout.
    """

    _trainer_name = "RLOOTrainer"

    record_dir: str | None = field(
        default=None, metadata={"help": "Records the run there, for `rlkernels drift` and `rlkernels trajectories`."}
    )
    savings: bool = field(
        default=True,
        metadata={"help": "False runs TRL's own micro-batches, padded, with a graph for every sequence."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("savings", self.savings)
        self.record_dir = checked_record_dir(self)

    def _own_settings(self) -> list[str]:
        return [] if self.record_dir is None else ["record_dir"]


class RLOOTrainer(GeneratingTrainer, trl.RLOOTrainer):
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

    @functools.wraps(trl.RLOOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any, args: Any = None, *more: Any, **keywords: Any) -> None:
        with construction.constructing(self, trl.RLOOTrainer, args):
            super().__init__(model, reward_funcs, args, *more, **keywords)
        self._start_drift_log()
        self._first_scores: Tensor | None = None
        self._start_regrouping(["old_logps"])

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        prompt_ids, token_ids, completions = super()._generate(prompts)
        if self._recording is not None and self.model.training:
            self._recording.add_rollouts(self._tokenizer, token_ids, None, completions)
        return prompt_ids, token_ids, completions

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """TRL scores the policy first, and keeps only each rollout's sum. Drift needs every token's log-prob."""
        self._first_scores = None
        batch = super()._generate_and_score_completions(inputs)
        if self._first_scores is None or self._overrides(SCORING):
            size = self.args.per_device_train_batch_size if self.model.training else self.args.eval_batch_size
            with torch.no_grad():
                self._first_scores = self._score_by_method(self.model, batch, batch_size=size)[0]
        return batch | {_OLD: self._first_scores}

    def _on_scored(self, model: nn.Module, completion_ids: Tensor, logprobs: Tensor) -> None:
        if self._first_scores is None:
            self._first_scores = logprobs.detach()

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if (inherited := super()._compute_loss).__func__ is not trl.RLOOTrainer._compute_loss:
            return inherited(model, inputs)  # from a base listed after ours
        batch, aux_loss = self._score(model, inputs)
        self._track_drift(batch)
        for original in self._regrouping.restore(batch) if inputs is self._regrouping.current else [batch]:
            self._log_metrics(self._loss_metrics(original, aux_loss))
        # One number a rollout, in plain torch: `policy_loss` holds log-ratios within ±20, and a sum can pass that.
        ratio, advantages = _sequence_ratio(batch), batch.advantages
        held = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        loss = -torch.minimum(ratio * advantages, held * advantages).mean()
        return loss if aux_loss is None else loss + self.router_aux_loss_coef * aux_loss

    def _score(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Batch, Tensor | None]:
        if self._overrides(SCORING):
            logprobs, entropy, aux_loss = self._score_by_method(
                model, inputs, compute_entropy=True, compute_aux_loss=self.aux_loss_enabled
            )
            return Batch(inputs, logprobs, entropy), aux_loss
        with self.accelerator.autocast():
            scores, aux_loss = scoring.score(
                model,
                *scoring.sequences(inputs),
                mask=scoring.after_prompt(inputs, inputs["completion_mask"]),
                model_inputs=scoring.model_inputs(inputs),
                entropy=True,
                router_loss=self.aux_loss_enabled,
                needs_gradient=None if self.aux_loss_enabled else inputs["advantages"] != 0,
                **scoring.head_options(self),
            )
        logprobs, entropy, _ = scoring.of_completions(inputs, scores)
        return Batch(inputs, logprobs, entropy), aux_loss

    @torch.no_grad()
    def _loss_metrics(self, batch: Batch, aux_loss: Tensor | None) -> PendingMetrics:
        assert batch.entropy is not None
        metrics = PendingMetrics(batch.mask)
        if aux_loss is not None:
            metrics.per_rank("aux_loss", aux_loss)
        metrics.fraction("entropy", (batch.entropy * batch.mask).sum(), batch.mask.sum())
        ratio = _sequence_ratio(batch)
        clipped = torch.where(batch.advantages < 0, ratio < 1 - self.epsilon_low, ratio > 1 + self.epsilon_high)
        metrics.clip_ratios(clipped, batch.advantages)
        return metrics

    def _track_unscored(self, inputs: dict[str, Any]) -> None:
        self._track_drift(self._score(self.model, inputs)[0])

    def _track_drift(self, batch: Batch) -> None:
        self._untracked = None
        if _OLD not in batch.inputs:
            warnings.warn(f"drift/ is left out, because the micro-batch has no {_OLD}", stacklevel=1)
            return
        tokens = batch.logprobs.detach(), batch.column(_OLD), batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=DPPO(), ppo=PPO(self.epsilon_low, self.epsilon_high), slot=self._slot)


def _sequence_ratio(batch: Batch) -> Tensor:
    return ((batch.logprobs * batch.mask).sum(1, keepdim=True) - batch.column("old_logps")).exp()
