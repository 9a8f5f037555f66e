"""Where a Transformers causal language model keeps its backbone and head, and what it does to the head's logits."""

from typing import Any

from torch import Tensor, nn

_SOFTCAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_MULTIPLIER_KEYS = ("logit_scale", "output_multiplier", "lm_head_multiplier")
_DIVISOR_KEYS = ("logits_scaling", "logits_mup_width_multiplier")


def backbone(model: Any) -> Any:
    # Llama 4's text model names a `base_model_prefix` that it does not have, and so passes for its own backbone.
    return getattr(model, "model", None) if model.base_model is model else model.base_model


def check_linear_head(model: Any) -> None:
    """Refuses a model whose logits are not the backbone's output times one matrix."""
    name, head = type(model).__name__, model.get_output_embeddings()
    for child_name, child in model.named_children():
        if child not in (head, backbone(model)) and next(child.parameters(), None) is not None:
            raise ValueError(f"{name} is not supported: its {child_name} is neither the backbone nor a linear lm_head")
    # PEFT's modules_to_save and trainable_token_indices wrap the layer, and expose the weight that is in use.
    layer = getattr(head, "original_module", head)
    if getattr(type(layer), "forward", None) is not nn.Linear.forward:
        raise ValueError(
            f"the lm_head of {name} must be a plain nn.Linear, neither quantised nor adapted; "
            f"got {type(layer).__name__}"
        )


def without_padding(config: Any, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The head's rows of the tokens that can be sampled."""
    if (n_sampled := getattr(config, "unpadded_vocab_size", None)) is None:
        return weight, bias
    return weight[:n_sampled], None if bias is None else bias[:n_sampled]


def softcap(config: Any) -> float | None:
    return _first_set(config, _SOFTCAP_KEYS)


def logit_scale(config: Any) -> float:
    if (multiplier := _first_set(config, _MULTIPLIER_KEYS)) is not None:
        return multiplier
    if (divisor := _first_set(config, _DIVISOR_KEYS)) is not None:
        # HyperCLOVA X multiplies under the name by which Granite divides.
        return divisor if config.model_type == "hyperclovax" else 1 / divisor
    return 1.0


def _first_set(config: Any, keys: tuple[str, ...]) -> float | None:
    return next((value for key in keys if (value := getattr(config, key, None)) is not None), None)
