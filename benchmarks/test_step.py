"""A whole step's forward and backward, beside each sequence alone and unpadded through the model's own forward.

The rival computes logits for the completion alone, and takes its loss from `policy_loss`. The objective is DPPO, and
the gradients must agree. The floor multiplies each distinct token by the model's weights, and makes as many products
again as attention needs for the pairs that see each other; a token with a gradient takes three times as many. Planning
is timed on groups of 16 rollouts of up to 4,096 tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

import rlkernels as rk
from benchmarks import tool_calls, workloads
from benchmarks.harness.contest import Case, assert_near, floor, ours, rival
from benchmarks.harness.section import Headline, Section
from rlkernels.models.plan import Forest, plan_rows
from rlkernels.ops.tree.prefix_tree import sort_sequences

ALONE, OBJECTIVE = "each sequence alone", rk.DPPO()


class Workload(NamedTuple):
    rollouts: Callable[..., list[workloads.Rollout]]
    model: Callable[..., torch.nn.Module] = workloads.dense_model
    score_all: bool = True


HALF_EQUAL, DEEP_AGENT = partial(workloads.maths, equal_rewards=1), "Agent of 24 turns"
CASES = {
    "Maths": Workload(workloads.maths),
    "Maths, half the groups with equal rewards": Workload(HALF_EQUAL),
    "The same with `score_all=False`": Workload(HALF_EQUAL, score_all=False),
    "Long prompt": Workload(workloads.long_prompt),
    "Agent": Workload(workloads.agent),
    DEEP_AGENT: Workload(partial(workloads.agent, turns=24)),
    "Hybrid, a prompt of 1,024": Workload(partial(workloads.long_prompt, prompt=1024), workloads.hybrid_model),
    **{f"Hybrid, {name.lower()}": Workload(each, workloads.hybrid_model) for name, each in workloads.WORKLOADS.items()},
    "Real tool calls": Workload(
        tool_calls.tool_calls, partial(workloads.dense_model, vocab_size=tool_calls.VOCAB_SIZE)
    ),
}
PLANNING = {"Planning, a million tokens": 16, "Planning, ten million tokens": 160}
SECTION = Section(
    "A whole step",
    """
    This is `model_policy_backward` with a budget of 1.25 times the longest sequence, on two layers of Qwen3 that are
    512 wide. Maths has two groups of 8, a prompt of 96 and completions of 128 to 2,048. The long prompt has 3,072
    tokens and 8 answers of 32 to 256. The agent has a context of 1,024 and 4 rollouts of 4 turns, one sample a turn.
    The real tool calls are the first two multi-turn conversations of the Berkeley Function Calling Leaderboard (Gorilla
    team, UC Berkeley, Apache-2.0), through Qwen3's chat template. The hybrid is four layers of Qwen3.5 of the same
    width, three of them with a gated delta rule.
    """,
    order=5,
    headlines=[
        *(
            Headline([label, f"Hybrid, {label.lower()}"], f"A step, {label.lower()}", {ALONE: ALONE})
            for label in workloads.WORKLOADS
        ),
        Headline(["Real tool calls"], "A step, real tool calls", {ALONE: ALONE}),
    ],
)
TINY = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
_FLOOR_ROWS = 2048


def taken_gradient(model):
    gradient = torch.cat([weight.grad.flatten() for weight in model.get_decoder().layers[0].parameters()])
    model.zero_grad()
    return gradient


def step(model, options, batch, max_tokens):
    from rlkernels.integrations.transformers import model_policy_backward

    return model_policy_backward(model, *batch, objective=OBJECTIVE, max_tokens=max_tokens, **options)


def planned(model, options, batch, max_tokens):
    step(model, options, batch, max_tokens)
    return taken_gradient(model)


def each_alone(model, batch, _max_tokens, inputs_of_row=lambda ids: {}):
    sizes = zip(batch.attention_mask.sum(1).tolist(), batch.mask.sum(1).tolist(), strict=True)
    normalizer = batch.mask.sum()
    for row, (length, n_scored) in enumerate(sizes):
        ids, scored = batch.input_ids[row, :length], slice(length - n_scored, length)
        logits = model(
            ids[None, :-1], use_cache=False, logits_to_keep=n_scored, **inputs_of_row(ids[None, :-1])
        ).logits[0]
        logprobs = -torch.nn.functional.cross_entropy(logits.float(), ids[scored], reduction="none")
        rest = batch.old_logprobs[row, scored], batch.advantages[row].expand(n_scored)
        rk.policy_loss(logprobs, *rest, objective=OBJECTIVE, normalizer=normalizer).loss.backward()
    return taken_gradient(model)


def bare_products(model, score_all, batch, _max_tokens):
    def counted(rows):
        """The distinct tokens, the pairs that see each other, and the scored tokens."""
        positions = rk.prefix_tree(batch.input_ids[rows], batch.attention_mask[rows]).positions
        return np.array([len(positions), int((positions + 1).sum()), int(batch.mask[rows].sum())])

    with_gradient = batch.advantages != 0
    tokens, pairs, scored = counted(slice(None) if score_all else with_gradient) + 2 * counted(with_gradient)
    config, square = model.config, model.model.layers[0].mlp.up_proj.weight.detach()
    per_token = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    per_pair = 2 * config.layer_types.count("full_attention") * config.num_attention_heads * config.head_dim
    n_products = tokens * per_token + pairs * per_pair + scored * model.lm_head.weight.numel()
    rows, out = square.new_ones(_FLOOR_ROWS, square.shape[1]), square.new_empty(_FLOOR_ROWS, len(square))
    for _ in range(round(n_products / (_FLOOR_ROWS * square.numel()))):
        torch.mm(rows, square.T, out=out)


def inputs_of(rollouts, vocab_size):
    return workloads.padded(rollouts, vocab_size), workloads.budget(rollouts)


def counts_of(model, options, inputs):
    """This step is also the one that compares so long a batch with the model's own forward."""
    work = step(model, options, *inputs).work
    model.zero_grad()
    return {"tokens given": work.tokens_given, "tokens run": work.tokens_run, "calls": work.calls}


@pytest.mark.parametrize(
    "label", [pytest.param(each, marks=[pytest.mark.large] * (each == DEEP_AGENT)) for each in CASES]
)
def test_step(bench, quick, label):
    rollouts, build, score_all = CASES[label]
    model, options = build(**TINY if quick else {}), {"score_all": score_all}
    small = inputs_of(rollouts(scale=1 / 64), model.config.vocab_size)
    inputs = small if quick else inputs_of(rollouts(), model.config.vocab_size)
    contenders = [
        ours(partial(planned, model, options)),
        rival(ALONE, partial(each_alone, model)),
        floor("floor: the bare products", partial(bare_products, model, score_all)),
    ]
    check, counts = partial(assert_near, tolerance=1e-4), counts_of(model, options, inputs)
    bench(label, Case(inputs, contenders, check, small_inputs=small, fresh_memory=True, counts=counts))


@pytest.mark.parametrize("label", PLANNING)
def test_planning(bench, quick, label):
    draw, scale = np.random.default_rng(0), 64 if quick else 1
    prompts = draw.integers(50_000, size=(PLANNING[label], 1024 // scale)).repeat(16, 0)
    sequences = [
        np.append(prompt, draw.integers(50_000, size=draw.integers(2700, 3072) // scale)) for prompt in prompts
    ]

    def plan(sequences):
        order, shared = sort_sequences(sequences)
        lengths = np.array([len(sequences[index]) for index in order])
        return plan_rows(Forest(order, lengths, shared, order % 5 > 0), 16_384 // scale, 512, may_hold=True)

    bench(label, Case((sequences,), [ours(plan)], None))
