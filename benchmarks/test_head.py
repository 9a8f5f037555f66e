"""A head and the PPO loss, forward and backward, beside torch, TRL, verl and Liger.

A ragged batch has lengths from a quarter of the width to all of it, and a quarter of its sequences have zero advantage.
PPO clips no token. Only the first ragged batch runs beside every rival. "Two ops" keeps no logits, and so needs a
fourth matrix product. Our memory stays within its budget of 512 MB, and that of the rivals that keep logits grows with
the tokens and the vocabulary.

head.py defines the rivals and the floor. The compiled rival takes one exponential a logit, for any number of rows. The
floor is the bare matrix products that are needed: the logits of the live rows, and the gradients from the rows that
have one.
"""

import pytest

from benchmarks.harness.contest import ours
from benchmarks.harness.section import Headline, Section
from benchmarks.head import N_SEQUENCES, head_case, make_inputs, one_op, two_ops, with_backward

LENGTH, WIDTH, VOCAB_SIZE, LARGE_VOCAB_SIZE = 256, 896, 32_000, 151_936
DTYPES, WORKLOADS = ("bfloat16", "float32"), ("ragged", "dense")


def label(dtype, workload, frozen=False, length=LENGTH, vocab_size=VOCAB_SIZE):
    head = "Frozen head" if frozen else "Head"
    return f"{head}, {dtype}, {workload} {N_SEQUENCES}×{length:,}, vocabulary {vocab_size:,}"


FULL_SIZE = {"length": LENGTH // 2, "vocab_size": LARGE_VOCAB_SIZE}
SECTION = Section(
    "The head",
    """
    This is `linear_policy_loss` with PPO, from hidden states of width 896. "Two
    ops" is `linear_logprobs` and then `policy_loss`. Memory leaves out the returned gradients. A dense batch has
    neither padding nor zero advantages, and a frozen head needs no gradient of its weight.

    Every rival but Liger is spared the padding. **TRL and verl run without their Triton kernels on a CPU**, so the
    compiled form is the fairest rival.
    """,
    order=30,
    headlines=[
        Headline(
            [label(dtype, "ragged") for dtype in DTYPES],
            "The output layer with its loss",
            {"Liger": "Liger", "compiled": "`torch.compile`"},
        )
    ],
)


@pytest.mark.parametrize(
    ("workload", "frozen", "length", "vocab_size"),
    [
        *((workload, frozen, LENGTH, VOCAB_SIZE) for frozen in (False, True) for workload in WORKLOADS),
        ("ragged", False, *FULL_SIZE.values()),
        pytest.param("ragged", False, 10 * LENGTH, LARGE_VOCAB_SIZE, marks=pytest.mark.large),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_head_and_loss(bench, quick, dtype, workload, frozen, length, vocab_size):
    name, ragged = label(dtype, workload, frozen, length, vocab_size), workload == "ragged"
    bench.skip_emulated(name, dtype)
    shape = (8, 64, 1000) if quick else (length, WIDTH, vocab_size)
    inputs = make_inputs(dtype, *shape, ragged=ragged, frozen=frozen)
    if ragged and not frozen and vocab_size == VOCAB_SIZE:
        bench(name, head_case(*inputs, own=[ours(with_backward(one_op)), ours(with_backward(two_ops), "two ops")]))
    else:
        bench(name, head_case(*inputs, against=["compiled"]))
