"""The step of test_step.py on a small Qwen3-VL, whose rollouts all look at one image. The vision tower trains too."""

from functools import partial

import pytest
import torch

from benchmarks import workloads
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE
from benchmarks.harness.section import Section
from benchmarks.test_step import ALONE, TINY, counts_of, each_alone, inputs_of, planned

IMAGE_ID, PATCH, MERGED_SIDE = 1, 16, 2
TOWER = {"depth": 2, "hidden_size": 128, "intermediate_size": 512, "num_heads": 4, "deepstack_visual_indexes": [0]}
SECTION = Section(
    "A whole step",
    "The image is 1,024 tokens of a Qwen3-VL, which has the same two layers and a vision tower of two more.",
    order=6,
)


def test_image_step(bench, quick):
    transformers = pytest.importorskip("transformers", minversion="5.2")
    text = workloads.dense_model(**TINY if quick else {}).config.to_dict() | {"model_type": "qwen3_vl_text"}
    third = text["head_dim"] // 8
    text["rope_parameters"] |= {"mrope_section": [2 * third, third, third]}
    tower = TOWER | {"out_hidden_size": text["hidden_size"], "patch_size": PATCH}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, image_token_id=IMAGE_ID)
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()

    side = 4 if quick else 64
    grid = torch.tensor([[1, side, side]], device=DEVICE)
    pixels = torch.randn(side**2, 3 * config.vision_config.temporal_patch_size * PATCH**2, device=DEVICE)
    image = [IMAGE_ID] * (side // MERGED_SIDE) ** 2
    rollouts = workloads.long_prompt(scale=1 / 64 if quick else 1, prompt=24)
    inputs = inputs_of([each._replace(prompt=image + each.prompt) for each in rollouts], text["vocab_size"])

    def inputs_for(ids):
        types = (ids == IMAGE_ID).int()
        return {
            "pixel_values": pixels.repeat(len(ids), 1),
            "image_grid_thw": grid.repeat(len(ids), 1),
            "mm_token_type_ids": types,
        }

    options = inputs_for(inputs[0].input_ids)
    contenders = [
        ours(partial(planned, model, options)),
        rival(ALONE, partial(each_alone, model, inputs_of_row=inputs_for)),
    ]
    check, counts = partial(assert_near, tolerance=1e-4), counts_of(model, options, inputs)
    bench("One image", Case(inputs, contenders, check, small_inputs=inputs, fresh_memory=True, counts=counts))
