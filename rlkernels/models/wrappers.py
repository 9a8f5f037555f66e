"""Reaches a model under DDP, FSDP, DeepSpeed, PEFT and `torch.compile`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

_WITHOUT_EFFECT = {
    "num_items_in_batch": "its own loss is not used; model_policy_loss takes normalizer",
    "output_router_logits": "its outputs are not returned; model_policy_loss takes router_loss_coef",
    **dict.fromkeys(("output_attentions", "output_hidden_states"), "its outputs are not returned"),
    **dict.fromkeys(("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"), "each row of input_ids must hold one sequence"),
}


class NoLogits(TypeError):
    """No trial can mend this."""


def causal_lm(model: nn.Module) -> Any:
    """The Transformers model under every wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, transformers.PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model must be a Transformers model or a wrapper of one; got {type(model).__name__}")
    if inner.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal language model; {type(inner).__name__} is an encoder-decoder")
    return inner


def has_head(model: nn.Module) -> bool:
    """A backbone or a classifier has none, and gives only its hidden states."""
    return (inner := causal_lm(model)).get_output_embeddings() is not None or inner.can_generate()


def check_head(model: nn.Module) -> None:
    if not has_head(model):
        name = type(causal_lm(model)).__name__
        raise TypeError(f"model must be a causal language model; {name} has no head over a vocabulary")


def logits_of(model: nn.Module, output: Any) -> Tensor:
    if not isinstance(logits := getattr(output, "logits", None), Tensor) or logits.dim() != 3:
        name = type(causal_lm(model)).__name__
        raise NoLogits(f"model must be a causal language model; {name} returns no logits of the shape [B, T, V]")
    return logits


def around(model: nn.Module) -> Iterator[nn.Module]:
    """The wrappers, from the outermost in."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            return
        yield module


def to_call(model: nn.Module) -> nn.Module:
    """`nn.DataParallel` would cut a packed row's one batch entry from its positions, so its module runs alone."""
    return next((wrapper.module for wrapper in around(model) if isinstance(wrapper, nn.DataParallel)), model)


def recomputes_without_a_graph(model: nn.Module) -> bool:
    """Reentrant checkpointing passes a gradient only to what a layer takes by position, and from what it returns."""
    for module in model.modules():
        settings = vars(module)
        if module.training and settings.get("gradient_checkpointing") and "_gradient_checkpointing_func" in settings:
            if getattr(settings["_gradient_checkpointing_func"], "keywords", {}).get("use_reentrant", True):
                return True
        elif getattr(settings.get("checkpoint_impl"), "name", None) == "REENTRANT":
            return True
    return False


def check_checkpointing(model: nn.Module) -> None:
    if recomputes_without_a_graph(model) and any(vars(module).get("is_kv_shared_layer") for module in model.modules()):
        raise ValueError(
            f"reentrant checkpointing would drop the gradient of the keys and values that the layers of "
            f"{type(causal_lm(model)).__name__} share; checkpoint with use_reentrant=False"
        )


def vocab_size(model: nn.Module) -> int:
    inner = causal_lm(model)
    return getattr(inner.get_input_embeddings(), "num_embeddings", None) or inner.config.get_text_config().vocab_size


def n_logits_at_most(model: nn.Module) -> int:
    return max(vocab_size(model), getattr(causal_lm(model).get_output_embeddings(), "out_features", 0))


def sample_ids(model: nn.Module, count: int) -> Tensor:
    """Ids from the middle of the vocabulary, since special tokens sit at its ends."""
    size = vocab_size(model)
    return torch.linspace(size // 8, size * 3 // 4, count, device="cpu").long()


def random_state(devices: list[torch.device]) -> list[bytes]:
    states = torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)
    return [state.numpy().tobytes() for state in states]


def accelerators(model: nn.Module, device: torch.device) -> list[torch.device]:
    """The devices besides the CPU on which a call with inputs on `device` may draw random numbers."""
    devices = {device, *(weight.device for weight in model.parameters())}
    return [each for each in devices if each.type not in ("cpu", "meta")]


def check_keywords(model: nn.Module, keywords: Mapping[str, object]) -> None:
    """A model swallows any keyword, and so would swallow a misspelt option of ours."""
    if not keywords:
        return
    for name, reason in _WITHOUT_EFFECT.items():
        if keywords.get(name) is not None:
            raise TypeError(f"{name} cannot be passed on to the model: {reason}")
    known = set(getattr(getattr(transformers.utils, "TransformersKwargs", None), "__annotations__", ()))
    for wrapper in around(model):
        known.update(getattr(wrapper, "special_peft_forward_args", ()))
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            known.update(inspect.signature(type(module).forward).parameters)
    if unknown := sorted(keywords.keys() - known):
        name = type(causal_lm(model)).__name__
        raise TypeError(f"{unknown[0]} is neither an option of this function nor an input of {name}")
