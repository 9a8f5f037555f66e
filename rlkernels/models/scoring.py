"""Scores of a batch, and a step on a loss that the caller computes from them."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.models import routers, step, wrappers
from rlkernels.models.batch import Sequences, check_ids, read_batch, to_device
from rlkernels.models.dispatch import RunOptions, run_batch, run_outside_a_plan
from rlkernels.models.distributed import replicas
from rlkernels.models.head import Head, Reader, rows_at
from rlkernels.models.inputs import FurtherInputs
from rlkernels.models.layers import held
from rlkernels.models.readout import Readout, ScoreOptions, Targets, detached, in_batch, spread
from rlkernels.models.run import Finished, Read, Runner, Work
from rlkernels.results import TokenScores

# From the indices of some sequences, their `[n, T]` scores, and their `expert_use` if that was asked for.
LossOfScores = Callable[[Tensor, TokenScores, Tensor | None], Tensor]


def checked_batch(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    needs_gradient: Tensor | None,
    model_inputs: Mapping[str, Any],
    options: ScoreOptions,
    extra_name: str = "extra_ids",
    reads_states: bool = False,
) -> Sequences:
    if not reads_states:
        wrappers.check_head(model)
    given = {name: value for name, value in model_inputs.items() if value is not None}
    batch = read_batch(input_ids, attention_mask, mask, needs_gradient, given, wrappers.vocab_size(model), reads_states)
    if given:
        batch = batch._replace(further=FurtherInputs.of(model, given, input_ids, attention_mask, batch.token_ids))
    options.check(input_ids, extra_name)
    options.check_values(batch, wrappers.n_logits_at_most(model), extra_name)
    return batch


@torch.compiler.disable  # planning depends on the data; a compiled model still runs compiled
def scores_of(
    model: nn.Module, input_ids: Tensor, batch: Sequences, options: ScoreOptions, run: RunOptions
) -> tuple[TokenScores, Tensor | None, Work]:
    """Also each sequence's `expert_use`, if the routers were asked for."""
    read = _scoring(input_ids, batch, options)

    def kept(call: Finished) -> Finished:
        return call._replace(routers=_expert_use(model, batch, call)) if run.with_routers else call

    calls, work = run_batch(model, batch, run, lambda runner: (step.forward_all(runner, read, kept), runner.work))
    parts = [(call.targets, TokenScores(*call.result)) for call in calls if call.result is not None]
    if (use := routers.joined([call.routers for call in calls])) is not None:
        sequences = to_device(np.concatenate([call.targets.sequences for call in calls]), batch.device)
        use = use.new_zeros((len(input_ids), *use.shape[1:])).index_put_((sequences,), use)
    return in_batch(parts, input_ids.shape), use, work


def _expert_use(model: nn.Module, batch: Sequences, call: Finished) -> Tensor:
    return routers.expert_use(model, call.routers, batch.lengths[call.targets.sequences], batch.device)


@torch.compiler.disable
def backward_of_scores(
    model: nn.Module,
    input_ids: Tensor,
    batch: Sequences,
    options: ScoreOptions,
    run: RunOptions,
    loss_of: LossOfScores,
    backward: step.Backward,
    last_backward: step.Backward | None,
) -> tuple[TokenScores, Work]:
    """The scores that it returns are constants."""

    def attempt(runner: Runner) -> tuple[TokenScores, Work]:
        parts = []

        def loss_of_call(call: Finished) -> Tensor:
            if call.result is None:
                return torch.zeros_like(call.link)
            targets, scores = call.targets, TokenScores(*call.result)
            parts.append((targets, detached(scores)))
            reached = held.reaching(scores.logprobs).to(batch.device)
            if not len(targets.sequences):
                return reached
            sequences = to_device(targets.sequences, batch.device)
            among_them = to_device(np.arange(len(sequences)).repeat(targets.counts), batch.device)
            scores = in_batch([(targets._replace(rows=among_them), scores)], torch.Size([len(sequences), batch.width]))
            return reached + loss_of(sequences, scores, _expert_use(model, batch, call) if run.with_routers else None)

        step.walk(runner, _scoring(input_ids, batch, options), loss_of_call, backward, last_backward=last_backward)
        return in_batch(parts, input_ids.shape), runner.work

    return run_batch(model, batch, run, attempt)


@torch.compiler.disable
def states_of(model: nn.Module, batch: Sequences, run: RunOptions) -> Tensor:
    """`[B, T, H]`, for a batch that `reads_states`."""

    def read(readout: Readout, _targets: Targets) -> tuple[Tensor]:
        return (readout.of_each_target(),)

    calls = run_batch(model, batch, run, lambda runner: step.forward_all(runner, read))
    parts = [(call.targets, call.result[0]) for call in calls if call.result is not None]
    return spread(parts, torch.Size([len(batch.token_ids), batch.width]))


def _scoring(input_ids: Tensor, batch: Sequences, options: ScoreOptions) -> Read:
    def read(readout: Readout, targets: Targets) -> TokenScores:
        scores = readout.scores(targets.take(input_ids), options.mapped(targets.take))
        if not scores.logprobs.requires_grad or (is_wanted := batch.needs_gradient[targets.sequences]).all():
            return scores
        # Such a sequence may share a call with a graph, where that was cheaper than a call of its own.
        wanted = to_device(is_wanted.repeat(targets.counts), scores.logprobs.device).bool()
        return TokenScores._make(
            None if each is None else each.where(wanted.view(-1, *[1] * (each.dim() - 1)), each.detach())
            for each in scores
        )

    return read


@torch.compiler.disable
def read_positions(
    model: nn.Module,
    model_inputs: dict[str, Any],
    positions: Tensor,
    read: Callable[[Readout], tuple[Any, ...]],
    *,
    float32_head: bool = False,
    router_loss: bool = False,
    width: int | None = None,
) -> tuple[tuple[Any, ...], Tensor | None]:
    """For a host that lays its batch out itself: the model gets `model_inputs` as they are.

    `read` gets the rows at `positions` of the flattened `input_ids`, and runs inside the model's head. Returns its
    result, and with `router_loss` Mixtral's load-balancing loss over all positions. `width` is that of `Reader.call`.
    """
    ids, places = model_inputs["input_ids"], positions.cpu().numpy()
    inputs = model_inputs | ({"output_router_logits": True} if router_loss else {})

    def work(rows: Tensor, head: Head | None) -> tuple[Any, ...]:
        return read(Readout(rows, head))

    def call(reader: Reader) -> tuple[tuple[Any, ...], Any]:
        with nullcontext() if torch.is_grad_enabled() else replicas.unsynchronised(model):
            return reader.call(wrappers.to_call(model), inputs, places, work, width)

    result, output = run_outside_a_plan(model, ids.device, float32_head, call)
    if not router_loss:
        return result, None
    outputs = routers.outputs_of(model, output, len(ids))
    routed = None if outputs is None else rows_at(outputs, ids.shape[1], np.arange(ids.numel()))
    return result, routers.balancing_loss(routers.expert_use(model, routed, np.array([ids.numel()]), ids.device)[0])


def score_outputs(
    model: nn.Module, model_inputs: dict[str, Any], token_ids: Tensor, *, float32_head: bool = False, **options: Any
) -> TokenScores:
    """`read_positions` for scores. `token_ids` holds the token that each position predicts, or −100."""
    check_ids(token_ids)
    (wanted := ScoreOptions(**options)).check(token_ids)
    rows, columns = (token_ids != IGNORED_ID).nonzero(as_tuple=True)
    targets = Targets(np.zeros(0), np.zeros(0), rows, columns)

    def read(readout: Readout) -> TokenScores:
        return readout.scores(targets.take(token_ids), wanted.mapped(targets.take))

    positions = rows * token_ids.shape[1] + columns
    scores, _ = read_positions(
        model, model_inputs, positions, read, float32_head=float32_head, width=token_ids.shape[1]
    )
    return in_batch([(targets, TokenScores(*scores))], token_ids.shape)
