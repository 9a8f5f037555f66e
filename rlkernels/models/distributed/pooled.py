"""`group=` of the functions on a whole model: each rank runs what a pool deals it, and gets its own results back.

A pool does not move images or other further inputs. If any rank has some, all keep their own rollouts.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.models.dispatch import RunOptions
from rlkernels.models.distributed.exchange import gather_checked
from rlkernels.models.distributed.pool import Pool
from rlkernels.models.loss import BatchLoss, Share, Step
from rlkernels.models.readout import ScoreOptions
from rlkernels.models.run import Work
from rlkernels.models.scoring import checked_batch, scores_of
from rlkernels.models.step import Backward
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head.loss import LossOptions
from rlkernels.ops.tokens.global_normalizer import global_normalizer
from rlkernels.ops.tokens.merge_loss_stats import merge_loss_stats
from rlkernels.results import TokenScores

# Ranks may have different numbers of candidates a token.
_FILL = {"extra_ids": IGNORED_ID, "support_ids": IGNORED_ID, "top_ids": IGNORED_ID, "top_logprobs": 0.0}
_EACH_RANKS_OWN = ("scratch_bytes", "backend")


@torch.compiler.disable
def scores_in_group(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: Mapping[str, Any],
    scoring: ScoreOptions,
    run: RunOptions,
    group: collectives.Group,
) -> TokenScores:
    def check() -> tuple[Any, dict[str, object], bool]:
        batch = checked_batch(model, input_ids, attention_mask, mask, None, model_inputs, scoring)
        return batch, _settings(scoring, run), bool(batch.further.kind)

    batch, have_inputs = gather_checked(check, group)
    with torch.no_grad():
        if any(have_inputs):
            return scores_of(model, input_ids, batch, scoring, run)[0]
        pool = Pool(model, input_ids, attention_mask, mask, group=group, max_tokens=run.max_tokens)
        (dealt,) = _taken(pool, scoring)
        batch = checked_batch(model, pool.input_ids, pool.attention_mask, pool.mask, None, {}, dealt)
        return _given_back(pool, scores_of(model, pool.input_ids, batch, dealt, run)[0], scoring.extra_ids)


@torch.compiler.disable
def step_in_group(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor,
    model_inputs: Mapping[str, Any],
    scoring: ScoreOptions,
    loss: LossOptions,
    router_loss_coef: float,
    run_options: Callable[[], RunOptions],
    backward: Backward,
    group: collectives.Group,
) -> Step:
    """The ranks' gradients will be averaged, so each divides by its share of what the whole batch divides by."""

    def check() -> tuple[tuple[BatchLoss, RunOptions], dict[str, object], tuple[bool, int]]:
        run = run_options()
        own = BatchLoss(model, input_ids, attention_mask, mask, model_inputs, scoring, loss, router_loss_coef)
        settings = _settings(scoring, loss, run) | {"router_loss_coef": float(router_loss_coef)}
        return (own, run), settings, (bool(own.batch.further.kind), int(np.count_nonzero(own.batch.lengths)))

    checked, by_rank = gather_checked(check, group)
    (own, run), (have_inputs, counts) = checked, zip(*by_rank, strict=True)
    loss, extra_ids = own.loss, scoring.extra_ids if loss.top_ids is None else loss.top_ids
    if loss.normalizer is None and loss.reduction != "none":
        loss = loss._replace(normalizer=global_normalizer(mask, reduction=loss.reduction, group=group))

    pool = None
    if not any(have_inputs):
        needs_gradient = torch.from_numpy(own.batch.needs_gradient).to(input_ids.device)
        options: dict[str, Any] = {"group": group, "max_tokens": run.max_tokens, "score_all": run.score_all}
        pool = Pool(model, input_ids, attention_mask, mask, needs_gradient, **options)
        input_ids, attention_mask, mask = pool.input_ids, pool.attention_mask, pool.mask
        scoring, loss = _taken(pool, scoring, loss)
    share = Share(group.size(), sum(counts))
    dealt = BatchLoss(model, input_ids, attention_mask, mask, model_inputs, scoring, loss, router_loss_coef, share)
    value, stats, scores, work = dealt.backward(run, backward)

    if pool is not None:
        scores = _given_back(pool, scores, extra_ids)
        value = pool.give_back(value) if loss.reduction == "none" else value
    if loss.reduction != "none":
        value = _of_each_rank([float(value)], group).mean().to(value)
    work = Work._make(_of_each_rank(list(work), group).sum(0).long().tolist())
    return Step(value, merge_loss_stats(stats, group=group), scores, work)


def _settings(*records: Any) -> dict[str, object]:
    """The options that have one value for the whole batch. The pool compares the forms of the others."""
    named = {name: value for record in records for name, value in record._asdict().items()}
    return {name: _plain(value) for name, value in named.items() if name not in (*_EACH_RANKS_OWN, "inputs")}


def _plain(value: Any) -> object:
    """Equal values print the same, whatever their types and devices."""
    if isinstance(value, Tensor) and value.dim():
        return "a tensor"
    if dataclasses.is_dataclass(value):
        return type(value).__name__, [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return float(value) if isinstance(value, (Tensor, int, float, np.number)) and not isinstance(value, bool) else value


def _taken(pool: Pool, *records: Any) -> list[Any]:
    """Records of options, with their tensors for the dealt rollouts."""
    named: dict[str, Any] = {name: value for record in records for name, value in record._asdict().items()}
    inputs = named.pop("inputs", None) or {}
    named |= {f"inputs[{name!r}]": value for name, value in inputs.items()}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor) and value.dim()}
    named |= pool.take(tensors, _FILL)
    named["inputs"] = {name: named[f"inputs[{name!r}]"] for name in inputs} or None
    return [record._make(named[name] for name in record._fields) for record in records]


def _given_back(pool: Pool, scores: TokenScores, extra_ids: Tensor | None) -> TokenScores:
    logprobs, entropy, extra = pool.give_back(scores._asdict()).values()
    return TokenScores(logprobs, entropy, None if extra_ids is None else extra[..., : extra_ids.shape[-1]])


def _of_each_rank(numbers: list[float], group: collectives.Group) -> Tensor:
    message = torch.tensor(numbers, dtype=torch.float64, device=collectives.exchange_device(group, None))
    return collectives.all_gather(message, group).cpu()
