"""The log-probs of a top-k sampler's candidates, beside the route through `extra_ids`.

The batch is the ragged one of test_head.py, and each token is one of its 20 candidates. The first rival scores them as
`extra_ids` and normalises them again. The second takes an `[N, K, H]` tensor. All three return the whole gradient of
the weight, and filling that is most of our time.
"""

from functools import partial

import torch

import rlkernels as rk
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE
from benchmarks.harness.section import Section
from benchmarks.head import N_SEQUENCES, make_inputs

LENGTH, WIDTH, VOCAB_SIZE, K = 128, 896, 151_936, 20
LABEL = f"Head over a support of {K}, float32, ragged {N_SEQUENCES}×{LENGTH}, vocabulary {VOCAB_SIZE:,}"
WHOLE = "through extra_ids"

SECTION = Section(
    "The head over a support",
    """
    This is `linear_logprobs` with `support_ids`, which scores only each token's candidates, and then the PPO loss. One
    rival scores the whole vocabulary, and the other gathers the candidates' weights.
    """,
    order=35,
    is_in_manual=False,
)


def over_support(hidden, weight, batch, support):
    return rk.linear_logprobs(hidden, weight, batch.ids, batch.mask, support_ids=support).logprobs


def through_extra_ids(hidden, weight, batch, support):
    extra = rk.linear_logprobs(hidden, weight, batch.ids, batch.mask, extra_ids=support).extra_logprobs
    return extra.log_softmax(-1)[..., 0]


def gathered_in_torch(hidden, weight, batch, support):
    logits = torch.nn.functional.embedding(support[batch.mask], weight) @ hidden[batch.mask][..., None]
    return hidden.new_zeros(batch.mask.shape).masked_scatter(batch.mask, logits[..., 0].log_softmax(-1)[:, 0])


def step(score, hidden, weight, batch, support):
    hidden = hidden.detach().requires_grad_()
    logprobs = score(hidden, weight, batch, support)
    loss = rk.policy_loss(logprobs, logprobs.detach(), batch.advantages, batch.mask, objective=rk.PPO()).loss
    return torch.autograd.grad(loss, [hidden, weight])


def test_head_over_a_support(bench, quick):
    hidden, weight, batch = make_inputs(
        "float32", *((8, 64, 1000) if quick else (LENGTH, WIDTH, VOCAB_SIZE)), ragged=True
    )
    with DEVICE:  # distinct ids, of which the token is the first
        gaps = torch.randint(1, len(weight) // K, (*batch.ids.shape, K)).cumsum(-1)
    support = (batch.ids[..., None] + gaps - gaps[..., :1]) % len(weight)
    short = type(batch)(*(part[:, :2] for part in batch[:3]), batch.advantages)

    def check(theirs, expected):
        for gradient, our_gradient in zip(theirs, expected, strict=True):
            assert_near(gradient, our_gradient, 1e-3)

    case = Case(
        (hidden, weight, batch, support),
        [
            ours(partial(step, over_support)),
            rival(WHOLE, partial(step, through_extra_ids)),
            rival("gathered in torch", partial(step, gathered_in_torch)),
        ],
        check,
        lambda gradients: (gradients[0], gradients[1][support[:, 0]]),
        small_inputs=(hidden[:, :2], weight, short, support[:, :2]),
        fresh_memory=True,
        output_bytes=hidden.nbytes + weight.nbytes,
    )
    bench(LABEL, case)
