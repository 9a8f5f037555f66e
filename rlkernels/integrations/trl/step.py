"""The micro-batches of an optimiser step, on all ranks, as one plan.

TRL's loss is a sum over the rollouts once each knows its `shares` of its micro-batch. So a rollout may run in any call,
on any rank. Its scores then go back to TRL's own micro-batch, whose metrics are means that depend on how rows were cut.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlkernels.integrations.trl import micro_batch, scoring
from rlkernels.integrations.trl.base import Inputs
from rlkernels.integrations.trl.micro_batch import OLD, MicroBatch, after_prompt, joined
from rlkernels.integrations.trl.scoring import Request
from rlkernels.models.api import COST_OF_TWO_PASSES, backward_of_batch, balancing_loss, reason_against_sharing
from rlkernels.ops.tree.prefix_tree import prefix_tree
from rlkernels.results import TokenScores

Backward = Callable[[Tensor], None]

_SCORED_WITH = ("tool_mask", "sampling_mask", "top_ids")
_READ_BY_LOSSES = (
    "advantages",
    "sampling_per_token_logps",
    "ref_per_token_logps",
    "old_logps",
    "top_ids",
    "top_logprobs",
)


class _Holdings(NamedTuple):
    """What the other ranks need to know of one rank's micro-batches."""

    kinds: list[dict[str, int]]  # of each, the dimensions of the tensors that we read
    largest: int  # in tokens, with the padding
    n_candidates: int  # of the sampler, if all were padded to the longest
    is_text: bool
    is_divisible: bool


class WholeStep:
    """Every rank must build one, and make the same calls.

    Attributes:
        obstacle: why the micro-batches must run one by one, or None. It is the same on every rank.
    """

    def __init__(self, trainer: Any, model: nn.Module, batches: Sequence[Inputs]) -> None:
        self._trainer, self._model, self._batches = trainer, model, batches
        self._sizes = [len(inputs["completion_ids"]) for inputs in batches]
        self._score_all = getattr(trainer.args, "score_all", True)
        # A quantile, and the routers' loss of several rollouts, need a whole micro-batch's scores before any backward.
        self._has_quantile = getattr(trainer, "top_entropy_quantile", 1) < 1
        self._needs_preview = self._has_quantile or (trainer.aux_loss_enabled and max(self._sizes) > 1)

        names = dict.fromkeys((*_SCORED_WITH, *_READ_BY_LOSSES, *trainer._objective_inputs()))
        kinds = [{name: inputs[name].dim() for name in names if name in inputs and name != OLD} for inputs in batches]
        largest = max(inputs["prompt_ids"].numel() + inputs["completion_ids"].numel() for inputs in batches)
        self._names, self._further = list(kinds[0]), list(micro_batch.model_inputs(batches[0]))
        most = max((inputs["sampling_mask"].shape[2] for inputs in batches if "sampling_mask" in inputs), default=0)
        own = _Holdings(
            kinds,
            largest,
            largest * len(batches) * most,
            is_text=not self._further,
            is_divisible=scoring.can_be_joined(model, batches),
        )
        by_rank = gather_object([own])
        self._budget = getattr(trainer.args, "token_budget", None) or max(each.largest for each in by_rank)
        self._group = trainer._peers() if all(each.is_text for each in by_rank) else None
        self.obstacle = self._obstacle(by_rank)

    def _obstacle(self, by_rank: list[_Holdings]) -> str | None:
        if not all(each.is_divisible for each in by_rank):
            return "we cannot tell which of their images belong to each rollout"
        if any(kind != by_rank[0].kinds[0] for each in by_rank for kind in each.kinds):
            return "they do not all hold the same kinds of tensors"
        if max(each.n_candidates for each in by_rank) > scoring.MOST_CANDIDATES:
            return "the sampler's candidates of a whole step would take gigabytes; a lower top_k makes them fewer"
        if self._needs_preview and not self._repays_preview():
            cause = "top_entropy_quantile" if self._has_quantile else "the routers' loss"
            return f"{cause} would need a forward pass ahead of the update, and they share too little to repay it"
        return None

    def _repays_preview(self) -> bool:
        def n_distinct(inputs: Inputs) -> int:
            return len(prefix_tree(*micro_batch.sequences(inputs)).token_ids)

        with self._trainer.accelerator.autocast():
            can_share = reason_against_sharing(self._model, self._trainer.accelerator.device) is None
        saved = sum(map(n_distinct, self._batches)) - COST_OF_TWO_PASSES * n_distinct(joined(self._batches, ()))
        return sum(gather_object([saved if can_share else -torch.inf])) > 0

    def run(self, backward: Backward, last_backward: Backward) -> list[tuple[MicroBatch, Tensor | None]]:
        """Adds the gradient. Returns each micro-batch with its scores and its shares, and its routers' loss."""
        trainer = self._trainer
        whole = joined(self._batches, [*self._further, *(name for name in self._names if name in _SCORED_WITH)])
        request, start = Request.of(whole), whole["prompt_ids"].shape[1]
        del whole
        unscored = [MicroBatch.unscored(inputs) for inputs in self._batches]
        needs_gradient = self._needs_gradient(unscored)
        how = {"max_tokens": self._budget, "score_all": self._score_all}
        pool = scoring.pool_of(trainer, self._model, request, self._group, needs_gradient=needs_gradient, **how)
        request, experts = request.dealt(pool), _Experts(trainer, self._sizes)
        rollout_ids = experts.own_ids if pool is None else pool.take(experts.own_ids)

        known = unscored
        if self._needs_preview:
            with torch.no_grad():
                wanted = {"max_tokens": self._budget, "expert_use": trainer.aux_loss_enabled}
                scores, expert_use = request.scores(trainer, self._model, self._has_quantile, **wanted)
            known = self._cut(self._batches, scoring.given_back(pool, scores), start)
            experts.note(rollout_ids, expert_use)
            experts.share()
        shares = [trainer._shares(batch) for batch in known]
        batches = [inputs | found for inputs, found in zip(self._batches, shares, strict=True)]
        columns = self._loss_columns(batches, list(shares[0]))
        columns = columns if pool is None else pool.take(columns)
        scale = 1.0 if trainer.loss_is_scaled_for_ga else 1 / trainer._n_micro_batches

        def loss_of(rows: Tensor, scores: TokenScores, expert_use: Tensor | None) -> Tensor:
            inputs = {name: values[rows] for name, values in columns.items()}
            batch = MicroBatch(inputs | {"completion_ids": request.input_ids[rows]}, *request.normalised(scores, rows))
            return scale * trainer._loss_of_rollouts(batch) + experts.loss(rollout_ids[rows], expert_use)

        with trainer.accelerator.autocast():
            scores, work = backward_of_batch(
                self._model,
                request.input_ids,
                request.attention_mask,
                request.mask,
                request.model_inputs,
                loss_of,
                backward=backward,
                last_backward=last_backward,
                expert_use=trainer.aux_loss_enabled,
                needs_gradient=needs_gradient if pool is None else pool.needs_gradient,
                **request.options(trainer, entropy=True),
                **how,
            )
        trainer._add_work(work)
        if not self._score_all and needs_gradient is not None:
            was_run = needs_gradient.split(self._sizes)
            batches = [inputs | {"was_run": flags} for inputs, flags in zip(batches, was_run, strict=True)]
        scored = self._cut(batches, scoring.given_back(pool, request.normalised(scores)), start)
        return list(zip(scored, experts.of_micro_batches(), strict=True))

    def _needs_gradient(self, unscored: list[MicroBatch]) -> Tensor | None:
        flags = [self._trainer._needs_gradient(batch) for batch in unscored]
        return None if self._trainer.aux_loss_enabled or flags[0] is None else torch.cat(flags)

    def _loss_columns(self, batches: list[Inputs], shares: list[str]) -> Inputs:
        """What the loss reads, in the layout of whole sequences, where the completion's mask is 0 on the prompt."""
        # A step may train on the end of one generation, and on a new one that has no old log-probs yet.
        with_old = [{OLD: MicroBatch.unscored(inputs).logprobs} | inputs for inputs in batches]
        whole = joined(with_old, [name for name in (*self._names, *shares, OLD) if name != "sampling_mask"])
        tokens = ("prompt_ids", "prompt_mask", "completion_ids")
        return {name: after_prompt(whole, values) for name, values in whole.items() if name not in tokens}

    def _cut(self, batches: Sequence[Inputs], scores: TokenScores, start: int) -> list[MicroBatch]:
        parts = ([None] * len(batches) if each is None else each.split(self._sizes) for each in scores)
        return [
            micro_batch.with_scores(inputs, TokenScores(*part), start)
            for inputs, *part in zip(batches, *parts, strict=True)
        ]


class _Experts:
    """TRL's load-balancing loss, which is over the tokens of a micro-batch, as a sum over its rollouts.

    A rollout's part needs the experts that the others chose. Those may run on other ranks, so each rank keeps a table
    of how every rollout of the step uses the experts.
    """

    def __init__(self, trainer: Any, sizes: list[int]) -> None:
        self._trainer, self._size, accelerator = trainer, sizes[0], trainer.accelerator
        self._all_ids = torch.arange(sum(sizes) * accelerator.num_processes, device=accelerator.device)
        self.own_ids = self._all_ids.chunk(accelerator.num_processes)[accelerator.process_index]
        self._noted: Tensor | None = None
        self._totals: Tensor | None = None  # of each micro-batch

    def note(self, ids: Tensor, expert_use: Tensor | None) -> None:
        if expert_use is not None:
            if self._noted is None:
                self._noted = expert_use.new_zeros((len(self._all_ids), *expert_use.shape[1:]))
            self._noted[ids] = expert_use.detach()

    def share(self) -> None:
        """A collective, after each rollout has been noted by the rank that ran it."""
        if self._trainer.aux_loss_enabled:
            tables = [
                each for each in gather_object([None if self._noted is None else self._noted.cpu()]) if each is not None
            ]
            self._totals = torch.stack(tables).sum(0).unflatten(0, (-1, self._size)).sum(1).to(self._all_ids.device)

    def loss(self, ids: Tensor, expert_use: Tensor | None) -> Tensor | float:
        if expert_use is None:
            return 0.0
        self.note(ids, expert_use)
        totals = expert_use.detach() if self._totals is None else self._totals[ids // self._size]
        weight = self._trainer.router_aux_loss_coef / self._trainer._n_micro_batches
        return weight * balancing_loss(expert_use, totals).sum()

    def of_micro_batches(self) -> list[Tensor | None]:
        """This rank's. It is a collective."""
        if self._totals is None:
            self.share()
        own = self.own_ids[:: self._size] // self._size
        return [None] * len(own) if self._totals is None else list(balancing_loss(self._totals[own]))
