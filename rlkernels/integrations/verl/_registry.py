"""Our entries in verl's registry of policy losses."""

from collections.abc import Callable
from typing import Any

from rlkernels._files.extras import require
from rlkernels.integrations.verl import _losses, _special_losses
from rlkernels.integrations.verl._losses import Config, Loss
from rlkernels.objectives import Objective
from rlkernels.ops.arguments import check_instance

LOSSES = _losses.LOSSES | _special_losses.LOSSES


def register_objective(loss_mode: str, objective: Objective | Callable[[Config], Objective]) -> None:
    """Makes an objective available as `actor_rollout_ref.actor.policy_loss.loss_mode`, in this process.

    Call it in a module that `actor_rollout_ref.model.external_lib` names, so that each worker does. The loss gets
    verl's aggregation and weights, and reports `actor/ppo_kl`, `actor/pg_clipfrac` and `actor/pg_clipfrac_lower`.

    Args:
        loss_mode: a name that neither verl nor rlkernels uses.
        objective: an objective, or a function that makes one from verl's `ActorConfig`, such as
            `lambda config: IPO(delta=config.clip_ratio)`. It must not read `token.inputs`, because verl hands a loss no
            further tensors.
    """
    require("verl")
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY, register_policy_loss

    if not isinstance(loss_mode, str):
        raise TypeError(f"loss_mode must be a name, such as 'ipo'; got {loss_mode!r}")
    taken = POLICY_LOSS_REGISTRY.get(loss_mode)
    if taken is not None and not isinstance(taken, _Registered):
        raise ValueError(f"loss_mode={loss_mode!r} already names another loss; choose a new name")
    if isinstance(objective, type) or not callable(objective):
        fixed = _checked(objective)
        loss = _Registered(lambda _: fixed, _losses.CLIPS_AND_CAPS)
    else:
        loss = _Registered(lambda config: _checked(objective(config)), _losses.CLIPS_AND_CAPS)
    register_policy_loss(loss_mode)(loss)


def counterpart(loss_mode: str) -> Loss | None:
    """Our loss of that name, or the one that equals verl's own. None for anyone else's."""
    from verl.trainer.ppo import core_algos

    loss = core_algos.get_policy_loss_fn(loss_mode)
    if isinstance(loss, Loss):
        return loss
    return LOSSES.get(loss_mode) if getattr(loss, "__module__", None) == core_algos.__name__ else None


class _Registered(Loss):
    """A user's, which a later call may replace."""


def _checked(objective: Any) -> Objective:
    check_instance("objective", objective, Objective, "DPPO()")
    for name, line in objective._inputs():
        raise ValueError(f"verl gives a loss no further inputs, and the objective reads {name!r} at {line}")
    return objective
