"""`python tests/release/pickles.py FILE` saves an object of each public kind, with what the release makes of it.

It uses only what the first release had, so that any release can run it.
"""

import functools
import inspect
import sys
import tempfile
from pathlib import Path

import torch

import rlkernels as rk
from rlkernels import diagnostics, serving

DATA = Path(__file__).parents[1] / "data"
TRUST_REGIONS = [
    {},
    {"dppo": rk.DPPO("kl", 0.02, 0.1, None), "ppo": rk.PPO(0.1, 0.3, dual_clip=1.2), "quantiles": (0.25,)},
    {"dppo": rk.DPPO(delta=0.05, ratio_cap=1.5), "ppo": rk.PPO(0.7, ratio_cap=1.1), "backend": "reference"},
    {"ppo": rk.PPO(0.0, dual_clip=2.0, ratio_cap=3.0), "quantiles": ()},
]
OBJECTIVES = [
    rk.PPO(0.1, 0.3),
    rk.GSPO(0.01),
    rk.DPPO("kl"),
    rk.CISPO(1.3, 0.8),
    rk.SAPO(),
    rk.DRO(),
    rk.ImportanceSampling(),
    rk.Reinforce(),
]


def checkpoint():
    generator = torch.Generator().manual_seed(0)
    old, step, advantages = (torch.randn(2, 12, generator=generator) for _ in range(3))
    batch = (step / 2 - old.abs()).clamp(max=0), -old.abs(), advantages, advantages < 1

    accumulators = [rk.DriftAccumulator(**settings) for settings in TRUST_REGIONS]
    twins = [rk.DriftAccumulator(**settings) for settings in TRUST_REGIONS]
    for accumulator in (*accumulators, *twins, *twins):
        accumulator.update(*batch)

    with tempfile.TemporaryDirectory() as folder:
        recorder = rk.RunRecorder(folder)
    recorder.add(*batch)
    recorder._directory = recorder._folder = Path("run")  # a place that any machine can have

    loss = rk.policy_loss(*batch, objective=rk.PPO(), kl_penalty=rk.KLPenalty(0.1), ref_logprobs=batch[1])
    statistics = loss.stats, rk.drift_stats(*batch)
    modules = rk, diagnostics, serving
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {
        "batch": batch,
        "names": {name: value for name, value in public.items() if inspect.isroutine(value) or inspect.isclass(value)},
        "accumulators": accumulators,
        "after a second update": [twin.compute().to_dict() for twin in twins],
        "recorder": recorder,
        "report": diagnostics.analyze_trajectories(DATA / "trajectories"),
        "losses": [functools.partial(rk.policy_loss, objective=objective) for objective in OBJECTIVES],
        "their values": [rk.policy_loss(*batch, objective=objective).loss for objective in OBJECTIVES],
        "results": (loss, rk.token_logprobs(old, torch.tensor([3, 5]), entropy=True)),
        "statistics": [(stats, stats.to_dict()) for stats in statistics],
        "settings": settings(),
        "errors": [diagnostics.InputError("a file"), serving.BadRequest("a request")],
    }


def settings():
    calibrator = serving.ConformalCalibrator(["yes", "no"], 1.5, 0.7, alpha=0.1)
    return [*OBJECTIVES, rk.KLPenalty(0.1, "k2"), diagnostics.DriftThresholds(0.01), calibrator]


if __name__ == "__main__":
    torch.save(checkpoint(), sys.argv[1])
