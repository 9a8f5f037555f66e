"""`AsyncGRPOConfig`."""

from dataclasses import dataclass, field

import trl

from rlkernels._checks import check_choice
from rlkernels.integrations.trl import config
from rlkernels.integrations.trl.config import DPPO_LOSSES, DPPOSettings, checked_record_dir

_REPLACED_UNDER_DPPO = {
    "vllm_importance_sampling_clip_min": "dppo_delta",
    "vllm_importance_sampling_clip_max": "dppo_delta or dppo_ratio_cap",
    "num_sampler_logprobs": "dppo_top_k",
}


@dataclass
class AsyncGRPOConfig(DPPOSettings, trl.AsyncGRPOConfig):
    """`trl.AsyncGRPOConfig`, with DPPO and `record_dir`.

    Args:
        loss_type: `"dppo_tv"` or `"dppo_kl"` trains with DPPO and turns `score_centering` off. None keeps TRL's loss.
        dppo_delta, dppo_delta_high, dppo_ratio_cap: as in `GRPOConfig`. Without a `loss_type`, they say which DPPO the
            drift statistics report on. With one, `epsilon` only says which PPO they report on.
        dppo_top_k: as in `GRPOConfig`. It needs a `loss_type`, and a server that allows that many log-probs a token.
        record_dir: a folder in which to record the run, for `rlkernels drift` and `rlkernels trajectories`.
    """

    _trainer_name = "AsyncGRPOTrainer"

    loss_type: str | None = field(
        default=None, metadata={"help": "'dppo_tv' or 'dppo_kl', in place of the loss that score_centering selects."}
    )

    def __post_init__(self) -> None:
        if self.loss_type is not None:
            check_choice("loss_type", self.loss_type, DPPO_LOSSES)
            for name, own in _REPLACED_UNDER_DPPO.items():
                if getattr(self, name) != getattr(AsyncGRPOConfig, name):
                    raise ValueError(f"{name} does not apply to loss_type={self.loss_type!r}; set {own} instead")
            self.score_centering = False
        elif self.dppo_top_k is not None:
            raise ValueError("dppo_top_k needs loss_type='dppo_tv' or 'dppo_kl'")
        super().__post_init__()
        config.check_dppo_settings(self)
        self.record_dir = checked_record_dir(self)
