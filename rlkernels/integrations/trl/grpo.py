"""`GRPOTrainer`."""

import functools
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlkernels.integrations.trl import config, loss, micro_batch, patches, sampler
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import OLD, MicroBatch
from rlkernels.integrations.trl.scoring import SCORING_METHOD
from rlkernels.integrations.trl.synchronous import SynchronousTrainer
from rlkernels.objectives import DPPO, Objective, ScoreCentering


class GRPOTrainer(SynchronousTrainer, trl.GRPOTrainer):
    """`trl.GRPOTrainer` that runs each distinct token once, with DPPO, `drift/` in the logs and `record_dir`.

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
        if not (self._wants_anchor or self.use_vllm or self.rollout_func):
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

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, *more: Any, **keywords: Any
    ) -> tuple[Tensor, Any, Any]:
        logprobs, *_ = scores = super()._get_per_token_logps_and_entropies(model, input_ids, *more, **keywords)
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

    @property
    def _wants_anchor(self) -> bool:
        return self.args.gradient_accumulation_steps % (self.args.steps_per_generation * self.num_iterations) != 0

    @property
    def _reads_anchor_early(self) -> bool:
        return OLD in loss.input_names(self)

    def _objective_inputs(self) -> list[str]:
        return loss.input_names(self)

    def _needs_gradient(self, batch: MicroBatch) -> Tensor | None:
        return loss.needs_gradient(self, batch)

    def _shares(self, batch: MicroBatch) -> Inputs:
        return loss.shares(self, batch)

    def _loss_of_rollouts(self, batch: MicroBatch) -> Tensor:
        return loss.terms(self, batch, Metrics()).loss

    def _loss_of_micro_batch(self, batch: MicroBatch, ends_step: bool) -> tuple[Tensor, Metrics]:
        return loss.of_micro_batch(self, batch, ends_step)

    def _track_drift(self, batch: MicroBatch) -> None:
        dppo, ppo = loss.trust_regions(self)
        logprobs, divergence = batch.logprobs.detach(), batch.top_k_divergence(dppo.metric)
        tokens = logprobs, batch.anchor, batch.advantages, batch.mask
        self._add_drift(*tokens, dppo=dppo, ppo=ppo, divergence=divergence)
        if batch.sampler_logprobs is None:
            if self.model.training and not self._wants_anchor:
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
