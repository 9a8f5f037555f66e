"""Generalized advantage estimation, one sequence a thread, so that each is rounded in the reference's order.

A parallel scan would group the products by position, and padding would then change the bits. Memory is still read and
written a tile at a time, along the tokens.
"""

import torch
import triton
import triton.language as tl

from rlkernels.backends.interface import Numbers
from rlkernels.backends.rollout_interface import Advantages, Episodes
from rlkernels.backends.triton.exact import EXACT, nan
from rlkernels.backends.triton.launch import cdiv, launch, register_limit, unspecialized_jit
from rlkernels.backends.triton.layout import (
    Layout,
    Parameters,
    Sequences,
    fill,
    load_live,
    load_parameters,
    load_values,
    locate,
    offsets_are_valid,
    pass_parameters,
)

# A row of a tile is one 32-byte sector of float32. Twice that would spill registers.
_ROWS, _COLUMNS, _HALVINGS = tl.constexpr(32), tl.constexpr(8), tl.constexpr(3)
_ONE_WARP = {**EXACT, "num_warps": 1}


@triton.jit
def _unstack(tile: tl.tensor) -> tl.tuple:
    """A tile's columns. Triton cannot index a tensor, but it can part its even columns from its odd ones."""
    parts: tl.tuple = (tl.reshape(tile, (_ROWS, 2, 2, 2)),)
    for _ in tl.static_range(_HALVINGS):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            even, odd = tl.split(parts[index])
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    for _ in tl.static_range(_HALVINGS):
        joined: tl.tuple = ()
        for index in tl.static_range(len(parts) // 2):
            joined = joined + (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return tl.reshape(parts[0], (_ROWS, _COLUMNS))


@unspecialized_jit
def _gae_kernel(
    episodes: tl.tuple,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    advantages_ptr: tl.tensor,
    returns_ptr: tl.tensor,
    discounts: Parameters,
) -> None:
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    if sequences.cu_seqlens_ptr is not None:  # noqa: SIM102 (decided at compile time)
        if not offsets_are_valid(sequences):
            length = tl.where(tl.program_id(0) == 0, sequences.width, 0)
            fill(advantages_ptr, length, nan())
            fill(returns_ptr, length, nan())
            return
    gamma, decay = load_parameters(discounts)
    spans = locate(sequences, tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None])
    next_value = tl.zeros((_ROWS,), tl.float32)
    advantage = tl.zeros((_ROWS,), tl.float32)
    end = tl.cdiv(tl.max(spans.length), _COLUMNS) * _COLUMNS
    while end > 0:
        end -= _COLUMNS
        index = end + tl.arange(0, _COLUMNS)[None, :]
        live = load_live(episodes.mask, spans, index)
        values = load_values(episodes.estimates, spans, index, live)
        rewards_at = _unstack(load_values(episodes.rewards, spans, index, live))
        values_at, live_at = _unstack(values), _unstack(live)
        advantages_at: tl.tuple = ()
        for t in tl.static_range(_COLUMNS - 1, -1, -1):
            surprise = rewards_at[t] + gamma * next_value - values_at[t]
            advantage = tl.where(live_at[t], surprise + decay * advantage, advantage)
            next_value = tl.where(live_at[t], values_at[t], next_value)
            advantages_at = (advantage,) + advantages_at
        advantages = tl.where(live, _stack(advantages_at), 0.0)
        tl.store(advantages_ptr + spans.offset + index, advantages, mask=index < spans.length)
        tl.store(returns_ptr + spans.offset + index, advantages + values, mask=index < spans.length)


def gae(episodes: Episodes, discounts: Numbers) -> Advantages:
    like, layout = episodes.estimates, Layout(episodes.estimates, episodes.cu_seqlens)
    output = Advantages(*(like.new_empty(like.shape, dtype=torch.float32) for _ in Advantages._fields))
    # Offsets of no sequence at all may be invalid too, so one program always runs.
    grid = (max(cdiv(layout.sequences.count, _ROWS.value), 1),)
    arguments = (layout.columns(episodes), *layout.sequences, *output, pass_parameters(discounts))
    launch(_gae_kernel, grid, like.device, *arguments, **_ONE_WARP, **register_limit(255))
    return output
