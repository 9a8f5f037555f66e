import copy
import json
import math
import pickle

import pytest
import torch

import rlkernels as rk
from tests.support.tokens import assert_same_bits, make_batch


def both(new, old, advantages, mask):
    penalty = {"kl_penalty": rk.KLPenalty(0.1), "ref_logprobs": old}
    loss = rk.policy_loss(new, old, advantages, mask, objective=rk.PPO(), **penalty)
    return loss.stats, rk.drift_stats(new, old, advantages, mask, quantiles=(0.1, 0.5, 0.999))


@pytest.mark.parametrize("live", [True, False])
def test_each_key_is_an_attribute_with_the_same_value(live):
    *batch, mask = make_batch((4, 30))
    for stats in both(*batch, mask & live):
        for key, value in stats.to_dict().items():
            figure = getattr(stats, key)
            assert key in dir(stats) and figure.shape == ()
            assert math.isnan(figure) if value is None else repr(figure.item()) == repr(value)


def test_attributes_read_nothing_on_the_host():
    for stats in both(*make_batch((4, 30))):
        on_device = type(stats)(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in vars(stats).values()))
        assert all(getattr(on_device, key).is_meta for key in stats.to_dict())
        assert repr(on_device).startswith(type(stats).__name__)


def test_attributes_compile():
    def fraction(*batch):
        return rk.policy_loss(*batch, objective=rk.PPO()).stats.clip_fraction + rk.drift_stats(*batch).approx_kl

    batch = make_batch((4, 30))
    assert torch.compile(fraction, backend="eager", fullgraph=True, dynamic=True)(*batch) == fraction(*batch) > 0


def test_quantiles_compile_although_their_levels_are_symbolic():
    def quantiles(new, old, levels):
        stats = rk.drift_stats(new, old, quantiles=levels)
        return stats.policy_drift_abs_p_q90, getattr(stats, "policy_drift_abs_p_q33.33333333")

    compiled = torch.compile(quantiles, backend="aot_eager", fullgraph=True, dynamic=True)
    for width, levels in ((30, (0.5, 0.9, 1 / 3)), (41, (1 / 3, 0.1, 0.9))):
        new, old, _, _ = make_batch((4, width))
        assert_same_bits(compiled(new, old, levels), quantiles(new, old, levels))


def test_an_absent_figure_is_an_attribute_error():
    stats = rk.policy_loss(*make_batch((4, 30)), objective=rk.PPO()).stats
    with pytest.raises(AttributeError, match="LossStats has no figure 'kl_penalty'"):
        _ = stats.kl_penalty
    assert pickle.loads(pickle.dumps(stats)).to_dict() == copy.deepcopy(stats).to_dict() == stats.to_dict()


def test_the_repr_names_the_figures():
    x = torch.zeros(3)
    text = repr(rk.policy_loss(x, x - 1, torch.tensor([1.0, 0, 0]), objective=rk.PPO()).stats)
    assert text.startswith("LossStats(n_loss_tokens=3, n_nonfinite=0, ") and "clip_fraction=0.333333, " in text


def test_keys_without_a_value_can_be_left_out():
    new, old, advantages, mask = make_batch((4, 30))
    stats = rk.drift_stats(new, old, advantages * 0, mask)
    whole = json.loads(json.dumps(stats.to_dict(), allow_nan=False))
    assert whole["dppo_masked_nonzero_adv_fraction"] is None
    assert stats.to_dict(drop_none=True) == {key: value for key, value in whole.items() if value is not None}
