"""Our entries in verl's registry of policy losses, with the settings, aggregation and metrics of verl's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels._files.extras import require
from rlkernels.objectives import CISPO, DPPO, DRO, GMPO, GSPO, PPO, SAPO, Objective, Reinforce, Token, custom_objective
from rlkernels.ops.arguments import check_instance
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.results import LossStats, PolicyLoss

Config = Any  # an ActorConfig, or a DictConfig with its fields
Result = tuple[Tensor, dict[str, float]]

_REDUCTIONS = {
    "token-mean": "token-mean",
    "token-sum": "token-sum",
    "seq-mean-token-mean": "seq-mean-token-mean",
    "seq-mean-token-sum": "seq-mean-token-sum",
    "seq-mean-token-sum-norm": "seq-mean-token-sum",
}
_GSPO_RATIO_CAP = math.exp(10.0)
_LEAST_WEIGHT = 1e-10  # verl adds it before it takes a weight's logarithm
_CORRECTION = ("rollout_is", "rollout_is_threshold", "rollout_is_batch_normalize", "rollout_rs", "rollout_rs_threshold")

# Each of verl's fractions is the sum of these counts over the number of live tokens.
_CLIPPED = ("n_clipped_pos_adv", "n_clipped_neg_adv", "n_clipped_zero_adv")
_CLIPS_AND_CAPS = {"actor/pg_clipfrac": _CLIPPED, "actor/pg_clipfrac_lower": ("n_capped",)}
_CLIPS_ONLY = {"actor/pg_clipfrac": _CLIPPED, "actor/pg_clipfrac_lower": ()}
_COUNTS = (*_CLIPPED, "n_capped", "n_loss_tokens", "n_nonfinite")


class MicroBatch(NamedTuple):
    log_prob: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    mask: Tensor
    weights: Tensor | None

    @property
    def log_ratio(self) -> Tensor:
        """Unclamped and without a gradient."""
        return (self.log_prob - self.old_log_prob).detach()


@dataclass(frozen=True, eq=False)
class Loss:
    """A function for verl's registry of policy losses."""

    objective: Callable[[Config], Objective]
    fractions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    default_aggregation: str = "token-mean"
    forced_aggregation: str | None = None
    clamps_ppo_kl: bool = True
    reads_old_log_prob: bool = True
    anchored_on_sampler: bool = False  # whatever `bypass_mode` says
    reads_whole_micro_batch: bool = False

    def __call__(
        self,
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str | None = None,
        config: Config = None,
        rollout_is_weights: Tensor | None = None,
    ) -> Result:
        if config is None:
            raise ValueError("config must be verl's ActorConfig; got None")
        mode = self.default_aggregation if loss_agg_mode is None else loss_agg_mode
        check_choice("loss_agg_mode", mode, _REDUCTIONS)
        anchor = old_log_prob if self.reads_old_log_prob else log_prob
        batch = MicroBatch(log_prob, anchor, advantages, response_mask.bool(), rollout_is_weights)
        return self.evaluate(batch, config, self.forced_aggregation or mode)

    def is_sum_over_rollouts(self, config: Config) -> bool:
        divides_by_width = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
        return not (self.reads_whole_micro_batch or divides_by_width)

    def evaluate(self, batch: MicroBatch, config: Config, mode: str) -> Result:
        loss, stats = self.fused(batch, config, mode)
        if not self.reads_old_log_prob:
            return loss, {}
        log_ratio = stats.log_ratio_mean if self.clamps_ppo_kl else _mean(batch.log_ratio, batch.mask)
        return loss, self._metrics(stats, log_ratio)

    def fused(
        self, batch: MicroBatch, config: Config, mode: str, counts: dict[str, Any] | None = None, **options: Any
    ) -> PolicyLoss:
        """`policy_loss` under verl's aggregation `mode`. `counts` replaces the config's global ones."""
        normalizer, scale = _normalization(mode, batch.mask.shape[-1], **(counts or config.global_batch_info))
        options |= {"reduction": _REDUCTIONS[mode], "normalizer": normalizer, "weights": batch.weights}
        loss, stats = policy_loss(*batch[:4], objective=self.objective(config), **options)
        return PolicyLoss(loss if scale == 1 else loss * scale, stats)

    def _metrics(self, stats: LossStats, log_ratio: Tensor) -> dict[str, float]:
        *counted, mean_log_ratio = torch.stack([*(getattr(stats, name) for name in _COUNTS), log_ratio]).tolist()
        totals = dict(zip(_COUNTS, counted, strict=True))
        n_tokens = max(totals["n_loss_tokens"], 1)
        metrics = {key: sum(totals[name] for name in counts) / n_tokens for key, counts in self.fractions.items()}
        ppo_kl = 0.0 - mean_log_ratio if totals["n_loss_tokens"] else 0.0
        metrics["actor/ppo_kl"] = math.nan if totals["n_nonfinite"] else ppo_kl
        return metrics


def _read_means(mask: Tensor, **values: Tensor) -> dict[str, float]:
    """Metrics that the kernel does not count: means over the live tokens, in one transfer."""
    means = torch.stack([_mean(tokens, mask) for tokens in values.values()]).tolist()
    return {f"actor/{name}": mean for name, mean in zip(values, means, strict=True)}


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.double().where(mask, 0).sum() / mask.sum().clamp(min=1)


def _normalization(
    mode: str,
    padded_length: int,
    dp_size: int = 1,
    batch_num_tokens: int | Tensor | None = None,
    global_batch_size: int | Tensor | None = None,
    loss_scale_factor: int | None = None,
) -> tuple[int | Tensor | None, float]:
    """The global count that a mean divides by, and a factor on the loss. `dp_size` undoes the ranks' averaging."""
    if mode == "token-sum":
        return None, dp_size
    name, count = (
        ("batch_num_tokens", batch_num_tokens) if mode == "token-mean" else ("global_batch_size", global_batch_size)
    )
    if count is None and dp_size > 1:
        raise ValueError(f"loss_agg_mode={mode!r} needs {name} in config.global_batch_info when dp_size > 1")
    if mode != "seq-mean-token-sum-norm":
        return count, dp_size
    if loss_scale_factor is None:
        loss_scale_factor = max(padded_length, 1)
    check_number("loss_scale_factor", loss_scale_factor, finite=True)
    return count, dp_size / loss_scale_factor


def _clip_range(config: Config, *, may_be_zero: bool = True) -> tuple[float, float]:
    def bound(name: str) -> float:
        name = "clip_ratio" if getattr(config, name) is None else name
        check_number(name, getattr(config, name), or_equal=may_be_zero)
        return getattr(config, name)

    return bound("clip_ratio_low"), bound("clip_ratio_high")


def _ratio_limit(config: Config, *, default: float, above: float) -> float:
    limit = config.get("clip_ratio_c", default)
    check_number("clip_ratio_c", limit, above=above)
    return limit


def _ppo(config: Config) -> PPO:
    return PPO(*_clip_range(config), dual_clip=_ratio_limit(config, default=3.0, above=1.0))


def _dppo(metric: str, config: Config) -> DPPO:
    cap = _ratio_limit(config, default=20.0, above=0.0)
    return DPPO(metric, *_clip_range(config, may_be_zero=False), ratio_cap=cap)


def _default_dppo(config: Config) -> DPPO:
    """verl's clip ratios default to PPO's values, and a config does not tell a default from a choice."""
    low, high = _clip_range(config)
    for name, value, verls, ours in (
        ("clip_ratio", config.clip_ratio, 0.2, 0.15),
        ("clip_ratio_low", low, 0.2, 0.15),
        ("clip_ratio_high", high, 0.2, 0.15),
        ("clip_ratio_c", config.get("clip_ratio_c", 3.0), 3.0, 10.0),
    ):
        if value not in (verls, ours):
            raise ValueError(
                f"rlkernels_dppo has the fixed thresholds of DPPO() and would ignore {name}={value}. To set your own, "
                "use loss_mode=rlkernels_dppo_tv with algorithm.rollout_correction.bypass_mode=true"
            )
    return DPPO()


def _gspo(config: Config) -> GSPO:
    return GSPO(*_clip_range(config), ratio_cap=_GSPO_RATIO_CAP)


def _cispo(config: Config) -> CISPO:
    low, high = _clip_range(config)
    return CISPO(ratio_cap=1 + high, ratio_floor=max(1 - low, 0.0))


def _sapo(config: Config) -> SAPO:
    return SAPO(config.tau_pos, config.tau_neg)


def _dro(config: Config) -> DRO:
    beta = config.policy_loss.dro_beta
    if beta is None:
        raise ValueError("rlkernels_dro needs a positive policy_loss.dro_beta; got None")
    check_number("policy_loss.dro_beta", beta, finite=True)
    return DRO(beta)


class _ClipCov(Loss):
    """PPO without a random few of the tokens whose covariance lies in a band (arXiv 2505.22617)."""

    def evaluate(self, batch: MicroBatch, config: Config, mode: str) -> Result:
        low, high = _clip_range(config)
        log_ratio, live = batch.log_ratio, batch.mask
        ratio, advantages = log_ratio[live].exp(), batch.advantages[live]
        clipped = torch.where(advantages > 0, ratio > 1 + high, (advantages < 0) & (ratio < 1 - low))
        covariance = _covariance(batch)
        in_band = (covariance > _setting(config, "clip_cov_lb", 1.0)) & (
            covariance < _setting(config, "clip_cov_ub", 5.0)
        )
        candidates = (in_band & ~clipped).nonzero()[:, 0]
        # One permutation from the CPU's generator, as in verl, so that a seed drops the same tokens.
        drawn = torch.randperm(len(candidates))[: _share(config, "clip_cov_ratio", len(covariance))]
        dropped = _flags(live, candidates[drawn])
        weights = (~dropped).float() if batch.weights is None else batch.weights * ~dropped
        loss, _ = self.fused(batch._replace(weights=weights), config, mode)
        return loss, _read_means(live, pg_clipfrac=dropped, ppo_kl=-log_ratio)


@custom_objective
def _penalized_where_chosen(token: Token, coef: float) -> Tensor:
    return coef * token.inputs["chosen"] * token.log_ratio.abs() - token.advantage * token.ratio


class _KLCov(Loss):
    """Importance sampling, with a penalty on the tokens of the largest covariance (arXiv 2505.22617)."""

    def evaluate(self, batch: MicroBatch, config: Config, mode: str) -> Result:
        covariance = _covariance(batch)
        largest = covariance.topk(_share(config, "kl_cov_ratio", len(covariance))).indices
        loss, _ = self.fused(batch, config, mode, inputs={"chosen": _flags(batch.mask, largest)})
        return loss, _read_means(batch.mask, ppo_kl=batch.log_ratio.abs())


class _GeoMean(Loss):
    """verl averages it over the micro-batch's rows, whatever the aggregation mode and the global counts."""

    def evaluate(self, batch: MicroBatch, config: Config, mode: str) -> Result:
        log_prob, old_log_prob, advantages, live, weights = batch

        def mean_by_row(values: Tensor) -> Tensor:
            return values.where(live, 0).sum(1, keepdim=True) / live.sum(1, keepdim=True).clamp(min=1)

        # A token's own advantage picks its clip, and with 0 leaves it out of the ratio. The row's mean scales the loss.
        signs = torch.where(advantages < 0, -1.0, 1.0)
        scale = signs * mean_by_row(advantages)
        if weights is not None:
            scale = scale * mean_by_row((weights + _LEAST_WEIGHT).log()).exp()
        signed = MicroBatch(log_prob.where(advantages != 0, old_log_prob), old_log_prob, signs, live, scale)
        loss, _ = self.fused(signed, config, "seq-mean-token-mean", counts={"global_batch_size": len(live)})

        low, high = _clip_range(config)
        log_ratio = batch.log_ratio
        outside = (log_ratio < -low) | (log_ratio > high)
        positive, negative = outside & (advantages > 0), outside & (advantages < 0)
        return loss, _read_means(live, pg_clipfrac=positive, pg_clipfrac_lower=negative, ppo_kl=-log_ratio)


class _Bypass(Loss):
    """PPO or REINFORCE against the sampler. The weights, the rejections and their metrics are verl's own."""

    def evaluate(self, batch: MicroBatch, config: Config, mode: str) -> Result:
        from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

        settings = config.policy_loss.rollout_correction
        weights, kept, metrics = compute_rollout_correction_and_rejection_mask(
            batch.log_prob.detach(),
            batch.old_log_prob,
            batch.mask,
            **{name: settings[name] for name in _CORRECTION if settings.get(name) is not None},
        )
        batch = batch._replace(mask=kept.bool(), weights=None)
        if isinstance(self.objective(config), PPO):  # its ratio is the weight already
            loss, own = super().evaluate(batch, config, mode)
            return loss, own | metrics
        if weights is not None:
            batch = batch._replace(weights=weights.batch["rollout_is_weights"])
        return self.fused(batch, config, mode).loss, _read_means(batch.mask, ppo_kl=-batch.log_ratio) | metrics

    def is_sum_over_rollouts(self, config: Config) -> bool:
        normalises_weights = config.policy_loss.rollout_correction.get("rollout_is_batch_normalize", False)
        return super().is_sum_over_rollouts(config) and not normalises_weights


def _bypass_objective(config: Config) -> Objective:
    loss_type = config.policy_loss.rollout_correction.get("loss_type", "ppo_clip")
    check_choice("policy_loss.rollout_correction.loss_type", loss_type, ("ppo_clip", "reinforce"))
    return Reinforce() if loss_type == "reinforce" else _ppo(config)


def _covariance(batch: MicroBatch) -> Tensor:
    """Each live token's term in the covariance of the advantages and the log-probs."""
    advantages, log_prob = batch.advantages[batch.mask], batch.log_prob.detach()[batch.mask]
    return (advantages - advantages.mean()) * (log_prob - log_prob.mean())


def _flags(live: Tensor, chosen: Tensor) -> Tensor:
    """True at the live tokens whose numbers are in `chosen`."""
    return torch.zeros_like(live).index_put_(tuple(live.nonzero()[chosen].T), live.new_ones(()))


def _setting(config: Config, name: str, default: float) -> float:
    value = config.policy_loss.get(name)
    return default if value is None else value


def _share(config: Config, name: str, n_tokens: int) -> int:
    """At least one token, if there is any."""
    fraction = _setting(config, name, 0.0002)
    check_number(f"policy_loss.{name}", fraction, at_most=1)
    return min(max(int(fraction * n_tokens), 1), n_tokens)


LOSSES = {
    "dppo": Loss(_default_dppo, _CLIPS_AND_CAPS, anchored_on_sampler=True),
    "vanilla": Loss(_ppo, _CLIPS_AND_CAPS),
    "dppo_tv": Loss(partial(_dppo, "tv"), _CLIPS_AND_CAPS),
    "dppo_kl": Loss(partial(_dppo, "kl"), _CLIPS_AND_CAPS),
    "gspo": Loss(_gspo, _CLIPS_ONLY, default_aggregation="seq-mean-token-mean", clamps_ppo_kl=False),
    "cispo": Loss(_cispo, _CLIPS_ONLY),
    "sapo": Loss(_sapo, _CLIPS_ONLY, forced_aggregation="seq-mean-token-mean"),
    "dro": Loss(_dro, clamps_ppo_kl=False),
    "gpg": Loss(lambda config: Reinforce(), reads_old_log_prob=False),
    "clip_cov": _ClipCov(lambda config: PPO(*_clip_range(config)), reads_whole_micro_batch=True),
    "kl_cov": _KLCov(
        lambda config: _penalized_where_chosen(_setting(config, "ppo_kl_coef", 1.0)), reads_whole_micro_batch=True
    ),
    "geo_mean": _GeoMean(lambda config: GMPO(*_clip_range(config)), reads_whole_micro_batch=True),
    "bypass_mode": _Bypass(_bypass_objective, _CLIPS_AND_CAPS),
}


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
        loss = _Registered(lambda _: fixed, _CLIPS_AND_CAPS)
    else:
        loss = _Registered(lambda config: _checked(objective(config)), _CLIPS_AND_CAPS)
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
