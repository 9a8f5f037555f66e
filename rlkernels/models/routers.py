"""The load-balancing loss of a mixture of experts."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import wrappers

# From the routers' outputs as `[tokens, layers, experts]`, which a dense model does not have.
BalancingLoss = Callable[[Tensor | None], Tensor]
_SWITCH_PARAMETERS = ["gate_logits", "num_experts", "top_k"]


def outputs_of(model: nn.Module, output: Any, n_rows: int) -> Tensor | None:
    """`[rows, positions, layers, experts]`, or None for a dense model."""
    layers: Sequence[Tensor] = getattr(output, "router_logits", None) or ()
    if not layers:
        return None
    if torch.is_grad_enabled() and wrappers.recomputes_without_a_graph(model):
        raise ValueError(
            "reentrant checkpointing would leave the routers' loss without a gradient; checkpoint with "
            "use_reentrant=False"
        )
    return torch.stack([logits.reshape(n_rows, -1, logits.shape[-1]).to(layers[0].device) for logits in layers], 2)


def joined(outputs: list[Tensor | None]) -> Tensor | None:
    return None if outputs[0] is None else torch.cat([each for each in outputs if each is not None])


def of_each(loss: BalancingLoss, outputs: Tensor | None, lengths: np.ndarray) -> Tensor:
    """The loss that each of several sequences would have by itself."""
    return torch.stack(
        [loss(each) for each in ([None] * len(lengths) if outputs is None else outputs.split(lengths.tolist()))]
    )


def own_loss(model: nn.Module) -> BalancingLoss:
    """By the formula of the model's family."""
    inner = wrappers.causal_lm(model)
    config, name = inner.config.get_text_config(), type(inner).__name__
    kinds = dict.fromkeys(kind for module in inner.modules() for kind in type(module).__mro__)
    formulas = (getattr(sys.modules.get(kind.__module__), "load_balancing_loss_func", None) for kind in kinds)
    formula = _mixtral_formula() if _gives_probabilities(config) else next(filter(None, formulas), None)
    if formula is None or [*inspect.signature(formula).parameters][:3] != _SWITCH_PARAMETERS:
        raise ValueError(f"router_loss_coef must be 0 for {name}, which has no load-balancing loss that we know")

    def loss(outputs: Tensor | None) -> Tensor:
        if outputs is None:
            raise ValueError(f"router_loss_coef must be 0 for {name}, which returns no router_logits")
        return _by_formula(formula, inner, outputs)

    return loss


def expert_use(model: nn.Module, outputs: Tensor | None, lengths: np.ndarray, device: torch.device) -> Tensor:
    """`[n, 2, experts]`: how often each of the sequences chose an expert, and the sum of its probabilities for it."""
    if outputs is None or not len(lengths):
        return torch.zeros(len(lengths), 2, 1 if outputs is None else outputs.shape[2], device=device)
    logits, top_k = _logits_and_top_k(wrappers.causal_lm(model), outputs)
    probabilities = logits.float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, logits.softmax(-1).topk(top_k).indices, 1)
    by_token = torch.stack([chosen.sum(1), probabilities.sum(1)], 1)
    return torch.stack([each.sum(0) for each in by_token.split(lengths.tolist())]).to(device)


def balancing_loss(use: Tensor, totals: Tensor | None = None) -> Tensor:
    """Mixtral's loss from a sum of `expert_use`. TRL takes it for every family, and 0 for a dense member of one.

    With `totals`, the sum over a whole batch, it is the part of that batch's loss that `use` makes up.
    """
    n_chosen, probability = (use if totals is None else totals).detach().unbind(-2)
    n_routings = probability.sum(-1).clamp(min=1)
    return use.shape[-1] * (n_chosen * use[..., 1, :]).sum(-1) / n_routings**2


def _by_formula(formula: Callable[..., Tensor], causal_lm: Any, outputs: Tensor) -> Tensor:
    if not len(outputs):
        return outputs.sum()
    logits, top_k = _logits_and_top_k(causal_lm, outputs)
    return formula(logits.unbind(1), logits.shape[2], top_k)


def _logits_and_top_k(causal_lm: Any, outputs: Tensor) -> tuple[Tensor, int]:
    config = causal_lm.config.get_text_config()
    if _gives_probabilities(config):
        return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log(), config.top_k_experts
    return outputs, vars(causal_lm).get("num_experts_per_tok") or config.num_experts_per_tok


def _gives_probabilities(config: Any) -> bool:
    """Gemma 4 does, and has no formula of its own."""
    return bool(getattr(config, "enable_moe_block", False))


def _mixtral_formula() -> Callable[..., Tensor]:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func
