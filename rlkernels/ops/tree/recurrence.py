"""Runs a causal convolution or a recurrence that knows nothing of trees on a row in depth-first order.

Each token gets what it would get in its own sequence, and autograd carries a branch's gradient back to its ancestors.
Tensors have the row's N tokens first. States are named as in `segments`: a caller passes those of the row's entries,
and gets those of its exits.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlkernels.ops.tree.segments import Chain, Segment, entry, of_similar_length, segments_by_depth, windows_of


class TreeConvolution:
    """Its state is the last `reach` inputs. One instance serves every layer."""

    def __init__(self, chains: list[Chain], exits: Sequence[int], reach: int, device: torch.device) -> None:
        self._entries, reads, places = windows_of(chains, reach)
        self._reach, self._reads, self._places = reach, _Gather(reads, device), _Gather(places, device)
        self._ends = {node: int(places[node]) + 1 for node in exits}

    def __call__(
        self, convolve: Callable[[Tensor], Tensor], inputs: Tensor, entries: Mapping[int, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """`convolve` takes one sequence, `[tokens, channels]`."""
        empty = inputs.new_zeros((self._reach, inputs.shape[1]))
        before = [empty if state == entry(0) else entries[state].to(inputs.dtype) for state in self._entries]
        longer = self._reads(torch.cat([*before, inputs]))
        return self._places(convolve(longer)), [longer[end - self._reach : end] for end in self._ends.values()]


class Offsets(NamedTuple):
    """Where each sequence of a packed row starts, and where the last ends."""

    on_device: Tensor
    on_host: Tensor


class Scan(Protocol):
    def __call__(
        self, inputs: list[Tensor], initial: Tensor | None, returns_final: bool, offsets: Offsets | None
    ) -> tuple[Tensor, Tensor | None]:
        """From `[batch, tokens, ...]` and each sequence's state, to the output and each sequence's final state."""


class TreeScan:
    """It takes the segments of one depth in one call if it `packs`, and else in padded batches of similar length.

    No call gets a sequence of more than `longest` tokens. One instance serves every layer.
    """

    def __init__(
        self, chains: list[Chain], exits: Sequence[int], packs: bool, longest: int, device: torch.device
    ) -> None:
        by_depth = segments_by_depth(chains, exits, longest)
        self._exits, self._needed = exits, {*exits, *(each.origin for level in by_depth for each in level)}
        self._batches = (
            by_depth if packs else [batch for level in by_depth for batch in of_similar_length(level, self._needed)]
        )
        self._offsets = [_offsets(batch, device) if packs else None for batch in self._batches]
        self._sizes: list[int] = []

        reads, places, n_read = [], np.empty(chains[-1].end, np.int64), 0
        for batch in self._batches:
            first = n_read
            for _, nodes, n_replayed in batch:
                places[nodes[n_replayed:]] = n_read + np.arange(n_replayed, len(nodes))
                # Padding repeats the segment's own last token, so that not even a NaN comes from another sequence.
                reads.append(nodes if packs else np.pad(nodes, (0, len(batch[0].nodes) - len(nodes)), "edge"))
                n_read += len(reads[-1])
            self._sizes.append(n_read - first)
        self._reads, self._places = _Gather(np.concatenate(reads), device), _Gather(places, device)

    def __call__(
        self, scan: Scan, inputs: Sequence[Tensor], entries: Mapping[int, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        states, outputs = dict(entries), []
        by_batch = zip(*(self._reads(each).split(self._sizes) for each in inputs), strict=True)
        for batch, offsets, pieces in zip(self._batches, self._offsets, by_batch, strict=True):
            rows = [piece.unflatten(0, (1 if offsets else len(batch), -1)) for piece in pieces]
            returns_final = any(segment.final in self._needed for segment in batch)
            output, finals = scan(rows, _initial_states(batch, states), returns_final, offsets)
            outputs.append(output.flatten(0, 1))
            if finals is not None:
                states |= zip((segment.final for segment in batch), finals.unbind(), strict=True)
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return self._places(output), [states[node] for node in self._exits]


def _initial_states(batch: list[Segment], states: Mapping[int, Tensor]) -> Tensor | None:
    like = next((states[segment.origin] for segment in batch if segment.origin != entry(0)), None)
    if like is None:
        return None
    return torch.stack([torch.zeros_like(like) if origin == entry(0) else states[origin] for origin, _, _ in batch])


def _offsets(batch: list[Segment], device: torch.device) -> Offsets:
    on_host = torch.from_numpy(np.cumsum([0, *(len(segment.nodes) for segment in batch)], dtype=np.int64))
    return Offsets(on_host.to(device, non_blocking=True), on_host)


class _Gather:
    """Takes rows of a tensor, and makes no copy if they are its first ones in order."""

    def __init__(self, rows: np.ndarray, device: torch.device) -> None:
        self._count, is_in_order = len(rows), np.array_equal(rows, np.arange(len(rows)))
        self._rows = None if is_in_order else torch.from_numpy(rows).to(device, non_blocking=True)

    def __call__(self, values: Tensor) -> Tensor:
        return values[: self._count] if self._rows is None else values.index_select(0, self._rows)
