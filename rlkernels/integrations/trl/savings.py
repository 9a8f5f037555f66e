"""The two savings that the trainers make themselves, beyond those of scoring a model.

TRL scatters the rollouts of a prompt, and `Regrouping` puts them in one micro-batch, where they share it.
`one_pass_options` hands the loss to the head, which then needs three matrix products instead of four.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from rlkernels.integrations.trl import loss
from rlkernels.integrations.trl.base import Inputs, overrides
from rlkernels.integrations.trl.config import setting
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import SCORING_METHOD, MicroBatch, slot, with_width
from rlkernels.objectives import GSPO, PPO, Reinforce, Token, custom_objective
from rlkernels.ops.head.loss import LossOptions

_PER_ROLLOUT = ("prompt_ids", "prompt_mask")
_PER_TOKEN = (
    *("completion_ids", "completion_mask", "tool_mask", "sampling_mask", "advantages"),
    *("old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"),
)


class Regrouping(TrainerCallback):
    """Hands out the micro-batches of a window: those of one optimiser step within one pass over a generation.

    Rollouts move only within a window, so a step trains on the rows that TRL chose, and logs the same metrics.
    """

    def __init__(self, own_keys: Iterable[str], width_multiple: int | None) -> None:
        self._width_multiple = width_multiple or 1
        self._keys = {*_PER_ROLLOUT, *_PER_TOKEN, "num_items_in_batch", *own_keys}
        self._taken_in_step = 0
        self._waiting: list[Inputs] = []
        self._originals: list[Inputs] = []
        self._order = torch.empty(0)
        self._scores: list[list[Tensor]] = []
        self._current: Inputs | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._taken_in_step, self._waiting, self._current = 0, [], None

    def take(self, trainer: Any, inputs: Inputs) -> Inputs:
        """What to train on in the place of `inputs`. A router's loss, and perhaps a subclass's, needs TRL's order."""
        if not (trainer.model.training and setting(trainer.args, "savings")) or trainer.aux_loss_enabled:
            return inputs
        if overrides(trainer, "_prepare_inputs", "compute_loss", "_compute_loss"):
            return inputs
        rest_of_pass = trainer._buffered_inputs[slot(trainer) :]
        accumulation = getattr(trainer, "current_gradient_accumulation_steps", 1)
        if self._current is not None and rest_of_pass[0] is self._originals[len(self._scores)]:
            return self._current  # asked again before its loss, as by a subclass that looks at its inputs first
        if not self._waiting:
            self._originals, self._scores = rest_of_pass[: accumulation - self._taken_in_step % accumulation], []
            self._waiting = self._regrouped()
        self._taken_in_step += 1
        self._current = self._waiting.pop(0)
        return self._current

    def has_made(self, inputs: Inputs) -> bool:
        return inputs is self._current

    def restore(self, scored: MicroBatch) -> list[MicroBatch]:
        """Takes what it made, with its scores. After a window's last, it gives TRL's micro-batches with theirs.

        TRL's metrics are means of each micro-batch's means, so they depend on how the rows were cut.
        """
        self._current = None
        self._scores.append([each.detach() for each in scored[1:] if each is not None])
        if self._waiting:
            return []
        home = self._order.argsort()
        columns = [_joined(column)[home].split(len(scored.logprobs)) for column in zip(*self._scores, strict=True)]
        return [
            MicroBatch(inputs, *(with_width(each, inputs["completion_ids"].shape[1]) for each in scores))
            for inputs, *scores in zip(self._originals, *columns, strict=True)
        ]

    def _regrouped(self) -> list[Inputs]:
        first, size = self._originals[0], len(self._originals[0]["prompt_ids"])
        self._order = torch.arange(size * len(self._originals))
        # Images, and what a subclass has added, may not be one row a rollout.
        if len(self._originals) == 1 or not first.keys() <= self._keys:
            return list(self._originals)
        rows = {key: _joined([batch[key] for batch in self._originals]) for key in first if first[key].dim()}
        self._order = _heaviest_first(_by_prompt(rows["prompt_ids"], rows["completion_ids"], size), rows, size)
        return [first | self._trimmed({key: rows[key][part] for key in rows}) for part in self._order.split(size)]

    def _trimmed(self, batch: Inputs) -> Inputs:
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


def _heaviest_first(order: Tensor, rows: Inputs, size: int) -> Tensor:
    """Only the first micro-batch runs before the gradients take up memory, so it gets the most tokens with a graph."""
    has_advantage = (rows["advantages"] != 0).view(len(order), -1).any(1)
    tokens = ((rows["prompt_mask"].sum(1) + rows["completion_mask"].sum(1)) * has_advantage).cpu()
    batches = order.view(-1, size)
    return batches[tokens[batches].sum(1).argsort(descending=True, stable=True)].flatten()


def _joined(parts: Any) -> Tensor:
    """TRL cuts each micro-batch to its own longest completion."""
    width = max(part.shape[1] for part in parts) if parts[0].dim() > 1 else 0
    return torch.cat([with_width(part, width) for part in parts])


def one_pass_options(trainer: Any, inputs: Inputs) -> LossOptions | None:
    """Options that have the gradient of `loss.compute` and need no score beforehand, if every rank has such."""
    if not (setting(trainer.args, "savings") and torch.is_grad_enabled()) or overrides(trainer, SCORING_METHOD):
        return None
    options, accelerator = _without_scores(trainer, MicroBatch.unscored(inputs)), trainer.accelerator
    if accelerator.num_processes == 1:
        return options
    # A sharded model needs all ranks to make the same calls.
    has_options = torch.tensor([int(options is not None)], device=accelerator.device)
    return options if accelerator.gather(has_options).all() else None


def _without_scores(trainer: Any, batch: MicroBatch) -> LossOptions | None:
    scale, entropy_coef = loss.normalization(trainer, batch.inputs), loss.entropy_coef(trainer)
    if (
        trainer.top_entropy_quantile < 1
        or trainer.off_policy_mask_threshold is not None
        or trainer.aux_loss_enabled
        or "sampling_mask" in batch.inputs
        or entropy_coef < 0
        or (entropy_coef > 0 and scale.reduction == "seq-mean-token-mean")
        or ("tool_mask" in batch.inputs and not torch.equal(batch.scored_mask, batch.mask))
    ):
        return None
    options = loss.options(trainer, batch, Metrics())
    if "top_ids" in batch.inputs and options.top_ids is None:  # the drift statistics need their scores
        return None
    if entropy_coef > 0:
        # The head divides the entropies' sum as it does the loss's; TRL divides it by the micro-batch's tokens.
        share = 1.0 if scale.normalizer is None else float(scale.normalizer / batch.mask.count_nonzero().clamp(min=1))
        options = options._replace(entropy_coef=entropy_coef * share * scale.micro_batches / scale.accumulation)
    is_on_policy = not (loss.anchors_on_sampler(trainer) or batch.has_old_logprobs)
    return _on_policy(trainer, batch, options) if is_on_policy else _off_policy(trainer, batch, options)


def _on_policy(trainer: Any, batch: MicroBatch, options: LossOptions) -> LossOptions | None:
    """At a ratio of exactly 1, each of TRL's losses has REINFORCE's gradient, unless a cap of 1 or less holds it."""
    cap = trainer.epsilon_high if trainer.loss_type == "cispo" else trainer.args.delta
    is_per_token = trainer.importance_sampling_level == "token"
    if trainer.objective is not None or (cap is not None and cap <= 1):
        return None
    if not is_per_token and batch.advantages.shape[1] > 1:
        return None
    if not loss.corrects_sampler(trainer):
        return options._replace(objective=Reinforce(), old_logprobs=None, weights=None)
    level, action, low, high = loss.correction_settings(trainer)
    # The penalty would take its ratio against the sampler, and a sequence's ratio would even its tokens' weights out.
    if trainer.beta != 0 or trainer.loss_type == "vespo" or (level == "token" and not is_per_token):
        return None
    sampler = batch.inputs["sampling_per_token_logps"]
    is_known = ~sampler.isnan()
    objective, inputs = _CorrectedReinforce(level, action, low, high), {"is_known": is_known.float()}
    return options._replace(objective=objective, old_logprobs=sampler.where(is_known, 0), weights=None, inputs=inputs)


@custom_objective
def _CorrectedReinforce(token: Token, level: str, action: str, low: float | None, high: float | None) -> Tensor:
    """Anchored on the sampler, where TRL's old log-probs are the current ones."""
    gap = torch.where(token.inputs["is_known"] != 0, token.logprob.detach() - token.old_logprob, 0.0)
    ratio = (gap if level == "token" else token.sequence_sum(gap)).exp()
    return -token.advantage * loss.bounded_ratio(ratio, action, low, high) * token.logprob


def _off_policy(trainer: Any, batch: MicroBatch, options: LossOptions) -> LossOptions | None:
    lacks_anchor = not batch.has_old_logprobs and bool(batch.anchor[batch.mask != 0].isnan().any())
    if trainer.loss_type == "vespo" or lacks_anchor:
        return None
    if trainer.importance_sampling_level == "token":
        return options
    # GSPO spreads a sequence's gradient evenly over its tokens, and would lend its ratio to the penalty.
    is_uniform = all(each is None or each.shape[1] == 1 for each in (options.advantages, options.weights))
    if not (isinstance(ppo := options.objective, PPO) and is_uniform and trainer.beta == 0):
        return None
    return options._replace(objective=GSPO(ppo.epsilon, ppo.epsilon_high, ratio_cap=ppo.ratio_cap))
