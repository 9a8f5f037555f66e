"""Sends the values of each rollout from a padded batch on one rank to a padded batch on another."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlkernels.models.batch import joined, to_device
from rlkernels.ops.distributed.collectives import Group, check_group, exchange_device

_Kept = TypeVar("_Kept")
_Told = TypeVar("_Told")


def gather_checked(
    prepare: Callable[[], tuple[_Kept, Mapping[str, object], _Told]], group: Group
) -> tuple[_Kept, list[_Told]]:
    """`prepare` returns what this rank keeps, settings that must be the same on all ranks, and what it tells them.

    If it raises on one rank, this raises on all.
    """
    check_group(group)
    messages: list[Any] = [None] * group.size()
    try:
        kept, settings, told = prepare()
    except Exception as error:
        kind = next((kind for kind in (TypeError, ValueError) if isinstance(error, kind)), RuntimeError)
        dist.all_gather_object(messages, kind(f"on rank {group.rank()}: {error}"), group)
        raise
    dist.all_gather_object(messages, ({name: str(value) for name, value in settings.items()}, told), group)
    if failure := next((message for message in messages if isinstance(message, Exception)), None):
        raise failure
    for name in settings:
        _check_same(name, {rank: message[0].get(name) for rank, message in enumerate(messages)})
    return kept, [told for _, told in messages]


def _check_same(name: str, by_rank: Mapping[int, object]) -> None:
    (first, expected), *others = by_rank.items()
    for rank, value in others:
        if value != expected:
            raise ValueError(
                f"{name} must be the same on every rank of the group; got {expected} on rank {first} and {value} on "
                f"rank {rank}"
            )


class Route(NamedTuple):
    """Entries of a batch, in the order in which they travel."""

    places: tuple[Tensor, ...]
    counts: list[int]  # for each rank at the other end


class Side(NamedTuple):
    """A rank's batch, at one end of an exchange."""

    shape: tuple[int, int]
    device: torch.device
    tokens: Route
    sequences: Route

    @classmethod
    def of(cls, columns: list[np.ndarray], width: int, peers: np.ndarray, group: Group, device: torch.device) -> "Side":
        """Each row has its real tokens at `columns`, and is on the rank `peers` at the other end."""
        rows, lengths = np.argsort(peers, kind="stable"), np.fromiter(map(len, columns), np.int64)
        places = to_device(np.stack([rows.repeat(lengths[rows]), joined([columns[row] for row in rows])]), device)
        tokens = Route(tuple(places), np.bincount(peers, lengths, group.size()).astype(np.int64).tolist())
        sequences = Route((to_device(rows, device),), np.bincount(peers, minlength=group.size()).tolist())
        return cls((len(columns), width), device, tokens, sequences)


class _Form(NamedTuple):
    is_per_token: bool
    dtype: torch.dtype
    entry: tuple[int, ...]  # the shape of one token's or one sequence's value

    @property
    def n_bytes(self) -> int:
        return math.prod(self.entry) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(['B', *['T'] * self.is_per_token, *map(str, self.entry)])}]"


def exchange(
    values: Mapping[str, Tensor | None], fill: Mapping[str, float], source: Side, target: Side, group: Group
) -> dict[str, Tensor | None]:
    """One gather of the values' forms, then one all-to-all for those of tokens and one for those of sequences."""
    forms = _agreed_forms(values, fill, source, group)
    moved: dict[str, Tensor | None] = dict.fromkeys(values)
    device = exchange_device(group, source.device)
    for is_per_token in (False, True):
        alike = {name: form for name, form in forms.items() if form.is_per_token == is_per_token}
        if not alike:
            continue
        out, back = (side.tokens if is_per_token else side.sequences for side in (source, target))
        widths = [form.n_bytes for form in alike.values()]
        sent, received = (
            torch.empty((sum(route.counts), sum(widths)), dtype=torch.uint8, device=device) for route in (out, back)
        )
        for (name, form), part in zip(alike.items(), sent.split(widths, 1), strict=True):
            if part.numel():
                entries = torch.full((len(part), *form.entry), fill.get(name, 0), dtype=form.dtype, device=device)
                given = values[name].detach()[out.places]  # type: ignore[union-attr]
                entries[tuple(map(slice, given.shape))] = given
                part.copy_(_as_bytes(entries))
        dist.all_to_all_single(received, sent, back.counts, out.counts, group)
        for (name, form), part in zip(alike.items(), received.split(widths, 1), strict=True):
            shape = (*target.shape[: 1 + is_per_token], *form.entry)
            moved[name] = result = torch.full(shape, fill.get(name, 0), dtype=form.dtype, device=target.device)
            if part.numel():
                entries = result.new_empty((len(part), *form.entry))
                _as_bytes(entries).copy_(part)
                result[back.places] = entries
    return moved


def _as_bytes(entries: Tensor) -> Tensor:
    return entries.view(-1).view(torch.uint8).view(len(entries), -1)


def _agreed_forms(
    values: Mapping[str, Tensor | None], fill: Mapping[str, float], side: Side, group: Group
) -> dict[str, _Form]:
    """In one order on every rank. Those without rollouts have no say, since an empty tensor's form means little."""

    def describe() -> tuple[None, dict[str, object], tuple[int, dict[str, list[_Form]]]]:
        own = {name: _forms(name, value, side) for name, value in values.items() if value is not None}
        return None, {"fill": sorted(fill.items())}, (side.shape[0], own)

    _, by_rank = gather_checked(describe, group)
    offers = {rank: offer for rank, (count, offer) in enumerate(by_rank) if count} or {0: by_rank[0][1]}
    forms = {}
    for name in sorted({name for offer in offers.values() for name in offer}):
        readings = {rank: offer.get(name, []) for rank, offer in offers.items()}
        is_per_token = all(each[0].is_per_token for each in readings.values() if each)
        chosen = {rank: each[0 if is_per_token else -1] for rank, each in readings.items() if each}
        if name in fill and is_per_token and all(form.entry for form in chosen.values()):
            widest = max(form.entry[-1] for form in chosen.values())
            chosen = {rank: form._replace(entry=(*form.entry[:-1], widest)) for rank, form in chosen.items()}
        _check_same(f"the form of {name}", {rank: chosen.get(rank) for rank in offers})
        forms[name] = next(iter(chosen.values()))
    return forms


def _forms(name: str, value: object, side: Side) -> list[_Form]:
    """The ways to read it. With T = 1, `[B, 1]` can be per token or per sequence."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.device != side.device and side.shape[0]:
        raise ValueError(f"{name} must be on the device of input_ids, {side.device}; got {value.device}")
    forms, count = [], side.shape[0]
    if value.shape[:2] == side.shape:
        forms.append(_Form(True, value.dtype, tuple(value.shape[2:])))
    if value.shape in ((count,), (count, 1)):
        forms.append(_Form(False, value.dtype, tuple(value.shape[1:])))
    if not forms and not count:
        forms.append(_Form(True, value.dtype, tuple(value.shape[2:])))
    if not forms:
        raise ValueError(
            f"{name} must begin with the shape of the batch, {list(side.shape)}, or have one value a sequence, "
            f"[{count}] or [{count}, 1]; got {list(value.shape)}"
        )
    return forms
