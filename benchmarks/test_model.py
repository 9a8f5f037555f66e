"""A whole model's loss and backward, beside the padded backbone with `linear_logprobs`; and the planning alone.

The model is SmolLM2-135M-Instruct in float32, the objective is DPPO, and the gradients must agree.

A batch is four groups of four rollouts, and one group has zero advantage. Completions have 16 to 64 tokens, after a
prompt of 32 tokens or of 128. In the branching batch, all rollouts have one system prompt of 24 tokens and each group a
task of 16. Pairs of rollouts share a first turn of 16 tokens and a tool's reply of 16, and then each has a second turn
of 8 to 32. The batch with nothing to save is 8 unrelated sequences of 64 tokens, all with a gradient. Planning is timed
on groups of 16 rollouts of up to 4,096 tokens.
"""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import rlkernels as rk
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE
from benchmarks.harness.section import Headline, Section
from benchmarks.model import model_folder

SHORT, LONG, TURNS = "Model, short prompts", "Model, long prompts", "Model, branching turns"
DENSE = "Model, nothing to save"
PADDED = "padded"
SECTION = Section(
    "A whole model",
    """
    This is the forward and backward of `model_policy_loss` on the same model and batches. The rival runs the padded
    batch through the model and then our own head and loss. The middle columns add the savings one at a time. Planning
    is our work before the model is called.
    """,
    order=12,
    headlines=[Headline([SHORT, LONG, TURNS], "A model's loss and backward", {PADDED: "the padded model"})],
)
OBJECTIVE, VOCAB_SIZE, GROUPS, GROUP_SIZE = rk.DPPO(), 49_152, 4, 4


class Rollouts(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor


def rollouts(shared_parts, shortest, longest, groups=GROUPS, group_size=GROUP_SIZE, dead_group=True):
    """`shared_parts` are (tokens, how many rollouts share them, whether they are scored), ahead of a ragged turn.

    The lengths are spread evenly, and each group has about the same mean length.
    """
    torch.manual_seed(0)
    count = groups * group_size
    with DEVICE:
        ids, scored = [], []
        for tokens, sharers, is_scored in shared_parts:
            ids.append(torch.randint(VOCAB_SIZE, (count // sharers, tokens)).repeat_interleave(sharers, 0))
            scored.append(torch.full((count, tokens), is_scored))
        lengths = torch.linspace(shortest, longest, count).round().view(group_size, groups)
        lengths[1::2] = lengths[1::2].flip(1)
        live = torch.arange(longest) < lengths.T.reshape(-1, 1)
        input_ids = torch.cat([*ids, torch.randint(VOCAB_SIZE, live.shape)], 1)
        attention_mask = torch.cat([*map(torch.ones_like, scored), live], 1)
        advantages = torch.randn(count)
        if dead_group:
            advantages[:group_size] = 0
        # Near those of random tokens, so that the trust region masks none and every gradient is computed.
        old_logprobs = torch.full(input_ids.shape, -15.0)
        return Rollouts(input_ids, attention_mask, old_logprobs, advantages, torch.cat([*scored, live], 1))


BATCHES = {
    SHORT: partial(rollouts, [(32, GROUP_SIZE, False)], 16, 64),
    LONG: partial(rollouts, [(128, GROUP_SIZE, False)], 16, 64),
    TURNS: partial(rollouts, [(24, 16, False), (16, GROUP_SIZE, False), (16, 2, True), (16, 2, False)], 8, 32),
    DENSE: partial(rollouts, [(1, 1, False)], 63, 63, groups=8, group_size=1, dead_group=False),
}


def gradients(model, loss):
    loss.backward()
    layer = model.model.layers[0]
    sample = layer.self_attn.k_proj.weight.grad, layer.mlp.up_proj.weight.grad, model.model.norm.weight.grad
    model.zero_grad()
    return torch.cat([gradient.flatten() for gradient in sample])


def with_savings(model, savings, *batch):
    from rlkernels.integrations.transformers import model_policy_loss

    return gradients(model, model_policy_loss(model, *batch, objective=OBJECTIVE, savings=savings).loss)


def padded(model, input_ids, attention_mask, old_logprobs, advantages, mask):
    hidden = model.model(input_ids, attention_mask, use_cache=False).last_hidden_state
    logprobs = rk.linear_logprobs(hidden[:, :-1], model.lm_head.weight, input_ids[:, 1:], mask[:, 1:]).logprobs
    loss, _ = rk.policy_loss(logprobs, old_logprobs[:, 1:], advantages, mask[:, 1:], objective=OBJECTIVE)
    return gradients(model, loss)


def load_model(**config):
    folder = model_folder()
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **config).to(DEVICE).train()


@pytest.mark.parametrize("label", BATCHES)
def test_loss_and_backward(bench, quick, label):
    model = load_model(**{"num_hidden_layers": 1} if quick else {})
    contenders = [ours(partial(with_savings, model, True))]
    contenders.append(rival(PADDED, partial(padded, model)))
    small = rollouts([(2, 2, False)], 1, 2, groups=2, group_size=2)
    inputs = small if quick else BATCHES[label]()
    bench(label, Case(inputs, contenders, partial(assert_near, tolerance=1e-3), small_inputs=small, fresh_memory=True))
