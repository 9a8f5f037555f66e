"""From the rows that a call of the model gives to the scores and the loss of the tokens that they predict."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels._checks import check_flag, checked_count
from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.models.batch import Sequences, check_ids_per_token, joined, to_device
from rlkernels.models.head import Head
from rlkernels.ops.arguments import REAL_DTYPES, check_tensor, is_dtensor, result_dtype
from rlkernels.ops.distributed import dtensors
from rlkernels.ops.head.linear_divergence import DivergenceOptions, Policy, ScoredDivergence, scored_divergence
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.linear_policy_loss import linear_policy_loss
from rlkernels.ops.head.logits_divergence import logits_divergence
from rlkernels.ops.head.loss import LossOptions, loss_of_scores
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.results import TokenScores


class Targets(NamedTuple):
    """The scored tokens of some sequences, one sequence after another."""

    sequences: np.ndarray
    counts: np.ndarray
    rows: Tensor  # in the caller's batch
    columns: Tensor

    @classmethod
    def of(cls, batch: Sequences, sequences: np.ndarray) -> "Targets":
        columns = [batch.columns[sequence][batch.targets(sequence)] for sequence in sequences.tolist()]
        counts = np.fromiter(map(len, columns), np.int64)
        places = to_device(np.stack([sequences.repeat(counts), joined(columns)]), batch.device)
        return cls(sequences, counts, *places)

    def take(self, values: Tensor) -> Tensor:
        """From `[B, T, ...]`, or from one value a sequence as `[B]` or `[B, 1]`."""
        if values.dim() == 1 or values.shape[1] == 1:
            return values.flatten(0, min(values.dim() - 1, 1))[self.rows]
        return values[self.rows, self.columns]


def spread(parts: list[tuple[Targets, Tensor]], shape: torch.Size) -> Tensor:
    """From values about targets to the caller's batch. Positions that no part has hold 0."""
    rows, columns = torch.cat([each.rows for each, _ in parts]), torch.cat([each.columns for each, _ in parts])
    flat = torch.cat([values for _, values in parts]).to(rows.device)
    return flat.new_zeros((*shape, *flat.shape[1:])).index_put_((rows, columns), flat)


def in_batch(parts: list[tuple[Targets, TokenScores]], shape: torch.Size) -> TokenScores:
    fields: Any = zip(*([(targets, values) for values in scores] for targets, scores in parts), strict=True)
    return TokenScores._make(None if field[0][1] is None else spread(field, shape) for field in fields)


def detached(scores: TokenScores) -> TokenScores:
    return TokenScores._make(None if each is None else each.detach() for each in scores)


class ScoreOptions(NamedTuple):
    """What is to be scored, under the names of `model_logprobs`."""

    temperature: float | Tensor = 1.0
    entropy: bool = False
    extra_ids: Tensor | None = None
    support_ids: Tensor | None = None
    scratch_bytes: int | None = None
    backend: str | None = None

    def check(self, input_ids: Tensor, extra_name: str = "extra_ids") -> None:
        check_flag("entropy", self.entropy)
        if self.scratch_bytes is not None:  # a head that is scored from its own logits never reads it
            checked_count("scratch_bytes", self.scratch_bytes, 1, 2**63 - 1)
        if _is_per_token(temperature := self.temperature):
            assert isinstance(temperature, Tensor)
            check_tensor("temperature", temperature, REAL_DTYPES, input_ids.device)
            if temperature.shape not in (input_ids.shape, (len(input_ids), 1)):
                raise ValueError(
                    f"temperature must have the shape of input_ids, {list(input_ids.shape)}, or one value a sequence "
                    f"as [B, 1]; got {list(temperature.shape)}"
                )
        for name, ids in ((extra_name, self.extra_ids), ("support_ids", self.support_ids)):
            if ids is not None:
                check_ids_per_token(name, ids, input_ids)

    def check_values(self, batch: Sequences, n_tokens: int, extra_name: str = "extra_ids") -> None:
        """The ops would find these faults only in the call that has them, when `.grad` has changed already."""
        if not self.differ_by_token:
            return
        targets = Targets.of(batch, np.arange(len(batch.token_ids)))
        scored = self.mapped(targets.take)
        if isinstance(scored.temperature, Tensor) and not (scored.temperature > 0).all():
            raise ValueError("temperature must be positive at every scored token")
        for name, ids in ((extra_name, scored.extra_ids), ("support_ids", scored.support_ids)):
            if ids is not None and (outside := (ids >= n_tokens) | ((ids < 0) & (ids != IGNORED_ID))).any():
                target, slot = outside.nonzero()[0]
                raise ValueError(
                    f"{name} must lie in [0, {n_tokens}) or be {IGNORED_ID}; got {ids[target, slot]} "
                    f"for token {targets.columns[target]} of sequence {targets.rows[target]}"
                )

    @property
    def differ_by_token(self) -> bool:
        return any(map(_is_per_token, self))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "ScoreOptions":
        return mapped(self, change)


def mapped(options: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A record of options with `change` applied to each tensor in it that has a value for each token or sequence."""
    return options._make(_changed(value, change) for value in options)


def _changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Mapping):
        return {name: _changed(item, change) for name, item in value.items()}
    return change(value) if _is_per_token(value) else value


def _is_per_token(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class Readout(NamedTuple):
    """Rows that each predict a token: hidden states with the head that is still to be applied, or else logits.

    The rows of a `StateReader` have no head either, and are read as they are.

    The arguments of its methods have one entry for each target, and may be on another device than the rows.
    """

    values: Tensor
    head: Head | None
    # Where targets repeat, as in a shared turn, they have one row. These are the row of each target, and a target of
    # each row.
    repeats: tuple[Tensor, Tensor] | None = None
    # Other calls run before its backward. A fused loss would hold a gradient of the head for each such call.
    waits: bool = False

    def scores(self, token_ids: Tensor, options: ScoreOptions) -> TokenScores:
        token_ids, options = self._here(token_ids), options.mapped(self._here)
        if self.repeats is not None:
            row_of_target, target_of_row = self.repeats
            by_token: list[Any] = list(filter(_is_per_token, options))
            if not all(torch.equal(each[target_of_row][row_of_target], each) for each in by_token):
                return Readout(self.of_each_target(), self.head).scores(token_ids, options)
            of_rows = options.mapped(lambda each: each[target_of_row])
            distinct = Readout(self.values, self.head).scores(token_ids[target_of_row], of_rows)
            return TokenScores._make(None if each is None else each[row_of_target] for each in distinct)
        keywords = options._asdict()
        if self.head is None:
            del keywords["scratch_bytes"]
            return token_logprobs(self.values, token_ids, **keywords)
        with self.head.precision():
            return linear_logprobs(self.values, token_ids=token_ids, **self.head._asdict(), **keywords)

    def policy_loss(self, token_ids: Tensor, options: ScoreOptions, loss: LossOptions) -> tuple[Tensor, TokenScores]:
        """The scores are constants. The `extra_ids` of `options` must be the loss's `top_ids`, if it has any."""
        token_ids, options, loss = self._here(token_ids), options.mapped(self._here), mapped(loss, self._here)
        if isinstance(loss.normalizer, Tensor) and not loss.normalizer.is_cpu:
            loss = loss._replace(normalizer=self._here(loss.normalizer))
        if self.head is None or self.repeats is not None or self.waits:
            scores = self.scores(token_ids, options)
            value = loss_of_scores(scores, token_ids, None, loss, options.backend).loss
            return value, detached(scores)
        options = options if loss.top_ids is None else options._replace(extra_ids=None)
        keywords = self.head._asdict() | options._asdict() | loss._asdict()
        with self.head.precision():
            value, _, scores = linear_policy_loss(self.values, token_ids=token_ids, **keywords)
        return value, scores

    def divergence(self, other: "Readout", options: DivergenceOptions) -> ScoredDivergence:
        """From another model's rows at the same places. The reduction is `none`, or `token-sum` with `weights`."""
        options = mapped(options, self._here)
        if self.repeats is not None and not _is_per_token(options.temperature):
            row_of_target, weights = self.repeats[0], options.weights
            if weights is not None:
                weights = weights.new_zeros(len(self.values)).index_put_((row_of_target,), weights, accumulate=True)
            distinct = self._replace(repeats=None).divergence(
                other._replace(repeats=None), options._replace(weights=weights)
            )
            return mapped(distinct, lambda values: values[row_of_target])
        values, other_values = self.of_each_target(), other.of_each_target()
        if self.head is None or other.head is None:
            logits, other_logits = _whole_logits(values, self.head), _whole_logits(other_values, other.head)
            _check_vocabularies(logits.shape[1], other_logits.shape[1])
            per_token, entropy = logits_divergence(logits, other_logits, options)
            value = per_token if options.weights is None else (per_token * options.weights).sum()
            return ScoredDivergence(value, per_token.detach(), entropy)
        _check_vocabularies(len(self.head.weight), len(other.head.weight))
        with self.head.precision():
            return scored_divergence(_policy(values, self.head), _policy(other_values, other.head), None, options)

    def of_each_target(self) -> Tensor:
        return self.values if self.repeats is None else self.values[self.repeats[0]]

    def logits(self, ids: Tensor) -> Tensor:
        """Those of `ids` for each target, in float32, before the model scales or caps them."""
        values = self.of_each_target()
        if self.head is None:
            return values[:, self._here(ids) % values.shape[1]].float()
        with torch.autocast(values.device.type, enabled=False):
            return values.float() @ self.head.weight[self._here(ids) % len(self.head.weight)].float().T

    def _here(self, values: Tensor) -> Tensor:
        """A model that is spread over devices has its head on another than its inputs."""
        return values.to(self.values.device)


def _policy(hidden: Tensor, head: Head) -> Policy:
    return Policy(hidden, head.weight, head.bias, head.logit_scale, head.softcap)


def _whole_logits(values: Tensor, head: Head | None) -> Tensor:
    """To compare with a model that is scored from its own."""
    if head is None:
        return values
    weight, bias, *_ = head.mapped(lambda each: each.to(head.logits_dtype or each.dtype))
    if is_dtensor(weight):
        values, weight, bias, _ = dtensors.local_head(values, weight, bias, None)
    with head.precision():
        logits = torch.nn.functional.linear(values.to(weight.dtype), weight, bias)
    logits = logits.to(result_dtype(logits)) * head.logit_scale
    return logits if head.softcap is None else head.softcap * (logits / head.softcap).tanh()


def _check_vocabularies(size: int, other_size: int) -> None:
    if size != other_size:
        raise ValueError(
            f"both models must have one vocabulary; model has {size} logits and other has {other_size}. If they differ "
            "only in padding, cut the longer with resize_token_embeddings"
        )
