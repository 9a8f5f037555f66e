"""`DistillationTrainer` and `DistillationConfig`."""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlkernels.integrations.trl import micro_batch, scoring
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.config import SavingSettings, check_savings
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import MicroBatch, after_prompt, model_inputs
from rlkernels.integrations.trl.scoring import Request
from rlkernels.integrations.trl.waiting import WaitingTrainer
from rlkernels.models.api import divergence_of_batch
from rlkernels.ops.head.linear_divergence import DivergenceOptions, ScoredDivergence

_PARTS_OF_STOCK_LOSS = ("_compute_loss", "_get_last_hidden_state")
_METRIC_OF_BETA = {0: "kl", 1: "reverse_kl"}


@dataclass
class DistillationConfig(SavingSettings, trl.DistillationConfig):
    """`trl.DistillationConfig`, with the settings of the savings.

    Args:
        savings, token_budget: as in `GRPOConfig`.
    """

    _trainer_name = "DistillationTrainer"

    # There are no rewards or old log-probs to record, and every rollout gives a gradient.
    record_dir: str | None = field(default=None, init=False)
    score_all: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_savings(self)


class DistillationTrainer(WaitingTrainer, trl.DistillationTrainer):
    """`trl.DistillationTrainer` that runs each distinct token of a step once in the student, and once in its teacher.

    It takes TRL's arguments, and also an adapter on the student's head. `work/` counts the calls of both models. A
    subclass that replaces `_compute_loss` or `_get_last_hidden_state` gets TRL's own loss around it, with no saving.
    """

    _stock_class = trl.DistillationTrainer
    _loss_methods = ("compute_loss", *_PARTS_OF_STOCK_LOSS)

    @functools.wraps(trl.DistillationTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, teacher_model: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        check_savings(args)
        if teacher_model is None and not overrides(self, *self._loss_methods):
            raise ValueError("teacher_model must be given, unless a subclass computes the loss")
        super().__init__(model, teacher_model, args, *more, **keywords)
        if overrides(self, *_PARTS_OF_STOCK_LOSS) and hasattr(self.model.get_output_embeddings(), "base_layer"):
            raise ValueError(
                f"{type(self).__name__} builds on TRL's own loss, which would ignore the adapter on lm_head"
            )

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if overrides(self, *_PARTS_OF_STOCK_LOSS):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        budget = None if torch.is_grad_enabled() else getattr(self.args, "token_budget", None)
        shares = [self._share(inputs, num_items_in_batch)]
        parts = [self._divergence(model, name, [inputs], shares, max_tokens=budget) for name in self.teacher_models]
        self._log_micro_batches([inputs], parts)
        loss = torch.stack([part.value for part in parts]).sum()
        return (loss, None) if return_outputs else loss

    def _update(self, model: nn.Module, batches: list[Inputs]) -> Tensor:
        """One plan for each teacher's rollouts, which the ranks deal out again unless any has images."""
        largest = max(inputs["prompt_ids"].numel() + inputs["completion_ids"].numel() for inputs in batches)
        own = largest, not any(map(model_inputs, batches)), scoring.can_be_joined(model, batches)
        sizes, are_text, can_be_joined = zip(*gather_object([own]), strict=True)
        plans = [batches] if all(can_be_joined) else [[each] for each in batches]
        peers = self._peers() if all(are_text) else None
        how = {"max_tokens": getattr(self.args, "token_budget", None) or max(sizes), "last_backward": self._backward}
        scale = 1.0 if self.loss_is_scaled_for_ga else 1 / len(batches)

        def before_last(loss: Tensor) -> None:
            with self._before_last_backward(model):
                self._backward(loss)

        losses = []
        for plan in plans:
            shares, parts = [scale * self._share(inputs) for inputs in plan], []
            for index, name in enumerate(self.teacher_models, 1):
                is_last = plan is plans[-1] and index == len(self.teacher_models)
                with nullcontext() if is_last else self._before_last_backward(model):
                    backward = before_last if is_last else self._backward
                    parts.append(self._divergence(model, name, plan, shares, peers, backward=backward, **how))
            self._log_micro_batches(plan, parts)
            losses += [part.value for part in parts]
        return torch.stack(losses).sum()

    def _share(self, inputs: Inputs, n_items: Any = None) -> Tensor:
        """What a token of each rollout counts for in TRL's loss."""
        if self.model.training and inputs.get("num_items_in_batch") is not None:
            n_items = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        mask = MicroBatch.unscored(inputs).mask
        return torch.ones(len(mask), device=mask.device) / (mask.sum().clamp(min=1) if n_items is None else n_items)

    def _taught_by(self, name: str | None, inputs: Inputs) -> Tensor:
        """The tokens of a micro-batch that this teacher scores."""
        mask = MicroBatch.unscored(inputs).mask != 0
        if not self._multi_teacher:
            return mask
        return mask & mask.new_tensor([each == name for each in inputs["teacher_id"]])[:, None]

    def _divergence(
        self,
        model: nn.Module,
        name: str | None,
        batches: list[Inputs],
        shares: list[Tensor],
        peers: Any = None,
        **how: Any,
    ) -> ScoredDivergence:
        """From one teacher, at the completions of the joined micro-batches. Every rank must ask each teacher."""
        marked = [inputs | {"taught": self._taught_by(name, inputs)} for inputs in batches]
        whole = micro_batch.joined(marked, ["taught", *model_inputs(batches[0])])
        own = Request(*micro_batch.sequences(whole), after_prompt(whole, whole["taught"]), model_inputs(whole))
        weights, pool = torch.cat(shares), scoring.pool_of(self, model, own, peers, max_tokens=how["max_tokens"])
        metric = _METRIC_OF_BETA.get(self.beta, "jsd")
        options = DivergenceOptions(
            metric,
            beta=self.beta if metric == "jsd" else None,
            temperature=self.temperature,
            reduction="token-sum",
            weights=weights if pool is None else pool.take(weights),
            entropy=True,
        )
        teacher, (ids, attention_mask, mask, images, *_) = self.teacher_models[name].eval(), own.dealt(pool)
        with self.accelerator.autocast():
            (loss, per_token, entropy), work = divergence_of_batch(
                model, teacher, ids, attention_mask, mask, images, options, savings=self._has_savings, **how
            )
        self._add_work(work)
        assert entropy is not None
        if pool is not None:
            per_token, entropy = pool.give_back(per_token), pool.give_back(entropy)
            loss = per_token.sum(1) @ weights
        start = whole["prompt_ids"].shape[1]
        return ScoredDivergence(loss, per_token[:, start:], entropy[:, start:])

    def _log_micro_batches(self, batches: list[Inputs], by_teacher: list[ScoredDivergence]) -> None:
        """TRL logs the mean of its micro-batches' means."""
        end = 0
        for inputs in batches:
            rows = slice(end, end := end + len(inputs["completion_ids"]))
            metrics, counts = Metrics(), [self._taught_by(name, inputs).sum() for name in self.teacher_models]
            entropies = [part.entropy[rows].sum() for part in by_teacher if part.entropy is not None]
            metrics.fraction("entropy", torch.stack(entropies).sum(), total := torch.stack(counts).sum())
            names = list(self.teacher_models) if self._multi_teacher else []
            for name, part, count in zip(names, by_teacher, counts, strict=False):
                metrics.fraction(f"teacher/{name}/jsd", part.per_token[rows].sum(), count)
                metrics.fraction(f"teacher/{name}/token_frac", count, total)
            pooled = metrics.pooled(self.accelerator)
            pooled |= {f"teacher/{name}/jsd": math.nan for name in names if not pooled[f"teacher/{name}/token_frac"]}
            for key, value in pooled.items():
                self._metrics[self._mode][key].append(value)

    def _score_for_drift(self, inputs: Inputs) -> None:
        """Each generation serves one update, so nothing drifts."""

    def _pool_statistics(self, mode: str) -> None:
        if mode in self._work:
            self._pool_work(mode)
