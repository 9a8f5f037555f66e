"""Puts the rollouts of one prompt in one micro-batch, where they share it. TRL scatters them.

Rollouts move only between micro-batches of one optimiser step, so that step trains on the rows that TRL chose, and logs
the same metrics. The trainers keep TRL's order where the gradient depends on it: under `bnpo`, `top_entropy_quantile`,
an entropy bonus, a router loss or a subclass's loss.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from rlkernels.integrations.trl.batch import Batch, with_width

MicroBatch = dict[str, Any]

_PER_ROLLOUT = ("prompt_ids", "prompt_mask")
_PER_TOKEN = (
    *("completion_ids", "completion_mask", "tool_mask", "sampling_mask", "advantages"),
    *("old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"),
)


class Regrouping(TrainerCallback):
    """Hands out the micro-batches of a window: those of one optimiser step within one pass over a generation."""

    def __init__(self, own_keys: Iterable[str], width_multiple: int | None) -> None:
        self._width_multiple = width_multiple or 1
        self._keys = {*_PER_ROLLOUT, *_PER_TOKEN, "num_items_in_batch", *own_keys}
        self._taken_in_step = 0
        self._waiting: list[MicroBatch] = []
        self._originals: list[MicroBatch] = []
        self._order = torch.empty(0)
        self._scores: list[list[Tensor]] = []
        self.current: MicroBatch | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._taken_in_step, self._waiting, self.current = 0, [], None

    def take(self, rest_of_pass: list[MicroBatch], accumulation: int) -> MicroBatch:
        """What to train on in place of `rest_of_pass[0]`, in a step of `accumulation` micro-batches."""
        if self.current is not None and rest_of_pass[0] is self._originals[len(self._scores)]:
            return self.current  # asked again before its loss, as by a subclass that looks at its inputs first
        if not self._waiting:
            self._originals, self._scores = rest_of_pass[: accumulation - self._taken_in_step % accumulation], []
            self._waiting = self._regrouped()
        self._taken_in_step += 1
        self.current = self._waiting.pop(0)
        return self.current

    def restore(self, scored: Batch) -> list[Batch]:
        """Takes `current` with its scores. After a window's last, it gives TRL's micro-batches with theirs.

        TRL's metrics are means of each micro-batch's means, so they depend on how the rows were cut.
        """
        self.current = None
        self._scores.append([each.detach() for each in scored[1:] if each is not None])
        if self._waiting:
            return []
        home = self._order.argsort()
        columns = [_joined(column)[home].split(len(scored.logprobs)) for column in zip(*self._scores, strict=True)]
        return [
            Batch(inputs, *(with_width(each, inputs["completion_ids"].shape[1]) for each in scores))
            for inputs, *scores in zip(self._originals, *columns, strict=True)
        ]

    def _regrouped(self) -> list[MicroBatch]:
        first, size = self._originals[0], len(self._originals[0]["prompt_ids"])
        self._order = torch.arange(size * len(self._originals))
        # Images, and what a subclass has added, may not be one row a rollout.
        if len(self._originals) == 1 or not first.keys() <= self._keys:
            return list(self._originals)
        rows = {key: _joined([batch[key] for batch in self._originals]) for key in first if first[key].dim()}
        self._order = _heaviest_first(_by_prompt(rows["prompt_ids"], rows["completion_ids"], size), rows, size)
        return [first | self._trimmed({key: rows[key][part] for key in rows}) for part in self._order.split(size)]

    def _trimmed(self, batch: MicroBatch) -> MicroBatch:
        """For a model that has to stay padded."""
        used = batch["completion_mask"].any(0).nonzero()
        width = int(used[-1]) + 1 if len(used) else 1
        width += -width % self._width_multiple
        return {key: rows[:, :width] if key in _PER_TOKEN and rows.dim() > 1 else rows for key, rows in batch.items()}


def _by_prompt(prompt_ids: Tensor, completion_ids: Tensor, size: int) -> Tensor:
    """An order of the rows that splits few groups when it is cut every `size`."""
    prompts = prompt_ids.unique(dim=0, return_inverse=True)[1].tolist()
    groups = defaultdict(list)
    # In the order of their tokens, so that a group which must be split keeps common turns together.
    for row in completion_ids.unique(dim=0, return_inverse=True)[1].argsort(stable=True).tolist():
        groups[prompts[row]].append(row)
    batches: list[list[int]] = [[] for _ in range(len(prompts) // size)]
    for group in sorted(groups.values(), key=len, reverse=True):
        while group:
            fitting = [batch for batch in batches if len(batch) + len(group) <= size]
            batch = max(fitting, key=len) if fitting else min(batches, key=len)
            room = size - len(batch)
            batch += group[:room]
            group = group[room:]
    return torch.tensor(batches).flatten()


def _heaviest_first(order: Tensor, rows: MicroBatch, size: int) -> Tensor:
    """Only the first micro-batch runs before the gradients take up memory, so it gets the most tokens with a graph."""
    has_advantage = (rows["advantages"] != 0).view(len(order), -1).any(1)
    tokens = ((rows["prompt_mask"].sum(1) + rows["completion_mask"].sum(1)) * has_advantage).cpu()
    batches = order.view(-1, size)
    return batches[tokens[batches].sum(1).argsort(descending=True, stable=True)].flatten()


def _joined(parts: Any) -> Tensor:
    """TRL cuts each micro-batch to its own longest completion."""
    width = max(part.shape[1] for part in parts) if parts[0].dim() > 1 else 0
    return torch.cat([with_width(part, width) for part in parts])
