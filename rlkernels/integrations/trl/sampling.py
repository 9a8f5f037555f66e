"""The half of `GRPOTrainer` that takes rollouts in: it checks and records them, and keeps what the loss needs."""

import warnings
from typing import Any

import trl
from torch import Tensor

from rlkernels.integrations.trl import sampler, top_k
from rlkernels.integrations.trl.batch import Batch, with_width
from rlkernels.integrations.trl.config import anchors_on_sampler, input_names, own_objective, setting
from rlkernels.integrations.trl.generating import GeneratingTrainer
from rlkernels.integrations.trl.rollouts import check_rollouts, objective_input
from rlkernels.objectives import DPPO, ScoreCentering


class SamplingTrainer(GeneratingTrainer, trl.GRPOTrainer):
    def _start_sampling(self) -> None:
        self._warned_of: set[str] = set()
        self._lengths: list[int] = []
        self._top_tokens: dict[str, Tensor] = {}
        # A rollout_func may sample with settings of its own.
        if self.use_vllm and self.rollout_func is None and self.vllm_generation.return_sampling_mask:
            sampler.check_candidates_are_bounded(self.args)
        if (k := setting(self.args, "dppo_top_k")) is not None:
            if not (self.use_vllm or self.rollout_func):
                raise ValueError("dppo_top_k needs the sampler's top log-probs, from use_vllm or from a rollout_func")
            if self.rollout_func is None:
                top_k.ask_vllm(self.vllm_generation, k)
        elif isinstance(own_objective(self), ScoreCentering):
            raise ValueError("dppo_top_k must be set, because ScoreCentering needs the sampler's most likely tokens")
        period = self.args.steps_per_generation * self.num_iterations
        if self.args.gradient_accumulation_steps % period == 0 and not (self.use_vllm or self.rollout_func):
            self._warn_of_zero_drift()

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        prompt_ids, token_ids, env_mask, completions, logprobs, candidates, fields, *images = super()._generate(prompts)
        candidates, k = fields.get("sampling_mask", candidates), setting(self.args, "dppo_top_k")
        top = {} if k is None else top_k.top_lists(logprobs, fields, from_vllm=self.rollout_func is None)
        per_token = {"logprobs": logprobs, "env_mask": env_mask, "sampling_mask": candidates, **top}
        check_rollouts(len(prompts), prompt_ids, token_ids, **per_token)
        self._lengths = [len(rollout) for rollout in token_ids]
        self._top_tokens = {} if k is None else top_k.top_tensors(k, **top)
        if candidates is not None:
            # An environment's token has none, and TRL cannot pad an empty list.
            candidates = [[each if len(each) else [-1] for each in rollout] for rollout in candidates]
        if logprobs is not None and self._is_first("settings"):
            clauses = sampler.reshaping_settings(self, candidates is not None)
            if clauses and self._is_first("gap"):
                warnings.warn(sampler.reshaping_warning(clauses, anchors_on_sampler(self)), stacklevel=1)
        if self._recording is not None and self.model.training:
            self._recording.add_rollouts(self._tokenizer, token_ids, env_mask, completions)
        return prompt_ids, token_ids, env_mask, completions, logprobs, candidates, fields, *images

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        # TRL also merges the fields of a rollout_func into `inputs`, the dataset's rows.
        batch = super()._generate_and_score_completions(inputs)
        token_ids = batch["completion_ids"]
        own = {name: objective_input(name, inputs, self._lengths) for name in input_names(self) if name not in batch}
        for name, values in (self._top_tokens | own).items():
            batch[name] = with_width(values, token_ids.shape[1]).to(token_ids.device)
        self._top_tokens = {}
        return batch

    def _judge_anchor(self, batch: Batch) -> None:
        if batch.sampler_logprobs is None:
            if self.model.training and not batch.has_old_logprobs:
                self._warn_of_zero_drift()
        elif self.state.global_step == 0 and self._is_first("gap"):
            tokens = batch.logprobs.detach(), batch.sampler_logprobs, batch.mask
            if message := sampler.gap_warning(*tokens, anchors_on_sampler(self)):
                warnings.warn(message, stacklevel=1)

    def _warn_of_zero_drift(self) -> None:
        if isinstance(own_objective(self), DPPO) and self._is_first("zero drift"):
            warnings.warn(
                "DPPO can never mask a token: drift is zero, because each rollout is trained on by the weights that "
                "sampled it and has no sampler's log-probs. Raise num_iterations or steps_per_generation, or sample "
                "with use_vllm or a rollout_func that returns logprobs.",
                stacklevel=4,
            )

    def _is_first(self, check: str) -> bool:
        is_first = check not in self._warned_of
        self._warned_of.add(check)
        return is_first
