"""The correction, GAE and the critic's loss, beside verl's.

They run on the largest default batch of batches.py. The correction truncates its weights at 2 and reads its statistics
on the host. Its rival is verl's `compute_rollout_correction_weights`, which reports a similar set, and not the wrapper
that adds perplexities. verl's GAE runs without its whitening, which ours does not do. The value loss is clipped, and is
timed with its backward.
"""

from functools import partial
from unittest import mock

import torch

import rlkernels as rk
from benchmarks.batches import label, make_batch
from benchmarks.harness.contest import Case, Contender, assert_near, ours
from benchmarks.harness.section import Section

CORRECTION, SEQUENCE_CORRECTION, GAE, VALUE_LOSS = (
    label(work, "big") for work in ("Token correction", "Sequence correction", "GAE", "Value loss")
)
SECTION = Section(
    "Around the loss",
    """
    These are `rollout_correction`, `gae` and `value_loss`. verl's GAE loops over the positions in Python.
    """,
    order=66,
    is_in_manual=False,
)
near = partial(assert_near, tolerance=1e-4)


def correction_case(level, quick):
    new, old, _, mask = make_batch("big", quick)
    if level == "sequence":
        new = old + (new - old) / 500  # or every product would be far from 1

    def step(new, old, mask):
        weights, _, stats = rk.rollout_correction(new, old, mask, level=level, high=2.0)
        stats.to_dict()
        return weights

    def load_verl():
        from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

        return lambda new, old, mask: compute_rollout_correction_weights(new - old, mask, level, 2.0)[0]

    # A float mask spares verl a conversion in each product.
    return Case((new, old, mask.float()), [ours(step), Contender("verl", load_verl)], near)


def test_token_correction(bench, quick):
    bench(CORRECTION, correction_case("token", quick))


def test_sequence_correction(bench, quick):
    bench(SEQUENCE_CORRECTION, correction_case("sequence", quick))


def test_gae(bench, quick):
    values, rewards, _, mask = make_batch("big", quick)

    def load_verl():
        from verl.trainer.ppo import core_algos

        @mock.patch.object(core_algos.verl_F, "masked_whiten", lambda advantages, _: advantages)
        def step(*inputs):
            return core_algos.compute_gae_advantage_return(*inputs, 0.99, 0.95)

        return step

    contenders = [ours(partial(rk.gae, gamma=0.99, lam=0.95)), Contender("verl", load_verl)]
    bench(GAE, Case((rewards, values, mask.float()), contenders, near, digest=lambda results: results[1] * mask))


def test_value_loss(bench, quick):
    values, old_values, returns, mask = make_batch("big", quick)

    def with_backward(loss):
        return lambda values, *others: torch.autograd.grad(loss(values, *others)[0], values)[0]

    def load_verl():
        from verl.trainer.ppo.core_algos import compute_value_loss

        return with_backward(lambda values, old, returns, mask: compute_value_loss(values, returns, old, mask, 0.2))

    contenders = [ours(with_backward(partial(rk.value_loss, clip=0.2))), Contender("verl", load_verl)]
    bench(VALUE_LOSS, Case((values.requires_grad_(), old_values, returns, mask.float()), contenders, near))
