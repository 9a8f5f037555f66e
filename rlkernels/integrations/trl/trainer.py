"""`GRPOTrainer`."""

import functools
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlkernels.integrations.trl import config, construction, one_pass, sampler, scoring, top_k
from rlkernels.integrations.trl.batch import Batch
from rlkernels.integrations.trl.entropy_bonus import entropy_bonus
from rlkernels.integrations.trl.generating import SCORING
from rlkernels.integrations.trl.loss import Normalization, normalization, policy_term
from rlkernels.integrations.trl.metrics import PendingMetrics
from rlkernels.integrations.trl.sampling import SamplingTrainer
from rlkernels.models.loss import model_policy_loss
from rlkernels.objectives import Objective
from rlkernels.results import TokenScores


class GRPOTrainer(SamplingTrainer):
    """`trl.GRPOTrainer` on `model_logprobs` and `model_policy_loss`, with DPPO, `drift/` in the logs and `record_dir`.

    It takes TRL's arguments, and one more. `GRPOConfig` describes the new settings.

    Args:
        objective: any objective of rlkernels, a custom one included. `loss_type` then only says how the tokens' losses
            are averaged, and must be `grpo`, `bnpo`, `dr_grpo`, `dapo` or `luspo`. TRL's KL penalty, entropy bonus and
            masks still apply. A callback can follow a schedule by assigning to `trainer.objective`.

    What an objective reads:
        `token.old_logprob` is the sampler's log-prob if there is one, and otherwise TRL's old log-prob. Under vLLM with
        `vllm_importance_sampling_correction` it is always TRL's, and TRL's correction weights the loss. `DPPO` and
        `ScoreCentering` take no such weight, because they stay anchored on the sampler.

        `token.inputs["name"]` is a column of the dataset, a key that the `rollout_func` returns, or a tensor of TRL's
        batch, such as `ref_per_token_logps`. It may hold one number for each rollout or one for each token.

    What a `rollout_func` returns:
        Each of these keys holds a list for each rollout, with one entry for each token of its `completion_ids`.

        logprobs: the sampler's log-prob, or None if it has none. The whole key may be None.
        env_mask: optional. It is 0 for a token that the model did not write, which is left out of the loss.
        sampling_mask: optional. It lists the ids that the token was drawn from, the token's own included.
        top_ids, top_logprobs: for `dppo_top_k`. They list the sampler's most likely ids and their log-probs.

    Metrics:
        Under DPPO, `clip_ratio/` counts the tokens that are blocked: `low` those with a negative advantage, and `high`
        those with a positive one. Of the `sampling/` metrics, only `sampling_logp_difference` is then logged. Under
        another `objective`, the three `clip_ratio/*_mean` count the tokens that it marks as clipped.

        `drift/` is measured against the sampler's log-probs if there are any. TRL's `clip_ratio/` is measured against
        its old log-probs, so it then differs from `drift/ppo_clip_fraction`. That figure is for PPO at `epsilon` and
        `epsilon_high`, or at `epsilon` alone under `cispo`.

    A subclass that overrides `compute_loss` or `_compute_loss` keeps `drift/` and the recording. If its loss does not
    call `_get_per_token_logps_and_entropies`, they cost one more forward pass.
    """

    @functools.wraps(trl.GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        objective: Objective | None = None,
        **keywords: Any,
    ) -> None:
        self.objective = objective
        config.check_objective(objective, args)
        is_ours = False
        if args is not None:
            config.check_settings(args)
            for name in config.unread_settings(args):
                warnings.warn(f"{name} has no effect with loss_type={args.loss_type!r}", stacklevel=2)
            is_ours = objective is not None or args.loss_type in config.DPPO_LOSSES
            if config.setting(args, "dppo_top_k") is not None and self._overrides(SCORING):
                raise ValueError(f"dppo_top_k scores more tokens than an override of {SCORING} can return")
        with (
            construction.constructing(self, trl.GRPOTrainer, args),
            sampler.asking_for_candidates(args) if is_ours else nullcontext(),
        ):
            super().__init__(model, reward_funcs, args, *more, **keywords)
        self.vllm_importance_sampling_correction = self.args.vllm_importance_sampling_correction
        self._start_drift_log()
        self._start_sampling()
        self._start_regrouping((*top_k.KEYS, *config.input_names(self)))

    def _may_regroup(self) -> bool:
        pools_tokens = self.loss_type == "bnpo" or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        return super()._may_regroup() and not pools_tokens

    def _on_scored(self, model: nn.Module, completion_ids: Tensor, logprobs: Tensor) -> None:
        inputs = self._untracked
        if inputs is not None and self._is_policy_pass(model) and torch.equal(completion_ids, inputs["completion_ids"]):
            self._track_drift(Batch(inputs, logprobs))

    def _is_policy_pass(self, model: nn.Module) -> bool:
        """A subclass's loss may also score a teacher, or the model without its adapter."""
        given, own = (self.accelerator.unwrap_model(each, keep_torch_compile=False) for each in (model, self.model))
        return given is own and (torch.is_grad_enabled() or not self.model.training)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *more: Any, **keywords: Any) -> Tensor:
        self._untracked = inputs
        return super().compute_loss(model, inputs, *more, **keywords)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if (inherited := super()._compute_loss).__func__ is not trl.GRPOTrainer._compute_loss:
            return inherited(model, inputs)  # from a base listed after ours, such as TRL's GMPOTrainer
        self._untracked = None
        scale = normalization(self, inputs)
        if (arguments := self._one_pass_arguments(inputs, scale)) is None:
            batch, aux_loss = self._score(model, inputs)
            loss, metrics = self._loss(batch, aux_loss, scale)
        else:
            batch, surrogate = self._score_with_gradient(model, inputs, arguments)
            loss, metrics = self._loss(batch, None, scale)
            # TRL's value with the head's gradient. The head's value differs where it ran REINFORCE for a ratio of 1.
            loss = loss + (surrogate - surrogate.detach()) / scale.micro_batches
        self._track_drift(batch)
        if inputs is not self._regrouping.current:
            self._log_metrics(metrics)
        else:
            for original in self._regrouping.restore(batch):
                self._log_metrics(self._loss(original, None, scale)[1])
        return loss

    def _one_pass_arguments(self, inputs: dict[str, Any], scale: Normalization) -> dict[str, Any] | None:
        if not (config.setting(self.args, "savings") and torch.is_grad_enabled()) or self._overrides(SCORING):
            return None
        arguments = one_pass.arguments(self, Batch.unscored(inputs), scale)
        return arguments if one_pass.on_every_rank(self.accelerator, arguments is not None) else None

    def _score_with_gradient(
        self, model: nn.Module, inputs: dict[str, Any], arguments: dict[str, Any]
    ) -> tuple[Batch, Tensor]:
        """The scores as constants, and a loss that has the gradient."""
        per_token = scoring.after_prompt(inputs, {"mask": Batch.unscored(inputs).mask, **arguments})
        options = per_token | scoring.head_options(self) | scoring.model_inputs(inputs)
        with self.accelerator.autocast():
            loss, _, scores = model_policy_loss(model, *scoring.sequences(inputs), entropy=True, **options)
        return self._batch(inputs, scores), loss

    def _score(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Batch, Tensor | None]:
        if self._overrides(SCORING):
            logprobs, entropy, aux_loss = self._score_by_method(
                model, inputs, compute_entropy=True, compute_aux_loss=self.aux_loss_enabled
            )
            return Batch(inputs, logprobs, entropy), aux_loss
        batch = Batch.unscored(inputs)
        input_ids, attention_mask = scoring.sequences(inputs)
        per_token = {"mask": batch.mask, "candidates": inputs.get("sampling_mask")}
        if "top_ids" in inputs:
            per_token["extra_ids"] = batch.column("top_ids")
        with self.accelerator.autocast():
            scores, aux_loss = scoring.score(
                model,
                input_ids,
                attention_mask,
                model_inputs=scoring.model_inputs(inputs),
                entropy=True,
                router_loss=self.aux_loss_enabled,
                needs_gradient=self._needs_gradient(batch),
                **scoring.after_prompt(inputs, per_token),
                **scoring.head_options(self),
            )
        return self._batch(inputs, scores), aux_loss

    def _needs_gradient(self, batch: Batch) -> Tensor | None:
        has_other_terms = self.beta != 0 or self._entropy_bonus_enabled or self.aux_loss_enabled
        if has_other_terms or (self.objective is not None and not self.objective._needs_advantage()):
            return None
        return ((batch.advantages != 0) & (batch.mask != 0)).any(1)

    def _batch(self, inputs: dict[str, Any], scores: TokenScores) -> Batch:
        batch = Batch(inputs, *scoring.of_completions(inputs, scores))
        if batch.of_top is None:
            return batch
        return batch._replace(divergence=top_k.divergence(batch, config.trust_regions(self)[0].metric))

    def _loss(self, batch: Batch, aux_loss: Tensor | None, scale: Normalization) -> tuple[Tensor, PendingMetrics]:
        assert batch.entropy is not None
        metrics = PendingMetrics(batch.mask)
        metrics.mean("entropy", batch.entropy)
        high_entropy = None
        if self.top_entropy_quantile < 1:
            high_entropy = self.get_high_entropy_mask(batch.entropy.detach(), batch.mask, 1 - self.top_entropy_quantile)
        policy = policy_term(self, batch, high_entropy, scale, metrics)
        loss = policy / scale.micro_batches
        if self._entropy_bonus_enabled:
            loss = loss - entropy_bonus(self, batch, high_entropy) / scale.accumulation
            metrics.per_rank("policy_loss", policy)
            if self.model.training and self.accelerator.sync_gradients:
                self._metrics["train"]["entropy_coef"].append(self.entropy_coef)
        if aux_loss is not None:
            loss = loss + aux_loss * (self.router_aux_loss_coef / scale.accumulation)
            metrics.per_rank("aux_loss", aux_loss)
        return loss, metrics

    def _track_unscored(self, inputs: dict[str, Any]) -> None:
        self._track_drift(self._score(self.model, inputs)[0])

    def _track_drift(self, batch: Batch) -> None:
        self._untracked = None
        dppo, ppo = config.trust_regions(self)
        tokens = batch.logprobs.detach(), batch.anchor, batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=dppo, ppo=ppo, slot=self._slot, divergence=batch.divergence)
        self._judge_anchor(batch)
