"""Log-probs and entropy over a vocabulary, in float64, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID, RowScores, Tile, Transform

LOGITS_AT_A_TIME = 2**21


def scan_logits(tile: Tile, transform: Transform, with_moment: bool, partial: Tensor, picked: Tensor) -> None:
    for rows, _, y in _read(tile, transform, tile.ids[:, 0] != IGNORED_ID):
        peak = y.amax(1, keepdim=True)
        z = _below_peak(y, peak, _inv_temperature_of(transform, rows))
        weights = z.exp()
        partial[rows] = torch.stack([peak[:, 0], weights.sum(1), times(weights, z).sum(1)], 1)
        columns, inside = _locate(tile, tile.ids[rows])
        picked[rows] = torch.where(inside, y.gather(1, columns), picked[rows])


def merge_partials(
    partials: Tensor, picked: Tensor, ids: Tensor, vocab_size: int, inv_temperature: float | Tensor, out: RowScores
) -> None:
    peaks, masses, moments = partials.unbind(2)
    peak = peaks.amax(0)
    shifts = _below_peak(peaks, peak, inv_temperature)
    mass = (shifts.exp() * masses).sum(0)
    moment = times(shifts.exp(), moments + shifts * masses).sum(0)

    live, ignored = ids[:, 0] != IGNORED_ID, ids == IGNORED_ID
    in_range = (ignored | (ids >= 0) & (ids < vocab_size)).all(1)
    mass = torch.where(in_range, mass, math.nan)
    logprobs = (inv_temperature * (picked.T - peak)).T - mass.log()[:, None]
    logprobs = torch.where(live[:, None] & ~ignored, logprobs, 0.0)

    out.logprobs.copy_(logprobs[:, 0])
    out.extra_logprobs.copy_(logprobs[:, 1:])
    if out.entropy.numel():
        out.entropy.copy_(torch.where(live, mass.log() - moment / mass, 0.0))
    out.totals.copy_(torch.where(live[:, None], torch.stack([peak, mass, moment], 1), 0.0))


def logits_gradient(
    tile: Tile, transform: Transform, totals: Tensor, picked: Tensor, upstream: Tensor, out: Tensor
) -> None:
    n_ids = upstream.shape[1] - 1
    active = (tile.ids[:, 0] != IGNORED_ID) & (upstream != 0).any(1)
    for rows, positions, y in _read(tile, transform, active):
        ids = tile.ids[rows, :n_ids]
        grad_entropy = upstream[rows, :1].double()
        grad_logprobs = torch.where(ids == IGNORED_ID, 0.0, upstream[rows, 1:].double())
        columns, inside = _locate(tile, ids)
        y[inside.nonzero()[:, 0], columns[inside]] = picked[rows, :n_ids][inside]

        peak, mass, moment = totals[rows].split(1, 1)
        inv_temperature = _inv_temperature_of(transform, rows)
        z = _below_peak(y, peak, inv_temperature)
        p = z.exp() / mass
        # ∂ ln pᵢ/∂zⱼ = [i = j] − pⱼ, and ∂H/∂zⱼ = −pⱼ·(zⱼ − E[z]).
        gradient = -p * grad_logprobs.sum(1, keepdim=True) - grad_entropy * times(p, z - moment / mass)
        gradient.scatter_add_(1, columns, torch.where(inside, grad_logprobs, 0.0))
        gradient *= (
            inv_temperature if transform.inv_softcap is None else inv_temperature * transform.inv_softcap * (1 - y * y)
        )
        out[positions] = gradient.to(out.dtype)
    out[~active.view(out.shape[:2])] = 0


def _read(tile: Tile, transform: Transform, wanted: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor]]:
    """The wanted rows in groups: their numbers, their positions in `[B, T]`, and their y."""
    _, length, width = tile.logits.shape
    if not wanted.any():
        return
    for rows in wanted.nonzero()[:, 0].split(max(1, LOGITS_AT_A_TIME // width)):
        positions = rows // length, rows % length
        x = tile.logits[positions].double()
        yield rows, positions, x if transform.inv_softcap is None else torch.tanh(transform.inv_softcap * x)


def _locate(tile: Tile, ids: Tensor) -> tuple[Tensor, Tensor]:
    columns = ids - tile.offset
    inside = (columns >= 0) & (columns < tile.logits.shape[2])
    return torch.where(inside, columns, 0), inside


def _inv_temperature_of(transform: Transform, rows: Tensor) -> float | Tensor:
    inv_temperature = transform.of_rows(rows).inv_temperature
    return inv_temperature.reshape(-1, 1) if isinstance(inv_temperature, Tensor) else inv_temperature


def _below_peak(y: Tensor, peak: Tensor, inv_temperature: float | Tensor) -> Tensor:
    return inv_temperature * (y - torch.where(peak == -math.inf, 0.0, peak))


def times(weights: Tensor, values: Tensor) -> Tensor:
    """A token of no weight adds nothing, though its logit is −inf."""
    return torch.where(weights == 0, 0.0, weights * values)
