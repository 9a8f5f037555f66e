import json
import math

import numpy as np
import pytest
import torch

import rlkernels as rk
from tests.support.targets import DATA, REFERENCE
from tests.support.tokens import assert_same_bits, call
from tests.support.vocab import DTYPES, leaf

METRICS = pytest.mark.parametrize("metric", ["tv", "kl"])


@pytest.fixture(scope="module")
def batch():
    return {name: torch.from_numpy(values) for name, values in np.load(DATA / "dppo" / "batch.npz").items()}


def divergence(target, new, old, metric):
    return call(rk.topk_divergence, target, new, old, metric=metric).cpu()


@METRICS
def test_the_divergences_of_the_dppo_authors(target, batch, metric):
    result, live = divergence(target, batch["current_topk_lp"], batch["sampler_topk_lp"], metric), batch["mask"] != 0
    torch.testing.assert_close(result[live], batch[f"topk_{metric}"][live], rtol=0, atol=4e-6)


@METRICS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_have_the_bits_of_the_reference(kernel, batch, metric, dtype, set_threads):
    set_threads(2)
    new, old = batch["current_topk_lp"].to(dtype, copy=True).view(-1, 20)[3:], batch["sampler_topk_lp"].view(-1, 20)[3:]
    for row, value in enumerate([math.nan, math.inf, -math.inf, -9999.0, -100.0, 0.0]):
        new[row, row] = value
    for inputs in ((new, old), (old[::9, ::3], new.T.contiguous().T[::9, ::3]), (new[0, 1:], old[0, 1:].double())):
        assert_same_bits([divergence(kernel, *inputs, metric)], [divergence(REFERENCE, *inputs, metric)])


@METRICS
@pytest.mark.parametrize("k", [1, 4, 21, 32, 35, 70])
def test_every_way_that_columns_divide(kernel, metric, k):
    new, old = torch.randn(2, 37, k + 1, generator=torch.Generator().manual_seed(k)).log_softmax(-1)[..., :k]
    inputs = new, old.bfloat16()
    assert_same_bits([divergence(kernel, *inputs, metric)], [divergence(REFERENCE, *inputs, metric)])


def test_known_values(target):
    def both(p, q):
        new, old = torch.tensor(p).log(), torch.tensor(q).log()
        return [divergence(target, new, old, metric).item() for metric in ("tv", "kl")]

    kl = 0.25 * math.log(0.25 / 0.5) + 0.5 * math.log(0.5 / 0.25)
    assert both([0.5, 0.25], [0.25, 0.25]) == pytest.approx([0.25, kl])
    assert both([0.5, 0.0, 0.25], [0.25, 0.0, 0.25]) == both([0.5, 0.25], [0.25, 0.25])
    assert both([0.5, 0.3], [0.5, 0.3]) == both([], []) == [0, 0]
    assert both([1.0], [0.5]) == pytest.approx([0.5, 0.5 * math.log(0.5) + 0.5 * math.log(0.5 / 1e-12)])
    assert both([0.0], [0.5]) == [0.5, math.inf]
    assert all(map(math.isnan, both([math.nan], [0.5]) + both([0.5], [math.nan])))


def test_a_lazily_negated_view_with_gaps(target):
    negated = torch._neg_view(torch.linspace(2, 4, 24, device=target.device).view(3, 8))[:, ::2]
    assert not divergence(target, negated, negated.resolve_neg(), "tv").any()


def test_shapes_dtypes_and_no_gradient(target):
    assert divergence(target, torch.zeros(2, 0, 5), torch.zeros(2, 0, 5), "tv").shape == (2, 0)
    result = divergence(target, leaf(torch.full((2, 1, 3, 5), -3.0).half()), torch.full((2, 1, 3, 5), -2.0), "kl")
    assert (result.shape, result.dtype, result.requires_grad) == ((2, 1, 3), torch.float32, False)
    assert rk.topk_divergence(torch.zeros(1).double(), torch.zeros(1)).dtype is torch.float64


@METRICS
def test_top_k_dppo_from_hidden_states_to_gradient(target, batch, metric):
    """A head of 22 tokens reproduces the recorded policy: its top 20, the sampled token if that is none, the rest."""
    case = json.loads((DATA / "dppo" / "cases.json").read_text())[f"topk_{metric}"]
    mask, top = batch["mask"] != 0, batch["current_topk_lp"].double()
    gap, slot = (top - batch["current_lp"][..., None]).abs().min(-1)
    ids = torch.where(gap < 1e-6, slot, 20)
    listed = torch.cat([top, torch.where(ids == 20, batch["current_lp"].double(), -30)[..., None]], -1)
    logits = torch.cat([listed, (1 - listed.exp().sum(-1, keepdim=True)).clamp(min=1e-12).log()], -1)
    weight = torch.linalg.qr(torch.randn(22, 22, generator=torch.Generator().manual_seed(0)).double()).Q
    wanted = batch[f"topk_{metric}_grad"][..., None] * (torch.eye(22)[ids] - logits.exp()) @ weight

    # The interpreter takes the first few tokens; the whole batch's count keeps their gradients the same.
    part = (slice(None), slice(2 if target.interpreted else None))
    hidden = leaf((logits @ weight).float()[part], target.device)
    top_ids = torch.arange(20).expand(top.shape)[part]
    scores = call(rk.linear_logprobs, target, hidden, weight.float(), ids[part], mask[part], extra_ids=top_ids)
    shift = call(rk.topk_divergence, target, scores.extra_logprobs, batch["sampler_topk_lp"][part], metric=metric)
    inputs = scores.logprobs, batch["sampler_lp"][part], batch["adv"][part], mask[part]
    options = {"objective": rk.DPPO(metric, case["delta"], ratio_cap=case["ratio_cap"]), "divergence": shift}
    loss, _ = call(rk.policy_loss, target, *inputs, normalizer=int(mask.sum()), **options)
    loss.backward()

    keep = call(rk.dppo_mask, target, *inputs, **options).cpu()
    assert torch.equal(keep, (batch[f"topk_{metric}_keep"] & mask)[part]) and not torch.equal(keep, mask[part])
    torch.testing.assert_close(hidden.grad.cpu().double(), wanted[part], rtol=1e-4, atol=1e-7)
    if not target.interpreted:
        assert loss.item() == pytest.approx(case["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old_logprobs": torch.zeros(2, 4)}, r"old_logprobs must have the shape of logprobs, \[2, 3\]"),
        ({"old_logprobs": torch.zeros(2, 3, device="meta")}, "old_logprobs must be on cpu"),
        ({"logprobs": torch.zeros(())}, r"logprobs must have the shape \[..., K\]"),
        ({"logprobs": None}, "logprobs must be a torch.Tensor"),
        ({"metric": "js"}, "metric must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rk.topk_divergence(**{"logprobs": torch.zeros(2, 3), "old_logprobs": torch.zeros(2, 3), **change})


@METRICS
def test_a_slot_without_an_id_is_empty_as_token_logprobs_and_a_sampler_write_it(target, metric):
    logits, old_logits = torch.randn(2, 19, 50, generator=torch.Generator().manual_seed(0))
    old, ids = old_logits.log_softmax(-1).topk(20)
    old[:, 15:], ids[:, 15:] = -math.inf, -100
    new = rk.token_logprobs(logits, ids[:, 0], extra_ids=ids).extra_logprobs
    assert_same_bits([divergence(target, new, old, metric)], [divergence(REFERENCE, new[:, :15], old[:, :15], metric)])
