"""Tells which images belong to each sequence, and which of them are equal.

A model writes the features of its images over its placeholder tokens, in order. So any run of tokens can be given its
own images, as long as it cuts none in two.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import patches, wrappers
from rlkernels.models.layouts import Layout, Unsupported

# Beside `pixel_values`, these have one entry an image.
_PER_IMAGE = ("image_grid_thw", "image_sizes", "image_position_ids", "pixel_attention_mask", "spatial_shapes")
_GRID = "image_grid_thw"
Image = dict[str, Tensor]  # the model's inputs for a batch of this image alone


class PixelParts(tuple[Tensor, ...]):
    """A host's `pixel_values` as those of its micro-batches, since a joined copy could take gigabytes."""


class Placement(NamedTuple):
    start: int  # its positions in the sequence
    end: int
    image: int  # among the distinct ones


class Images(NamedTuple):
    distinct: list[Image]
    by_sequence: list[list[Placement]]

    @classmethod
    def of(cls, model: nn.Module, token_ids: list[np.ndarray], model_inputs: Mapping[str, Any]) -> "Images | None":
        """None if the inputs are not laid out in a way that we know."""
        joiner, pixels = joining_module(model), model_inputs.get("pixel_values")
        inputs = {name: model_inputs[name] for name in ("pixel_values", *_PER_IMAGE) if name in model_inputs}
        if (
            joiner is None
            or pixels is None
            or not all(isinstance(each, Tensor | PixelParts) for each in inputs.values())
        ):
            return None
        parts = pixels if isinstance(pixels, PixelParts) else (pixels,)
        if any(part.requires_grad for part in parts) or (images := _split(parts, inputs)) is None:
            return None
        places = [np.flatnonzero(ids == joiner.config.image_token_id) for ids in token_ids]
        sizes = _token_counts(joiner, inputs, places, len(images))
        if len(sizes) != len(images) or sum(sizes) != sum(map(len, places)) or 0 in sizes:
            return None

        distinct, numbers = _distinct(images)
        remaining, by_sequence = zip(sizes, numbers, strict=True), []
        for positions in places:
            placements = []
            while len(positions):
                size, number = next(remaining)
                if len(positions) < size or positions[size - 1] != positions[0] + size - 1:
                    return None
                placements.append(Placement(int(positions[0]), int(positions[0]) + size, number))
                positions = positions[size:]
            by_sequence.append(placements)
        return cls(distinct, by_sequence)

    def in_spans(self, spans: np.ndarray) -> list[int]:
        """The images of a call, in order."""
        found = []
        for sequence, start, end in spans.tolist():
            for placement in self.by_sequence[sequence]:
                if start <= placement.start and placement.end <= end:
                    found.append(placement.image)
                elif max(start, placement.start) < min(end, placement.end):
                    raise Unsupported("sequences part within an image", Layout.PACKED)
        return found

    def any_in(self, spans: np.ndarray) -> bool:
        return any(start <= each.start < end for sequence, start, end in spans for each in self.by_sequence[sequence])

    def inputs(self, images: list[int]) -> dict[str, Tensor]:
        names = self.distinct[0] if images else ()
        return {name: torch.cat([self.distinct[image][name] for image in images]) for name in names}

    def blank(self, model: nn.Module) -> Image:
        """The cheapest image that the vision tower takes, on the CPU and with pixels that take no memory."""
        image = self.distinct[0]
        pixels, others = image["pixel_values"], {name: image[name].cpu() for name in _PER_IMAGE if name in image}
        shape = pixels.shape
        if _GRID in image:
            side = _merged_side(joining_module(model))
            shape, others = torch.Size([side**2, *shape[1:]]), {_GRID: torch.tensor([[1, side, side]])}
        return others | {"pixel_values": torch.zeros((), dtype=pixels.dtype).expand(shape)}


def joining_module(model: nn.Module) -> Any:
    """The module that writes images into the embeddings, or None."""
    joiners = (
        module for module in wrappers.causal_lm(model).modules() if hasattr(type(module), "get_placeholder_mask")
    )
    joiner: Any = next(joiners, None)
    return joiner if hasattr(joiner, "get_image_features") and hasattr(joiner.config, "image_token_id") else None


def _split(parts: tuple[Tensor, ...], inputs: dict[str, Tensor]) -> list[Image] | None:
    """With a grid, the patches of all images are laid end to end."""
    rows = inputs[_GRID].prod(1).tolist() if _GRID in inputs else [1] * sum(map(len, parts))
    others = {name: values for name, values in inputs.items() if name != "pixel_values"}
    if not rows or sum(rows) != sum(map(len, parts)) or any(len(values) != len(rows) for values in others.values()):
        return None
    pixels: list[Tensor] = []
    for part in filter(len, parts):
        ends = itertools.accumulate(rows[len(pixels) :])
        pixels += part.tensor_split([end for end in ends if end < len(part)])
    return [
        {"pixel_values": each} | {name: values[index : index + 1] for name, values in others.items()}
        for index, each in enumerate(pixels)
    ]


def _token_counts(joiner: Any, inputs: dict[str, Tensor], places: list[np.ndarray], n_images: int) -> list[int]:
    if _GRID in inputs:
        return (inputs[_GRID].prod(1) // _merged_side(joiner) ** 2).tolist()
    if len(inputs) == 1:  # nothing tells the model of any difference in size
        return [sum(map(len, places)) // n_images] * n_images
    runs = (np.split(each, np.flatnonzero(np.diff(each) != 1) + 1) for each in places if len(each))
    return [len(run) for of_sequence in runs for run in of_sequence]


def _merged_side(joiner: Any) -> int:
    return getattr(getattr(joiner.config, "vision_config", None), "spatial_merge_size", 1)


def _distinct(images: list[Image]) -> tuple[list[Image], list[int]]:
    """Those that differ in any bit, and the number of each image among them. A sum finds the few to compare with."""
    sums = torch.stack([image["pixel_values"].sum(dtype=torch.float32) for image in images]).tolist()
    distinct: list[Image] = []
    by_sum: dict[float, list[int]] = {}
    numbers = []
    for image, total in zip(images, sums, strict=True):
        alike = by_sum.setdefault(total, [])
        equal = (each for each in alike if all(torch.equal(image[name], distinct[each][name]) for name in image))
        numbers.append(next(equal, len(distinct)))
        if numbers[-1] == len(distinct):
            alike.append(len(distinct))
            distinct.append(image)
    return distinct, numbers


@contextmanager
def repeating(model: nn.Module, order: list[int]) -> Iterator[None]:
    """Around a call on a packed row, which is given each image once, and has the one numbered `order[i]` i-th."""
    joiner, thread = joining_module(model), threading.get_ident()
    own, previous = joiner.get_image_features, vars(joiner).get("get_image_features")

    def features(*args: Any, **keywords: Any) -> Any:
        return _features(own, order, *args, **keywords) if threading.get_ident() == thread else own(*args, **keywords)

    joiner.get_image_features = features
    try:
        yield
    finally:
        del joiner.get_image_features
        vars(joiner).update({} if previous is None else {"get_image_features": previous})


@torch.compiler.disable(recursive=False)
def _features(own: Callable[..., Any], order: list[int], *args: Any, **keywords: Any) -> Any:
    with patches.outside_the_row():  # the vision tower asks for masks too
        output = own(*args, **keywords)
    if order == list(range(len(order))):
        return output

    def repeated(by_image: Any) -> Any:
        if len(by_image) != max(order) + 1:
            raise Unsupported("its vision tower does not keep the features of each image apart", Layout.PACKED)
        return by_image[order] if isinstance(by_image, Tensor) else [by_image[image] for image in order]

    output.pooler_output = repeated(output.pooler_output)
    if getattr(output, "deepstack_features", None):
        output.deepstack_features = [repeated(layer) for layer in output.deepstack_features]
    return output


@contextmanager
def with_blank(model: nn.Module, blank: Image) -> Iterator[None]:
    """Around a call without images, in which the vision tower must still run and get a gradient, of 0."""
    joiner, pending = joining_module(model), {threading.get_ident(): blank}

    def add_zero(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor | None:
        if (image := pending.pop(threading.get_ident(), None)) is None:
            return None
        inputs = {name: values.to(embeddings.device).contiguous() for name, values in image.items()}
        output = _features(joiner.get_image_features, [0], **inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return embeddings + sum(layer[0][:0].sum().to(embeddings) for layer in layers)

    with joiner.get_input_embeddings().register_forward_hook(add_zero):
        yield
