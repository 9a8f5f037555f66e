"""A batch's inputs besides its ids, and the part of them that goes to each call of the model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models.images import Images, joining_module
from rlkernels.models.layers import rotary

# Inputs about images, sound or an encoder, whose sizes may equal the batch's by chance.
_NOT_PER_TOKEN = re.compile(r"pixel|feature|encoder|aspect_ratio|_(position_ids|sizes|shapes|thw|embeds)$")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class FurtherInputs(NamedTuple):
    # These are `[B, T, ...]`, and positions are `[..., B, T]`.
    per_token: Mapping[str, Tensor] = {}
    in_packed_rows: Mapping[str, Tensor] = {}  # what takes their place there
    unpackable: tuple[str, ...] = ()  # the names of those that keep a batch padded
    indivisible: Mapping[str, Any] = {}  # we cannot tell each sequence's part of these, so they need one call
    images: Images | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        given: Mapping[str, Any],
        input_ids: Tensor,
        attention_mask: Tensor | None,
        token_ids: list[np.ndarray],
    ) -> "FurtherInputs":
        per_token = {name: value for name, value in given.items() if _is_per_token(name, value, input_ids.shape)}
        if (positions := per_token.get("position_ids")) is not None:
            per_token["position_ids"] = positions.expand(*positions.shape[:-2], *input_ids.shape)
        rest = {name: value for name, value in given.items() if name not in per_token}
        images = Images.of(model, token_ids, rest)
        if rest and (images is None or rest.keys() != images.distinct[0].keys()):
            return cls(per_token, unpackable=tuple(rest), indivisible=rest)

        in_rows, joiner = dict(per_token), joining_module(model)
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        unpackable = [name for name, value in per_token.items() if not _can_be_packed(model, name, value)]
        if images is not None and hasattr(joiner, "get_rope_index") and "position_ids" not in given:
            if "mm_token_type_ids" in given:  # the model would count its multimodal positions along the row
                in_rows["position_ids"], _ = joiner.get_rope_index(input_ids=input_ids, attention_mask=real, **given)
            else:
                unpackable += rest
        if joiner is not None and images is None:
            # Here they mark images. Even for zeros the model would build a mask of its own; a real batch is compared.
            in_rows = {name: each for name, each in in_rows.items() if name not in _TOKEN_TYPES or each[real].any()}
        return cls(per_token, in_rows, tuple(unpackable), images=images)

    @property
    def kind(self) -> frozenset[str]:
        """What a model can do is found out anew for each kind of batch."""
        given = (*self.per_token, *self.indivisible, *(self.images.distinct[0] if self.images else ()))
        return frozenset((*given, *(f"{name} in a row" for name in self.in_packed_rows)))

    def sharing_keys(self, token_ids: list[np.ndarray], columns: list[np.ndarray]) -> list[np.ndarray]:
        """For each sequence, numbers that are equal only where tokens are equal in every input."""
        if not (self.in_packed_rows or self.images) or not token_ids:
            return token_ids
        keys = [ids.astype(np.int64) for ids in token_ids]
        for key, placements in zip(keys, self.images.by_sequence if self.images else (), strict=False):
            for start, end, image in placements:
                key[start:end] = -1 - image
        lengths = list(map(len, keys))
        flat, places = np.concatenate(keys), (np.arange(len(keys)).repeat(lengths), np.concatenate(columns))
        for values in self.in_packed_rows.values():
            for layer in values.cpu().numpy()[..., *places].reshape(-1, len(flat)).astype(np.int64):
                _, flat = np.unique(flat * (np.ptp(layer) + 1) + layer - layer.min(), return_inverse=True)
        return np.split(flat, np.cumsum(lengths)[:-1])


def gathered(per_token: Mapping[str, Tensor], rows: Tensor, columns: Tensor) -> dict[str, Tensor]:
    """The entries of the tokens at these places of the caller's batch."""
    return {
        name: value[..., rows, columns] if name == "position_ids" else value[rows, columns]
        for name, value in per_token.items()
    }


def _is_per_token(name: str, value: Any, shape: torch.Size) -> bool:
    if not isinstance(value, Tensor) or _NOT_PER_TOKEN.search(name):
        return False
    return name == "position_ids" or value.shape[:2] == shape


def _can_be_packed(model: nn.Module, name: str, value: Tensor) -> bool:
    if name == "position_ids":  # some rotary embeddings would rescale by the row's largest
        return not value.is_floating_point() and rotary.longest_unscaled(model) == float("inf")
    return name in _TOKEN_TYPES and value.dim() == 2 and not value.is_floating_point()
