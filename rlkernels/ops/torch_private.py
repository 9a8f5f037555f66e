"""Every use of a private torch API, each with the reason that no public one serves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_traced() -> bool:
    """Whether a graph is being recorded, or tensors are fake. Either way a kernel must be hidden in a custom op.

    No public function knows of `make_fx`. Modes that only watch, such as `FlopCounterMode`, do not count.
    """
    if is_dynamo_compiling():
        return True
    if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
        return False
    keys = torch._C._TorchDispatchModeKey
    if any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)):
        return True
    return torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None


def graph_is_retained() -> bool:
    """In a backward: whether saved tensors will be read again. Autograd does not pass `retain_graph` on."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saves_through_hooks() -> bool:
    """Whether saved-tensor hooks are set, as by activation checkpointing. They can be set but not read in public."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# Autograd gives such a gradient for `sgn` and other steps, and no public attribute tells it from a real one.
is_zero_without_memory: Callable[[Tensor], bool] = Tensor._is_zerotensor


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in a half precision. `get_capabilities` is new in torch 2.11."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = ("avx512_bf16", "amx_bf16", "bf16") if dtype is torch.bfloat16 else ("amx_fp16",)
        return any(map(torch.cpu.get_capabilities().get, features))
    return torch.cpu._is_avx512_bf16_supported() if dtype is torch.bfloat16 else torch.cpu._is_amx_fp16_supported()


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float | None, earlier: int | None
) -> Tensor:
    """Causal FlashAttention over packed sequences, with autograd. A token sees at most `earlier` tokens before it.

    The public `varlen_attn` is missing from torch 2.8, changes its keywords, and has a branch that goes to cuDNN.
    """
    window = {} if earlier is None else {"window_size_left": earlier, "window_size_right": 0}
    sequences, options = (offsets, offsets, longest, longest), {"scale": scale, **window}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, dropout_p=0.0, is_causal=True, return_debug_mask=False, **options
    )[0]


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler into every process."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> None:
    """`torch.compiler` has no graph break, and this one puts its reason into the error of `fullgraph=True`."""
    torch._dynamo.graph_break(msg=reason)
