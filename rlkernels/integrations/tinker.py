"""Losses for Tinker's `forward_backward_custom`. Tinker itself is never imported. See docs/tinker.md."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkernels.objectives import DPPO, PPO, Objective
from rlkernels.ops.rollouts.rollout_correction import Correction, rollout_correction
from rlkernels.ops.tokens.drift_stats import drift_stats
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.results import Metrics

__all__ = ["diagnostics", "make_loss", "token_terms"]

_DELTA = 0.15
_GRPO = PPO(epsilon=0.2)

_CustomLoss = Callable[[Sequence[Any], Sequence[Tensor]], tuple[Tensor, dict[str, float]]]


def make_loss(
    mode: str | Objective, delta: float = _DELTA, *, correction: Mapping[str, Any] | None = None
) -> _CustomLoss:
    """A function for `forward_backward_custom`: the loss summed over tokens, and the finite values of `diagnostics`.

    Args:
        mode: `"grpo"` (PPO at 0.8 and 1.2), `"dppo"` (with a ratio cap of 10), or any objective.
        delta: DPPO's δ, in the loss for `"dppo"` and in the metrics for every mode. A `DPPO` brings its own.
        correction: options of `rollout_correction`, such as `{"level": "token", "high": 2.0}`. Its weights then cover
            the gap between the sampler and the trainer, and the objective takes its ratio against the trainer, so that
            the gap is counted once. Its statistics join the metrics under `correction/`.

    Each datum is one sequence. Any object will do if the values of its `loss_fn_inputs` have `to_torch()`. The keys:
        logprobs: the sampler's log-probs.
        advantages: one value for each token, or a single value.
        mask: optional. It is non-zero at the tokens to train on. Without it, those are left out whose log-prob and
            advantage are both 0, as at a prompt or a tool's reply. A datum is refused if it would then train its
            prompt, or a token that Tinker's `weights` leave out.
        old_logprobs: optional, and read only with a correction. These are the trainer's log-probs before the first
            update on these rollouts, from `training_client.forward`. Without them the current log-probs take their
            place, so the ratio is 1 and no trust region can act.
        any other name: what a custom objective reads from `token.inputs`, as one value for each token or a single one.

    Tinker's built-in losses correspond to these objectives, where `low` and `high` are its `clip_low_threshold` and
    `clip_high_threshold`. They run on Tinker's servers, so the correspondence is not tested.
        importance_sampling: `ImportanceSampling()`
        ppo: `PPO(1 - low, high - 1)`
        cispo: `CISPO(ratio_cap=high, ratio_floor=low)`
        dro: `DRO(beta)`
    """
    objective = _objective(mode, delta)
    dppo = objective if isinstance(objective, DPPO) else DPPO(delta=delta)
    correct = None if correction is None else _corrector(correction)

    def loss_fn(data: Sequence[Any], logprobs: Sequence[Tensor]) -> tuple[Tensor, dict[str, float]]:
        packed = _Packed(data, logprobs)
        anchor, mask, weights, of_correction = packed.column("logprobs"), packed.mask(), None, {}
        if correct is not None:
            sampler, anchor = anchor, _trainers_anchor(packed, objective)
            weights, mask, stats = correct(anchor, sampler, mask, packed.cu_seqlens)
            of_correction = {f"correction/{name}": value for name, value in stats.to_dict().items()}
        tokens = packed.logprobs, anchor, packed.column("advantages", may_be_single=True), mask
        inputs = {name: packed.column(name, may_be_single=True) for name, _ in objective._inputs()}
        loss, _ = policy_loss(
            *tokens,
            objective=objective,
            reduction="token-sum",
            weights=weights,
            cu_seqlens=packed.cu_seqlens,
            inputs=inputs,
        )
        metrics = (_diagnostics(tokens, dppo) | of_correction).items()
        return loss, {name: float(value) for name, value in metrics if value is not None and math.isfinite(value)}

    return loss_fn


def token_terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    mode: str | Objective,
    delta: float = _DELTA,
) -> Tensor:
    """Each token's loss, which is 0 under the mask.

    The tensors are those of `policy_loss`, and `mode` and `delta` are those of `make_loss`. Advantages and masks may be
    integers, and float64 log-probs give float64 results.
    """
    objective = _objective(mode, delta)
    if delta != _DELTA and not isinstance(objective, DPPO):
        warnings.warn(f"delta is DPPO's threshold and has no effect on the terms of {mode!r}", stacklevel=2)
    return policy_loss(logprobs, old_logprobs, advantages, mask, objective=objective, reduction="none").loss


def diagnostics(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor | None, delta: float = _DELTA
) -> Metrics:
    """The values of `drift_stats` for the tensors of `policy_loss`, with None for a mean over no tokens, and two more.

    `grpo_clip_fraction` is the fraction of live tokens that PPO clips at 0.8 and 1.2. `dppo_removed_gradient_tokens` is
    the number of live tokens with a non-zero advantage that DPPO blocks at `delta`.
    """
    return _diagnostics((logprobs, old_logprobs, advantages, mask), DPPO(delta=delta))


def _diagnostics(tokens: tuple[Tensor, Tensor, Tensor, Tensor | None], dppo: DPPO) -> Metrics:
    stats = drift_stats(*tokens, dppo=dppo, ppo=_GRPO).to_dict()
    return {
        **stats,
        "grpo_clip_fraction": stats["ppo_clip_fraction"],
        "dppo_removed_gradient_tokens": stats["dppo_masked"],
    }


def _objective(mode: str | Objective, delta: float) -> Objective:
    if isinstance(mode, DPPO) and delta not in (_DELTA, mode._delta()):
        raise ValueError(f"delta={delta!r} contradicts {mode!r}; set it on the objective only")
    if isinstance(mode, Objective):
        return mode
    if mode not in ("grpo", "dppo"):
        raise ValueError(f"mode must be 'grpo', 'dppo' or an objective such as rlkernels.CISPO(); got {mode!r}")
    return _GRPO if mode == "grpo" else DPPO(delta=delta)


def _corrector(options: Mapping[str, Any]) -> Callable[..., Correction]:
    if not isinstance(options, Mapping):
        raise TypeError(f"correction must be a dict of rollout_correction's options; got {type(options).__name__}")
    options = dict(options)

    def correct(anchor: Tensor, sampler: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Correction:
        return rollout_correction(anchor, sampler, mask, cu_seqlens=cu_seqlens, **options)

    correct(torch.zeros(1), torch.zeros(1), None, None)  # a bad option fails here, before any paid forward pass
    return correct


def _trainers_anchor(packed: "_Packed", objective: Objective) -> Tensor:
    if any("old_logprobs" in datum.loss_fn_inputs for datum in packed.data):
        return packed.column("old_logprobs")
    if isinstance(objective, DPPO):
        warnings.warn(
            "with a correction and no loss_fn_inputs['old_logprobs'], DPPO sees no drift and masks nothing; "
            "leave the correction out to anchor DPPO on the sampler",
            stacklevel=3,
        )
    return packed.logprobs.detach()


class _Packed:
    """The tokens of all the data, end to end."""

    def __init__(self, data: Sequence[Any], logprobs: Sequence[Tensor]) -> None:
        if len(data) != len(logprobs):
            raise ValueError(
                f"each datum needs one tensor of log-probs; got {len(data)} data and {len(logprobs)} tensors"
            )
        if not len(data):
            raise ValueError("data must hold at least one datum")
        for index, row in enumerate(logprobs):
            if row.dim() != 1:
                raise ValueError(f"data[{index}] must have one target a position; its log-probs are {list(row.shape)}")
        self.data, self.logprobs, self._lengths = data, torch.cat(list(logprobs)), list(map(len, logprobs))
        self.cu_seqlens = torch.tensor([0, *itertools.accumulate(self._lengths)], device=self.logprobs.device)

    def column(self, key: str, *, may_be_single: bool = False) -> Tensor:
        rows = [self._read(index, key, may_be_single) for index in range(len(self.data))]
        return torch.cat(rows).to(self.logprobs.device)

    def mask(self) -> Tensor:
        return torch.cat([self._live(index).to(self.logprobs.device) for index in range(len(self.data))])

    def _live(self, index: int) -> Tensor:
        inputs = self.data[index].loss_fn_inputs
        if "mask" in inputs:
            return self._read(index, "mask") != 0
        sampled = self._read(index, "logprobs") != 0
        trained = self._read(index, "advantages", may_be_single=True) != 0
        if (trained & ~sampled)[:1].any():
            raise ValueError(
                f"data[{index}] starts with a log-prob of 0, as a prompt does, and its advantage would train that "
                "prompt; give it a mask, or an advantage for each token with 0 at the prompt"
            )
        weighted = self._read(index, "weights", may_be_single=True) != 0 if "weights" in inputs else trained
        if weighted.any() and (trained & ~weighted).any():  # all zeros are a placeholder for the forward pass
            raise ValueError(f"data[{index}] has an advantage where its weights are 0; weights are no mask, so add one")
        return sampled | trained

    def _read(self, index: int, key: str, may_be_single: bool = False) -> Tensor:
        """Checks each length here: once packed, errors in two data could cancel out and shift the tokens between."""
        inputs, length = self.data[index].loss_fn_inputs, self._lengths[index]
        name = f"data[{index}].loss_fn_inputs[{key!r}]"
        if key not in inputs:
            raise ValueError(f"{name} is missing; the datum has {', '.join(map(repr, inputs)) or 'no inputs'}")
        if not hasattr(inputs[key], "to_torch"):
            raise TypeError(f"{name} must have to_torch(), like tinker.TensorData; got {type(inputs[key]).__name__}")
        values = inputs[key].to_torch()
        if values.shape == (length,) or (may_be_single and values.shape in ((), (1,))):
            return values.expand(length)
        raise ValueError(f"{name} must have the log-probs' shape, [{length}]; got {list(values.shape)}")
