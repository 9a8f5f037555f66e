import json
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tinker
import torch
from tinker.types import Datum, ForwardBackwardOutput, ModelInput, TensorData

import rlkernels as rk
from rlkernels.audit.forced_cases import BOUNDARY_CASES, BOUNDARY_DELTA, FORCED_CASES
from rlkernels.backends import cpu
from rlkernels.integrations.tinker import diagnostics, make_loss, token_terms
from tests.support.targets import DATA

OBJECTIVES = [
    rk.DPPO("kl"),
    rk.PPO(0.2, 0.28),
    rk.GSPO(0.02),
    rk.CISPO(),
    rk.SAPO(),
    rk.DRO(),
    rk.ImportanceSampling(),
    rk.Reinforce(),
    rk.GMPO(0.05),
    rk.IPO(0.05),
]


def datum(length, **inputs):
    tokens = list(range(length))
    return Datum(ModelInput.from_ints(tokens), {"target_tokens": torch.tensor(tokens), **inputs})


def through_tinker(loss_fn, data, logprobs):
    """The client's half of `forward_backward_custom`: the loss, each datum's gradient and the metrics."""
    forward = ForwardBackwardOutput("ArrayRecord", [{"logprobs": TensorData.from_torch(row)} for row in logprobs])
    result = tinker.TrainingClient._compute_custom_loss(data, loss_fn, forward)
    return result.loss_sum, [-item.loss_fn_inputs["weights"].to_torch() for item in result.data], result.metrics


@pytest.fixture(scope="module")
def recorded():
    """A recorded batch: padded, and as ragged data whose first two tokens are masked."""
    with np.load(DATA / "dppo" / "batch.npz") as saved:
        new, old, advantages, mask = (torch.tensor(saved[key]) for key in ("current_lp", "sampler_lp", "adv", "mask"))
    lengths = [min(int(row.sum()), 64 - 3 * index) for index, row in enumerate(mask)]
    mask = (torch.arange(64) >= 2) & (torch.arange(64) < torch.tensor(lengths)[:, None])
    data = [
        datum(n, logprobs=old[i, :n], advantages=advantages[i, :n], mask=mask[i, :n].long())
        for i, n in enumerate(lengths)
    ]
    logprobs = [row[:n] for row, n in zip(new, lengths, strict=True)]
    return SimpleNamespace(padded=(new, old, advantages, mask), data=data, logprobs=logprobs)


def forced(cases):
    return (
        torch.tensor([math.log(case.new_prob) for case in cases], dtype=torch.float64, requires_grad=True),
        torch.tensor([math.log(case.old_prob) for case in cases], dtype=torch.float64),
        torch.tensor([case.advantage for case in cases]),
        torch.tensor([int(case.live) for case in cases]),
    )


def plain_datum(**inputs):
    return SimpleNamespace(loss_fn_inputs={key: SimpleNamespace(to_torch=x.clone) for key, x in inputs.items()})


@pytest.mark.parametrize(
    ("mode", "objective"), [("dppo", rk.DPPO()), ("grpo", rk.PPO()), *((o, o) for o in OBJECTIVES)]
)
def test_ragged_data_give_the_bits_of_the_padded_batch(mode, objective, recorded):
    new, *rest = recorded.padded
    new = new.clone().requires_grad_()
    expected = rk.policy_loss(new, *rest, objective=objective, reduction="token-sum", backend="reference").loss
    expected.backward()

    loss, gradients, _ = through_tinker(make_loss(mode), recorded.data, recorded.logprobs)
    assert loss == expected.item()
    for gradient, row in zip(gradients, new.grad, strict=True):
        assert gradient.dtype is torch.float32 and torch.equal(gradient, row[: len(gradient)])


def test_grpo_is_the_clipped_surrogate_at_08_and_12(recorded):
    new, old, advantages, mask = recorded.padded
    new = new.clone().requires_grad_()
    ratio = (new - old).exp()
    plain, clipped = -ratio * advantages, -ratio.clamp(0.8, 1.2) * advantages
    expected = torch.maximum(plain, clipped) * mask
    terms = token_terms(new, old, advantages, mask, "grpo")
    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), new) for x in (terms, expected)))
    fraction = diagnostics(new, old, advantages, mask)["grpo_clip_fraction"]
    assert fraction == (clipped > plain)[mask].double().mean().item() > 0


@rk.custom_objective
def distilled(token, beta=0.5):
    gap = token.logprob - token.inputs["teacher"]
    return token.inputs["trust"] * beta * gap**2 - token.advantage * token.ratio


def with_inputs(data, **columns):
    return [
        Datum(item.model_input, item.loss_fn_inputs | {key: rows[index] for key, rows in columns.items()})
        for index, item in enumerate(data)
    ]


def ragged(padded, recorded):
    return [row[: len(own)] for row, own in zip(padded, recorded.logprobs, strict=True)]


def assert_gives(loss_fn, data, recorded, formula):
    """`formula` gives each token's loss from the padded log-probs. Returns the metrics."""
    new = recorded.padded[0].clone().requires_grad_()
    expected = formula(new)[recorded.padded[3]].sum()
    expected.backward()
    loss, gradients, metrics = through_tinker(loss_fn, data, recorded.logprobs)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(gradients, ragged(new.grad, recorded))
    return metrics


def test_a_custom_objective_reads_its_inputs_from_the_data(recorded):
    _, old, advantages, _ = recorded.padded
    teacher, trust = old.flip(0), torch.linspace(0, 1, len(old))[:, None]
    data = with_inputs(recorded.data, teacher=ragged(teacher, recorded), trust=trust)
    loss_fn = make_loss(distilled(0.3))
    assert_gives(loss_fn, data, recorded, lambda x: trust * 0.3 * (x - teacher) ** 2 - advantages * (x - old).exp())
    with pytest.raises(ValueError, match=r"data\[0\].loss_fn_inputs\['teacher'\] is missing"):
        through_tinker(loss_fn, recorded.data, recorded.logprobs)


def test_a_correction_counts_the_ratio_to_the_sampler_once(recorded):
    new, sampler, advantages, mask = recorded.padded
    weights = (new - sampler).exp().clamp(max=1.05)
    loss_fn = make_loss(rk.ImportanceSampling(), correction={"high": 1.05})
    metrics = assert_gives(loss_fn, recorded.data, recorded, lambda x: -weights * advantages * (x - new).exp())
    assert metrics["correction/n_above"] == ((new - sampler).exp() > 1.05)[mask].sum() > 0


def test_with_a_correction_the_trust_region_is_around_the_trainers_old_logprobs(recorded):
    new, sampler, advantages, mask = recorded.padded
    anchor = sampler + torch.linspace(-0.3, 0.3, len(new))[:, None]
    data = with_inputs(recorded.data, old_logprobs=ragged(anchor, recorded))
    weights = (anchor - sampler).exp()
    kept = (weights > 0.85) & (weights < 1.2)

    def formula(x):
        ratio = (x - anchor).exp()
        return kept * weights * torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))

    loss_fn = make_loss("grpo", correction={"level": "geometric", "low": 0.85, "high": 1.2, "action": "reject"})
    metrics = assert_gives(loss_fn, data, recorded, formula)
    assert metrics["n_loss_tokens"] == (kept & mask).sum() < mask.sum()
    with pytest.raises(ValueError, match=r"data\[1\].loss_fn_inputs\['old_logprobs'\] is missing"):
        through_tinker(loss_fn, [data[0], recorded.data[1]], recorded.logprobs[:2])


def test_a_bad_or_idle_correction_is_named(recorded):
    with pytest.raises(ValueError, match="level must be one of"):
        make_loss("grpo", correction={"level": "word"})
    with pytest.raises(TypeError, match="threshold"):
        make_loss("grpo", correction={"threshold": 2})
    with pytest.raises(TypeError, match="correction must be a dict"):
        make_loss("grpo", correction=2.0)
    with pytest.warns(UserWarning, match="DPPO sees no drift"):
        through_tinker(make_loss("dppo", correction={}), recorded.data, recorded.logprobs)


def test_all_data_go_through_one_packed_call(recorded):
    with mock.patch.object(cpu, "policy_loss", wraps=cpu.policy_loss) as kernel:
        through_tinker(make_loss("dppo"), recorded.data, recorded.logprobs)
    kernel.assert_called_once()
    assert kernel.call_args.args[0].logprobs.numel() == sum(map(len, recorded.logprobs))


@pytest.mark.parametrize(("cases", "options"), [(FORCED_CASES, {}), (BOUNDARY_CASES, {"delta": BOUNDARY_DELTA})])
def test_float64_gives_the_forced_gradients_exactly(cases, options):
    new, old, advantages, mask = forced(cases)
    terms = token_terms(new, old, advantages, mask, "dppo", **options)
    loss, _ = make_loss("dppo", **options)([plain_datum(logprobs=old, advantages=advantages, mask=mask)], [new])
    assert terms.shape == new.shape and terms.dtype is loss.dtype is torch.float64
    assert loss.item() == pytest.approx(terms.sum().item(), rel=1e-14)
    for total in (terms.sum(), loss):
        assert torch.autograd.grad(total, new)[0].tolist() == [case.gradient for case in cases]


def test_diagnostics_of_the_forced_cases():
    inputs = forced(FORCED_CASES)
    stats, drift = diagnostics(*inputs), rk.drift_stats(*inputs).to_dict()
    assert stats == {**drift, "grpo_clip_fraction": drift["ppo_clipped"] / 14, "dppo_removed_gradient_tokens": 4}
    assert diagnostics(*inputs, delta=0.3)["dppo_removed_gradient_tokens"] == 0


@pytest.mark.parametrize(
    ("arguments", "delta"),
    [
        (("dppo",), 0.15),
        (("grpo",), 0.15),
        (("grpo", 0.05), 0.05),
        (("dppo", 0.05), 0.05),
        ((rk.DPPO(delta=0.1),), 0.1),
    ],
)
def test_the_metrics_are_the_diagnostics(arguments, delta, recorded):
    metrics = through_tinker(make_loss(*arguments), recorded.data, recorded.logprobs)[2]
    assert metrics == pytest.approx(diagnostics(*recorded.padded, delta=delta), rel=1e-12)
    assert metrics["dppo_removed_gradient_tokens"] > 0


def test_masked_and_empty_data_get_zero_gradients_and_the_metrics_stay_finite():
    data = [
        datum(2, logprobs=[math.nan, -1.0], advantages=[1.0, math.inf], mask=torch.zeros(2)),
        datum(0, logprobs=[], advantages=[]),
    ]
    loss, gradients, metrics = through_tinker(make_loss("dppo"), data, [torch.tensor([-1.0, -2.0]), torch.empty(0)])
    assert loss == 0 and [gradient.tolist() for gradient in gradients] == [[0, 0], []]
    assert metrics["n_loss_tokens"] == 0 and "grpo_clip_fraction" not in metrics
    assert {type(value) for value in metrics.values()} == {float}
    json.dumps(metrics, allow_nan=False)


def test_a_live_nan_reaches_the_loss_and_is_counted():
    data = [datum(2, logprobs=[math.nan, -1.0], advantages=[1.0, 1.0])]
    loss, _, metrics = through_tinker(make_loss("dppo"), data, [torch.tensor([-1.0, -1.0])])
    assert math.isnan(loss) and metrics["n_nonfinite"] == 1
    json.dumps(metrics, allow_nan=False)


@pytest.mark.parametrize("correction", [None, {"level": "geometric", "high": 2.0}])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.filterwarnings("ignore:with a correction")
def test_a_datum_without_a_mask_gives_what_the_masked_one_gives(objective, correction):
    mask = torch.tensor([0] * 20 + [1, 1, 1, 0, 0, 1, 1])  # a prompt, an action, a tool's reply and an answer
    sampler = -torch.linspace(0.1, 2, 27) * mask
    sampler[21] = 0  # a sampled token may be certain
    logprobs = [torch.where(mask == 1, sampler - 0.01, -3.0)] * 2
    rows = [{"logprobs": sampler, "advantages": 0.8 * mask}, {"logprobs": sampler - mask, "advantages": 0.0 * mask}]
    loss_fn = make_loss(objective, correction=correction)
    bare, masked = (
        through_tinker(loss_fn, [datum(27, **row, **more) for row in rows], logprobs) for more in ({}, {"mask": mask})
    )
    torch.testing.assert_close(bare, masked, rtol=0, atol=0)
    assert bare[2]["n_loss_tokens"] == 10


def test_masks_and_the_form_of_advantages_may_differ_between_data():
    data = [
        datum(2, logprobs=[-1.0, -1.0], advantages=torch.tensor([2, -3]), mask=torch.tensor([0.0, 0.5])),
        datum(3, logprobs=[-1.0] * 3, advantages=[0.5]),
    ]
    _, gradients, _ = through_tinker(make_loss("grpo"), data, [torch.full((2,), -1.0), torch.full((3,), -1.0)])
    assert [gradient.tolist() for gradient in gradients] == [[0, 3], [-0.5] * 3]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"logprobs": [-1.0] * 3}, r"data\[1\].loss_fn_inputs\['advantages'\] is missing.*'logprobs'"),
        ({"logprobs": [0.0, -1.0, -1.0], "advantages": [1.0]}, r"data\[1\].*would train that prompt"),
        ({"logprobs": [0.0, -1.0, -1.0], "advantages": [1.0] * 3}, r"data\[1\].*would train that prompt"),
        ({"logprobs": [-1.0] * 3, "advantages": [1.0], "weights": [0.0, 1.0, 1.0]}, r"data\[1\].*weights are 0"),
        ({"logprobs": [-1.0] * 4, "advantages": [1.0] * 3}, r"data\[1\].*'logprobs'.*\[3\]; got \[4\]"),
        ({"logprobs": [-1.0] * 3, "advantages": [1.0] * 2}, r"data\[1\].*'advantages'.*\[3\]; got \[2\]"),
        ({"logprobs": [-1.0] * 3, "advantages": [1.0], "mask": torch.ones(1)}, r"data\[1\].*'mask'"),
    ],
)
def test_a_bad_datum_is_named(inputs, message):
    data = [datum(3, logprobs=[-1.0] * 3, advantages=[1.0] * 3), datum(3, **inputs)]
    with pytest.raises(ValueError, match=message):
        through_tinker(make_loss("dppo"), data, [torch.zeros(3)] * 2)


def test_other_bad_input_is_named():
    loss_fn, one = make_loss("dppo"), datum(1, logprobs=[-1.0], advantages=[1.0])
    with pytest.raises(ValueError, match="1 data and 2 tensors"):
        loss_fn([one], [torch.zeros(1)] * 2)
    with pytest.raises(ValueError, match="at least one datum"):
        loss_fn([], [])
    with pytest.raises(ValueError, match="one target a position"):
        loss_fn([one], [torch.zeros(1, 5)])
    with pytest.raises(TypeError, match="to_torch"):
        loss_fn([SimpleNamespace(loss_fn_inputs={"logprobs": [-1.0]})], [torch.zeros(1)])
    with pytest.raises(ValueError, match="mode must be 'grpo', 'dppo' or an objective"):
        make_loss("ppo")
    with pytest.raises(ValueError, match="delta must be greater than 0"):
        make_loss("grpo", delta=0)
    with pytest.raises(ValueError, match="contradicts"):
        make_loss(rk.DPPO(delta=0.1), delta=0.2)
    with pytest.warns(UserWarning, match="no effect on the terms of 'grpo'"):
        token_terms(*forced(FORCED_CASES), "grpo", delta=0.1)
