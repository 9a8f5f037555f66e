"""What users attach to a model: adapters, hooks, and modules or forwards of their own.

Such code can read a whole row or its shape, and may act on certain tokens only, or at random. A comparison cannot vouch
for it, so it is trusted only if it is known to treat each token by itself.
"""

import functools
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
_TRUSTED_PACKAGES |= {"apex", "fla", "flash_attn", "mamba_ssm", "timm", "transformer_engine"}  # Transformers' own parts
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


def foreign_code(model: nn.Module, only_trained: bool = False) -> str | None:
    """The name of a module or a forward that belongs neither to the model's family nor to a trusted package.

    With `only_trained`, that of a module whose weights train. An adapter starts at zero, where it shows nothing.
    """
    modules = list(wrappers.causal_lm(model).modules())
    family = {
        _package(base) for kind in set(map(type, modules)) for base in kind.__mro__ if hasattr(base, "config_class")
    }

    def is_foreign(code: Any) -> bool:
        return code is not None and not _is_trusted(code) and _package(code) not in family

    # FSDP2 derives a class of its own from that of each module.
    kinds = {kind for kind in set(map(type, modules)) if any(map(is_foreign, _module_bases(kind)))}
    for module in modules:
        if type(module) in kinds and (not only_trained or any(each.requires_grad for each in module.parameters())):
            return name_of(type(module))
        if not only_trained and is_foreign(forward := vars(module).get("forward")):
            return name_of(forward)
    return None


def _module_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if issubclass(base, nn.Module)]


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
def watching(hooks: list[Hook], altering: set[int], is_alone: bool) -> Iterator[None]:
    """Adds to `altering` the id of each hook that changes what passes through it. One that only looks costs nothing.

    What it does to a gradient shows too late for another plan, and is an error unless the sequence `is_alone`.
    """
    hooks = [hook for hook in hooks if hook.id in hook.registry]
    try:
        for hook in hooks:
            hook.registry[hook.id] = _Watched(hook, altering, is_alone)
        yield
    finally:
        for hook in hooks:
            if hook.id in hook.registry:
                hook.registry[hook.id] = hook.function


@dataclass
class _Watched:
    hook: Hook
    altering: set[int]
    is_alone: bool

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *given: Any) -> Any:
        before = list(tensors_in(given))
        marks = [_mark(tensor) for tensor in before]
        earlier = [set(tensor._backward_hooks or ()) for tensor in before]
        returned = self.hook.function(module, *given)
        for tensor, known in zip(() if self.is_alone else before, earlier, strict=False):
            on_gradient: Any = tensor._backward_hooks or {}
            on_gradient |= {
                key: functools.partial(self._on_gradient, on_gradient[key]) for key in on_gradient.keys() - known
            }
        after = list(tensors_in(given))
        is_same = [*map(id, before)] == [*map(id, after)] and all(map(_is_unchanged, after, marks))
        # A hook returns nothing, or the last one or two things that it was given.
        passed_on = [[*map(id, tensors_in(given[start:]))] for start in range(len(given))]
        if not is_same or (returned is not None and [*map(id, tensors_in(returned))] not in passed_on):
            self.altering.add(self.hook.id)
        return returned

    def _on_gradient(self, function: Callable[[Tensor], Tensor | None], gradient: Tensor) -> None:
        mark = _mark(gradient)
        returned = function(gradient)
        if not (returned is None or returned is gradient) or not _is_unchanged(gradient, mark):
            self.altering.add(self.hook.id)
            raise RuntimeError(
                f"the hook {name_of(self.hook.function)} has changed the gradient of several sequences at once. Make "
                "it a backward hook of its module, or repeat the step: the sequences will then run one at a time"
            )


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
