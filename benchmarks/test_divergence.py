"""The reverse KL of two heads, forward and backward, beside torch, TRL and Liger.

The other policy is the first with a little noise, as in on-policy distillation. The compiled rival is the plain
formula. TRL and Liger get their default chunks. On a CPU, TRL runs without its Triton kernels and computes the logits
three times, so it is no fair rival there. The floor is the four bare products. Our second contender has a smaller
`scratch_bytes`, and so reads both weights more often.
"""

from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import Case, Contender, assert_near, ours
from benchmarks.harness.machine import DEVICE, ON_GPU
from benchmarks.harness.section import Section
from benchmarks.head import PRODUCTS, product_forms

N_ROWS, WIDTH, VOCAB_SIZE = (8192, 4096, 151_936) if ON_GPU else (512, 896, 151_936)
SMALL_SCRATCH_MB = 1000 if ON_GPU else 170
SECTION = Section(
    "The divergence of two heads",
    """
    This is the mean reverse KL from `linear_divergence`, with the gradients of the hidden states and the weight, which
    the memory leaves out. **On a CPU, TRL runs without its Triton kernels and is no fair rival.**
    """,
    order=32,
)


def with_backward(loss):
    def step(hidden, weight, other_hidden, other_weight):
        leaves = [x.detach().requires_grad_() for x in (hidden, weight)]
        value = loss(*leaves, other_hidden, other_weight)
        return value, *torch.autograd.grad(value, leaves)

    return step


def fused(*heads, **options):
    return rk.linear_divergence(*heads, metric="reverse_kl", reduction="token-mean", **options)


def formula(hidden, weight, other_hidden, other_weight):
    log_p, log_q = ((x @ w.T).float().log_softmax(-1) for x, w in ((hidden, weight), (other_hidden, other_weight)))
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def load_trl():
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def loss(hidden, weight, other_hidden, other_weight):
        return ChunkedDivergenceFunction.apply(hidden, weight, None, other_hidden, other_weight, None, 1.0)[0].mean()

    return with_backward(loss)


def load_liger():
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    jsd = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=1.0)
    return with_backward(lambda hidden, *rest: jsd(hidden, *rest, hidden.new_zeros(len(hidden), dtype=torch.int64)))


def bare_products(hidden, weight, other_hidden, other_weight):
    def load():
        forms = product_forms(hidden, hidden, weight.detach().requires_grad_())
        forms += product_forms(other_hidden, other_hidden[:0], other_weight)
        return lambda given, *_: [form() for form in forms if given is hidden]  # they need no warm-up

    return Contender(PRODUCTS, load, "floor")


def make_inputs(dtype, n_rows, width, vocab_size):
    torch.manual_seed(1)
    with DEVICE:
        bound = 3 / width**0.5
        head = torch.randn(n_rows, width), torch.empty(vocab_size, width).uniform_(-bound, bound)
        other = (x + 0.2 * x.std() * torch.randn_like(x) for x in head)
        return tuple(x.to(dtype) for x in (*head, *other))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_reverse_kl(bench, quick, dtype):
    label = f"Reverse KL, {dtype}, {N_ROWS:,} rows of width {WIDTH:,}, vocabulary {VOCAB_SIZE:,}"
    bench.skip_emulated(label, dtype)
    inputs = make_inputs(getattr(torch, dtype), *((16, 64, 1000) if quick else (N_ROWS, WIDTH, VOCAB_SIZE)))
    hidden, weight, other_hidden, other_weight = inputs
    logits_bytes = 4 * len(hidden) * len(weight)

    def check(theirs, expected):
        # On a GPU, Triton multiplies float32 in TF32.
        for result, our_result in zip(theirs, expected, strict=True):
            assert_near(result, our_result, 5e-2 if dtype == "bfloat16" or ON_GPU else 1e-3)

    small = partial(fused, scratch_bytes=SMALL_SCRATCH_MB * 10**6)
    contenders = [
        ours(with_backward(fused), needs_bytes=logits_bytes),
        ours(with_backward(small), f"in {SMALL_SCRATCH_MB:,} MB", needs_bytes=logits_bytes),
        Contender("compiled", lambda: with_backward(torch.compile(formula)), needs_bytes=3 * logits_bytes, static=True),
        Contender("TRL", load_trl, needs_bytes=8 * weight.numel()),
        Contender("Liger", load_liger, needs_bytes=8 * weight.numel() + 6 * logits_bytes, static=True),
        bare_products(*inputs),
    ]
    case = Case(
        inputs,
        contenders,
        check,
        digest=lambda outputs: (outputs[0].detach(), outputs[1], outputs[2][::97].clone()),
        small_inputs=(hidden[:2], weight, other_hidden[:2], other_weight),
        fresh_memory=True,
        output_bytes=hidden.nbytes + weight.nbytes,
    )
    bench(label, case)
