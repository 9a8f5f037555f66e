"""A mini-batch as one plan: the ranks pool their rollouts, and each runs whole subtrees within verl's token budget."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

from rlkernels.integrations.verl import _batches
from rlkernels.integrations.verl._batches import Scores, Sequences
from rlkernels.models.api import COST_OF_TWO_PASSES, Pool, Work, backward_of_batch, score_batch
from rlkernels.ops.tree.prefix_tree import prefix_tree
from rlkernels.results import TokenScores

Backward = Callable[[Tensor], object]
Accumulating = Callable[[], AbstractContextManager[Any]]  # around each backward but the last


class _Unpooled(NamedTuple):
    """Stands for a `Pool` where the rollouts have inputs that cannot travel, such as images."""

    input_ids: Tensor
    attention_mask: Tensor
    mask: Tensor
    needs_gradient: Tensor | None

    def take(self, values: Any) -> Any:
        return values

    def give_back(self, values: Any) -> Any:
        return values


class WholeStep:
    """Arguments and results are about this rank's own rollouts. Every rank of `group` must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        model_inputs: dict[str, Any],
        needs_gradient: Tensor | None,
        group: Any,
        device: torch.device,
        count: Callable[[Work], None],
    ) -> None:
        self._model, self._data, self._group, self._device, self._count = model, data, group, device, count
        self._micro_batches, rows = prepare_micro_batches(data, group)
        self._rows = rows or torch.arange(len(data)).view(len(self._micro_batches), -1).tolist()
        self._own = own = Sequences.of(data, device)
        self._model_inputs, budget = model_inputs, self._budget()
        batch = own.input_ids, own.real, own.scored, needs_gradient
        self._pool: Any = _Unpooled(*batch) if model_inputs else Pool(model, *batch, group=group, max_tokens=budget)
        temperature = self._pool.take(own.temperature) if isinstance(own.temperature, Tensor) else own.temperature
        self._options: dict[str, Any] = {"max_tokens": budget, "temperature": temperature, "entropy": own.entropy}

    def _budget(self) -> int:
        """verl's own, or else the tokens of the largest micro-batch that it would have run on any rank."""
        if _batches.is_dynamic(self._data):
            return self._data["max_token_len_per_gpu"]
        lengths = _batches.lengths(self._data).view(len(self._rows), -1).to(self._device, torch.int64)
        largest = lengths.sum(1).max() if _batches.removes_padding(self._data) else lengths.max() * lengths.shape[1]
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        return int(largest)

    def scores(self) -> Scores:
        pool = self._pool
        with torch.no_grad():
            scores, _, work = score_batch(
                self._model, pool.input_ids, pool.attention_mask, pool.mask, self._model_inputs, **self._options
            )
        self._count(work)
        return pool.give_back(_batches.by_name(scores))

    def backward_of_loss(
        self, loss_function: Callable[..., Any], backward: Backward, accumulating: Accumulating
    ) -> Scores:
        """Each call of the model is a micro-batch to verl's loss, which must therefore be a sum over the rollouts."""
        pool, data = self._pool, self._data
        inputs = pool.take(_batches.loss_inputs(data, self._own.input_ids))

        def loss_of(rows: Tensor, scores: Scores) -> Tensor:
            real, of_rows = pool.attention_mask[rows].bool(), {name: values[rows] for name, values in inputs.items()}
            micro_batch = _batches.micro_batch_of(pool.input_ids[rows], real, of_rows, data)
            output = _batches.model_output(scores, real)
            return loss_function(model_output=output, data=micro_batch, dp_group=self._group)[0]

        return pool.give_back(self._backward(loss_of, pool.needs_gradient, backward, accumulating, score_all=True))

    def backward_from(self, gradients: dict[str, Any], accumulating: Accumulating) -> None:
        """From the gradient of any loss with respect to the results of `scores`."""
        gradients = self._pool.take(gradients)

        def loss_of(rows: Tensor, scores: Scores) -> Tensor:
            return torch.stack([(scores[name] * gradient[rows]).sum() for name, gradient in gradients.items()]).sum()

        needed = torch.cat([*gradients.values()], 1).any(1)
        self._backward(loss_of, needed, Tensor.backward, accumulating, score_all=False)

    def evaluate(self, scores: Scores, report_of: Callable[[Any, Scores], Any], at_once: bool = False) -> Any:
        """verl's outputs. Its metrics are means over its micro-batches, so `report_of` gets those, unless `at_once`."""
        data, reports = self._data, []
        micro_batches, indices = ([data], [list(range(len(data)))]) if at_once else (self._micro_batches, self._rows)
        for micro_batch, rows in zip(micro_batches, indices, strict=True):
            output = _batches.model_output({name: each[rows] for name, each in scores.items()}, self._own.real[rows])
            reports.append(report_of(micro_batch.to(self._device), output))
        return postprocess_batch_func(reports, indices, data)

    def repays_two_passes(self) -> bool:
        """Whether the pool shares so much more than verl's micro-batches would, each by itself."""
        own, pool = self._own, self._pool
        apart = sum(len(prefix_tree(own.input_ids[rows], own.real[rows]).token_ids) for rows in self._rows)
        together = len(prefix_tree(pool.input_ids, pool.attention_mask).token_ids)
        saved = torch.tensor(apart - COST_OF_TWO_PASSES * together, device=self._device)
        dist.all_reduce(saved, group=self._group)
        return bool(saved > 0)

    def _backward(
        self,
        loss_of: Callable[[Tensor, Scores], Tensor],
        needs_gradient: Tensor,
        backward: Backward,
        accumulating: Accumulating,
        score_all: bool,
    ) -> Scores:
        def of_scores(rows: Tensor, scores: TokenScores, _router_losses: Tensor | None) -> Tensor:
            return loss_of(rows, _batches.by_name(scores))

        def accumulate(loss: Tensor) -> None:
            with accumulating():
                backward(loss)

        pool = self._pool
        scores, work = backward_of_batch(
            self._model,
            pool.input_ids,
            pool.attention_mask,
            pool.mask,
            self._model_inputs,
            of_scores,
            needs_gradient=needs_gradient,
            score_all=score_all,
            backward=accumulate,
            last_backward=backward,
            **self._options,
        )
        self._count(work)
        return _batches.by_name(scores)
