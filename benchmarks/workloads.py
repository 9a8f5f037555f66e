"""The rollouts that users bring, and the small models on which a CPU can run them.

The lengths are those of published recipes, scaled down as little as two cores allow. Token ids are random.
"""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from benchmarks.harness.machine import DEVICE

VOCAB_SIZE = 4096


class Rollout(NamedTuple):
    prompt: list[int]
    completion: list[int]  # the tokens to train on
    advantage: float


class Batch(NamedTuple):
    """The arguments of `model_policy_backward`, padded on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor


def maths(scale=1.0, groups=2, equal_rewards=0):
    """Groups of 8: a prompt of 96, and completions of 128 to 2,048, spread evenly in the logarithm."""
    draw, lengths = _Draw(scale), torch.logspace(7, 11, 8 * groups, base=2).view(8, groups).T.tolist()
    prompts = [draw.tokens(96) for _ in range(groups)]
    # The groups with equal rewards take turns with the others in having the longer completions.
    return [
        Rollout(prompts[group], draw.tokens(length), draw.advantage() * (group >= equal_rewards))
        for group in range(groups)
        for index in range(8)
        for length in [lengths[(group + index) % groups][index]]
    ]


def long_prompt(scale=1.0, answers=8, prompt=3072):
    """One prompt, and answers of 32 to 256."""
    draw = _Draw(scale)
    shared = draw.tokens(prompt)
    return [
        Rollout(shared, draw.tokens(length), draw.advantage()) for length in torch.linspace(32, 256, answers).tolist()
    ]


def agent(scale=1.0, turns=4, rollouts=4):
    """One sample a turn, since the template drops earlier reasoning.

    The context has 1,024 tokens. A turn has 80 of reasoning, an action of 24 and a reply of 100.
    """
    draw, samples = _Draw(scale), []
    context = draw.tokens(1024)
    for _ in range(rollouts):
        history, advantage = context, draw.advantage()
        for _ in range(turns):
            action = draw.tokens(24)
            samples.append(Rollout(history, draw.tokens(80) + action, advantage))
            history = history + action + draw.tokens(100)
    return samples


WORKLOADS = {"Maths": maths, "Long prompt": long_prompt, "Agent": agent}


def padded(rollouts, vocab_size=VOCAB_SIZE):
    lengths = torch.tensor([len(prompt) + len(completion) for prompt, completion, _ in rollouts])
    columns = torch.arange(int(lengths.max()))
    attention_mask = columns < lengths[:, None]
    input_ids = torch.zeros(attention_mask.shape, dtype=torch.int64)
    input_ids[attention_mask] = torch.tensor(
        list(itertools.chain(*(each.prompt + each.completion for each in rollouts)))
    )
    mask = attention_mask & (columns >= torch.tensor([len(each.prompt) for each in rollouts])[:, None])
    # Near those of a random model, so that the trust region masks no token and every gradient is computed.
    old_logprobs = -torch.tensor(float(vocab_size)).log().expand(mask.shape)
    advantages = torch.tensor([each.advantage for each in rollouts])
    return Batch._make(each.to(DEVICE) for each in (input_ids, attention_mask, old_logprobs, advantages, mask))


def budget(rollouts):
    return int(1.25 * max(len(prompt) + len(completion) for prompt, completion, _ in rollouts))


def dense_model(**changes):
    """Two layers of Qwen3 with random weights, 512 wide, in float32."""
    return _model("qwen3", num_hidden_layers=2, **changes)


def hybrid_model(**changes):
    """Four layers of Qwen3.5, of which three have a gated delta rule."""
    linear = {
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    }
    return _model("qwen3_5_text", num_hidden_layers=4, **linear | changes)


def _model(family, **settings):
    pytest.importorskip("transformers", minversion="5.2")
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 65_536}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings)).to(DEVICE).train()


class _Draw:
    def __init__(self, scale):
        self._scale, self._generator = scale, torch.Generator().manual_seed(0)

    def tokens(self, count):
        """The lowest ids are left to a tokenizer's special tokens."""
        return torch.randint(8, VOCAB_SIZE, (max(1, round(count * self._scale)),), generator=self._generator).tolist()

    def advantage(self):
        return torch.randn((), generator=self._generator).item()
