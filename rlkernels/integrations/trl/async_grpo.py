"""`AsyncGRPOTrainer`."""

import functools
import math
import time
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor, nn
from trl.trainer.async_grpo_trainer import RolloutSample
from trl.trainer.utils import FusedCausalLMOutput

from rlkernels.integrations.trl import config, patches, sampler
from rlkernels.integrations.trl.async_row import Row, row_loss
from rlkernels.integrations.trl.base import Inputs, TrainerBase
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.objectives import DPPO, PPO, Objective, ScoreCentering, Token, custom_objective
from rlkernels.ops.head.topk_divergence import topk_divergence_with_sampled
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.results import TokenScores

_PER_TOKEN = ("completion_mask", "old_log_probs", "sampling_mask_counts", "sampler_ids", "sampler_log_probs")


@custom_objective
def _BandedPPO(token: Token, floor: float, cap: float, low: float, high: float) -> Tensor:
    """TRL's loss without score centering: PPO, less the tokens whose ratio is outside a wider band."""
    gain = torch.minimum(token.ratio * token.advantage, token.ratio.clamp(floor, cap) * token.advantage)
    return torch.where((token.ratio < low) | (token.ratio > high), 0.0, -gain)


class AsyncGRPOTrainer(TrainerBase, trl.AsyncGRPOTrainer):
    """`trl.AsyncGRPOTrainer` on `linear_policy_loss`, with DPPO, `drift/` in the logs and `record_dir`.

    It takes TRL's arguments, and leaves the rollout worker, the tree packing, the attention and the weight sync as they
    are. The head takes its gradient while it has the logits, so `perf/fwd_s` includes the head's backward pass.

    DPPO and `drift/` are anchored on the sampler's log-probs. Under DPPO, `clip_ratio/` and `sampling/masked_mean`
    count the tokens that it blocked. With `top_k`, `top_p` or `min_p`, TRL asks the server for each token's candidates
    and the policy's log-probs are taken over the same ones, so truncation causes no drift. Without the candidates, as
    from a `loop_cls` of your own or a vLLM before 0.28, those settings are an error. There is a warning if the sampler
    is far from the model before the first update.

    Each optimiser step is recorded as one update of epoch 1, because rollouts are used once. The main process records a
    sample when it leaves the worker's queue, which may be one update before the one that trains on it. So:

    - A group whose rewards are all equal never reaches the queue, and is not recorded. Recorded rewards follow TRL's
      `reward_trained`, not its `reward`.
    - A conversation that TRL splits into several samples is recorded once for each.
    - A sample that TRL then drops, as too stale or too long, is still recorded.

    A subclass that replaces the loss keeps `drift/` and the recording, at the cost of one more forward pass.
    """

    _stock_class = trl.AsyncGRPOTrainer

    @functools.wraps(trl.AsyncGRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        if (inherited := super().compute_loss.__func__) is not trl.AsyncGRPOTrainer.compute_loss:
            raise TypeError(f"{inherited.__qualname__} would be ignored; list its class before AsyncGRPOTrainer")
        super().__init__(model, reward_funcs, args, *more, **keywords)
        self._sampler_check = sampler.SamplerCheck(self.args)
        self._has_candidates: bool | None = None
        self._top_k = config.setting(self.args, "dppo_top_k")
        if self._top_k is not None and self.rollout_worker is not None:
            patches.ask_worker_for_top_tokens(self.rollout_worker, self.args, self._top_k)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        patches.watch_samples(self, self._take_sample)
        return loader

    def _take_sample(self, sample: RolloutSample) -> None:
        name = f"a rollout of group {sample.group_id}"
        _check_sample(name, sample, needs_top_tokens=self._top_k is not None)
        if len(counts := sample.sampling_mask_counts[np.asarray(sample.completion_mask) != 0]):
            self._check_sampler(name, has_candidates=bool(counts.any()))
        if self._recording is not None:
            tokens = [sample.input_ids.tolist()], [sample.completion_mask.tolist()]
            self._recording.add_rollouts(self.processing_class, *tokens, [sample.completion])
            reward = torch.tensor([sample.metrics.get("reward_trained", math.nan)], dtype=torch.float64)
            self._recording.add_rewards(self.state.global_step + 1, reward)

    def _check_sampler(self, name: str, has_candidates: bool) -> None:
        if self._has_candidates is None:
            self._sampler_check.check_settings(self.temperature, has_candidates, is_anchor=True)
            self._has_candidates = has_candidates
        elif has_candidates != self._has_candidates:
            raise ValueError(f"sampling_mask must come with all rollouts or with none; {name} differs from the first")

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise ValueError("return_outputs is not supported by AsyncGRPOTrainer")
        # The count covers every rank and every micro-batch of the step; gradients are averaged over the ranks.
        n_tokens = inputs["global_n_tokens"][0] if num_items_in_batch is None else num_items_in_batch
        row, start = Row.of(inputs), time.time()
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
        if isinstance(objective := self._objective(), DPPO):
            self._log_blocked(row, scores.logprobs, objective, divergence)
        if aux_loss is None:
            return loss
        return loss + aux_loss * (self.router_aux_loss_coef / self.current_gradient_accumulation_steps)

    def _loss(self, model: nn.Module, row: Row, normalizer: Tensor | None) -> tuple[Tensor, TokenScores, Tensor | None]:
        self._add_work(row.work)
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
        if (loss_type := config.setting(args, "loss_type")) in config.DPPO_LOSSES:
            return config.dppo(args, loss_type)
        band = max(args.vllm_importance_sampling_clip_min, 0.0), args.vllm_importance_sampling_clip_max
        if args.score_centering:
            return ScoreCentering(*band)
        return _BandedPPO(1 - self.epsilon_low, 1 + self.epsilon_high, *band)

    def _score_for_drift(self, inputs: Inputs) -> None:
        row = Row.of(inputs)
        self._track_drift(row, self._loss(self.model, row, None)[1])

    def _track_drift(self, row: Row, scores: TokenScores) -> Tensor | None:
        """Returns top-K DPPO's divergence."""
        dppo, divergence = config.dppo(self.args, config.setting(self.args, "loss_type")), None
        if self._top_k is not None:
            top = row.top_ids, row.top_logprobs
            divergence = topk_divergence_with_sampled(scores, row.token_ids, row.old_logprobs, *top, dppo.metric)
        tokens, ppo = (scores.logprobs, row.old_logprobs, row.advantages), PPO(self.epsilon_low, self.epsilon_high)
        self._add_drift(*tokens, dppo=dppo, ppo=ppo, divergence=divergence)
        if self.state.global_step == 0:
            self._sampler_check.check_gap(scores.logprobs, row.old_logprobs, is_anchor=True)
        return divergence

    def _log_blocked(self, row: Row, logprobs: Tensor, dppo: DPPO, divergence: Tensor | None) -> None:
        """Puts the tokens that DPPO blocked in the place of those that TRL's loss would have clipped or masked."""
        kept = dppo_mask(logprobs, row.old_logprobs, row.advantages, objective=dppo, divergence=divergence)
        lengths, metrics = row.samples.bincount().tolist(), Metrics()
        per_token = ~kept, row.advantages, torch.ones_like(kept)
        metrics.clip_ratios(*(nn.utils.rnn.pad_sequence(list(each.split(lengths)), True) for each in per_token))
        pooled = metrics.pooled(self.accelerator)
        for name, value in (pooled | {"sampling/masked_mean": pooled["clip_ratio/region_mean"]}).items():
            self._metrics["train"][name][-1] = value


def _check_sample(name: str, sample: RolloutSample, needs_top_tokens: bool) -> None:
    """TRL's own loop always passes, but TRL would train on whatever a user's `loop_cls` gives."""
    for field in _PER_TOKEN:
        if (length := len(getattr(sample, field))) != len(sample.input_ids):
            raise ValueError(
                f"{name} has {len(sample.input_ids)} tokens in input_ids but {length} in {field}; "
                "there must be one value for each token"
            )
    trained, counts = np.asarray(sample.completion_mask) != 0, sample.sampling_mask_counts
    if ((logprobs := sample.old_log_probs[trained]) > sampler.ROUNDING).any():
        raise ValueError(f"{name} has {np.nanmax(logprobs):g} in old_log_probs; a log-prob is never above 0")
    if needs_top_tokens and not (sample.sampler_ids[trained] >= 0).any(1).all():
        raise ValueError(f"dppo_top_k needs the sampler's top log-probs, and {name} has a token without them")
    if (n_ids := len(sample.sampling_mask)) != counts.sum():
        raise ValueError(f"{name} has {n_ids} ids in sampling_mask but {counts.sum()} by sampling_mask_counts")
    owners = np.repeat(np.arange(len(counts)), counts)
    missing = np.setdiff1d(trained.nonzero()[0], owners[sample.sampling_mask == sample.input_ids[owners]])
    if counts[trained].any() and len(missing):
        raise ValueError(
            f"{name} has id {sample.input_ids[missing[0]]} at token {missing[0]}, "
            "which is not among that token's candidates in sampling_mask"
        )
