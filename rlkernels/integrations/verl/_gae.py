"""Swaps `gae` in for verl's own. A registered estimator would not do: verl hands those no values of the critic."""

from torch import Tensor

from rlkernels._files.extras import require
from rlkernels.integrations.verl._swap import Swap
from rlkernels.ops.rollouts.gae import gae


def _estimate(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    from verl.utils.torch_functional import masked_whiten

    advantages, returns = gae(token_level_rewards, values, response_mask, gamma=gamma, lam=lam)
    return masked_whiten(advantages, response_mask), returns


def use_fused_gae() -> Swap:
    """Makes `algorithm.adv_estimator=gae` run our kernel in place of verl's Python loop, throughout this process.

    It gives verl's whitened advantages and its returns at every live token. verl's other estimators stay as they are.
    Call it in the process of verl's trainer. The result has `undo()` and is a context manager.
    """
    require("verl")
    from verl.trainer.ppo import core_algos

    swap = Swap()
    swap.replace(core_algos, "compute_gae_advantage_return", _estimate)
    return swap
