"""Turns a batch into calls of the model, with the savings that are exact for that model."""

import functools
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels._checks import check_flag
from rlkernels.models import rotary, wrappers
from rlkernels.models.attention import attending
from rlkernels.models.batch import PADDING, Batch, check_positions, read_batch, to_device
from rlkernels.models.calls import Call
from rlkernels.models.layouts import Verdict, find_verdict, tree_inputs
from rlkernels.models.tree import cheaper_with_a_graph, plan_tree

_OURS = ("inputs_embeds", "labels", "logits_to_keep", "past_key_values", "cache", "use_cache", "return_dict")
# Inputs about images, sound or an encoder, whose sizes may equal the batch's by chance.
_NOT_PER_TOKEN = re.compile(r"pixel|feature|encoder|aspect_ratio|_(position_ids|sizes|shapes|thw|embeds)$")
_IDLE_TOKENS = 2


class Savings(NamedTuple):
    """In place of `savings=True`, this turns them on one by one, to measure each."""

    padding: bool = True
    prefixes: bool = True
    backward: bool = True


def plan(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: dict[str, Any],
    needs_gradient: Tensor | None,
    savings: bool | Savings,
    with_routers: bool,
) -> list[Call]:
    """At least one call; the last has a graph if grad mode is on, so that a backward reaches every parameter."""
    if not isinstance(savings, Savings):
        check_flag("savings", savings)
        savings = Savings(savings, savings, savings)
    model_inputs = {name: value for name, value in model_inputs.items() if value is not None}
    for name in _OURS:
        if name in model_inputs:
            raise TypeError(f"{name} cannot be passed on to the model: its whole sequences are scored from input_ids")
    vocab_size = wrappers.vocab_size(model)
    batch = read_batch(input_ids, attention_mask, mask, needs_gradient, None if model_inputs else vocab_size)
    if isinstance(positions := model_inputs.get("position_ids"), Tensor) and positions.dim() <= 2:
        check_positions(positions, batch, attention_mask is not None)
    in_step = wrappers.may_be_sharded(model)
    # A lone sequence has nothing to share and loses its padding in any layout.
    verdict = find_verdict(model, batch.device, savings.padding) if len(input_ids) > 1 or in_step else None
    planner = _Planner(model, batch, model_inputs, verdict, savings, with_routers)

    wanted: Any = batch.lengths > 0 if model_inputs or with_routers else batch.scored.any(1)
    calls = []
    if needs_gradient is not None and savings.backward and torch.is_grad_enabled() and not with_routers:
        # The images of one sequence cannot be told from another's, so a batch with further inputs stays whole.
        without_graph: Any = wanted & ~batch.needs_gradient & (not model_inputs)
        shares = savings.prefixes and verdict is not None and verdict.against_sharing is None
        if shares and without_graph.any():
            without_graph &= ~cheaper_with_a_graph(batch.token_ids, batch.lengths, wanted & ~without_graph)
        wanted = wanted & ~without_graph
        if without_graph.any() or in_step:
            calls += [call._replace(with_graph=False) for call in planner.calls(without_graph)]
    return [*calls, *planner.calls(wanted)]


class _Planner(NamedTuple):
    model: nn.Module
    batch: Batch
    model_inputs: dict[str, Any]
    verdict: Verdict | None
    savings: Savings
    with_routers: bool

    def calls(self, chosen: np.ndarray) -> Iterator[Call]:
        verdict, sequences = self.verdict, np.flatnonzero(chosen)
        if not len(sequences):
            yield self._idle()
        elif verdict is None:
            yield self._padded(sequences)
        elif verdict.against_padding is None:
            yield self._packed(sequences, verdict) or self._padded(self._all() if self.model_inputs else sequences)
        elif self.model_inputs:
            doubt = f"on text alone {verdict.against_padding}, but a batch with further inputs cannot be cut up"
            self._log(logging.WARNING, f"scores a padded batch, which may differ from its sequences alone: {doubt}")
            yield self._padded(self._all())
        else:
            self._log(logging.WARNING, f"scores one sequence at a time: {verdict.against_padding}")
            yield from map(self._padded, sequences[:, None])

    def _all(self) -> np.ndarray:
        return np.arange(len(self.batch.lengths))

    def _log(self, level: int, message: str) -> None:
        wrappers.log_once(self.model, level if self.savings.padding else logging.INFO, message)

    def _packed(self, sequences: np.ndarray, verdict: Verdict) -> Call | None:
        batch, reason = self.batch, verdict.against_packing
        lengths, scored = batch.lengths[sequences], batch.scored[sequences]
        if self.model_inputs:
            reason = f"the batch has further inputs ({', '.join(self.model_inputs)})"
        elif reason is None and lengths.max() > verdict.longest_sequence:
            reason = f"its rotary embedding depends on a sequence's length beyond {verdict.longest_sequence} tokens"
        if reason is None:
            if not self.with_routers:  # nothing reads the last scored token, or what follows it
                lengths = scored.shape[1] - 1 - scored[:, ::-1].argmax(1)
            share = self.savings.prefixes and verdict.against_sharing is None
            tree = plan_tree(batch.token_ids[sequences], lengths, share)
            if len(tree.token_ids) > verdict.longest_row:
                reason = f"its attention changes beyond {verdict.longest_row} tokens in a row"
        if reason is not None:
            self._log(logging.WARNING, f"scores a padded batch: {reason}")
            return None
        if verdict.against_sharing is None:
            self._log(logging.INFO, "scores each distinct token once, in a prefix tree")
        else:
            self._log(logging.WARNING, f"scores a packed row but shares no prefix: {verdict.against_sharing}")
        call = self._call(tree_inputs(tree, batch.device), sequences, tree.nodes)
        return call._replace(context=functools.partial(attending, tree))

    def _padded(self, sequences: np.ndarray) -> Call:
        """On the right, where no causal layer can see it and positions need no correction."""
        batch, lengths = self.batch, self.batch.lengths[sequences]
        ids = batch.token_ids[sequences, : lengths.max()]
        pad: Any = getattr(wrappers.causal_lm(self.model).config.get_text_config(), "pad_token_id", None)
        pad = pad if pad in range(wrappers.vocab_size(self.model)) else 0
        inputs = {
            "input_ids": to_device(np.where(ids == PADDING, pad, ids), batch.device),
            "attention_mask": to_device(ids != PADDING, batch.device),
            **{name: self._moved_left(name, value, ids.shape[1]) for name, value in self.model_inputs.items()},
        }
        call = self._call(inputs, sequences, np.arange(ids.size).reshape(ids.shape))
        if self.verdict is not None and lengths.max() > self.verdict.longest_sequence:
            return call._replace(context=functools.partial(rotary.each_by_its_own_length, self.model, lengths.tolist()))
        return call

    def _moved_left(self, name: str, value: Any, width: int) -> Any:
        """An input with one entry a token moves with the tokens."""
        real = self.batch.real_as_given
        if not isinstance(value, Tensor) or _NOT_PER_TOKEN.search(name):
            return value
        if name == "position_ids":
            value = value.expand(*value.shape[:-2], *real.shape)  # multimodal ones have their axes in front
        elif value.shape[:2] != real.shape:
            return value
        columns = to_device(np.argsort(~real, axis=1, kind="stable")[:, :width], value.device)
        rows = torch.arange(len(real), device=value.device)[:, None]
        return value[..., rows, columns] if name == "position_ids" else value[rows, columns]

    def _idle(self) -> Call:
        """Scores nothing. It keeps this rank in step with the others, and gives each parameter a gradient of 0."""
        ids = wrappers.sample_ids(self.model, _IDLE_TOKENS, self.batch.device)[None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return self._call(inputs, np.zeros(0, np.int64), np.zeros((0, 0), np.int64))

    def _call(self, inputs: dict[str, Any], sequences: np.ndarray, places: np.ndarray) -> Call:
        """`places` holds, for each token of `sequences`, its index in the flattened `input_ids` of the call."""
        batch, width = self.batch, places.shape[1]
        chosen = np.zeros((len(batch.lengths), 1), bool)
        chosen[sequences] = True
        targets = np.flatnonzero(batch.scored_as_given & chosen)
        predicts = batch.scored[sequences, 1 : width + 1]
        sources = places[:, : predicts.shape[1]][predicts]
        routed = None
        if self.with_routers:
            routed = to_device(places[np.arange(width) < batch.lengths[sequences, None]], batch.device)
            inputs = inputs | {"output_router_logits": True}
        shape = inputs["input_ids"].shape
        return Call(inputs, shape, to_device(sources, batch.device), to_device(targets, batch.device), routed)
