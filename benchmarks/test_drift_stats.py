"""Every drift statistic with three quantiles, beside the ordinary formulas in torch and NumPy."""

import numpy as np
import pytest
import torch

import rlkernels as rk
from rlkernels.diagnostics.audit.cases import generated_batch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ordinary(xp, logprobs, old_logprobs, advantages, mask):
    """`xp` is torch or numpy."""
    new, old, advantages = logprobs[mask], old_logprobs[mask], advantages[mask]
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
    quantiles = xp.quantile(magnitude, xp.asarray([0.5, 0.9, 0.99], device=magnitude.device)).tolist()
    values = {
        "policy_drift_abs_p_mean": magnitude.mean(),
        "policy_drift_abs_p_max": magnitude.max(),
        "signed_drift_min": drift.min(),
        "signed_drift_max": drift.max(),
        "pos_adv_drift_max": drift[positive].max(),
        "neg_adv_drift_min": drift[negative].min(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
    }
    return (
        {key: int(xp.count_nonzero(flag)) for key, flag in flags.items()}
        | {key: float(value) for key, value in values.items()}
        | {f"policy_drift_abs_p_q{level}": value for level, value in zip((50, 90, 99), quantiles, strict=True)}
    )


CONTENDERS = {
    "rlkernels": lambda batch: rk.drift_stats(*batch).to_dict(),
    "torch": lambda batch: ordinary(torch, *batch),
    "numpy": lambda batch: ordinary(np, *(tensor.cpu().numpy() for tensor in batch)),
}


@pytest.mark.benchmark(max_time=1)
@pytest.mark.parametrize("contender", CONTENDERS)
def test_drift_stats(benchmark, contender):
    batch = [tensor.to(DEVICE) for tensor in generated_batch(512, 8192)]
    stats, ours = CONTENDERS[contender](batch), CONTENDERS["rlkernels"](batch)
    assert stats == pytest.approx({key: ours[key] for key in stats}, rel=1e-4)
    benchmark.group = "drift_stats 512×8192"
    benchmark(CONTENDERS[contender], batch)
