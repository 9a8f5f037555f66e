"""Log-probs from logits, forward and backward: with the entropy, and under the PPO loss.

Memory includes the gradient. The floor is a copy of the logits into memory that is already mapped.

The compiled rival is written for the compiler, with one exponential a logit and no gather. The large cases also compile
the two ordinary forms. TRL is its `selective_log_softmax_and_entropy`, a Triton kernel on a GPU. verl is its
`logprobs_from_logits`, which uses flash-attn where that is installed, and its entropy, compiled as its trainer does. On
a CPU both take the softmax of bfloat16 logits in bfloat16, so they are less exact than the others.

Liger's Triton GRPO loss goes from logits to the loss in one op. On a GPU it meets `token_logprobs` and `policy_loss`
together, with PPO, ragged lengths and no entropy. The floor of that case only writes the gradient.
"""

from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import NEEDS_GPU, Case, Contender, assert_near, floor, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU
from benchmarks.harness.section import Section
from benchmarks.logprob_formulas import cross_entropy, log_softmax, logsumexp, one_exp, one_exp_logprobs
from benchmarks.loss_formulas import clipped

VOCAB_SIZE, LENGTH = 151_936, 128
IN_PLACE, COPY = "rlkernels in place", "floor: a copy"
USUAL = "Log-probs, bfloat16 256×151,936"
SECTION = Section(
    "Log-probs from logits",
    """
    This is `token_logprobs` with the entropy, on logits of tokens × vocabulary. In place, the gradient overwrites the
    logits. The compiled rival is written to take only one exponential a logit. **TRL and verl are slow here because a
    CPU cannot run their fused kernels.**
    """,
    order=42,
)
compiled = partial(torch.compile, fullgraph=True, dynamic=False)


def fused(logits, ids, **options):
    return rk.token_logprobs(logits, ids, entropy=True, **options)[:2]


def with_backward(score):
    def step(logits, ids):
        logits = logits.detach().requires_grad_()
        logprobs, entropy = score(logits, ids)
        # A large bonus, so that the check would see a wrong gradient of the entropy.
        return logprobs, entropy, *torch.autograd.grad(logprobs.sum() + 0.5 * entropy.sum(), logits)

    return step


def load_trl():
    """On a GPU this is TRL's Triton kernel."""
    from trl.trainer.utils import selective_log_softmax_and_entropy

    return with_backward(selective_log_softmax_and_entropy)


def load_verl():
    """As its FSDP engine calls them: the entropy compiled, and so no backward in place. Uses flash-attn if it can."""
    from verl.utils.torch_functional import entropy_from_logits, logprobs_from_logits

    entropy = compiled(entropy_from_logits)
    return with_backward(lambda logits, ids: (logprobs_from_logits(logits, ids, False), entropy(logits)))


def make_logits(dtype, n_sequences, length, quick):
    shape = (2, 8, 1000) if quick else (n_sequences, length, VOCAB_SIZE)
    torch.manual_seed(0)
    logits = torch.empty(shape, dtype=dtype, device=DEVICE)
    for sequence in logits:
        sequence.copy_(torch.empty(shape[1:], device=DEVICE).normal_(0, 3))
    return logits, torch.randint(shape[2], shape[:2], device=DEVICE)


def on_a_copy(logits):
    """A copy of the logits, and a function that makes a contender of a step that overwrites its logits."""
    scratch = logits.clone()
    refill = partial(scratch.copy_, logits)

    def overwriting(name, load, role, **options):
        def load_on_scratch():
            step = load()
            return lambda _, *others: step(scratch, *others)

        return Contender(name, load_on_scratch, role, before=refill, **options)

    return scratch, overwriting


def check(tolerance, theirs, expected):
    for result, ours_ in zip(theirs, expected, strict=True):
        assert_near(result, ours_, tolerance)


def digest(outputs):
    *per_token, gradient = outputs
    return [*(values.detach() for values in per_token), gradient[:8, :-1:31].clone()]


@pytest.mark.parametrize(
    ("dtype_name", "n_sequences"),
    [
        ("bfloat16", 2),
        *(pytest.param(*case, marks=pytest.mark.large) for case in [("bfloat16", 8), ("float32", 8), ("bfloat16", 80)]),
    ],
)
def test_logprobs_and_entropy(bench, quick, dtype_name, n_sequences):
    dtype = getattr(torch, dtype_name)
    logits, ids = make_logits(dtype, n_sequences, LENGTH, quick)
    scratch, overwriting = on_a_copy(logits)
    gradient, wide = logits.nbytes, 4 * logits.numel()
    forms = [one_exp, log_softmax, logsumexp] if n_sequences > 2 else [one_exp]
    contenders = [
        ours(with_backward(fused), needs_bytes=gradient),
        overwriting(IN_PLACE, lambda: with_backward(partial(fused, inplace_backward=True)), "ours"),
        rival("eager", with_backward(log_softmax), needs_bytes=5 * wide),
        *(
            rival(f"compiled, {form.__name__}", with_backward(compiled(form)), needs_bytes=gradient + wide)
            for form in forms
        ),
        Contender("TRL", load_trl, needs_bytes=(1 if ON_GPU else 3.7) * gradient),
        Contender("verl", load_verl, needs_bytes=3.4 * gradient),
        floor(COPY, lambda *_: scratch.copy_(logits)),
    ]
    # TRL and verl take the softmax of bfloat16 logits in bfloat16.
    agrees = partial(check, 1e-4 if dtype is torch.float32 else 3e-2)
    label = f"Log-probs, {dtype_name} {n_sequences * LENGTH:,}×{VOCAB_SIZE:,}"
    bench(label, Case((logits, ids), contenders, agrees, digest, fresh_memory=True))


def with_last(per_token):
    """Adds the unused last position, which costs less than the backward of a slice of the logits."""
    return torch.nn.functional.pad(per_token, (0, 1))


def fused_loss(logits, ids, old_logprobs, advantages, mask, **options):
    logprobs = rk.token_logprobs(logits, with_last(ids), with_last(mask), **options).logprobs[:, :-1]
    return rk.policy_loss(logprobs, old_logprobs, advantages, mask, objective=rk.PPO()).loss


def plain_loss(score, logits, ids, old_logprobs, advantages, mask):
    logprobs = score(logits, with_last(ids))[:, :-1]
    return (clipped((logprobs - old_logprobs).exp(), advantages[:, None])[0] * mask).sum() / mask.sum()


def loss_with_backward(loss):
    def step(logits, *others):
        logits = logits.detach().requires_grad_()
        value = loss(logits, *others)
        return value, *torch.autograd.grad(value, logits)

    return step


def load_liger():
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    def loss(logits, ids, old_logprobs, advantages, mask):
        options = {"temperature": 1.0, "beta": 0.0, "eps_high": 0.2, "loss_type": "bnpo", "reduce": True}
        return triton_grpo_loss(logits, old_logprobs, None, ids, advantages, mask.int(), inplace=True, **options)[0]

    return loss_with_backward(loss)


def test_logits_to_loss(bench, quick):
    if not (ON_GPU or quick):
        pytest.skip("Liger's Triton loss needs a GPU")
    logits, ids = make_logits(torch.bfloat16, 8, LENGTH + 1, quick)
    ids = ids[:, 1:].contiguous()
    n_sequences, length = ids.shape
    with DEVICE:
        mask = torch.arange(length) < torch.linspace(length / 4, length, n_sequences)[:, None]
        advantages = torch.tensor([1, -2, 0, 0.5, -0.5, 0, 2, -1])[:n_sequences]
        old_logprobs = rk.token_logprobs(logits[:, :-1], ids).logprobs + 0.1 * torch.randn(ids.shape)
    scratch, overwriting = on_a_copy(logits)
    contenders = [
        ours(loss_with_backward(fused_loss)),
        overwriting(IN_PLACE, lambda: loss_with_backward(partial(fused_loss, inplace_backward=True)), "ours"),
        rival("eager", loss_with_backward(partial(plain_loss, cross_entropy))),
        rival("compiled", loss_with_backward(compiled(partial(plain_loss, one_exp_logprobs)))),
        overwriting("Liger, Triton, in place", load_liger, "rival", skip=NEEDS_GPU),
        floor("floor: writing the gradient", lambda *_: scratch.zero_()),
    ]
    label = f"Logits to loss, bfloat16 {n_sequences}×{length}×{logits.shape[-1]:,}"
    inputs = logits, ids, old_logprobs, advantages, mask
    bench(label, Case(inputs, contenders, partial(check, 1e-2), digest, fresh_memory=True))
