"""The public functions on a whole model, and those that only our hosts call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkernels.models import dispatch, patches, wrappers
from rlkernels.models.dispatch import RunOptions
from rlkernels.models.distributed import pooled
from rlkernels.models.distributed.pool import Pool
from rlkernels.models.distributed.sharding.deepspeed import drops_earlier_backwards
from rlkernels.models.divergence import BatchDivergence
from rlkernels.models.images import PixelParts
from rlkernels.models.layouts import Layout, lowest
from rlkernels.models.loss import BatchLoss, Step, needs_backward
from rlkernels.models.probe import Probe
from rlkernels.models.readout import Readout, ScoreOptions
from rlkernels.models.routers import balancing_loss
from rlkernels.models.run import Work
from rlkernels.models.scoring import (
    LossOfScores,
    backward_of_scores,
    checked_batch,
    read_positions,
    score_outputs,
    scores_of,
    states_of,
)
from rlkernels.objectives import KLPenalty, Objective
from rlkernels.ops.distributed.collectives import Group
from rlkernels.ops.head.linear_divergence import DivergenceOptions, ScoredDivergence
from rlkernels.ops.head.loss import LossOptions
from rlkernels.results import ScoredLoss, TokenScores

__all__ = [
    "COST_OF_TWO_PASSES",
    "PixelParts",
    "Pool",
    "Readout",
    "ScoreOptions",
    "Step",
    "Work",
    "backward_of_batch",
    "balancing_loss",
    "can_be_divided",
    "depends_on_tokens_alone",
    "divergence_of_batch",
    "drops_earlier_backwards",
    "measure_head",
    "model_divergence",
    "model_hidden_states",
    "model_logprobs",
    "model_policy_backward",
    "model_policy_loss",
    "needs_backward",
    "read_positions",
    "reason_against_packing",
    "reason_against_sharing",
    "score_batch",
    "score_outputs",
]

# A forward and its backward take as long as three forwards, and a forward ahead of them makes it four.
COST_OF_TWO_PASSES = 4 / 3


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    max_tokens: int | None = None,
    group: "Group | None" = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    needs_gradient: Tensor | None = None,
    float32_head: bool = False,
    savings: bool = True,
    scratch_bytes: int | None = None,
    backend: str | None = None,
    **model_inputs: Any,
) -> TokenScores:
    """The log-probs that the model's own forward gives on each unpadded sequence, with each distinct token run once.

    Every result has the shape of `input_ids`: position t is about token t, given the tokens before it. Positions that
    are not scored hold 0. You may score other batches before the backward.

    Each saving is first tried against the model's own forward, which changes neither the model nor the random state.
    The logger `rlkernels.integrations.transformers` reports the chosen path once, at INFO if no saving was lost. On a
    GPU, the host waits once to plan the batch, and once in each forward to verify what the model does to its logits.

    Args:
        model: a causal or vision-language model, with the wrappers that you would call it through.
        input_ids: `[B, T]`, with one sequence in each row. The ids under the padding may be anything.
        attention_mask: non-zero at real tokens. Padding may be on either side.
        mask: non-zero at the tokens to score; by default every real token but a sequence's first. It is an error to
            score padding, or a first token, which nothing predicts.
        max_tokens: cuts the batch into calls, as in `model_policy_backward`. It needs `torch.no_grad()`.
        group: pools the sequences of these ranks, as in `model_policy_backward`. It needs `torch.no_grad()` too.
        temperature: a number, one value a token, or one a sequence as `[B, 1]`.
        entropy: also return the entropy at each position.
        extra_ids: `[B, T, K]` more ids to score at each position.
        support_ids: `[B, T, K]`, padded with −100. The softmax is over these ids and the token itself.
        needs_gradient: `[B]`. Where it is 0 the sequence runs without a graph, and its results are constants. Such
            sequences get a forward of their own, unless repeating a shared prefix would cost more than their backward.
        float32_head: multiply by the head in float32, whatever the model's dtype and autocast.
        savings: False pads the batch, and gives every sequence a graph.
        scratch_bytes: bounds the head's tiles, as in `linear_logprobs`.
        backend: that of the head and the loss: `cpu`, `triton` or `reference`; by default the fastest for the device.
        model_inputs: go to the model, such as `pixel_values`, as its processor returns them for the whole batch.
            One with an entry for each token has the layout of `input_ids`. A name that the model does not know is an
            error, and so is one that could have no effect, such as `output_hidden_states`.
    """
    wrappers.check_keywords(model, model_inputs)
    options = ScoreOptions(temperature, entropy, extra_ids, support_ids, scratch_bytes, backend)
    run = RunOptions(max_tokens, savings, float32_head, with_graph=_builds_a_graph(model, max_tokens, group))
    if group is not None:
        return pooled.scores_in_group(model, input_ids, attention_mask, mask, model_inputs, options, run, group)
    batch = checked_batch(model, input_ids, attention_mask, mask, needs_gradient, model_inputs, options)
    return scores_of(model, input_ids, batch, options, run)[0]


def model_policy_loss(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    *,
    objective: Objective,
    entropy_coef: float = 0.0,
    router_loss_coef: float = 0.0,
    top_ids: Tensor | None = None,
    top_logprobs: Tensor | None = None,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    kl_penalty: KLPenalty | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    float32_head: bool = False,
    savings: bool = True,
    scratch_bytes: int | None = None,
    backend: str | None = None,
    **model_inputs: Any,
) -> ScoredLoss:
    """`policy_loss` of `model_logprobs`, with no backward for the sequences that cannot have a gradient.

        loss, stats, scores = model_policy_loss(
            model, input_ids, attention_mask, old_logprobs, advantages, mask, objective=rk.DPPO()
        )

    The whole batch awaits your backward; `model_policy_backward` bounds that memory. Per-token inputs and results have
    the shape of `input_ids`: position t is about token t. `scores` covers every scored token and carries no gradient.
    If no sequence has a gradient, the backward still reaches every parameter, with zeros, so that ranks stay in step.

    Args:
        old_logprobs: those of the policy that sampled the tokens. With `Reinforce` it may be None. On a model's first
            call, it is an error if they fit far better when shifted by one token.
        advantages: one for each token, or one for each sequence.
        mask: non-zero at the tokens to train on.
        objective: `DPPO()`, `PPO()` or another objective, such as one from `custom_objective`.
        entropy_coef: subtracts this times the entropy, which is reduced and normalised as the loss is.
        router_loss_coef: adds this times the load-balancing loss of a mixture of experts, over all real tokens.

    The other arguments are those of `linear_policy_loss` and `model_logprobs`.
    """
    wrappers.check_keywords(model, model_inputs)
    scoring = ScoreOptions(temperature, entropy, extra_ids, support_ids, scratch_bytes, backend)
    loss = LossOptions(
        old_logprobs=old_logprobs,
        advantages=advantages,
        objective=objective,
        entropy_coef=entropy_coef,
        top_ids=top_ids,
        top_logprobs=top_logprobs,
        reduction=reduction,
        normalizer=normalizer,
        weights=weights,
        divergence=divergence,
        ref_logprobs=ref_logprobs,
        kl_penalty=kl_penalty,
        inputs=inputs,
    )
    run = RunOptions(None, savings, float32_head, with_graph=torch.is_grad_enabled())
    return BatchLoss(model, input_ids, attention_mask, mask, model_inputs, scoring, loss, router_loss_coef).with_graph(
        run
    )


def model_policy_backward(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    *,
    objective: Objective,
    max_tokens: int,
    group: "Group | None" = None,
    score_all: bool = True,
    backward: Callable[[Tensor], object] = Tensor.backward,
    entropy_coef: float = 0.0,
    router_loss_coef: float = 0.0,
    top_ids: Tensor | None = None,
    top_logprobs: Tensor | None = None,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    kl_penalty: KLPenalty | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    float32_head: bool = False,
    savings: bool = True,
    scratch_bytes: int | None = None,
    backend: str | None = None,
    **model_inputs: Any,
) -> Step:
    """Adds the gradient of `model_policy_loss` to `.grad`, for all the rollouts of an optimiser step.

        step = model_policy_backward(
            model, input_ids, attention_mask, old_logprobs, advantages, mask, objective=rk.DPPO(), max_tokens=16_384
        )
        optimizer.step()

    It cuts the batch into calls of the model. A shared prefix runs once, and is held while the sequences that branch
    off it run in later calls. An error that comes after the first backward has a note that `.grad` is partial.

    Args:
        max_tokens: at no time do more tokens than this await their backward, or than the longest sequence has.
        group: the data-parallel ranks, which must all make this call with the same options. Their rollouts are dealt
            out again, so that a prefix is shared between them and they finish together. The normaliser, the loss, the
            statistics and the work are then those of all their rollouts, for gradients that are averaged over the
            ranks. Each rank gets the scores of its own rollouts.
        score_all: False does not run the rollouts that can give no gradient. The gradient and the normaliser stay the
            same; their scores are 0, and the statistics leave them out.
        backward: runs the backward of each call's loss, such as `lambda loss: scaler.scale(loss).backward()`.
        router_loss_coef: adds this times the mean, over the sequences, of each one's own load-balancing loss. Unlike a
            loss over all tokens of a call, that does not depend on how the batch is cut.
        reduction: with `none`, the gradient is that of the sum of the terms.

    The other arguments are those of `model_policy_loss`.

    Returns:
        `(loss, stats, scores, work)`, for the whole batch and without a graph.
    """
    wrappers.check_keywords(model, model_inputs)
    scoring = ScoreOptions(temperature, entropy, extra_ids, support_ids, scratch_bytes, backend)
    loss = LossOptions(
        old_logprobs=old_logprobs,
        advantages=advantages,
        objective=objective,
        entropy_coef=entropy_coef,
        top_ids=top_ids,
        top_logprobs=top_logprobs,
        reduction=reduction,
        normalizer=normalizer,
        weights=weights,
        divergence=divergence,
        ref_logprobs=ref_logprobs,
        kl_penalty=kl_penalty,
        inputs=inputs,
    )
    run = functools.partial(RunOptions.of_step, model, backward, max_tokens, savings, float32_head, score_all)
    batch = model, input_ids, attention_mask, mask, model_inputs, scoring, loss, router_loss_coef
    if group is not None:
        return pooled.step_in_group(*batch, run, backward, group)
    return BatchLoss(*batch).backward(run(), backward)


def model_hidden_states(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    max_tokens: int | None = None,
    savings: bool = True,
    **model_inputs: Any,
) -> Tensor:
    """The last hidden states of the model's own forward on each unpadded sequence, with each distinct token run once.

        values = value_head(model_hidden_states(critic, input_ids, attention_mask))

    Position t holds the state *at* token t, which has seen that token and predicts the next. The result is
    `[B, T, H]`, and 0 outside `mask`. Under DDP or sharding, the model's own head gets a gradient of zero, since the
    wrapper waits for one.

    Args:
        model: a causal or vision-language model, its backbone or a classifier on it, with its wrappers.
        mask: non-zero where a state is wanted; by default at every real token. What follows a sequence's last such
            position need not run.

    The other arguments are those of `model_logprobs`.
    """
    wrappers.check_keywords(model, model_inputs)
    run = RunOptions(max_tokens, savings, with_graph=_builds_a_graph(model, max_tokens, remedy="leave max_tokens out"))
    batch = checked_batch(model, input_ids, attention_mask, mask, None, model_inputs, ScoreOptions(), reads_states=True)
    return states_of(model, batch, run)


def model_divergence(
    model: nn.Module,
    other: nn.Module | None,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    metric: str,
    beta: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: str = "none",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    max_tokens: int | None = None,
    backward: bool | Callable[[Tensor], object] = False,
    float32_head: bool = False,
    savings: bool = True,
    scratch_bytes: int | None = None,
    backend: str | None = None,
    **model_inputs: Any,
) -> Tensor:
    """`linear_divergence` of two models' own forwards, with each distinct token run once in each.

        loss = model_divergence(
            student, teacher, input_ids, attention_mask, mask,
            metric="reverse_kl", reduction="token-mean", max_tokens=16_384, backward=True,
        )
        optimizer.step()

    Position t is about the two distributions that token t is drawn from, as in `model_logprobs`. Only `model` gets a
    gradient. Both make the same calls, so a saving is used only if it is exact for both. If either is scored from its
    own logits, those of both are held for one call.

    Args:
        other: a model with the same vocabulary and of any width, with its wrappers. It gets the same inputs. None
            stands for `model` with its PEFT adapter turned off.
        max_tokens: cuts the batch into calls, as in `model_policy_backward`. It needs `backward` or `torch.no_grad()`.
        backward: True adds the gradient to `.grad` call by call, and the result then has no graph. A function runs
            each of those backwards, as in `model_policy_backward`. It needs `max_tokens`. With `reduction="none"`, the
            gradient is that of the sum.

    The other arguments are those of `linear_divergence` and `model_logprobs`.
    """
    options = DivergenceOptions(
        metric, beta, temperature, reduction, normalizer, weights, scratch_bytes=scratch_bytes, backend=backend
    )
    how: dict[str, Any] = {"max_tokens": max_tokens, "savings": savings, "float32_head": float32_head}
    if backward is not False:
        how["backward"] = Tensor.backward if backward is True else backward
    return divergence_of_batch(model, other, input_ids, attention_mask, mask, model_inputs, options, **how)[0].value


def divergence_of_batch(
    model: nn.Module,
    other: nn.Module | None,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: dict[str, Any],
    options: DivergenceOptions,
    *,
    max_tokens: int | None = None,
    backward: Callable[[Tensor], object] | None = None,
    last_backward: Callable[[Tensor], object] | None = None,
    savings: bool = True,
    float32_head: bool = False,
) -> tuple[ScoredDivergence, Work]:
    """`model_divergence` with what a trainer logs, and both models' work. See `backward_of_batch` too."""
    divergence = BatchDivergence(model, other, input_ids, attention_mask, mask, model_inputs, options)
    if backward is None:
        with_graph = _builds_a_graph(model, max_tokens, remedy="pass backward=True")
        return divergence.forward(RunOptions(max_tokens, savings, float32_head, with_graph=with_graph))
    if max_tokens is None:
        raise ValueError("backward runs under a budget, so it needs max_tokens")
    run = RunOptions.of_step(model, backward, max_tokens, savings, float32_head, score_all=True)
    return divergence.backward(run, backward, last_backward)


def score_batch(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: dict[str, Any],
    *,
    max_tokens: int | None = None,
    expert_use: bool = False,
    needs_gradient: Tensor | None = None,
    savings: bool = True,
    float32_head: bool = False,
    **options: Any,
) -> tuple[TokenScores, Tensor | None, Work]:
    """`model_logprobs` with its work. `expert_use` asks for what `balancing_loss` needs of each sequence."""
    wanted, with_graph = ScoreOptions(**options), _builds_a_graph(model, max_tokens)
    run = RunOptions(max_tokens, savings, float32_head, with_routers=expert_use, with_graph=with_graph)
    batch = checked_batch(model, input_ids, attention_mask, mask, needs_gradient, model_inputs, wanted)
    return scores_of(model, input_ids, batch, wanted, run)


def backward_of_batch(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: dict[str, Any],
    loss_of: LossOfScores,
    *,
    max_tokens: int,
    score_all: bool = True,
    backward: Callable[[Tensor], object] = Tensor.backward,
    last_backward: Callable[[Tensor], object] | None = None,
    expert_use: bool = False,
    needs_gradient: Tensor | None = None,
    savings: bool = True,
    float32_head: bool = False,
    **options: Any,
) -> tuple[TokenScores, Work]:
    """`model_policy_backward` for a host's own loss, which must be a sum over the sequences.

    `loss_of(sequences, scores, expert_use)` returns the share of the sequences that a call has finished. It may be
    asked again for the same ones if the batch is planned anew, which happens only before the first backward.
    `last_backward` takes the place of `backward` in the step's last one, where a wrapper may reduce the gradients.
    """
    wanted = ScoreOptions(**options)
    run = RunOptions.of_step(model, backward, max_tokens, savings, float32_head, score_all)._replace(
        with_routers=expert_use
    )
    batch = checked_batch(model, input_ids, attention_mask, mask, needs_gradient, model_inputs, wanted)
    return backward_of_scores(model, input_ids, batch, wanted, run, loss_of, backward, last_backward)


def reason_against_packing(
    model: nn.Module, device: torch.device, longest: int = 0, in_hosts_row: bool = True
) -> str | None:
    """Why sequences of up to `longest` tokens would not each get their own result in one row, or None if they would."""
    if in_hosts_row and patches.has_recurrent_layers(wrappers.causal_lm(model)):
        return "its recurrent or convolutional layers would run from one sequence into the next"
    tried = dispatch.best_layout(model, device, Layout.PACKED)
    layout, reason = lowest(tried, dispatch.limit_of_length(model, longest))
    return reason if layout < Layout.PACKED else None


def reason_against_sharing(model: nn.Module, device: torch.device) -> str | None:
    """Why sequences cannot share a prefix, or None if they can."""
    layout, reason = dispatch.best_layout(model, device, Layout.SHARED)
    return reason if layout < Layout.SHARED else None


def can_be_divided(model: nn.Module, input_ids: Tensor, attention_mask: Tensor, model_inputs: dict[str, Any]) -> bool:
    """Whether we can tell each sequence's part of `model_inputs`, without which the batch needs one padded call."""
    if not model_inputs:
        return True
    batch = checked_batch(model, input_ids, attention_mask, None, None, model_inputs, ScoreOptions())
    return not batch.further.indivisible


def depends_on_tokens_alone(model: nn.Module, device: torch.device) -> bool:
    """Whether it draws no random numbers, and nothing is attached to it that could tell two equal rows apart."""
    dispatch.best_layout(model, device, Layout.PACKED)
    return Probe.of(model).treats_equal_rows_alike(model, device)


def measure_head(model: nn.Module, device: torch.device) -> None:
    """Under eager attention, for a host whose own attention function cannot take a plain sample."""
    with patches.eager_attention(wrappers.causal_lm(model)):
        dispatch.run_outside_a_plan(model, device, float32_head=False, call=lambda reader: None)


def _builds_a_graph(
    model: nn.Module, max_tokens: int | None, group: "Group | None" = None, remedy: str = "use model_policy_backward"
) -> bool:
    if (max_tokens is None and group is None) or not torch.is_grad_enabled():
        return torch.is_grad_enabled()
    if any(weight.requires_grad for weight in model.parameters()):
        fault = "group cannot pool" if max_tokens is None else "max_tokens cannot bound"
        raise ValueError(f"{fault} scores that await your backward; score under torch.no_grad(), or {remedy}")
    return False
