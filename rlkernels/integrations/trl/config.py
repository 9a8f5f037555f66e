"""`GRPOConfig`: TRL's settings and ours, and the checks on how they combine."""

import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

import trl

from rlkernels._checks import check_choice, check_flag, check_number, checked_count
from rlkernels.objectives import DPPO, GSPO, PPO, Objective, ScoreCentering
from rlkernels.ops.arguments import check_instance

CLIPPED_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
DPPO_LOSSES = ("dppo_tv", "dppo_kl")
LOSS_TYPES = (*CLIPPED_LOSSES, "cispo", "sapo", "vespo", *DPPO_LOSSES)

_CORRECTION_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_CORRECTION_OPTIONS = tuple(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max"))
DPPO_OPTIONS = ("dppo_delta", "dppo_delta_high", "dppo_ratio_cap")
_SAVINGS = ("token_budget", "score_all")
_SAPO_OPTIONS = ("sapo_temperature_pos", "sapo_temperature_neg")
_VESPO_OPTIONS = ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")
_READ_ONLY_BY = {
    "delta": CLIPPED_LOSSES,
    **dict.fromkeys(_SAPO_OPTIONS, ("sapo",)),
    **dict.fromkeys(_VESPO_OPTIONS, ("vespo",)),
}


@dataclass
class OwnSettings:
    """What each of our configs adds to TRL's."""

    _trainer_name: ClassVar[str]  # the same in TRL and here

    record_dir: str | None = field(
        default=None, metadata={"help": "Records the run there, for `rlkernels drift` and `rlkernels trajectories`."}
    )


@dataclass
class SavingSettings(OwnSettings):
    """The settings of the savings, which our synchronous trainers' configs add to TRL's."""

    savings: bool = field(
        default=True,
        metadata={"help": "False runs TRL's own micro-batches, padded, with a graph for every sequence."},
    )
    token_budget: int | None = field(
        default=None,
        metadata={"help": "The most tokens that await their backward: by default those of TRL's largest micro-batch."},
    )
    score_all: bool = field(
        default=True,
        metadata={"help": "False does not run the rollouts that give no gradient, and the metrics leave them out."},
    )


@dataclass
class DPPOSettings(OwnSettings):
    """The settings that `GRPOConfig` and `AsyncGRPOConfig` both add to TRL's."""

    dppo_delta: float | None = field(
        default=None,
        metadata={"help": "DPPO's bound on a token's divergence: by default 0.15, or 0.05 for 'dppo_kl'."},
    )
    dppo_delta_high: float | None = field(
        default=None, metadata={"help": "The bound for positive advantages: by default dppo_delta."}
    )
    dppo_ratio_cap: float | None = field(
        default=10.0, metadata={"help": "Truncates DPPO's importance weight. None lifts the cap."}
    )
    dppo_top_k: int | None = field(
        default=None,
        metadata={
            "help": "Takes DPPO's divergence over the sampler's k most likely tokens, not the sampled one alone."
        },
    )


@dataclass
class GRPOConfig(SavingSettings, DPPOSettings, trl.GRPOConfig):
    """`trl.GRPOConfig`, with DPPO, recording and the settings of the savings.

    TRL's own trainer refuses this config if it would ignore one of these settings. Our trainer takes either config.

    Args:
        loss_type: one of TRL's, or `"dppo_tv"` or `"dppo_kl"` for DPPO. Under one of TRL's, the `dppo_*` settings say
            which DPPO the drift statistics report on.
        dppo_delta: δ, the bound on a token's divergence. The default is 0.15, or 0.05 for `"dppo_kl"`. TRL's `delta`
            is something else: a cap on PPO's ratio.
        dppo_delta_high: δ for tokens with a positive advantage. The default is `dppo_delta`.
        dppo_ratio_cap: truncates DPPO's importance weight. None lifts the cap.
        dppo_top_k: takes the divergence over this many of the sampler's most likely tokens, in the loss, the drift
            statistics and the recording. The trainer asks vLLM for those tokens, and a `rollout_func` must return
            them. TRL's own generation keeps no log-probs, so it cannot be used.
        record_dir: a folder in which to record the run, for `rlkernels drift` and `rlkernels trajectories`.
        savings: False runs TRL's own micro-batches, padded, with a backward pass for every rollout.
        token_budget: the most tokens that await their backward at one time, and that one call of the model gets. The
            default is what the step's largest micro-batch holds with its padding. A longer sequence still runs.
        score_all: False does not run the rollouts that can give no gradient. The gradient stays the same. The metrics
            of the loss, such as `entropy`, and the drift statistics leave those rollouts out.

    A setting under which the loss has no meaning, such as a negative `beta` or a temperature of 0, is an error. The
    trainer warns if `delta`, `sapo_*` or `vespo_*` is set under a `loss_type` that does not read it.
    """

    _trainer_name = "GRPOTrainer"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings(self)
        self.record_dir = checked_record_dir(self)


def setting(args: trl.GRPOConfig, name: str) -> Any:
    """The trainer also takes a trl.GRPOConfig or a user's subclass of it, which may hold any of our settings."""
    return getattr(args, name, getattr(GRPOConfig, name))


def checked_record_dir(args: Any) -> str | None:
    """As text, because loggers write the settings as JSON."""
    if not isinstance(directory := getattr(args, "record_dir", None), str | os.PathLike | None):
        raise TypeError(f"record_dir must be a path; got {type(directory).__name__}")
    return None if directory is None else os.fspath(directory)


def unknown_to_trl(args: OwnSettings) -> list[str]:
    """The settings in use that TRL's own trainer would ignore."""
    own = (*DPPO_OPTIONS, "dppo_top_k", "record_dir", *(_SAVINGS if isinstance(args, SavingSettings) else ()))
    names = [name for name in own if _is_set(args, name)]
    return [f"loss_type={loss_type!r}", *names] if (loss_type := setting(args, "loss_type")) in DPPO_LOSSES else names


def dppo(args: Any, loss_type: str | None) -> DPPO:
    return DPPO("kl" if loss_type == "dppo_kl" else "tv", *(setting(args, name) for name in DPPO_OPTIONS))


def check_settings(args: trl.GRPOConfig) -> None:
    """Raises for what cannot be honoured, under the name that the user wrote."""
    check_choice("loss_type", args.loss_type, LOSS_TYPES)
    check_choice("importance_sampling_level", args.importance_sampling_level, ("token", "sequence"))
    check_choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, _CORRECTION_MODES)
    for name in ("temperature", *_SAPO_OPTIONS):
        check_number(name, getattr(args, name), finite=True)
    check_number("beta", args.beta, or_equal=True, finite=True)
    check_number("epsilon", args.epsilon, or_equal=True)
    if args.epsilon_high is not None:
        check_number("epsilon_high", args.epsilon_high, or_equal=args.loss_type != "cispo")
    if args.delta is not None:
        check_number("delta", args.delta)
    check_dppo_settings(args)
    check_savings(args)
    if not setting(args, "score_all") and (args.use_adaptive_entropy or args.top_entropy_quantile < 1):
        name = "use_adaptive_entropy" if args.use_adaptive_entropy else "top_entropy_quantile"
        raise ValueError(f"score_all=False would change the gradient, because {name} reads every rollout's entropy")
    checked_record_dir(args)
    if args.loss_type == "dr_grpo" and args.max_completion_length is None:
        raise ValueError("loss_type='dr_grpo' divides by max_completion_length, which must not be None")
    if args.loss_type in DPPO_LOSSES:
        _check_dppo(args, f"loss_type={args.loss_type!r}")


def check_savings(args: Any) -> None:
    for name in ("savings", "score_all"):
        check_flag(name, setting(args, name))
    if (budget := setting(args, "token_budget")) is not None:
        checked_count("token_budget", budget, 1)
    if not setting(args, "savings") and (unread := [name for name in _SAVINGS if _is_set(args, name)]):
        raise ValueError(f"{unread[0]} does not apply with savings=False, which runs TRL's own micro-batches")


def check_dppo_settings(args: Any) -> None:
    for name in DPPO_OPTIONS:
        if (value := setting(args, name)) is not None:
            check_number(name, value)
    if (k := setting(args, "dppo_top_k")) is not None:
        checked_count("dppo_top_k", k, 1)


def check_objective(objective: Objective | None, args: trl.GRPOConfig | None) -> None:
    if objective is None:
        return
    check_instance("objective", objective, Objective, "DPPO()")
    if args is None:
        return
    if args.loss_type not in CLIPPED_LOSSES:
        raise ValueError(
            f"loss_type={args.loss_type!r} names an objective, and so does objective=; beside that keyword, loss_type "
            f"only says how tokens are averaged, and must be one of {', '.join(map(repr, CLIPPED_LOSSES))}"
        )
    replaced = ["delta", "importance_sampling_level"]
    replaced += DPPO_OPTIONS if isinstance(objective, DPPO) else ()
    replaced += ("epsilon", "epsilon_high") if isinstance(objective, PPO | GSPO) else ()
    for name in replaced:
        if _is_set(args, name):
            raise ValueError(f"{name} does not apply to objective={objective!r}, which has its own parameters")
    if isinstance(objective, DPPO | ScoreCentering):
        _check_dppo(args, f"objective={objective!r}")


def _check_dppo(args: trl.GRPOConfig, loss: str) -> None:
    if args.delta is not None:
        raise ValueError(f"delta is TRL's cap on PPO's ratio; with {loss} set dppo_delta or dppo_ratio_cap instead")
    if args.importance_sampling_level != "token":
        raise ValueError(f"{loss} judges each token alone, so importance_sampling_level must be 'token'")
    for name in _CORRECTION_OPTIONS:
        if _is_set(args, name):
            hint = "; bound it with dppo_ratio_cap" if args.loss_type in DPPO_LOSSES else ""
            raise ValueError(f"{name} does not apply to {loss}, whose ratio is already taken against the sampler{hint}")


def unread_settings(args: trl.GRPOConfig) -> list[str]:
    """The settings that differ from their defaults but belong to another `loss_type`."""
    return [name for name, readers in _READ_ONLY_BY.items() if args.loss_type not in readers and _is_set(args, name)]


def _is_set(args: trl.GRPOConfig, name: str) -> bool:
    return setting(args, name) != getattr(GRPOConfig, name)
