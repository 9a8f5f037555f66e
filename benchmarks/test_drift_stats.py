"""Every drift statistic with three quantiles, beside the ordinary formulas in torch and NumPy.

The batches and the floor are those of batches.py. The rivals select the live tokens and use the ordinary formulas, then
`torch.quantile` or `numpy.quantile`. In the compiled form the formulas are one graph. Above 16 million tokens
`torch.quantile` refuses, so `torch.kthvalue` stands in. On a GPU, NumPy's time includes the copy to the host.
"""

from functools import partial

import numpy as np
import pytest
import torch

import rlkernels as rk
from benchmarks.batches import TENFOLD, label, make_batch, one_pass
from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.section import Section

SECTION = Section(
    "Masks and statistics",
    """
    The drift statistics include three exact quantiles. **To find those torch sorts, which is slow on a CPU.**
    """,
    order=62,
    is_in_manual=False,
)
LEVELS = (0.5, 0.9, 0.99)
LARGEST_TORCH_QUANTILE = 1 << 24


def reductions(xp, new, old, advantages):
    """|p − q| and all statistics but its quantiles. `xp` is torch or numpy."""
    log_ratio = (new - old).clip(-20, 20)
    ratio, drift = xp.exp(log_ratio), xp.exp(new) - xp.exp(old)
    magnitude, positive, negative, over_cap = abs(drift), advantages > 0, advantages < 0, ratio > 10
    flags = {
        "n_nonfinite": ~xp.isfinite(drift),
        "n_pos_adv": positive,
        "n_neg_adv": negative,
        "removed_nonzero_grad_pos": positive & (drift > 0.15),
        "removed_nonzero_grad_neg": negative & (drift < -0.15),
        "ppo_clipped": (positive & (ratio > 1.2)) | (negative & (ratio < 0.8)),
        "ratio_cap_hits": over_cap,
        "ratio_cap_hits_nonzero_adv": over_cap & (positive | negative),
        "abs_drift_gt_delta_tokens": magnitude > 0.15,
    }
    return magnitude, {key: xp.count_nonzero(flag) for key, flag in flags.items()} | {
        "policy_drift_abs_p_mean": magnitude.mean(),
        "policy_drift_abs_p_max": magnitude.max(),
        "signed_drift_min": drift.min(),
        "signed_drift_max": drift.max(),
        "pos_adv_drift_max": xp.where(positive, drift, -1).max(),
        "neg_adv_drift_min": xp.where(negative, drift, 1).min(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
    }


def with_quantiles(keys, values):
    return dict(zip([*keys, *(f"policy_drift_abs_p_q{100 * level:g}" for level in LEVELS)], values, strict=True))


def in_torch(reduce, logprobs, old_logprobs, advantages, mask):
    live = mask.flatten().nonzero()[:, 0]
    magnitude, stats = reduce(
        *(values.flatten().index_select(0, live) for values in (logprobs, old_logprobs, advantages))
    )
    if len(live) <= LARGEST_TORCH_QUANTILE:
        quantiles = magnitude.quantile(magnitude.new_tensor(LEVELS))
    else:  # torch.quantile refuses, and among so many values the nearest one will do
        quantiles = [magnitude.kthvalue(round(level * len(live))).values for level in LEVELS]
    return with_quantiles(stats, torch.stack([value.double() for value in (*stats.values(), *quantiles)]).tolist())


def in_numpy(*batch):
    *arrays, mask = (tensor.cpu().numpy() for tensor in batch)
    magnitude, stats = reductions(np, *(values[mask] for values in arrays))
    return with_quantiles(stats, map(float, (*stats.values(), *np.quantile(magnitude, LEVELS, overwrite_input=True))))


def check(theirs, expected):
    for key, value in theirs.items():
        assert value == pytest.approx(expected[key], rel=1e-4), f"{key} is {value} for {expected[key]}"


@pytest.mark.parametrize("size", ["big", TENFOLD])
def test_drift_stats(bench, quick, size):
    batch, eager = make_batch(size, quick), partial(reductions, torch)
    contenders = [
        ours(lambda *inputs: rk.drift_stats(*inputs).to_dict()),
        rival("eager", partial(in_torch, eager)),
        rival("compiled", partial(in_torch, torch.compile(eager, fullgraph=True, dynamic=True))),
        rival("NumPy", in_numpy),
        one_pass(batch),
    ]
    bench(label("Drift statistics", size), Case(batch, contenders, check, fresh_memory=batch.needs_fresh_memory))
