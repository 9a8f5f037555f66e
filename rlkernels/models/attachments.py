"""What users attach to a model: adapters, hooks, and modules or forwards of their own.

Such code can read a whole row or its shape, and may act on certain tokens only, or at random. A comparison cannot vouch
for it, so it is trusted only if it is known to treat each token by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from rlkernels.models import wrappers

# These move, cast, shard or quantise what they are given, or are the model itself.
_TRUSTED_PACKAGES = {"accelerate", "bitsandbytes", "deepspeed", "kernels", "liger_kernel", "peft", "rlkernels"}
_TRUSTED_PACKAGES |= {"torch", "torchao", "transformers", "trl", "verl"}
_UNTRUSTED_NAME = "neftune"  # scales its noise by the row's length
# PEFT's methods that only change a weight, or scale a token's own activations.
_PER_TOKEN_ADAPTERS = {"ADALORA", "BOFT", "C3A", "FOURIERFT", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS"}
_PER_TOKEN_ADAPTERS |= {"OFT", "RANDLORA", "ROAD", "SHIRA", "TRAINABLE_TOKENS", "VBLORA", "VERA", "WAVEFT"}


def unproved_adapter(model: nn.Module) -> str | None:
    """PEFT's other methods are written for a padded batch."""
    for module in model.modules():
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
        for config in configs.values() if isinstance(configs, dict) else ():
            if getattr(config, "alora_invocation_tokens", None):
                return "activated LoRA"
            if (kind := getattr(config.peft_type, "value", config.peft_type)) not in _PER_TOKEN_ADAPTERS:
                return str(kind)
    return None


def foreign_code(model: nn.Module) -> str | None:
    """The name of a module or a forward that belongs neither to the model's family nor to a trusted package."""
    inner = wrappers.causal_lm(model)
    family = {_package(type(module)) for module in inner.modules() if hasattr(module, "config_class")}
    parts = [part for module in inner.modules() for part in (type(module), vars(module).get("forward")) if part]
    return next((name_of(part) for part in parts if not _is_trusted(part) and _package(part) not in family), None)


def backward_hook(model: nn.Module) -> str | None:
    """It runs too late for us to see what it does."""
    return next((name_of(hook.function) for hook in _untrusted(model, "backward_hooks", "backward_pre_hooks")), None)


class Hook(NamedTuple):
    registry: dict[int, Callable[..., Any]]
    id: int  # torch never uses one twice
    function: Callable[..., Any]


def hooks_on_logits(model: nn.Module) -> set[int]:
    """The ids of the hooks that are given the logits: those of the head, of what contains it, and of every module."""
    head = wrappers.causal_lm(model).get_output_embeddings()
    holders = [module for module in model.modules() if head in module.modules()]
    registries = [vars(global_hooks)["_global_forward_hooks"], *(module._forward_hooks for module in holders)]
    return {hook_id for registry in registries for hook_id in registry}


def forward_hooks(model: nn.Module) -> list[Hook]:
    return _untrusted(model, "forward_hooks", "forward_pre_hooks")


@contextmanager
def watching(hooks: list[Hook], altering: set[int]) -> Iterator[None]:
    """Adds to `altering` the id of each hook that changes what passes through it. One that only looks costs nothing."""
    hooks = [hook for hook in hooks if hook.id in hook.registry]
    try:
        for hook in hooks:
            hook.registry[hook.id] = _Watched(hook, altering)
        yield
    finally:
        for hook in hooks:
            if hook.id in hook.registry:
                hook.registry[hook.id] = hook.function


@dataclass
class _Watched:
    hook: Hook
    altering: set[int]

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *given: Any) -> Any:
        before = list(tensors_in(given))
        marks = [_mark(tensor) for tensor in before]
        returned = self.hook.function(module, *given)
        after = list(tensors_in(given))
        is_same = [*map(id, before)] == [*map(id, after)] and all(map(_is_unchanged, after, marks))
        # A hook returns nothing, or the last one or two things that it was given.
        passed_on = [[*map(id, tensors_in(given[start:]))] for start in range(len(given))]
        if not is_same or (returned is not None and [*map(id, tensors_in(returned))] not in passed_on):
            self.altering.add(self.hook.id)
        return returned


def _mark(tensor: Tensor) -> Tensor | int:
    """A tensor of inference mode does not count its changes."""
    return tensor.clone() if tensor.is_inference() else tensor._version


def _is_unchanged(tensor: Tensor, mark: Tensor | int) -> bool:
    return tensor._version == mark if isinstance(mark, int) else tensor.allclose(mark, 0, 0, equal_nan=True)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _untrusted(model: nn.Module, *kinds: str) -> list[Hook]:
    registries = [vars(global_hooks)[f"_global_{kind}"] for kind in kinds]
    registries += [vars(module)[f"_{kind}"] for module in model.modules() for kind in kinds]
    hooks = (Hook(registry, *entry) for registry in registries for entry in list(registry.items()))
    return [hook for hook in hooks if not _is_trusted(hook.function)]


def _is_trusted(code: Any) -> bool:
    return _package(code) in _TRUSTED_PACKAGES and _UNTRUSTED_NAME not in name_of(code).lower()


def _package(code: Any) -> str:
    return (getattr(_unwrapped(code), "__module__", None) or "").partition(".")[0]


def name_of(code: Any) -> str:
    code = _unwrapped(code)
    return getattr(code, "__name__", type(code).__name__)


def _unwrapped(code: Any) -> Any:
    """Through `functools.partial`, and torch's wrapper of a hook that is bound to its module."""
    inner = None if isinstance(code, type) else getattr(code, "func", None) or getattr(code, "hook", None)
    return code if inner is None else _unwrapped(inner)
