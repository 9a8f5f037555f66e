"""Runs each prompt of a `generate()` once, and gives its cache to the rollouts that have that prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

_CACHE_NAMES = ("cache", "past_key_values")
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids")  # each is `[..., B, T]`
_SETTINGS = ("use_cache", "logits_to_keep", "return_dict")


@contextmanager
def shared_prefill(model: nn.Module) -> Iterator[None]:
    """Around one call of `generate()`. Sampling still sees every row, so it draws the same random numbers."""
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))

    def run_distinct(_: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        hooks.close()  # only the first forward is the prefill
        if args or (cache := _repeatable_cache(inner, inputs)) is None:
            return None
        per_token = {name: inputs[name] for name in _PER_TOKEN if inputs.get(name) is not None}
        distinct, place_of_row = _distinct_rows(list(per_token.values()))

        def repeat(_: nn.Module, __: Any, output: Any) -> None:
            hooks.close()
            cache.reorder_cache(place_of_row)
            output.logits = output.logits[place_of_row.to(output.logits.device)]

        hooks.enter_context(inner.register_forward_hook(repeat))
        return args, inputs | {name: values[..., distinct, :] for name, values in per_token.items()}

    with ExitStack() as hooks:
        hooks.enter_context(inner.register_forward_pre_hook(run_distinct, with_kwargs=True))
        yield


def _repeatable_cache(model: Any, inputs: dict[str, Any]) -> DynamicCache | None:
    """The cache, if the tokens alone fill it, it holds all of the model's state, and its batch can grow."""
    given = {name: value for name, value in inputs.items() if isinstance(value, Tensor) or value not in (None, {})}
    cache: Any = next((given.pop(name) for name in _CACHE_NAMES if name in given), None)
    if type(cache) is not DynamicCache or cache.offloading or not given.keys() <= {*_PER_TOKEN, *_SETTINGS}:
        return None
    mask = given.get("attention_mask", given["input_ids"])
    return cache if isinstance(mask, Tensor) and mask.dim() == 2 and not _may_keep_state_itself(model) else None


def _may_keep_state_itself(model: Any) -> bool:
    """RecurrentGemma keeps its recurrent state in its modules, and no test of ours has seen code from the Hub."""
    attributes = (attribute for module in model.modules() for attribute in vars(module).items())
    states = (value for name, value in attributes if name.endswith(("_state", "_states")))
    return model.is_remote_code() or any(isinstance(state, Tensor | None) for state in states)


def _distinct_rows(per_token: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One row of each kind, and for every row the place of its kind."""
    rows = torch.cat([values.movedim(-2, 0).flatten(1).long() for values in per_token], 1)
    kinds, place_of_row = rows.unique(dim=0, return_inverse=True)
    distinct = place_of_row.new_empty(len(kinds)).scatter_(0, place_of_row, torch.arange(len(rows), device=rows.device))
    return distinct, place_of_row
