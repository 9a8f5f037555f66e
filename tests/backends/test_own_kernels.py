"""No backend passes for a kernel by calling the reference."""

import inspect
import sys

import pytest
import torch

import rlkernels as rk
from rlkernels.backends import reference
from tests.support.programs import every_primitive, users_inputs
from tests.support.targets import REFERENCE
from tests.support.tokens import assert_same_bits, call, make_batch, run_drift, run_loss, run_mask
from tests.support.vocab import assert_near, make_head, make_logits, run_linear, run_token

BATCH = make_batch((2, 50))
SUPPORT = torch.tensor([3, 17, -100, 8]).expand(2, 3, 4)


def loss(target):
    return run_loss(target, *BATCH, objective=rk.DPPO())


def mask_and_drift(target):
    return run_mask(target, *BATCH), run_drift(target, *BATCH)


def custom_objective(target):
    return run_loss(target, *BATCH, objective=every_primitive(), inputs=users_inputs(BATCH[1]))


def topk_divergence(target):
    new, old = (x[:, :5] - 2 for x in BATCH[:2])
    return [call(rk.topk_divergence, target, new, old, metric=metric).cpu() for metric in ("tv", "kl")]


def logits(target, **options):
    return run_token(target, *make_logits((2, 3, 20)), entropy=True, **options)


def logits_over_a_support(target):
    return logits(target, support_ids=SUPPORT)


def head(target, **options):
    return run_linear(target, *make_head((2, 3), 8, 20), entropy=True, **options)


def head_over_a_support(target):
    return head(target, support_ids=SUPPORT)


COMPARISONS = {
    **dict.fromkeys((loss, mask_and_drift, custom_objective, topk_divergence), assert_same_bits),
    **dict.fromkeys((logits, logits_over_a_support, head, head_over_a_support), assert_near),
}


def disable_the_reference(monkeypatch):
    """Replaces each function's code, which also stops a backend that has imported it under a name of its own."""

    def refuse(*_, **__):
        raise AssertionError("the reference ran")

    for name, module in list(sys.modules.items()):
        if name.startswith(reference.__name__):
            for value in vars(module).values():
                if inspect.isfunction(value) and value.__module__ == name and not value.__closure__:
                    monkeypatch.setattr(value, "__code__", refuse.__code__)
    monkeypatch.delattr(reference.exact, "_Exp")


@pytest.mark.parametrize("results", COMPARISONS)
def test_kernels_do_not_run_the_reference(kernel, results, monkeypatch):
    expected = results(REFERENCE)
    disable_the_reference(monkeypatch)
    COMPARISONS[results](results(kernel), expected)


@pytest.mark.parametrize(
    ("results", "name"),
    [
        (loss, "policy_loss"),
        (mask_and_drift, "order_statistics"),
        (custom_objective, "policy_loss"),
        (topk_divergence, "topk_divergence"),
        (logits, "scan_logits"),
        (logits_over_a_support, "logits_gradient"),
        (head, "merge_partials"),
        (head_over_a_support, "gathered_products"),
        (head_over_a_support, "weighted_sums"),
    ],
)
def test_the_reference_in_the_place_of_one_kernel_is_noticed(results, name, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("rlkernels.backends.cpu"), name, getattr(reference, name))
    disable_the_reference(monkeypatch)
    with pytest.raises(AssertionError, match="the reference ran"):
        results(REFERENCE._replace(backend="cpu"))
