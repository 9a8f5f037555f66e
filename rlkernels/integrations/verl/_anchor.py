"""Makes the sampler the anchor of a loss that asks for it, and refuses a sampler that cannot be one."""

from typing import Any

from rlkernels.integrations.verl._losses import Loss


def settle_anchor(config: Any) -> None:
    """Changes the config of a run in place. A run with a loss that is not ours is left alone."""
    from omegaconf import OmegaConf
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
    from verl.utils.import_utils import import_external_libs

    if not OmegaConf.is_dict(config):
        return
    loss_mode = OmegaConf.select(config, "actor_rollout_ref.actor.policy_loss.loss_mode")
    correction = OmegaConf.select(config, "algorithm.rollout_correction") or {}
    bypasses = correction.get("bypass_mode", False)
    if bypasses and loss_mode not in POLICY_LOSS_REGISTRY:  # `register_objective` has not run in this process yet
        modules = config.actor_rollout_ref.model.external_lib
        import_external_libs(list(modules) if OmegaConf.is_list(modules) else modules)
    loss = POLICY_LOSS_REGISTRY.get(loss_mode)
    if not isinstance(loss, Loss):
        return

    if loss.anchored_on_sampler:
        loss.objective(config.actor_rollout_ref.actor)  # so that a bad setting stops the run before it samples
        for name in ("rollout_is", "rollout_rs"):
            if correction.get(name) is not None:
                raise ValueError(
                    f"{loss_mode} takes its ratio against the sampler, so verl would not apply "
                    f"algorithm.rollout_correction.{name}={correction[name]}; set it to null"
                )
        OmegaConf.update(config, "algorithm.rollout_correction.bypass_mode", True, force_add=True)
        config.actor_rollout_ref.rollout.calculate_log_probs = True
    if loss.anchored_on_sampler or (bypasses and loss.reads_old_log_prob):
        _check_sampler(config.actor_rollout_ref.rollout, loss_mode)


def _check_sampler(rollout: Any, loss_mode: str) -> None:
    """Its log-probs must be those of the distribution that the trainer scores: whole, and at the same temperature."""
    from omegaconf import OmegaConf

    for name, off in (
        ("top_k", (-1, 0)),
        ("top_p", (1,)),
        ("min_p", (0,)),
        ("engine_kwargs.vllm.override_generation_config.min_p", (0,)),
    ):
        if (value := OmegaConf.select(rollout, name)) not in (None, *off):
            raise ValueError(
                f"{loss_mode} is anchored on the sampler, whose actor_rollout_ref.rollout.{name}={value} raises its "
                "probabilities above the trainer's, so tokens that have not moved would be blocked or reweighted. "
                f"verl does not hand over the sampler's candidates to correct for that; set it to {off[0]}"
            )
    mode = rollout.get("logprobs_mode") or "raw_logprobs"  # vLLM's default
    is_tempered = mode == "processed_logprobs" or (mode == "raw_logprobs" and rollout.temperature == 1)
    if OmegaConf.select(rollout, "name") == "vllm" and not is_tempered:
        raise ValueError(
            f"{loss_mode} is anchored on the sampler, which under actor_rollout_ref.rollout.logprobs_mode={mode} does "
            f"not give log-probs at the temperature {rollout.temperature}; set it to processed_logprobs"
        )
