"""Log-probs from logits, forward and backward: with the entropy, and under the PPO loss."""

from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import NEEDS_GPU, Case, Contender, assert_near, floor, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU
from benchmarks.harness.targets import COPY, IN_PLACE
from benchmarks.logprob_formulas import cross_entropy, log_softmax, logsumexp, one_exp, one_exp_logprobs
from benchmarks.loss_formulas import clipped

VOCAB_SIZE, LENGTH = 151_936, 128
N_SEQUENCES = {"usual": 8, "tenfold": 80}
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
    """The floor, and a function that makes a contender of a step that overwrites its logits."""
    scratch = logits.clone()
    refill = partial(scratch.copy_, logits)

    def overwriting(name, load, role, **options):
        def load_on_scratch():
            step = load()
            return lambda _, *others: step(scratch, *others)

        return Contender(name, load_on_scratch, role, before=refill, **options)

    return floor(COPY, lambda *_: refill()), overwriting


def check(tolerance, theirs, expected):
    for result, ours_ in zip(theirs, expected, strict=True):
        assert_near(result, ours_, tolerance)


def digest(outputs):
    *per_token, gradient = outputs
    return [*(values.detach() for values in per_token), gradient[:8, :-1:31].clone()]


def logprobs_case(dtype_name, size, quick):
    dtype = getattr(torch, dtype_name)
    logits, ids = make_logits(dtype, N_SEQUENCES[size], LENGTH, quick)
    copy, overwriting = on_a_copy(logits)
    gradient, wide = logits.nbytes, 4 * logits.numel()
    contenders = [
        ours(with_backward(fused), needs_bytes=gradient),
        overwriting(IN_PLACE, lambda: with_backward(partial(fused, inplace_backward=True)), "ours", static=True),
        rival("eager", with_backward(log_softmax), needs_bytes=5 * wide),
        rival("compiled, one exp", with_backward(compiled(one_exp)), static=True, needs_bytes=gradient),
        rival("compiled log_softmax", with_backward(compiled(log_softmax)), static=True, needs_bytes=gradient + wide),
        rival("compiled logsumexp", with_backward(compiled(logsumexp)), static=True, needs_bytes=gradient + wide),
        Contender("TRL", load_trl, needs_bytes=(1 if ON_GPU else 3.7) * gradient),
        Contender("verl", load_verl, static=True, needs_bytes=3.4 * gradient),
        copy,
    ]
    return Case(
        f"Log-probs, {dtype_name} {ids.numel():,}×{logits.shape[-1]:,}",
        (logits, ids),
        contenders,
        # TRL and verl take the softmax of bfloat16 logits in bfloat16.
        partial(check, 1e-4 if dtype is torch.float32 else 3e-2),
        digest,
        small_inputs=(logits[:1, :2], ids[:1, :2]),
        seconds=1.5,
        fresh_memory=True,
    )


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", "usual"), ("bfloat16", "tenfold"), ("float32", "usual")])
def test_logprobs_and_entropy(bench, quick, dtype, size):
    bench(f"logprobs/{dtype} {size}", logprobs_case(dtype, size, quick))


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
    logits, ids = make_logits(torch.bfloat16, N_SEQUENCES["usual"], LENGTH + 1, quick)
    ids = ids[:, 1:].contiguous()
    n_sequences, length = ids.shape
    with DEVICE:
        mask = torch.arange(length) < torch.linspace(length / 4, length, n_sequences)[:, None]
        advantages = torch.tensor([1, -2, 0, 0.5, -0.5, 0, 2, -1])[:n_sequences]
        old_logprobs = rk.token_logprobs(logits[:, :-1], ids).logprobs + 0.1 * torch.randn(ids.shape)
    copy, overwriting = on_a_copy(logits)
    contenders = [
        ours(loss_with_backward(fused_loss)),
        overwriting(IN_PLACE, lambda: loss_with_backward(partial(fused_loss, inplace_backward=True)), "ours"),
        rival("eager", loss_with_backward(partial(plain_loss, cross_entropy))),
        rival("compiled", loss_with_backward(compiled(partial(plain_loss, one_exp_logprobs)))),
        overwriting("Liger, Triton, in place", load_liger, "rival", skip=NEEDS_GPU),
        copy,
    ]
    label = f"Logits to loss, bfloat16 {n_sequences}×{length}×{logits.shape[-1]:,}"
    inputs = logits, ids, old_logprobs, advantages, mask
    case = Case(label, inputs, contenders, partial(check, 1e-2), digest, seconds=1.5, fresh_memory=True)
    bench("logits-to-loss/bfloat16", case)
