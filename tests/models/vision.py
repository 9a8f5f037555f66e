"""Tiny vision-language models, and a batch with images as their processors lay it out."""

import functools

import torch

from tests.models.support import DELTA_RULE, IMAGE, SIZES, padded, tiny_llava, tiny_vision_model, with_long_memory

# A letter is an image of four tokens. There are a group, the same prompt with another image, an image behind another
# prefix, two images in a sequence, and text alone.
ROLLOUTS = [
    ([5, "a", 6, 7], [8, 9, 10, 11]),
    ([5, "a", 6, 7], [12, 13, 14, 15]),
    ([5, "a", 6, 7], [16, 17, 18, 19]),
    ([5, "b", 6, 7], [8, 9]),
    ([3, 4, "a", 6], [8]),
    ([5, "a", 6, "c", 7], [8, 9]),
    ([5, 6, 7], [8, 9, 10]),
]
ADVANTAGES = torch.tensor([1.0, -1.0, 0.0, 2.0, 0.0, 0.5, 1.5])
DISTINCT = (7 + 3 * 3) + 7 + 7 + 6 + 4
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
_TEXT = SIZES | {"num_attention_heads": 2, "head_dim": 8, "rope_parameters": _ROPE}
_TOWER = {"depth": 2, "hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 16, "num_heads": 1, "patch_size": 2}


def _qwen(family, text=_TEXT, **tower):
    return tiny_vision_model(family, text_config=text, vision_config=_TOWER | tower, image_token_id=IMAGE)


def _qwen3_5():
    text = {name: value for name, value in (SIZES | DELTA_RULE).items() if name != "family"}
    return with_long_memory(_qwen("qwen3_5", text, num_position_embeddings=16))


def _gemma_3():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tower |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    model = tiny_vision_model(
        "gemma3", text_config=SIZES, vision_config=tower, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


MODELS = {
    "llava": tiny_llava,
    "qwen2_vl": functools.partial(_qwen, "qwen2_vl", embed_dim=8, hidden_size=16),
    "qwen2_5_vl": functools.partial(_qwen, "qwen2_5_vl", fullatt_block_indexes=[1]),
    "qwen3_vl": functools.partial(_qwen, "qwen3_vl", deepstack_visual_indexes=[0], num_position_embeddings=16),
    "qwen3_5": _qwen3_5,
    "gemma3": _gemma_3,
}


def tower_of(model):
    return model.model.visual if hasattr(model.model, "visual") else model.model.vision_tower


class Pictures:
    def __init__(self, family, rollouts=ROLLOUTS):
        self._has_grid, self._types = family.startswith("qwen"), {"gemma3": "token_type_ids"}.get(family)
        self._types = "mm_token_type_ids" if self._has_grid else self._types
        self._by_row = [["abc".index(x) for x in (*prompt, *rest) if isinstance(x, str)] for prompt, rest in rollouts]
        shape, generator = (16, 24) if self._has_grid else (1, 3, 8, 8), torch.Generator().manual_seed(2)
        self.pixels = [torch.randn(shape, generator=generator) for _ in range(3)]
        self.batch = padded([tuple(map(with_placeholders, rollout)) for rollout in rollouts])
        self.inputs = self._inputs([image for images in self._by_row for image in images], self.batch.input_ids)

    def of_row(self, row, real):
        return self._inputs(self._by_row[row], self.batch.input_ids[row, real][None])

    def _inputs(self, images, input_ids):
        inputs = {self._types: (input_ids == IMAGE).int()} if self._types else {}
        if images:
            inputs["pixel_values"] = torch.cat([self.pixels[image] for image in images])
        if images and self._has_grid:
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 4, 4], [1, 2, 8]])[images]
        return inputs


def with_placeholders(items):
    return [token for item in items for token in ([IMAGE] * 4 if isinstance(item, str) else [item])]
