"""Rollouts with images, as verl's agent loop hands them over."""

import torch
import transformers

from tests.integrations.verl.updates import as_fields, assert_same_update, infer
from tests.integrations.verl.worker import as_legacy_sends
from tests.models import vision

# A group, the same prompt with another image, and text alone.
ROLLOUTS = [
    *(([5, "a", *range(6, 20)], [20 + index, 9, 10]) for index in range(4)),
    ([5, "b", *range(6, 20)], [20, 9]),
    ([5, "b", *range(6, 20)], [21]),
    ([5, 6, 7], [8, 9, 10]),
    ([5, 6, 7], [11, 9]),
]
ADVANTAGES = [1.0, -1.0, 0.0, 2.0, 0.0, 0.5, 1.5, -0.5]
DISTINCT = (19 + 4 * 2) + (18 + 1) + (2 + 3)
HAS_REWRITES = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 11)


def with_images(family, model):
    """The fields, and each rollout's `multi_modal_inputs`."""
    pictures = vision.Pictures(family, ROLLOUTS)
    fields = as_fields([tuple(map(vision.with_placeholders, rollout)) for rollout in ROLLOUTS], ADVANTAGES)
    images = [pictures.of_row(row, slice(None)) for row in range(len(ROLLOUTS))]
    if family.startswith("qwen"):
        inputs = {name: values for name, values in pictures.inputs.items() if name != "pixel_values"}
        positions, _ = model.model.get_rope_index(
            fields["input_ids"], attention_mask=fields["attention_mask"], **inputs
        )
        fields["position_ids"] = torch.cat([fields["position_ids"][None], positions]).transpose(0, 1)
        for image in images:
            del image["mm_token_type_ids"]
            if image:
                image["images_seqlens"] = image["image_grid_thw"].prod(1)
    return fields, images


def assert_as_verl(stock, fused, fields, images):
    """Returns the metrics that only our engine has."""
    options = {"send": as_legacy_sends, "multi_modal_inputs": images, "temperature": 1.0}
    expected, got = (infer(worker, fields, **options)[0] for worker in (stock, fused))
    torch.testing.assert_close(got, expected * fields["response_mask"][:, : got.shape[1]])
    return assert_same_update(stock, fused, fields, mini_batch_size=len(fields), **options)
