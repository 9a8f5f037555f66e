"""Hands a kernel its inputs, of any strides, dense or packed, and finds a sequence's tokens in them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.interface import SUM_BLOCK, Numbers, check_cu_seqlens
from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.exact import BLOCK, count
from rlkernels.backends.triton.launch import cdiv

_MAX_GRID_COLUMNS = 65535
# With a sequence-level setting each program first reads its whole sequence; this bounds the repeated reads.
MAX_SUMMARIZING_PROGRAMS = 8
# Triton compiles anew for an integer in a tuple that is 1, a multiple of 16, or of another width. This plus 2n is none.
_OPAQUE = tl.constexpr(2**62 + 1)


class Column(NamedTuple):
    """An input with one value a token, or one a sequence. One that is absent is None.

    `do_not_specialize` does not reach inside a tuple. So that one binary serves every view, the pointer is that of the
    storage, and the integers are opaque.
    """

    ptr: tl.tensor
    start: tl.tensor
    sequence_stride: tl.tensor
    token_stride: tl.tensor


class Sequences(NamedTuple):
    """A kernel takes these as three arguments, on which it can then ask not to be specialized."""

    cu_seqlens_ptr: tl.tensor  # None for dense inputs
    count: tl.tensor
    width: tl.tensor  # the second dimension of the inputs


class Span(NamedTuple):
    """Where a sequence lies. Every field is 64 bits wide."""

    sequence: tl.tensor
    position: tl.tensor  # of its first token, along the second dimension of the inputs
    offset: tl.tensor  # of its first token, in contiguous outputs
    length: tl.tensor
    first_slot: tl.tensor  # of its blocks' partial results


class Parameters(NamedTuple):
    """Hyperparameters. With a pointer they lie on the device, and `given` only says how many there are."""

    ptr: tl.tensor
    given: tl.tuple


class Layout:
    """The host's side of `locate` and `load_values`, for inputs of the shape of `like`."""

    def __init__(self, like: Tensor, cu_seqlens: Tensor | None) -> None:
        self._shape, self._cu_seqlens = like.shape, cu_seqlens
        rows, width = self._shape
        if cu_seqlens is not None and cu_seqlens.is_cpu:
            check_cu_seqlens(cu_seqlens, width)
        self.sequences = Sequences(cu_seqlens, rows if cu_seqlens is None else cu_seqlens.numel() - 1, width)
        self.n_slots = rows * width // SUM_BLOCK + self.sequences.count

    def grid(self, max_programs_a_sequence: int = _MAX_GRID_COLUMNS) -> tuple[int, int]:
        """A row of programs for each sequence, which take its blocks in turn."""
        _, n_sequences, longest = self.sequences
        if self._cu_seqlens is not None:
            # The true lengths are on the device. Spare programs end at once, and a longer sequence takes more turns.
            longest = min(longest, 4 * cdiv(longest, max(n_sequences, 1)))
        return n_sequences, min(cdiv(longest, SUM_BLOCK), max_programs_a_sequence)

    def columns(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A tuple of inputs, such as `Tokens`, as one of columns under the same names."""
        columns: list[tuple[Any, ...] | None] = []
        for values in inputs:
            if values is None or values is self._cu_seqlens:
                columns.append(None)
            elif isinstance(values, tuple):
                columns.append(values and self.columns(values))
            else:
                sequence_stride, token_stride = values.stride()
                if values.shape != self._shape:
                    token_stride = 0
                elif self._cu_seqlens is not None:
                    sequence_stride = 0
                start = values.storage_offset()
                storage = values.as_strided(values.shape, values.stride(), 0) if start else values
                numbers = (_OPAQUE.value + 2 * number for number in (start, sequence_stride, token_stride))
                columns.append(Column(storage, *numbers))
        return tuple.__new__(type(inputs), columns)


def pass_parameters(numbers: Numbers) -> Parameters:
    if isinstance(numbers, Tensor):
        return Parameters(numbers, (0.0,) * numbers.shape[0])
    return Parameters(None, tuple(map(float, numbers)))


@triton.jit
def load_parameters(parameters: Parameters) -> tl.tuple:
    """Each as a float32, which the interpreter's float arguments are not."""
    loaded: tl.tuple = ()
    for index in tl.static_range(len(parameters.given)):
        if parameters.ptr is None:
            loaded = loaded + (tl.full((), parameters.given[index], tl.float32),)
        else:
            loaded = loaded + (tl.load(parameters.ptr + index).to(tl.float32),)
    return loaded


@triton.jit
def locate(sequences: Sequences, sequence: tl.tensor) -> Span:
    """A sequence past the last one is empty."""
    sequence = sequence.to(tl.int64)
    present = sequence < sequences.count
    if sequences.cu_seqlens_ptr is None:
        position = sequence * 0
        offset = sequence * sequences.width
        length = tl.where(present, position + sequences.width, 0)
    else:
        # The host cannot read the offsets without a sync, so they are forced into bounds here.
        start = tl.load(sequences.cu_seqlens_ptr + sequence, mask=present, other=0).to(tl.int64)
        end = tl.load(sequences.cu_seqlens_ptr + sequence + 1, mask=present, other=0).to(tl.int64)
        position = tl.minimum(tl.maximum(start, 0), sequences.width)
        offset = position
        length = tl.minimum(tl.maximum(end, position), sequences.width) - position
    # One spare slot a sequence keeps ragged sequences apart without a prefix sum.
    return Span(sequence, position, offset, length, offset // BLOCK + sequence)


@triton.jit
def offsets_are_valid(sequences: Sequences) -> tl.tensor:
    """`check_cu_seqlens` on the device, for packed sequences."""
    offsets_ptr = sequences.cu_seqlens_ptr
    valid = (tl.load(offsets_ptr) == 0) & (tl.load(offsets_ptr + sequences.count) == sequences.width)
    first = tl.zeros((), tl.int64)
    while first < sequences.count:
        sequence = first + tl.arange(0, BLOCK)
        start = tl.load(offsets_ptr + sequence, mask=sequence < sequences.count, other=0)
        end = tl.load(offsets_ptr + sequence + 1, mask=sequence < sequences.count, other=0)
        valid = valid & (count(end < start) == 0)
        first += BLOCK
    return valid


@triton.jit
def fill(out_ptr: tl.tensor, length: tl.tensor, value: tl.tensor) -> None:
    """From one program, which is slow: it marks the results of invalid offsets."""
    first = tl.zeros((), tl.int64)
    while first < length:
        index = first + tl.arange(0, BLOCK)
        tl.store(out_ptr + index, value, mask=index < length)
        first += BLOCK


@triton.jit
def _revealed(opaque: tl.tensor) -> tl.tensor:
    return (opaque - _OPAQUE) >> 1


@triton.jit
def _read(column: Column, span: Span, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start_ptr = column.ptr + _revealed(column.start) + span.sequence * _revealed(column.sequence_stride)
    return tl.load(start_ptr + (span.position + index) * _revealed(column.token_stride), mask=mask, other=0)


@triton.jit
def load_live(mask: Column, span: Span, index: tl.tensor) -> tl.tensor:
    live = index < span.length
    if mask is not None:
        flags = _read(mask, span, index, live)
        if flags.dtype == tl.bfloat16:
            flags = widen(flags)
        live = live & ~(flags == 0)
    return live


@triton.jit
def load_values(column: Column, span: Span, index: tl.tensor, live: tl.tensor, absent: tl.constexpr = 0.0) -> tl.tensor:
    """In float32, with 0 where a token is not live."""
    return tl.full(index.shape, absent, tl.float32) if column is None else widen(_read(column, span, index, live))
