"""Brings the sampler's most likely tokens to top-K DPPO, from a `rollout_func` or from vLLM."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkernels.integrations.trl.batch import Batch
from rlkernels.ops.head.topk_divergence import topk_divergence

KEYS = ("top_ids", "top_logprobs")
_EMPTY = -100
IMPOSSIBLE = -9999.0  # what a vLLM server sends for −inf


class _Logprob(float):
    """A sampled token's log-prob, which takes its rivals along while TRL cuts and joins the turns of a rollout."""

    top_ids: list[int]
    top_logprobs: list[float | None]


def ask_vllm(engine: Any, k: int) -> None:
    """TRL reads the first of each token's log-probs as the sampled one's, and drops the others."""
    generate = engine.generate

    def with_rivals(*args: Any, **keywords: Any) -> tuple[Any, ...]:
        prompt_ids, completion_ids, logprobs, ids, candidates = generate(*args, **keywords)
        sampled = [
            [[_sampled(*token)] for token in zip(*rollout, strict=True)]
            for rollout in zip(completion_ids, ids, logprobs, strict=True)
        ]
        return prompt_ids, completion_ids, sampled, ids, candidates

    engine.logprobs, engine.generate = k, with_rivals


def _sampled(token: int, ids: list[int], logprobs: list[float | None]) -> _Logprob:
    value = logprobs[ids.index(token)]
    logprob = _Logprob(math.nan if value is None else value)
    logprob.top_ids, logprob.top_logprobs = ids, logprobs
    return logprob


def top_lists(logprobs: Sequence[Any] | None, fields: dict[str, Any], from_vllm: bool) -> dict[str, Any]:
    """`top_ids` and `top_logprobs`, each a list for each token of each rollout."""
    if logprobs is not None and from_vllm:
        return {key: [[getattr(token, key, []) for token in rollout] for rollout in logprobs] for key in KEYS}
    if logprobs is None or any(fields.get(key) is None for key in KEYS):
        raise ValueError("dppo_top_k needs the rollout_func to return logprobs, top_ids and top_logprobs")
    return {key: fields[key] for key in KEYS}


def top_tensors(k: int, top_ids: Sequence[Any], top_logprobs: Sequence[Any]) -> dict[str, Tensor]:
    """`[B, T, k]`, with the most likely token first."""
    shape = len(top_ids), max(map(len, top_ids)), k
    all_ids, all_logprobs = torch.full(shape, _EMPTY), torch.full(shape, -math.inf)
    for row, rollout in enumerate(zip(top_ids, top_logprobs, strict=True)):
        tokens = enumerate(zip(*rollout, strict=True))
        ids, logprobs = zip(*(_slots(k, f"rollout {row} at token {at}", *token) for at, token in tokens), strict=True)
        all_ids[row, : len(ids)], all_logprobs[row, : len(ids)] = torch.tensor(ids), torch.tensor(logprobs)
    return dict(zip(KEYS, (all_ids, all_logprobs), strict=True))


def _slots(k: int, place: str, ids: Sequence[int], logprobs: Sequence[float | None]) -> tuple[list[int], list[float]]:
    if len(ids) != len(logprobs):
        raise ValueError(f"{place} has {len(ids)} top_ids but {len(logprobs)} top_logprobs")
    pairs = zip(ids, logprobs, strict=True)
    known = {int(each): float(value) for each, value in pairs if value is not None and value > IMPOSSIBLE}
    kept = sorted(known, key=known.__getitem__, reverse=True)[:k]
    n_empty = k - len(kept)
    return kept + [_EMPTY] * n_empty, [known[each] for each in kept] + [-math.inf] * n_empty


def divergence(batch: Batch, metric: str) -> Tensor:
    """Over the sampler's top tokens, and the sampled one where it is not among them."""
    assert batch.of_top is not None
    is_listed = (batch.column("top_ids") == batch.inputs["completion_ids"][..., None]).any(-1)
    old = torch.cat([batch.column("top_logprobs"), batch.anchor.masked_fill(is_listed, -math.inf)[..., None]], -1)
    new = torch.cat([batch.of_top, batch.logprobs[..., None]], -1)
    return topk_divergence(new.masked_fill(old.isneginf(), -math.inf), old, metric=metric)
