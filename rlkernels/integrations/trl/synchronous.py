"""`SynchronousTrainer`: the loop that TRL's GRPO and RLOO trainers have in common, without its repeated work."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlkernels.integrations.trl import micro_batch, scoring
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import OLD, MicroBatch
from rlkernels.integrations.trl.scoring import SCORING_INPUTS, SCORING_METHOD
from rlkernels.integrations.trl.step import WholeStep
from rlkernels.integrations.trl.waiting import WaitingTrainer
from rlkernels.models.api import PixelParts, can_be_divided

# A subclass that has one of these may read the old log-probs before the update has given them.
_BATCH_METHODS = ("_generate_and_score_completions", "_prepare_inputs", "training_step", "prediction_step")


class _Pass(Enum):
    """TRL generates, scores the policy if it wants an anchor, scores the reference, and then computes the rewards."""

    GENERATION = auto()
    ANCHOR = auto()
    REFERENCE = auto()


class SynchronousTrainer(WaitingTrainer):
    """Each trainer adds its loss, in the methods at the end."""

    _loss_methods = ("compute_loss", "_compute_loss", SCORING_METHOD)

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._next_pass: _Pass | None = None
        self._anchor: Tensor | None = None  # of the generation that TRL is scoring
        self._generated_at = 0

    # Generating, and the passes that follow it

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        generated = super()._generate(prompts)
        if self._next_pass is _Pass.GENERATION:  # a callback may generate too
            self._next_pass = _Pass.ANCHOR if self._wants_anchor else _Pass.REFERENCE
        return generated

    def _calculate_rewards(self, *args: Any, **keywords: Any) -> Tensor:
        self._next_pass = None
        self._record_rewards(rewards := super()._calculate_rewards(*args, **keywords))
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Inputs:
        self._anchor = None
        if self.model.training:
            self._generated_at = self._step
        with self._starting_with(_Pass.GENERATION):
            batch = super()._generate_and_score_completions(inputs)
        if self._defers_anchor:
            return {name: value for name, value in batch.items() if name not in (OLD, "old_logps")}
        return batch

    @contextmanager
    def _starting_with(self, first: _Pass) -> Iterator[None]:
        self._next_pass = first
        try:
            yield
        finally:
            self._next_pass = None

    @property
    def _defers_anchor(self) -> bool:
        """The first update runs on the weights that sampled, so its own forward gives the old log-probs."""
        is_read_early = self._reads_anchor_early or overrides(self, *_BATCH_METHODS, "_generate")
        return self._wants_anchor and not is_read_early and self._reason_against_waiting() is None

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *more: Any,
        **keywords: Any,
    ) -> tuple[Tensor, Any, Any]:
        current = self._next_pass
        if current is _Pass.ANCHOR:
            self._next_pass = _Pass.REFERENCE
            if self._defers_anchor:
                return torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device), None, None
        group = max_tokens = None
        if self._has_savings and not (torch.is_grad_enabled() or more or keywords.get("compute_aux_loss")):
            further = micro_batch.model_inputs(keywords)
            size = (batch_size or len(input_ids)) * input_ids.shape[1]
            candidates = keywords.get("sampling_mask")
            is_small = candidates is None or input_ids.numel() * candidates.shape[2] <= scoring.MOST_CANDIDATES
            own = is_small and can_be_divided(model, input_ids, attention_mask, further), not further, size
            # Any other caller than TRL's loop may be alone on its rank.
            peers = self._peers() if current in (_Pass.ANCHOR, _Pass.REFERENCE) else None
            are_divisible, are_text, sizes = zip(*([own] if peers is None else gather_object([own])), strict=True)
            if all(are_divisible):
                batch_size, max_tokens = None, getattr(self.args, "token_budget", None) or max(sizes)
                group = peers if all(are_text) else None
        forward = scoring.in_place_of_model(self, model, compute_entropy, max_tokens, group)
        scores = super()._get_per_token_logps_and_entropies(
            forward, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *more, **keywords
        )
        if current is _Pass.ANCHOR:
            self._anchor = scores[0]
        return scores

    @torch.no_grad()
    def _anchor_later_steps(self, current: list[Inputs]) -> None:
        """Scores the rollouts of the generation that this step does not train on, before it changes the weights."""
        later = [each for each in self._buffered_inputs if OLD not in each and not any(each is x for x in current)]
        if not later:
            return
        whole = micro_batch.joined(later, [name for name in SCORING_INPUTS if later[0].get(name) is not None])
        if isinstance(whole.get("pixel_values"), PixelParts):  # TRL's method cuts them itself
            whole["pixel_values"] = torch.cat(whole["pixel_values"])
        size = len(later[0]["completion_ids"])
        with self._starting_with(_Pass.REFERENCE):
            logprobs = scoring.score_by_method(self, self.model, whole, batch_size=size)[0]
        for inputs, old in zip(later, logprobs.split(size), strict=True):
            inputs[OLD] = old[:, : inputs["completion_ids"].shape[1]]

    # The optimiser step

    def _prepare_inputs(self, inputs: Any) -> Inputs:
        prepared = super()._prepare_inputs(inputs)
        if self._recording is not None and self.model.training:
            self._recording.note_epoch((self._step - self._generated_at) // self.args.steps_per_generation + 1)
        return prepared

    def _update(self, model: nn.Module, batches: list[Inputs]) -> Tensor:
        if owes_anchor := self._defers_anchor:
            self._anchor_later_steps(batches)

        def backward(loss: Tensor) -> None:
            with self._before_last_backward(model):
                self._backward(loss)

        scale, losses = 1.0 if self.loss_is_scaled_for_ga else 1 / len(batches), []
        if (step := WholeStep(self, model, batches)).obstacle is None:
            results = step.run(backward, last_backward=self._backward)
            for index, (batch, aux_loss) in enumerate(results, 1):
                losses.append(scale * self._loss_and_logs(batch, aux_loss, ends_step=index == len(batches)))
            scored = [batch for batch, _ in results]
        else:
            self._tell(step.obstacle)
            scored = []
            for index, inputs in enumerate(batches, 1):
                with nullcontext() if index == len(batches) else self._before_last_backward(model):
                    batch, aux_loss = self._scored(model, inputs)
                    losses.append(scale * self._loss_and_logs(batch, aux_loss, ends_step=index == len(batches)))
                    self._backward(losses[-1])
                scored.append(MicroBatch(batch.inputs, batch.logprobs.detach()))
        for inputs, batch in zip(batches, scored, strict=True) if owes_anchor else ():
            inputs.setdefault(OLD, batch.logprobs.where(batch.was_run, torch.nan))
        return torch.stack(losses).sum().detach()

    # One micro-batch

    def _compute_loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        if overrides(self, "_compute_loss", only_later_bases=True):  # such as TRL's GMPOTrainer
            return super()._compute_loss(model, inputs)
        self._awaiting_drift = None
        return self._loss_and_logs(*self._scored(model, inputs), ends_step=self.accelerator.sync_gradients)

    def _scored(self, model: nn.Module, inputs: Inputs) -> tuple[MicroBatch, Tensor | None]:
        batch, aux_loss = scoring.score(self, model, inputs, self._needs_gradient(MicroBatch.unscored(inputs)))
        return batch._replace(inputs=inputs | self._shares(batch)), aux_loss

    def _loss_and_logs(self, batch: MicroBatch, aux_loss: Tensor | None, ends_step: bool) -> Tensor:
        """What TRL's `compute_loss` returns and logs, from a micro-batch that has its scores and its shares."""
        loss, metrics = self._loss_of_micro_batch(batch, ends_step)
        if aux_loss is not None:
            n_parts = self._n_micro_batches if self.loss_is_scaled_for_ga else 1
            loss = loss + aux_loss * (self.router_aux_loss_coef / n_parts)
            metrics.per_rank("aux_loss", aux_loss)
        self._log_metrics(metrics)
        self._track_drift(batch)
        return loss

    def _score_for_drift(self, inputs: Inputs) -> None:
        self._track_drift(scoring.score(self, self.model, inputs)[0])

    # What each trainer adds

    @property
    def _wants_anchor(self) -> bool:
        """Whether TRL scores the policy after it has generated."""
        raise NotImplementedError

    @property
    def _reads_anchor_early(self) -> bool:
        """Whether anything but the loss's ratio needs those scores."""
        raise NotImplementedError

    def _objective_inputs(self) -> list[str]:
        """The tensors of a micro-batch that the loss reads, besides the usual ones."""
        return []

    def _needs_gradient(self, batch: MicroBatch) -> Tensor | None:
        raise NotImplementedError

    def _shares(self, batch: MicroBatch) -> Inputs:
        """More tensors for a micro-batch, with which each of its rollouts has a loss of its own."""
        raise NotImplementedError

    def _loss_of_rollouts(self, batch: MicroBatch) -> Tensor:
        """The sum of those losses, for rollouts of any micro-batches."""
        raise NotImplementedError

    def _loss_of_micro_batch(self, batch: MicroBatch, ends_step: bool) -> tuple[Tensor, Metrics]:
        raise NotImplementedError

    def _track_drift(self, batch: MicroBatch) -> None:
        raise NotImplementedError
