"""Reads a model's last hidden states. It needs no head, so it also serves a backbone or a classifier."""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from rlkernels.models import attachments, patches, wrappers
from rlkernels.models.distributed import replicas
from rlkernels.models.distributed.sharding import sharding_of
from rlkernels.models.head import Head, following, rows_at

# A compiled model would be compiled anew for each call's own list.
_this_thread = threading.local()


class StateReader:
    """Takes the place of `head.Reader`, and hands the work rows of hidden states without a head."""

    def call(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        places: np.ndarray,
        work: Callable[[Tensor, Head | None], tuple[Any, ...]],
    ) -> tuple[tuple[Any, ...], Any]:
        states, output = _last_states(model, {"use_cache": False, "return_dict": True} | inputs)
        rows = rows_at(states, inputs["input_ids"].shape[1], places)
        if rows.requires_grad and (replicas.is_replicated(model) or sharding_of(model).frees_weights):
            rows = following(rows, *attachments.tensors_in(output))
        return work(rows, None), output


def _last_states(model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """Those of the part that returns some last, and the output. `output_hidden_states` would keep every layer's."""
    inner = wrappers.causal_lm(model)
    if "logits_to_keep" in inspect.signature(type(inner).forward).parameters:
        inputs = inputs | {"logits_to_keep": 1}
    _this_thread.states = None
    try:
        with ExitStack() as stack:
            stack.enter_context(patches.with_a_pad_token(inner.config.get_text_config()))
            for part in inner.modules():
                if isinstance(part, transformers.PreTrainedModel) and part is not inner:
                    noting = functools.partial(_noting, patches.own_forward(part))
                    stack.enter_context(patches.replaced_forward(part, noting))
            _note(output := model(**inputs))
        states = _this_thread.states
    finally:
        del _this_thread.states
    if states is None or states.dim() != 3:
        raise wrappers.NoLogits(f"no part of {type(inner).__name__} returns a last_hidden_state of the shape [B, T, H]")
    return states, output


def _noting(forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    _note(output := forward(*args, **keywords))
    return output


@torch.compiler.disable
def _note(output: Any) -> None:
    if hasattr(_this_thread, "states") and (states := getattr(output, "last_hidden_state", None)) is not None:
        _this_thread.states = states
