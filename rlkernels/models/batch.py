"""Checks a padded batch and reads it to the host, the one time that planning waits for the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels.models.inputs import FurtherInputs
from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor

_LARGEST_ID = 2**31 - 1
_OURS = ("inputs_embeds", "labels", "logits_to_keep", "past_key_values", "cache", "use_cache", "return_dict")


class Sequences(NamedTuple):
    """A batch without its padding. Each list has one array for each sequence."""

    token_ids: list[np.ndarray]
    columns: list[np.ndarray]  # where each token is in the caller's batch
    sources: list[np.ndarray]  # the positions that predict a scored token
    needs_gradient: np.ndarray
    width: int  # of the caller's batch
    device: torch.device
    further: FurtherInputs = FurtherInputs()
    reads_states: bool = False  # then each source is its own target

    @classmethod
    def of(cls, token_ids: list[np.ndarray], device: torch.device) -> "Sequences":
        """Every token but the first is scored."""
        columns = [np.arange(len(ids)) for ids in token_ids]
        wanted, width = np.ones(len(token_ids), bool), max(map(len, token_ids), default=0)
        return cls(token_ids, columns, [each[:-1] for each in columns], wanted, width, device)

    @property
    def lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.token_ids), np.int64)

    def targets(self, sequence: int) -> np.ndarray:
        """The position that each of its sources gives a result about."""
        return self.sources[sequence] + (not self.reads_states)

    def lengths_to_run(self, whole: bool) -> np.ndarray:
        """A causal model need not see the last scored token, or what follows it. An image is never cut."""
        if whole:
            return self.lengths
        lengths = np.array([each[-1] + 1 if len(each) else 0 for each in self.sources], np.int64)
        for sequence, placements in enumerate(self.further.images.by_sequence if self.further.images else ()):
            lengths[sequence] = max(
                [lengths[sequence], *(end for start, end, _ in placements if start < lengths[sequence])]
            )
        return lengths

    def padded_columns(self, sequences: np.ndarray, width: int) -> np.ndarray:
        """For a call that pads `sequences` on the right: the columns of their tokens, then those of their padding."""
        columns = np.zeros((len(sequences), width), np.int64)
        for row, sequence in zip(columns, sequences.tolist(), strict=True):
            real = self.columns[sequence]
            row[: len(real)] = real
            row[len(real) :] = np.resize(np.setdiff1d(np.arange(self.width), real), width - len(real))
        return columns


def read_batch(
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    needs_gradient: Tensor | None,
    model_inputs: Mapping[str, Any],
    vocab_size: int,
    reads_states: bool = False,
) -> Sequences:
    check_ids(input_ids)
    for name, flags in (("attention_mask", attention_mask), ("mask", mask)):
        if flags is not None:
            check_per_token(name, flags, input_ids)
    if needs_gradient is not None:
        check_tensor("needs_gradient", needs_gradient, REAL_DTYPES, input_ids.device)
        if needs_gradient.shape != input_ids.shape[:1]:
            raise ValueError(f"needs_gradient must have the shape [{len(input_ids)}]; got {list(needs_gradient.shape)}")
    if ours := [name for name in _OURS if name in model_inputs]:
        raise TypeError(f"{ours[0]} cannot be passed on to the model: its whole sequences are scored from input_ids")
    # The copies queue up, and the host waits for the last one alone.
    copies = [x if x is None else x.bool().to("cpu", non_blocking=True) for x in (attention_mask, mask, needs_gradient)]
    ids = input_ids.cpu().numpy()
    real, scored, wanted = (x if x is None else x.numpy() for x in copies)

    real = np.ones(ids.shape, bool) if real is None else real
    if scored is not None:
        _refuse((scored > real).any(1), "mask must be 0 where attention_mask is 0; it scores padding")
    # A placeholder for an image may lie beyond the vocabulary.
    limit, bounds = (_LARGEST_ID, "not be negative") if model_inputs else (vocab_size, f"lie in [0, {vocab_size})")
    outside = (((ids < 0) | (ids >= limit)) & real).any(1)
    _refuse(outside, f"input_ids must {bounds} wherever attention_mask is not 0; one does not")

    columns = [np.flatnonzero(row) for row in real]
    shift = int(not reads_states)
    if scored is None:
        sources = [np.arange(len(each) - shift) for each in columns]
    else:
        sources = [np.flatnonzero(row[each]) - shift for row, each in zip(scored, columns, strict=True)]
    first_is_scored = [len(each) and each[0] < 0 for each in sources]
    _refuse(first_is_scored, "mask must be 0 at a sequence's first token, which nothing predicts; it is not")
    if isinstance(positions := model_inputs.get("position_ids"), Tensor) and positions.dim() <= 2:
        _check_positions(positions, ids.shape, columns)
    token_ids = [row[each] for row, each in zip(ids, columns, strict=True)]
    wanted = np.ones(len(ids), bool) if wanted is None else wanted
    return Sequences(token_ids, columns, sources, wanted, ids.shape[1], input_ids.device, reads_states=reads_states)


def _check_positions(position_ids: Tensor, shape: tuple[int, ...], columns: list[np.ndarray]) -> None:
    if position_ids.shape not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(
            f"position_ids must have the shape of input_ids, {list(shape)}, or of one of its rows; "
            f"got {list(position_ids.shape)}"
        )
    # Such positions mean packed sequences, which the model would let see each other once it has an attention mask.
    by_sequence = [row[each] for row, each in zip(position_ids.expand(shape).cpu().numpy(), columns, strict=True)]
    restarts = [((each[1:] < each[:-1]) | (each[1:] == 0)).any() for each in by_sequence]
    _refuse(restarts, "each row of input_ids must hold one sequence; position_ids start again")


def _refuse(faults: Any, message: str) -> None:
    if np.any(faults):
        raise ValueError(f"{message} in sequence {np.argmax(faults)}")


def check_ids(input_ids: Tensor) -> None:
    check_tensor("input_ids", input_ids, INDEX_DTYPES)
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have the shape [B, T]; got {list(input_ids.shape)}")


def check_per_token(name: str, values: Tensor, input_ids: Tensor, or_per_sequence: bool = False) -> None:
    check_tensor(name, values, REAL_DTYPES, input_ids.device)
    shape, count = input_ids.shape, len(input_ids)
    if values.shape != shape and not (or_per_sequence and values.shape in ((count,), (count, 1))):
        other = f", or one value a sequence, [{count}] or [{count}, 1]" if or_per_sequence else ""
        raise ValueError(f"{name} must have the shape of input_ids, {list(shape)}{other}; got {list(values.shape)}")


def check_ids_per_token(name: str, ids: Tensor, input_ids: Tensor) -> None:
    check_tensor(name, ids, INDEX_DTYPES, input_ids.device)
    if ids.shape[:-1] != input_ids.shape:
        raise ValueError(
            f"{name} must have the shape of input_ids, {list(input_ids.shape)}, and one more dimension; "
            f"got {list(ids.shape)}"
        )


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *arrays])


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """As int64, without waiting for the device."""
    return torch.from_numpy(np.ascontiguousarray(values, np.int64)).to(device, non_blocking=True)
