"""Finds the layouts of a batch that are exact for a model, by trying them against its own forward on a few tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import rotary, wrappers
from rlkernels.models.attention import NotATree, attending
from rlkernels.models.batch import to_device
from rlkernels.models.tree import Tree, plan_tree

# The sample: a long sequence, a shorter one that branches off it, and a stranger that comes first in the row.
_LONG, _SHARED, _SHORT, _STRANGER = 12, 3, 9, 2
# Of the mean relative error of the logits: a deep model in half precision has about 3 roundings, and float32 its sums.
_ROUNDINGS, _LEAST_TOLERANCE = 16, 1e-4
_BANNED_LOGIT = -1e4
# What may change in a module between two calls, and with it the verdict. The last two are PEFT's.
_SETTINGS = ("training", "p", "attention_dropout", "_disable_adapters", "_active_adapter")


class Verdict(NamedTuple):
    """Why each layout is not exact, or None if it is. Each needs the one before it."""

    against_padding: str | None
    against_packing: str | None
    against_sharing: str | None
    longest_sequence: float  # beyond these two, a packed row is not exact
    longest_row: float


_verdicts: WeakKeyDictionary[nn.Module, dict[int, Verdict]] = WeakKeyDictionary()


def find_verdict(model: nn.Module, device: torch.device, try_packing: bool) -> Verdict:
    inner = wrappers.causal_lm(model)
    state: list[Any] = [try_packing, inner.config.get_text_config()._attn_implementation]
    for module in model.modules():
        state += type(module), repr([*map(vars(module).get, _SETTINGS)])
    known = _verdicts.setdefault(inner, {})
    if (key := hash(tuple(state))) not in known:
        known[key] = _examine(model, device, try_packing)
    return known[key]


def tree_inputs(tree: Tree, device: torch.device) -> dict[str, Tensor]:
    ids, positions = to_device(tree.token_ids[None], device), to_device(tree.positions[None], device)
    # Without a mask, Transformers would read the positions as sequences that are merely packed.
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}


def _examine(model: nn.Module, device: torch.device, try_packing: bool) -> Verdict:
    with wrappers.checking(model, device):
        sample = _Sample(model, device)
        padding = _reason(sample.against_padding)
        packing = padding or (_reason(sample.against_packing) if try_packing else "the savings are turned off")
    sharing = packing
    if packing is None and any(module.training for module in model.modules()):
        with wrappers.checking(model, device, keep_mode=True):
            sharing = _reason(sample.against_sharing)
    # Llama 4 sharpens its attention by a token's index in the row, from an index that no small sample reaches.
    tuned = [vars(module) for module in model.modules() if vars(module).get("attn_temperature_tuning")]
    longest_row = min((settings["floor_scale"] - 1 for settings in tuned), default=float("inf"))
    return Verdict(padding, packing, sharing, rotary.longest_unscaled(model), longest_row)


def _reason(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except NotATree as error:
        return str(error)
    except Exception as error:
        return f"it failed on a sample ({wrappers.failure(error)})"


class _Sample:
    """Each check returns the reason why a layout is not exact, or None."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._ids = wrappers.sample_ids(model, 3 * _LONG, torch.device("cpu")).view(_LONG, 3).T.contiguous().numpy()
        self._ids[1, :_SHARED] = self._ids[0, :_SHARED]
        self._ids[2, 0] = self._ids[2, -1]  # in a tiny vocabulary, neighbouring ids of the sample are equal
        self._lengths = np.array([_LONG, _SHORT, _STRANGER])
        self._tolerance = _LEAST_TOLERANCE

    def against_padding(self) -> str | None:
        ids = to_device(self._ids[:2], self._device)
        hooks = [module.register_forward_hook(self._allow_for_precision) for module in self._model.modules()]
        try:
            self._short = self._alone(ids[1, :_SHORT])
        finally:
            for hook in hooks:
                hook.remove()
        mask = to_device(np.arange(_LONG) < self._lengths[:2, None], self._device)
        self._long, short = self._logits(input_ids=ids, attention_mask=mask)[:, -_LONG:]
        return None if self._agree(short[:_SHORT], self._short) else "padding changes its logits"

    def against_packing(self) -> str | None:
        """A tolerance that suits half precision would let a small leak pass, so two of the three tests are exact."""
        tree = plan_tree(self._ids.astype(np.int32), self._lengths, share=True)
        inputs = tree_inputs(tree, self._device)
        logits = self._on_tree(tree, inputs)
        if logits[_STRANGER:].isnan().any():
            return "it mixes tokens outside attention, as recurrent and convolutional layers do"
        long, short = (logits[to_device(tree.nodes[i, : self._lengths[i]], logits.device)] for i in (0, 1))
        if not (self._agree(long, self._long) and self._agree(short, self._short)):
            return "its logits change in a packed row"
        in_row_order = torch.arange(len(logits), device=self._device)[None]
        if torch.equal(self._on_tree(tree, inputs | {"position_ids": in_row_order})[_STRANGER:], logits[_STRANGER:]):
            return "it does not read position_ids"
        return None

    def against_sharing(self) -> str | None:
        before = self._random_state()
        self._alone(to_device(self._ids[1, :_SHORT], self._device))
        if all(map(torch.equal, before, self._random_state())):
            return None
        return "it draws random numbers in training mode, as dropout does"

    def _random_state(self) -> list[Tensor]:
        devices = wrappers.accelerators(self._model, self._device)
        return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]

    def _on_tree(self, tree: Tree, inputs: dict[str, Tensor]) -> Tensor:
        """The stranger's embeddings are NaN, which any path from one sequence to another carries along."""

        def poison(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
            embeddings[:, :_STRANGER] = torch.nan
            return embeddings

        embedding = wrappers.causal_lm(self._model).get_input_embeddings()
        with embedding.register_forward_hook(poison), attending(tree):
            return self._logits(**inputs)[0]

    def _alone(self, ids: Tensor) -> Tensor:
        return self._logits(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None])[0, -len(ids) :]

    def _logits(self, **inputs: Tensor) -> Tensor:
        output = wrappers.to_call(self._model)(**inputs, use_cache=False, return_dict=True)
        return wrappers.logits_of(self._model, output).float()

    def _allow_for_precision(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """The dtype that a model computes in is known only from its layers: a wrapper may autocast inside."""
        if isinstance(output, Tensor) and output.is_floating_point():
            dtype = output.dtype
            if dtype == torch.float32 and output.is_cuda and torch.backends.cuda.matmul.allow_tf32:
                dtype = torch.float16  # as many digits as TF32
            self._tolerance = max(self._tolerance, _ROUNDINGS * torch.finfo(dtype).eps)

    def _agree(self, logits: Tensor, own: Tensor) -> bool:
        allowed = (own > _BANNED_LOGIT).all(0)
        logits, own = (x[:, allowed] - x[:, allowed].mean(1, keepdim=True) for x in (logits, own))
        return bool((logits - own).norm(dim=1).mean() <= self._tolerance * own.norm(dim=1).mean())
