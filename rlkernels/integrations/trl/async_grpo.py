"""`AsyncGRPOTrainer`."""

import copy
import functools
import math
import time
import warnings
from typing import Any

import torch
import trl
from torch import Tensor, nn
from trl.trainer.async_grpo_trainer import RolloutSample
from trl.trainer.utils import FusedCausalLMOutput

from rlkernels.integrations.trl import async_config, construction, sampler
from rlkernels.integrations.trl.async_queue import SampleCheck, WatchedQueue
from rlkernels.integrations.trl.async_row import Row, row_loss
from rlkernels.integrations.trl.config import setting
from rlkernels.integrations.trl.metrics import PendingMetrics, extreme
from rlkernels.integrations.trl.subclassing import Subclassable
from rlkernels.objectives import PPO, Objective, ScoreCentering, Token, custom_objective
from rlkernels.ops.head.topk_divergence import topk_divergence
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.results import TokenScores


@custom_objective
def _BandedPPO(token: Token, floor: float, cap: float, low: float, high: float) -> Tensor:
    """TRL's loss without score centering: PPO, less the tokens whose ratio is outside a wider band."""
    gain = torch.minimum(token.ratio * token.advantage, token.ratio.clamp(floor, cap) * token.advantage)
    return torch.where((token.ratio < low) | (token.ratio > high), 0.0, -gain)


class AsyncGRPOTrainer(Subclassable, trl.AsyncGRPOTrainer):
    """`trl.AsyncGRPOTrainer` on `linear_policy_loss`, with DPPO, `drift/` in the logs and `record_dir`.

    It takes TRL's arguments, and leaves the rollout worker, the tree packing, the attention and the weight sync as they
    are. The head takes its gradient while it has the logits, so `perf/fwd_s` includes the head's backward pass.

    DPPO and `drift/` are anchored on the sampler's log-probs. Under DPPO, `clip_ratio/` and `sampling/masked_mean`
    count the tokens that it blocked. With `top_k`, `top_p` or `min_p`, TRL asks the server for each token's candidates
    and the policy's log-probs are taken over the same ones, so truncation causes no drift. There is a warning if a
    `loop_cls` of your own returns no candidates, or if the sampler is far from the model before the first update.

    Each optimiser step is recorded as one update of epoch 1, because rollouts are used once. The main process records a
    sample when it leaves the worker's queue, which may be one update before the one that trains on it. So:

    - A group whose rewards are all equal never reaches the queue, and is not recorded. Recorded rewards follow TRL's
      `reward_trained`, not its `reward`.
    - A conversation that TRL splits into several samples is recorded once for each.
    - A sample that TRL then drops, as too stale or too long, is still recorded.

    A subclass that replaces the loss keeps `drift/` and the recording, at the cost of one more forward pass.
    """

    @functools.wraps(trl.AsyncGRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        if (inherited := super().compute_loss.__func__) is not trl.AsyncGRPOTrainer.compute_loss:
            raise TypeError(f"{inherited.__qualname__} would be ignored; list its class before AsyncGRPOTrainer")
        with construction.constructing(self, trl.AsyncGRPOTrainer, args):
            super().__init__(model, reward_funcs, args, *more, **keywords)
        self._start_drift_log()
        self._check_sample = SampleCheck(self.args)
        self._has_judged_sampler = False
        self._top_k = setting(self.args, "dppo_top_k")
        if self._top_k is not None and self.rollout_worker is not None:
            # The worker asks for the sampler's top tokens only for score centering.
            asking = self.rollout_worker._loop_kwargs["config"] = copy.copy(self.args)
            asking.score_centering, asking.num_sampler_logprobs = True, self._top_k

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self._rollout_dataset is not None:
            self._rollout_dataset.queue = WatchedQueue(self._rollout_dataset.queue, self._take_sample)
        return loader

    def _take_sample(self, sample: RolloutSample) -> None:
        self._check_sample(sample)
        if self._recording is not None:
            tokens = [sample.input_ids.tolist()], [sample.completion_mask.tolist()]
            self._recording.add_rollouts(self.processing_class, *tokens, [sample.completion])
            reward = torch.tensor([[sample.metrics.get("reward_trained", math.nan)]], dtype=torch.float64)
            self._recording.add_rewards(self.state.global_step + 1, reward, torch.ones(1))

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._untracked = prepared = super()._prepare_inputs(inputs)
        return prepared

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise ValueError("return_outputs is not supported by AsyncGRPOTrainer")
        # The count covers every rank and every micro-batch of the step; gradients are averaged over the ranks.
        n_tokens = inputs["global_n_tokens"][0] if num_items_in_batch is None else num_items_in_batch
        row, start = self._row(inputs), time.time()
        loss, scores, aux_loss = self._loss(model, row, n_tokens.clamp(min=1) / self.accelerator.num_processes)
        self._step_forward_s += time.time() - start

        # TRL's own method logs the metrics and keeps the step's accounts. None of them reads the top tokens' scores.
        assert scores.entropy is not None
        known = FusedCausalLMOutput(
            log_probs=row.in_tree(scores.logprobs),
            entropy=row.in_tree(scores.entropy),
            score_log_probs=row.in_tree(torch.zeros_like(row.top_logprobs)),
            aux_loss=aux_loss,
        )
        with torch.no_grad():
            super().compute_loss(lambda **_: known, inputs, False, num_items_in_batch)
        divergence = self._track_drift(row, scores)
        if async_config.trains_with_dppo(self.args):
            self._log_blocked(row, scores.logprobs, divergence)
        if aux_loss is None:
            return loss
        return loss + aux_loss * (self.router_aux_loss_coef / self.current_gradient_accumulation_steps)

    def _row(self, inputs: dict[str, Any]) -> Row:
        return Row.of(inputs) if self._top_k is None else Row.of(inputs).with_sampled_among_top()

    def _loss(self, model: nn.Module, row: Row, normalizer: Tensor | None) -> tuple[Tensor, TokenScores, Tensor | None]:
        objective = self._objective()
        return row_loss(
            model,
            row,
            temperature=self.temperature,
            with_top=self._top_k is not None or isinstance(objective, ScoreCentering),
            router_loss=self.aux_loss_enabled,
            objective=objective,
            normalizer=normalizer,
        )

    def _objective(self) -> Objective:
        """Read on each call, as TRL reads its settings, so that a callback can schedule them."""
        args = self.args
        if async_config.trains_with_dppo(args):
            return async_config.dppo(args)
        band = max(args.vllm_importance_sampling_clip_min, 0.0), args.vllm_importance_sampling_clip_max
        if args.score_centering:
            return ScoreCentering(*band)
        return _BandedPPO(1 - self.epsilon_low, 1 + self.epsilon_high, *band)

    def _track_unscored(self, inputs: dict[str, Any]) -> None:
        row = self._row(inputs)
        self._track_drift(row, self._loss(self.model, row, None)[1])

    def _track_drift(self, row: Row, scores: TokenScores) -> Tensor | None:
        """Returns top-K DPPO's divergence."""
        self._untracked = None
        dppo, ppo = async_config.dppo(self.args), PPO(self.epsilon_low, self.epsilon_high)
        divergence = None
        if self._top_k is not None:
            assert scores.extra_logprobs is not None
            new = scores.extra_logprobs.masked_fill(row.top_ids < 0, -torch.inf)
            divergence = topk_divergence(new, row.top_logprobs, metric=dppo.metric)
        tokens = scores.logprobs, row.old_logprobs, row.advantages
        self._add_drift(*tokens, dppo=dppo, ppo=ppo, slot=None, divergence=divergence)
        if self.state.global_step == 0 and not self._has_judged_sampler:
            self._has_judged_sampler = True
            if message := sampler.gap_warning(*tokens[:2], torch.ones_like(row.token_ids), is_anchor=True):
                warnings.warn(message, stacklevel=1)
        return divergence

    def _log_blocked(self, row: Row, logprobs: Tensor, divergence: Tensor | None) -> None:
        """Puts the tokens that DPPO blocked in the place of those that TRL's loss would have clipped or masked."""
        dppo = async_config.dppo(self.args)
        blocked = ~dppo_mask(logprobs, row.old_logprobs, row.advantages, objective=dppo, divergence=divergence)[None]
        low, high = blocked & (row.advantages < 0), blocked & (row.advantages > 0)
        metrics, lengths = PendingMetrics(torch.ones_like(blocked)), row.samples.bincount()
        for name, flags in (("low", low), ("high", high), ("region", low | high)):
            metrics.mean(f"clip_ratio/{name}_mean", flags)
        metrics.mean("sampling/masked_mean", low | high)
        for name, flags, pool in (("low_min", low, min), ("high_max", high, max)):
            shares = torch.zeros_like(lengths).index_add_(0, row.samples, flags[0].long()) / lengths
            metrics.per_rank("clip_ratio/" + name, extreme(shares, lengths > 0, pool), pool)
        for name, value in metrics.pooled(self.accelerator).items():
            self._metrics["train"][name][-1] = value
