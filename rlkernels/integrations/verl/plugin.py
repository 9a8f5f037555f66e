"""The `verl.plugins` entry point. Importing it registers the `rlkernels_*` loss modes.

`rlkernels_dppo` is `DPPO()`, anchored on the sampler. When a launcher calls verl's `auto_set_device` or
`validate_config`, as all of verl's do, it turns on `rollout.calculate_log_probs` and
`algorithm.rollout_correction.bypass_mode`. Under a launcher that calls neither, our engine still takes the batch's
`rollout_log_probs` as the anchor; with another engine, turn the two on yourself.

For each loss NAME of verl's, `rlkernels_NAME` gives the same loss, gradient and metrics, up to rounding. Below, `low`
is `clip_ratio_low` and `high` is `clip_ratio_high`. Where one is null, `clip_ratio` takes its place.

    vanilla       PPO(low, high, dual_clip=clip_ratio_c)
    dppo_tv       DPPO("tv", low, high, ratio_cap=clip_ratio_c)
    dppo_kl       DPPO("kl", low, high, ratio_cap=clip_ratio_c)
    gspo          GSPO(low, high, ratio_cap=exp(10))
    cispo         CISPO(ratio_cap=1 + high, ratio_floor=max(1 - low, 0))
    sapo          SAPO(tau_pos, tau_neg). As in verl, it is always seq-mean-token-mean.
    dro           DRO(policy_loss.dro_beta)
    gpg           Reinforce()
    geo_mean      GMPO(low, high). As in verl, it is a mean over the micro-batch's rows, whatever loss_agg_mode says.
    clip_cov      PPO(low, high), without a random clip_cov_ratio of the tokens. They are drawn from those whose
                  covariance lies between clip_cov_lb and clip_cov_ub, and a seed drops the same ones as in verl.
    kl_cov        Importance sampling, plus ppo_kl_coef times the absolute log-ratio for the kl_cov_ratio of the tokens
                  with the largest covariance.
    bypass_mode   The PPO of vanilla, or Reinforce(), after verl's own policy_loss.rollout_correction.

Aggregation:
    `response_mask` becomes the `mask` of `policy_loss`, `rollout_is_weights` its `weights`, and `loss_agg_mode` its
    `reduction`. A mean divides by `batch_num_tokens` or `global_batch_size` from `config.global_batch_info`. If that is
    absent and there is one rank, it divides by the micro-batch's own count. The result is multiplied by `dp_size`.
    `seq-mean-token-sum-norm` also divides by `loss_scale_factor`, which defaults to the padded length. verl adds its
    entropy and KL terms itself.

Metrics, over the live tokens of a micro-batch:
    actor/ppo_kl: the mean of `old_log_prob − log_prob`, or for `kl_cov` of its absolute value.
    actor/pg_clipfrac: the fraction that is clipped or blocked, or for `clip_cov` dropped. As in verl, DPPO and CISPO
        also count tokens of zero advantage, so it can exceed `actor/drift/dppo_masked_token_fraction`.
    actor/pg_clipfrac_lower: the fraction that `clip_ratio_c` holds.

    For `geo_mean`, the two fractions count the tokens outside the clip range with a positive and with a negative
    advantage. Each loss reports the keys that verl's does, and reads them from the device in one transfer.

Where the results differ from verl's:
    - With no live token and no global count, the loss is 0. verl's means give NaN.
    - NaN or infinity under the mask has no effect. In verl it can reach the loss and the gradient.
    - A live token whose loss is not finite never counts as clipped, and `ppo_kl` is then not finite either.
    - bf16 and float16 inputs are computed in float32.
    - Any non-zero value of the mask means live. In verl, values other than 0 and 1 act as weights.
    - A token within rounding of a threshold follows the correctly rounded exp, and may fall on the other side.
    - DPPO-KL with an old log-prob of −inf takes the limit of its formula. verl's divergence is NaN.
    - GSPO gives no gradient to a sequence whose ratio is under e⁻²⁰. verl gives one under e⁻²⁰ times the advantage.
    - `geo_mean`, `clip_cov` and `kl_cov` clamp log-ratios to ±20, as the other losses do.
    - A DPPO threshold of 0 and a negative clip ratio are errors.

If verl says "Unsupported loss mode: rlkernels_...":
    verl hides a plugin's exceptions, so this module logs its own failure with the traceback. If there is no such log,
    rlkernels is not installed on that node or cannot be imported, or VERL_USE_EXTERNAL_PLUGINS is set and leaves out
    `rlkernels`. With VERL_USE_EXTERNAL_MODULES=rlkernels.integrations.verl.plugin, verl loads this module without the
    entry point, and stops on any failure.
"""

import logging

from rlkernels._files.extras import require

__all__: list[str] = []


def _register() -> None:
    from verl.trainer.ppo.core_algos import register_policy_loss

    from rlkernels.integrations.verl._losses import LOSSES
    from rlkernels.integrations.verl._patches import settle_anchor_at_launch

    settle_anchor_at_launch()
    for name, loss in LOSSES.items():
        register_policy_loss(f"rlkernels_{name}")(loss)


require("verl")
try:
    _register()
except Exception:
    # verl reports a plugin's exception at the debug level only, and later just calls the loss mode unsupported.
    logging.getLogger(__name__).exception("The rlkernels_* loss modes could not be registered with verl")
    raise
