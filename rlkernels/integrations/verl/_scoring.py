"""The log-probs and entropy of one of verl's micro-batches, without the logits."""

from typing import Any

import torch
from torch import Tensor
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.utils.ulysses import slice_input_tensor

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.models.layouts import find_verdict
from rlkernels.models.scoring import score_batch, score_outputs
from rlkernels.results import TokenScores

_LEAST_TEMPERATURE = 1e-8  # verl's


def model_output(engine: Any, micro_batch: Any, needs_gradient: Tensor | None) -> dict[str, Tensor]:
    """As verl's engine gives it: nested like `input_ids`, with position t about token t + 1."""
    nested_ids = micro_batch["input_ids"]
    input_ids, offsets = padded(nested_ids), nested_ids.offsets()
    real = torch.arange(input_ids.shape[1], device=input_ids.device) < offsets.diff()[:, None]
    scored = _scored(micro_batch, real)
    temperature = micro_batch["temperature"]
    if isinstance(temperature, Tensor):
        temperature = temperature.float().clamp(min=_LEAST_TEMPERATURE)[:, None]
    else:
        temperature = max(float(temperature), _LEAST_TEMPERATURE)
    options = {
        "temperature": temperature,
        "entropy": bool(get_non_tensor_data(micro_batch, "calculate_entropy", False)),
    }

    if _can_share_prompts(engine, input_ids.device):
        scores, _ = score_batch(engine.module, input_ids, real, scored, {}, needs_gradient=needs_gradient, **options)
        rows = {name: values[real].roll(-1) for name, values in _by_name(scores).items()}
    else:
        targets = input_ids.where(scored, IGNORED_ID).roll(-1, 1)
        rows = _in_verls_layout(engine, micro_batch, targets, real, options)
    return {name: torch.nested.nested_tensor_from_jagged(values, offsets) for name, values in rows.items()}


def padded(values: Any) -> Tensor:
    """verl's v1 trainer sends nested tensors where the legacy one sends padded ones."""
    if not values.is_nested:
        return values
    lengths = values.offsets().diff()
    return values.to_padded_tensor(0, (len(lengths), int(lengths.max())))


def _scored(micro_batch: Any, real: Tensor) -> Tensor:
    """The live tokens of the responses, or, in a batch that has no responses, every token that follows another."""
    if "response_mask" not in micro_batch or "prompts" not in micro_batch:
        return real & (real.cumsum(1) > 1)
    prompts = micro_batch["prompts"]
    starts = (
        prompts.offsets().diff() if prompts.is_nested else micro_batch["attention_mask"][:, : prompts.shape[1]].sum(1)
    )
    rows, columns = padded(micro_batch["response_mask"]).nonzero(as_tuple=True)
    return torch.zeros_like(real).index_put_((rows, starts[rows] + columns), real.new_ones(()))


def _can_share_prompts(engine: Any, device: torch.device) -> bool:
    """The ranks must make the same calls, so this depends on the model and the settings, and never on the batch."""
    config = engine.model_config.hf_config
    # verl rewrites the forward of multimodal models, around inputs and positions that it prepares itself.
    if engine.use_ulysses_sp or engine.pad_to_length or config.get_text_config() is not config:
        return False
    return find_verdict(engine.module, device, try_packing=True).against_packing is None


def _in_verls_layout(
    engine: Any, micro_batch: Any, targets: Tensor, real: Tensor, options: dict[str, Any]
) -> dict[str, Tensor]:
    inputs, layout = engine.prepare_model_inputs(micro_batch)
    if not get_non_tensor_data(micro_batch, "use_remove_padding", True):
        scores, _ = score_outputs(engine.module, inputs, targets, **options)
        return {name: values[real] for name, values in _by_name(scores).items()}

    targets = torch.nn.functional.pad(targets[real], (0, layout["pad_size"]), value=IGNORED_ID)[None]
    if engine.use_ulysses_sp:
        targets = slice_input_tensor(targets, dim=1, padding=False)
    if isinstance(options["temperature"], Tensor):
        options = options | {"temperature": layout["temperature_rmpad"].clamp(min=_LEAST_TEMPERATURE)[None]}
    scores, _ = score_outputs(engine.module, inputs, targets, **options)
    return {name: engine._gather_and_unpad_packed(row[0], layout["pad_size"]) for name, row in _by_name(scores).items()}


def _by_name(scores: TokenScores) -> dict[str, Tensor]:
    return {"log_probs": scores.logprobs} | ({} if scores.entropy is None else {"entropy": scores.entropy})
