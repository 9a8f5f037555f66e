"""`GRPOTrainer`."""

import functools
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlkernels.integrations.trl import config, loss, micro_batch, patches, sampler, savings
from rlkernels.integrations.trl.base import Inputs, TrainerBase, overrides
from rlkernels.integrations.trl.micro_batch import SCORING_METHOD, MicroBatch
from rlkernels.objectives import DPPO, Objective, ScoreCentering


class GRPOTrainer(TrainerBase, trl.GRPOTrainer):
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

    _stock_class = trl.GRPOTrainer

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
        is_own_loss = False
        if args is not None:
            config.check_settings(args)
            for name in config.unread_settings(args):
                warnings.warn(f"{name} has no effect with loss_type={args.loss_type!r}", stacklevel=2)
            is_own_loss = objective is not None or args.loss_type in config.DPPO_LOSSES
            if config.setting(args, "dppo_top_k") is not None and overrides(self, SCORING_METHOD):
                raise ValueError(f"dppo_top_k scores more tokens than an override of {SCORING_METHOD} can return")
        with patches.asking_for_candidates(args) if is_own_loss else nullcontext():
            super().__init__(model, reward_funcs, args, *more, **keywords)
        self.vllm_importance_sampling_correction = self.args.vllm_importance_sampling_correction
        self._regrouping = savings.Regrouping((*sampler.TOP_KEYS, *loss.input_names(self)), self.pad_to_multiple_of)
        self.add_callback(self._regrouping)
        self._sampler_check = sampler.SamplerCheck(self.args, sampler.logprobs_mode(self))
        self._has_warned_of_zero_drift = False
        # From the latest generation, for which TRL's batch has no place.
        self._completion_lengths: list[int] = []
        self._top_tokens: dict[str, Tensor] = {}
        self._prepare_sampler()

    def _prepare_sampler(self) -> None:
        # A rollout_func may sample with settings of its own.
        if self.use_vllm and self.rollout_func is None and self.vllm_generation.return_sampling_mask:
            sampler.check_candidates_are_bounded(self.args)
        if (k := config.setting(self.args, "dppo_top_k")) is not None:
            if not (self.use_vllm or self.rollout_func):
                raise ValueError("dppo_top_k needs the sampler's top log-probs, from use_vllm or from a rollout_func")
            if self.rollout_func is None:
                patches.ask_vllm_for_top_tokens(self.vllm_generation, k)
        elif isinstance(loss.own_objective(self), ScoreCentering):
            raise ValueError("dppo_top_k must be set, because ScoreCentering needs the sampler's most likely tokens")
        period = self.args.steps_per_generation * self.num_iterations
        if self.args.gradient_accumulation_steps % period == 0 and not (self.use_vllm or self.rollout_func):
            self._warn_of_zero_drift()

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        prompt_ids, token_ids, env_mask, completions, logprobs, candidates, fields, *images = super()._generate(prompts)
        candidates, k = fields.get("sampling_mask", candidates), config.setting(self.args, "dppo_top_k")
        top = {} if k is None else sampler.top_lists(logprobs, fields, from_vllm=self.rollout_func is None)
        per_token = {"logprobs": logprobs, "env_mask": env_mask, "sampling_mask": candidates, **top}
        sampler.check_rollouts(len(prompts), prompt_ids, token_ids, **per_token)
        self._completion_lengths = [len(rollout) for rollout in token_ids]
        self._top_tokens = {} if k is None else sampler.top_tensors(k, **top)
        if candidates is not None:
            # An environment's token has none, and TRL cannot pad an empty list.
            candidates = [[each if len(each) else [-1] for each in rollout] for rollout in candidates]
        if logprobs is not None:
            self._sampler_check.check_settings(self.temperature, candidates is not None, loss.anchors_on_sampler(self))
        self._record_rollouts(self._tokenizer, token_ids, env_mask, completions)
        return prompt_ids, token_ids, env_mask, completions, logprobs, candidates, fields, *images

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Inputs:
        # TRL also merges the fields of a rollout_func into `inputs`, the dataset's rows.
        batch = super()._generate_and_score_completions(inputs)
        token_ids = batch["completion_ids"]
        missing = [name for name in loss.input_names(self) if name not in batch]
        own = {name: sampler.objective_input(name, inputs, self._completion_lengths) for name in missing}
        for name, values in (self._top_tokens | own).items():
            batch[name] = micro_batch.with_width(values, token_ids.shape[1]).to(token_ids.device)
        self._top_tokens = {}
        return batch

    def _calculate_rewards(self, *args: Any, **keywords: Any) -> Tensor:
        self._record_rewards(rewards := super()._calculate_rewards(*args, **keywords))
        return rewards

    def _regroup(self, inputs: Inputs) -> Inputs:
        pools_tokens = self.loss_type == "bnpo" or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        return inputs if pools_tokens else self._regrouping.take(self, inputs)

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, *more: Any, **keywords: Any
    ) -> tuple[Tensor, Any, Any]:
        stock_method = super()._get_per_token_logps_and_entropies
        logprobs, *_ = scores = micro_batch.score_in_chunks(self, stock_method, model, input_ids, *more, **keywords)
        # A subclass's loss gives the drift without another forward pass, when it scores its micro-batch this way.
        inputs, completion_ids = self._awaiting_drift, input_ids[:, -logprobs.shape[1] :]
        if inputs is not None and self._is_policy_pass(model) and torch.equal(completion_ids, inputs["completion_ids"]):
            self._track_drift(MicroBatch(inputs, logprobs))
        return scores

    def _is_policy_pass(self, model: nn.Module) -> bool:
        """A subclass's loss may also score a teacher, or the model without its adapter."""
        given, own = (self.accelerator.unwrap_model(each, keep_torch_compile=False) for each in (model, self.model))
        return given is own and (torch.is_grad_enabled() or not self.model.training)

    def compute_loss(self, model: nn.Module, inputs: Inputs, *more: Any, **keywords: Any) -> Tensor:
        self._awaiting_drift = inputs
        return super().compute_loss(model, inputs, *more, **keywords)

    def _compute_loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        if (inherited := super()._compute_loss).__func__ is not trl.GRPOTrainer._compute_loss:
            return inherited(model, inputs)  # from a base listed after ours, such as TRL's GMPOTrainer
        self._awaiting_drift = None
        if (options := savings.one_pass_options(self, inputs)) is None:
            batch = micro_batch.score(self, model, inputs, loss.needs_gradient(self, MicroBatch.unscored(inputs)))
            value, metrics = loss.compute(self, batch)
        else:
            batch, surrogate = micro_batch.score_with_loss(self, model, inputs, options)
            value, metrics = loss.compute(self, batch)
            # TRL's value with the head's gradient. The head's value differs where it ran REINFORCE for a ratio of 1.
            value = value + (surrogate - surrogate.detach()) / loss.normalization(self, inputs).micro_batches
        self._track_drift(batch)
        if self._regrouping.has_made(inputs):
            for original in self._regrouping.restore(batch):
                self._log_metrics(loss.compute(self, original)[1])
        else:
            self._log_metrics(metrics)
        return value

    def _score_for_drift(self, inputs: Inputs) -> None:
        self._track_drift(micro_batch.score(self, self.model, inputs))

    def _track_drift(self, batch: MicroBatch) -> None:
        dppo, ppo = loss.trust_regions(self)
        logprobs, divergence = batch.logprobs.detach(), batch.top_k_divergence(dppo.metric)
        tokens = logprobs, batch.anchor, batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=dppo, ppo=ppo, slot=micro_batch.slot(self), divergence=divergence)
        if batch.sampler_logprobs is None:
            if self.model.training and not batch.has_old_logprobs:
                self._warn_of_zero_drift()
        elif self.state.global_step == 0:
            live = batch.mask != 0
            self._sampler_check.check_gap(logprobs[live], batch.sampler_logprobs[live], loss.anchors_on_sampler(self))

    def _warn_of_zero_drift(self) -> None:
        if isinstance(loss.own_objective(self), DPPO) and not self._has_warned_of_zero_drift:
            self._has_warned_of_zero_drift = True
            warnings.warn(
                "DPPO can never mask a token: drift is zero, because each rollout is trained on by the weights that "
                "sampled it and has no sampler's log-probs. Raise num_iterations or steps_per_generation, or sample "
                "with use_vllm or a rollout_func that returns logprobs.",
                stacklevel=4,
            )
