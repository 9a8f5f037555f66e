"""Runs the forward of one call of a plan: lays its sequences out, and reads their rows at the model's head."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import images, patches, routers, wrappers
from rlkernels.models.batch import Sequences, joined, to_device
from rlkernels.models.distributed import replicas
from rlkernels.models.distributed.ranks import Ranks
from rlkernels.models.head import Head, Reader, rows_at
from rlkernels.models.inputs import gathered
from rlkernels.models.layers import held, rotary
from rlkernels.models.layers.attention import Row
from rlkernels.models.layouts import Layout
from rlkernels.models.plan import Call
from rlkernels.models.readout import Readout, Targets
from rlkernels.models.states import StateReader

# It runs inside the model's head, where a sharded model's weights are whole.
Read = Callable[[Readout, Targets], tuple[Any, ...]]
_IDLE_TOKENS = 2
# Scoring distinct rows takes four products with the head, where the fused loss of every row takes three.
_WORTHWHILE_DISTINCT_SHARE = 3 / 4
_ID_BITS = 31


class Work(NamedTuple):
    """What a batch cost. The checks of a model that is new to us are left out."""

    tokens_given: int  # the real tokens of the batch
    tokens_run: int  # through the model's forward, with any padding
    tokens_with_gradient: int  # those of them that also had a backward
    calls: int  # of the model


class Finished(NamedTuple):
    """What a call gives for the sequences that end in it."""

    targets: Targets
    result: tuple[Any, ...] | None  # of the read, which a trunk skips if no sequence ends in it
    routers: Tensor | None  # `[tokens, layers, experts]`, for every token of those sequences
    link: Tensor  # a zero that the call's loss must include


class Setup(NamedTuple):
    """How a model is run."""

    model: nn.Module
    ranks: Ranks
    layout: Layout
    reader: Reader | StateReader
    guard: Callable[["Runner"], AbstractContextManager[Any]]  # around each forward
    with_routers: bool = False
    width_multiple: int = 1  # of a padded call


class _Laid(NamedTuple):
    inputs: dict[str, Any]
    context: AbstractContextManager[Any]
    # For each sequence that ends here, the flat place of each of its positions; −1 − position for one that is held.
    paths: dict[int, np.ndarray]


class Runner:
    """Holds what the trunks of one plan leave for their branches."""

    def __init__(self, setup: Setup, batch: Sequences, calls: list[Call]) -> None:
        self.setup, self.batch, self.calls = setup, batch, calls
        self.lengths = batch.lengths_to_run(setup.layout < Layout.PACKED or setup.with_routers)
        self.work = Work(int(batch.lengths.sum()), 0, 0, 0)
        self.last_row: Row | None = None
        self.changed_gradients = self.holds_several_graphs = False
        self.before_forward: Callable[[Call], None] | None = None
        self._path = held.HeldPath(max((call.spans[0, 2] for call in calls if call.is_trunk), default=0))
        self._head_rows, self._router_rows = held.HeldRows(), held.HeldRows()
        self._blanks = _blank_images(setup, batch, calls)

    def release(self) -> None:
        """The traceback of an error would keep all this alive."""
        for holder in (self._path, self._head_rows, self._router_rows):
            holder.clear()

    def forward(self, call: Call, read: Read, synchronised: bool = False, **overrides: Tensor) -> Finished:
        """DDP reduces only after a `synchronised` call. `overrides` replace inputs of the model."""
        if self.before_forward is not None:
            self.before_forward(call)
        model, ranks, _, reader, guard, with_routers, _ = self.setup
        inputs, context, paths = self._lay_out(call)
        inputs |= overrides | ({"output_router_logits": True} if with_routers else {})
        targets = Targets.of(self.batch, np.fromiter(paths, np.int64))
        places, repeats = self._head_places(call, paths)
        for_branches = self._read_by_branches(call)

        def work(rows: Tensor, head: Head | None) -> tuple[Any, ...]:
            values, link = self._with_held(self._head_rows, call, rows, places, for_branches)
            # A backward that reduces over ranks must give the head a gradient on each.
            if call.is_trunk and not paths and not (ranks.groups or replicas.is_replicated(model)):
                return (link,)
            on_device = repeats and (to_device(repeats[0], rows.device), to_device(repeats[1], rows.device))
            return link, *read(Readout(values, head, on_device, call.is_trunk or self.holds_several_graphs), targets)

        replication = nullcontext() if synchronised else replicas.unsynchronised(model)
        with (
            _grad_mode(model, call.with_graph),
            ranks.together(),
            guard(self),
            context,
            replication,
            self._with_blank(call),
        ):
            wanted = self._in_call(call, places, for_branches)
            (link, *result), output = reader.call(wrappers.to_call(model), inputs, wanted, work)
            routed = None
            if with_routers and (outputs := routers.outputs_of(model, output, len(inputs["input_ids"]))) is not None:
                places, for_branches = (
                    joined([*paths.values()]),
                    np.arange(*call.spans[0, 1:] if call.is_trunk else [0]),
                )
                rows = rows_at(outputs, inputs["input_ids"].shape[1], self._in_call(call, places, for_branches))
                routed, of_routers = self._with_held(self._router_rows, call, rows, places, for_branches)
                link = link + of_routers.to(link.device)
        n_tokens = inputs["input_ids"].numel()
        given, run, with_gradient, n_calls = self.work
        self.work = Work(given, run + n_tokens, with_gradient + n_tokens * call.with_graph, n_calls + 1)
        return Finished(targets, tuple(result) or None, routed, link.to(self.batch.device))

    def _with_blank(self, call: Call) -> AbstractContextManager[Any]:
        blank = self._blanks.get(id(call.spans))
        return nullcontext() if blank is None else images.with_blank(self.setup.model, blank)

    def _lay_out(self, call: Call) -> _Laid:
        model, device = self.setup.model, self.batch.device
        if not len(call.spans):  # it keeps this rank in step with others, and gives each parameter a gradient of 0
            ids = wrappers.sample_ids(model, _IDLE_TOKENS).to(device)[None]
            return _Laid({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, nullcontext(), {})
        return self._padded(call) if self.setup.layout < Layout.PACKED else self._packed(call)

    def _padded(self, call: Call) -> _Laid:
        """On the right, where no causal layer can see the padding and positions need no correction."""
        model, batch, multiple = self.setup.model, self.batch, self.setup.width_multiple
        sequences, _, lengths = call.spans.T
        config = wrappers.causal_lm(model).config.get_text_config()
        rounded = min(-(-lengths.max() // multiple) * multiple, getattr(config, "max_position_embeddings", None) or 0)
        width, pad = max(rounded, lengths.max()), getattr(config, "pad_token_id", None)
        is_real = np.arange(width) < lengths[:, None]
        ids = np.full(is_real.shape, pad if pad in range(wrappers.vocab_size(model)) else 0)
        ids[is_real] = joined([batch.token_ids[sequence] for sequence in sequences])
        inputs = {"input_ids": to_device(ids, batch.device), "attention_mask": to_device(is_real, batch.device)}
        paths = {sequence: row * width + np.arange(end) for row, (sequence, _, end) in enumerate(call.spans.tolist())}
        context = rotary.each_by_its_own_length(model, lengths.tolist(), int(width))
        if (further := batch.further).per_token:
            places = sequences[:, None], batch.padded_columns(sequences, width)
            inputs |= gathered(further.per_token, *(to_device(each, batch.device) for each in places))
        if further.images is not None:
            inputs |= further.images.inputs(further.images.in_spans(call.spans))
        return _Laid(inputs | dict(further.indivisible), context, paths)

    def _packed(self, call: Call) -> _Laid:
        spans = call.spans.tolist()
        token_ids = joined([self.batch.token_ids[sequence][start:end] for sequence, start, end in spans])
        positions = joined([np.arange(start, end) for _, start, end in spans])
        path, paths, n_placed = -1 - np.arange(call.spans[:, 2].max()), {}, 0
        for index, (sequence, start, end) in enumerate(spans):
            path[start:end] = np.arange(n_placed, n_placed := n_placed + end - start)
            if end == self.lengths[sequence] and not (call.is_trunk and index == 0):
                paths[sequence] = path[:end].copy()
        self.last_row = row = Row(token_ids, positions, self._path, call.is_trunk)
        inputs, further, order = row.inputs(self.batch.device), self.batch.further, []
        inputs |= patches.recurrent_inputs(wrappers.causal_lm(self.setup.model), row, call)
        if further.in_packed_rows:
            columns = joined([self.batch.columns[sequence][start:end] for sequence, start, end in spans])
            places = np.stack([call.spans[:, 0].repeat(call.spans[:, 2] - call.spans[:, 1]), columns])
            inputs |= gathered(further.in_packed_rows, *to_device(places[:, None], self.batch.device))
        if further.images is not None:
            given = in_row = further.images.in_spans(call.spans)
            order = list(range(len(given)))
            if self.setup.layout >= Layout.SHARED:  # an image that follows different prefixes is still seen once
                given = list(dict.fromkeys(in_row))
                order = list(map(given.index, in_row))
            inputs |= further.images.inputs(given)
        return _Laid(inputs, _on_row(self.setup.model, row, order), paths)

    def _head_places(
        self, call: Call, paths: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]:
        """The place that predicts each target, or if many repeat, each distinct one with the readout's `repeats`."""
        sources, token_ids = self.batch.sources, self.batch.token_ids
        places = joined([path[sources[sequence]] for sequence, path in paths.items()])
        if len(paths) < 2 or not call.spans[:, 1].any():
            return places, None
        predicted = joined([token_ids[sequence][self.batch.targets(sequence)] for sequence in paths])
        _, first, inverse = np.unique((places << _ID_BITS) + predicted, return_index=True, return_inverse=True)
        if len(first) >= _WORTHWHILE_DISTINCT_SHARE * len(places):
            return places, None
        return places[first], (inverse, first)

    def _read_by_branches(self, call: Call) -> np.ndarray:
        """The positions of a trunk that predict a scored token of a later call."""
        if not call.is_trunk:
            return joined([])
        start, end = call.spans[0, 1:]
        sources = (self.batch.sources[sequence] for sequence in call.continued.tolist())
        return np.unique(joined([each[slice(*each.searchsorted([start, end]))] for each in sources]))

    def _in_call(self, call: Call, places: np.ndarray, for_branches: np.ndarray) -> np.ndarray:
        """The rows to take from the call. Those of held positions are stand-ins."""
        return np.append(places.clip(min=0), for_branches - call.spans[0, 1] if call.is_trunk else for_branches)

    def _with_held(
        self, held_rows: held.HeldRows, call: Call, rows: Tensor, places: np.ndarray, for_branches: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """From the rows of `_in_call`, those at `places`, and the link."""
        if not call.is_trunk:
            # Where only a vision tower trains, nothing else gives a call on text a backward.
            link = rows.new_zeros((), dtype=torch.float32, requires_grad=call.with_graph)
            return held_rows.fill(rows, places, call.depth), link
        link = held_rows.hold(call, for_branches, rows[len(places) :])
        return held_rows.fill(rows[: len(places)].clone(), places, call.depth), link


def _blank_images(setup: Setup, batch: Sequences, calls: list[Call]) -> dict[int, images.Image]:
    """By the id of its spans, a blank for each call that has no image and must still run the vision tower.

    Sharded ranks gather the tower's weights together. The last backward, which may be the only one that reduces, must
    reach them too.
    """
    model, ranks, further = setup.model, setup.ranks, batch.further
    if not (ranks.groups or replicas.is_replicated(model)) or images.joining_module(model) is None:
        return {}
    own = [
        further.images.any_in(call.spans) if further.images else bool(further.indivisible and len(call.spans))
        for call in calls
    ]
    last = next((call for call in calls[::-1] if call.with_graph and not call.depth), None)
    by_rank = ranks.gather((own, further.images and further.images.blank(model)))
    if (blank := next((each for _, each in by_rank if each), None)) is None:
        return {}
    on_any_rank = map(any, zip(*(each for each, _ in by_rank), strict=True))
    needed = [call is last or has for call, has in zip(calls, on_any_rank, strict=True)]
    return {id(call.spans): blank for call, has, needs in zip(calls, own, needed, strict=True) if needs and not has}


@contextmanager
def _on_row(model: nn.Module, row: Row, image_order: list[int]) -> Iterator[None]:
    with (
        patches.on_row(wrappers.causal_lm(model), row),
        images.repeating(model, image_order) if image_order else nullcontext(),
    ):
        yield


@contextmanager
def _grad_mode(model: nn.Module, with_graph: bool) -> Iterator[None]:
    # Without a graph there is nothing to checkpoint, and PEFT would wait for a backward that never comes.
    unchecked = patches.turned_off("gradient_checkpointing", () if with_graph else model.modules())
    try:
        with torch.set_grad_enabled(with_graph), unchecked:
            yield
    finally:
        # Autocast would hand the weights that it cast for this call to the next, with the wrong graph or without one.
        torch.clear_autocast_cache()
