"""A step of distillation, beside both models on each sequence alone and unpadded through their own forwards.

The rival computes logits for the completion alone. The teacher is half as wide again as the student, and the gradients
must agree.
"""

from functools import partial

import torch

from benchmarks import workloads
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.section import Section
from benchmarks.test_step import TINY, inputs_of, taken_gradient

LABEL, ALONE = "Distillation, long prompt", "each sequence alone"
WIDER = {"hidden_size": 768, "intermediate_size": 2304, "num_attention_heads": 12}
SECTION = Section(
    "A whole step",
    """
    Distillation is `model_divergence` with the same budget and its backward. It takes the reverse KL from a teacher
    that is 768 wide.
    """,
    order=6,
)


def planned(student, teacher, batch, max_tokens):
    from rlkernels.integrations.transformers import model_divergence

    tokens = batch.input_ids, batch.attention_mask, batch.mask
    model_divergence(
        student, teacher, *tokens, metric="reverse_kl", reduction="token-mean", max_tokens=max_tokens, backward=True
    )
    return taken_gradient(student)


def each_alone(student, teacher, batch, _max_tokens):
    sizes = zip(batch.attention_mask.sum(1).tolist(), batch.mask.sum(1).tolist(), strict=True)
    for ids, (length, n_scored) in zip(batch.input_ids, sizes, strict=True):
        inputs = {"input_ids": ids[None, : length - 1], "use_cache": False, "logits_to_keep": n_scored}
        with torch.no_grad():
            log_q = teacher(**inputs).logits.float().log_softmax(-1)
        log_p = student(**inputs).logits.float().log_softmax(-1)
        ((log_p.exp() * (log_p - log_q)).sum() / batch.mask.sum()).backward()
    return taken_gradient(student)


def test_model_divergence(bench, quick):
    student = workloads.dense_model(**TINY if quick else {})
    teacher = workloads.dense_model(**TINY | {"hidden_size": 48} if quick else WIDER).eval()
    small = inputs_of(workloads.long_prompt(scale=1 / 64), workloads.VOCAB_SIZE)
    inputs = small if quick else inputs_of(workloads.long_prompt(), workloads.VOCAB_SIZE)
    planned(student, teacher, *inputs)  # the first step on so long a batch is also compared with the own forwards
    contenders = [ours(partial(planned, student, teacher)), rival(ALONE, partial(each_alone, student, teacher))]
    check = partial(assert_near, tolerance=1e-4)
    bench(LABEL, Case(inputs, contenders, check, small_inputs=small, fresh_memory=True))
