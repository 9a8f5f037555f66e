"""Finds a sequence's tokens in inputs of any strides, dense or packed, and loads one block of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.interface import LOG_RATIO_LIMIT, SUM_BLOCK, Tokens
from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.exact import BLOCK, INFINITY, clamp, exp, is_finite
from rlkernels.backends.triton.launch import cdiv
from rlkernels.objectives import Rule

RATIO_LIMIT = tl.constexpr(LOG_RATIO_LIMIT)
_MAX_GRID_COLUMNS = 65535


class Span(NamedTuple):
    """Where a sequence lies. Every field is 64 bits wide."""

    sequence: tl.tensor
    position: tl.tensor  # of its first token, along the second dimension of the inputs
    offset: tl.tensor  # of its first token, in contiguous outputs
    length: tl.tensor
    first_slot: tl.tensor  # of its blocks' partial results


class Block(NamedTuple):
    """Inputs hold 0 where they are not live."""

    live: tl.tensor
    usable: tl.tensor  # live, with no NaN input and no infinity where one has no meaning
    logprob: tl.tensor
    old_logprob: tl.tensor
    advantage: tl.tensor
    weight: tl.tensor
    divergence: tl.tensor
    ref_logprob: tl.tensor


class Token(NamedTuple):
    """What an objective sees."""

    logprob: tl.tensor
    old_logprob: tl.tensor
    advantage: tl.tensor
    divergence: tl.tensor
    log_ratio: tl.tensor  # clamped
    ratio: tl.tensor
    unclamped: tl.tensor


@triton.jit
def locate(sequence: tl.tensor, present: tl.tensor, cu_seqlens_ptr: tl.tensor, width: tl.tensor) -> Span:
    """`width` is the second dimension of the inputs. A sequence that is not `present` is empty."""
    sequence = sequence.to(tl.int64)
    if cu_seqlens_ptr is None:
        position = sequence * 0
        offset = sequence * width
        length = tl.where(present, position + width, 0)
    else:
        # The host cannot read the offsets without a sync, so they are forced into bounds here.
        start = tl.load(cu_seqlens_ptr + sequence, mask=present, other=0).to(tl.int64)
        end = tl.load(cu_seqlens_ptr + sequence + 1, mask=present, other=0).to(tl.int64)
        position = tl.minimum(tl.maximum(start, 0), width)
        offset = position
        length = tl.minimum(tl.maximum(end, position), width) - position
    # One spare slot a sequence keeps ragged sequences apart without a prefix sum.
    return Span(sequence, position, offset, length, offset // BLOCK + sequence)


@triton.jit
def _read(
    ptr: tl.tensor, sequence_stride: tl.tensor, token_stride: tl.tensor, span: Span, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(ptr + span.sequence * sequence_stride + (span.position + index) * token_stride, mask=mask, other=0)


@triton.jit
def load_live(mask: tl.tuple, span: Span, index: tl.tensor) -> tl.tensor:
    """`mask`, like every input, is (pointer or None, sequence stride, token stride)."""
    live = index < span.length
    if mask[0] is not None:
        flags = _read(mask[0], mask[1], mask[2], span, index, live)
        if flags.dtype == tl.bfloat16:
            flags = widen(flags)
        live = live & ~(flags == 0)
    return live


@triton.jit
def _load_values(values: tl.tuple, span: Span, index: tl.tensor, live: tl.tensor, default: tl.constexpr) -> tl.tensor:
    if values[0] is None:
        loaded = tl.full(index.shape, default, tl.float32)
    else:
        loaded = widen(_read(values[0], values[1], values[2], span, index, live))
    return loaded


@triton.jit
def _comparable(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two log-probs have a log-ratio when neither is NaN or +inf and at most one is −inf."""
    return (a < INFINITY) & (b < INFINITY) & ((a > -INFINITY) | (b > -INFINITY))


@triton.jit
def load_block(inputs: tl.tuple, span: Span, index: tl.tensor) -> Block:
    """`inputs` follows the fields of `Tokens`."""
    live = load_live(inputs[3], span, index)
    logprob = _load_values(inputs[0], span, index, live, 0.0)
    old_logprob = _load_values(inputs[1], span, index, live, 0.0)
    advantage = _load_values(inputs[2], span, index, live, 0.0)
    weight = _load_values(inputs[4], span, index, live, 1.0)
    divergence = _load_values(inputs[5], span, index, live, 0.0)
    ref_logprob = _load_values(inputs[6], span, index, live, 0.0)
    usable = live & _comparable(logprob, old_logprob) & _comparable(logprob, ref_logprob)
    usable = usable & is_finite(advantage) & is_finite(weight) & (divergence == divergence)
    return Block(live, usable, logprob, old_logprob, advantage, weight, divergence, ref_logprob)


@triton.jit
def make_token(block: Block, raw_log_ratio: tl.tensor) -> Token:
    log_ratio = clamp(raw_log_ratio, RATIO_LIMIT)
    unclamped = ~(tl.abs(raw_log_ratio) > RATIO_LIMIT)
    return Token(
        block.logprob, block.old_logprob, block.advantage, block.divergence, log_ratio, exp(log_ratio), unclamped
    )


@triton.jit
def as_float32(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tuple:
    """The interpreter keeps float arguments in double."""
    return (
        tl.full((), first, tl.float32),
        tl.full((), second, tl.float32),
        tl.full((), third, tl.float32),
        tl.full((), fourth, tl.float32),
    )


class Layout:
    """The host's side of `locate` and `load_block`."""

    def __init__(self, tokens: Tokens) -> None:
        self._shape, self._packed = tokens.logprobs.shape, tokens.cu_seqlens is not None
        rows, self.width = self._shape
        self.n_sequences = rows if tokens.cu_seqlens is None else tokens.cu_seqlens.numel() - 1
        self.n_slots = rows * self.width // SUM_BLOCK + self.n_sequences

    def grid(self, max_programs_a_sequence: int = _MAX_GRID_COLUMNS) -> tuple[int, int]:
        """A row of programs for each sequence, which take its blocks in turn."""
        longest = self.width
        if self._packed:
            # The true lengths are on the device. Spare programs end at once, and a longer sequence takes more turns.
            longest = min(longest, 4 * cdiv(self.width, max(self.n_sequences, 1)))
        return self.n_sequences, min(cdiv(longest, SUM_BLOCK), max_programs_a_sequence)

    def arguments(self, *inputs: Tensor | None) -> list[Any]:
        """A pointer, a sequence stride and a token stride for each input.

        They are passed flat because Triton specializes on the values inside a tuple, and would recompile for a length.
        """
        arguments: list[Any] = []
        for values in inputs:
            if values is None:
                arguments += None, 0, 0
            elif values.shape == self._shape:
                arguments += values, 0 if self._packed else values.stride(0), values.stride(1)
            else:
                arguments += values, values.stride(0), 0
        return arguments


def four_parameters(rule: Rule) -> tuple[float, ...]:
    return tuple(map(float, rule.parameters)) + (0.0,) * (4 - len(rule.parameters))
