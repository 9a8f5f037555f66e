"""`RewardCollapseGuard`."""

import warnings
from typing import Any, Literal

import trl
from torch import Tensor
from transformers import TrainerCallback

from rlkernels._checks import check_choice, check_number, checked_count
from rlkernels.integrations.trl.patches import watch_rewards
from rlkernels.integrations.trl.recording import total_rewards


class RewardCollapseGuard(TrainerCallback):
    """Stops a run whose rollouts all earn the same within their groups, and so give no gradient.

    Add it with `trainer.add_callback(RewardCollapseGuard(trainer))`. It judges each batch, which is one generation on
    all ranks, however many steps that feeds. Evaluation does not count, and neither does a rollout that no function
    scored. RLOO's rewards are judged after `reward_clip_range` and before the KL penalty.

    Args:
        trainer: a `GRPOTrainer` or an `RLOOTrainer`, ours or TRL's.
        threshold: a batch is flat if the sample variance of the weighted reward, averaged over its groups, is below
            this. A solved task is flat too, so look at the reward to tell success from failure.
        warmup: this many batches are not judged at the start of each `train()`, also when it resumes.
        patience: this many flat batches in a row are a collapse.
        action: `"stop"` warns, saves a checkpoint unless `save_strategy="no"`, and ends the training. `"warn"` only
            warns, once for each collapse.

    `variance` is the last batch's, and `collapsed_at` the global step of the latest collapse; both are None until then.
    """

    def __init__(
        self,
        trainer: trl.GRPOTrainer | trl.RLOOTrainer,
        *,
        threshold: float = 0.003,
        warmup: int = 8,
        patience: int = 3,
        action: Literal["stop", "warn"] = "stop",
    ) -> None:
        if not isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer):
            raise TypeError(f"trainer must be an RLOOTrainer or a GRPOTrainer; got {type(trainer).__name__}")
        check_number("threshold", threshold, finite=True)
        check_choice("action", action, ("stop", "warn"))
        self.threshold, self.action = threshold, action
        self.warmup, self.patience = checked_count("warmup", warmup), checked_count("patience", patience, 1)
        self._unjudged: list[float] = []
        self._restart()
        # TRL's logs have no variance within groups. These are all ranks' rewards, so each stops at the same step.
        watch_rewards(trainer, lambda by_function: self._unjudged.append(_group_variance(trainer, by_function)))

    def _restart(self) -> None:
        self.variance: float | None = None
        self.collapsed_at: int | None = None
        self._batches = self._flat_batches = 0
        self._unjudged.clear()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._restart()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        while self._unjudged:
            self.variance = self._unjudged.pop(0)
            self._batches += 1
            is_flat = self._batches > self.warmup and self.variance < self.threshold
            self._flat_batches = self._flat_batches + 1 if is_flat else 0
            if self._flat_batches == self.patience:
                self._report_collapse(args, state, control)

    def _report_collapse(self, args: Any, state: Any, control: Any) -> None:
        self.collapsed_at = state.global_step
        if self.action == "stop":
            control.should_training_stop = True
            control.should_save = args.save_strategy != "no"
        if state.is_world_process_zero:
            warnings.warn(
                f"Rewards have collapsed at step {state.global_step}: their variance within groups has been under "
                f"{self.threshold:g} for {self.patience} batches (now {self.variance:.2g}), so there is little to "
                "learn from. Either the task is solved, or the policy or the reward no longer varies."
                + (" Stopping." if self.action == "stop" else ""),
                stacklevel=1,
            )


def _group_variance(trainer: Any, by_function: Tensor) -> float:
    """The mean of the groups' sample variances. As in TRL, a rollout that no function scored (all NaN) is left out."""
    rewards = total_rewards(by_function.cpu().double(), trainer.reward_weights)
    if bounds := getattr(trainer, "reward_clip_range", None):  # RLOO's
        rewards = rewards.clamp(*bounds)
    groups = rewards.view(-1, trainer.num_generations)
    squares = (groups - groups.nanmean(1, keepdim=True)).square().nansum(1)
    # A group with fewer than two rewards teaches nothing, and counts as 0.
    return (squares / ((~groups.isnan()).sum(1) - 1).clamp(min=1)).mean().item()
