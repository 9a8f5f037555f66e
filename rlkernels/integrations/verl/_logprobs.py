"""Swaps `token_logprobs` in for verl's log-probs and entropy, which have no registry."""

import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from rlkernels._files.extras import require
from rlkernels.integrations.verl._swap import Swap
from rlkernels.ops.head.token_logprobs import token_logprobs

_Function = Callable[..., Tensor]


def _logprobs(logits: Tensor, labels: Tensor, inplace_backward: bool = False) -> Tensor:
    # verl's default is True, but its prefix grouper leaves it so and then takes the entropy of the same logits.
    return token_logprobs(logits, labels, inplace_backward=inplace_backward).logprobs


def _entropy(logits: Tensor) -> Tensor:
    any_ids = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
    entropy = token_logprobs(logits, any_ids, entropy=True).entropy
    assert entropy is not None
    return entropy


def _chunked_entropy(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """Chunks bound the size of verl's intermediates, and the kernel has none."""
    return _entropy(logits)


_FUSED: dict[str, _Function] = {
    "logprobs_from_logits": _logprobs,
    "entropy_from_logits": _entropy,
    "entropy_from_logits_with_chunking": _chunked_entropy,
}


def use_fused_logprobs() -> Swap:
    """Makes verl take its log-probs and entropy from `token_logprobs`, throughout this process.

    It is for runs that must keep verl's own engine. It replaces `logprobs_from_logits`, `entropy_from_logits` and
    `entropy_from_logits_with_chunking` in every module that holds them. verl's Megatron engine and `use_fused_kernels`
    do not use these functions.

    The results are float32, also for bf16 logits. Unlike verl's, the backward pass overwrites the logits only if the
    caller passes `inplace_backward=True`.

    Call it in each worker before the engine is built, as from a module that `model.external_lib` names. The result has
    `undo()` and is a context manager.
    """
    require("verl")
    from verl.utils import torch_functional

    swap = Swap()
    for name, fused in _FUSED.items():
        original = getattr(torch_functional, name)
        _rebind(name, original, fused)
        swap.callback(_rebind, name, fused, original)  # which also reaches the modules that are imported meanwhile
    return swap


def _rebind(name: str, old: _Function, new: _Function) -> None:
    """Engines import the functions by name, so each module that holds one is changed."""
    for module in list(sys.modules.values()):
        # Plain attribute access would wake lazily loaded modules.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new
