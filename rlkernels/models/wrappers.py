"""Reaches a model under DDP, FSDP, DeepSpeed, PEFT and `torch.compile`, and runs it without leaving a trace."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_Function = TypeVar("_Function", bound=Callable[..., Any])
_logger = logging.getLogger("rlkernels.integrations.transformers")
_logged: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_WITHOUT_EFFECT = {
    "num_items_in_batch": "its own loss is not used; model_policy_loss takes normalizer",
    "output_router_logits": "its outputs are not returned; model_policy_loss takes router_loss_coef",
    **dict.fromkeys(("output_attentions", "output_hidden_states"), "its outputs are not returned"),
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), "each row of input_ids must hold one sequence"),
}


def not_traced(function: _Function) -> _Function:
    """Planning depends on the data, so a compiled caller leaves it out. A compiled model still runs compiled."""
    return torch.compiler.disable(function)


def causal_lm(model: nn.Module) -> Any:
    """The Transformers model under every wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, transformers.PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model must be a Transformers model or a wrapper of one; got {type(model).__name__}")
    if inner.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal language model; {type(inner).__name__} is an encoder-decoder")
    return inner


def logits_of(model: nn.Module, output: Any) -> Tensor:
    if not isinstance(logits := getattr(output, "logits", None), Tensor) or logits.dim() != 3:
        name = type(causal_lm(model)).__name__
        raise TypeError(f"model must be a causal language model; {name} returns no logits of the shape [B, T, V]")
    return logits


def _wrappers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            return
        yield module


def to_call(model: nn.Module) -> nn.Module:
    """DDP is needed only for a graph; past it, a rank may make calls that the others do not.

    `nn.DataParallel` would cut a packed row's one batch entry from its positions, so its module runs alone.
    """
    skipped = nn.DataParallel if torch.is_grad_enabled() else (nn.DataParallel, DistributedDataParallel)
    return next((wrapper.module for wrapper in _wrappers(model) if isinstance(wrapper, skipped)), model)


def may_be_sharded(model: nn.Module) -> bool:
    """FSDP and ZeRO-3 gather weights in each call, so every rank must make as many calls as the others."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    replicated = any(isinstance(wrapper, DistributedDataParallel) for wrapper in _wrappers(model))
    return torch.distributed.get_world_size() > 1 and not replicated


def vocab_size(model: nn.Module) -> int:
    inner = causal_lm(model)
    return getattr(inner.get_input_embeddings(), "num_embeddings", None) or inner.config.get_text_config().vocab_size


def check_keywords(model: nn.Module, keywords: Mapping[str, object]) -> None:
    """A model swallows any keyword, and so would swallow a misspelt option of ours."""
    if not keywords:
        return
    for name, reason in _WITHOUT_EFFECT.items():
        if keywords.get(name) is not None:
            raise TypeError(f"{name} cannot be passed on to the model: {reason}")
    known = set(getattr(getattr(transformers.utils, "TransformersKwargs", None), "__annotations__", ()))
    for wrapper in _wrappers(model):
        known.update(getattr(wrapper, "special_peft_forward_args", ()))
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            known.update(inspect.signature(type(module).forward).parameters)
    if unknown := sorted(keywords.keys() - known):
        name = type(causal_lm(model)).__name__
        raise TypeError(f"{unknown[0]} is neither an option of this function nor an input of {name}")


def log_once(model: nn.Module, level: int, message: str) -> None:
    inner = causal_lm(model)
    if message not in (logged := _logged.setdefault(inner, set())):
        logged.add(message)
        _logger.log(level, "%s %s", type(inner).__name__, message)


def forward_slot(module: nn.Module) -> str:
    """Accelerate wraps `forward` to bring offloaded weights in, and keeps the real one under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """`forward` runs inside the module's hooks, where a sharded model's weights are whole."""
    slot = forward_slot(module)
    previous = vars(module).get(slot)
    vars(module)[slot] = forward
    try:
        yield
    finally:
        if previous is None:
            del vars(module)[slot]
        else:
            vars(module)[slot] = previous


def sample_ids(model: nn.Module, count: int, device: torch.device) -> Tensor:
    """Ids from the middle of the vocabulary, since special tokens sit at its ends."""
    size = vocab_size(model)
    return torch.linspace(size // 8, size * 3 // 4, count, device=device).long()


def accelerators(model: nn.Module, device: torch.device) -> list[torch.device]:
    """The devices besides the CPU on which a call with inputs on `device` may draw random numbers."""
    devices = {device, *(weight.device for weight in model.parameters())}
    return [each for each in devices if each.type not in ("cpu", "meta")]


@contextmanager
def checking(model: nn.Module, device: torch.device, keep_mode: bool = False) -> Iterator[None]:
    """For calls that the user did not ask for: no graph, no compilation, no dropout, no change of the random state."""
    in_training = [] if keep_mode else [module for module in model.modules() if module.training]
    devices = accelerators(model, device)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng(devices, device_type=(devices or [device])[0].type),
    ):
        try:
            for module in in_training:
                module.training = False
            yield
        finally:
            for module in in_training:
                module.training = True
            # Autocast would hand the weights that it cast without a graph to a later call that needs one.
            torch.clear_autocast_cache()


def failure(error: Exception) -> str:
    """Why a check could not run. Running out of memory says nothing about the model, so it is no verdict."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
