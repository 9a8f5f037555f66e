"""Tiny random models, a ragged batch, and the oracle: a model's own forward on each unpadded sequence."""

import contextlib
import random
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rlkernels.integrations.transformers import model_logprobs

VOCAB, IMAGE = 40, 39
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONVOLUTIONAL = {"family": "lfm2", "layer_types": ["conv", "full_attention"]}
DELTA_RULE = {
    "family": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [1, 1, 0]},
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
# Its attention has no positional encoding.
MAMBA_2 = {
    "family": "granitemoehybrid",
    "layer_types": ["linear_attention", "full_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 24,
    "mamba_n_heads": 4,
    "mamba_d_state": 4,
    "mamba_chunk_size": 4,
}
# The first Mamba's scan takes no initial state, so this model stays padded.
UNKNOWN_RECURRENCE = {
    "family": "jamba",
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 1,
    "mamba_d_state": 2,
    "mamba_expand": 1,
}
# Its last two layers read the keys and values of the first two, and its global heads are wider than its local ones.
GEMMA_4 = {
    "family": "gemma4_text",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 3,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 4,
    "initializer_range": 0.1,
}

# Prompts and completions: a group with two equal rollouts and one that is a prefix of another, a second turn that
# branches, and a group with a prompt of one token.
ROLLOUTS = [
    ([5, 6, 7, 8], [9, 10, 11, 12, 13, 14, 15]),
    ([20], [21, 22, 23]),
    ([5, 6, 7, 8], [16, 17]),
    ([5, 6, 7, 8], [9, 10, 11]),
    ([20], [24]),
    ([5, 6, 7, 8], [16, 17]),
    ([5, 6, 7, 8], [9, 10, 30, 31, 32, 33]),
]
SEQUENCES = [prompt + completion for prompt, completion in ROLLOUTS]
DISTINCT = len({tuple(ids[:end]) for ids in SEQUENCES for end in range(1, len(ids))})
# What `calls_made` gives for them in each layout.
TREE, PACKED = [(1, DISTINCT, True)], [(1, sum(len(ids) - 1 for ids in SEQUENCES), True)]
PADDED, ALONE = [(7, 11, True)], [(1, len(ids), True) for ids in SEQUENCES]


class Batch(NamedTuple):
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    mask: torch.Tensor


def padded(rollouts=ROLLOUTS):
    """As TRL pads: prompts on the left, completions on the right."""
    left, right = (max(len(rollout[part]) for rollout in rollouts) for part in (0, 1))
    batch = Batch(*torch.zeros((3, len(rollouts), left + right), dtype=torch.long))
    for row, (prompt, completion) in enumerate(rollouts):
        real = slice(left - len(prompt), left + len(completion))
        batch.input_ids[row, real] = torch.tensor(prompt + completion)
        batch.attention_mask[row, real] = 1
        batch.mask[row, left : real.stop] = 1
    return batch


def tiny_model(family="llama", **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(SIZES | config)))


def tiny_hybrid(**config):
    return with_long_memory(tiny_model(**config))


def with_long_memory(model):
    """A random recurrence forgets within a token, and so would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-4, -2)
    return model


def tiny_vision_model(family, **config):
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config))


def tiny_llava(text_family="llama", **config):
    """An image is 8 × 8 pixels and four tokens."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return tiny_vision_model(
        "llava",
        text_config=SIZES | config | {"model_type": text_family},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )


def change_states(model, change):
    """After the last norm, as code of the model's own would."""
    own = model.model.norm.forward
    model.model.norm.forward = lambda states: change(own(states))


def random_tree(seed, n_sequences=9, longest_run=7):
    """Each sequence goes on from some point of an earlier one, or repeats it, or ends within it."""
    draw, sequences = random.Random(seed), [[]]
    while len(sequences) <= n_sequences:
        earlier = draw.choice(sequences)
        kept = earlier[: draw.choice([len(earlier), draw.randint(0, len(earlier))])]
        if len(sequence := kept + draw.choices(range(2, 30), k=draw.randint(0, longest_run))) > 1:
            sequences.append(sequence)
    batch = padded([(ids[: (cut := draw.randint(1, len(ids) - 1))], ids[cut:]) for ids in sequences[1:]])
    return batch._replace(mask=batch.mask * (torch.rand(batch.mask.shape, generator=torch.manual_seed(seed)) < 0.8))


def accumulated(model):
    """`.grad` of all trainable parameters, as one vector."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten().double() for x in trainable])


def own_log_softmax(model, batch, temperature=1.0, inputs_of=lambda row, real: {}):
    """`[B, T, V]`, where position t holds the distribution of token t."""
    rows = []
    for row, (ids, real) in enumerate(zip(batch.input_ids, batch.attention_mask.bool(), strict=True)):
        ids = ids[real][None]
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs_of(row, real))
        logits = output.logits[0, -ids.shape[1] : -1]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        placed = logits.new_zeros((len(real), logits.shape[1])).index_copy(0, real.nonzero()[1:, 0], logits)
        rows.append(placed)
    return (torch.stack(rows) / temperature).log_softmax(-1)


def own_logprobs(model, batch, **options):
    picked = own_log_softmax(model, batch, **options).gather(2, batch.input_ids[..., None])[..., 0]
    return picked.where(batch.mask.bool(), 0)


def own_divergence(model, other, batch, metric, beta=0.5, temperature=1.0):
    temperature = torch.as_tensor(temperature, dtype=torch.float64).view(-1, 1, 1)
    with torch.no_grad():
        log_q = own_log_softmax(other, batch, temperature)
    log_p = own_log_softmax(model, batch, temperature)
    p, q = log_p.exp(), log_q.exp()
    log_m = (beta * q + (1 - beta) * p).log()
    terms = {
        "kl": q * (log_q - log_p),
        "reverse_kl": p * (log_p - log_q),
        "jsd": beta * q * (log_q - log_m) + (1 - beta) * p * (log_p - log_m),
        "tv": (p - q).abs() / 2,
    }
    return terms[metric].sum(-1) * batch.mask


def own_states(model, batch):
    rows = []
    for ids, real in zip(batch.input_ids, batch.attention_mask.bool(), strict=True):
        states = model(input_ids=ids[real][None], output_hidden_states=True).hidden_states[-1][0]
        rows.append(states.new_zeros((len(real), states.shape[1])).index_copy(0, real.nonzero()[:, 0], states))
    return torch.stack(rows)


def upstream(batch):
    return torch.randn(batch.mask.shape, generator=torch.Generator().manual_seed(1))


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return accumulated(model)


def assert_near(actual, expected, tolerance=2e-5):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_as_own_forward(model, batch=None, tolerance=2e-5, inputs_of=lambda row, real: {}, **options):
    batch = batch or padded()
    expected = own_logprobs(model, batch, inputs_of=inputs_of)
    expected_gradient = gradient(model, (expected * upstream(batch)).sum())
    actual = model_logprobs(model, *batch, **options).logprobs
    assert_near(actual, expected, tolerance)
    assert_near(gradient(model, (actual * upstream(batch)).sum()), expected_gradient, tolerance)


@contextlib.contextmanager
def embedded(model):
    """A list of the shape of each call's ids, and whether it had a graph."""
    calls = []

    def note(_module, inputs):
        calls.append((*inputs[0].shape, torch.is_grad_enabled()))

    with model.get_input_embeddings().register_forward_pre_hook(note):
        yield calls


def calls_made(model, batch=None, **options):
    """Those of a second scoring, when the checks are done."""
    batch = batch or padded()
    model_logprobs(model, *batch, **options)
    with embedded(model) as calls:
        model_logprobs(model, *batch, **options)
    return calls
